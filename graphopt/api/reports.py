"""What a save did."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from graphopt.compat.releases import NOT_ON_THE_CPU, oldest_runtime
from graphopt.external.externalize import LeftInline
from graphopt.external.weight_files import MnnSource, mnn_source_of
from graphopt.files.save import Saved
from graphopt.mnn.document import Document
from graphopt.mnn.scope import scopes
from graphopt.mnn.version import NEWEST, OLDEST
from graphopt.storage.source import SourceFile

if TYPE_CHECKING:
    from graphopt.analysis.verify.report import VerifyReport
    from graphopt.passes.reports import CutReport, OptimizeReport
    from graphopt.quantization.reports import QuantizeReport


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
    removed_files: list[str] = field(default_factory=list)  # that this write made stale
    # The step's own report, from the function or the command of that name. `convert` gives the first and the last.
    optimize: OptimizeReport | None = None
    cut: CutReport | None = None
    quantize: QuantizeReport | None = None
    other_bytes: int = 0  # of `other_files`


@dataclass(frozen=True)
class SetReport:
    """Of several models that share a weight file."""

    weights: str
    weight_bytes: int
    shared_bytes: int  # saved by storing equal bytes once
    call: str  # by which the app names that file, before it loads each model
    models: list[SaveReport]


def set_report(weights: Path, models: list[SaveReport]) -> SetReport:
    call = f"setExternalFile({json.dumps(str(weights), ensure_ascii=False)})"
    return SetReport(
        str(weights), models[0].after.weight_bytes, sum(model.shared_bytes for model in models), call, models
    )


class Portability(NamedTuple):
    release: str
    reason: str | None
    warnings: list[str]


def portability_of(document: Document) -> Portability:
    """This reads the weights' headers, so it must come before their file is replaced: on Windows nothing holds it."""
    warnings = []
    if (
        not isinstance(document.source, MnnSource) and not document.companions
    ):  # we chose its ops, so we say where they fail
        from graphopt.compat.devices import OP_HAZARDS, warnings_of

        warnings = warnings_of(document, OP_HAZARDS)
    for kind in sorted(NOT_ON_THE_CPU & {op.type for scope in scopes(document.net) for op in scope.ops}):
        warnings.append(
            f"like its input, this model does not run on the CPU of a stock MNN {NEWEST}: it has {kind.name} ops"
        )
    return Portability(*oldest_runtime(document), warnings)


def save_report(
    document: Document,
    path: Path,
    weights: Path,
    saved: Saved,
    left_inline: list[LeftInline],
    verification: VerifyReport | None,
    portability: Portability,
) -> SaveReport:
    written = saved.written
    return SaveReport(
        before=_files_of(document),
        after=Files(
            str(path),
            written.model_bytes,
            None if written.weight_bytes is None else str(weights),
            written.weight_bytes or 0,
        ),
        external_records=written.external_records,
        inline_records=written.inline_records,
        shared_bytes=written.shared_bytes,
        kept_inline=_by_reason(left_inline),
        other_files=saved.other_files,
        other_bytes=sum(Path(name).stat().st_size for name in saved.other_files),
        removed_files=saved.removed_files,
        notes=[*saved.notes, *document.source.notes, *portability.warnings],
        verification=verification,
        min_runtime=portability.release,
        min_runtime_reason=portability.reason,
    )


def _files_of(document: Document) -> Files:
    source, files, given = document.source, document.source.weight_files, mnn_source_of(document).weights
    return Files(
        model=str(source.model.path) if isinstance(source.model, SourceFile) else None,
        model_bytes=source.model_bytes,
        weights=str(files[0].path) if files else None,
        weight_bytes=len(given) if isinstance(given, bytes) else sum(file.size for file in files),
    )


def _by_reason(left_inline: list[LeftInline]) -> list[KeptInline]:
    groups: defaultdict[str, list[LeftInline]] = defaultdict(list)
    for item in left_inline:
        groups[item.reason].append(item)
    kept = [
        KeptInline(why, sum(item.bytes for item in items), [item.op for item in items]) for why, items in groups.items()
    ]
    return sorted(kept, key=lambda group: -group.bytes)
