"""What a save did."""

from collections import defaultdict
from dataclasses import dataclass

from graphopt.analysis.reports import VerifyReport
from graphopt.mnn.document import Document
from graphopt.mnn.releases import OLDEST
from graphopt.mnn.storing import LeftInline
from graphopt.passes.reports import CutReport, OptimizeReport, QuantizeReport
from graphopt.storage.source import SourceFile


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
    # The step's own report, from the function or the command of that name. `convert` gives the first and the last.
    optimize: OptimizeReport | None = None
    cut: CutReport | None = None
    quantize: QuantizeReport | None = None


def files_of(document: Document) -> Files:
    stored, weights = document.original.stored if document.original else document.stored, document.weight_sources
    return Files(
        model=str(stored.path) if isinstance(stored, SourceFile) else None,
        model_bytes=stored.size if isinstance(stored, SourceFile) else len(stored or b""),
        weights=str(weights[0].path) if weights else None,
        weight_bytes=len(document.weights) if isinstance(document.weights, bytes) else sum(w.size for w in weights),
    )


def by_reason(left_inline: list[LeftInline]) -> list[KeptInline]:
    groups: defaultdict[str, list[LeftInline]] = defaultdict(list)
    for item in left_inline:
        groups[item.reason].append(item)
    kept = [
        KeptInline(why, sum(item.bytes for item in items), [item.op for item in items]) for why, items in groups.items()
    ]
    return sorted(kept, key=lambda group: -group.bytes)
