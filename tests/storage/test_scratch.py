"""Temporary folders, while another process clears away abandoned ones."""

import os
import stat
import tempfile
import threading
from contextlib import ExitStack

import pytest

from graphopt.storage import scratch
from tests.support.places import listing, posix_only


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@posix_only
@pytest.mark.parametrize("steps", range(4))
def test_a_new_folder_survives_a_clearing_that_began_before_it_was_locked(steps, monkeypatch, tmp_path):
    """A thread plays the other process. It is held up after `steps` removals, until the owner is in or must wait."""
    is_held_up, may_go_on, left = threading.Event(), threading.Event(), [steps]

    def clear():
        scratch.clear_abandoned_folders()
        is_held_up.set()

    other, mkdtemp = threading.Thread(target=clear), tempfile.mkdtemp

    def slowed(remove):
        def call(*arguments, **options):
            if threading.current_thread() is other:
                if not left[0]:
                    is_held_up.set()
                    may_go_on.wait()
                left[0] -= 1
            remove(*arguments, **options)

        return call

    def made_and_seen(**options):
        folder = mkdtemp(**options)
        other.start()
        is_held_up.wait()
        return folder

    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(os, "unlink", slowed(os.unlink))
            patch.setattr(os, "rmdir", slowed(os.rmdir))
            patch.setattr(tempfile, "mkdtemp", made_and_seen)
            patch.setattr("time.sleep", lambda seconds: (may_go_on.set(), other.join()))
            folder = stack.enter_context(scratch.scratch_folder())
            may_go_on.set()
            other.join()
        (folder / "model.mnn").write_bytes(b"weights")
        scratch.clear_abandoned_folders()
        assert (folder / "model.mnn").read_bytes() == b"weights"
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert listing(tmp_path) == []


@posix_only
def test_an_abandoned_folder_goes_but_not_what_it_links_to(tmp_path):
    (inner := tmp_path / "graphopt-work-left" / "inner").mkdir(parents=True)
    (kept := tmp_path / "kept").mkdir()
    for folder in (inner, inner.parent, kept):
        (folder / "file").touch()
    (inner.parent / "link").symlink_to(kept)
    scratch.clear_abandoned_folders()
    assert listing(tmp_path) == ["kept"] and listing(kept) == ["file"]


@pytest.mark.parametrize("steps", range(4))
def test_a_new_folder_is_locked_though_it_is_cleared_between_two_system_calls(steps, monkeypatch):
    """`mkdir(exist_ok=True)` is two of them, and fails if the folder goes in between."""
    mkdtemp, left = tempfile.mkdtemp, [steps]

    def interrupted(function):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] == -1:
                scratch.clear_abandoned_folders()
            return function(*arguments, **options)

        return call

    def made(**options):
        folder = mkdtemp(**options)
        for name in ("mkdir", "stat", "open", "fstat"):
            monkeypatch.setattr(os, name, interrupted(getattr(os, name)))
        return folder

    monkeypatch.setattr(tempfile, "mkdtemp", made)
    with scratch.scratch_folder() as folder:
        assert left[0] < 0 and listing(folder) == ["lock"]
