"""The regions of a model that came quantized. Int8 may round a value only where that model rounds it as coarsely."""

from collections.abc import Collection, Mapping

from graphopt.graph.op_graph import Graph, Tensor
from graphopt.mnn.int8 import Int8Params, data_inputs
from graphopt.mnn.scope import READ_ONLY_SHAPES
from graphopt.mnn.tables import Op, OpType
from graphopt.passes.fuse.paths import path_to
from graphopt.quantization.int8.regions import Regions, lookup_function, plan
from graphopt.quantization.int8.saturation import blends, ends_of, is_within, pads_with_zeros

_ABOUT_AS_FINE = 1.25  # steps this much wider hardly add to the error, and save the casts around a Concat


def regions_on_given_grids(
    graph: Graph, convolutions: Collection[Op], clips: Mapping[Op, Int8Params]
) -> tuple[Regions, dict[Tensor, Int8Params]]:
    """With the scale and zero point of each of their tensors. `clips` stand where the model rounds."""
    allowed = set(graph)
    while True:
        attempt = _Attempt(graph, plan(graph, convolutions, clips, allowed.__contains__), clips)
        if not (unfit := attempt.joins_of_unlike_grids() or attempt.unfit_ops()):
            return attempt.regions, attempt.params_of
        allowed -= unfit


class _Attempt:
    """Each group takes its widest grid. The parts of a Concat each had their own, and then were rounded again."""

    def __init__(self, graph: Graph, regions: Regions, clips: Mapping[Op, Int8Params]) -> None:
        self._graph, self._clips, self.regions = graph, clips, regions
        self.params_of: dict[Tensor, Int8Params] = {}
        for group in regions.groups:
            if grids := [clips[op] for x in group if (op := x.producer) and op in clips]:
                self.params_of |= dict.fromkeys(group, max(grids))

    def joins_of_unlike_grids(self) -> set[Op]:
        """These must run in float, or a tensor that feeds a skip connection would lose its own grid."""
        joins: set[Op] = set()
        for group in self.regions.groups:
            if all(self._may_be_rounded(x) for x in group if x.producer in self._clips):
                continue
            ops = [op for x in group if (op := x.producer) and op in self.regions.copies]
            joins.update([*filter(self._changes_the_grid, ops)] or (op for op in ops if op.type == OpType.Concat))
        return joins

    def unfit_ops(self) -> set[Op]:
        return {op for op in self.regions.ops if not self._can_run(op)}

    def _changes_the_grid(self, op: Op) -> bool:
        before = path_to(self._graph.input(op))[0].producer
        return op in self._clips and before is not None and self._clips.get(before) not in (None, self._clips[op])

    def _can_run(self, op: Op) -> bool:
        inputs, params_of = self._graph.inputs(op), self.params_of
        if not all(y in params_of and self._may_be_rounded(y) for y in self._graph.outputs(op)):
            return False
        if op in self.regions.copies:
            return True
        if not all(x in params_of and self._lies_on(x, params_of[x]) for x in inputs):
            return False
        return lookup_function(op) is None or params_of[inputs[0]].zero != -128  # a lookup table would lose its zero

    def _may_be_rounded(self, x: Tensor) -> bool:
        return self._lies_on(x, self.params_of[x]) or self._is_rounded_next(x, self.params_of[x])

    def _lies_on(self, start: Tensor, params: Int8Params) -> bool:
        """Whether all its values come from tensors on such a grid."""
        waiting = [start]
        for x in waiting:
            if (op := x.producer) is None:
                return False
            if op in self._clips:
                if not _stands_for(params, self._clips[op]):
                    return False
            elif op.type == OpType.Concat or blends(op) or pads_with_zeros(self._graph, op):
                waiting += set(map(self._graph.tensor, data_inputs(op))).difference(waiting)
            else:
                return False
        return True

    def _is_rounded_next(self, start: Tensor, params: Int8Params) -> bool:
        """Whether all its values go to tensors on such a grid, before anything computes with them."""
        waiting = [start]
        for x in waiting:
            if x.is_exposed:
                return False
            for op in x.uses:
                if op.type in READ_ONLY_SHAPES or (op in self._clips and _stands_for(params, self._clips[op])):
                    continue
                if op not in self.regions.copies:
                    return False
                waiting += set(self._graph.outputs(op)).difference(waiting)
        return True


def _stands_for(shared: Int8Params, own: Int8Params) -> bool:
    return shared.scale <= _ABOUT_AS_FINE * own.scale and is_within(ends_of(own), shared)
