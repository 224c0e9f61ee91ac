"""What a TFLite file may hold beside its ops, and each command on such a file."""

import io
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import graphopt
from tests.frontends.tflite.models import Graph, assert_converts, options, random_inputs, run_litert, schema
from tests.frontends.tflite.samples import KERNEL, described, filled, sparse, two_layers, widening, with_signature


def test_the_format_is_told_by_content(tmp_path):
    model, path = two_layers()[0], tmp_path / "model.onnx"
    path.write_bytes(model)
    graphopt.convert(path, tmp_path / "named.mnn")
    assert (tmp_path / "named.mnn").read_bytes() == assert_converts(model, tmp_path).read_bytes()


def test_no_transpose_is_left(tmp_path):
    report = graphopt.inspect(assert_converts(two_layers()[0], tmp_path))
    assert report.op_counts == {"Input": 1, "ConvertTensor": 2, "Convolution": 2}
    assert [(port.shape, port.layout) for port in report.inputs] == [([-1, 6, 5, 3], "NHWC")]


def test_float16_stays_float16(tmp_path):
    path = assert_converts(two_layers("float16")[0], tmp_path)
    assert [each.encoding for each in graphopt.inspect(path).encodings] == ["float16"]


def test_weights_past_the_flatbuffer(tmp_path):
    plain, g = two_layers()
    buffer = next(each for each in g.model.buffers if each.data is not None)
    data, buffer.data = buffer.data.tobytes(), None
    buffer.offset, buffer.size = 4096, len(data)
    model = g.returns(*g.table.outputs).ljust(4096, b"\0") + data
    assert assert_converts(model, tmp_path).read_bytes() == assert_converts(plain, tmp_path).read_bytes()
    with pytest.raises(graphopt.FormatError, match="cut short: a buffer ends at byte"):
        graphopt.inspect(model[:-1])


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(block, tmp_path):
    assert_converts(sparse(block), tmp_path)


def test_signature_names(tmp_path):
    _, g = two_layers()
    graphopt.convert(with_signature(g, "pixels", "scores"), tmp_path / "a.mnn", verify=True)
    report = graphopt.inspect(tmp_path / "a.mnn")
    assert (report.inputs[0].name, report.outputs) == ("pixels", ["scores"])
    graphopt.convert(with_signature(g, "x", "x"), tmp_path / "b.mnn", verify=True)
    assert graphopt.inspect(tmp_path / "b.mnn").outputs == [f"x_{g.table.outputs[0]}"]


def test_other_signatures_are_named(tmp_path):
    _, g = two_layers()
    with_signature(g, "x", "y")
    other = Graph(g)
    other.returns(other.input((1,)))
    g.model.signatureDefs.append(filled(schema.SignatureDefT(), signatureKey="decode", subgraphIndex=1))
    report = graphopt.convert(g.returns(*g.table.outputs), tmp_path / "model.mnn")
    assert "only its first graph is converted, which leaves out the signature 'decode'" in report.notes


@pytest.mark.parametrize("activation", ["LOGISTIC", "MAXIMUM"])
def test_padded_channels_need_no_conversion(activation, tmp_path):
    report = graphopt.inspect(assert_converts(widening(16, activation), tmp_path))
    assert (report.op_counts["ConvertTensor"], report.op_counts["Padding"]) == (2, 1)
    assert "Permute" not in report.op_counts


@pytest.mark.parametrize("channels", [6, 12, 24])
@pytest.mark.parametrize(("activation", "cut_off"), [("LOGISTIC", 0), ("MAXIMUM", 0), ("RELU", 0), ("RELU", 3)])
def test_zeros_after_a_group_of_channels_that_is_not_full(channels, activation, cut_off, tmp_path):
    """MNN takes its short cut only with a batch of 1."""
    model = widening(channels, activation, cut_off)
    inputs = {name: values[:1] for name, values in random_inputs(model).items()}
    for optimize in (False, True):
        assert_converts(model, tmp_path, inputs, optimize=optimize)


def test_input_shapes_and_outputs(tmp_path):
    model, path = two_layers()[0], tmp_path / "model.mnn"
    graphopt.convert(model, path, input_shapes={"image": [2, 9, 4, 3]}, outputs=["hidden"], verify=True)
    assert graphopt.run(path, np.ones((2, 9, 4, 3), np.float32))["hidden"].shape == (2, 9, 4, 8)
    with pytest.raises(graphopt.OptionError, match="nearest names are 'hidden'"):
        graphopt.convert(model, path, outputs=["hiden"])
    with pytest.raises(graphopt.OptionError, match="inputs are 'image'"):
        graphopt.convert(model, path, input_shapes={"x": [1]})


def test_verify_tells_another_model(tmp_path):
    model, g = two_layers()
    path = assert_converts(model, tmp_path)
    assert graphopt.verify(model, path).ok
    g.table.operators[0].builtinOptions.fusedActivationFunction = 0
    report = graphopt.verify(g.returns(*g.table.outputs), path)
    assert not report.ok


def test_all_refusals_come_at_once(tmp_path):
    g = Graph()
    x = g.op(
        "MAX_POOL_2D",
        [g.input((1, 4, 4, 2))],
        options("Pool2D", filterHeight=1, filterWidth=1, strideH=1, strideW=1),
        name="pooled",
    )
    model = g.returns(g.op("SKIP_GRAM", [g.op("TransformLandmarks", [x])]))
    with pytest.raises(graphopt.UnsupportedError, match=r"TransformLandmarks .* SKIP_GRAM .* pooled$"):
        graphopt.convert(model, tmp_path / "model.mnn")
    report = graphopt.inspect(model).tflite
    assert not report.converts and len(report.refusals) == 2


def test_labels_and_normalization(tmp_path):
    model, path = described(), tmp_path / "model.mnn"
    files = {"result.labels": "cat\nchat noir é\n", "notes.txt": "hello"}
    expected = {"image.mean": "127.5", "image.std": "50.0,60.0,70.1", **files}
    assert graphopt.inspect(assert_converts(model, tmp_path)).metadata == expected

    graphopt.convert(model, path, image_input="image", verify=True, force=True)
    assert graphopt.inspect(path).metadata == files
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 5, 3), np.uint8)
    wanted = run_litert(model, {"image": np.float32((pixels - 127.5) / [50, 60, 70.1])})
    np.testing.assert_allclose(graphopt.run(path, pixels)["result"], wanted["result"], atol=1e-4)


def test_a_zip_is_bounded_and_may_be_damaged(tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr("huge.txt", bytes(17 << 20))
        files.writestr("binary", b"\xff")
    report = graphopt.convert(two_layers()[0] + archive.getvalue(), tmp_path / "a.mnn")
    assert "leaves out 'huge.txt'" in " ".join(report.notes) and "'binary'" in " ".join(report.notes)
    assert graphopt.inspect(tmp_path / "a.mnn").metadata == {}
    report = graphopt.convert(described().replace(b"hello", b"jello"), tmp_path / "b.mnn")
    assert "the zip at its end is left out" in " ".join(report.notes)


def test_quantizing_on_the_way(tmp_path):
    assert_converts(two_layers()[0], tmp_path, tolerance=0.1, bits=8, plain=True, verify=True)


def test_exporting_weights(tmp_path):
    _, g = two_layers()
    g.constant([[2, -4], [1, 3]], "int8", name="table", scale=[0.5, 2])
    graphopt.export_weights(g.returns(*g.table.outputs), tmp_path / "w.safetensors")
    exported = load_file(tmp_path / "w.safetensors")
    np.testing.assert_array_equal(exported["kernel"], KERNEL.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(exported["table"], np.float32([[1, -2], [2, 6]]))


def test_labels_that_were_cut_off_are_named(tmp_path):
    assert "labels.txt" not in " ".join(graphopt.convert(described(), tmp_path / "a.mnn").notes)
    report = graphopt.convert(described()[:-30], tmp_path / "b.mnn")
    assert "its metadata names 'labels.txt', which the result lacks" in " ".join(report.notes)


def test_verify_runs_at_the_converted_size(tmp_path):
    model, path = two_layers()[0], tmp_path / "model.mnn"
    graphopt.convert(model, path, input_shapes={"image": [1, 9, 4, 3]})
    g = two_layers()[1]
    g.table.tensors[g.table.inputs[0]].shapeSignature = None  # a fixed batch too
    report = graphopt.verify(g.returns(*g.table.outputs), path)
    assert report.ok and report.input_shapes == {"image": [1, 9, 4, 3]}


def test_a_shape_with_the_channels_first_is_pointed_out(tmp_path):
    with pytest.raises(graphopt.UnsupportedError, match=r"First check .* declares \[-1, 6, 5, 3\], .* NHWC"):
        graphopt.convert(two_layers()[0], tmp_path / "model.mnn", input_shapes={"image": [1, 3, 6, 5]})


def test_inspect_names_the_state():
    g = Graph()
    handle = g.op("VAR_HANDLE", [], options("VarHandle", sharedName="total"), dtype="resource")
    total = g.op("ADD", [g.op("READ_VARIABLE", [handle], shape=(2,)), g.input((2,))])
    g.op("ASSIGN_VARIABLE", [handle, total], outputs=[])
    assert graphopt.inspect(g.returns(total)).tflite.state == ["total"]
    assert graphopt.inspect(two_layers()[0]).tflite.state == []


def test_listed_weights_are_not_called_an_export():
    assert graphopt.list_weights(two_layers()[0]).notes == ["the shapes are TFLite's, with the channels last"]


def test_a_damaged_table_is_named():
    with pytest.raises(graphopt.FormatError, match="cut short: the Model table"):
        graphopt.inspect(b"\0\1\0\0TFL3" + bytes(8))
