"""The ops that are no layers. A model holds many cases, each of them an output."""

import itertools

import numpy as np

from tests.frontends.tflite.models import Graph, assert_converts, options

i32, f32 = np.int32, np.float32
SHAPE = 2, 4, 6, 8


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(f32)


class Cases(Graph):
    def __init__(self):
        super().__init__()
        self.results = []

    def case(self, kind, inputs, table=None, *, count=1, dtype="float32"):
        outputs = [self.tensor(dtype=dtype, name=f"{kind}_{len(self.results) + n}") for n in range(count)]
        self.results += self.op(kind, inputs, table, outputs=outputs, version=2 if kind == "BROADCAST_TO" else 1)
        return outputs[0]

    def held_channels_first(self, x, shape=SHAPE):
        pool = options("Pool2D", padding=1, strideW=1, strideH=1, filterWidth=1, filterHeight=1)
        return self.op("MAX_POOL_2D", [x], pool, shape=shape)

    def integers(self, x, dtype="int32"):
        return self.op("CAST", [self.op("MUL", [x, f32(9)])], dtype=dtype)

    def check(self, folder, inputs=None, **how):
        return assert_converts(self.returns(*self.results), folder, inputs, **how)


FED = {"x": normal(*SHAPE)}


def functions_and_activations(g, x):
    for kind in ("ABS", "CEIL", "COS", "EXP", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE"):
        g.case(kind, [x])
    for kind in (
        "ELU",
        "HARD_SWISH",
        "LOGISTIC",
        "LOG_SOFTMAX",
        "RELU",
        "RELU6",
        "RELU_0_TO_1",
        "RELU_N1_TO_1",
        "TANH",
    ):
        g.case(kind, [x])
    for kind in ("LOG", "SQRT", "RSQRT"):
        g.case(kind, [g.op("EXP", [x])])
    g.case("ROUND", [g.op("MUL", [g.op("FLOOR", [x]), f32(0.5)])])
    g.case("LEAKY_RELU", [x], options("LeakyRelu", alpha=0.3))
    g.case("SOFTMAX", [x], options("Softmax", beta=0.7))
    g.case("L2_NORMALIZATION", [g.op("RELU", [g.op("SUB", [x, f32(1.5)])])], options("L2Norm"))
    for approximate in (False, True):
        g.case("GELU", [x], options("Gelu", approximate=approximate))
    for shape in ((8,), (1, 1, 8), (4, 6, 8), (6, 1), (1,)):
        g.case("PRELU", [x, normal(*shape)])
    for radius in (0, 2, 20):
        table = options("LocalResponseNormalization", radius=radius, bias=1.5, alpha=0.3, beta=0.6)
        g.case("LOCAL_RESPONSE_NORMALIZATION", [x], table)


def arithmetic_and_logic(g, x):
    others = [normal(8), normal(4, 1, 1), f32(0.7), g.op("COS", [x])]
    for kind, other in itertools.product(
        ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD"], others
    ):
        g.case(kind, [x, other])
    for kind, (activation, other) in itertools.product(("Add", "Sub", "Mul", "Div"), enumerate(others)):
        g.case(kind.upper(), [other, x], options(kind, fusedActivationFunction=activation))
    for exponent in (2, 3, -1, 5):
        g.case("POW", [x, f32(exponent)])
    g.case("POW", [g.op("ABS", [x]), normal(8)])
    g.case("ATAN2", [x, g.op("SIN", [g.op("MUL", [x, f32(9)])])])
    g.case("ADD_N", [x, others[3], x])
    whole = g.integers(x)
    for kind in ["ADD", "SUB", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]:
        g.case(kind, [whole, i32([3, -3, 7, -2, 1, -1, 4099, -5])], dtype="int32")
    for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
        first = g.case(kind, [g.op("FLOOR", [x]), f32([0, 1, -1, 0, 2, 0, 1, -2])], dtype="bool")
        second = g.case(kind, [whole, i32(2)], dtype="bool")
    g.case("LOGICAL_AND", [first, second], dtype="bool")
    g.case("LOGICAL_OR", [first, second], dtype="bool")
    g.case("LOGICAL_NOT", [first], dtype="bool")
    g.case("SELECT", [first, x, others[3]])
    g.case("SELECT", [np.array([True, False]), x, others[3]])
    g.case("SELECT_V2", [first, normal(8), f32(2)])
    for dtype in ("bool", "float32", "int64", "uint8", "int8", "int16"):
        g.case("CAST", [g.op("MUL", [whole, i32(1501)], dtype="int32")], dtype=dtype)
    g.case("CAST", [g.op("CAST", [x], dtype="float16")])


def reductions(g, x):
    mask, whole = g.op("GREATER", [x, f32(0)], dtype="bool"), g.integers(x)
    for axes, keep in itertools.product(([1, 2], [-1], [0, 2, 2], [0, 1, 2, 3]), (False, True)):
        table = options("Reducer", keepDims=keep)
        for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
            g.case(kind, [x, axes], table)
        for kind in ("REDUCE_ANY", "REDUCE_ALL"):
            g.case(kind, [mask, axes], table, dtype="bool")
    for kind in ("MEAN", "SUM", "REDUCE_MAX"):
        g.case(kind, [whole, i32(1)], options("Reducer"), dtype="int32")
    for kind, axis, y in itertools.product(("Max", "Min"), (1, -1), (g.op("FLOOR", [x]), whole)):
        g.case(f"ARG_{kind.upper()}", [y, i32(axis)], options(f"Arg{kind}", outputType=2), dtype="int32")
    for axis, exclusive, reverse in ((1, False, False), (-1, True, False), (0, False, True), (2, True, True)):
        g.case("CUMSUM", [x, i32(axis)], options("Cumsum", exclusive=exclusive, reverse=reverse))
    g.results += g.op("TOPK_V2", [g.op("FLOOR", [x]), i32(3)], outputs=[g.tensor(), g.tensor(dtype="int32")])


def shapes(g, x):
    shape = g.case("SHAPE", [x], options("Shape", outType=2), dtype="int32")
    g.case("RANK", [x], dtype="int32")
    g.case("RESHAPE", [x, [-1, 6, 4]])
    g.case("RESHAPE", [x], options("Reshape", newShape=[8, -1]))
    g.case("FILL", [shape, f32(3)])
    g.case("BROADCAST_ARGS", [shape, [1, 8]], dtype="int32")
    g.case("TRANSPOSE", [x, [2, 0, 3, 1]])
    g.case("TILE", [x, [1, 2, 1, 3]])
    g.case("RANGE", [f32(1), g.op("REDUCE_MAX", [x, [0, 1, 2, 3]], options("Reducer")), f32(0.3)])
    g.case("RANGE", [i32(7), i32(-2), i32(-2)], dtype="int32")
    row = g.op("MEAN", [x, [1]], options("Reducer", keepDims=True))
    g.case("BROADCAST_TO", [row, shape])
    g.case("BROADCAST_TO", [row, [3, 2, 2, 6, 8]])
    g.case("SQUEEZE", [row], options("Squeeze", squeezeDims=[-3]))
    for axis in (0, 1, 2, -1):
        g.case("EXPAND_DIMS", [g.op("SQUEEZE", [row], options("Squeeze", squeezeDims=[1])), i32(axis)])
        g.case("CONCATENATION", [x, normal(*SHAPE), x], options("Concatenation", axis=axis))
        g.case("PACK", [x, g.op("NEG", [x])], options("Pack", valuesCount=2, axis=axis))
        g.case("UNPACK", [x], options("Unpack", num=SHAPE[axis], axis=axis), count=SHAPE[axis])
        g.case("SPLIT", [i32(axis), x], options("Split", numSplits=2), count=2)
        g.case("SPLIT_V", [x, [-1, 1], i32(axis)], options("SplitV", numSplits=2), count=2)
        g.case("REVERSE_V2", [x, [axis]])
    g.case("DEPTH_TO_SPACE", [x], options("DepthToSpace", blockSize=2))
    g.case("SPACE_TO_DEPTH", [x], options("SpaceToDepth", blockSize=2))
    spread = g.case("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [0, 3]]])
    g.case("BATCH_TO_SPACE_ND", [spread, [3, 2], [[0, 1], [2, 0]]])
    spread = g.case("SPACE_TO_BATCH_ND", [g.op("RESHAPE", [x, [-1, 24, 8]]), [5], [[1, 0]]])
    g.case("BATCH_TO_SPACE_ND", [spread, [5], [[2, 1]]])
    amounts = [[0, 1], [1, 2], [3, 0], [0, 2]]
    g.case("PAD", [x, amounts])
    g.case("PADV2", [x, amounts, f32(-3)])
    for mode in (0, 1):
        g.case("MIRROR_PAD", [x, amounts], options("MirrorPad", mode=mode))


def slices_and_gathers(g, x):
    g.case("SLICE", [x, [0, 1, 2, 3], [-1, 2, -1, 4]])
    for bounds, masks in [
        (([0, 1, -4, 2], [2, 9, -1, 7], [1, 2, 1, 3]), {}),
        (([1, 3, 5, -1], [0, 0, -9, 2], [-1, -1, -2, -3]), {}),
        (([1, 1, 1, 1], [1, 2, 3, 4], [1, -1, -1, 2]), {"beginMask": 0b1011, "endMask": 0b0111}),
        (([-1, 1, 2, 5], [0, 3, 3, 6], [1, 1, 1, 1]), {"shrinkAxisMask": 0b1001}),
        (([1, 2], [2, 3], [1, 1]), {"shrinkAxisMask": 0b10}),
        (([0, 2], [0, 5], [1, 1]), {"ellipsisMask": 1}),
        (([0, 0, 0, 3], [1, 0, 0, 4], [1, 1, 1, 1]), {"ellipsisMask": 4, "newAxisMask": 2, "shrinkAxisMask": 8}),
        (([0, 1, 2, 3], [1, 2, 3, 4], [1, 1, 1, 1]), {"offset": True}),
    ]:
        g.case("STRIDED_SLICE", [x, *bounds], options("StridedSlice", **masks))
    for indices, axis in itertools.product((i32(1), [1, 0, 1], [[0, 1], [1, 1]]), (0, 2, -1)):
        g.case("GATHER", [x, indices], options("Gather", axis=axis))
    for axis in (1, 2, 3):
        g.case("GATHER", [x, [[0, 3, 1], [2, 2, 0]]], options("Gather", axis=axis, batchDims=1))
    g.case("GATHER_ND", [x, [[[1, 2], [0, 3]]]])
    g.case("SCATTER_ND", [[[2], [2]], x, [3, 4, 6, 8]])
    g.case("DYNAMIC_UPDATE_SLICE", [x, normal(1, 2, 6, 3), [1, 3, 2, -1]])
    g.case("REVERSE_SEQUENCE", [x, [3, 5]], options("ReverseSequence", seqDim=2, batchDim=0))
    g.case("WHERE", [g.op("GREATER", [x, f32(1)], dtype="bool")], dtype="int64")
    for axis in (-1, 1):
        g.case("ONE_HOT", [g.integers(x), i32(3), f32(2), f32(-1)], options("OneHot", axis=axis))


FAMILIES = [functions_and_activations, arithmetic_and_logic, reductions, shapes, slices_and_gathers]


def model_of(family, *, after_a_layer=True, any_batch=False):
    g, shape = Cases(), (-1, *SHAPE[1:]) if any_batch else SHAPE
    x = g.input(shape, name="x")
    family(g, g.held_channels_first(x, shape) if after_a_layer else x)
    return g.returns(*g.results)
