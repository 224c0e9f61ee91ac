"""Run versions of the model that is being quantized."""

import math
import queue
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from graphopt.errors import RunError, file_errors
from graphopt.graph.program import Program
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import scopes
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.weights.layers import Layer, put_convolution, put_weights
from graphopt.runtime.metrics import RelativeError
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.target import TWO_THREADS
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import Progress, write_payloads
from graphopt.wire.flatbuf.table import Table, changed
from graphopt.wire.flatbuf.writer import encode

T = TypeVar("T")


def on_two_cores(trial: Callable[[Layer, Runtime], T], layers: Collection[Layer], progress: Progress) -> dict[Layer, T]:
    """Try each layer, on whichever of two runtimes is idle."""
    idle: queue.SimpleQueue[Runtime] = queue.SimpleQueue()

    def work(layer: Layer) -> T:
        runtime = idle.get()
        try:
            return trial(layer, runtime)
        finally:
            idle.put(runtime)

    found: dict[Layer, T] = {}
    with Runtime() as first, Runtime() as second, ThreadPoolExecutor(2) as pool:
        idle.put(first)
        idle.put(second)
        for layer, result in zip(layers, pool.map(work, layers), strict=True):
            found[layer] = result
            progress("Trying each layer", len(found), len(layers))
    return found


class Trials:
    def __init__(self, program: Program, original: Runnable) -> None:
        """`original` is a snapshot of the program."""
        self._program, self.original = program, original
        self._stored = read_net(SourceFile(original.path))

    @contextmanager
    def whole(self, results: Mapping[Layer, Rounded], *, external: bool) -> Iterator[Runnable]:
        """The model as it would be saved with these layers replaced."""
        version = self._program.copy()
        put_weights(version, results)
        with snapshot(version.document, external=external) as model:
            yield model

    @contextmanager
    def patched(self, results: Mapping[Layer, Rounded]) -> Iterator[Runnable]:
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


class Reference:
    """The original's outputs on some samples, which are kept in memory."""

    def __init__(self, loaded: Runtime, name: str, samples: Sequence[Arrays]) -> None:
        self._samples = samples
        self._expected = [loaded.run(sample) for sample in samples]
        if not all(np.isfinite(array).all() for outputs in self._expected for array in outputs.values()):
            raise RunError(f"{name} gives NaN or infinity on a calibration sample, so no error can be measured")

    @classmethod
    def of(cls, model: Runnable, samples: Sequence[Arrays]) -> Self:
        with Runtime() as runtime:
            runtime.load(model.on(TWO_THREADS))
            return cls(runtime, model.name, samples)

    def error(self, loaded: Runtime, at_most: int | None = None) -> float:
        """The relative L2 error of the worst output, over all the samples together, or `at_most` of them."""
        errors = dict.fromkeys(self._expected[0], RelativeError())
        step = math.ceil(len(self._samples) / (at_most or len(self._samples)))
        for sample, expected in zip(self._samples[::step], self._expected[::step], strict=True):
            for name, array in loaded.run(sample).items():
                wanted = expected[name].astype(np.float64)
                if array.shape != wanted.shape or not np.isfinite(array).all():
                    return math.inf
                errors[name] += RelativeError.of(array - wanted, wanted)
        return max(error.l2 for error in errors.values())
