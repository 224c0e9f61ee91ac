"""From the options to the report. Every layer is encoded before the first is replaced, so a refusal changes nothing."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from graphopt.analysis.options import FLOAT16_ERROR, INTEGER_ERROR
from graphopt.errors import OptionError, UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.interface import interface_of
from graphopt.mnn.releases import HALF_SCALES, Release, refuse_newer_forms
from graphopt.mnn.tables import Usage
from graphopt.passes.quantize.formats import Choice, block_of, choose
from graphopt.passes.quantize.layers import Layer, encoding_of, find_layers, put_weights
from graphopt.passes.quantize.recipe import WIDTHS, Rule, Setting, assign, read_recipe, write_recipe
from graphopt.passes.quantize.rounding import Results, Rounder
from graphopt.passes.quantize.search import Search, Target
from graphopt.passes.reports import QuantizedLayer, QuantizeReport, UntouchedLayer
from graphopt.quant.compensated import Rounded
from graphopt.quant.grid import Format
from graphopt.runtime.process import Arrays
from graphopt.runtime.samples import Samples, SampleSet
from graphopt.storage.stream import Progress

# A search holds out a third of the samples, up to these many: some to rank the layers, some to confirm the result.
_MAX_STEERING, _MAX_CONFIRMING = 8, 16
# Held-out samples vary, so a model that meets its target there may be this much worse on others.
_TARGET_MARGIN = 1.3
_FLOAT16_NOTE = (
    "--fp16 changes storage only, not arithmetic: the runtime's precision setting chooses that, "
    "and `graphopt verify --precision low` tries it"
)
_SEARCHED_WIDTHS = (*range(2, 9), 16)


@dataclass(frozen=True)
class Request:
    """The arguments of `Model.quantize`."""

    setting: Setting
    embedding_bits: int | Literal["keep"] | None
    skip: Sequence[str]
    recipe: str | os.PathLike[str] | None
    calibration: Samples | None
    target: Target
    widths: Sequence[int] = ()  # that a search may choose; by default all
    floor: Release | None = None  # if one was asked for

    @property
    def searches(self) -> bool:
        return self.target.max_error is not None or self.target.max_size is not None

    def __post_init__(self) -> None:
        bits, (max_error, max_size, _) = self.setting.bits, self.target
        goals = sum(goal is not None for goal in (bits, max_error, max_size))
        shapes_integers = (
            self.setting.block or self.setting.symmetric or self.setting.fp16_scales or self.calibration is not None
        )
        for wrong, message in [
            (goals > 1, "give only one of --bits, --fp16, --fp32, --max-error and --max-size"),
            (
                not goals and self.recipe is None,
                "give one of --bits, --fp16, --fp32, --max-error, --max-size or --recipe",
            ),
            (bits not in (None, *WIDTHS), f"--bits must be from 2 to 8, not {bits}"),
            (self.setting.block < 0, "--block cannot be negative"),
            (self.embedding_bits not in (None, "keep", 4, 8, 16, 32), "--embedding-bits must be 4, 8, 16, 32 or keep"),
            (self.searches and self.calibration is None, "--max-error and --max-size need --calibration"),
            (self.widths and not self.searches, "--widths limits what --max-error and --max-size may choose"),
            (not set(self.widths) <= set(_SEARCHED_WIDTHS), "--widths takes widths from 2 to 8, and 16 for float16"),
            (max_error is not None and not 0 < max_error < math.inf, "--max-error must be a positive number"),
            (
                bits in (16, 32) and shapes_integers and self.recipe is None,
                "--block, --symmetric, --fp16-scales and --calibration are for integer weights",
            ),
        ]:
            if wrong:
                raise OptionError(message)


class _Slice:
    """The first samples of a set, which can be gone through again."""

    def __init__(self, samples: SampleSet, count: int) -> None:
        self._samples, self._count = samples, count

    def __iter__(self) -> Iterator[Arrays]:
        return itertools.islice(self._samples, self._count)


class Quantizer:
    def __init__(self, program: Program, request: Request, progress: Progress | None) -> None:
        if program.document.net.usage == Usage.INFERENCE_STATIC:
            raise UnsupportedError(f"{program.document.name} is a static model; quantise the model it came from")
        program.commit()
        self._program, self._request, self._progress = program, request, progress
        self._layers, self._untouched = find_layers(program)
        self._rounder = Rounder(program, progress)
        self._notes: dict[Layer, str | None] = {}
        self._followers: dict[Layer, Layer] = {}  # output layers that take their table's weights
        self._open: dict[Layer, Setting] = {}  # layers whose width the search chooses
        self._fixed: dict[Layer, Format | int] = {}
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
            rules |= assign([Rule("--skip", [pattern], {"bits": None})], names, others)
        for layer in sorted(self._layers, key=lambda layer: layer.role != "embedding"):
            rule, setting = rules.get(layer.name), self._default_setting(layer)
            has_width = bool(rule and "bits" in rule.changes)
            setting = setting._replace(**rule.changes) if rule else setting
            if setting.fp16_scales and request.floor and request.floor < HALF_SCALES.first:
                who = f"`fp16_scales` in {rule.label}" if rule and "fp16_scales" in rule.changes else "--fp16-scales"
                raise OptionError(f"{who} needs MNN {HALF_SCALES.first}, and --min-runtime is {request.floor}")
            table = layer.tied_to
            if table and (table in self._open or table in self._fixed):
                same_as_table = table in self._fixed and choose(table, setting, self._floor).form == self._fixed[table]
                if not has_width or same_as_table:
                    self._followers[layer], self._notes[layer] = table, f"it shares the weights of '{table.name}'"
                    continue
            is_given = has_width or (
                request.embedding_bits is not None and (layer.role == "embedding" or layer.feeds_the_llm_engine)
            )
            if request.searches and not is_given and layer.role != "constant":
                self._open[layer] = setting
                continue
            choice = choose(layer, setting, self._floor)
            if setting.bits is None:
                choice = Choice(
                    None, f"{rule.label} says so" if has_width and rule else "no option or rule asks for it"
                )
            elif choice.form == layer.form:
                choice = Choice(None, choice.note or "it has that encoding already")
            self._notes[layer] = choice.note
            if choice.form is not None:
                self._fixed[layer] = choice.form

    def _default_setting(self, layer: Layer) -> Setting:
        setting, bits = self._request.setting, self._request.embedding_bits
        if bits is not None and (layer.role == "embedding" or layer.feeds_the_llm_engine):
            return setting._replace(bits=None if bits == "keep" else bits)
        if self._request.searches and layer.role == "constant":
            return setting._replace(bits=8)  # which says why it cannot
        return setting._replace(bits=max(8, setting.bits)) if setting.bits and layer.role == "embedding" else setting

    def run(self) -> QuantizeReport:
        request = self._request
        samples = (
            None
            if request.calibration is None
            else SampleSet(request.calibration, interface_of(self._program.document.net).inputs)
        )
        count = len(samples) if samples else 0
        held_out = min(max(2, count // 3), _MAX_STEERING + _MAX_CONFIRMING) if request.searches else 0
        if request.searches and count < 3:
            raise OptionError(f"a search needs at least 3 calibration samples, to hold some out; there are {count}")
        for _ in samples or ():  # a bad sample should not show only after minutes of work
            pass
        wanted = {layer: [form] for layer, form in self._fixed.items()} | {
            layer: self._widths(layer) for layer in self._open
        }
        rounded = self._rounder.round_all(wanted, samples and _Slice(samples, count - held_out), count - held_out)
        results = {layer: result for layer in self._fixed if (result := self._within_range(layer, rounded))}
        error, confirming = None, 0
        if samples and request.searches:
            spare = list(itertools.islice(samples, count - held_out, None))
            confirming = held_out - min(_MAX_STEERING, held_out // 2)
            candidates = {layer: versions for layer in self._open if (versions := self._usable(layer, rounded))}
            fixed = dict(results)
            search = Search(
                self._program, candidates, lambda chosen: {**fixed, **chosen}, self._with_followers, self._progress
            )
            chosen, error = search.run(request.target, spare[:-confirming], spare[-confirming:])
            results |= chosen
        results = self._with_followers(results)
        report = self._report(results, error, confirming)
        put_weights(self._program, results)
        self._raise_expected_error(results.values(), error)
        return report

    def _widths(self, layer: Layer) -> list[Format | int]:
        widths = sorted(self._request.widths or _SEARCHED_WIDTHS)
        forms = (choose(layer, self._open[layer]._replace(bits=bits), self._floor).form for bits in widths)
        return [form for form in dict.fromkeys(forms) if form is not None]

    def _usable(self, layer: Layer, rounded: Results) -> list[Rounded]:
        versions = [version for version in rounded[layer].values() if isinstance(version, Rounded)]
        self._notes[layer] = None if versions else str(next(iter(rounded[layer].values())))
        return versions

    def _within_range(self, layer: Layer, rounded: Results) -> Rounded | None:
        """Where float16 overflows, scales fall back to float32, and weights stay as they are."""
        ((form, result),) = rounded[layer].items()
        if not isinstance(result, Rounded):
            self._notes[layer] = str(result)
            if isinstance(form, Format) and form.half_scales:
                result = self._rounder.nearest(layer, form._replace(half_scales=False))
        return result if isinstance(result, Rounded) else None

    def _with_followers(self, results: Mapping[Layer, Rounded]) -> dict[Layer, Rounded]:
        return {**results, **{layer: results[table] for layer, table in self._followers.items() if table in results}}

    def _raise_expected_error(self, results: Iterable[Rounded], measured: float | None) -> None:
        forms = {result.encoded.form for result in results}
        expected = INTEGER_ERROR if forms - {16, 32} else FLOAT16_ERROR if 16 in forms else 0
        if measured is not None:
            expected = _TARGET_MARGIN * (self._request.target.max_error or measured)
        self._program.expected_error = max(self._program.expected_error, expected)

    def _report(self, results: Mapping[Layer, Rounded], error: float | None, held_out: int) -> QuantizeReport:
        changed, untouched, settings = [], list(self._untouched), {}
        for layer in self._layers:
            note = self._notes.get(layer)
            if layer not in results:
                untouched.append(
                    UntouchedLayer(
                        layer.name, layer.kind, layer.encoding, layer.nbytes, note or "its table was left alone"
                    )
                )
                settings[layer.name] = Setting()
                continue
            encoded, bias_change, _ = results[layer]
            form, block = encoded.form, block_of(layer, encoded.form)
            changed.append(
                QuantizedLayer(
                    name=layer.name,
                    kind=layer.kind,
                    shape=list(layer.shape),
                    encoding_before=layer.encoding,
                    encoding_after=encoding_of(form),
                    bytes_before=layer.nbytes,
                    bytes_after=encoded.nbytes,
                    block=block,
                    calibrated=bias_change is not None,
                    error=encoded.error,
                    note=note,
                )
            )
            whole_row = layer.shape[1] if layer.role == "embedding" or layer in self._followers else 0
            settings[layer.name] = (
                Setting(form.bits, block or whole_row, form.symmetric, form.half_scales)
                if isinstance(form, Format)
                else Setting(form)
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
            [_FLOAT16_NOTE] if self._request.setting.bits == 16 else [],
        )
