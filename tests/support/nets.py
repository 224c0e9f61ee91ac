"""Build small models. The encoders here are written apart from graphopt's, so that the two check each other."""

import math
import struct

import numpy as np

from graphopt import Payload
from graphopt.mnn import tables as t
from graphopt.mnn.encodings import encoding_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import DataType, OpType
from graphopt.wire.flatbuf.writer import to_bytes

BLOBS = {
    "float32": (DataType.DT_FLOAT, "float32s"),
    "float16": (DataType.DT_HALF, "uint8s"),
    "int32": (DataType.DT_INT32, "int32s"),
    "int64": (DataType.DT_INT64, "int64s"),
    "uint8": (DataType.DT_UINT8, "uint8s"),
    "int8": (DataType.DT_INT8, "int8s"),
}


def floats(values):
    return Payload.of(values, "float32")


def raw(data):
    return Payload.of(np.frombuffer(data, "uint8"), "uint8")


def bit_stream(values, bits):
    return np.packbits(np.unpackbits(np.asarray(values, "uint8").reshape(-1, 1), axis=1)[:, 8 - bits :]).tobytes()


def linear_table(bits):
    return bytes([2**bits % 256]) + np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype="int8").tobytes()


def half_weights(weights):
    return t.IDSTQuan(type=3, buffer=Payload.of(weights, "float16"))


def packed_weights(weights, bits=8, groups=None, asymmetric=True, half_scales=False, sparse=False):
    rows = weights.reshape(groups or len(weights), -1)
    half = 2 ** (bits - 1)
    if asymmetric:
        low = rows.min(1, keepdims=True)
        scale = (rows.max(1, keepdims=True) - low) / (2**bits - 1)
        indexes, alpha = np.round((rows - low) / scale), np.hstack([low, scale])
    else:
        alpha = np.abs(rows).max(1, keepdims=True) / (half - 1)
        indexes = np.round(rows / alpha) + half
    buffer = struct.pack("<BHH", 2, *rows.shape)
    if sparse:
        positions = np.arange(0, rows.size, 3)
        buffer += struct.pack("<IB", len(positions), 2) + bit_stream(np.diff(positions, prepend=0), 2)
        indexes = indexes.ravel()[positions]
    buffer += linear_table(bits) + bit_stream(indexes, bits)
    quan = t.IDSTQuan(type=2 if sparse else 1, buffer=raw(buffer), quantScale=1.0, aMaxOrBits=bits)
    if asymmetric:
        quan.aMin, quan.readType = -half, len(rows)
    if half_scales:
        quan.alphaFp16, quan.scaleStorage = Payload.of(alpha, "float16"), t.ScaleStorageType.FP16
    else:
        quan.alpha = floats(alpha)
    return quan


def raw_int8_weights(weights):
    scale = np.abs(weights).reshape(len(weights), -1).max(1) / 127
    levels = np.round(weights / scale.reshape(-1, 1, 1, 1))
    return t.IDSTQuan(type=4, buffer=Payload.of(levels, "int8"), alpha=floats(scale), quantScale=1.0)


def make_sparse(conv):
    """Keep every third weight of a float convolution, in the sparse float encoding."""
    weights = conv.weight.array("float32")
    index = np.arange(0, weights.size, 3)
    conv.weight = None
    conv.quanParameter = t.IDSTQuan(
        alpha=floats(weights[index]), index=Payload.of(index, "uint32"), weightSize=weights.size
    )
    numbers = {"NNZElement": len(index), "blockNumber": len(index), "sparseBlockKernel": 1, "sparseBlockOC": 1}
    conv.sparseParameter = t.SparseCommon(args=[t.Attribute(key=key, i=value) for key, value in numbers.items()])


class Builder:
    """Each method adds an op and returns its output tensor. `last` is the op added last."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.ops, self.names, self.describes, self.subgraphs = [], [], [], []
        self.sample = {}

    @property
    def last(self):
        return self.ops[-1]

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype("float32")

    def op(self, kind, inputs=(), main=None, name=None, outputs=1, **fields):
        name = name or f"{kind.name.lower()}{len(self.names)}"
        made = list(range(len(self.names), len(self.names) + outputs))
        self.names += [name, *(f"{name}.{number}" for number in range(1, outputs))]
        self.ops.append(
            t.Op(type=kind, name=name, inputIndexes=list(inputs) or None, outputIndexes=made, main=main, **fields)
        )
        return made[0] if outputs == 1 else made

    def input(self, *shape, name="x", layout=Layout.NC4HW4, value=None, dims=None):
        self.sample[name] = self.normal(*shape) if value is None else value
        dtype = BLOBS[self.sample[name].dtype.name][0]
        return self.op(OpType.Input, main=t.Input(dims=list(dims or shape), dtype=dtype, dformat=layout), name=name)

    def plain_input(self, *shape, **options):
        return self.input(*shape, layout=Layout.NCHW, **options)

    def const(self, values, dtype=None, kind=OpType.Const, layout=Layout.NCHW, name=None):
        values = np.asarray(values)
        dtype = dtype or ("float32" if values.dtype.kind == "f" else "int32")
        data_type, field = BLOBS[dtype]
        blob = t.Blob(
            dims=list(values.shape), dataFormat=layout, dataType=data_type, **{field: Payload.of(values, dtype)}
        )
        return self.op(kind, main=blob, name=name)

    def conv(
        self, x, inputs, outputs, kernel=3, kind=OpType.Convolution, encode=None, weights=None, name=None, **common
    ):
        depthwise = "Depthwise" in kind.name
        common = {"group": outputs if depthwise else 1, "inputCount": inputs} | common
        if weights is None:
            shape = outputs, inputs // common["group"], kernel, kernel
            weights = self.normal(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))
        main = t.Convolution2D(
            common=t.Convolution2DCommon(outputCount=outputs, kernelX=kernel, kernelY=kernel, **common),
            bias=floats(self.normal(outputs)),
        )
        if encode:
            main.quanParameter = encode(weights)
        else:
            main.weight = floats(weights)
        return self.op(kind, [x], main, name)

    def scale(self, x, channels, bias=True):
        main = t.Scale(channels=channels, scaleData=floats(self.normal(channels)))
        main.biasData = floats(self.normal(channels)) if bias else None
        return self.op(OpType.Scale, [x], main)

    def layer_norm(self, x, size, **fields):
        defaults = {
            "axis": [-1],
            "epsilon": 1e-5,
            "gamma": floats(self.normal(size)),
            "beta": floats(self.normal(size)),
        }
        return self.op(OpType.LayerNorm, [x], t.LayerNorm(**defaults | fields))

    def binary(self, operation, a, b, name=None, **fields):
        return self.op(OpType.BinaryOp, [a, b], t.BinaryOp(opType=t.BinaryOpOperation[operation], **fields), name)

    def unary(self, operation, x, name=None):
        return self.op(OpType.UnaryOp, [x], t.UnaryOp(opType=t.UnaryOpOperation[operation]), name)

    def cast(self, x, to=DataType.DT_FLOAT):
        return self.op(OpType.Cast, [x], t.CastParam(dstT=to))

    def convert(self, x, source, dest):
        return self.op(OpType.ConvertTensor, [x], t.TensorConvertInfo(source=source, dest=dest))

    def quantized(self, *tensors):
        grid = {"scale": 0.05, "min": -127.0, "max": 127.0, "type": DataType.DT_INT8}
        self.describes += [t.TensorDescribe(index=tensor, quantInfo=t.TensorQuantInfo(**grid)) for tensor in tensors]

    def subgraph(self, name, body, shape):
        """`body(builder, x)` builds it, and returns its output or outputs. Returns their names."""
        inner = Builder(self.random.integers(1 << 30))
        x = inner.plain_input(*shape, name=f"{name}/x")
        outputs = np.atleast_1d(body(inner, x)).tolist()
        inputs = [op.outputIndexes[0] for op in inner.ops if op.type == OpType.Input]
        self.subgraphs.append(
            t.SubGraphProto(name=name, inputs=inputs, outputs=outputs, tensors=inner.names, nodes=inner.ops)
        )
        return [inner.names[output] for output in outputs]

    def branch(self, x, shape, then_body, else_body):
        condition = self.plain_input(1, name="condition", value=np.array([1], "int32"))
        outputs = self.subgraph("then", then_body, shape) + self.subgraph("else", else_body, shape)
        main = t.IfParam(
            then_graph="then",
            else_graph="else",
            aliases_inputs=[t.StringVec(), t.StringVec(data=["then/x", "else/x"])],
            aliases_outputs=[t.StringVec(data=outputs)],
        )
        return self.op(OpType.If, [condition, x], main)

    def net(self, *outputs):
        return t.Net(
            oplists=self.ops,
            tensorName=self.names,
            outputName=[self.names[tensor] for tensor in outputs or self.last.outputIndexes],
            extraTensorDescribe=self.describes or None,
            subgraphs=self.subgraphs or None,
            sourceType=t.NetSource.ONNX,
        )

    def write(self, path, *outputs):
        return write(self.net(*outputs), path)


def write(net, path):
    """Write the tables just as they are, whether they make sense or not."""
    path.write_bytes(to_bytes(net))
    return path


def two_convolutions(seed=0):
    b = Builder(seed)
    b.conv(b.conv(b.input(1, 8, 6, 6), 8, 16, name="first"), 16, 8, name="second")
    return b


def decoded_weights(conv):
    return encoding_of(conv).decode(conv)
