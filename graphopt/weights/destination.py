"""Where an export writes: all of its files or none, and never over one that its source needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from graphopt.errors import file_errors
from graphopt.storage.atomic_write import AtomicWrite, atomic_write
from graphopt.storage.overwrite import Objection, OverwritePolicy
from graphopt.storage.source import checked_meanwhile
from graphopt.storage.stream import Progress
from graphopt.weights.tensors import TensorSet


@dataclass(frozen=True)
class Destination:
    path: Path
    force: bool
    progress: Progress | None

    @contextmanager
    def files(self, source: TensorSet, main: Path, objection: Objection) -> Iterator[AtomicWrite]:
        """Write `main` and others beside it atomically, if the block ends well and the source's fingerprint matches."""
        policy = OverwritePolicy(self.force, inputs=dict.fromkeys(source.needed_paths(), source.name))
        with atomic_write(main, policy, self.progress) as write:
            policy.check(main, objection)
            with checked_meanwhile(source.files):
                yield write
            write.commit(main_first=False)

    @contextmanager
    def open(self, source: TensorSet, objection: Objection) -> Iterator[BinaryIO]:
        """For one file whose size is not known beforehand."""
        with self.files(source, self.path, objection) as write:
            write.write(self.path.name, [], objection)
            with file_errors("write", self.path), (write.staged / self.path.name).open("wb") as file:
                yield file
