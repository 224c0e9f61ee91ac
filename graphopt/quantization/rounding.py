"""Stage 3: round each layer's weights to each encoding that is planned for it. The model is not changed yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphopt.errors import UnsupportedError
from graphopt.graph.program import Program
from graphopt.mnn.encodings import BitPacked, Writable
from graphopt.quantization.algorithms.gptq import Compensation, Rounded
from graphopt.quantization.algorithms.nearest import Infinite, OutOfRange, encode
from graphopt.quantization.calibration import Compensations
from graphopt.quantization.plan import Plan
from graphopt.quantization.weights.layers import Layer
from graphopt.storage.stream import Progress


@dataclass
class Rounding:
    results: dict[Layer, Rounded] = field(default_factory=dict)  # of the layers whose encoding is settled
    candidates: dict[Layer, list[Rounded]] = field(default_factory=dict)  # for the search to choose from
    layer_notes: dict[Layer, str | None] = field(default_factory=dict)  # why one did not get what was planned


def round_layers(plan: Plan, compensations: Compensations | None, progress: Progress) -> Rounding:
    """Without calibration, each weight takes the nearest value."""
    encodings, may_clip = plan.encodings, compensations is not None
    done, total = 0, sum(layer.values.size for layer in encodings)
    versions = {}
    for layer, compensation in compensations or ((layer, None) for layer in encodings):
        versions[layer] = _round(plan.program, layer, encodings[layer], compensation, may_clip)
        done += layer.values.size
        progress("Quantizing", done, total)

    rounding = Rounding()
    for layer, encoding in plan.fixed.items():
        (result,) = versions[layer]
        if isinstance(result, OutOfRange):  # scales fall back to float32; weights stay as they are
            rounding.layer_notes[layer] = str(result)
            if isinstance(encoding, BitPacked) and encoding.half_scales:
                result = _nearest(plan.program, layer, replace(encoding, half_scales=False), may_clip=False)
        if isinstance(result, Rounded):
            rounding.results[layer] = result
    for layer in plan.searched:
        if usable := [version for version in versions[layer] if isinstance(version, Rounded)]:
            rounding.candidates[layer] = usable
        else:
            rounding.layer_notes[layer] = str(versions[layer][0])
    return rounding


def rounded_plainly(program: Program, results: Mapping[Layer, Rounded]) -> dict[Layer, Rounded]:
    """The same encodings, with each weight at its nearest value."""
    plain = {layer: _nearest(program, layer, own.encoded.encoding, may_clip=False) for layer, own in results.items()}
    return {layer: own if isinstance(own, Rounded) else results[layer] for layer, own in plain.items()}


def _round(
    program: Program, layer: Layer, encodings: Sequence[Writable], compensation: Compensation | None, may_clip: bool
) -> list[Rounded | OutOfRange]:
    results: dict[Writable, Rounded | OutOfRange] = {}
    if compensation:
        integers = [encoding for encoding in encodings if isinstance(encoding, BitPacked)]
        try:
            results |= zip(integers, compensation.round(layer.values, layer.rows, integers, program.spill), strict=True)
        except UnsupportedError:
            may_clip = False  # `_nearest` meets the same weights, and says what is wrong with them
    for encoding in encodings:
        if encoding not in results:
            # An embedding table's rare rows count as much as its common ones, so at 8 bits none is clipped.
            results[encoding] = _nearest(program, layer, encoding, may_clip and encoding.bits < 8)
    return [_unless_plain_is_better(program, layer, results[encoding]) for encoding in encodings]


def _unless_plain_is_better(program: Program, layer: Layer, result: Rounded | OutOfRange) -> Rounded | OutOfRange:
    """Calibration is kept only where it holds up on inputs that took no part in it."""
    if isinstance(result, OutOfRange) or not (errors := result.held_out) or errors.calibrated <= errors.nearest:
        return result
    plain = _nearest(program, layer, result.encoded.encoding, may_clip=False)
    return plain._replace(held_out=errors._replace(calibrated=errors.nearest)) if isinstance(plain, Rounded) else result


def _nearest(program: Program, layer: Layer, encoding: Writable, may_clip: bool) -> Rounded | OutOfRange:
    try:
        encoded = encode(layer.values, layer.rows, encoding, program.spill, may_clip=may_clip)
    except OutOfRange as error:
        return error
    except UnsupportedError as error:
        if isinstance(error, Infinite) and layer.role != "convolution":  # as an attention mask is
            return OutOfRange(str(error))
        raise UnsupportedError(f"{program.name}: cannot quantize '{layer.name}': {error}") from error
    return Rounded(encoded, None, encoded.error**2)
