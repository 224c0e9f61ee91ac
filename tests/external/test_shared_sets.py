"""Several models with one weight file."""

import itertools
import json
import shutil

import pytest

import graphopt
from graphopt.mnn.records import records
from tests.storage.test_atomic_write import contents, interrupted
from tests.support.mnn import assert_identical, field_differences, stored_net
from tests.support.places import FIXTURES, listing
from tests.support.samples import sample_for

NAMES = ["digits.mnn", "fixed.mnn", "transformer.mnn"]


@pytest.fixture
def originals(digits, tmp_path):
    graphopt.optimize(digits, tmp_path / "fixed.mnn", only=["fold-constants"], input_shapes={"image": [1, 1, 8, 8]})
    shutil.copyfile(FIXTURES / "transformer.mnn", tmp_path / "transformer.mnn")
    return [tmp_path / name for name in NAMES]


@pytest.fixture
def folder(originals, tmp_path):
    graphopt.externalize_together(originals, tmp_path / "set", "all.weight")
    return tmp_path / "set"


def assert_whole(folder, names=NAMES):
    for name in names:
        assert graphopt.check(folder / name).ok and graphopt.diff(folder.parent / name, folder / name).same


def test_each_equal_record_is_stored_once(originals, cli, run, tmp_path):
    result = cli("externalize", *originals, "-o", f"{tmp_path}/set/", "--shared", "all.weight", "--verify")
    assert result.exit_code == 0 and "setExternalFile(" in result.stdout and "all.weight" in result.stdout
    assert listing(tmp_path / "set") == ["all.weight", *NAMES]
    alone = [graphopt.externalize(path, tmp_path / "alone.mnn").after.weight_bytes for path in originals]
    assert (tmp_path / "set" / "all.weight").stat().st_size == alone[0] + alone[2]
    for path, api in itertools.product(originals, ["module", "session"]):
        member = tmp_path / "set" / path.name
        assert all(record.op.externalPath is None for record in records(stored_net(member)))
        assert_identical(run(path, sample_for(path), api), run(member, sample_for(path), api))
    report = json.loads(
        cli("externalize", *originals, "-o", tmp_path / "set", "--shared", "all.weight", "--json").stdout
    )
    assert report["shared_bytes"] >= alone[1] and len(report["models"]) == 3


def test_the_other_commands_know_a_member(folder, tmp_path):
    report = graphopt.check(folder / "digits.mnn")
    assert report.fingerprint == "matches" and "shared-weights" in {finding.code for finding in report.findings}
    assert graphopt.inspect(folder / "digits.mnn").weights == str(folder / "all.weight")
    graphopt.inline(folder / "digits.mnn", tmp_path / "back.mnn", ignore_fingerprint=True)
    assert field_differences(FIXTURES / "digits.mnn", tmp_path / "back.mnn") == []
    (folder / "all.weight").write_bytes((folder / "all.weight").read_bytes()[::-1])
    assert graphopt.check(folder / "fixed.mnn").fingerprint == "differs"


def test_rewriting_one_never_breaks_another(folder):
    before = (folder / "all.weight").read_bytes()
    notes = graphopt.quantize(folder / "digits.mnn", folder / "digits.mnn", 8, plain=True, verify=True).notes
    assert "all.weight, which was left as it is" in notes[0] and graphopt.check(folder / "digits.mnn").ok
    with pytest.raises(graphopt.FileError, match=r"transformer\.mnn needs it"):
        graphopt.externalize_together([folder / "fixed.mnn"], folder, "all.weight")
    with pytest.raises(graphopt.FileError, match="needs it"):
        graphopt.externalize(FIXTURES / "digits.mnn", folder / "all")
    assert (folder / "all.weight").read_bytes() == before
    assert_whole(folder, NAMES[1:])
    report = graphopt.externalize_together([folder / name for name in NAMES], folder, "all.weight")
    assert report.models[0].removed_files == [str(folder / "digits.mnn.weight")]
    assert_whole(folder, NAMES[1:])


@pytest.mark.parametrize(
    "arguments",
    [
        ["a", "b", "-o", "out"],
        ["a", "--shared", "all.weight"],
        ["a", "a", "-o", "out", "--shared", "all.weight"],
        *(["a", "b", "-o", "out", "--shared", name] for name in ("../all.weight", "digits.mnn.weight", "all.mnn", "")),
        ["a", "b", "-o", "out", "--shared", "all.weight", "--align", 0],
    ],
)
def test_what_makes_no_sense_writes_nothing(arguments, originals, cli, tmp_path):
    paths = {"a": originals[0], "b": originals[1], "out": tmp_path / "out"}
    assert cli("externalize", *(paths.get(argument, argument) for argument in arguments)).exit_code == 2
    assert listing(tmp_path) == NAMES


def test_killed_at_any_step_the_set_is_the_old_or_the_new(originals, tmp_path):
    old = tmp_path / "old"
    graphopt.externalize_together(originals[:2], old, "all.weight")
    graphopt.externalize_together(originals[:2], tmp_path / "new", "all.weight", align=4096)
    outcomes = []
    for step in itertools.count(1, 2):
        place = shutil.copytree(old, tmp_path / f"step{step}")
        members = [place / name for name in NAMES[:2]]
        if (
            interrupted(
                "kill", step, "externalize", *members, "-o", place, "--shared", "all.weight", "--align", 4096
            ).returncode
            == 99
        ):
            break
        assert graphopt.check(members[step // 2 % 2]).ok
        assert contents(place) in (contents(old), contents(tmp_path / "new"))
        outcomes.append(contents(place) == contents(old))
    assert set(outcomes) == {False, True}
