"""What a family writes its block with: the checkpoint's tensors, the residual stream, and the usual parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from graphopt.frontends.huggingface.layers import HeadNorms, Layers, Linear
from graphopt.frontends.huggingface.rope import Angles
from graphopt.graph.op_graph import Tensor
from graphopt.mnn import tables as t
from graphopt.mnn.values import Array
from graphopt.storage.payload import Payload, Zeros


class Floats(Protocol):
    def __call__(self, name: str, /, *shape: int) -> Payload:
        """The tensor of this name, as float32."""


@dataclass(frozen=True)
class Tensors:
    """Those of a checkpoint whose names start with `prefix`."""

    floats: Floats
    prefix: str

    def array(self, name: str, *shape: int) -> Array:
        """Of a small one."""
        return self.floats(self.prefix + name, *shape).array(np.float32).reshape(shape)

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        weight = self.floats(f"{self.prefix}{name}.weight", outputs, inputs)
        return Linear(outputs, weight, self.floats(f"{self.prefix}{name}.bias", outputs) if has_bias else None)

    def rms_norm(self, name: str, size: int, epsilon: float, offset: float = 0, factor: float = 1) -> t.LayerNorm:
        """Its gain is `(offset + weight) * factor`."""
        gamma = self.floats(f"{self.prefix}{name}.weight", size)
        if (offset, factor) != (0, 1):
            gamma = Payload.of((offset + gamma.array(np.float32)) * factor, np.float32)
        return t.LayerNorm(axis=[-1], epsilon=epsilon, gamma=gamma, beta=Zeros(4 * size), useRMSNorm=True)


@dataclass
class Stream:
    """The residual stream. A sum is put off until the next norm, which can do both in one op."""

    layers: Layers
    total: Tensor
    added: Tensor | None = None

    def normed(self, norm: t.LayerNorm) -> Tensor:
        (self.total, x), self.added = self.layers.add_and_norm(self.total, self.added, norm), None
        return x

    def add(self, x: Tensor) -> None:
        self.total, self.added = self.summed(), x

    def summed(self) -> Tensor:
        return self.total if self.added is None else self.total + self.added


@dataclass(frozen=True)
class Block:
    """Its layers get the names of MNN's exporter in every family, so one pattern or LoRA tool finds them in all."""

    number: int
    tensors: Tensors
    stream: Stream
    head_size: int
    positions: Mapping[str, tuple[Angles, Tensor]]  # the angles and the mask, for each kind of attention
    kind: str
    has_cache: bool

    @property
    def layers(self) -> Layers:
        return self.stream.layers

    def dense(self, x: Tensor, layer: Linear, path: str) -> Tensor:
        return self.layers.dense(x, layer, f"/layers.{self.number}/{path}/Linear")

    def norm(self, x: Tensor, norm: t.LayerNorm) -> Tensor:
        return self.layers.add_and_norm(x, None, norm)[1]

    def attention(
        self,
        x: Tensor,
        qkv: Sequence[Linear],
        output: Linear,
        norms: HeadNorms | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """`gate` has a factor for each channel of the heads' results."""
        projected = [self.dense(x, layer, f"self_attn/{name}_proj") for name, layer in zip("qkv", qkv, strict=True)]
        main = t.AttentionParam(kv_cache=self.has_cache, layer_index=self.number)
        attended = self.layers.attend(projected, self.head_size, norms, *self.positions[self.kind], main)
        return self.dense(attended if gate is None else attended * gate, output, "self_attn/o_proj")

    def mlp(
        self,
        x: Tensor,
        gate: Linear,
        up: Linear,
        down: Linear,
        activation: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """The activation is SiLU unless one is given."""
        gates, values = self.dense(x, gate, "mlp/gate_proj"), self.dense(x, up, "mlp/up_proj")
        gated = activation(gates) * values if activation else self.layers.times_silu(values, gates)
        return self.dense(gated, down, "mlp/down_proj")
