"""`optimize`: op counts, inference speed against the original, and its own cost beside MNNConvert."""

import functools
import itertools
import statistics
import time
from pathlib import Path

import numpy as np
from common import GRAPHOPT, MNNCONVERT, arguments, heading, measure, row, scratch
from graphopt.runtime.engine import ModuleEngine
from graphopt.runtime.jobs import input_ports, job_for
from synthetic import many_ops

import graphopt
from graphopt.runtime.process import Runtime
from graphopt.runtime.samples import SampleSet, seeded_sample

OTHERS = Path(__file__).resolve().parents[2] / "shared" / "data" / "mnn"


class Race:
    """Runs in the child process. The two models take turns, call by call, so that both meet the same machine."""

    def __init__(self, job, rival):
        self.engines = ModuleEngine(job), ModuleEngine(rival)

    def run(self, request):
        samples, seconds = request
        ratios, end = [], time.perf_counter() + seconds
        for turn, sample in enumerate(itertools.cycle(samples)):
            times = [0, 0]
            for side in (0, 1) if turn // len(samples) % 2 else (1, 0):
                start = time.perf_counter()
                self.engines[side].run(sample)
                times[side] = time.perf_counter() - start
            ratios.append(times)
            if time.perf_counter() > end and turn >= 4 * len(samples):
                return ratios[len(samples) :]  # the first pass warms up
        return None


def speedup(original, rewritten, samples, seconds):
    """The original's median milliseconds on one thread, and the median of its time over the other's."""
    import optimize  # by this name the child can import it too

    jobs = [job_for(graphopt.load(path).net, path) for path in (original, rewritten)]
    with Runtime() as runtime:
        runtime.load(jobs[0], functools.partial(optimize.Race, rival=jobs[1]))
        times = runtime.run((samples, seconds))
    return 1000 * statistics.median(a for a, _ in times), statistics.median(a / b for a, b in times)


def compare(path, folder, samples, runs):
    model = graphopt.load(path)
    report = model.optimize()
    model.save(folder / path.name)
    outputs = graphopt.verify(path, folder / path.name, graphopt.Verify(inputs=samples, tolerance=1)).outputs
    milliseconds, ratio = speedup(path, folder / path.name, samples, 2 * runs)
    error = max(output.worst_relative_l2 for output in outputs)
    row(
        path.stem,
        report.ops_before,
        report.ops_after,
        f"{error:.0e}" if error else 0,
        f"{milliseconds:.1f} ms",
        f"{ratio:.2f}x",
    )
    return report


def inference(corpus, folder, runs):
    heading("Model", "Ops", "After", "Error", "Original", "Faster by")
    for name in ("minilm", "distilgpt2", "ppocr_det", "resnet50"):
        path = corpus / f"{name}.mnn"
        samples = list(SampleSet(corpus / f"{name}.eval", input_ports(graphopt.load(path).net)))
        # For text, one sentence of each length, so that the length changes with each call.
        compare(path, folder, list({next(iter(sample.values())).shape: sample for sample in samples}.values()), runs)


def others(corpus, folder, runs):
    heading("Model", "Ops", "After", "Error", "Original", "Faster by")
    before = after = 0
    for path in sorted(OTHERS.glob("*.mnn")):
        model = graphopt.load(path)
        shapes = (
            {"input": [1, 576], "state": [2, 1, 128]}
            if "silero" in path.name
            else {"x": [1, 3, 320, 320]}
            if "ppocr" in path.name
            else {}
        )
        sample = seeded_sample(model.net, input_ports(model.net), shapes) | {"sr": np.array(16000, "int32")}
        # MNN 3.6.1 cannot run the int8kl model.
        report = model.optimize() if "int8kl" in path.name else compare(path, folder, [sample], runs)
        before, after = before + report.ops_before, after + report.ops_after
    row("all", before, f"{after} ({after / max(before, 1):.0%})", "", "", "")


def cost(corpus, folder, runs):
    heading("Optimising", "MNNConvert `--optimizeLevel 2`", "graphopt")
    model = corpus / "distilgpt2.mnn"
    commands = {
        "peer": [*MNNCONVERT, "-f", "MNN", "--modelFile", model, "--MNNModel", "out", "--optimizeLevel", 2],
        "ours": [*GRAPHOPT, "optimize", model, "-o", "out"],
    }
    row("distilgpt2", *measure(commands, corpus, runs).values())
    for count in (5_000, 50_000):
        command = [*GRAPHOPT, "optimize", many_ops(folder / "many.mnn", count), "-o", "out"]
        row(f"{count:,} ops", "", measure({"ours": command}, corpus, min(runs, 2))["ours"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (inference, others, cost)}
    options = arguments(__doc__, list(parts))
    for name in options.only:
        with scratch(options.corpus) as temporary:
            parts[name](options.corpus, Path(temporary), options.runs)
