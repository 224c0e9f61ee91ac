"""Which tensors depend on the values of the model's inputs. We call those *data*.

The rest follows from constants and shapes. MNN computes that on the CPU, whatever the back end, and never in int8.
"""

from collections.abc import Iterable

from graphopt.inference.base import PURE_OPS
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import Op, OpType


def writes_data(op: Op, reads_data: bool, *, only_if_certain: bool = False) -> bool:
    """A random op, a subgraph or an unknown op counts as a source of data too, unless `only_if_certain`."""
    is_source = op.type == OpType.Input if only_if_certain else op.type not in PURE_OPS
    return is_source or (reads_data and op.type not in READ_ONLY_SHAPES)


def ops_on_data(ops: Iterable[Op], *, only_if_certain: bool = False) -> list[Op]:
    """Those whose outputs are data. `ops` must be in order."""
    data: set[int] = set()
    found = []
    for op in ops:
        if writes_data(op, not data.isdisjoint(op.inputs), only_if_certain=only_if_certain):
            data.update(op.outputs)
            found.append(op)
    return found
