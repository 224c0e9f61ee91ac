"""A damaged file converts or gets one of our own errors. `python -m tests.fuzz tflite` searches further."""

import random

import pytest

import graphopt
from tests.frontends.tflite.samples import seeds, two_layers


def mutated(model, rng):
    """Most small numbers in a file are its structure, so those are what changes."""
    data = bytearray(model)
    places = [at for at in range(8, len(data) - 4, 2) if data[at + 1] in (0, 255)]
    for at in rng.sample(places, rng.randint(1, 2)):
        data[at + rng.choice([0, 0, 0, 1])] = rng.choice([0, 1, 2, 3, 4, 8, 127, 255, rng.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize("number", range(3))
def test_changed_bytes(number, tmp_path):
    model, rng, refused = seeds()[number], random.Random(number), 0
    for attempt in range(100):
        damaged = mutated(model, rng)
        try:
            graphopt.list_weights(damaged)
            graphopt.convert(damaged, tmp_path / f"{attempt}.mnn")
        except graphopt.GraphoptError as error:
            assert not isinstance(error, graphopt.PassError)
            refused += 1
    assert 0 < refused < 100


def test_a_file_that_is_cut_short(tmp_path):
    model, path = two_layers()[0], tmp_path / "model.tflite"
    for size in range(8, len(model) - 8, 97):
        path.write_bytes(model[:size])
        with pytest.raises(graphopt.FormatError, match=r"model\.tflite: a TFLite model that is damaged or cut short"):
            graphopt.convert(path, tmp_path / "model.mnn")


@pytest.mark.parametrize(("content", "words"), [(b"<html>Not found", "an HTML"), (bytes(64), "damaged at its start")])
def test_a_file_that_only_has_the_name(content, words, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content)
    with pytest.raises(graphopt.FormatError, match=f"not a TFLite model: it is {words}"):
        graphopt.convert(path, tmp_path / "model.mnn")
