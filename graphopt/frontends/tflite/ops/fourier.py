"""Fourier transforms, and the complex tensors that they give."""

from collections.abc import Callable
from functools import wraps

from graphopt.errors import Refusal
from graphopt.frontends.tflite.node import Node, Result, lowers
from graphopt.frontends.tflite.value import Opaque, Value
from graphopt.graph.ops.arrange import (
    move_axis,
    split,
    squeeze,
    unsqueeze,
)
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import (
    absolute,
    floats_only,
    maximum,
    minimum,
    select,
    unary,
)
from graphopt.graph.ops.fourier import LONGEST_FRAME, fourier_terms, with_length


class Complex(Opaque):
    what = "a complex tensor"

    def __init__(self, real: Value, imaginary: Value) -> None:
        super().__init__()
        self.real, self.imaginary = real, imaginary


def for_each_part(lower: Callable[[Node], Result]) -> Callable[[Node], Result]:
    """Let an op that only moves the elements of its first input move complex ones too."""

    def of_part(node: Node, part: Value) -> Value:
        values = {number: node.value(at) for at, number in enumerate(node.inputs) if number != -1}
        inner = Node(node.conversion, node.graph, node.table, (values | {node.inputs[0]: part}).__getitem__)
        result = lower(inner)
        return result if isinstance(result, Value) else Value(result, inner.order)

    @wraps(lower)
    def lower_any(node: Node) -> Result:
        x = node.value(0)
        return Complex(of_part(node, x.real), of_part(node, x.imaginary)) if isinstance(x, Complex) else lower(node)

    return lower_any


@lowers("RFFT2D", limits=f"Constant lengths of up to {LONGEST_FRAME:,}. The model's outputs cannot be complex")
def fourier_transform(node: Node) -> Complex:
    rows, columns = node[1].ints("lengths")
    if min(rows, columns) < 1:
        raise Refusal("its lengths are not positive")
    floats_only(node[0])
    x = with_length(unsqueeze(node[0], [-1]), constant(columns))
    y = fourier_terms(x, constant(columns), constant(columns // 2 + 1))
    if rows > 1 or y.dims[-3] != 1:
        size = constant(rows)
        y = move_axis(fourier_terms(with_length(move_axis(y, -3, -2), size), size, size), -2, -3)
    real, imaginary = (Value(squeeze(part, [-1])) for part in split(y, y.rank - 1, [1, 1]))
    return Complex(real, imaginary)


@lowers("REAL", "IMAG", "COMPLEX_ABS")
def real_number(node: Node) -> Result:
    x = node.value(0)
    if not isinstance(x, Complex):
        raise Refusal("its input does not come from an RFFT2D")
    if node.op != "COMPLEX_ABS":
        return x.real if node.op == "REAL" else x.imaginary
    # Scaled by the larger part, since the squares of a spectrum would overflow float16.
    a, b = absolute(x.real.tensor), absolute(x.imaginary.tensor)
    larger = maximum(a, b)
    return larger * unary("SQRT", unary("SQUARE", minimum(a, b) / select(larger > 0, larger, 1)) + 1)
