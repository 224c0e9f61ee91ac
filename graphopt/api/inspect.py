"""Ask about models without running them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphopt.api.options import ModelOptions, PageOptions
from graphopt.api.signature import public
from graphopt.api.state import HasState, ModelSource, document_of
from graphopt.errors import naming
from graphopt.files.load import Loader, LoadOptions
from graphopt.files.tflite_file import is_tflite
from graphopt.mnn.model_file import is_onnx

if TYPE_CHECKING:
    from graphopt.analysis.check.report import CheckReport
    from graphopt.analysis.diff.report import DiffReport
    from graphopt.analysis.inspect import InspectReport


@public()
def inspect(model: ModelSource) -> InspectReport:
    """Describe a model: its inputs, outputs, ops and weights. Its weight file is not opened, and need not exist.

    Args:
        model: A path, bytes or a Model. Of an ONNX or TFLite model, the report also says whether it converts.

    Returns:
        An InspectReport.

    Raises:
        FileError: The file cannot be read.
        FormatError: It is damaged, or is not a model.
    """
    from graphopt.analysis.inspect import inspect_document

    if isinstance(model, HasState):
        return inspect_document(document_of(model))
    if is_tflite(model):
        from graphopt.analysis.inspect_tflite import inspect_tflite
        from graphopt.frontends.tflite.model import TfliteModel

        tflite = TfliteModel(model)
        with naming(tflite.name):
            return inspect_tflite(tflite)
    if is_onnx(model):
        from graphopt.analysis.inspect_onnx import inspect_onnx
        from graphopt.frontends.onnx.model import OnnxModel, name_of

        with naming(name_of(model)):
            return inspect_onnx(OnnxModel(model))
    return inspect_document(Loader(open_weights=False).load(model))


@public(target=ModelOptions.pick("min_runtime"), loading=LoadOptions)
def check(model: ModelSource, *, target: ModelOptions, loading: LoadOptions) -> CheckReport:
    """Look for anything that would crash MNN or make it answer wrongly, without running the model.

    Args:
        model: A path, bytes or a Model.

    Returns:
        A CheckReport. Its `ok` is False if there is an error among its `findings`.

    Raises:
        FileError: The file cannot be read.
        FormatError: It is not a model at all.
    """
    from graphopt.analysis.check.checker import check_model

    source = document_of(model, loading) if isinstance(model, HasState) else model
    return check_model(source, target.min_runtime, loading)


@public(page=PageOptions, loading=LoadOptions.without("weights"))
def diff(a: ModelSource, b: ModelSource, *, page: PageOptions, loading: LoadOptions) -> DiffReport:
    """Compare two models' ops and weights. How each is stored makes no difference.

    Args:
        a: A path, bytes or a Model.
        b: The same.

    Returns:
        A DiffReport. Its `same` is True if there is no difference.

    Raises:
        FormatError: A model is damaged.
        WeightFileError: A weight file is missing or wrong.
        FileError: A file cannot be read, or the page may not be replaced.
    """
    from graphopt.analysis.diff.compare import diff_documents
    from graphopt.analysis.html.writer import page_at

    with page_at(page.html, page.force) as write:
        comparison = diff_documents(document_of(a, loading), document_of(b, loading))
        if write:
            from graphopt.analysis.diff.page import diff_page

            write(diff_page(comparison))
    return comparison.report
