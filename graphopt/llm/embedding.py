"""Look up rows of a folder's token table, as the engine does."""

from collections.abc import Callable, Sequence

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import Packed
from graphopt.mnn.encodings.levels import dequantised, packed_levels
from graphopt.mnn.values import Array, Values, stored_values
from graphopt.mnn.weights import Weights


def table_of(document: Document) -> Callable[[Sequence[int]], Array]:
    assert document.llm is not None
    values, width = _values(document), document.llm.setting("hidden_size")

    def rows(ids: Sequence[int]) -> Array:
        if max(ids) >= values.size // width:
            raise UnsupportedError(f"{document.name}: its tokenizer gives the id {max(ids)}, which its table lacks")
        return np.stack([values.read(number * width, (number + 1) * width) for number in ids]).astype(np.float32)

    return rows


def _values(document: Document) -> Values:
    llm = document.llm
    assert llm is not None
    for weights in map(Weights.of, document.net.oplists or ()):
        if weights and document.is_token_table(weights):
            return weights.values()
    if (tie := llm.table_settings()) is None:
        return stored_values(llm.file(llm.table_file), "bfloat16")
    if llm.embeddings:
        stream, scales = llm.embeddings.stream, llm.embeddings.scales
    else:
        data = llm.file(llm.table_file)
        stream, scales = data.slice(0, tie["alpha_offset"]), data.slice(tie["alpha_offset"], tie["alpha_size"])
    if tie["quant_bit"] == 16:
        return stored_values(stream, "float16")
    count, block = stream.nbytes * 8 // tie["quant_bit"], tie["quant_block"] or llm.setting("hidden_size")
    numbers = stored_values(scales, "float16" if tie.get("alpha_dtype") in ("fp16", 1) else "float32")
    levels = packed_levels(stream, count, Packed(tie["quant_bit"], block).table)
    return dequantised(levels, numbers, numbers.size == count // block, 0)
