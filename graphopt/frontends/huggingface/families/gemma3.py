"""Gemma 3: most blocks slide, and each part of a block has a norm after it as well as before."""

import math
from functools import partial

import numpy as np

from graphopt.frontends.huggingface.architecture import FULL, SLIDING
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.families.llama import Llama
from graphopt.frontends.huggingface.layers import HeadNorms, Linear
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.compute import unary
from graphopt.mnn import tables as t
from graphopt.mnn.values import Array
from graphopt.storage.scaled import scaled

_WRITERS = "post_attention_layernorm", "post_feedforward_layernorm"  # of the stream
_BEFORE_MLP = "pre_feedforward_layernorm"
_MOST_IN_THE_STREAM = 2**15  # half of float16's range; the rest is for the embedding
_MOST_TYPICAL_PRODUCT = 2**12  # which leaves room for both factors to be four times as large
_BOOSTS, _ROWS_AT_ONCE = (32, 16, 8, 4, 2), 256


class Gemma3(Llama):
    """A trained Gemma's stream is too large for float16, and some products in its MLPs are too small.

    So here each is held times a power of two. That changes no result, since only norms read them.
    """

    class_names = "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
    }
    harmless = Llama.harmless | {
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
        "mlp_bias": (False,),
    }
    kinds_of_block = FULL, SLIDING
    _scale = 1.0

    def kind_of(self, number: int) -> str:
        return SLIDING if (number + 1) % self.config.size("sliding_window_pattern", 6) else FULL

    def rope_settings(self, kind: str) -> Settings:
        config, own = self.config, self.config.part("rope_parameters").part(kind)
        if kind == SLIDING:
            return Settings({"rope_theta": config.number("rope_local_base_freq", 1e4)} | own)
        return Settings({"rope_theta": config.number("rope_theta", 1e6)} | own | config.part("rope_scaling"))

    def begin(self, tensors: Tensors) -> float:
        names = (f"{self.block_names.format(n)}{name}.weight" for n in range(self.blocks) for name in _WRITERS)
        gains = np.sum([abs(1 + tensors.array(name, self.hidden)) for name in names], 0, np.float64)
        most = gains.max() * math.sqrt(self.hidden)  # whatever the input, as a norm's result has that length
        if _MOST_IN_THE_STREAM < most < math.inf:
            self._scale = 2.0 ** -math.ceil(math.log2(most / _MOST_IN_THE_STREAM))
        return math.sqrt(self.hidden) * self._scale

    def write_block(self, block: Block) -> None:
        stream, tensors = block.stream, block.tensors

        def add(y: Tensor, norm: str, boost: float = 1) -> None:
            stream.add(block.norm(y, tensors.rms_norm(norm, self.hidden, self.epsilon * boost**2, 1, self._scale)))

        add(self.mix_tokens(block, stream.normed(self.norm(tensors, "input_layernorm", self.hidden))), _WRITERS[0])
        gate, up, down = self.mlp_layers(tensors)
        boost = _boost(gate, up, 1 + tensors.array(f"{_BEFORE_MLP}.weight", self.hidden))
        up = up._replace(weight=scaled(up.weight, np.array([[boost]])))
        x = stream.normed(self.norm(tensors, _BEFORE_MLP, self.hidden))
        add(block.mlp(x, gate, up, down, partial(unary, "GELU")), _WRITERS[1], boost)

    def norm(self, tensors: Tensors, name: str, size: int) -> t.LayerNorm:
        """Of the stream."""
        return tensors.rms_norm(name, size, self.epsilon * self._scale**2, offset=1)

    def head_norms(self, tensors: Tensors) -> HeadNorms:
        # MNN's attention divides by the root of the head size, and Gemma's by that of another number.
        factor = math.sqrt(self.head_size / self.config.number("query_pre_attn_scalar", 256))
        q = tensors.rms_norm("self_attn.q_norm", self.head_size, self.epsilon, offset=1, factor=factor)
        return q, tensors.rms_norm("self_attn.k_norm", self.head_size, self.epsilon, offset=1)


def _boost(gate: Linear, up: Linear, gain: Array) -> float:
    """A factor for the products that the down layer reads, as large as their typical size allows.

    In float16, MNN cannot round activations of about 1e-4 to 8 bits, and the next norm would magnify that error.
    """

    def typical_outputs(layer: Linear) -> Array:
        sizes = [min(_ROWS_AT_ONCE, layer.outputs - at) for at in range(0, layer.outputs, _ROWS_AT_ONCE)]
        parts = (part.weight.array(np.float32).reshape(part.outputs, -1) for part in layer.split(sizes))
        return np.concatenate([np.sqrt(np.square(rows) @ np.square(gain)) for rows in parts])

    typical = (typical_outputs(gate) * typical_outputs(up)).max()
    return next((boost for boost in _BOOSTS if boost * typical <= _MOST_TYPICAL_PRODUCT), 1)
