"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values. The later blocks may slide."""

from graphopt.frontends.huggingface.architecture import FULL, SLIDING
from graphopt.frontends.huggingface.families.llama import Llama


class Qwen2(Llama):
    class_names = ("Qwen2ForCausalLM",)
    defaults = {"sliding_window": 4096, "max_window_layers": 28}
    kinds_of_block = FULL, SLIDING

    def has_bias(self, projection: str) -> bool:
        return projection != "o"

    def kind_of(self, number: int) -> str:
        if not (self.config.flag("use_sliding_window") and self.config["sliding_window"]):
            return FULL
        first = self.config.size("max_window_layers") if self.config["max_window_layers"] else 0
        return SLIDING if number >= first else FULL
