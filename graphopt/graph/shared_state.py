"""What all the graphs of one model share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from graphopt.mnn.document import Document
from graphopt.mnn.records import segments
from graphopt.mnn.scope import Scope, scopes, subgraphs_called
from graphopt.mnn.tables import Blob, IfParam, Op, WhileParam
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME
from graphopt.mnn.weights import Weights
from graphopt.storage.content import sample
from graphopt.storage.payload import Payload, same_bytes
from graphopt.storage.spill import Spill

if TYPE_CHECKING:
    from graphopt.inference import Context


class SharedState:
    """The part of a `Program` that its graphs can see."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self.name, self.opaque = document.name, document.opaque
        # What rewrites may do.
        self.min_runtime = DEFAULT_MIN_RUNTIME  # none brings in an op variant that this release lacks
        self.approximate = False  # whether float16 weights may be rounded again
        self.revision = 0  # grows whenever ops may have come or gone

    @property
    def spill(self) -> Spill:
        return self._document.spill

    @cached_property
    def context(self) -> Context:
        from graphopt.inference import Context

        return Context.of(self._document.net)

    def read_by_name(self, scope: Scope) -> list[int]:
        """The tensors of a subgraph that its callers name."""
        names = self._aliases.get(scope.name)
        return [index for name, index in scope.tensor_indexes().items() if name in names] if names else []

    @cached_property
    def _aliases(self) -> dict[str | None, set[str]]:
        aliases: defaultdict[str | None, set[str]] = defaultdict(set)
        for op in (op for scope in scopes(self._document.net) for op in scope.ops):
            for name in subgraphs_called(op):
                aliases[name].update(_names_passed(op))
        return aliases

    def are_tied(self, weights: Weights) -> bool:
        """Whether they are an embedding table too: the LLM engine's, or a Const that held them when first asked."""
        data = segments(weights.table)[0].payload
        if data and data.nbytes in self._large_constants:
            candidates = self._large_constants[data.nbytes].get(sample(data), ())
            if any(same_bytes(data, other) for other in candidates):
                return True
        return self._document.is_token_table(weights)

    @cached_property
    def _large_constants(self) -> dict[int, dict[object, list[Payload]]]:
        found: dict[int, dict[object, list[Payload]]] = {}
        for op in (op for scope in scopes(self._document.net) for op in scope.ops):
            for segment in segments(op.main) if isinstance(op.main, Blob) else ():
                if segment.payload and segment.nbytes > 4096:
                    found.setdefault(segment.nbytes, {}).setdefault(sample(segment.payload), []).append(segment.payload)
        return found


def _names_passed(op: Op) -> Iterator[str]:
    assert isinstance(op.main, IfParam | WhileParam)
    updates = op.main.aliases_updates if isinstance(op.main, WhileParam) else None
    for alias in (*(op.main.aliases_inputs or ()), *(op.main.aliases_outputs or ()), *(updates or ())):
        yield from [alias] if isinstance(alias, str) else alias.data or ()
