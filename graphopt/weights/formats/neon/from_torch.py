"""Find the Linear and GRU layers among tensors that have PyTorch's names."""

import re

import numpy as np

from graphopt.mnn.values import Array
from graphopt.weights.formats.neon.stage import Stage, cannot_hold, dense_stage, floats
from graphopt.weights.tensors import TensorSet

_PARAMETER = re.compile(r"(?:(.*)\.)?((?:weight|bias)(?:_ih|_hh)?)(?:_l([0-9]{1,6}))?(_reverse)?", re.DOTALL)
_GRU_WORDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def torch_stages(source: TensorSet) -> list[Stage]:
    modules: dict[str, dict[int, dict[str, str]]] = {}  # a GRU may be several layers deep
    for name, tensor in source.tensors.items():
        if not (found := _PARAMETER.fullmatch(name)) or not tensor.is_float:
            raise cannot_hold(name, "it is not named like the float weights of a PyTorch Linear or GRU")
        module, word, depth, backwards = found.groups("")
        if backwards:
            raise cannot_hold(module or name, "it is bidirectional")
        modules.setdefault(module, {}).setdefault(int(depth or 0), {})[word] = name
    stages = []
    for module, depths in modules.items():
        for _, names in sorted(depths.items()):
            label = module or next(iter(names.values()))
            if "weight" in names and names.keys() <= {"weight", "bias"}:
                stages.append(dense_stage(source, label, names["weight"], names.get("bias")))
            elif names.keys() in ({*_GRU_WORDS}, {*_GRU_WORDS[:2]}):
                stages.append(_gru_stage(source, label, names))
            else:
                raise cannot_hold(label, f"it has only {', '.join(names)}")
    return stages


def _gru_stage(source: TensorSet, label: str, names: dict[str, str]) -> Stage:
    shapes = [source.tensors[names[word]].shape for word in _GRU_WORDS if word in names]
    inputs, hidden = (shape[-1] if shape else 0 for shape in shapes[:2])
    expected = [(3 * hidden, inputs), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)]
    if shapes != expected[: len(shapes)] or not inputs * hidden:
        raise cannot_hold(label, f"its shapes, {', '.join(str(list(shape)) for shape in shapes)}, are not a GRU's")

    def parts() -> list[Array]:
        gates = (np.split(floats(source, names.get(word), 3 * hidden), 3) for word in _GRU_WORDS)
        return [gate for reset, update, new in gates for gate in (update, reset, new)]

    return Stage(label, inputs, hidden, True, "tanh", parts)
