"""Loops, detectors, signals, volumes, older opsets and onnxruntime's own ops. onnxruntime is the reference."""

import itertools

import numpy as np
import pytest
from onnx import helper

import graphopt
from tests.frontends.onnx.models import ints, normal, one_node, parsed, random


def floats(*values):
    return np.array(values, "float32")


def test_a_loop_that_stacks_grows_and_may_not_run(agrees):
    graph = """(float[n,3] x, int64 count, bool go) => (total, grown, rows) {
        total, grown, rows = Loop(count, go, x, x) <body = b (int64 i, bool c, float[n,3] sum, float[m,3] all)
            => (bool more, float[] next, float[] longer, float[] row) {
            step = Cast<to=1>(i) mixed = MatMul(x, w) scaled = Mul(mixed, step) next = Add(sum, scaled)
            longer = Concat<axis=0>(all, next) row = ReduceMax<keepdims=0>(longer, first) more = Less(i, three) }> }"""
    model = parsed(graph, w=normal(3, 3), three=np.array(3), first=ints(0))
    cases = (2, 9, True), (1, 2, True), (4, 1, True), (2, 0, True), (2, 5, False), (3, 3, True)
    samples = [{"x": normal(n, 3), "count": np.array(count), "go": np.array(go)} for n, count, go in cases]
    for _ in range(2):
        agrees(model, *samples)


def test_loops_nest(agrees):
    graph = """(float[n] x) => (y) {
    y = Loop(three, , x) <body = a (int64 i, bool c, float[n] p) => (bool d, float[] q) {
        d = Identity(c)
        q = Loop(i, , p) <body = b (int64 j, bool e, float[n] r) => (bool f, float[] s) {
            f = Identity(e) s = Add(r, x) }>
    }> }"""
    agrees(parsed(graph, three=np.array(3)), {"x": normal(4)}, {"x": normal(1)})


@pytest.mark.parametrize("backwards", [0, 1])
def test_scans(agrees, backwards):
    graph = f"""(float[2,n,4] x, float[n,4] z) => (last, all) {{
        last, all = Scan<num_scan_inputs=2, scan_input_axes=[1,0], scan_input_directions=[{backwards},0],
                         scan_output_axes=[-1], scan_output_directions=[{backwards}],
            body = b (float[2,4] h, float[2,4] a, float[4] c) => (float[2,4] next, float[2,4] out) {{
                m = MatMul(h, w) s = Sum(m, a, c) next = Sigmoid(s) out = Neg(next) }}>(start, x, z) }}"""
    model = parsed(graph, w=normal(4, 4), start=normal(2, 4))
    agrees(model, *({"x": normal(2, n, 4), "z": normal(n, 4)} for n in (5, 1, 3)))


def detections(count, best=1.0):
    boxes = np.concatenate(
        [corner := random.uniform(0, 9, (2, count, 2)), corner + random.uniform(1, 6, corner.shape)], 2
    )
    return {"boxes": boxes.astype("float32"), "scores": random.uniform(0, best, (2, 3, count)).astype("float32")}


@pytest.mark.parametrize("centers", [0, 1])
def test_suppression_and_what_is_gathered_by_it(agrees, centers):
    graph = f"""(float[2,n,4] boxes, float[2,3,n] scores) => (kept, chosen, confidence, labels) {{
        kept = NonMaxSuppression<center_point_box={centers}>(boxes, scores, most, overlap, least)
        where = Gather<axis=1>(kept, columns) chosen = GatherND(boxes, where) confidence = GatherND(scores, kept)
        label = Slice(kept, one, two, one) flat = Squeeze(label, one) labels = Cast<to=1>(flat) }}"""
    limits = {"most": ints(2**63 - 1), "overlap": floats(0.3), "least": floats(0.4)}
    model = parsed(graph, columns=ints(0, 2), one=ints(1), two=ints(2), **limits)
    for _ in range(2):
        agrees(model, detections(30), detections(5, best=0.1), detections(1), detections(12))


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 1), ("max", 2)])
@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
def test_regions(op, mode, ratio, coordinates):
    boxes = floats([1, 2, 9, 7], [-3, 0, 30, 12], [4, 4, 4, 8], [0.5, 1.5, 2, 2.25])
    samples = [{"x": normal(2, 5, 6, 7), "boxes": boxes[:n], "items": ints(1, 0, 1, 0)[:n]} for n in (4, 1)]
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    op(
        "RoiAlign",
        ["x", "boxes", "items"],
        *samples,
        mode=mode,
        sampling_ratio=ratio,
        coordinate_transformation_mode=coordinates,
        **sizes,
    )


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_volumes(op, name, groups):
    for options in (
        {},
        {"pads": [1, 0, 1, 2, 1, 0], "strides": [2, 1, 2]},
        {"dilations": [2, 1, 1]},
        {"auto_pad": "SAME_UPPER"},
    ):
        samples = normal(2, 4, 5, 4, 6), normal(1, 4, 6, 3, 4)
        op(name, ["x", normal(4, 4 // groups, 3, 2, 3) / 4, normal(4)], *samples, group=groups, **options)


def test_columns_to_image(op):
    samples = [{"x": normal(2, 12, 15), "size": ints(6, 7)}, {"x": normal(1, 12, 6), "size": ints(4, 5)}]
    op("Col2Im", ["x", "size", ints(2, 3)], *samples, strides=[2, 1], pads=[1, 1, 0, 1], dilations=[1, 2])


@pytest.mark.parametrize(("parts", "options"), [(1, {}), (1, {"onesided": 1}), (2, {}), (2, {"inverse": 1})])
@pytest.mark.parametrize("size", [None, np.array(8)])
def test_transforms(op, parts, options, size):
    op("DFT", ["x", size, np.array(1)], normal(2, 12, 3, parts), normal(1, 5, 3, parts), **options)


@pytest.mark.parametrize("size", [20, 256])
def test_short_time_transforms(agrees, size):
    window, samples = (
        np.hanning(size).astype("float32"),
        [{"x": normal(n, length, 1) / 9} for n, length in ((2, 700), (1, size))],
    )
    agrees(one_node("STFT", ["x", np.array(size // 4), window, np.array(size)], samples), *samples)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_every_way_to_sample_a_grid(op, mode, padding):
    for corners, rank in itertools.product((0, 1), (2,) if mode == "cubic" else (2, 3)):
        samples = [
            {"x": normal(n, 3, *sizes[:rank]), "grid": normal(n, *[3] * rank, rank)}
            for n, *sizes in ((2, 5, 4, 3), (1, 2, 6, 2))
        ]
        op("GridSample", ["x", "grid"], *samples, mode=mode, padding_mode=padding, align_corners=corners)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resizing_that_keeps_the_aspect(op, policy):
    samples = normal(1, 2, 6, 10), normal(1, 2, 7, 3)
    op("Resize", ["x", None, None, ints(8, 9)], *samples, axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)


VARIANTS = [
    (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Softsign", "Relu", "Sigmoid", "LeakyRelu", "Tanh"],
            "activation_alpha": [0.3, 0.2],
            "activation_beta": [0.4],
        },
    ),
    ("LSTM", {"clip": 0.5}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {}),
    ("GRU", {"activations": ["Sigmoid", "Relu"] * 2}),
    ("GRU", {"clip": 0.7, "linear_before_reset": 1}),
    ("RNN", {"activations": ["Relu", "Elu"], "activation_alpha": [0.5]}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_recurrent_layers_that_mnn_lacks(op, name, options):
    rows = 3 * {"LSTM": 4, "GRU": 3, "RNN": 1}[name]
    operands = ["x", normal(2, rows, 4), normal(2, rows, 3) / 2, normal(2, 2 * rows), "lengths", None]
    operands += [None, normal(2, 9)] * (name == "LSTM")
    samples = [
        {"x": normal(max(lengths), len(lengths), 4), "lengths": np.int32(lengths)} for lengths in ([5, 2, 4], [1])
    ]
    op(name, operands, *samples, outputs=2 + (name == "LSTM"), hidden_size=3, direction="bidirectional", **options)


OLD_NODES = [
    (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [floats(1, 1, 2, 3)], {"mode": "linear"}),
    (10, "Resize", [floats(1, 1, 0.6, 2)], {}),
    (10, "Resize", [floats(1, 1, 0.5, 1.5)], {"mode": "linear"}),
    (7, "Clip", [], {"min": -0.5}),
    (7, "Pad", [], {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "value": 2.0}),
    (9, "Slice", [], {"starts": [1, -3], "ends": [2**63 - 1, -1], "axes": [2, 3]}),
    (9, "TopK", [], {"k": 2, "outputs": 2}),
    (9, "Scatter", [np.ones((1, 1, 1, 2), "int64"), normal(1, 1, 1, 2)], {"axis": 1}),
    (7, "BatchNormalization", [np.exp(normal(2))] * 4, {"spatial": 1}),
    (8, "Softmax", [], {}),
]


@pytest.mark.parametrize(("opset", "name", "operands", "options"), OLD_NODES)
def test_older_opsets(op, opset, name, operands, options):
    op(name, ["x", *operands], normal(2, 2, 5, 6), normal(1, 2, 8, 4), opset=opset, **options)


def test_pixels_may_be_rearranged_before_their_cast(agrees):
    graph = """(uint8[1,h,w,4] x) => (y) {
        c = Gather<axis=3>(x, bgr) t = Transpose<perm=[0,3,1,2]>(c) s = Slice(t, one, far, two) y = Cast<to=1>(s) }"""
    model = parsed(graph, bgr=ints(2, 1, 0), one=ints(1), two=ints(2), far=ints(99))
    agrees(model, *({"x": random.integers(0, 256, (1, *size, 4), "uint8")} for size in ((3, 5), (2, 1))))


def tokens(**widths):
    return [{name: normal(batch, size, width) for name, width in widths.items()} for batch, size in ((2, 5), (1, 1))]


def with_mask(samples, make):
    return [sample | {"mask": np.int32(make(*sample["x"].shape[:2]))} for sample in samples]


def by_key(batch, size):
    return np.arange(size) < np.array([[3], [5]])[:batch]


PICTURES = [{"x": normal(2, 4, 5, 5)}, {"x": normal(1, 4, 3, 4)}]
QKV = ["x", normal(8, 24) / 3, normal(24)]
IDS = [
    {"x": random.integers(0, 9, (batch, size), "int32"), "kinds": np.ones((batch, size), "int32")}
    for batch, size in ((2, 5), (1, 1))
]
FUSED = [
    (
        "FusedConv",
        ["x", normal(4, 4, 3, 3) / 6, normal(4)],
        PICTURES,
        {"activation": "Clip", "activation_params": [0.0, 0.5]},
    ),
    (
        "FusedConv",
        ["x", normal(4, 4, 1, 1), None, "x"],
        PICTURES,
        {"activation": "HardSigmoid", "activation_params": [0.2, 0.4]},
    ),
    (
        "FusedGemm",
        ["x", normal(4, 3), normal(3)],
        [{"x": normal(2, 4)}],
        {"activation": "LeakyRelu", "activation_alpha": 0.3},
    ),
    ("FusedMatMul", ["x", "z"], tokens(x=4, z=4), {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", ["x", normal(2, 5, 3)], [{"x": normal(5, 2, 4)}], {"transBatchA": 1, "transA": 1}),
    ("Gelu", ["x"], tokens(x=200), {}),
    ("BiasGelu", ["x", normal(8)], tokens(x=8), {}),
    ("FastGelu", ["x", normal(8) / 9], [{"x": normal(2, 3, 8) / 2}], {}),
    ("QuickGelu", ["x"], tokens(x=8), {"alpha": 1.5}),
    ("SkipLayerNormalization", ["x", "z", *normal(3, 8)], tokens(x=8, z=8), {"epsilon": 1e-3}),
    ("SkipSimplifiedLayerNormalization", ["x", "z", normal(8)], tokens(x=8, z=8), {"epsilon": 1e-3}),
    (
        "EmbedLayerNormalization",
        ["x", "kinds", normal(9, 8), normal(6, 8), normal(2, 8), *normal(2, 8), "mask"],
        with_mask(IDS, by_key),
        {"outputs": 2},
    ),
    ("Attention", [*QKV, "mask"], with_mask(tokens(x=8), by_key), {"num_heads": 2}),
    (
        "Attention",
        [*QKV, "mask"],
        with_mask(tokens(x=8), lambda n, size: [size - size // 2, size][:n]),
        {"num_heads": 4, "scale": 0.3},
    ),
    ("Attention", [*QKV, "mask"], [{"x": normal(2, 5, 8), "mask": np.int32([5, 4, 1, 2])}], {"num_heads": 2}),
    (
        "Attention",
        [*QKV, None, "past"],
        [{"x": normal(2, 3, 8), "past": normal(2, 2, 2, 4, 4)}],
        {"num_heads": 2, "unidirectional": 1, "outputs": 2},
    ),
    (
        "Attention",
        [*QKV, None, None, normal(1, 2, 3, 3)],
        [{"x": normal(2, 3, 8)}],
        {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 16]},
    ),
    (
        "MultiHeadAttention",
        ["x", "k", "v", normal(20), "mask"],
        with_mask(tokens(x=8, k=8, v=4), by_key),
        {"num_heads": 2},
    ),
    ("MultiHeadAttention", ["x", "k", "k"], [{"x": normal(2, 3, 8), "k": normal(2, 2, 6, 4)}], {"num_heads": 2}),
    (
        "MultiHeadAttention",
        ["x", "x", "x", None, None, None, "k", "k"],
        [{"x": normal(2, 3, 8), "k": normal(2, 2, 6, 4)}],
        {"num_heads": 2, "unidirectional": 1, "outputs": 3},
    ),
]


@pytest.mark.parametrize(("name", "operands", "samples", "options"), FUSED, ids=[case[0] for case in FUSED])
def test_onnxruntimes_own_ops(agrees, name, operands, samples, options):
    for some in (samples[:1], samples):
        model = one_node(name, operands, some, domain="com.microsoft", **options)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        agrees(model, *some)


@pytest.mark.parametrize("name", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_norms_that_it_adds_to_onnxs_own_domain(op, name):
    op(name, ["x", normal(8)], *tokens(x=8), opset=13, epsilon=1e-3)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal", "BitwiseXor"])
def test_arithmetic_on_bytes_wraps_around(name, dtype, agrees):
    model = parsed(f"({dtype}[256,1] x) => (y) {{ y = {name}(x, z) }}", z=np.arange(1, 250, 7).astype(dtype))
    agrees(model, {"x": np.arange(256).astype(dtype)[:, None]})


def test_a_dilated_window_of_minus_infinity_names_its_first_pixel(run, tmp_path):
    nodes = "y, at = MaxPool<kernel_shape=[3], dilations=[2], pads=[1,1]>(x)"
    graphopt.convert(parsed(f"(float[1,1,6] x) => (y, at) {{ {nodes} }}"), tmp_path / "m.mnn")
    found = run(tmp_path / "m.mnn", {"x": np.full((1, 1, 6), -np.inf, "float32")})
    assert found["at"].ravel().tolist() == [1, 0, 1, 2]


APPENDING = """(float[n] x, int64 count) => (y) {
    kept = Loop<body = g (int64 i, bool go, float[k] list) => (bool on, float[m] more) {
        on = Identity(go) item = Gather(x, i) is_kept = Greater(item, zero) row = Reshape(item, one)
        more = If(is_kept) <then_branch = a () => (float[j] longer) { longer = Concat<axis=0>(ORDER) },
            else_branch = b () => (float[j] same) { same = Identity(list) }> }>(count, yes, nothing)
    y = Concat<axis=0>(kept, x) }"""


def appending(order):
    constants = {"zero": np.float32(0), "one": np.int64([1]), "yes": np.array(True), "nothing": np.float32([])}
    return parsed(APPENDING.replace("ORDER", order), **constants)


def test_a_loop_appends_to_a_list_that_starts_empty(agrees):
    rows = [-1, 2, -3, 4, 5], [-1, -2], [3]
    agrees(appending("list, row"), *({"x": np.float32(row), "count": np.array(len(row))} for row in rows))


@pytest.mark.parametrize("order", ["row, list", "list, list, row"])
def test_other_uses_of_such_a_list_are_refused(order, tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match="empty"):
        graphopt.convert(appending(order), tmp_path / "m.mnn")
