"""`optimize`: op counts, inference speed against the original, and its own cost beside MNNConvert."""

from common import (
    GRAPHOPT,
    MNNCONVERT,
    OTHERS,
    heading,
    measure,
    of_each_shape,
    race,
    row,
    run_once,
    run_parts,
    sample_of,
)
from synthetic import many_ops

import graphopt
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet


def compare(path, folder, samples, runs):
    model = graphopt.load(path)
    report = model.optimize(approximate="fp16" in path.name)
    model.save(folder / path.name)
    outputs = graphopt.verify(path, folder / path.name, graphopt.Verify(inputs=samples, tolerance=1)).outputs
    milliseconds, ratio = race(path, folder / path.name, samples, 2 * runs)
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
        compare(path, folder, of_each_shape(SampleSet(corpus / f"{name}.eval", Runnable.of(path).inputs)), runs)


def others(corpus, folder, runs):
    heading("Model", "Ops", "After", "Error", "Original", "Faster by")
    before = after = 0
    for path in sorted(OTHERS.glob("*.mnn")):
        # MNN 3.6.1 cannot run the int8kl model.
        report = (
            graphopt.load(path).optimize() if "int8kl" in path.name else compare(path, folder, [sample_of(path)], runs)
        )
        before, after = before + report.ops_before, after + report.ops_after
    row("all", before, f"{after} ({after / max(before, 1):.0%})", "", "", "")


def shape_arithmetic(corpus, folder, runs):
    """A Piper voice, much of whose graph computes shapes. It makes its own noise, so two runs never agree."""
    source = corpus / "published" / "piper.onnx"
    run_once([*MNNCONVERT, "-f", "ONNX", "--modelFile", source, "--MNNModel", "piper.mnn"], folder)
    report = graphopt.load(folder / "piper.mnn").optimize()
    heading("Model", "Ops", "After")
    row("piper", report.ops_before, report.ops_after)


def cost(corpus, folder, runs):
    heading("Optimizing", "MNNConvert `--optimizeLevel 2`", "graphopt")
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
    run_parts(__doc__, inference, others, shape_arithmetic, cost)
