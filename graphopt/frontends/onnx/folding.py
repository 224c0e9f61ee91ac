"""Compute a node that has no lowering, if its inputs are all constant. ONNX's reference evaluator does the work."""

import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from graphopt.errors import Refusal
from graphopt.frontends.onnx.node import Node, Value
from graphopt.frontends.onnx.protos import FLOAT_TYPES, HELD_AS, RANDOM_OPS, lengths_in
from graphopt.graph.ops.builder import constant

MAX_ELEMENTS = 1 << 22
# Some of the evaluator's ops loop in Python. Lines are counted, not seconds, so that every machine gives up alike.
MAX_LINES = 10_000_000


class Ambiguous(Refusal):
    """Runtimes disagree on the result, so the evaluator's answer would be only one of several."""


def can_fold(node: Node, types: dict[str, onnx.TypeProto]) -> bool:
    """`types` are those of its outputs, as ONNX infers them."""
    given = [value for value in node.values if value]
    if node.op in {*RANDOM_OPS, "Bernoulli", "Dropout"} or any(each.HasField("g") for each in node.proto.attribute):
        return False
    if node.op == "BitCast" and given[0].onnx_type == TensorProto.DOUBLE:  # it is held as float32
        return False
    is_held = all(name in types and types[name].tensor_type.elem_type in HELD_AS for name in node.proto.output if name)
    return is_held and all(value.tensor.is_constant and not value.is_clamped and not value.items for value in given)


def folded(node: Node, types: dict[str, onnx.TypeProto], opsets: dict[str, int], why: Refusal) -> list[Value | None]:
    """`why` is the reason that it has to be folded."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    given = {name: value for name, value in zip(node.proto.input, node.values, strict=True) if value}
    outputs = list(filter(None, node.proto.output))
    size = sum(value.tensor.size or 0 for value in given.values())
    if max(size, *(_most_elements(types[name], size) for name in outputs)) > MAX_ELEMENTS:
        raise Refusal(f"{why}, and it has more than {MAX_ELEMENTS:,} elements, too many to compute beforehand")
    feeds = {
        name: value.tensor.array.astype(helper.tensor_dtype_to_np_dtype(value.onnx_type))
        for name, value in given.items()
    }
    inputs = [helper.make_tensor_value_info(name, given[name].onnx_type, each.shape) for name, each in feeds.items()]
    graph = helper.make_graph([node.proto], "node", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    try:
        evaluator = ReferenceEvaluator(graph, opsets=opsets)
        with warnings.catch_warnings(action="ignore"), _at_most_lines(MAX_LINES):
            arrays = dict(zip(outputs, evaluator.run(None, feeds), strict=True))
    except _TooSlow:
        raise Refusal(f"{why}, and computing it beforehand takes too long") from None
    except Exception:  # the evaluator has no error type of its own
        raise why from None
    node.unread.clear()
    return [_held(arrays[name], types[name].tensor_type.elem_type) if name else None for name in node.proto.output]


def _most_elements(inferred: onnx.TypeProto, input_size: int) -> int:
    """A length that ONNX cannot infer counts some of the input's elements, as that of Unique does."""
    lengths = lengths_in(inferred)
    if lengths is None:
        return input_size
    return math.prod(size for size in lengths if size >= 0) * (input_size if -1 in lengths else 1)


def _held(result: Any, onnx_type: int) -> Value:
    array = np.asarray(result).astype(helper.tensor_dtype_to_np_dtype(onnx_type))
    return Value(constant(array, is_float=onnx_type in FLOAT_TYPES), onnx_type)


class _TooSlow(BaseException):
    """Not an Exception, which the evaluator would catch and reword."""


@contextmanager
def _at_most_lines(left: int) -> Iterator[None]:
    def count(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal left
        left -= 1
        if left < 0:
            raise _TooSlow
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)
