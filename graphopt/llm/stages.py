"""Cut a language model along its residual stream, and run it a stage at a time. Only that stage is ever in memory.

A stage is usually half a block: its attention, or whatever stands for that, or its feed-forward network.
"""

import os
import queue
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.program import Program
from graphopt.llm.folder import llm_folder_of
from graphopt.llm.inputs import fixed_inputs
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.records import data_type_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import Op, OpType
from graphopt.mnn.values import Array
from graphopt.mnn.weights import Weights
from graphopt.quantization.algorithms.nearest import in_parallel
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable, snapshot
from graphopt.runtime.target import Target

# Each holds a stage, and runs on one thread, so their number has no effect on the results.
# The other cores are busy with what they give.
RUNTIMES = min(4, max(1, (os.cpu_count() or 1) // 2))


class NotForText(UnsupportedError):
    """The model may be sound, but it cannot be run stage by stage on text."""


class Stage(NamedTuple):
    given: list[Tensor]
    layers: list[Op]  # the dense ones, in order. The last adds to the residual stream
    results: list[Tensor]  # all that later stages read


class State(NamedTuple):
    """Some tensors of one sample, by name."""

    tokens: int
    arrays: Arrays
    layouts: Mapping[str, str]

    def keeping(self, tensors: Iterable[Tensor]) -> Self:
        return self._replace(arrays={x.name: self.arrays[x.name] for x in tensors})


class Stages:
    """`stages` lead from the rows of the token table to the input of the `head`, which is the output layer."""

    def __init__(self, program: Program) -> None:
        self.document, self.graph = program.document, program.graphs[0]
        llm, name = llm_folder_of(self.document), program.name
        assert llm is not None
        self._llm = llm
        if any(op.type == OpType.MoE for op in self.graph):
            raise NotForText(f"{name} has a MoE op, which cannot be calibrated on text")
        inputs = {x.name: x for x in map(self.graph.output, self.graph.scope.input_ops())}
        if unknown := inputs.keys() - {"input_ids", *fixed_inputs(llm, 1)}:
            raise NotForText(f"{name} has the input '{min(unknown)}', which cannot be made from text")
        logits = next((x for x in self.graph.results if x.name == "logits"), None)
        if logits is None or "input_ids" not in inputs:
            raise NotForText(f"{name} lacks the input 'input_ids' or the output 'logits'")
        self.rows, self.logits = inputs["input_ids"], logits
        needed = self.graph.needed_for([logits])
        self._ops = [op for op in self.graph.ops_in_order() if op in needed]
        self._ancestors = _dense_ancestors(self.graph, self._ops, self.rows)
        dense = [op for op in self._ops if op in self._ancestors and is_dense(op)]
        if not dense:
            raise NotForText(f"{name} has no dense layer between its input and its logits")
        self.head = dense[-1]
        self.stages = list(self._cut(dense, llm.setting("hidden_size")))

    def _cut(self, dense: Sequence[Op], hidden: int) -> Iterator[Stage]:
        """After each layer of the stream's width that follows from all before it, and leads to all after it."""
        graph, given, first, done = self.graph, [self.rows], 0, set[Op]()
        for number, op in enumerate(dense[:-1]):
            is_between = self._ancestors[op].bit_count() == number and all(
                self._ancestors[later] >> number & 1 for later in dense[number + 1 :]
            )
            if is_between and weights_of(op).common.outputCount == hidden:
                done |= graph.needed_for(graph.outputs(op), given)
                read = (x for later in self._ops if later not in done for x in graph.inputs(later))
                # What does not depend on the tokens, such as RoPE's angles, is computed again in each stage.
                live = [x for x in dict.fromkeys(read) if x.producer in done and x.producer in self._ancestors]
                yield Stage(given, list(dense[first : number + 1]), live)
                given, first = live, number + 1
        yield Stage(given, list(dense[first:-1]), [graph.input(self.head)])

    def start(self, rows: Array) -> State:
        return State(len(rows), {self.rows.name: rows[:, None]}, {self.rows.name: "NCHW"})

    def hidden_of(self, state: State) -> Array:
        """After the last stage: [tokens, channels]."""
        hidden = state.arrays[self.graph.input(self.head).name]
        if hidden.size != state.tokens * weights_of(self.head).shape[1]:
            raise NotForText(f"{self.document.name} does not give logits for each token")
        return hidden.reshape(state.tokens, -1)

    @contextmanager
    def part(self, like: State, wanted: Sequence[Tensor], changed: Mapping[Op, Op] | None = None) -> Iterator[Runnable]:
        """A model of only the ops that lead from a state's tensors to the wanted ones."""
        graph, names = self.graph, list(self.graph.scope.tensor_names)
        given = [graph.tensor(names.index(name)) for name in like.arrays]
        needed = graph.needed_for(wanted, given)
        ops = [(changed or {}).get(op, op) for op in self._ops if op in needed]
        for x in given:
            array, layout = like.arrays[x.name], Layout[like.layouts[x.name]]
            main = t.Input(dims=list(array.shape), dtype=data_type_of(array.dtype.name), dformat=layout)
            ops.insert(0, Op(type=OpType.Input, main=main, outputIndexes=[x.index]))
        net = t.Net(oplists=ops, tensorName=names, outputName=[x.name for x in wanted])
        with snapshot(Document(net)) as model:
            yield replace(model, name=self.document.name)

    def run(
        self,
        runtimes: Sequence[Runtime],
        states: Sequence[State],
        wanted: Sequence[Tensor],
        changed: Mapping[Op, Op] | None = None,
    ) -> Iterator[State]:
        """The wanted tensors of each sample, with the `changed` ops replaced. It keeps a little ahead of the caller."""
        computed = [x for x in dict.fromkeys(wanted) if x.name not in states[0].arrays]
        has_memory = any(op.type == OpType.LinearAttention for op in self.graph.needed_for(computed))
        idle: queue.SimpleQueue[tuple[Runtime, int | None]] = queue.SimpleQueue()
        for runtime in runtimes[: len(states)]:
            idle.put((runtime, None))

        def run_one(state: State) -> State:
            runtime, last_length = idle.get()
            try:
                # LinearAttention forgets the sample before only when the length changes.
                if last_length is None or (has_memory and last_length == state.tokens):
                    runtime.load(model.on(Target()))
                known = state.arrays | fixed_inputs(self._llm, state.tokens)
                seen = runtime.run({port.name: known[port.name] for port in model.inputs})
            finally:
                idle.put((runtime, state.tokens))
            for name, array in seen.items():
                if not np.isfinite(array).all():
                    raise UnsupportedError(f"{self.document.name}: '{name}' holds NaN or infinity")
            return State(state.tokens, state.arrays | seen, {**state.layouts, **seen.layouts}).keeping(wanted)

        with self.part(states[0], computed, changed) as model:
            yield from in_parallel(run_one, states)


@contextmanager
def started_runtimes() -> Iterator[list[Runtime]]:
    with ExitStack() as stack:
        yield [stack.enter_context(Runtime()) for _ in range(RUNTIMES)]


def is_dense(op: Op) -> bool:
    weights = Weights.of(op)
    return op.type == OpType.Convolution and weights is not None and weights.area == 1 and weights.are_whole


def weights_of(op: Op) -> Weights:
    weights = Weights.of(op)
    assert weights is not None
    return weights


def _dense_ancestors(graph: Graph, ops: Sequence[Op], rows: Tensor) -> dict[Op | None, int]:
    """For each op that depends on `rows`, the dense layers that it depends on, as a bit for each in their order."""
    ancestors: dict[Op | None, int] = {rows.producer: 0}
    own_bit: dict[Op | None, int] = {}
    for op in ops:
        for producer in (x.producer for x in graph.inputs(op) if x.producer in ancestors):
            ancestors[op] = ancestors.get(op, 0) | ancestors[producer] | own_bit.get(producer, 0)
        if op in ancestors and is_dense(op):
            own_bit[op] = 1 << len(own_bit)
    return ancestors
