"""What the page of `profile` shows."""

import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from graphopt.analysis.html.parts import FLOAT16_LIMITS, Page, Row, base_name, chart, note_sentences, shapes_text
from graphopt.analysis.profile.advice import commands, overflow_warning, sample_arguments
from graphopt.analysis.profile.report import LayerProfile, ProfileReport
from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.errors import option
from graphopt.text import count

# Each family of ops has the same color for every model.
_FAMILIES = {
    "convolutions and matrix products": (
        "blue",
        "Convolution ConvolutionDepthwise Convolution3D Deconvolution DeconvolutionDepthwise ConvTranspose3D ConvInt8 "
        "DepthwiseConvInt8 MatMul BatchMatMul InnerProduct FusedLinear Attention LinearAttention LSTM RNNSequenceGRU "
        "Recurrent",
    ),
    "elementwise": (
        "orange",
        "BinaryOp UnaryOp Eltwise EltwiseInt8 ReLU ReLU6 PReLU ELU Selu Sigmoid TanH Scale Select Cast "
        "FloatToInt8 Int8ToFloat",
    ),
    "norms, pools and reductions": (
        "green",
        "LayerNorm GroupNorm Normalize LRN Softmax Pooling Pooling3D Reduction ArgMax ArgMin TopKV2 CumSum",
    ),
    "shapes and copies": (
        "purple",
        "ConvertTensor Reshape Flatten Squeeze Unsqueeze ExpandDims Transpose Permute Concat Pack Unpack Slice SliceTf "
        "StridedSlice Crop Padding Tile BroadcastTo Gather GatherV2 GatherND GatherElements ScatterNd ScatterElements "
        "DepthToSpace SpaceToDepth Raster Identity Shape Rank Size",
    ),
    "embeddings and constants": ("teal", "Embedding Const TrainableParam"),
    "others": ("gray", ""),
}
_FAMILY_OF = {kind: family for family, (_, kinds) in _FAMILIES.items() for kind in kinds.split()}


def profile_page(report: ProfileReport, options: Mapping[str, Any]) -> Page:
    """`options` are those that `profile` was given."""
    headroom = min((layer.float16_headroom for layer in report.layers if layer.float16_headroom), default=None)
    error = max((layer.output_error for layer in report.layers if layer.output_error), default=None)
    ran = f"Timed on {shapes_text(report.input_shapes)}, on {report.runtime}."
    ranges = f"Ranges are from {count(report.samples, 'sample')}."
    if not report.samples:
        ranges = f"Pass {option('inputs')} to see ranges."
    measure = f" Errors are {report.measure}." if report.measure else ""
    name, inputs = base_name(report.model), options.get("inputs")
    samples = sample_arguments(base_name(inputs) if isinstance(inputs, str | os.PathLike) else None, options)
    return {
        "title": f"Profile of {name}",
        "summary": [
            ["Layers", len(report.layers), "count"],
            ["Weights", report.bytes, "bytes"],
            ["Multiply-adds", report.multiply_adds, "count"],
            ["Time", report.milliseconds, "time"],
            ["Float16 headroom", headroom, "times"],
            ["Worst layer's error", error, "number"],
        ],
        "warning": overflow_warning(report),
        "commands": commands(replace(report, model=name), samples),
        "notes": [f"{ran} {ranges}{measure}", *note_sentences(report.notes, report.model)],
        "colors": {family: color for family, (color, _) in _FAMILIES.items()},
        "charts": [
            chart("treemap", "Bytes", "bytes"),
            chart("stacks", "Time by op", "milliseconds", by="kind"),
            chart("series", "Largest value in each layer, along the depth", "peak", limits=FLOAT16_LIMITS, flags=True),
            chart("series", f"Error at the outputs, each layer alone with {report.quantization}", "output_error"),
        ],
        "columns": [
            ["name", "Layer", "text"],
            ["kind", "Op", "text"],
            ["shape", "Shape", "shape"],
            ["bytes", "Bytes", "bytes"],
            ["multiply_adds", "Multiply-adds", "count"],
            ["milliseconds", "Time", "time"],
            ["low", "Least", "number"],
            ["high", "Most", "number"],
            ["peak", "Peak inside", "number"],
            ["float16_headroom", "Headroom", "times"],
            ["output_error", "Error", "number"],
        ],
        "rows": [_layer_row(layer, report) for layer in report.layers],
    }


def _layer_row(layer: LayerProfile, report: ProfileReport) -> Row:
    return asdict(layer) | {
        "group": _FAMILY_OF.get(layer.kind, "others"),
        # Not the peak of its output: a convolution may overflow inside, and the headroom counts that.
        "peak": layer.float16_headroom and FLOAT16_MAX / layer.float16_headroom,
        "is_flagged": layer.overflows,
        "can_skip": layer.output_error is not None if report.quantization else layer.bytes > 0,
    }
