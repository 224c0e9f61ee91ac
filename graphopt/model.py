"""The Model: a loaded .mnn file, and all that can be done to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from graphopt.analysis.options import EXACT_ERROR, Verify
from graphopt.errors import OptionError, VerificationError
from graphopt.graph.program import Program
from graphopt.mnn.document import Document
from graphopt.mnn.loading import PathLike
from graphopt.mnn.records import records
from graphopt.mnn.releases import OLDEST, Release, oldest_runtime, refuse_newer_forms
from graphopt.mnn.saving import save_document
from graphopt.mnn.tables import Net
from graphopt.mnn.weight_files import default_weight_path
from graphopt.passes.externalize import Externalize
from graphopt.passes.framework import LeftAlone, Outcome, Pass, run_pass
from graphopt.passes.inline import Inline
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import Progress

if TYPE_CHECKING:
    from graphopt.analysis.inspection import InspectReport
    from graphopt.analysis.reports import VerifyReport
    from graphopt.graph.op_graph import Graph
    from graphopt.interchange.model_weights import ModelWeights
    from graphopt.passes.reports import CutReport, OptimizeReport, QuantizeReport
    from graphopt.passes.rules import GraphPass
    from graphopt.runtime.samples import Samples


@dataclass(frozen=True)
class Files:
    """A model on disk."""

    model: str | None  # None if it was loaded from bytes
    model_bytes: int
    weights: str | None
    weight_bytes: int


@dataclass(frozen=True)
class KeptInline:
    """The records that stayed in the model file for one reason."""

    reason: str
    bytes: int
    ops: list[str]


@dataclass(frozen=True)
class SaveReport:
    before: Files
    after: Files
    external_records: int
    inline_records: int
    shared_bytes: int  # saved by storing equal bytes once
    kept_inline: list[KeptInline]
    other_files: list[str]  # of an LLM folder
    notes: list[str]
    verification: VerifyReport | None
    min_runtime: str = str(OLDEST)  # the oldest MNN release that runs it
    min_runtime_reason: str | None = None  # what rules out those before


class Model:
    """A model whose graph is in memory and whose weights are still in their files. Get one from `graphopt.load`."""

    def __init__(self, document: Document, min_runtime: str | None = None) -> None:
        self._program = Program(document)
        self._floor: Release | None = None  # once one has been asked for, every later step keeps to it
        self._keep_to(min_runtime)
        self._old_names: dict[str, str] | None = None  # set once it is cut: what the whole called its renamed tensors

    @property
    def net(self) -> Net:
        """The root table. Each weight is a Payload in its own field, whether it is stored inline or not."""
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
        from graphopt.interchange.model_weights import ModelWeights

        return ModelWeights(self._program.document)

    def inspect(self) -> InspectReport:
        from graphopt.analysis.inspection import inspect_document

        self._program.commit()
        return inspect_document(self._program.document)

    def optimize(
        self,
        *,
        only: Iterable[str] = (),
        skip: Iterable[str] = (),
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        static: bool = False,
        extra_passes: Iterable[GraphPass] = (),
        approximate: bool = False,
        min_runtime: str | None = None,
    ) -> OptimizeReport:
        """Fuse and simplify the graph, in place. `only` and `skip` name passes; `extra_passes` are made by `rule`.

        Inputs stay resizable, except those in `input_shapes` and, with `static`, every size that they declare.
        `approximate` allows folds that round float16 weights again. `min_runtime` is the oldest MNN release to serve.
        """
        from graphopt.passes.optimize import choose_passes, optimize

        passes = choose_passes(_listed(only), _listed(skip), extra_passes)
        self._keep_to(min_runtime)
        report = optimize(self._program, passes, input_shapes or {}, static, approximate)
        self._refuse_newer_forms()
        return report

    def cut(
        self,
        *,
        inputs: Sequence[str] = (),
        outputs: Sequence[str] = (),
        rename: Mapping[str, str] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> CutReport:
        """Keep only what computes the tensors `outputs` from the tensors `inputs`. Either defaults to the model's own.

        Where only running the model can tell what an input holds, it is run, on inputs of `input_shapes`.
        """
        from graphopt.analysis.probing import probe
        from graphopt.passes.cut import cut

        rename, old_names = rename or {}, self._old_names or {}
        report = cut(
            self._program,
            _listed(inputs),
            _listed(outputs),
            rename,
            lambda names: probe(self._program.document, names, input_shapes or {}),
        )
        self._old_names = old_names | {new: old_names.get(old, old) for old, new in rename.items()}
        return report

    def quantize(
        self,
        bits: int | None = None,
        *,
        block: int = 0,
        symmetric: bool = False,
        fp16_scales: bool = False,
        embedding_bits: int | Literal["keep"] | None = None,
        skip: Sequence[str] = (),
        recipe: PathLike | None = None,
        calibration: Samples | None = None,
        max_error: float | None = None,
        max_size: int | None = None,
        widths: Iterable[int] = (),
        min_runtime: str | None = None,
        external: bool | None = None,
        progress: Progress | None = None,
    ) -> QuantizeReport:
        """Encode the weights anew, in place: as integers of 2 to 8 `bits`, or as floats of 16 or 32.

        With `calibration`, `max_error` or `max_size` can choose each layer's bits instead, among `widths`. Sizes are
        then reckoned for a save with the same `external`.
        """
        from graphopt.analysis.checking.devices import ENCODING_HAZARDS, warnings_of
        from graphopt.passes.quantize.quantizer import Quantizer, Request
        from graphopt.passes.quantize.recipe import Setting
        from graphopt.passes.quantize.search import Target

        external = any(self._program.document.external.values()) if external is None else external
        setting, target = Setting(bits, block, symmetric, fp16_scales), Target(max_error, max_size, external)
        self._keep_to(min_runtime)
        request = Request(
            setting, embedding_bits, _listed(skip), recipe, calibration, target, list(widths), self._floor
        )
        report = Quantizer(self._program, request, progress).run()
        self._refuse_newer_forms()
        return replace(report, notes=[*report.notes, *warnings_of(self._program.document, ENCODING_HAZARDS)])

    def _keep_to(self, min_runtime: str | None) -> None:
        if min_runtime is not None:
            self._floor = self._program.floor = Release.parse(min_runtime)

    def _refuse_newer_forms(self) -> None:
        if self._floor:
            refuse_newer_forms(self._program.document, self._floor)

    def save(
        self,
        path: PathLike,
        *,
        external: bool | None = None,
        min_elements: int | None = None,
        align: int = 1,
        verify: bool | Verify = False,
        progress: Progress | None = None,
    ) -> SaveReport:
        """Write the model to `path`, and its external weights to `path` + ".weight": all of it, or nothing.

        `external` is True to move out all that the runtime can load, False to inline everything, and None to keep
        each record as it was stored. With `verify`, the result must first match the loaded file on the runtime.
        """
        self._program.commit()
        self._refuse_newer_forms()
        path, loaded = Path(path), self._program.document
        if min_elements is not None and not external:
            raise OptionError("--min-elements applies only to an external model")
        document = replace(loaded, external=dict(loaded.external))  # how one copy is stored does not change the model
        step: Pass = Inline()
        if external or (external is None and any(document.external.values())):
            step = Externalize(min_elements, keep_choices=external is None)
        outcome, verification = Outcome(), None

        def place() -> None:
            nonlocal outcome
            outcome = run_pass(step, Program(document))

        def approve(staged: Path) -> None:
            nonlocal verification
            if verify:
                verification = self._verify(staged, path, Verify() if verify is True else verify, progress)

        written = save_document(
            document,
            path,
            align=align,
            always_weight_file=bool(external),
            prepare=place,
            approve=approve,
            progress=progress,
        )
        places = [document.is_external(record) for record in records(document.net)]
        weights = None if written.weight_bytes is None else str(default_weight_path(path))
        if document.original:  # we chose its ops, so we say where they fail
            from graphopt.analysis.checking.devices import OP_HAZARDS, warnings_of

            written.notes += warnings_of(document, OP_HAZARDS)
        release, reason = oldest_runtime(document)
        return SaveReport(
            before=_files_of(loaded),
            after=Files(str(path), written.model_bytes, weights, written.weight_bytes or 0),
            external_records=sum(places),
            inline_records=len(places) - sum(places),
            shared_bytes=written.shared_bytes,
            kept_inline=_by_reason(outcome.left_alone),
            other_files=written.other_files,
            notes=written.notes,
            verification=verification,
            min_runtime=release,
            min_runtime_reason=reason,
        )

    def _verify(self, staged: Path, path: Path, options: Verify, progress: Progress | None) -> VerifyReport:
        from graphopt.analysis.verification import compare
        from graphopt.runtime.runnable import Runnable, as_stored

        loaded, expected = self._program.document, max(EXACT_ERROR, self._program.expected_error)
        with as_stored(loaded) as original:
            result = Runnable.of(staged, f"the new {path}")
            report = compare(original, result, options, progress, expected_error=expected, old_names=self._old_names)
        if not report.ok:
            worst = next(output for output in report.outputs if not output.ok)
            how = worst.problem or f"relative L2 error {worst.worst_relative_l2:.3g}, tolerance {report.tolerance:g}"
            where = f"; they first part at '{report.first_difference}'" if report.first_difference else ""
            there = f"on {report.runtime}, " if report.runtime else ""
            raise VerificationError(
                f"{path} was not written: {there}its output '{worst.name}' differs from {loaded.name}'s ({how}){where}"
            )
        return report


def _listed(names: Iterable[str]) -> list[str]:
    """A lone name is one name, not a sequence of letters."""
    return [names] if isinstance(names, str) else list(names)


def _files_of(document: Document) -> Files:
    stored, weights = document.original.file if document.original else document.stored, document.weight_sources
    return Files(
        model=str(stored.path) if isinstance(stored, SourceFile) else None,
        model_bytes=stored.size if isinstance(stored, SourceFile) else len(stored or b""),
        weights=str(weights[0].path) if weights else None,
        weight_bytes=len(document.weights) if isinstance(document.weights, bytes) else sum(w.size for w in weights),
    )


def _by_reason(left_alone: list[LeftAlone]) -> list[KeptInline]:
    groups: defaultdict[str, list[LeftAlone]] = defaultdict(list)
    for item in left_alone:
        groups[item.reason].append(item)
    kept = [
        KeptInline(why, sum(item.bytes for item in items), [item.op for item in items]) for why, items in groups.items()
    ]
    return sorted(kept, key=lambda group: -group.bytes)
