"""Find the dense layers and GRUs of an MNN model, and the activation that follows each."""

import networkx as nx
import numpy as np

from graphopt.errors import UnsupportedError, option
from graphopt.graph.networkx_graph import Graph
from graphopt.graph.program import Program
from graphopt.mnn import tables as t
from graphopt.mnn.scope import READ_ONLY_SHAPES, Scope
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array
from graphopt.weights.formats import mnn
from graphopt.weights.formats.neon.stage import Stage, cannot_hold, dense_stage, floats
from graphopt.weights.slots import find_slots
from graphopt.weights.tensors import TensorSet, WeightAndBias

_MOVE_VALUES = {
    *(OpType.Reshape, OpType.Squeeze, OpType.Unsqueeze, OpType.ExpandDims, OpType.Flatten),
    *(OpType.ConvertTensor, OpType.Permute, OpType.Transpose, OpType.Identity),
}
# Between two layers whose sizes agree, these can only be picking time steps.
_PICK_STEPS = {OpType.Gather, OpType.GatherV2, OpType.StridedSlice, OpType.SliceTf}
_LOOP_HINT = "it is in a subgraph (MNNConvert turns a GRU into a loop unless it is given --useOriginRNNImpl)"


def mnn_stages(source: TensorSet) -> list[Stage]:
    assert source.document is not None
    scope, slots = Scope(source.document.net), find_slots(source.document).by_name
    whole = mnn.read(source.document)  # a GRU's weights are constants, with names of their own
    for name in source.tensors:
        if slots[name].record.scope.name is not None and source.tensors[name].is_float:
            raise cannot_hold(slots[name].owner, _LOOP_HINT)
    layers = {slots[layer.weight].record.op: layer for layer in source.layers}
    constants = mnn.gru_inputs(source.document.net, slots)
    stages: dict[Op, Stage] = {}
    held: set[str | None] = set()
    for op in scope.ops:
        if op in layers:
            stages[op] = _dense_stage(source, op, layers[op])
            held |= {layers[op].weight, layers[op].bias}
        elif op in constants and source.tensors.keys() & constants[op][:1]:  # two GRUs may share a bias of zeros
            stages[op] = _gru_stage(whole, op, scope.op_name(op), constants[op])
            held.update(constants[op])  # its first state, if that is a constant, is no weight
    for name, tensor in source.tensors.items():
        if name not in held and tensor.is_float:
            raise cannot_hold(name, "it is not part of a dense layer or a GRU")
    source.tensors = {name: tensor for name, tensor in source.tensors.items() if name in held}
    _follow(Program(source.document).networkx_graphs[0], stages, source.notes)
    return list(stages.values())


def _dense_stage(source: TensorSet, op: Op, layer: WeightAndBias) -> Stage:
    if layer.special_case:
        raise cannot_hold(layer.name, layer.special_case)
    stage = dense_stage(source, layer.name, layer.weight, layer.bias)
    stage.activation = "none"
    if isinstance(op.main, t.Convolution2D) and (common := op.main.common):
        is_padded = common.padMode == t.PadMode.CAFFE and any(common.pads or (common.padX, common.padY))
        if is_padded or (common.strideX, common.strideY) != (1, 1):
            raise cannot_hold(layer.name, "it has a stride or padding")
        if common.relu6:
            raise cannot_hold(layer.name, "the format has no number for its activation, ReLU6")
        stage.activation = "relu" if common.relu else "none"
    return stage


def _gru_stage(source: TensorSet, op: Op, label: str, inputs: list[str | None]) -> Stage:
    assert isinstance(op.main, t.RNNParam)
    if op.main.isBidirectionalRNN:
        raise cannot_hold(label, "it is bidirectional")
    if not op.main.linearBeforeReset:
        raise cannot_hold(label, "it applies its reset gate before the recurrent matrix, and the format's GRU after")
    names = [name for name in inputs[:5] if name]
    if len(names) < 5:
        raise cannot_hold(label, "its weights are not constants")
    hidden, sizes = op.main.numUnits, [source.tensors[name].size for name in names]
    rows = sizes[2] // max(1, hidden)
    if not 0 < hidden < rows or sizes != [2 * rows * hidden, 2 * hidden, rows * hidden, hidden, 3 * hidden]:
        raise cannot_hold(label, f"its weights do not fit its {hidden} units")
    if inputs[5:] and inputs[5] and floats(source, inputs[5]).any():
        raise cannot_hold(label, "it starts from a stored state that is not zero")

    def parts() -> list[Array]:
        gates, gate_bias, candidate, candidate_bias, recurrent_bias = (floats(source, name).ravel() for name in names)
        matrix = np.hstack([gates.reshape(rows, -1), candidate.reshape(rows, -1)]).T  # [z r n, input and state]
        groups = matrix[:, :-hidden], matrix[:, -hidden:], np.concatenate([gate_bias, candidate_bias]), recurrent_bias
        return [gate for group in groups for gate in np.split(group, 3)]

    return Stage(label, rows - hidden, hidden, True, "tanh", parts)


def _follow(graph: Graph, stages: dict[Op, Stage], notes: list[str]) -> None:
    """Walk from each layer to the next, taking up its activation. Anything else on the way cannot be written."""
    scope = graph.scope

    def after(op: Op, passing: set[OpType]) -> list[Op]:
        """The ops that compute something from `op`'s outputs."""
        onward = nx.subgraph_view(graph, filter_edge=lambda source, *_: source is op or source.type in passing)
        return [other for _, other in nx.bfs_edges(onward, op) if other.type not in passing | READ_ONLY_SHAPES]

    ops = list(stages)
    earlier = (op for start in scope.input_ops() for op in after(start, _MOVE_VALUES) if op not in stages)
    if first := next(earlier, None):
        notes.append(f"the text does not hold {scope.describe(first)}, which reads the model's input")
    for op, successor in zip(ops, [*ops[1:], None], strict=False):
        stage, passing = stages[op], _MOVE_VALUES | _PICK_STEPS if successor else _MOVE_VALUES
        following = after(op, passing)
        while len(following) == 1 and not stage.is_gru and (both := _joined(stage.activation, op, following[0])):
            stage.activation, following = both, after(following[0], passing)
        if successor and successor not in following:
            between = scope.describe(following[0]) if following else "nothing"
            raise UnsupportedError(
                f"the NEON text is a chain, but '{stage.name}' feeds {between}, not '{stages[successor].name}'; "
                f"choose layers with {option('layers')}"
            )
        if others := [other for other in following if other is not successor]:
            notes.append(f"the text does not hold {scope.describe(others[0])}, which follows '{stage.name}'")


def _joined(activation: str | None, layer: Op, op: Op) -> str | None:
    """The one activation that does both `activation` and then `op`, if there is one."""
    function = op.main.opType.name if isinstance(op.main, t.UnaryOp) else op.type.name.upper()
    if function == "RELU" and getattr(op.main, "slope", 0) != 0:
        return None
    if function == "SOFTMAX":
        # Once the values have been moved, only shapes could tell which axis is the layer's outputs.
        axis, is_direct = getattr(op.main, "axis", 0), op.inputs == layer.outputs
        if axis == 0 or (is_direct and axis not in (1, -1 if layer.type == OpType.InnerProduct else -3)):
            return None
    if activation == "none" and function in ("RELU", "TANH", "SIGMOID", "SOFTMAX"):
        return function.lower()
    return "log-softmax" if (activation, function) == ("softmax", "LOG") else None
