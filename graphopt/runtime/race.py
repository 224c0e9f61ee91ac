"""Time models against each other, in one process, so that the figures hold on a busy machine.

Other programs only ever add time, so a figure is the least of several runs. A race has rounds, and each loads the
models anew: where their memory happens to lie changes their speed, for as long as they stay loaded.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from graphopt.runtime import race_worker
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.storage.stream import Progress

CONFIDENCE = 0.95
FEWEST_ROUNDS = 6  # no fewer can give that confidence
_MOST_ROUNDS = 20

Round = dict[int, float]
"""One model's milliseconds in one round: by the number of the op, or under 0 for the whole call."""


class Entrant(NamedTuple):
    model: Runnable
    samples: Sequence[Arrays]  # as many for each entrant; a time is the mean over them


class Ratio(NamedTuple):
    median: float
    low: float
    high: float


class Racetrack(Runtime):
    WORKER_FILES = (*Runtime.WORKER_FILES, Path(race_worker.__file__))

    def race(
        self,
        entrants: Sequence[Entrant],
        seconds: float,
        *,
        by_op: bool = False,
        fewest_rounds: int = FEWEST_ROUNDS,
        progress: Progress | None = None,
    ) -> list[list[Round]]:
        """Each entrant's rounds, in about `seconds`. For `by_op`, ops must be named by their numbers."""
        rounds: list[list[Round]] = [[] for _ in entrants]
        end, most = time.monotonic() + seconds, _MOST_ROUNDS * fewest_rounds // FEWEST_ROUNDS
        for number in range(most):
            if number >= fewest_rounds and time.monotonic() > end:
                break
            order = sorted(range(len(entrants)), reverse=number % 2 == 1)  # neither is always loaded first
            self._load_all(entrants, order, by_op)
            found = self._round([entrants[at] for at in order], seconds / most)
            for at, times in zip(order, found, strict=True):
                rounds[at].append(times)
            if progress and number < fewest_rounds:
                progress("Timing ops" if by_op else "Timing", number + 1, fewest_rounds)
        return rounds

    def _load_all(self, entrants: Sequence[Entrant], order: Sequence[int], by_op: bool) -> None:
        has_loop = any(entrant.model.has_loop for entrant in entrants)  # they share one time limit
        jobs = [self._job_for(replace(entrants[at].model, has_loop=has_loop), subfolder=f"{at}/") for at in order]
        self._name = " and ".join(dict.fromkeys(entrant.model.name for entrant in entrants))
        folder = jobs[0]["folder"] if all(job["folder"] for job in jobs) else None
        models = [job | {"folder": job["folder"] or str(at)} for at, job in zip(order, jobs, strict=True)]
        request = {"engine": "race", "folder": folder, "config": jobs[0]["config"], "models": models, "by_op": by_op}
        self._ask("load", {"verb": "load", **request})

    def _round(self, entrants: Sequence[Entrant], seconds: float) -> list[Round]:
        request = {"seconds": np.array(seconds), "samples": np.array(len(entrants[0].samples))}
        for side, entrant in enumerate(entrants):
            for number, sample in enumerate(entrant.samples):
                request |= {f"{number}/{side}/{name}": array for name, array in sample.items()}
        found, rounds = self.run(request), []
        for side in range(len(entrants)):
            milliseconds = 1000 * found[f"seconds/{side}"].min(0).mean(0)
            rounds.append(dict(zip(found[f"parts/{side}"].tolist(), milliseconds.tolist(), strict=True)))
        return rounds


def least(rounds: Sequence[Round]) -> Round:
    return {part: min(each[part] for each in rounds) for part in rounds[0]}


def ratio_of(first: Sequence[Round], second: Sequence[Round]) -> Ratio:
    """The first model's time over the second's, with the interval of the sign test, which assumes no distribution."""
    ratios = sorted(sum(a.values()) / sum(b.values()) for a, b in zip(first, second, strict=True))
    count = len(ratios)

    def chance_to_miss(dropped: int) -> float:
        """That the true median lies outside the ratios, with so many dropped at each end."""
        return 2 * sum(math.comb(count, below) for below in range(dropped + 1)) / (1 << count)

    dropped = max(each for each in range(count) if chance_to_miss(each) <= 1 - CONFIDENCE)
    return Ratio(statistics.median(ratios), ratios[dropped], ratios[-1 - dropped])
