"""Coverage-guided fuzzing of each parser that we wrote, under a cap on memory. Not run by CI.

    python -m tests.fuzz flatbuffer|tflite|protobuf|paddle|safetensors|npz|neon -max_total_time=300

Any exception but graphopt's own is a finding. NEON text is only written, so there the layers that go into it vary.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import onnx
from safetensors.numpy import save

with atheris.instrument_imports(include=["graphopt"]):
    import graphopt
    import graphopt.analysis.check
    import graphopt.analysis.diff.compare
    import graphopt.api.weights
    import graphopt.frontends.onnx.model
    import graphopt.frontends.tflite.importer
    import graphopt.passes.optimize
    import graphopt.quantization.pipeline
    import graphopt.weights.formats.neon.writer
    import graphopt.weights.formats.npz

from tests.frontends.onnx.models import normal, parsed
from tests.frontends.tflite import op_cases
from tests.frontends.tflite.samples import seeds as tflite_samples
from tests.frontends.tflite.test_control import branches, detector, loop, lstm, streaming
from tests.support.nets import Builder
from tests.support.placement_cases import INLINE_ONLY, MOVABLE
from tests.support.places import FIXTURES
from tests.weights.test_sources import ARRAYS, paddle_parameters, pir_program, program_desc

WEIGHTS = bytes(range(256)) * 256
BETWEEN_FILES = b"<next file>"


def read_tensors(path, ending="safetensors"):
    graphopt.list_weights(path)
    graphopt.export_weights(path, path.with_name(f"out.{ending}"))


def written(path, data):
    path.write_bytes(data)
    return path


def flatbuffer(data, folder):
    def load():
        return graphopt.load(data, weights=WEIGHTS, ignore_fingerprint=True)

    graphopt.inspect(data)
    yield lambda: graphopt.check(data, weights=WEIGHTS, ignore_fingerprint=True)
    yield lambda: graphopt.diff(data, data)
    yield lambda: load().save(folder / "out.mnn", external=len(data) % 2 == 0)
    yield lambda: load().optimize()
    yield lambda: load().quantize(4, plain=True)


def flatbuffer_seeds(folder):
    for name, build in (MOVABLE | {name: case[0] for name, case in INLINE_ONLY.items()}).items():
        b = Builder()
        build(b)
        yield b.write(folder / name).read_bytes()
    for path in [*folder.iterdir(), *FIXTURES.glob("*.mnn")]:
        graphopt.externalize(path, folder / "external")
        yield (folder / "external").read_bytes()


def tflite(data, folder):
    path = written(folder / "m.tflite", data)
    yield lambda: read_tensors(path)
    yield lambda: graphopt.inspect(path)
    yield lambda: graphopt.convert(path, folder / "out.mnn")


def tflite_seeds(folder):
    yield from tflite_samples()
    yield from map(op_cases.model_of, op_cases.FAMILIES)
    yield from (branches(), loop(), streaming([1, 2, 3]), lstm()[0], detector())


def protobuf(data, folder):
    yield lambda: read_tensors(written(folder / "m.onnx", data))
    yield lambda: graphopt.frontends.onnx.model.OnnxModel(data)._interface()


def protobuf_seeds(folder):
    graph = """(float[1,8] x, bool c) => (y) { k = Constant<value = float[2] {1, 2}>() m = MatMul(x, w)
        y = If(c) <then_branch = a () => (p) <int64[2] v = {3, 4}> { p = Add(m, w) },
                   else_branch = b () => (q) { q = Neg(m) }> }"""
    for size in (2, 600):
        model = parsed(graph, w=normal(8, size))
        yield model.SerializeToString()
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.onnx", size_threshold=0)
        yield model.SerializeToString()


def paddle(data, folder):
    parameters, _, program = data.partition(BETWEEN_FILES)
    if program:
        written(folder / ("m.json" if program.startswith(b"{") else "m.pdmodel"), program)
    yield lambda: read_tensors(written(folder / "m.pdiparams", parameters))


def paddle_seeds(folder):
    parameters = paddle_parameters(folder / "m").read_bytes()
    return [parameters + BETWEEN_FILES + program for program in (b"", program_desc(), pir_program())]


def safetensors(data, folder):
    yield lambda: read_tensors(written(folder / "m.safetensors", data), "npz")


def safetensors_seeds(folder):
    return [save(ARRAYS), save(ARRAYS, {"format": "pt"})]


def npz(data, folder):
    path = written(folder / "m.npz", data)
    yield lambda: read_tensors(path)
    yield lambda: graphopt.import_weights(FIXTURES / "digits.mnn", path, folder / "out.mnn")


def npz_seeds(folder):
    for write in (np.savez, np.savez_compressed):
        write(folder / "m.npz", **ARRAYS, turned=np.asfortranarray(normal(2, 3)))
        yield (folder / "m.npz").read_bytes()


def neon(data, folder):
    path = written(folder / ("m.safetensors" if data[8:9] == b"{" else "m.mnn"), data)
    yield lambda: graphopt.export_weights(path, folder / "out.txt", format="neon")


def neon_seeds(folder):
    shapes = {"fc.weight": (2, 3), "fc.bias": (2,), "gru.weight_ih_l0": (6, 2), "gru.weight_hh_l0": (6, 2)}
    yield save(
        {name: normal(*shape) for name, shape in (shapes | {"gru.bias_ih_l0": (6,), "gru.bias_hh_l0": (6,)}).items()}
    )
    graph = """(float[1,1,3] x) => (y) {
        m = MatMul(x, w) t = Tanh(m) y = GRU<hidden_size=2, linear_before_reset=1>(t, u, u) }"""
    graphopt.convert(parsed(graph, w=normal(3, 2), u=normal(1, 6, 2)), folder / "m.mnn")
    yield (folder / "m.mnn").read_bytes()


def is_refused(step):
    try:
        step()
    except graphopt.PassError:
        raise
    except graphopt.GraphoptError:
        return True
    return False


def exercise(steps_of, data, folder):
    folder.mkdir()
    is_refused(lambda: [is_refused(step) for step in steps_of(data, folder)])
    shutil.rmtree(folder)  # replacing a file would wait for the disk


if __name__ == "__main__":
    name = sys.argv.pop(1)
    with tempfile.TemporaryDirectory() as seeds, tempfile.TemporaryDirectory() as scratch:
        for number, seed in enumerate(globals()[f"{name}_seeds"](Path(scratch))):
            Path(seeds, str(number)).write_bytes(seed)
        limits = ["-timeout=20", "-rss_limit_mb=2000", "-malloc_limit_mb=1000"]
        atheris.Setup([*sys.argv, *limits, seeds], lambda data: exercise(globals()[name], data, Path(scratch, "work")))
        atheris.Fuzz()
