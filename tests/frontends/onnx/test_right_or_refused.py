"""Graphs whose meaning MNN's plain ops miss. Each comes out as in onnxruntime, or is refused by name."""

from collections import Counter

import numpy as np
import pytest
from onnx import helper

import graphopt
from tests.frontends.onnx.models import ints, normal, parsed, random
from tests.support.mnn import relative_error, run_on


def graph(inputs, nodes, outputs="y", **constants):
    model = parsed(f"({inputs}) => (float[] y) {{ {nodes} }}", **{k: np.asarray(v) for k, v in constants.items()})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    del model.graph.output[:]
    for name in outputs.split():
        model.graph.output.add(name=name)
    return model


@pytest.mark.parametrize("call", ["Share", "Share<along=1>", "Outer", "Outer<passed=1>", "Own"])
def test_the_default_attributes_of_a_function(runtime, tmp_path, call):
    head = '<domain: "own", opset_import: ["": 21, "own": 1]>'
    functions = (
        f"{head} Share <along: int = 0> (a) => (b) {{ b = Softmax<axis: int = @along>(a) }} "
        f"{head} Outer <passed> (a) => (b) {{ b = own.Share<along: int = @passed>(a) }} "
        f"{head} Own <passed: int = 1> (a) => (b) {{ b = own.Share<along: int = @passed>(a) }}"
    )
    model = parsed(f"(float[2,3,4] x) => (float[2,3,4] y) {{ y = own.{call}(x) }}", functions=functions)
    graphopt.convert(model, tmp_path / "m.mnn")
    x, axis = normal(2, 3, 4), int(call not in ("Share", "Outer"))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    assert relative_error(expected, run_on(runtime, tmp_path / "m.mnn", {"x": x})["y"]) < 1e-3


@pytest.mark.parametrize(
    "node",
    ["RandomNormalLike(x)", "RandomUniformLike(x)", "RandomNormal<shape=[2]>()", "Bernoulli(x)", "Multinomial(x)"],
)
def test_noise_is_refused(node):
    with pytest.raises(graphopt.UnsupportedError, match=r"'y'.*same numbers on every call"):
        graphopt.from_onnx(graph("float[2,3] x", f"y = {node}"))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("node", ["QLinearAdd(q, s, z, q, s, z, s)", "QLinearMul(q, s, z, q, s, z, s)"])
def test_a_result_without_a_zero_point_has_the_type_of_its_operands(reference, runtime, tmp_path, node, dtype):
    nodes = f"q = QuantizeLinear(x, s, z) r = com.microsoft.{node} y = DequantizeLinear(r, s, z)"
    model, sample = graph("float[3,8] x", nodes, s=np.float32(0.05), z=np.zeros((), dtype)), {"x": normal(3, 8)}
    graphopt.convert(model, tmp_path / "m.mnn")
    assert relative_error(reference(model, sample)["y"], run_on(runtime, tmp_path / "m.mnn", sample)["y"]) < 0.06


def ops_of(model):
    converted = graphopt.from_onnx(model)
    converted.optimize()
    return Counter(op.type.name for op in converted.net.oplists if op.type.name not in ("Input", "Const"))


ZERO, MASK = np.float32(0), np.float32([0, -np.inf, 0, -np.inf])
CONV = {"w": normal(4, 4, 1, 1)}
PICTURE = "float[1,4,4,4] x"
NOT_FINITE = {
    "log of zero": "r = Relu(c) t = Log(r) y = Relu(t)",
    "a mask": "t = Add(c, mask) y = Relu(t)",
    "a mask and a clip": "t = Add(c, mask) y = Clip(t, zero)",
    "a mask that is fed": "t = Add(c, m) y = Relu(t)",
    "a division by zero": "r = Relu(c) t = Div(minus, r) y = Relu(t)",
    "a masked pool": "t = Add(c, mask) y = MaxPool<kernel_shape=[2,1]>(t)",
    "a pool of the lowest float": "t = Where(keep, c, lowest) y = MaxPool<kernel_shape=[2,1]>(t)",
    "a global one": "t = Add(c, lowest) y = GlobalMaxPool(t)",
    **{f"{op} of NaN": f"t = Sqrt(c) y = {op}(t)" for op in ("Relu", "Sigmoid", "Exp", "Abs", "Sign", "HardSigmoid")},
    "the larger of NaN": "t = Log(c) y = Max(zero, t)",
    "NaN that is looked for": "t = Clip(n, zero) y = IsNaN(t)",
    "a row that is all masked": "t = Add(c, mask) s = Softmax<axis=2>(t) b = IsNaN(s) y = Where(b, zero, s)",
}


@pytest.mark.parametrize("name", NOT_FINITE)
def test_infinities_and_nan(agrees, name):
    constants = {"mask": MASK, "zero": ZERO, "keep": MASK == 0, "lowest": np.finfo("f4").min, "minus": ZERO - 1}
    model = graph(
        f"{PICTURE}, float[4] m, float[4] n", f"i = Identity(x) c = Conv(i, w) {NOT_FINITE[name]}", **CONV, **constants
    )
    agrees(model, {"x": normal(1, 4, 4, 4), "m": MASK, "n": np.float32([1, np.nan, -1, 0])})


def test_ordinary_layers_pay_nothing_for_that():
    norm = "m = ReduceMean(p) d = Sub(p, m) q = Mul(d, d) v = ReduceMean(q) e = Add(v, tiny) s = Sqrt(e) n = Div(d, s)"
    block = "c = Conv(x, w) r = Relu(c) k = Conv(r, w) a = Add(k, r) b = Relu(a) p = MaxPool<kernel_shape=[2,2]>(b)"
    ops = ops_of(graph(PICTURE, f"{block} {norm} y = Relu(n)", **CONV, tiny=np.float32(1e-5)))
    assert ops["Pooling"] == 1 and not ops["Select"] and ops["ReLU"] <= 1 and ops["BinaryOp"] <= 5


IDS = {"x": ints(1, 5000, 30000, -7, 2**31 - 1, -(2**31)), "z": ints(99991, 2**30, 3, -(2**29), 2**31 - 1, 12345)}
NUMBERS = {"prime": 1000003, "three": 3, "zero": 0, "one": 1, "axes": [0]}


@pytest.mark.parametrize("buckets", [7, 50021, 2**20, 10**8 + 7])
@pytest.mark.parametrize(
    "nodes",
    [
        "p = Mul(x, prime)",
        "p = Mul(x, three)",
        "p = Mul(x, z)",
        "p = Add(x, z)",
        "a = Mul(x, prime) b = Sub(z, a) c = Neg(b) p = Mul(c, three)",
    ],
)
def test_a_hash_is_exact(agrees, nodes, buckets):
    agrees(graph("int64[6] x, int64[6] z", f"{nodes} y = Mod(p, buckets)", **NUMBERS, buckets=buckets), IDS)


def test_a_hash_of_positions_and_a_product_as_a_float(agrees):
    positions = "s = Size(x) r = Range(zero, s, one) p = Mul(r, prime) y = Mod(p, buckets)"
    model = graph("int64[n] x", f"{positions} q = Mul(x, x) f = Cast<to=1>(q)", "y f", **NUMBERS, buckets=50021)
    agrees(model, {"x": np.arange(5000) * 40})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Mul(x, prime)",
        "p = Mul(x, prime) y = Div(p, three)",
        "p = Mul(x, prime) y = Less(p, z)",
        "p = Mul(x, prime) y = Cast<to=6>(p)",
        "p = Mul(x, prime) y = Mod<fmod=1>(p, three)",
        "p = Mul(x, prime) s = ReduceSum(p) y = Mod(s, three)",
        "p = Mul(x, z) y = BitwiseXor(p, z)",
        "p = ReduceProd(x) y = Mod(p, prime)",
        "y = Pow(x, three)",
        "p = Loop(prime, , x) <body = b (int64 i, bool c, int64[6] h) => (bool d, int64[6] n) "
        "{ d = Identity(c) n = Mul(h, three) }> y = Mod(p, prime)",
    ],
)
def test_other_integers_beyond_32_bits_are_refused(nodes):
    with pytest.raises(graphopt.UnsupportedError, match="'y': it needs integers beyond MNN's int32"):
        graphopt.from_onnx(graph("int64[6] x, int64[6] z", nodes, **NUMBERS))


def test_masks_lengths_and_indices_are_not(agrees):
    nodes = (
        "c = CumSum(z, zero) p = Mul(c, z) a = Add(p, one) y = Gather(t, a) "
        "short = Cast<to=6>(x) long = Cast<to=7>(short) h = Mul(long, hop) frames = Div(h, three) "
        "r = Mul(x, width) i = Add(r, z) u = Unsqueeze(i, axes) g = Gather(t, u)"
    )
    model = graph("int64[3] x, int64[3] z, float[n] t", nodes, "y frames g", **NUMBERS, hop=256, width=4096)
    agrees(model, {"x": ints(0, 1, 2), "z": ints(1, 1, 0), "t": normal(9000)})


def test_a_product_of_lengths_is_exact(agrees):
    nodes = "a = Size(x) b = Size(z) y = Mul(a, b) s = Shape(x) v = Mul(s, many)"
    agrees(graph("float[n] x, float[m] z", nodes, "y v", many=[4099, 5001]), {"x": normal(4097), "z": normal(4099)})


def test_positions_beyond_the_precision_of_floats(agrees):
    """Only the last rows come back, to keep it quick."""
    nodes = (
        "x = ConstantOfShape<value=int32[1] {0}>(size) a = ScatterND(x, at, new) b = ScatterElements(a, rows, more) "
        "y = Slice(b, last, end) g = GatherND(b, at) e = GatherElements(b, rows)"
    )
    constants = {"last": [-2], "end": [2**31], "new": np.int32([5, 6]), "more": np.int32([[7, 8]])}
    model = graph("int64[2] size, int64[2,2] at, int64[1,2] rows", nodes, "y g e", **constants)
    agrees(model, {"size": ints(4099, 4099), "at": np.array([[4097, 2], [-1, 3]]), "rows": np.array([[4097, 4097]])})


@pytest.mark.parametrize("to", [10, 16])
def test_a_round_trip_through_a_narrow_float_rounds(runtime, tmp_path, to):
    narrow = helper.tensor_dtype_to_np_dtype(to)
    with np.errstate(all="ignore"):
        every = np.arange(0, 2**16, 7, dtype="uint16").view(narrow).astype("f4")
        following = np.arange(1, 2**16, 7, dtype="uint16")[: every.size].view(narrow).astype("f4")
        halfway = every[: following.size] / 2 + following / 2
        powers = np.float32(2.0 ** np.arange(-30, 30))
        near = [np.nextafter(x, np.float32(way)) for x in (halfway, powers) for way in (-np.inf, np.inf)]
        x = np.concatenate([every, halfway, *near, np.float32([2049, 0.1, 65519, 65520, -7e4, np.inf, 0])])
        x = x[(x == 0) | ~(np.abs(x) < 1e-37)]  # processors differ on subnormal float32
        expected = x.astype(narrow).astype("f4")
    graphopt.convert(graph("float[n] x", f"h = Cast<to={to}>(x) i = Identity(h) y = Cast<to=1>(i)"), tmp_path / "m.mnn")
    np.testing.assert_array_equal(run_on(runtime, tmp_path / "m.mnn", {"x": x})["y"], expected)


def test_a_float16_model_does_not_round():
    nodes = "h = Cast<to=10>(x) i = Cast<to=10>(h) c = Conv(i, w) y = Cast<to=1>(c)"
    assert ops_of(graph(PICTURE, nodes, w=CONV["w"].astype("f2"))).keys() <= {"Convolution", "ConvertTensor"}


@pytest.mark.parametrize("threshold", ["", ", least"])
@pytest.mark.parametrize("count", ["300", "n"])
def test_of_boxes_with_equal_scores_the_first_wins(agrees, threshold, count):
    nodes = f"y = NonMaxSuppression(boxes, scores, most, overlap{threshold})"
    limits = {"most": [40], "overlap": np.float32([0.3]), "least": np.float32([0.2])}
    model = graph(f"float[2,{count},4] boxes, float[2,3,{count}] scores", nodes, **limits)
    boxes, scores = random.random((2, 300, 4), "f4"), normal(2, 3, 300)
    agrees(model, *({"boxes": boxes, "scores": each} for each in (scores.round(), scores.round(2), scores * 0)))


ON_NOTHING = [
    *(f"y = {op}<axis=0>(g)" for op in ("Softmax", "LogSoftmax")),
    *(f"y = Reduce{op}(g, first)" for op in ("Max", "Min", "Mean", "Sum", "L2")),
    "y = ReduceMax(g)",
    "y = LayerNormalization(g, row)",
    "y = Pad(g, pads, three)",
    "u = Unsqueeze(g, first) e = Unsqueeze(x, second) s = Add(u, e) c = Unsqueeze(row, second) y = MatMul(s, c)",
    "u = Transpose(g) s = Shape(g) y = Reshape<allowzero=1>(u, s)",
    "n = NonZero(keep) i = Transpose(n) y = ScatterND(x, i, g)",
    "b = Unsqueeze(g, first) q = ReduceMax(g, second) t = Transpose(q) s = Unsqueeze(t, first) "
    "y = NonMaxSuppression(b, s, second)",
]


@pytest.mark.parametrize("nodes", ON_NOTHING)
def test_a_selection_may_be_empty(agrees, nodes):
    constants = {"first": [0], "second": [1], "row": normal(4), "pads": [1, 0, 1, 0], "three": np.float32(3)}
    model = graph("float[n,4] x, bool[n] keep", f"g = Compress<axis=0>(x, keep) {nodes}", **constants)
    agrees(model, *({"x": normal(5, 4), "keep": np.arange(5) > skipped} for skipped in (1, 5, 2)))


def test_the_extremes_of_any_integers(agrees):
    edges = [0, 1, 2047, 2048, 2049, 2**22 - 1, 2**22, 2**22 + 2048, 2**31 - 2]
    x = random.choice(edges, (200, 3)) * random.choice([-1, 1], (200, 3)) + random.integers(-1, 2, (200, 3))
    nodes = "y = ReduceMax(x, a) z = ReduceMin<keepdims=0>(x, a) i = ArgMax<axis=1>(x)"
    agrees(graph("int64[n,3] x", nodes, "y z i", a=[1]), {"x": x})


@pytest.mark.parametrize("nodes", ["y = Mul(x, z)", "y = Mul(x, k)", "p = Mul(x, k) y = Add(p, z)"])
def test_a_product_of_int64_inputs_is_no_output(nodes):
    with pytest.raises(graphopt.UnsupportedError, match=r"the output 'y'.*int32") as caught:
        graphopt.from_onnx(graph("int64[3] x, int64[3] z", nodes, k=1000))
    assert "--outputs" not in str(caught.value)


@pytest.mark.parametrize(
    "nodes", ["y = Mul(x, two)", "c = Less(x, z) m = Cast<to=7>(c) y = Mul(x, m)", "p = Mul(x, z) y = Gather(rows, p)"]
)
def test_a_product_that_is_small_or_an_index_converts(agrees, nodes):
    model = graph("int64[3] x, int64[3] z", nodes, two=2, rows=normal(9, 2))
    agrees(model, {"x": ints(1, 2, 3), "z": ints(3, 4, 0)})
