"""What every family of decoders must say about itself. The families are in `families/`."""

from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, ClassVar

from graphopt.errors import FormatError
from graphopt.frontends.huggingface.block import Block, Tensors
from graphopt.frontends.huggingface.rope import Rope, rope_of, rope_settings
from graphopt.frontends.huggingface.settings import Settings
from graphopt.mnn import tables as t

FULL, SLIDING = "full_attention", "sliding_attention"  # kinds of block, as `layer_types` names them

# Where a checkpoint may keep the decoder: under its head, in a multimodal model of two vintages, or alone.
_ROOTS = "model.", "model.language_model.", "language_model.model.", ""
_OTHER_MODELS = "vision_tower.", "multi_modal_projector.", "visual.", "mtp."


class Architecture(ABC):
    """A family is a subclass, and an instance is what one `config.json` makes of it."""

    class_names: ClassVar[tuple[str, ...]]  # that `architectures` may have; the first is the usual one
    defaults: ClassVar[dict[str, Any]] = {}  # what transformers takes for a key that is absent
    # Keys that would change the result, with the values that do not.
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "per_layer_config": ({},),
    }
    kinds_of_block: ClassVar[tuple[str, ...]] = (FULL,)
    turns_whole_heads: ClassVar[bool] = True
    epsilon_key: ClassVar[str] = "rms_norm_eps"

    # Names of tensors, below the root
    table_name: ClassVar[str] = "embed_tokens.weight"
    head_name: ClassVar[str] = "lm_head.weight"
    block_names: ClassVar[str] = "layers.{}."

    def __init__(self, config: Settings) -> None:
        self.config = config = Settings(self.defaults | config)
        config.refuse_other_values(self.harmless)
        self.model_type: str = config["model_type"]
        self.vocabulary, self.hidden = config.size("vocab_size"), config.size("hidden_size")
        self.blocks, self.heads = config.size("num_hidden_layers"), config.size("num_attention_heads")
        self.key_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.hidden // self.heads)
        if self.heads % self.key_heads:
            raise FormatError("`num_key_value_heads` must divide `num_attention_heads`")
        self.positions = config.size("max_position_embeddings", 32768)
        self.epsilon = config.number(self.epsilon_key, 1e-6)
        self.is_tied = config.flag("tie_word_embeddings")
        self.kinds = self._kinds()
        self.ropes = {kind: self._rope(kind) for kind in (FULL, SLIDING) if kind in self.kinds}
        self.root, self.notes = _ROOTS[0], list[str]()

    def _kinds(self) -> list[str]:
        if self.config.get("layer_types") is None:
            return [self.kind_of(number) for number in range(self.blocks)]
        return self.config.words("layer_types", self.blocks, self.kinds_of_block)

    def _rope(self, kind: str) -> Rope:
        settings = self.rope_settings(kind)
        if self.turns_whole_heads:
            settings.refuse_other_values({"partial_rotary_factor": (1,)})
        return rope_of(settings, self.head_size, self.positions)

    @property
    def window(self) -> int | None:
        """The number of tokens that sliding attention sees, unless no text is ever that long."""
        if SLIDING not in self.kinds:
            return None
        window = self.config.size("sliding_window")
        return window if window < self.ropes[SLIDING].positions else None

    @property
    def table(self) -> str:
        return self.root + self.table_name

    @property
    def own_head(self) -> str:
        return ("language_model." if self.root.startswith("language_model.") else "") + self.head_name

    def find_root(self, names: Container[str]) -> None:
        """By the names of the checkpoint's tensors."""
        self.root = next((root for root in _ROOTS if root + self.table_name in names), self.root)

    def leaves_out(self, name: str) -> bool:
        """Whether this tensor may go unused: it serves images or drafts, or it holds RoPE's frequencies."""
        return name.removeprefix("model.").startswith(_OTHER_MODELS) or name.endswith("rotary_emb.inv_freq")

    def kind_of(self, number: int) -> str:
        """Of a block, where there are no `layer_types`."""
        return FULL

    def rope_settings(self, kind: str) -> Settings:
        return rope_settings(self.config)

    def begin(self, tensors: Tensors) -> float:
        """Called before the first block. Returns the factor for the rows of the embedding table."""
        return 1

    @abstractmethod
    def write_block(self, block: Block) -> None:
        """Read the block's stream, and add to it."""

    @abstractmethod
    def last_norm(self, tensors: Tensors) -> t.LayerNorm: ...
