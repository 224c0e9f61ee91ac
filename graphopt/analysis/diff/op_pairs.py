"""Decide which op of one graph is which op of another."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable

from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Op
from graphopt.mnn.weights import Weights


def _output(scope: Scope, op: Op) -> str | None:
    return scope.tensor_names[op.outputs[0]] if op.outputIndexes else None


def _stem(name: str) -> str:
    """A rewrite calls what it derives from NAME by NAME#SUFFIX."""
    return name.partition("#")[0]


def _convolution(scope: Scope, op: Op) -> Hashable:
    weights = Weights.of(op)
    return (op.type, weights.shape, _stem(scope.tensor_names[op.inputs[0]])) if weights and op.inputs else None


# From the surest sign to the weakest. An op that absorbs the ops after it keeps its name and takes their output, and
# an op that is renamed keeps its output. A key of None pairs with nothing.
_KEYS: tuple[Callable[[Scope, Op], Hashable], ...] = (
    lambda scope, op: (op.type, scope.op_name(op), _output(scope, op)),
    lambda scope, op: (op.type, scope.op_name(op)),
    lambda scope, op: (op.type, _output(scope, op)),
    lambda scope, op: (op.type, _stem(scope.op_name(op))),
    _convolution,
    _output,
    Scope.op_name,
)


def pair_ops(a: Scope, b: Scope) -> dict[Op, Op]:
    """Each op of `a` that `b` has too, with its twin there. Ops with equal keys are paired in order."""
    pairs: dict[Op, Op] = {}
    for key_of in _KEYS:
        taken = set(pairs.values())
        waiting: defaultdict[Hashable, deque[Op]] = defaultdict(deque)
        for op in b.ops:
            if op not in taken and (key := key_of(b, op)) is not None:
                waiting[key].append(op)
        for op in a.ops:
            if op not in pairs and (twins := waiting.get(key_of(a, op))):
                pairs[op] = twins.popleft()
    return pairs
