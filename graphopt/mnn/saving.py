"""Write a model, its weight file and its companions as one safe publication."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from graphopt.errors import FileError, GraphoptError, OptionError, UnsupportedError, file_errors, naming
from graphopt.flatbuf.table import changed
from graphopt.mnn.document import Document
from graphopt.mnn.fingerprint import Fingerprint, shared_file_of, stamped
from graphopt.mnn.json_form import to_json
from graphopt.mnn.llm import LLM_CONFIG, LlmFolder, cache_patterns, json_payload, llm_folder_around, open_llm_folder
from graphopt.mnn.model_file import read_net
from graphopt.mnn.records import external_of, records
from graphopt.mnn.stored_form import StoredForm, encode_model, refuse_uncarriable_fields, stored_form
from graphopt.mnn.tables import Net
from graphopt.mnn.weight_files import default_weight_path
from graphopt.storage.payload import FileRange, Payload
from graphopt.storage.publish import Publication, publishing
from graphopt.storage.source import SourceFile, checked_meanwhile
from graphopt.storage.stream import Progress

MAX_ALIGN = 1 << 24
# Weights, samples, recipes and sources: an output that lands on one of these is a slip of the hand.
_NOT_MODELS = {".weight", ".npz", ".toml", ".json", ".py", ".onnx", ".safetensors"}
# llm.mnn.json spells out each inline weight as text.
_MAX_INLINE_BYTES_IN_JSON = 16 << 20


@dataclass
class Written:
    model_bytes: int = 0
    weight_bytes: int | None = None  # None without a weight file
    shared_bytes: int = 0
    other_files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def save_document(
    document: Document,
    path: Path,
    *,
    align: int = 1,
    always_weight_file: bool = False,
    prepare: Callable[[], None] = lambda: None,
    approve: Callable[[Path], None] = lambda staged: None,
    progress: Progress | None = None,
) -> Written:
    """Write each record where `document.external` puts it.

    `prepare` runs first, while the input's fingerprint is being checked. `approve` gets the finished model before
    anything is replaced, and raises to stop that.
    """
    refuse_unsavable(document, align)
    with publishing(path, progress) as publication:
        with checked_meanwhile(document.sources):
            prepare()
            written = _Stager(document, path, publication).stage(align, always_weight_file)
        approve(publication.staged / path.name)
        # If we die between two renames, a new model beside old weights is caught by its fingerprint. But an
        # inline model does not mind what lies beside it, so it stays until its successor's weights are in place.
        replaces_inline_model = is_input(document, path) and not document.weight_sources
        publication.commit(main_first=not replaces_inline_model)
    return written


def place_for(document: Document, output: Path) -> Path:
    """Where the model goes. A language model may be given a folder, which need not exist yet."""
    came_so = document.came_as_a_folder or document.checkpoint
    is_folder = output.is_dir() or (came_so and output.suffix.lower() != ".mnn")
    if not (document.llm and is_folder) or output == document.path:
        return output
    if output.is_file():
        raise FileError(f"cannot write the folder {output}: it is a file")
    return output / document.llm.model_path.name


@contextmanager
def folder_for(path: Path) -> Iterator[None]:
    """Make the folder that `path` is in. If that is new and stays empty, as after a failure, it goes again."""
    is_new = not path.parent.exists()
    with file_errors("make the folder", path.parent):
        path.parent.mkdir(exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            if is_new:
                path.parent.rmdir()


def refuse_unsavable(document: Document, align: int) -> None:
    if not 1 <= align <= MAX_ALIGN:
        raise OptionError(f"--align must be between 1 and {MAX_ALIGN:,}, not {align}")
    with naming(document.name):
        refuse_uncarriable_fields(document.net)


def refuse_to_break_a_set(weight_path: Path, rewritten: Collection[str]) -> None:
    """Raise if a model in that folder, other than those of these names, shares that weight file."""
    for other in sorted(weight_path.parent.iterdir()) if weight_path.exists() else ():
        if other.name not in rewritten and other.suffix.lower() not in _NOT_MODELS and other.is_file():
            try:
                name = shared_file_of(read_net(SourceFile(other)))
            except GraphoptError:
                continue
            if name and (theirs := other.with_name(name)).exists() and theirs.samefile(weight_path):
                raise FileError(
                    f"cannot write {weight_path}: {other} shares it; name that model too, or choose another output"
                )


def is_input(document: Document, path: Path) -> bool:
    """Whether `path` is the name that the model was loaded by. A link to it is another name."""
    source = document.path
    same_name = source is not None and os.path.normcase(source.name) == os.path.normcase(path.name)
    return same_name and _beside_input(document, path)


def _beside_input(document: Document, path: Path) -> bool:
    return document.path is not None and document.path.parent.is_dir() and document.path.parent.samefile(path.parent)


class _Stager:
    def __init__(self, document: Document, path: Path, publication: Publication) -> None:
        self._document = document
        self._path = path
        self._publication = publication
        self._in_place = is_input(document, path)
        self._beside_input = _beside_input(document, path)

    def stage(self, align: int, always_weight_file: bool) -> Written:
        document, net, path = self._document, self._document.net, self._path
        external = [record for record in records(net) if document.is_external(record)]
        form = stored_form(document, external, align)
        weight_path = default_weight_path(path)
        written = Written(shared_bytes=form.shared_bytes)
        needs_weight_file = bool(external) or always_weight_file
        companions: dict[str, Payload] = {}
        # An inline language model beside its old weight file still finds its embeddings there.
        old_files_serve = self._beside_input and not needs_weight_file and _embeddings_unchanged(document.llm)
        if not document.llm and needs_weight_file and path.exists():
            refuse_to_replace_a_language_model(path)
        if document.llm and not old_files_serve:
            with naming(document.name):
                companions = self._llm_files(document.llm, form)
            if not external:
                written.notes.append(f"{weight_path} holds no weights of the model, but MNN's LLM engine needs it")
            needs_weight_file = True
        for name in [path.name, *companions, *([weight_path.name] if needs_weight_file else [])]:
            self._protect_input(path.with_name(name))
        if needs_weight_file and path.suffix.lower() != ".mnn":  # no shared file has a name that ends in .mnn.weight
            refuse_to_break_a_set(weight_path, [path.name])

        # With nothing external, the model can pass MNN's limits; that must show before a byte is written.
        with naming(path):
            model = None if external else encode_model(net)
        if needs_weight_file:
            written.weight_bytes = form.layout.size
            self._publication.write(weight_path.name, form.layout.payloads, hasher := xxhash.xxh3_128())
            if external and (info := stamped(net, Fingerprint(form.layout.size, hasher.hexdigest()))):
                form.substitutes[net] = changed(net, extraInfo=info)
            elif external:
                written.notes.append("no fingerprint was stored: the model's metadata is in a form that is not MNN's")
        if self._in_place and document.shared_file:
            written.notes.append(f"it no longer shares {document.shared_file}, which was left as it is for the others")
        elif self._in_place and document.weight_sources and not (needs_weight_file or document.llm):
            written.notes.append(f"the model no longer uses {document.weight_sources[0].path}, which was left as it is")
        with naming(path):
            model = model or encode_model(net, form.substitutes)
        self._publication.write(path.name, model)
        written.model_bytes = sum(payload.nbytes for payload in model)
        for name, payload in companions.items():
            self._publication.write(name, [payload])
            written.other_files.append(str(path.with_name(name)))
        written.notes += _cache_notes(document.llm, path)
        if document.llm and document.llm.config_path.name in companions:
            written.notes += _unused_config_notes(document.llm, path)
        return written

    def _protect_input(self, target: Path) -> None:
        if self._in_place or not target.exists():
            return
        for source in self._document.sources:
            if source.path.exists() and target.samefile(source.path):
                raise FileError(f"cannot write {target}: {self._document.name} still needs it; choose another output")
        if target == self._path and target.suffix.lower() in _NOT_MODELS:
            raise FileError(f"cannot write {target}: a model would replace a {target.suffix} file; choose another")

    def _llm_files(self, llm: LlmFolder, form: StoredForm) -> dict[str, Payload]:
        """What else must be written for the folder to run."""
        name = self._path.name
        files: dict[str, Payload] = {}
        if llm.new_files is not None:
            if llm.tied_layer and not llm.embeddings:
                raise UnsupportedError(f"'{llm.tied_layer}' is its token table too, and so cannot stay float32")
            files |= llm.new_files
        elif self._in_place:
            _refuse_if_weights_are_borrowed(llm)
        elif self._beside_input:
            if llm.updated_configs(llm.model_path.name, form.embeddings_offset):
                raise UnsupportedError(
                    f"it and {name} would need different offsets in the one {llm.tie_path.name}; "
                    "work in place, or write to another folder"
                )
            return files
        else:
            for companion in llm.companions():
                source = SourceFile(companion)
                files[companion.name] = FileRange(source, 0, source.size)
        files |= llm.updated_configs(name, form.embeddings_offset)
        if name in files or name + ".weight" in files:
            raise UnsupportedError(f"the folder has another use for the name {name}; choose another output")
        if not self._in_place:
            self._refuse_to_break_other_llm(files)

        target_json = self._path.with_name(name + ".json")
        if llm.json_path.is_file() or target_json.is_file():
            document = self._document
            inline = sum(record.nbytes for record in records(document.net) if not document.is_external(record))
            if inline <= _MAX_INLINE_BYTES_IN_JSON:
                files[target_json.name] = json_payload(to_json(document.net, form.substitutes))
            elif target_json.is_file():
                raise UnsupportedError(f"{target_json} would go stale, and can't hold inline weights; remove it first")
        return files

    def _refuse_to_break_other_llm(self, files: dict[str, Payload]) -> None:
        """Replacing an earlier output is fine. Replacing the files of whatever else lives in that folder is not."""
        if not self._path.exists():
            for name, payload in files.items():
                target = self._path.with_name(name)
                if target.is_file():
                    there = SourceFile(target)
                    if there.size != payload.nbytes or FileRange(there, 0, there.size).digest() != payload.digest():
                        raise FileError(f"cannot write {target}: it belongs to another model; choose an empty folder")


def _cache_notes(llm: LlmFolder | None, path: Path) -> list[str]:
    """A copy inherits `tmp_path`, and what it replaces may have had another. A folder's models share one cache."""
    folders = [llm] if llm else []
    with suppress(GraphoptError):  # a broken configuration has run nothing
        if path.exists() and (replaced := llm_folder_around(path)):
            folders.append(replaced)
    harm = "or MNN's LLM engine will go on using the old weights, and may answer gibberish"
    if files := [file for folder in folders for file in folder.cache_files(path.parent)]:
        return [f"delete the stale mmap cache {cache_patterns(files)}, {harm}"]
    places = dict.fromkeys(place for folder in folders if (place := folder.cache_folder()))
    return [f"if this model ran with `use_mmap`, delete *.static in its `tmp_path` ({at}), {harm}" for at in places]


def _unused_config_notes(llm: LlmFolder, path: Path) -> list[str]:
    unused = path.with_name(LLM_CONFIG)
    if llm.config_path.name == LLM_CONFIG or not unused.is_file():
        return []
    return [f"{unused} was left as it is, since config.json names {llm.config_path.name}; start from config.json"]


def _embeddings_unchanged(llm: LlmFolder | None) -> bool:
    return llm is None or llm.embeddings is None or not llm.embeddings.settings


def _refuse_if_weights_are_borrowed(llm: LlmFolder) -> None:
    """A LoRA model has no weight file of its own: the engine gives it the base model's."""
    for other in sorted(llm.folder.glob("*.mnn")):
        if other.name != llm.model_path.name and not default_weight_path(other).exists():
            try:
                net = read_net(SourceFile(other))
            except GraphoptError:
                continue
            if any(external_of(record.table) and record.op.externalPath is None for record in records(net)):
                raise UnsupportedError(
                    f"{other} has no weight file of its own, so it relies on the offsets in {llm.weight_path}; "
                    "write to another folder"
                )


def refuse_to_replace_a_language_model(path: Path) -> None:
    folder = open_llm_folder(path, Net())
    if folder and folder.tie():
        raise UnsupportedError(
            f"{path} is the model of an LLM folder, whose {folder.tie_path.name} would no longer fit; "
            "choose another output"
        )
