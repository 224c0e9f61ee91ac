"""From the options to the report. Every layer is encoded before the first is replaced, so a refusal changes nothing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphopt.analysis.options import FLOAT16_ERROR, INTEGER_ERROR
from graphopt.errors import OptionError, UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.encodings import FLOAT16, FLOAT32, Packed, Writable
from graphopt.mnn.interface import interface_of
from graphopt.mnn.releases import HALF_SCALES, refuse_newer_forms
from graphopt.mnn.tables import Usage
from graphopt.passes.quantize.choosing import Choice, block_of, choose
from graphopt.passes.quantize.layers import Layer, find_layers, put_weights
from graphopt.passes.quantize.recipe import RecipeRule, Setting, assign, read_recipe, write_recipe
from graphopt.passes.quantize.request import SEARCHED_WIDTHS, Request
from graphopt.passes.quantize.rounding import Results, Rounder
from graphopt.passes.quantize.search import Found, Search
from graphopt.passes.quantize.trials import Trials
from graphopt.passes.reports import QuantizedLayer, QuantizeReport, UntouchedLayer
from graphopt.quant.compensated import Rounded
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.storage.stream import Progress

# A search holds out a third of the samples, up to this many. Two in three of those choose, and the rest measure.
_MAX_HELD_OUT = 24
# Samples vary, so a model that meets its goal on some may be this much worse on others.
_GOAL_MARGIN = 1.3
_FLOAT16_NOTE = (
    "--fp16 changes storage only, not arithmetic: the runtime's precision setting chooses that, "
    "and `graphopt verify --precision low` tries it"
)


class Quantizer:
    def __init__(self, program: Program, request: Request, progress: Progress | None) -> None:
        if program.document.net.usage == Usage.INFERENCE_STATIC:
            raise UnsupportedError(f"{program.document.name} is a static model; quantise the model it came from")
        program.tables_may_change()
        self._program, self._request = program, request
        self._progress = progress or (lambda label, done, total: None)
        self._layers, self._untouched = find_layers(program)
        self._rounder = Rounder(program, self._progress)
        self._remarks = [_FLOAT16_NOTE] if request.setting.bits == 16 else []
        self._notes: dict[Layer, str | None] = {}
        self._followers: dict[Layer, Layer] = {}  # output layers that take their table's weights
        self._open: dict[Layer, Setting] = {}  # layers whose width the search chooses
        self._fixed: dict[Layer, Writable] = {}
        self._floor = request.floor or program.floor
        self._decide()
        if request.floor:
            changing = {layer.op for layer in (*self._fixed, *self._open, *self._followers)}
            hint = "; `graphopt optimize --min-runtime` may be able to respell it"
            refuse_newer_forms(program.document, request.floor, {None, *changing}, hint)

    def _decide(self) -> None:
        request, names = self._request, [layer.name for layer in self._layers]
        others = [layer.name for layer in self._untouched]
        rules = assign(read_recipe(request.recipe), names, others) if request.recipe is not None else {}
        for pattern in request.skip:
            rules |= assign([RecipeRule("--skip", [pattern], {"bits": None})], names, others)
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
            is_given = has_width or (request.embedding_bits is not None and (layer.is_a_table))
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
            self._notes[layer] = choice.note
            if choice.encoding is not None:
                self._fixed[layer] = choice.encoding

    def _default_setting(self, layer: Layer) -> Setting:
        setting, bits = self._request.setting, self._request.embedding_bits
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
        if self._request.calibration is None:
            results = self._of_fixed_layers(self._rounder.round_plainly(wanted))
        else:
            results, found, unseen = self._calibrated(wanted, self._request.calibration)
        results = self._with_followers(results)
        report = self._report(results, found.unseen_error if found else None, unseen)
        put_weights(self._program, results)
        if found:
            return report, _GOAL_MARGIN * (
                self._request.goal.max_error or max(found.choosing_error, found.unseen_error)
            )
        encodings = {result.encoded.encoding for result in results.values()}
        return report, INTEGER_ERROR if encodings - {FLOAT16, FLOAT32} else FLOAT16_ERROR if FLOAT16 in encodings else 0

    def _calibrated(
        self, wanted: Mapping[Layer, Sequence[Writable]], calibration: Samples
    ) -> tuple[dict[Layer, Rounded], Found | None, int]:
        """The results; and of a search, what it found and how many samples it never saw."""
        request, document = self._request, self._program.document
        samples = SampleSet(calibration, interface_of(document.net).inputs)
        count = len(samples)
        if request.searches and count < 3:
            raise OptionError(f"a search needs at least 3 calibration samples, to hold some out; there are {count}")
        for _ in samples:  # a bad sample should not show only after minutes of work
            pass
        held_out = min(max(2, count // 3), _MAX_HELD_OUT) if request.searches else 0
        with snapshot(document) as original:
            rounded = self._rounder.round_for(wanted, original, samples[: count - held_out])
            self._remarks += [
                f"{samples.names[number]} is far larger than the other samples, reaching {outlier.peak:.3g} in "
                f"'{outlier.tensor}'; it was scaled down to count as one of them"
                for number, outlier in self._rounder.outliers.items()
            ]
            results = self._of_fixed_layers(rounded)
            if not request.searches:
                return results, None, 0
            candidates = {layer: versions for layer in self._open if (versions := self._usable(layer, rounded))}
            search = Search(Trials(self._program, original), candidates, results, self._with_followers, self._progress)
            # Neighbouring samples tend to be alike, so both parts draw on all that were held out.
            choosing = list(samples[count - held_out :])
            unseen = choosing[::-3]
            del choosing[::-3]
            found = search.run(request.goal, choosing, unseen)
        if found.unseen_error > (request.goal.max_error or math.inf):
            self._remarks.append(
                f"the error is {found.choosing_error:.3g} on the samples that chose the widths, but above --max-error "
                "on those that did not; more samples would narrow the gap"
            )
        return results | found.chosen, found, len(unseen)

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

    def _report(self, results: Mapping[Layer, Rounded], error: float | None, held_out: int) -> QuantizeReport:
        changed, untouched, settings = [], list(self._untouched), {}
        for layer in self._layers:
            note = self._notes.get(layer)
            if layer not in results:
                untouched.append(
                    UntouchedLayer(
                        layer.name, layer.kind, layer.encoding.name, layer.nbytes, note or "its table was left alone"
                    )
                )
                settings[layer.name] = Setting()
                continue
            encoded, bias_change, _ = results[layer]
            encoding, block = encoded.encoding, block_of(layer, encoded.encoding)
            changed.append(
                QuantizedLayer(
                    name=layer.name,
                    kind=layer.kind,
                    shape=list(layer.shape),
                    encoding_before=layer.encoding.name,
                    encoding_after=encoding.name,
                    bytes_before=layer.nbytes,
                    bytes_after=encoded.nbytes,
                    block=block,
                    calibrated=bias_change is not None,
                    error=encoded.error,
                    note=note,
                )
            )
            whole_row = layer.shape[1] if layer.is_decoded_by_ops or layer in self._followers else 0
            settings[layer.name] = (
                Setting(encoding.bits, block or whole_row, encoding.symmetric, encoding.half_scales)
                if isinstance(encoding, Packed)
                else Setting(encoding.bits)
            )
        before: Counter[str] = Counter()
        after: Counter[str] = Counter()
        for entry in changed:
            before[entry.encoding_before] += entry.bytes_before
            after[entry.encoding_after] += entry.bytes_after
        for other in untouched:
            before[other.encoding] += other.bytes
            after[other.encoding] += other.bytes
        return QuantizeReport(
            dict(before.most_common()),
            dict(after.most_common()),
            changed,
            untouched,
            error,
            held_out,
            write_recipe(settings),
            self._remarks,
        )
