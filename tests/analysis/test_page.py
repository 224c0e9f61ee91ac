"""Using the page, in a real browser."""

import shlex

import pytest

import graphopt
from tests.support.nets import Builder

HOSTILE = "</script><img src=x onerror=alert(1)> it's {style} <!--"


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    b, folder = Builder(), tmp_path_factory.mktemp("page")
    b.unary("TANH", b.conv(b.conv(b.input(1, 8, 9, 9), 8, 64, name=HOSTILE), 64, 16, 1, name="second"))
    graphopt.profile(b.write(folder / "m.mnn"), inputs=b.sample, bits=4, html=folder / "page.html")
    return folder / "page.html"


def names(page):
    return page.locator("tbody td:nth-child(2)").all_text_contents()


def test_names_stay_text(profiled, opened):
    page = opened(profiled)
    assert names(page)[0] == HOSTILE and page.locator("img").count() == 0 and page.locator("canvas").count() == 4


def test_choosing_in_one_picture_finds_it_in_the_others(profiled, opened):
    page = opened(profiled)
    others = "() => charts.slice(1).map((chart) => chart.canvas.toDataURL())"
    before = page.evaluate(others)
    page.locator("canvas").first.click(position={"x": 10, "y": 10})
    assert HOSTILE in page.locator("tr[aria-current]").text_content()
    assert all(old != new for old, new in zip(before, page.evaluate(others), strict=True))


def test_by_keyboard_alone(profiled, opened):
    page = opened(profiled)
    while page.evaluate("() => document.activeElement.tagName") != "CANVAS":
        page.keyboard.press("Tab")
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator("#chosen strong").text_content() == "second"
    while page.evaluate("() => document.activeElement.tagName") != "TR":
        page.keyboard.press("Tab")
    for key in ("Space", "ArrowUp", "Space"):
        page.keyboard.press(key)
    assert shlex.split(page.input_value("#skip")) == ["--skip", "second", "--skip", HOSTILE]


def test_the_table_sorts_and_filters(profiled, opened):
    page = opened(profiled)
    for _ in range(2):
        page.get_by_role("button", name="Bytes").click()
    assert names(page)[1:] == ["second", HOSTILE]
    page.fill("#filter", "SEC")
    assert names(page) == ["second"]


def test_in_a_narrow_dark_window(profiled, opened):
    page = opened(profiled, viewport={"width": 360, "height": 700}, color_scheme="dark")
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    assert page.evaluate("() => getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 27)"


def test_with_5000_layers_few_elements_are_made(opened, tmp_path):
    b = Builder()
    x = b.input(1, 4, 2, 2)
    for _ in range(5000):
        x = b.unary("TANH", x)
    graphopt.profile(b.write(tmp_path / "m.mnn"), inputs=b.sample, html=tmp_path / "page.html")
    page = opened(tmp_path / "page.html")
    page.locator("canvas").last.press("End")
    assert page.locator("#place").text_content() == "4951 to 5000 of 5000" and page.locator("*").count() < 1000


def test_the_bar_never_hides_the_focused_row(opened, tmp_path):
    b = Builder()
    x = b.input(1, 4, 2, 2)
    for number in range(14):
        x = b.unary("TANH", x, name=f"{'a long name ' * 6}{number}")
    graphopt.profile(b.write(tmp_path / "m.mnn"), inputs=b.sample, html=tmp_path / "page.html")
    page = opened(tmp_path / "page.html", viewport={"width": 360, "height": 500})
    page.locator("tbody tr").last.press("Enter")
    gap = "() => document.activeElement.getBoundingClientRect().top - byId('chosen').getBoundingClientRect().bottom"
    for _ in range(10):
        page.keyboard.press("ArrowUp")
        assert page.evaluate(gap) >= 0


def test_copy_says_what_happened(profiled, opened):
    page = opened(profiled, permissions=["clipboard-read", "clipboard-write"])

    def copy_says(words):
        page.locator("#skipping button").click()
        page.locator("#skipping [role=status]", has_text=words).wait_for()

    copy_says("Nothing to copy")
    page.get_by_label("Skip second").check()
    copy_says("Copied")
    assert page.evaluate("() => navigator.clipboard.readText()") == "--skip second"
    page.evaluate("() => { delete Navigator.prototype.clipboard }")
    copy_says("copy it with the keyboard")


def test_figures_have_three_significant_digits(profiled, opened):
    values = [0.0015, 0.012345, -0.0004567, 1234.5, 7654321, 0]
    shown = opened(profiled).evaluate("(values) => values.map((value) => shown(value, 'number'))", values)
    assert shown == ["0.0015", "0.0123", "-4.57e-4", "1,230", "7.65e+6", "0"]
