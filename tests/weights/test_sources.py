"""Each reader, on files that something other than graphopt wrote."""

import json
import os
import pickle
import shutil
import struct

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import graphopt
from graphopt import FormatError, GraphoptError, OptionError, UnsupportedError, WeightFileError
from tests.support.nets import two_convolutions
from tests.support.places import FIXTURES, SHARED, needs_shared
from tests.weights.helpers import assert_same_bits, npz, tensors_of

PADDLE = SHARED / "data" / "paddle"
ARRAYS = {
    "conv.w_0": np.arange(24, dtype="float32").reshape(2, 3, 2, 2),
    "Steps": np.array([[-1], [2**40]]),
    "conv.b_0": np.array([0.5, -2], "float16"),
}
PADDLE_TYPES = {"float32": (5, "f32"), "int64": (3, "i64"), "float16": (4, "f16")}


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    return (
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
    )


def paddle_description(dtype, shape, packed=False):
    dims = field(2, b"".join(map(varint, shape))) if packed else b"".join(field(2, size) for size in shape)
    return field(1, PADDLE_TYPES[dtype][0]) + dims


def paddle_parameters(path, arrays=ARRAYS):
    with path.open("wb") as file:
        for number, name in enumerate(sorted(arrays)):
            levels = struct.pack("<4Q", 1, 16, 0, 2) if number == 1 else bytes(8)
            description = paddle_description(arrays[name].dtype.name, arrays[name].shape, packed=number == 2)
            file.write(
                bytes(4) + levels + struct.pack("<Ii", 0, len(description)) + description + arrays[name].tobytes()
            )
    return path


def program_desc():
    def variable(name, dtype, shape, persists):
        kind = field(1, 7) + field(3, field(1, paddle_description(dtype, shape)))
        return field(3, field(1, name.encode()) + field(2, kind) + field(3, persists))

    block = field(3, field(1, b"feed") + field(2, field(1, 9)) + field(3, 1))
    block += variable("image", "float32", [-1, 3], 0) + variable("score", "float32", [-1, 2], 0)
    block += b"".join(variable(name, array.dtype.name, array.shape, 1) for name, array in ARRAYS.items())
    block += field(4, field(2, field(2, b"image")) + field(3, b"feed"))
    return field(1, block + field(4, field(1, field(2, b"score")) + field(3, b"fetch")))


def pir_program():
    def value(dtype, shape):
        return {"TT": {"D": [{"#": f"0.t_{PADDLE_TYPES[dtype][1]}"}, shape, "NCHW", [], 0]}}

    ops = [
        {"#": "p", "A": [0, 1, 1, name], "O": value(array.dtype.name, array.shape)} for name, array in ARRAYS.items()
    ]
    for kind, name, size in (("1.data", "image", 3), ("1.fetch", "score", 2)):
        ops.append({"#": kind, "A": [{"AT": {"D": name}, "N": "name"}], "O": [value("float32", [-1, size])]})
    return json.dumps({"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}).encode()


@pytest.mark.parametrize(
    ("parameters", "program", "make"),
    [
        ("m.pdiparams", "m.pdmodel", program_desc),
        ("m.pdiparams", "m.json", pir_program),
        ("__params__", "__model__", program_desc),
    ],
)
def test_paddle_names_come_from_the_program(parameters, program, make, tmp_path, cli):
    path = paddle_parameters(tmp_path / parameters)
    (tmp_path / program).write_bytes(make())
    assert_same_bits(tensors_of(path), ARRAYS)
    assert_same_bits(tensors_of(tmp_path / program), ARRAYS)
    assert (
        "Inputs\n  image  [?, 3]  float32\nOutputs\n  score  [?, 2]  float32\n" in cli("weights", "list", path).stdout
    )

    paddle_parameters(path, ARRAYS | {"conv.b_0": np.zeros(3, "float16")})
    with pytest.raises(FormatError, match=r"declares 'conv.b_0' as \[2\], but the tensor in its place is \[3\]"):
        tensors_of(path)
    paddle_parameters(path, {"Steps": ARRAYS["Steps"]})
    with pytest.raises(FormatError, match=r"it holds 1 tensors, but .* declares 3"):
        tensors_of(path)


def test_paddle_without_a_program_goes_by_position(tmp_path):
    (tmp_path / "m.json").write_text('{"labels": []}')
    path = paddle_parameters(tmp_path / "m.pdiparams")
    assert_same_bits(tensors_of(path), {str(place): ARRAYS[name] for place, name in enumerate(sorted(ARRAYS))})
    assert "by position" in graphopt.list_weights(path).notes[0]


@needs_shared
@pytest.mark.parametrize("name", ["PNet", "ppocr_cls", "tiny_pir"])
def test_real_paddle_tensors_bit_for_bit(name, tmp_path):
    graphopt.export_weights(PADDLE / f"{name}.pdiparams", tmp_path / "w.npz")
    assert_same_bits(dict(np.load(tmp_path / "w.npz")), dict(np.load(PADDLE / f"{name}.expected.npz")))
    report = graphopt.list_weights(PADDLE / f"{name}.pdiparams")
    assert [port.shape[1] for port in report.inputs] == [3] and len(report.outputs) == (3 if name == "PNet" else 1)


@needs_shared
def test_real_paddle_sequence_offsets_are_skipped():
    assert_same_bits(tensors_of(PADDLE / "lod_int64.pdiparams"), {"0": np.array([[0], [1], [2]], "int64")})


def python2_pickle(value):
    """The opcodes that Python 2's cPickle writes: bytes as str, NumPy 1's names, and instances of old classes."""
    match value:
        case dict():
            return b"}(" + b"".join(map(python2_pickle, (part for item in value.items() for part in item))) + b"u"
        case list() | tuple():
            return b"(" + b"".join(map(python2_pickle, value)) + (b"l" if isinstance(value, list) else b"t")
        case str() | bytes():
            data = value.encode() if isinstance(value, str) else value
            return b"T" + struct.pack("<i", len(data)) + data
        case int():
            return b"J" + struct.pack("<i", value)
        case np.ndarray():
            fortran = int(np.isfortran(value))
            dtype = (
                b"cnumpy\ndtype\n"
                + python2_pickle(("f4", 0, 1))
                + b"R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
            )
            state = (
                b"K\x01"
                + python2_pickle(value.shape)
                + dtype
                + python2_pickle(fortran)
                + python2_pickle(value.tobytes("A"))
            )
            return b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(" + state + b"tb"
    return b"(cpython_util.options\nOptionsParser\no" + python2_pickle({"options": {}}) + b"b"


def checkpoint():
    random = np.random.default_rng(0)
    kernel, matrix = random.standard_normal((4, 3, 2, 2), "float32"), random.standard_normal((5, 4), "float32")
    conv = {"type": "conv", "inputs": ["data"], "filterSize": [2], "biases": np.ones((4, 1), "float32")}
    conv["weights"] = [np.ascontiguousarray(kernel.reshape(4, -1).T)]
    dense = {
        "type": "fc",
        "inputs": ["z", "z"],
        "weights": [matrix.T, 2 * matrix.T],
        "biases": np.ones((1, 5), "float32"),
    }
    expected = {"z.weight": kernel, "z.bias": np.ones(4, "float32"), "a.weight.0": matrix, "a.weight.1": 2 * matrix}
    return {"model_state": {"layers": {"a": dense, "z": conv, "data": {}}}}, expected | {
        "a.bias": np.ones(5, "float32")
    }


def write_checkpoint(path):
    path.write_bytes(b"\x80\x02" + python2_pickle(checkpoint()[0] | {"op": None}) + b".")
    return path


@pytest.mark.parametrize("protocol", [None, 2, 4])
def test_a_convnet_checkpoint_comes_out_in_natural_shapes_and_running_order(protocol, tmp_path):
    state, expected = checkpoint()
    path = write_checkpoint(tmp_path / "90.417")
    if protocol:
        path.write_bytes(pickle.dumps(state, protocol))
    assert_same_bits(tensors_of(path), expected)
    assert list(tensors_of(path)) == list(expected)


def test_a_pickle_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (path := tmp_path / "1.1").write_bytes(pickle.dumps(checkpoint()[0] | {"op": MakesAFolder()}, 2))
    with pytest.raises(UnsupportedError, match=r"asks for \w+\.mkdir.* nothing was run"):
        graphopt.list_weights(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(pickle.dumps({"w": np.ones(2)}))
    with pytest.raises(FormatError, match="not a cuda-convnet2 checkpoint"):
        graphopt.list_weights(path)


@pytest.mark.parametrize("name", ["digits", "transformer"])
def test_onnx_tensors_are_those_that_onnx_reads(name):
    graph = onnx.load(FIXTURES / f"{name}.onnx").graph
    protos = {item.name: item for item in graph.initializer}
    protos |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    assert_same_bits(tensors_of(FIXTURES / f"{name}.onnx"), {k: numpy_helper.to_array(v) for k, v in protos.items()})


def write_onnx(path):
    listed = [helper.make_tensor(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape, v) for k, v in ARRAYS.items()]
    branch = helper.make_graph([], "b", [], [], [numpy_helper.from_array(np.int8([7]), "inner")])
    node = helper.make_node("If", ["Steps"], ["y"], then_branch=branch, else_branch=branch)
    words = helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"a"])
    onnx.save(helper.make_model(helper.make_graph([node], "g", [], [], [*listed, words])), path)
    return path


def test_onnx_values_in_typed_fields_and_subgraphs(tmp_path):
    path = write_onnx(tmp_path / "m.onnx")
    assert_same_bits(tensors_of(path), ARRAYS | {"inner": np.int8([7]), "inner#2": np.int8([7])})
    assert [item.name for item in graphopt.list_weights(path).left_out] == ["words"]


def test_onnx_external_data_stays_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, expected = folder / "m.onnx", tensors_of(FIXTURES / "digits.onnx")
    onnx.save(onnx.load(FIXTURES / "digits.onnx"), path, save_as_external_data=True, location="___w.data")
    assert_same_bits(tensors_of(path), expected)
    with pytest.raises(GraphoptError, match="still needs it"):
        graphopt.export_weights(path, folder / "___w.data", format="npz")

    data = shutil.move(folder / "___w.data", tmp_path / "w.data")
    with pytest.raises(WeightFileError, match="is missing"):
        tensors_of(path)
    (folder / "___w.data").write_bytes(data.read_bytes()[:-1])
    with pytest.raises(WeightFileError, match="is too short"):
        tensors_of(path)
    path.write_bytes(path.read_bytes().replace(b"___w.data", b"../w.data"))
    with pytest.raises(WeightFileError, match="outside the model's folder"):
        tensors_of(path)
    assert_same_bits(tensors_of(path, allow_outside_paths=True), expected)


def test_npz_files_as_numpy_saves_them(tmp_path):
    matrix = np.arange(600_000, dtype="float32").reshape(1000, 600)
    arrays = {"fortran": matrix.T, "big": matrix.astype(">f8"), "scalar": np.int64(3), "objects": np.array([{}])}
    np.savez_compressed(path := tmp_path / "w.npz", **arrays)
    assert_same_bits(tensors_of(path), {"fortran": matrix.T, "big": matrix.astype("float64"), "scalar": np.int64(3)})
    assert [item.name for item in graphopt.list_weights(path).left_out] == ["objects"]


def write_safetensors(path):
    save_file(ARRAYS, path, metadata={"format": "pt"})
    return path


def test_safetensors_files_as_their_library_saves_them(tmp_path):
    assert_same_bits(tensors_of(write_safetensors(tmp_path / "no ending")), ARRAYS)
    save_file({f"layer.{number}": np.ones(1) for number in (10, 2, 1)}, path := tmp_path / "w.safetensors")
    assert list(tensors_of(path)) == ["layer.1", "layer.2", "layer.10"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [3]}, r"'w' has 8 bytes, but its shape \[3\] takes 12"),
        ({"shape": [-2, -1]}, "impossible shape"),
        ({"data_offsets": [4, 8]}, "'w' starts at byte 4"),
        ({"data_offsets": [0, 4], "shape": [1]}, "4 bytes after its last tensor"),
        ({"data_offsets": None}, "does not say where 'w' lies"),
    ],
)
def test_an_inconsistent_safetensors_header(entry, message, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    (path := tmp_path / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    with pytest.raises(FormatError, match=f"w.safetensors: .*{message}"):
        graphopt.list_weights(path)


def named_paddle(path):
    path.with_suffix(".pdmodel").write_bytes(program_desc())
    return paddle_parameters(path)


WRITERS = {
    "w.safetensors": write_safetensors,
    "w.npz": lambda path: npz(path, ARRAYS),
    "m.onnx": write_onnx,
    "m.pdiparams": named_paddle,
    "1.1": write_checkpoint,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_gets_an_error_that_names_it(name, tmp_path):
    data = (path := WRITERS[name](tmp_path / name)).read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(FormatError, match=name):
            tensors_of(path)


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_byte_gives_values_or_one_of_our_errors(name, tmp_path):
    data, refused = (path := WRITERS[name](tmp_path / name)).read_bytes(), 0
    for at, byte in enumerate(data):
        path.write_bytes(data[:at] + bytes([byte ^ (0xFF, 0x01, 0x10)[at % 3]]) + data[at + 1 :])
        try:
            tensors_of(path)
        except GraphoptError as error:
            refused += 1
            assert name in str(error)
    assert refused > len(data) // 10


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    (manifest if "version" in changes else manifest["tensors"][0]).update(changes)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("listed", "damage", "message"),
    [
        (True, lambda folder: os.truncate(folder / "snoop_bin_1.bin", 60), "'snoop_bin_1.bin' has 60 bytes"),
        (True, lambda folder: (folder / "snoop_bin_3.bin").unlink(), "cannot read .*snoop_bin_3.bin"),
        (True, lambda folder: edit_manifest(folder, file="../m.mnn"), "entry 0 of .* snoop_bin_0.bin"),
        (True, lambda folder: edit_manifest(folder, name="first.bias"), "entry 1 of .* a unique name"),
        (True, lambda folder: edit_manifest(folder, version=2), "has version 2"),
        (False, lambda folder: os.truncate(folder / "snoop_bin_1.bin", 61), "not a run of float32 values"),
        (
            False,
            lambda folder: os.truncate(folder / "snoop_bin_1.bin", 60),
            r"'snoop_bin_1' \[15\] .* 'first.bias' \[16\]",
        ),
        (False, lambda folder: (folder / "snoop_bin_1.bin").unlink(), "snoop_bin_1.bin is missing"),
        (False, lambda folder: (folder / "snoop_bin_3.bin").unlink(), "snoop_bin_3.bin is missing"),
    ],
)
def test_a_damaged_raw_folder(listed, damage, message, tmp_path):
    graphopt.export_weights(model := two_convolutions().write(tmp_path / "m.mnn"), folder := tmp_path / "raw")
    if not listed:
        (folder / "manifest.json").unlink()
    damage(folder)
    with pytest.raises(GraphoptError, match=message):
        graphopt.import_weights(model, folder, tmp_path / "out.mnn")


def test_files_of_other_kinds_are_told_apart(tmp_path):
    (tmp_path / "w.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "notes.txt").write_text("some words")
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive" / "data.pkl").touch()
    shutil.move(shutil.make_archive(tmp_path / "model", "zip", tmp_path, "archive"), tmp_path / "model.pt")
    cases = {"w.safetensors": "Git LFS pointer", "model.pt": "PyTorch checkpoint", "archive": "no snoop_bin_0.bin"}
    for name, message in (cases | {"absent.npz": "cannot read", "notes.txt": "in none of the formats"}).items():
        with pytest.raises(GraphoptError, match=message):
            graphopt.list_weights(tmp_path / name)
    with pytest.raises(OptionError, match="`weights` names the weight file of an MNN model"):
        graphopt.list_weights(FIXTURES / "digits.onnx", weights=tmp_path / "notes.txt")
