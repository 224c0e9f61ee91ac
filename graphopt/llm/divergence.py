"""How far a quantized folder's predictions are from those of the model that it was made from."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from graphopt.errors import RunError
from graphopt.llm.engine import Engine
from graphopt.llm.samples import Ids, tokens_in
from graphopt.llm.stages import Stages, State, weights_of
from graphopt.mnn.tables import OpType
from graphopt.mnn.values import Array
from graphopt.passes.fuse.paths import MOVERS
from graphopt.runtime.metrics import log_softmax
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

_TOKENS_AT_ONCE = 256  # for which the output layer's weights are read once. A multiple of what the engine gives


class Divergence(NamedTuple):
    kl: float  # the mean over the tokens
    top1_agreement: float


def total_kl(expected: Array, found: Array) -> float:
    """Of logits, [tokens, vocabulary], summed over the tokens."""
    wanted = log_softmax(expected)
    return float(np.einsum("tv,tv->t", np.exp(wanted), wanted - log_softmax(found)).sum(dtype=np.float64))


class Predictions:
    """Those of the unchanged model. They are kept as what its output layer reads, which is far smaller than logits."""

    def __init__(self, stages: Stages, samples: list[Ids], hidden: Sequence[Array]) -> None:
        self._stages, self._samples, self._hidden = stages, samples, hidden
        self._head = weights_of(stages.head)
        after = stages.graph.needed_for([stages.logits], stages.graph.outputs(stages.head))
        self._changes_scores = any(op.type not in {*MOVERS, OpType.Const, OpType.Input} for op in after)

    def divergence_of(self, folder: Runnable, progress: Progress, label: str) -> Divergence:
        """On the engine, with activations rounded as in an app."""
        kl = agreeing = done = 0.0
        tokens = tokens_in(self._samples)
        with Runtime() as runtime, Runtime() as other, ThreadPoolExecutor(1) as pool, np.errstate(all="ignore"):
            engine = Engine(runtime, folder, Target(low_memory=True))
            results = (logits for ids in self._samples for logits in engine.logits(ids))
            upcoming = pool.submit(next, results)  # the engine runs while we compare
            for expected in self.logits(other):
                while len(expected):
                    found, upcoming = upcoming.result(), pool.submit(next, results, expected[:0])
                    wanted, expected = expected[: len(found)], expected[len(found) :]
                    if wanted.shape != found.shape:
                        raise RunError(f"on the engine, {folder.name} does not give logits for each token")
                    kl += total_kl(wanted, found)
                    agreeing += int((wanted.argmax(1) == found.argmax(1)).sum())
                    done += len(found)
                    progress(label, int(done), tokens)
        return Divergence(max(kl / tokens, 0) if np.isfinite(kl) else np.inf, agreeing / tokens)

    def logits(self, runtime: Runtime) -> Iterator[Array]:
        """Of each sample, or of each part of a long one."""
        stages, vocabulary = self._stages, self._head.common.outputCount
        name = stages.graph.output(stages.head).name
        for hidden in self._hidden:
            for start in range(0, len(hidden), _TOKENS_AT_ONCE):
                part = hidden[start : start + _TOKENS_AT_ONCE]
                scores = np.empty((len(part), vocabulary), np.float32)
                for first, rows in self._head.values().rows(vocabulary):
                    scores[:, first : first + len(rows)] = part @ rows.T
                scores += self._head.bias.astype(np.float32)
                if self._changes_scores:  # as a soft cap does
                    state = State(len(part), {name: scores[:, :, None, None]}, {name: "NC4HW4"})
                    (after,) = stages.run([runtime], [state], [stages.logits])
                    scores = after.arrays[stages.logits.name].reshape(scores.shape)
                yield scores
