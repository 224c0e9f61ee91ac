import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import graphopt
from graphopt import FileError, GraphoptError, OptionError, WeightFileError
from graphopt.mnn.tables import OpType
from tests.support.mnn import assert_identical
from tests.support.nets import Builder, packed_weights, two_convolutions
from tests.support.places import FIXTURES, ROOT, SHARED, fixture_models, listing, needs_shared, real_models, weights_of
from tests.support.samples import sample_for
from tests.weights.helpers import assert_same_bits, convolve, npz, zeroed

RANDOM = np.random.default_rng(5)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32")


@pytest.fixture
def pair(tmp_path):
    return two_convolutions().write(tmp_path / "m.mnn")


@pytest.fixture
def imported(pair, tmp_path):
    """imported(arrays, map) gives the weights of `pair` after an import."""

    def run(arrays, entries, model=pair):
        graphopt.import_weights(model, npz(tmp_path / "in.npz", arrays), tmp_path / "out.mnn", map=entries)
        return graphopt.load(tmp_path / "out.mnn").weights

    return run


def bare_folder(folder, arrays):
    folder.mkdir()
    for number, array in enumerate(arrays):
        array.tofile(folder / f"snoop_bin_{number}.bin")
    return folder


@pytest.mark.parametrize("output", ["w.safetensors", "w.npz", "raw"])
@pytest.mark.parametrize("path", fixture_models())
def test_export_then_import_changes_no_output(path, output, run, tmp_path):
    graphopt.export_weights(path, tmp_path / output)
    report = graphopt.import_weights(zeroed(path, tmp_path / "blank.mnn"), tmp_path / output, tmp_path / "out.mnn")
    assert (report.matched_by, report.not_filled, report.not_used) == ("name", [], [])
    assert_identical(run(path, sample := sample_for(path)), run(tmp_path / "out.mnn", sample))


@pytest.mark.parametrize("path", real_models())
def test_real_models_come_back_as_they_were(path, tmp_path):
    graphopt.export_weights(path, source := tmp_path / "w.safetensors")
    is_quantized = "int8" in path.name
    report = graphopt.import_weights(
        path if is_quantized else zeroed(path, tmp_path / "0.mnn"), source, tmp_path / "m.mnn"
    )
    assert report.not_filled == report.not_used == []
    if is_quantized:
        assert graphopt.diff(path, tmp_path / "m.mnn").same
    assert_same_bits(dict(graphopt.load(tmp_path / "m.mnn").weights), dict(graphopt.load(path).weights))


def test_a_round_trip_does_not_quantize_twice(tmp_path):
    b = Builder()
    b.conv(b.input(1, 8, 4, 4), 8, 8, encode=lambda weights: packed_weights(weights, bits=3, asymmetric=False))
    graphopt.export_weights(path := b.write(tmp_path / "m.mnn"), tmp_path / "w.npz", dtype="float64")
    graphopt.import_weights(path, tmp_path / "w.npz", tmp_path / "out.mnn")
    assert graphopt.diff(path, tmp_path / "out.mnn").same


def test_the_report_says_what_was_not_filled_and_not_used(pair, tmp_path):
    graphopt.externalize(pair)
    arrays = {"second.bias": np.arange(8), "extra": np.ones(2), "words": np.array(["a"])}
    report = graphopt.import_weights(pair, npz(tmp_path / "in.npz", arrays), pair)
    assert [(item.name, item.sources, item.changed) for item in report.filled] == [
        ("second.bias", ["second.bias"], True)
    ]
    assert (report.not_filled, report.not_used) == (["first.weight", "first.bias", "second.weight"], ["extra", "words"])
    assert report.saved.external_records == 2 and graphopt.check(pair).ok
    assert graphopt.load(pair).weights["second.bias"].tolist() == list(range(8))


def test_a_raw_folder_goes_by_order(pair, run, tmp_path):
    arrays = [normal(16, 8, 3, 3), normal(16), normal(8, 16, 3, 3), normal(8), normal(4), normal(2)]
    report = graphopt.import_weights(pair, bare_folder(tmp_path / "raw", arrays), out := tmp_path / "out.mnn")
    assert (report.matched_by, report.not_used) == ("order", ["snoop_bin_4", "snoop_bin_5"])
    x = normal(1, 8, 6, 6)
    expected = convolve(convolve(x[0], *arrays[:2]), *arrays[2:4])
    assert np.abs(run(out, {"x": x})["second"][0] - expected).max() < 1e-5 * np.abs(expected).max()


def test_a_raw_folder_from_onnx_fills_the_model_that_was_converted_from_it(run, tmp_path):
    graphopt.export_weights(FIXTURES / "digits.onnx", folder := tmp_path / "raw")
    model = graphopt.load(FIXTURES / "digits.mnn")
    for name, array in model.weights.items():
        if array.ndim == 4 and name.endswith(".weight"):
            model.weights[name] = array * 0
    model.save(blank := tmp_path / "blank.mnn")
    assert graphopt.import_weights(blank, folder, blank).matched_by == "order"
    assert_identical(run(FIXTURES / "digits.mnn", sample := sample_for(blank)), run(blank, sample))


def test_a_map_over_a_raw_folder_moves_no_other_file(pair, tmp_path):
    arrays = [normal(3, 3, 8, 16), normal(16), normal(8, 16, 3, 3), normal(8)]
    entries = {
        "first.weight": {"from": "snoop_bin_0", "reshape": [3, 3, -1, 16], "transpose": [3, 2, 0, 1]},
        "first.bias": {"values": 0},
    }
    folder = bare_folder(tmp_path / "raw", arrays)
    report = graphopt.import_weights(pair, folder, pair, map=entries)
    expected = [arrays[0].transpose(3, 2, 0, 1), np.zeros(16, "float32"), *arrays[2:]]
    weights = dict(graphopt.load(pair).weights)
    assert_same_bits(weights, dict(zip(weights, expected, strict=True)))
    assert report.not_used == ["snoop_bin_1"]
    with pytest.raises(OptionError, match="give its shape with reshape"):
        graphopt.import_weights(pair, folder, pair, map={"first.weight": {"from": "snoop_bin_0", "transpose": True}})


def test_a_map_renames_transposes_joins_and_gives_values(imported):
    arrays = {"a": normal(10, 8, 3, 3), "b": normal(6, 8, 3, 3), "hwio": normal(3, 3, 16, 8), "shift": normal(1, 16)}
    entries = {
        "first.weight": ["a", "b"],
        "first.bias": "shift",
        "second.weight": {"from": "hwio", "transpose": [3, 2, 0, 1]},
        "second.bias": {"values": [1, 2, 3, 4, 5, 6, 7, 8.5]},
    }
    expected = {
        "first.weight": np.concatenate([arrays["a"], arrays["b"]]),
        "first.bias": arrays["shift"][0],
        "second.weight": arrays["hwio"].transpose(3, 2, 0, 1),
        "second.bias": np.array([1, 2, 3, 4, 5, 6, 7, 8.5], "float32"),
    }
    assert_same_bits(dict(imported(arrays, entries)), expected)


def test_joins_follow_the_output_axis_of_each_kind_of_target(imported, tmp_path):
    b = Builder()
    b.conv(b.conv(b.input(1, 4, 2, 2), 4, 4, kernel=1, name="fc"), 4, 4, kind=OpType.Deconvolution, name="up")
    b.const(normal(4, 4), name="matrix")
    arrays = {"q": normal(4, 1), "k": normal(4, 3), "u": normal(4, 2, 3, 3), "fc.bias": normal(4)}
    entries = {"fc.weight": {"from": ["q", "k"], "transpose": True}, "up.weight": ["u", "u"], "matrix": ["q", "k"]}
    model = b.write(tmp_path / "joins.mnn")
    weights, joined = imported(arrays, entries | {"fc.bias": None}, model), np.hstack([arrays["q"], arrays["k"]])
    assert np.array_equal(weights["fc.weight"][:, :, 0, 0], joined.T) and np.array_equal(weights["matrix"], joined)
    assert np.array_equal(weights["up.weight"], np.concatenate([arrays["u"]] * 2, axis=1))
    assert np.array_equal(weights["fc.bias"], graphopt.load(model).weights["fc.bias"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("a", r"'a' \[10, 8, 3, 3\] of .*in.npz does not fit 'first.weight' \[16, 8, 3, 3\] of .*m.mnn"),
        ("turned", r"'turned' \[8, 16, 3, 3\] .* a map can transpose or reshape it"),
        (["a", "a"], r"'a' \[10, 8, 3, 3\] \+ 'a' .* do not fill 'first.weight' .* 1,440 values, not 1,152"),
        (["thin", "thin"], "their shapes do not fit"),
        ({"from": "a", "transpose": [0, 1]}, r"cannot be transposed by \[0, 1\] for 'first.weight'"),
        ({"from": "a", "reshape": [7, -1]}, r"cannot be reshaped to \[7, -1\]"),
        ({"values": [1, 2]}, r"values, \[2\], do not fit 'first.weight'"),
        ({"values": "1"}, "not all real numbers"),
        ({"values": 1, "from": "a"}, "no other key"),
        ({"form": "a"}, "has the key 'form'"),
        ({"from": "a", "transpose": "yes"}, "true or a list of axes"),
        ({"from": "a", "reshape": [0, -1]}, "a list of sizes"),
        (3, "needs a name in quotes"),
        ([], "needs a name in quotes"),
        ("turnd", r"names 'turnd', which .*in.npz lacks; did you mean 'turned'"),
        ("nan", "the new values of 'first.weight' hold NaN"),
    ],
)
def test_what_does_not_fit_is_an_error_and_nothing_is_written(entry, message, imported, tmp_path):
    arrays = {"a": normal(10, 8, 3, 3), "turned": normal(8, 16, 3, 3), "thin": normal(16, 4, 3, 3)}
    arrays |= {"nan": np.full((16, 8, 3, 3), np.nan), "second.bias": normal(8)}
    with pytest.raises(GraphoptError, match=message):
        imported(arrays, {"first.weight": entry})
    assert listing(tmp_path) == ["in.npz", "m.mnn"]


def test_an_import_that_would_fill_nothing_is_an_error(imported):
    with pytest.raises(OptionError, match=r"nothing in .*in.npz \('w'\) matches .* \('first.weight', .*`map`"):
        imported({"w": normal(8)}, None)
    with pytest.raises(OptionError, match=r"names 'second.bais', which .*m.mnn lacks; did you mean 'second.bias'"):
        imported({"w": normal(8)}, {"second.bais": "w"})
    with pytest.raises(OptionError, match="which looks the same as"):
        imported({"\xe9": normal(8)}, {"second.bias": "e\u0301"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_map_file_as_windows_saves_it(encoding, imported, tmp_path):
    text = json.dumps({"version": 1, "tensors": {"second.bias": "偏置"}}, indent=2, ensure_ascii=False)
    (path := tmp_path / "map.json").write_text(text, encoding, newline="\r\n")
    assert imported({"偏置": np.arange(8)}, path)["second.bias"].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"tensors": {"second.bias": "w",}}', "is not valid JSON: .* line 1 column"),
        ('{"tensors": {"second.bias": "w", "second.bias": "v"}}', "has the key 'second.bias' twice"),
        ('{"second.bias": "w"}', "it is not a map, which looks like"),
        ('{"version": 2, "tensors": {}}', "it has version 2"),
        ('{"version": "1", "tensors": {}}', "its version must be the number 1"),
        ("[]", "it is not a map"),
    ],
)
def test_a_bad_map_file_says_why(text, message, imported, tmp_path):
    (path := tmp_path / "map.json").write_text(text)
    with pytest.raises(GraphoptError, match=f"map.json.*{message}"):
        imported({"w": normal(8)}, path)


def test_another_model_as_the_source_is_checked_and_never_replaced(pair, tmp_path):
    graphopt.externalize(two_convolutions(seed=1).write(other := tmp_path / "other.mnn"))
    graphopt.import_weights(pair, other, out := tmp_path / "out.mnn")
    assert graphopt.diff(other, out).same
    with pytest.raises(FileError, match="this import still needs it"):
        graphopt.import_weights(pair, other, other)
    weights_of(other).write_bytes(weights_of(other).read_bytes()[::-1])
    with pytest.raises(WeightFileError, match="its contents differ"):
        graphopt.import_weights(pair, other, out)


def upscaled(weights, picture, tmp_path):
    command = [sys.executable, ROOT / "examples" / "waifu2x.py", weights, picture, tmp_path / "out.png"]
    subprocess.run(command, check=True, capture_output=True)
    assert graphopt.inspect(tmp_path / "waifu2x.mnn").inline_bytes == 0
    return np.asarray(Image.open(tmp_path / "out.png"), int)


@needs_shared
def test_the_waifu2x_example_gives_the_published_picture(tmp_path):
    data = SHARED / "data" / "waifu2x"
    expected = np.asarray(Image.open(data / "expected.png").convert("RGB"), int)
    assert np.abs(upscaled(data / "model-kipper", data / "in.png", tmp_path) - expected).max() <= 1


def test_the_waifu2x_example_equals_a_numpy_pass(tmp_path):
    random, channels, arrays = np.random.default_rng(0), [3, 32, 32, 64, 64, 128, 128, 3], []
    picture = random.integers(0, 256, (4, 5, 3), "uint8")
    Image.fromarray(picture).save(tmp_path / "in.png")
    x = np.pad(picture.transpose(2, 0, 1).repeat(2, 1).repeat(2, 2) / 255, [(0, 0), (7, 7), (7, 7)], mode="edge")
    for outputs in channels[1:]:
        weight = random.standard_normal((outputs, len(x), 3, 3), "float32") / np.float32(3 * len(x) ** 0.5)
        arrays += weight, np.full(outputs, 0.2, "float32")
        x = convolve(x, *arrays[-2:])
        x = np.maximum(x, 0.1 * x)
    expected = np.clip(x.transpose(1, 2, 0) * 255, 0, 255).astype(int)
    assert expected.std() > 5
    assert np.abs(upscaled(bare_folder(tmp_path / "raw", arrays), tmp_path / "in.png", tmp_path) - expected).max() <= 1
