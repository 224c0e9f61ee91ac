"""Calibrate a language model on text, one block at a time: only that block is ever run or held."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from graphopt.errors import UnsupportedError, option
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.program import Program
from graphopt.llm.engine import Engine, written_out
from graphopt.llm.inputs import fixed_inputs, table_of
from graphopt.llm.texts import SELF, read_texts
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import BitPacked, Integers
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.weights import Weights
from graphopt.passes.fuse.paths import MOVERS
from graphopt.quantization.algorithms.gptq import Compensation
from graphopt.quantization.algorithms.moments import Moments, ReceptiveField
from graphopt.quantization.calibration import Compensations
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.pipeline import quantize
from graphopt.quantization.plan import Plan
from graphopt.runtime.process import Runtime
from graphopt.runtime.reference import loaded
from graphopt.runtime.runnable import snapshot
from graphopt.runtime.target import calibration_target
from graphopt.storage.stream import Progress

_TOKENS_OF_TEXT, _OWN_TOKENS, _OWN_LENGTH = 1 << 14, 1 << 13, 320
_POINTWISE = ReceptiveField((1, 1), (1, 1), (1, 1), (0, 0, 0, 0), depthwise=False)


def calibrate_on_text(text: str, plan: Plan, progress: Progress) -> Compensations:
    program = plan.program
    if any(op.type == OpType.MoE for op in program.graphs[0]):
        raise UnsupportedError(
            f"{program.name} has a MoE op, which cannot be calibrated on text; leave out {option('calibration')}"
        )
    texts = None if text == SELF else read_texts(Path(text))
    graph = program.graphs[0]
    ends = list(_ends_of_blocks(graph))
    with written_out(_small_enough_to_run(program).document) as folder, Runtime() as runtime:
        engine = Engine(runtime, folder, calibration_target(low_memory=True))
        if texts:
            samples = engine.windows(texts, _TOKENS_OF_TEXT)
        else:
            samples = engine.own_samples(_OWN_TOKENS, _OWN_LENGTH, progress)
    stream = _Stream(program, samples)
    waiting = {layer.op: layer for layer in plan.fixed}
    dense = {layer.op for layer, to in plan.fixed.items() if isinstance(to, BitPacked) and _is_dense(layer.op)}
    for number, end in enumerate(ends, 1):
        ops = graph.needed_for(end, stream.tensors)
        layers = [waiting.pop(op) for op in graph.scope.ops if op in ops and op in waiting and op in dense]
        taps = dict.fromkeys(graph.input(layer.op) for layer in layers)
        moments = stream.advance(end if number < len(ends) else [], list(taps))
        for x in taps:
            own = [layer for layer in layers if graph.input(layer.op) is x]
            # An output layer may be the embedding table too, so its rounding must not rely too much on its inputs.
            is_table = any(layer.feeds_the_llm_engine for layer in own)
            compensation = Compensation(moments.pop(x).finish(), is_damped=is_table)
            yield from ((layer, compensation) for layer in own)
        progress("Calibrating each block", number, len(ends))
    yield from ((layer, None) for layer in waiting.values())


def _is_dense(op: Op) -> bool:
    weights = Weights.of(op)
    return op.type == OpType.Convolution and weights is not None and weights.area == 1


def _small_enough_to_run(program: Program) -> Program:
    """At 8 bits, which write the same kind of text as floats do, in a quarter of the memory and the time."""
    if any(weights and isinstance(weights.encoding, Integers) for weights in map(Weights.of, program.graphs[0])):
        return program
    return quantize(program.copy(), QuantizeOptions(bits=8, block=64)).program


def _ends_of_blocks(graph: Graph) -> Iterator[list[Tensor]]:
    """What each block hands on is what the next reads into its first norm. The last end is the model's own."""
    attentions = [op for op in graph.ops_in_order() if op.type == OpType.Attention and len(op.inputs) > 2]
    if not attentions:
        raise UnsupportedError(f"{graph.program.name} has no Attention op, so its blocks cannot be told apart")
    for op in attentions[1:]:
        x = graph.input(op, 2)
        while x.operands and x.producer and x.producer.type != OpType.LayerNorm:
            x = x.operands[0]
        while x.operands and x.operands[0].producer and x.operands[0].producer.type in MOVERS:
            x = x.operands[0]
        yield x.operands
    yield graph.results


class _Stream:
    """The hidden states of all the samples, as far as the blocks have been run."""

    def __init__(self, program: Program, samples: Sequence[Sequence[int]]) -> None:
        self._graph, self._samples = program.graphs[0], samples
        (rows,) = (x for x in map(self._graph.output, self._graph.scope.input_ops()) if x.name == "input_ids")
        look_up = table_of(program.document)
        self.tensors = {rows: Layout.NCHW}
        self._rows, self._values = rows, [{rows.name: look_up(ids)[:, None]} for ids in samples]

    def advance(self, end: Sequence[Tensor], taps: Sequence[Tensor]) -> dict[Tensor, Moments]:
        """Run on to `end`. Returns the second moments of the taps: the engine's layers take no bias."""
        moments = {x: Moments(_POINTWISE, is_centered=False) for x in taps}
        if not (wanted := list(dict.fromkeys([*end, *taps]))):
            return moments
        with snapshot(self._part(wanted)) as model, loaded(model) as runtime:
            for number, ids in enumerate(self._samples):
                known = self._values[number] | fixed_inputs(len(ids))
                seen = runtime.run({port.name: known[port.name] for port in model.inputs})
                for x, own in moments.items():
                    if not np.isfinite(seen[x.name]).all():
                        raise UnsupportedError(f"{self._graph.program.name}: '{x.name}' holds NaN or infinity")
                    own.add(seen[x.name])
                self._values[number] = {x.name: seen[x.name] for x in end}
        self.tensors = {x: Layout[seen.layouts[x.name]] for x in end}
        return moments

    def _part(self, wanted: Sequence[Tensor]) -> Document:
        """A model of only the ops that lead from the stream to these tensors."""
        graph = self._graph
        needed = graph.needed_for(wanted, self.tensors)
        ops = [op for op in graph.scope.ops if op in needed]
        for x, layout in self.tensors.items():
            main = t.Input(dims=list(self._values[0][x.name].shape), dformat=layout)
            ops.insert(0, Op(type=OpType.Input, main=main, outputIndexes=[x.index]))
        if self._rows not in self.tensors and self._rows.producer in needed:
            raise UnsupportedError(f"{graph.program.name} reads its embeddings again in a later block")
        names = list(graph.scope.tensor_names)
        return Document(t.Net(oplists=ops, tensorName=names, outputName=[x.name for x in wanted]))
