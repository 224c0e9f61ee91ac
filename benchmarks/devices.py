"""Real models, after each command, on older releases and emulated ARM cores. GRAPHOPT_RUNTIMES names those.

A figure is the worst relative L2 error between what a file gives there and what it gives here in float32.
"""

import os
from pathlib import Path

import numpy as np
from common import OTHERS, arguments, heading, row, sample_of, scratch

import graphopt

# Emulation is a hundred times slower, so pictures and texts are small. Whisper's and DINOv2's are fixed.
_SMALL = {"resnet50": (1, 3, 64, 64), "ppocr": (1, 3, 64, 96), "ultraface": (1, 3, 64, 96)}
_TOO_SLOW_TO_EMULATE = {"whisper_encoder", "dinov2"}
COLUMNS = {
    "3.0.0": ("mnn-3.0.0", "high"),
    "3.5.0": ("mnn-3.5.0", "high"),
    "a76": ("a76", "high"),
    "a76, float16": ("a76", "low"),
}
LOW_MEMORY_COLUMNS = {"a53": ("a53", "high"), "a76, float16": ("a76", "low"), "i8mm": ("i8mm", "high")}


def small_sample(path):
    sample = sample_of(path)
    if shape := next((shape for name, shape in _SMALL.items() if path.name.startswith(name)), None):
        return {name: array[tuple(map(slice, shape))] for name, array in sample.items()}
    return {
        name: array[:, :6] if array.ndim == 2 and array.dtype == np.int32 else array for name, array in sample.items()
    }


def error_there(path, sample, runtime, precision, low_memory=False):
    if not runtime.startswith("mnn") and path.stem in _TOO_SLOW_TO_EMULATE:
        return ""
    python = Path(os.environ["GRAPHOPT_RUNTIMES"], runtime)
    settings = graphopt.Verify(inputs=sample, python=python, precision=precision, low_memory=low_memory, tolerance=1e9)
    try:
        errors = [output.worst_relative_l2 for output in graphopt.verify(path, settings=settings).outputs]
    except graphopt.RunError:
        return "fails"
    return "NaN" if None in errors else f"{max(errors):.1e}"


def written(step, source, folder, min_runtime):
    if step == "convert":
        model = graphopt.from_onnx(source.with_suffix(".onnx"), min_runtime=min_runtime)
    else:
        model = graphopt.load(source)
    model.optimize(min_runtime=min_runtime)
    if step == "4 bits":
        model.quantize(4, plain=True)
    model.save(folder / source.name, external=False)
    return folder / source.name


def compare(sources, folder):
    heading("Model", "File", *COLUMNS, *(f"{name}, low memory" for name in LOW_MEMORY_COLUMNS))
    for source in sources:
        sample = small_sample(source)
        row(source.stem, "original", *(error_there(source, sample, *where) for where in COLUMNS.values()))
        for step in ["convert"] * source.with_suffix(".onnx").exists() + ["optimize", "4 bits"]:
            try:
                cells = [error_there(written(step, source, folder, "3.0.0"), sample, *COLUMNS["3.0.0"])]
            except graphopt.UnsupportedError:
                cells = ["refused"]
            path = written(step, source, folder, None)
            cells += [error_there(path, sample, *where) for name, where in COLUMNS.items() if name != "3.0.0"]
            if step == "4 bits":
                cells += [error_there(path, sample, *where, True) for where in LOW_MEMORY_COLUMNS.values()]
            row("", step, *cells)


if __name__ == "__main__":
    options = arguments(__doc__, ["others", "corpus"])
    with scratch(options.corpus) as temporary:
        for part in options.only:
            paths = sorted((OTHERS if part == "others" else options.corpus).glob("*.mnn"))
            # MNN 3.6.1 cannot run the int8kl model.
            compare([path for path in paths if "int8kl" not in path.name], Path(temporary))
