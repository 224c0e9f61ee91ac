"""Pictures as samples, and a model that takes their bytes."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import graphopt
from graphopt.mnn.interface import Port
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.samples import SampleSet, with_pictures
from tests.support.devices import launcher
from tests.support.mnn import relative_error
from tests.support.nets import Builder
from tests.support.places import FIXTURES
from tests.support.samples import digit_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype="uint8")
MEAN, STD = [120.0, 110.0, 100.0], [60.0, 50.0, 40.0]
FLAGS = "--mean", "120,110,100", "--std", "60, 50, 40"


def read(path, dims=(1, 6, 8, 3), fit=None, shapes=None, mean=None, std=None, bgr=False):
    samples = with_pictures(path, Preprocessing.of(mean, std, bgr), fit, shapes or {})
    return [sample["x"] for sample in SampleSet(samples, [Port("x", dims, "float32")])]


def saved(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, "PNG", **options)
    return path


def test_a_folder_as_people_have_it(tmp_path):
    grey, exif = PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter, clockwise
    palette = Image.fromarray(PIXELS).quantize(256)
    saved(tmp_path / "1.PNG")
    saved(tmp_path / "2.png", grey)
    saved(tmp_path / "3.png", palette)
    saved(tmp_path / "4.png", np.dstack([PIXELS, grey]))
    saved(tmp_path / "5.png", grey.astype("uint16") * 257)
    saved(tmp_path / "cats" / "6.png", np.rot90(PIXELS).copy(), exif=exif)
    for name in (".DS_Store", "labels.txt", "._1.PNG", "cats/6.xml"):
        (tmp_path / name).write_text("no picture")
    greys = np.dstack([grey] * 3)
    expected = [PIXELS, greys, np.asarray(palette.convert("RGB")), PIXELS, greys, PIXELS]
    assert np.array_equal(np.concatenate(read(tmp_path)), expected)


def test_layout_channels_and_batch_follow_the_model(tmp_path):
    path = saved(tmp_path / "a.png")
    (first,) = read(path, (2, 3, 6, 8), mean=MEAN, std=STD, bgr=True)
    assert np.allclose(first, [((PIXELS[..., ::-1] - MEAN) / STD).transpose(2, 0, 1)] * 2)
    assert np.array_equal(read(path, (1, 6, 8))[0][0], Image.fromarray(PIXELS).convert("L"))
    assert [read(path, dims)[0].shape for dims in ((-1, 3, -1, -1), (1, 3, 12, -1))] == [(1, 3, 6, 8), (1, 3, 12, 16)]
    assert read(path, (-1, 3, -1, -1), shapes={"x": [1, 3, 5, 9]})[0].shape == (1, 3, 5, 9)


@pytest.mark.parametrize(
    ("fit", "row", "column"),
    [
        ("stretch", [10, 200, 200, 10], [200] * 4),
        ("crop", [200] * 4, [200] * 4),
        ("letterbox", [10, 200, 200, 10], [0, 200, 200, 0]),
    ],
)
def test_each_fit(fit, row, column, tmp_path):
    wide = np.tile(np.uint8([10, 200, 200, 10]).repeat(100), (200, 1))
    values = read(saved(tmp_path / "a.png", wide), (1, 40, 40, 1), fit)[0][0, ..., 0]
    assert (values[20, 5::10].tolist(), values[5::10, 20].tolist()) == (row, column)


def enormous():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda data: data[:90], "truncated"), (lambda data: b"", "damaged"), (lambda data: enormous(), "pixels")],
)
def test_a_bad_picture_is_named(spoil, words, tmp_path):
    (tmp_path / "bad.png").write_bytes(spoil(saved(tmp_path / "a.png").read_bytes()))
    with pytest.raises(graphopt.FormatError, match=f"bad.png.*{words}"):
        read(tmp_path)


def padded_model(folder, layout=Layout.NC4HW4, channels=3):
    b = Builder()
    x = b.input(*((1, 6, 8, channels) if layout == Layout.NHWC else (1, channels, 6, 8)), layout=layout)
    b.conv(
        x if layout == Layout.NC4HW4 else b.convert(x, layout, Layout.NC4HW4), channels, 32, padX=1, padY=1, name="y"
    )
    return b.write(folder / "float.mnn")


@pytest.mark.parametrize("python", [None, "a76", "mnn-3.0.0"])
@pytest.mark.parametrize(("bgr", "alpha"), [(False, False), (True, True)])
@pytest.mark.parametrize("layout", [Layout.NC4HW4, Layout.NCHW, Layout.NHWC])
def test_a_model_that_takes_pixels(layout, bgr, alpha, python, run, tmp_path):
    source, out = padded_model(tmp_path, layout), tmp_path / "m.mnn"
    settings = graphopt.Verify(python=python and launcher(python), precision="low" if python == "a76" else "high")
    graphopt.optimize(source, out, image_input="x", mean=MEAN, std=STD, bgr=bgr, alpha=alpha, verify=settings)
    (port,) = graphopt.inspect(out).inputs
    assert (port.name, port.dtype, port.shape) == ("x", "uint8", [1, 6, 8, 3 + alpha])
    pixels = np.stack([PIXELS[:5], PIXELS[1:]])  # it is still open to other sizes
    floats = np.float32((pixels[..., :: -1 if bgr else 1] - MEAN) / STD)
    expected = run(source, {"x": floats if layout == Layout.NHWC else floats.transpose(0, 3, 1, 2).copy()})["y"]
    given = np.concatenate([pixels, pixels[..., : int(alpha)]], -1)
    for api in ("module", "session"):
        assert relative_error(expected, run(out, {"x": given}, api)["y"]) < 1e-5


def test_from_the_command_line(cli, tmp_path):
    source, folder, out = padded_model(tmp_path), saved(tmp_path / "photos" / "a.png").parent, tmp_path / "m.mnn"
    assert cli("quantize", source, "-o", out, "--int8", "--calibration", folder, *FLAGS, "--verify").exit_code == 0
    assert cli("cut", source, "-o", out, "--outputs", "y", "--verify", "--samples", folder, *FLAGS).exit_code == 0
    assert (
        cli("optimize", source, "-o", out, "--image-input", "x", *FLAGS, "--verify", "--inputs", folder).exit_code == 0
    )
    assert cli("verify", source, out, "--inputs", folder, *FLAGS).exit_code == 0
    assert cli("verify", source, out, "--inputs", folder, *FLAGS, "--bgr").exit_code == 1
    assert "from 0 to 255" in json.loads(cli("verify", source, source, "--inputs", folder, "--json").stdout)["notes"][0]


def test_converting_to_pixels_and_int8_at_once(cli, tmp_path):
    for number, image in enumerate(digit_images(held_out=False)[0][:30]):
        saved(tmp_path / "photos" / f"{number}.png", np.uint8(image[0] * 255))
    flags = "--image-input", "image", "--std", 255, "--int8", "--calibration", tmp_path / "photos", "--verify"
    result = cli(
        "convert", FIXTURES / "digits.onnx", "-o", tmp_path / "m.mnn", *flags, "--input-shape", "image=1,1,8,8"
    )
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["optimize", "--mean", 1], "--verify"),
        (["optimize", "--image-input", "z"], "inputs are 'x'"),
        (["optimize", "--alpha"], "need --image-input"),
        (["optimize", "--image-input", "x", "--mean", "1,2"], "one for each channel"),
        (["optimize", "--image-input", "x", "--std", 0], "above 0"),
        (["optimize", "--verify", "--mean", 1], "name some with --inputs"),
        (["quantize", "--bits", 8, "--calibration", "a.npz", "--mean", 1], "are arrays"),
    ],
)
def test_settings_that_make_no_sense(flags, words, cli, tmp_path):
    result = cli(flags[0], padded_model(tmp_path), "-o", tmp_path / "m.mnn", *flags[1:])
    assert result.exit_code == 2 and words in result.stderr
