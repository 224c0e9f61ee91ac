"""A real browser, for the pages."""

import shutil

import pytest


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
        page.add_init_script("delete Map.groupBy; delete Object.groupBy")  # as in Safari before 17.4
        page.goto(path.as_uri())
        page.wait_for_function("() => charts.every((chart) => chart.marks.length)")
        return page

    yield open_page
    assert mishaps == []
