"""Which ops run in int8 along with the chosen convolutions, and which tensors then share a scale."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.inference.data_flow import ops_on_data
from graphopt.inference.facts import Facts, input_facts
from graphopt.mnn.int8 import data_inputs, outgrows_an_image
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, Eltwise, Interp, Op, OpType, PRelu, UnaryOp
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.tables import UnaryOpOperation as Unary
from graphopt.mnn.weights import CONVOLUTIONS, Weights
from graphopt.passes.fuse.algebra import ELTWISE_OPERATIONS
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.int8.activations import Function

_SELECTORS = {OpType.Concat, OpType.Slice, OpType.StridedSlice}
_NEAREST = 1, 4  # values of Interp's resizeType
# These become a lookup table. The CPU would use it on floats too, so none is an op that a GPU hands back.
LOOKUP_FUNCTIONS: dict[Unary, Function] = {
    Unary.HARDSWISH: lambda x: x * (x + 3).clip(0, 6) / 6,
    Unary.SIGMOID: lambda x: (1 + np.tanh(x / 2)) / 2,
    Unary.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Unary.TANH: np.tanh,
}


@dataclass(frozen=True)
class Regions:
    ops: dict[Op, None]  # those that run in int8, in order
    copies: set[Op]  # those of them that keep their input's quantized values
    groups: list[list[Tensor]]  # each has one scale and zero point
    casts: int  # between float and int8, as the runtime will put them in

    def with_in_float(self, copies: Collection[Op]) -> "Regions":
        """With these run in float. Their tensors keep their groups."""
        ops = {op: None for op in self.ops if op not in copies}
        return Regions(
            ops, self.copies & ops.keys(), self.groups, sum(_is_cast(x, ops) for g in self.groups for x in g)
        )


def following_the_inputs(graph: Graph) -> set[Tensor]:
    """The rest is computed once, while the runtime works out shapes, and then it puts in no casts."""
    return {y for op in ops_on_data(graph.ops_in_order(), only_if_certain=True) for y in graph.outputs(op)}


def obstacles_in(graph: Graph) -> Callable[[Op], str | None]:
    """A function that says why a layer cannot compute in int8."""
    declared = Facts(
        graph.producer, graph.program.context
    )  # the graph's own inference takes every input to be resizable
    declared.start_from(input_facts(graph.scope, trust_sizes=True))
    return partial(_obstacle, graph, following_the_inputs(graph), declared)


def _obstacle(graph: Graph, live: Collection[Tensor], declared: Facts, op: Op) -> str | None:
    weights = Weights.of(op)
    if op.type not in CONVOLUTIONS or weights is None:
        return "the runtime computes only convolutions and dense layers in int8"
    if op not in graph:
        return "it is in a subgraph, whose tensors cannot be calibrated"
    if weights.is_grouped(graph.input(op).fact.channels):
        return "it is a grouped convolution"
    if not graph.is_editable(op):
        return "it is next to tensors that are int8 already"
    if graph.input(op) not in live:
        return "its input is constant"
    if any(outgrows_an_image(declared.of(tensor).dims) for tensor in (op.inputs[0], op.outputs[0])):
        return "its tensors are too large for a GPU's images, so int8 would give wrong results on a GPU"
    is_nc4hw4 = graph.input(op).layout == Layout.NC4HW4 and graph.input(op).is_float and graph.output(op).shape
    return None if is_nc4hw4 else "its input is not known to be floats in the NC4HW4 layout"


def lookup_function(op: Op) -> Unary | None:
    kind = {OpType.Sigmoid: Unary.SIGMOID, OpType.TanH: Unary.TANH}.get(op.type)
    kind = op.main.opType if op.type == OpType.UnaryOp and isinstance(op.main, UnaryOp) else kind
    return kind if kind in LOOKUP_FUNCTIONS else None


def arithmetic(op: Op) -> Binary | None:
    kind = None
    if op.type == OpType.BinaryOp and isinstance(op.main, BinaryOp):
        kind = op.main.opType
    elif op.type == OpType.Eltwise and isinstance(op.main, Eltwise) and not op.main.coeff:
        kind = ELTWISE_OPERATIONS.get(op.main.type)
    return kind if kind in (Binary.ADD, Binary.SUB, Binary.MUL) and len(op.inputs) == 2 else None


def _is_copy(graph: Graph, op: Op) -> bool:
    """No pool is one. In int8 an average rounds down, and on x86 a maximum takes the upper values for the lower."""
    if op.type == OpType.Interp and isinstance(op.main, Interp):
        x = graph.input(op)
        return op.main.resizeType in _NEAREST and x.layout == Layout.NC4HW4 and x.fact.rank == 4
    return op.type in MOVERS | _SELECTORS


def _requantizes(graph: Graph, op: Op) -> bool:
    """On ARM, arithmetic skips the last elements unless 4 divides their number, as it does in NC4HW4."""
    tensors = [*graph.inputs(op), *graph.outputs(op)]
    if isinstance(op.main, PRelu):
        return op.main.slopeCount > 1 and tensors[0].layout == Layout.NC4HW4 and tensors[0].fact.rank == 4
    if arithmetic(op) is None:
        return lookup_function(op) is not None
    kinds = {(x.layout, x.shape and tuple(size == 1 for size in x.shape[1:])) for x in tensors}  # one would broadcast
    return len(kinds) == 1 and tensors[0].layout == Layout.NC4HW4 and tensors[0].shape is not None


def plan(
    graph: Graph,
    convolutions: Collection[Op],
    also_copies: Collection[Op] = (),
    may_run: Callable[[Op], bool] = lambda op: True,
) -> Regions:
    """An op joins if it lies between int8 convolutions, or if it only moves what one of them reads or writes."""
    live = following_the_inputs(graph)
    copies: set[Op] = set()
    sources: dict[Op, list[Tensor]] = {}
    for op in graph.ops_in_order():
        if op.inputs and graph.is_editable(op) and may_run(op):
            is_copy = op in also_copies or _is_copy(graph, op)
            inputs = list(map(graph.tensor, data_inputs(op) if is_copy else op.inputs))
            can_run = is_copy or op in convolutions or _requantizes(graph, op)
            if can_run and all(x in live and x.is_float for x in inputs):
                sources[op] = inputs
                copies |= {op} if is_copy else set()

    def only_moves(op: Op | None) -> bool:
        return op in copies and (op.type in MOVERS or op in also_copies)

    # Backwards: the tensors that lead to a convolution, and those that are as good as cast already.
    wanted, cast = set[Tensor](), set[Tensor]()
    for op in reversed(sources):
        if op in convolutions or wanted.intersection(graph.outputs(op)):
            wanted.update(sources[op])
        if op in convolutions or (only_moves(op) and graph.output(op) in cast):
            cast.update(sources[op])

    ops: dict[Op, None] = {}
    made: set[Tensor] = set()
    for op, inputs in sources.items():
        ready = [x in made or x in cast for x in inputs]
        leads_on = bool(wanted.intersection(graph.outputs(op)))
        joins = (any(ready) if op.type == OpType.Concat else all(ready)) and leads_on
        trails = op in copies and made.issuperset(inputs) and op.type != OpType.Concat
        if op in convolutions or joins or trails:
            ops[op] = None
            made.update(graph.outputs(op))

    import networkx as nx  # which is slow to import, and float models never get here

    sharing: nx.Graph[Tensor] = nx.Graph()
    for op in ops:
        sharing.add_nodes_from(tensors := [*sources[op], *graph.outputs(op)])
        if op in copies:
            nx.add_star(sharing, tensors)
    groups = [sorted(group, key=lambda x: x.index) for group in nx.connected_components(sharing)]
    return Regions(ops, copies & ops.keys(), groups, sum(_is_cast(x, ops) for x in sharing))


def _is_cast(x: Tensor, ops: Collection[Op]) -> bool:
    readers = {op in ops for op in x.uses if op.type not in READ_ONLY_SHAPES} | ({False} if x.is_exposed else set())
    return bool(readers - {x.producer in ops})
