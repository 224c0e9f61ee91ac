"""How the time of each command grows with ten times the ops, in a chain and side by side.

`deep` has the commands that run the model at length, on fewer layers. It takes about two minutes with `--runs 1`.
"""

from operator import attrgetter
from pathlib import Path

import numpy as np
from common import GRAPHOPT, arguments, heading, measure, row, run_once, scratch
from synthetic import many_branches, many_nodes, many_ops, overflowing

import graphopt

SIZES = 3_000, 30_000
DEPTHS = {"chain": (100, 1_000), "residual stack": (30, 300)}


def commands(folder, count, wide):
    model = (many_branches if wide else many_ops)(folder / f"{count}.mnn", count)
    external, weights, sample = (folder / f"{count}{ending}" for ending in (".external.mnn", ".npz", ".sample.npz"))
    graphopt.externalize(model, external)
    graphopt.export_weights(model, weights, dtype="float16")
    np.savez(sample, t0=np.random.default_rng(0).standard_normal((1, 16, 4, 4)))
    out = "-o", "out"
    quantize = "quantize", model, *out, "--bits", 8
    return {
        "externalize": ["externalize", model, *out],
        "inline": ["inline", external, *out],
        "inspect": ["inspect", model],
        "check": ["check", model],
        "diff": ["diff", model, external],
        "verify": ["verify", model, external],
        "optimize": ["optimize", model, *out],
        "cut": ["cut", model, *out, "--outputs", f"t{count // 2}", f"t{count}"],
        "quantize --plain": [*quantize, "--plain"],
        "quantize --calibration": [*quantize, "--calibration", sample, "--max-error", "none"],
        "convert": ["convert", many_nodes(folder / f"{count}.onnx", count, wide), *out],
        "weights list": ["weights", "list", model],
        "weights export": ["weights", "export", model, "-o", "out.safetensors"],
        "weights import": ["weights", "import", model, weights, *out],
    }


def compare(name, small, large):
    row(name, f"{small.seconds:.2f} s", f"{large.seconds:.2f} s", f"{large.seconds / small.seconds:.1f}")


def many(shape, folder, options):
    heading(shape.title(), *(f"{count:,} ops" for count in SIZES), "Times")
    sized = [commands(folder, count, shape == "wide") for count in SIZES]
    for name in sized[0]:
        pair = {count: [*GRAPHOPT, *each[name]] for count, each in zip(SIZES, sized, strict=True)}
        compare(f"`{name}`", *measure(pair, options.corpus, options.runs).values())


def deep(folder, options):
    """Each model needs rescaling for float16, and a search at 4 bits."""
    heading("Deep", "Few layers", "Ten times as many", "Times")
    for command, *flags in (["optimize", "--fp16-safe"], ["quantize", "--bits", "4"]):
        for shape, depths in DEPTHS.items():
            measured = []
            for layers in depths:
                model = overflowing(folder / "deep.mnn", layers, shape == "residual stack")
                line = [*GRAPHOPT, command, model, "-o", "out", "--force", *flags]
                measured.append(min((run_once(line, folder) for _ in range(options.runs)), key=attrgetter("seconds")))
            compare(f"`{command} {' '.join(flags)}`, a {shape} of {depths[0]} and {depths[1]:,}", *measured)


if __name__ == "__main__":
    options = arguments(__doc__, ["long", "wide", "deep"])
    for part in options.only:
        with scratch(options.corpus) as temporary:
            if part == "deep":
                deep(Path(temporary), options)
            else:
                many(part, Path(temporary), options)
