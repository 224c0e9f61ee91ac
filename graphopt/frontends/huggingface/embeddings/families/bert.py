"""BERT, and the models that call themselves so, such as MiniLM, E5 and BGE."""

from typing import ClassVar

from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.embeddings.encoder import BlockNames, Encoder
from graphopt.mnn.values import Array


class Bert(Encoder):
    roots: ClassVar[tuple[str, ...]] = ("bert.",)
    block_names = BlockNames(
        prefix="encoder.layer.{}.",
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        last_norm="output.LayerNorm",
    )

    def added_to_every_token(self, tensors: Tensors) -> Array:
        """A single text is all of the first type."""
        types = self.config.size("type_vocab_size", 2)
        return tensors.array("embeddings.token_type_embeddings.weight", types, self.hidden)[:1]
