"""Inputs for the fixtures and the third-party models."""

import numpy as np

from graphopt.mnn.interface import interface_of
from graphopt.runtime.input_arrays import seeded_sample
from tests.support.mnn import stored_net


def sample_for(path, **shapes):
    ports = interface_of(stored_net(path)).inputs
    if "silero" in path.name:
        sample = seeded_sample(ports, {"input": [1, 576], "state": [2, 1, 128]} | shapes)
        return sample | {"sr": np.array(16000, "int32")}
    return seeded_sample(ports, shapes)


def digit_images(held_out):
    """The images and labels that the digits fixture was, or was not, trained on."""
    from sklearn.datasets import load_digits

    data, part = load_digits(), slice(1400, None) if held_out else slice(1400)
    return (data.images[part, None] / 16).astype("float32"), data.target[part]
