"""The Model: a loaded .mnn file, and all that can be done to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from graphopt.api.history import History, fixed_shapes
from graphopt.api.history import Shapes as Shapes
from graphopt.api.reports import SaveReport, SetReport, portability_of, report_of, set_report
from graphopt.compat.releases import Release, refuse_newer_forms
from graphopt.errors import OptionError, path_of
from graphopt.external.externalize import LeftInline, fits_in_one_file, mark_external, mark_inline
from graphopt.external.reader import Loader, LoadOptions, PathLike, Source, load_document
from graphopt.external.shared_set import save_set
from graphopt.external.weight_files import default_weight_path
from graphopt.external.writer import overwrite_policy, place_for, refuse_early, save_document
from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.tables import Net
from graphopt.runtime.options import FLOAT16_ERROR, Verify
from graphopt.runtime.preprocessing import Numbers, Preprocessing
from graphopt.storage.atomic_write import AtomicWrite, folder_for, refuse_unwritable
from graphopt.storage.journal import recover
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspect import InspectReport
    from graphopt.analysis.reports import VerifyReport
    from graphopt.graph.inference import Fact
    from graphopt.graph.op_graph import Graph
    from graphopt.passes.reports import CutReport, OptimizeReport, QuantizeReport
    from graphopt.passes.rules import GraphPass
    from graphopt.runtime.samples import Samples
    from graphopt.weights.model_weights import ModelWeights


class Model:
    """A model whose graph is in memory and whose weights are still in their files. Get one from `graphopt.load`."""

    def __init__(self, document: Document, min_runtime: str | None = None, input_shapes: Shapes | None = None) -> None:
        self._program, self._history = Program(document), History(input_shapes=fixed_shapes(input_shapes))
        self._keep_to(min_runtime)

    def __copy__(self) -> Model:
        twin = Model(self._program.document.copy())
        twin._history, twin._program.floor = self._history, self._program.floor
        return twin

    @property
    def net(self) -> Net:
        """The root table. Each weight is a Payload in its own field, whether it is stored inline or not."""
        self._program.tables_may_change()
        return self._program.document.net

    @property
    def graph(self) -> Graph:
        """The main op graph, a networkx MultiDiGraph whose nodes are the `Op` tables."""
        return self._program.graphs[0]

    @property
    def subgraphs(self) -> dict[str, Graph]:
        """The op graphs that If and While ops call, by name."""
        return {graph.name: graph for graph in self._program.graphs[1:]}

    @property
    def weights(self) -> ModelWeights:
        """The model's tensors by name, decoded on demand. Assigning to one keeps its encoding."""
        from graphopt.weights.model_weights import ModelWeights

        return ModelWeights(self._program)

    def inspect(self) -> InspectReport:
        from graphopt.analysis.inspect import inspect_document

        return inspect_document(self._program.document)

    def optimize(
        self,
        *,
        only: Iterable[str] = (),
        skip: Iterable[str] = (),
        input_shapes: Shapes | None = None,
        static: bool = False,
        extra_passes: Iterable[GraphPass] = (),
        approximate: bool = False,
        min_runtime: str | None = None,
        image_input: str | None = None,
        mean: Numbers = None,
        std: Numbers = None,
        bgr: bool = False,
        alpha: bool = False,
        fp16_safe: bool = False,
        calibration: Samples | None = None,
        fit: str | None = None,
        progress: Progress | None = None,
    ) -> OptimizeReport:
        """Fuse and simplify the graph, in place. `only` and `skip` name passes; `extra_passes` are made by `rule`.

        Inputs stay resizable, except those in `input_shapes` and, with `static`, every size that they declare.
        `approximate` allows GELU's tanh form, and folds that round float16 weights again.
        `min_runtime` is the oldest MNN release to serve.
        `image_input` names an input that is to take RGB bytes, or RGBA with `alpha`, and to preprocess them itself.
        `fp16_safe` moves powers of two so that, on `calibration`, every value is within float16's range.
        """
        from graphopt.passes.optimize import choose_passes, optimize

        passes = choose_passes(listed(only), listed(skip), extra_passes)
        self._keep_to(min_runtime)
        if fp16_safe != (calibration is not None):
            raise OptionError("--fp16-safe and --calibration go together: it measures the values on those samples")
        # Preprocessing that is built in leaves the calibration pictures as they are.
        given, none = Preprocessing.of(mean, std, bgr), Preprocessing()
        built_in, of_pictures = (none, given) if fp16_safe and image_input is None else (given, none)
        input_shapes = self._take_pixels(image_input, built_in, alpha, input_shapes or {})
        samples = self._samples(calibration, of_pictures, fit, input_shapes)
        report = optimize(self._program, passes, input_shapes or {}, static, approximate)
        self._note(input_shapes={**self._history.input_shapes, **(input_shapes or {})})
        self._expect(FLOAT16_ERROR if report.lossy else 0)
        if samples is not None:
            from graphopt.quantization.float16.overflow import make_safe

            program = self._program.copy()  # a refusal should change nothing
            report = make_safe(program, samples, report, progress)
            self._program = program
        self._refuse_newer_forms()
        return report

    def _samples(
        self, calibration: Samples | None, preprocessing: Preprocessing, fit: str | None, input_shapes: Shapes | None
    ) -> Samples | None:
        """With the settings for pictures. They are kept, for `--verify` to run on."""
        if calibration is None:
            if preprocessing or fit:
                raise OptionError("--mean, --std, --bgr and --fit are for pictures; name some with --calibration")
            return None
        from graphopt.runtime.samples import with_pictures

        calibration = list(calibration) if isinstance(calibration, Iterator) else calibration
        samples = with_pictures(calibration, preprocessing, fit, {**self._history.input_shapes, **(input_shapes or {})})
        if self._history.old_names is None:
            self._note(calibration=samples)
        return samples

    def _take_pixels(self, name: str | None, preprocessing: Preprocessing, alpha: bool, shapes: Shapes) -> Shapes:
        """Returns the shapes, as they are for the new inputs."""
        if name is None:
            if preprocessing or alpha:
                raise OptionError("--mean, --std, --bgr and --alpha need --image-input, or pictures as samples")
            return shapes
        from graphopt.passes.image_input import take_pixels

        known = {**self._history.input_shapes, **shapes}
        shape = take_pixels(self._program, name, preprocessing, alpha, known.get(name))
        self._note(built_in=preprocessing, input_shapes=known | ({name: shape} if shape else {}), calibration=None)
        return {**shapes, name: shape} if shape and name in shapes else shapes

    def cut(
        self,
        *,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        input_shapes: Shapes | None = None,
    ) -> CutReport:
        """Keep only what computes the tensors `outputs` from the tensors `inputs`. Either defaults to the model's own.

        Where only running the model can tell what an input holds, it is run, on inputs of `input_shapes`.
        """
        from graphopt.passes.cut import cut
        from graphopt.runtime.probe import probe

        program, history, rename = self._program, self._history, rename or {}
        shapes, old_names = {**history.input_shapes, **(input_shapes or {})}, history.old_names or {}

        def ask_the_runtime(names: list[str]) -> dict[str, Fact]:
            return probe(program.document, names, shapes if history.old_names is None else input_shapes or {})

        report = cut(program, listed(inputs), listed(outputs), rename, ask_the_runtime)
        self._note(old_names={**old_names, **{new: old_names.get(old, old) for old, new in rename.items()}})
        if history.old_names is None:  # so the shapes are those of the whole model's inputs
            self._note(input_shapes=shapes)
        return report

    def quantize(
        self,
        bits: int | None = None,
        *,
        int8: bool = False,
        block: int = 0,
        symmetric: bool = False,
        fp16_scales: bool = False,
        embedding_bits: int | Literal["keep"] | None = None,
        skip: Sequence[str] = (),
        recipe: PathLike | None = None,
        calibration: Samples | None = None,
        max_error: float | None = None,
        max_size: int | str | None = None,
        widths: Iterable[int] | str = (),
        min_runtime: str | None = None,
        external: bool | None = None,
        progress: Progress | None = None,
        mean: Numbers = None,
        std: Numbers = None,
        bgr: bool = False,
        fit: str | None = None,
        input_shapes: Shapes | None = None,
    ) -> QuantizeReport:
        """Encode the weights anew, in place: as integers of 2 to 8 `bits`, or as floats of 16 or 32.

        With `int8` and `calibration`, the model is optimised, and computes in int8 wherever it can.
        With `calibration`, `max_error` or `max_size` (bytes, or such as "6MB") can choose each layer's bits instead,
        among `widths`. Sizes are then reckoned for a save with the same `external`.
        `mean`, `std`, `bgr`, `fit` and `input_shapes` say how pictures become samples.
        """
        from graphopt.analysis.check.devices import ENCODING_HAZARDS, warnings_of
        from graphopt.llm.texts import is_text
        from graphopt.quantization.quantizer import Quantizer
        from graphopt.quantization.recipe import Setting
        from graphopt.quantization.request import Request, listed_widths, size_in_bytes
        from graphopt.quantization.search import Goal

        external = self._is_external(external)
        goal = Goal(max_error, None if max_size is None else size_in_bytes(max_size), external)
        calibrator = None
        if self._program.document.llm and is_text(calibration):
            from graphopt.llm.calibration import round_for_text

            calibrator = partial(round_for_text, str(calibration))
        calibration = self._samples(calibration, Preprocessing.of(mean, std, bgr), fit, input_shapes)
        self._keep_to(min_runtime)
        if recipe is not None:
            recover(path_of(recipe, "the recipe"))
        setting, floor = Setting(bits, block, symmetric, fp16_scales, int8), self._history.floor
        request = Request(
            setting, embedding_bits, listed(skip), recipe, calibration, goal, listed_widths(widths), floor, calibrator
        )
        quantizer = Quantizer(self._program, request, progress)
        report, expected_error = quantizer.run()
        self._program = quantizer.program
        self._expect(expected_error, is_pooled=request.searches)
        if self._history.old_names is None:
            self._note(input_shapes={**self._history.input_shapes, **(input_shapes or {})})
        self._refuse_newer_forms()
        return replace(report, notes=[*report.notes, *warnings_of(self._program.document, ENCODING_HAZARDS)])

    def _note(self, **changes: Any) -> None:
        self._history = replace(self._history, **changes)

    def _expect(self, error: float, is_pooled: bool = False) -> None:
        if error > self._history.expected_error:
            self._note(expected_error=error, is_pooled=is_pooled)

    def _keep_to(self, min_runtime: str | None) -> None:
        if min_runtime is not None:
            self._program.floor = Release.parse(min_runtime)
            self._note(floor=self._program.floor)

    def _refuse_newer_forms(self) -> None:
        if self._history.floor:
            refuse_newer_forms(self._program.document, self._history.floor)

    def save(
        self,
        path: PathLike,
        *,
        external: bool | None = None,
        min_elements: int | None = None,
        align: int = 1,
        verify: bool | Verify = False,
        force: bool = False,
        progress: Progress | None = None,
    ) -> SaveReport:
        """Write the model to `path`, and its external weights to `path` + ".weight": all of it, or nothing.

        `external` is True to move out all that the runtime can load, False to inline everything, and None to keep
        each record as it was stored. With `verify`, the result must first match the loaded file on the runtime.
        `force` replaces files that are read-only, that are not a model's, or that another model needs.
        """
        return self._save(path, None, external, min_elements, align, verify, force, progress)

    def _save(
        self,
        path: PathLike,
        before_commit: Callable[[Path, Path], None] | None,
        external: bool | None = None,
        min_elements: int | None = None,
        align: int = 1,
        verify: bool | Verify = False,
        force: bool = False,
        progress: Progress | None = None,
    ) -> SaveReport:
        """`before_commit` gets the model's path and its staged file, once that has passed every check."""
        given, document = path_of(path, "the output"), self._to_save()
        target = place_for(document, given)
        if min_elements is not None and not external:
            raise OptionError("--min-elements applies only to an external model")
        left_inline, verification, portability = list[LeftInline](), None, None

        def place() -> None:
            is_too_large = external is None and document.original and not fits_in_one_file(document)
            if self._is_external(external) or is_too_large:
                left_inline.extend(mark_external(document, min_elements, keep_choices=external is None))
            else:
                mark_inline(document)

        def approve(write: AtomicWrite) -> None:
            nonlocal verification, portability
            portability = portability_of(document)
            if verify:
                write.check()  # before the long part
            verification = self._verify(write.staged / target.name, target, verify, progress)
            if before_commit:
                before_commit(target, write.staged / target.name)

        with nullcontext() if target == given else folder_for(target):
            written = save_document(
                document,
                target,
                overwrite_policy([(document, target)], force),
                align=align,
                always_weight_file=bool(external),
                prepare=place,
                approve=approve,
                progress=progress,
            )
        assert portability is not None
        return report_of(document, target, default_weight_path(target), written, left_inline, verification, portability)

    def _is_external(self, asked: bool | None) -> bool:
        return any(self._program.document.external.values()) if asked is None else asked

    def _refuse_unwritable(self, output: PathLike, external: bool | None = None, force: bool = False) -> None:
        """Before minutes of work."""
        given, document = path_of(output, "the output"), self._program.document
        path = place_for(document, given)
        refuse_unwritable(path if given.is_dir() else given)
        refuse_early(document, path, overwrite_policy([(document, path)], force), self._is_external(external))

    def _to_save(self) -> Document:
        """With marks of its own: how one copy is stored does not change the model."""
        self._program.compact()
        self._refuse_newer_forms()
        return replace(self._program.document, external=dict(self._program.document.external))

    def _verify(self, staged: Path, path: Path, asked: bool | Verify, progress: Progress | None) -> VerifyReport | None:
        if not asked:
            return None
        from graphopt.api.verify_result import approve

        options = Verify() if asked is True else asked
        return approve(self._to_save(), self._history, staged, path, options, progress)


ModelSource = Source | Model
"""Wherever a model is taken: a path, bytes or a Model."""


def save_together(
    models: Mapping[str, Model],
    weights: Path,
    min_elements: int | None,
    align: int,
    verify: bool | Verify,
    force: bool,
    progress: Progress | None,
) -> SetReport:
    """Write each model under its name, beside the one weight file."""
    documents = {name: model._to_save() for name, model in models.items()}
    left_inline = {name: mark_external(document, min_elements) for name, document in documents.items()}
    portability = {name: portability_of(document) for name, document in documents.items()}
    verified = {}

    def approve(write: AtomicWrite) -> None:
        if verify:
            write.check()  # before the long part
        for name, model in models.items():
            verified[name] = model._verify(write.staged / name, weights.with_name(name), verify, progress)

    written = save_set(documents, weights, align, force, approve, progress)
    reports = [
        report_of(
            document,
            weights.with_name(name),
            weights,
            written[name],
            left_inline[name],
            verified[name],
            portability[name],
        )
        for name, document in documents.items()
    ]
    return set_report(weights, reports)


def document_of(model: ModelSource, **options: Unpack[LoadOptions]) -> Document:
    """A Model's own, to be read and not changed."""
    if not isinstance(model, Model):
        return load_document(model, **options)
    Loader(**options)  # refuses a keyword that it does not know
    if options.get("weights") is not None:
        raise OptionError("a Model has its weights already; pass `weights` to `load`")
    return model._program.document


def listed(names: Iterable[str]) -> list[str]:
    """A lone name is one name, not a sequence of letters."""
    return [names] if isinstance(names, str) else list(names)
