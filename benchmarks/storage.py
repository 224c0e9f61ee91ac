"""`externalize` and `inline`, beside MNNConvert and `cp`."""

import filecmp
from pathlib import Path

from common import GRAPHOPT, MNNCONVERT, heading, measure, row, run_parts
from synthetic import huge_external, many_ops

import graphopt


def real_models(corpus, folder, runs):
    heading("Model", "`cp`", "MNNConvert", "`externalize`", "Times as fast", "`inline`")
    for name in ("ppocr_det", "resnet50", "distilgpt2"):
        model, external = corpus / f"{name}.mnn", folder / f"{name}.mnn"
        graphopt.externalize(model, external)
        commands = {
            "cp": ["cp", model, "out"],
            "peer": [*MNNCONVERT, "-f", "MNN", "--modelFile", model, "--MNNModel", "out", "--saveExternalData"],
            "externalize": [*GRAPHOPT, "externalize", model, "-o", "out"],
            "inline": [*GRAPHOPT, "inline", external, "-o", "out"],
        }
        cp, peer, ours, back = measure(commands, corpus, runs).values()
        size = f"{name}, {model.stat().st_size / 1e6:.0f} MB"
        row(size, f"{cp.seconds:.2f} s", peer, ours, f"{peer.seconds / ours.seconds:.2f}", back)


def repack(corpus, folder, runs):
    heading("Repack", "`cp`", "`externalize`", "Times `cp`")
    model, stamped = huge_external(folder / "huge.mnn", 5), folder / "stamped.mnn"
    graphopt.externalize(model, stamped)
    assert filecmp.cmp(f"{model}.weight", f"{stamped}.weight", shallow=False)
    Path(f"{model}.weight").unlink()  # one copy fits the page cache more surely than two
    weights = f"{stamped}.weight"
    commands = {
        "cp": ["cp", weights, "out"],
        "5 GB from another tool": [*GRAPHOPT, "externalize", model, "--weights", weights, "-o", "out"],
        "5 GB, checking its fingerprint": [*GRAPHOPT, "externalize", stamped, "-o", "out"],
    }
    results = measure(commands, corpus, runs)
    cp = results.pop("cp")
    for name, ours in results.items():
        row(name, f"{cp.seconds:.2f} s", ours, f"{ours.seconds / cp.seconds:.2f}")


def op_count(corpus, folder, runs):
    heading("Ops", "MNNConvert", "`externalize`", "Times as fast", "`inline`")
    for count in (5_000, 50_000):
        model = many_ops(folder / f"{count}.mnn", count)
        graphopt.externalize(model, folder / "external.mnn")
        commands = {
            "peer": [*MNNCONVERT, "-f", "MNN", "--modelFile", model, "--MNNModel", "out", "--saveExternalData"],
            "externalize": [*GRAPHOPT, "externalize", model, "-o", "out"],
            "inline": [*GRAPHOPT, "inline", folder / "external.mnn", "-o", "out"],
        }
        peer, ours, back = measure(commands, corpus, runs).values()
        row(f"{count:,}", peer, ours, f"{peer.seconds / ours.seconds:.2f}", back)


if __name__ == "__main__":
    run_parts(__doc__, real_models, repack, op_count)
