"""Small files that use each part of the format."""

import io
import zipfile

import flatbuffers
import numpy as np

from tests.frontends.tflite.models import Graph, options, schema

KERNEL = (np.random.default_rng(0).standard_normal((8, 3, 3, 3)) / 4).astype(np.float32)


def two_layers(dtype="float32"):
    """The bytes, and the graph for further edits."""
    g = Graph()
    x = g.input((-1, 6, 5, 3), name="image")
    for name, kernel, activation in (("hidden", KERNEL, 1), ("result", KERNEL.reshape(3, 3, 3, 8), 0)):
        weights = g.constant(kernel, dtype, name="kernel" if activation else None)
        if dtype == "float16":
            weights = g.op("DEQUANTIZE", [weights], shape=kernel.shape, version=3)
        table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=activation)
        x = g.op("CONV_2D", [x, weights, np.ones(len(kernel))], table, name=name)
    return g.returns(x), g


def widening(channels=16, activation="LOGISTIC", cut_off=0):
    """Images in and out, and between them a residual block whose shortcut gets channels of zeros."""
    g, rng, table = Graph(), np.random.default_rng(0), options("Conv2D", strideH=1, strideW=1)

    def convolved(x, inputs, outputs):
        return g.op("CONV_2D", [x, rng.standard_normal((outputs, 3, 3, inputs)) / 8, np.zeros(outputs)], table)

    x = convolved(g.input((-1, 6, 5, 3)), 3, channels + cut_off)
    x = g.op(activation, [x, np.float32(0.4)] if activation == "MAXIMUM" else [x])
    if cut_off:
        x = g.op("SLICE", [x, [0, 0, 0, 0], [-1, -1, -1, channels]])
    shortcut = g.op("PAD", [x, [[0, 0], [0, 0], [0, 0], [0, 6]]])
    total = g.op("ADD", [convolved(x, channels, channels + 6), shortcut], options("Add"))
    return g.returns(convolved(total, channels + 6, 5))


def upsampling():
    """From bytes, through each kind of layer that makes an image larger."""
    g = Graph()
    x = g.op("CAST", [g.input((1, 4, 5, 3), "uint8")])
    x = g.op("TRANSPOSE_CONV", [[1, 8, 9, 8], KERNEL, x], options("TransposeConv", strideH=2, strideW=2))
    near = g.op("RESIZE_NEAREST_NEIGHBOR", [x, [11, 21]], options("ResizeNearestNeighbor", alignCorners=True))
    return g.returns(near, g.op("RESIZE_BILINEAR", [x, [16, 13]], options("ResizeBilinear", halfPixelCenters=True)))


def filled(table, **fields):
    vars(table).update(fields)
    return table


def with_signature(g, input_name, output_name):
    inputs = [filled(schema.TensorMapT(), name=input_name, tensorIndex=g.table.inputs[0])]
    outputs = [filled(schema.TensorMapT(), name=output_name, tensorIndex=g.table.outputs[0])]
    g.model.signatureDefs = [filled(schema.SignatureDefT(), inputs=inputs, outputs=outputs, signatureKey="serve")]
    return g.returns(*g.table.outputs)


def sparse(block):
    """A dense layer whose rows are compressed, in blocks of that many columns."""
    rng, g = np.random.default_rng(0), Graph()
    is_kept = rng.random((6, 16 // block)) < 0.4
    values = rng.standard_normal(is_kept.sum() * block).astype(np.float32)
    compressed = filled(
        schema.DimensionMetadataT(),
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Uint16Vector,
        arraySegments=filled(schema.Uint16VectorT(), values=[0, *is_kept.sum(1).cumsum().tolist()]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=filled(schema.Uint8VectorT(), values=is_kept.nonzero()[1].tolist()),
    )
    rows, inside = (filled(schema.DimensionMetadataT(), denseSize=size) for size in (6, block))
    levels = [rows, compressed, inside] if block > 1 else [rows, compressed]
    sparsity = filled(schema.SparsityParametersT(), traversalOrder=list(range(len(levels))), dimMetadata=levels)
    sparsity.blockMap = [1] if block > 1 else None
    weights = g.op("DENSIFY", [g.tensor((6, 16), buffer=g.buffer(values.tobytes()), sparsity=sparsity)], shape=(6, 16))
    return g.returns(g.op("FULLY_CONNECTED", [g.input((2, 16)), weights, None], options("FullyConnected")))


def _metadata():
    b = flatbuffers.Builder()

    def table(offsets, small=None):
        """Both are by slot."""
        b.StartObject(8)
        for slot, offset in offsets.items():
            b.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, number in (small or {}).items():
            b.PrependUint8Slot(slot, number, 0)
        return b.EndObject()

    def only(item):
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(item)
        return b.EndVector()

    mean, std = (b.CreateNumpyVector(np.float32(numbers)) for numbers in ([127.5], [50, 60, 70.1]))
    image = table({4: only(table({1: table({0: mean, 1: std})}, {0: 1}))})
    scores = table({6: only(table({0: b.CreateString("labels.txt")}, {2: 2}))})
    b.Finish(table({3: only(table({2: only(image), 3: only(scores)}))}), b"M001")
    return bytes(b.Output())


def described():
    """With normalization, labels and another file."""
    _, g = two_layers()
    g.model.metadata = [filled(schema.MetadataT(), name="TFLITE_METADATA", buffer=g.buffer(_metadata()))]
    file = io.BytesIO(g.returns(*g.table.outputs))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), "cat\nchat noir é\n")
        archive.writestr(zipfile.ZipInfo("notes.txt"), "hello")
    return file.getvalue()


def seeds():
    """For the tests that damage files."""
    return [described(), sparse(4), with_signature(two_layers("float16")[1], "x", "y")]
