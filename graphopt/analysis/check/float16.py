"""Weights and constants that float16 arithmetic, in which phones compute, cannot hold."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from graphopt.analysis.check.findings import warning
from graphopt.analysis.check.report import Finding
from graphopt.compat import float16
from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.int8 import int8_convolutions
from graphopt.mnn.records import Record, external_of, records
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, Blob, Convolution2D, DataType, LayerNorm, OpType, Scale
from graphopt.mnn.values import Values, segment_values
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, Weights
from graphopt.quantization.float16.epsilon_sites import infinity_tests, lost_epsilons
from graphopt.text import some
from graphopt.wire.flatbuf.table import has_unknown

_OVERFLOWS = "values past 65,504 are clipped in float16 on ARM, and infinite on GPUs"
_UNDERFLOWS = "values far below 6.1e-5 lose precision in float16, on ARM and on GPUs"
_ADVICE = "`graphopt optimize --fp16-safe` may fix it"
_EPSILON = f"an epsilon this small is lost in float16, where an input of zeros then gives NaN or infinity; {_ADVICE}"
_INFINITY = (
    "in float16 ARM clips infinity to 65,504, so a test for it can fail, and a row that Attention's mask leaves empty "
    f"is then wrong or NaN; {_ADVICE}"
)
# Less than this is lost among the other errors of float16.
_HARMFUL_ERROR = 0.01


def float16_findings(document: Document) -> Iterator[Finding]:
    in_int8 = {op for scope in scopes(document.net) for op in int8_convolutions(scope)}
    factors = {
        (scope.name, tensor)
        for scope in scopes(document.net)
        for op in scope.ops
        if isinstance(op.main, BinaryOp) and op.main.opType in (BinaryOpOperation.MUL, BinaryOpOperation.REALDIV)
        for tensor in op.inputs
    }
    places: defaultdict[str, list[str]] = defaultdict(list)
    for record in records(document.net):
        if not (record.op in in_int8 or has_unknown(record.op) or external_of(record.table)):
            is_factor = any((record.scope.name, tensor) in factors for tensor in record.op.outputs)
            with np.errstate(all="ignore"):
                for problem in set(_problems(record, is_factor)):
                    places[problem].append(str(record))
    for graph in Program(document).graphs:
        for epsilon in lost_epsilons(graph):
            places[_EPSILON].append(f"{epsilon.value:.3g} in the {graph.scope.describe(epsilon.op)}")
        for op, *_ in infinity_tests(graph):
            places[_INFINITY].append(graph.scope.describe(op))
    return (warning("float16", f"{problem}: {some(found, 1)}") for problem, found in sorted(places.items()))


def _problems(record: Record, is_factor: bool) -> Iterator[str]:
    """A term that underflows, such as a bias, costs no more than rounding its sum. A factor spoils its product."""
    vectors = [segment_values(segment) for segment in record.segments if segment.nbytes]
    match record.table:
        case Convolution2D(bias=bias) as conv if record.op.type in CONVOLUTIONS | DECONVOLUTIONS:
            weights = Weights(record.op, conv)
            if bias and weights.count and not (weights.int8_data or weights.are_inputs):
                yield from _vector_problems(weights.values(), is_factor=True)
                yield from [] if float16.fits(bias.array(np.float32)) else [_OVERFLOWS]
        case Scale() | LayerNorm():
            for position, values in enumerate(vectors):
                yield from _vector_problems(values, is_factor=position == 0)
        case Blob(dataType=DataType.DT_FLOAT | DataType.DT_HALF, dataFormat=layout) if record.op.type == OpType.Const:
            yield from _vector_problems(vectors[0], is_factor and layout != Layout.NC4HW4)


def _vector_problems(values: Values, is_factor: bool) -> Iterator[str]:
    squares = count = 0.0
    for chunk in values.chunks():
        if max(chunk.max(), -chunk.min()) > float16.FLOAT16_MAX and not float16.fits(chunk[np.isfinite(chunk)]):
            yield _OVERFLOWS
        squares, count = squares + float(np.vdot(chunk, chunk)), count + np.count_nonzero(chunk)
    if is_factor and count and float16.underflow_error(np.array([[squares / count]]))[0] > _HARMFUL_ERROR:
        yield _UNDERFLOWS
