"""The commands that act on a profile."""

import heapq
import shlex
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from graphopt.analysis.profile.report import LayerProfile, ProfileReport

WORST_SHOWN = 5


def worst(report: ProfileReport, figure: Callable[[LayerProfile], float | None]) -> list[LayerProfile]:
    return heapq.nlargest(WORST_SHOWN, filter(figure, report.layers), lambda layer: figure(layer) or 0)


def overflow_warning(report: ProfileReport) -> str | None:
    names = [layer.name for layer in report.layers if layer.overflows]
    if not names:
        return None
    if len(names) == 1:
        return f"1 layer overflows float16 on these samples: '{names[0]}'."
    return f"{len(names):,} layers overflow float16 on these samples. The first is '{names[0]}'."


def sample_arguments(path: object, options: Mapping[str, Any]) -> str:
    """What follows --calibration or --inputs in a command, to give it the samples that `profile` had."""

    def text(value: Any) -> str:
        return str(value) if isinstance(value, str | Real) else ",".join(map(str, value))

    words = [path if isinstance(path, str) else "SAMPLES", *["--bgr"] * bool(options.get("bgr"))]
    words += [f"--{name}={text(options[name])}" for name in ("mean", "std", "fit") if options.get(name) is not None]
    words += [f"--input-shape={name}={text(dims)}" for name, dims in options.get("input_shapes", {}).items()]
    return shlex.join(words)


def commands(report: ProfileReport, samples: str) -> list[tuple[str, str]]:
    """Each with what it is for. `samples` are the words that name them, after the flag."""
    model, found = shlex.quote(report.model), []
    if report.fp16_safe_helps:
        command = f"graphopt optimize {model} -o safe.mnn --fp16-safe --calibration {samples}"
        found.append(("To keep its values within float16", command))
    if blamed := worst(report, lambda layer: layer.output_error):
        flags = f"--int8 --calibration {samples}" if report.quantization == "--int8" else report.quantization
        flags = f"{flags} --metric {report.metric}" if report.metric in ("cosine", "top1") else flags
        # Some layer must be left to quantize.
        count = min(len(blamed), sum(layer.output_error is not None for layer in report.layers) // 2)
        skips = "".join(f" --skip {shlex.quote(layer.name)}" for layer in blamed[:count])
        found.append(("To quantize all but the worst layers", f"graphopt quantize {model} -o small.mnn {flags}{skips}"))
    return found or [
        ("To see what each layer loses at 8 bits", f"graphopt profile {model} --bits 8 --inputs {samples}")
    ]
