import functools
import math
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings

import graphopt
from tests.frontends.onnx.models import random
from tests.support.command import run_command
from tests.support.idle_runtimes import IdleRuntimes
from tests.support.mnn import Runtime, run_on
from tests.support.places import FIXTURES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def run():
    """run(path, sample, api="module") gives a model's outputs on the real runtime."""
    with Runtime() as runtime:
        yield functools.partial(run_on, runtime)


@pytest.fixture(scope="session", autouse=True)
def no_progress_lines():
    """What a command prints must not depend on how busy the machine is."""
    with mock.patch("graphopt.cli.display._FIRST_LINE_DELAY", math.inf):
        yield


@pytest.fixture(scope="session", autouse=True)
def idle_runtimes():
    with IdleRuntimes().installed() as idle:
        yield idle


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    """What a test draws must not depend on the tests that its process ran before."""
    random.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(autouse=True)
def fresh_runtimes_if_marked(request, idle_runtimes):
    is_marked = request.node.get_closest_marker("fresh_runtimes") is not None
    with mock.patch.object(idle_runtimes, "is_on", idle_runtimes.is_on and not is_marked):
        yield


@pytest.fixture
def cli():
    return run_command


@pytest.fixture
def digits(tmp_path):
    return Path(shutil.copyfile(FIXTURES / "digits.mnn", tmp_path / "digits.mnn"))


@pytest.fixture
def external_digits(digits):
    graphopt.externalize(digits)
    return digits
