"""Put a page's contents, its style and its scripts into one file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphopt.analysis.html.parts import Page
from graphopt.errors import OptionError, option, path_of
from graphopt.options import PathLike
from graphopt.storage.atomic_write import atomic_write
from graphopt.storage.overwrite import OverwritePolicy, head_of
from graphopt.storage.payload import Memory


@contextmanager
def page_at(path: PathLike | None, force: bool = False) -> Iterator[Callable[[Page], None] | None]:
    """A function that writes the page, if there is a path. Its place is taken before the work begins."""
    if path is None:
        yield None
        return
    target = path_of(path, "the page")
    if target.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"{option('html')} takes a file name that ends in .html, not {target}")
    policy = OverwritePolicy(force)
    with atomic_write(target, policy) as write:
        policy.check(target, _objection)

        def write_page(page: Page) -> None:
            write.write(target.name, [Memory(_html(page).encode())], _objection)
            write.commit(main_first=True)

        yield write_page


def _objection(path: Path) -> str | None:
    head = head_of(path, 1024)
    is_ours = head.startswith(b"<!doctype html>") and b"<title>graphopt</title>" in head
    return None if is_ours else "it is not a page that graphopt wrote"


def _html(page: Page) -> str:
    def text(name: str) -> str:
        return Path(__file__).with_name(name).read_text("utf-8")

    # Without a `<`, no name from a model can end the script or begin an element.
    contents = json.dumps(page, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(text, ("format.js", "charts.js", "table.js", "page.js")))
    return text("page.html").format(style=text("page.css"), contents=contents, script=script)
