"""Move, check and rewrite the weights and graphs of MNN models.

The public interface is the names listed here, and the tables in `graphopt.mnn.tables`.
Each is imported on first use, because start-up is half the time of a command on a small model.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphopt.analysis.check.report import CheckReport as CheckReport
    from graphopt.analysis.diff.report import DiffReport as DiffReport
    from graphopt.analysis.inspect import InspectReport as InspectReport
    from graphopt.analysis.profile.report import ProfileReport as ProfileReport
    from graphopt.analysis.profile.report import SpeedReport as SpeedReport
    from graphopt.analysis.verify.report import VerifyReport as VerifyReport
    from graphopt.api.chat import ChatReport as ChatReport
    from graphopt.api.chat import chat as chat
    from graphopt.api.convert import convert as convert
    from graphopt.api.convert import from_onnx as from_onnx
    from graphopt.api.cut import cut as cut
    from graphopt.api.embed import Embedder as Embedder
    from graphopt.api.embed import embed as embed
    from graphopt.api.externalize import externalize as externalize
    from graphopt.api.externalize import externalize_together as externalize_together
    from graphopt.api.externalize import inline as inline
    from graphopt.api.inspect import check as check
    from graphopt.api.inspect import diff as diff
    from graphopt.api.inspect import inspect as inspect
    from graphopt.api.model import Model as Model
    from graphopt.api.model import load as load
    from graphopt.api.optimize import list_passes as list_passes
    from graphopt.api.optimize import optimize as optimize
    from graphopt.api.profile import profile as profile
    from graphopt.api.quantize import quantize as quantize
    from graphopt.api.reports import SaveReport as SaveReport
    from graphopt.api.reports import SetReport as SetReport
    from graphopt.api.run import Runner as Runner
    from graphopt.api.run import run as run
    from graphopt.api.serialize import to_bytes as to_bytes
    from graphopt.api.serialize import to_external_bytes as to_external_bytes
    from graphopt.api.verify import verify as verify
    from graphopt.api.weights import ImportReport as ImportReport
    from graphopt.api.weights import export_weights as export_weights
    from graphopt.api.weights import import_weights as import_weights
    from graphopt.api.weights import list_weights as list_weights
    from graphopt.errors import *  # noqa: F403
    from graphopt.graph.networkx_graph import Graph as Graph
    from graphopt.passes.reports import CutReport as CutReport
    from graphopt.passes.reports import OptimizeReport as OptimizeReport
    from graphopt.passes.rules import rule as rule
    from graphopt.quantization.reports import QuantizeReport as QuantizeReport
    from graphopt.runtime.options import Verify as Verify
    from graphopt.storage.payload import Payload as Payload
    from graphopt.weights.reports import ExportReport as ExportReport
    from graphopt.weights.reports import WeightsReport as WeightsReport

__version__ = "0.2.0"

_EXPORTS = {
    "analysis.check.report": "CheckReport",
    "analysis.diff.report": "DiffReport",
    "analysis.inspect": "InspectReport",
    "analysis.profile.report": "ProfileReport SpeedReport",
    "analysis.verify.report": "VerifyReport",
    "api.chat": "ChatReport chat",
    "api.convert": "convert from_onnx",
    "api.cut": "cut",
    "api.embed": "Embedder embed",
    "api.externalize": "externalize externalize_together inline",
    "api.inspect": "check diff inspect",
    "api.model": "Model load",
    "api.optimize": "list_passes optimize",
    "api.profile": "profile",
    "api.quantize": "quantize",
    "api.reports": "SaveReport SetReport",
    "api.run": "Runner run",
    "api.serialize": "to_bytes to_external_bytes",
    "api.verify": "verify",
    "api.weights": "ImportReport export_weights import_weights list_weights",
    "errors": "GraphoptError FileError FormatError LimitError OptionError PassError RunError TimeLimitError"
    " UnsupportedError VerificationError WeightFileError",
    "graph.networkx_graph": "Graph",
    "passes.reports": "CutReport OptimizeReport",
    "passes.rules": "rule",
    "quantization.reports": "QuantizeReport",
    "runtime.options": "Verify",
    "storage.payload": "Payload",
    "weights.reports": "ExportReport WeightsReport",
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME)

    def __getattr__(name):
        if name not in _HOME:
            raise AttributeError(f"module 'graphopt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"graphopt.{_HOME[name]}"), name)

    def __dir__():
        return __all__
