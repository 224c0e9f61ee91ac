"""Run versions of the model that is being quantised."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphopt.errors import RunError
from graphopt.graph.program import Program
from graphopt.mnn.records import records
from graphopt.mnn.saving import save_document
from graphopt.passes.externalize import Externalize
from graphopt.passes.quantize.layers import Layer, put_weights
from graphopt.quant.compensated import Rounded
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target

# The runtime holds an inline model twice while it loads it.
_LARGEST_INLINE = 128 << 20
TWO_THREADS = Target(threads=2)


@contextmanager
def trial(
    program: Program, results: Mapping[Layer, Rounded], *, external: bool | None = None
) -> Iterator[tuple[Runnable, int]]:
    """A temporary copy of the model with these layers replaced, and the size of its files."""
    version = program.copy()
    net = version.document.net
    put_weights(version, results)
    if external or (external is None and sum(record.nbytes for record in records(net)) > _LARGEST_INLINE):
        Externalize().run(version)
    folder = Path(tempfile.mkdtemp(prefix="graphopt-"))
    try:
        written = save_document(version.document, folder / "trial.mnn")
        job = Runnable.of(folder / "trial.mnn", program.document.name, net=net)
        yield job, written.model_bytes + (written.weight_bytes or 0)
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # on Windows the runtime may still hold it


class Judge:
    """Measures a version's outputs against the original's, on samples that it keeps in memory."""

    def __init__(self, runtime: Runtime, original: Runnable, samples: Sequence[Arrays]) -> None:
        runtime.load(original.on(TWO_THREADS))
        self._samples = samples
        self._expected = [runtime.run(sample) for sample in samples]
        if not all(np.isfinite(array).all() for array in itertools.chain(*(e.values() for e in self._expected))):
            raise RunError(
                f"{original.name} gives NaN or infinity on a calibration sample, so no error can be measured"
            )

    def __len__(self) -> int:
        return len(self._samples)

    def error(self, loaded: Runtime, at_most: int | None = None) -> float:
        """The relative L2 error of the worst output, over all the samples together, or `at_most` of them."""
        errors, norms = dict.fromkeys(self._expected[0], 0.0), dict.fromkeys(self._expected[0], 0.0)
        step = math.ceil(len(self) / (at_most or len(self)))
        for sample, expected in zip(self._samples[::step], self._expected[::step], strict=True):
            for name, array in loaded.run(sample).items():
                wanted = expected[name].astype(np.float64)
                is_comparable = array.shape == wanted.shape and np.isfinite(array).all()
                errors[name] += float(np.square(array - wanted).sum()) if is_comparable else math.inf
                norms[name] += float(np.square(wanted).sum())
        return max(math.sqrt(errors[name] / max(norms[name], 1e-300)) for name in errors)
