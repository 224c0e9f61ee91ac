"""Qwen3: Qwen2 without its biases, and with a norm on each head's queries and keys."""

from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.families.qwen2 import Qwen2
from graphopt.frontends.huggingface.layers import HeadNorms


class Qwen3(Qwen2):
    class_names = ("Qwen3ForCausalLM",)
    defaults = Qwen2.defaults | {"head_dim": 128}

    def has_bias(self, projection: str) -> bool:
        return self.config.flag("attention_bias")

    def head_norms(self, tensors: Tensors) -> HeadNorms:
        q, k = (self.norm(tensors, f"self_attn.{name}_norm", self.head_size) for name in "qk")
        return q, k
