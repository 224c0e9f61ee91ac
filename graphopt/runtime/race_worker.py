"""Engines that time models. This text runs in the worker's namespace, and keeps to its rules. See `race.py`."""

from __future__ import annotations

import os
import time
from typing import Any, Callable  # noqa: UP035

_FEWEST_TURNS, _MOST_TURNS = 2, 30
_COARSEST_TICK = 2e-5  # in seconds


def clock_for(config: dict[str, int]) -> Callable[[], float]:
    """The thread's CPU time where that will do, since it stands still while other programs have the core."""
    if config["backend"] != 0 or config["numThread"] != 1 or not hasattr(time, "thread_time"):
        return time.perf_counter
    # Some systems, such as Windows, count it in steps of many milliseconds, whatever resolution they declare.
    readings = sorted({time.thread_time() for _ in range(100)})
    is_fine = any(readings[at] - readings[at - 1] < _COARSEST_TICK for at in range(1, len(readings)))
    return time.thread_time if is_fine else time.perf_counter


class CallTimer:
    """Times a whole call, with the copying of its inputs and outputs."""

    def __init__(self, job: dict[str, Any], clock: Callable[[], float]) -> None:
        self._engine, self._clock = globals()["ModuleEngine"](job), clock

    def time(self, inputs: dict[str, Any]) -> dict[int, float]:
        start = self._clock()
        self._engine.run(inputs)
        return {0: self._clock() - start}


class OpTimer:
    """Times each op. Ops must be named by their numbers; those that MNN adds under other names count as -1."""

    def __init__(self, job: dict[str, Any], clock: Callable[[], float]) -> None:
        self._engine, self._clock = globals()["SessionEngine"](job), clock
        self._is_asynchronous = job["config"]["backend"] != 0

    def time(self, inputs: dict[str, Any]) -> dict[int, float]:
        seconds: dict[int, float] = {}
        engine, clock, started = self._engine, self._clock, [0.0]

        def before(tensors: Any, name: str) -> bool:
            started[0] = clock()
            return True

        def after(tensors: Any, name: str) -> bool:
            if self._is_asynchronous:  # only reading a result waits for it
                engine._read(tensors[0])
            elapsed, prefix = clock() - started[0], name.partition("_")[0]
            number = int(prefix) if prefix.isdigit() else -1
            seconds[number] = seconds.get(number, 0) + elapsed
            return True

        engine._feed(inputs)
        engine._check(engine._interpreter.runSessionWithCallBack(engine._session, before, after))
        return seconds


class Race:
    """The models take turns, call by call, so that all meet the same machine."""

    def __init__(self, job: dict[str, Any]) -> None:
        timer, clock = OpTimer if job["by_op"] else CallTimer, clock_for(job["config"])
        self._folders = [os.path.abspath(each["folder"]) for each in job["models"]]
        self._timers: list[CallTimer | OpTimer] = []
        for side, each in enumerate(job["models"]):
            os.chdir(self._folders[side])
            self._timers.append(timer(each, clock))
        self.layouts: dict[str, str] = {}

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        """`request` has the `seconds` to go on for, and each input under `SAMPLE/SIDE/NAME`.

        Gives for each side the numbers of its `parts`, and their `seconds` by turn, sample and part.
        """
        import numpy as np

        seconds, count = float(request.pop("seconds")), int(request.pop("samples"))
        samples: list[list[dict[str, Any]]] = [[{} for _ in self._timers] for _ in range(count)]
        for key, array in request.items():
            number, place, name = key.split("/", 2)
            samples[int(number)][int(place)][name] = array
        self._turn(samples, is_reversed=True)  # to warm up
        turns: list[list[list[dict[int, float]]]] = []
        end = time.perf_counter() + seconds
        while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.perf_counter() < end):
            turns.append(self._turn(samples, is_reversed=len(turns) % 2 == 1))
        results = {}
        for side in range(len(self._timers)):
            parts = sorted({part for call in turns[0][side] for part in call})
            times = [[[call.get(part, 0.0) for part in parts] for call in turn[side]] for turn in turns]
            results[f"parts/{side}"], results[f"seconds/{side}"] = np.array(parts, np.int32), np.array(times)
        return results

    def _turn(self, samples: list[list[dict[str, Any]]], is_reversed: bool) -> list[list[dict[int, float]]]:
        calls: list[list[dict[int, float]]] = [[] for _ in self._timers]
        for sample in samples:
            for side in sorted(range(len(self._timers)), reverse=is_reversed):
                os.chdir(self._folders[side])  # MNN may open a weight file at any call
                calls[side].append(self._timers[side].time(sample[side]))
        return calls


globals().get("ENGINES", {})["race"] = Race
