"""The page, in a real browser."""

import shlex
import shutil

import pytest

import graphopt
from tests.support.nets import Builder
from tests.support.places import FIXTURES

DIGITS = FIXTURES / "digits.mnn"
HOSTILE = "</script><img src=x onerror=alert(1)> it's {style} <!--"


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no `chromium` on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser):
    """opened(path) gives the page. It must neither fail nor ask for anything."""
    mishaps = []

    def open_page(path, **options):
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", lambda error: mishaps.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or mishaps.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_function("() => charts.every((chart) => chart.marks.length)")
        return page

    yield open_page
    assert mishaps == []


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
    for key in ("Tab", "ArrowRight", "ArrowRight"):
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


def test_two_models(opened, cli, tmp_path):
    graphopt.quantize(DIGITS, small := tmp_path / "small.mnn", 4)
    for command in ("diff", "verify"):
        assert cli(command, DIGITS, small, "--html", tmp_path / f"{command}.html").exit_code == 1
    page = opened(tmp_path / "diff.html")
    page.fill("#filter", "int4")
    assert page.locator("tbody tr").count() >= 3 and "Distance between the weights" in page.inner_text("#charts")
    page = opened(tmp_path / "verify.html")
    verdicts = page.locator("tbody td:last-child").all_text_contents()
    assert "fails" in page.inner_text("#summary") and (verdicts[0], verdicts[-1]) == ("within", "outside")
