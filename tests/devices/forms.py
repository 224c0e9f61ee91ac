"""Small models that, between them, make graphopt write each of its op forms."""

import itertools

import numpy as np

from tests.frontends.onnx.models import ints, parsed

_random = np.random.default_rng(0)
PICTURE = {"x": (2, 8, 7, 9)}
ROWS = {"x": (3, 10)}
PAIR = {"x": (3, 10), "z": (3, 10)}


def normal(*shape, scale=1.0):
    return (_random.standard_normal(shape) * scale).astype("float32")


def number(value):
    return np.array(value, "float32")


FORMS = {}


def form(name, inputs, nodes, outputs="y", **constants):
    """An input is a shape, for normal floats, or an array. Its first dimension is open if its name ends in `n`."""
    sample = {key: normal(*value) if isinstance(value, tuple) else value for key, value in inputs.items()}
    ports = []
    for key, value in sample.items():
        dims = ["N" if key.endswith("n") and not axis else str(size) for axis, size in enumerate(value.shape)]
        kind = "float" if value.dtype == "float32" else value.dtype.name
        ports.append(f"{kind}{'[' + ','.join(dims) + ']' if dims else ''} {key}")
    model = parsed(f"({', '.join(ports)}) => (float[] y) {{ {nodes} }}", **constants)
    del model.graph.output[:]
    for output in outputs.split():
        model.graph.output.add(name=output)
    FORMS[name] = model, sample


def each(name, inputs, ops, operands, **constants):
    nodes = [f"y{at} = {op}({operands})" for at, op in enumerate(ops)]
    form(name, inputs, " ".join(nodes), " ".join(f"y{at}" for at in range(len(ops))), **constants)


PADS = [[1, 1, 1, 1], [1, 0, 0, 1], [0, 0, 1, 1], [1, 1, 3, 3]]
for kernel, stride in ((1, 1), (1, 2), (3, 1), (3, 2)):
    ops = [f"Conv<pads={pads}, strides=[{stride},{stride}]>" for pads in PADS]
    each(f"conv {kernel}x{kernel}/{stride}", PICTURE, ops, "x, w", w=normal(8, 8, kernel, kernel, scale=0.2))
each("depthwise", PICTURE, [f"Conv<group=8, pads={pads}>" for pads in PADS], "x, w", w=normal(8, 1, 3, 3))
each("grouped", PICTURE, ["Conv<group=2>", "ConvTranspose<group=2>"], "x, w", w=normal(8, 4, 3, 3, scale=0.2))
_DECONVOLUTIONS = ["pads=[1,0,0,1]", "strides=[2,2], output_padding=[1,1]", "strides=[2,2], dilations=[3,3]"]
each("deconv", PICTURE, [f"ConvTranspose<{how}>" for how in _DECONVOLUTIONS], "x, w", w=normal(8, 5, 3, 3, scale=0.2))
each("depthwise deconv", PICTURE, ["ConvTranspose<group=8, strides=[2,2]>"], "x, w", w=normal(8, 1, 2, 2))
each("fed weights", PICTURE | {"w": (8, 8, 3, 3)}, ["Conv<pads=[1,0,0,1]>", "ConvTranspose"], "x, w")
form(
    "folds",
    PICTURE,
    "p = Pad(x, pads) c = Conv(p, w) n = BatchNormalization(c, g, g, g, v) r = Relu(n) d = Conv(r, w) "
    "y = Clip(d, zero, six) s = BatchNormalization(x, g, g, g, v) q = PRelu(s, slope) a = Add(q, x) z = Relu(a)",
    "y z",
    pads=ints(0, 0, 1, 2, 0, 0, 0, 1),
    w=normal(8, 8, 3, 3, scale=0.1),
    g=normal(8),
    v=np.exp(normal(8)),
    slope=normal(8, 1, 1),
    zero=number(0),
    six=number(6),
)
for pool in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "):
    windows = itertools.product([[0, 0, 0, 0], *PADS[:3]], (0, 1))
    ops = [f"{pool}kernel_shape=[3,3], strides=[2,2], pads={pads}, ceil_mode={up}>" for pads, up in windows]
    each(pool.strip("<, "), PICTURE, [*ops, f"{pool}kernel_shape=[9,9], pads=[4,4,4,4]>"], "x")
each("other pools", PICTURE, ["GlobalAveragePool", "GlobalMaxPool", "LpPool<kernel_shape=[2,2]>", "LRN<size=3>"], "x")
_RESIZES = ['mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 'mode="cubic"']
_RESIZES += [f'mode="linear", coordinate_transformation_mode="{how}"' for how in ("half_pixel", "align_corners")]
each("resize", PICTURE, [f"Resize<{how}>" for how in _RESIZES], "x, , scales", scales=number([1, 1, 2, 3]))
_SAMPLERS = [f'GridSample<align_corners={at}, padding_mode="{how}">' for at in (0, 1) for how in ("zeros", "border")]
each("grid", PICTURE | {"grid": normal(2, 4, 3, 2, scale=0.6)}, _SAMPLERS, "x, grid")

_ANY = "Abs Neg Sign Floor Ceil Round Sin Cos Tanh Sigmoid Erf Exp Sinh Cosh Atan Asinh Softplus HardSwish HardSigmoid"
each("functions", ROWS, [*_ANY.split(), "Gelu", "Elu", "LeakyRelu", "Relu", "Softmax", "LogSoftmax", "Hardmax"], "x")
_FRACTIONS = {"x": _random.uniform(0.1, 0.9, (3, 10)).astype("float32")}
each("functions of fractions", _FRACTIONS, ["Sqrt", "Log", "Reciprocal", "Asin", "Acos", "Atanh", "Tan"], "x")
form(
    "acosh",
    _FRACTIONS,
    "a = Add(x, two) y = Acosh(a) z = Pow(x, a) c = Pow(a, three)",
    "y z c",
    two=number(2),
    three=number(3),
)
form("silu", ROWS, "s = Sigmoid(x) y = Mul(x, s)")
form("tanh gelu", ROWS, 'y = Gelu<approximate="tanh">(x)')
form(
    "clips", ROWS, "y = Clip(x, low) z = Clip(x, , low) t = Clip(x, tiny)", "y z t", low=number(0.1), tiny=number(1e-9)
)
each(
    "arithmetic", PAIR, ["Add", "Sub", "Mul", "Max", "Min", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], "x, z"
)
each(
    "division",
    {"x": number([5.5, -5.5, 2.25, -1]), "z": number([2, 2, -1.5, -4])},
    ["Div", "Mod<fmod=1>", "Equal"],
    "x, z",
)
_INTEGERS = {"x": _random.integers(-30000, 30000, (3, 10)), "z": _random.integers(1, 500, (3, 10))}
_ON_INTEGERS = [
    "Add",
    "Sub",
    "Div",
    "Mod",
    "Mod<fmod=1>",
    "Max",
    "Min",
    "Equal",
    "Less",
    "BitwiseAnd",
    "BitwiseOr",
]
each("integers", _INTEGERS, [*_ON_INTEGERS, "BitwiseXor"], "x, z")
form("integer products", {name: x.astype("int32") for name, x in _INTEGERS.items()}, "y = Mul(x, z)")
each("one integer", _INTEGERS, ["Abs", "Neg", "Sign", "ArgMax", "ReduceSum", "ReduceMax"], "x")
form(
    "ids times mask",
    {"x": _random.integers(0, 30000, (1, 64)), "m": np.ones((1, 64), "int64")},
    "p = Mul(x, m) y = Cast<to=6>(p)",
)
form("logic", PAIR, "a = Greater(x, z) b = Less(x, zero) o = Or(a, b) c = Xor(a, o) y = Where(c, x, z)", zero=number(0))
form("casts", {"x": np.arange(12, dtype="uint8")}, "f = Cast<to=1>(x) y = Cast<to=6>(f) b = Cast<to=9>(f)", "f y b")
_REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "ReduceLogSumExp"]
each("reductions", ROWS, _REDUCTIONS, "x, axes", axes=ints(1))
each(
    "extremes", ROWS, [f"{op}<axis=1, select_last_index={last}>" for op in ("ArgMax", "ArgMin") for last in (0, 1)], "x"
)
form("top k", ROWS, "y, at = TopK(x, k) s = CumSum(x, one)", "y at s", k=ints(4), one=np.int64(1))
each("norms", ROWS, ["LayerNormalization", "LayerNormalization<epsilon=0.1>"], "x, g, g", g=normal(10))
form(
    "rms norm",
    ROWS,
    "q = Mul(x, x) m = ReduceMean(q, one) a = Add(m, e) r = Sqrt(a) y = Div(x, r)",
    one=ints(1),
    e=number(1e-5),
)
form("norms of other ranks", PICTURE, "y = LayerNormalization<axis=1>(x, g)", g=normal(8, 7, 9))
_FIVE = {"xn": (2, 3, 4, 5, 6)}
form(
    "five dimensions",
    _FIVE,
    "y = Softmax<axis=3>(xn) m = ReduceMax(xn, a) n = LayerNormalization(xn, g)",
    "y m n",
    a=ints(3),
    g=normal(6),
)
form("mean pooling", {"xn": (2, 5, 6)}, "y = ReduceMean<keepdims=0>(xn, a) s = Squeeze(y)", "y s", a=ints(1))
form("pooled twice", PICTURE, "p = GlobalMaxPool(x) y = GlobalAveragePool(p)")
form("integer choices", _INTEGERS, "c = Less(x, z) y = Where(c, x, z) k = Clip(x, a)", "y k", a=np.int64(5))
form("lower rank", {"x": (1, 1, 6, 7), "z": (6, 7)}, "c = Less(x, z) y = Where(c, x, z)")
form("instance norm", PICTURE, "y = InstanceNormalization(x, g, g)", g=normal(8))
form("products", {"xn": (2, 3, 8), "z": (2, 8, 5)}, "y = MatMul(xn, z) d = MatMul(xn, w)", "y d", w=normal(8, 6))

form(
    "open shapes",
    {"xn": (4, 6)},
    "s = Shape(xn) f = ConstantOfShape(s) e = Expand(row, s) a = Add(f, e) t = Tile(xn, twice) u = Unsqueeze(t, zero) "
    "p = Transpose<perm=[0,2,1]>(u) q = Squeeze(p, zero) y = Reshape(q, flat) l, r = Split<axis=1, num_outputs=2>(xn) "
    "c = Concat<axis=0>(r, l) b = Slice(xn, last, before, zero, last) k = Slice(xn, one, last, zero) i = Identity(xn)",
    "y a c b k i",
    row=normal(6),
    twice=ints(2, 1),
    zero=ints(0),
    one=ints(1),
    flat=ints(-1),
    last=ints(-1),
    before=ints(-99),
)
each(
    "pads",
    ROWS,
    [f'Pad<mode="{mode}">' for mode in ("constant", "edge", "reflect", "wrap")],
    "x, p, v",
    p=ints(1, 2, 0, 1),
    v=number(2),
)
_INDEXES = {"x": (4, 5), "i": np.array([[0, -1], [2, 1]], "int64"), "u": (2, 2)}
each("gathers", _INDEXES, ["Gather", "GatherElements", "GatherND"], "x, i")
form("gather in rows", _INDEXES, "y = GatherElements<axis=1>(x, i)")
each("scatters", _INDEXES, [f'ScatterElements<axis=1, reduction="{how}">' for how in ("none", "add", "mul")], "x, i, u")
form("scatter rows", {"x": (4, 5), "i": np.array([[3], [1]], "int64"), "u": (2, 5)}, "y = ScatterND(x, i, u)")
form("scatter by offsets", {"xn": (4, 5), "i": np.array([[3], [1]], "int64"), "u": (2, 5)}, "y = ScatterND(xn, i, u)")
form("hash", _INTEGERS, "p = Mul(x, prime) y = Mod(p, buckets)", prime=np.int64(1000003), buckets=np.int64(50021))
form("round trip", {"x": number([2049, 0.1, 0, -300.3, 1e-3])}, "h = Cast<to=10>(x) y = Cast<to=1>(h)")
form(
    "masked",
    PICTURE,
    "t = Add(x, mask) y = Relu(t) p = MaxPool<kernel_shape=[2,1]>(t) z = Less(p, far)",
    "y z",
    mask=number([0, -np.inf, 0] * 3),
    far=number(-6e4),
)
form("top k of one row", {"x": (1, 30)}, "y, at = TopK(x, k)", "y at", k=ints(11))
form("short running sum", {"x": (3, 2)}, "y = CumSum<reverse=1>(x, one)", one=np.int64(1))
form("whole powers", ROWS, "y = Pow(x, five) z = Pow(x, six)", "y z", five=number(5), six=number(6))
form("nonzero", ROWS, "r = Relu(x) y = NonZero(r)")
for (op, gates), direction in itertools.product(
    [("LSTM<", 4), ("RNN<", 1), ("GRU<", 3), ("GRU<linear_before_reset=1, ", 3)], ("reverse", "bidirectional")
):
    sides = 1 + (direction == "bidirectional")
    form(
        f"{op.strip('<, ')} {direction}",
        {"x": (3, 2, 6)},
        f'y, h = {op}hidden_size=5, direction="{direction}">(x, w, r, b)',
        "y h",
        w=normal(sides, 5 * gates, 6, scale=0.3),
        r=normal(sides, 5 * gates, 5, scale=0.3),
        b=normal(sides, 10 * gates, scale=0.3),
    )
form(
    "branches",
    ROWS | {"c": np.array(True)},
    "y = If(c) <then_branch = a () => (float[] p) { p = Relu(x) }, else_branch = b () => (float[] q) { q = Neg(x) }>",
)
form("small gelu", {"x": (10,)}, "y = Gelu(x)")
form("large gelu", {"x": (2, 200)}, 'y = Gelu(x) z = Gelu<approximate="tanh">(x)', "y z")
form("packed gelu", PICTURE, "c = Conv(x, w) g = Gelu(c) y = Conv(g, v)", w=normal(5, 8, 1, 1), v=normal(8, 5, 1, 1))
form(
    "large averages",
    {"x": np.abs(normal(2, 16, 70, 60)), "z": np.abs(normal(1, 3, 70, 60))},
    "y = GlobalAveragePool(x) few = GlobalAveragePool(z) c = Conv(x, w) m = ReduceMean<keepdims=0>(c, plane) "
    "p = AveragePool<kernel_shape=[60,50], strides=[5,5], pads=[1,2,0,1]>(x)",
    "y few m p",
    w=np.abs(normal(16, 16, 1, 1)),
    plane=ints(-1, -2),
)
form(
    "attention with a mask",
    {"qn": (2, 3, 6, 8), "kn": (2, 3, 8, 20), "vn": (2, 3, 20, 8), "mask": normal(2, 1, 6, 20)},
    "s = MatMul(qn, kn) t = Mul(s, half) m = Add(t, mask) p = Softmax(m) b = IsNaN(p) w = Where(b, zero, p) "
    "y = MatMul(w, vn)",
    half=number(0.5),
    zero=number(0),
)
form(
    "attention with empty rows",
    {"qn": (2, 3, 6, 8), "kn": (2, 3, 8, 20), "seen": np.tri(6, 20, k=-2, dtype=bool)},
    "s = MatMul(qn, kn) mask = Where(seen, zero, lowest) m = Add(s, mask) p = Softmax(m) b = IsNaN(p) "
    "y = Where(b, zero, p)",
    zero=number(0),
    lowest=number(np.finfo("float32").min),
)
form(
    "a list that starts empty",
    {"x": number([-1, 2, -3, 4, 5]), "count": np.array(5)},
    """y = Loop<body = g (int64 i, bool go, float[n] kept) => (bool on, float[m] more) {
        on = Identity(go) item = Gather(x, i) is_kept = Greater(item, zero) row = Reshape(item, one)
        more = If(is_kept) <then_branch = a () => (float[k] longer) { longer = Concat<axis=0>(kept, row) },
            else_branch = b () => (float[k] same) { same = Identity(kept) }> }>(count, yes, nothing)""",
    zero=number(0),
    one=ints(1),
    yes=np.array(True),
    nothing=number([]),
)
form(
    "bytes",
    {"x": np.uint8([[0, 3, 130, 255]])},
    "m = Mul(x, k) s = Sub(m, k) c = Greater(s, k) y = Where(c, s, x)",
    k=np.uint8(7),
)
form(
    "attention of rank 3",
    {"q": (3, 6, 8), "k": (3, 8, 20)},
    "s = MatMul(q, k) p = Softmax(s) y = MatMul(k2, p)",
    k2=normal(3, 5, 6),
)
form(
    "deformable",
    PICTURE | {"offsets": (2, 24, 4, 9), "mask": (2, 12, 4, 9)},
    "y = DeformConv<pads=[1,0,1,1], strides=[2,1], group=2, offset_group=2>(x, w, offsets, b, mask)",
    w=normal(6, 4, 3, 2, scale=0.3),
    b=normal(6),
)
form("short softmax", {"x": (1, 2, 40)}, "y = Softmax<axis=1>(x)")
form("shielded", {"x": (4, 4, 6)}, "c = Conv(x, w) y = Transpose<perm=[2,1,0]>(c)", w=normal(4, 4, 1))
form("fed depthwise", PICTURE | {"w": (8, 1, 3, 3)}, "y = Conv<group=8, pads=[1,1,1,1]>(x, w)")
form("cropped", PICTURE, "y = ConvTranspose<group=8, pads=[0,2,0,2]>(x, w)", w=normal(8, 1, 2, 1))
each(
    "volumes",
    {"x": (1, 4, 4, 5, 3)},
    ["Conv<pads=[1,0,0,1,0,0]>", "ConvTranspose<strides=[2,1,1]>"],
    "x, w",
    w=normal(4, 4, 3, 2, 2, scale=0.2),
)
form("columns", {"x": (1, 8, 12)}, "y = Col2Im(x, size, block)", size=ints(4, 5), block=ints(2, 2))
form("nearest by sizes", {"x": (1, 2, 3, 20)}, "y = Resize(x, , , size)", size=ints(1, 2, 3, 26))
_OTHER_SAMPLERS = ['GridSample<mode="cubic">', 'GridSample<mode="nearest", padding_mode="reflection">']
each("other grids", {"x": (1, 3, 4, 4), "grid": number([[[[0.3, -0.6], [1.2, 0.1]]]])}, _OTHER_SAMPLERS, "x, grid")
form(
    "spectra",
    {"x": (1, 600, 1)},
    "y = STFT(x, hop, w) z = DFT<inverse=1>(y)",
    "y z",
    hop=np.int64(200),
    w=np.hanning(200).astype("float32"),
)
_BOXES = number([[0, 0, 4, 4], [1, 1, 4, 4], [5, 2, 8, 6], [4, 2, 8, 6]])
_ALIGNERS = [
    f"RoiAlign<output_height=2, output_width=2, {how}>" for how in ("sampling_ratio=0", 'mode="max", sampling_ratio=2')
]
each("regions", PICTURE | {"boxes": _BOXES, "items": ints(0, 1, 1, 0)}, _ALIGNERS, "x, boxes, items")
form(
    "suppression",
    {"boxes": _BOXES[None], "scores": number([[[0.5, 0.75, 0.25, 0.125], [0.5, 0.5, 0.5, 0.5]]])},
    "y = NonMaxSuppression(boxes, scores, most, half) z = GatherND(scores, y)",
    "y z",
    most=ints(9),
    half=number([0.5]),
)
form(
    "loop",
    ROWS | {"count": np.array(3, "int64")},
    "y, z = Loop(count, , x) <body = b (int64 i, bool c, float[3,10] h) => (bool d, float[] n, float[] s) "
    "{ d = Identity(c) m = MatMul(h, w) n = Add(m, x) s = Neg(n) }>",
    "y z",
    w=normal(10, 10, scale=0.3),
)
form(
    "counting loop",
    {"x": np.abs(normal(4, 3)), "count": np.array(4, "int64")},  # a sum that cancels has no digits left in float16
    "y, z, k = Loop(count, , one) <body = b (int64 i, bool c, float h) => (bool d, float n, float[] r, int64 j) "
    "{ d = Identity(c) r = Gather(x, i) s = ReduceSum<keepdims=0>(r) n = Add(h, s) j = Identity(i) }>",
    "y z k",
    one=number(1),
)
form(
    "stepwise LSTM",
    {"x": (3, 2, 6), "lengths": np.int32([3, 2])},
    "y, h = LSTM<hidden_size=5, clip=2.0>(x, w, r, , lengths)",
    "y h",
    w=normal(1, 20, 6, scale=0.3),
    r=normal(1, 20, 5, scale=0.3),
)
form("large mask", {"x": (40, 30)}, "y = Where(mask, x, zero)", mask=normal(40, 30) > 0, zero=number(0))
form(
    "float16 model",
    {"x": (2, 16)},
    "h = Cast<to=10>(x) m = MatMul(h, w) s = Add(m, c) y = Cast<to=1>(s)",
    w=normal(16, 80).astype("float16"),
    c=normal(2, 80).astype("float16"),
)
form("shared weights", {"x": (2, 64)}, "m = MatMul(x, w) y = MatMul(m, w)", w=normal(64, 64, scale=0.1))
form(
    "narrow outputs",
    {"x": np.float32([0, 1.5, 127.5, 200, 255]), "i": ints(0, -129, 128, 255, 70001)},
    "y = Cast<to=2>(x) z = Cast<to=3>(i) q = QuantizeLinear(x, scale)",
    "y z q",
    scale=number(4),
)
form(
    "sequences",
    {"xn": (3, 10), "at": np.array(1, "int64"), "count": np.array(3, "int64")},
    "s = SplitToSequence<axis=1>(xn, four) y = SequenceAt(s, at) none = SequenceEmpty() rows, same = "
    "Loop(count, , none, w) <body = b (int64 i, bool c, seq(float[10]) had, float[10,10] v) "
    "=> (bool d, seq(float[10]) has, float[10,10] u) "
    "{ d = Identity(c) r = Gather(xn, i) m = MatMul(r, v) has = SequenceInsert(had, m) u = Identity(v) }> "
    "z = ConcatFromSequence<axis=0>(rows)",
    "y z",
    four=np.array(4, "int64"),
    w=normal(10, 10, scale=0.3),
)
each(
    "scatters by extremes",
    {"x": (3, 900), "at": _random.integers(850, 900, (3, 100)), "z": (3, 100)},
    [f'ScatterElements<axis=1, reduction="{name}">' for name in ("max", "min")],
    "x, at, z",
)
each(
    "scatters of integers by extremes",
    {
        "xn": _random.integers(-9, 9, (4, 3)) + 2**25,
        "at": ints(1, 3, 1)[:, None],
        "z": normal(3, 3, scale=9).astype("int64") + 2**25,
    },
    [f'ScatterND<reduction="{name}">' for name in ("max", "min")],
    "xn, at, z",
)
form(
    "pooling indices",
    {"x": normal(2, 8, 14, 12, scale=3).round()},
    "p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at) "
    "q, z = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
    "y at z",
)
each(
    "antialiasing",
    {"xn": (2, 3, 17, 19)},
    [f'Resize<mode="{mode}", antialias=1, axes=[2,3]>' for mode in ("linear", "cubic")],
    "xn, , , sizes",
    sizes=ints(5, 8),
)
each(
    "antialiasing at any size",
    {"xn": (3001, 4)},
    [f'Resize<mode="{mode}", antialias=1, axes=[0]>' for mode in ("linear", "cubic")],
    "xn, , , sizes",
    sizes=ints(700),
)
form(
    "grouped attention",
    {"q": (2, 1, 64), "k": (2, 1, 32), "v": (2, 1, 32), "keys": (2, 2, 5, 16), "values": (2, 2, 5, 16)}
    | {"last": np.int32([5, 2]), "total": np.array(6, "int32")},
    "y, z, u = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>"
    "(q, k, v, keys, values, last, total, cosines, sines)",
    "y z u",
    cosines=np.cos(normal(8, 8)),
    sines=np.sin(normal(8, 8)),
)
FORMS["grouped attention"][0].opset_import.add(domain="com.microsoft", version=1)
form("cache update", {"x": (2, 2, 6, 4), "z": (2, 2, 2, 4), "at": ints(4, 1)}, "y = TensorScatter(x, z, at)", opset=24)
form(
    "dilated pooling indices",
    {"x": normal(2, 8, 7, 9, scale=3).round()},
    "p, y = MaxPool<kernel_shape=[2,3], dilations=[2,2], pads=[1,1,1,1]>(x)",
)
form("gelu of what may be NaN", {"xn": np.abs(normal(2, 200)) + 0.1}, "l = Log(xn) y = Gelu(l)")
