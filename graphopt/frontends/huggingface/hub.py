"""Download what `convert` reads of a repository, and nothing else. The weights come last, if the rest allows them."""

from collections.abc import Callable, Iterable
from pathlib import Path

from graphopt.errors import FileError, FormatError, naming
from graphopt.frontends.huggingface.embeddings.families import architecture_in
from graphopt.frontends.huggingface.embeddings.modules import TRANSFORMER_FILES, modules_of
from graphopt.frontends.huggingface.families import architecture_of
from graphopt.frontends.huggingface.hub_client import Repository
from graphopt.frontends.huggingface.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_alone
from graphopt.frontends.huggingface.lora_config import LoraConfig
from graphopt.frontends.huggingface.model_folder import (
    GENERATION,
    INDEX,
    OLD_TOKENIZER_FILES,
    TOKENIZER_FILES,
    WHOLE,
    shards_of,
)
from graphopt.llm.folder import CONFIG, MODULES, read_json
from graphopt.storage.journal import is_plain_name
from graphopt.storage.stream import Progress
from graphopt.weights.tensors import parse_json


def download_checkpoint(name: str, progress: Progress | None) -> Path:
    """Returns its folder, in the cache."""
    repository = Repository(name, progress)
    has_config, has_modules, has_adapter = map(repository.fetch, (CONFIG, MODULES, ADAPTER_CONFIG))
    if has_adapter and not has_config:
        raise adapter_alone(repository.folder, name)
    if has_modules:
        _fetch_sentence_model(repository)
    elif has_config:
        with naming(name):
            architecture = architecture_of(read_json(repository.folder / CONFIG))
        if not repository.fetch("tokenizer.json"):
            raise FormatError(f"{name} has no tokenizer.json, which graphopt needs")
        _fetch_each(repository, [*TOKENIZER_FILES, GENERATION])
        if not _fetch_weights(repository, "", architecture.leaves_out):
            raise adapter_alone(repository.folder, name) if has_adapter else _no_weights(name)
    else:
        raise FileError(f"{name} is not a folder here, and the hub has no checkpoint of that name with a {CONFIG}")
    return repository.folder


def download_adapter(name: str, progress: Progress | None) -> Path:
    """Likewise."""
    repository = Repository(name, progress)
    if not repository.fetch(ADAPTER_CONFIG):
        raise FileError(
            f"{name} is not a folder here, and the hub has no adapter of that name with an {ADAPTER_CONFIG}"
        )
    with naming(name):
        LoraConfig(read_json(repository.folder / ADAPTER_CONFIG))
    _fetch_each(repository, [*TOKENIZER_FILES, GENERATION])
    if not (repository.folder / "tokenizer.json").exists():
        _fetch_each(repository, OLD_TOKENIZER_FILES)  # so that they are refused, and not overlooked
    if repository.fetch(MODULES):
        _fetch_sentence_model(repository, is_adapter=True)
    if not repository.fetch(ADAPTER_WEIGHTS):
        raise FormatError(f"{name} has no {ADAPTER_WEIGHTS}, and a pickled adapter_model.bin is not read")
    return repository.folder


def _fetch_each(repository: Repository, files: Iterable[str], prefix: str = "") -> None:
    """Those that it has."""
    for file in files:
        repository.fetch(prefix + file)


def _fetch_weights(repository: Repository, prefix: str, leaves_out: Callable[[str], bool]) -> bool:
    if repository.fetch(prefix + WHOLE):
        return True
    if not repository.fetch(prefix + INDEX):
        return False
    for shard in shards_of(repository.folder / prefix / INDEX, leaves_out):
        if not repository.fetch(prefix + shard):
            raise FormatError(f"{repository.name} lacks {shard}, which its {INDEX} names")
    return True


def _no_weights(name: str) -> FormatError:
    return FormatError(f"{name} has neither {WHOLE} nor {INDEX}, and weights in other formats are not read")


def _fetch_sentence_model(repository: Repository, is_adapter: bool = False) -> None:
    repository.fetch("config_sentence_transformers.json")
    modules = parse_json((repository.folder / MODULES).read_bytes(), f"{MODULES} of {repository.name}")
    with_weights = []
    for module in modules if isinstance(modules, list) else [modules]:
        match module:
            case {"path": str(path), "type": str(kind)} if not path or is_plain_name(path):
                prefix = f"{path}/" if path else ""
            case _:
                raise FormatError(f"{MODULES} of {repository.name} must list modules in its own subfolders")
        repository.fetch(prefix + CONFIG)
        if kind.endswith(".Transformer"):
            _fetch_each(repository, [*TOKENIZER_FILES, "vocab.txt", "added_tokens.json", *TRANSFORMER_FILES], prefix)
        if kind.endswith(".Dense") or (kind.endswith(".Transformer") and not is_adapter):
            with_weights.append(prefix)
    with naming(repository.name):
        found = modules_of(repository.folder)
        if not is_adapter:
            architecture_in(found)
    for prefix in with_weights:
        if not _fetch_weights(repository, prefix, lambda name: False):
            raise _no_weights(f"{repository.name}/{prefix}".rstrip("/"))
