"""From a tensor to the layer behind it. Tensors and ops have names of their own, and `skip` takes an op's."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain

from graphopt.analysis.verify.pair import Pair
from graphopt.mnn.contents import encoding_name
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import records
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Blob, Convolution2D, DataType, Op, OpType
from graphopt.mnn.weights import CONVOLUTIONS, DECONVOLUTIONS
from graphopt.runtime.runnable import Runnable
from graphopt.storage.source import SourceFile

_SMALL = 1024  # values; `quantize` takes no such constant for a layer


def _main_graph(pair: Pair) -> tuple[Scope, list[str]] | None:
    """Of the first model that is MNN's, with the reference's name for each tensor."""
    for model in (pair.reference, pair.candidate):
        if model.is_mnn:
            scope = Scope(read_net(SourceFile(model.path)))
            names = scope.tensor_names
            return scope, names if model is pair.reference else list(map(pair.old_name, names))
    return None


def op_names(pair: Pair) -> dict[str, str]:
    """The op that computes each tensor."""
    if (graph := _main_graph(pair)) is None:
        return {}
    scope, names = graph
    return {names[tensor]: scope.op_name(op) for op in scope.ops for tensor in op.outputs}


def layer_behind(pair: Pair, tensor: str) -> str | None:
    """The nearest op with weights that `tensor` is computed from, or else the op that computes it.

    Small errors add up, so the first tensor that is too far off often belongs to an activation or a sum after it.
    Before any weights, it is the first such op to come: an input is rounded to int8 for that layer's sake.
    """
    if (graph := _main_graph(pair)) is None:
        return None
    scope, names = graph
    producers = {names[output]: op for op in scope.ops for output in op.outputs}
    if tensor not in producers:
        return None

    def ancestors() -> Iterator[Op]:
        waiting, seen = deque([tensor]), {tensor}
        while waiting:
            if op := producers.get(waiting.popleft()):
                yield op
                unseen = [names[operand] for operand in op.inputs if names[operand] not in seen]
                seen.update(unseen)
                waiting += unseen

    def descendants() -> Iterator[Op]:
        reached = {tensor}
        for op in scope.ops:
            if any(names[operand] in reached for operand in op.inputs):
                yield op
                reached.update(names[output] for output in op.outputs)

    layers = [scope.op_name(op) for op in chain(ancestors(), descendants()) if _has_weights(op)]
    # One that has been skipped already is not to be blamed again.
    rounded = _rounded_layers(pair.candidate) - _rounded_layers(pair.reference)
    return next(chain((name for name in layers if name in rounded), layers), scope.op_name(producers[tensor]))


def _rounded_layers(model: Runnable) -> set[str]:
    if not model.is_mnn:
        return set()
    scope = Scope(read_net(SourceFile(model.path)))
    return {
        scope.op_name(op)
        for op in scope.ops
        if (isinstance(op.main, Convolution2D) and op.main.quanParameter)
        or (isinstance(op.main, Blob) and op.main.dataType != DataType.DT_FLOAT)
    }


def lossier_encodings(model: Runnable, reference: Runnable) -> set[str]:
    """Those of fewer than 32 bits in which it stores weights otherwise than the reference does."""
    return {encoding for _, encoding in _narrow_weights(model) - _narrow_weights(reference)}


def _narrow_weights(model: Runnable) -> set[tuple[str, str]]:
    """Each with its encoding."""
    if not model.is_mnn:
        return set()
    net = read_net(SourceFile(model.path))
    stored = {(record.name, encoding_name(record)) for record in records(net) if _has_weights(record.op)}
    of_old_tools = {(op.name or "", "int8") for op in Scope(net).ops if op.type == OpType.ConvInt8}
    return {(name, encoding) for name, encoding in stored if encoding != "float32"} | of_old_tools


def _has_weights(op: Op) -> bool:
    if isinstance(op.main, Blob):
        return op.main.dataType != DataType.DT_INT32 and math.prod(op.main.dims or ()) > _SMALL
    return op.type in CONVOLUTIONS | DECONVOLUTIONS and len(op.inputs) == 1
