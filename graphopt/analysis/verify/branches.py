"""Find the branches of Ifs that no sample takes. A comparison says nothing about those."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from graphopt.errors import RunError, file_errors, option
from graphopt.mnn import tables as t
from graphopt.mnn.model_file import read_net
from graphopt.mnn.scope import Scope, scopes
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.storage.payload import Payload
from graphopt.storage.scratch import scratch_folder
from graphopt.storage.source import SourceFile
from graphopt.storage.stream import write_payloads
from graphopt.text import some
from graphopt.wire.flatbuf.writer import encode

_MOST_WATCHED = 1000  # branches that share subgraphs can unfold to any number


class _Flag(NamedTuple):
    """A tensor that is 1 if a branch ran, and otherwise 0."""

    branch: str  # in words
    around: str | None  # the branch that its If is in
    tensor: int


class _Watcher:
    """Gives each If of a model more outputs: a flag for each branch in it, at any depth."""

    def __init__(self, net: t.Net) -> None:
        self._scopes = {scope.name: scope for scope in scopes(net)}
        self._flags: dict[str | None, list[_Flag]] = {}
        self.unwatched = sum(isinstance(op.main, t.IfParam) for scope in scopes(net) for op in scope.ops)

    def flags_in(self, scope: Scope) -> list[_Flag]:
        if scope.name not in self._flags:
            flags = self._flags[scope.name] = []
            for op in list(scope.ops):
                if isinstance(op.main, t.IfParam) and len(flags) < _MOST_WATCHED:
                    flags += self._watch(scope, op, op.main)
                    self.unwatched -= 1
        return self._flags[scope.name]

    def _watch(self, scope: Scope, op: t.Op, main: t.IfParam) -> list[_Flag]:
        sides = [self._scopes[main.then_graph], self._scopes[main.else_graph]]
        if main.aliases_outputs is None:  # they go by position
            given = [[side.tensor_names[tensor] for tensor in side.outputs()[: len(op.outputs)]] for side in sides]
            main.aliases_outputs = [t.StringVec(data=list(pair)) for pair in zip(*given, strict=False)]
        flags = []
        for side, word in zip(sides, ("then", "else"), strict=True):
            branch = f"'{side.name}' (the '{word}' branch of the If '{op.name or scope.op_name(op)}')"
            inner = [flag._replace(around=flag.around or branch) for flag in self.flags_in(side)]
            for flag in [_Flag(branch, None, _constant(side, 1)), *inner]:
                names = [_returned(each, flag.tensor if each is side else _constant(each, 0)) for each in sides]
                main.aliases_outputs.append(t.StringVec(data=names))
                op.outputIndexes = [*op.outputs, _new_tensor(scope)]
                flags.append(flag._replace(tensor=op.outputs[-1]))
        return flags


def _new_tensor(scope: Scope) -> int:
    number = len(scope.tensor_names)
    scope.tensor_names.append(f"{scope.name}#ran{number}")
    if isinstance(scope.table, t.Net) and scope.table.tensorNumber:
        scope.table.tensorNumber = number + 1
    return number


def _constant(scope: Scope, value: int) -> int:
    blob = t.Blob(dataFormat=t.MNN_DATA_FORMAT.NCHW, dataType=t.DataType.DT_INT32, int32s=Payload.of([value], "int32"))
    op = t.Op(type=t.OpType.Const, main=blob, outputIndexes=[_new_tensor(scope)])
    scope.set_ops([op, *scope.ops], scope.outputs())
    return op.outputs[0]


def _returned(scope: Scope, tensor: int) -> str:
    scope.set_ops(scope.ops, list(dict.fromkeys([*scope.outputs(), tensor])))
    return scope.tensor_names[tensor]


def has_ifs(model: Runnable) -> bool:
    """Only an MNN model's can be watched."""
    return model.is_mnn and _Watcher(read_net(SourceFile(model.path))).unwatched > 0


def notes_on_branches(model: Runnable, samples: Iterable[Arrays]) -> list[str]:
    """Runs a copy of an MNN model that tells which way it went. Of nested branches, only the outermost is named."""
    net = read_net(SourceFile(model.path))
    watcher, main = _Watcher(net), Scope(net)
    try:
        flags = {main.tensor_names[flag.tensor]: flag for flag in watcher.flags_in(main)}
        taken = {flags[name].branch for name in _raised(model, net, list(flags), samples)} if flags else set()
    except (RunError, KeyError, RecursionError):  # the verdict stands
        return ["graphopt could not tell which branches of the If ops ran, so some may not have been compared"]
    missed = [flag.branch for flag in flags.values() if flag.branch not in taken and flag.around in {None, *taken}]
    notes = []
    if missed:
        advice = f"to compare that part too, pass {option('Verify.inputs')} that make it run"
        notes.append(f"{some(missed)} never ran on these inputs; {advice}")
    if watcher.unwatched:
        notes.append("the model has an If inside a loop, and it is not known whether both of its branches ran")
    return notes


def _raised(model: Runnable, net: t.Net, flags: list[str], samples: Iterable[Arrays]) -> set[str]:
    for op in (op for scope in scopes(net) for op in scope.ops if op.externalPath):
        op.externalPath = str(model.path.parent / str(op.externalPath))
    raised: set[str] = set()
    with scratch_folder() as folder, Runtime() as runtime:
        with file_errors("write to", "the temporary folder"):
            write_payloads(folder / "model.mnn", encode(net), None, None)
        runtime.load(replace(model, path=folder / "model.mnn", outputs=flags))
        for sample in samples:
            raised |= {name for name, flag in runtime.run(sample).items() if flag.any()}
            if len(raised) == len(flags):
                break
    return raised
