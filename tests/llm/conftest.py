import pytest

import graphopt
from tests.llm.checkpoints import TEXT, make_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    return make_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def folder(checkpoint, tmp_path):
    graphopt.convert(checkpoint, tmp_path / "folder", bits=8, plain=True)
    return tmp_path / "folder"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"
