"""The ops of a transformer, in the two styles that MNN's releases need. Nothing here knows a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from graphopt.frontends.huggingface.rope import Angles
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import concat, convert, permute, reshape, split
from graphopt.graph.ops.builder import Builder, binary, emit
from graphopt.graph.ops.compute import unary
from graphopt.inference import Fact
from graphopt.inference.sizes import Size, fresh
from graphopt.mnn import tables as t
from graphopt.mnn.records import data_type_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.version import NEWEST, Release
from graphopt.storage.payload import Joined, Payload, Zeros

HeadNorms = tuple[t.LayerNorm, t.LayerNorm]  # of each head's queries, and of its keys


class Linear(NamedTuple):
    """The float32 numbers of a dense layer, with a row of weights for each output."""

    outputs: int
    weight: Payload
    bias: Payload | None = None

    def split(self, sizes: Sequence[int]) -> list["Linear"]:
        """Into layers that have so many of the outputs each."""
        row = self.weight.nbytes // self.outputs
        return [
            Linear(size, self.weight.slice(at * row, size * row), self.bias and self.bias.slice(4 * at, 4 * size))
            for at, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        ]

    @staticmethod
    def joined(parts: Sequence["Linear"]) -> "Linear":
        biases = Joined([part.bias or Zeros(4 * part.outputs) for part in parts])
        return Linear(sum(part.outputs for part in parts), Joined([part.weight for part in parts]), biases)


class Layers(Builder, ABC):
    """Hidden states have the tokens along their first axis, and the channels along the second.

    A subclass says how they are held, and so which ops work on them. New ops are named after `place_name`.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.place_name = ""

    def name_for(self, op: Op) -> str:
        return f"{self.place_name}/{op.type.name}_{len(self.graph.scope.tensor_names)}"

    def input(self, name: str, dtype: str, *dims: Size) -> Tensor:
        declared = [size if isinstance(size, int) else -1 for size in dims]
        main = t.Input(dims=declared, dtype=data_type_of(dtype), dformat=Layout.NCHW)
        return self.add(Op(type=OpType.Input, main=main), [], [Fact(dims, dtype, Layout.NCHW)], name)[0]

    def dense(self, x: Tensor, layer: Linear, name: str) -> Tensor:
        inputs = channels_of(x)
        main = t.Convolution2D(
            common=t.Convolution2DCommon(inputCount=inputs, outputCount=layer.outputs),
            weight=layer.weight,
            bias=layer.bias or Zeros(4 * layer.outputs),
        )
        fact = Fact((x.dims[0], layer.outputs, 1, 1), "float32", Layout.NC4HW4)
        x = x if x.layout == Layout.NC4HW4 else convert(reshape(x, [-1, inputs, 1, 1]), Layout.NC4HW4)
        return self._from_layer(self.add(Op(type=OpType.Convolution, main=main), [x], [fact], name)[0])

    def release(self, x: Tensor) -> Tensor:
        """As [1, tokens, channels]."""
        return reshape(convert(x, Layout.NCHW), [1, -1, channels_of(x)])

    def regroup(self, x: Tensor, channels: int) -> Tensor:
        """The same numbers in rows of another length, such as a row for each head."""
        return self.hold(convert(x, Layout.NCHW), channels)

    @abstractmethod
    def hold(self, rows: Tensor, channels: int) -> Tensor:
        """A plain tensor, as hidden states."""

    @abstractmethod
    def _from_layer(self, y: Tensor) -> Tensor:
        """Likewise, of a convolution's NC4HW4 result."""

    @abstractmethod
    def add_and_norm(self, stream: Tensor, added: Tensor | None, norm: t.LayerNorm) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""

    @abstractmethod
    def times_silu(self, x: Tensor, gate: Tensor) -> Tensor: ...

    @abstractmethod
    def attend(
        self,
        qkv: Sequence[Tensor],
        head_size: int,
        norms: HeadNorms | None,
        angles: Angles,
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor: ...

    @abstractmethod
    def recur(self, x: Tensor, gates: Sequence[Tensor], kernel: Tensor, main: t.LinearAttentionParam) -> Tensor:
        """MNN's LinearAttention, with a row of the result for each head of each token.

        The two `gates` are [1, tokens, heads], and the `kernel` of its convolution is [channels, 1, length].
        """


class FusedLayers(Layers):
    """For MNN 3.6.1, whose fused ops let hidden states stay NC4HW4."""

    def hold(self, rows: Tensor, channels: int) -> Tensor:
        return convert(reshape(rows, [-1, channels, 1, 1]), Layout.NC4HW4)

    def _from_layer(self, y: Tensor) -> Tensor:
        return y

    def add_and_norm(self, stream: Tensor, added: Tensor | None, norm: t.LayerNorm) -> tuple[Tensor, Tensor]:
        op = Op(type=OpType.LayerNorm, main=norm, defaultDimentionFormat=Layout.NC4HW4)
        inputs = [stream] if added is None else [stream, added]
        *total, normed = self.add(op, inputs, [stream.fact] * len(inputs))
        return total[0] if total else stream, normed

    def times_silu(self, x: Tensor, gate: Tensor) -> Tensor:
        return binary("MUL_SILU", x, gate).assume(dims=x.dims, dtype="float32", layout=Layout.NC4HW4)

    def attend(
        self,
        qkv: Sequence[Tensor],
        head_size: int,
        norms: HeadNorms | None,
        angles: Angles,
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor:
        (q, k, v), main.output_c4 = qkv, True
        rope = t.RoPEParam(
            rope_cut_head_dim=_width(angles),
            num_head=channels_of(q) // head_size,
            kv_num_head=channels_of(k) // head_size,
            head_dim=head_size,
        )
        if norms:
            rope.q_norm, rope.k_norm = norms
        turned = self.add(Op(type=OpType.RoPE, main=rope), [q, k, *angles], [Fact(dtype="float32")] * 2)
        return self.add(Op(type=OpType.Attention, main=main), [*turned, v, mask], [q.fact])[0]

    def recur(self, x: Tensor, gates: Sequence[Tensor], kernel: Tensor, main: t.LinearAttentionParam) -> Tensor:
        rows = x.dims[0] if main.num_v_heads == 1 else fresh()
        fact = Fact((rows, main.head_v_dim, 1, 1), "float32", Layout.NC4HW4)
        return self.add(Op(type=OpType.LinearAttention, main=main), [x, *gates, kernel], [fact])[0]


class PlainLayers(Layers):
    """For MNN 3.5.0 and 3.6.0. Hidden states are [tokens, channels]."""

    def hold(self, rows: Tensor, channels: int) -> Tensor:
        return reshape(rows, [-1, channels])

    def _from_layer(self, y: Tensor) -> Tensor:
        return self.regroup(y, channels_of(y))

    def add_and_norm(self, stream: Tensor, added: Tensor | None, norm: t.LayerNorm) -> tuple[Tensor, Tensor]:
        total, size = stream if added is None else stream + added, channels_of(stream)
        return total, self.hold(emit(OpType.LayerNorm, [reshape(total, [1, -1, size])], norm), size)

    def times_silu(self, x: Tensor, gate: Tensor) -> Tensor:
        return unary("SILU", gate) * x

    def attend(
        self,
        qkv: Sequence[Tensor],
        head_size: int,
        norms: HeadNorms | None,
        angles: Angles,
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor:
        (q, k, v), (cos, sin), width = qkv, angles, _width(angles)

        def by_head(x: Tensor) -> Tensor:
            return reshape(x, [1, -1, channels_of(x) // head_size, head_size])

        def turned(x: Tensor, norm: t.LayerNorm | None) -> Tensor:
            x = by_head(x) if norm is None else emit(OpType.LayerNorm, [by_head(x)], norm)
            x, *still = split(x, 3, [width, head_size - width]) if width < head_size else [x]
            first, second = split(x, 3, [width // 2] * 2)
            return concat([x * cos + concat([unary("NEG", second), first], 3) * sin, *still], 3)

        operands = [*map(turned, (q, k), norms or (None, None)), by_head(v), mask]
        fact = Fact((1, q.dims[0], channels_of(q)), "float32", Layout.NCHW)
        return self.hold(self.add(Op(type=OpType.Attention, main=main), operands, [fact])[0], channels_of(q))

    def recur(self, x: Tensor, gates: Sequence[Tensor], kernel: Tensor, main: t.LinearAttentionParam) -> Tensor:
        operands = [permute(self.release(x), [0, 2, 1]), *gates, kernel]
        fact = Fact((1, x.dims[0], main.num_v_heads, main.head_v_dim), "float32", Layout.NCHW)
        return self.hold(self.add(Op(type=OpType.LinearAttention, main=main), operands, [fact])[0], main.head_v_dim)


def layers_for(graph: Graph, min_runtime: Release) -> Layers:
    return FusedLayers(graph) if min_runtime >= NEWEST else PlainLayers(graph)


def channels_of(x: Tensor) -> int:
    channels = x.dims[1]
    assert isinstance(channels, int)
    return channels


def _width(angles: Angles) -> int:
    """The number of a head's channels that RoPE turns."""
    width = angles[0].dims[3]
    assert isinstance(width, int)
    return width
