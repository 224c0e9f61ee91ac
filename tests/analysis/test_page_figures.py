"""A page shows nothing that its command's own figures contradict."""

import shlex
import shutil
from collections import Counter

import numpy as np
import pytest

import graphopt
from tests.support.nets import Builder
from tests.support.places import FIXTURES
from tests.support.samples import digit_images

RED = [198, 40, 40]
# The middle of each dot, and its color, as drawn.
DOTS = """(title) => {
  const chart = charts.find((chart) => chart.chart.title.startsWith(title)), pen = chart.canvas.getContext("2d");
  const color = (mark) => [...pen.getImageData(mark.x + 2, mark.y + 2, 1, 1).data].slice(0, 3);
  const edge = pen.getImageData(chart.canvas.width - 1, 0, 1, chart.canvas.height).data;
  const limit = edge.findIndex((value, at) => at % 4 === 0 && value > 150 && edge[at + 1] < 80 && edge[at + 3]) / 4;
  return chart.marks.map((mark) => [mark.row.name, mark.y + mark.height / 2 < limit + 1, color(mark)]);
}"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A float model, its optimized and int8 versions, and samples on which it fits float16 and on which it does not."""
    folder = tmp_path_factory.mktemp("someones-home")
    images = digit_images(held_out=False)[0][:16]
    np.savez(folder / "usual.npz", image=images)
    np.savez(folder / "large.npz", image=images * 1e5)
    model = shutil.copy(FIXTURES / "digits.mnn", folder / "a.mnn")
    graphopt.optimize(model, folder / "optimized.mnn")
    graphopt.quantize(model, folder / "int8.mnn", int8=True, calibration=folder / "usual.npz")
    return folder


@pytest.fixture
def shown(opened, tmp_path):
    """shown(command, ...) gives its report and its page, which must name no folder."""

    def run(command, *arguments, **options):
        report = command(*arguments, html=tmp_path / "page.html", **options)
        assert tmp_path.parent.name not in (tmp_path / "page.html").read_text("utf-8")
        return report, opened(tmp_path / "page.html")

    return run


def table(page, which="#rows"):
    """Every row, from all its pages, with its cells by heading."""
    headings, rows = page.locator(f"{which} th").all_text_contents(), []
    while True:
        cells = page.locator(f"{which} tbody tr").evaluate_all(
            "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
        )
        rows += [dict(zip(headings, row, strict=True)) for row in cells]
        if which != "#rows" or page.inner_text("#place").endswith(f" of {len(rows)}"):
            return rows
        page.click("#next")


def cards(page):
    return dict(zip(*(page.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))


def number(text):
    return float(text.replace(",", "").removesuffix("\u00d7"))


def rounded(value):
    return pytest.approx(float(f"{value:.3g}"))


def dots(page, title):
    """For each row's dot, whether it is above the highest limit, and whether it is red."""
    return {name: (is_above, color == RED) for name, is_above, color in page.evaluate(DOTS, title)}


@pytest.mark.parametrize("other", ["optimized.mnn", "int8.mnn"])
def test_each_op_of_a_diff_has_its_true_label(other, home, shown):
    report, page = shown(graphopt.diff, home / "a.mnn", home / other)
    rows = table(page)
    labels = Counter(row["Change"] for row in rows)
    assert (len(rows) - labels["added"], len(rows) - labels["removed"]) == (report.ops_a, report.ops_b)
    said = {(each.op, each.kind.replace("weights", "changed")) for each in report.differences}
    assert {(row["Op"], row["Change"]) for row in rows if row["Change"] != "same"} == said
    for row in rows:
        assert (row["In A"] == "", row["In B"] == "") == (row["Change"] == "added", row["Change"] == "removed")
    assert [row["Change"] for row in rows] == sorted(
        labels.elements(), key=["changed", "removed", "added", "same"].index
    )
    convolutions = {row["Op"]: row for row in rows if "Convolution" in row["Type"]}
    assert len(convolutions) == 6 and convolutions["/pointwise/Conv_output_0"]["Change"] == "changed"
    if other == "int8.mnn":
        assert list(convolutions.values()) == rows[:6] and report.differences[0].op == rows[0]["Op"]
        for row in rows[:6]:
            assert row["Details"].startswith("weights float32") and "-> int8 [" in row["Details"]
            assert "not quantized -> int8 with scale" in row["Details"]


def test_layers_that_overflow_stand_out(home, shown, cli, monkeypatch):
    report, page = shown(graphopt.profile, home / "a.mnn", inputs=home / "large.npz")
    headrooms = {layer.name: layer.float16_headroom for layer in report.layers if layer.float16_headroom}
    overflowing = [name for name, headroom in headrooms.items() if headroom < 1]
    assert 1 < len(overflowing) < len(headrooms)
    assert dots(page, "Largest value") == {name: (name in overflowing,) * 2 for name in headrooms}
    rows = table(page)
    assert {row["Layer"]: number(row["Headroom"]) for row in rows if row["Headroom"]} == {
        name: rounded(headroom) for name, headroom in headrooms.items()
    }
    assert page.locator("tr.flagged td:nth-child(2)").all_text_contents() == overflowing
    warning, command = page.inner_text("#warning"), page.input_value("#commands input")
    assert warning.startswith(f"{len(overflowing)} layers overflow")
    # The input itself is beyond float16, and nothing can fix that.
    assert "--fp16-safe" not in command and "cannot be made safe" in report.notes[-1]
    monkeypatch.chdir(home)
    said = cli("profile", "a.mnn", "--inputs", "large.npz").stdout
    assert warning in said and command in said


def test_a_layer_that_overflows_only_inside_is_drawn_above_the_limit(shown, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "digits.mnn", "a.mnn")
    np.savez("large.npz", image=digit_images(held_out=False)[0][:16] * 1e4)
    report, page = shown(graphopt.profile, tmp_path / "a.mnn", inputs=tmp_path / "large.npz")
    layer = next(layer for layer in report.layers if layer.overflows)
    assert layer.high < 65504 and dots(page, "Largest value")[layer.name] == (True, True)
    assert cli(*shlex.split(page.input_value("#commands input"))[1:]).exit_code == 0
    assert not any(layer.overflows for layer in graphopt.profile("safe.mnn", inputs="large.npz").layers)


def test_colors_mean_the_same_for_every_model(home, shown):
    def legend(model):
        entries = shown(graphopt.profile, model)[1].locator("#legend li")
        return dict(entries.evaluate_all("(all) => all.map((li) => [li.textContent, li.firstChild.style.background])"))

    digits, transformer = legend(home / "int8.mnn"), legend(FIXTURES / "transformer.mnn")
    shared = digits.keys() & transformer.keys()
    assert len(shared) >= 3 and all(digits[family] == transformer[family] for family in shared)


@pytest.mark.parametrize(("other", "tolerance"), [("optimized.mnn", None), ("int8.mnn", 0.1), ("int8.mnn", 0.005)])
def test_the_rows_of_verify_agree_with_its_verdict(other, tolerance, home, shown):
    settings = graphopt.Verify(inputs=home / "usual.npz", tolerance=tolerance)
    report, page = shown(graphopt.verify, home / "a.mnn", home / other, settings)
    assert report.ok == (tolerance != 0.005) == (cards(page)["Verdict"] == "passes")
    rows = {row["Tensor"]: row for row in table(page)}
    assert number(rows["logits"]["Error"]) == rounded(report.outputs[0].worst_relative_l2)
    outside = [row for row in rows.values() if row["Tolerance"] == "outside"]
    assert bool(outside) != report.ok
    if outside:
        assert outside[0]["Tensor"] == report.first_difference and report.first_layer in page.inner_text("#warning")


def test_the_worst_output_comes_first_on_the_sample_that_failed(shown, tmp_path):
    """The models differ only on negative inputs, and the more so in later outputs."""

    def model(name, slope):
        b = Builder()
        x = b.plain_input(4)
        negative_part = b.binary("MINIMUM", x, b.const(np.float32(0)))
        for at in range(12):
            b.binary("ADD", x, b.binary("MUL", negative_part, b.const(np.float32(slope * at))), name=f"y{at}")
        return b.write(tmp_path / name, *(b.names.index(f"y{at}") for at in range(12)))

    (folder := tmp_path / "samples").mkdir()
    for name, value in {"1 passes": 1, "2 fails a little": -0.1, "3 fails": -9}.items():
        np.savez(folder / f"{name}.npz", x=np.float32([1, 2, 3, value]))
    report, page = shown(graphopt.verify, model("a.mnn", 0), model("b.mnn", 0.01), graphopt.Verify(inputs=folder))
    assert (cards(page)["Worst sample"], cards(page)["Outputs outside it"]) == ("3 fails.npz", "11 of 12")
    errors = [(row["Output"], number(row["Worst sample"])) for row in table(page, "#outputs")]
    assert errors == [(output.name, rounded(output.worst_relative_l2)) for output in reversed(report.outputs)]
    assert page.inner_text("#chosen strong") == report.first_difference
    assert next(row for row in table(page) if row["Tolerance"] == "outside")["Tensor"] == report.first_difference


def test_an_output_that_turns_to_nan_is_drawn(shown, tmp_path):
    def model(name, function):
        b = Builder()
        b.unary(function, b.unary("NEG", b.plain_input(4)), name="y")
        return b.write(tmp_path / name)

    settings = graphopt.Verify(inputs={"x": np.float32([1, 2, 3, 4])})
    _, page = shown(graphopt.verify, model("a.mnn", "ABS"), model("b.mnn", "SQRT"), settings)
    assert "NaN" in table(page, "#outputs")[0]["Problem"] and table(page)[-1]["Tolerance"] == "outside"
    assert dots(page, "Error")["y"][0]
