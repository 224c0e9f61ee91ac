"""What a model holds, found without reading its weights."""

import heapq
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphopt.compat.releases import oldest_runtime
from graphopt.errors import GraphoptError
from graphopt.external.weight_files import mnn_source_of
from graphopt.mnn.contents import encoding_name, main_shape
from graphopt.mnn.document import Document
from graphopt.mnn.metadata import metadata_of
from graphopt.mnn.records import Record, records
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import Input
from graphopt.mnn.version import OLDEST
from graphopt.wire.flatbuf.table import has_unknown, unknown_fields, walk

_LARGEST = 10


@dataclass(frozen=True)
class InputInfo:
    name: str
    shape: list[int]  # -1 for a dynamic dimension
    dtype: str
    layout: str


@dataclass(frozen=True)
class EncodingInfo:
    encoding: str
    records: int
    inline_bytes: int
    external_bytes: int


@dataclass(frozen=True)
class RecordInfo:
    op: str
    type: str
    shape: list[int]
    encoding: str
    bytes: int
    external: bool


@dataclass(frozen=True)
class OnnxInfo:
    opset: int | None
    producer: str
    converts: bool
    refusals: list[str]
    advice: str


@dataclass(frozen=True)
class TfliteInfo:
    description: str
    converts: bool
    refusals: list[str]
    advice: str
    state: list[str] = field(default_factory=list)  # the inputs that its conversion adds, if it converts


@dataclass(frozen=True)
class InspectReport:
    """A record's bytes include its bias and scales. Records that share their bytes each count them."""

    model: str | None
    model_bytes: int | None
    weights: str | None  # the default weight file, if any record is external
    weight_bytes: int | None  # None if that file is missing
    fingerprinted: bool
    mnn_version: str | None
    inputs: list[InputInfo]
    outputs: list[str]
    subgraphs: list[str]
    ops: int
    op_counts: dict[str, int]
    inline_bytes: int
    external_bytes: int
    encodings: list[EncodingInfo]
    largest: list[RecordInfo]
    unknown_fields: list[str]  # from a newer MNN
    min_runtime: str = str(OLDEST)  # the oldest MNN release that runs it
    min_runtime_reason: str | None = None  # what rules out those before
    biz_code: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    onnx: OnnxInfo | None = None  # for an ONNX model, whose `min_runtime` is that of its conversion
    tflite: TfliteInfo | None = None  # the same for a TFLite model


def inspect_document(document: Document) -> InspectReport:
    net, main = document.net, Scope(document.net)
    tensors = [_record_info(document, record) for record in records(net)]
    counts = Counter(op.type.name for scope in scopes(net) for op in scope.ops)
    source = mnn_source_of(document)
    weights = source.weights if isinstance(source.weights, Path) and any(document.external.values()) else None
    release, reason = oldest_runtime(document)
    metadata = {}
    with suppress(GraphoptError):  # which is for `check` to report
        metadata = metadata_of(net)
    return InspectReport(
        model=str(document.path) if document.path else None,
        model_bytes=source.model_bytes or None,
        weights=str(weights) if weights else None,
        weight_bytes=weights.stat().st_size if weights and os.path.isfile(weights) else None,
        fingerprinted=source.fingerprint is not None,
        mnn_version=net.extraInfo.version if net.extraInfo else None,
        inputs=_inputs(main),
        outputs=[main.tensor_names[tensor] for tensor in main.outputs()],
        subgraphs=[subgraph.name or "" for subgraph in net.subgraphs or ()],
        ops=counts.total(),
        op_counts=dict(counts.most_common()),
        unknown_fields=_unknown_fields(document),
        min_runtime=release,
        min_runtime_reason=reason,
        biz_code=net.bizCode,
        metadata=metadata,
        **weight_fields(tensors),
    )


def weight_fields(tensors: list[RecordInfo]) -> dict[str, Any]:
    """The report's fields that sum up the weights."""
    by_encoding: defaultdict[str, list[RecordInfo]] = defaultdict(list)
    for tensor in tensors:
        by_encoding[tensor.encoding].append(tensor)
    encodings = [
        EncodingInfo(name, len(group), _bytes(group, external=False), _bytes(group, external=True))
        for name, group in by_encoding.items()
    ]
    return {
        "inline_bytes": _bytes(tensors, external=False),
        "external_bytes": _bytes(tensors, external=True),
        "encodings": sorted(encodings, key=lambda info: -info.inline_bytes - info.external_bytes),
        "largest": heapq.nlargest(_LARGEST, tensors, key=lambda tensor: tensor.bytes),
    }


def _bytes(tensors: list[RecordInfo], *, external: bool) -> int:
    return sum(tensor.bytes for tensor in tensors if tensor.external == external)


def _record_info(document: Document, record: Record) -> RecordInfo:
    encoding = "unknown" if record.table in document.opaque else encoding_name(record)
    shape, nbytes = list(main_shape(record)), document.size_of(record)
    return RecordInfo(record.name, record.op.type.name, shape, encoding, nbytes, document.is_external(record))


def _inputs(scope: Scope) -> list[InputInfo]:
    return [
        InputInfo(
            name=scope.tensor_names[op.outputs[0]],
            shape=[size if size > 0 else -1 for size in op.main.dims or ()],
            dtype={"DT_FLOAT": "float32"}.get(op.main.dtype.name, op.main.dtype.name.removeprefix("DT_").lower()),
            layout=op.main.dformat.name,
        )
        for op in scope.input_ops()
        if isinstance(op.main, Input) and op.outputIndexes
    ]


def _unknown_fields(document: Document) -> list[str]:
    tables = walk(document.net) if has_unknown(document.net) else ()
    found = (f"{type(table).__name__}: {u.what} in slot {u.slot}" for table in tables for u in unknown_fields(table))
    return list(dict.fromkeys(found))
