"""Faults in how ops and tensors connect that leave a graph without a meaning."""

from collections.abc import Iterator

from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Op, SubGraphProto


def structural_faults(scope: Scope) -> Iterator[str]:
    """Tensor numbers that are out of range, or else a cycle."""
    faults = list(_bad_indexes(scope))
    yield from faults
    if not faults and any(early_reads(scope)):
        from graphlib import CycleError, TopologicalSorter

        writer = {tensor: op for op in reversed(scope.ops) for tensor in op.outputs}
        needs = {op: [writer[tensor] for tensor in op.inputs if tensor in writer] for op in scope.ops}
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            names = [f"'{scope.op_name(op)}'" for op in error.args[1]]
            yield f"its ops form a cycle: {' -> '.join(names if len(names) <= 6 else [*names[:5], '...'])}"


def early_reads(scope: Scope) -> Iterator[tuple[Op, int]]:
    """Each op that reads a tensor which no op before it writes, with that tensor."""
    written = set(scope.table.inputs or ()) if isinstance(scope.table, SubGraphProto) else set()
    for op in scope.ops:
        for tensor in op.inputs:
            if tensor not in written:
                yield op, tensor
        written.update(op.outputs)


def _bad_indexes(scope: Scope) -> Iterator[str]:
    count = len(scope.tensor_names)
    for op in scope.ops:
        for tensor in (*op.inputs, *op.outputs):
            if not 0 <= tensor < count:
                yield f"{scope.describe(op)} uses tensor {tensor}, but its graph has {count} tensors"
    others = [describe.index for describe in scope.describes]
    if isinstance(scope.table, SubGraphProto):
        others += [*(scope.table.inputs or ()), *(scope.table.outputs or ())]
    for tensor in others:
        if not 0 <= tensor < count:
            graph = "the main graph" if scope.name is None else f"subgraph '{scope.name}'"
            yield f"{graph} refers to tensor {tensor}, but has {count} tensors"
