"""What all the graphs of one conversion share."""

from graphopt.frontends.common.assembly import Names
from graphopt.frontends.common.control import Subgraphs
from graphopt.frontends.common.refusals import Refused
from graphopt.frontends.tflite.model import TfliteModel
from graphopt.frontends.tflite.quantized import Quantized
from graphopt.frontends.tflite.state import State
from graphopt.graph.program import Program


class Conversion:
    def __init__(self, model: TfliteModel, program: Program) -> None:
        self.model, self.program = model, program
        self.names = Names()
        self.refused: list[Refused] = []
        self.quantized = Quantized(program)
        self.subgraphs = Subgraphs(self.names.unique)
        self.state = State(program, self.names.unique)
        self.may_be_empty = False  # an op so far may give no elements, for some values of the inputs
        self.notes: list[str] = []
        self.depth = 0  # of the subgraphs that are being lowered
        self.lowered = 0  # how many ops so far, since a subgraph counts each time that it is called
