"""MNN computes the exact GELU one element at a time, twenty times as slowly as its other activations."""

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.activations import clipped
from graphopt.graph.ops.builder import binary
from graphopt.graph.ops.compute import unary
from graphopt.inference.sizes import product
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.algebra import unary_of
from graphopt.passes.rules import rule

# Fitted by least squares: x * sigmoid(x * (K + (M / (x^2 + A) - D)^2)) is within 6e-6 of GELU everywhere. Each op is a
# pass over memory, and this takes nine with its clip, where a polynomial as good takes eleven.
_K, _M, _A, _D = 1.0572918, 37.016058, 27.295800, 2.0898415
_SATURATED = 64.0  # the sigmoid is 0 or 1 long before, and float16 holds the square with room to spare
_FEW_ELEMENTS = 128  # on fewer, the exact op takes less time than starting several others does


def is_worth_approximating(x: Tensor) -> bool:
    """Unless its fixed or declared lengths make it small: a wrong guess then costs microseconds, not a factor of 20."""
    if x.is_constant:
        return False
    count = product(map(x.graph.facts.declared, x.shape)) if x.shape is not None else None
    return not isinstance(count, int) or count >= _FEW_ELEMENTS


@rule(OpType.UnaryOp)
def speed_up_gelu(graph: Graph, op: Op) -> bool:
    """Compute the exact GELU through a sigmoid, to 6e-6; or, if allowed to approximate, through tanh, to 5e-4."""
    if unary_of(graph.output(op)) != Unary.GELU_STANDARD or not (x := graph.input(op)).is_float:
        return False
    if not is_worth_approximating(x):
        return False
    if graph.program.approximate:
        graph.replace(op, unary("GELU", x))
    else:
        near = clipped(x, -_SATURATED, _SATURATED)
        fraction = binary("REALDIV", _M, near * near + _A)  # SQUARE takes three times as long as the product
        factor = binary("SquaredDifference", fraction, _D) + _K
        graph.replace(op, x * unary("SIGMOID", near * factor))
    return True
