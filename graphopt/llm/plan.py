"""What each layer of a language model may become. That takes in a token table that has a file of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphopt.graph.program import Program
from graphopt.llm import token_table
from graphopt.llm.folder import llm_folder_of
from graphopt.mnn.encodings import Writable
from graphopt.mnn.version import Release
from graphopt.quantization.algorithms.gptq import Rounded
from graphopt.quantization.apply import put_weights
from graphopt.quantization.options import QuantizeOptions
from graphopt.quantization.plan import Plan, make_plan
from graphopt.quantization.recipe import read_recipe
from graphopt.quantization.weights.layers import Layer


class WidthPlan(NamedTuple):
    plan: Plan
    may_stay: set[Layer]  # searched layers that have one of the encodings already


def plan_widths(
    program: Program, options: QuantizeOptions, min_runtime: Release | None, widths: Sequence[int | None]
) -> WidthPlan:
    """A layer is searched if the widths give it different encodings. A recipe or `skip` may settle it."""
    plans = [_plan_for(program, options, min_runtime, bits, is_a_search=len(widths) > 1) for bits in widths]
    plan, may_stay = replace(plans[0], options=options, fixed={}, searched={}), set[Layer]()
    for number, layer in enumerate(plan.layers):
        own_plans = plans if layer.role == "convolution" else plans[:1]  # constants, such as RoPE's, are too small
        choices = dict.fromkeys(each.fixed.get(each.layers[number]) for each in own_plans)
        encodings: list[Writable] = [encoding for encoding in choices if encoding]
        if len(choices) > 1:
            plan.searched[layer], plan.layer_notes[layer] = encodings, None
            may_stay |= {layer} if None in choices else set()
        elif encodings:
            plan.fixed[layer] = encodings[0]
    return WidthPlan(plan, may_stay)


def put_results(program: Program, results: Mapping[Layer, Rounded]) -> None:
    in_graph = {layer: version for layer, version in results.items() if layer.place != token_table.PLACE}
    for layer in results.keys() - in_graph.keys():
        token_table.put_separate_table(program.document, results[layer].encoded)
    put_weights(program, in_graph)


def _plan_for(
    program: Program, options: QuantizeOptions, min_runtime: Release | None, bits: int | None, is_a_search: bool
) -> Plan:
    plain = replace(
        options, bits=bits, fp16=False, fp32=False, plain=True, max_error=None, max_size=None, widths=(), int8=False
    )
    if is_a_search and bits == 16 and options.recipe is None:
        plain = replace(plain, block=None, symmetric=False, fp16_scales=False)
    llm = llm_folder_of(program.document)
    is_new = llm is not None and llm.new_files is not None
    # The engine reads only the rows that it needs. So a separate table stays as it is, unless size is at stake.
    is_free = is_new and options.max_size is not None and options.embedding_bits is None
    table = token_table.separate_table(program.document) if is_free or _names_the_table(options) else None
    if table is None:
        return make_plan(program, plain, min_runtime, has_samples=False)
    plain = plain if is_free else replace(plain, embedding_bits="keep")
    plan = make_plan(program, plain, min_runtime, has_samples=False, outside=[table])
    if encoding := plan.fixed.pop(table, None):
        if is_new:
            plan.fixed[table] = token_table.for_its_file(encoding)
        else:
            plan.layer_notes[table] = "a separate token table can be changed only as a checkpoint is converted"
    return plan


def _names_the_table(options: QuantizeOptions) -> bool:
    rules = [] if options.recipe is None else read_recipe(options.recipe)
    return any(token_table.NAME in rule.patterns for rule in rules)
