"""How far each layer moves the outputs, if it alone is quantized."""

from collections.abc import Sequence

from graphopt.graph.program import Program
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.quantizer import Quantizer
from graphopt.quantization.recipe import Setting
from graphopt.quantization.request import Request
from graphopt.quantization.search import Goal
from graphopt.runtime.process import Arrays
from graphopt.storage.stream import Progress


def layer_errors(
    program: Program, options: QuantizeOptions, samples: Sequence[Arrays], progress: Progress | None
) -> dict[str, float]:
    """By layer name. `program` is not changed."""
    setting = Setting(options.bits, options.block or 0, options.symmetric, int8=options.int8)
    request = Request(setting, None, (), None, samples if options.int8 else None, Goal(None, None, external=True))
    return Quantizer(program.copy(), request, progress).errors_alone(samples)
