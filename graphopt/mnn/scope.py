"""One view of the main graph and of a subgraph, which the format spells differently."""

from typing import NamedTuple

from graphopt.mnn.tables import IfParam, Net, Op, OpType, SubGraphProto, TensorDescribe, WhileParam

READ_ONLY_SHAPES = frozenset({OpType.Shape, OpType.Rank, OpType.Size})


class Scope(NamedTuple):
    """A list of ops, and the tensors that they number. The lists are the model's own."""

    table: Net | SubGraphProto

    @property
    def name(self) -> str | None:
        """None for the main graph."""
        return None if isinstance(self.table, Net) else self.table.name or ""

    @property
    def ops(self) -> list[Op]:
        return (self.table.oplists if isinstance(self.table, Net) else self.table.nodes) or []

    @property
    def tensor_names(self) -> list[str]:
        names = self.table.tensorName if isinstance(self.table, Net) else self.table.tensors
        return [] if names is None else names

    @property
    def describes(self) -> list[TensorDescribe]:
        return self.table.extraTensorDescribe or []

    def set_ops(self, ops: list[Op], outputs: list[int]) -> None:
        if isinstance(self.table, SubGraphProto):
            self.table.nodes, self.table.outputs = ops, outputs
            return
        self.table.oplists = ops
        if self.outputs() != outputs:  # where they were implied, they stay so if they can
            self.table.outputName = [self.tensor_names[tensor] for tensor in outputs]

    def drop_unused_tensors(self) -> list[int]:
        """Renumber the rest, which keep their order. Returns their old numbers."""
        table = self.table
        lists = [tensors for op in self.ops for tensors in (op.inputs, op.outputs)]
        lists += [self.outputs()] if isinstance(table, Net) else [table.inputs or [], table.outputs or []]
        kept = sorted({tensor for tensors in lists for tensor in tensors})
        number = {old: new for new, old in enumerate(kept)}
        self.tensor_names[:] = [self.tensor_names[old] for old in kept]
        for tensors in {id(tensors): tensors for tensors in lists}.values():
            tensors[:] = [number[tensor] for tensor in tensors]
        table.extraTensorDescribe = [describe for describe in self.describes if describe.index in number] or None
        for describe in self.describes:
            describe.index = number[describe.index]
        if isinstance(table, Net) and table.tensorNumber:
            table.tensorNumber = len(kept)
        return kept

    def input_ops(self) -> list[Op]:
        return [op for op in self.ops if op.type == OpType.Input and op.outputIndexes]

    def outputs(self) -> list[int]:
        """The tensors that the graph returns: those it names, or else those that nothing reads."""
        if isinstance(self.table, SubGraphProto):
            return list(self.table.outputs or ())
        if self.table.outputName:
            index_of = self.tensor_indexes()
            return [index_of[name] for name in self.table.outputName if name in index_of]
        read = {tensor for op in self.ops for tensor in op.inputs}
        made = (tensor for op in self.ops if op.type != OpType.Input for tensor in op.outputs)
        return [tensor for tensor in dict.fromkeys(made) if tensor not in read]

    def is_rewritable(self) -> bool:
        """False if the order of the ops carries meaning, or tensor numbers hide where we cannot renumber them."""
        written = [tensor for op in self.ops for tensor in op.outputs]
        return len(written) == len(set(written)) and not any(describe.regions for describe in self.describes)

    def tensor_indexes(self) -> dict[str, int]:
        """Tensors by name. Of two with one name, a tensor that some op writes wins."""
        names = self.tensor_names
        made = (tensor for op in self.ops for tensor in op.outputs if 0 <= tensor < len(names))
        return {names[tensor]: tensor for tensor in (*range(len(names)), *made)}

    def op_name(self, op: Op) -> str:
        """What to call an op. Ops may lack names, so its first output stands in."""
        first = op.outputs[0] if op.outputIndexes else -1
        name = op.name or (self.tensor_names[first] if 0 <= first < len(self.tensor_names) else "") or f"#{first}"
        return name if self.name is None else f"{self.name}:{name}"

    def describe(self, op: Op) -> str:
        return f"{op.type.name} op '{self.op_name(op)}'"


def scopes(net: Net) -> list[Scope]:
    return [Scope(net), *map(Scope, net.subgraphs or ())]


def subgraphs_called(op: Op) -> list[str]:
    match op.main:
        case IfParam(then_graph=first, else_graph=second) | WhileParam(body_graph=first, cond_graph=second):
            return [name for name in (first, second) if name]
    return []
