import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import xxhash

import graphopt
from graphopt.storage.atomic_write import atomic_write
from graphopt.storage.overwrite import OverwritePolicy, no_objection
from graphopt.storage.payload import Memory
from tests.support.devices import faults
from tests.support.llm import make_llm_folder
from tests.support.places import FIXTURES, ROOT, listing, weights_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, limits and permissions")
windows = pytest.mark.skipif(os.name != "nt", reason="only Windows protects an open file")


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def interrupted(how, step, *arguments, **environment):
    command = [sys.executable, ROOT / "tests" / "support" / "interrupted.py", how, step, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)


def prepare(kind, folder):
    if kind == "llm":
        return make_llm_folder(folder)
    folder.mkdir()
    shutil.copyfile(FIXTURES / "digits.mnn", folder / "m.mnn")
    if kind == "external":
        graphopt.externalize(folder / "m.mnn")
    return folder / "m.mnn"


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("kill", "inline"),
        ("kill", "external"),
        ("kill", "llm"),
        ("kill without links", "external"),
        *((how, "external") for how in ("interrupt", "terminate", "full")),
    ],
)
def test_stopped_at_any_step_the_model_is_the_old_or_the_new(how, kind, tmp_path):
    name = prepare(kind, tmp_path / "old").name
    graphopt.externalize(shutil.copytree(tmp_path / "old", tmp_path / "new") / name, align=4096)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    how, _, no_links = how.partition(" ")
    outcomes = []
    for step in itertools.count(1):
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"step{step}")
        result = interrupted(how, step, "externalize", folder / name, "--align", 4096, NO_LINKS=no_links)
        if result.returncode == 99:
            break
        assert result.returncode != 0 and "Traceback" not in result.stderr
        if how == "kill":
            graphopt.inspect(folder / name)  # any command recovers
        assert contents(folder) in (old, new), (step, listing(folder))
        outcomes.append(contents(folder) == new)
    assert outcomes == sorted(outcomes) and set(outcomes) == ({False} if how == "full" else {False, True})


@contextmanager
def renames_refused(refused):
    """Renames fail where `refused(source, target)` holds."""
    replace = os.replace

    def guarded(source, target):
        if refused(Path(source), Path(target)):
            raise OSError(errno.EBUSY, "Busy")
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", guarded)
        yield


def mocked_hold(path):
    return renames_refused(lambda *ends: path in ends)


@contextmanager
def held_by_another_process(path):
    script = "import sys; file = open(sys.argv[1], 'rb'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline()
        yield


def no_link(*arguments, **options):
    raise OSError(errno.EPERM, "No links here")


@contextmanager
def states_between_renames(folder):
    """Copies of `folder` as a kill would leave it before each rename of a committed write, with no hard links."""
    states = []

    def copy_folder(source, target):
        if any(folder.glob(".*.graphopt/journal")):
            copy = folder.with_name(f"state{len(states)}")
            states.append(shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*lock")))
        return False

    with pytest.MonkeyPatch.context() as patch, renames_refused(copy_folder):
        patch.setattr(os, "link", no_link)
        yield states


@pytest.mark.parametrize("name", ["digits.mnn", "transformer.mnn"])
def test_a_member_of_a_set_is_found_while_it_is_moved_away(name, tmp_path):
    models, folder = [FIXTURES / "digits.mnn", FIXTURES / "transformer.mnn"], tmp_path / "set"
    graphopt.externalize_together(models, folder, "all.weight")
    with states_between_renames(folder) as states:
        graphopt.externalize_together(models, folder, "all.weight", align=4096)
    assert not all((state / name).exists() for state in states)
    for state in states:
        graphopt.inspect(state / name)
        assert contents(state) == contents(folder)


def test_a_half_arrived_llm_folder_is_not_taken_for_a_checkpoint(tmp_path):
    files, folder = contents(make_llm_folder(tmp_path / "whole").parent), tmp_path / "new"
    folder.mkdir()
    with states_between_renames(folder) as states, atomic_write(folder / "llm.mnn", OverwritePolicy()) as write:
        for name in sorted(files):
            write.write(name, [Memory(files[name])], no_objection)
        write.commit(main_first=False)
    assert len(states) == len(files)
    for state in states:
        graphopt.inspect(state)
        assert contents(state) == files


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("hold", [mocked_hold, pytest.param(held_by_another_process, marks=windows)])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("inline", "m.mnn"),
        *(("external", name) for name in ("m.mnn", "m.mnn.weight")),
        *(("llm", name) for name in ("llm.mnn", "llm.mnn.weight", "llm_config.json", "llm.mnn.json")),
    ],
)
def test_a_file_in_use_leaves_all_as_it_was(kind, name, hold, links, tmp_path, monkeypatch):
    model = prepare(kind, tmp_path / "模型 😀")
    before = contents(model.parent)
    if not links:
        monkeypatch.setattr(os, "link", no_link)
    with hold(model.with_name(name)), pytest.raises(graphopt.FileError, match="probably has it open") as caught:
        graphopt.externalize(model, align=4096)
    assert f"cannot write {model.with_name(name)}: " in str(caught.value)
    assert contents(model.parent) == before
    graphopt.externalize(model, align=4096)
    assert faults(model) == []


@pytest.mark.parametrize("still_in_use", [True, False])
def test_killed_at_any_step_of_undoing(still_in_use, tmp_path):
    name = prepare("external", tmp_path / "old").name
    graphopt.externalize(shutil.copytree(tmp_path / "old", tmp_path / "new") / name, align=4096)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for step in itertools.count(1):
        model = shutil.copytree(tmp_path / "old", tmp_path / f"step{step}") / name
        result = interrupted("kill", step, "externalize", model, "--align", 4096, REFUSE=str(weights_of(model)))
        with mocked_hold(weights_of(model) if still_in_use else None):
            graphopt.inspect(model)
        assert contents(model.parent) in ([old] if still_in_use else [old, new]), (step, listing(model.parent))
        if result.returncode == 99:
            assert "Nothing was changed" in result.stderr
            break


def test_a_write_that_cannot_be_undone_is_finished_later(tmp_path):
    model = prepare("external", tmp_path / "folder")
    undoing_or_weights = renames_refused(lambda _, to: to == weights_of(model) or to.parent.name == "staged")
    with undoing_or_weights, pytest.raises(graphopt.FileError, match="half done"):
        graphopt.externalize(model, align=4096)
    assert graphopt.check(model).fingerprint == "matches"
    assert listing(model.parent) == ["m.mnn", "m.mnn.weight"]


@pytest.mark.parametrize("renamed", [0, 1, 2])
def test_a_journal_from_a_release_that_kept_no_old_files(renamed, tmp_path):
    def signature(data):
        return f"{len(data)}:{xxhash.xxh3_128_hexdigest(data[:65536] + data[-65536:])}"

    model = prepare("external", tmp_path / "folder")
    work = model.with_name(".m.mnn.graphopt")
    graphopt.externalize(shutil.copytree(model.parent, tmp_path / "new") / "m.mnn", align=4096)
    old, new, names = contents(model.parent), contents(tmp_path / "new"), ["m.mnn", "m.mnn.weight"]
    shutil.copytree(tmp_path / "new", work / "staged")
    files = [{"name": name, "old": signature(old[name]), "new": signature(new[name])} for name in names]
    (work / "journal").write_text(json.dumps({"version": 1, "files": files}))
    for name in names[:renamed]:
        os.replace(work / "staged" / name, model.with_name(name))
    if renamed == 1:  # there is no way back, so the way forward must stay
        with mocked_hold(weights_of(model)), pytest.raises(graphopt.FileError, match="half done"):
            graphopt.inspect(model)
    graphopt.inspect(model)
    assert contents(model.parent) == new


def test_a_loaded_model_does_not_keep_its_files_from_being_replaced(external_digits):
    loaded = graphopt.load(external_digits)
    graphopt.externalize(external_digits, align=64)
    assert loaded and graphopt.diff(FIXTURES / "digits.mnn", external_digits).same


def killed_between_renames(tmp_path):
    for step in range(1, 50):
        model = prepare("external", tmp_path / f"step{step}")
        before = model.read_bytes()
        interrupted("kill", step, "externalize", model, "--align", 4096)
        if model.exists() and model.read_bytes() != before:
            return model
    raise AssertionError("the model was never replaced")


def test_a_pair_copied_out_of_the_window_is_refused_and_a_whole_folder_recovers(tmp_path):
    model = killed_between_renames(tmp_path)
    for path in (model, weights_of(model)):
        shutil.copy(path, tmp_path)
    with pytest.raises(graphopt.WeightFileError):
        graphopt.load(tmp_path / "m.mnn")
    assert graphopt.check(shutil.copytree(model.parent, tmp_path / "copy") / "m.mnn").fingerprint == "matches"


def test_recovery_does_not_overwrite_what_the_user_put_there_since(tmp_path):
    model = killed_between_renames(tmp_path)
    weights_of(model).write_bytes(b"theirs")
    with pytest.raises(graphopt.FileError, match="changed after a write to it was interrupted"):
        graphopt.inspect(model)
    assert weights_of(model).read_bytes() == b"theirs"


def test_a_journal_cannot_name_files_elsewhere(digits, tmp_path):
    (tmp_path / ".digits.mnn.graphopt").mkdir()
    journal = '{"version": 1, "files": [{"name": "../x", "old": null, "new": "0"}]}'
    (tmp_path / ".digits.mnn.graphopt" / "journal").write_text(journal)
    with pytest.raises(graphopt.FileError, match="journal"):
        graphopt.load(digits)


@posix
def test_a_real_write_failure_leaves_everything_as_it_was(external_digits, tmp_path):
    before = contents(tmp_path)
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); import graphopt.__main__"
    command = [sys.executable, "-B", "-c", script, "externalize", external_digits, "--align", "64"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == f"graphopt: cannot write {external_digits}.weight: File too large\n"
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs by another call")
def test_files_reach_the_disk_before_they_replace_others(digits, tmp_path, monkeypatch):
    events = []
    fsync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(("sync", os.fstat(fd).st_ino)), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(("move", os.stat(a).st_ino)), replace(a, b)))
    graphopt.externalize(digits, tmp_path / "fresh.mnn")
    assert {kind for kind, _ in events} == {"move"}
    events.clear()
    graphopt.externalize(digits)
    first_move = [kind for kind, _ in events].index("move")
    assert {("sync", path.stat().st_ino) for path in (digits, weights_of(digits))} <= set(events[:first_move])


@posix
@pytest.mark.parametrize("refusal", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drive_where_it_can(refusal, digits, monkeypatch):
    import fcntl

    calls = []

    def control(descriptor, command):
        calls.append(command)
        if refusal:
            raise OSError(refusal, os.strerror(refusal))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    if refusal == errno.EIO:
        with pytest.raises(graphopt.FileError, match="Input/output"):
            graphopt.externalize(digits)
    else:
        graphopt.externalize(digits)
    assert set(calls) == ({51, "fsync"} if refusal == errno.ENOTSUP else {51})


def test_a_file_system_may_refuse_to_sync_folders(digits, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    graphopt.externalize(digits)
    assert listing(digits.parent) == ["digits.mnn", "digits.mnn.weight"]


def test_a_failed_write_of_read_only_files_leaves_no_litter(external_digits, tmp_path):
    before = contents(tmp_path)
    external_digits.chmod(0o444)
    with mocked_hold(weights_of(external_digits)), pytest.raises(graphopt.FileError, match="Nothing was changed"):
        graphopt.externalize(external_digits, align=64, force=True)
    assert contents(tmp_path) == before


@posix
def test_permissions_are_kept(digits):
    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in (digits, weights_of(digits))]

    digits.chmod(0o600)
    graphopt.externalize(digits)
    assert modes() == [0o600, 0o600]
    weights_of(digits).chmod(0o444)
    graphopt.externalize(digits, align=64, force=True)
    assert modes() == [0o600, 0o444]


@posix
def test_an_output_never_overwrites_what_the_input_needs(external_digits, tmp_path):
    (tmp_path / "link.mnn").symlink_to(external_digits)
    (tmp_path / "link.mnn.weight").symlink_to(weights_of(external_digits))
    shutil.copy(external_digits, tmp_path / "copy.mnn")
    before = contents(tmp_path)
    for model, output, weights in [
        (external_digits, weights_of(external_digits), None),
        (tmp_path / "link.mnn", external_digits, None),
        (tmp_path / "copy.mnn", external_digits, weights_of(external_digits)),
    ]:
        with pytest.raises(graphopt.FileError, match="still needs it"):
            graphopt.externalize(model, output, weights=weights, align=64)
    assert contents(tmp_path) == before


@posix
def test_in_place_replaces_a_link_and_not_what_it_points_at(digits, tmp_path):
    (tmp_path / "link.mnn").symlink_to(digits)
    graphopt.externalize(tmp_path / "link.mnn")
    assert digits.read_bytes() == (FIXTURES / "digits.mnn").read_bytes()
    assert graphopt.diff(digits, tmp_path / "link.mnn").same


def test_another_spelling_of_the_input_is_in_place(external_digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graphopt.externalize("digits.mnn", f"../{tmp_path.name}/digits.mnn", align=64)
    assert graphopt.diff(FIXTURES / "digits.mnn", external_digits).same
