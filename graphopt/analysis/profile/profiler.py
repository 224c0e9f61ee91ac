"""Gather each layer's figures."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from graphopt.analysis.profile.report import LayerProfile, ProfileReport
from graphopt.analysis.profile.timing import ROUNDS_WITHOUT_RATIO, SECONDS, OpTimes, op_times, samples_of
from graphopt.compat.float16 import FLOAT16_MAX
from graphopt.errors import GraphoptError, OptionError, option
from graphopt.graph.program import Program
from graphopt.mnn.records import op_records
from graphopt.mnn.tables import Op, OpType
from graphopt.passes.optimize import choose_passes, optimize
from graphopt.quantization.float16.overflow import make_safe
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.sensitivity import layer_errors
from graphopt.quantization.weights.layers import find_layers
from graphopt.runtime.capability import examine
from graphopt.runtime.judge import Judge
from graphopt.runtime.multiply_adds import multiply_adds
from graphopt.runtime.options import Verify
from graphopt.runtime.race import Entrant, Racetrack, least
from graphopt.runtime.ranges import Range, computed_tensors, inner_peak, ranges_of
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress

# Each layer takes a run of the whole model on each of these.
_SAMPLES_FOR_ERRORS = 8
_THIN_HEADROOM = 4
_MOST_ERROR = 1e3  # stands for NaN, which JSON lacks


def profile(program: Program, trial: QuantizeOptions, options: Verify, progress: Progress | None) -> ProfileReport:
    if trial.int8 and options.inputs is None:
        raise OptionError(f"{option('int8')} needs {option('inputs')}, to find the range of each tensor")
    if options.metric and not trial.given():
        raise OptionError(f"{option('metric')} is for each layer's error; add {option('bits')} or {option('int8')}")
    with snapshot(program.document) as model:
        samples, made_up = samples_of(model, options)
    first, notes, has_samples = next(iter(samples)), list(samples.notes), options.inputs is not None
    errors = {}
    if trial.given():
        few = list(samples[:: math.ceil(len(samples) / _SAMPLES_FOR_ERRORS)])
        found = layer_errors(program, replace(trial, metric=options.metric), few, progress)
        errors = {name: min(error, _MOST_ERROR) for name, error in found.items()}
        if not has_samples:
            notes.append(f"the errors are on made-up inputs; pass {option('inputs')} for those on real data")
    graph = program.graphs[0]
    with snapshot(program.document) as model:
        with Racetrack() as track:
            runtime, entrants = examine(track, options.target).description, [Entrant(model.on(options.target), [first])]
            (rounds,) = track.race(entrants, SECONDS, fewest_rounds=ROUNDS_WITHOUT_RATIO, progress=progress)
            (times,) = op_times(track, [program], entrants, notes, progress) or (None,)
        ranges = ranges_of(model, computed_tensors(graph), samples if has_samples else samples[:1], progress)
        work = multiply_adds(graph, model, first)
        measure = Judge.of(model, options.metric).description if trial.given() else None
    layers = list(_layers(program, ranges, has_samples, work, times, errors))
    notes += [f"'{name}' holds NaN or infinity in float32" for name, own in ranges.items() if not own.is_finite][:1]
    is_tight = any(layer.float16_headroom and layer.float16_headroom < _THIN_HEADROOM for layer in layers)
    fp16_safe_helps = is_tight and _can_be_made_safe(program, samples, notes, progress)
    return ProfileReport(
        model=program.name,
        runtime=runtime,
        samples=len(samples) * has_samples,
        input_shapes={name: list(array.shape) for name, array in first.items()},
        quantization=_flags(trial),
        bytes=sum(layer.bytes for layer in layers),
        multiply_adds=sum(work.values()),
        milliseconds=least(rounds)[0],
        layers=layers,
        notes=notes,
        fp16_safe_helps=fp16_safe_helps,
        metric="function" if callable(options.metric) else options.metric or "l2",
        measure=measure,
        made_up_inputs=made_up,
    )


def _can_be_made_safe(program: Program, samples: SampleSet, notes: list[str], progress: Progress | None) -> bool:
    """Do to a copy what `optimize --fp16-safe` would. Nothing less can tell whether it will be refused."""
    copy = program.copy()
    try:
        report = optimize(copy, choose_passes((), (), ()), {}, static=False, approximate=False)
        make_safe(copy, samples, report, progress)
    except GraphoptError as refusal:
        notes.append(f"`graphopt optimize --fp16-safe` was tried, and does not help: {refusal}")
        return False
    return True


def _flags(trial: QuantizeOptions) -> str | None:
    """For the `graphopt quantize` command that the report suggests."""
    flags = ["--int8"] if trial.int8 else [f"--bits {trial.bits}"] if trial.bits else []
    flags += [f"--block {trial.block}"] * bool(trial.block) + ["--symmetric"] * trial.symmetric
    return " ".join(flags) or None


def _layers(
    program: Program,
    ranges: Mapping[str, Range],
    has_samples: bool,
    work: Mapping[Op, int],
    times: OpTimes | None,
    errors: Mapping[str, float],
) -> Iterator[LayerProfile]:
    """Each op of the main graph that computes, and whatever else holds weights to speak of."""
    weighted, untouched = find_layers(program)
    by_op, listed = {layer.op: layer for layer in weighted}, {layer.name for layer in untouched}
    for graph in program.graphs:
        is_main = graph is program.graphs[0]
        for op in graph.scope.ops:
            layer, name = by_op.get(op), graph.scope.op_name(op)
            seen = ranges.get(graph.output(op).name) if is_main and op.outputs else None
            if not (layer or name in listed or (seen and op.type != OpType.Input)):
                continue
            name, values = layer.name if layer else name, seen if seen and seen.count and has_samples else None
            given = ranges.get(graph.input(op).name) if is_main and op.inputs else None
            peak = max(values.peak, inner_peak(op, given) if given else 0) if values else 0
            yield LayerProfile(
                name=name,
                kind=layer.kind if layer else op.type.name,
                shape=list(seen.shape) if seen else list(layer.shape) if layer else None,
                bytes=sum(map(program.document.size_of, op_records(graph.scope, op))),
                multiply_adds=work.get(op, 0),
                milliseconds=None if times is None or not seen else times.get(op, 0.0),
                low=values.low if values else None,
                high=values.high if values else None,
                float16_headroom=FLOAT16_MAX / peak if peak else None,
                output_error=errors.get(name) if layer else None,
            )
