"""The graph of a decoder, with the inputs and output that MNN's engine expects; see docs/reference/llm.md."""

from abc import ABC, abstractmethod

import numpy as np

from graphopt.frontends.huggingface.checkpoint import OWN_HEAD, TABLE, Checkpoint
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import concat, convert, gather, reshape, split
from graphopt.graph.ops.builder import Builder, binary, constant, emit, integers
from graphopt.graph.ops.compute import unary
from graphopt.inference import Fact
from graphopt.inference.base import INT_MAX
from graphopt.inference.sizes import Size, fresh
from graphopt.mnn import tables as t
from graphopt.mnn.records import data_type_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.storage.payload import Zeros

HEAD = "/lm/lm_head/Linear"  # layers have the exporter's names, by which its LoRA tools find them
_FINE_POSITIONS, _LEAST_POSITIONS = 512, 1 << 17


class Decoder(Builder, ABC):
    """A subclass says how the hidden states are held, and so which ops work on them."""

    def __init__(self, graph: Graph, checkpoint: Checkpoint) -> None:
        super().__init__(graph)
        self._checkpoint, self._model, self._place = checkpoint, checkpoint.architecture, ""

    def name_for(self, op: Op) -> str:
        return f"{self._place}/{op.type.name}_{len(self.graph.scope.tensor_names)}"

    def write(self) -> None:
        model, tokens = self._model, fresh()
        rows = self._input("input_ids", "float32", tokens, 1, model.hidden)
        mask = self._input("attention_mask", "float32", 1, 1, fresh(), fresh())
        positions, first_row = self._input("position_ids", "int32", 1, tokens), self._input("logits_index", "int32", 1)
        self._place = "/rotary"
        angles, stream, added = self._angles(positions), self._hold(rows), None
        for number in range(model.blocks):
            self._place, prefix = f"/layers.{number}", f"model.layers.{number}"
            stream, x = self._add_and_norm(stream, added, f"{prefix}.input_layernorm")
            attended = self._attention(x, number, angles, mask)
            stream, x = self._add_and_norm(stream, attended, f"{prefix}.post_attention_layernorm")
            gate, up = (self._layer(x, number, f"mlp.{name}_proj", model.intermediate) for name in ("gate", "up"))
            added = self._layer(self._gated(gate, up), number, "mlp.down_proj", model.hidden)
        assert added is not None
        self._place = "/lm"
        bounds = first_row, integers([INT_MAX]), integers([0]), integers([1])
        kept = emit(OpType.StridedSlice, [stream + added, *bounds], t.StridedSliceParam(fromType=1))
        _, hidden = self._add_and_norm(kept.assume(dims=(fresh(), *stream.dims[1:])), None, "model.norm")
        scores = self._dense(hidden, TABLE if model.is_tied else OWN_HEAD, None, model.vocabulary, HEAD)
        results = {"logits": self._release(scores), "hidden_states": self._release(hidden)}
        for name, y in results.items():
            self.graph.rename(y, name)
        self.graph.keep_only(list(results.values()), [rows, mask, positions, first_row])

    def _input(self, name: str, dtype: str, *dims: Size) -> Tensor:
        declared = [size if isinstance(size, int) else -1 for size in dims]
        main = t.Input(dims=declared, dtype=data_type_of(dtype), dformat=Layout.NCHW)
        return self.add(Op(type=OpType.Input, main=main), [], [Fact(dims, dtype, Layout.NCHW)], name)[0]

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines, [1, tokens, 1, head size].

        Float16 cannot hold an angle of thousands of radians. So each is the sum of a coarse and a fine one from tables.
        """

        def looked_up(steps: Tensor, count: int, stride: int) -> list[Tensor]:
            angles = np.arange(count)[:, None, None] * stride * self._model.frequencies
            return [gather(constant(function(angles)), steps, 0) for function in (np.cos, np.sin)]

        coarse = positions / _FINE_POSITIONS
        count = -(-max(self._model.positions, _LEAST_POSITIONS) // _FINE_POSITIONS)
        cos_a, sin_a = looked_up(coarse, count, _FINE_POSITIONS)
        cos_b, sin_b = looked_up(positions - coarse * _FINE_POSITIONS, _FINE_POSITIONS, 1)
        cos, sin = cos_a * cos_b - sin_a * sin_b, sin_a * cos_b + cos_a * sin_b
        return concat([cos, cos], 3), concat([sin, sin], 3)

    def _attention(self, x: Tensor, number: int, angles: tuple[Tensor, Tensor], mask: Tensor) -> Tensor:
        model, norms = self._model, None
        q, k, v = (
            self._layer(x, number, f"self_attn.{name}_proj", heads * model.head_size)
            for name, heads in (("q", model.heads), ("k", model.key_heads), ("v", model.key_heads))
        )
        if model.family.norms_each_head:
            norms = [self._norm(f"model.layers.{number}.self_attn.{name}_norm", model.head_size) for name in "qk"]
        main = t.AttentionParam(kv_cache=True, layer_index=number)
        return self._layer(self._attend(q, k, v, norms, angles, mask, main), number, "self_attn.o_proj", model.hidden)

    def _norm(self, name: str, size: int) -> t.LayerNorm:
        gamma = self._checkpoint.floats(f"{name}.weight", size)
        return t.LayerNorm(axis=[-1], epsilon=self._model.epsilon, gamma=gamma, beta=Zeros(4 * size), useRMSNorm=True)

    def _layer(self, x: Tensor, number: int, path: str, outputs: int) -> Tensor:
        name = f"model.layers.{number}.{path}"
        bias = f"{name}.bias" if path.partition(".")[2] in self._model.biases else None
        return self._dense(x, f"{name}.weight", bias, outputs, f"/layers.{number}/{path.replace('.', '/')}/Linear")

    def _dense(self, x: Tensor, weights: str, bias: str | None, outputs: int, name: str) -> Tensor:
        inputs = _channels(x)
        main = t.Convolution2D(
            common=t.Convolution2DCommon(inputCount=inputs, outputCount=outputs),
            weight=self._checkpoint.floats(weights, outputs, inputs),
            bias=self._checkpoint.floats(bias, outputs) if bias else Zeros(4 * outputs),
        )
        fact = Fact((x.dims[0], outputs, 1, 1), "float32", Layout.NC4HW4)
        x = x if x.layout == Layout.NC4HW4 else convert(reshape(x, [-1, inputs, 1, 1]), Layout.NC4HW4)
        return self._from_layer(self.add(Op(type=OpType.Convolution, main=main), [x], [fact], name)[0])

    def _release(self, x: Tensor) -> Tensor:
        """As [1, tokens, channels]."""
        return reshape(convert(x, Layout.NCHW), [1, -1, _channels(x)])

    @abstractmethod
    def _hold(self, rows: Tensor) -> Tensor:
        """With the tokens along the first axis, and the channels along the second."""

    @abstractmethod
    def _from_layer(self, y: Tensor) -> Tensor:
        """Likewise, of a convolution's NC4HW4 result."""

    @abstractmethod
    def _add_and_norm(self, stream: Tensor, added: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""

    @abstractmethod
    def _gated(self, gate: Tensor, up: Tensor) -> Tensor: ...

    @abstractmethod
    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: list[t.LayerNorm] | None,
        angles: tuple[Tensor, Tensor],
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor: ...


class FusedDecoder(Decoder):
    """For MNN 3.6.1, whose fused ops let all tensors stay NC4HW4."""

    def _hold(self, rows: Tensor) -> Tensor:
        return convert(reshape(rows, [-1, self._model.hidden, 1, 1]), Layout.NC4HW4)

    def _from_layer(self, y: Tensor) -> Tensor:
        return y

    def _add_and_norm(self, stream: Tensor, added: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
        op = Op(type=OpType.LayerNorm, main=self._norm(name, self._model.hidden), defaultDimentionFormat=Layout.NC4HW4)
        inputs = [stream] if added is None else [stream, added]
        *total, normed = self.add(op, inputs, [stream.fact] * len(inputs))
        return total[0] if total else stream, normed

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return binary("MUL_SILU", up, gate).assume(dims=up.dims, dtype="float32", layout=Layout.NC4HW4)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: list[t.LayerNorm] | None,
        angles: tuple[Tensor, Tensor],
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor:
        model, main.output_c4 = self._model, True
        size = model.head_size
        rope = t.RoPEParam(rope_cut_head_dim=size, num_head=model.heads, kv_num_head=model.key_heads, head_dim=size)
        if norms:
            rope.q_norm, rope.k_norm = norms
        turned = self.add(Op(type=OpType.RoPE, main=rope), [q, k, *angles], [Fact(dtype="float32")] * 2)
        return self.add(Op(type=OpType.Attention, main=main), [*turned, v, mask], [q.fact])[0]


class PlainDecoder(Decoder):
    """For MNN 3.5.0 and 3.6.0. Hidden states are [tokens, channels]."""

    def _hold(self, rows: Tensor) -> Tensor:
        return reshape(rows, [-1, self._model.hidden])

    def _from_layer(self, y: Tensor) -> Tensor:
        return reshape(convert(y, Layout.NCHW), [-1, _channels(y)])

    def _add_and_norm(self, stream: Tensor, added: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
        total, size = stream if added is None else stream + added, self._model.hidden
        normed = emit(OpType.LayerNorm, [reshape(total, [1, -1, size])], self._norm(name, size))
        return total, reshape(normed, [-1, size])

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return unary("SILU", gate) * up

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        norms: list[t.LayerNorm] | None,
        angles: tuple[Tensor, Tensor],
        mask: Tensor,
        main: t.AttentionParam,
    ) -> Tensor:
        size, (cos, sin), channels = self._model.head_size, angles, _channels(q)

        def by_head(x: Tensor) -> Tensor:
            return reshape(x, [1, -1, _channels(x) // size, size])

        def turned(x: Tensor, norm: t.LayerNorm | None) -> Tensor:
            x = by_head(x) if norm is None else emit(OpType.LayerNorm, [by_head(x)], norm)
            first, second = split(x, 3, [size // 2] * 2)
            return x * cos + concat([unary("NEG", second), first], 3) * sin

        operands = [*map(turned, (q, k), norms or (None, None)), by_head(v), mask]
        fact = Fact((1, q.dims[0], channels), "float32", Layout.NCHW)
        return reshape(self.add(Op(type=OpType.Attention, main=main), operands, [fact])[0], [-1, channels])


def _channels(x: Tensor) -> int:
    channels = x.dims[1]
    assert isinstance(channels, int)
    return channels
