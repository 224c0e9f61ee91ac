"""Single files of one revision of a repository, through huggingface_hub and its cache.

Nothing here lists a repository, since some mirrors cannot.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from graphopt.errors import FileError
from graphopt.storage.stream import Progress


class Repository:
    def __init__(self, name: str, progress: Progress | None) -> None:
        self.name, self._progress = name, progress
        self._folder: Path | None = None

    @property
    def folder(self) -> Path:
        """In the cache. It is named for the revision, which the first file that is found decides."""
        assert self._folder is not None
        return self._folder

    def fetch(self, file: str) -> bool:
        """False only if the repository is known to lack it. A chat template must not be lost to a bad connection."""
        revision = self._folder.name if self._folder else None
        if revision and not isinstance(try_to_load_from_cache(self.name, file, revision=revision), str | None):
            return False  # the cache remembers that
        try:
            with _discreetly():
                bar = _bar_for(f"Downloading {file}", self._progress)
                path = hf_hub_download(self.name, file, revision=revision, tqdm_class=bar)
        except Exception as error:  # the client passes on those of its HTTP library, which differs by release
            if self._says_absent(error, file):
                return False
            raise FileError(f"cannot download {file} of {self.name}: {self._cause(error)}") from error
        self._folder = Path(path).parents[file.count("/")]
        return True

    def _says_absent(self, error: Exception, file: str) -> bool:
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return True
        if not isinstance(error, errors.LocalEntryNotFoundError):
            return False
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            return bool(error.__cause__.response.status_code == 404)  # a mirror may say no more than this
        return self._folder is None and not isinstance(try_to_load_from_cache(self.name, file), str | None)

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"it is gated; accept its terms at {constants.ENDPOINT}/{self.name}, and then run `hf auth login`"
        if isinstance(error, errors.RepositoryNotFoundError):
            return "there is no such folder here, and no such model on the hub; for a private one, run `hf auth login`"
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
            if isinstance(error, errors.OfflineModeIsEnabled):
                return "it is not in the cache, and HF_HUB_OFFLINE forbids a download"
            if not isinstance(error, errors.HfHubHTTPError):
                return f"it is not in the cache, and {constants.ENDPOINT} cannot be reached ({_first_line(error)})"
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            advice = "; check the spelling, and your token with `hf auth whoami`" if status in (401, 403) else ""
            return f"{constants.ENDPOINT} answered with the status {status}{advice}"
        return _first_line(error)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


@contextmanager
def _discreetly() -> Iterator[None]:
    """The client then sends no telemetry, and prints nothing. The program's own settings come back afterwards."""
    logger = logging.getLogger("huggingface_hub")
    level, was_off = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
    logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        logger.setLevel(level)
        constants.HF_HUB_DISABLE_TELEMETRY = was_off


def _bar_for(label: str, progress: Progress | None) -> Any:
    class Bar(tqdm):  # type: ignore[misc]
        """Draws nothing, and tells `progress`."""

        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings | {"disable": True})

        def update(self, n: int = 1) -> None:
            self.n += n
            if progress and self.total:
                progress(label, self.n, self.total)

        # Without these two, the client makes a second bar for the compressed bytes.
        def update_transfer(self, n: int) -> None: ...
        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None: ...

    return Bar
