import itertools
import os

import numpy as np
import pytest

import graphopt
from graphopt.runtime.runnable import Runnable
from tests.frontends.onnx.models import narrowed, one_node, reference_session
from tests.support.mnn import Runtime, relative_error

# By default models take turns at being optimized, which halves the time.
EVERY_WAY = [False, True] if "GRAPHOPT_EXHAUSTIVE" in os.environ else []


@pytest.fixture(scope="package")
def runtime():
    """With glibc, memory that the runtime reads without having written it holds junk, not a lucky zero."""
    with pytest.MonkeyPatch.context() as patch, Runtime() as runtime:
        patch.setitem(os.environ, "MALLOC_PERTURB_", "165")
        yield runtime


@pytest.fixture
def agrees(runtime, tmp_path):
    """agrees(model, *samples): loaded once and run on each in turn, the conversion gives what onnxruntime does."""
    turns = itertools.cycle([True, False, True])  # an odd cycle, as tests alternate between fixed and open shapes

    def check(model, *samples):
        session = reference_session(model)
        names = [output.name for output in model.graph.output]
        references = [session.run(names, sample) for sample in samples]
        for optimize in EVERY_WAY or [next(turns)]:
            (path := tmp_path / "model.mnn").unlink(missing_ok=True)  # replacing a file waits for the disk
            graphopt.convert(model, path, optimize=optimize)
            runtime.load(Runnable.of(path))
            for sample, reference in zip(samples, references, strict=True):
                outputs = runtime.run(narrowed(sample))
                what = f"{model.graph.node[0]} on {[value.shape for value in sample.values()]}, {optimize=}"
                for name, expected in zip(names, reference, strict=True):
                    assert outputs[name].shape == expected.shape, what
                    if model.graph.node[0].op_type == "Conv":  # Winograd spreads its error over the whole image
                        assert relative_error(expected, outputs[name]) < 1e-3, what
                    elif expected.dtype.kind == "f":
                        np.testing.assert_allclose(outputs[name], expected, rtol=1e-3, atol=1e-4, err_msg=what)
                    else:
                        np.testing.assert_array_equal(outputs[name], expected, err_msg=what)

    return check


@pytest.fixture
def op(agrees):
    """Check a node with fixed shapes on the first sample, and with open ones on all."""

    def check(name, operands, *samples, **options):
        samples = [sample if isinstance(sample, dict) else {"x": sample} for sample in samples]
        agrees(one_node(name, operands, samples[:1], **options), samples[0])
        if len(samples) > 1:
            agrees(one_node(name, operands, samples, **options), *samples, samples[0])

    return check


@pytest.fixture
def reference():
    def outputs(model, sample):
        names = [output.name for output in model.graph.output]
        return dict(zip(names, reference_session(model).run(names, sample), strict=True))

    return outputs
