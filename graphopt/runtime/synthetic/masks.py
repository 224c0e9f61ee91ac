"""Tell a mask that marks the padding, as PyTorch's `src_key_padding_mask` does, from one that marks the tokens."""

import numpy as np

from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.layers import SHAPE_OPS

_MAY_APPLY_A_MASK = {"Select", "BinaryOp", "Where", "Mul", "Add", "Sub"}  # by MNN's names and by ONNX's
_FIRST_OPS = 16
_HIDDEN = -1e3  # a score this low counts for nothing in a Softmax


def marks_the_padding(model: Runnable, runtime: Runtime, name: str, sample: Arrays) -> bool:
    """Whether ones in this input hide more scores than zeros do."""
    reached, tensors = {name}, []
    for tensor, operands in model.operands.items():
        if model.op_types[tensor] not in {*SHAPE_OPS, "Softmax"} and reached.intersection(operands):
            reached.add(tensor)
            tensors += [tensor] * (model.op_types[tensor] in _MAY_APPLY_A_MASK)
    if not tensors:
        return False
    runtime.load(model.giving(tensors[:_FIRST_OPS]))

    def hidden_by(value: int) -> int:
        outputs = runtime.run(sample | {name: np.full_like(sample[name], value)})
        return sum(int((x <= _HIDDEN).sum()) for x in outputs.values() if x.dtype.kind == "f")

    return hidden_by(1) > hidden_by(0)
