"""The two ways in: `make_safe` for `fp16_safe`, which refuses, and `keep_in_range` for `quantize`, which does not."""

from dataclasses import replace

from graphopt.errors import RunError, UnsupportedError, option
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.options import Shapes
from graphopt.passes.optimize import op_counts
from graphopt.passes.reports import OptimizeReport
from graphopt.quantization.float16.fixer import Fixer, at_most
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.runtime.synthetic import NoSamplesError, SyntheticSamples, make_samples
from graphopt.storage.stream import Progress

_SAMPLES_ON_THE_WAY = 4
_KINDS, _SAMPLES_OF_A_KIND = (0, 1, 2), 3


def made_up_for(program: Program, preprocessing: Preprocessing, input_shapes: Shapes) -> SyntheticSamples:
    try:
        with snapshot(program.document) as model:
            return make_samples(model, preprocessing, input_shapes)
    except NoSamplesError as error:
        raise RunError(f"{option('fp16_safe')} has to run {program.name}, and cannot: {error}") from error


def make_safe(
    program: Program, calibration: Samples | SyntheticSamples, report: OptimizeReport, progress: Progress | None
) -> tuple[Program, OptimizeReport]:
    """`report` is that of the passes, which come first. `program` is not changed."""
    made_up = None
    if isinstance(calibration, SyntheticSamples):
        made_up = calibration.description
        calibration = [sample for kind in _KINDS for sample in calibration.of_kind(kind, _SAMPLES_OF_A_KIND)]
    samples = SampleSet(calibration, interface_of(program.document.net).inputs)
    fixer = Fixer(program, samples, progress, are_real=made_up is None)
    fixer.fix_constants()
    fixer.fix_ranges()
    if why := fixer.what_is_left():
        advice = f"That was on {made_up}; pass real ones with {option('calibration')}, or leave" if made_up else "Leave"
        raise UnsupportedError(
            f"{program.name} cannot be made safe for float16: {why}. "
            f"{advice} out {option('fp16_safe')}, and run it in float32 (Precision_High)"
        )
    notes = [f"float16 was tried on {made_up}; {option('calibration')} takes real samples"] if made_up else []
    notes += [*samples.notes, *fixer.notes]
    notes += ["on these samples it is within float16 as it is"] * (not fixer.notes)
    counts, changes = op_counts(fixer.program.document.net), {"fp16-safe": fixer.changes} if fixer.changes else {}
    report = replace(report, ops_after=counts.total(), op_counts_after=dict(counts.most_common()))
    return fixer.program, replace(report, changes=report.changes | changes, notes=[*report.notes, *notes])


def keep_in_range(program: Program, samples: SampleSet, progress: Progress | None) -> tuple[Program, list[str]]:
    """The program itself if it needs no fix, and otherwise a copy with the same layer names. Also notes for the report.

    Where no value comes near a limit of float16, this takes one pass over a few of the samples.
    """
    fixer = Fixer(program, at_most(_SAMPLES_ON_THE_WAY, samples), progress, are_real=False)
    why = None
    try:
        fixer.fix_constants()
        if fixer.is_at_risk():
            fixer.fix_ranges()
            why = fixer.what_is_left()
    except RunError as error:
        return program, [f"it could not be tried in float16, so run it in float32 (Precision_High): {error}"]
    if why:  # so nothing shows that the fixes help, and on odd samples they can do harm
        return program, [f"run this model in float32 (Precision_High), since it fails in float16: {why}"]
    return fixer.program, [f"for float16 arithmetic: {note}" for note in fixer.notes]
