"""Functions: a model's own, and those by which ONNX defines some ops in terms of others."""

import copy
from collections.abc import Iterable
from typing import Any

import onnx
from onnx import TensorProto, helper

from graphopt.errors import Refusal, UnsupportedError
from graphopt.files.onnx_file import MAX_NESTING
from graphopt.frontends.onnx.node import Node
from graphopt.frontends.onnx.validation import type_of

Schema = Any  # onnx.defs.OpSchema, whose type stubs lack the members for functions

_BYTES = TensorProto.UINT8, TensorProto.INT8
_EXACT_IN_INT32 = {
    *("Abs", "Add", "Clip", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("ArgMax", "ArgMin", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
}


def has_function(schema: Schema) -> bool:
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def body_for(node: Node, schema: Schema) -> onnx.FunctionProto:
    """The definition of the node's op, with the node's attributes in place."""
    typed = schema.context_dependent_function_opset_versions
    versions = [*schema.function_opset_versions, *typed]
    version = max((version for version in versions if version <= node.opset), default=min(versions))
    if version in typed:
        types = [type_of(value).SerializeToString() for value in node.values]
        data = schema.get_context_dependent_function_with_opset_version(version, node.proto.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        raise Refusal("ONNX does not define the op for these types and attributes")
    function = onnx.FunctionProto()
    function.ParseFromString(data)
    attributes = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    attributes |= {attribute.name: attribute for attribute in node.proto.attribute}
    absent = {name for position, name in enumerate(function.input) if node.optional(position) is None}
    _fill_in(function.node, attributes, absent)
    return function


def computes_on_bytes(node: Node) -> bool:
    return node.op in _EXACT_IN_INT32 and any(value and value.onnx_type in _BYTES for value in node.values)


def body_in_int32(node: Node, result_type: int) -> onnx.FunctionProto:
    """The node between casts, since MNN does not compute on bytes. The last one wraps around, as the op would."""
    names = [f"x{at}" if value else "" for at, value in enumerate(node.values)]
    narrow = [name for name, value in zip(names, node.values, strict=True) if value and value.onnx_type in _BYTES]
    nodes = [helper.make_node("Cast", [name], [f"{name}/int32"], to=TensorProto.INT32) for name in narrow]
    nodes.append(helper.make_node(node.op, [f"{name}/int32" if name in narrow else name for name in names], ["wide"]))
    nodes[-1].attribute.extend(node.proto.attribute)
    nodes.append(helper.make_node("Cast", ["wide"], ["y"], to=result_type))
    return onnx.FunctionProto(input=names, output=["y"], node=nodes)


def without_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """With the model's own functions inlined."""
    if not proto.functions:
        return proto
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(_with_defaults(proto), convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"its functions cannot be inlined: {' '.join(str(error).split())[:200]}") from None


def _with_defaults(proto: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner drops the default of an attribute. So each call gets its own function, with all filled in."""
    if not any(function.attribute_proto for function in proto.functions):
        return proto
    defined = {(function.domain, function.name, function.overload): function for function in proto.functions}
    result = copy.deepcopy(proto)
    del result.functions[:]

    def specialize(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        if depth > MAX_NESTING:
            raise ValueError(f"they call themselves, or nest more than {MAX_NESTING} deep")
        for node in nodes:
            if (called := defined.get((node.domain, node.op_type, node.overload))) is None:
                for attribute in node.attribute:
                    specialize(attribute.g.node, depth + 1)
                continue
            function = copy.deepcopy(called)
            attributes = {attribute.name: attribute for attribute in (*called.attribute_proto, *node.attribute)}
            _fill_in(function.node, attributes, absent=set())
            specialize(function.node, depth + 1)
            node.op_type = function.name = f"{called.name}.{len(result.functions)}"
            del node.attribute[:], function.attribute[:], function.attribute_proto[:]
            result.functions.append(function)

    specialize(result.graph.node, 0)
    return result


def _fill_in(nodes: Iterable[onnx.NodeProto], attributes: dict[str, onnx.AttributeProto], absent: set[str]) -> None:
    """Put a caller's attributes into a function's nodes, and blank the inputs that it leaves out."""
    for proto in nodes:
        proto.input[:] = ["" if name in absent else name for name in proto.input]
        for attribute in list(proto.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in attributes:
                attribute.CopyFrom(attributes[reference])
                attribute.name = name
            elif reference:
                proto.attribute.remove(attribute)
            elif attribute.type == onnx.AttributeProto.GRAPH:
                _fill_in(attribute.g.node, attributes, absent)
