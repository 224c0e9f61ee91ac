import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphopt
from graphopt.storage import transposed as transposing
from graphopt.storage.payload import FileRange
from graphopt.storage.source import SourceFile
from tests.frontends.onnx.models import ints, normal, parsed, random
from tests.support.devices import faults
from tests.support.mnn import relative_error
from tests.support.places import FIXTURES, listing, posix_only, weights_of

FIXTURE_SAMPLES = {
    "digits": [{"image": normal(batch, 1, 8, 8)} for batch in (1, 5)],
    "transformer": [{"ids": random.integers(0, 10, shape).astype("int32")} for shape in ((2, 5), (1, 9))],
}


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path


def with_external_data(folder):
    return saved(onnx.load(FIXTURES / "digits.onnx"), folder / "m.onnx", save_as_external_data=True, location="m.data")


def relocated(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("name", FIXTURE_SAMPLES)
@pytest.mark.parametrize("options", [[], ["--no-optimize"], ["--external"]], ids=str)
def test_the_fixtures_match_mnnconverts_in_both_apis(cli, run, tmp_path, name, options):
    result = cli("convert", FIXTURES / f"{name}.onnx", "-o", path := tmp_path / "out.mnn", *options)
    assert result.exit_code == 0 and faults(path) == []
    assert weights_of(path).exists() == ("--external" in options)
    for sample in FIXTURE_SAMPLES[name]:
        expected = run(FIXTURES / f"{name}.mnn", sample)
        for api in ("module", "session"):
            outputs = run(path, sample, api)
            assert all(relative_error(expected[key], outputs[key]) < 1e-3 for key in expected)
    if not options:
        assert graphopt.inspect(path).ops <= graphopt.inspect(FIXTURES / f"{name}.mnn").ops


def test_the_same_model_gives_the_same_bytes(tmp_path):
    graphopt.convert(FIXTURES / "transformer.onnx", tmp_path / "a.mnn")
    graphopt.convert(onnx.load(FIXTURES / "transformer.onnx"), tmp_path / "b.mnn")
    assert (tmp_path / "a.mnn").read_bytes() == (tmp_path / "b.mnn").read_bytes()


def test_dense_layers_become_convolutions_and_names_and_open_dimensions_stay():
    graph = "(float[B,T,8] tokens, float[2] unused) => (float[] out, float[] same) { h = MatMul(tokens, w) out = Gelu(h) same = Identity(out) }"  # noqa: E501
    model = graphopt.from_onnx(parsed(graph, w=normal(8, 4)))
    report = model.inspect()
    assert [(port.name, port.shape) for port in report.inputs] == [("tokens", [-1, -1, 8]), ("unused", [2])]
    assert report.outputs == ["out", "same"] and report.op_counts["Convolution"] == 1
    assert [op.main.opType.name for op in model.net.oplists if op.type.name == "UnaryOp"] == ["GELU_STANDARD"]


def test_input_shapes(cli, tmp_path):
    source, path = FIXTURES / "transformer.onnx", tmp_path / "m.mnn"
    for given in ([3, 7], [1, -1]):
        shape = "ids=" + ",".join(map(str, given))
        report = json.loads(cli("convert", source, "-o", path, "--input-shape", shape, "--verify", "--json").stdout)
        assert graphopt.inspect(path).inputs[0].shape == given and report["verification"]["ok"]
        assert report["before"]["model_bytes"] == source.stat().st_size
        assert graphopt.verify(source, path).input_shapes["ids"][0] == given[0]
    for shapes in ({"idz": [1, 2]}, {"ids": [4]}, {"ids": [1, 0]}):
        with pytest.raises(graphopt.OptionError, match="`input_shapes`"):
            graphopt.from_onnx(source, input_shapes=shapes)


def test_other_element_types_at_the_edges(agrees):
    half = parsed("(float16[N,4] x) => (float16[N,3] y) { y = MatMul(x, w) }", w=np.eye(4, 3, dtype="float16"))
    agrees(half, {"x": normal(2, 4).astype("float16")})
    pixels = parsed("(uint8[N] x, double[N] d) => (float[N] y) { a = Cast<to=1>(x) b = Cast<to=1>(d) y = Add(a, b) }")
    agrees(pixels, {"x": np.array([0, 130, 255], "uint8"), "d": np.array([0.5, 1.5, 2.5])})


def test_a_sentinel_may_reach_a_slice_but_nothing_else(agrees):
    head = "(float[N,M] x) => (float[] y) { n = Shape<end=1>(x) ends = Concat<axis=0>(n, last) "
    weights = {"last": ints(2**63 - 1), "starts": ints(1, 1)}
    agrees(parsed(head + "y = Slice(x, starts, ends) }", **weights), {"x": normal(3, 4)})
    with pytest.raises(graphopt.UnsupportedError, match="Cast 'y': it reads an integer that does not fit"):
        graphopt.from_onnx(parsed(head + "y = Cast<to=1>(ends) }", **weights))


def test_one_message_lists_every_node_that_is_refused(cli, tmp_path):
    graph = """(float[1,2,4,4] x, int64[2] n) => (float[] d, float[] e, int64[] f, float[] g) {
        a = Det(x)   b = Relu(a)   c = Det(b)   d = Resize<antialias=1>(x, , , sizes)
        e = own.Mystery(c)   f = Add(n, big)   unread = Det(x)
        g = LSTM<hidden_size=1, activations=["Tanh"]>(b3, w, w) }""".replace(
        "g = LSTM", "b3 = Reshape(b, shape) g = LSTM"
    )
    model = parsed(graph, sizes=ints(1, 2, 2, 2), big=ints(2**40), shape=ints(2, 1, 1), w=normal(1, 4, 1))
    result = cli("convert", saved(model, tmp_path / "m.onnx"), "-o", tmp_path / "m.mnn")
    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and listing(tmp_path) == ["m.onnx"]
    for part in (
        "m.onnx: cannot be converted faithfully",
        "Det 'a' and 1 more: the op is not supported",
        "Resize 'd': antialias needs the mode linear or cubic",
        "Mystery 'e': ONNX does not define it in the domain own",
        f"Add 'f': the constant {2**40} does not fit",
        "LSTM 'g': it names too few activations",
        "--outputs",
    ):
        assert part in result.stderr


DIGITS = (FIXTURES / "digits.onnx").read_bytes()
BAD_FILES = {
    "empty": (b"", "the file is empty"),
    "cut": (DIGITS[: len(DIGITS) // 2], "cut short"),
    "without its opset": (DIGITS[:-4], "cut short"),
    "html": (b"<!DOCTYPE html><html>404</html>", "an HTML or XML page"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "mnn": ((FIXTURES / "digits.mnn").read_bytes(), "not an ONNX model"),
    "old": (parsed("(float[1] x) => (float[1] y) { y = Relu(x) }", 6).SerializeToString(), "its opset is 6"),
    "new": (parsed("(float[1] x) => (float[1] y) { y = Relu(x) }", 999).SerializeToString(), "upgrade onnx"),
    "cycle": (parsed("(float[1] x) => (float[1] y) { y = Add(x, y) }").SerializeToString(), "read before"),
    "invalid": (parsed("(float[2] x, float[3] z) => (float[] y) { y = Add(x, z) }").SerializeToString(), "not valid"),
    "no shape": (parsed("(float[] x) => (float[] y) { y = Relu(x) }").SerializeToString(), "pass --input-shape"),
    "text": (parsed("(string[1] x) => (string[1] y) { y = Identity(x) }").SerializeToString(), "no string tensors"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_and_no_output(cli, tmp_path, name):
    content, cause = BAD_FILES[name]
    (path := tmp_path / "模型 1.onnx").write_bytes(content)
    result = cli("convert", path, "-o", tmp_path / "out.mnn")
    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and listing(tmp_path) == [path.name]
    assert cause in result.stderr and str(path) in result.stderr


def test_a_damaged_graph_never_gets_a_traceback(tmp_path):
    model = onnx.load(FIXTURES / "transformer.onnx")
    data, pick, refused = model.SerializeToString(), np.random.default_rng(0), 0
    graph_bytes = sum(node.ByteSize() for node in model.graph.node)
    for _ in range(2000 if "GRAPHOPT_EXHAUSTIVE" in os.environ else 60):
        damaged = bytearray(data)
        for at in pick.integers(-300, graph_bytes, 2):
            damaged[at] = pick.integers(256) if at % 2 else damaged[at] ^ 1 << pick.integers(3)
        (path := tmp_path / "m.onnx").write_bytes(damaged)
        try:
            graphopt.from_onnx(path)
        except graphopt.GraphoptError:
            refused += 1
    assert refused > 20


def test_external_data_stays_in_its_file_and_comes_out_inline(tmp_path):
    source, path = with_external_data(tmp_path), tmp_path / "m.mnn"
    weights = [op.main.weight for op in graphopt.from_onnx(source).net.oplists if op.type.name == "Convolution"]
    assert any(isinstance(payload, FileRange) and payload.source.path.name == "m.data" for payload in weights)
    report = graphopt.convert(source, path, verify=True)
    assert report.verification.ok and report.after.weights is None and not weights_of(path).exists()
    pair = graphopt.convert(source, tmp_path / "pair.mnn", external=True).after
    assert pair.weight_bytes > pair.model_bytes
    with pytest.raises(graphopt.WeightFileError, match="pass the model's path"):
        graphopt.from_onnx(onnx.load(source, load_external_data=False))


@pytest.mark.parametrize(
    "fault", ["missing", "short", "parent", "absolute", pytest.param("link", marks=posix_only), "offset"]
)
def test_bad_external_data(tmp_path, fault):
    (folder := tmp_path / "model").mkdir()
    source, data = with_external_data(folder), folder / "m.data"
    outside = Path(shutil.copy(data, tmp_path))
    cause = {"missing": "is missing", "short": "too short", "offset": "not a number"}.get(fault, "outside the model's")
    if fault in ("missing", "link"):
        data.unlink()
    if fault == "link":
        data.symlink_to(outside)
    elif fault == "short":
        os.truncate(data, 100)
    elif fault == "offset":
        relocated(source, offset="-8")
    elif fault != "missing":
        relocated(source, location="../m.data" if fault == "parent" else str(outside))
    with pytest.raises(graphopt.GraphoptError, match=cause):
        graphopt.convert(source, tmp_path / "out.mnn")
    with pytest.raises(graphopt.GraphoptError, match=cause):
        graphopt.verify(source, FIXTURES / "digits.mnn")
    assert listing(tmp_path) == ["m.data", "model"]


@pytest.mark.parametrize("name", ["m.onnx", "m.data"])
def test_the_output_never_replaces_the_onnx_files(tmp_path, name):
    source = with_external_data(tmp_path)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(graphopt.FileError, match="still needs it"):
        graphopt.convert(source, tmp_path / name)
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_memory_does_not_grow_with_the_weights(tmp_path):
    model = parsed("(float[N,8192] x) => (float[] y) { y = MatMul(x, w) }")
    weights = model.graph.initializer.add(name="w", data_type=1, dims=[8192, 12288], data_location=1)
    weights.external_data.add(key="location", value="m.data")
    with open(tmp_path / "m.data", "wb") as file:
        file.truncate(nbytes := 8192 * 12288 * 4)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    script = "import graphopt; graphopt.convert('m.onnx', 'm.mnn'); print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (tmp_path / "m.mnn").stat().st_size >= nbytes
    assert int(status.stdout.partition("VmHWM:")[2].split()[0]) * 1024 < nbytes * 0.6
    (tmp_path / "m.mnn").unlink()


@pytest.mark.parametrize("band_bytes", [2000, 1 << 20])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_matrix_is_transposed_in_bands(monkeypatch, tmp_path, in_file, band_bytes):
    monkeypatch.setattr(transposing, "_BAND_BYTES", band_bytes)
    monkeypatch.setattr(transposing, "_ROWS_AT_ONCE", 32)
    matrix, path = normal(70, 33), tmp_path / "data"
    path.write_bytes(b"odd" + matrix.tobytes())
    stored = FileRange(SourceFile(path), 3, matrix.nbytes) if in_file else graphopt.Payload.of(matrix, "float32")
    payload = transposing.transposed(stored, 70, 33)
    assert payload.read() == matrix.T.tobytes()
    assert payload.slice(1990, 3000).slice(7, 2500).read() == matrix.T.tobytes()[1997:4497]
    assert transposing.transposed(payload, 33, 70).read() == matrix.tobytes()
    if in_file:
        path.write_bytes(b"cut short")
        with pytest.raises(graphopt.FileError, match="has changed"):
            transposing.transposed(stored, 70, 33).read()


@pytest.mark.parametrize("model", [None, 3, ["m.onnx"], onnx.GraphProto()])
def test_a_model_of_another_type_is_an_option_error(model):
    with pytest.raises(graphopt.OptionError, match="must be a path"):
        graphopt.from_onnx(model)


def test_verify_takes_onnx_on_either_side_and_finds_the_first_difference(cli, tmp_path):
    source, theirs = FIXTURES / "transformer.onnx", FIXTURES / "transformer.mnn"
    for pair in ((source, theirs), (theirs, source)):
        assert cli("verify", *pair, "--input-shape", "ids=2,6").exit_code == 0
    graph = "(float[2,4] x) => (float[] y) { a = Relu(x)  b = Add(a, w)  y = Sin(b) }"
    graphopt.convert(parsed(graph, w=normal(4)), tmp_path / "other.mnn", optimize=False)
    report = graphopt.verify(saved(parsed(graph, w=normal(4)), tmp_path / "m.onnx"), tmp_path / "other.mnn")
    assert not report.ok and report.first_difference == "b"


def test_a_converted_model_that_fails_verification_is_not_written(tmp_path):
    model = graphopt.from_onnx(onnx.load(FIXTURES / "digits.onnx"))
    assert model.save(tmp_path / "good.mnn", verify=True).verification.ok
    conv = next(op.main for op in model.net.oplists if op.type.name == "Convolution")
    conv.bias = graphopt.Payload.of(conv.bias.array("float32") + 1, "float32")
    with pytest.raises(graphopt.VerificationError):
        model.save(tmp_path / "bad.mnn", verify=True)
    assert listing(tmp_path) == ["good.mnn"]


def test_other_commands_point_to_convert(cli):
    assert "`graphopt convert`" in cli("check", FIXTURES / "digits.onnx").stderr
