"""Run versions of the model that is being quantized, and measure their error."""

import queue
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from graphopt.errors import file_errors
from graphopt.graph.program import Program
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import scopes
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.threads import WORKERS
from graphopt.quantization.apply import put_convolution, put_weights
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.process import Runtime
from graphopt.runtime.reference import Reference
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import Progress, write_payloads
from graphopt.wire.flatbuf.table import Table, changed
from graphopt.wire.flatbuf.writer import encode

# Ranking layers needs only the order of magnitude of their errors, and trying each layer is most of the time.
PROBE_SAMPLES = 3
_MAX_RUNTIMES = 4  # at a time, since each holds a whole model

Results = Mapping[Layer, Rounded]


class SearchErrors(NamedTuple):
    choosing: float  # on the samples by which the search chose
    unseen: float  # on those that had no part in anything


class Trials:
    def __init__(self, program: Program, original: Runnable) -> None:
        """`original` is a snapshot of the program."""
        self._program, self.original = program, original
        self._stored = read_net(SourceFile(original.path))

    @contextmanager
    def whole(self, results: Results, *, external: bool) -> Iterator[Runnable]:
        """The model as it would be saved with these layers replaced."""
        version = self._program.copy()
        put_weights(version, results)
        with snapshot(version.document, external=external) as model:
            yield model

    @contextmanager
    def patched(self, results: Results) -> Iterator[Runnable]:
        """For a few layers: a model file that holds those, and takes the rest from the original's weight file."""
        if any(layer.role != "convolution" for layer in results):  # which takes other ops
            with self.whole(results, external=True) as model:
                yield model
            return
        substitutes: dict[Table, Table] = {}
        for layer, rounded in results.items():
            stored_op = scopes(self._stored)[layer.place.graph].ops[layer.place.op]
            old = Weights.of(layer.op)
            assert old is not None
            weights = Weights(layer.op, changed(old.table, common=changed(old.common)))
            put_convolution(replace(self._program.document, companions=None), layer, weights, rounded)
            substitutes[stored_op] = changed(stored_op, main=weights.table)
        path = self.original.path.with_name("{}-{}.mnn".format(*next(iter(results)).place))
        with file_errors("write to", "the temporary folder"):
            write_payloads(path, encode(self._stored, substitutes), None, None)
        yield replace(self.original, path=path)
        with suppress(OSError):  # on Windows the runtime may still hold it
            path.unlink()


def errors_alone(
    changes: Mapping[Layer, Results],
    version: Callable[[Results], AbstractContextManager[Runnable]],
    reference: Reference,
    progress: Progress,
    at_most: int | None = None,
) -> dict[Layer, float]:
    """For each layer, the error of the version with only its changes. Each is tried on whichever runtime is idle."""
    idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()

    def error_of(results: Results) -> float:
        runtime = idle.get()
        try:
            with version(results) as model:
                runtime.load(model.giving(reference.judge.outputs))
                return reference.error(runtime, at_most)
        finally:
            idle.put(runtime)

    errors: dict[Layer, float] = {}
    with ExitStack() as stack:
        for _ in range(count := min(WORKERS, _MAX_RUNTIMES)):
            idle.put(stack.enter_context(Runtime()))
        pool = stack.enter_context(ThreadPoolExecutor(count))
        for layer, error in zip(changes, pool.map(error_of, changes.values()), strict=True):
            errors[layer] = error
            progress("Trying each layer", len(errors), len(changes))
    return errors
