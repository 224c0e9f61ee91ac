"""A Runner in a program that has threads, forks, or forgets to close it."""

import gc
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import graphopt
from tests.support.nets import Builder
from tests.support.places import FIXTURES, ROOT

pytestmark = pytest.mark.fresh_runtimes

DIGITS = FIXTURES / "digits.mnn"


@pytest.fixture(scope="module")
def negation():
    b = Builder()
    b.unary("NEG", b.plain_input(4))
    with graphopt.Runner(graphopt.to_bytes(b.net())) as runner:
        yield lambda x: runner.run(x)[runner.outputs[0]]


def test_each_thread_gets_its_own_outputs(negation):
    inputs = [np.full(30_000, number, "float32") for number in range(12)]  # more than a pipe holds
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(negation, inputs)), np.negative(inputs))


def test_nan_and_infinity_are_passed_on_but_not_made(negation):
    np.testing.assert_array_equal(negation(np.array([np.nan, np.inf, -np.inf, 1])), [np.nan, -np.inf, np.inf, -1])
    with pytest.raises(graphopt.OptionError, match="float32, cannot hold"):
        negation(np.array([1e300, 0, 0, 0]))


def test_a_blank_image_can_be_run(tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "black.png")
    with graphopt.Runner(DIGITS, std=255) as runner:
        assert runner.run(tmp_path / "black.png")["logits"].shape == (1, 10)


def test_a_failed_run_does_not_bring_in_another_model(digits):
    with graphopt.Runner(digits) as runner:
        graphopt.quantize(digits, digits, 2, plain=True)
        with pytest.raises(graphopt.RunError):
            runner.run(np.ones((1, 1, 30, 30)))
        with pytest.raises(graphopt.RunError, match="has changed since"):
            runner.run(np.ones((1, 1, 8, 8)))


def test_weights_that_change_under_a_runner_are_refused(external_digits):
    with graphopt.Runner(external_digits) as runner:
        graphopt.quantize(external_digits, external_digits, 2, plain=True)
        with pytest.raises(graphopt.RunError, match=r"\.weight has changed"):
            runner.run(np.ones((1, 1, 8, 8)))


def test_onnxruntime_takes_no_settings_of_mnn():
    with pytest.raises(graphopt.OptionError, match="is an ONNX model"):
        graphopt.Runner(FIXTURES / "digits.onnx", low_memory=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it asks after a process with a signal")
def test_a_forgotten_runner_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runner = graphopt.Runner(DIGITS.read_bytes())
    worker = runner._runtime._child._process.pid
    assert list(tmp_path.iterdir())
    del runner
    gc.collect()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


FORKING = """
import os, sys, numpy, graphopt
runner, x = graphopt.Runner(sys.argv[1]), numpy.ones((1, 1, 8, 8))
if not os.fork():
    try:
        runner.run(x)
    except graphopt.RunError as error:
        print(error)
    runner.close()
    sys.exit()
os.wait()
never_closed = graphopt.Runner(open(sys.argv[1], "rb").read())
print(runner.run(x)["logits"].shape, len(os.listdir(os.environ["TMPDIR"])))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_process_neither_uses_nor_ends_its_parents_runner(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", FORKING, DIGITS], capture_output=True, cwd=ROOT, env=environment)
    assert b"belongs to another process" in done.stdout and b"(1, 10) 1" in done.stdout, done.stderr
    assert not list(tmp_path.iterdir())
