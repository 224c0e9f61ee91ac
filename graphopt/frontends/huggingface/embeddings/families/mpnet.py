"""MPNet: BERT without token types, and with a learned bias on attention for each distance between two tokens."""

import numpy as np

from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.embeddings.encoder import BlockNames, Encoder, named_table
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import gather, permute, unsqueeze

# The first distance of each bucket. Keys that come after their query have a second set of buckets.
_BUCKETS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)


class MPNet(Encoder):
    roots = ("mpnet.",)
    block_names = BlockNames(
        prefix="encoder.layer.{}.",
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        last_norm="output.LayerNorm",
    )

    def first_position(self) -> int:
        return 2

    def attention_bias(self, tensors: Tensors, positions: Tensor, most: int) -> Tensor:
        by_bucket = tensors.array("encoder.relative_attention_bias.weight", 2 * len(_BUCKETS), self.heads)
        offsets = np.arange(1 - most, most)  # of a key from its query
        buckets = np.searchsorted(_BUCKETS, np.abs(offsets), side="right") - 1 + len(_BUCKETS) * (offsets > 0)
        by_offset = named_table(by_bucket[buckets], "attention_bias")
        rows = unsqueeze(positions + (most - 1), [0]) - unsqueeze(positions, [1])
        return permute(gather(by_offset, rows, 0), [2, 0, 1])
