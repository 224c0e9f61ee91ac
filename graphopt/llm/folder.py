"""LLM folders: the files beside an exported language model that depend on where its weights lie.

docs/reference/llm-folders.md says what the engine reads, and why each refusal here is needed.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphopt.errors import FormatError, GraphoptError, UnsupportedError, file_errors
from graphopt.external.weight_files import WeightFiles, belongs_to, default_weight_path
from graphopt.mnn.document import Companions, Document, TokenTable
from graphopt.mnn.encodings import FLOAT32, BitPacked, Encoded
from graphopt.mnn.records import external_of, records
from graphopt.mnn.tables import Net
from graphopt.mnn.weights import Weights
from graphopt.storage.journal import recover
from graphopt.storage.overwrite import whole_file
from graphopt.storage.payload import Memory, Payload, same_bytes

MODEL = "llm.mnn"  # unless the configuration gives it another name
CONFIG = "config.json"
LLM_CONFIG = "llm_config.json"  # unless CONFIG gives it another name
MODULES = "modules.json"  # which marks the checkpoint of a sentence-transformers model
VECTOR = "sentence_embeddings"  # the output of an embedding model
_TIE = "tie_embeddings"
# The order of the list that older exports write.
_TIE_KEYS = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block", "alpha_dtype")
# What the engine opens unless the configuration names something else.
_DEFAULT_FILES = (
    *("tokenizer.txt", "embeddings_bf16.bin", "context.json", "lookup_file.txt", "talker_embeddings_bf16.bin"),
    *(f"{name}.mnn" for name in ("visual", "audio", "talker", "predit", "dit", "bigvgan", "spk_dict", "embedding")),
    *(f"{name}.mnn" for name in ("mtp", "eagle", "eagle_fc", "eagle_d2t", "dflash", "dflash_fc")),
)
# The engine's mmap cache, on the CPU and on GPUs. No name says which model it was made from.
_CACHE_FILES = ("*.static", "*.metal.weight", "*.opencl.weight")
_CACHE_NAME = r"(\d_){4}(\d+|sync)\.(static|metal\.weight|opencl\.weight)"
# MNN's own programs set `tmp_path` to this.
_USUAL_TMP_PATH = "tmp"

Configs = dict[str, dict[str, Any]]
"""By file name. A later one overrides an earlier one."""


class LlmFolder(Companions):
    def __init__(self, model_path: Path, configs: Configs) -> None:
        self.model_path, self.configs = model_path, configs
        self.is_named_as_a_folder = False  # by the user, and so it is written as one
        self.table_changes: dict[str, Any] = {}  # to the keys of `tie_embeddings`
        # Of a folder that is not yet on disk:
        self.new_files: dict[str, Payload] | None = None  # but for the model and the configurations
        self.tied_layer: str | None = None  # the one that will be the token table, once its weights are encoded

    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.configs]

    def is_token_table(self, weights: Weights) -> bool:
        if self.tied_layer:
            return weights.op.name == self.tied_layer
        if self.token_table is None or weights.encoding == FLOAT32:
            return False
        return weights.stream is not None and same_bytes(self.token_table.stream, weights.stream)

    def replace_token_table(self, encoded: Encoded) -> None:
        encoding = encoded.encoding
        self.token_table, self.table_changes = TokenTable(encoded.stream, encoded.scales), {"quant_bit": encoding.bits}
        if isinstance(encoding, BitPacked):
            scale_type = "fp16" if encoding.half_scales else "fp32"
            self.table_changes |= {"quant_block": encoding.group, "alpha_dtype": scale_type}

    def features(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {self.tokenizer_file: {"is_mtok": self.tokenizer_file.endswith(".mtok")}}
        if table := self.token_table:
            sizes, stored = {"bytes": table.stream.nbytes, "alpha_size": table.scales.nbytes}, self.setting(_TIE)
            tie = (self.tie() or {}) | self.table_changes | sizes
            tie["is_half"] = tie.get("alpha_dtype") in ("fp16", 1)
            # A new folder's list is empty until it is written.
            tie["is_list_of_five"] = isinstance(stored, list) and len(stored) <= 5 and not tie["is_half"]
            found[self.tie_path.name] = {"tie": tie}
        return found

    @property
    def folder(self) -> Path:
        return self.model_path.parent

    @property
    def json_path(self) -> Path:
        return self.model_path.with_name(self.model_path.name + ".json")

    @property
    def config_path(self) -> Path:
        """`llm_config.json`, by whatever name it has here."""
        return self.folder / next(reversed(self.configs))

    @property
    def named_config_path(self) -> Path:
        """The same, unless CONFIG names a file that is missing."""
        return self.folder / _llm_config_name(self.configs.get(CONFIG, {}))

    @property
    def tie_path(self) -> Path:
        """The file whose `tie_embeddings` counts."""
        return self.folder / CONFIG if _TIE not in self.configs[next(reversed(self.configs))] else self.config_path

    def setting(self, key: str, default: Any = None) -> Any:
        return next((config[key] for config in reversed(self.configs.values()) if key in config), default)

    @property
    def names_the_model(self) -> bool:
        return bool(self.setting("llm_model", "llm.mnn") == self.model_path.name)

    @property
    def weight_path(self) -> Path:
        name = self.setting("llm_weight")
        if self.names_the_model and isinstance(name, str) and name != self.model_path.name + ".weight":
            return self._inside(name)
        return default_weight_path(self.model_path)

    @property
    def tokenizer_file(self) -> str:
        return str(self.setting("tokenizer_file", "tokenizer.txt"))

    @property
    def table_file(self) -> str:
        """Where the token table is, if it is not in the weight file."""
        return str(self.setting("embedding_file", "embeddings_bf16.bin"))

    def file(self, name: str) -> Payload:
        if self.new_files is not None:
            return self.new_files[name]
        return whole_file(self._inside(name))

    def table_settings(self) -> dict[str, Any] | None:
        """`tie_embeddings` by key."""
        tie = self.setting(_TIE)
        if isinstance(tie, list):
            return dict(zip(_TIE_KEYS, tie, strict=False)) if len(tie) >= 5 else None
        return tie if isinstance(tie, dict) else None

    def tie(self) -> dict[str, Any] | None:
        """The same, if it points into the weight file. An offset of 0 means a file of its own."""
        if (tie := self.table_settings()) is None or not tie.get("weight_offset"):
            return None
        start, scales, size = numbers = [tie.get(key, 0) for key in _TIE_KEYS[:3]]
        if not all(type(number) is int for number in numbers) or not 0 < start < scales or size < 0:
            raise FormatError(f"`{_TIE}` in {self.tie_path} has impossible offsets: {numbers}")
        return tie

    def bind_token_table(self, files: WeightFiles) -> None:
        if tie := self.tie():
            start, scales, user = tie["weight_offset"], tie["alpha_offset"], f"`{_TIE}` in {self.tie_path.name}"
            stream = files.range(None, start, scales - start, user)
            self.token_table = TokenTable(stream, files.range(None, scales, tie.get("alpha_size", 0), user))

    def updated_configs(self, model_name: str, table_offset: int | None, base: Configs | None = None) -> Configs:
        """The configurations, its own or `base`, with the model's new name and the table's new place."""
        changes: dict[str, Any] = {}
        tie = self.setting(_TIE)
        if self.token_table and table_offset is not None:
            stream, scales = self.token_table.stream, self.token_table.scales
            numbers = table_offset, table_offset + stream.nbytes, scales.nbytes
            new = dict(zip(_TIE_KEYS, numbers, strict=False)) | self.table_changes
            if isinstance(tie, list):
                # Before MNN 3.6 the list must have five entries, so a sixth is added only for float16.
                if (dtype := new.pop("alpha_dtype", None)) == "fp16" or (dtype and len(tie) > 5):
                    new["alpha_dtype"] = int(dtype == "fp16")
                merged = {"quant_block": 0} | dict(zip(_TIE_KEYS, tie, strict=False)) | new
                changes[_TIE] = [*(merged[key] for key in _TIE_KEYS if key in merged), *tie[len(_TIE_KEYS) :]]
            else:
                changes[_TIE] = tie | new
        for key, ending in (("llm_model", ""), ("llm_weight", ".weight")):
            if self.names_the_model and self.setting(key, "llm.mnn" + ending) != model_name + ending:
                changes[key] = model_name + ending
        updated = {}
        for name, config in (base or self.configs).items():
            new_keys_go_here = name == next(iter(self.configs))
            own = {k: v for k, v in changes.items() if k in config or (new_keys_go_here and self.setting(k) is None)}
            updated[name] = config | own
        return updated

    def other_files(self) -> list[Path]:
        """The other files that the engine opens, which a copy of the folder needs."""
        if self.setting("base_dir"):
            raise UnsupportedError(f"its configuration sets `base_dir`, so a copy would still run {self.model_path}")
        own = {self.model_path, self.weight_path}
        named = [text for config in self.configs.values() for text in _strings(config) if 0 < len(text) < 256]
        names = [*self.configs, *_DEFAULT_FILES, *named]
        found: dict[Path, None] = {}
        for name in [*names, *(name + ".weight" for name in names if name.endswith(".mnn"))]:
            path = self.folder / name
            if os.path.isfile(path) and path not in own and path != default_weight_path(self.model_path):
                if self._inside(name).parent != self.folder:
                    raise UnsupportedError(f"its configuration names {name}, in a subfolder; copy the folder first")
                found[path] = None
        return list(found)

    def cache_folder(self) -> str | None:
        """`tmp_path`, if the configuration suggests a lasting mmap cache. Apps often set the other of the two keys."""
        tmp_path = self.setting("tmp_path")
        if not self.setting("use_cached_mmap", True):
            return None
        if tmp_path and isinstance(tmp_path, str):
            return tmp_path
        return _USUAL_TMP_PATH if self.setting("use_mmap") else None

    def cache_files(self, folder: Path) -> list[Path]:
        """The mmap caches that the engine might take for this configuration's, were the model in `folder`."""
        if not self.setting("use_cached_mmap", True):
            return []
        places = [folder, folder / _USUAL_TMP_PATH]
        if tmp_path := self.cache_folder():
            # The engine starts from its own working directory, of which these are the likeliest.
            places += [folder / tmp_path, Path(tmp_path)]
        found = []
        for place in {os.path.realpath(place): place for place in filter(os.path.isdir, places)}.values():
            with suppress(OSError):
                found += sorted(
                    path for path in place.iterdir() if re.fullmatch(_CACHE_NAME, path.name) and path.is_file()
                )
        return found

    def _inside(self, name: str) -> Path:
        if "\0" in name or not belongs_to(self.model_path, self.folder / name):
            raise UnsupportedError(f"its configuration names {name}, which is outside the model's folder")
        return self.folder / name


def _llm_config_name(config: dict[str, Any]) -> str:
    name = config.get("llm_config")
    # The engine appends the name to the folder's, so even an absolute one starts there.
    return Path("./" + name).as_posix() if name and isinstance(name, str) else LLM_CONFIG


def llm_folder_of(document: Document) -> LlmFolder | None:
    return document.companions if isinstance(document.companions, LlmFolder) else None


def is_near_llm_folder(model: Path) -> bool:
    """A quick test. If it is false, the model is in no LLM folder."""
    return any(os.path.isfile(model.parent / name) for name in (CONFIG, LLM_CONFIG))


def llm_folder_around(model: Path) -> LlmFolder | None:
    """The configuration of the LLM folder that `model` is in, whichever of its models that is."""
    configs = {}
    if (model.parent / CONFIG).is_file():
        try:
            configs[CONFIG] = read_json(model.parent / CONFIG)
        except GraphoptError:
            if (model.parent / LLM_CONFIG).is_file():
                raise
            return None  # all sorts of programs keep a config.json
    # An engine that is given the model's path, not CONFIG's, reads the default name.
    for name in (_llm_config_name(configs.get(CONFIG, {})), LLM_CONFIG):
        if os.path.isfile(model.parent / name):
            folder = LlmFolder(model, configs)
            configs[name] = read_json(model.parent / name if name == LLM_CONFIG else folder._inside(name))
            return folder
    return None


def model_in(path: Path) -> Path:
    """The path itself, or the language model of the LLM folder that it names."""
    if not os.path.isdir(path):
        return path
    for name in (CONFIG, LLM_CONFIG):
        recover(path / name)
    if folder := llm_folder_around(path / MODEL):
        return folder._inside(str(folder.setting("llm_model", MODEL)))
    return path / MODEL if os.path.isfile(path / MODEL) else path


def is_checkpoint(model: object) -> bool:
    """Whether it is a folder that has a configuration, but not the engine's."""
    if not isinstance(model, str | os.PathLike):
        return False
    has_config = any(os.path.isfile(os.path.join(model, name)) for name in (CONFIG, MODULES))
    return has_config and model_in(Path(model)) == Path(model)


def open_llm_folder(model: Path, net: Net) -> LlmFolder | None:
    """None unless the model is the language model of an LLM folder. Call it before the records are bound."""
    folder = llm_folder_around(model)
    if folder is None or folder.names_the_model:
        return folder
    # The engine also takes a model by its path, whatever the configuration calls it.
    if default_weight_path(model).exists() and (tie := folder.tie()):
        for record in records(net):
            if (external := external_of(record.table)) and sum(external[:2]) == tie["alpha_offset"]:
                return folder
    return None


def cache_patterns(files: list[Path]) -> str:
    """Names a cache's files in a few words."""
    patterns = (file.parent / pattern for file in files for pattern in _CACHE_FILES if file.match(pattern))
    return ", ".join(dict.fromkeys(map(str, patterns)))


def json_payload(value: object) -> Payload:
    return Memory(json.dumps(value, indent=4, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n")


def read_any_json(path: Path) -> Any:
    with file_errors("read", path):
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_any_json(path), dict):
        raise FormatError(f"{path} does not hold a JSON object")
    return value


def _strings(config: dict[str, Any]) -> Iterator[str]:
    for value in config.values():
        if isinstance(value, dict):
            yield from _strings(value)
        elif isinstance(value, str):
            yield value


def window_hazard(window: object) -> str:
    """Their attention takes no mask for a single token."""
    return (
        f"OpenCL and Metal ignore the sliding window while they write a reply, so past {window} tokens "
        "only the CPU is right"
    )
