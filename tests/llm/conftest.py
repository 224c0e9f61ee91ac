import pytest

import graphopt
from graphopt.llm import samples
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


@pytest.fixture
def short_text(monkeypatch):
    """Only the start of the built-in text, of which the tiny tokenizers make twice the usual number of tokens."""
    whole = samples.default_texts
    monkeypatch.setattr(samples, "default_texts", lambda use: whole(use)[: 4 if use == "calibration" else 1])
