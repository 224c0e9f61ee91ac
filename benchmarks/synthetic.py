"""Models that are made to a size."""

import numpy as np

from graphopt import Payload
from graphopt.mnn import tables as t
from graphopt.wire.flatbuf.writer import to_bytes


def _chain(path, channels, layers):
    """`layers` yields each op as its type, its parameters, and how many ops back each of its inputs is."""
    ops = [t.Op(type=t.OpType.Input, name="t0", outputIndexes=[0], main=t.Input(dims=[1, channels, 4, 4]))]
    for kind, main, inputs in layers:
        at = len(ops)
        ops.append(
            t.Op(type=kind, name=f"t{at}", main=main, inputIndexes=[at - back for back in inputs], outputIndexes=[at])
        )
    path.write_bytes(to_bytes(t.Net(oplists=ops, tensorName=[op.name for op in ops], outputName=[ops[-1].name])))
    return path


def _dense(channels, **fields):
    common = t.Convolution2DCommon(inputCount=channels, outputCount=channels)
    return t.OpType.Convolution, t.Convolution2D(common=common, **fields), [1]


def _scaled_convolution(random, back):
    def values(size):
        return Payload.of(random.normal(0, 0.3, size), "float32")

    yield *_dense(16, weight=values(256), bias=values(16))[:2], [back]
    yield t.OpType.Const, t.Blob(float32s=values(1)), []
    yield t.OpType.BinaryOp, t.BinaryOp(opType=t.BinaryOpOperation.MUL), [2, 1]
    yield t.OpType.ReLU, t.Relu(), [1]


def many_ops(path, count):
    """Small convolutions, each followed by a constant factor and a ReLU."""
    random = np.random.default_rng(0)
    return _chain(path, 16, (layer for _ in range(count // 4) for layer in _scaled_convolution(random, 1)))


def many_branches(path, count):
    """The same layers side by side, under one Concat."""

    def layers():
        random = np.random.default_rng(0)
        for branch in range(count // 4):
            yield from _scaled_convolution(random, 1 + 4 * branch)
        yield t.OpType.Concat, t.Axis(axis=1), range(1, count, 4)

    return _chain(path, 16, layers())


def many_nodes(path, count, wide):
    """Either of those as an ONNX model."""
    import onnx
    from onnx.helper import make_node, make_tensor_value_info

    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(count // 4):
        shapes = {f"w{n}": (16, 16, 1, 1), f"k{n}": ()}
        weights += [onnx.numpy_helper.from_array(np.float32(random.normal(0, 0.3, s)), k) for k, s in shapes.items()]
        nodes.append(make_node("Conv", ["x" if wide or not n else f"y{n - 1}", f"w{n}"], [f"c{n}"]))
        nodes += [make_node("Mul", [f"c{n}", f"k{n}"], [f"m{n}"]), make_node("Relu", [f"m{n}"], [f"y{n}"])]
    ends = [f"y{n}" for n in range(count // 4)]
    nodes.append(make_node("Concat", ends if wide else ends[-1:], ["y"], axis=1))
    x, y = make_tensor_value_info("x", 1, [1, 16, 4, 4]), make_tensor_value_info("y", 1, None)
    graph = onnx.helper.make_graph(nodes, "main", [x], [y], weights)
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)
    return path


def overflowing(path, layers, is_residual):
    """A chain in which every other layer passes 65,504, or blocks that add to a stream which does."""
    channels, random = 64, np.random.default_rng(0)  # with fewer, 4 bits would be no smaller than float16

    def dense(gain, bias=0.0):
        weight, biases = np.linalg.qr(random.normal(size=(channels, channels)))[0] * gain, np.full(channels, bias)
        return _dense(channels, weight=Payload.of(weight, "float32"), bias=Payload.of(biases, "float32"))

    def chain():
        for _ in range(layers // 2):
            yield dense(1e5)
            yield t.OpType.ReLU, t.Relu(slope=0.9), [1]
            yield dense(1.05e-5)

    def norm():
        plain, packed = t.MNN_DATA_FORMAT.NCHW, t.MNN_DATA_FORMAT.NC4HW4
        yield t.OpType.ConvertTensor, t.TensorConvertInfo(source=packed, dest=plain), [1]
        yield t.OpType.LayerNorm, t.LayerNorm(axis=[1, 2, 3], epsilon=1e4, group=1), [1]
        yield t.OpType.ConvertTensor, t.TensorConvertInfo(source=plain, dest=packed), [1]

    def stack():
        yield dense(1e5)
        for _ in range(layers):
            yield from (*norm(), dense(1, 0.1), (t.OpType.ReLU, t.Relu(), [1]), dense(1e4))
            yield t.OpType.BinaryOp, t.BinaryOp(opType=t.BinaryOpOperation.ADD), [7, 1]
        yield from norm()

    return _chain(path, channels, stack() if is_residual else chain())


def huge_external(path, gigabytes):
    """Layers of 64 MiB, all different."""
    channels, random = 4096, np.random.default_rng(0)
    weights = random.standard_normal(channels * (channels + 1), np.float32)
    count = round(gigabytes * 1e9 / weights.nbytes)
    with open(f"{path}.weight", "wb") as file:
        for number in range(count):
            file.write(weights + np.float32(number))
    sizes = [4 * channels * channels, 4 * channels]
    return _chain(path, channels, (_dense(channels, external=[n * weights.nbytes, *sizes]) for n in range(count)))
