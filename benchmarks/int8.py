"""`quantize --int8`, beside MNN's quantizer. Both calibrate on the same images, and are measured on others."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import GRAPHOPT, OTHERS, arguments, heading, row, scratch
from PIL import Image
from quantize import run_with_children

import graphopt

# MNN's own `mnnquant` script contacts its maker's servers. This is the quantizer without it.
MNNQUANT = [sys.executable, "-c", "import sys, _tools; _tools.mnnquant(sys.argv)"]


class Case(NamedTuple):
    samples: str  # the corpus model whose images it takes
    size: tuple[int, int]
    mean: list[float]
    std: list[float]


CASES = {
    "resnet50": Case("resnet50", (224, 224), [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "ultraface_slim320": Case("resnet50", (320, 240), [127.0] * 3, [128.0] * 3),
    "ppocr_det": Case("ppocr_det", (640, 320), [127.5] * 3, [127.5] * 3),
}


def prepare(corpus, folder, model, case):
    """For calibration and for evaluation: a folder of images, and one of the same as arrays."""
    (port,), source = graphopt.inspect(model).inputs, CASES[case.samples]
    for kind in ("calibration", "eval"):
        for name in (kind, f"{kind} images"):
            (folder / name).mkdir()
        for path in sorted((corpus / f"{case.samples}.{kind}").iterdir()):
            (array,) = np.load(path).values()
            pixels = np.rint(array[0].transpose(1, 2, 0) * source.std + source.mean).astype("uint8")
            image = Image.fromarray(pixels).resize(case.size)
            image.save(folder / f"{kind} images" / f"{path.stem}.png")
            array = (np.asarray(image) - case.mean) / case.std
            np.savez(folder / kind / path.name, **{port.name: array.transpose(2, 0, 1)[None]})


def judge(model, result, folder):
    """The error of the worst output, and top-1 agreement."""
    outputs = graphopt.verify(model, result, graphopt.Verify(inputs=folder / "eval", tolerance=1e9)).outputs
    errors = [np.inf if output.relative_l2 is None else output.relative_l2 for output in outputs]
    return max(errors), outputs[0].top1_agreement if len(outputs) == 1 else None


def shown(error, agreement):
    return f"{error:.3f}" + ("" if agreement is None else f", {agreement:.0%}")


def peer(model, folder, case, method):
    settings = {
        "format": "RGB",
        "mean": case.mean,
        "normal": [1 / deviation for deviation in case.std],
        "width": case.size[0],
        "height": case.size[1],
        "path": f"{folder / 'calibration images'}/",
        "batch_size": 1,
        "feature_quantize_method": method,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    subprocess.run([*MNNQUANT, model, f"{method}.mnn", "settings.json"], cwd=folder, capture_output=True, check=False)
    try:
        return judge(model, folder / f"{method}.mnn", folder)
    except graphopt.GraphoptError:
        return np.inf, None


def ours(model, folder, *flags):
    out, report = folder / "ours.mnn", folder / "report.json"
    limit = flags or ("--max-error", "none")
    command = [*GRAPHOPT, "quantize", model, "-o", out, "--int8", "--calibration", folder / "calibration", *limit]
    with report.open("w") as file:
        cost = run_with_children([*command, "--json"], file)
    int8 = json.loads(report.read_text())["quantize"]["int8"]
    counts = f"{int8['convolutions']} of {int8['all_convolutions']}"
    return judge(model, out, folder), counts, f"{int8['multiply_add_share']:.0%}", int8["casts"], cost


if __name__ == "__main__":
    options = arguments(__doc__, list(CASES))
    heading("Model", "KL", "EMA", "`--int8`", "Error ratio", "Convolutions", "Multiply-adds", "Casts", "Cost")
    for name in options.only:
        with scratch(options.corpus) as temporary:
            place, source = Path(temporary), (OTHERS if "ultraface" in name else options.corpus) / f"{name}.mnn"
            prepare(options.corpus, place, source, CASES[name])
            theirs = [peer(source, place, CASES[name], method) for method in ("KL", "EMA")]
            result, *cells = ours(source, place)
            ratio = result[0] / min(error for error, _ in theirs)
            row(name, *(shown(*each) for each in (*theirs, result)), f"{ratio:.2f}", *cells)
            if name == "resnet50":
                result, *cells = ours(source, place, "--max-error", 0.02)
                row("with `--max-error 0.02`", "", "", shown(*result), "", *cells)
