"""Try a model in float16 on a machine that has none: after each op, a few ops in float32 round its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from graphopt.compat.float16 import FLOAT16_MAX, SMALLEST_NORMAL, inner_gain
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder, builder, constant, declare
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.inference.elementwise import COMPARISONS
from graphopt.mnn import tables as t
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.values import Array
from graphopt.passes.fuse.paths import weights_of
from graphopt.quantization.float16 import sums
from graphopt.quantization.float16.epsilon_sites import COPIES, operation_of
from graphopt.quantization.float16.propagation import changed_constant, float_values
from graphopt.quantization.weights.reencode import put_float32
from graphopt.runtime.judge import Judge
from graphopt.runtime.metrics import Distance, RelativeError
from graphopt.runtime.observation import in_batches, observe
from graphopt.runtime.options import FLOAT16_ARITHMETIC_ERROR
from graphopt.runtime.process import Arrays
from graphopt.runtime.ranges import computed_tensors, gate_gain
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.runtime.tails import Reading
from graphopt.storage.payload import Payload
from graphopt.storage.stream import Progress

_FLOAT32_BITS, _FLOAT16_BITS = 24, 11
# A sum of many products is rounded at each step, and ARM only estimates a reciprocal, an inverse root or a sigmoid.
_BITS_OF_A_SUM, _BITS_OF_AN_ESTIMATE = 10, 9
_ESTIMATES = {"RECIPROCAL", "RSQRT", "SIGMOID", "SILU"}
_LARGEST_SIGMOID = 1 - 2.0**-9  # the estimate of 1 / 1
# On ARM these compute in float16 itself, and so reach infinity. The rest go by way of float32, and stop at 65,504.
_NATIVE_OPS = {*sums.SUMS, OpType.Scale, OpType.Eltwise, OpType.Pooling, OpType.PReLU, OpType.ReLU, OpType.Select}
_NATIVE_OPERATIONS = {"ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM", "SquaredDifference"}
_NATIVE_OPERATIONS |= {"SQUARE", "SQRT", "RSQRT", "RECIPROCAL", "NEG", "ABS", "HARDSWISH"}
# These can turn NaN into a number on x86, by a maximum or by clipping their input. On ARM it stays NaN.
_DROP_NAN = {OpType.ReLU, OpType.ReLU6, OpType.Sigmoid, OpType.TanH}
_DROP_NAN_OPERATIONS = {"MINIMUM", "MAXIMUM", "EXP", "EXPM1", "SIGMOID", "TANH"}
# After these, the last bit of a score can change which values come out.
_CHOOSERS = {OpType.TopKV2, OpType.ArgMax, OpType.ArgMin, OpType.NonMaxSuppressionV2, OpType.Where}
_RANDOM = {OpType.RandomNormal, OpType.RandomUniform}

_Stage = Callable[[int, int], None]  # takes the work done and the total


class Arithmetic(NamedTuple):
    clips: bool  # as ARM does, where a GPU gives infinity
    loses_digits: bool  # if not, only the range of float16 is tried


def failure_in_float16(
    program: Program, samples: SampleSet, progress: Progress | None, *, before_tails: bool = False
) -> str | None:
    """What goes wrong on the samples, if anything does. The error is that of the outputs, unless `before_tails`."""
    kinds = {op.type for graph in program.graphs for op in graph}
    trials = [Arithmetic(clips=True, loses_digits=True), Arithmetic(clips=False, loses_digits=True)]
    if kinds & _CHOOSERS:
        trials.append(Arithmetic(clips=True, loses_digits=False))
    with snapshot(program.document) as exact:
        compared = (Judge.of(exact) if before_tails else Judge.at_outputs(exact)).readings
        for number, arithmetic in enumerate(trials, 1):
            is_comparable = not (kinds & _RANDOM or (arithmetic.loses_digits and kinds & _CHOOSERS))
            trial = f"float16, trial {number} of {len(trials)}"
            version = in_float16(program, arithmetic, _stage(progress, f"Preparing {trial}"))
            with snapshot(version.document) as rounded:
                running = _stage(progress, f"Running {trial}")
                if failure := _compare(exact, rounded, samples, compared if is_comparable else (), running):
                    what, sample = failure
                    tensors, tracing = computed_tensors(program.graphs[0]), _stage(progress, "Tracing the failure")
                    start = _first_to_differ(tensors, exact, rounded, sample, tracing)
                    return what + (f", starting at the tensor '{start}'" if start else "")
    return None


def _stage(progress: Progress | None, label: str) -> _Stage:
    return partial(progress, label) if progress else _unwatched


def _unwatched(done: int, total: int) -> None:
    pass


def _compare(
    exact: Runnable, rounded: Runnable, samples: SampleSet, readings: Sequence[Reading], stage: _Stage
) -> tuple[str, Arrays] | None:
    distances = {reading: Distance.of(reading, brief=True) for reading in readings}
    tensors = list(dict.fromkeys([*exact.outputs, *(reading.tensor for reading in readings)]))
    worst: dict[Reading, tuple[float, Arrays]] = {}
    runs = observe(exact, tensors, samples), observe(rounded, tensors, samples)
    for done, (label, sample, expected, found) in enumerate(zip(samples.names, samples, *runs, strict=True), 1):
        stage(done, len(samples))
        for name in exact.outputs:
            if not np.isfinite(found[name]).all():
                return f"its output '{name}' holds NaN or infinity on {label}", sample
        for reading, distance in distances.items():
            a, b = expected[reading.tensor], found[reading.tensor]
            if np.isnan(b).any() and not np.isnan(a).any():  # an ArgMax after it would hide that
                return f"the tensor '{reading.tensor}' holds NaN on {label}", sample
            if b.dtype.kind == "f" and a.shape == b.shape:
                distance.add(a, b)
                if reading not in worst or distance.last_errors[1] > worst[reading][0]:
                    worst[reading] = distance.last_errors[1], sample
    for reading, distance in distances.items():
        if not distance.relative_l2 <= FLOAT16_ARITHMETIC_ERROR:
            what = "its output" if reading.tensor in exact.outputs else "the tensor"
            return f"{what} '{reading.tensor}' has an error of {distance.relative_l2:.3g}", worst[reading][1]
    return None


def _first_to_differ(
    tensors: list[str], exact: Runnable, rounded: Runnable, sample: Arrays, stage: _Stage
) -> str | None:
    for done, batch in enumerate(batches := in_batches(tensors), 1):
        (expected,), (found,) = observe(exact, batch, [sample]), observe(rounded, batch, [sample])
        stage(done, len(batches))
        for name in batch:
            if expected[name].shape == found[name].shape:
                held = np.abs(expected[name]) <= FLOAT16_MAX  # a mask need not be
                a, b = expected[name][held].astype(np.float64), found[name][held]
                if not (np.isfinite(b).all() and RelativeError.of(b - a, a).l2 <= FLOAT16_ARITHMETIC_ERROR):
                    return name
    return None


def in_float16(program: Program, arithmetic: Arithmetic, stage: _Stage = _unwatched) -> Program:
    """A copy, only for running here. Its tensors keep their names."""
    copy = program.copy()
    with copy.rewriting() as graphs, np.errstate(over="ignore"):
        for graph in graphs:
            noisy = sums.winograd_before_a_pole(graph) if arithmetic.clips and arithmetic.loses_digits else set()
            cancelling = sums.sums_before_a_pole(graph) if arithmetic.loses_digits else set()
            with Builder(graph) as build:
                for done, op in enumerate(ops := graph.ops_in_order() if graph.scope.is_rewritable() else [], 1):
                    stage(done, len(ops))
                    build.move_to(op)
                    _narrow_numbers(graph, op, arithmetic)
                    for y in list(_results_to_round(graph, op)):
                        _round(op, y, arithmetic)
                        if op in noisy:
                            sums.lower_by_its_neighbors(op, y)
                        elif op in cancelling:  # each way in one of the trials
                            sums.shift_by_its_terms(op, y, -1 if arithmetic.clips else 1)
    return copy


def _narrowed(values: Array, arithmetic: Arithmetic) -> Array:
    halves = (values.clip(-FLOAT16_MAX, FLOAT16_MAX) if arithmetic.clips else values).astype(np.float16)
    is_normal = (np.abs(values) >= SMALLEST_NORMAL) & (np.abs(values) <= FLOAT16_MAX)
    return np.where(is_normal & (not arithmetic.loses_digits), values, halves).astype(np.float32)


def _narrow_numbers(graph: Graph, op: Op, arithmetic: Arithmetic) -> None:
    """Its weights, bounds and constant operands."""
    main, inputs = op.main, graph.inputs(op)
    if not graph.is_editable(op) or op.type in READ_ONLY_SHAPES or op.type == OpType.Interp:
        return
    if weights := weights_of(graph, op):
        gain = 2.0 ** math.ceil(math.log2(inner_gain(op)))
        peak = max(float(np.abs(chunk).max()) for chunk in weights.values().chunks())
        if not SMALLEST_NORMAL * 16 * gain < peak <= FLOAT16_MAX:  # otherwise a copy of them would tell nothing
            values = _narrowed(weights.values().array().astype(np.float32) / gain, arithmetic) * gain
            put_float32(weights, values, graph.program.spill)
        weights.bias = _narrowed(weights.bias, arithmetic)
    elif isinstance(main, t.Scale):
        for field in ("scaleData", "biasData"):
            if old := getattr(main, field):
                setattr(main, field, Payload.of(_narrowed(old.array("float32"), arithmetic), "float32"))
    elif isinstance(main, t.Relu6):
        main.minValue, main.maxValue = _narrowed(np.array([main.minValue, main.maxValue]), arithmetic).tolist()
    # ARM leaves an op that gives integers, such as a comparison, in float32.
    if not (arithmetic.clips and graph.output(op).dtype == "int32") and any(map(float_values, inputs)):
        narrow = [changed_constant(x, lambda v: _narrowed(v, arithmetic)) if float_values(x) else x for x in inputs]
        graph.set_inputs(op, narrow)


def _results_to_round(graph: Graph, op: Op) -> Iterator[Tensor]:
    if op.type not in COPIES and op.type != OpType.Const:
        for y in graph.outputs(op):
            if y.dtype is None and _gives_floats(op, graph.inputs(op)):  # in a subgraph, little is inferred
                y.assume(dtype="float32")
            if y.is_float and y.is_used and not y.is_quantized:
                yield y


def _gives_floats(op: Op, inputs: list[Tensor]) -> bool:
    kind = operation_of(op)
    if isinstance(kind, Binary):
        return kind not in COMPARISONS and any(x.is_float for x in inputs)
    if isinstance(kind, Unary):
        return kind not in (Unary.ABS, Unary.NEG, Unary.SIGN, Unary.SQUARE)
    return op.type in (*sums.SUMS, OpType.Scale, OpType.Pooling, OpType.LayerNorm, OpType.Softmax)


def _round(op: Op, y: Tensor, arithmetic: Arithmetic) -> None:
    graph, kind = y.graph, Unary.SIGMOID if op.type == OpType.Sigmoid else operation_of(op)
    is_average = isinstance(op.main, t.Pool) and op.main.type == t.PoolType.AVEPOOL
    bits = _BITS_OF_A_SUM if op.type in sums.SUMS or is_average else _FLOAT16_BITS
    if arithmetic.clips and kind is not None and kind.name in _ESTIMATES:
        bits = _BITS_OF_AN_ESTIMATE
    is_native = op.type in _NATIVE_OPS or (kind is not None and kind.name in _NATIVE_OPERATIONS)
    bits = bits if arithmetic.loses_digits else _FLOAT32_BITS
    limit = None if is_native or not arithmetic.clips else FLOAT16_MAX
    if bits == _BITS_OF_AN_ESTIMATE and kind is Unary.SIGMOID:
        limit = _LARGEST_SIGMOID
    if op.type == OpType.Input:  # whose tensor must keep its name
        readers = y.readers
        rounded = _rounded(y, bits, limit)
        for reader in readers:
            graph.set_inputs(reader, [rounded if x is y else x for x in graph.inputs(reader)])
    else:
        exact = graph.divert(y, OpType.Identity, None)
        if op.type in _DROP_NAN or (kind is not None and kind.name in _DROP_NAN_OPERATIONS):
            for x in graph.inputs(op):
                exact = exact if x.is_constant else _with_nan_of(x, exact)
        assert y.producer is not None
        builder().replace(y.producer, _rounded(exact, bits, limit, gate_gain(op), sums.subnormal_gain(graph, op)))


def _step(fact: Fact, operation: Binary, a: Tensor, b: Tensor | float) -> Tensor:
    operands = [a, b if isinstance(b, Tensor) else constant(b)]
    return declare(OpType.BinaryOp, operands, t.BinaryOp(opType=operation), [fact._replace(value=None)])[0]


def _with_nan_of(x: Tensor, y: Tensor) -> Tensor:
    """x86 gives the second operand of a minimum or a maximum if either is NaN."""
    zero_or_nan = _step(x.fact, Binary.MINIMUM, constant(0.0), _step(x.fact, Binary.MAXIMUM, constant(0.0), x))
    return _step(y.fact, Binary.ADD, y, zero_or_nan)


def _rounded(x: Tensor, bits: int, limit: float | None, gain: float = 1, coarseness: float = 1) -> Tensor:
    """Adding a far larger number, and taking it off again, drops the last bits. From 0.75 they are worth 2**-24."""
    fact, step = x.fact._replace(value=None), partial(_step, x.fact)
    (size,) = declare(OpType.UnaryOp, [x], t.UnaryOp(opType=Unary.ABS), [fact])
    large = step(Binary.MUL, size, 2.0 ** (_FLOAT32_BITS - bits))
    large = step(Binary.MINIMUM, step(Binary.MAXIMUM, large, 0.75 * coarseness), 2.0**40)
    x = step(Binary.SUB, step(Binary.ADD, x, large), large)
    if limit:  # in this order, NaN stays
        x = step(Binary.MINIMUM, constant(limit), step(Binary.MAXIMUM, constant(-limit), x))
    # Float32 now overflows where float16 would, in an op whose inside is `gain` times its result.
    return step(Binary.MUL, step(Binary.MUL, x, 2.0**112 * gain), 2.0**-112 / gain)
