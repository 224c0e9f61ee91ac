"""The graph of a decoder, with the inputs and output that MNN's engine expects; see docs/reference/llm.md."""

from graphopt.frontends.huggingface.architecture import FULL, SLIDING, Architecture
from graphopt.frontends.huggingface.block import Block, Floats, Stream, Tensors
from graphopt.frontends.huggingface.layers import Layers, Linear
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.arrange import cut, squeeze
from graphopt.graph.ops.builder import emit, integers
from graphopt.inference.base import INT_MAX
from graphopt.inference.sizes import fresh
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType

HEAD = "/lm/lm_head/Linear"  # layers have the exporter's names, by which its LoRA tools find them


class Decoder:
    def __init__(self, layers: Layers, model: Architecture, floats: Floats) -> None:
        self._layers, self._model, self._tensors = layers, model, Tensors(floats, model.root)

    def write(self) -> None:
        """The whole language model."""
        layers, model, tokens = self._layers, self._model, fresh()
        rows = layers.input("input_ids", "float32", tokens, 1, model.hidden)
        stacked = [2] if model.window else []
        mask = layers.input("attention_mask", "float32", *stacked, 1, 1, fresh(), fresh())
        positions = layers.input("position_ids", "int32", 1, tokens)
        first_row = layers.input("logits_index", "int32", 1)

        stream = self.blocks(rows, mask, positions)
        bounds = first_row, integers([INT_MAX]), integers([0]), integers([1])
        kept = emit(OpType.StridedSlice, [stream, *bounds], t.StridedSliceParam(fromType=1))
        hidden = self.last_norm(kept.assume(dims=(fresh(), *stream.dims[1:])))
        head = self._tensors.floats(model.table if model.is_tied else model.own_head, model.vocabulary, model.hidden)
        scores = layers.dense(hidden, Linear(model.vocabulary, head), HEAD)
        results = {"logits": layers.release(scores), "hidden_states": layers.release(hidden)}
        for name, y in results.items():
            layers.graph.rename(y, name)
        layers.graph.keep_only(list(results.values()), [rows, mask, positions, first_row])

    def blocks(self, rows: Tensor, mask: Tensor, positions: Tensor, has_cache: bool = True) -> Tensor:
        """The stream after the last block. For a model with a window, `mask` is the full one and the sliding one."""
        layers, model = self._layers, self._model
        layers.place_name = "/rotary"
        places = {}
        for kind, rope in model.ropes.items():
            at = (FULL, SLIDING).index(kind)
            places[kind] = rope.angles(positions), squeeze(cut(mask, 0, at, at + 1), [0]) if model.window else mask
        factor = model.begin(self._tensors)
        stream = Stream(layers, layers.hold(rows if factor == 1 else rows * factor, model.hidden))
        for number, kind in enumerate(model.kinds):
            layers.place_name = f"/layers.{number}"
            tensors = Tensors(self._tensors.floats, model.root + model.block_names.format(number))
            model.write_block(Block(number, tensors, stream, model.head_size, places, kind, has_cache))
        layers.place_name = "/lm"
        return stream.summed()

    def last_norm(self, stream: Tensor) -> Tensor:
        return self._layers.add_and_norm(stream, None, self._model.last_norm(self._tensors))[1]
