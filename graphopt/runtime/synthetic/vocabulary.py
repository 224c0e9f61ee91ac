"""What a model's own weights tell of its tokens: which are frequent, and which start and end a text.

A few tokens, such as BERT's [SEP], take most of the attention and give activations far larger than the rest. Weights
that were rounded for text without them are worse on real text than weights that were not calibrated at all.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from graphopt.errors import RunError
from graphopt.mnn.interface import Port
from graphopt.mnn.values import Array
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic.layers import SHAPE_OPS, layers_of
from graphopt.runtime.synthetic.tokens import Vocabulary

_ROWS_AT_ONCE, _ROWS_FOR_THE_MEAN = 2048, 2048
_FIRST_STANDS_OUT = 6  # in deviations. Among 100,000 unrelated rows, chance gives about 4.5
_LAST_STANDS_OUT = 1.5  # times the influence of an ordinary token
_CANDIDATES, _ORDINARY = 7, slice(100, 105)  # from the top of each ranking; further down
_SUMS = {"Add", "Mul", "BinaryOp", "Eltwise"}


def vocabulary_of(model: Runnable, runtime: Runtime, port: Port, sample: Arrays) -> Vocabulary:
    """`sample` is one that the model runs on, and should be short."""
    count = port.table_rows or 1
    if port.lookup is None:  # its rows cannot be had
        return Vocabulary([np.arange(count)])
    position = _first_position(model, runtime, port, sample)
    rows = _table(model, runtime, port, sample)
    mean = rows(np.arange(0, count, max(1, count // _ROWS_FOR_THE_MEAN))).mean(0)
    measures = [_measures(rows(ids), mean, position) for ids in _chunks(count)]
    like_the_mean, kurtosis, like_the_position = np.concatenate(measures, 1)
    # Training pushes all rare tokens one way, which is then that of the mean. It gives the most frequent ones a few
    # large values. And most tokenizers number their tokens by frequency.
    rankings = np.argsort(like_the_mean, kind="stable"), np.argsort(-kurtosis, kind="stable"), np.arange(count)
    # A token that always comes first has had the same gradients as the first position.
    excess = like_the_position.max() - like_the_position.mean()
    has_first = excess > _FIRST_STANDS_OUT * like_the_position.std()
    vocabulary = Vocabulary(rankings, int(like_the_position.argmax()) if has_first else None)
    return replace(vocabulary, last=_last_token(model, runtime, port, sample, vocabulary))


def _chunks(count: int) -> Iterator[Array]:
    return (np.arange(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE))


def _table(model: Runnable, runtime: Runtime, port: Port, sample: Arrays) -> Callable[[Array], Array]:
    """A function that gives rows of the embedding table. MNN runs the lookup alone, however the table is stored."""
    assert port.lookup is not None
    if model.engine == "onnx":  # onnxruntime would run the whole model
        import onnx

        stored = onnx.load(model.path, format="protobuf", load_external_data=False).graph.initializer
        tensor = next(each for each in stored if each.name == model.operands[port.lookup][0])
        table = onnx.numpy_helper.to_array(tensor, str(model.path.parent))
        return lambda ids: table[ids].reshape(len(ids), -1).astype(np.float32)
    runtime.load(model.giving([port.lookup]))
    shape = *[1] * (sample[port.name].ndim - 1), -1

    def rows(ids: Array) -> Array:
        (found,) = runtime.run(sample | {port.name: ids.astype(np.int32).reshape(shape)}).values()
        return _as_rows(found, len(ids))

    return rows


def _as_rows(values: Array, count: int) -> Array:
    if math.prod(values.shape[:-1]) != count:
        raise RunError("it does not embed each token once")
    return values.reshape(count, -1).astype(np.float32, copy=False)


def _measures(rows: Array, mean: Array, position: Array) -> Array:
    centered = rows - mean
    squares = centered * centered
    kurtosis = np.einsum("ij,ij->i", squares, squares) / (squares.sum(1) ** 2 + 1e-30)
    fits = position.shape == mean.shape
    return np.stack([_cosines(rows, mean), kurtosis, _cosines(centered, position if fits else 0 * mean)])


def _cosines(rows: Array, direction: Array) -> Array:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)) * np.linalg.norm(direction)
    return np.asarray(np.einsum("ij,j->i", rows, direction) / (lengths + 1e-30))


def _first_position(model: Runnable, runtime: Runtime, port: Port, sample: Arrays) -> Array:
    """What is added to a token's embedding in the first place, and not in the others. It may be all zeros."""
    embedded, ids = port.lookup or "", sample[port.name]
    for name, operands in model.operands.items():
        if embedded in operands and model.op_types[name] not in SHAPE_OPS:
            if model.op_types[name] not in _SUMS:
                break
            embedded = name
    runtime.load(model.giving([embedded]))
    (values,) = runtime.run(sample | {port.name: np.full_like(ids, ids.flat[0])}).values()
    rows = _as_rows(values, ids.size)[: ids.shape[-1]]
    return np.asarray(rows[0] - np.median(rows, 0))


def _last_token(model: Runnable, runtime: Runtime, port: Port, sample: Arrays, known: Vocabulary) -> int | None:
    """The one that, in the last place, changes the other tokens' activations most. In a decoder none does."""
    layers, shape = layers_of(model), sample[port.name].shape
    ordinary = known.rankings[0][_ORDINARY].tolist()
    if not layers or not ordinary or shape[-1] < 3:
        return None
    likely = {token for ranking in known.rankings for token in ranking[:_CANDIDATES].tolist()}
    candidates = sorted(likely - {known.first, *ordinary})
    ids = np.broadcast_to(np.resize(known.rankings[0][_ORDINARY.stop :], shape[-1]), shape).astype(np.int32)
    if known.first is not None:
        ids[..., 0] = known.first
    watched = list(dict.fromkeys([layers[len(layers) // 2], layers[len(layers) * 3 // 4]]))
    runtime.load(model.giving(watched))
    runs = []
    for token in (*candidates, *ordinary):
        ids[..., -1] = token
        runs.append(runtime.run(sample | {port.name: ids}))
    influence = np.zeros(len(runs))
    for name in watched:
        sizes, *other_sizes = {run[name].shape for run in runs}  # a voice's sound is as long as it makes it
        if shape[-1] in sizes and not other_sizes:
            values = np.stack([run[name] for run in runs])
            others = np.delete(values, -1, 1 + sizes.index(shape[-1])).reshape(len(runs), -1)
            usual = others[len(candidates) :].mean(0)
            influence += np.linalg.norm(others - usual, axis=1) / (np.linalg.norm(usual) + 1e-30)
    best = int(influence[: len(candidates)].argmax())
    return candidates[best] if influence[best] > _LAST_STANDS_OUT * influence[len(candidates) :].mean() + 1e-3 else None
