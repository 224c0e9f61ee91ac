"""Gemma 3: most blocks slide, and each part of a block has a norm after it as well as before."""

import math
from functools import partial

import numpy as np

from graphopt.frontends.huggingface.architecture import FULL, SLIDING
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.families.llama import Llama
from graphopt.frontends.huggingface.layers import HeadNorms
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.ops.compute import unary
from graphopt.mnn import tables as t

_WRITERS = "post_attention_layernorm", "post_feedforward_layernorm"  # of the stream
_MOST_IN_THE_STREAM = 2**15  # half of float16's range; the rest is for the embedding


class Gemma3(Llama):
    """The stream of a trained Gemma passes float16's range, so here it is held times a power of two.

    That changes no result, since only norms read it, and only norms write it.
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
        attention_norm, mlp_norm = (
            tensors.rms_norm(name, self.hidden, self.epsilon, offset=1, factor=self._scale) for name in _WRITERS
        )
        x = stream.normed(self.norm(tensors, "input_layernorm", self.hidden))
        stream.add(block.norm(self.mix_tokens(block, x), attention_norm))
        x = stream.normed(self.norm(tensors, "pre_feedforward_layernorm", self.hidden))
        stream.add(block.norm(block.mlp(x, *self.mlp_layers(tensors), partial(unary, "GELU")), mlp_norm))

    def norm(self, tensors: Tensors, name: str, size: int) -> t.LayerNorm:
        """Of the stream."""
        return tensors.rms_norm(name, size, self.epsilon * self._scale**2, offset=1)

    def head_norms(self, tensors: Tensors) -> HeadNorms:
        # MNN's attention divides by the root of the head size, and Gemma's by that of another number.
        factor = math.sqrt(self.head_size / self.config.number("query_pre_attn_scalar", 256))
        q = tensors.rms_norm("self_attn.q_norm", self.head_size, self.epsilon, offset=1, factor=factor)
        return q, tensors.rms_norm("self_attn.k_norm", self.head_size, self.epsilon, offset=1)
