"""Compare two models before their tails, and check the tails by themselves.

The tails are found in the candidate. A second copy of it is handed the reference's inner tensors, and runs only its
tails. That copy must give the reference's outputs, which proves both that the tails agree and that the tensors were the
right ones. It also brings those tensors into the form in which the candidate's tails read them.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from graphopt.analysis.verify.pair import Pair
from graphopt.errors import RunError
from graphopt.inference.data_flow import ops_on_data
from graphopt.mnn.int8 import tensors_with_quant_info
from graphopt.mnn.interface import Port
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import OpType
from graphopt.runtime.metrics import Distance
from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.tails import WITHOUT_WEIGHTS, Tail, tails_of
from graphopt.storage.source import SourceFile

# How many tensors of the candidate, and of the reference, are looked at to match one that has lost its name.
_OWN_TRIED, _OTHERS_TRIED = 8, 24


class Run(NamedTuple):
    """Of one sample. Where an output has a tail, `found` is what the candidate's makes of the reference's tensors."""

    expected: Arrays
    found: Arrays
    expected_readings: Arrays
    found_readings: Arrays


class SharedTails:
    """Outputs go by the reference's names, and readings by the candidate's."""

    def __init__(self, pair: Pair) -> None:
        net = read_net(SourceFile(pair.candidate.path))
        tails = {pair.old_name(output): tail for output, tail in tails_of(net).items()}
        self._pair, self.tails = pair, {output: tail for output, tail in tails.items() if output in pair.outputs}
        self._earlier = _earlier_forms(Scope(net)) if self.tails else {}
        self.has_int8 = bool(tensors_with_quant_info(Scope(net)))
        self._read = _tensors_read(self.tails)
        self._handovers: dict[str, str] = {}  # the candidate's tensors that are replaced, and by which
        self._runtime: Runtime | None = None

    def match(self, sample: Arrays) -> None:
        """For each reading, find a tensor of the reference that it follows from. Raises RunError if there is none."""
        pair, nameless = self._pair, []
        if self._handovers:
            return
        handovers = {}
        for tensor in self._read:
            if shared := next(filter(self._is_shared, self._forms(tensor)), None):
                handovers[shared] = pair.old_name(shared)
            else:
                nameless.append(tensor)
        self._handovers = handovers | self._matched_by_value(nameless, sample)

    @property
    def before_tails(self) -> list[str]:
        """After `match`: the reference's tensors that go into a tail, and its outputs that have none."""
        plain = [name for name in self._pair.outputs if name not in self.tails]
        return list(dict.fromkeys([*self._handovers.values(), *plain]))

    def _matched_by_value(self, tensors: Sequence[str], sample: Arrays) -> dict[str, str]:
        """Converters merge reshapes, and so drop names. The nearest values tell which tensor is which."""
        if not tensors:
            return {}
        pair, matches = self._pair, {}
        own = {tensor: list(islice(self._forms(tensor), _OWN_TRIED)) for tensor in tensors}
        others = {tensor: self._near_in_the_reference(tensor) for tensor in tensors}
        pair.load([], *([name for names in side.values() for name in names] for side in (others, own)))
        expected, found = pair.run(sample)
        for tensor in tensors:
            errors = {
                (ours, theirs): Distance.between(a.ravel(), b.ravel()).error(pooled=True)
                for ours in own[tensor]
                for theirs in others[tensor]
                if (a := expected[theirs]).size == (b := found[pair.old_name(ours)]).size and a.dtype.kind == "f"
            }
            if not errors:
                raise RunError(f"{pair.reference.name} has no tensor like '{tensor}'")
            ours, theirs = min(errors, key=errors.__getitem__)
            matches[ours] = theirs
        return matches

    def _near_in_the_reference(self, tensor: str) -> list[str]:
        """Those just before the next tensor that both models have."""
        pair, results = self._pair, defaultdict[str, list[str]](list)
        for result, operands in pair.candidate.operands.items():
            for operand in operands:
                results[operand].append(result)
        later = pair.old_name(next(filter(self._is_shared, _nearest_first(tensor, results)), tensor))
        earlier = (name for name in _nearest_first(later, pair.reference.operands) if name in pair.reference.operands)
        return list(islice(earlier, _OTHERS_TRIED))

    def _is_shared(self, tensor: str) -> bool:
        return self._pair.old_name(tensor) in self._pair.reference.operands

    def _forms(self, tensor: str) -> Iterator[str]:
        """The tensor, and those that it follows from with no weights on the way."""
        earlier = _nearest_first(tensor, self._earlier)
        return (name for name in earlier if name in self._pair.candidate.operands)

    def load(self, of_the_reference: Sequence[str]) -> None:
        plain = [name for name in self._pair.outputs if name not in self.tails]
        theirs = [*self.tails, *self._handovers.values(), *of_the_reference]
        self._pair.load(plain, theirs, [*self._handovers, *self._read])

    def run(self, sample: Arrays) -> Run:
        pair, known = self._pair, Arrays()
        expected, found = pair.run(sample)
        for ours, theirs in self._handovers.items():
            a, b = expected[theirs], found[pair.old_name(ours)]
            if a.size != b.size:
                raise RunError(f"the tensor '{theirs}' has another size in each model")
            if pair.reference.engine == "tflite" and a.ndim == 4 and b.shape == (a.shape[0], a.shape[3], *a.shape[1:3]):
                a = a.transpose(0, 3, 1, 2)  # a converted model holds its images channels first
            known[ours] = a.reshape(b.shape).astype(b.dtype)
        if wanted := [name for name in (*map(pair.new_name, self.tails), *self._read) if name not in known]:
            self._runtime = self._runtime or self._tails_alone(wanted, found)
            known |= self._runtime.run(pair.feed(expected | sample) | known)
        return Run(
            expected,
            found | {name: known[pair.new_name(name)] for name in self.tails},
            {name: known[name] for name in self._read},
            {name: found[pair.old_name(name)] for name in self._read},
        )

    def _tails_alone(self, wanted: Sequence[str], found: Outputs) -> Runtime:
        """Only a run of the candidate tells the type and the layout of the tensors to hand over."""
        pair, ports = self._pair, list(self._pair.candidate.inputs)
        for name in self._handovers:
            ports.append(Port(name, None, found[pair.old_name(name)].dtype.name, found.layouts[pair.old_name(name)]))
        runtime = pair.enter_context(Runtime())
        runtime.load(replace(pair.candidate, inputs=ports).giving(list(dict.fromkeys(wanted))))
        return runtime


def _tensors_read(tails: Mapping[str, Tail]) -> list[str]:
    return list(dict.fromkeys(reading.tensor for tail in tails.values() for reading in tail.readings))


def _nearest_first(start: str, neighbors: Mapping[str, Sequence[str]]) -> Iterator[str]:
    waiting, seen = deque([start]), {start}
    while waiting:
        yield (name := waiting.popleft())
        waiting += (unseen := [each for each in dict.fromkeys(neighbors.get(name, ())) if each not in seen])
        seen.update(unseen)


def _earlier_forms(scope: Scope) -> dict[str, list[str]]:
    """For each tensor that follows from one other alone, by an op without weights, that other."""
    names, ops, found = scope.tensor_names, ops_on_data(scope.ops), dict[str, list[str]]()
    producers = {y: op for op in ops for y in op.outputs}
    for op in ops:
        if op.type in WITHOUT_WEIGHTS and (operands := [x for x in op.inputs if x in producers]):
            first, *others = operands
            # As in x - max(x).
            if all(producers[x].type == OpType.Reduction and producers[x].inputs[:1] == [first] for x in others):
                found |= {names[y]: [names[first]] for y in op.outputs}
    return found
