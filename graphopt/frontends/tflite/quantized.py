"""Tensors that have a scale and a zero point."""

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.value import Value
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.constants import Constant
from graphopt.graph.program import Program


def is_quantized(info: t.TensorDef) -> bool:
    return bool(info.quantization and info.quantization.scale) and "INT" in info.type.name


class Quantized:
    def __init__(self, program: Program) -> None:
        self.program = program

    def constant(self, info: t.TensorDef, stored: Constant) -> Tensor:
        """The real values of a quantized constant."""
        raise Refusal("it is quantized")

    def input(self, info: t.TensorDef, fed: Tensor) -> Value:
        """The real values of a quantized input. `fed` is uint8 if the input is, and otherwise float."""
        raise Refusal("it is quantized")

    def result(self, info: t.TensorDef, value: Value, kind: str) -> Value:
        """What an op of this kind leaves in a quantized tensor."""
        raise Refusal("it is quantized")

    def finish(self) -> list[str]:
        """Called once the graph is whole. Returns notes for the report."""
        return []
