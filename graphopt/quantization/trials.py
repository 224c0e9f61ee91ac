"""Run versions of the model that is being quantized, and measure their error."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from graphopt.errors import RunError, file_errors
from graphopt.graph.program import Program
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import scopes
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.apply import put_convolution, put_weights
from graphopt.quantization.calibration_set import CalibrationSet
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.judge import Judge, Score
from graphopt.runtime.process import Runtime
from graphopt.runtime.reference import Reference, loaded
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.target import calibration_target
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import write_payloads
from graphopt.wire.flatbuf.table import Table, changed
from graphopt.wire.flatbuf.writer import encode

Results = Mapping[Layer, Rounded]


class Gate:
    """Measures versions of a model against the original, on each part of the samples."""

    def __init__(self, runtime: Runtime, original: Runnable, data: CalibrationSet, options: QuantizeOptions) -> None:
        self.judge, self.limit, self._runtime = Judge.of(original, options.metric), options.error_limit, runtime
        self.options = options
        with loaded(original.giving(self.judge.outputs)) as own:  # it need not stay in memory during calibration
            self.references = [Reference(own, self.judge, part) for part in data.measuring]
        if data.made_up and not any(reference.varies for reference in self.references):
            raise RunError(f"{original.name} gives the same answer every time, which shows nothing of its error")

    def score(self, version: Runnable, limit: float = math.inf) -> Score:
        """That of the worst part, or of the first whose error is above `limit`."""
        self._runtime.load(version.giving(self.judge.outputs).on(calibration_target()))
        worst = Score(0, 0)
        for reference in self.references:
            if worst.error <= limit:
                worst = Score(*map(max, worst, reference.score(self._runtime)))
        return worst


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
