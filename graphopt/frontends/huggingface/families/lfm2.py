"""LFM2: most blocks have a short gated convolution in place of attention."""

from graphopt.errors import FormatError
from graphopt.frontends.huggingface.architecture import FULL, Architecture
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.builder import constant
from graphopt.mnn import tables as t

_CONVOLUTION = "conv"
_OLD_KEYS = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}  # which win over the new


class Lfm2(Architecture):
    class_names = ("Lfm2ForCausalLM",)
    defaults = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    harmless = Architecture.harmless | {"conv_bias": (False,), "block_use_swiglu": (True,)}
    kinds_of_block = FULL, _CONVOLUTION
    epsilon_key = "norm_eps"

    def __init__(self, config: Settings) -> None:
        super().__init__(Settings(config | {new: config[old] for old, new in _OLD_KEYS.items() if old in config}))

    def kind_of(self, number: int) -> str:
        if not isinstance(listed := self.config.get("full_attn_idxs"), list | None):
            raise FormatError("`full_attn_idxs` must be a list")
        return FULL if listed is None or number in listed else _CONVOLUTION

    def write_block(self, block: Block) -> None:
        stream, tensors, inner = block.stream, block.tensors, self._inner_size()
        x = stream.normed(tensors.rms_norm("operator_norm", self.hidden, self.epsilon))
        stream.add(self._attention(block, x) if block.kind == FULL else self._convolution(block, x))
        x = stream.normed(tensors.rms_norm("ffn_norm", self.hidden, self.epsilon))
        gate, up = (tensors.linear(f"feed_forward.{name}", inner, self.hidden) for name in ("w1", "w3"))
        stream.add(block.mlp(x, gate, up, tensors.linear("feed_forward.w2", self.hidden, inner)))

    def last_norm(self, tensors: Tensors) -> t.LayerNorm:
        return tensors.rms_norm("embedding_norm", self.hidden, self.epsilon)

    def _attention(self, block: Block, x: Tensor) -> Tensor:
        tensors, size = block.tensors, self.head_size
        qkv = [
            tensors.linear(f"self_attn.{name}_proj", heads * size, self.hidden)
            for name, heads in (("q", self.heads), ("k", self.key_heads), ("v", self.key_heads))
        ]
        q, k = (tensors.rms_norm(f"self_attn.{name}_layernorm", size, self.epsilon) for name in "qk")
        return block.attention(x, qkv, tensors.linear("self_attn.out_proj", self.hidden, self.heads * size), (q, k))

    def _convolution(self, block: Block, x: Tensor) -> Tensor:
        tensors, size = block.tensors, self.hidden
        projected = block.dense(x, tensors.linear("conv.in_proj", 3 * size, size), "self_attn/in_proj")
        kernel = constant(tensors.array("conv.conv.weight", size, 1, self.config.size("conv_L_cache", 3)))
        main = t.LinearAttentionParam(
            attn_type="short_conv", num_k_heads=1, num_v_heads=1, head_k_dim=size, head_v_dim=size
        )
        unread = constant([[[0.0]]])  # the op takes two gates, but this type has none
        mixed = block.layers.recur(projected, [unread, unread], kernel, main)
        return block.dense(mixed, tensors.linear("conv.out_proj", size, size), "self_attn/out_proj")

    def _inner_size(self) -> int:
        config, size = self.config, self.config.size("intermediate_size", 12288)
        if not config.flag("block_auto_adjust_ff_dim", True):
            return size
        size = 2 * size // 3
        if config["block_ffn_dim_multiplier"] is None:
            return size
        step = config.size("block_multiple_of", 256)
        return -(-int(size * config.number("block_ffn_dim_multiplier")) // step) * step
