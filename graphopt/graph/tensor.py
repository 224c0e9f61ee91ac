from graphopt.graph.op_graph import Operand as Operand
from graphopt.graph.op_graph import Tensor as Tensor
