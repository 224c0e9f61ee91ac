"""MNN's own runtime and converter, which judge our work."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphopt.mnn.model_file import read_net
from graphopt.runtime import process
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.wire.flatbuf.compare import differences


class Runtime(process.Runtime):
    """With the other ways in which users load a model."""

    WORKER_FILES = (*process.Runtime.WORKER_FILES, Path(__file__).with_name("engines.py"))


def run_on(runtime, path, sample, api="module", outputs=None, **target):
    model = replace(Runnable.of(Path(path)), engine=api, target=Target(**target))
    runtime.load(model.giving(outputs or model.outputs))
    return runtime.run(sample)


def stored_net(path):
    """A file's tables, with nothing bound or removed."""
    return read_net(Path(path).read_bytes())


def field_differences(a, b):
    return list(differences(stored_net(a), stored_net(b)))


def assert_identical(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert np.isfinite(a[name]).all() and a[name].any(), f"{name} says nothing about the weights"
        assert a[name].shape == b[name].shape and a[name].tobytes() == b[name].tobytes(), name


def relative_error(reference, other):
    assert reference.shape == other.shape
    return np.linalg.norm(reference.astype("float64") - other) / np.linalg.norm(reference.astype("float64"))


def mnnconvert(source, *arguments):
    """Run the converter without its script, which contacts its maker's servers."""
    framework = "ONNX" if str(source).endswith(".onnx") else "MNN"
    command = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)", "-f", framework]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [*command, "--modelFile", source, *map(str, arguments)], cwd=scratch, capture_output=True, check=True
        )
