"""Compare two models op by op."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from graphopt.analysis.diff.op_pairs import pair_ops
from graphopt.analysis.diff.report import Difference, DiffReport
from graphopt.errors import FormatError
from graphopt.mnn.contents import encoding_name, main_shape, main_values
from graphopt.mnn.document import Document
from graphopt.mnn.records import Record, op_records
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import Blob, Convolution2D, Op, SubGraphProto, TensorDescribe, TensorQuantInfo
from graphopt.mnn.weights import Weights
from graphopt.runtime.metrics import RelativeError
from graphopt.storage.payload import Payload, same_bytes
from graphopt.wire.flatbuf.compare import differences
from graphopt.wire.flatbuf.table import OpenEnum, Table, changed

# The fields that say how a weight is encoded. A change in them is reported once, as a change of the weights.
_ENCODING_FIELDS = {
    Convolution2D: Weights.FIELDS,
    Blob: ("dataType", "float32s", "uint8s", "int8s", "int32s", "int64s"),
}


class Detail(NamedTuple):
    """One way in which an op differs from its twin."""

    kind: Literal["changed", "weights"]
    field: str | None
    text: str
    relative_l2: float | None = None


class OpSummary(NamedTuple):
    type: str
    nbytes: int


class OpChange(NamedTuple):
    """An op of either model, or of both."""

    name: str  # in A, if it is there
    a: OpSummary | None
    b: OpSummary | None
    details: list[Detail]

    @property
    def kind(self) -> Literal["changed", "removed", "added", "same"]:
        if self.a and self.b:
            return "changed" if self.details else "same"
        return "removed" if self.a else "added"

    @property
    def rank(self) -> int:
        """For sorting, with what matters most first."""
        has_new_weights = any(detail.kind == "weights" for detail in self.details)
        return 0 if has_new_weights else 1 + ("changed", "removed", "added", "same").index(self.kind)

    def differences(self) -> list[Difference]:
        side = self.a or self.b
        assert side is not None
        label = f"{side.type} op '{self.name}'"
        if self.a and self.b:
            return [Difference(d.kind, self.name, d.field, f"{label}: {d.text}", d.relative_l2) for d in self.details]
        return [Difference("removed" if self.a else "added", self.name, None, label)]


class Comparison(NamedTuple):
    report: DiffReport
    ops: list[OpChange]  # those of A in order, then those that only B has


def diff_documents(a: Document, b: Document) -> Comparison:
    """The order of ops, tensor numbers and metadata do not count."""
    for source in (*a.source.files, *b.source.files):
        source.check_digest()
    general = [
        _model_difference(field, getattr(a.net, field), getattr(b.net, field))
        for field in ("usage", "sourceType")
        if getattr(a.net, field) != getattr(b.net, field)
    ]
    scopes_a, scopes_b = ({scope.name: scope for scope in scopes(document.net)} for document in (a, b))
    ops: list[OpChange] = []
    of_whole_subgraphs: list[OpChange] = []  # the report names only the subgraph
    for name in scopes_a | scopes_b:
        if name in scopes_a and name in scopes_b:
            general += _interface_differences(scopes_a[name], scopes_b[name])
            ops += _op_changes(_Side(a, scopes_a[name]), _Side(b, scopes_b[name]))
        elif name in scopes_a:
            general.append(Difference("removed", None, None, f"subgraph '{name}' is only in A"))
            of_whole_subgraphs += map(_Side(a, scopes_a[name]).removed, scopes_a[name].ops)
        else:
            general.append(Difference("added", None, None, f"subgraph '{name}' is only in B"))
            of_whole_subgraphs += map(_Side(b, scopes_b[name]).added, scopes_b[name].ops)
    found = general + [each for op in sorted(ops, key=lambda op: op.rank) for each in op.differences()]
    ops_a, ops_b = (sum(len(scope.ops) for scope in found_scopes.values()) for found_scopes in (scopes_a, scopes_b))
    return Comparison(DiffReport(a.name, b.name, not found, ops_a, ops_b, found), ops + of_whole_subgraphs)


class _Side:
    """One graph of one of the two models."""

    def __init__(self, document: Document, scope: Scope) -> None:
        self.document, self.scope = document, scope
        self.describes = {describe.index: changed(describe, index=0) for describe in scope.describes}

    def names(self, tensors: list[int]) -> list[str]:
        return [self.scope.tensor_names[tensor] for tensor in tensors]

    def summary(self, op: Op) -> OpSummary:
        return OpSummary(op.type.name, sum(map(self.document.size_of, op_records(self.scope, op))))

    def removed(self, op: Op) -> OpChange:
        return OpChange(self.scope.op_name(op), self.summary(op), None, [])

    def added(self, op: Op) -> OpChange:
        return OpChange(self.scope.op_name(op), None, self.summary(op), [])


def _interface_differences(a: Scope, b: Scope) -> Iterator[Difference]:
    interface_a, interface_b = _interface(a), _interface(b)
    for key in interface_a | interface_b:
        for path, old, new in differences(interface_a.get(key), interface_b.get(key), key):
            yield _model_difference(path if a.name is None else f"{a.name}:{path}", old, new)


def _interface(scope: Scope) -> dict[str, Any]:
    """With the descriptions of tensors that no op writes. The others are compared with their ops."""
    names, written = scope.tensor_names, {tensor for op in scope.ops for tensor in op.outputs}
    described = {f"tensor '{names[d.index]}'": changed(d, index=0) for d in scope.describes if d.index not in written}
    inputs = [names[tensor] for tensor in scope.table.inputs or ()] if isinstance(scope.table, SubGraphProto) else None
    return {"inputs": inputs, "outputs": [names[tensor] for tensor in scope.outputs()], **described}


def _op_changes(a: _Side, b: _Side) -> Iterator[OpChange]:
    pairs = pair_ops(a.scope, b.scope)
    new_names = {
        old: new
        for op, twin in pairs.items()
        for old, new in zip(a.names(op.outputs), b.names(twin.outputs), strict=False)
    }
    for op in a.scope.ops:
        if twin := pairs.get(op):
            details = [*_field_details(a, op, b, twin), *_tensor_details(a, op, b, twin, new_names)]
            details += _opaque_details(a, op, b, twin)
            yield OpChange(a.scope.op_name(op), a.summary(op), b.summary(twin), details)
        else:
            yield a.removed(op)
    twins = set(pairs.values())
    yield from (b.added(op) for op in b.scope.ops if op not in twins)


def _field_details(a: _Side, op: Op, b: _Side, twin: Op) -> list[Detail]:
    """A change of the main weights comes first."""
    details, weights_changed = [], False
    encoding = next((fields for cls, fields in _ENCODING_FIELDS.items() if type(op.main) is cls), ())
    for path, old, new in differences(op, twin):
        if path in ("inputIndexes", "outputIndexes") or path.endswith(".external"):
            continue
        if path.startswith("main.") and path.split(".")[1] in encoding:
            weights_changed = True
        elif isinstance(old, Payload) and isinstance(new, Payload):
            details.append(Detail("weights", path, f"the values of {path} differ"))
        elif path == "externalPath":  # it may name someone's folders
            details.append(Detail("changed", path, "its externalPath differs"))
        else:
            details.append(_field_detail(path, old, new))
    if weights_changed and op.main and twin.main:
        details.insert(0, _weights_detail(Record(a.scope, op, op.main), Record(b.scope, twin, twin.main)))
    return details


def _tensor_details(a: _Side, op: Op, b: _Side, twin: Op, new_names: Mapping[str, str]) -> Iterator[Detail]:
    """A renamed tensor is a change of the op that writes it, and not of those that read it."""
    for name, tensor, twin_tensor in zip(a.names(op.outputs), op.outputs, twin.outputs, strict=False):
        for path, old, new in differences(a.describes.get(tensor), b.describes.get(twin_tensor), f"tensor '{name}'"):
            before, after = map(_quantization, (old, new))
            yield (
                _field_detail(path, old, new)
                if before == after
                else Detail("changed", path, f"{path}: {before} -> {after}")
            )
    ours, theirs = a.names(op.inputs), b.names(twin.inputs)
    pairs = zip(ours, theirs, strict=False)
    if len(ours) != len(theirs) or any(new not in (old, new_names.get(old)) for old, new in pairs):
        yield _field_detail("inputs", ours, theirs)
    if a.names(op.outputs) != b.names(twin.outputs):
        yield _field_detail("outputs", a.names(op.outputs), b.names(twin.outputs))


def _quantization(value: Any) -> str:
    """In words, if `value` is a tensor's description or the quantization in one."""
    info = value.quantInfo if isinstance(value, TensorDescribe) else value
    if not isinstance(info, TensorQuantInfo):
        return "not quantized"
    return f"{info.type.name.removeprefix('DT_').lower()} with scale {info.scale:.3g} and zero point {info.zero:g}"


def _opaque_details(a: _Side, op: Op, b: _Side, twin: Op) -> Iterator[Detail]:
    if a.document.opaque and b.document.opaque:
        for record, other in zip(op_records(a.scope, op), op_records(b.scope, twin), strict=False):
            data, other_data = a.document.opaque.get(record.table), b.document.opaque.get(other.table)
            if data and other_data and not same_bytes(data, other_data):
                yield Detail("weights", None, "its external weights differ")


def _weights_detail(a: Record, b: Record) -> Detail:
    before, after = (f"{encoding_name(record)} {list(main_shape(record))}" for record in (a, b))
    distance = None
    if main_shape(a) == main_shape(b) and a.nbytes and b.nbytes:
        with suppress(FormatError):  # `check` says why they cannot be decoded
            distance = _relative_l2(a, b)
    how = "differ" if before == after else f"{before} -> {after}"
    by = "" if distance is None else f", relative L2 {distance:.3g}"
    return Detail("weights", "weights", f"weights {how}{by}", distance)


def _relative_l2(a: Record, b: Record) -> float | None:
    values_a, values_b = main_values(a), main_values(b)
    if values_a.size != values_b.size:
        return None
    error = RelativeError()
    with np.errstate(all="ignore"):
        for x, y in zip(values_a.chunks(), values_b.chunks(), strict=True):
            error += RelativeError.of(x.astype(np.float64) - y, x.astype(np.float64))
    return error.l2 if error.reference and math.isfinite(error.l2) else None


def _field_detail(field: str, old: Any, new: Any) -> Detail:
    return Detail("changed", field, f"{field}: {_shown(old)} -> {_shown(new)}")


def _model_difference(field: str, old: Any, new: Any) -> Difference:
    return Difference("changed", None, field, _field_detail(field, old, new).text)


def _shown(value: Any) -> str:
    if value is None:
        return "absent"
    if isinstance(value, Table):
        return type(value).__name__
    text = value.name if isinstance(value, OpenEnum) else f"{value:.9g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
