"""Checks of how records are stored."""

import os
from collections.abc import Iterator
from contextlib import suppress

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.report import Finding
from graphopt.external.binding import ignores_external_path
from graphopt.external.placement import UNJUDGED, obstacles
from graphopt.external.weight_files import default_weight_path, mnn_source_of
from graphopt.llm.folder import CONFIG, LlmFolder, cache_patterns, llm_folder_of
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT32, encoding_of
from graphopt.mnn.records import Record, external_of, records, size_of
from graphopt.mnn.tables import Blob, Convolution2D, DataType, LayerNorm, Scale
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.wire.flatbuf.table import Table, has_unknown

_CURE = "`graphopt externalize` repairs this"
_MAX_32_BIT_OFFSET = 2**31 - 1  # the runtime seeks with a C `long`


def stored_record_findings(record: Record) -> Iterator[Finding]:
    """For an external record as the file has it: loading repairs these faults, so they are gone afterwards."""
    sizes = (external_of(record.table) or [0])[1:]
    match record.table:
        case Blob(dataType=DataType.DT_HALF, uint8s=stub):
            if stub is None or (not size_of(stub) and record.scope.name is not None):
                yield error("unsafe-external", f"{record} is float16 and external, but lacks its inline stub; {_CURE}")
        case Convolution2D(bias=bias) as conv:
            if encoding_of(conv) == FLOAT32:
                lacks_bias = record.op.type in CONVOLUTIONS | DECONVOLUTIONS and not any(sizes[1:])
            else:
                lacks_bias = len(sizes) < 3 and not size_of(bias)
            if lacks_bias:
                yield error("unsafe-external", f"{record} is external without a bias; {_CURE}")
        case LayerNorm() if len(sizes) < 2 or not sizes[0]:
            yield error("unsafe-external", f"{record} is external without both gamma and beta; {_CURE}")
    path = record.op.externalPath
    if path and ignores_external_path(record):
        yield warning("external-path", f"{record} has an externalPath, but the runtime reads the default file for it")
    elif path and not os.path.isabs(path):
        yield warning("external-path", f"the runtime looks for {path} in the working directory, not beside the model")


def placement_findings(document: Document) -> Iterator[Finding]:
    for record, reason in obstacles(document.net):
        judged = not has_unknown(record.op) and record.op.type not in UNJUDGED
        if reason and judged and document.is_external(record):
            cure = "" if record.table in document.opaque else f"; {_CURE}"
            yield error("unsafe-external", f"{record} must not be external: {reason}{cure}")
    external = [record for record in records(document.net) if document.is_external(record)]
    # The runtime rebuilds these in a buffer that it frees at once, and these back ends read it later.
    if norms := [record for record in external if isinstance(record.table, Scale | LayerNorm)]:
        yield warning(
            "npu",
            f"the Core ML, NNAPI and QNN back ends cannot read an external Scale or LayerNorm, such as {norms[0]} "
            f"({len(norms):,} in all); give those back ends an inline model",
        )
    if external and any(source.size > _MAX_32_BIT_OFFSET for source in document.source.weight_files):
        yield warning("32-bit", "its weight file is over 2 GiB, which a 32-bit build of MNN cannot read to the end")


def llm_findings(document: Document, externals: dict[Table, list[int]]) -> Iterator[Finding]:
    llm = llm_folder_of(document)
    if llm is None:
        return
    if not llm.weight_path.is_file():
        yield error("llm-folder", f"MNN's LLM engine does not start without {llm.weight_path}")
    if llm.named_config_path != llm.config_path:
        yield error("llm-folder", f"{CONFIG} names {llm.named_config_path} as its `llm_config`, which is missing")
    yield from _cache_findings(llm)
    if not llm.token_table or not (tie := llm.tie()):
        return
    if tie.get("quant_bit") not in (4, 8, 16):
        yield error("llm-folder", f"the LLM engine cannot read an embedding table of {tie.get('quant_bit')} bits")
    start, scales = tie["weight_offset"], tie["alpha_offset"]
    end = scales + llm.token_table.scales.nbytes
    touched = {table: at for table, at in externals.items() if at[0] < end and start < sum(at)}
    if touched and not any(_table_range(table, at) == (start, scales, end) for table, at in touched.items()):
        yield error(
            "llm-folder", f"the offsets in {llm.tie_path.name} are stale: they do not point at a layer's weights"
        )


def _cache_findings(llm: LlmFolder) -> Iterator[Finding]:
    with suppress(OSError):  # a running engine may delete its cache
        written = max(path.stat().st_mtime_ns for path in (llm.model_path, llm.weight_path) if path.exists())
        if stale := [file for file in llm.cache_files(llm.folder) if file.stat().st_mtime_ns < written]:
            message = f"the mmap cache {cache_patterns(stale)} is older than the weights, so replies will be nonsense"
            yield error("llm-cache", f"{message}; delete it")


def _table_range(table: Table, external: list[int]) -> tuple[int, int, int] | None:
    if not isinstance(table, Convolution2D) or (encoding := encoding_of(table)) == FLOAT32:
        return None
    return external[0] + encoding.header_bytes(table), sum(external[:2]), sum(external[:3])


def shared_file_findings(document: Document) -> Iterator[Finding]:
    if name := mnn_source_of(document).shared_file:
        own = document.path and default_weight_path(document.path)
        otherwise = f"reads {own}, and answers wrongly" if own and own.exists() else "finds no weights"
        yield warning(
            "shared-weights", f'the app must call setExternalFile with the path of "{name}", or MNN {otherwise}'
        )
