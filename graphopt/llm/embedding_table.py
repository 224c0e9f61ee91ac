"""The embedding table of an embedding model: its bit width, and its line in the report.

It has a file of its own, outside the graph, and is often half of the model.
"""

from dataclasses import replace

from graphopt.graph.program import Program
from graphopt.llm import token_table
from graphopt.llm.folder import LlmFolder, json_payload, llm_folder_of
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import BitPacked
from graphopt.quantization.algorithms.nearest import encode
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.reports import QuantizedLayer, QuantizeReport, UntouchedLayer
from graphopt.quantization.weights.layers import find_layers

BLOCK = 64
_ROOM_FOR_SETTINGS = 1024  # bytes, for those that are written last


def table_bits_for(program: Program, options: QuantizeOptions) -> int:
    """Within a size, the table gets a width only if the layers can have about as much."""
    table = token_table.separate_table(program.document)
    if table is None or folder_of(program.document).new_files is None or options.embedding_bits == "keep":
        return 16
    if isinstance(options.embedding_bits, int):
        return options.embedding_bits
    if options.max_size is None:
        return 16 if options.bit_width in (16, 32) else 8
    in_layers = sum(layer.values.size for layer in find_layers(program)[0])
    room = 8 * (options.max_size - bytes_beside_the_model(program.document) + table.nbytes)
    scale_bits = 64 / BLOCK
    if room >= 16 * table.values.size + 17 * in_layers:
        return 16
    return 8 if room >= (8 + scale_bits) * table.values.size + (4.5 + scale_bits) * in_layers else 4


def put_table(document: Document, bits: int) -> QuantizedLayer | UntouchedLayer | None:
    """Returns its line in the report."""
    if (table := token_table.separate_table(document)) is None:
        return None
    if bits == 16:
        is_new = folder_of(document).new_files is not None
        reason = "the engine reads no wider table" if is_new else "it can be changed only as a checkpoint is converted"
        return UntouchedLayer(table.name, "Embedding", table.encoding.name, table.nbytes, reason)
    rows, hidden = table.shape[:2]
    block = hidden if hidden % BLOCK else BLOCK
    encoded = encode(table.values, rows, BitPacked(bits, block, centered=True), document.spill, may_clip=bits < 8)
    token_table.put_separate_table(document, encoded)
    return QuantizedLayer(
        name=table.name,
        kind="Embedding",
        shape=[rows, hidden],
        encoding_before=table.encoding.name,
        encoding_after=encoded.encoding.name,
        bytes_before=table.nbytes,
        bytes_after=encoded.nbytes,
        block=block,
        calibrated=False,
        error=encoded.error,
        note=None,
    )


def with_table(report: QuantizeReport, table: QuantizedLayer | UntouchedLayer | None) -> QuantizeReport:
    def added(totals: dict[str, int], encoding: str, nbytes: int) -> dict[str, int]:
        return totals | {encoding: totals.get(encoding, 0) + nbytes}

    if table is None:
        return report
    if isinstance(table, UntouchedLayer):
        before = after = table.encoding, table.bytes
        report = replace(report, left_alone=[table, *report.left_alone])
    else:
        before, after = (table.encoding_before, table.bytes_before), (table.encoding_after, table.bytes_after)
        report = replace(report, layers=[table, *report.layers])
    return replace(
        report, bytes_before=added(report.bytes_before, *before), bytes_after=added(report.bytes_after, *after)
    )


def bytes_beside_the_model(document: Document) -> int:
    llm = folder_of(document)
    if llm.new_files is None:
        return sum(path.stat().st_size for path in llm.other_files()) + _ROOM_FOR_SETTINGS
    files = [*llm.new_files.values(), *map(json_payload, llm.configs.values())]
    return sum(file.nbytes for file in files) + _ROOM_FOR_SETTINGS


def folder_of(document: Document) -> LlmFolder:
    llm = llm_folder_of(document)
    assert llm is not None
    return llm
