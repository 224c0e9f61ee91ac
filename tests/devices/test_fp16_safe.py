"""`--fp16-safe`. Each model here goes wrong in float16 until it is fixed."""

import shlex

import numpy as np
import pytest

import graphopt
from graphopt.mnn.interface import interface_of
from graphopt.quantization.float16.overflow import keep_in_range
from graphopt.quantization.float16.propagation import Scaling
from graphopt.quantization.float16.simulation import failure_in_float16
from graphopt.quantization.weights.layers import find_layers
from graphopt.runtime.judge import Judge
from graphopt.runtime.observation import observe
from graphopt.runtime.ranges import Range
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.samples import SampleSet
from tests.frontends.onnx.models import ints, normal, parsed
from tests.support.mnn import relative_error
from tests.support.places import FIXTURES


def model(shape, nodes, **constants):
    numbers = {name: np.float32(value) if isinstance(value, float) else value for name, value in constants.items()}
    return parsed(f"(float[{','.join(map(str, shape))}] x) => (y) {{ {nodes} }}", **numbers), shape


def dense(size, factor):
    return normal(size, size) * np.float32(factor / size**0.5)


_KERNEL, _PICTURE = normal(32, 32, 3, 3) / 17, (1, 32, 24, 24)
_NORM = "q = Mul(s, s) m = ReduceMean(q, axes) e = Add(m, epsilon) r = Sqrt(e) n = Div(s, r)"
CASES = {
    "large inputs and tiny weights": model(
        _PICTURE,
        "a = Conv(x, p) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, w)",
        p=dense(32, 3000)[..., None, None],
        w=_KERNEL / 3000,
    ),
    "the same after a function": model(
        _PICTURE,
        "a = Conv(x, p) b = Gelu(a) y = Conv<pads=[1,1,1,1]>(b, w)",
        p=dense(32, 4400)[..., None, None],  # our GELU holds its values at a fifth of their size
        w=_KERNEL / 4400,
    ),
    "the inside of a hard-swish": model(
        (6, 32), "a = MatMul(x, u) b = HardSwish(a) y = MatMul(b, w)", u=dense(32, 5000), w=dense(32, 1e-3)
    ),
    "a residual stream": model(
        (6, 32),
        f"a = MatMul(x, u) t = Tanh(x) b = MatMul(t, v) s = Add(a, b) {_NORM} y = MatMul(n, w)",
        u=dense(32, 4e4),
        v=dense(32, 9e4),
        w=dense(32, 1),
        axes=ints(1),
        epsilon=1e9,
    ),
    "a norm that is decomposed": model(
        (6, 32, 4), f"s = Mul(x, large) {_NORM} y = Identity(n)", large=500.0, axes=ints(1), epsilon=1e4
    ),
    "a product": model(
        (6, 32),
        "q = MatMul(x, u) k = MatMul(x, v) t = Transpose(k) s = MatMul(q, t) y = Mul(s, small)",
        u=dense(32, 200),
        v=dense(32, 200),
        small=np.linspace(1e-4, 2e-4, 6, dtype="float32"),  # a single factor would be folded into u anyway
    ),
    "values that sink": model(
        (6, 32),
        "a = MatMul(x, u) r = Clip(a, zero, top) y = MatMul(r, v)",
        u=dense(32, 1e-7),
        v=dense(32, 1e4),
        zero=0.0,
        top=1.0,
    ),
    "a mask": model(
        (6, 32),
        "c = Less(x, below) f = Cast<to=1>(c) m = Mul(f, lowest) s = Add(x, m) y = Softmax(s)",
        below=-0.5,
        lowest=float(np.finfo("float32").min),
    ),
}


def samples(shape, seed):
    return [{"x": each} for each in np.random.default_rng(seed).standard_normal((3, *shape), "float32")]


@pytest.fixture(params=CASES)
def case(request, run, tmp_path):
    """The model, the fixed one, a sample that took no part, and the right result."""
    (source, shape), paths = CASES[request.param], (tmp_path / "plain.mnn", tmp_path / "safe.mnn")
    graphopt.convert(source, paths[0])
    report = graphopt.convert(source, paths[1], fp16_safe=True, calibration=samples(shape, 0), verify=True).optimize
    assert report.changes["fp16-safe"] and not any("cannot" in note for note in report.notes)
    sample = {"x": samples(shape, 1)[0]["x"] * 2}
    return *paths, sample, run(paths[0], sample)["y"]


def test_float32_stays_the_same_and_float16_is_fixed(case, run, there, request):
    *paths, sample, expected = case
    assert relative_error(expected, run(paths[1], sample)["y"]) < 1e-6
    before, after = (relative_error(expected, there("a76")(path, sample, precision="low")["y"]) for path in paths)
    assert after < 0.02 and "float16" not in {finding.code for finding in graphopt.check(paths[1]).findings}
    assert not before < 0.03 or "a mask" in request.node.name  # the CPU clips a constant; it is GPUs that overflow


def test_a_model_that_needs_nothing_is_not_changed(cli, tmp_path):
    np.savez(tmp_path / "a.npz", image=normal(4, 1, 8, 8))
    graphopt.optimize(FIXTURES / "digits.mnn", tmp_path / "plain.mnn")
    flags = "--fp16-safe", "--calibration", tmp_path / "a.npz"
    assert "as it is" in cli("optimize", FIXTURES / "digits.mnn", "-o", tmp_path / "safe.mnn", *flags).stdout
    assert (tmp_path / "plain.mnn").read_bytes() == (tmp_path / "safe.mnn").read_bytes()


def test_what_cannot_be_fixed_is_refused(tmp_path):
    source, shape = model((6, 32), "wide = MatMul(x, u) y = Sin(wide)", u=dense(32, 1e9))
    with pytest.raises(graphopt.UnsupportedError, match=r"'wide.* overflows float16"):
        graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, calibration=samples(shape, 0))
    assert not list(tmp_path.iterdir())


def test_the_command_that_profile_recommends_fixes_a_hard_swish(cli, run, there, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits, sample = (
        FIXTURES / "digits.mnn",
        {"image": np.random.default_rng(0).random((8, 1, 8, 8), "float32") * 1.2e4},
    )
    np.savez("large.npz", **sample)
    (swish,) = (layer for layer in graphopt.profile(digits, inputs=sample).layers if layer.name == "/Div_output_0")
    assert swish.overflows and swish.float16_headroom == pytest.approx(65504 / 6 / swish.high)
    command = cli("profile", digits, "--inputs", "large.npz").stdout.splitlines()[-1]
    assert cli(*shlex.split(command)[1:]).exit_code == 0
    graphopt.optimize("safe.mnn", "again.mnn")  # must not undo it
    expected = run(digits, sample)["logits"]
    before, *after = (
        relative_error(expected, there("a76")(path, sample, precision="low")["logits"])
        for path in (digits, tmp_path / "safe.mnn", tmp_path / "again.mnn")
    )
    assert not before < 0.03 and all(error < 0.02 for error in after)


def test_profile_does_not_recommend_what_would_be_refused(cli, tmp_path):
    source, shape = model((6, 32), "wide = MatMul(x, u) y = Sin(wide)", u=dense(32, 1e9))
    graphopt.convert(source, tmp_path / "m.mnn")
    np.savez(tmp_path / "a.npz", **samples(shape, 0)[0])
    said = cli("profile", tmp_path / "m.mnn", "--inputs", tmp_path / "a.npz").stdout
    assert "cannot be made safe for float16: the tensor 'wide" in said
    assert not any(line.strip().startswith("graphopt optimize") for line in said.splitlines())


def test_the_simulation_overflows_inside_a_hard_swish():
    """It alone judges subgraphs, whose ranges are not measured."""
    program = graphopt.from_onnx(model((8,), "y = HardSwish(x)")[0])._state.program
    for value, overflows in ((10_800, False), (11_000, True)):
        given = SampleSet([{"x": np.full(8, value, "float32")}], interface_of(program.document.net).inputs)
        assert bool(failure_in_float16(program, given, None)) == overflows


@pytest.mark.parametrize("options", [{"bits": 8}, {"bits": 8, "plain": True}, {"fp16": True}], ids=str)
def test_it_goes_with_quantizing_and_measures_once(options, tmp_path):
    (source, shape), ended = CASES["a residual stream"], []

    def progress(label, done, total):
        ended.extend([label] * (done == total))

    given = {"calibration": samples(shape, 0), "verify": True, "progress": progress}
    graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, **given, **options)
    assert ended.count("Measuring ranges") == 1


def test_samples_alone_are_of_no_use(cli, tmp_path):
    said = cli("optimize", FIXTURES / "digits.mnn", "-o", tmp_path / "m.mnn", "--calibration", "a.npz").stderr
    assert "only for --fp16-safe" in said


def test_it_makes_up_samples(run, there, tmp_path):
    source, shape = CASES["a residual stream"]
    report = graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True).optimize
    assert report.changes["fp16-safe"] and any("made-up" in note for note in report.notes)
    sample = {"x": samples(shape, 1)[0]["x"] * 8}
    expected, found = run(tmp_path / "m.mnn", sample), there("a76")(tmp_path / "m.mnn", sample, precision="low")
    assert relative_error(expected["y"], found["y"]) < 0.02


def test_the_mean_and_std_give_the_range_of_made_up_pictures(tmp_path):
    nodes, wide = "a = Conv(x, p) b = Relu(a) y = Conv(b, w)", normal(8, 3, 1, 1) * 300
    source, _ = model((1, 3, 32, 32), nodes, p=wide, w=dense(8, 1e-2)[..., None, None])
    for std, is_changed in ((255, False), (1, True)):
        report = graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True, mean=0, std=std).optimize
        assert ("fp16-safe" in report.changes) == is_changed


def test_a_model_that_cannot_be_run_is_refused(tmp_path):
    source, _ = model((6, 32), "a = Abs(x) n = Sub(below, a) y = Sqrt(n)", below=-1.0)
    with pytest.raises(graphopt.RunError, match=r"has to run .* pass `calibration`"):
        graphopt.convert(source, tmp_path / "m.mnn", fp16_safe=True)


def kept_in_range(source, shape, tmp_path, **options):
    """The result is in after.mnn."""
    graphopt.convert(source, tmp_path / "before.mnn", **options)
    loaded, stages = graphopt.load(tmp_path / "before.mnn"), set()
    loaded.save(tmp_path / "loaded.mnn")
    given = loaded._state.program
    data = SampleSet(samples(shape, 0), interface_of(given.document.net).inputs)
    kept, notes = keep_in_range(given, data, lambda label, *_: stages.add(label))
    assert [layer.name for layer in find_layers(kept)[0]] == [layer.name for layer in find_layers(given)[0]]
    loaded.save(tmp_path / "given.mnn")
    assert (tmp_path / "given.mnn").read_bytes() == (tmp_path / "loaded.mnn").read_bytes()
    loaded._state.program = kept
    loaded.save(tmp_path / "after.mnn")
    return notes, stages


def test_on_the_way_a_sound_model_takes_one_pass(tmp_path):
    source = model((6, 32), "a = MatMul(x, u) b = Gelu(a) y = MatMul(b, w)", u=dense(32, 300), w=dense(32, 1))
    assert kept_in_range(*source, tmp_path) == ([], {"Measuring ranges"})


@pytest.mark.parametrize("options", [{}, {"bits": 8, "plain": True}], ids=["float", "quantized"])
def test_on_the_way_an_overflow_is_fixed(options, run, there, tmp_path):
    source, shape = CASES["a residual stream"]
    (note,), _ = kept_in_range(source, shape, tmp_path, **options)
    sample, after = samples(shape, 1)[0], tmp_path / "after.mnn"
    expected = run(tmp_path / "before.mnn", sample)["y"]
    assert "rescaled" in note and relative_error(expected, run(after, sample)["y"]) < 1e-6
    assert relative_error(expected, there("a76")(after, sample, precision="low")["y"]) < 0.02


def test_on_the_way_the_scores_before_an_argmax_keep_their_values(tmp_path):
    nodes = "a = MatMul(x, u) r = Relu(a) scores = MatMul(r, w) y = ArgMax<axis=1>(scores)"
    source, shape = model((6, 32), nodes, u=dense(32, 1e5), w=dense(32, 0.1))
    notes, _ = kept_in_range(source, shape, tmp_path)
    before, after = (Runnable.of(tmp_path / name) for name in ("before.mnn", "after.mnn"))
    (scores,) = Judge.of(before).outputs
    (old,), (new,) = (observe(each, [scores], samples(shape, 1)[:1]) for each in (before, after))
    assert "rescaled" in notes[0] and old[scores].max() > 65504 / 8 and np.array_equal(old[scores], new[scores])


def test_on_the_way_nothing_is_refused(tmp_path):
    nodes = "a = MatMul(x, u) r = Relu(a) b = MatMul(r, w) wide = MatMul(b, v) y = Sin(wide)"
    source = model((6, 32), nodes, u=dense(32, 1e5), w=dense(32, 1e-5), v=dense(32, 1e9))
    (note,), _ = kept_in_range(*source, tmp_path, optimize=False)
    assert "run this model in float32" in note and "'wide" in note
    assert (tmp_path / "after.mnn").read_bytes() == (tmp_path / "given.mnn").read_bytes()


def test_a_chain_of_products_keeps_its_equations_short():
    """Each would otherwise name all the factors before it, and solving them would take the square of the depth."""
    nodes = " ".join(f"m{at} = Mul({f'm{at - 1}' if at else 'x'}, k)" for at in range(100))
    source, _ = model((6, 32), f"{nodes} y = MatMul(m99, w)", k=normal(32), w=dense(32, 1))
    scaling = Scaling(graphopt.from_onnx(source)._state.program.graphs[0], lambda x: x.is_float)
    assert 1 < max(map(len, scaling.of.values())) < 20


def test_the_peak_of_zeros_has_no_sign():
    """Some C libraries take the logarithm of -0.0 for +inf, and a bias of zeros then stopped all fixes."""
    zeros = Range()
    zeros.add(np.zeros(3, "float32"))
    assert str(zeros.peak) == "0.0"
