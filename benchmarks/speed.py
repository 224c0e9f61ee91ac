"""What `convert` writes, beside MNNConvert's default file: whether it is right, and how fast it runs."""

import statistics
import subprocess

from common import MNNCONVERT, heading, of_each_shape, race, row, run_parts

import graphopt
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet

PEERS_TOLERANCE = 0.02  # which leaves room for its approximate GELU


def error_of(source, path, samples):
    """From onnxruntime, on the worst output and sample. None if the file is missing or does not run."""
    try:
        report = graphopt.verify(source, path, graphopt.Verify(inputs=samples, tolerance=PEERS_TOLERANCE))
    except graphopt.GraphoptError:
        return None
    return max(output.worst_relative_l2 for output in report.outputs)


def compare(source, given, folder, runs, *, sizes_change):
    """Prints a row. Returns how many times as fast `convert`'s file is, if the peer's is right."""
    peer, ours, lossy, optimized = (
        folder / f"{source.stem}-{each}.mnn" for each in ("peer", "ours", "lossy", "optimized")
    )
    command = [*MNNCONVERT, "-f", "ONNX", "--modelFile", source, "--MNNModel", peer]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    graphopt.convert(source, ours)
    samples = of_each_shape(SampleSet(given, Runnable.of(ours).inputs))
    own_error, peers_error = (error_of(source, path, samples) for path in (ours, peer))
    if peers_error is None or not peers_error <= PEERS_TOLERANCE:
        row(source.stem, f"{own_error:.0e}", "Fails" if peers_error is None else "Wrong", "", "", "")
        return None
    timed = samples if sizes_change else samples[:1]
    milliseconds, ratio = race(peer, ours, timed, runs)
    graphopt.optimize(peer, optimized)
    has_gelu = graphopt.convert(source, lossy, approximate=True).optimize.lossy
    others = [f"{race(peer, path, timed, runs)[1]:.2f}" if path else "" for path in (has_gelu and lossy, optimized)]
    row(source.stem, f"{own_error:.0e}", f"{milliseconds:.3g} ms", f"{ratio:.2f}", *others)
    for path in (peer, ours, lossy, optimized):
        path.unlink()
    return ratio


def table(sources, suffix, folder, runs, *, sizes_change):
    heading("Model", "Error", "MNNConvert", "`convert`", "With `--approximate`", "`optimize`")
    found = [compare(path, path.with_suffix(suffix), folder, runs, sizes_change=sizes_change) for path in sources]
    ratios = [ratio for ratio in found if ratio]
    row("Median", "", f"{len(ratios)} of {len(found)} right", f"{statistics.median(ratios):.2f}", "", "")


def corpus_models(corpus, folder, runs):
    table(sorted(corpus.glob("*.onnx")), ".eval", folder, runs, sizes_change=True)


def exports(corpus, folder, runs):
    table(sorted(corpus.glob("exports/*.onnx")), ".samples", folder, runs, sizes_change=False)


if __name__ == "__main__":
    run_parts(__doc__, corpus_models, exports)
