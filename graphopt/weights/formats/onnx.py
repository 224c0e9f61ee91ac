"""The initializers and Constant tensors of an ONNX model, subgraphs included."""

from graphopt.errors import FormatError
from graphopt.files import onnx_file as fields
from graphopt.files.onnx_file import ELEMENT_TYPES, MAX_NESTING, OnnxFile
from graphopt.storage.source import SourceFile
from graphopt.weights.reports import LeftOut
from graphopt.weights.tensors import TensorSet, WeightAndBias, plain_tensor, unique_name
from graphopt.wire.protobuf import Message


def read(source: SourceFile | bytes, *, allow_outside_paths: bool) -> TensorSet:
    file = OnnxFile(source, allow_outside_paths=allow_outside_paths)
    collector = _Collector(file)
    with file.opened() as model:
        collector.add_graph(model.message(fields.MODEL_GRAPH), {}, 0)
    result = collector.result
    result.tensors = {name: result.tensors[name] for name in [*collector.used, *result.tensors]}
    result.files = [source, *file.data_files] if isinstance(source, SourceFile) else []
    return result


class _Collector:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self.result = TensorSet(str(file.path or "the model"), "onnx", {}, [], [])
        self.used: list[str] = []

    def add_graph(self, graph: Message, outer: dict[str, str], depth: int) -> None:
        """`outer` has our names for the tensors that are in sight: two subgraphs may use one name."""
        if depth > MAX_NESTING:
            raise FormatError(f"its subgraphs nest more than {MAX_NESTING} deep")
        names = dict(outer)
        for proto in graph.messages(fields.GRAPH_INITIALIZERS):
            self._add_tensor(proto.text(fields.TENSOR_NAME), proto, names)
        for sparse in graph.messages(fields.GRAPH_SPARSE):
            name = sparse.message(1).text(fields.TENSOR_NAME)
            self.result.left_out.append(LeftOut(name, "it is a sparse initializer"))
        for node in graph.messages(fields.GRAPH_NODES):
            attributes = {item.text(fields.ATTRIBUTE_NAME): item for item in node.messages(fields.NODE_ATTRIBUTES)}
            inputs = [names.get(name) for name in node.texts(fields.NODE_INPUTS)]
            self.used += filter(None, inputs)
            kind, output = node.text(fields.NODE_TYPE), node.text(fields.NODE_OUTPUTS)
            if kind == "Constant" and "value" in attributes:
                self._add_tensor(output, attributes["value"].message(fields.ATTRIBUTE_TENSOR), names)
            elif kind == "Identity" and inputs and inputs[0]:
                names[output] = inputs[0]  # how PyTorch exports equal parameters
            elif kind in ("Conv", "ConvTranspose", "Gemm"):
                numbers = {name: item.integer(fields.ATTRIBUTE_INT) for name, item in attributes.items()}
                self._add_layer(node, inputs, numbers)
            for attribute in attributes.values():
                for subgraph in attribute.messages(fields.ATTRIBUTE_GRAPH):
                    self.add_graph(subgraph, names, depth + 1)

    def _add_layer(self, node: Message, inputs: list[str | None], numbers: dict[str, int]) -> None:
        _, weight, bias, *_ = *inputs, None, None, None
        if weight is None or len(shape := self.result.tensors[weight].shape) < 2:
            return
        kind, groups = node.text(fields.NODE_TYPE), max(1, numbers.get("group", 1))
        outputs, special_case = shape[0], "it is grouped" if groups > 1 else None
        if kind == "ConvTranspose":
            outputs, special_case = shape[1] * groups, "it is a deconvolution"
        elif kind == "Gemm" and not numbers.get("transB"):
            return  # its matrix is [in, out], which is no layer's layout
        if bias is None and any(node.texts(fields.NODE_INPUTS)[2:]):
            special_case = "its bias is computed"
        name = node.text(fields.NODE_NAME) or weight
        self.result.layers.append(WeightAndBias(name, weight, bias, outputs, special_case))

    def _add_tensor(self, wanted: str, proto: Message, names: dict[str, str]) -> None:
        name, code = unique_name(wanted, self.result.tensors), proto.integer(fields.TENSOR_TYPE)
        if code not in ELEMENT_TYPES:
            self.result.left_out.append(LeftOut(name, f"its ONNX element type, number {code}, is not supported"))
            return
        names[wanted] = name
        dtype, dims, data = self._file.tensor(proto, in_file=True)
        self.result.tensors[name] = plain_tensor(name, dims, dtype, data)
