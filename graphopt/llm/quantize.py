"""Quantize a language model: calibrate it, measure its KL, and choose widths where a limit asks for that."""

import math
from dataclasses import replace
from pathlib import Path

from graphopt.errors import RunError, UnsupportedError, option
from graphopt.graph.program import Program
from graphopt.llm.calibration import Calibration
from graphopt.llm.chat import greedy_reply
from graphopt.llm.cost import announcement
from graphopt.llm.divergence import Divergence, Predictions
from graphopt.llm.engine import Engine, tokenizer_of, written_out
from graphopt.llm.plan import WidthPlan, plan_widths, put_results
from graphopt.llm.samples import Samples, default_samples, samples_of, tokens_in
from graphopt.llm.stages import NotForText, Stages
from graphopt.llm.texts import SELF
from graphopt.llm.widths import Choice, Widths
from graphopt.mnn.encodings import Integers, Writable
from graphopt.mnn.version import Release
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.threads import one_blas_thread
from graphopt.quantization.options import PORTABLE_BIT_WIDTHS, QuantizeOptions
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.reports import LanguageReport, QuantizeReport
from graphopt.quantization.rounding import Rounding, round_layers
from graphopt.runtime.options import INTEGER_KL
from graphopt.runtime.process import Runtime
from graphopt.runtime.target import calibration_target
from graphopt.storage.stream import Progress, announce

_OWN_TOKENS, _OWN_LENGTH = 1 << 13, 320
_QUESTION, _REPLY_TOKENS = "What is the capital of France?", 24
_ROOM_FOR_SETTINGS = 1024  # bytes, for those that are kept from a folder that is replaced


def quantize_plainly(
    program: Program, options: QuantizeOptions, min_runtime: Release | None, progress: Progress
) -> QuantizeReport:
    plan = plan_widths(program, options, min_runtime, [options.bit_width]).plan
    rounding = round_layers(plan, None, progress)
    report = report_on(plan, rounding, [])
    put_results(program, plan.with_tied(rounding.results))
    return report


@one_blas_thread()  # so that no sum, and so no choice, depends on the number of cores
def quantize_on_text(
    program: Program, options: QuantizeOptions, text: str | None, min_runtime: Release | None, progress: Progress
) -> QuantizeReport:
    """`text` is a path, or SELF, or None for the default text."""
    widths = _widths(options)
    # Most models meet the default limit as they are, so the wider encodings are not made until one does not.
    first = plan_widths(program, options, min_runtime, widths if options.has_target else [options.bits])
    if not first.plan.encodings and not options.has_target:
        return quantize_plainly(program, options, min_runtime, progress)
    if options.max_size is not None:
        _refuse_too_small(first, options.max_size)
    try:
        quantizer = _Quantizer(program, text, first, progress)
        rounding = quantizer.round(first)
    except (RunError, NotForText) as error:
        if text is not None or options.has_target:
            raise
        return _unmeasured(first, options, min_runtime, error, progress)
    if options.has_target:
        return quantizer.finish(first, rounding, quantizer.search(first, rounding, options))
    kl = quantizer.divergence(rounding.results).kl
    if kl <= INTEGER_KL or options.max_error == math.inf or options.recipe is not None:
        return quantizer.finish(first, rounding, {})
    announce(progress, f"The KL is {kl:.3g}, which is above {INTEGER_KL:g}, so some layers will be widened.")
    second = plan_widths(program, options, min_runtime, widths)
    rounding = quantizer.round(second)
    return quantizer.finish(second, rounding, quantizer.search(second, rounding, options))


def _widths(options: QuantizeOptions) -> list[int | None]:
    """With `bits`, layers are only widened."""
    allowed = sorted(set(options.widths or PORTABLE_BIT_WIDTHS))
    return [*allowed] if options.bits is None else [options.bits, *(bits for bits in allowed if bits > options.bits)]


def _refuse_too_small(planned: WidthPlan, limit: int) -> None:
    """Before the long part, as far as the weights alone can tell."""
    least = sum(
        min(encoding.size(layer.rows, layer.values.size) for encoding in encodings)
        for layer, encodings in planned.plan.encodings.items()
        if layer not in planned.may_stay
    )
    if least > limit:
        raise UnsupportedError(
            f"{planned.plan.program.name}: a size of {limit:,} bytes cannot be met: its weights take at least {least:,}"
        )


def _unmeasured(
    planned: WidthPlan, options: QuantizeOptions, min_runtime: Release | None, error: Exception, progress: Progress
) -> QuantizeReport:
    if any(encoding.bits < 8 for encoding in planned.plan.fixed.values()):
        raise UnsupportedError(
            f"{error}. Below 8 bits nothing is written unmeasured; pass {option('bits', 8)}, "
            f"or {option('plain', True)} to round it without running it"
        ) from error
    report = quantize_plainly(planned.plan.program, options, min_runtime, progress)
    return replace(report, notes=[*report.notes, f"it was rounded plainly, and its loss is unmeasured: {error}"])


class _Quantizer:
    """The program is not changed until `finish`."""

    def __init__(self, program: Program, text: str | None, planned: WidthPlan, progress: Progress) -> None:
        self._program, self._text, self._progress = program, text, progress
        self._stages = Stages(program)
        with tokenizer_of(program.document) as engine:
            self._samples = default_samples(engine) if text in (None, SELF) else samples_of(engine, Path(str(text)))
        written = _OWN_TOKENS if text == SELF else 0
        announce(progress, announcement(self._stages, self._samples, planned.plan, written))
        if written:
            self._samples = self._with_own_text(self._samples)
        self._measured: dict[tuple[object, ...], Divergence] = {}

    def _with_own_text(self, samples: Samples) -> Samples:
        """It is written at 8 bits, which give the same kind of text as floats in a quarter of the memory and time."""
        small = self._program.copy()
        if not any(weights and isinstance(weights.encoding, Integers) for weights in map(Weights.of, small.graphs[0])):
            quantize_plainly(small, QuantizeOptions(bits=8, block=64), None, self._progress)
        with written_out(small.document) as folder, Runtime() as runtime:
            engine = Engine(runtime, folder, calibration_target(low_memory=True))
            return samples._replace(calibration=engine.own_samples(_OWN_TOKENS, _OWN_LENGTH, self._progress))

    def round(self, planned: WidthPlan) -> Rounding:
        calibration = Calibration(self._stages, self._samples, planned.plan)
        rounding = round_layers(planned.plan, calibration.compensations(), self._progress)
        self._predictions = Predictions(self._stages, self._samples.held_out, calibration.held_out_states())
        return rounding

    def search(self, planned: WidthPlan, rounding: Rounding, options: QuantizeOptions) -> Choice:
        candidates = {
            layer: [*versions, *[None] * (layer in planned.may_stay)] for layer, versions in rounding.candidates.items()
        }
        widths = Widths(self._stages, candidates, self._samples.probes, self._progress)
        limit = options.max_error or INTEGER_KL
        if options.max_size is None:
            return widths.smallest_within(limit, lambda choice: self.divergence(rounding.results | choice).kl)
        best = widths.best_that_fits(options.max_size, lambda choice: self._size(rounding.results | choice))
        if options.max_error and (kl := self.divergence(rounding.results | best).kl) > limit:
            raise UnsupportedError(
                f"{self._program.name}: a KL of {limit:g} cannot be met in {options.max_size:,} bytes: "
                f"the most accurate choice has {kl:.3g}"
            )
        return best

    def divergence(self, results: Choice) -> Divergence:
        key = tuple((layer.name, version.encoded.data.origin) for layer, version in results.items())
        if key not in self._measured:
            label = f"Measuring, trial {len(self._measured) + 1}" if self._measured else "Measuring"
            with written_out(self._version(results).document) as folder:
                self._measured[key] = self._predictions.divergence_of(folder, self._progress, label)
        return self._measured[key]

    def finish(self, planned: WidthPlan, rounding: Rounding, chosen: Choice) -> QuantizeReport:
        plan, samples = planned.plan, self._samples
        rounding.results |= chosen
        kl, agreement = self.divergence(rounding.results)
        if not math.isfinite(kl):
            raise UnsupportedError(f"{self._program.name}: once it is quantized, it gives NaN or infinity")
        for layer in rounding.candidates.keys() - chosen.keys():
            rounding.layer_notes[layer] = "the search kept its encoding"
        notes = [] if kl <= INTEGER_KL else [f"a KL above {INTEGER_KL:g} makes replies noticeably worse"]
        report = report_on(plan, rounding, notes)
        with written_out(self._version(rounding.results).document) as folder:
            turn = greedy_reply(folder, _QUESTION, _REPLY_TOKENS)
        put_results(self._program, plan.with_tied(rounding.results))
        language = LanguageReport(
            kl_divergence=kl,
            top1_agreement=agreement,
            calibrated_on="default" if self._text is None else "self" if self._text == SELF else "given",
            calibration_tokens=tokens_in(samples.calibration),
            measured_on="given" if samples.are_measured_on_given_text else "default",
            held_out_tokens=tokens_in(samples.held_out),
            widened=_widened(planned, chosen),
            prompt=_QUESTION,
            reply=turn.reply + "..." * turn.is_cut_off,
        )
        return replace(report, language=language)

    def _version(self, results: Choice) -> Program:
        version = self._program.copy()
        put_results(version, results)
        return version

    def _size(self, results: Choice) -> int:
        """Of all the folder's files."""
        with written_out(self._version(results).document) as folder:
            return sum(path.stat().st_size for path in folder.path.parent.iterdir()) + _ROOM_FOR_SETTINGS


def _widened(planned: WidthPlan, chosen: Choice) -> list[str]:
    """The layers that are wider than they might have been."""
    names = []
    for layer, encodings in planned.plan.searched.items():
        own = chosen[layer].encoded.encoding if layer in chosen else layer.encoding
        if isinstance(own, Writable) and own.bits > min(encoding.bits for encoding in encodings):
            names.append(layer.name)
    return names
