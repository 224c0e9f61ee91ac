"""The ops of detectors, and Col2Im."""

import numpy as np

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, lowers
from graphopt.frontends.onnx.ops.windows import windows_of
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    along,
    concat,
    cut,
    gather,
    item,
    length,
    move_axis,
    reshape,
    split,
    unsqueeze,
    vector,
)
from graphopt.graph.ops.builder import constant, emit
from graphopt.graph.ops.compute import (
    clamp,
    floats_only,
    maximum,
    minimum,
    packed,
    reduce,
    select,
    to_float,
    to_int,
    unary,
)
from graphopt.graph.ops.detection import score_ranks
from graphopt.graph.ops.indexing import by_offsets, within_int32
from graphopt.graph.ops.windows import overlap_add
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType


@lowers("NonMaxSuppression", limits="Needs MNN's Module API. Up to 2^23 scores")
def non_max_suppression(node: Node) -> Tensor:
    boxes, scores = node[0], node[1]
    if scores.rank != 3:
        raise Refusal("its scores do not have three dimensions")
    if node.choice("center_point_box", 0, 1):
        centers, sizes = split(boxes, 2, [2, 2])
        boxes = concat([centers - sizes * 0.5, centers + sizes * 0.5], 2)
    most = within_int32(node.optional(2) or constant(0))
    thresholds = [node.optional(3) or constant(0.0), constant(0.0)]
    return emit(
        OpType.NonMaxSuppressionV2, [boxes, score_ranks(scores, node.optional(4)), maximum(most, 0), *thresholds]
    )


@lowers("RoiAlign", limits="`max` only with a `sampling_ratio`")
def roi_align(node: Node) -> Tensor:
    x, boxes, items = node.operands
    modes = "half_pixel", "output_half_pixel"
    main = t.RoiParameters(
        pooledHeight=node.attribute("output_height", 1),
        pooledWidth=node.attribute("output_width", 1),
        spatialScale=node.attribute("spatial_scale", 1.0),
        samplingRatio=node.attribute("sampling_ratio", 0),
        aligned=node.opset >= 16 and node.choice("coordinate_transformation_mode", *modes) == modes[0],
        poolType=t.PoolType.AVEPOOL,
    )
    if node.choice("mode", "avg", "max") == "max":
        return _largest_terms(x, boxes, items, main)
    if main.samplingRatio or not main.aligned:
        return packed(OpType.ROIAlign, [x, boxes, items], main)
    # A box without area gets no samples, and MNN would divide by their number.
    starts, ends = split(boxes, 1, [2, 2])
    is_long = ends > starts
    y = packed(OpType.ROIAlign, [x, concat([starts, select(is_long, ends, starts + 1)], 1), items], main)
    return select(unsqueeze(cut(is_long, 1, 0, 1) * gather(is_long, constant([1]), 1), [2, 3]), y, 0)


def _largest_terms(x: Tensor, boxes: Tensor, items: Tensor, main: t.RoiParameters) -> Tensor:
    """ONNX takes the largest of the weighted neighbors of all samples. MNN's op interpolates each sample first."""
    if (samples := main.samplingRatio) < 1:
        raise Refusal("it takes the maximum of a number of samples that varies")
    boxes = boxes * main.spatialScale - 0.5 * main.aligned

    def neighbors(axis: int, bins: int) -> tuple[Tensor, Tensor]:
        """Their positions and weights, as [box, bin, neighbor of any sample]."""
        start, end = (gather(boxes, constant([[column]]), 1) for column in (3 - axis, 5 - axis))
        steps = (np.arange(bins * samples).reshape(bins, samples) + 0.5) / (bins * samples)
        at = start + (end - start if main.aligned else maximum(end - start, 1)) * constant(steps)
        size = to_float(length(x, axis))
        is_inside, at = to_float((at >= -1) * (at <= size)), clamp(at, 0, size - 1)
        low = unary("FLOOR", at)
        weights = [(1 - (at - low)) * is_inside, (at - low) * is_inside]
        return to_int(concat([low, minimum(low + 1, size - 1)], 2)), concat(weights, 2)

    rows, row_weights = (unsqueeze(part, [2, 4]) for part in neighbors(2, main.pooledHeight))
    columns, column_weights = (unsqueeze(part, [1, 3]) for part in neighbors(3, main.pooledWidth))
    pixels = by_offsets(move_axis(x, 1, -1), [along(items, 0, 5), rows, columns])
    terms = pixels * unsqueeze(row_weights * column_weights, [5])
    return move_axis(reduce("MAXIMUM", terms, [3, 4], keep=False), -1, 1)


@lowers("Col2Im", limits="Floats, up to 3-D")
def columns_to_image(node: Node) -> Tensor:
    x, sizes, blocks = node[0], node[1], node[2]
    floats_only(x)
    count = blocks.fixed_dims("block_shape")[0]
    windows = windows_of(node, blocks.ints("block_shape"), rank=count + 2)
    counts = [(item(sizes, at) + (w.before + w.after - w.extent)) / w.stride + 1 for at, w in enumerate(windows)]
    x = reshape(x, vector(0, -1, *(window.kernel for window in windows), *counts))
    for done, window in enumerate(windows):  # the axes are those that are done, the other kernels, and their counts
        x = overlap_add(move_axis(x, 2 + count, 2 + done), 2 + done, window, item(sizes, done))
    return x
