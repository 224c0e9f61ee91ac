"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: Llama, with the layers that read one input stored as one."""

from graphopt.frontends.huggingface.architecture import FULL, SLIDING
from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.families.llama import Llama
from graphopt.frontends.huggingface.layers import Linear
from graphopt.frontends.huggingface.rope import rope_type
from graphopt.frontends.huggingface.settings import Settings


class Phi3(Llama):
    class_names = ("Phi3ForCausalLM",)
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    harmless = Llama.harmless | {"layer_types": (), "attention_bias": (False,), "mlp_bias": (False,)}
    turns_whole_heads = False

    def kind_of(self, number: int) -> str:
        return FULL if self.config.get("sliding_window") is None else SLIDING

    def rope_settings(self, kind: str) -> Settings:
        rope = super().rope_settings(kind)
        is_old_name = rope_type(rope) in ("su", "yarn")  # in this family, both mean longrope
        return Settings(rope | {"rope_type": "longrope"}) if is_old_name else rope

    def qkv_layers(self, tensors: Tensors) -> list[Linear]:
        sizes = [heads * self.head_size for heads in (self.heads, self.key_heads, self.key_heads)]
        return tensors.linear("self_attn.qkv_proj", sum(sizes), self.hidden).split(sizes)

    def mlp_layers(self, tensors: Tensors) -> tuple[Linear, Linear, Linear]:
        inner = self.config.size("intermediate_size")
        gate, up = tensors.linear("mlp.gate_up_proj", 2 * inner, self.hidden).split([inner, inner])
        return gate, up, tensors.linear("mlp.down_proj", self.hidden, inner)
