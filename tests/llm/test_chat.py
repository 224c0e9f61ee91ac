"""`chat`, judged by what the engine writes when an app calls it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
from tokenizers import Tokenizer

import graphopt
from graphopt.cli.display import say_prose
from tests.llm.checkpoints import make_checkpoint
from tests.support.devices import launcher
from tests.support.llm import edit_json, greedy_answer
from tests.support.nets import Builder

COMMAND = [sys.executable, "-m", "graphopt", "chat"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("chat")
    checkpoint = make_checkpoint(home / "checkpoint", "llama3")
    graphopt.convert(checkpoint, home / "folder", bits=8, plain=True)
    edit_json(home / "folder" / "config.json", thread_num=1)
    return home


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made / "folder", tmp_path / "folder")


@pytest.fixture(scope="module")
def tokenizer(made):
    return Tokenizer.from_file(str(made / "checkpoint" / "tokenizer.json"))


def allow_only(folder, ids, **settings):
    """With a heavy penalty on repeats and these biases, the model says `ids` in their order."""
    bias = {str(token): 1000.0 - 50 * at for at, token in enumerate(ids)}
    steps = {"sampler_type": "mixed", "mixed_samplers": ["penalty", "greedy"], "repetition_penalty": 10.0}
    edit_json(folder / "config.json", logit_bias=bias, **steps, **settings)


def test_each_turn_is_what_the_engine_writes_in_one_call(folder, tokenizer):
    steps = {"sampler_type": "mixed", "mixed_samplers": ["penalty", "greedy"], "repetition_penalty": 1.5}
    whole = [token for token in range(3, tokenizer.get_vocab_size()) if tokenizer.decode([token]).isascii()]
    banned = [token for token in range(448) if token not in whole or not tokenizer.decode([token]).isprintable()]
    edit_json(folder / "config.json", **steps, banned_tokens=banned, system_prompt="Be brief.", max_new_tokens=12)
    pieces = []
    first, second = graphopt.chat(folder, ["When?", "Why?"], on_text=pieces.append).turns
    history = "<|start|>system\nBe brief.<|end|>\n<|start|>user\nWhen?<|end|>\n<|start|>assistant\n"
    assert first.rendered.endswith(history)
    assert second.rendered.endswith(
        f"{history}{first.reply.strip()}<|end|>\n<|start|>user\nWhy?<|end|>\n<|start|>assistant\n"
    )
    for turn in (first, second):
        ids = tokenizer.encode("<|begin|>" + turn.rendered.removeprefix("<|begin|>"), add_special_tokens=False).ids
        assert turn.reply == tokenizer.decode(json.loads(greedy_answer(folder, ids, **steps)))
        assert turn.tokens == 12 and turn.is_cut_off
    assert len(pieces) == 24 and "".join(pieces) == first.reply + second.reply


def test_a_character_of_several_tokens_comes_whole_and_a_stop_token_ends_the_reply(folder, tokenizer):
    ids = tokenizer.encode("é你", add_special_tokens=False).ids
    assert len(ids) == 5
    allow_only(folder, ids)
    pieces = []
    assert graphopt.chat(folder, "Hi", max_tokens=5, on_text=pieces.append).reply == "é你" and pieces == ["é", "你"]
    assert graphopt.chat(folder, "Hi", max_tokens=4).reply == "é"
    edit_json(folder / "config.json", logit_bias={"1": 1e4})
    (turn,) = graphopt.chat(folder, "Hi").turns
    assert (turn.reply, turn.tokens, turn.is_cut_off) == ("", 0, False)


def test_the_command_takes_piped_lines_and_keeps_a_reply_from_the_terminal(folder, tokenizer):
    allow_only(folder, tokenizer.encode("\x1b[7J", add_special_tokens=False).ids)
    words = [*COMMAND, folder, "--max-tokens", "4", "--system", "Be kind."]
    lines = b"\xef\xbb\xbfOne\r\n\nTwo"
    done = subprocess.run([*words, "--show-prompt"], input=lines, capture_output=True, check=True)
    assert b"\x1b" not in done.stdout and b"--- reply ---\n\\x1b[7J\n--- prompt ---\n" in done.stdout
    assert done.stdout.count(b"system\nBe kind.") == 2 and done.stderr.count(b"cut off after 4 tokens") == 2
    turns = json.loads(subprocess.run([*words, "--json"], input=lines, capture_output=True, check=True).stdout)["turns"]
    assert [turn["prompt"] for turn in turns] == ["One", "Two"] and turns[0]["reply"] == "\x1b[7J"


@pytest.mark.parametrize(("runtime", "precision"), [("mnn-3.5.0", None), ("a76", "low")])
def test_on_another_runtime(runtime, precision, made, tokenizer, tmp_path):
    python = launcher(runtime)
    graphopt.convert(made / "checkpoint", tmp_path / "out", bits=8, plain=True, min_runtime="3.5.0")
    allow_only(tmp_path / "out", tokenizer.encode("é你", add_special_tokens=False).ids, thread_num=1)
    assert graphopt.chat(tmp_path / "out", "Hi", max_tokens=5, python=python, precision=precision).reply == "é你"


def test_prose_keeps_its_breaks_and_joiners(capsys):
    say_prose("a\n\tb\u3000\u200d\r\x9b\u202e")
    assert capsys.readouterr().out == "a\n\tb\u3000\u200d\\r\\x9b\\u202e"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
@pytest.mark.parametrize(("max_tokens", "code"), [("1", 0), ("100000", 130)])
def test_ctrl_c_ends_a_typed_conversation(folder, max_tokens, code):
    edit_json(folder / "config.json", logit_bias={"70": 1e4})
    keyboard, terminal = os.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    heeds_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it
    with subprocess.Popen([*COMMAND, folder, "--max-tokens", max_tokens], preexec_fn=heeds_ctrl_c, **pipes) as process:
        os.write(keyboard, b"Hello\n")
        assert process.stdout.read(1)
        said = b""
        while code == 0 and said.count(b"> ") < 2:  # it waits for the next prompt
            said += process.stderr.read(1) or pytest.fail(said)
        process.send_signal(signal.SIGINT)
        _, rest = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == code and b"Traceback" not in rest


def test_what_cannot_chat_is_refused(made, folder, tmp_path):
    with pytest.raises(graphopt.OptionError, match="is a checkpoint; first make"):
        graphopt.chat(made / "checkpoint", "Hi")
    b = Builder()
    b.conv(b.input(1, 4, 1, 1), 4, 4, kernel=1)
    with pytest.raises(graphopt.OptionError, match="cannot chat"):
        graphopt.chat(b.write(tmp_path / "plain.mnn"), "Hi")
    with pytest.raises(graphopt.OptionError, match="not UTF-8"):
        graphopt.chat(folder, "caf\udce9")
    edit_json(folder / "config.json", max_new_tokens="many")
    with pytest.raises(graphopt.FormatError, match="`max_new_tokens` must be a whole number"):
        graphopt.chat(folder, "Hi")
