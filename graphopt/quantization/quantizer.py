"""From the options to the report. Every layer is encoded before the first is replaced, so a refusal changes nothing."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice

from graphopt.compat.releases import HALF_SCALES, ZERO_POINTS, refuse_newer_forms
from graphopt.errors import OptionError, UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.encodings import FLOAT16, FLOAT32, ForInt8, Packed, Writable
from graphopt.mnn.interface import interface_of
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import OpType, Usage
from graphopt.mnn.version import NEWEST
from graphopt.passes.optimize import prepare_for_int8
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.algorithms.nearest import encode
from graphopt.quantization.int8.regions import obstacles_in
from graphopt.quantization.int8.search import Int8Layers
from graphopt.quantization.recipe import RecipeRule, Setting, assign, read_recipe
from graphopt.quantization.report_builder import report_on
from graphopt.quantization.reports import QuantizeReport
from graphopt.quantization.request import SEARCHED_WIDTHS, Request
from graphopt.quantization.search import Found, Search
from graphopt.quantization.trials import Reference, Trials, on_two_cores
from graphopt.quantization.weights.encoding_choice import Choice, choose
from graphopt.quantization.weights.layers import Layer, find_layers, layers_by_tensor, put_weights
from graphopt.quantization.weights.rounder import Results, Rounder
from graphopt.runtime.options import FLOAT16_ERROR, INTEGER_ERROR
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.samples import SampleSet
from graphopt.storage.stream import Progress

# A search holds out a third of the samples, up to this many. Two in three of those choose, and the rest measure.
_MAX_HELD_OUT = 24
# Samples vary, so a model that meets its goal on some may be this much worse on others.
_GOAL_MARGIN = 1.3
_SAMPLES_FOR_A_GLANCE = 4
_FLOAT16_NOTE = (
    "--fp16 changes storage only, not arithmetic: the runtime's precision setting chooses that, "
    "and `graphopt verify --precision low` tries it"
)


class Quantizer:
    def __init__(self, program: Program, request: Request, progress: Progress | None) -> None:
        if program.document.net.usage == Usage.INFERENCE_STATIC:
            raise UnsupportedError(f"{program.document.name} is a static model; quantize the model it came from")
        if request.calibrator and any(op.type == OpType.MoE for op in scopes(program.document.net)[0].ops):
            raise UnsupportedError(
                f"{program.name} has a MoE op, whose experts cannot be calibrated on text; leave out --calibration"
            )
        program.tables_may_change()
        self._rules = [] if request.recipe is None else read_recipe(request.recipe)
        self._floor = request.floor or program.floor
        graphs = scopes(program.document.net) if request.skip else ()
        # `profile` lists every op, and `verify` may blame any tensor.
        self._weightless = {name for scope in graphs for name in (*map(scope.op_name, scope.ops), *scope.tensor_names)}
        self._by_tensor: dict[str, set[str]] = {}
        if request.setting.int8 or any(rule.changes.get("int8") for rule in self._rules):
            if request.skip or self._rules:  # before the passes take some of the tensors away
                self._by_tensor = layers_by_tensor(program, find_layers(program)[0])
            program = self._for_int8(program, request)
        self.program, self._request = program, request
        self._progress = progress or (lambda label, done, total: None)
        self._layers, self._untouched = find_layers(program)
        self._rounder = Rounder(program, self._progress)
        self._remarks = [_FLOAT16_NOTE] if request.setting.bits == 16 else []
        self._notes: dict[Layer, str | None] = {}
        self._followers: dict[Layer, Layer] = {}  # output layers that take their table's weights
        self._open: dict[Layer, Setting] = {}  # layers whose width the search chooses
        self._fixed: dict[Layer, Writable] = {}
        self._in_int8: list[Layer] = []
        self._changeable: list[Layer] = []  # all but those that are to be left alone, or are tied to a table
        self._decide()
        if request.floor:
            changing = {layer.op for layer in (*self._fixed, *self._open, *self._followers)}
            hint = "; `graphopt optimize --min-runtime` may be able to respell it"
            refuse_newer_forms(program.document, request.floor, {None, *changing}, hint)

    def _for_int8(self, program: Program, request: Request) -> Program:
        """A copy, since the graph changes before it is known whether all will go well."""
        if request.calibration is None:
            raise OptionError(f"{request.recipe} has layers compute in int8, which needs --calibration")
        if self._floor < ZERO_POINTS.first:
            raise OptionError(f"--int8 needs MNN {ZERO_POINTS.first}, and --min-runtime is {self._floor}")
        if request.searches and not request.setting.int8:
            raise OptionError(f"{request.recipe} has layers compute in int8, so a search needs --int8")
        prepare_for_int8(copy := program.copy())
        return copy

    def _decide(self) -> None:
        request, names = self._request, [layer.name for layer in self._layers]
        others = [layer.name for layer in self._untouched]
        by_tensor = {tensor: own for tensor, own in self._by_tensor.items() if own.issubset(names)}
        if request.skip or self._rules:
            by_tensor |= layers_by_tensor(self.program, self._layers)
        rules = assign(self._rules, names, others, by_tensor)
        for pattern in request.skip:
            if pattern in self._weightless and pattern not in (*names, *others, *by_tensor):
                self._remarks.append(f"--skip names '{pattern}', which has no weights to quantize")
                continue
            rules |= assign([RecipeRule("--skip", [pattern], {"bits": None, "int8": False})], names, others, by_tensor)
        obstacles = cache(lambda: obstacles_in(self.program.graphs[0]))
        for layer in sorted(self._layers, key=lambda layer: layer.role != "embedding"):
            rule, setting = rules.get(layer.name), self._default_setting(layer)
            has_width = bool(rule and "bits" in rule.changes)
            setting = setting._replace(**rule.changes) if rule else setting
            if setting.fp16_scales and request.floor and request.floor < HALF_SCALES.first:
                who = f"`fp16_scales` in {rule.label}" if rule and "fp16_scales" in rule.changes else "--fp16-scales"
                raise OptionError(f"{who} needs MNN {HALF_SCALES.first}, and --min-runtime is {request.floor}")
            table = layer.tied_to
            if table and (table in self._open or table in self._fixed):
                same_as_table = (
                    table in self._fixed and choose(table, setting, self._floor).encoding == self._fixed[table]
                )
                if not has_width or same_as_table:
                    self._followers[layer], self._notes[layer] = table, f"it shares the weights of '{table.name}'"
                    continue
            if setting.bits and layer.role == "convolution" and not (table or layer.is_a_table):
                self._changeable.append(layer)
            why_not = None
            if setting.int8 and layer.role == "convolution":
                why_not = obstacles()(layer.op)
                if why_not is None and not layer.is_a_table:
                    self._in_int8.append(layer)
                    self._fixed[layer] = ForInt8.with_rows_of(layer.values.size // layer.rows)
                    continue
            is_given = request.setting.int8 or has_width or (request.embedding_bits is not None and (layer.is_a_table))
            if request.searches and not is_given and layer.role != "constant":
                self._open[layer] = setting
                continue
            choice = choose(layer, setting, self._floor)
            if setting.bits is None:
                choice = Choice(
                    None, f"{rule.label} says so" if has_width and rule else "no option or rule asks for it"
                )
            elif choice.encoding == layer.encoding:
                choice = Choice(None, choice.note or "it has that encoding already")
            self._notes[layer] = f"it computes in float: {why_not}" if why_not else choice.note
            if choice.encoding is not None:
                self._fixed[layer] = choice.encoding

    def _default_setting(self, layer: Layer) -> Setting:
        setting, bits = self._request.setting, self._request.embedding_bits
        setting = setting._replace(bits=8) if setting.int8 else setting
        had_half_scales = isinstance(layer.encoding, Packed) and layer.encoding.half_scales
        if (
            had_half_scales
            and self.program.document.companions
            and (self._request.floor or NEWEST) >= HALF_SCALES.first
        ):
            setting = setting._replace(fp16_scales=True)
        if bits is not None and (layer.is_a_table):
            return setting._replace(bits=None if bits == "keep" else bits)
        if self._request.searches and layer.role == "constant":
            return setting._replace(bits=8)  # which says why it cannot
        return setting._replace(bits=max(8, setting.bits)) if setting.bits and layer.role == "embedding" else setting

    def run(self) -> tuple[QuantizeReport, float]:
        """The report, and the error that the result can be expected to stay within."""
        wanted = {layer: [encoding] for layer, encoding in self._fixed.items()}
        wanted |= {layer: self._widths(layer) for layer in self._open}
        found, unseen = None, 0
        if self._in_int8 or self._request.setting.int8:
            return self._run_in_int8(wanted)
        if calibrator := self._request.calibrator:
            results = self._of_fixed_layers(calibrator(self.program, self._rounder, wanted, self._progress))
        elif self._request.calibration is None:
            results = self._of_fixed_layers(self._rounder.round_plainly(wanted))
        else:
            results, found, unseen = self._calibrated(wanted)
        results = self._with_followers(results)
        report = self._report(results, found.unseen_error if found else None, unseen)
        put_weights(self.program, results)
        if found:
            return report, _GOAL_MARGIN * (
                self._request.goal.max_error or max(found.choosing_error, found.unseen_error)
            )
        encodings = {result.encoded.encoding for result in results.values()}
        return report, INTEGER_ERROR if encodings - {FLOAT16, FLOAT32} else FLOAT16_ERROR if FLOAT16 in encodings else 0

    def errors_alone(self, samples: Sequence[Arrays]) -> dict[str, float]:
        """In place of `run`: how far each layer moves the outputs, if only it is quantized."""
        wanted = {layer: [encoding] for layer, encoding in self._fixed.items()}
        if self._request.setting.int8:
            with self._calibrated_for_int8(wanted, self._split_samples()[0]) as (layers, results):
                errors = layers.errors_alone(results, layers.reference(samples), None)
        else:
            results = self._of_fixed_layers(self._rounder.round_plainly(wanted))
            with snapshot(self.program.document) as original:
                trials, reference = Trials(self.program, original), Reference.of(original, samples)

                def error_of(layer: Layer, runtime: Runtime) -> float:
                    with trials.patched(self._with_followers({layer: results[layer]})) as model:
                        runtime.load(model)
                        return reference.error(runtime)

                errors = on_two_cores(error_of, results, self._progress)
        return {layer.name: error for layer, error in errors.items()}

    @contextmanager
    def _calibrated_for_int8(
        self, wanted: Mapping[Layer, Sequence[Writable]], samples: SampleSet
    ) -> Iterator[tuple[Int8Layers, dict[Layer, Rounded]]]:
        if not self._in_int8:
            reasons = [*filter(None, self._notes.values()), *(layer.reason for layer in self._untouched)]
            why = f"; of one, {reasons[0].removeprefix('it computes in float: ')}" if reasons else ""
            raise UnsupportedError(f"{self.program.name} has no layer that can be made to compute in int8{why}")
        layers = Int8Layers(self.program, self._in_int8, self._changeable, samples, self._progress)
        self._rounder.outliers = dict(layers.outliers)
        with snapshot(self.program.document) as original:
            layers.calibrate(original)
            yield layers, self._with_followers(self._of_fixed_layers(self._round_for(wanted, original, samples)))

    def _run_in_int8(self, wanted: Mapping[Layer, Sequence[Writable]]) -> tuple[QuantizeReport, float]:
        (samples, choosing, unseen), limit = self._split_samples(), self._request.goal.max_error
        with self._calibrated_for_int8(wanted, samples) as (layers, results):
            chosen = [layer for layer in self._in_int8 if layer in results]
            if limit is None:  # no one should learn on a phone that the model took it badly
                usual = (sample for number, sample in enumerate(samples) if number not in self._rounder.outliers)
                glance = layers.reference(list(islice(usual, _SAMPLES_FOR_A_GLANCE)))
                error = layers.error(results, chosen, [glance])
                advice = "; --max-error keeps the worst layers in float" if error > INTEGER_ERROR / 2 else ""
                self._remarks.append(f"the output error is {error:.3g} on the first calibration samples{advice}")
            else:
                chosen, choosing_error = layers.within(limit, results, choosing)
                error = layers.error(results, chosen, [layers.reference(unseen)])
                self._remark_on_a_miss(choosing_error, error)
        for layer in set(self._in_int8).intersection(results).difference(chosen):
            self._notes[layer] = "it computes in float, to meet --max-error"
            results[layer] = Rounded(encode(layer.values, layer.rows, FLOAT32, self.program.spill), None, 0)
        report = self._report(results, None if limit is None else error, len(unseen), chosen)
        return replace(report, int8=layers.apply(results, chosen)), _GOAL_MARGIN * limit if limit else INTEGER_ERROR

    def _split_samples(self) -> tuple[SampleSet, list[Arrays], list[Arrays]]:
        """Those that calibrate; and for a search, those that choose and those that only measure."""
        request = self._request
        assert request.calibration is not None
        samples = SampleSet(request.calibration, interface_of(self.program.document.net).inputs)
        count = len(samples)
        self._remarks += samples.notes
        if request.searches and count < 3:
            raise OptionError(f"a search needs at least 3 calibration samples, to hold some out; there are {count}")
        for _ in samples:  # a bad sample should not show only after minutes of work
            pass
        samples.refuse_one_value()
        held_out = min(max(2, count // 3), _MAX_HELD_OUT) if request.searches else 0
        # Neighboring samples tend to be alike, so both parts draw on all that were held out.
        choosing = list(samples[count - held_out :])
        unseen = choosing[::-3]
        del choosing[::-3]
        return samples[: count - held_out], choosing, unseen

    def _round_for(self, wanted: Mapping[Layer, Sequence[Writable]], model: Runnable, samples: SampleSet) -> Results:
        rounded = self._rounder.round_for(wanted, model, samples)
        self._remarks += [
            f"{samples.names[number]} is far larger than the other samples, reaching {outlier.peak:.3g} in "
            f"'{outlier.tensor}'; it was scaled down to count as one of them"
            for number, outlier in self._rounder.outliers.items()
        ]
        return rounded

    def _calibrated(self, wanted: Mapping[Layer, Sequence[Writable]]) -> tuple[dict[Layer, Rounded], Found | None, int]:
        """The results; and of a search, what it found and how many samples it never saw."""
        samples, choosing, unseen = self._split_samples()
        with snapshot(self.program.document) as original:
            rounded = self._round_for(wanted, original, samples)
            results = self._of_fixed_layers(rounded)
            if not self._request.searches:
                return results, None, 0
            candidates = {layer: versions for layer in self._open if (versions := self._usable(layer, rounded))}
            search = Search(Trials(self.program, original), candidates, results, self._with_followers, self._progress)
            found = search.run(self._request.goal, choosing, unseen)
        self._remark_on_a_miss(found.choosing_error, found.unseen_error)
        return results | found.chosen, found, len(unseen)

    def _remark_on_a_miss(self, choosing_error: float, unseen_error: float) -> None:
        if unseen_error > (self._request.goal.max_error or math.inf):
            self._remarks.append(
                f"the error is {choosing_error:.3g} on the samples that made the choice, but above --max-error "
                "on those that did not; more samples would narrow the gap"
            )

    def _widths(self, layer: Layer) -> list[Writable]:
        settings = (self._open[layer]._replace(bits=bits) for bits in sorted(self._request.widths or SEARCHED_WIDTHS))
        encodings = (choose(layer, setting, self._floor).encoding for setting in settings)
        return [encoding for encoding in dict.fromkeys(encodings) if encoding is not None]

    def _of_fixed_layers(self, rounded: Results) -> dict[Layer, Rounded]:
        return {layer: result for layer in self._fixed if (result := self._within_range(layer, rounded))}

    def _usable(self, layer: Layer, rounded: Results) -> list[Rounded]:
        versions = [version for version in rounded[layer].values() if isinstance(version, Rounded)]
        self._notes[layer] = None if versions else str(next(iter(rounded[layer].values())))
        return versions

    def _within_range(self, layer: Layer, rounded: Results) -> Rounded | None:
        """Where float16 overflows, scales fall back to float32, and weights stay as they are."""
        ((encoding, result),) = rounded[layer].items()
        if not isinstance(result, Rounded):
            self._notes[layer] = str(result)
            if isinstance(encoding, Packed) and encoding.half_scales:
                result = self._rounder.nearest(layer, replace(encoding, half_scales=False))
        return result if isinstance(result, Rounded) else None

    def _with_followers(self, results: Mapping[Layer, Rounded]) -> dict[Layer, Rounded]:
        return {**results, **{layer: results[table] for layer, table in self._followers.items() if table in results}}

    def _report(
        self, results: Mapping[Layer, Rounded], error: float | None, held_out: int, in_int8: Collection[Layer] = ()
    ) -> QuantizeReport:
        report = report_on(self._layers, self._untouched, results, self._notes, set(in_int8))
        return replace(report, output_error=error, held_out_samples=held_out, notes=self._remarks)
