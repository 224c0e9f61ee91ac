"""Mistral: Llama, with a sliding window in every block or in none. Ministral lists the blocks that slide."""

from graphopt.frontends.huggingface.architecture import FULL, SLIDING
from graphopt.frontends.huggingface.families.llama import Llama


class Mistral(Llama):
    class_names = "MistralForCausalLM", "MinistralForCausalLM"
    defaults = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    kinds_of_block = FULL, SLIDING

    def kind_of(self, number: int) -> str:
        return FULL if self.config["sliding_window"] is None else SLIDING
