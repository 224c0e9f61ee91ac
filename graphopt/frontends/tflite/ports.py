"""The type and the layout that an input has in the converted model."""

from graphopt.frontends.tflite.model import TfliteModel
from graphopt.frontends.tflite.quantized import is_quantized
from graphopt.frontends.tflite.tables import TensorDef, TensorType
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout

_HELD_AS = {
    **dict.fromkeys([TensorType.FLOAT32, TensorType.FLOAT16], "float32"),
    **dict.fromkeys([TensorType.INT32, TensorType.INT64, TensorType.INT16, TensorType.INT8, TensorType.BOOL], "int32"),
    TensorType.UINT8: "uint8",
}
_ON_IMAGES = ("CONV_2D", "POOL_2D", "RESIZE_", "TRANSPOSE_CONV", "Convolution2D", "SPACE_TO_")


def fed_as(info: TensorDef) -> str | None:
    """None if MNN has no such type."""
    return "float32" if is_quantized(info) and info.type != TensorType.UINT8 else _HELD_AS.get(info.type)


def layout_of(model: TfliteModel, number: int) -> Layout:
    """NHWC for an input that the model treats as an image with its channels last. Apps' image code goes by that."""
    info = model.tensors[number]
    reached = {number} if len(info.shape or ()) == 4 and fed_as(info) != "int32" else set()
    for op in model.main.operators or ():
        if reached.intersection(op.inputs or ()):
            kind = model.kind_of(op)
            if any(part in kind for part in _ON_IMAGES):
                return Layout.NHWC
            if kind not in ("TRANSPOSE", "RESHAPE", "SHAPE"):
                reached.update(op.outputs or ())
    return Layout.NCHW
