"""What a sentence-transformers folder asks for around its transformer, in the files of any of its releases."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.frontends.huggingface.settings import Settings
from graphopt.llm.folder import MODULES, read_any_json, read_json

# Older files have a flag for each. The vectors of several are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"
TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")]
# Settings that would change the vector, with the values that do not.
_HARMLESS_IN_TRANSFORMER = {
    "transformer_task": ("feature-extraction",),
    "modality_config": ({"text": {"method": "forward", "method_output_name": "last_hidden_state"}},),
    "module_output_name": ("token_embeddings",),
    **dict.fromkeys(("processing_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"), ({},)),
    **dict.fromkeys(("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"), ()),
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))


class Dense(NamedTuple):
    folder: Path
    outputs: int
    has_bias: bool
    activation: str  # one of ACTIVATIONS
    has_residual: bool


class Normalize(NamedTuple):
    pass


@dataclass
class Modules:
    transformer: Path  # its folder
    max_length: int | None  # in tokens, if the folder sets one of its own
    lowers_case: bool
    pooling: list[str]
    pools_the_prompt: bool
    after_pooling: list[Dense | Normalize]
    prompts: dict[str, str]
    default_prompt: str
    dimensions: int | None  # to which the vector is cut last of all


def modules_of(folder: Path) -> Modules:
    with naming(folder / MODULES):
        (kinds, (transformer, pooler, *later)) = _listed(folder)
    own = next((transformer / name for name in TRANSFORMER_FILES if (transformer / name).exists()), transformer)
    settings = Settings() if own == transformer else Settings(read_json(own))
    with naming(own):
        settings.refuse_other_values(_HARMLESS_IN_TRANSFORMER)
        max_length, lowers_case = _optional_size(settings, "max_seq_length"), settings.flag("do_lower_case")

    settings = Settings(read_json(pooler / "config.json"))
    with naming(pooler / "config.json"):
        pooling, pools_the_prompt = _pooling(settings), settings.flag("include_prompt", True)
    after = [_after_pooling(kind, path) for kind, path in zip(kinds[2:], later, strict=True) if kind != "Dropout"]

    settings = _optional_settings(path := folder / "config_sentence_transformers.json")
    with naming(path):
        settings.refuse_other_values({"model_type": ("SentenceTransformer",)})
        (prompts, default), dimensions = _prompts(settings), _optional_size(settings, "truncate_dim")
    return Modules(transformer, max_length, lowers_case, pooling, pools_the_prompt, after, prompts, default, dimensions)


def _listed(folder: Path) -> tuple[list[str], list[Path]]:
    """The kind of each module, and its folder."""
    entries, kinds, paths = read_any_json(folder / MODULES), [], []
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case {"type": str(kind), "path": str(path)}:
                if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or set(path) & set("\\:\0"):
                    raise FormatError(f"the `path` {path!r:.80} is not that of a folder inside the model's")
                kinds.append(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind)
                paths.append(folder / path)
            case _:
                raise FormatError("it must be a list of modules, each with a `type` and a `path`")
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}:
        raise UnsupportedError(
            f"its modules are {', '.join(kinds) or 'none':.200}, and graphopt converts a Transformer and a Pooling, "
            "followed by any of Dense and Normalize"
        )
    return kinds, paths


def _pooling(settings: Settings) -> list[str]:
    if (modes := settings.get("pooling_mode")) is None:
        return [mode for mode, flag in _POOLING_FLAGS.items() if settings.flag(flag)] or ["mean"]
    modes = modes if isinstance(modes, list) and modes else [modes]
    for mode in modes:
        if str(mode) not in _POOLING_FLAGS:
            raise UnsupportedError(f"its `pooling_mode` is {mode!r:.80}, and not one of {', '.join(_POOLING_FLAGS)}")
    return modes


def _after_pooling(kind: str, folder: Path) -> Dense | Normalize:
    path = folder / "config.json"
    settings = Settings(read_json(path)) if kind == "Dense" else _optional_settings(path)
    with naming(path):
        settings.refuse_other_values(_ON_THE_VECTOR)
        if kind == "Normalize":
            return Normalize()
        function = str(settings.get("activation_function", "torch.nn.Tanh"))
        if not function.startswith("torch.nn.") or (activation := function.rpartition(".")[2]) not in ACTIVATIONS:
            raise UnsupportedError(f"its activation is {function:.80}, and not one of {', '.join(ACTIVATIONS)}")
        has_bias, has_residual = settings.flag("bias", True), settings.flag("use_residual")
        return Dense(folder, settings.size("out_features"), has_bias, activation, has_residual)


def _prompts(settings: Settings) -> tuple[dict[str, str], str]:
    """By name, and the default one."""
    prompts = {name: text or "" for name, text in settings.part("prompts").items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise FormatError("each of its `prompts` must be a text")
    if (name := settings.get("default_prompt_name")) is None:
        return prompts, ""
    if str(name) not in prompts:
        raise FormatError(f"its `default_prompt_name` is {name!r:.80}, which is not among its `prompts`")
    return prompts, prompts[str(name)]


def _optional_settings(path: Path) -> Settings:
    return Settings(read_json(path) if path.exists() else {})


def _optional_size(settings: Settings, key: str) -> int | None:
    return None if settings.get(key) is None else settings.size(key)
