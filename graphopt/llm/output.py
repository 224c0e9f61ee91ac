"""The files that are written with a language model, and those that writing it makes stale."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from graphopt.errors import FileError, GraphoptError, UnsupportedError, naming, option
from graphopt.external.ownership import StoredModel
from graphopt.external.stored_form import StoredForm
from graphopt.external.weight_files import default_weight_path
from graphopt.external.writer import Objections, Written, stage_model
from graphopt.llm.folder import (
    CONFIG,
    LLM_CONFIG,
    VECTOR,
    LlmFolder,
    cache_patterns,
    json_payload,
    llm_folder_around,
    llm_folder_of,
    read_json,
)
from graphopt.mnn.document import Document
from graphopt.mnn.json_form import to_json
from graphopt.mnn.records import records
from graphopt.storage.atomic_write import AtomicWrite
from graphopt.storage.overwrite import OverwritePolicy, whole_file
from graphopt.storage.payload import Payload, same_bytes

# In llm_config.json: the settings that `convert` put in config.json. Those that differ from them are the user's.
DEFAULTS = "graphopt_defaults"
_FILE_KEYS = ("llm_model", "llm_weight", "llm_config", "tokenizer_file", "embedding_file", "tie_embeddings")
_ROUNDING_KEYS = ("memory", "dynamic_option", "attention_mode", "quant_qkv")  # of activations
_ARCHITECTURE_KEYS = ("model_type", "hidden_size", "layer_nums")
# llm.mnn.json spells out each inline weight as text.
_MAX_INLINE_BYTES_IN_JSON = 16 << 20
_STALE = "MNN's LLM engine would go on using the old weights from its mmap cache"


class LlmOutput:
    """A language model on its way to `path`."""

    def __init__(self, document: Document, path: Path) -> None:
        llm = llm_folder_of(document)
        assert llm is not None
        self._document, self._llm, self._path = document, llm, path
        self._in_place = document.is_stored_at(path)
        self._beside_input = document.is_stored_at(path.with_name(self._llm.model_path.name))
        self._existing = _folder_around(path)
        self._notes: list[str] = []

    @cached_property
    def replaces_the_same_model(self) -> bool:
        """Whether the folder holds the input itself, or what this same work wrote earlier."""
        old, new = self._existing, self._llm
        if self._in_place:
            return True
        if not (old and old.names_the_model) or any(old.setting(k) != new.setting(k) for k in _ARCHITECTURE_KEYS):
            return False
        if new.new_files is not None:
            return old.setting(DEFAULTS) is not None or StoredModel(self._path).biz_code == "graphopt"
        with suppress(GraphoptError):
            return same_bytes(old.file(old.tokenizer_file), new.file(new.tokenizer_file))
        return False

    @cached_property
    def _own_files(self) -> set[str]:
        """The names of the files that belong to the model that is replaced."""
        old = self._existing
        if not (old and self.replaces_the_same_model):
            return set()
        names = {self._path.name, old.json_path.name, *old.configs, old.tokenizer_file, old.table_file}
        with suppress(GraphoptError):
            names |= {path.name for path in old.other_files()}
        return names

    def objection(self, path: Path) -> str | None:
        return None if self._in_place or path.name in self._own_files else "it belongs to another model"

    def refuse_early(self, policy: OverwritePolicy) -> None:
        for name in self._llm.configs if self._llm.new_files is not None else ():
            policy.check(self._path.with_name(name), self.objection)

    def stage(
        self, form: StoredForm, write: AtomicWrite, objections: Objections, with_weights: bool
    ) -> tuple[Written, list[str], list[str]]:
        """Stage the model and all that the folder needs in order to run. Also returns the other files, and notes."""
        is_inline = not (with_weights or form.external_records > 0)
        # An inline model that stays beside its old weight file still finds its token table there.
        needs_own_files = not (is_inline and self._beside_input and not self._llm.table_changes)
        with naming(self._document.name):
            others = self._stage_other_files(form, write) if needs_own_files else []
        if is_inline and needs_own_files:
            weights = default_weight_path(self._path)
            self._notes.append(f"{weights} holds no weights of the model, but MNN's LLM engine needs it")
        written = stage_model(self._document, form, self._path, write, objections, with_weights=needs_own_files)
        return written, [*others, *self._stage_json_form(form, write)], self._notes

    def _stage_other_files(self, form: StoredForm, write: AtomicWrite) -> list[str]:
        llm, name = self._llm, self._path.name
        if llm.tied_layer and llm.new_files is not None and not llm.token_table:
            raise UnsupportedError(f"'{llm.tied_layer}' is its token table too, and so cannot stay float32")
        if self._beside_input and not self._in_place:
            if llm.configs != llm.updated_configs(llm.model_path.name, form.token_table_offset):
                raise UnsupportedError(
                    f"it and {name} would need different offsets in the one {llm.tie_path.name}; "
                    "work in place, or write to another folder"
                )
            return []
        files = self._companions() | self._configs(form)
        if name in files or name + ".weight" in files:
            raise UnsupportedError(f"the folder has another use for the name {name}; choose another output")
        for file_name, payload in files.items():
            write.write(file_name, [payload], self.objection)
        if (old := self._existing) and self.replaces_the_same_model and not self._in_place:
            for unused in {old.tokenizer_file, old.table_file} - files.keys():
                if Path(unused).name == unused and self._path.with_name(unused).is_file():
                    write.remove_if_possible(unused, self.objection)
        self._note_unused_config(files)
        return [str(self._path.with_name(file_name)) for file_name in files]

    def _companions(self) -> dict[str, Payload]:
        if self._llm.new_files is not None:
            return dict(self._llm.new_files)
        return {} if self._in_place else {path.name: whole_file(path) for path in self._llm.other_files()}

    def _configs(self, form: StoredForm) -> dict[str, Payload]:
        """Those that differ from the ones that would otherwise be there."""
        llm, old = self._llm, self._existing
        # In place, start from the files as they are now: the user may have edited them since the model was loaded.
        base = old.configs if old and self._in_place and old.configs.keys() == llm.configs.keys() else llm.configs
        configs = llm.updated_configs(self._path.name, form.token_table_offset, base)
        if llm.new_files is not None:
            defaults = {key: value for key, value in configs[CONFIG].items() if key not in _FILE_KEYS}
            configs[LLM_CONFIG] |= {DEFAULTS: defaults}
        if old and self.replaces_the_same_model and not self._in_place and CONFIG in configs:
            settings = self._without_rounding(self._settings_of_the_user(old), configs[CONFIG])
            if kept := [key for key, value in settings.items() if configs[CONFIG].get(key) != value]:
                self._notes.append(f"these settings were kept from the {CONFIG} that was there: {', '.join(kept)}")
            configs[CONFIG] |= settings
        files = {}
        for name, config in configs.items():
            if config != base[name] or llm.new_files is not None:
                if (llm.folder / name).parent != llm.folder:
                    raise UnsupportedError(f"{name} must change too, but is in a subfolder; move it beside the model")
                files[name] = json_payload(config)
        return files

    def _without_rounding(self, settings: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """An embedding model's vectors were measured with its own settings for these, so the old ones must go."""
        if VECTOR not in (self._document.net.outputName or ()):
            return settings
        if reset := [key for key in _ROUNDING_KEYS if key in settings and settings[key] != new.get(key)]:
            self._notes.append(
                f"these settings were not kept from the {CONFIG} that was there, since they change the vectors: "
                f"{', '.join(reset)}"
            )
        return {key: value for key, value in settings.items() if key not in _ROUNDING_KEYS}

    def _settings_of_the_user(self, old: LlmFolder) -> dict[str, Any]:
        defaults = old.setting(DEFAULTS)
        if not isinstance(defaults, dict):
            defaults = {} if self._llm.new_files is None else _unrecorded_defaults(self._llm.folder)
        settings = old.configs.get(CONFIG, {}).items()
        return {key: value for key, value in settings if key not in _FILE_KEYS and (key, value) not in defaults.items()}

    def _stage_json_form(self, form: StoredForm, write: AtomicWrite) -> list[str]:
        """Write `llm.mnn.json` anew, or remove it if it cannot hold the model."""
        document, target = self._document, self._path.with_name(self._path.name + ".json")
        if target.is_file() or (self._llm.json_path.is_file() and not self._beside_input):
            inline = sum(record.nbytes for record in records(document.net) if not document.is_external(record))
            if inline <= _MAX_INLINE_BYTES_IN_JSON:
                payload = json_payload(to_json(document.net, form.substitutes))
                write.write(target.name, [payload], self.objection)
                return [str(target)]
            write.remove(target.name, self.objection)
        return []

    def _note_unused_config(self, files: dict[str, Payload]) -> None:
        used, unused = self._llm.config_path.name, self._path.with_name(LLM_CONFIG)
        if used in files and used != LLM_CONFIG and unused.is_file():
            self._notes.append(f"{unused} was left as it is, since {CONFIG} names {used}; start from {CONFIG}")


def _unrecorded_defaults(checkpoint: Path) -> dict[str, Any]:
    """A folder from graphopt 0.1 has no record. Its sampling settings were copied from the checkpoint."""
    generation = checkpoint / "generation_config.json"
    return {"sampler_type": "mixed", **(read_json(generation) if generation.is_file() else {})}


def _folder_around(path: Path) -> LlmFolder | None:
    with suppress(GraphoptError):  # a broken configuration has run nothing
        return llm_folder_around(path)
    return None


def language_model_objection(path: Path) -> str | None:
    """To replacing the model at `path` by one that comes without a configuration."""
    folder = _folder_around(path)
    if folder and folder.names_the_model:
        return f"it is another language model, which belongs with this folder's {folder.config_path.name}"
    return None


def stale_caches(llm: LlmFolder | None, path: Path, force: bool) -> list[Path]:
    """The files of the engine's mmap cache that writing `path` must remove. Raises FileError if it may not."""
    files = list(dict.fromkeys(file for each in _cache_owners(llm, path) for file in each.cache_files(path.parent)))
    outside = [file for file in files if not file.parent.resolve().is_relative_to(path.parent.resolve())]
    if outside and not force:
        raise FileError(
            f"cannot write {path}: {_STALE}, {cache_patterns(outside)}. That is outside the model's folder, "
            f"so delete it yourself, or pass {option('force', True)} to have it deleted"
        )
    return files


def remove_stale_caches(llm: LlmFolder | None, path: Path, write: AtomicWrite, force: bool) -> list[str]:
    """Have the write remove the engine's mmap cache, and return notes on one that may lie out of sight."""
    files = stale_caches(llm, path, force)
    for file in files:
        write.remove_cache(file)
    places = () if files else dict.fromkeys(filter(None, (each.cache_folder() for each in _cache_owners(llm, path))))
    return [f"if this model ran with `use_mmap`, delete *.static in its `tmp_path` ({at}): {_STALE}" for at in places]


def _cache_owners(llm: LlmFolder | None, path: Path) -> list[LlmFolder]:
    """A copy inherits `tmp_path`, and what it replaces may have had another. A folder's models share one cache."""
    return [folder for folder in (llm, _folder_around(path) if path.exists() else None) if folder]
