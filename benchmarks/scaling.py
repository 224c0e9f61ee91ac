"""How the time of each command grows with ten times the ops, in a chain and side by side."""

from pathlib import Path

import numpy as np
from common import GRAPHOPT, arguments, heading, measure, row, scratch
from synthetic import many_branches, many_nodes, many_ops

import graphopt

SIZES = 3_000, 30_000


def commands(folder, count, wide):
    model = (many_branches if wide else many_ops)(folder / f"{count}.mnn", count)
    external, weights, sample = (folder / f"{count}{ending}" for ending in (".external.mnn", ".npz", ".sample.npz"))
    graphopt.externalize(model, external)
    graphopt.export_weights(model, weights, dtype="float16")
    np.savez(sample, t0=np.random.default_rng(0).standard_normal((1, 16, 4, 4)))
    out = "-o", "out"
    return {
        "externalize": ["externalize", model, *out],
        "inline": ["inline", external, *out],
        "inspect": ["inspect", model],
        "check": ["check", model],
        "diff": ["diff", model, external],
        "verify": ["verify", model, external],
        "optimize": ["optimize", model, *out],
        "cut": ["cut", model, *out, "--outputs", f"t{count // 2}", f"t{count}"],
        "quantize": ["quantize", model, *out, "--bits", 8],
        "quantize --calibration": ["quantize", model, *out, "--bits", 8, "--calibration", sample],
        "convert": ["convert", many_nodes(folder / f"{count}.onnx", count, wide), *out],
        "weights list": ["weights", "list", model],
        "weights export": ["weights", "export", model, "-o", "out.safetensors"],
        "weights import": ["weights", "import", model, weights, *out],
    }


if __name__ == "__main__":
    options = arguments(__doc__, ["long", "wide"])
    for shape in options.only:
        heading(shape.title(), *(f"{count:,} ops" for count in SIZES), "Times")
        with scratch(options.corpus) as temporary:
            sized = [commands(Path(temporary), count, shape == "wide") for count in SIZES]
            for name in sized[0]:
                pair = {count: [*GRAPHOPT, *each[name]] for count, each in zip(SIZES, sized, strict=True)}
                small, large = measure(pair, options.corpus, options.runs).values()
                row(
                    f"`{name}`",
                    f"{small.seconds:.2f} s",
                    f"{large.seconds:.2f} s",
                    f"{large.seconds / small.seconds:.1f}",
                )
