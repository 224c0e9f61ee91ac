"""Qwen3.5's text model: most blocks have a gated delta rule in place of attention, and the rest gate their heads."""

import numpy as np

from graphopt.errors import FormatError
from graphopt.frontends.huggingface.architecture import FULL
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.families.llama import Llama
from graphopt.frontends.huggingface.layers import Linear
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import maximum, unary
from graphopt.mnn import tables as t

_DELTA_RULE = "linear_attention"


class Qwen35(Llama):
    class_names = "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"
    defaults = {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    harmless = Llama.harmless | {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}
    kinds_of_block = FULL, _DELTA_RULE
    turns_whole_heads = False

    def kind_of(self, number: int) -> str:
        return _DELTA_RULE if (number + 1) % self.config.size("full_attention_interval", 4) else FULL

    def rope_settings(self, kind: str) -> Settings:
        # These share the frequencies among three axes of an image. A token of text has the same position on all.
        of_images = "mrope_section", "mrope_interleaved"
        return Settings({key: value for key, value in super().rope_settings(kind).items() if key not in of_images})

    def norm(self, tensors: Tensors, name: str, size: int) -> t.LayerNorm:
        return tensors.rms_norm(name, size, self.epsilon, offset=1)

    def mix_tokens(self, block: Block, x: Tensor) -> Tensor:
        return self._attention(block, x) if block.kind == FULL else self._delta_rule(block, x)

    def _attention(self, block: Block, x: Tensor) -> Tensor:
        tensors, size = block.tensors, self.head_size
        both, k, v = (
            tensors.linear(f"self_attn.{name}_proj", heads * size, self.hidden, self.has_bias(name))
            for name, heads in (("q", 2 * self.heads), ("k", self.key_heads), ("v", self.key_heads))
        )
        parts = both.split([size] * 2 * self.heads)  # each head's query, then its gate
        gate = unary("SIGMOID", block.dense(x, Linear.joined(parts[1::2]), "self_attn/output_gate"))
        q_norm, k_norm = (self.norm(tensors, f"self_attn.{name}_norm", size) for name in "qk")
        return block.attention(x, [Linear.joined(parts[::2]), k, v], self.output_layer(tensors), (q_norm, k_norm), gate)

    def _delta_rule(self, block: Block, x: Tensor) -> Tensor:
        config, layers = self.config, block.layers
        tensors = Tensors(block.tensors.floats, f"{block.tensors.prefix}linear_attn.")
        key_heads, key_size = config.size("linear_num_key_heads", 16), config.size("linear_key_head_dim", 128)
        heads, size = config.size("linear_num_value_heads", 32), config.size("linear_value_head_dim", 128)
        if heads % key_heads:
            raise FormatError("`linear_num_key_heads` must divide `linear_num_value_heads`")
        channels = 2 * key_heads * key_size + heads * size
        qkv, z, a, b = (
            block.dense(x, tensors.linear(f"in_proj_{name}", outputs, self.hidden), f"self_attn/in_proj_{name}")
            for name, outputs in (("qkv", channels), ("z", heads * size), ("a", heads), ("b", heads))
        )
        step = _softplus(layers.release(a) + constant(tensors.array("dt_bias", heads)))
        log_decay = step * constant(-np.exp(tensors.array("A_log", heads)))
        kernel = constant(tensors.array("conv1d.weight", channels, 1, config.size("linear_conv_kernel_dim", 4)))
        main = t.LinearAttentionParam(
            attn_type="gated_delta_rule",
            num_k_heads=key_heads,
            num_v_heads=heads,
            head_k_dim=key_size,
            head_v_dim=size,
            use_qk_l2norm=True,
        )
        by_head = layers.recur(qkv, [log_decay, unary("SIGMOID", layers.release(b))], kernel, main)
        normed = layers.regroup(block.norm(by_head, tensors.rms_norm("norm", size, self.epsilon)), heads * size)
        output = tensors.linear("out_proj", self.hidden, heads * size)
        return block.dense(layers.times_silu(normed, z), output, "self_attn/out_proj")


def _softplus(x: Tensor) -> Tensor:
    """Metal lacks MNN's own op. This form of log(1 + small) keeps the digits of a slow decay, in float16 too."""
    small = unary("EXP", unary("NEG", unary("ABS", x)))
    return maximum(x, 0) + unary("ATANH", small / (small + 2)) * 2
