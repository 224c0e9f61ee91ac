"""Bad input, and paths that a model should not be able to reach."""

import contextlib
import os
import random

import pytest

import graphopt
from tests.support.mnn import stored_net
from tests.support.nets import Builder, two_convolutions, write
from tests.support.placement_cases import MOVABLE
from tests.support.places import FIXTURES, listing, weights_of

DIGITS = (FIXTURES / "digits.mnn").read_bytes()
NOT_MODELS = {
    "empty": (b"", "the file is empty"),
    "cut": (DIGITS[: len(DIGITS) // 2], "cut short"),
    "tiny": (b"abc", "too short"),
    "zeros": (bytes(4096), "not an MNN model"),
    "onnx": ((FIXTURES / "digits.onnx").read_bytes(), "an ONNX model"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(range(200)), "a TFLite model"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
}


def assert_one_line(result, *words):
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert all(str(word) in result.stderr for word in words), result.stderr


@pytest.mark.parametrize("command", ["externalize", "inline", "inspect", "check"])
@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_no_model(kind, command, cli, tmp_path):
    content, words = NOT_MODELS[kind]
    (tmp_path / "m.mnn").write_bytes(content)
    assert_one_line(cli(command, tmp_path / "m.mnn"), tmp_path / "m.mnn", words)
    assert listing(tmp_path) == ["m.mnn"] and (tmp_path / "m.mnn").read_bytes() == content


def test_wrong_paths(external_digits, cli, tmp_path):
    assert_one_line(cli("inline", tmp_path / "none.mnn"), "none.mnn", "cannot read")
    assert_one_line(cli("inline", tmp_path), "a folder")
    assert_one_line(cli("inline", weights_of(external_digits)), "a weight file; name the model, digits.mnn")
    assert_one_line(cli("inline", external_digits, "-o", tmp_path / "no" / "m.mnn"), "does not exist")
    assert_one_line(cli("inline", external_digits, "-o", tmp_path), "it is a folder")
    assert listing(tmp_path) == ["digits.mnn", "digits.mnn.weight"]


@pytest.mark.parametrize("flags", [[], ["--ignore-fingerprint"]])
def test_a_short_or_missing_weight_file(flags, external_digits, cli):
    os.truncate(weights_of(external_digits), 5000)
    assert_one_line(cli("inline", external_digits, *flags), "digits.mnn.weight is too short", "5,000 bytes")
    weights_of(external_digits).write_bytes(NOT_MODELS["lfs"][0])
    assert_one_line(cli("inline", external_digits, *flags), "Git LFS pointer")
    weights_of(external_digits).unlink()
    assert_one_line(cli("externalize", external_digits, *flags), "digits.mnn.weight is missing")


def pair(folder, **changes):
    """An external model whose last op has been tampered with."""
    folder.mkdir(exist_ok=True)
    path = two_convolutions().write(folder / "m.mnn")
    graphopt.externalize(path)
    net = stored_net(path)
    op = net.oplists[-1]
    for field, value in changes.items():
        setattr(op.main if field == "external" else op, field, value)
    return write(net, path)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"external": [-8, 4608, 32]}, "negative"),
        ({"external": [0, -4, 32]}, "negative"),
        ({"external": [2**63 - 1, 2**63 - 4, 32]}, "overflowing"),
        ({"external": [0, 4607, 32]}, "whole number of elements"),
        ({"external": [0, *[4] * 8]}, "8 segments"),
        ({"inputIndexes": [2]}, "cycle"),
        ({"inputIndexes": [77]}, "tensor 77"),
        ({"externalPath": ""}, "empty"),
    ],
)
def test_a_model_that_makes_no_sense(changes, words, cli, tmp_path):
    assert_one_line(
        cli("externalize", pair(tmp_path, **changes), "-o", tmp_path / "out.mnn"), "m.mnn", "'second'", words
    )
    assert listing(tmp_path) == ["m.mnn", "m.mnn.weight"]
    assert cli("check", tmp_path / "m.mnn").exit_code == 1


def test_a_file_of_2_gib(cli, tmp_path):
    (tmp_path / "m.mnn").write_bytes(DIGITS)
    os.truncate(tmp_path / "m.mnn", 2**31)
    assert_one_line(cli("inspect", tmp_path / "m.mnn"), "2 GiB")


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_an_external_path_leaves_the_folder_only_if_allowed(way, cli, tmp_path):
    outside = tmp_path / "outside.bin"
    paths = {"parent": "../outside.bin", "absolute": str(outside), "link": "link", "linked folder": "up/outside.bin"}
    model = pair(tmp_path / "model", externalPath=paths[way])
    outside.write_bytes(weights_of(model).read_bytes())
    (model.parent / "link").symlink_to(outside)
    (model.parent / "up").symlink_to(tmp_path)
    assert_one_line(cli("inline", model), "outside the model's folder", "--allow-outside-paths")
    assert cli("inline", model, "--allow-outside-paths").exit_code == 0


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_hugging_face_cache_just_works(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    pair(blobs, externalPath="part.bin").rename(blobs / "aa")
    (blobs / "m.mnn.weight").rename(blobs / "bb")
    for name, blob in {"m.mnn": "aa", "m.mnn.weight": "bb", "part.bin": "bb"}.items():
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert graphopt.diff(snapshot / "m.mnn", two_convolutions().write(tmp_path / "plain.mnn")).same


@pytest.mark.parametrize("case", ["subgraphs_of_if", "Convolution_sparse_packed", "sparse_float", "calibrated_int8"])
@pytest.mark.parametrize("external", [False, True])
def test_mutated_files_raise_only_our_errors(case, external, tmp_path):
    b = Builder()
    MOVABLE[case](b)
    path = b.write(tmp_path / "m.mnn")
    weights = graphopt.externalize(path) and weights_of(path).read_bytes() if external else None
    original, chance, loaded = path.read_bytes(), random.Random(case), 0
    for number in range(250):
        data = bytearray(original)
        for _ in range(chance.randint(1, 4)):
            data[chance.randrange(min(len(data), 2000))] = chance.choice([0, 1, 4, 127, 255, chance.randrange(256)])
        with contextlib.suppress(graphopt.GraphoptError):
            graphopt.inspect(data)
            graphopt.check(data, weights=weights)
            graphopt.load(data, weights=weights).save(tmp_path / f"{number}.mnn", external=not external)
            loaded += 1
    assert 0 < loaded < 250
