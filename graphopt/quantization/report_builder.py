"""Say what became of each layer."""

from collections import Counter
from collections.abc import Collection

from graphopt.mnn.encodings import BitPacked
from graphopt.quantization.plan import Plan
from graphopt.quantization.recipe import Setting, write_recipe
from graphopt.quantization.reports import QuantizedLayer, QuantizeReport, UntouchedLayer
from graphopt.quantization.rounding import Rounding
from graphopt.quantization.weights.encoding_choice import block_of
from graphopt.quantization.weights.layers import Layer


def report_on(plan: Plan, rounding: Rounding, notes: list[str], in_int8: Collection[Layer] = ()) -> QuantizeReport:
    results, layer_notes = plan.with_tied(rounding.results), plan.layer_notes | rounding.layer_notes
    changed, untouched, settings = [], list(plan.untouched), {}
    for layer in plan.layers:
        note = layer_notes.get(layer)
        if layer not in results:
            reason = note or "its embedding table was left alone"
            untouched.append(UntouchedLayer(layer.name, layer.kind, layer.encoding.name, layer.nbytes, reason))
            settings[layer.name] = Setting()
            continue
        encoded, bias_change = results[layer].encoded, results[layer].bias_change
        encoding, block = encoded.encoding, block_of(layer, encoded.encoding)
        changed.append(
            QuantizedLayer(
                name=layer.name,
                kind=layer.kind,
                shape=list(layer.shape),
                encoding_before=layer.encoding.name,
                encoding_after=encoding.name,
                bytes_before=layer.nbytes,
                bytes_after=encoded.nbytes,
                block=block,
                calibrated=bias_change is not None,
                error=encoded.error,
                note=note,
                computes_in_int8=layer in in_int8,
            )
        )
        follows = layer.tied_to is not None and results.get(layer.tied_to) is results[layer]
        whole_row = layer.shape[1] if layer.is_decoded_by_ops or follows else 0
        settings[layer.name] = (
            Setting(encoding.bits, block or whole_row, encoding.symmetric, encoding.half_scales, layer in in_int8)
            if isinstance(encoding, BitPacked)
            else Setting(encoding.bits)
        )
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for entry in changed:
        before[entry.encoding_before] += entry.bytes_before
        after[entry.encoding_after] += entry.bytes_after
    for other in untouched:
        before[other.encoding] += other.bytes
        after[other.encoding] += other.bytes
    totals = dict(before.most_common()), dict(after.most_common())
    return QuantizeReport(*totals, changed, untouched, None, 0, write_recipe(settings), [*plan.notes, *notes])
