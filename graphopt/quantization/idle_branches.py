"""A branch that no sample takes has no say in the measured error, so few bits could ruin it unseen."""

from graphopt.quantization.options import SAFE_BITS
from graphopt.quantization.rounding import Rounding
from graphopt.quantization.trials import Gate, Trials
from graphopt.quantization.weights.layers import Layer

_MOST_TRIED = 32  # the subgraphs after these count as idle
_NO_EFFECT = 1e-6


def spare_idle_branches(rounding: Rounding, trials: Trials, gate: Gate) -> None:
    """Take the narrow candidates away from the layers of each subgraph whose weights make no difference."""
    by_graph: dict[int, list[Layer]] = {}
    for layer, own in rounding.candidates.items():
        if layer.place.graph and own[0].encoded.encoding.bits < SAFE_BITS <= own[-1].encoded.encoding.bits:
            by_graph.setdefault(layer.place.graph, []).append(layer)

    def is_idle(layers: list[Layer]) -> bool:
        with trials.patched({layer: rounding.candidates[layer][0] for layer in layers}) as model:
            return gate.score(model).l2 < _NO_EFFECT

    for number, layers in enumerate(by_graph.values()):
        if number >= _MOST_TRIED or is_idle(layers):
            for layer in layers:
                own = rounding.candidates[layer]
                rounding.candidates[layer] = [each for each in own if each.encoded.encoding.bits >= SAFE_BITS]
                rounding.layer_notes[layer] = f"no sample took its branch, so it has at least {SAFE_BITS} bits"
