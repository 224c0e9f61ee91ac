"""Find a model's tail: the ops after its last weights that squash, rank or select what those have computed.

An error means little after a tail. A Softmax turns a small one into a large one, or hides it, and a list from NMS
differs by its order. So we measure the tensors that go into the tail. Together they decide the output, and nothing that
a change of weights does can get past them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from graphopt.inference import constant_fact
from graphopt.inference.data_flow import ops_on_data
from graphopt.inference.elementwise import COMPARISONS
from graphopt.inference.reshape import PERMUTES, RESHAPES
from graphopt.mnn import tables as t
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope, scopes
from graphopt.mnn.tables import Op, OpType

Meaning = Literal[
    "log-odds",  # it goes into a Sigmoid
    "probabilities",  # it comes from one in a subgraph, whose tensors cannot be asked for
    "logits",  # it goes into a Softmax
    "exponentials",  # of logits, in a Softmax that is spelled out
    "scores",  # it goes into an ArgMax or a TopK
    "values",  # it goes into another op of a tail
    "output",  # it has no tail
]


class Reading(NamedTuple):
    """A tensor to measure, and how."""

    tensor: str
    meaning: Meaning = "output"
    axis: int = -1  # along which logits or scores compete


class Tail(NamedTuple):
    ops: tuple[str, ...]  # what it is made of, in the user's words, such as Softmax and NMS
    readings: tuple[Reading, ...]


_MOVERS = {*RESHAPES, *PERMUTES, OpType.ConvertTensor, OpType.Identity}
_GATHERS = {OpType.Gather, OpType.GatherV2, OpType.GatherND, OpType.GatherElements}
_JOINERS = {*_GATHERS, OpType.Concat, OpType.Pack, OpType.ScatterNd, OpType.ScatterElements}
_RANKERS = {OpType.ArgMax: "ArgMax", OpType.ArgMin: "ArgMin", OpType.TopKV2: "TopK"}
_DETECTORS = {OpType.NonMaxSuppressionV2, OpType.DetectionPostProcess, OpType.DetectionOutput}
WITHOUT_WEIGHTS = {
    *(*_MOVERS, *_JOINERS, *_RANKERS, *_DETECTORS, OpType.Softmax, OpType.Sigmoid, OpType.TanH, OpType.Cast),
    *(OpType.BinaryOp, OpType.UnaryOp, OpType.Eltwise, OpType.ReLU, OpType.ReLU6, OpType.Select, OpType.Where),
    *(OpType.Slice, OpType.SliceTf, OpType.StridedSlice, OpType.Unpack, OpType.Crop, OpType.Padding, OpType.Tile),
    *(OpType.Reduction, OpType.CumSum, OpType.Pooling, OpType.Interp, OpType.Resize, OpType.BroadcastTo),
    *(OpType.Range, OpType.Fill, OpType.OneHot, OpType.ZerosLike, OpType.FloatToInt8, OpType.Int8ToFloat),
}
_BLIND_TO_WEIGHTS = {*READ_ONLY_SHAPES, OpType.Input, OpType.Const, OpType.PriorBox}
_THRESHOLD = "threshold"
_SELECTIONS = {*_RANKERS.values(), "NMS", _THRESHOLD}
_LONGEST_SPELLING = 24  # the ops in the denominator of a Softmax that is spelled out
# A gathered constant this large is an embedding table, which has weights. Anchors and labels have shorter rows.
_LEAST_TABLE, _LEAST_ROW = 1024, 8


class _Trace(NamedTuple):
    """How a tensor follows from some readings, with no weights on the way.

    Without `ops` it has only passed an Exp or a maximum. Those are no tail alone, but decoding and spellings have them.
    """

    ops: tuple[str, ...]
    readings: tuple[Reading, ...]
    is_discrete: bool = False  # it holds indexes or a mask


def tails_of(net: t.Net) -> dict[str, Tail]:
    """For each output of the main graph that has one."""
    scope = Scope(net)
    written = [scope.tensor_names[tensor] for op in scope.ops for tensor in op.outputs]
    if len(set(written)) < len(written):  # tensors are asked for by name, and a name stands for several values
        return {}
    traces = _Tracer(scope, {each.name: each for each in scopes(net)[1:]}).traces()
    found = {scope.tensor_names[output]: traces.get(output) for output in scope.outputs()}
    return {name: Tail(trace.ops, trace.readings) for name, trace in found.items() if trace and trace.ops}


def in_words(tails: Iterable[Tail]) -> str:
    """Such as "the final Softmax and NMS"."""
    names = list(dict.fromkeys(name for tail in tails for name in tail.ops))
    parts_of_others = {_THRESHOLD, "TopK"} if "NMS" in names else {_THRESHOLD}
    *others, last = [name for name in names if name not in parts_of_others] or names
    return f"the final {', '.join(others)} and {last}" if others else f"the final {last}"


def _function(op: Op) -> str:
    """Of an op that may compute one of several, which it is."""
    match op.main:
        case t.UnaryOp(opType=operation) | t.BinaryOp(opType=operation) if op.type != OpType.ScatterNd:
            return operation.name
        case t.ReductionParam(operation=reduction):
            return f"REDUCE_{reduction.name}"
        case t.Eltwise(type=t.EltwiseType.PROD):
            return "MUL"
    return op.type.name.upper()


def _is_comparison(op: Op) -> bool:
    return isinstance(op.main, t.BinaryOp) and op.main.opType in COMPARISONS


def _joined(traces: Sequence[_Trace], *ops: str) -> _Trace:
    return _Trace(
        tuple(dict.fromkeys([*(name for trace in traces for name in trace.ops), *ops])),
        tuple(dict.fromkeys(reading for trace in traces for reading in trace.readings)),
        all(trace.is_discrete for trace in traces),
    )


class _Tracer:
    """Goes through the ops in order. A trace starts at an op such as a Softmax, and ends at the next weights."""

    def __init__(self, scope: Scope, subgraphs: Mapping[str | None, Scope]) -> None:
        self._subgraphs = subgraphs
        self._ops, self._names, self._indexes = scope.ops, scope.tensor_names, scope.tensor_indexes()
        self._producers = {tensor: op for op in scope.ops for tensor in op.outputs}
        self._data = {tensor for op in ops_on_data(scope.ops) for tensor in op.outputs}
        # No change of weights can change these.
        self._fixed = {tensor for op in scope.ops if op.type in _BLIND_TO_WEIGHTS for tensor in op.outputs}
        self._origins: dict[int, int] = {}  # for a tensor that has only been moved about, what it was before
        self._traces: dict[int, _Trace] = {}

    def traces(self) -> dict[int, _Trace]:
        for op in self._ops:
            if isinstance(op.main, t.IfParam):
                self._trace_branches(op, op.main)
            if op.type not in WITHOUT_WEIGHTS or not (op.inputs and op.outputs) or self._reads_a_table(op):
                continue
            if op.type in _MOVERS:
                self._origins[op.outputs[0]] = self._origin(op.inputs[0])
            if self._fixed.issuperset(op.inputs):
                self._fixed.update(op.outputs)
            elif trace := self._start(op) or self._continuation(op):
                self._traces.update(dict.fromkeys(op.outputs, trace))
                if op.type == OpType.TopKV2:
                    self._traces.update(dict.fromkeys(op.outputs[1:], trace._replace(is_discrete=True)))
        return self._traces

    def _trace_branches(self, op: Op, main: t.IfParam) -> None:
        """A result that ends in a Sigmoid in both branches gives its log-odds away."""
        names = [main.then_graph, main.else_graph]
        if not all(name in self._subgraphs for name in names):
            return
        deeper = {name: scope for name, scope in self._subgraphs.items() if name not in names}
        branches = [_Tracer(self._subgraphs[name], deeper) for name in names]
        traces = [{branch._names[x]: trace.ops for x, trace in branch.traces().items()} for branch in branches]
        for y, aliases in zip(op.outputs, main.aliases_outputs or (), strict=False):
            ends = [ops.get(name) for ops, name in zip(traces, aliases.data or (), strict=False)]
            if ends == [("Sigmoid",)] * 2:
                self._traces[y] = _joined([self._reading(y, "probabilities")], "Sigmoid")

    def _start(self, op: Op) -> _Trace | None:
        x, function = op.inputs[0], _function(op)
        if op.type in _DETECTORS or _is_comparison(op):
            operands = [self._traces.get(each) or self._reading(each) for each in op.inputs if each not in self._fixed]
            return _joined(operands, "NMS" if op.type in _DETECTORS else _THRESHOLD)._replace(
                is_discrete=op.type == OpType.NonMaxSuppressionV2 or _is_comparison(op)
            )
        if spelled := self._spelled_softmax(op):
            return spelled
        if self._fixed.issuperset(op.inputs[1:]):
            if function == "SIGMOID":
                return self._squashed("Sigmoid", x, "log-odds")
            if op.type == OpType.Softmax and isinstance(op.main, t.Axis):
                return self._squashed("Softmax", x, "logits", op.main.axis)
        if op.type in _RANKERS and x not in self._fixed:
            return self._ranked(op)
        if x not in self._traces and x not in self._fixed and function in ("EXP", "REDUCE_MAXIMUM"):
            axis = self._reduced_axis(op)
            return _joined([self._reading(x), *([] if axis is None else [self._reading(x, "scores", axis)])])
        return None

    def _squashed(self, name: str, x: int, meaning: Meaning, axis: int = -1) -> _Trace:
        earlier = self._traces.get(x)
        is_selected = earlier and not _SELECTIONS.isdisjoint(earlier.ops) and earlier.ops != (_THRESHOLD,)
        trace = earlier if earlier and is_selected else self._reading(x, meaning, axis)
        return _joined([trace], name)._replace(is_discrete=False)

    def _ranked(self, op: Op) -> _Trace:
        x, others = op.inputs[0], [each for each in op.inputs[1:] if each not in self._fixed]
        if (earlier := self._traces.get(x)) and earlier.ops:
            operands = [earlier]
            if earlier.ops == ("Sigmoid",) and _function(source := self._producers[x]) == "SIGMOID":
                # It keeps their order, so its logits are the scores of classes.
                operands.append(self._reading(source.inputs[0], "scores", self._axis_of_ranking(op)))
        elif isinstance(op.main, t.ArgMax) and not op.main.outMaxVal:
            operands = [self._reading(x, "scores", op.main.axis)]
        else:  # it gives the values too, so a shift of them all counts
            operands = [self._reading(x, "scores", self._axis_of_ranking(op)), self._reading(x)]
        trace = _joined([*operands, *(self._traces.get(k) or self._reading(k) for k in others)], _RANKERS[op.type])
        return trace._replace(is_discrete=trace.is_discrete or op.type != OpType.TopKV2)

    def _continuation(self, op: Op) -> _Trace | None:
        if not (traces := [self._traces[x] for x in op.inputs if x in self._traces]):
            return None
        trace, others = _joined(traces), [x for x in op.inputs if x not in self._traces]
        computed = [x for x in others if x not in self._fixed]
        if op.type in _JOINERS:
            return _joined([trace, *map(self._reading, computed)])
        if not computed:
            gates_an_input = not self._data.isdisjoint(others) and _SELECTIONS.isdisjoint(trace.ops)
            return None if gates_an_input and op.type not in _MOVERS else trace
        return _joined([trace, *map(self._reading, computed)]) if self._may_join(op, traces, computed) else None

    def _may_join(self, op: Op, traces: Sequence[_Trace], computed: Sequence[int]) -> bool:
        """Whether a tail goes on where it meets what a layer has computed. A gate, as in SiLU or SE, ends it."""
        trace = _joined(traces)
        read = {self._origin(self._indexes[reading.tensor]) for reading in trace.readings}
        are_read = [self._origin(x) in read for x in computed]
        if all(are_read) and set(trace.ops) <= {*_RANKERS.values()}:  # as where ties are broken
            return True
        if not trace.ops:  # a box's center, and half of its size
            return _function(op) in ("ADD", "SUB")
        is_mask = op.inputs[0] in self._traces and traces[0].is_discrete if op.type == OpType.Select else None
        masks = is_mask or (_function(op) == "MUL" and trace.is_discrete)
        return masks and not any(are_read)  # a tensor that masks itself is an activation

    def _spelled_softmax(self, op: Op) -> _Trace | None:
        """exp(x) / sum(exp(x)), or x - log(sum(exp(x))), with whatever keeps those from overflowing."""
        if len(op.inputs) != 2 or (function := _function(op)) not in ("SUB", "DIV", "REALDIV"):
            return None
        x = op.inputs[0]
        ops = self._ops_between(x, op.inputs[1])
        sums = [each for each in ops if _function(each) == "REDUCE_SUM"]
        functions = set(map(_function, ops))
        is_log = function == "SUB" and "EXP" in functions and not functions.isdisjoint({"LOG", "LOG1P"})
        if not (is_log or (function != "SUB" and self._is_exponential(x))):
            return None
        # After a reshape, an axis is no longer that of x.
        axes = {
            None if each.inputs[0] != x and each.inputs[0] in self._origins else self._reduced_axis(each)
            for each in sums
        }
        if len(axes) != 1 or (axis := axes.pop()) is None or x in self._fixed:
            return None
        return self._squashed("LogSoftmax" if is_log else "Softmax", x, "logits" if is_log else "exponentials", axis)

    def _is_exponential(self, x: int) -> bool:
        op = self._producers.get(self._origin(x))
        if op and op.inputs and _function(op) == "SQUARE":  # of exp(x / 2), as the converter writes it
            op = self._producers.get(self._origin(op.inputs[0]))
        return op is not None and _function(op) == "EXP"

    def _ops_between(self, x: int, y: int) -> list[Op]:
        """Those that compute y, if they are few and need nothing but x."""
        found, waiting = dict[Op, None](), [y]
        while waiting:
            if (tensor := waiting.pop()) == x or tensor not in self._data:
                continue
            op = self._producers[tensor]
            if op.type not in WITHOUT_WEIGHTS or not op.inputs or len(found) > _LONGEST_SPELLING:
                return []
            if op not in found:
                found[op] = None
                waiting += op.inputs
        return list(found)

    def _reading(self, x: int, meaning: Meaning = "values", axis: int = -1) -> _Trace:
        return _Trace((), (Reading(self._names[x], meaning, axis),))

    def _origin(self, x: int) -> int:
        return self._origins.get(x, x)

    def _blob(self, x: int) -> t.Blob | None:
        op = self._producers.get(x)
        return op.main if op and isinstance(op.main, t.Blob) else None

    def _number(self, x: int) -> int | None:
        value = constant_fact(blob).value if (blob := self._blob(x)) else None
        return int(value.item()) if value is not None and value.size == 1 and value.dtype.kind == "i" else None

    def _reads_a_table(self, op: Op) -> bool:
        table = self._blob(op.inputs[0]) if op.type in _GATHERS else None
        dims = (table.dims or []) if table and table.dataType != t.DataType.DT_INT32 else []
        return math.prod(dims) > _LEAST_TABLE and math.prod(dims[1:]) >= _LEAST_ROW

    def _reduced_axis(self, op: Op) -> int | None:
        if not isinstance(op.main, t.ReductionParam):
            return None
        if len(op.inputs) > 1:
            return self._number(op.inputs[1])
        return op.main.dim[0] if op.main.dim and len(op.main.dim) == 1 else None

    def _axis_of_ranking(self, op: Op) -> int:
        axis = self._number(op.inputs[2]) if len(op.inputs) > 2 else None
        return op.main.axis if isinstance(op.main, t.ArgMax) else -1 if axis is None else axis
