"""Images as samples, and a model that takes their bytes."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import graphopt
from graphopt.mnn.interface import Port
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.samples import SampleSet, with_images
from tests.support.devices import launcher
from tests.support.mnn import relative_error
from tests.support.nets import Builder
from tests.support.places import FIXTURES
from tests.support.samples import digit_images

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype="uint8")
MEAN, STD = [120.0, 110.0, 100.0], [60.0, 50.0, 40.0]
FLAGS = "--mean", "120,110,100", "--std", "60, 50, 40"


def read(path, dims=(1, 6, 8, 3), fit=None, shapes=None, mean=0, std=None, bgr=False):
    samples = with_images(path, Preprocessing.of(mean, std, bgr), fit, shapes or {})
    return [sample["x"] for sample in SampleSet(samples, [Port("x", dims, "float32")])]


def saved(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, "PNG", **options)
    return path


def test_a_folder_as_people_have_it(tmp_path):
    gray, exif = PIXELS[..., 0], Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter, clockwise
    palette = Image.fromarray(PIXELS).quantize(256)
    saved(tmp_path / "1.PNG")
    saved(tmp_path / "2.png", gray)
    saved(tmp_path / "3.png", palette)
    saved(tmp_path / "4.png", np.dstack([PIXELS, np.full_like(gray, 255)]))
    saved(tmp_path / "5.png", gray.astype("uint16") * 257)
    saved(tmp_path / "cats" / "6.png", np.rot90(PIXELS).copy(), exif=exif)
    for name in (".DS_Store", "labels.txt", "._1.PNG", "cats/6.xml"):
        (tmp_path / name).write_text("no image")
    grays = np.dstack([gray] * 3)
    expected = [PIXELS, grays, np.asarray(palette.convert("RGB")), PIXELS, grays, PIXELS]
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


def rgb_png(width, height, bits, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def enormous():
    return rgb_png(50_000, 50_000, 8)


def png_of_16_bits(pixels):
    return rgb_png(8, 6, 16, b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "16 bits"])
def test_black_ink_on_a_transparent_image_is_laid_on_white(kind, channels, tmp_path):
    is_ink, path = PIXELS[..., 0] > 128, tmp_path / "a.png"
    if kind == "palette":
        image = Image.fromarray(np.uint8(is_ink))
        image.putpalette([0] * 6)
        saved(path, image, transparency=0)
    elif kind == "16 bits":
        saved(path, np.uint16(~is_ink) * 30_000, transparency=30_000)
    else:
        saved(path, np.uint8(np.dstack([0 * is_ink] * (len(kind) - 1) + [255 * is_ink])))
    assert np.array_equal(read(path, (1, 6, 8, channels))[0][0], np.dstack([255 * ~is_ink] * channels))


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
def test_resizing_keeps_the_color_under_transparent_pixels(fit, tmp_path):
    (colors,) = read(saved(tmp_path / "rgb.png"), (1, 5, 5, 3), fit)
    (with_alpha,) = read(saved(tmp_path / "rgba.png", np.dstack([PIXELS, 0 * PIXELS[..., 0]])), (1, 5, 5, 4), fit)
    assert np.array_equal(with_alpha[..., :3], colors) and not with_alpha[..., 3].any()


def test_samples_of_one_value_are_refused(tmp_path):
    saved(tmp_path / "1.png", 0 * PIXELS)
    saved(tmp_path / "2.png", np.dstack([0 * PIXELS + 255, PIXELS[..., 0]]))  # white ink
    with pytest.raises(graphopt.OptionError, match="all one color"):
        read(tmp_path, mean=MEAN)
    saved(tmp_path / "3.png")
    assert len(read(tmp_path)) == 3
    ports, zeros, ones = [Port("x", (4,), "float32")], {"x": np.zeros(4)}, {"x": np.ones(4)}
    SampleSet([zeros, ones], ports).refuse_one_value()
    with pytest.raises(graphopt.OptionError, match="'x' is all 0"):
        SampleSet([zeros, zeros], ports).refuse_one_value()


def test_deep_images_are_read_only_if_their_scale_is_known(tmp_path):
    gray = PIXELS[..., 0].astype("uint16")
    (tmp_path / "16.png").write_bytes(png_of_16_bits(PIXELS.astype("uint16") * 257))
    assert np.array_equal(read(tmp_path / "16.png")[0][0], PIXELS)
    Image.fromarray(gray * 257).save(tmp_path / "16.tif")
    assert np.array_equal(read(tmp_path / "16.tif", (1, 6, 8, 1))[0][0, ..., 0], gray)
    (tmp_path / "12 in color.png").write_bytes(png_of_16_bits(PIXELS.astype("uint16") * 16))
    unscaled = {"12.png": gray * 16, "14.tif": gray * 64, "8.png": gray // 4}
    for name, values in (unscaled | {"32.tif": np.int32(gray), "float.tif": np.float32(gray)}).items():
        Image.fromarray(values).save(tmp_path / name)
    for name in ("12 in color.png", *unscaled, "32.tif", "float.tif"):
        with pytest.raises(graphopt.FormatError, match=f"{name}.*save it with 8 bits"):
            read(tmp_path / name)


def test_a_tiff_of_12_bits_states_its_scale(tmp_path):
    def tag(number, kind, value):
        return struct.pack("<HHII", number, kind, 1, value)

    # Three bytes hold two values, so a row of three bytes is relabeled with its width and its bits.
    Image.fromarray(np.uint8([[0xFF, 0xF8, 0x00]] * 2)).save(path := tmp_path / "a.tif")
    path.write_bytes(path.read_bytes().replace(tag(256, 4, 3), tag(256, 4, 2)).replace(tag(258, 3, 8), tag(258, 3, 12)))
    assert read(path, (1, 2, 2, 1))[0].ravel().tolist() == [255, 128] * 2


def test_every_file_of_a_folder_is_read_or_counted(tmp_path):
    folder = saved(tmp_path / "photos" / "a.png").parent
    Image.fromarray(PIXELS).save(folder / "b.jpe")
    (folder / "linked").symlink_to(saved(tmp_path / "elsewhere" / "c.png").parent)
    (folder / "loop").symlink_to(folder)
    (heic := tmp_path / "phone" / "d.HEIC").parent.mkdir()
    for path in (heic, folder / "d.HEIC"):
        path.write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    model = padded_model(tmp_path)
    report = graphopt.verify(model, model, graphopt.Verify(inputs=folder, std=255))
    assert report.samples == 3 and "1 file that graphopt did not read: 1 .heic" in report.notes[0]
    for path in (heic, heic.parent):
        with pytest.raises(graphopt.GraphoptError, match=r"HEIC image.*JPEG"):
            read(path, std=255)


def test_arrays_are_found_at_any_depth(tmp_path):
    ports = [Port("x", (1, 6, 8, 3), "float32")]
    (tmp_path / "cats").mkdir()
    np.savez(tmp_path / "cats" / "a.npz", x=PIXELS[None])
    assert len(SampleSet(tmp_path, ports)) == 1
    np.savez(tmp_path / "b.npz", x=PIXELS[None])
    saved(tmp_path / "b.png")
    samples = SampleSet(tmp_path, ports)
    assert len(samples) == 2 and "1 .png" in samples.notes[0]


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


@pytest.mark.parametrize(
    "words",
    [
        "verify MODEL --inputs PHOTOS",
        "verify MODEL --inputs PHOTOS --bgr",
        "profile --inputs PHOTOS",
        "quantize -o OUT --int8 --calibration PHOTOS",
        "optimize -o OUT --fp16-safe --calibration PHOTOS",
        "optimize -o OUT --image-input x",
    ],
)
def test_the_scale_of_pixels_is_never_guessed(words, cli, tmp_path):
    paths = {"MODEL": padded_model(tmp_path), "PHOTOS": saved(tmp_path / "photos" / "a.png"), "OUT": tmp_path / "m.mnn"}
    command, *flags = (paths.get(word, word) for word in words.split())
    result = cli(command, paths["MODEL"], *flags)
    assert result.exit_code == 2 and "--mean 127.5 --std 127.5" in result.stderr and not paths["OUT"].exists()
    assert cli(command, paths["MODEL"], *flags, "--mean", 0, "--std", 1).exit_code == 0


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
