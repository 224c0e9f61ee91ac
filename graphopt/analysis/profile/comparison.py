"""Compare the speed of two models."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from graphopt.analysis.profile.report import ModelSpeed, OpTypeSpeed, SpeedReport
from graphopt.analysis.profile.timing import SECONDS, OpTimes, op_times, samples_of
from graphopt.graph.program import Program
from graphopt.mnn.interface import Port
from graphopt.runtime.capability import examine
from graphopt.runtime.options import Verify
from graphopt.runtime.process import Arrays
from graphopt.runtime.race import Entrant, Racetrack, least, ratio_of
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.storage.stream import Progress

_ADDED = "added by MNN"


def compare_speed(programs: Sequence[Program], options: Sequence[Verify], progress: Progress | None) -> SpeedReport:
    """Each of the two has its own `options`, which differ only in the samples."""
    target, notes = options[0].target, list[str]()
    with snapshot(programs[0].document) as a, snapshot(programs[1].document) as b, Racetrack() as track:
        runtime = examine(track, target).description
        samples, made_up = _a_sample_for_each(a, b, options, notes)
        entrants = [Entrant(model.on(target), [sample]) for model, sample in zip((a, b), samples, strict=True)]
        rounds = track.race(entrants, 2 * SECONDS, progress=progress)
        times = op_times(track, programs, entrants, notes, progress)
    first, second = (
        ModelSpeed(program.name, {name: list(array.shape) for name, array in sample.items()}, least(own)[0])
        for program, sample, own in zip(programs, samples, rounds, strict=True)
    )
    if sorted(first.input_shapes.values()) != sorted(second.input_shapes.values()):
        notes.append("the two models ran on inputs of different shapes")
    ratio = ratio_of(*rounds)
    return SpeedReport(
        a=first,
        b=second,
        runtime=runtime,
        speedup=ratio.median,
        speedup_low=ratio.low,
        speedup_high=ratio.high,
        faster="b" if ratio.low > 1 else "a" if ratio.high < 1 else None,
        rounds=len(rounds[0]),
        op_types=by_op_type(*times) if times else [],
        made_up_inputs=made_up,
        notes=notes,
    )


def _a_sample_for_each(
    a: Runnable, b: Runnable, options: Sequence[Verify], notes: list[str]
) -> tuple[list[Arrays], str | None]:
    """The same one, if it is made up and both models take it."""

    def sample_for(model: Runnable, other: Runnable, own: Verify) -> tuple[Arrays, str | None]:
        if own.inputs is None:
            own = replace(own, input_shapes={**_shapes_fixed_by(other, model), **own.input_shapes})
        samples, made_up = samples_of(model, own)
        notes.extend(note for note in samples.notes if note not in notes)
        return next(iter(samples)), made_up

    first, made_up = sample_for(a, b, options[0])
    if made_up and len(first) == len(b.inputs) and all(_takes(port, first) for port in b.inputs):
        return [first, first], made_up
    return [first, sample_for(b, a, options[1])[0]], made_up


def _shapes_fixed_by(other: Runnable, model: Runnable) -> dict[str, Sequence[int]]:
    """For the inputs that `model` leaves open."""
    fixed = {(port.name, port.dtype): port.dims for port in other.inputs if not port.is_open}
    pairs = ((port, fixed.get((port.name, port.dtype))) for port in model.inputs if port.is_open)
    return {port.name: dims for port, dims in pairs if dims and _fits(dims, port)}


def _takes(port: Port, sample: Arrays) -> bool:
    return port.name in sample and sample[port.name].dtype == port.dtype and _fits(sample[port.name].shape, port)


def _fits(shape: Sequence[int], port: Port) -> bool:
    dims = port.dims or shape
    return len(dims) == len(shape) and all(own <= 0 or own == size for own, size in zip(dims, shape, strict=True))


def by_op_type(a: OpTimes, b: OpTimes) -> list[OpTypeSpeed]:
    """The largest difference comes first."""

    def figures(times: OpTimes) -> tuple[Counter[str], dict[str, float]]:
        counts, sums = Counter[str](), dict[str, float]()
        for op, time in times.items():
            kind = _ADDED if op is None else op.type.name
            counts[kind] += op is not None
            sums[kind] = sums.get(kind, 0.0) + time
        return counts, sums

    (ops_a, time_a), (ops_b, time_b) = figures(a), figures(b)
    rows = [
        OpTypeSpeed(kind, ops_a[kind], ops_b[kind], time_a.get(kind, 0.0), time_b.get(kind, 0.0))
        for kind in time_a | time_b
    ]
    return sorted(rows, key=lambda row: -abs(row.milliseconds_a - row.milliseconds_b))
