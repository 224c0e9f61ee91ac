"""Convert public TFLite files with graphopt and with MNNConvert. LiteRT is the judge.

    python benchmarks/tflite.py FOLDER... [--only accuracy speed]

An error is the relative L2 distance from LiteRT's default kernels, over a few samples, for the worst output. A
quantized output is first rounded to its steps, as LiteRT's is. "Kernels" is the same distance for LiteRT's reference
kernels. A float file is right within 1e-3, and each output of a quantized one within twice the kernels' distance.
"In float" is our file as a GPU computes it, and its distance from the file's weights on unrounded activations.
"""

import argparse
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import MNNCONVERT, heading, row

import graphopt
from graphopt.frontends.tflite.twin import float_twin
from graphopt.runtime.process import Runtime
from graphopt.runtime.race import Entrant, Racetrack, least, ratio_of
from graphopt.runtime.runnable import Runnable

SAMPLES, FLOAT_TOLERANCE, RACE_SECONDS = 3, 1e-3, 0.5
WAVEFORM = 1280  # for an input whose length is open
REFERENCE = OpResolverType.BUILTIN_REF


def interpreter_of(content, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=kernels)
    for port in interpreter.get_input_details():
        if list(port["shape"]) == [1, 1] and port["shape_signature"][1] < 0:
            interpreter.resize_tensor_input(port["index"], [1, WAVEFORM])
    interpreter.allocate_tensors()
    return interpreter


def made_up(port, random):
    """Smooth values with some noise, since an image model sees nothing in noise alone. They lie on the input's grid."""
    shape, (scale, zero) = port["shape"], port["quantization"]
    values = random.random(shape)
    if len(shape) == 4:
        for block in (4, 16, 32):
            coarse = random.random([shape[0], -(-shape[1] // block), -(-shape[2] // block), shape[3]])
            values = (values + coarse.repeat(block, 1).repeat(block, 2)[:, : shape[1], : shape[2]]) / 2
    if port["dtype"] == np.float32:
        return (2 * values - 1).astype(np.float32)
    if not scale and port["dtype"] != np.uint8:
        return (256 * values).astype(np.int32)
    limits = np.iinfo(port["dtype"])
    steps = np.rint(limits.min + values * (limits.max - limits.min))
    return steps.astype(np.uint8) if port["dtype"] == np.uint8 else ((steps - zero) * scale).astype(np.float32)


def litert_outputs(content, samples, kernels=OpResolverType.AUTO):
    """In real units. Each sample starts from the model's first state."""
    results = []
    for sample in samples:
        interpreter = interpreter_of(content, kernels)
        for port, values in zip(interpreter.get_input_details(), sample, strict=True):
            scale, zero = port["quantization"]
            is_real = scale and port["dtype"] in (np.int8, np.int16)
            interpreter.set_tensor(
                port["index"], (np.rint(values / scale) + zero if is_real else values).astype(port["dtype"])
            )
        interpreter.invoke()
        results.append([real(interpreter, port) for port in interpreter.get_output_details()])
    return results


def real(interpreter, port):
    values, (scale, zero) = interpreter.get_tensor(port["index"]).astype(np.float64), port["quantization"]
    return (values - zero) * scale if scale else values


def rounded(values, step):
    return np.rint(values.astype(float) / step) * step if step else values


class Case:
    """A file, with its samples and LiteRT's results."""

    def __init__(self, path):
        self.path, self.content, random = path, path.read_bytes(), np.random.default_rng(0)
        self.interpreter = interpreter_of(self.content)
        self.inputs, self.outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        self.samples = [[made_up(port, random) for port in self.inputs] for _ in range(SAMPLES)]
        self.expected = litert_outputs(self.content, self.samples)
        self.kernels, self.tolerances = None, np.full(len(self.outputs), FLOAT_TOLERANCE)
        if has_quantized_tensors(path):
            self.kernels = self.distances(litert_outputs(self.content, self.samples, REFERENCE), self.expected)
            self.tolerances = np.maximum(self.tolerances, 2 * self.kernels)

    def distances(self, found, expected):
        """For each output. One that is quantized counts as at least a step large, since it may be all zeros."""
        errors = []
        for number, port in enumerate(self.outputs):
            a, b = (np.concatenate([np.ravel(each[number]) for each in side]) for side in (expected, found))
            size = max(np.linalg.norm(a), port["quantization"][0] * a.size**0.5, 1e-9)
            errors.append(np.linalg.norm(a - b) / size if a.size == b.size else np.inf)
        return np.array(errors)

    def _names(self, ports, known):
        """Each port goes by its tensor's name, or by its name in a signature."""
        aliases = {}
        for signature in self.interpreter._get_full_signature_list().values():
            for name, index in (*signature["inputs"].items(), *signature["outputs"].items()):
                aliases.setdefault(index, []).append(name)
        choices = ([*aliases.get(port["index"], ()), port["name"]] for port in ports)
        return [next((name for name in names if name in known), names[0]) for names in choices]

    def feed(self, model, sample):
        """Any further input is state, which starts at zero."""
        names = self._names(self.inputs, [port.name for port in model.inputs])
        given = dict(zip(names, sample, strict=True))
        return {
            port.name: given[port.name].astype(port.dtype) if port.name in given else np.zeros(port.dims, port.dtype)
            for port in model.inputs
        }

    def outputs_of(self, path):
        with Runtime() as runtime:
            runtime.load(model := Runnable.of(path))
            results = [runtime.run(self.feed(model, sample)) for sample in self.samples]
        return [[result[name] for name in self._names(self.outputs, model.outputs)] for result in results]

    def errors_of(self, path):
        """None if it does not run."""
        steps = [port["quantization"][0] for port in self.outputs]
        with suppress(graphopt.GraphoptError, KeyError, TypeError, ValueError):
            found = [list(map(rounded, outputs, steps)) for outputs in self.outputs_of(path)]
            return self.distances(found, self.expected)
        return None

    def error_in_float(self, path):
        model = graphopt.load(path)
        model.net.extraTensorDescribe = None
        for main in (op.main for op in model.net.oplists if hasattr(op.main, "tableInt8")):
            main.tableInt8 = None
        model.save(bare := path.with_name("bare.mnn"))
        return self.distances(self.outputs_of(bare), litert_outputs(float_twin(self.content), self.samples)).max()

    def verdict(self, path):
        if not path.exists():
            return "fails"
        if (errors := self.errors_of(path)) is None:
            return "does not run"
        return f"{'right' if (errors <= self.tolerances).all() else 'wrong'}, {errors.max():.2g}"


def convert_by_peer(path, folder):
    command = [*MNNCONVERT, "-f", "TFLITE", "--modelFile", path, "--MNNModel", "theirs.mnn"]
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=folder, capture_output=True, check=False, timeout=60)
    return folder / "theirs.mnn"


def cases(paths):
    """Each with a folder to work in. The case is None if LiteRT cannot run the file."""
    for path in paths:
        case = None
        with suppress(RuntimeError, ValueError):
            case = Case(path)
        with tempfile.TemporaryDirectory() as folder:
            yield path, case, Path(folder)


def accuracy(paths, has_peer):
    heading("File", "graphopt", "Kernels", "In float", "Size", "Layers in int8", "MNNConvert", "Size")
    refusals, right = {}, np.zeros(2, int)
    for path, case, folder in cases(paths):
        ours, theirs = folder / "ours.mnn", convert_by_peer(path, folder) if has_peer else folder / "none"
        layers = ""
        try:
            notes = graphopt.convert(path, ours).notes
            layers = next((note.partition(" layers")[0] for note in notes if "layers compute in int8" in note), "")
        except graphopt.GraphoptError as error:
            refusals[path.name] = error
        verdicts = [case.verdict(each) if case else "LiteRT cannot run it" for each in (ours, theirs)]
        sizes = [f"{each.stat().st_size / path.stat().st_size:.2f}" if each.exists() else "" for each in (ours, theirs)]
        is_quantized = case and case.kernels is not None and ours.exists()
        spreads = [f"{case.kernels.max():.2g}", f"{case.error_in_float(ours):.2g}"] if is_quantized else ["", ""]
        verdicts[1] *= has_peer
        right += [verdict.startswith("right") for verdict in verdicts]
        row(path.stem, verdicts[0] if ours.exists() else "refused", *spreads, sizes[0], layers, verdicts[1], sizes[1])
    print(f"\nOf {len(paths)} files, graphopt gets {right[0]} right, and MNNConvert {right[1]}.")
    for error in refusals.values():
        print(f"- {error}")


def speed(paths):
    heading("File", "graphopt, ms", "Over MNNConvert's time")
    for path, case, folder in cases(path for path in paths if not has_quantized_tensors(path)):
        ours, theirs = folder / "ours.mnn", convert_by_peer(path, folder)
        if not (case and case.verdict(theirs).startswith("right")):
            continue
        with suppress(graphopt.UnsupportedError):
            graphopt.convert(path, ours)
            models = map(Runnable.of, (ours, theirs))
            with Racetrack() as track:
                rounds = track.race(
                    [Entrant(each, [case.feed(each, case.samples[0])]) for each in models], RACE_SECONDS
                )
            row(path.stem, f"{least(rounds[0])[0]:.3g}", f"{ratio_of(*rounds).median:.2f}")


def has_quantized_tensors(path):
    """MNNConvert gets none of those right, as the accuracy part shows."""
    tensors = Interpreter(model_path=str(path)).get_tensor_details()
    return any(tensor["quantization_parameters"]["scales"].any() for tensor in tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=lambda text: Path(text).resolve(), nargs="+", help="or single files")
    parser.add_argument("--only", choices=("accuracy", "speed"), nargs="+", default=("accuracy", "speed"))
    parser.add_argument("--no-peer", action="store_true", help="leave MNNConvert out of the accuracy part")
    options = parser.parse_args()
    paths = [path for each in options.folders for path in (sorted(each.glob("*.tflite")) if each.is_dir() else [each])]
    if "accuracy" in options.only:
        accuracy(paths, not options.no_peer)
    if "speed" in options.only:
        speed(paths)


if __name__ == "__main__":
    main()
