"""Resource variables."""

from collections.abc import Hashable

from graphopt.errors import Refusal
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.lowering import call
from graphopt.frontends.tflite.node import Node, lowers
from graphopt.frontends.tflite.quantized import is_quantized
from graphopt.frontends.tflite.value import Opaque, Value
from graphopt.graph.op_graph import Tensor
from graphopt.inference import Fact

_LIMITS = "A variable that the model changes becomes an input and an output. Not inside a subgraph"


class _Handle(Opaque):
    what = "the handle of a variable"

    def __init__(self, node: Node) -> None:
        super().__init__()
        options = node.options(t.VarHandleOptions)
        self.key = options.container or "", options.shared_name or ""


@lowers("VAR_HANDLE")
def handle(node: Node) -> Value:
    return _Handle(node)


def _key(node: Node) -> tuple[str, str]:
    value = node.value(0)
    if not isinstance(value, _Handle):
        raise Refusal("its first input does not come from a VAR_HANDLE")
    return value.key


@lowers("CALL_ONCE", limits="To give variables constant first values")
def initialize(node: Node) -> list[Value]:
    state = node.conversion.state
    if state.inputs or state.first or node.graph is not node.conversion.model.main:
        raise Refusal("it does not come at the start of the model")
    state.is_starting, state.changing = True, _assigned(node)
    try:
        return call(node.conversion, node.options(t.CallOnceOptions).init_subgraph_index, [])
    finally:
        state.is_starting = False


@lowers("READ_VARIABLE", limits=_LIMITS)
def read(node: Node) -> Tensor:
    key, state, info = _key(node), node.conversion.state, node.output_info()
    if key in state.first and key not in state.changing:
        return state.first[key]
    is_float = is_quantized(info) or "FLOAT" in info.type.name
    name = key[1].encode("utf-8", "replace").decode().replace("\0", "?") or "state"
    return state.read(key, name, Fact(tuple(info.shape or ()), "float32" if is_float else "int32"))


def _assigned(node: Node) -> set[Hashable]:
    """The variables that the main graph sets."""
    conversion, main = node.conversion, node.conversion.model.main
    nodes = [Node(conversion, main, op, node.value) for op in main.operators or ()]
    targets = {each.inputs[0] for each in nodes if each.op == "ASSIGN_VARIABLE"}
    return {_Handle(each).key for each in nodes if each.op == "VAR_HANDLE" and each.outputs[0] in targets}


@lowers("ASSIGN_VARIABLE", limits=_LIMITS)
def assign(node: Node) -> list[Tensor]:
    state = node.conversion.state
    if not state.is_starting and node.graph is not node.conversion.model.main:
        raise Refusal("it sets a variable inside a subgraph")
    state.write(_key(node), node[1])
    return []
