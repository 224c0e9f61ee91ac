"""MNN computes the exact GELU one element at a time, twenty times as slowly as its other activations."""

import functools

from graphopt.graph.build.builder import builder, emit
from graphopt.graph.build.compute import unary
from graphopt.graph.op_graph import Graph
from graphopt.graph.sizes import product
from graphopt.graph.tensor import Tensor
from graphopt.mnn.tables import Op, OpType, Relu6
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.passes.fuse.algebra import unary_of
from graphopt.passes.rules import rule

# With this polynomial p, fitted by least squares, x * sigmoid(x * p(x^2)) is within 1.3e-5 of GELU everywhere.
_COEFFICIENTS = -1.6425713e-05, -5.2084786e-04, 7.3498421e-02, 1.5953496
# From |x| = 5 the sigmoid is all but 0 or 1. Further on p would turn back, and the square overflow float16.
_LARGEST_SQUARE = 25.0
_FEW_ELEMENTS = 128  # on fewer, the exact op takes less time than starting several others does


def is_worth_approximating(x: Tensor) -> bool:
    """Unless its fixed or declared lengths make it small: a wrong guess then costs microseconds, not a factor of 20."""
    if x.is_constant:
        return False
    count = product(map(x.graph.facts.declared, x.shape)) if x.shape is not None else None
    return not isinstance(count, int) or count >= _FEW_ELEMENTS


@rule(OpType.UnaryOp)
def speed_up_gelu(graph: Graph, op: Op) -> bool:
    """Compute the exact GELU through a sigmoid, to 1.3e-5; with --approximate, as its tanh form, to 5e-4."""
    if unary_of(graph.output(op)) != Unary.GELU_STANDARD or not (x := graph.input(op)).is_float:
        return False
    if not is_worth_approximating(x):
        return False
    if graph.program.approximate:
        builder().replace(op, unary("GELU", x))
    else:
        # SQUARE takes three times as long as this product.
        square = emit(OpType.ReLU6, [x * x], Relu6(minValue=0.0, maxValue=_LARGEST_SQUARE))
        first, second, *others = _COEFFICIENTS
        factor = functools.reduce(lambda sum_, term: sum_ * square + term, others, square * first + second)
        builder().replace(op, x * unary("SIGMOID", x * factor))
    return True
