"""Run the graph passes until none of them finds anything more."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

import numpy as np

from graphopt.analysis.options import FLOAT16_ERROR
from graphopt.errors import OptionError, PassError, UnsupportedError
from graphopt.graph.facts import input_facts
from graphopt.graph.op_graph import Graph, inputs_of, output_of
from graphopt.graph.program import Program, subgraphs_called
from graphopt.mnn.interface import interface_of
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import IfParam, Input, Net, Op, OpType, Usage
from graphopt.passes import portability
from graphopt.passes.framework import naming_the_pass
from graphopt.passes.fuse import activations, affine, convolutions, norms
from graphopt.passes.fuse.paths import layer_of
from graphopt.passes.reports import OptimizeReport
from graphopt.passes.rules import GraphPass
from graphopt.passes.simplify import chains, constants, duplicates, identities, layouts, shapes
from graphopt.quant.rescale import Rescaler
from graphopt.runtime.samples import refuse_unknown_inputs

# Patterns come before the folds that would take their ends away, and reshapes are merged while their computed
# targets still say what they are. Respelling comes last, since it hides what the fusions look for.
PASSES = (
    constants.remove_dead_ops,
    constants.fold_constants,
    shapes.share_shapes,
    identities.remove_identities,
    chains.merge_reshapes,
    chains.merge_reshapes_around_ops,
    chains.merge_permutes,
    chains.merge_conversions,
    shapes.fix_reshape_targets,
    shapes.fix_slice_bounds,
    duplicates.merge_equal_constants,
    duplicates.merge_common_subexpressions,
    activations.fuse_gated_activations,
    activations.fuse_prelu,
    norms.fuse_norms,
    norms.fuse_affine_into_norm,
    convolutions.fuse_affine_into_previous_conv,
    convolutions.fuse_relu_into_conv,
    convolutions.fuse_padding_into_conv,
    convolutions.fuse_affine_into_next_conv,
    convolutions.merge_convolutions,
    affine.merge_affine_ops,
    activations.fuse_residual_into_gate,
    layouts.move_conversions,
    activations.fuse_relu_into_binary,
    portability.make_portable,
)
# Real models settle in under ten. Passes that undo each other never would.
_MAX_ROUNDS = 100


def choose_passes(only: Iterable[str], skip: Iterable[str], extra: Iterable[GraphPass]) -> list[GraphPass]:
    available, only, skip = [*PASSES, *extra], list(only), list(skip)
    names = [step.name for step in available]
    for name in (*only, *skip):
        if name not in names:
            nearest = get_close_matches(name, names, cutoff=0.4)
            raise OptionError(
                f"there is no pass '{name}'; "
                + (f"did you mean {', '.join(nearest)}?" if nearest else "see --list-passes")
            )
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise OptionError(f"two passes are named '{twice[0]}'")
    if norms.fuse_norms.name in only:  # it leaves the norm at whatever rank it had
        only.append(portability.make_portable.name)
    return [step for step in available if (not only or step.name in only) and step.name not in skip]


def optimize(
    program: Program,
    passes: Sequence[GraphPass],
    input_shapes: Mapping[str, Sequence[int]],
    static: bool,
    approximate: bool,
) -> OptimizeReport:
    net = program.document.net
    if net.usage == Usage.INFERENCE_STATIC:
        raise UnsupportedError(
            f"{program.document.name} is a static model, already lowered; optimise the model it came from"
        )
    input_shapes = {name: [operator.index(size) for size in shape] for name, shape in input_shapes.items()}
    refuse_unknown_inputs(input_shapes, interface_of(net).inputs)
    before = _op_counts(net)
    program.commit()
    rescaler = program.helper(Rescaler)
    rescaler.may_round_halves, rescaler.met_inexact_halves = approximate, False
    notes = _fix_inputs(program.graphs[0], input_shapes, static)
    main = program.graphs[0]
    used_inputs = [output_of(op) for op in main.scope.input_ops() if main.is_used(output_of(op))]
    changes: Counter[str] = Counter()
    for graph in program.graphs:
        if not graph.scope.is_rewritable():
            what = "the main graph" if graph.scope.name is None else f"subgraph '{graph.name}'"
            notes.append(f"{what} was left alone: it writes a tensor twice, or is already lowered to regions")
        else:
            changes += _settle(program, graph, passes)
            portability.shield_deconvolutions(graph)
        _tell_branches(program, graph)
    for tensor in used_inputs:
        main.hold_input(tensor)
    program.commit()
    after, approximate_gain = _op_counts(net), 0
    if rescaler.met_inexact_halves and approximate:
        notes.append("float16 weights were scaled and rounded again, so outputs may differ; check with --verify")
        program.expected_error = max(program.expected_error, FLOAT16_ERROR)
    elif rescaler.met_inexact_halves:
        built_in = [step for step in passes if step in PASSES]
        approximate_gain = after.total() - optimize(program.copy(), built_in, input_shapes, static, True).ops_after
    if approximate_gain:
        notes.append(
            f"--approximate would remove {approximate_gain:,} more of the {after.total():,} ops, by rounding float16 "
            "weights a second time; that can move the outputs by several percent"
        )
    return OptimizeReport(
        ops_before=before.total(),
        ops_after=after.total(),
        op_counts_before=dict(before.most_common()),
        op_counts_after=dict(after.most_common()),
        changes={step.name: changes[step.name] for step in passes if changes[step.name]},
        notes=notes,
        approximate_gain=approximate_gain,
    )


def _op_counts(net: Net) -> Counter[str]:
    return Counter(op.type.name for scope in scopes(net) for op in scope.ops)


def _settle(program: Program, graph: Graph, passes: Sequence[GraphPass]) -> Counter[str]:
    changes: Counter[str] = Counter()
    ops, idle = graph.ops_in_order(), 0
    for step in list(passes) * _MAX_ROUNDS:
        with naming_the_pass(step, program), np.errstate(all="ignore"):  # passes look for NaN themselves
            if count := step.edit(graph, ops):
                ops = graph.ops_in_order()  # which also finds a cycle, while we know whom to blame
        changes[step.name] += count
        idle = 0 if count else idle + 1
        if idle == len(passes):
            return changes
    if passes:
        raise PassError(f"{program.document.name}: the pass '{changes.most_common(1)[0][0]}' never stops changing it")
    return changes


def _fix_inputs(graph: Graph, input_shapes: Mapping[str, Sequence[int]], static: bool) -> list[str]:
    scope: Scope = graph.scope
    graph.facts.start_from(input_facts(scope, trust_sizes=static, shapes=input_shapes), scope)
    if input_shapes and (misfit := next((op for op in scope.ops if _cannot_take_its_input(graph, op)), None)):
        given = list(graph.fact(inputs_of(misfit)[0]).fixed_dims or ())
        raise OptionError(f"with this --input-shape, {scope.describe(misfit)} would get {given}, which it cannot take")
    notes = []
    for op in scope.input_ops():
        tensor = output_of(op)
        name = graph.tensor_name(tensor)
        if name in input_shapes and isinstance(op.main, Input):
            op.main.dims = list(input_shapes[name])
        if (static or name in input_shapes) and (dims := graph.fact(tensor).dims):
            sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in dims)
            notes.append(f"'{name}' must now have the shape [{sizes}]")
    return notes


def _cannot_take_its_input(graph: Graph, op: Op) -> bool:
    if not op.inputIndexes or not op.outputIndexes:
        return False
    x, result = graph.fact(op.inputIndexes[0]), graph.fact(op.outputIndexes[0])
    if x.fixed_dims is None:
        return False
    if op.type == OpType.Reshape and result.fixed_dims is not None:
        return math.prod(x.fixed_dims) != math.prod(result.fixed_dims)
    layer = layer_of(graph, op) if op.type == OpType.Convolution else None
    return bool(layer and x.channel_axis and x.fixed_dims[x.channel_axis] != layer.shape[1] * layer.common.group)


def _tell_branches(program: Program, graph: Graph) -> None:
    """A branch that only one If calls knows of its inputs what that If does. A loop's inputs change as it runs."""
    ifs = [op for op in graph if isinstance(op.main, IfParam)]
    calls = (
        Counter(name for other in program.graphs for op in other for name in subgraphs_called(op)) if ifs else Counter()
    )
    for op in ifs:
        assert isinstance(op.main, IfParam)
        passed = {
            name: graph.fact(tensor)
            for alias, tensor in zip(op.main.aliases_inputs or (), inputs_of(op), strict=False)
            for name in alias.data or ()
        }
        for branch in program.graphs[1:]:
            if branch.name in subgraphs_called(op) and calls[branch.name] == 1:
                facts = {}
                for tensor, declared in input_facts(branch.scope).items():
                    fact = passed.get(branch.tensor_name(tensor))
                    if fact and fact.layout is not None and fact.layout == declared.layout:
                        facts[tensor] = fact._replace(value=None)
                branch.facts.start_from(facts)
