"""The tensors of an MNN model."""

from graphopt.mnn.document import Document
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import Blob, Convolution2D, InnerProduct, Net, Op, OpType, RNNParam
from graphopt.mnn.weights import ANY_CONVOLUTION, DECONVOLUTIONS, DEPTHWISE, INT8_CONVOLUTIONS, Weights
from graphopt.weights.slots import Slot, find_slots, tensor_in
from graphopt.weights.tensors import LazyTensor, TensorSet, WeightAndBias

_LAYERS = ANY_CONVOLUTION | {OpType.InnerProduct}


def read(document: Document) -> TensorSet:
    slots, left_out = find_slots(document)
    tensors = {name: tensor_in(slot, document.name) for name, slot in slots.items()}
    owners = {name: slot.owner for name, slot in slots.items()}
    for op, names in gru_inputs(document.net, slots).items():
        owners |= {name: Scope(document.net).op_name(op) for name in names[:5] if name}
    layers = _layers(slots, tensors)
    return TensorSet(
        document.name, "mnn", tensors, layers, document.source.files, owners, left_out=left_out, document=document
    )


def gru_inputs(net: Net, slots: dict[str, Slot]) -> dict[Op, list[str | None]]:
    """For each GRU of the main graph, the names of the constants that follow its first input."""
    ops = [op for op in net.oplists or () if op.type == OpType.RNNSequenceGRU and isinstance(op.main, RNNParam)]
    constants = {
        tensor: name
        for name, (record, _, _) in slots.items()
        if record.scope.name is None and isinstance(record.op.main, Blob)
        for tensor in record.op.outputs
    }
    # PyTorch's exporter spreads one constant over the batch to make the first state.
    states = {
        op.outputs[0]: constants.get(op.inputs[0])
        for op in net.oplists or ()
        if op.type == OpType.BroadcastTo and op.inputIndexes and op.outputIndexes
    }
    inputs = {op: op.inputs for op in ops}
    return {
        op: [*map(constants.get, given[1:6]), *(constants.get(tensor, states.get(tensor)) for tensor in given[6:])]
        for op, given in inputs.items()
    }


def _layers(slots: dict[str, Slot], tensors: dict[str, LazyTensor]) -> list[WeightAndBias]:
    names: dict[tuple[Op, str], str] = {}
    for name, slot in slots.items():
        names.setdefault((slot.record.op, slot.field), name)
    layers = []
    for (op, field), name in names.items():
        if field == "weight" and op.type in _LAYERS:
            sizes = op.main.common if isinstance(op.main, Convolution2D) else op.main
            outputs = max(0, getattr(sizes, "outputCount", 0))
            layers.append(
                WeightAndBias(
                    slots[name].owner, name, names.get((op, "bias")), outputs, _special_case(op, tensors[name])
                )
            )
    return layers


def _special_case(op: Op, weight: LazyTensor) -> str | None:
    if op.type in DECONVOLUTIONS:
        return "it is a deconvolution"
    if op.type in DEPTHWISE:
        return "it is depthwise"
    if op.type in INT8_CONVOLUTIONS:
        return "it computes in int8"
    if len(weight.shape) != (2 if isinstance(op.main, InnerProduct) else 4):
        return "its weights do not fit its channels and kernel"
    weights = Weights.of(op)
    return "it is grouped" if weights and weights.is_grouped() else None
