"""One view of the main graph and of a subgraph, which the format spells differently."""

from typing import NamedTuple

from graphopt.mnn.tables import Net, Op, OpType, SubGraphProto, TensorDescribe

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
        return (self.table.tensorName if isinstance(self.table, Net) else self.table.tensors) or []

    @property
    def describes(self) -> list[TensorDescribe]:
        return self.table.extraTensorDescribe or []

    def input_ops(self) -> list[Op]:
        return [op for op in self.ops if op.type == OpType.Input and op.outputIndexes]

    def outputs(self) -> list[int]:
        """The tensors that the graph returns: those it names, or else those that nothing reads."""
        if isinstance(self.table, SubGraphProto):
            return list(self.table.outputs or ())
        if self.table.outputName:
            index_of = self.tensor_indexes()
            return [index_of[name] for name in self.table.outputName if name in index_of]
        read = {tensor for op in self.ops for tensor in op.inputIndexes or ()}
        made = (tensor for op in self.ops if op.type != OpType.Input for tensor in op.outputIndexes or ())
        return [tensor for tensor in dict.fromkeys(made) if tensor not in read]

    def is_rewritable(self) -> bool:
        """False if the order of the ops carries meaning, or tensor numbers hide where we cannot renumber them."""
        written = [tensor for op in self.ops for tensor in op.outputIndexes or ()]
        return len(written) == len(set(written)) and not any(describe.regions for describe in self.describes)

    def tensor_indexes(self) -> dict[str, int]:
        """Tensors by name. Of two with one name, a tensor that some op writes wins."""
        names = self.tensor_names
        made = (tensor for op in self.ops for tensor in op.outputIndexes or () if 0 <= tensor < len(names))
        return {names[tensor]: tensor for tensor in (*range(len(names)), *made)}

    def op_name(self, op: Op) -> str:
        """What to call an op. Ops may lack names, so its first output stands in."""
        first = op.outputIndexes[0] if op.outputIndexes else -1
        name = op.name or (self.tensor_names[first] if 0 <= first < len(self.tensor_names) else "") or f"#{first}"
        return name if self.name is None else f"{self.name}:{name}"

    def describe(self, op: Op) -> str:
        return f"{op.type.name} op '{self.op_name(op)}'"


def scopes(net: Net) -> list[Scope]:
    return [Scope(net), *map(Scope, net.subgraphs or ())]
