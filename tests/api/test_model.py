import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import graphopt
from graphopt.mnn.tables import OpType
from graphopt.storage.source import SourceFile
from tests.support.mnn import field_differences
from tests.support.places import FIXTURES, fixture_models, listing, posix_only, real_models, weights_of


@pytest.mark.parametrize("path", fixture_models() + real_models())
def test_every_field_survives_load_and_save(path, tmp_path):
    graphopt.load(path).save(tmp_path / "m.mnn")
    fingerprint = {"extraInfo.buffer"} if weights_of(path).exists() else set()
    assert {difference.path for difference in field_differences(path, tmp_path / "m.mnn")} == fingerprint


def test_save_keeps_each_record_where_it_was(digits, tmp_path):
    graphopt.externalize(digits, min_elements=2000)
    graphopt.load(digits).save(tmp_path / "copy.mnn")
    assert (tmp_path / "copy.mnn").read_bytes() == digits.read_bytes()


def test_saving_one_way_does_not_change_the_model(digits, tmp_path):
    model = graphopt.load(digits)
    model.save(tmp_path / "a.mnn", external=True)
    assert model.save(tmp_path / "b.mnn").after.weights is None


@pytest.mark.skipif(os.name == "nt", reason="Windows makes us close the files that we replace")
def test_a_model_outlives_the_files_that_it_replaces(external_digits, tmp_path):
    model = graphopt.load(external_digits)
    model.save(external_digits, align=4096)
    model.save(tmp_path / "again.mnn", external=False)
    assert field_differences(FIXTURES / "digits.mnn", tmp_path / "again.mnn") == []


@pytest.mark.parametrize("shared", [False, True])
def test_a_save_in_place_reads_nothing_of_what_it_replaced(shared, digits, tmp_path, monkeypatch):
    """As on Windows, where no file is held open. The oldest release depends on the headers of integer weights."""
    graphopt.quantize(digits, path := tmp_path / "int.mnn", 8, plain=True)
    expected, start = graphopt.inspect(path).min_runtime, SourceFile.__init__
    monkeypatch.setattr(SourceFile, "__init__", lambda source, at: start(source, at) or source.release())
    if shared:
        (report,) = graphopt.externalize_together([path], tmp_path, "all.weight").models
    else:
        report = graphopt.externalize(path)
    assert report.min_runtime == expected


def test_a_file_overwritten_after_loading_is_noticed(digits, tmp_path):
    model = graphopt.load(digits)
    digits.write_bytes(bytes(digits.stat().st_size + 4))
    with pytest.raises(graphopt.FileError, match="changed since it was loaded"):
        model.save(tmp_path / "out.mnn")
    assert listing(tmp_path) == ["digits.mnn"]


def test_bytes_in(external_digits, tmp_path):
    data, weights = external_digits.read_bytes(), weights_of(external_digits).read_bytes()
    graphopt.load(bytearray(data), weights=weights).save(tmp_path / "out.mnn", external=False, verify=True)
    assert field_differences(FIXTURES / "digits.mnn", tmp_path / "out.mnn") == []
    with pytest.raises(graphopt.WeightFileError, match="pass `weights`"):
        graphopt.load(data)
    with pytest.raises(graphopt.OptionError, match="`output` path"):
        graphopt.inline(data, weights=weights)


def test_an_edited_weight_is_saved(external_digits):
    model = graphopt.load(external_digits)
    next(op for op in model.graph if op.type == OpType.Convolution).main.bias = graphopt.Payload.of(
        range(16), "float32"
    )
    model.save(external_digits)
    saved = next(op for op in graphopt.load(external_digits).graph if op.type == OpType.Convolution)
    assert np.array_equal(saved.main.bias.array("float32"), range(16))


def test_it_works_without_the_system_calls_that_windows_lacks(digits, monkeypatch):
    for name in ("pread", "posix_fallocate"):
        monkeypatch.delattr(os, name, raising=False)
    graphopt.externalize(digits)
    graphopt.inline(digits)
    assert field_differences(FIXTURES / "digits.mnn", digits) == []


def test_the_library_prints_nothing_and_reports_progress(digits, capfd):
    steps = []
    report = graphopt.externalize(digits, verify=True, progress=lambda *step: steps.append(step))
    assert capfd.readouterr() == ("", "")
    assert ("Writing digits.mnn.weight", report.after.weight_bytes, report.after.weight_bytes) in steps
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_misspelled_option_is_refused(digits):
    with pytest.raises(TypeError, match="alignment"):
        graphopt.externalize(digits, alignment=64)


@posix_only  # Windows does not replace a file while another process reads it
def test_parallel_processes_in_one_folder_and_on_one_model(external_digits, tmp_path):
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        jobs = []
        for number in range(24):
            jobs.append(pool.submit(graphopt.externalize, external_digits, align=number + 1))
            jobs.append(pool.submit(graphopt.inline, external_digits, tmp_path / f"{number}.mnn"))
        errors = [job.exception() for job in jobs]
    assert not any(errors[1::2]) and not all(errors[::2])
    assert all("has changed since it was loaded" in str(error) for error in errors if error)
    assert graphopt.diff(FIXTURES / "digits.mnn", external_digits).same
    assert all(field_differences(FIXTURES / "digits.mnn", tmp_path / f"{number}.mnn") == [] for number in range(24))
    assert len(listing(tmp_path)) == 26
