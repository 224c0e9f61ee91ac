import json

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.padding import explicit_pads
from graphopt.quantization import calibration
from graphopt.quantization.algorithms.allocation import Option, filled, frontier, size_of
from graphopt.quantization.algorithms.moments import ReceptiveField
from tests.support.mnn import relative_error
from tests.support.nets import Builder
from tests.support.places import FIXTURES, listing
from tests.support.samples import digit_images

DIGITS = FIXTURES / "digits.mnn"


@pytest.fixture(scope="module")
def samples():
    return [{"image": part} for part in np.split(digit_images(held_out=False)[0][:1200], 12)]


@pytest.fixture
def measure(run, tmp_path):
    """The size of the digits model quantized in some way, and its error on images that it has never seen."""
    unseen = {"image": digit_images(held_out=True)[0]}
    expected = run(DIGITS, unseen)["logits"]

    def quantize_and_run(*arguments, **options):
        model = graphopt.load(DIGITS)
        report = model.quantize(*arguments, **options)
        saved = model.save(tmp_path / "q.mnn", external=options.get("external")).after
        return (
            saved.model_bytes + saved.weight_bytes,
            relative_error(expected, run(tmp_path / "q.mnn", unseen)["logits"]),
            report,
        )

    return quantize_and_run


@pytest.mark.parametrize("options", [{}, {"block": 16, "fp16_scales": True}, {"symmetric": True}], ids=str)
def test_calibration_cuts_the_error_at_the_same_size(options, measure, samples):
    (size, error, _), (calibrated_size, calibrated_error, report) = (
        measure(3, plain=True, **{"block": 0} | options),
        measure(3, calibration=samples, max_error="none", **{"block": 0} | options),
    )
    assert calibrated_size == size and calibrated_error < 0.8 * error
    assert all(layer.calibrated for layer in report.layers if layer.encoding_after == "int3")


def test_working_in_groups_changes_nothing(measure, samples, monkeypatch, tmp_path):
    measure(4, calibration=samples)
    whole, steps = (tmp_path / "q.mnn").read_bytes(), []
    monkeypatch.setattr(calibration, "COVARIANCE_BYTES", 1)
    measure(4, calibration=samples, progress=lambda *step: steps.append(step))
    assert (tmp_path / "q.mnn").read_bytes() == whole
    assert ("Calibrating, part 4 of 4", 8, 8) in steps


@pytest.mark.parametrize(
    "options",
    [
        {"padX": 2, "strideY": 2},
        {"padMode": t.PadMode.SAME, "strideX": 2, "strideY": 2},
        {"dilateX": 2},
        {"pads": [0, 1, 2, 0]},
    ],
)
@pytest.mark.parametrize("kind", [t.OpType.Convolution, t.OpType.ConvolutionDepthwise])
def test_the_windows_are_those_that_the_runtime_convolves(options, kind, run, tmp_path):
    b = Builder()
    b.conv(b.input(2, 4, 8, 7), 4, 4, kind=kind, name="y", **options)
    conv, common = b.last.main, b.last.main.common
    geometry = (3, 3), (common.strideY, common.strideX), (common.dilateY, common.dilateX)
    rows = ReceptiveField(*geometry, explicit_pads(common), "Depthwise" in kind.name).rows(b.sample["x"], b.random)
    ours = rows @ conv.weight.array("float32").reshape(len(rows), -1, rows.shape[2]).transpose(0, 2, 1)
    theirs = run(b.write(tmp_path / "m.mnn"), b.sample)["y"].transpose(0, 2, 3, 1).reshape(-1, 4)
    assert relative_error(theirs, ours.transpose(1, 0, 2).reshape(-1, 4) + conv.bias.array("float32")) < 1e-5


def test_inputs_that_never_vary(run, tmp_path):
    b = Builder()
    b.conv(b.unary("ABS", b.input(1, 32, 4, 4)), 32, 32, kernel=1, name="y")
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    with pytest.raises(graphopt.OptionError, match="never vary"):
        model.quantize(6, calibration={"x": np.zeros((1, 32, 4, 4))})
    model.quantize(6, calibration=[{"x": np.full((1, 32, 4, 4), sign)} for sign in (1, -1)])  # the layer sees only ones
    model.save(tmp_path / "q.mnn")
    assert relative_error(run(tmp_path / "m.mnn", b.sample)["y"], run(tmp_path / "q.mnn", b.sample)["y"]) < 0.04


@pytest.mark.parametrize("limit", [0.01, 0.05])
def test_max_error_holds_on_unseen_samples_and_beats_one_bit_width(limit, measure, samples):
    size, error, report = measure(max_error=limit, calibration=samples, widths=range(2, 9))
    assert report.output_error <= limit and report.held_out_samples == 4 and error <= 1.3 * limit
    singles = (measure(bits, calibration=samples, max_error="none") for bits in range(3, 9))
    assert size <= next(single_size for single_size, single_error, _ in singles if single_error <= limit)


@pytest.mark.parametrize("external", [False, True])
def test_max_size_fits_and_beats_one_bit_width(external, measure, samples):
    single_size, single_error, _ = measure(4, calibration=samples, max_error="none", external=external)
    size, error, _ = measure(max_size=single_size, calibration=samples, widths=range(2, 9), external=external)
    assert size <= single_size and error < single_error


@pytest.mark.parametrize(
    ("target", "words"), [({"max_error": 1e-7}, "error of 1e-07 cannot be met"), ({"max_size": 5000}, "the least is")]
)
def test_a_target_that_cannot_be_met(target, words, samples):
    with pytest.raises(graphopt.UnsupportedError, match=words):
        graphopt.load(DIGITS).quantize(calibration=samples, **target)


def test_widths_limit_what_a_search_may_choose(measure, samples):
    def chosen(**options):
        return {layer.encoding_after for layer in measure(max_error=0.05, calibration=samples, **options)[2].layers}

    assert chosen() <= {"int4", "int8", "float16"} and chosen(widths=range(2, 9)) - {"int4", "int8", "float16"}


def test_too_few_samples_to_hold_out_are_named_as_such(samples):
    report = graphopt.load(DIGITS).quantize(max_error=0.1, calibration=samples[:2])
    assert (report.held_out_samples, report.measured_on) == (0, "2 samples, with none held out from calibration")


def test_a_search_over_a_tied_table_and_its_saved_recipe(cli, tmp_path):
    (tmp_path / "samples").mkdir()
    for number in range(9):
        np.savez(tmp_path / "samples" / f"{number}.npz", ids=np.random.default_rng(number).integers(0, 200, (2, 20)))
    common = ["quantize", FIXTURES / "transformer.mnn", "--external", "--json", "--calibration", tmp_path / "samples"]
    search = ["--max-error", 0.02, "--save-recipe", tmp_path / "r.toml", "--verify"]
    first = json.loads(cli(*common, "-o", tmp_path / "a.mnn", *search).stdout)
    again = json.loads(cli(*common, "-o", tmp_path / "b.mnn", "--recipe", tmp_path / "r.toml").stdout)
    assert first["shared_bytes"] == again["shared_bytes"] > 200 * 16 and first["verification"]["samples"] == 9
    assert first["quantize"]["bytes_after"] == again["quantize"]["bytes_after"]
    assert "r.toml" in listing(tmp_path)


def test_the_frontier_is_optimal():
    random = np.random.default_rng(0)
    layers = [
        [Option(int(size), float(random.random() / size)) for size in random.integers(1, 30, 4)] for _ in range(4)
    ]

    def damage(allocation):
        return sum(options[choice].damage for options, choice in zip(layers, allocation, strict=True))

    ranked = frontier(layers)
    for allocation in ranked:
        budget = size_of(layers, allocation)
        assert (
            damage(allocation)
            <= min(damage(other) for other in np.ndindex(4, 4, 4, 4) if size_of(layers, other) <= budget) + 1e-12
        )
        assert size_of(layers, filled(layers, ranked, budget + 3)) <= budget + 3
    assert filled(layers, ranked, 0) is None
