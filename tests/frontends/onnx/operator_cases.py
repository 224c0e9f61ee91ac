"""ONNX's own operator cases, each converted and run on the real runtime."""

import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import graphopt
from tests.frontends.onnx.models import narrowed
from tests.support.mnn import run_on

PLAIN_TYPES = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
RANDOM_OPS = {"Bernoulli", "RandomUniformLike", "RandomNormalLike"}
# given: as ONNX has it. weights: every input but the first is an initializer. open: those, and open dimensions too.
# swapped: only the first input is an initializer. constant: all are.
FORMS = ("given", "weights", "open", "swapped", "constant")


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float


@functools.cache
def all_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [
        Case(case.name, case.model, *([_array(x) for x in side] for side in case.data_sets[0]), case.rtol, case.atol)
        for case in found
        if all(v.type.tensor_type.elem_type in PLAIN_TYPES for v in [*case.model.graph.input, *case.model.graph.output])
        and not RANDOM_OPS & {node.op_type for node in case.model.graph.node}
    ]


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def in_form(case, form):
    """The model and its sample, or None where the form adds nothing to the others."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    sample = {entry.name: value for entry, value in zip(graph.input, case.inputs, strict=True)}
    names = list(sample)
    fixed = {"given": [], "swapped": names[:1], "constant": names}.get(form, names[1:])
    if (form in ("weights", "swapped") and len(names) < 2) or (form != "given" and not names):
        return None
    graph.initializer.extend(numpy_helper.from_array(sample.pop(name), name) for name in fixed)
    if form == "open":
        for dim in graph.input[0].type.tensor_type.shape.dim:
            if dim.dim_value:
                dim.dim_param = "n"
    return model, sample


def judge(runtime, case, form, path, optimize=False):
    """ "right", "refused", or what is wrong. None if the case has no such form."""
    if (prepared := in_form(case, form)) is None:
        return None
    model, sample = prepared
    try:
        graphopt.convert(model, path, optimize=optimize)
    except graphopt.UnsupportedError as error:
        return f"refused: {error}"
    try:
        outputs = run_on(runtime, path, narrowed(sample))
    except graphopt.RunError as error:
        return f"does not run: {error}"
    results = [outputs[entry.name] for entry in model.graph.output]
    if not (fault := _fault(case, results, case.outputs)):
        return "right"
    # A few cases list what an op gives, but hold a graph that spells the op out in a way that float32 cannot follow.
    literal = ReferenceEvaluator(model).run(None, sample) if "_expanded" in case.name else case.outputs
    if "dft_inverse" in case.name:  # NumPy made these in float32, and lists its rounding noise where the result is 0
        signal = case.inputs[0].astype("float64") @ [1, 1j]
        exact = np.fft.ifft(signal, axis=1)
        literal = [np.stack([exact.real, exact.imag], -1)]
    return f"wrong: {fault}" if _fault(case, results, literal) else "right as spelled out"


def _fault(case, results, references):
    for got, expected in zip(results, references, strict=True):
        if got.shape != expected.shape or (got.dtype.kind == "f") != (expected.dtype.kind == "f"):
            return f"{got.dtype}{list(got.shape)} for {expected.dtype}{list(expected.shape)}"
        tolerance = (case.rtol, case.atol) if expected.dtype.kind == "f" else (0, 0)
        close = np.isclose(got, expected, *tolerance, equal_nan=True)
        if not close.all():
            return f"{got[~close][:3]} for {expected[~close][:3]}"
    return None
