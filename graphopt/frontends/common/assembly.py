"""The builder of one graph of a converted model. It names ops after the source's tensors."""

from collections.abc import Callable, Sequence

from graphopt.errors import Refusal
from graphopt.external.externalize import DEFAULT_CONSTANT_ELEMENTS
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.builder import Builder, declare
from graphopt.graph.ops.constants import Constant
from graphopt.inference import Fact
from graphopt.inference.reshape import MAX_RANK
from graphopt.mnn.records import blob_of, data_type_of
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import CastParam, Convolution2D, Input, Op, OpType
from graphopt.passes.legalize.barriers import separate_copies
from graphopt.storage.payload import Payload


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def unique(self, wish: str) -> str:
        name = wish
        while name in self._uses:
            self._uses[wish] += 1
            name = f"{wish}_{self._uses[wish]}"
        self._uses[name] = 0
        return name


class Assembly(Builder):
    def __init__(self, graph: Graph, unique: Callable[[str], str]) -> None:
        super().__init__(graph)
        self._unique = unique
        self.node = ""  # the output of the node that is being lowered, so that a message about an op leads to it
        self.module: str | None = None  # that node's path in the framework's model, if the exporter tells
        self._widened: dict[Tensor, Tensor] = {}
        self._layer_names: dict[Op, str] = {}
        self.captured: dict[Tensor, Tensor] = {}  # the tensors of outer graphs, and the inputs that stand for them

    def name_for(self, op: Op) -> str:
        return op.type.name if op.type == OpType.Const else f"{self.node}/{op.type.name}"

    def add_input(self, name: str, fact: Fact, layout: Layout = Layout.NCHW) -> Tensor:
        dims = [-1] if fact.dims is None else [size if isinstance(size, int) else -1 for size in fact.dims]
        main = Input(dims=dims, dtype=data_type_of(fact.dtype or "float32"), dformat=layout)
        return self.add(Op(type=OpType.Input, main=main, defaultDimentionFormat=Layout.NCHW), [], [fact], name)[0]

    def place(self, x: Tensor) -> Tensor:
        if isinstance(x, Constant) and _fits_bytes(x):
            if x not in self._widened:
                narrow = blob_of(Payload.of(x.array, "uint8"), "uint8", x.fixed_dims())
                stored = declare(OpType.Const, [], narrow, [Fact(x.shape, "uint8", Layout.NCHW)])
                (self._widened[x],) = declare(OpType.Cast, stored, CastParam(dstT=data_type_of(x.dtype)), [x.fact])
            return self._widened[x]
        if isinstance(x, Constant) or x.graph is self.graph:
            return super().place(x)
        if x not in self.captured:
            self.captured[x] = self.add_input(x.name, x.fact)
            self.captured[x].is_data = x.is_data
        return self.captured[x]

    def add(self, op: Op, inputs: Sequence[Tensor], facts: Sequence[Fact], name: str | None = None) -> list[Tensor]:
        for x in inputs:
            if 0 in (x.shape or ()):
                raise Refusal("one of its tensors is always empty")
            if len(x.shape or ()) > MAX_RANK:
                raise Refusal(f"it needs a tensor of more than {MAX_RANK} dimensions")
        # A tensor is NCHW unless we converted it. Most ops keep the type of their first input.
        dtype = inputs[0].dtype if inputs else None
        facts = [fact._replace(dtype=fact.dtype or dtype, layout=fact.layout or Layout.NCHW) for fact in facts]
        if self.module and isinstance(op.main, Convolution2D):
            self._layer_names[op] = self.module
        return super().add(op, inputs, facts, name)

    def finish(self, results: Sequence[Tensor], names: Sequence[str], inputs: Sequence[Tensor] = ()) -> None:
        """Give each result a tensor of its own with exactly that name, and drop all that they do not need."""
        graph, named = self.graph, {x: x.name for x in inputs}
        outputs = []
        for x, name in zip(map(self.place, results), names, strict=True):
            is_source = x.producer is not None and x.producer.type in (OpType.Input, OpType.Const)
            if named.get(x) != name and (x in named or is_source):
                (x,) = super().add(Op(type=OpType.Identity, defaultDimentionFormat=Layout.NCHW), [x], [x.fact], name)
            named[x] = name
            outputs.append(x)
        graph.keep_only(outputs, inputs)
        separate_copies.run(graph, graph.ops_in_order())
        for op in graph.ops_in_order():
            for x in graph.outputs(op):
                graph.rename(x, named.get(x) or self._unique(x.name))
            op.name = self._unique(self._layer_names[op]) if op in self._layer_names else graph.output(op).name
        self.captured = {outer: x for outer, x in self.captured.items() if x.producer}
        graph.compact()


def _fits_bytes(x: Constant) -> bool:
    """Whether it is a large mask or the like, whose elements fit a byte each, where MNN would use four."""
    return not x.is_float and (x.size or 0) > DEFAULT_CONSTANT_ELEMENTS and 0 <= x.array.min() <= x.array.max() <= 255
