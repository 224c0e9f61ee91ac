"""A real browser, for the pages."""

import shutil
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("there is no `chromium` on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def _new_tab(browser, **options):
    page = browser.new_page(offline=True, **options)
    page.add_init_script("delete Map.groupBy; delete Object.groupBy")  # as in Safari before 17.4
    return page


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new tab is a new process, which takes longer to start than a test takes to run."""
    return _new_tab(browser)


@pytest.fixture
def opened(browser, shared_tab):
    """opened(path) gives the page. It must neither fail nor ask for anything."""
    mishaps, unused = [], [shared_tab]
    with ExitStack() as stack:

        def open_page(path, **options):
            page = unused.pop() if unused and not options else stack.enter_context(_new_tab(browser, **options))
            listeners = {
                "pageerror": lambda error: mishaps.append(error),
                "request": lambda request: request.url == path.as_uri() or mishaps.append(request.url),
            }
            page.goto("about:blank")  # or the same page again would keep what was typed into it
            for event, listener in listeners.items():
                page.on(event, listener)
                stack.callback(page.remove_listener, event, listener)
            page.goto(path.as_uri())
            page.wait_for_function("() => charts.every((chart) => chart.marks.length)")
            return page

        yield open_page
    assert mishaps == []
