"""The other runtimes that users have: emulated ARM cores and older releases."""

import os
from pathlib import Path

import pytest

import graphopt

CORES = ("a53", "a76", "i8mm")
WITH_FLOAT16 = ("a76", "i8mm")
RELEASES = ("mnn-3.0.0", "mnn-3.5.0")
_ON_DEVICES = {"fallback", "width", "min-runtime", "gpu", "vulkan", "opencl", "npu"}


def launcher(name):
    """The program that acts as that runtime's Python. Skips the test without it."""
    path = Path(os.environ.get("GRAPHOPT_RUNTIMES", "."), name)
    if "GRAPHOPT_RUNTIMES" not in os.environ:
        pytest.skip("GRAPHOPT_RUNTIMES does not name a folder made by tests/devices/make_runtimes.sh")
    assert path.is_file(), f"{path} is missing"
    return str(path.absolute())


def faults(path):
    """What `check` finds that matters on a CPU."""
    return [finding for finding in graphopt.check(path).findings if finding.code not in _ON_DEVICES]


def avoidable(path):
    """Those, and the hazards on GPUs that another spelling would avoid."""
    return [finding for finding in graphopt.check(path).findings if finding.code not in _ON_DEVICES - {"gpu"}]
