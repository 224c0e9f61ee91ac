"""Run the graph passes until none of them finds anything more."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from graphopt.errors import GraphoptError, OptionError, PassError, Refusal, UnsupportedError, option
from graphopt.graph.op_graph import Graph
from graphopt.graph.program import Program
from graphopt.inference.base import Call, CannotTell
from graphopt.inference.control import body_facts, branch_inputs
from graphopt.inference.facts import input_facts
from graphopt.mnn.encodings import FLOAT16
from graphopt.mnn.interface import interface_of
from graphopt.mnn.rescale import were_rounded_again
from graphopt.mnn.scope import scopes, subgraphs_called
from graphopt.mnn.tables import IfParam, Input, Net, Op, OpType, Usage, WhileParam
from graphopt.mnn.weights import Weights
from graphopt.passes.fuse import activations, affine, convolutions, norms
from graphopt.passes.fuse.paths import weights_of
from graphopt.passes.legalize import attention, barriers, gelu, leaky, variants
from graphopt.passes.reports import OptimizeReport
from graphopt.passes.rules import GraphPass
from graphopt.passes.simplify import chains, constants, duplicates, identities, layouts, means, shapes
from graphopt.runtime.input_arrays import refuse_unknown_inputs

# Patterns come before the folds that would take their ends away, and reshapes are merged while their computed
# targets still say what they are. Legalizing comes last, since it hides what the fusions look for.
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
    means.speed_up_means,
    layouts.move_conversions,
    activations.fuse_relu_into_binary,
    gelu.speed_up_gelu,
    variants.make_portable,
    attention.raise_attention_rank,
)
# Reshapes and conversions cancel around GELU while it is one op, and factors pass a product until it is reshaped.
_LAST = gelu.speed_up_gelu, attention.raise_attention_rank
# Real models settle in under ten. Passes that undo each other never would.
_MAX_ITERATIONS = 100


def choose_passes(only: Iterable[str], skip: Iterable[str], extra: Iterable[GraphPass]) -> list[GraphPass]:
    available, only, skip = [*PASSES, *extra], list(only), list(skip)
    names = [step.name for step in available]
    for name in (*only, *skip):
        if name not in names:
            from difflib import get_close_matches  # only for this error, to keep start-up short

            nearest = ", ".join(get_close_matches(name, names, cutoff=0.4))
            hint = f"did you mean {nearest}?" if nearest else "`graphopt optimize --list-passes` prints them"
            raise OptionError(f"there is no pass '{name}'; {hint}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise OptionError(f"two passes are named '{twice[0]}'")
    if norms.fuse_norms.name in only:  # it leaves the norm at whatever rank it had
        only.append(variants.make_portable.name)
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
        raise UnsupportedError(f"{program.name} is a static model, so optimize the one that it was made from")
    input_shapes = {name: [operator.index(size) for size in shape] for name, shape in input_shapes.items()}
    if input_shapes:
        refuse_unknown_inputs(input_shapes, interface_of(net).inputs)
    before, changes = op_counts(net), Counter[str]()
    program.approximate = approximate
    if any(step not in (*PASSES, leaky.give_each_channel_a_slope) for step in passes):
        program.use_networkx()
    with program.rewriting() as graphs:
        main, by_name = graphs[0], {graph.scope.name: graph for graph in graphs}
        notes = _fix_inputs(main, input_shapes, static)
        used_inputs = [x for x in map(main.output, main.scope.input_ops()) if x.is_used]
        for graph in graphs:
            if graph.scope.is_rewritable():
                changes += _settle(graph, passes)
            else:
                what = "the main graph" if graph is main else f"subgraph '{graph.name}'"
                notes.append(
                    f"{what} was left alone, because it writes a tensor twice or is already lowered to Raster regions"
                )
            _tell_branches(graph, by_name)
        for x in used_inputs:
            constants.hold_input(x)
    after, approximate_gain = op_counts(net), 0
    all_weights = (Weights.of(op) for scope in scopes(net) for op in scope.ops)
    halves = [weights for weights in all_weights if weights and weights.encoding == FLOAT16]
    is_lossy = approximate and any(map(were_rounded_again, halves))
    may_differ = f"so the outputs may differ; check them with {option('verify', True)}"
    if is_lossy:
        notes.append(f"float16 weights were scaled and rounded again, {may_differ}")
    elif halves and not approximate:
        built_in = [step for step in passes if step in PASSES]
        approximate_gain = after.total() - optimize(program.copy(), built_in, input_shapes, static, True).ops_after
    if approximate and changes[gelu.speed_up_gelu.name]:
        is_lossy = True
        notes.append(f"GELU now uses its tanh approximation, {may_differ}")
    if approximate_gain:
        notes.append(
            f"{option('approximate', True)} would remove {approximate_gain:,} more of the {after.total():,} ops, by "
            "rounding float16 weights a second time; that can move the outputs by several percent"
        )
    return OptimizeReport(
        ops_before=before.total(),
        ops_after=after.total(),
        op_counts_before=dict(before.most_common()),
        op_counts_after=dict(after.most_common()),
        changes={step.name: changes[step.name] for step in passes if changes[step.name]},
        notes=notes,
        approximate_gain=approximate_gain,
        lossy=is_lossy,
    )


def prepare_for_int8(program: Program) -> None:
    """No pass can touch an int8 region, so they all run first. Layers stay apart, to be chosen by their names."""
    passes = [step for step in PASSES if step is not convolutions.merge_convolutions]
    optimize(program, [*passes, leaky.give_each_channel_a_slope], {}, False, False)


def edited_copy(program: Program, step: GraphPass, may_change: Callable[[Op], bool]) -> Program | None:
    """A copy after one pass, if that changes it. `may_change` spares most models the building of their graphs."""
    if not any(may_change(op) for scope in scopes(program.document.net) for op in scope.ops):
        return None
    with (copy := program.copy()).rewriting() as graphs:
        _fix_inputs(graphs[0], {}, static=False)
        changes = sum(step.run(graph, graph.ops_in_order()) for graph in graphs if graph.scope.is_rewritable())
    return copy if changes else None


def op_counts(net: Net) -> Counter[str]:
    return Counter(op.type.name for scope in scopes(net) for op in scope.ops)


def _settle(graph: Graph, passes: Sequence[GraphPass]) -> Counter[str]:
    changes = _repeat_until_idle(graph, [step for step in passes if step not in _LAST])
    if late := _repeat_until_idle(graph, [step for step in passes if step in _LAST]):
        changes += late + _repeat_until_idle(graph, passes)
    # A fusion barrier that was removed, only to be put back now, is no change.
    ops = graph.ops_in_order()
    changes -= Counter({identities.remove_identities.name: barriers.separate_copies.run(graph, ops)})
    barriers.separate_deconvolutions.run(graph, ops)
    return changes


def _repeat_until_idle(graph: Graph, passes: Sequence[GraphPass]) -> Counter[str]:
    changes: Counter[str] = Counter()
    ops, idle = graph.ops_in_order(), 0
    for step in list(passes) * _MAX_ITERATIONS:
        try:
            with np.errstate(all="ignore"):  # passes look for NaN themselves
                if count := step.run(graph, ops):
                    ops = graph.ops_in_order()  # which also finds a cycle, while we know whom to blame
        except Exception as error:
            if isinstance(error, GraphoptError) and not isinstance(error, PassError | OptionError | Refusal):
                raise
            cause = error if isinstance(error, GraphoptError) else repr(error)
            raise PassError(f"{graph.program.name}: the pass '{step.name}' failed: {cause}") from error
        changes[step.name] += count
        idle = 0 if count else idle + 1
        if idle == len(passes):
            break
    if idle < len(passes):
        raise PassError(f"{graph.program.name}: the pass '{changes.most_common(1)[0][0]}' never stops changing it")
    return +changes


def _fix_inputs(graph: Graph, input_shapes: Mapping[str, Sequence[int]], static: bool) -> list[str]:
    scope = graph.scope
    graph.facts.start_from(input_facts(scope, trust_sizes=static, shapes=input_shapes), scope)
    if input_shapes and (misfit := next((op for op in scope.ops if _cannot_take_its_input(graph, op)), None)):
        given = graph.input(misfit).fixed_dims()
        raise OptionError(
            f"{option('input_shapes')} does not fit the model: {scope.describe(misfit)} cannot take the shape {given}"
        )
    notes = []
    for op in scope.input_ops():
        x = graph.output(op)
        if x.name in input_shapes and isinstance(op.main, Input):
            op.main.dims = list(input_shapes[x.name])
        if (static or x.name in input_shapes) and x.shape:
            sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in x.shape)
            notes.append(f"'{x.name}' must now have the shape [{sizes}]")
    return notes


def _cannot_take_its_input(graph: Graph, op: Op) -> bool:
    if not op.inputs or not op.outputs or (x := graph.input(op)).size is None:
        return False
    if op.type == OpType.Reshape:
        return graph.output(op).size not in (None, x.size)
    weights = weights_of(graph, op) if op.type == OpType.Convolution else None
    return weights is not None and x.fact.channels not in (None, weights.shape[1] * weights.common.group)


def _tell_branches(graph: Graph, graphs: Mapping[str | None, Graph]) -> None:
    """A branch that only one If calls knows of its inputs what that If does. A loop's body knows what always holds."""
    for op in graph:
        if isinstance(op.main, WhileParam):
            with suppress(CannotTell, IndexError, ValueError):
                inputs, _ = body_facts(Call(op, [x.fact for x in graph.inputs(op)], graph.facts.context))
                graphs[op.main.body_graph].facts.start_from(inputs)
        if isinstance(op.main, IfParam):
            for name in graph.facts.context.branches.keys() & subgraphs_called(op):
                branch = graphs[name]
                branch.facts.start_from(branch_inputs(op.main, [x.fact for x in graph.inputs(op)], branch.scope))
