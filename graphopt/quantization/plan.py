"""Stage 1: decide what each layer will become, from the options and the recipe. Nothing is run or encoded here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphopt.compat.releases import HALF_SCALES, ZERO_POINTS, refuse_newer_variants
from graphopt.errors import OptionError, UnsupportedError, option
from graphopt.graph.program import Program
from graphopt.mnn.encodings import BitPacked, ForInt8, Writable
from graphopt.mnn.scope import scopes
from graphopt.mnn.tables import Usage
from graphopt.mnn.version import NEWEST, Release
from graphopt.passes.optimize import prepare_for_int8
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.int8.regions import obstacles_in
from graphopt.quantization.options import PORTABLE_BIT_WIDTHS, QuantizeOptions
from graphopt.quantization.recipe import RecipeRule, Setting, assign, read_recipe
from graphopt.quantization.reports import UntouchedLayer
from graphopt.quantization.weights.encoding_choice import choose
from graphopt.quantization.weights.layers import Layer, find_layers, layers_by_tensor, twins_among

_IN_FLOAT = "it computes in float: "


@dataclass
class Plan:
    """A layer that is not in `fixed`, `searched` or `tied` is left alone."""

    options: QuantizeOptions
    program: Program  # for int8, an optimized copy: the graph changes before we know that all will go well
    min_runtime: Release | None  # if one was asked for
    layers: list[Layer]
    untouched: list[UntouchedLayer]  # weights that can have no other encoding
    fixed: dict[Layer, Writable] = field(default_factory=dict)
    searched: dict[Layer, list[Writable]] = field(default_factory=dict)  # with the encodings to choose from
    tied: dict[Layer, Layer] = field(default_factory=dict)  # each takes the weights of a table, or of its twin
    int8: list[Layer] = field(default_factory=list)  # the fixed layers that may compute in int8
    equalizable: list[Layer] = field(default_factory=list)  # those whose weights int8 may rescale
    layer_notes: dict[Layer, str | None] = field(default_factory=dict)  # why one does not get what was asked for
    notes: list[str] = field(default_factory=list)

    @property
    def encodings(self) -> dict[Layer, list[Writable]]:
        """All that must be rounded."""
        return {layer: [encoding] for layer, encoding in self.fixed.items()} | self.searched

    @property
    def narrowest(self) -> int:
        """The fewest bits that any layer may get."""
        return min((encoding.bits for own in self.encodings.values() for encoding in own), default=32)

    @property
    def oldest_release(self) -> Release:
        return self.min_runtime or self.program.min_runtime

    def with_tied(self, results: Mapping[Layer, Rounded]) -> dict[Layer, Rounded]:
        return {**results, **{layer: results[table] for layer, table in self.tied.items() if table in results}}


def make_plan(
    program: Program,
    options: QuantizeOptions,
    min_runtime: Release | None,
    *,
    has_samples: bool,
    outside: Sequence[Layer] = (),
) -> Plan:
    """`outside` are layers that no graph holds."""
    options.refuse_incomplete(has_samples)
    if program.document.net.usage == Usage.INFERENCE_STATIC:
        raise UnsupportedError(f"{program.name} is a static model; quantize the model it came from")
    program.tables_may_change()
    recipe = [] if options.recipe is None else read_recipe(options.recipe)
    uses_int8 = options.int8 or any(rule.changes.get("int8") for rule in recipe)
    prepared = _prepared_for_int8(program, options, min_runtime, has_samples) if uses_int8 else program
    plan = Plan(options, prepared, min_runtime, *find_layers(prepared))
    plan.layers += outside
    rules = _rules_by_name(plan, recipe, program) if recipe or options.skip else {}
    obstacle = obstacles_in(prepared.graphs[0]) if uses_int8 else None
    # Embedding tables go first, since an output layer may be tied to one.
    for layer in sorted(plan.layers, key=lambda layer: layer.role != "embedding"):
        _add_layer(plan, layer, rules.get(layer.name), obstacle(layer.op) if obstacle else None)
    if not (options.plain or uses_int8):
        _tie_twins(plan)

    if min_runtime:
        changing = {layer.op for layer in (*plan.encodings, *plan.tied)}
        hint = "; `graphopt optimize --min-runtime` may be able to replace it"
        refuse_newer_variants(prepared.document, min_runtime, {None, *changing}, hint)
    if options.int8 and not plan.int8:
        reasons = [*filter(None, plan.layer_notes.values()), *(layer.reason for layer in plan.untouched)]
        why = f". The reason for the first layer: {reasons[0].removeprefix(_IN_FLOAT)}" if reasons else ""
        raise UnsupportedError(f"{program.name} has no layer that can be made to compute in int8{why}")
    if options.bit_width == 16:
        plan.notes.append(
            "float16 weights do not make the arithmetic float16. The runtime's precision setting chooses that, "
            "and `graphopt verify --precision low` tries it"
        )
    return plan


def _prepared_for_int8(
    program: Program, options: QuantizeOptions, min_runtime: Release | None, has_samples: bool
) -> Program:
    if not has_samples:
        raise OptionError(f"{options.recipe} makes layers compute in int8, which needs {option('calibration')}")
    if (release := min_runtime or program.min_runtime) < ZERO_POINTS.first:
        raise OptionError(f"{option('int8')} needs MNN {ZERO_POINTS.first}, but {option('min_runtime')} is {release}")
    if options.has_target and not options.int8:
        raise OptionError(f"{options.recipe} makes layers compute in int8, so a search needs {option('int8')} too")
    prepare_for_int8(copy := program.copy())
    return copy


def _rules_by_name(plan: Plan, recipe: list[RecipeRule], given: Program) -> dict[str, RecipeRule]:
    """`skip` comes before the recipe. Both use the names in `given`, some of which the passes may have removed."""
    names, others = [layer.name for layer in plan.layers], [layer.name for layer in plan.untouched]
    before = {} if given is plan.program else layers_by_tensor(given, find_layers(given)[0])
    by_tensor = {tensor: writers for tensor, writers in before.items() if writers.issubset(names)}
    by_tensor |= layers_by_tensor(plan.program, (layer for layer in plan.layers if layer.op.outputs))
    # `profile` lists every op, and `verify` may blame any tensor, so it is no error to skip one that has no weights.
    weightless = {
        name for scope in scopes(given.document.net) for name in (*map(scope.op_name, scope.ops), *scope.tensor_names)
    }.difference(names, others, by_tensor)
    rules = assign(recipe, names, others, by_tensor)
    for pattern in plan.options.skip:
        if pattern in weightless:
            plan.notes.append(f"{option('skip')} names '{pattern}', which has no weights to quantize")
        else:
            skip = RecipeRule(option("skip"), [pattern], {"bits": None, "int8": False})
            rules |= assign([skip], names, others, by_tensor)
    return rules


def _add_layer(plan: Plan, layer: Layer, rule: RecipeRule | None, int8_obstacle: str | None) -> None:
    setting = _setting_of(plan, layer, rule)
    bits_rule = rule if rule and "bits" in rule.changes else None
    if (table := layer.tied_to) and _stays_tied(plan, table, setting if bits_rule else None):
        plan.tied[layer], plan.layer_notes[layer] = table, f"it shares the weights of '{table.name}'"
        return
    if setting.bits and layer.role == "convolution" and not (table or layer.is_a_table):
        plan.equalizable.append(layer)
    wants_int8 = setting.int8 and layer.role == "convolution"
    if wants_int8 and not (int8_obstacle or layer.is_a_table):
        plan.int8.append(layer)
        plan.fixed[layer] = ForInt8.with_rows_of(layer.row_length)
    elif not bits_rule and (encodings := _choices(plan, layer, setting)):
        plan.searched[layer] = encodings
        plan.layer_notes[layer] = choose(layer, setting, plan.oldest_release).note
    else:
        note = _fix_encoding(plan, layer, setting, bits_rule)
        plan.layer_notes[layer] = _IN_FLOAT + int8_obstacle if wants_int8 and int8_obstacle else note


def _tie_twins(plan: Plan) -> None:
    """Equal weights are stored once. Calibrating them apart, or widening only one, would undo that."""
    encodings = plan.encodings
    for first, *others in twins_among(encodings):
        for layer in others:
            if encodings[layer] == encodings[first] and layer.place.graph == first.place.graph:
                plan.fixed.pop(layer, None)
                plan.searched.pop(layer, None)
                plan.tied[layer], plan.layer_notes[layer] = first, f"it shares the weights of '{first.name}'"


def _setting_of(plan: Plan, layer: Layer, rule: RecipeRule | None) -> Setting:
    """What the options ask of the layer, with its rule on top."""
    options, changes = plan.options, rule.changes if rule else {}
    allows_half_scales = (plan.min_runtime or NEWEST) >= HALF_SCALES.first
    has_half_scales = isinstance(layer.encoding, BitPacked) and layer.encoding.half_scales
    keeps_half_scales = has_half_scales and allows_half_scales and plan.program.document.companions is not None
    half_scales = options.fp16_scales or keeps_half_scales
    block = (options.block or 0) if options.plain else options.block
    setting = Setting(_default_bits(options, layer), block, options.symmetric, half_scales, options.int8)
    setting = setting._replace(**changes)
    if setting.fp16_scales and not allows_half_scales:
        who = f"`fp16_scales` in {rule.label}" if rule and "fp16_scales" in changes else option("fp16_scales")
        raise OptionError(f"{who} needs MNN {HALF_SCALES.first}, but {option('min_runtime')} is {plan.min_runtime}")
    return setting


def _default_bits(options: QuantizeOptions, layer: Layer) -> int | None:
    if options.embedding_bits is not None and layer.is_a_table:
        return None if options.embedding_bits == "keep" else options.embedding_bits
    if options.int8 or (options.has_target and layer.role == "constant"):  # for which `choose` then says why it cannot
        return 8
    return max(8, options.bit_width) if options.bit_width and layer.role == "embedding" else options.bit_width


def _stays_tied(plan: Plan, table: Layer, by_rule: Setting | None) -> bool:
    """An output layer follows its embedding table, unless that is left alone or a rule asks for another encoding."""
    if by_rule is None:
        return table in plan.fixed or table in plan.searched
    return table in plan.fixed and choose(table, by_rule, plan.oldest_release).encoding == plan.fixed[table]


def _choices(plan: Plan, layer: Layer, setting: Setting) -> list[Writable]:
    """What a search may give the layer, from the narrowest. Nothing, if the layer is not for a search to decide."""
    options = plan.options
    bits_are_given = options.int8 or (options.embedding_bits is not None and layer.is_a_table)
    if not options.searches or bits_are_given or layer.role == "constant":
        return []
    widths = sorted(options.widths or PORTABLE_BIT_WIDTHS)
    if setting.bits:  # a layer starts there, and may only be widened
        if choose(layer, setting, plan.oldest_release).encoding == layer.encoding:
            return []
        widths = [setting.bits, *(bits for bits in widths if bits > setting.bits)]
    encodings = (choose(layer, setting._replace(bits=bits), plan.oldest_release).encoding for bits in widths)
    by_bits = {encoding.bits: encoding for encoding in reversed(list(filter(None, encodings)))}
    return list(reversed(by_bits.values()))


def _fix_encoding(plan: Plan, layer: Layer, setting: Setting, bits_rule: RecipeRule | None) -> str | None:
    """Returns the layer's note."""
    if setting.bits is None:
        return f"{bits_rule.label} says so" if bits_rule else "no option or rule asks for it"
    encoding, note = choose(layer, setting, plan.oldest_release)
    if encoding == layer.encoding:
        return note or "it has that encoding already"
    if encoding is not None:
        plan.fixed[layer] = encoding
    return note
