"""Small graphs that a plain lowering gets wrong on the runtime, and that verification once misjudged."""

import numpy as np
import pytest
from onnx import TensorProto

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.devices.forms import FORMS
from tests.frontends.onnx.models import ints, normal, parsed
from tests.support.mnn import mnnconvert, relative_error
from tests.support.nets import Builder

TRAPS = {
    "a short softmax axis": (
        "float[1,2,64] x",
        "y = Softmax<axis=1>(x)",
        {},
        np.float32([[[90], [100]]]).repeat(64, 2),
    ),
    "very low logits": ("float[1,2,64] x", "y = Softmax<axis=1>(x)", {}, normal(1, 2, 64) - 200),
    "a source half way": (
        "float[1,1,1,20] x",
        "y = Resize(x, , , size)",
        {"size": ints(1, 1, 1, 26)},
        normal(1, 1, 1, 20),
    ),
    "a summed axis of 1": (
        "float[1,8,3] x",
        'y = Einsum<equation="bij,bik->bkj">(x, z)',
        {"z": normal(1, 1, 2)},
        normal(1, 8, 3),
    ),
    "a norm that is widened": (
        "float[3,1] x",
        "q = Mul(x, x) m = ReduceMean(q, last) a = Add(m, e) r = Sqrt(a) n = Div(x, r) y = Mul(n, gamma)",
        {"last": ints(-1), "e": np.array(1e-5, "f4"), "gamma": normal(2)},
        normal(3, 1),
    ),
    "nothing selected": (
        "float[20] x",
        "k = Greater(x, far) i = NonZero(k) j = Transpose(i) y = GatherND(x, j)",
        {"far": np.array(100, "f4")},
        normal(20),
    ),
    "as many items as channels": (
        "float[4,4,6] x",
        "c = Conv(x, w) y = Transpose<perm=[2,1,0]>(c)",
        {"w": normal(4, 4, 1)},
        normal(4, 4, 6),
    ),
    "the same on the way in": (
        "float[6,4,4] x",
        "c = Transpose<perm=[2,1,0]>(x) y = Conv(c, w)",
        {"w": normal(4, 4, 1)},
        normal(6, 4, 4),
    ),
    "a crop beyond the kernel": (
        "float[1,5,4,12] x",
        "y = ConvTranspose<group=5, pads=[0,2,0,2]>(x, w)",
        {"w": normal(5, 1, 2, 1)},
        normal(1, 5, 4, 12),
    ),
    "an input of which only the shape is read": (
        "float[1,16] x",
        "s = Shape(x) y = Expand(z, s)",
        {"z": normal(1, 1)},
        normal(1, 16),
    ),
}


@pytest.mark.parametrize("name", TRAPS)
@pytest.mark.parametrize("optimize", [False, True])
def test_conversions(name, optimize, reference, run, tmp_path):
    port, nodes, constants, x = TRAPS[name]
    model = parsed(f"({port}) => (y) {{ {nodes} }}", **constants)
    graphopt.convert(model, tmp_path / "m.mnn", optimize=optimize)
    for api in ["module"] if "NonZero" in nodes else ["module", "session"]:
        np.testing.assert_allclose(
            run(tmp_path / "m.mnn", {"x": x}, api)["y"], reference(model, {"x": x})["y"], 1e-3, 1e-5, strict=True
        )


@pytest.mark.parametrize(
    "nodes", ["t = Neg(x) y = MaxPool<kernel_shape=[3], pads=[1,1]>(t)", "t = Tanh(x) y = Conv(t, w)"]
)
def test_a_tensor_that_shrinks_to_one_element(nodes, agrees):
    for _ in range(2):
        agrees(
            parsed(f"(float[1,1,n] x) => (y) {{ {nodes} }}", w=normal(1, 1, 1)),
            *({"x": normal(1, 1, n)} for n in (5, 1)),
        )


def test_weights_that_onnx_load_has_touched():
    model = parsed("(float[1,3,16,16] x) => (y) { y = Conv(x, w) }", w=normal(64, 3, 7, 7))
    model.graph.initializer[0].data_location = TensorProto.DEFAULT
    assert graphopt.from_onnx(model.SerializeToString()).inspect().inline_bytes > 64 * 147 * 4


def test_a_backward_slice_in_a_batch_is_found_and_mended(run, tmp_path):
    b = Builder()
    packed = b.conv(b.input(2, 6, 7, 64), 6, 2, 1, name="first")
    bounds = [b.const([number]) for number in (-1, 1 - 2**31, 3, -1)]
    b.conv(b.op(OpType.StridedSlice, [packed, *bounds], t.StridedSliceParam(fromType=1)), 2, 7, 1, name="y")
    path = b.write(tmp_path / "m.mnn")
    assert "copy" in {finding.code for finding in graphopt.check(path).findings}
    graphopt.optimize(path, tmp_path / "mended.mnn")
    assert "copy" not in {finding.code for finding in graphopt.check(tmp_path / "mended.mnn").findings}
    expected, weights = b.sample["x"], graphopt.load(path).weights
    for layer in ("first", "y"):
        expected = (
            np.einsum("oi,nihw->nohw", weights[f"{layer}.weight"][..., 0, 0], expected)
            + weights[f"{layer}.bias"][:, None, None]
        )
    assert relative_error(expected[..., ::-1], run(tmp_path / "mended.mnn", b.sample)["y"]) < 1e-5


def test_a_resize_of_one_axis_is_found_and_mended(run, tmp_path):
    b = Builder()
    main = t.Interp(resizeType=2, ctm=t.CoordinateTransformationMode.HalfPixels)
    b.op(OpType.Interp, [b.input(1, 4, 2, value=np.float32([[[0, 4]] * 4])), b.const([1.0, 1.0, 2.0])], main, name="y")
    path, mended = b.write(tmp_path / "m.mnn"), tmp_path / "mended.mnn"
    graphopt.optimize(path, mended)
    assert ["resize" in {found.code for found in graphopt.check(each).findings} for each in (path, mended)] == [1, 0]
    assert run(mended, b.sample)["y"].tolist() == [[[0, 1, 3, 4]] * 4]


def test_mnnconverts_loops_are_warned_of(tmp_path):
    (tmp_path / "m.onnx").write_bytes(FORMS["loop"][0].SerializeToString())
    mnnconvert(tmp_path / "m.onnx", "--MNNModel", tmp_path / "m.mnn")
    assert any("iteration number" in finding.message for finding in graphopt.check(tmp_path / "m.mnn").findings)


def test_a_pool_without_strides_is_an_error(tmp_path):
    b = Builder()
    b.op(OpType.Pooling, [b.input(1, 4, 4, 4)], t.Pool(kernelX=2, kernelY=2))
    assert not graphopt.check(b.write(tmp_path / "m.mnn")).ok


def test_a_short_softmax_axis_in_another_file_is_warned_of(tmp_path):
    b = Builder()
    b.op(OpType.Softmax, [b.input(1, 2, 64, layout=Layout.NCHW)], t.Axis(axis=1))
    assert "softmax" in {finding.code for finding in graphopt.check(b.write(tmp_path / "m.mnn")).findings}


def verdict(tmp_path, model, other=None, **settings):
    graphopt.convert(other or model, tmp_path / "m.mnn")
    return graphopt.verify(model.SerializeToString(), tmp_path / "m.mnn", graphopt.Verify(**settings))


def test_a_sigmoid_near_zero_passes_but_other_small_outputs_must_agree(tmp_path):
    def model(nodes, shift):
        return parsed(f"(float[1,256] x) => (y) {{ t = Add(x, b) {nodes} }}", b=np.array(shift, "f4"))

    report = verdict(tmp_path, model("y = Sigmoid(t)", -14))
    assert report.ok and report.outputs[0].worst_relative_l2 > report.tolerance and "near zero" in report.notes[0]
    assert not verdict(tmp_path, model("y = Sigmoid(t)", -10), model("y = Sigmoid(t)", -10.1)).ok
    assert not verdict(tmp_path, model("y = Exp(t)", -24), model("y = Exp(t)", -24.1)).ok


def detector(jitter, boxes):
    graph = """(float[1,4000] x) => (scores, labels, chosen) {
        t = Add(x, jitter) scores, labels = TopK(t, k) chosen = Gather(boxes, labels) }"""
    return parsed(graph, jitter=(jitter + 9).astype("float32"), boxes=boxes, k=ints(500))


def test_near_ties_may_come_in_any_order_but_nothing_else_may(tmp_path):
    boxes, noise = normal(4000, 4), normal(1, 4000)
    exact = detector(0 * noise, boxes)
    report = verdict(tmp_path, exact, detector(noise / 2000, boxes))
    assert report.ok and "only the order" in report.notes[0]
    assert all(output.top1_agreement is None for output in report.outputs[1:])
    assert not verdict(tmp_path, exact, detector(noise / 2000, np.roll(boxes, 1, 0))).ok
    assert not verdict(tmp_path, exact, detector(noise / 50, boxes)).ok


def test_a_float16_model_is_allowed_onnxruntimes_rounding(tmp_path):
    nodes = " ".join(f"m{n} = MatMul(t{n}, w) t{n + 1} = Sin(m{n})" for n in range(12))
    model = parsed(f"(float16[4,64] t0) => (t12) {{ {nodes} }}", w=(normal(64, 64) / 5).astype("float16"))
    report = verdict(tmp_path, model)
    assert report.ok and report.tolerance == 0.05


@pytest.mark.parametrize(
    ("declared", "given", "words"),
    [("1,3,h,w", (1, 8, 8, 3), "looks like NHWC"), ("1,8,8,3", (1, 3, 8, 8), "looks like NCHW")],
)
def test_a_sample_in_the_other_layout(declared, given, words, tmp_path):
    with pytest.raises(graphopt.OptionError, match=words):
        verdict(tmp_path, parsed(f"(float[{declared}] x) => (y) {{ y = Relu(x) }}"), inputs={"x": normal(*given)})


@pytest.mark.parametrize(
    ("name", "nodes", "are_classes"),
    [
        ("y", "MatMul(x, w)", True),
        ("y", "Softmax(x)", True),
        ("logits", "Neg(x)", True),
        ("boxes", "MatMul(x, w)", False),
        ("hidden", "MatMul(x, w)", False),
        ("y", "Tanh(x)", False),
        ("scores", "Sigmoid(x)", False),
    ],
)
def test_only_class_scores_get_top_1_and_kl(name, nodes, are_classes, tmp_path):
    (output,) = verdict(tmp_path, parsed(f"(float[2,9] x) => ({name}) {{ {name} = {nodes} }}", w=normal(9, 9))).outputs
    assert (output.top1_agreement is not None) == (output.kl_divergence is not None) == are_classes
