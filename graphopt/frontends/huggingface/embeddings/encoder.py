"""An encoder of BERT's kind: learned positions, and a norm after each sum. The families are in `families/`."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from graphopt.errors import FormatError, UnsupportedError
from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.layers import Layers
from graphopt.frontends.huggingface.settings import Settings
from graphopt.graph.op_graph import Tensor
from graphopt.graph.ops.activations import rectified, tanh_gelu
from graphopt.graph.ops.arrange import gather, permute, reshape
from graphopt.graph.ops.builder import constant
from graphopt.graph.ops.compute import matmul, softmax, unary
from graphopt.graph.ops.constants import Constant
from graphopt.mnn import tables as t
from graphopt.mnn.values import Array

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(unary, "GELU_STANDARD"),
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "relu": rectified,
}


def named_table(values: Array, name: str) -> Tensor:
    """Reports and recipes know it by that name."""
    table = constant(values)
    assert isinstance(table, Constant)
    table.label = f"/embeddings/{name}"
    return table


class BlockNames(NamedTuple):
    """Of the tensors. `prefix` has a place for the block's number."""

    prefix: str
    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    down: str
    last_norm: str


class Encoder:
    """A family is a subclass, and an instance is what one `config.json` makes of it."""

    block_names: ClassVar[BlockNames]
    roots: ClassVar[tuple[str, ...]]  # under which a checkpoint that has a head keeps the encoder
    renamed_keys: ClassVar[dict[str, str]] = {}  # from the family's own to BERT's
    defaults: ClassVar[dict[str, Any]] = {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "pruned_heads": ({},),
    }

    def __init__(self, config: Settings) -> None:
        renamed = {self.renamed_keys.get(key, key): value for key, value in config.items()}
        self.config = config = Settings(self.defaults | renamed)
        config.refuse_other_values(self.harmless)
        self.model_type: str = config["model_type"]
        self.vocabulary, self.hidden = config.size("vocab_size"), config.size("hidden_size")
        self.blocks, self.heads = config.size("num_hidden_layers"), config.size("num_attention_heads")
        self._inner, self._epsilon = config.size("intermediate_size"), config.number("layer_norm_eps")
        if self.hidden % self.heads:
            raise FormatError("the number of heads must divide the hidden size")
        if str(config["hidden_act"]) not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {config['hidden_act']!r:.80}, which is not supported")
        self._stored_positions = config.size("max_position_embeddings")
        self.positions = self._stored_positions - self.first_position()
        self.root = ""
        self._names: Container[str] = ()

    @property
    def table(self) -> str:
        return self.root + "embeddings.word_embeddings.weight"

    def find_root(self, names: Container[str]) -> None:
        """By the names of the checkpoint's tensors."""
        self._names = names
        self.root = next((root for root in self.roots if root + self.table in names), "")

    def leaves_out(self, name: str) -> bool:
        """Whether this tensor may go unused, as those of the heads for other tasks do."""
        inside = self.root + "embeddings.", self.root + self.block_names.prefix.partition("{")[0]
        return not name.startswith(inside) or name.endswith(("position_ids", "token_type_ids"))

    def first_position(self) -> int:
        """The row of the position table that the first token gets."""
        return 0

    def added_to_every_token(self, tensors: Tensors) -> Array | float:
        return 0

    def attention_bias(self, tensors: Tensors, positions: Tensor, most: int) -> Tensor | None:
        """[heads, tokens, tokens], for every block."""
        return None

    def write(self, layers: Layers, tensors: Tensors, rows: Tensor, positions: Tensor, most: int) -> Tensor:
        """The last hidden states, of `most` tokens or fewer."""
        layers.place_name = "/embeddings"
        stored = tensors.array("embeddings.position_embeddings.weight", self._stored_positions, self.hidden)
        table = named_table(stored[self.first_position() :][:most] + self.added_to_every_token(tensors), "positions")
        norm = self._norm(tensors, "embeddings.LayerNorm")
        _, x = layers.add_and_norm(layers.hold(rows, self.hidden), gather(table, positions, 0), norm)
        bias = self.attention_bias(tensors, positions, most)
        for number in range(self.blocks):
            layers.place_name = f"/layers.{number}"
            own = Tensors(tensors.floats, tensors.prefix + self.block_names.prefix.format(number))
            x = self._block(layers, own, x, bias)
        return x

    def _block(self, layers: Layers, tensors: Tensors, x: Tensor, bias: Tensor | None) -> Tensor:
        names, hidden, head_size = self.block_names, self.hidden, self.hidden // self.heads

        def dense(x: Tensor, name: str, path: str, outputs: int = hidden, inputs: int = hidden) -> Tensor:
            layer = tensors.linear(name, outputs, inputs, has_bias=True)
            return layers.dense(x, layer, f"{layers.place_name}/{path}/Linear")

        def by_head(y: Tensor) -> Tensor:
            return permute(reshape(y, [-1, self.heads, head_size]), [1, 0, 2])

        # The queries are scaled before the product, which then stays within float16.
        queries = by_head(dense(x, names.query, "self_attn/q_proj") * float(1 / np.sqrt(head_size)))
        keys, values = by_head(dense(x, names.key, "self_attn/k_proj")), dense(x, names.value, "self_attn/v_proj")
        scores = matmul(queries, keys, transpose_b=True)
        attended = matmul(softmax(scores if bias is None else scores + bias, -1), by_head(values))
        mixed = dense(layers.hold(permute(attended, [1, 0, 2]), hidden), names.output, "self_attn/o_proj")
        _, x = layers.add_and_norm(x, mixed, self._norm(tensors, names.attention_norm))

        inner = _ACTIVATIONS[self.config["hidden_act"]](dense(x, names.up, "mlp/up_proj", outputs=self._inner))
        added = dense(inner, names.down, "mlp/down_proj", inputs=self._inner)
        return layers.add_and_norm(x, added, self._norm(tensors, names.last_norm))[1]

    def _norm(self, tensors: Tensors, name: str) -> t.LayerNorm:
        name = tensors.prefix + name
        parts = ("gamma", "beta") if f"{name}.gamma" in self._names else ("weight", "bias")  # the first are BERT's own
        gamma, beta = (tensors.floats(f"{name}.{part}", self.hidden) for part in parts)
        return t.LayerNorm(axis=[-1], epsilon=self._epsilon, gamma=gamma, beta=beta)
