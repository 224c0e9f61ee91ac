"""What the tests of several formats share."""

import numpy as np

import graphopt
from graphopt.files.load import LoadOptions
from graphopt.mnn import tables as t
from graphopt.weights.arrays import array_of
from graphopt.weights.sources import open_source


def tensors_of(source, **options):
    return {name: array_of(tensor) for name, tensor in open_source(source, LoadOptions(**options)).tensors.items()}


def assert_same_bits(got, expected):
    assert got.keys() == expected.keys() and len(got) > 0
    for name, array in expected.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape), name
        assert got[name].tobytes() == array.tobytes(), name


def npz(path, arrays):
    np.savez(path, **arrays)
    return path


def zeroed(model, output):
    """A copy of a model that has forgotten its float weights."""
    loaded = graphopt.load(model)
    weights = loaded.weights
    for name, array in weights.items():
        if array.dtype.kind == "f":
            weights[name] = np.zeros_like(array)
    loaded.save(output)
    return output


def convolve(x, weight, bias):
    """A plain convolution of [channels, height, width], with no padding."""
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(1, 2))
    return np.einsum("chwyx,ocyx->ohw", windows, weight, optimize=True) + bias[:, None, None]


def as_row(builder, x):
    """InnerProduct takes only two axes."""
    plain = builder.convert(x, t.MNN_DATA_FORMAT.NC4HW4, t.MNN_DATA_FORMAT.NCHW)
    return builder.op(t.OpType.Reshape, [plain], t.Reshape(dims=[1, -1]))
