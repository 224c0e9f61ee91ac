"""Ops that a GPU back end hands to the CPU. The result is right, but each costs two copies."""

from collections.abc import Iterable, Iterator

from graphopt.mnn.tables import BinaryOp, Op, OpType, UnaryOp
from graphopt.mnn.weights import Weights

_EVERY_GPU = {"RIGHTSHIFT", "RNNSequenceGRU", "RandomUniform", "RandomNormal", "Where", "grouped Convolution"}
_LOGIC = {"LOGICALOR", "BITWISE_AND", "BITWISE_OR", "BITWISE_XOR"}
_METAL = _EVERY_GPU | {"ERF", "BNLL", "LSTM", "RNN", "CumSum"}
_FALLBACKS = {
    "OpenCL": _EVERY_GPU | _LOGIC | {"ASIN", "ACOS"},
    "OpenCL's image mode": {"GELU_STANDARD", "ArgMax", "ArgMin"},
    "Metal": _METAL,
    "Vulkan's default build": {
        *_METAL,
        *("LayerNorm", "Cast", "Select", "ScatterNd", "ScatterElements", "GatherND", "GatherElements"),
        *_LOGIC,
        *("MOD", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "EQUAL", "NOTEQUAL"),
    },
}


def fallback_warnings(ops: Iterable[Op]) -> Iterator[str]:
    kinds = set(map(_kind, ops))
    for backend, lacking in _FALLBACKS.items():
        if found := sorted(kinds & lacking):
            yield f"{backend} falls back to the CPU for {', '.join(found)}"


def _kind(op: Op) -> str:
    if isinstance(op.main, UnaryOp | BinaryOp) and op.type in (OpType.UnaryOp, OpType.BinaryOp):
        return op.main.opType.name
    weights = Weights.of(op) if op.type == OpType.Convolution else None
    return "grouped Convolution" if weights and weights.is_grouped() else op.type.name
