"""Compare two models op by op."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from graphopt.analysis.reports import Difference, DiffReport
from graphopt.errors import FormatError
from graphopt.flatbuf.compare import differences
from graphopt.flatbuf.table import OpenEnum, Table, changed
from graphopt.mnn.contents import encoding_name, main_shape, main_values
from graphopt.mnn.document import Document
from graphopt.mnn.records import Record, op_records
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import Blob, Convolution2D, Op, SubGraphProto
from graphopt.mnn.weights import Weights
from graphopt.runtime.metrics import RelativeError
from graphopt.storage.payload import Payload, same_bytes

# The fields that say how a weight is encoded. A change in them is reported once, as a change of the weights.
_ENCODING_FIELDS = {
    Convolution2D: Weights.FIELDS,
    Blob: ("dataType", "float32s", "uint8s", "int8s", "int32s", "int64s"),
}


def diff_documents(a: Document, b: Document) -> DiffReport:
    """Ops are paired by the name of their first output. Order, tensor numbers and metadata do not count."""
    for source in (*a.sources, *b.sources):
        source.check_digest()
    found = [
        _changed(None, field, getattr(a.net, field), getattr(b.net, field))
        for field in ("usage", "sourceType")
        if getattr(a.net, field) != getattr(b.net, field)
    ]
    scopes_a, scopes_b = ({scope.name: scope for scope in scopes(document.net)} for document in (a, b))
    for name in scopes_a | scopes_b:
        if name in scopes_a and name in scopes_b:
            found += _scope_differences(a, scopes_a[name], b, scopes_b[name])
        else:
            found.append(Difference("removed" if name in scopes_a else "added", None, None, f"subgraph '{name}'"))
    ops_a, ops_b = (sum(len(scope.ops) for scope in found_scopes.values()) for found_scopes in (scopes_a, scopes_b))
    return DiffReport(a.name, b.name, not found, ops_a, ops_b, found)


def _scope_differences(document_a: Document, a: Scope, document_b: Document, b: Scope) -> Iterator[Difference]:
    interface_a, interface_b = _interface(a), _interface(b)
    for key in interface_a | interface_b:
        for path, old, new in differences(interface_a.get(key), interface_b.get(key), key):
            yield _changed(None, path if a.name is None else f"{a.name}:{path}", old, new)
    ops_a, ops_b = _keyed_ops(a), _keyed_ops(b)
    for op_key, op in ops_a.items():
        if op_key not in ops_b:
            yield Difference("removed", a.op_name(op), None, a.describe(op))
            continue
        other = ops_b[op_key]
        yield from _op_differences(a, op, b, other)
        if document_a.opaque or document_b.opaque:
            for record, twin in zip(op_records(a, op), op_records(b, other), strict=False):
                data, twin_data = document_a.opaque.get(record.table), document_b.opaque.get(twin.table)
                if data and twin_data and not same_bytes(data, twin_data):
                    yield Difference("weights", a.op_name(op), None, f"{record}: its external weights differ")
    yield from (Difference("added", b.op_name(op), None, b.describe(op)) for k, op in ops_b.items() if k not in ops_a)


def _interface(scope: Scope) -> dict[str, Any]:
    names = scope.tensor_names
    described = {f"tensor '{names[d.index]}'": changed(d, index=0) for d in scope.describes}
    inputs = [names[tensor] for tensor in scope.table.inputs or ()] if isinstance(scope.table, SubGraphProto) else None
    return {"inputs": inputs, "outputs": [names[tensor] for tensor in scope.outputs()], **described}


def _keyed_ops(scope: Scope) -> dict[tuple[str, int], Op]:
    seen: Counter[str] = Counter()
    keyed = {}
    for op in scope.ops:
        name = scope.tensor_names[op.outputs[0]] if op.outputIndexes else op.name or ""
        keyed[name, seen[name]] = op
        seen[name] += 1
    return keyed


def _by_names(scope: Scope, op: Op) -> Table:
    lists = {field: getattr(op, field) or () for field in ("inputIndexes", "outputIndexes")}
    named: Table = changed(op, **{field: [scope.tensor_names[t] for t in tensors] for field, tensors in lists.items()})
    return named


def _op_differences(scope_a: Scope, a: Op, scope_b: Scope, b: Op) -> Iterator[Difference]:
    name, weights_changed = scope_a.op_name(a), False
    encoding = next((fields for cls, fields in _ENCODING_FIELDS.items() if type(a.main) is cls), ())
    for path, old, new in differences(_by_names(scope_a, a), _by_names(scope_b, b)):
        field = path.replace("Indexes", "s") if "." not in path else path
        if path.endswith(".external"):
            continue
        if path.startswith("main.") and path.split(".")[1] in encoding:
            weights_changed = True
        elif isinstance(old, Payload) and isinstance(new, Payload):
            yield Difference("weights", name, field, f"{scope_a.describe(a)}: the values of {field} differ")
        else:
            yield _changed(name, field, old, new, f"{scope_a.describe(a)}: ")
    if weights_changed and a.main and b.main:
        yield _weights_difference(Record(scope_a, a, a.main), Record(scope_b, b, b.main))


def _weights_difference(a: Record, b: Record) -> Difference:
    before, after = (f"{encoding_name(record)} {list(main_shape(record))}" for record in (a, b))
    distance = None
    if main_shape(a) == main_shape(b) and a.nbytes and b.nbytes:
        with suppress(FormatError):  # `check` says why they cannot be decoded
            distance = _relative_l2(a, b)
    how = "differ" if before == after else f"{before} -> {after}"
    by = "" if distance is None else f", relative L2 {distance:.3g}"
    return Difference("weights", a.name, "weights", f"{a}: weights {how}{by}", distance)


def _relative_l2(a: Record, b: Record) -> float | None:
    values_a, values_b = main_values(a), main_values(b)
    if values_a.size != values_b.size:
        return None
    error = RelativeError()
    with np.errstate(all="ignore"):
        for x, y in zip(values_a.chunks(), values_b.chunks(), strict=True):
            error += RelativeError.of(x.astype(np.float64) - y, x.astype(np.float64))
    return error.l2 if error.reference and math.isfinite(error.l2) else None


def _changed(op: str | None, field: str, old: Any, new: Any, prefix: str = "") -> Difference:
    return Difference("changed", op, field, f"{prefix}{field}: {_shown(old)} -> {_shown(new)}")


def _shown(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, Table):
        return type(value).__name__
    text = value.name if isinstance(value, OpenEnum) else f"{value:.9g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
