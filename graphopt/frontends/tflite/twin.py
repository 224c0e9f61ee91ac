"""The float twin of a quantized file: the same weights, and activations that are clipped but not rounded.

It is the reference for `verify`, so LiteRT's own schema reads and writes it, and none of our lowering has a part in it.
"""

import copy
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graphopt.mnn.values import Array

_Type, _Code = schema.TensorType, schema.BuiltinOperator
_DTYPES = {_Type.INT8: "int8", _Type.UINT8: "uint8", _Type.INT16: "int16", _Type.INT32: "int32", _Type.INT64: "int64"}
_ACTIVATION_TYPES = _Type.INT8, _Type.UINT8, _Type.INT16


def float_twin(data: bytes) -> bytes:
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    for graph in model.subgraphs:
        _Twin(model, graph).rewrite()
    builder = flatbuffers.Builder(len(data))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _has_scale(tensor: Any) -> bool:
    scales = tensor.quantization and tensor.quantization.scale
    return scales is not None and bool(np.any(scales))


class _Twin:
    def __init__(self, model: Any, graph: Any) -> None:
        self._model, self._graph = model, graph
        self._ops: list[Any] = []
        self._integers: dict[int, Any] = {}  # the quantized activations, as they were

    def rewrite(self) -> None:
        graph, old_ops = self._graph, self._graph.operators or []
        for number, tensor in enumerate(graph.tensors):
            data = self._model.buffers[tensor.buffer].data
            if not _has_scale(tensor):
                continue
            if data is not None and len(data):
                self._dequantize(tensor, np.asarray(data, np.uint8))
            elif tensor.type in _ACTIVATION_TYPES:
                self._integers[number] = copy.copy(tensor)
                tensor.type, tensor.quantization = _Type.FLOAT32, None
        for number in self._integers.keys() & set(graph.inputs) if graph is self._model.subgraphs[0] else ():
            self._take_input(number, old_ops)
        for op in old_ops:
            self._take(op)
        graph.operators = self._ops

    def _dequantize(self, tensor: Any, data: Array) -> None:
        shape, own = [] if tensor.shape is None else list(tensor.shape), tensor.quantization
        if tensor.type == _Type.INT4:
            values = (np.stack([data << 4, data], -1).view(np.int8) >> 4).ravel()[: int(np.prod(shape))]
        else:
            values = data.view(_DTYPES[tensor.type])
        axis = own.quantizedDimension if len(shape) > 1 else 0
        along = [-1 if each == axis else 1 for each in range(len(shape))]
        zeros = np.reshape(0 if own.zeroPoint is None else own.zeroPoint, along)
        self._fill(tensor, (values.reshape(shape) - zeros) * np.reshape(own.scale, along))

    def _take_input(self, number: int, ops: Sequence[Any]) -> None:
        """A uint8 input stays one. Any other takes real values."""
        tensors, old = self._graph.tensors, self._integers[number]
        inner = self._like(number)
        self._integers[inner] = old
        for op in ops:
            op.inputs = [inner if x == number else x for x in op.inputs]
        if old.type == _Type.UINT8:
            tensors[number] = old
            self._add(_Code.DEQUANTIZE, [number], inner)
        else:
            self._clip(number, inner)

    def _take(self, op: Any) -> None:
        entry, tensors = self._model.operatorCodes[op.opcodeIndex], self._graph.tensors
        code, outputs = max(entry.builtinCode, entry.deprecatedBuiltinCode), [] if op.outputs is None else op.outputs
        clipped = {y: self._like(y) for y in outputs if y in self._integers}
        op.outputs, op.intermediates = [clipped.get(y, y) for y in outputs], None
        if code in (_Code.QUANTIZE, _Code.DEQUANTIZE) and tensors[op.inputs[0]].type == _Type.FLOAT32:
            self._add(_Code.MUL, [op.inputs[0], self._scalar(1)], op.outputs[0])
        elif code == _Code.CAST:
            self._cast(op, outputs[0])
        else:
            self._ops.append(op)
        for y, inner in clipped.items():
            self._clip(inner, y)

    def _cast(self, op: Any, y: int) -> None:
        """It knows of no scale, and so reads and writes the quantized values themselves."""
        (x,), (result,) = op.inputs, op.outputs
        if x in self._integers:
            op.inputs = [self._new(copy.copy(self._integers[x]))]
            self._add(_Code.QUANTIZE, [x], op.inputs[0])
        self._ops.append(op)
        if y in self._integers:
            op.outputs = [self._new(copy.copy(self._integers[y]))]
            self._add(_Code.DEQUANTIZE, op.outputs, result)

    def _clip(self, x: int, y: int) -> None:
        old, between = self._integers[y], self._like(y)
        limits, own = np.iinfo(_DTYPES[old.type]), old.quantization
        zero = 0 if own.zeroPoint is None else int(own.zeroPoint[0])
        self._add(_Code.MAXIMUM, [x, self._scalar((limits.min - zero) * own.scale[0])], between)
        self._add(_Code.MINIMUM, [between, self._scalar((limits.max - zero) * own.scale[0])], y)

    def _add(self, code: int, inputs: Sequence[int], output: int) -> None:
        codes = self._model.operatorCodes
        number = next((at for at, entry in enumerate(codes) if entry.builtinCode == code), len(codes))
        if number == len(codes):
            codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        self._ops.append(schema.OperatorT(opcodeIndex=number, inputs=list(inputs), outputs=[output]))
        if code == _Code.MUL:
            self._ops[-1].builtinOptionsType = schema.BuiltinOptions.MulOptions
            self._ops[-1].builtinOptions = schema.MulOptionsT()

    def _like(self, number: int) -> int:
        return self._new(copy.copy(self._graph.tensors[number]))

    def _scalar(self, value: float) -> int:
        self._fill(tensor := schema.TensorT(shape=[]), np.array(value))
        return self._new(tensor)

    def _new(self, tensor: Any) -> int:
        tensors = self._graph.tensors
        tensor.name = f"twin/{len(tensors)}"
        tensors.append(tensor)
        return len(tensors) - 1

    def _fill(self, tensor: Any, values: Array) -> None:
        """With a buffer of its own, since tensors with different scales may share one."""
        tensor.type, tensor.quantization, tensor.buffer = _Type.FLOAT32, None, len(self._model.buffers)
        self._model.buffers.append(schema.BufferT(data=values.astype(np.float32).ravel().view(np.uint8)))
