"""Seeded ONNX graphs with weights and open dimensions. Each node is run as it is added, so all of them are valid."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.frontends.onnx.models import reference_session

# Few and small, so that lengths are often equal by chance. 8 and 16 are whole packs of channels.
LENGTHS = [1, 2, 3, 4, 4, 5, 8, 8, 16]
FAMILIES = {}


class Unfit(Exception):
    """The family has no node for this tensor."""


class RandomGraph:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.values, self.families = [], {}, {}, set()
        self.inputs = ["x"]
        rank = self.pick([2, 3, 3, 4, 4, 4])
        dims = np.array([[self.pick(LENGTHS)] * 3 for _ in range(rank)])
        for axis in {0, rank - 1, self.pick([0, min(2, rank - 1)])} - {self.pick(range(2 * rank))}:
            dims[axis] = self.pick(LENGTHS[1:]), self.pick([1, 1, 2, 4]), self.pick(LENGTHS)
        dims[self.pick([0, rank - 1]), 1] = 1
        self.values["x"] = [self.random.standard_normal(shape).astype("float32") for shape in dims.T]
        self.floats, count = ["x"], self.random.integers(5, 31)
        while len(self.nodes) < count:
            self._try_a_family()

    def _try_a_family(self):
        name, before = self.pick(_WEIGHTED), len(self.nodes)
        try:
            y = FAMILIES[name](self, self.floats[-1] if self.chance(0.75) else self.pick(self.floats))
        except Unfit:
            del self.nodes[before:]
            return
        self.floats.append(y)
        self.families.add(name)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share=0.5):
        return self.random.random() < share

    def dims(self, x, *ranks):
        """None for each that is open."""
        shapes = [value.shape for value in self.values[x]]
        if ranks and len(shapes[0]) not in ranks:
            raise Unfit
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]

    def fixed(self, x, axis):
        if (size := self.dims(x)[axis]) is None:
            raise Unfit
        return size

    def axis(self, x):
        return self.pick(range(len(self.dims(x))))

    def signs(self, *shape, inputs):
        """Weights of two values, which every encoding holds exactly."""
        return (self.random.choice([-1, 1], shape) * 2.0 ** -round(math.log2(inputs) / 2)).astype("float32")

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype("float32")

    def node(self, op, *operands, outputs=1, **attributes):
        """An operand is a tensor's name, or a constant."""
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                array = np.asarray(operand)
                self.weights[name := f"w{len(self.weights)}"] = array.astype("f4") if array.dtype.kind == "f" else array
                operand = name
            names.append(operand)
        results = [f"t{len(self.values) + number}" for number in range(outputs)]
        node = helper.make_node(op, names, results, **attributes)
        fed = list(dict.fromkeys(name for name in names if name in self.values))
        try:
            session = reference_session(self.model([node], fed, results))
            found = [session.run(results, {name: self.values[name][at] for name in fed}) for at in range(3)]
        except Exception as error:
            raise Unfit from error
        for array in (array for arrays in found for array in arrays):
            if not (0 < array.size < 20_000 and 0 < array.ndim <= 5 and np.abs(array.astype("f8")).max() < 300):
                raise Unfit
        self.values.update(zip(results, zip(*found, strict=True), strict=True))
        self.nodes.append(node)
        return self.pick(results)

    def model(self, nodes=None, inputs=None, outputs=None):
        nodes = nodes or self.nodes
        read = {name for node in nodes for name in node.input}
        ports = [
            helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(self.values[x][0].dtype), self.dims(x))
            for x in inputs or self.inputs
        ]
        outputs = outputs or [x for x in self.floats[1:] if x not in read]
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items() if name in read]
        graph = helper.make_graph(nodes, "main", ports, [onnx.ValueInfoProto(name=x) for x in outputs], weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def samples(self):
        return [{name: self.values[name][at] for name in self.inputs} for at in range(3)]


def family(function):
    FAMILIES[function.__name__] = function
    return function


def _window(g, count):
    kernel = [g.pick([1, 1, 2, 3]) for _ in range(count)]
    pads = [g.pick(range(size)) for size in kernel * 2] if g.chance() else [size // 2 for size in kernel * 2]
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.pick([1, 1, 2]) for _ in kernel]}


@family
def convolution(g, x):
    window, channels = _window(g, len(g.dims(x, 3, 4, 4, 5)) - 2), g.fixed(x, 1)
    groups = g.pick([1, 1, 1, channels, math.gcd(channels, 2)])
    outputs = groups * (g.pick(LENGTHS) if groups == 1 else g.pick([1, 1, 2]))
    inputs = channels // groups * math.prod(window["kernel_shape"])
    if g.chance(0.25):
        weights = g.signs(channels, outputs // groups, *window["kernel_shape"], inputs=inputs)
        return g.node("ConvTranspose", x, weights, g.normal(outputs), group=groups, **window)
    weights = g.signs(outputs, channels // groups, *window["kernel_shape"], inputs=inputs)
    return g.node("Conv", x, weights, g.normal(outputs), group=groups, **window)


@family
def pool(g, x):
    window = _window(g, len(g.dims(x, 3, 4)) - 2)
    if g.chance(0.2):
        return g.node(g.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
    # onnxruntime gives a window where ONNX has none, if the input is shorter than the kernel.
    for value in g.values[x]:
        if (np.add(value.shape[2:], np.reshape(window["pads"], (2, -1)).sum(0)) < window["kernel_shape"]).any():
            raise Unfit
    return (
        g.node("MaxPool", x, **window)
        if g.chance()
        else g.node("AveragePool", x, count_include_pad=g.pick([0, 1]), **window)
    )


@family
def resize(g, x):
    scales = [1.0, 1.0] + [g.pick([1.0, 2.0, 3.0]) for _ in g.dims(x, 3, 4)[2:]]
    mode = g.pick(["half_pixel", "asymmetric"])
    return g.node("Resize", x, "", scales, mode=g.pick(["nearest", "linear"]), coordinate_transformation_mode=mode)


@family
def dense(g, x):
    inputs, outputs = g.fixed(x, -1), g.pick([*LENGTHS, 32, 64])
    y = g.node("MatMul", x, g.signs(inputs, outputs, inputs=inputs))
    return g.node("Add", y, g.normal(outputs)) if g.chance() else y


@family
def product(g, x):
    rank = len(g.dims(x, 2, 3, 4))
    other = g.pick([x, *g.floats])
    if rank == 3 and g.chance():
        return g.node("Einsum", x, other, equation=g.pick(["bij,bik->bkj", "bij,bkj->bik"]))
    return g.node("MatMul", x, g.node("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2]))


@family
def activation(g, x):
    match g.pick(range(6)):
        case 0:
            return g.node("Mul", x, g.node(g.pick(["Sigmoid", "HardSigmoid"]), x))
        case 1:
            return g.node("Clip", x, 0.0, 6.0)
        case 2:
            return g.node("PRelu", x, g.normal(*_along(g, x, min(1, len(g.dims(x)) - 1))))
        case 3:
            gate = g.node("Add", g.node("Erf", g.node("Div", x, math.sqrt(2))), 1.0)
            return g.node("Mul", g.node("Mul", x, 0.5), gate)
    return g.node(g.pick(["Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "Abs", "Neg", "Softplus"]), x)


def _along(g, x, axis):
    return g.fixed(x, axis), *[1] * (len(g.dims(x)) - axis - 1)


@family
def affine(g, x):
    operand = g.normal(*g.pick([(), (1,), _along(g, x, g.axis(x))]))
    if g.chance(0.1):  # which widens a last axis of 1
        operand = g.normal(2)
    return g.node(g.pick(["Add", "Mul", "Sub"]), *g.pick([(x, operand), (operand, x)]))


@family
def arithmetic(g, x):
    return g.node(g.pick(["Add", "Add", "Mul", "Sub", "Max"]), x, g.pick(g.floats))


@family
def choice(g, x):
    return g.node(
        "Where", g.node("Greater", g.normal(*_along(g, x, g.axis(x))), g.node("Mul", x, 0.0)), x, g.pick(g.floats)
    )


@family
def normalization(g, x):
    match g.pick(range(4)):
        case 0:
            size = g.fixed(x, -1)
            return g.node("LayerNormalization", x, g.normal(size), g.normal(size), epsilon=0.1)
        case 1:
            mean = g.node("ReduceMean", g.node("Mul", x, x), axes=[-1])
            return g.node("Div", x, g.node("Sqrt", g.node("Add", mean, 0.1)))
        case 2:
            g.dims(x, 3, 4)
            return g.node("InstanceNormalization", x, *g.normal(2, g.fixed(x, 1)), epsilon=0.1)
    g.dims(x, 2, 3, 4)
    return g.node("BatchNormalization", x, *g.normal(3, g.fixed(x, 1)), np.exp(g.normal(g.fixed(x, 1))))


@family
def softmax(g, x):
    return g.node(g.pick(["Softmax", "Softmax", "LogSoftmax"]), x, axis=g.axis(x))


@family
def reduction(g, x):
    if g.chance(0.2):
        return g.node("CumSum", x, g.axis(x))
    op, axes = g.pick(["ReduceMean", "ReduceMax", "ReduceL2"]), sorted({g.axis(x), g.axis(x)})
    return g.node(op, x, axes=axes, keepdims=g.pick([0, 1]))


@family
def transpose(g, x):
    return g.node("Transpose", x, perm=g.random.permutation(len(g.dims(x, 2, 3, 4, 5))).tolist())


@family
def reshape(g, x):
    dims, axis = g.dims(x), g.axis(x)
    head, tail = (
        g.node("Shape", x, **bounds) if size else None
        for bounds, size in (({"end": axis}, axis), ({"start": axis + 2}, dims[axis + 2 :]))
    )
    match g.pick(range(5)):
        case 0:
            return g.node("Unsqueeze", x, [axis])
        case 1:
            return g.node("Squeeze", x, [axis]) if dims[axis] == 1 else g.node("Flatten", x, axis=axis)
        case 2:
            middle = [g.pick([2, 4]), -1]
        case 3:
            middle = [-1, g.pick([1, 2, 4])]
        case _:
            middle = [-1]
    return g.node(
        "Reshape", x, g.node("Concat", *filter(None, [head, middle, tail]), axis=0) if head or tail else middle
    )


@family
def slicing(g, x):
    axis = g.axis(x)
    if g.chance(0.2):
        return g.node("Split", x, axis=axis, outputs=2)
    start, stop, step = g.pick(
        [(0, 99, 2), (1, 99, 1), (0, -1, 1), (-1, -99, -1), (0, 1, 1), (0, 3, 1), (4, 99, 1), (-2, 99, 1)]
    )
    return g.node("Slice", x, [start], [stop], [axis], [step])


@family
def joining(g, x):
    return g.node("Concat", x, g.pick([x, *g.floats]), axis=g.axis(x))


@family
def padding(g, x):
    rank, axes = len(g.dims(x)), {g.axis(x), g.axis(x)}
    pads = [g.pick([0, 1, 2]) * (axis % rank in axes) for axis in range(2 * rank)]
    return g.node("Pad", x, pads, mode=g.pick(["constant", "constant", "edge", "reflect"]))


@family
def gathering(g, x):
    return g.node("Gather", x, g.pick([0, -1, [0], [-1, 0], [1, 0, 2], [[0, 1]]]), axis=g.axis(x))


@family
def repeating(g, x):
    times = [g.pick([1, 1, 2]) for _ in g.dims(x)]
    return g.node("Tile", x, times) if g.chance() else g.node("Expand", x, g.node("Shape", g.pick(g.floats)))


@family
def blocks(g, x):
    g.dims(x, 4)
    return g.node(g.pick(["DepthToSpace", "SpaceToDepth"]), x, blocksize=2)


@family
def recurrent(g, x):
    g.dims(x, 3)
    (op, gates), inputs, hidden = g.pick([("LSTM", 4), ("GRU", 3)]), g.fixed(x, 2), g.pick([2, 4, 24])
    direction, sides = g.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    weights = (g.signs(sides, gates * hidden, size, inputs=size) for size in (inputs, hidden))
    return g.node(op, x, *weights, hidden_size=hidden, direction=direction)


# The runtime's copy paths go wrong between convolutions and what rearranges their tensors.
_WEIGHTED = [*FAMILIES, *["convolution"] * 5, *["transpose", "reshape", "slicing"] * 2, "dense", "joining", "pool"]
