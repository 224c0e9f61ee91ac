"""`profile`, and `--fp16-safe` on the emulated Cortex-A76 that GRAPHOPT_RUNTIMES names."""

import os
from functools import partial
from pathlib import Path

from common import GRAPHOPT, arguments, heading, row, scratch
from quantize import run_with_children

import graphopt


def error(model, other, **settings):
    outputs = graphopt.verify(model, other, graphopt.Verify(tolerance=1e9, **settings)).outputs
    errors = [output.relative_l2 for output in outputs]
    return "NaN" if None in errors else f"{max(errors):.2g}"


def blame(corpus, folder):
    heading("`--bits 8`", "Every layer", "Without the five that `profile` blames")
    model, out = corpus / "ppocr_rec.mnn", folder / "m.mnn"
    layers = graphopt.profile(model, bits=8, inputs=corpus / "ppocr_rec.calibration").layers
    blamed = [layer.name for layer in sorted(layers, key=lambda layer: layer.output_error or 0)[-5:]]
    errors = []
    for skip in ([], blamed):
        graphopt.quantize(model, out, 8, skip=skip)
        errors.append(error(model, out, inputs=corpus / "ppocr_rec.eval"))
    row("ppocr_rec", *errors)


def cost(corpus, folder):
    heading("Model", "`profile --bits 8 --html`")
    flags = "--bits", 8, "--inputs", corpus / "resnet50.eval", "--html", folder / "page.html"
    row("resnet50", run_with_children([*GRAPHOPT, "profile", corpus / "resnet50.mnn", *flags]))


def mend(corpus, folder):
    """On real inputs. Only the first way is given real samples."""
    heading("Model", "Way", "Float16", "Float32")
    there = {"python": Path(os.environ["GRAPHOPT_RUNTIMES"], "a76"), "precision": "low"}
    for name in ("ppocr_det", "flan_t5"):
        model, out, inputs = corpus / f"{name}.mnn", folder / "m.mnn", corpus / f"{name}.eval"
        row(name, "As it is", error(model, model, inputs=inputs, **there), 0)
        safe = partial(graphopt.optimize, fp16_safe=True)
        ways = {
            "`--fp16-safe --calibration`": partial(safe, calibration=corpus / f"{name}.calibration"),
            "`--fp16-safe`": safe,
            "`quantize --bits 8`": partial(graphopt.quantize, bits=8),
        }
        for way, write in ways.items():
            write(model, out)
            row(name, way, *(error(model, out, inputs=inputs, **where) for where in (there, {})))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (blame, cost, mend)}
    options = arguments(__doc__, list(parts))
    for part in options.only:
        with scratch(options.corpus) as temporary:
            parts[part](options.corpus, Path(temporary))
