import zipfile

import pytest

import graphopt
from graphopt.storage.source import SourceFile


def test_an_archive_can_be_read_after_its_file_was_released(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("member", "text")
    source = SourceFile(tmp_path / "a.zip")
    source.release()
    with source.opened() as file:
        archive = zipfile.ZipFile(file)
    with source.opened():
        assert b"".join(source.chunks(0, 2)) == b"PK"
        assert archive.read("member") == b"text"
    assert file.closed


def test_a_released_file_that_was_replaced_is_an_error(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    source = SourceFile(tmp_path / "a")
    source.release()
    (tmp_path / "a").write_bytes(b"newer")
    with pytest.raises(graphopt.FileError, match="has changed"):
        list(source.chunks(0, 3))
