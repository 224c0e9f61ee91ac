"""How much KL the rounding of each layer costs, without a run of the whole model for each.

Each stage is run once with all its layers rounded, and what that gives is carried through the unchanged stages after
it. The KL at the end is shared among the stage's layers, by how far each alone moves the residual stream.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphopt.llm.divergence import total_kl
from graphopt.llm.inputs import rows_of, table_of
from graphopt.llm.samples import Ids, tokens_in
from graphopt.llm.stages import Stage, Stages, State, started_runtimes, weights_of
from graphopt.mnn.tables import Op
from graphopt.mnn.values import Array
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.apply import put_convolution
from graphopt.quantization.weights.layers import Layer
from graphopt.runtime.process import Runtime
from graphopt.storage.stream import Progress
from graphopt.wire.flatbuf.table import changed

# Only the tokens that are among this many likeliest ones somewhere are compared. They hold most of the probability.
_LIKELY_TOKENS = 32


def kl_of_each(
    stages: Stages, versions: Mapping[Layer, Rounded], samples: list[Ids], progress: Progress
) -> dict[Layer, float]:
    """The KL that each layer's version would cause alone."""
    rounded = {layer.op: _with_weights(stages, layer, version) for layer, version in versions.items()}
    table = next((layer.op for layer in versions if layer.feeds_the_llm_engine), None)
    look_up = table_of(stages.document)
    clean = [stages.start(look_up(ids)) for ids in samples]
    # Each probe has a state for each sample, and the share of each of its layers.
    states: list[State] = []
    shares: list[dict[Op, float]] = []
    if table:
        weights = weights_of(rounded[table])
        states += [stages.start(rows_of(weights.values(), weights.shape[1], ids)) for ids in samples]
        shares.append({table: 1})
    with started_runtimes() as runtimes:
        for number, stage in enumerate(stages.stages, 1):
            before, after = clean, list(stages.run(runtimes, clean + states, stage.results))
            clean, states = after[: len(samples)], after[len(samples) :]
            if own := {op: rounded[op] for op in stage.layers if op in rounded}:
                states += stages.run(runtimes, before, stage.results, own)
                shares.append(_shares(stages, runtimes, stage, own, before, clean))
            progress("Trying each layer", number**2, len(stages.stages) ** 2)

    def hidden(probe: Sequence[State]) -> Array:
        return np.concatenate([stages.hidden_of(state) for state in probe])

    head, unchanged = weights_of(stages.head), hidden(clean)
    likely = _likely_tokens(head, unchanged)
    rows, bias = rows_of(head.values(), head.shape[1], likely), head.bias[likely].astype(np.float32)
    expected, found = unchanged @ rows.T + bias, dict.fromkeys(rounded, 0.0)
    for number, own_shares in enumerate(shares):
        probe = states[number * len(samples) : (number + 1) * len(samples)]
        kl = total_kl(expected, hidden(probe) @ rows.T + bias)
        found |= {op: kl * share for op, share in own_shares.items()}
    if stages.head in rounded:
        rows = rows_of(weights_of(rounded[stages.head]).values(), head.shape[1], likely)
        found[stages.head] += total_kl(expected, unchanged @ rows.T + bias)
    return {layer: max(found[layer.op], 0) / tokens_in(samples) for layer in versions}


def _with_weights(stages: Stages, layer: Layer, version: Rounded) -> Op:
    old = weights_of(layer.op)
    weights = Weights(layer.op, changed(old.table, common=changed(old.common)))
    put_convolution(replace(stages.document, companions=None), layer, weights, version)
    op: Op = changed(layer.op, main=weights.table)
    return op


def _shares(
    stages: Stages,
    runtimes: list[Runtime],
    stage: Stage,
    rounded: Mapping[Op, Op],
    before: list[State],
    clean: list[State],
) -> dict[Op, float]:
    errors = {
        op: sum(map(_stream_error, clean, stages.run(runtimes, before, stage.results, {op: version}))) + 1e-30
        for op, version in rounded.items()
    }
    return {op: error / sum(errors.values()) for op, error in errors.items()}


def _stream_error(clean: State, found: State) -> float:
    """Each token's error counts in proportion to its own state, since a norm is the next thing that it meets."""
    error, size = np.zeros(clean.tokens), np.full(clean.tokens, 1e-30)
    for name, array in clean.arrays.items():
        if array.dtype.kind == "f" and array.size % clean.tokens == 0:
            error += np.square(found.arrays[name] - array, dtype=np.float64).reshape(clean.tokens, -1).sum(1)
            size += np.square(array, dtype=np.float64).reshape(clean.tokens, -1).sum(1)
    return float((error / size).sum())


def _likely_tokens(head: Weights, hidden: Array) -> list[int]:
    scores = np.concatenate([hidden @ rows.T for _, rows in head.values().rows(head.shape[0])], axis=1)
    scores += head.bias.astype(np.float32)
    count = min(_LIKELY_TOKENS, scores.shape[1])
    return sorted({int(token) for row in scores for token in np.argpartition(row, -count)[-count:]})
