"""Time whole processes, ours and the peer's, in turns."""

import argparse
import compileall
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import graphopt
from graphopt.runtime.input_arrays import seeded_sample
from graphopt.runtime.race import Entrant, Racetrack, least, ratio_of
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet

OTHERS = Path(__file__).resolve().parents[2] / "shared" / "data" / "mnn"
GRAPHOPT = [sys.executable, "-m", "graphopt"]
# MNN's own `mnnconvert` script contacts its maker's servers. This is the converter without it.
MNNCONVERT = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]

# A child's peak memory starts at its parent's, so each command gets a parent that is small.
_WATCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Measurement:
    seconds: float
    mebibytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.mebibytes:.0f} MiB"


def arguments(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=lambda text: Path(text).resolve(), help="the folder of benchmark models")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parsed = parser.parse_args()
    # Installing compiles a package. A checkout is compiled on first use, unless that is switched off.
    compileall.compile_dir(Path(graphopt.__file__).parent, quiet=1)
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    return parsed


def scratch(near):
    """A temporary folder on the same disk as `near`."""
    return tempfile.TemporaryDirectory(dir=near.parent, prefix="benchmark-")


def run_parts(description, *parts):
    """Run the functions that the command line names, each with a new folder."""
    by_name = {part.__name__: part for part in parts}
    options = arguments(description, list(by_name))
    for name in options.only:
        with scratch(options.corpus) as temporary:
            by_name[name](options.corpus, Path(temporary), options.runs)


def run_once(command, folder):
    """The peak memory is that of the largest process, if the command starts others."""
    watched = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
    seconds, peak = subprocess.run(watched, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    return Measurement(float(seconds), int(peak) / 2**20)


def measure(commands, near, runs):
    """The median time and the largest peak memory of each command. Each runs in a new, empty working folder."""
    samples = {name: [] for name in commands}
    with scratch(near) as parent:
        folder = Path(parent, "run")
        for _ in range(runs + 1):  # the first round fills the page cache
            for name, command in commands.items():
                folder.mkdir()
                os.sync()
                samples[name].append(run_once(command, folder))
                if "out" in command and not any(folder.iterdir()):
                    raise RuntimeError(f"{name} wrote nothing")  # MNNConvert exits 0 when it fails
                shutil.rmtree(folder)
    return {
        name: Measurement(statistics.median(run.seconds for run in rows[1:]), max(run.mebibytes for run in rows[1:]))
        for name, rows in samples.items()
    }


def race(first, second, samples, seconds):
    """The first model's milliseconds on one thread, and its time over the second's, as `graphopt profile` has them."""
    with Racetrack() as track:
        rounds = track.race([Entrant(Runnable.of(path), samples) for path in (first, second)], seconds)
    return least(rounds[0])[0], ratio_of(*rounds).median


def sample_of(path):
    """A corpus model's first evaluation sample, or seeded noise for any other."""
    inputs = Runnable.of(path).inputs
    if path.with_suffix(".eval").is_dir():
        return next(iter(SampleSet(path.with_suffix(".eval"), inputs)))
    if "silero" in path.name:
        return seeded_sample(inputs, {"input": [1, 576], "state": [2, 1, 128]}) | {"sr": np.array(16000, "int32")}
    return seeded_sample(inputs, {"x": [1, 3, 320, 320]} if "ppocr" in path.name else {})


def of_each_shape(samples):
    """For text, one sentence of each length, so that the length changes with each call."""
    return list({next(iter(sample.values())).shape: sample for sample in samples}.values())


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
