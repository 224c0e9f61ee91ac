"""Fusion barriers: ops that change nothing, but keep MNN off a wrong path. They are added last."""

from collections.abc import Iterator

from graphopt.compat import releases
from graphopt.compat.clip_bounds import LARGEST_FLOAT
from graphopt.compat.copies import View
from graphopt.compat.detectors import InferredSite
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import convert
from graphopt.graph.ops.builder import binary, builder, emit
from graphopt.inference.reshape import PERMUTES, layout_order, permutation
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType, Relu6
from graphopt.passes.fuse.paths import MOVERS
from graphopt.passes.legalize.spare_channels import may_copy_spare_places
from graphopt.passes.rules import sweep

_COPIES = MOVERS | {OpType.Identity}
# If their tensor shrinks to one element between two runs, a copy that is joined to theirs may give 0.
_KEEP_OLD_STRIDES = {OpType.Squeeze, OpType.Unsqueeze, OpType.ExpandDims, OpType.Flatten}
# They permute too, so an NC4HW4 reshape that is joined to one may scramble the channels.
_MOVE_BLOCKS = {OpType.SpaceToDepth, OpType.DepthToSpace}
_NEVER_JOINED = {OpType.BinaryOp, OpType.UnaryOp, OpType.Cast, *READ_ONLY_SHAPES}


@sweep
def separate_deconvolutions(graph: Graph, ops: list[Op]) -> int:
    """For the oldest releases, put a copy between an input and a deconvolution."""
    bug, site, changes = releases.DECONVOLVED_INPUT, InferredSite(graph.scope, graph.facts), 0
    for op in ops if graph.program.min_runtime < bug.first else ():
        if op.type in bug.types and bug.is_in(op, site):
            builder().move_to(op)
            x, *others = graph.inputs(op)
            copy = emit(OpType.ReLU6, [x], Relu6(minValue=-LARGEST_FLOAT, maxValue=LARGEST_FLOAT))
            graph.set_inputs(op, [copy, *others])
            changes += 1
    return changes


@sweep
def separate_copies(graph: Graph, ops: list[Op]) -> int:
    """Multiply by 1 inside each run of copies that the runtime might get wrong if it joined them."""
    before = len(graph)
    for op in ops:
        if op.type in _KEEP_OLD_STRIDES and graph.is_editable(op) and _may_be_lost(graph.output(op)):
            builder().move_to(op)
            graph.replace(op, _written_out(emit(op.type, graph.inputs(op), op.main)))
        elif op.type in _MOVE_BLOCKS and graph.is_editable(op) and _is_reshaped_in_nc4hw4(graph.output(op)):
            _separate(op, from_its_input=False, graph=graph)
        elif op.type == OpType.Padding and graph.is_editable(op) and may_copy_spare_places(graph.output(op)):
            _separate(op, from_its_input=True, graph=graph)
    if any(op.type in PERMUTES for op in ops):
        for x in list(_nc4hw4_ends(graph, ops, forwards=True)):
            _separate_after(x)
        for x in list(_nc4hw4_ends(graph, ops, forwards=False)):
            _separate_before(x)
    return len(graph) - before


def _may_be_lost(x: Tensor) -> bool:
    if x.size is not None or not x.shape or all(reader.type in _NEVER_JOINED for reader in x.uses):
        return False
    lengths = map(x.graph.facts.declared, x.shape)  # one that is declared as 1 may have been longer in the run before
    return x.dtype in ("float32", "int32") and all(size == 1 or not isinstance(size, int) for size in lengths)


def _is_reshaped_in_nc4hw4(x: Tensor) -> bool:
    is_reshaped = any(_is_copy(reader) and reader.type != OpType.ConvertTensor for reader in x.uses)
    return is_reshaped and x.layout == Layout.NC4HW4 and x.is_float


def _written_out(x: Tensor) -> Tensor:
    return binary("MUL", x, 1.0) if x.is_float else binary("ADD", x, 0)


def _is_copy(op: Op | None) -> bool:
    return op is not None and op.type in _COPIES and bool(op.inputs) and len(op.outputs) == 1


def _nc4hw4_ends(graph: Graph, ops: list[Op], *, forwards: bool) -> Iterator[Tensor]:
    """The NC4HW4 tensors that a run of copies starts from, or else those that one ends at."""
    copies = (op for op in ops if _is_copy(op) and op in graph)
    for x in dict.fromkeys(graph.input(op) if forwards else graph.output(op) for op in copies):
        is_end = not _is_copy(x.producer) if forwards else x.is_exposed or not all(map(_is_copy, x.uses))
        if is_end and x.layout == Layout.NC4HW4 and x.is_float and not View.of(x.shape).is_always_safe:
            yield x


def _order(op: Op, x: Tensor, y: Tensor) -> list[int] | None:
    if op.type in PERMUTES:
        return permutation(op, [operand.fact for operand in y.operands])
    return (
        layout_order(x.rank, x.layout, y.layout) if x.shape and x.layout is not None and y.layout is not None else None
    )


def _moves_axes(op: Op, x: Tensor, y: Tensor) -> bool:
    return op.type in PERMUTES or (op.type == OpType.ConvertTensor and Layout.NHWC in (x.layout, y.layout))


def _separate_after(start: Tensor) -> None:
    graph, waiting = start.graph, [(start, View.of(start.shape))]
    while waiting:
        x, view = waiting.pop()
        for op in graph.readers(x):
            if _is_copy(op) and graph.input(op) is x:
                y = graph.output(op)
                after = view.permuted(x.shape, _order(op, x, y)) if _moves_axes(op, x, y) else view
                if op.type in PERMUTES and after.may_be_scrambled:
                    _separate(op, from_its_input=True, graph=graph)
                    if y.layout == Layout.NC4HW4:  # it is NC4HW4 again, and so starts another run
                        waiting.append((y, View.of(y.shape)))
                else:
                    waiting.append((y, after))


def _separate_before(y: Tensor) -> None:
    view = View.of(y.shape)
    while (op := y.producer) and _is_copy(op):
        x = y.operands[0]
        if _moves_axes(op, x, y):
            order = _order(op, x, y)
            view = view.permuted(y.shape, order and [order.index(axis) for axis in range(len(order))])
            if op.type in PERMUTES and view.may_be_scrambled:
                _separate(op, from_its_input=False, graph=y.graph)
                return
        y = x


def _separate(op: Op, *, from_its_input: bool, graph: Graph) -> None:
    """Have the runtime write out the op's input, or else its output."""
    builder().move_to(op)
    x, *others = graph.inputs(op)
    if x.layout == Layout.NC4HW4:  # between two NC4HW4 tensors the runtime has yet other short cuts, so take none
        plain = emit(op.type, [_written_out(convert(x, Layout.NCHW)), *others], op.main)
        graph.replace(op, convert(_written_out(plain), Layout.NC4HW4))
    elif from_its_input:
        graph.rewrite(op, op.type, [_written_out(x), *others], op.main)
    else:
        graph.replace(op, _written_out(emit(op.type, [x, *others], op.main)))
