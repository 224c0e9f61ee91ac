"""What the engine feeds a language model, so that it can be run without the engine."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.llm.engine import Engine, written_out
from graphopt.llm.folder import LlmFolder, llm_folder_of
from graphopt.llm.texts import SELF, read_texts
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import BitPacked
from graphopt.mnn.encodings.dequantize import bit_packed_values, dequantized
from graphopt.mnn.interface import interface_of
from graphopt.mnn.values import Array, Values, stored_values
from graphopt.mnn.weights import Weights
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.target import calibration_target

_TOKENS = 64  # few, since `profile` runs the model on them once for each layer


def arrays_of(document: Document, text: str) -> list[Arrays]:
    """A few samples of the text."""
    with written_out(document) as folder, Runtime() as runtime:
        engine = Engine(runtime, folder, calibration_target(low_memory=True))
        samples = (
            engine.own_samples(_TOKENS, _TOKENS, None) if text == SELF else engine.windows(read_texts(Path(text)), 1)
        )
    look_up, names = table_of(document), [port.name for port in interface_of(document.net).inputs]
    heads, llm = [ids[:_TOKENS] for ids in samples], llm_folder_of(document)
    assert llm is not None
    known = ({"input_ids": look_up(ids)[:, None], **fixed_inputs(llm, len(ids))} for ids in heads)
    return [{name: array for name, array in arrays.items() if name in names} for arrays in known]


def fixed_inputs(llm: LlmFolder, tokens: int) -> Arrays:
    """All but the rows of the token table."""
    hidden = np.full((1, 1, tokens, tokens), np.finfo(np.float32).min)
    mask = np.triu(hidden, 1)
    if llm.setting("attention_type") == "mix":  # the second mask is for the layers with a sliding window
        mask = np.stack([mask, mask + np.tril(hidden, -llm.setting("sliding_window", 0) or -tokens)])
    return {
        "attention_mask": mask,
        "position_ids": np.tile(np.arange(tokens, dtype=np.int32), (3 if llm.setting("is_mrope") else 1, 1)),
        "logits_index": np.zeros(1, np.int32),
    }


def table_of(document: Document) -> Callable[[Sequence[int]], Array]:
    llm = llm_folder_of(document)
    assert llm is not None
    values, hidden = table_values(document), llm.setting("hidden_size")

    def rows(ids: Sequence[int]) -> Array:
        if max(ids) >= values.size // hidden:
            raise UnsupportedError(
                f"{document.name}: its tokenizer gives the id {max(ids)}, which its embedding table lacks"
            )
        return rows_of(values, hidden, ids)

    return rows


def rows_of(values: Values, length: int, numbers: Sequence[int]) -> Array:
    return np.stack([values.read(number * length, (number + 1) * length) for number in numbers]).astype(np.float32)


def table_values(document: Document) -> Values:
    llm = llm_folder_of(document)
    assert llm is not None
    for weights in map(Weights.of, document.net.oplists or ()):
        if weights and document.is_token_table(weights):
            return weights.values()
    if (tie := llm.table_settings()) is None:
        return stored_values(llm.file(llm.table_file), "bfloat16")
    if llm.token_table:
        stream, scales = llm.token_table.stream, llm.token_table.scales
    else:
        data = llm.file(llm.table_file)
        stream, scales = data.slice(0, tie["alpha_offset"]), data.slice(tie["alpha_offset"], tie["alpha_size"])
    if tie["quant_bit"] == 16:
        return stored_values(stream, "float16")
    count, block = stream.nbytes * 8 // tie["quant_bit"], tie["quant_block"] or llm.setting("hidden_size")
    numbers = stored_values(scales, "float16" if tie.get("alpha_dtype") in ("fp16", 1) else "float32")
    levels = bit_packed_values(stream, count, BitPacked(tie["quant_bit"], block).table)
    return dequantized(levels, numbers, numbers.size == count // block, 0)
