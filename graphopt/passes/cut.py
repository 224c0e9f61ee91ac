"""Extract the part of a model that lies between named tensors."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches

from graphopt.errors import OptionError, UnsupportedError
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.program import Program
from graphopt.inference import Fact
from graphopt.inference.facts import input_facts
from graphopt.mnn.records import data_type_of
from graphopt.mnn.scope import Scope, scopes
from graphopt.mnn.tables import Input, Op, OpType, Usage
from graphopt.passes.reports import CutReport
from graphopt.text import some_names

Probe = Callable[[list[str]], dict[str, Fact]]
"""Finds out about tensors by running the model."""


def cut(
    program: Program, inputs: Sequence[str], outputs: Sequence[str], rename: Mapping[str, str], probe: Probe
) -> CutReport:
    net = program.document.net
    if net.usage == Usage.INFERENCE_STATIC or not Scope(net).is_rewritable():
        raise UnsupportedError(f"{program.name} cannot be cut, because it is static or writes a tensor twice")
    ops_before = sum(len(scope.ops) for scope in scopes(net))
    with program.rewriting() as (graph, *_):
        notes = _cut(graph, inputs, outputs, rename, probe)
        net.outputName = [y.name for y in graph.results]
    program.drop_uncalled_subgraphs()
    program.document.companions = None  # a part of a language model is not one
    input_names = [graph.output(op).name for op in graph.scope.input_ops()]
    return CutReport(ops_before, sum(len(scope.ops) for scope in scopes(net)), input_names, list(net.outputName), notes)


def _is_input(x: Tensor) -> bool:
    return x.producer is not None and x.producer.type == OpType.Input


def _cut(
    graph: Graph, inputs: Sequence[str], outputs: Sequence[str], rename: Mapping[str, str], probe: Probe
) -> list[str]:
    """Everything is checked before anything is changed. Returns notes."""
    tensors = {x.name: x for op in graph for x in graph.outputs(op)}
    _refuse_op_names(graph, {*inputs, *outputs} - tensors.keys())
    starts = dict.fromkeys(_find(name, tensors) for name in inputs)
    ends = [_find(name, tensors) for name in dict.fromkeys(outputs)] or graph.results
    reached = {*ends, *(x for op in graph.needed_for(ends, given=starts) for x in graph.inputs(op))}
    for x in starts:
        if x not in reached:
            raise OptionError(f"no output depends on '{x.name}', once the other inputs are given")
    for y in ends:
        if y in starts or _is_input(y):
            raise OptionError(f"'{y.name}' cannot be both an input and an output")
    graph.facts.start_from(input_facts(graph.scope, trust_sizes=True))
    inner = [x for x in starts if not _is_input(x)]
    if int8 := next((x for x in (*inner, *ends) if x.dtype == "int8"), None):
        raise UnsupportedError(
            f"'{int8.name}' is int8, which MNN stores differently on each processor; cut at a float tensor"
        )
    declarations = _declarations(inner, probe)
    _refuse_bad_renames(rename, {name: x for name, x in tensors.items() if x in reached})

    still_needed = [name for name, x in tensors.items() if inner and x in reached and _is_input(x) and x not in starts]
    first = next(iter(graph))
    for x, main in zip(inner, declarations, strict=True):
        name = x.name
        graph.rename(x, graph.name_after(x))  # its producer may still be needed, for another output
        (tensors[name],) = graph.insert(Op(type=OpType.Input, main=main), [], [name], near=first)
        graph.redirect(x, tensors[name])
    graph.keep_only(ends)
    for name, new_name in rename.items():
        graph.rename(tensors[name], new_name)
    for op in graph:
        op.name = rename.get(op.name or "", op.name)
    why = "because the outputs depend on it by a path that the cut does not cross"
    return [f"'{name}' is still an input, {why}" for name in still_needed]


def _refuse_op_names(graph: Graph, names: set[str]) -> None:
    """`inspect` and the reports name ops, so users will try those names."""
    for op in graph:
        if op.name in names and op.outputs:
            raise OptionError(f"'{op.name}' is an op; its output is the tensor '{graph.output(op).name}'")


def _find(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    if name not in tensors:
        containing = sorted((other for other in tensors if name.lower() in other.lower()), key=len)[:3]
        nearest = dict.fromkeys([*get_close_matches(name, tensors, cutoff=0.5), *containing])
        names = some_names(nearest or get_close_matches(name, tensors, cutoff=0), limit=6)
        raise OptionError(f"there is no tensor '{name}'; the nearest names are {names}")
    return tensors[name]


def _declarations(tensors: list[Tensor], probe: Probe) -> list[Input]:
    facts = {x.name: x.fact for x in tensors}
    if unknown := [x.name for x in tensors if None in (x.shape, x.dtype, x.layout)]:
        facts |= probe(unknown)
    tables = []
    for name, fact in facts.items():
        if fact.dtype not in ("float32", "int32", "uint8") or fact.layout is None:
            raise UnsupportedError(f"'{name}' holds {fact.dtype}, which an input cannot hold; cut at another tensor")
        dims = [size if isinstance(size, int) else -1 for size in fact.dims or ()]
        tables.append(Input(dims=dims or None, dtype=data_type_of(fact.dtype), dformat=fact.layout))
    return tables


def _refuse_bad_renames(rename: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    taken = tensors.keys() - rename.keys()
    for name, new_name in rename.items():
        _find(name, tensors)
        if not new_name or new_name in taken:
            raise OptionError(
                f"cannot rename '{name}' to '{new_name}': that name is {'taken' if new_name else 'empty'}"
            )
        taken.add(new_name)
