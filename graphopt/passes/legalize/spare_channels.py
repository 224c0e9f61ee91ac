"""Where zero padding of channels would get something other than zeros.

An NC4HW4 tensor holds its channels in groups, and the last group may have spare places. MNN copies whole groups from
one such tensor to another, even through conversions. So what the spare places hold lands where the zeros should be.
"""

from graphopt.compat.shapes import WIDEST_PACK
from graphopt.graph.op_graph import Tensor
from graphopt.inference.sizes import may_be_equal
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import BinaryOp, OpType, Relu6
from graphopt.mnn.tables import BinaryOpOperation as Binary
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.passes.fuse.paths import MOVERS

_SLICES = {OpType.Slice, OpType.SliceTf, OpType.StridedSlice, OpType.Crop, OpType.Gather, OpType.GatherV2}
_JOINED = {*MOVERS, *_SLICES, OpType.Identity, OpType.Concat, OpType.Padding}
_WRITE_ZEROS = {*CONVOLUTIONS, *DECONVOLUTIONS, OpType.Input, OpType.Scale}
_KEEP_ZEROS = {OpType.ReLU, OpType.PReLU, OpType.Pooling, OpType.Interp, OpType.Eltwise}


def may_copy_spare_places(y: Tensor) -> bool:
    """`y` is the output of a Padding op."""
    x = y.operands[0]
    if not x.is_float or x.shape is None or y.shape is None:
        return False
    grown = [
        after
        for before, after in zip(x.shape, y.shape, strict=True)
        if before != after and isinstance(before, int) and before % WIDEST_PACK
    ]
    becomes_channels = any(may_be_equal(size, end.fact.channels or size) for end in _packed_ends(y) for size in grown)
    return becomes_channels and not _has_zeros_to_spare(x)


def _packed_ends(start: Tensor) -> list[Tensor]:
    """The first NC4HW4 tensors that copies make of it."""
    ends, waiting, seen = [], [start], {start}
    while waiting:
        if (x := waiting.pop()).layout == Layout.NC4HW4:
            ends.append(x)
        else:
            unseen = {y for op in x.uses if op.type in _JOINED for y in x.graph.outputs(op)} - seen
            seen |= unseen
            waiting += unseen
    return ends


def _has_zeros_to_spare(start: Tensor) -> bool:
    waiting, seen = [(start, False)], set()
    while waiting:
        x, is_sliced = step = waiting.pop()
        if step in seen or (op := x.producer) is None:
            continue
        seen.add(step)
        is_packed = x.layout == Layout.NC4HW4
        if is_packed and is_sliced:  # the channels that are cut off fill the spare places
            return False
        if op.type in _JOINED:
            sources = x.operands if op.type == OpType.Concat else x.operands[:1]
            is_whole = op.type not in _SLICES or x.fact.channels == sources[0].fact.channels
            waiting += [(source, is_sliced or not is_whole) for source in sources]
        elif is_packed and op.type not in _WRITE_ZEROS:
            if not _keeps_zeros(x):
                return False
            waiting += [(source, False) for source in x.operands]
    return True


def _keeps_zeros(y: Tensor) -> bool:
    assert y.producer is not None
    main = y.producer.main
    if isinstance(main, BinaryOp):
        is_plain = main.opType in (Binary.ADD, Binary.SUB, Binary.MUL)
        return is_plain and all(x.layout == Layout.NC4HW4 and x.fact.channels == y.fact.channels for x in y.operands)
    return main.minValue <= 0 <= main.maxValue if isinstance(main, Relu6) else y.producer.type in _KEEP_ZEROS
