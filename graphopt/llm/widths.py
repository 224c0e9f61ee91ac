"""Choose a bit width for each layer of a language model, to meet a limit on the size or on the KL."""

import math
from collections.abc import Callable, Mapping, Sequence

from graphopt.errors import UnsupportedError, option
from graphopt.llm.samples import Ids
from graphopt.llm.sensitivity import kl_of_each
from graphopt.llm.stages import Stages
from graphopt.quantization.algorithms.allocation import (
    Allocation,
    Option,
    best_that_fits,
    first_within,
    frontier,
    size_of,
)
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.weights.layers import Layer
from graphopt.storage.stream import Progress

# Coarse enough to stand out from float noise, and fine enough that the KL still follows the squared error.
_PROBE_BITS = 4

Choice = dict[Layer, Rounded]
"""A layer that is absent stays as it is."""


class Widths:
    """`candidates` has each layer's versions. None stands for the weights that it has now."""

    def __init__(
        self,
        stages: Stages,
        candidates: Mapping[Layer, Sequence[Rounded | None]],
        samples: list[Ids],
        progress: Progress,
    ) -> None:
        self._name, self._candidates = stages.document.name, candidates
        probes = {
            layer: min(filter(None, versions), key=lambda version: abs(version.encoded.encoding.bits - _PROBE_BITS))
            for layer, versions in candidates.items()
        }
        kl = kl_of_each(stages, probes, samples, progress) if probes else {}
        self._options = [
            [_option(layer, version, probes[layer], kl[layer]) for version in versions]
            for layer, versions in candidates.items()
        ]
        self._ranked = frontier(self._options)

    def best_that_fits(self, limit: int, size: Callable[[Choice], int]) -> Choice:
        smallest = size(self._choice(self._ranked[0]))
        if smallest > limit:
            raise UnsupportedError(f"{self._name}: a size of {limit:,} bytes cannot be met: the least is {smallest:,}")
        overhead = smallest - size_of(self._options, self._ranked[0])
        best, _ = best_that_fits(self._options, self._ranked, lambda each: size(self._choice(each)), limit, overhead)
        return self._choice(best)

    def smallest_within(self, limit: float, kl_of: Callable[[Choice], float]) -> Choice:
        def error_of(allocation: Allocation) -> float:
            return math.sqrt(kl_of(self._choice(allocation)))  # a KL grows as a squared error does

        if (best := first_within(self._options, self._ranked, error_of, math.sqrt(limit))) is None:
            least = kl_of(self._choice(self._ranked[-1]))
            raise UnsupportedError(
                f"{self._name}: a KL of {limit:g} cannot be met: the most accurate choice has {least:.3g}; "
                f"raise {option('max_error')}, or allow wider {option('widths')}"
            )
        return self._choice(best)

    def _choice(self, allocation: Allocation) -> Choice:
        versions = zip(self._candidates.items(), allocation, strict=True)
        return {layer: version for (layer, own), chosen in versions if (version := own[chosen])}


def _option(layer: Layer, version: Rounded | None, probe: Rounded, kl: float) -> Option:
    if version is None or not probe.encoded.error:
        return Option(version.encoded.nbytes if version else layer.nbytes, 0)
    # A layer that seems to cost nothing must still be widened in the end.
    return Option(version.encoded.nbytes, (kl + 1e-12) * (version.encoded.error / probe.encoded.error) ** 2)
