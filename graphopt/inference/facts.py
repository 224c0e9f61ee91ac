"""What is known of a graph's tensors, worked out on demand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphopt.inference import UNKNOWN, Call, Context, Fact
from graphopt.inference.base import DTYPES
from graphopt.inference.sizes import Size, fresh
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Input, Op


class Facts:
    """By tensor number. An edit may not change a tensor's shape or layout, so what was inferred stays true."""

    def __init__(self, producer: Callable[[int], Op | None], context: Context) -> None:
        self.producer = producer
        self._known: dict[int, Fact] = {}
        self.kinds: dict[int, frozenset[Any]] = {}  # what `extremes` has found
        self.context = context
        self._declared: dict[Size, Size] = {}  # the lengths that the inputs declare, by the dynamic dimensions for them
        self.channel_sizes: set[Size] = set()  # those of them that count channels
        self.as_declared = self  # what holds if each input has the sizes that it declares

    def start_from(self, inputs: Mapping[int, Fact], declared_in: Scope | None = None) -> None:
        """Forget everything, and take this as known of the graph's inputs."""
        self._known, self._declared, self.as_declared = dict(inputs), {}, self
        if declared_in:
            self.as_declared = Facts(self.producer, self.context)
            declared = input_facts(declared_in, trust_sizes=True)
            self.as_declared.start_from(declared | {x: fact for x, fact in inputs.items() if fact.size is not None})
            for tensor, fact in declared.items():
                self._declared.update(zip(inputs[tensor].dims or (), fact.dims or (), strict=False))
        self.channel_sizes = {fact.channels for fact in inputs.values() if fact.channels}

    def declared(self, size: Size) -> Size:
        """The length that an input declares for it, if one does."""
        return self._declared.get(size, size)

    def has_length(self, size: Size, length: int) -> bool:
        return length in (size, self.declared(size))

    def set(self, tensor: int, fact: Fact) -> None:
        self._known[tensor] = fact

    def of(self, tensor: int) -> Fact:
        known = self._known
        if tensor in known:
            return known[tensor]
        waiting, entered = [tensor], set[int]()
        while waiting:  # not by recursion: graphs can be deeper than Python's stack
            wanted = waiting[-1]
            op = None if wanted in known else self.producer(wanted)
            missing = [needed for needed in op.inputs if needed not in known] if op else []
            if missing and wanted not in entered:
                entered.add(wanted)
                waiting += missing
                continue
            if op:
                facts = Call(op, [known.get(needed, UNKNOWN) for needed in op.inputs], self.context).facts()
                for output, fact in zip(op.outputs, facts, strict=True):
                    known.setdefault(output, fact)
            known.setdefault(waiting.pop(), UNKNOWN)
        return known[tensor]


def input_facts(
    scope: Scope, *, trust_sizes: bool = False, shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[int, Fact]:
    """Users resize inputs whatever they declare, so only the rank counts, unless the arguments say more."""
    facts = {}
    for op in scope.input_ops():
        if isinstance(op.main, Input) and op.outputIndexes:
            tensor, declared = op.outputs[0], op.main
            given = (shapes or {}).get(scope.tensor_names[tensor])
            dims = [size if trust_sizes and size > 0 else fresh() for size in declared.dims or ()]
            layout = declared.dformat if declared.dformat in (Layout.NCHW, Layout.NHWC, Layout.NC4HW4) else None
            # No dims may mean a scalar, or that the converter did not know.
            facts[tensor] = Fact(
                tuple(given) if given is not None else tuple(dims) or None, DTYPES.get(declared.dtype), layout
            )
    return facts
