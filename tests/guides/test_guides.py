"""The README and the guides work as they are written."""

import importlib.util
import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import onnx
import pytest
from tokenizers import Tokenizer

import graphopt
from tests.guides.pages import Reader, blocks_of
from tests.llm.checkpoints import VOCABULARY, make_checkpoint
from tests.support.devices import launcher
from tests.support.places import posix_only

pytestmark = posix_only

# What the PyTorch guide exports, in one file and without the exporter's stack traces.
EXPORTED = Path(__file__).with_name("exported.onnx")


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def test_the_readme_shows_real_output(reader):
    externalize, load = (block for block in blocks_of("README.md") if block.output)
    reader.run(externalize)
    reader.run(load)


def test_externalize_and_ship(reader):
    for block in blocks_of("docs/guides/externalize.md"):
        reader.run(block)


def test_the_pytorch_guide_exports_the_stored_model(reader):
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("onnxscript")):
        pytest.skip("it needs torch and onnxscript")
    _, export, samples, convert, *_ = blocks_of("docs/guides/pytorch.md")
    for block in export, samples, convert:
        reader.run(block, same_figures=False)

    def outline(path):
        graph = onnx.load(path).graph
        return [node.op_type for node in graph.node], sorted(list(tensor.dims) for tensor in graph.initializer)

    assert outline(reader.folder / "digits.onnx") == outline(EXPORTED)


def test_from_pytorch_to_a_phone(reader):
    _install, _export, samples, convert, measure, on_phone = blocks_of("docs/guides/pytorch.md")
    shutil.copyfile(EXPORTED, reader.folder / "digits.onnx")
    reader.run(samples)
    reader.run(convert, same_figures=False)  # they depend on the processor
    assert (reader.folder / "digits.mnn").stat().st_size < EXPORTED.stat().st_size / 3
    before, after = map(float, re.findall(r"([\d.]+)% right", reader.run(measure, same_figures=False)))
    assert before > 90 and after > before - 1

    # As ssh does, give the words after `-T phone python3` to a shell.
    reader.provide("ssh", f'shift 3; exec sh -c "{shlex.quote(launcher("a76"))} $*"')
    reader.run(on_phone, same_figures=False)


def test_a_language_model(reader):
    (reader.folder / "HuggingFaceTB").mkdir()  # a path that exists wins over the hub
    checkpoint = make_checkpoint(reader.folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    # Its weights are random. Keep it to tokens of letters, or it would end early, or write bytes that are not UTF-8.
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    others = [token for token in range(VOCABULARY) if not re.fullmatch(" ?[a-z]+", tokenizer.decode([token]))]
    (checkpoint / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))

    report, reply, comparison, in_the_app, _ = map(reader.run, blocks_of("docs/guides/language-model.md"))
    assert "KL" in report and "it replies" in report and "KL" in comparison
    assert re.fullmatch("[a-z ]{40,}\n", reply) and reply == in_the_app


def test_in_a_build_script(reader):
    for block in blocks_of("docs/guides/build-script.md"):
        reader.run(block)
    with zipfile.ZipFile(reader.folder / "build" / "model.zip") as archive:
        archive.extractall(reader.folder / "unpacked")
    assert graphopt.diff(reader.folder / "build" / "digits.mnn", reader.folder / "unpacked" / "digits.mnn").same
