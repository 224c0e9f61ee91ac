"""Llama, and the models that call themselves so, such as SmolLM2. Most other families change a part of its block."""

from typing import ClassVar

from graphopt.frontends.huggingface.architecture import Architecture
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.layers import HeadNorms, Linear
from graphopt.graph.op_graph import Tensor
from graphopt.mnn import tables as t


class Llama(Architecture):
    class_names: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)

    def write_block(self, block: Block) -> None:
        stream, tensors = block.stream, block.tensors
        stream.add(self.mix_tokens(block, stream.normed(self.norm(tensors, "input_layernorm", self.hidden))))
        x = stream.normed(self.norm(tensors, "post_attention_layernorm", self.hidden))
        stream.add(block.mlp(x, *self.mlp_layers(tensors)))

    def last_norm(self, tensors: Tensors) -> t.LayerNorm:
        return self.norm(tensors, "norm", self.hidden)

    def norm(self, tensors: Tensors, name: str, size: int) -> t.LayerNorm:
        return tensors.rms_norm(name, size, self.epsilon)

    def mix_tokens(self, block: Block, x: Tensor) -> Tensor:
        tensors = block.tensors
        return block.attention(x, self.qkv_layers(tensors), self.output_layer(tensors), self.head_norms(tensors))

    def qkv_layers(self, tensors: Tensors) -> list[Linear]:
        return [
            tensors.linear(f"self_attn.{name}_proj", heads * self.head_size, self.hidden, self.has_bias(name))
            for name, heads in (("q", self.heads), ("k", self.key_heads), ("v", self.key_heads))
        ]

    def output_layer(self, tensors: Tensors) -> Linear:
        return tensors.linear("self_attn.o_proj", self.hidden, self.heads * self.head_size, self.has_bias("o"))

    def head_norms(self, tensors: Tensors) -> HeadNorms | None:
        return None

    def mlp_layers(self, tensors: Tensors) -> tuple[Linear, Linear, Linear]:
        inner, has_bias = self.config.size("intermediate_size"), self.config.flag("mlp_bias")
        gate, up = (tensors.linear(f"mlp.{name}_proj", inner, self.hidden, has_bias) for name in ("gate", "up"))
        return gate, up, tensors.linear("mlp.down_proj", self.hidden, inner, has_bias)

    def has_bias(self, projection: str) -> bool:
        """Of q, k, v or o."""
        return self.config.flag("attention_bias")
