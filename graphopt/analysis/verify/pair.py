"""Two models that run side by side, each in its own process."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from graphopt.runtime.process import Arrays, Outputs, Runtime
from graphopt.runtime.runnable import Runnable


class Pair(ExitStack):
    """Tensors go by the reference's names. A candidate that is a part of it is fed from its inner tensors."""

    def __init__(self, reference: Runnable, candidate: Runnable, old_names: Mapping[str, str] | None) -> None:
        super().__init__()
        self.reference, self.candidate = reference, candidate
        self._old_names = old_names or {}
        self._new_names = {old: new for new, old in self._old_names.items()}
        self.outputs = reference.outputs if old_names is None else list(map(self.old_name, candidate.outputs))
        given = {port.name for port in reference.inputs}
        self._inner_inputs = [name for port in candidate.inputs if (name := self.old_name(port.name)) not in given]
        self.has_run = False  # or has tried to
        self._threads = self.enter_context(ThreadPoolExecutor(1))
        self.reference_runtime = self.enter_context(Runtime())
        self.candidate_runtime = self.enter_context(Runtime())

    def old_name(self, name: str) -> str:
        return self._old_names.get(name, name)

    def new_name(self, name: str) -> str:
        return self._new_names.get(name, name)

    def load(
        self, tensors: Sequence[str], of_the_reference: Sequence[str] = (), of_the_candidate: Sequence[str] = ()
    ) -> None:
        wanted = self.reference.giving(list(dict.fromkeys([*tensors, *of_the_reference, *self._inner_inputs])))
        own = dict.fromkeys([*map(self.new_name, tensors), *of_the_candidate])
        loading = self._threads.submit(self.reference_runtime.load, wanted)
        try:
            self.candidate_runtime.load(self.candidate.giving(list(own)))
        except Exception:
            loading.result()  # if both fail, the reference's fault is the one to tell
            raise
        loading.result()

    def feed(self, known: Arrays) -> Arrays:
        """The candidate's inputs, from the reference's tensors."""
        return {port.name: known[self.old_name(port.name)].astype(port.dtype) for port in self.candidate.inputs}

    def run(self, sample: Arrays) -> tuple[Arrays, Outputs]:
        self.has_run = True
        running = self._threads.submit(self.reference_runtime.run, sample)
        feed = self.feed(sample | running.result() if self._inner_inputs else sample)
        try:
            found = self.candidate_runtime.run(feed)
        except Exception:
            running.result()
            raise
        renamed = Outputs({self.old_name(name): array for name, array in found.items()})
        renamed.layouts = {self.old_name(name): layout for name, layout in found.layouts.items()}
        return running.result(), renamed
