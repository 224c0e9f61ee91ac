"""Encode layers: to the nearest value, or with error compensation where the runtime can show a layer's inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.graph.op_graph import inputs_of
from graphopt.graph.program import Program
from graphopt.mnn.encodings import CONVOLUTIONS, DEPTHWISE
from graphopt.mnn.padding import explicit_pads
from graphopt.mnn.tables import Convolution2D, PadMode
from graphopt.passes.quantize.formats import rows_of
from graphopt.passes.quantize.layers import Layer
from graphopt.passes.quantize.trials import trial
from graphopt.quant.compensated import Compensation, Rounded
from graphopt.quant.encoding import OutOfRange, encode
from graphopt.quant.grid import Format
from graphopt.quant.moments import Moments, Window
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.target import Target
from graphopt.storage.spill import Spill
from graphopt.storage.stream import Progress

# Covariances are gathered for as many layers at a time as fit in this. Each such group runs all the samples again.
COVARIANCE_BYTES = 512 << 20
_MAX_INPUTS_PER_GROUP = 48
# Factorising takes six times the covariance, which at this many weights to a row is 3.6 GB.
_LONGEST_ROW = 12288

Tap = tuple[str, Window]  # a tensor, and how some layers look at it
Results = dict[Layer, dict[Format | int, Rounded | OutOfRange]]


class Rounder:
    def __init__(self, program: Program, progress: Progress | None) -> None:
        self._program = program
        self._progress = progress or (lambda label, done, total: None)
        self._spill = Spill()
        self._done = self._total = 0

    def round_all(
        self, wanted: Mapping[Layer, Sequence[Format | int]], samples: Iterable[Arrays] | None, count: int = 0
    ) -> Results:
        """Each layer in each of its formats. `samples` can be gone through several times, and has `count` entries."""
        self._done, self._total = 0, sum(layer.values.size for layer in wanted)
        results: Results = {}
        taps: dict[Tap, list[Layer]] = {}
        for layer, forms in wanted.items():
            if samples is not None and any(isinstance(form, Format) for form in forms) and (tap := self._tap(layer)):
                taps.setdefault(tap, []).append(layer)
            else:
                results[layer] = self._round(layer, forms, None, search=samples is not None)
        if samples is not None and taps:
            for tap, compensation in self._compensations(taps, samples, count):
                results |= {layer: self._round(layer, wanted[layer], compensation, search=True) for layer in taps[tap]}
        return {layer: results[layer] for layer in wanted}

    def nearest(self, layer: Layer, form: Format | int, *, search: bool = False) -> Rounded | OutOfRange:
        try:
            encoded = encode(layer.values, rows_of(layer), form, self._spill, search=search)
        except OutOfRange as error:
            return error
        except UnsupportedError as error:
            if layer.role != "convolution" and "infinity" in str(error):  # as an attention mask does
                return OutOfRange(str(error))
            raise UnsupportedError(f"{self._program.document.name}: cannot quantise '{layer.name}': {error}") from error
        return Rounded(encoded, None, encoded.error**2)

    def _round(
        self, layer: Layer, forms: Sequence[Format | int], compensation: Compensation | None, search: bool
    ) -> dict[Format | int, Rounded | OutOfRange]:
        results: dict[Format | int, Rounded | OutOfRange] = {}
        packed = [form for form in forms if isinstance(form, Format)]
        if compensation:
            try:
                results |= zip(
                    packed, compensation.round(layer.values, rows_of(layer), packed, self._spill), strict=True
                )
            except UnsupportedError:
                search = False  # the plain way meets the same weights, and says what is wrong with them
        # A table's rare rows count as much as its common ones, so at 8 bits none of them is clipped.
        results |= {
            form: self.nearest(layer, form, search=search and isinstance(form, Format) and form.bits < 8)
            for form in forms
            if form not in results
        }
        self._done += layer.values.size
        self._progress("Quantising", self._done, self._total)
        return results

    def _tap(self, layer: Layer) -> Tap | None:
        """A subgraph's tensors cannot be read, and rounding for one use would harm weights that are also a table."""
        conv = layer.op.main
        if layer.place[0] or layer.op.type not in CONVOLUTIONS or layer.feeds_the_llm_engine:
            return None
        assert isinstance(conv, Convolution2D) and conv.common
        common, pads = conv.common, explicit_pads(conv.common)
        if layer.values.size // layer.shape[0] > _LONGEST_ROW or (pads is None and common.padMode != PadMode.SAME):
            return None
        geometry = (common.kernelY, common.kernelX), (common.strideY, common.strideX), (common.dilateY, common.dilateX)
        window = Window(*geometry, tuple(pads) if pads else None, layer.op.type in DEPTHWISE)
        return self._program.graphs[0].tensor_name(inputs_of(layer.op)[0]), window

    def _compensations(
        self, taps: Mapping[Tap, list[Layer]], samples: Iterable[Arrays], count: int
    ) -> Iterator[tuple[Tap, Compensation | None]]:
        groups = _in_groups(taps)
        with trial(self._program, {}) as (job, _):
            for number, group in enumerate(groups):
                moments = {tap: Moments(tap[1]) for tap in group}
                given = {port.name: port.layout for port in job.inputs}
                inner = list(dict.fromkeys(name for name, _ in group if name not in given))
                with Runtime() as runtime:  # closed before the factorising, which needs the memory
                    runtime.load(job.giving(inner or job.outputs).on(Target(threads=2)))
                    for done, sample in enumerate(samples, 1):
                        outputs = runtime.run(sample)
                        seen, layouts = outputs | sample, outputs.layouts | given
                        for (name, _), accumulator in moments.items():
                            x, layout = seen[name], layouts[name]
                            if not np.isfinite(x).all():
                                raise UnsupportedError(
                                    f"{job.name}: on sample {done}, the tensor '{name}' holds NaN or infinity"
                                )
                            accumulator.add(np.moveaxis(x, -1, 1) if layout == "NHWC" else x)
                        self._progress(f"Calibrating, part {number + 1} of {len(groups)}", done, count)
                yield from _factorised(moments)


def _factorised(moments: dict[Tap, Moments]) -> Iterator[tuple[Tap, Compensation | None]]:
    """Each is made while the one before it is used, since rounding column by column keeps only one core busy."""

    def factorise(tap: Tap) -> tuple[Tap, Compensation | None]:
        try:
            return tap, Compensation(moments.pop(tap))
        except np.linalg.LinAlgError:  # inputs so large that their squares overflow
            return tap, None

    first, *rest = moments
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(factorise, first)
        for tap in rest:
            ready, upcoming = upcoming.result(), pool.submit(factorise, tap)
            yield ready
        yield upcoming.result()


def _in_groups(taps: Mapping[Tap, list[Layer]]) -> list[list[Tap]]:
    groups: list[list[Tap]] = [[]]
    used = 0
    for tap, (layer, *_) in taps.items():
        row = layer.values.size // layer.shape[0]
        nbytes = 4 * row * (row + 1024) * (layer.shape[0] if tap[1].depthwise else 1)
        if groups[-1] and (used + nbytes > COVARIANCE_BYTES or len(groups[-1]) == _MAX_INPUTS_PER_GROUP):
            groups.append([])
            used = 0
        groups[-1].append(tap)
        used += nbytes
    return groups
