"""Compare two models before their tails, and check the tails by themselves.

The tails are found in the candidate. A second copy of it is fed the reference's inner tensors, and runs only its tails.
That copy must give the reference's outputs, which proves both that the tails agree and that the tensors were the right
ones. It also brings those tensors into the form in which the candidate's tails read them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphopt.analysis.verify.pair import Pair
from graphopt.errors import RunError
from graphopt.mnn.interface import Port
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import Scope
from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.tails import WITHOUT_WEIGHTS, Tail, tails_of
from graphopt.storage.source import SourceFile


class Run(NamedTuple):
    """Of one sample. Where an output has a tail, `found` is what the candidate's makes of the reference's tensors."""

    expected: Arrays
    found: Arrays
    expected_readings: Arrays
    found_readings: Arrays


class SharedTails:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._runtime: Runtime | None = None
        self.tails: dict[str, Tail] = {}  # by the reference's name for the output
        self.unshared: dict[str, Tail] = {}  # those whose tensors the reference lacks, or calls otherwise
        self._handovers: dict[str, None] = {}
        net = read_net(SourceFile(pair.candidate.path))
        operands = _operands_without_weights(Scope(net))
        for output, tail in tails_of(net).items():
            handovers = [self._handover(reading.tensor, operands) for reading in tail.readings]
            if all(handovers):
                self.tails[pair.old_name(output)] = tail
                self._handovers |= dict.fromkeys(filter(None, handovers))
            else:
                self.unshared[pair.old_name(output)] = tail
        self._read = list(dict.fromkeys(each.tensor for tail in self.tails.values() for each in tail.readings))

    def _handover(self, tensor: str, operands: Mapping[str, Sequence[str]]) -> str | None:
        """The nearest tensor of both models from which this one follows, by ops without weights."""
        while self._pair.old_name(tensor) not in self._pair.reference.operands:
            if not operands.get(tensor):
                return None
            tensor = operands[tensor][0]
        return tensor

    def load(self, of_the_reference: Sequence[str]) -> None:
        pair = self._pair
        shared = [*(name for name in pair.outputs if name not in self.tails), *map(pair.old_name, self._handovers)]
        pair.load(list(dict.fromkeys(shared)), [*self.tails, *of_the_reference], self._read)

    def run(self, sample: Arrays) -> Run:
        pair = self._pair
        expected, found = pair.run(sample)
        handed = {}
        for name in self._handovers:
            ours, theirs = expected[pair.old_name(name)], found[pair.old_name(name)]
            if ours.shape != theirs.shape:
                raise RunError(f"the tensor '{name}' has another shape in each model")
            handed[name] = ours.astype(theirs.dtype)
        from_the_tails = self._tails_alone(found).run(pair.feed(expected | sample) | handed) | handed
        return Run(
            expected,
            found | {name: from_the_tails[pair.new_name(name)] for name in self.tails},
            {name: from_the_tails[name] for name in self._read},
            {name: found[pair.old_name(name)] for name in self._read},
        )

    def _tails_alone(self, found: Outputs) -> Runtime:
        """Only a run of the candidate tells the type and the layout of the tensors to hand over."""
        if self._runtime is None:
            pair = self._pair
            ports = [
                Port(name, None, found[pair.old_name(name)].dtype.name, found.layouts[pair.old_name(name)])
                for name in self._handovers
            ]
            wanted = [*map(pair.new_name, self.tails), *(name for name in self._read if name not in self._handovers)]
            runtime = pair.enter_context(Runtime())
            model = replace(pair.candidate, inputs=[*pair.candidate.inputs, *ports])
            runtime.load(model.giving(list(dict.fromkeys(wanted))))
            self._runtime = runtime
        return self._runtime


def _operands_without_weights(scope: Scope) -> dict[str, list[str]]:
    names = scope.tensor_names
    ops = [op for op in scope.ops if op.type in WITHOUT_WEIGHTS] if scope.is_rewritable() else []
    return {names[y]: [names[x] for x in op.inputs] for op in ops for y in op.outputs}
