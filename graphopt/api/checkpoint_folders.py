"""Find the checkpoint and the adapter that a command is given, here or on the Hugging Face hub."""

import os
from pathlib import Path
from typing import NamedTuple

from graphopt.api.state import ModelSource
from graphopt.errors import FileError, OptionError, option, path_of
from graphopt.frontends.huggingface.repository_name import repository_of
from graphopt.options import PathLike
from graphopt.storage.atomic_write import refuse_unwritable
from graphopt.storage.stream import Progress


class Folders(NamedTuple):
    checkpoint: Path
    adapter: Path | None
    notes: list[str]


def folders_of(model: PathLike, lora: PathLike | None, output: PathLike, progress: Progress | None) -> Folders:
    """What can be refused is refused before the large download."""
    from graphopt.frontends.huggingface.lora import ADAPTER_CONFIG, adapter_alone, config_of_adapter
    from graphopt.frontends.huggingface.model_folder import INDEX, WHOLE

    out, notes = path_of(output, "the output"), []
    if not out.is_dir():
        refuse_unwritable(out)
    home = out.parent if out.suffix.lower() == ".mnn" and not out.is_dir() else out  # which gets a config.json

    def folder_of(given: PathLike, what: str) -> Path:
        if name := repository_of(given):
            from graphopt.frontends.huggingface import hub  # whose client is slow to import

            folder = (hub.download_checkpoint if what == "model" else hub.download_adapter)(name, progress)
            notes.append(f"{name} is from the Hugging Face hub, and its files are in {folder}")
        else:
            folder = path_of(given, option(what))
        if home.is_dir() and folder.is_dir() and folder.samefile(home):
            raise FileError(f"cannot write {out}: a config.json would go into the folder of an input; choose another")
        return folder

    adapter = None if lora is None else folder_of(lora, "lora")
    if adapter:
        config_of_adapter(adapter)
    checkpoint = folder_of(model, "model")
    if (checkpoint / ADAPTER_CONFIG).exists() and not any((checkpoint / name).exists() for name in (WHOLE, INDEX)):
        raise adapter_alone(checkpoint, os.fspath(model))
    return Folders(checkpoint, adapter, notes)


def reference_for(a: ModelSource, b: ModelSource | None, progress: Progress | None) -> ModelSource:
    """For `verify`: `a` itself, or its folder if it is on the hub. Only a comparison with a folder looks there."""
    if isinstance(b, str | os.PathLike) and os.path.isdir(b) and (name := repository_of(a)):
        from graphopt.frontends.huggingface.hub import download_checkpoint

        return download_checkpoint(name, progress)
    return a


def refuse_adapters(model: object, lora: PathLike | None) -> None:
    """For a model that is not a checkpoint."""
    if isinstance(model, str | os.PathLike) and os.path.isfile(os.path.join(model, "adapter_config.json")):
        from graphopt.frontends.huggingface.lora import adapter_alone

        raise adapter_alone(Path(model), os.fspath(model))
    if lora is not None:
        raise OptionError(
            f"{option('lora')} needs a Hugging Face checkpoint: a folder with a config.json, or OWNER/NAME"
        )
