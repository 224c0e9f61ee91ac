import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import graphopt
from graphopt import FileError, OptionError, UnsupportedError, WeightFileError
from graphopt.mnn.tables import OpType
from tests.support.mnn import relative_error
from tests.support.nets import Builder, packed_weights, two_convolutions
from tests.support.places import FIXTURES, fixture_models, listing, weights_of
from tests.weights.helpers import assert_same_bits, convolve, npz, tensors_of

OUTPUTS = ["w.safetensors", "w.npz", "raw", "w.vec4"]


@pytest.fixture
def pair(tmp_path):
    return two_convolutions().write(tmp_path / "m.mnn")


@pytest.mark.parametrize("path", fixture_models())
def test_the_safetensors_library_and_numpy_read_our_files(path, tmp_path):
    expected = dict(graphopt.load(path).weights)
    report = graphopt.export_weights(path, out := tmp_path / "w.safetensors")
    assert_same_bits(load_file(out), expected)
    assert (report.tensors, report.bytes) == (list(expected), out.stat().st_size)
    graphopt.export_weights(path, tmp_path / "w.npz")
    assert_same_bits(dict(np.load(tmp_path / "w.npz")), expected)


def test_weights_are_those_that_the_model_was_converted_from(tmp_path):
    import onnx

    graphopt.export_weights(FIXTURES / "transformer.mnn", out := tmp_path / "w.safetensors", layers="embedding*")
    initializers = onnx.load(FIXTURES / "transformer.onnx").graph.initializer
    expected = {item.name: onnx.numpy_helper.to_array(item) for item in initializers if "embedding" in item.name}
    assert_same_bits(load_file(out), expected)


def test_every_type_lies_aligned_in_a_safetensors_file(tmp_path):
    arrays = {"odd": np.ones(3, "uint8"), "half": np.ones(3, "float16"), "wide": np.arange(3), "none": np.ones((0, 2))}
    arrays |= {"flag": np.array(True)}
    graphopt.export_weights(npz(tmp_path / "in.npz", arrays), out := tmp_path / "w.safetensors")
    assert_same_bits(load_file(out), arrays)
    data = out.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    assert all((8 + length + header[name]["data_offsets"][0]) % arrays[name].itemsize == 0 for name in arrays)


def test_a_raw_folder_has_the_layers_first(digits, tmp_path):
    graphopt.export_weights(digits, folder := tmp_path / "raw")
    weights, manifest = graphopt.load(digits).weights, json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], manifest["format"], manifest["layers"]) == (1, "raw", 6)
    convolutions = [op.name for op in graphopt.load(digits).net.oplists if op.type.name.startswith("Convolution")]
    names = [entry["name"] for entry in manifest["tensors"]]
    assert names[:12] == [f"{op}.{word}" for op in convolutions for word in ("weight", "bias")]
    assert sorted(names) == sorted(weights)
    for number, entry in enumerate(manifest["tensors"]):
        assert (folder / f"snoop_bin_{number}.bin").read_bytes() == weights[entry["name"]].tobytes()
        assert tuple(entry["shape"]) == weights[entry["name"]].shape


def test_a_layer_without_a_bias_gets_zeros_and_raw_floats_are_float32(tmp_path):
    arrays = {"a.weight": np.ones((2, 3, 1, 1)), "b.bias": np.ones(5, "float16"), "b.weight": np.ones((5, 2))}
    report = graphopt.export_weights(npz(tmp_path / "in.npz", arrays), tmp_path / "raw")
    files = [np.fromfile(tmp_path / "raw" / f"snoop_bin_{number}.bin", "<f4").tolist() for number in range(4)]
    assert files == [[1] * 6, [0] * 2, [1] * 10, [1] * 5] and "zeros" in report.notes[0]


def shader_pass(x, folder, layer, outputs, kernel):
    """As a shader does it: for each texel of four channels, a mat4 times a vec4 for every tap. Padding counts."""
    texels = np.stack([x[at : at + 4] for at in range(0, len(x), 4)])
    groups, (height, width) = -(-outputs // 4), np.subtract(x.shape[1:], kernel) + 1
    matrices = iter(np.fromfile(folder / f"snoop_bin_{2 * layer}.bin", "<f4").reshape(-1, 4, 4))
    result = np.zeros((groups, 4, height, width), "float32")
    result += np.fromfile(folder / f"snoop_bin_{2 * layer + 1}.bin", "<f4").reshape(groups, 4, 1, 1)
    for group, row, column, texel in np.ndindex(groups, *kernel, len(texels)):
        result[group] += np.tensordot(next(matrices), texels[texel, :, row : row + height, column : column + width], 1)
    assert next(matrices, None) is None
    return result.reshape(-1, height, width)


def test_a_shader_pass_over_vec4_files_is_the_plain_convolution(run, tmp_path):
    b = Builder()
    x = b.conv(b.input(1, 3, 7, 8), 3, 10, weights=b.normal(10, 3, 2, 3), name="a")
    b.last.main.common.kernelY = 2
    b.conv(x, 10, 5, encode=packed_weights, name="b")
    graphopt.export_weights(path := b.write(tmp_path / "m.mnn"), folder := tmp_path / "packed", format="vec4")

    rgba = np.concatenate([b.sample["x"][0], np.full((1, 7, 8), 1000, "float32")])  # alpha must count for nothing
    result = shader_pass(shader_pass(rgba, folder, 0, 10, (2, 3)), folder, 1, 5, (3, 3))
    weights = graphopt.load(path).weights
    plain = convolve(b.sample["x"][0], weights["a.weight"], weights["a.bias"])
    assert relative_error(convolve(plain, weights["b.weight"], weights["b.bias"]), result[:5]) < 1e-6
    assert relative_error(run(path, b.sample)["b"][0], result[:5]) < 1e-5
    assert not result[5:].any()
    assert_same_bits(tensors_of(folder), dict(weights))


def test_vec4_leaves_out_what_it_cannot_hold_unless_that_was_chosen(digits, tmp_path):
    report = graphopt.export_weights(digits, tmp_path / "w.vec4")
    assert len(report.tensors) == 10 and report.left_out[0].reason == "it is depthwise"
    with pytest.raises(UnsupportedError, match=r"vec4 cannot hold '/depthwise/.*': it is depthwise"):
        graphopt.export_weights(digits, tmp_path / "other.vec4", layers=["/stem/*", "/depthwise/*"])
    assert not (tmp_path / "other.vec4").exists()


def test_layers_are_chosen_by_tensor_or_by_layer_in_the_order_given(pair, tmp_path):
    def chosen(output, *patterns):
        return graphopt.export_weights(pair, tmp_path / output, layers=patterns).tensors

    assert chosen("w.npz", "second", "f*.bias") == ["second.weight", "second.bias", "first.bias"]
    assert chosen("raw", "second.weight") == ["second.weight", "second.bias"]
    with pytest.raises(OptionError, match=r"'third' matches nothing in .*m\.mnn, which has 'first\.weight'"):
        chosen("w.npz", "first", "third")


def test_a_name_with_brackets_matches_itself(tmp_path):
    source = npz(tmp_path / "in.npz", {"w[0]": np.ones(1), "v": np.ones(1)})
    assert [tensor.name for tensor in graphopt.list_weights(source, layers="w[0]").tensors] == ["w[0]"]


@pytest.mark.parametrize("output", OUTPUTS[:3])
def test_nhwc_moves_channels_last_and_is_undone_on_the_way_back(output, tmp_path):
    b = Builder()
    b.conv(b.input(1, 3, 4, 4), 3, 3, name="c")  # every axis is 3 long, so no shape would show a mix-up
    weights = dict(graphopt.load(path := b.write(tmp_path / "m.mnn")).weights)
    graphopt.export_weights(path, out := tmp_path / output, layout="nhwc")
    assert_same_bits(tensors_of(out), weights | {"c.weight": weights["c.weight"].transpose(0, 2, 3, 1)})
    assert not any(item.changed for item in graphopt.import_weights(path, out, tmp_path / "back.mnn").filled)
    graphopt.export_weights(out, tmp_path / "again.npz")
    assert_same_bits(tensors_of(tmp_path / "again.npz"), weights)


def test_dtype_applies_to_floats_alone(digits, tmp_path):
    weights = graphopt.load(digits).weights
    graphopt.export_weights(digits, out := tmp_path / "w.safetensors", dtype="float16")
    assert_same_bits(load_file(out), {k: v.astype("float16") if v.dtype.kind == "f" else v for k, v in weights.items()})
    graphopt.export_weights(digits, out, dtype="bfloat16")
    name = next(iter(weights))
    with safe_open(out, "numpy") as file:
        assert file.get_slice(name).get_dtype() == "BF16"
    assert np.allclose(tensors_of(out)[name], weights[name], rtol=2**-8, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_mask_that_would_overflow_keeps_its_type(dtype, tmp_path):
    arrays = {"mask": np.float32([0, np.finfo("float32").min]), "infinite": np.float32([0, -np.inf])}
    report = graphopt.export_weights(npz(tmp_path / "in.npz", arrays), out := tmp_path / "w.safetensors", dtype=dtype)
    assert [tensor.dtype for tensor in graphopt.list_weights(out).tensors] == ["float32", dtype]
    assert "'mask' stays float32" in report.notes[0]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_failed_export_leaves_nothing_and_keeps_what_was_there(output, tmp_path):
    source = npz(tmp_path / "in.npz", {"a.weight": np.ones((1, 1, 1, 1)), "b.weight": np.full((1, 1, 1, 1), 1e6)})
    with pytest.raises(OptionError, match=r"float16 cannot hold 1000000.0, a value of 'b.weight' of .*in.npz"):
        graphopt.export_weights(source, tmp_path / output, dtype="float16")
    assert listing(tmp_path) == ["in.npz"]
    graphopt.export_weights(source, tmp_path / output)
    with pytest.raises(OptionError):
        graphopt.export_weights(source, tmp_path / output, dtype="float16")
    assert tensors_of(tmp_path / output)["b.weight"] == 1e6 and not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_changed_weight_file_is_refused(output, pair, tmp_path):
    graphopt.externalize(pair)
    weights_of(pair).write_bytes(weights_of(pair).read_bytes()[::-1])
    with pytest.raises(WeightFileError, match="not the one that its model was written with"):
        graphopt.export_weights(pair, tmp_path / output)
    assert listing(tmp_path) == ["m.mnn", "m.mnn.weight"]
    assert graphopt.export_weights(pair, tmp_path / output, ignore_fingerprint=True).bytes


def test_an_export_never_replaces_what_its_source_needs(pair, tmp_path):
    graphopt.externalize(pair)
    graphopt.export_weights(pair, folder := tmp_path / "raw")
    for source, output, kind in (
        (pair, pair, "npz"),
        (pair, weights_of(pair), "safetensors"),
        (folder, folder, "vec4"),
    ):
        with pytest.raises(FileError, match="still needs it"):
            graphopt.export_weights(source, output, format=kind)
    assert_same_bits(tensors_of(folder), dict(graphopt.load(pair).weights))


def test_a_folder_is_replaced_only_if_an_export_wrote_it(pair, tmp_path):
    graphopt.export_weights(pair, folder := tmp_path / "raw")
    (folder / "notes.txt").write_text("mine")
    graphopt.export_weights(pair, folder, layers="second")
    assert listing(folder) == ["manifest.json", "notes.txt", "snoop_bin_0.bin", "snoop_bin_1.bin"]
    (folder / "manifest.json").unlink()
    with pytest.raises(FileError, match="no export wrote it"):
        graphopt.export_weights(pair, folder)


@pytest.mark.parametrize("output", OUTPUTS)
def test_names_never_become_paths(output, tmp_path):
    b = Builder()
    x = b.input(1, 1, 1, 1)
    for name in ("../../up", "__/__/up", "a/../../b", "C:\\x", "nul\0l", '"\n{', "层"):
        x = b.conv(x, 1, 1, kernel=1, name=name)
    (work := tmp_path / "a" / "b").mkdir(parents=True)
    graphopt.export_weights(path := b.write(tmp_path / "m.mnn"), work / output)
    assert_same_bits(tensors_of(work / output), dict(graphopt.load(path).weights))
    assert (listing(tmp_path), listing(work.parent), listing(work)) == (["a", "m.mnn"], ["b"], [output])
    if output == "w.npz":
        keys = zipfile.ZipFile(work / output).namelist()
        assert len(set(keys)) == 14 and not any(bad in key for key in keys for bad in ("..", "\\", ":"))


@pytest.mark.parametrize(
    ("output", "settings", "message"),
    [
        ("w.bin", {}, "names no format"),
        ("w", {"format": "gguf"}, "`format` must be one of"),
        ("w.npz", {"dtype": "bfloat16"}, "npz cannot hold bfloat16"),
        ("w.txt", {"dtype": "float16"}, "neon cannot hold float16"),
        ("w.vec4", {"layout": "nhwc"}, "a layout of its own"),
        ("w.npz", {"activations": {"*": "relu"}}, "only to the neon format"),
    ],
)
def test_settings_that_make_no_sense(output, settings, message, pair, tmp_path):
    with pytest.raises(OptionError, match=message):
        graphopt.export_weights(pair, tmp_path / output, **settings)


def test_a_model_without_weights_has_nothing_to_export(tmp_path):
    b = Builder()
    b.op(OpType.TanH, [b.input(1, 2)])
    path = b.write(tmp_path / "m.mnn")
    assert graphopt.list_weights(path).tensors == []
    with pytest.raises(UnsupportedError, match="holds no tensors"):
        graphopt.export_weights(path, tmp_path / "w.npz")


@pytest.mark.parametrize("source", ["digits.mnn", "digits.onnx"])
def test_a_plain_export_imports_nothing_slow(source, tmp_path):
    script = (
        "import sys; from graphopt.cli.main import run; assert run(sys.argv[1:]) == 0;"
        "print('slow:', {'numpy', 'networkx', 'rich', 'MNN', 'onnx'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "weights", "export", FIXTURES / source, "-o", tmp_path / "w.safetensors"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.endswith("slow: set()\n")
