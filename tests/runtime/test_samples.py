"""The ways in which samples can be given. Each must mean what the same arrays mean in .npz files."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphopt
from graphopt.llm.texts import is_text
from graphopt.mnn.interface import Port
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.samples import SampleSet, with_images
from tests.support.places import FIXTURES

DIGITS = FIXTURES / "digits.mnn"
PORTS = [Port("image", (-1, 1, 8, 8), "float32")]
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8), dtype="uint8")
ARRAYS = [((pixels - 8.0) / 256).astype("float32")[None, None] for pixels in PIXELS]
SCALE = {"mean": 8, "std": 256}


class Tensor:
    """As a framework's, which can be iterated too."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        if self.array is None:
            raise TypeError("it is on a GPU")
        return self.array

    def __iter__(self):
        return iter(self.array)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for kind in ("npz", "npy", "png"):
        (folder / kind).mkdir()
    for number, array in enumerate(ARRAYS):
        np.savez(folder / f"npz/{number}.npz", image=array)
        np.save(folder / f"npy/{number}.npy", np.asfortranarray(array.astype(">f8")))
        Image.fromarray(PIXELS[number]).save(folder / f"png/{number}.png")
    for kind in ("npz", "png"):
        np.save(folder / kind / "labels.npy", [1, 2, 3])
    return folder


def paths(folder, kind):
    return sorted((folder / kind).glob(f"*.{kind}"))


FORMS = {
    "arrays": lambda folder: (ARRAYS, {}),
    "generator": lambda folder: ((Tensor(array) for array in ARRAYS), {}),
    "npy folder": lambda folder: (folder / "npy", {}),
    "npy paths": lambda folder: (list(map(str, paths(folder, "npy"))), {}),
    "npz paths": lambda folder: (tuple(paths(folder, "npz")), {}),
    "mixed": lambda folder: ([folder / "npz/0.npz", ARRAYS[1], {"image": ARRAYS[2]}], {}),
    "image paths": lambda folder: (iter(paths(folder, "png")), SCALE),
    "image folder": lambda folder: ([folder / "png"], SCALE),
}


@pytest.fixture(scope="module")
def calibrated_on_npz(folder):
    model = graphopt.load(DIGITS)
    model.quantize(4, calibration=folder / "npz")
    return graphopt.to_bytes(model)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_arrays_of_the_npz_files(form, folder):
    samples, scale = FORMS[form](folder)
    preprocessing = Preprocessing.of(scale.get("mean"), scale.get("std"), False)
    found = SampleSet(with_images(samples, preprocessing, None, {}), PORTS)
    for _ in range(2):
        for sample, expected in zip(found, SampleSet(folder / "npz", PORTS), strict=True):
            assert sample["image"].shape == (1, 1, 8, 8) and sample["image"].tobytes() == expected["image"].tobytes()


@pytest.mark.parametrize("form", ["generator", "image paths"])
def test_calibration_gives_the_same_model_and_its_samples_verify_it(form, folder, calibrated_on_npz, tmp_path):
    samples, scale = FORMS[form](folder)
    report = graphopt.quantize(DIGITS, tmp_path / "m.mnn", 4, calibration=samples, verify=True, **scale)
    assert (tmp_path / "m.mnn").read_bytes() == calibrated_on_npz and report.verification.samples == 3


def test_the_flags_take_npy_files(cli, folder, calibrated_on_npz, tmp_path):
    flags = "--calibration", folder / "npy", "--verify", "--inputs", folder / "npy/0.npy", "--json"
    result = cli("quantize", DIGITS, "-o", tmp_path / "m.mnn", "--bits", 4, *flags)
    assert (tmp_path / "m.mnn").read_bytes() == calibrated_on_npz
    assert json.loads(result.stdout)["verification"]["samples"] == 1


def test_an_array_is_one_sample(folder):
    report = graphopt.verify(DIGITS, DIGITS, graphopt.Verify(inputs=np.concatenate(ARRAYS)))
    assert (report.samples, report.input_shapes) == (1, {"image": [3, 1, 8, 8]})
    with graphopt.Runner(DIGITS) as runner:
        expected = runner.run(folder / "npz/1.npz")["logits"]
        for sample in (ARRAYS[1], Tensor(ARRAYS[1]), [ARRAYS[1]], folder / "npy/1.npy"):
            assert np.array_equal(runner.run(sample)["logits"], expected)
    assert ARRAYS[1].flags.writeable


def test_a_model_of_several_inputs_needs_names(folder):
    for samples in (ARRAYS[0], ARRAYS[:2], folder / "npy"):
        with pytest.raises(graphopt.OptionError, match=r"has 2 inputs; give each sample as a dict.*'image', 'mask'"):
            list(SampleSet(samples, [*PORTS, Port("mask", (1, 8), "int32")]))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "not NoneType"),
        (b"0.npy", "not bytes"),
        (object(), "not object"),
        ([], "is empty"),
        ([[0.5] * 8], "not list"),
        ([(ARRAYS[0], 7)], "not tuple"),
        ([""], "is empty, or is not a path"),
        (np.array(["0.npy"]), "not numbers"),
        (Tensor(None), "it is on a GPU"),
        (np.stack(ARRAYS), "an array is one sample"),
        (["a.png", "b.npy"], "a.png is an image, but b.npy is not"),
    ],
)
def test_what_is_no_sample_is_refused(samples, message):
    with pytest.raises(graphopt.OptionError, match=message):
        list(SampleSet(samples, PORTS))


def test_a_pickled_or_damaged_npy_file_is_refused(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    np.save(tmp_path / "pickled.npy", np.array([Trap()]), allow_pickle=True)
    (tmp_path / "short.npy").write_bytes((folder / "npy/0.npy").read_bytes()[:-1])
    (tmp_path / "empty.npy").touch()
    for name in ("pickled.npy", "short.npy", "empty.npy"):
        with pytest.raises(graphopt.FormatError, match=rf"{name} is not an \.npy file"):
            list(SampleSet(tmp_path / name, PORTS))
    assert not (tmp_path / "unpickled").exists()


def test_array_files_are_not_text_for_a_language_model():
    assert [is_text(given) for given in ("a.npy", "a.npz", ARRAYS[0], ["a.npy"], "a.txt")] == [False] * 4 + [True]
