"""Labels and normalization, from the metadata of a TFLite file and from the zip after it."""

import io
import zipfile
import zlib
from contextlib import nullcontext, suppress

import numpy as np

from graphopt.errors import FormatError, LimitError
from graphopt.frontends.tflite import tables as t
from graphopt.frontends.tflite.model import TfliteModel, clean
from graphopt.mnn.metadata import FINGERPRINT_KEY, normalization_keys
from graphopt.text import some_names
from graphopt.wire.flatbuf.reader import read

_MAX_BYTES = 16 << 20  # of the metadata, and of all the files together
_LABELS = t.AssociatedFileType.TENSOR_AXIS_LABELS, t.AssociatedFileType.TENSOR_VALUE_LABELS
_ZIP_ERRORS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError, OverflowError


def metadata_of(model: TfliteModel) -> tuple[dict[str, str], list[str]]:
    """Also returns notes on what was left out. The model runs without any of this, so damage here is no error."""
    notes: list[str] = []
    files, texts = _text_files(model, notes), dict[str, str]()
    try:
        graph = _description(model)
    except (FormatError, LimitError) as error:
        graph = t.SubGraphMetadata()
        notes.append(f"its metadata is left out, since it cannot be read: {error}")
    described = [*(graph.input_tensor_metadata or ()), *(graph.output_tensor_metadata or ())]
    named = [clean(file.name) for about in described for file in about.associated_files or () if file.name]
    if not notes and (missing := [name for name in dict.fromkeys(named) if name not in files]):
        notes.append(
            f"its metadata names {some_names(missing, 3)}, which the result lacks, since the zip at its end is "
            "missing, incomplete or cut short; get the file again"
        )

    inputs, outputs = ({number: name for name, number in ports.items()} for ports in (model.inputs, model.outputs))
    for number, about in zip(model.main.inputs or (), graph.input_tensor_metadata or (), strict=False):
        for step in (unit.options for unit in about.process_units or ()):
            if number in inputs and isinstance(step, t.NormalizationOptions) and step.mean and step.std:
                mean, std = normalization_keys(inputs[number])
                texts |= {mean: _listed(step.mean), std: _listed(step.std)}
    for number, about in zip(model.main.outputs or (), graph.output_tensor_metadata or (), strict=False):
        labels = [file.name for file in about.associated_files or () if file.type in _LABELS and file.name in files]
        if labels and labels[0] and number in outputs:  # any others are translations
            texts[f"{outputs[number]}.labels"] = files.pop(labels[0])
    return files | texts, notes


def _listed(numbers: list[float]) -> str:
    return ",".join(str(np.float32(number)) for number in numbers)


def _description(model: TfliteModel) -> t.SubGraphMetadata:
    for entry in model.root.metadata or ():
        if entry.name == "TFLITE_METADATA":
            if (data := model.buffer(entry.buffer)).nbytes > _MAX_BYTES:
                raise LimitError(f"it has more than {_MAX_BYTES >> 20} MiB")
            return (read(t.ModelMetadata, data.read()).subgraph_metadata or [t.SubGraphMetadata()])[0]
    return t.SubGraphMetadata()


def _text_files(model: TfliteModel, notes: list[str]) -> dict[str, str]:
    stored, files, left_out, room = model.stored, {}, [], _MAX_BYTES
    with nullcontext(io.BytesIO(stored)) if isinstance(stored, bytes) else stored.opened() as file:
        try:
            if not zipfile.is_zipfile(file):
                return {}
            with zipfile.ZipFile(file) as archive:
                for entry in (entry for entry in archive.infolist() if entry.filename and not entry.is_dir()):
                    # Only these two methods unpack in pieces of a bounded size.
                    is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                    if is_bounded and entry.file_size <= room and entry.filename != FINGERPRINT_KEY:
                        room -= entry.file_size
                        with archive.open(entry) as member, suppress(UnicodeDecodeError):
                            files[entry.filename] = member.read(entry.file_size).decode("utf-8-sig")
                    if entry.filename not in files:
                        left_out.append(entry.filename)
        except _ZIP_ERRORS as error:
            notes.append(f"the zip at its end is left out, since it cannot be read: {error}")
            return {}
    if left_out:
        limit = f"{_MAX_BYTES >> 20} MiB"
        notes.append(f"of its zip, only UTF-8 text up to {limit} is kept, which leaves out {some_names(left_out, 3)}")
    return files
