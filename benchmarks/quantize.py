"""`quantize` with no samples, beside MNNConvert, judged on real inputs. make_quantize_models.py builds the models."""

import argparse
import itertools
import math
import os
import platform
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from common import GRAPHOPT, MNNCONVERT, Measurement, heading, row, scratch

from graphopt.runtime.judge import Judge
from graphopt.runtime.reference import Reference, loaded
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet

GROUPS = {"held-out": "Small, not tuned on", "tuned": "Small, tuned on", "large": "Large"}
READER = "ppocr_rec"
# MNNConvert's best for each width that needs no samples.
PEER_FLAGS = {8: (), 4: ("--weightQuantBlock", 32, "--hqq")}


def run_with_children(command, stdout=subprocess.DEVNULL):
    """Calibration runs the model in other processes, so their memory is sampled and added up."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=stdout)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Measurement(time.perf_counter() - start, peak / 2**20)


class Result(NamedTuple):
    nbytes: int
    error: float
    lines: list[str] | None = None
    cost: Measurement | None = None

    def __str__(self):
        return f"{self.nbytes / 1e6:.2f} MB, {self.error:.3f}" if self.nbytes else "Nothing written"


NOTHING = Result(0, math.inf)


class Subject:
    """One model. An error is the relative L2 of the worst output, before a final Softmax or the like."""

    def __init__(self, folder, work):
        self.name, self.path, self.work = folder.name, folder / "model.mnn", work
        self.model = Runnable.of(self.path)
        self.samples = list(SampleSet(folder / "real", self.model.inputs))
        self.reference = Reference.of(self.model, self.samples, Judge.of(self.model))
        self.lines = self.read(self.model) if self.name == READER else None

    def read(self, model):
        """Each line by greedy CTC decoding, with a stand-in for each letter. Class 0 is none, and the last a space."""
        lines = []
        with loaded(model) as runtime:
            for sample in self.samples:
                (scores,) = runtime.run(sample)[model.outputs[0]]
                classes = (each for each, _ in itertools.groupby(scores.argmax(-1)) if each)
                lines.append("".join(" " if each == scores.shape[-1] - 1 else chr(0x4E00 + each) for each in classes))
        return lines

    def agreement(self, result):
        """The float model itself wavers on whether the blank paper after a line is a space."""
        pairs = list(zip(self.lines, result.lines or (), strict=False))
        exact, trimmed = sum(a == b for a, b in pairs), sum(a.strip() == b.strip() for a, b in pairs)
        return f"{trimmed} ({exact} if spaces at the ends count)"

    def judged(self, path, cost=None):
        model = Runnable.of(path)
        with loaded(model.giving(self.reference.judge.outputs)) as runtime:
            error = self.reference.error(runtime)
        return Result(model.nbytes, error, self.lines and self.read(model), cost)

    def new_path(self):
        for stale in self.work.glob("out.mnn*"):
            stale.unlink()
        return self.work / "out.mnn"

    def ours(self, *flags):
        path = self.new_path()
        try:
            return self.judged(path, run_with_children([*GRAPHOPT, "quantize", self.path, "-o", path, *flags]))
        except subprocess.CalledProcessError:  # it has said why
            return NOTHING

    def peer(self, bits):
        path = self.new_path()
        files = ["-f", "MNN", "--modelFile", self.path, "--MNNModel", path]
        command = [*MNNCONVERT, *files, "--weightQuantBits", bits, *PEER_FLAGS[bits]]
        subprocess.run(list(map(str, command)), cwd=self.work, check=True, capture_output=True)
        return self.judged(path) if path.exists() else NOTHING


def summary(values, digits):
    return f"{statistics.median(values):.{digits}f}; {max(values):.{digits}f}"


def small_models(title, subjects):
    columns = "MNNConvert, 4 bits", "`--bits 4`", "Of the 8-bit size", "Cost"
    heading(title, *columns, "MNNConvert, 8 bits", "`--bits 8`", "Error ratio")
    rows, notes = [], []
    for subject in subjects:
        theirs4, ours4 = subject.peer(4), subject.ours("--bits", 4)
        theirs8, ours8 = subject.peer(8), subject.ours("--bits", 8)
        # Against plain 8 bits, since widening at 8 bits would flatter the share.
        share = ours4.nbytes / subject.ours("--bits", 8, "--plain").nbytes if ours4.nbytes else math.inf
        ratio = ours8.error / theirs8.error
        row(subject.name, theirs4, ours4, f"{share:.2f}", ours4.cost, theirs8, ours8, f"{ratio:.2f}")
        rows.append((theirs4.error, ours4.error, share, theirs8.error, ours8.error, ratio))
        if subject.lines:
            notes.append(
                f"Of {len(subject.lines)} lines, {subject.name} at 4 bits reads {subject.agreement(ours4)} as the "
                f"float model does. MNNConvert's reads {subject.agreement(theirs4)}."
            )
    cells = [summary(column, digits) for column, digits in zip(zip(*rows, strict=True), (3, 3, 2) * 2, strict=True)]
    row("Median; worst", *cells[:3], "", *cells[3:])
    print("", *notes, sep="\n")


def large_models(title, subjects):
    heading(title, "MNNConvert, 4 bits", "`--bits 4`", "Of the float size", "Cost")
    for subject in subjects:
        theirs, ours = subject.peer(4), subject.ours("--bits", 4)
        row(subject.name, theirs, ours, f"{ours.nbytes / subject.model.nbytes:.3f}", ours.cost)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda text: Path(text).resolve(), help="the folder of benchmark models")
    parser.add_argument("names", nargs="*", help=f"models, or the groups {', '.join(GROUPS)}; by default all")
    options = parser.parse_args()
    groups = {file.parent: file.read_text().strip() for file in sorted(options.corpus.glob("quantize/*/group.txt"))}
    if unknown := set(options.names or GROUPS) - {*groups.values(), *(folder.name for folder in groups)}:
        parser.error(f"make_quantize_models.py has not built {', '.join(sorted(unknown))}")
    chosen = [folder for folder in groups if {folder.name, groups[folder]} & set(options.names or GROUPS)]
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with scratch(options.corpus) as work:
        for group, title in GROUPS.items():
            if folders := [folder for folder in chosen if groups[folder] == group]:
                table = large_models if group == "large" else small_models
                table(title, (Subject(folder, Path(work)) for folder in folders))


if __name__ == "__main__":
    main()
