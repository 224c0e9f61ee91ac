"""Recurrent layers, in the variant that takes its weights as inputs. Their input is [time, batch, features]."""

from graphopt.inference.base import Call, CannotTell, Fact, infers
from graphopt.inference.sizes import Size, fresh
from graphopt.mnn import tables
from graphopt.mnn.tables import OpType


def _outputs(call: Call, directions: Size, units: int) -> list[Fact]:
    """Every step's state, and then the last states."""
    time, batch, *_ = call.inputs[0].dims or (fresh(), fresh())
    last = call.result([directions, batch, units])
    return [call.result([time, directions, batch, units]), *[last] * (len(call.op.outputs) - 1)]


@infers(OpType.LSTM, OpType.RNN)
def _lstm(call: Call) -> list[Fact]:
    if len(call.op.outputs) == 1:  # Caffe's variant
        raise CannotTell
    return _outputs(call, call.dims(1)[0], call.main(tables.LSTM).outputCount)


@infers(OpType.RNNSequenceGRU)
def _gru(call: Call) -> list[Fact]:
    main = call.main(tables.RNNParam)
    if not main.keepAllOutputs:
        raise CannotTell
    return _outputs(call, 1 + main.isBidirectionalRNN, main.numUnits)
