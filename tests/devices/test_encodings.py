"""Each encoding that `quantize` writes, on each runtime. The reference is the same file, here, in normal mode."""

import itertools

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from tests.support.devices import CORES, RELEASES, WITH_FLOAT16
from tests.support.mnn import relative_error
from tests.support.nets import Builder, packed_weights

# Input channels and kernel size. The first seven are where some core's 4-bit code goes wrong.
LAYERS = [(4, 1), (16, 1), (20, 1), (24, 1), (36, 1), (100, 1), (3, 2), (3, 3), (33, 1), (96, 1), (48, 3)]
SETTINGS = [
    *({"bits": bits, "block": 32} for bits in range(2, 9)),
    *({"bits": bits, "block": block} for bits, block in itertools.product((4, 8), (0, 12, 16))),
    {"bits": 4, "block": 32, "symmetric": True, "embedding_bits": 4},
    {"bits": 8, "symmetric": True},
    {"bits": 4, "block": 32, "fp16_scales": True, "embedding_bits": 4},
    {"bits": 8, "symmetric": True, "fp16_scales": True},
    {"bits": 16},
]


def all_kinds_of_layer():
    """Dense layers see one pixel, as a token does; the others a small image."""
    b, outputs = Builder(), []
    for inputs, kernel in LAYERS:
        side = 1 if kernel == 1 else 5
        outputs.append(b.conv(b.input(1, inputs, side, side, name=f"x{inputs}k{kernel}"), inputs, 24, kernel))
    x = b.op(OpType.ReLU, [b.input(1, 32, 5, 5)], t.Relu())
    outputs.append(b.conv(x, 32, 32, 1))
    outputs += [b.conv(x, 32, 32, 5, kind) for kind in (OpType.ConvolutionDepthwise, OpType.DeconvolutionDepthwise)]
    outputs += [b.conv(x, 32, 16, 2, OpType.Deconvolution), b.conv(x, 32, 16, group=2)]
    ids = b.plain_input(1, 5, name="ids", value=np.array([[0, 39, 7, 7, 20]], "int32"))
    outputs.append(b.op(OpType.GatherV2, [b.const(b.normal(40, 64)), ids]))
    weights = [b.const(b.normal(*shape) / 6) for shape in ((1, 128, 32), (1, 128, 32), (1, 128))]
    zeros = b.const(np.zeros((1, 1, 32), "float32"))
    b.op(
        OpType.LSTM, [b.plain_input(3, 1, 32, name="steps"), *weights, zeros, zeros], t.LSTM(outputCount=32), outputs=3
    )
    return b, [*outputs, b.last.outputs[0]]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory, run):
    """For each minimum version: each file that it allows, with a sample and the outputs here."""
    folder, (b, outputs) = tmp_path_factory.mktemp("encodings"), all_kinds_of_layer()
    source, found = b.write(folder / "float.mnn", *outputs), {}
    for min_runtime, (number, settings) in itertools.product(("3.0.0", "3.5.0", "3.6.1"), enumerate(SETTINGS)):
        if min_runtime == "3.6.1" or not settings.get("fp16_scales"):
            model, path = graphopt.load(source), folder / f"{min_runtime}-{number}.mnn"
            model.quantize(**settings, plain=True, min_runtime=min_runtime)
            model.save(path, external=bool(number % 2))
            found.setdefault(min_runtime, []).append((settings, path, b.sample, run(path, b.sample)))
    return found


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "high") for name in (*CORES, *RELEASES)), *((name, "low") for name in WITH_FLOAT16)],
)
def test_every_encoding(name, precision, low_memory, quantized, there):
    # Low-memory mode rounds the activations to 8 bits.
    tolerance = 0.03 if low_memory else 0.01 if precision == "low" else 1e-3
    wrong = {}
    for settings, path, sample, expected in quantized[name.removeprefix("mnn-") if name in RELEASES else "3.6.1"]:
        outputs = there(name)(path, sample, precision=precision, low_memory=low_memory)
        errors = {key: relative_error(value, outputs[key]) for key, value in expected.items()}
        wrong |= {(str(settings), key): error for key, error in errors.items() if not error < tolerance}
    assert wrong == {}


@pytest.mark.parametrize(
    ("core", "precision", "inputs", "bits", "block", "words"),
    [
        ("a76", "low", 24, 4, 24, "Cortex-A76"),
        ("a76", "low", 96, 4, 16, "Cortex-A76"),
        ("a53", "high", 96, 8, 12, "Cortex-A53"),
    ],
)
def test_what_check_warns_of_does_go_wrong(core, precision, inputs, bits, block, words, run, there, tmp_path):
    b = Builder()
    b.conv(b.input(1, inputs, 1, 1), inputs, 64, 1, encode=lambda w: packed_weights(w, bits, w.size // block))
    report = graphopt.check(path := b.write(tmp_path / "m.mnn"))
    assert report.ok and any(words in finding.message for finding in report.findings)
    try:
        verdict = graphopt.verify(
            path, settings=graphopt.Verify(python=there(core).keywords["python"], precision=precision, low_memory=True)
        )
    except graphopt.RunError as error:
        assert "crashed" in str(error)
    else:
        assert not verdict.ok
