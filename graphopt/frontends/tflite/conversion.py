"""What all the graphs of one conversion share."""

from graphopt.frontends.common.assembly import Names
from graphopt.frontends.common.refusals import Refused
from graphopt.frontends.tflite.model import TfliteModel
from graphopt.frontends.tflite.quantized import Quantized
from graphopt.graph.op_graph import Tensor
from graphopt.graph.program import Program


class Conversion:
    def __init__(self, model: TfliteModel, program: Program) -> None:
        self.model, self.program = model, program
        self.names = Names()
        self.refused: list[Refused] = []
        self.quantized = Quantized(program)
        # State that the interpreter would hold. These follow the model's own inputs and outputs.
        self.state_inputs: list[Tensor] = []
        self.state_outputs: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.depth = 0  # of the subgraphs that are being lowered
        self.lowered = 0  # how many ops so far, since a subgraph counts each time that it is called
