"""Non-maximum suppression, alone and in the post-processing of SSD detectors."""

import struct
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from graphopt.errors import Refusal
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.quantized import from_bytes
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import (
    arange,
    concat,
    cut,
    fill,
    gather,
    length,
    permute,
    reshape,
    split,
    unsqueeze,
)
from graphopt.graph.ops.builder import constant, emit, integers
from graphopt.graph.ops.compute import (
    exact_product,
    exp,
    floats_only,
    minimum,
    reduce,
    select,
    to_float,
)
from graphopt.graph.ops.detection import score_ranks
from graphopt.graph.ops.reductions import MAX_K, position_of_extreme
from graphopt.graph.ops.sort import top
from graphopt.inference.base import INT_MAX
from graphopt.mnn.tables import OpType

_NEEDS_MODULES = "Needs MNN's Module API"
_MOST_DETECTIONS = MAX_K
_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": False}
_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", "detections_per_class")
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_NUMBERS = (*_COUNTS, *_SCALES, "nms_score_threshold", "nms_iou_threshold", "use_regular_nms")


def _survivors(boxes: Tensor, ranks: Tensor, most: int, overlap: Tensor, spare: int) -> tuple[Tensor, Tensor]:
    """The class and the box of those that are kept, then `spare` more that are all 0; and the number of the former.

    `boxes` is [1, box, 4] and `ranks` is [1, class, box].
    """
    rows = emit(OpType.NonMaxSuppressionV2, [boxes, ranks, constant(most), overlap, constant(0.0)])
    return concat([rows, fill(integers([spare, 3]), constant(0))], 0), length(rows, 0)


def _column(rows: Tensor, column: int, order: Tensor) -> Tensor:
    return gather(reshape(rows, [-1]), order * 3 + column, 0)


@lowers("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", limits=f"{_NEEDS_MODULES}. A constant limit; not soft")
def suppression(node: Node) -> list[Tensor]:
    boxes, scores, (most,), has_scores = node[0], node[1], node[2].ints("max_output_size"), node.op.endswith("5")
    if has_scores and node[5].number != 0:
        raise Refusal("it is soft")
    if not 0 < most <= _MOST_DETECTIONS:
        raise Refusal(f"its max_output_size is {most}")
    # This op drops a box whose overlap equals the threshold, and MNN's keeps it.
    (overlap,) = node[3].array.flat if node[3].is_constant else [0]
    if overlap <= 0:
        raise Refusal("its iou_threshold is not a positive constant")
    below = constant(np.nextafter(np.float32(overlap), np.float32(0)))
    ranks = score_ranks(unsqueeze(scores, [0, 1]), node[4])
    rows, count = _survivors(unsqueeze(boxes, [0]), ranks, most, below, most)
    places = arange(0, most)
    chosen = _column(rows, 2, places)
    return [chosen, *([select(places < count, gather(scores, chosen, 0), 0)] if has_scores else []), count]


def _options(node: Node) -> dict[str, Any]:
    """Only the known keys are read, since a damaged FlexBuffer can unfold without end."""
    options: dict[str, Any] = {}
    try:
        given = flexbuffers.GetRoot(node.custom_options).AsMap
        for key in _NUMBERS:
            try:
                value = given[key]
            except KeyError:
                options[key] = _DEFAULTS[key]
            else:
                options[key] = value.AsInt if key in _COUNTS or value.IsBool else float(value.AsFloat)
    except (LookupError, TypeError, ValueError, AssertionError, struct.error) as error:
        raise Refusal(f"its options are damaged or incomplete ({error!r})") from error
    for key in _COUNTS:
        if not 0 < options[key] <= _MOST_DETECTIONS:
            raise Refusal(f"its {key} is {options[key]}")
    if not 0 < options["nms_iou_threshold"] <= 1:
        raise Refusal(f"its nms_iou_threshold is {options['nms_iou_threshold']}")
    return options


def _decoded(encodings: Tensor, anchors: Tensor, scales: list[float]) -> Tensor:
    """Both hold a center and then a size. Gives two corners."""
    shifts, growths = split(cut(encodings, 2, 0, 4) / constant(scales), 2, [2, 2])
    centers, sizes = split(anchors, 1, [2, 2])
    middles, halves = shifts * sizes + centers, exp(growths) * sizes * 0.5
    return concat([middles - halves, middles + halves], 2)


@lowers("TFLite_Detection_PostProcess", limits=f"{_NEEDS_MODULES}. One class a box. Rows past the count are 0")
def post_process(node: Node) -> list[Tensor]:
    (encodings, predictions, anchors), options = node.operands, _options(node)
    floats_only(encodings, predictions, anchors)
    most, classes = options["max_detections"], options["num_classes"]
    if options["max_classes_per_detection"] != 1:
        raise Refusal("its max_classes_per_detection is not 1")
    if (encodings.rank, predictions.rank) != (3, 3) or predictions.dims[2] not in (classes, classes + 1):
        raise Refusal("its inputs do not fit its options")
    if isinstance(encodings.dims[0], int) and encodings.dims[0] != 1:
        raise Refusal("it has a batch of more than one")
    anchors = from_bytes(node.info(2), anchors)
    boxes = _decoded(encodings, anchors, [options[key] for key in _SCALES])
    scores = cut(predictions, 2, length(predictions, 2) - classes, INT_MAX)  # the first may be the background
    threshold, overlap = constant(options["nms_score_threshold"]), constant(options["nms_iou_threshold"])
    places = arange(0, most)
    if options["use_regular_nms"]:  # each class by itself, and then the best of them all
        scores = permute(scores, [0, 2, 1])
        ranks = score_ranks(scores, threshold, inclusive=True)
        rows, count = _survivors(boxes, ranks, options["detections_per_class"], overlap, most)
        found = arange(0, length(rows, 0))
        offsets = exact_product(_column(rows, 1, found), length(scores, 2)) + _column(rows, 2, found)
        _, order = top(select(found < count, gather(reshape(ranks, [-1]), offsets, 0), 0), constant(most), largest=True)
        labels, chosen, count = _column(rows, 1, order), _column(rows, 2, order), minimum(count, most)
        best = gather(reshape(scores, [-1]), gather(offsets, order, 0), 0)
    else:  # each box with its best class
        peaks = reshape(reduce("MAXIMUM", scores, [2]), [1, 1, -1])
        rows, count = _survivors(boxes, score_ranks(peaks, threshold, inclusive=True), most, overlap, most)
        chosen = _column(rows, 2, places)
        labels = position_of_extreme(gather(scores, chosen, 1), 2, largest=True, keep=False)
        best = gather(reshape(peaks, [-1]), chosen, 0)
    is_found = unsqueeze(places < count, [0])
    return [
        select(unsqueeze(is_found, [2]), gather(boxes, chosen, 1), 0),
        *(select(is_found, reshape(to_float(x), [1, most]), 0) for x in (labels, best)),
        to_float(unsqueeze(count, [0])),
    ]
