"""A model's files as bytes."""

from __future__ import annotations

from graphopt.api.options import SaveOptions
from graphopt.api.save import document_to_save
from graphopt.api.signature import public
from graphopt.api.state import ModelSource, state_of
from graphopt.errors import UnsupportedError, naming
from graphopt.external.externalize import externalize
from graphopt.external.inline import inline
from graphopt.external.writer import pair_in_memory
from graphopt.files.load import LoadOptions
from graphopt.wire.flatbuf import writer
from graphopt.wire.flatbuf.table import Table


@public(loading=LoadOptions)
def to_bytes(model: ModelSource | Table, *, loading: LoadOptions) -> bytes:
    """The bytes of a .mnn file with all the model's weights inline. They equal what `inline` writes.

    Args:
        model: A path, bytes or a Model; or a `Net` that you have built, which is encoded just as it is.

    Returns:
        The bytes.

    Raises:
        LimitError: The model would be 2 GiB or more. Use `to_external_bytes`.
        WeightFileError: Its weight file is missing or wrong.
    """
    if isinstance(model, Table):
        return writer.to_bytes(model)
    document = document_to_save(state_of(model, loading))
    inline(document)
    document.companions = None
    with naming(document.name):
        return pair_in_memory(document, align=1)[0]


@public(saving=SaveOptions.pick("min_elements", "align"), loading=LoadOptions)
def to_external_bytes(model: ModelSource, *, saving: SaveOptions, loading: LoadOptions) -> tuple[bytes, bytes]:
    """The bytes of a .mnn file and of its weight file. They equal what `externalize` writes.

    Args:
        model: A path, bytes or a Model.

    Returns:
        The model's bytes, then the weight file's. `load(model, weights=weights)` reads them again.

    Raises:
        UnsupportedError: It is the model of an LLM folder, whose other files would have to change too.
        WeightFileError: Its weight file is missing or wrong.
    """
    document = document_to_save(state_of(model, loading))
    if document.companions:
        raise UnsupportedError(f"{document.name} is the model of an LLM folder, whose other files must change with it")
    externalize(document, saving.min_elements)
    with naming(document.name):
        return pair_in_memory(document, saving.align)
