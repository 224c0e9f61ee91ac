"""Ask ONNX whether a node is valid, and what it knows of the outputs that our own inference cannot."""

import onnx
from onnx import TensorProto, helper

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, Value
from graphopt.frontends.onnx.protos import COMPUTED_TYPES, HELD_AS, lengths_in, type_name
from graphopt.frontends.onnx.repairs import TAKE_INT64_INDICES
from graphopt.graph.op_graph import Tensor
from graphopt.inference.sizes import Shape, fresh

_SHOWN_ELEMENTS = 64  # shapes, axes and pads are no longer
# Common ops whose output shapes do not depend on values. Handing ONNX their constants would only cost time.
_IGNORE_VALUES = {"Add", "BatchNormalization", "Clip", "Conv", "Div", "Gemm", "MatMul", "Mul", "Pow", "Sub"}
# These pass a clamped integer on unchanged, or use it where clamping makes no difference.
_TAKE_CLAMPED = {"Concat": slice(None), "Identity": slice(None), "Slice": slice(1, 3)}
_WIDEN = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "MatMulNBits"}  # they take narrow integers
# 8-bit integers are held as int32, which makes no difference to these.
ONLY_REARRANGE = {
    *("Concat", "Constant", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Pad", "Reshape", "Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
}
_READ_A_SEQUENCE = {"ConcatFromSequence", "SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"}
SEQUENCE_OPS = {*_READ_A_SEQUENCE, "SequenceConstruct", "SequenceEmpty", "SplitToSequence"}


def type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = value.tensor.shape
    lengths = None if shape is None else [size if isinstance(size, int) else None for size in shape]
    return helper.make_tensor_type_proto(value.onnx_type, lengths)


def output_types(node: Node, schema: onnx.defs.OpSchema, opsets: dict[str, int]) -> dict[str, onnx.TypeProto]:
    given = {name: value for name, value in zip(node.proto.input, node.values, strict=True) if value is not None}
    if node.op in TAKE_INT64_INDICES and any(node.values[1:2]) and node.value(1).onnx_type == TensorProto.INT32:
        # ONNX allows only int64 indices, but exporters write these too, and the meaning is plain.
        given[node.proto.input[1]] = node.value(1)._replace(onnx_type=TensorProto.INT64)
    data = {
        name: onnx.numpy_helper.from_array(x.array.astype(helper.tensor_dtype_to_np_dtype(onnx_type)))
        for name, (x, onnx_type, *_) in given.items()
        if node.op not in _IGNORE_VALUES and x.is_constant and (x.size or 0) <= _SHOWN_ELEMENTS
    }
    types = {name: type_of(value) for name, value in given.items()}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data, opset_imports=imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise Refusal(f"it is not valid ONNX: {' '.join(str(error).split())[:200]}") from None
    if node.op == "Einsum":  # ONNX takes each length from the first operand that has it, even a 1 that is broadcast
        for dim in (dim for found in inferred.values() for dim in found.tensor_type.shape.dim if dim.dim_value == 1):
            dim.Clear()
    return inferred


def refuse_other_types(node: Node, outputs: dict[str, onnx.TypeProto]) -> None:
    types = [found.tensor_type.elem_type for found in outputs.values() if found.HasField("tensor_type")]
    if node.op not in _WIDEN:
        types += [value.onnx_type for value in node.values if value]
    takes_bytes = node.op in ONLY_REARRANGE or node.op in SEQUENCE_OPS or node.op in ("Cast", "CastLike")
    for onnx_type in types:
        if onnx_type and onnx_type not in (HELD_AS if takes_bytes else COMPUTED_TYPES):
            raise Refusal(f"MNN does not compute on {type_name(onnx_type)}")
    harmless = range(len(node.values))[_TAKE_CLAMPED.get(node.op, slice(0))]
    if any(value and value.is_clamped and position not in harmless for position, value in enumerate(node.values)):
        raise Refusal("it reads an integer that does not fit MNN's int32")


def refuse_sequences(node: Node) -> None:
    """Unless the op takes one in that place."""
    first_tensor = 1 if node.op in _READ_A_SEQUENCE or node.op == "Identity" else 0
    if any(value and value.items for value in node.values[first_tensor : 2 if node.op == "Loop" else None]):
        raise Refusal("it does not take a sequence")


def shape_with(x: Tensor | None, theirs: onnx.TypeProto) -> Shape | None:
    """The tensor's shape, with whatever more ONNX knows of it."""
    ours, lengths = x.shape if x else None, lengths_in(theirs)
    if lengths is None:
        return ours
    if ours is not None and len(ours) != len(lengths):
        raise Refusal(f"ONNX infers rank {len(lengths)} for its output, but its operands give rank {len(ours)}")
    pairs = zip(ours or [fresh() for _ in lengths], lengths, strict=True)
    return tuple(size if isinstance(size, int) or length < 0 else length for size, length in pairs)
