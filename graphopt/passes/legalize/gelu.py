"""MNN computes the exact GELU one element at a time, twenty times as slowly as its other activations."""

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.activations import clipped
from graphopt.graph.ops.builder import binary
from graphopt.graph.ops.compute import maximum, select, unary
from graphopt.graph.ops.extremes import may_be_nan, may_be_very_low
from graphopt.inference.sizes import product
from graphopt.mnn.encodings import FLOAT16
from graphopt.mnn.tables import BinaryOp, Op, OpType, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.algebra import as_binary, clip_range, close, either_way, scalar, unary_of
from graphopt.passes.fuse.convolutions import fuse_affine_into_next_conv, fuse_affine_into_previous_conv
from graphopt.passes.fuse.paths import MOVERS, path_to, weights_of
from graphopt.passes.rules import rule, sweep

# With u = x * SHRINK, x * sigmoid(u * ((u^2 - INNER)^2 - OUTER)^2) is within 2e-5 of GELU, by a least-squares fit. Each
# op is a pass over memory. This takes seven with its clip, and of the forms with eight none came nearer than 1e-5.
_SHRINK, _INNER, _OUTER = 0.18405239, 2041 / 2048, 3.9375  # float16 holds the last two exactly
# The polynomial peaks here, with the sigmoid within 5e-8 of 0 or 1. With `u` held to that, nothing overflows float16.
_PEAK = 1.1875
_FEW_ELEMENTS = 128  # on fewer, the exact op takes less time than starting several others does


def is_worth_approximating(x: Tensor) -> bool:
    """Unless its fixed or declared lengths make it small: a wrong guess then costs microseconds, not a factor of 20."""
    if x.is_constant:
        return False
    count = product(map(x.graph.facts.declared, x.shape)) if x.shape is not None else None
    return not isinstance(count, int) or count >= _FEW_ELEMENTS


@rule(OpType.UnaryOp, OpType.BinaryOp)
def speed_up_gelu(graph: Graph, op: Op) -> bool:
    """Compute the exact GELU through a sigmoid, to 2e-5; or, if allowed to approximate, through tanh, to 5e-4."""
    if graph.program.approximate:
        return _use_tanh(graph, op)
    if is_slow := _is_slow(graph.output(op)):
        graph.replace(op, _through_sigmoid(graph.input(op)))
    return is_slow


def _is_slow(y: Tensor) -> bool:
    return unary_of(y) == Unary.GELU_STANDARD and y.is_float and is_worth_approximating(y.operands[0])


def _use_tanh(graph: Graph, op: Op) -> bool:
    if _is_slow(y := graph.output(op)):
        graph.replace(op, unary("GELU", graph.input(op)))
    elif found := _spelled_out(y):
        x, is_shrunk = found
        graph.replace(op, unary("GELU", x * (1 / _SHRINK)) * _SHRINK if is_shrunk else unary("GELU", x))
    else:
        return False
    return True


_to_tanh = rule(OpType.UnaryOp, OpType.BinaryOp)(_use_tanh)


@sweep
def approximate_gelu(graph: Graph, ops: list[Op]) -> int:
    """Use the tanh approximation, and give the layers on both sides their factors back. Nothing else changes."""
    changes = _to_tanh.edit(graph, ops)
    for op in [op for op in graph if op.outputs and unary_of(graph.output(op)) == Unary.GELU] if changes else ():
        before, after = graph.input(op), graph.sole_reader(graph.output(op))
        if before.producer and _factor_of(before, 1 / _SHRINK):
            fuse_affine_into_previous_conv.edit(graph, [before.producer])
        if after and _factor_of(y := graph.output(after), _SHRINK):
            while (reader := y.sole_reader) and reader.type in MOVERS:
                y = graph.output(reader)
            fuse_affine_into_next_conv.edit(graph, y.readers)
    return changes


def may_be_part(op: Op) -> bool:
    """Of an exact GELU. It needs no graph to tell."""
    operation = op.main.opType if isinstance(op.main, UnaryOp | BinaryOp) else None
    return operation is Unary.GELU_STANDARD or operation is Binary.SquaredDifference


def _through_sigmoid(x: Tensor) -> Tensor:
    if may_be_very_low(x):  # the gate never quite closes
        lowest = -_PEAK / _SHRINK
        x = select(x < lowest, lowest, x) if may_be_nan(x) else maximum(x, lowest)
    layer = weights_of(x.graph, path_to(x)[0].sole_producer)
    u = x * _SHRINK
    near = clipped(u, -_PEAK, _PEAK)
    squared = near * near  # SQUARE takes three times as long as the product
    gate = unary("SIGMOID", near * binary("SquaredDifference", binary("SquaredDifference", squared, _INNER), _OUTER))
    if layer is None or layer.encoding == FLOAT16 or layer.common.relu6:
        return x * gate
    return u * gate * (1 / _SHRINK)  # the layer before takes one factor, and usually the layer after takes the other


def _spelled_out(y: Tensor) -> tuple[Tensor, bool] | None:
    """The tensor that `_through_sigmoid` multiplied by its gate to make `y`, and whether that one is shrunk."""
    for carried, gate in either_way(y, Binary.MUL):
        for near, factor in either_way(gate.operands[0], Binary.MUL) if unary_of(gate) == Unary.SIGMOID else ():
            if clip_range(near) == (-_PEAK, _PEAK) and _is_the_factor(factor, near):
                (u,) = near.operands
                if carried in (u, _factor_of(u, _SHRINK)):
                    return carried, u is carried
    return None


def _is_the_factor(y: Tensor, near: Tensor) -> bool:
    """Whether it is ((near^2 - INNER)^2 - OUTER)^2."""
    for number in (_OUTER, _INNER):
        if not (operands := as_binary(y, Binary.SquaredDifference)) or not _is(operands[1], number):
            return False
        y = operands[0]
    return as_binary(y, Binary.MUL) == (near, near)


def _factor_of(y: Tensor, number: float) -> Tensor | None:
    """`x`, if `y` is `x` times the number."""
    return next((x for x, factor in either_way(y, Binary.MUL) if _is(factor, number)), None)


def _is(x: Tensor, number: float) -> bool:
    return close(scalar(x) or 0, number)
