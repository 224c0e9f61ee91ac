"""An engine for the runtime's worker, in whose namespace this text is run. It times two models against each other."""

import itertools
import os
import time

import numpy as np

_FEWEST_TURNS = 60  # on a shared machine, the ratio of a single turn can be off by a fifth


class Race:
    """The two take turns, call by call, so that both meet the same machine. The rival is the model's `weights`."""

    def __init__(self, job):
        module, rival = globals()["ENGINES"]["module"], os.path.abspath(job["weights"])
        models = os.path.abspath(job["model"]), rival
        self.engines = [module(job | {"model": model, "weights": model + ".weight"}) for model in models]
        self.layouts = {}

    def run(self, request):
        """`request` has the `seconds` to go on for, and the inputs of each sample under `NUMBER/NAME`."""
        end, samples = time.perf_counter() + float(request.pop("seconds")), {}
        for key, array in request.items():
            number, _, name = key.partition("/")
            samples.setdefault(number, {})[name] = array
        times = []
        for turn, sample in enumerate(itertools.cycle(samples.values())):
            times.append([0, 0])
            for side in (0, 1) if turn // len(samples) % 2 else (1, 0):
                start = time.perf_counter()
                self.engines[side].run(sample)
                times[-1][side] = time.perf_counter() - start
            if time.perf_counter() > end and turn >= max(4 * len(samples), _FEWEST_TURNS):
                break
        return {"times": np.array(times[len(samples) :])}  # the first pass warms up


globals()["ENGINES"]["race"] = Race
