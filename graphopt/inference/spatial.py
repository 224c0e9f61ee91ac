"""Convolutions, pools and resampling."""

from collections.abc import Callable

from graphopt.inference.base import Call, Fact, infers, need
from graphopt.inference.reshape import sizes_in
from graphopt.inference.sizes import Size, exact_quotient, fresh, product
from graphopt.mnn import tables
from graphopt.mnn.padding import explicit_pads, stated_pads
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Convolution2DCommon, OpType, PadMode, PoolPadType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS, INT8_CONVOLUTIONS


def _image(call: Call, channels: Size | None, side: Callable[[Size, int], Size]) -> Fact:
    """`side(size, 0)` is the output's height, and `side(size, 1)` its width."""
    x = call.inputs[0]
    if (
        x.dims is None
        or x.layout is None
        or len(x.dims) not in (3, 4)
        or (len(x.dims) == 3 and x.layout == Layout.NHWC)
    ):
        return call.result(None)
    dims, channel_axis = list(x.dims), need(x.channel_axis)
    dims[channel_axis] = channels or dims[channel_axis]
    for direction, axis in enumerate(axis for axis in range(1, len(dims)) if axis != channel_axis):
        dims[axis] = side(dims[axis], direction)
    return call.result(dims)


def _windows(call: Call, size: Size, slack: int, stride: int) -> Size:
    """floor((size + slack) / stride) + 1"""
    if isinstance(size, int):
        return (size + slack) // stride + 1 if size + slack >= 0 else fresh()
    return size if (slack, stride) == (-1, 1) else call.symbols.named("windows", size, slack, stride)


def _geometry(common: Convolution2DCommon, direction: int) -> tuple[int, int]:
    """The kernel's reach, and the stride."""
    if direction:
        return common.dilateX * (common.kernelX - 1) + 1, common.strideX
    return common.dilateY * (common.kernelY - 1) + 1, common.strideY


@infers(*CONVOLUTIONS, *INT8_CONVOLUTIONS)
def _convolution(call: Call) -> Fact:
    conv = call.main(tables.Convolution2D)
    common = need(conv.common)
    pads = explicit_pads(common)

    def side(size: Size, direction: int) -> Size:
        reach, stride = _geometry(common, direction)
        if common.outputCount and common.padMode == PadMode.SAME:
            return _windows(call, size, -1, stride)
        return _windows(call, size, sum(pads[direction::2]) - reach, stride) if pads and common.outputCount else fresh()

    fact = _image(call, common.outputCount or fresh(), side)
    plain_output = conv.symmetricQuan is None or conv.symmetricQuan.outputDataType == tables.DataType.DT_INT8
    return fact if plain_output else fact._replace(dtype=None)


@infers(*DECONVOLUTIONS)
def _deconvolution(call: Call) -> Fact:
    common = need(call.main(tables.Convolution2D).common)
    pads = explicit_pads(common)

    def side(size: Size, direction: int) -> Size:
        reach, stride = _geometry(common, direction)
        if common.hasOutputShape or common.padMode == PadMode.SAME or not pads:
            return fresh()
        extra = reach - stride - sum(pads[direction::2]) + (common.outPads[direction] if common.outPads else 0)
        if isinstance(size, int) or not extra:
            return call.symbols.add(product([size, stride]), extra)
        return call.symbols.named("spread", size, stride, extra)

    return _image(call, common.outputCount or fresh(), side)


@infers(OpType.Pooling)
def _pool(call: Call) -> Fact:
    pool = call.main(tables.Pool)

    def side(size: Size, direction: int) -> Size:
        kernel, stride = (pool.kernelX, pool.strideX) if direction else (pool.kernelY, pool.strideY)
        pads = stated_pads(pool)
        if pool.isGlobal:
            return 1
        if len(pads) == 4 and isinstance(size, int):
            spare = size + sum(pads[direction::2]) - kernel
            rounds_up = pool.padType == PoolPadType.CAFFE and pool.ceilModel and spare % stride
            if pool.padType == PoolPadType.SAME and not any(pads):
                return _windows(call, size, -1, stride)
            if spare >= 0 and not rounds_up and (pool.padType == PoolPadType.CAFFE or not any(pads)):
                return spare // stride + 1
        return call.symbols.named("pool", size, direction, kernel, stride, tuple(pads), pool.padType, pool.ceilModel)

    return _image(call, None, side)


@infers(OpType.Pooling3D)
def _pool_3d(call: Call) -> Fact:
    x, is_global = call.inputs[0], call.main(tables.Pool3D).isGlobal
    if x.dims is None or x.channel_axis is None:
        return call.result(None)
    kept = (0, x.channel_axis)
    return call.result(size if axis in kept else 1 if is_global else fresh() for axis, size in enumerate(x.dims))


@infers(OpType.Interp)
def _interp(call: Call) -> Fact:
    main, given = call.main(tables.Interp), call.inputs[-1].constant

    def side(size: Size, direction: int) -> Size:
        scale = 0.0
        if len(call.inputs) == 1:
            if main.outputHeight > 0 and main.outputWidth > 0:
                return main.outputWidth if direction else main.outputHeight
            if not main.outputHeight and not main.outputWidth:
                scale = main.widthScale if direction else main.heightScale
        elif call.inputs[1].dtype == "int32" and call.inputs[1].dims == (2,) and call.inputs[0].rank == 4:
            return sizes_in(call, 1)[direction]
        elif given is not None and given.dtype.kind == "f" and given.size == 4 and call.inputs[0].rank == 4:
            scale = float(given.flat[2 + direction]) if call.inputs[0].layout != Layout.NHWC else 0.0
        return product([size, int(scale)]) if scale >= 1 and scale.is_integer() else fresh()

    return _image(call, None, side)


@infers(OpType.DepthToSpace, OpType.SpaceToDepth)
def _depth_and_space(call: Call) -> Fact:
    x, block = call.inputs[0], call.main(tables.DepthSpaceParam).blockSize
    if x.dims is None or x.channel_axis is None or block < 1:
        return call.result(None)

    def divided(size: Size, by: int) -> Size:
        return exact_quotient(size, by) or fresh()

    channels = x.dims[x.channel_axis]
    if call.op.type == OpType.DepthToSpace:
        return _image(call, divided(channels, block**2), lambda size, _: product([size, block]))
    return _image(call, product([channels, block**2]), lambda size, _: divided(size, block))


@infers(OpType.ROIAlign)
def _roi_align(call: Call) -> Fact:
    main, boxes = call.main(tables.RoiParameters), call.inputs[1].dims
    if len(call.inputs) > 3:  # its gradient
        return call.result(None)
    return call.result([boxes[0] if boxes else fresh(), call.dims()[1], main.pooledHeight, main.pooledWidth])


@infers(OpType.NonMaxSuppressionV2)
def _non_max_suppression(call: Call) -> Fact:
    return call.result([fresh(), 3] if len(call.dims(1)) > 1 else [fresh()], dtype="int32")
