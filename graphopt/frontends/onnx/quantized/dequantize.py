"""Rewrite a quantized ONNX model as the float one that it stands for: the same weights, and activations unrounded.

Each quantized activation gets a *twin* that holds its real values, only clipped. A reader that we know takes the twin.
The original nodes stay for any other reader, and drop out if there is none.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from graphopt.errors import FormatError, Refusal
from graphopt.files.onnx_file import StoredTensor
from graphopt.frontends.common.grids import Bounds, Grid
from graphopt.frontends.onnx.protos import QUANTIZED_RANGES, graphs_in, needed_nodes, opsets_of
from graphopt.frontends.onnx.quantized.expansions import EXPANSIONS, MICROSOFT
from graphopt.mnn.int8 import Int8Params
from graphopt.mnn.values import Array, stored_values

QUANTIZED_OPS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits", *EXPANSIONS}
_MOVERS = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Resize", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_MOVE_IN_FLOAT = {"MaxPool", "Pad"}  # so a clip has to show the grid again
_KEEP_THE_RANGE = {*_MOVERS, "AveragePool", "Concat", "GlobalAveragePool", "GlobalMaxPool"}
_NEVER_NEGATIVE = {"Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax"}

ReadTensor = Callable[[TensorProto], StoredTensor]


class _Twin(NamedTuple):
    name: str
    scale: Array  # twin = (quantized value - zero) * scale
    zero: int | str  # or the name of a zero point that is found at run time
    marker: Bounds | None = None  # of its clip


class Unrounded(NamedTuple):
    proto: onnx.ModelProto
    grids: dict[Bounds, Int8Params]  # by the bounds of the Clip that stands where a tensor was quantized to 8 bits


def _twin_name(quantized: str) -> str:
    return f"{quantized}/real"


def is_quantized(proto: onnx.ModelProto) -> bool:
    return any(node.op_type in QUANTIZED_OPS for graph in graphs_in(proto.graph) for node in graph.node)


def unrounded(original: onnx.ModelProto, read: ReadTensor) -> Unrounded:
    proto = copy.deepcopy(original)
    if MICROSOFT not in opsets_of(proto):
        proto.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    rewriter = _Rewriter(read, opsets_of(proto).get("", 0))
    with np.errstate(over="raise"):
        rewriter.rewrite(proto.graph)
    return Unrounded(proto, rewriter.grids)


def _integer(node: NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def _damaged(node: NodeProto, cause: str) -> FormatError:
    name = node.name or next(filter(None, node.output), "")
    return FormatError(f"the {node.op_type} '{name}' is damaged: {cause}; quantize the float model again")


class _Rewriter:
    """It is the `Writer` of the expansions."""

    def __init__(self, read: ReadTensor, opset: int) -> None:
        self._read, self.opset = read, opset
        self.grids: dict[Bounds, Int8Params] = {}
        self._nodes: list[NodeProto] = []
        self._numbers = itertools.count()
        self._tensors: dict[str, TensorProto] = {}
        self._constants: set[str] = set()  # those, and all that follows from them alone
        self._types: dict[str, int] = {}  # of the quantized tensors, and of some others
        self._twins: dict[str, _Twin] = {}
        self._sums: dict[str, str] = {}  # products of integers, and the same as floats
        self._producers: dict[str, NodeProto] = {}
        self._not_negative: set[str] = set()
        self._near = ""

    def rewrite(self, graph: onnx.GraphProto) -> None:
        outer, self._nodes = self._nodes, []
        self._tensors |= {tensor.name: tensor for tensor in graph.initializer}
        self._constants.update(tensor.name for tensor in graph.initializer)
        self._types |= {entry.name: entry.type.tensor_type.elem_type for entry in (*graph.input, *graph.value_info)}
        for node in map(copy.deepcopy, graph.node):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.rewrite(attribute.g)
            self._near = next(filter(None, node.output), "")
            try:
                self._take(node)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise _damaged(node, f"its inputs and attributes do not fit together ({error})") from error
        nodes, _ = needed_nodes(self._nodes, [output.name for output in graph.output])
        del graph.node[:]
        graph.node.extend(nodes)
        self._nodes = outer

    # What the expansions use

    def node(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        domain, _, kind = op.rpartition(".")
        output = output or f"{self._near}/{kind}{next(self._numbers)}"
        self._take(helper.make_node(kind, list(inputs), [output], domain=domain, **attributes))
        return output

    def replace(self, node: NodeProto, op: str, inputs: Sequence[str], outputs: Sequence[str] = ()) -> None:
        domain, _, kind = op.rpartition(".")
        other = helper.make_node(kind, list(inputs), list(outputs or node.output), domain=domain)
        other.attribute.extend(node.attribute)
        self._take(other)

    def constant(self, values: Array, output: str | None = None) -> str:
        return self.node("Constant", output=output, value=numpy_helper.from_array(values))

    def value(self, name: str) -> Array | None:
        if (tensor := self._tensors.get(name)) is None:
            return None
        with suppress(Refusal):
            dtype, dims, data = self._read(tensor)
            return stored_values(data, dtype).array().astype(dtype.replace("bfloat16", "float32")).reshape(dims)
        return None

    def dims(self, name: str) -> list[int] | None:
        return list(self._tensors[name].dims) if name in self._tensors else None

    def zero_like(self, quantized: str) -> str | None:
        onnx_type = self._type_of(quantized)
        return (
            self.constant(np.zeros((), helper.tensor_dtype_to_np_dtype(onnx_type)))
            if onnx_type in QUANTIZED_RANGES
            else None
        )

    def stands_for(self, integers: str, floats: str) -> None:
        self._sums[integers] = floats

    # The nodes

    def _take(self, node: NodeProto) -> None:
        inputs, is_kept = list(filter(None, node.input)), True
        if node.op_type in EXPANSIONS:
            is_kept = not EXPANSIONS[node.op_type](self, node)
        elif handler := self._handlers().get(node.op_type):
            is_kept = not (inputs and node.output and handler(node))
        elif node.op_type in _MOVERS | {"Concat"} and inputs:
            self._move(node)
        elif node.op_type == "Pad" and inputs:
            self._pad(node)
        if not is_kept:
            return
        self._nodes.append(node)
        self._producers |= dict.fromkeys(node.output, node)
        self._note_constant(node, inputs)
        self._note_type(node, inputs)
        data = inputs if node.op_type == "Concat" else inputs[:1]
        if node.op_type in _NEVER_NEGATIVE or (node.op_type in _KEEP_THE_RANGE and self._not_negative.issuperset(data)):
            self._not_negative.update(node.output)

    def _handlers(self) -> dict[str, Callable[[NodeProto], bool]]:
        """Each says whether it has replaced the node."""
        return {
            "QuantizeLinear": self._quantize,
            "DequantizeLinear": self._dequantize,
            "DynamicQuantizeLinear": self._quantize_dynamically,
            "Cast": self._cast,
            "Shape": self._measure,
            "Size": self._measure,
            "MatMulNBits": self._keep_activations,
        }

    def _note_constant(self, node: NodeProto, inputs: list[str]) -> None:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if not node.output or not self._constants.issuperset(inputs) or not (inputs or node.op_type == "Constant"):
            return
        self._constants.update(node.output)
        source = self._tensors.get(inputs[0]) if inputs else None
        if node.op_type == "Constant" and "value" in attributes:
            self._tensors[node.output[0]] = attributes["value"].t
        elif source and (node.op_type == "Identity" or ("to" in attributes and attributes["to"].i == source.data_type)):
            self._tensors[node.output[0]] = source

    def _type_of(self, name: str) -> int:
        """0 if it is not known."""
        return self._tensors[name].data_type if name in self._tensors else self._types.get(name, 0)

    def _quantized_type(self, node: NodeProto) -> int:
        """Of what a QuantizeLinear gives."""
        if any(node.input[2:]):
            return self._type_of(node.input[2])
        return _integer(node, "output_dtype") or TensorProto.UINT8

    def _note_type(self, node: NodeProto, inputs: list[str]) -> None:
        if not inputs or not node.output:
            return
        if node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"):
            self._types[node.output[0]] = self._quantized_type(node)
        elif node.op_type == "Cast":
            self._types[node.output[0]] = _integer(node, "to")
        elif node.op_type in _MOVERS | {"Concat", "Pad"}:
            self._types |= dict.fromkeys(node.output, self._type_of(inputs[0]))

    def _parameters(self, node: NodeProto) -> tuple[Array, int | str] | None:
        """The one scale and zero point."""
        names = [*node.input[1:], "", ""]
        scale, zero = self.value(names[0]), self.value(names[1]) if names[1] else np.zeros((), int)
        if scale is None or scale.size != 1 or (zero is not None and zero.size != 1):
            return None
        if scale.dtype.kind != "f":
            raise _damaged(node, f"its scale '{names[0]}' is {scale.dtype}, not a float")
        if not np.isfinite(scale).all():
            raise _damaged(node, f"its scale '{names[0]}' is {scale.item()}")
        if zero is not None and zero.dtype.kind == "f":
            raise _damaged(node, f"its zero point '{names[1]}' is {zero.dtype}, not an integer")
        return scale.reshape(()), names[1] if zero is None else int(zero.item())

    def _quantize(self, node: NodeProto) -> bool:
        x, (scale, zero) = node.input[0], self._parameters(node) or (np.zeros(()), "")
        limits = QUANTIZED_RANGES.get(self._quantized_type(node))
        if x in self._constants or isinstance(zero, str) or limits is None or not 0 < scale < np.inf:
            return False
        grid = Grid(float(scale), zero, limits)
        if grid.overflows:
            raise _damaged(
                node,
                f"its scale '{node.input[1]}' is {scale:.3g}, so its values overflow float32",
            )
        twin = _twin_name(node.output[0])
        self._clip(self._restore_activation(x, grid, scale.dtype), *grid.marker, scale.dtype, twin)
        if params := grid.int8_params:
            first, last = np.array(grid.marker, scale.dtype).tolist()
            self.grids[first, last] = params
        self._twins[node.output[0]] = _Twin(twin, scale, zero, grid.marker)
        self._not_negative |= {twin} if grid.ends[0] == 0 else set()
        return False

    def _restore_activation(self, x: str, grid: Grid, dtype: np.dtype[Any]) -> str:
        """Quantizers drop a ReLU or a Clip, since quantizing clips too. A GPU does not quantize, and needs it."""
        producer = self._producers.get(x)
        if producer is None or producer.op_type in _NEVER_NEGATIVE | {"Clip", "Tanh"}:
            return x
        low, high = grid.ends
        if producer.op_type not in _KEEP_THE_RANGE and grid.is_round:
            return self._clip(x, round(low, 6), round(high, 4), dtype)
        return self.node("Relu", x) if low == 0 and x not in self._not_negative else x

    def _clip(self, x: str, low: float, high: float, dtype: np.dtype[Any], output: str | None = None) -> str:
        if self.opset < 11:
            return self.node("Clip", x, output=output, min=float(low), max=float(high))
        return self.node("Clip", x, *(self.constant(np.array(bound, dtype)) for bound in (low, high)), output=output)

    def _quantize_dynamically(self, node: NodeProto) -> bool:
        """With a scale of 1, the real values are the quantized ones less the zero point."""
        if len(node.output) == 3:
            one, scale, node.output[1] = np.ones((), np.float32), node.output[1], f"{node.output[1]}/unused"
            self.constant(one, scale)
            self._twins[node.output[0]] = _Twin(node.input[0], one, node.output[2])
        return False

    def _dequantize(self, node: NodeProto) -> bool:
        parameters, source = self._parameters(node), self._producers.get(node.input[0])
        if parameters and source and source.op_type == "Gather" and source.input[0] in self._constants:
            # A lookup in an embedding table: dequantize the table, so that it is stored quantized.
            table = self.node(f"{node.domain}.DequantizeLinear", source.input[0], *node.input[1:])
            self.replace(source, "Gather", [table, *source.input[1:]], node.output)
            return True
        twin = self._twins.get(node.input[0])
        if twin is None or parameters is None:
            return False
        (scale, zero), x = parameters, twin.name
        if isinstance(zero, str) or isinstance(twin.zero, str):
            if zero != twin.zero:
                return False
        elif zero != twin.zero:
            x = self.node("Add", x, self.constant(np.asarray((twin.zero - zero) * twin.scale, scale.dtype)))
        if scale != twin.scale:
            x = self.node("Mul", x, self.constant(np.asarray(scale / twin.scale)))
        self.node("Identity", x, output=node.output[0])
        return True

    def _cast(self, node: NodeProto) -> bool:
        node.input[0] = self._sums.get(node.input[0], node.input[0])
        return False

    def _measure(self, node: NodeProto) -> bool:
        node.input[0] = twin.name if (twin := self._twins.get(node.input[0])) else node.input[0]
        return False

    def _keep_activations(self, node: NodeProto) -> bool:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
        return False

    def _move(self, node: NodeProto) -> None:
        count = len(node.input) if node.op_type == "Concat" else 1
        twins = [twin for name in node.input[:count] if (twin := self._twins.get(name))]
        gives_indices = node.op_type == "MaxPool" and len(node.output) > 1
        if len(twins) == count and len({(twin.scale.item(), twin.zero) for twin in twins}) == 1 and not gives_indices:
            self._on_twins(node, twins[0], [*(twin.name for twin in twins), *node.input[count:]])

    def _pad(self, node: NodeProto) -> None:
        """onnxruntime's quantizer pads with the zero point."""
        x, pads, value, *axes = [*node.input, "", ""][: max(3, len(node.input))]
        twin, given = self._twins.get(x), self.value(value) if value else np.zeros(1)
        if twin and pads and node.output and isinstance(twin.zero, int) and given is not None and given.size == 1:
            real = self.constant(np.asarray((int(given.item()) - twin.zero) * twin.scale, twin.scale.dtype))
            self._on_twins(node, twin, [twin.name, pads, real, *axes])

    def _on_twins(self, node: NodeProto, twin: _Twin, inputs: list[str]) -> None:
        """The same node on real values. It keeps the grid of `twin`."""
        names = [_twin_name(name) for name in node.output]
        if node.op_type in _MOVE_IN_FLOAT and twin.marker and names:
            self.replace(node, node.op_type, inputs, [unmarked := f"{node.output[0]}/{node.op_type}"])
            self._clip(unmarked, *twin.marker, twin.scale.dtype, names[0])
        else:
            self.replace(node, node.op_type, inputs, names)
        self._twins |= {old: twin._replace(name=new) for old, new in zip(node.output, names, strict=True)}
