"""What someone who comes from MNNConvert looks for: sizes, metadata, names, and a way past a refusal."""

import json
import shlex

import numpy as np
import onnx
import pytest

import graphopt
from tests.frontends.onnx.models import normal, parsed
from tests.support.mnn import relative_error
from tests.support.places import FIXTURES


def written(model, tmp_path, **options):
    """Its size beside the ONNX file's."""
    report = graphopt.convert(model.SerializeToString(), tmp_path / "m.mnn", **options)
    return (report.after.model_bytes + report.after.weight_bytes) / report.before.model_bytes


@pytest.mark.parametrize("external", [False, True])
def test_a_weight_with_many_uses_is_stored_once(external, tmp_path):
    nodes = " ".join(f"m{n} = MatMul(t{n}, w) t{n + 1} = Sin(m{n})" for n in range(6))
    model = parsed(f"(int64[n] ids) => (t6) {{ t0 = Gather(w, ids) {nodes} }}", w=(w := normal(400, 400) / 20) + w.T)
    assert written(model, tmp_path, external=external, verify=True) < 1.05


def test_a_model_that_is_trained_keeps_its_copies(tmp_path):
    model = graphopt.from_onnx(parsed("(float[1,64] x) => (y) { m = MatMul(x, w) y = MatMul(m, w) }", w=normal(64, 64)))
    once = model.save(tmp_path / "a.mnn").after.model_bytes
    model.net.usage = type(model.net.usage).TRAIN
    assert model.save(tmp_path / "b.mnn").after.model_bytes - once >= 64 * 64 * 4


def test_float16_stays_float16_and_a_mask_stays_bytes(tmp_path):
    graph = """(int64[1,n] ids) => (y) { e = Gather(table, ids) m = MatMul(e, w) t = Transpose<perm=[0,2,1]>(m)
        c = Conv(t, kernel) kept = Gather(mask, ids) k = Transpose<perm=[0,2,1]>(kept) y = Where(k, c, t) }"""
    shapes = {"table": (600, 128), "w": (128, 128), "kernel": (128, 128, 1)}
    halves = {name: (normal(*shape) / 9).astype("float16") for name, shape in shapes.items()}
    assert written(parsed(graph, mask=normal(600, 128) > 0, **halves), tmp_path, verify=True) < 1.05


def test_a_computed_depthwise_kernel_is_one_op(agrees):
    model = parsed("(float[1,12,n,n] x, float[12,1,4,4] w) => (y) { y = Conv<group=12>(x, w) }")
    assert graphopt.from_onnx(model).inspect().op_counts == {"Input": 2, "ConvertTensor": 2, "ConvolutionDepthwise": 1}
    agrees(model, *({"x": normal(1, 12, n, n), "w": normal(12, 1, 4, 4)} for n in (9, 4)))


@pytest.mark.parametrize(("approximate", "limit"), [(False, 2e-5), (True, 5e-4)])
def test_gelu_avoids_the_slow_op(approximate, limit, reference, run, tmp_path):
    model = parsed("(float[4000] x) => (y) { y = Gelu(x) }")
    report = graphopt.convert(model, tmp_path / "m.mnn", approximate=approximate).optimize
    assert report.changes["speed-up-gelu"] == 1 and report.lossy == approximate
    sample = {"x": np.concatenate([np.linspace(-9, 9, 3996), [-1e3, -50, 50, 1e3]], dtype="float32")}
    np.testing.assert_allclose(run(tmp_path / "m.mnn", sample)["y"], reference(model, sample)["y"], 1e-6, limit)


@pytest.mark.parametrize("width", [16, 128])
def test_gelu_stays_packed_between_two_layers(width, agrees, tmp_path):
    gelu = "s = Div(h, root) e = Erf(s) p = Add(e, one) m = Mul(h, p) g = Mul(m, half)"
    constants = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    graph = f"(float[1,T,8] x) => (y) {{ h = MatMul(x, up) {gelu} y = MatMul(g, down) }}"
    model = parsed(graph, up=normal(8, width), down=normal(width, 8), **constants)
    assert graphopt.convert(model, tmp_path / "m.mnn").optimize.op_counts_after["ConvertTensor"] == 2
    ops = graphopt.load(tmp_path / "m.mnn").net.oplists
    assert [op.main.opType.name for op in ops if op.type.name == "UnaryOp"] == ["SIGMOID"]
    agrees(model, {"x": normal(1, 9, 8)})


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
@pytest.mark.parametrize(("bits", "share", "limit"), [(8, 0.32, 0.01), (4, 0.22, 0.15)])
def test_bits_reach_recurrent_weights_and_can_be_undone(op, gates, bits, share, limit, reference, run, tmp_path):
    graph = f'(float[n,1,128] x) => (y) {{ y = {op}<hidden_size=128, direction="bidirectional">(x, w, r) }}'
    model, sample = (
        parsed(graph, w=normal(2, gates * 128, 128) / 16, r=normal(2, gates * 128, 128) / 16),
        {"x": normal(6, 1, 128)},
    )
    assert written(model, tmp_path, bits=bits, plain=True) < share
    small = run(tmp_path / "m.mnn", sample)["y"]
    assert relative_error(reference(model, sample)["y"], small) < limit
    graphopt.optimize(tmp_path / "m.mnn", tmp_path / "again.mnn")
    report = graphopt.quantize(tmp_path / "again.mnn", tmp_path / "floats.mnn", 32).quantize
    assert {(layer.kind, layer.encoding_before) for layer in report.layers} == {("Recurrent", f"int{bits}")}
    assert relative_error(small, run(tmp_path / "floats.mnn", sample, "session")["y"]) < 1e-5
    assert (
        graphopt.inspect(tmp_path / "floats.mnn").ops
        == graphopt.convert(model, tmp_path / "plain.mnn").optimize.ops_after
    )


def test_metadata(cli, tmp_path):
    model = parsed("(float[1,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.helper.set_model_props(model, {"sample_rate": "16000", "voice": "old"})
    onnx.save(model, tmp_path / "m.onnx")
    flags = "--biz-code", "speech", "--metadata", "voice=a=b 声", "--external", "--verify"
    assert cli("convert", tmp_path / "m.onnx", "-o", tmp_path / "m.mnn", *flags).exit_code == 0
    graphopt.inline(tmp_path / "m.mnn")
    report = graphopt.inspect(tmp_path / "m.mnn")
    assert (report.biz_code, report.mnn_version) == ("speech", "3.6.1")
    assert report.metadata == {"sample_rate": "16000", "voice": "a=b 声"}
    for bad in ("novalue", "=x", "graphopt.weights=x"):
        assert cli("convert", tmp_path / "m.onnx", "-o", tmp_path / "bad.mnn", "--metadata", bad).exit_code == 2


def test_the_layers_of_a_dynamo_export_are_named_after_their_modules(tmp_path):
    model = parsed(
        "(float[1,64] x) => (linear_1) { linear = MatMul(x, val_0) linear_1 = MatMul(linear, val_1) }",
        val_0=normal(64, 64),
        val_1=normal(64, 64),
    )
    for node, module in zip(model.graph.node, ("encoder.fc", "head"), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", module, node.output[0]]))
    report = graphopt.convert(model, tmp_path / "m.mnn", optimize=False, bits=8, plain=True, skip=["head"]).quantize
    assert [layer.name for layer in report.layers] == ["encoder.fc"]


@pytest.fixture
def with_a_bad_tail(tmp_path):
    tail = " ".join(f"d{n} = Det(features)" for n in range(300))
    graph = f"""(float[2,4,4] x, float[1] late) => (y, side) {{ features = Relu(x) side = Neg(x) {tail}
        sum = Sum({", ".join(f"d{n}" for n in range(300))}) y = own.Mystery(sum, late) }}"""
    onnx.save(parsed(graph), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_a_refusal_is_short_and_its_advice_works(with_a_bad_tail, cli, tmp_path):
    message = cli("convert", with_a_bad_tail, "-o", tmp_path / "m.mnn").stderr
    assert "Det 'd0' and 299 more: the op is not supported" in message and len(message) < 500
    advice = shlex.split(message[message.index("--outputs") :])
    assert cli("convert", with_a_bad_tail, *advice, "-o", tmp_path / "m.mnn", "--verify").exit_code == 0
    report = graphopt.inspect(tmp_path / "m.mnn")
    assert (report.outputs, [port.name for port in report.inputs]) == (["side", "features"], ["x"])
    assert (
        "nearest names are 'features'"
        in cli("convert", with_a_bad_tail, "-o", tmp_path / "m.mnn", "--outputs", "feature").stderr
    )


def test_inspect_says_whether_a_model_converts(with_a_bad_tail, cli):
    report = json.loads(cli("inspect", with_a_bad_tail, "--json").stdout)
    assert report["op_counts"]["Det"] == 300 and not report["onnx"]["converts"] and len(report["onnx"]["refusals"]) == 2
    assert "It converts" in cli("inspect", FIXTURES / "digits.onnx").stdout
    report = graphopt.inspect(FIXTURES / "digits.onnx")
    assert report.onnx.converts and 0.9 < report.inline_bytes / report.model_bytes < 1
