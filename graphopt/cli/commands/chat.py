"""`graphopt chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from graphopt.api.chat import ChatOptions, ChatReport, chat, conversation_with
from graphopt.cli.command import Argument, Call, Command
from graphopt.cli.display import say, say_prose
from graphopt.errors import OptionError, option
from graphopt.llm.chat import Conversation
from graphopt.runtime.options import TargetOptions
from graphopt.text import count


def _prompts(prompt: str | None) -> Iterator[str]:
    """The one that is given, or else each line of standard input that is not blank."""
    if prompt is not None:
        yield prompt
    elif sys.stdin is not None:
        lines = _typed_lines() if sys.stdin.isatty() else _piped_lines()
        yield from filter(str.strip, lines)


def _typed_lines() -> Iterator[str]:
    say("Type a prompt and press Enter. Ctrl-C ends the conversation.", error=True)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            say_prose("\n> ", error=True)
            yield input()
    say(error=True)


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise OptionError(f"line {number} of the input is not text in UTF-8: {error.reason}") from error


def _run(model: str, prompt: str | None = None, show_prompt: bool = False, **options: Any) -> ChatReport:
    return chat(model, _prompts(prompt), **options)


def _talk(call: Call) -> None:
    given = call.keywords
    options = ChatOptions(**{name: given[name] for name in ChatOptions.DECLARED if name in given})
    place = TargetOptions(**{name: given[name] for name in TargetOptions.DECLARED if name in given})
    precision = place.precision if "precision" in given else None
    with conversation_with(given["model"], options, place, precision) as (conversation, notes):
        for note in notes:
            say(f"Note: {note}.", error=True)
        for prompt in _prompts(given.get("prompt")):
            if given.get("show_prompt"):
                say_prose(f"--- prompt ---\n{conversation.rendered_with(prompt)}\n--- reply ---\n")
            _reply(conversation, prompt)


def _reply(conversation: Conversation, prompt: str) -> None:
    try:
        turn = conversation.say(prompt, say_prose)
    finally:
        say()
    if turn.is_cut_off:
        say(f"The reply was cut off after {count(turn.tokens, 'token')}; {option('max_tokens')} sets that.", error=True)


COMMAND = Command(
    chat,
    lambda report, call: None,
    """Talk to an LLM folder on MNN's engine, with the folder's own chat template and sampler.

    With PROMPT there is one reply. Without it, each line that you type or pipe in is a turn of one conversation.""",
    ['smollm2/ "What is the capital of France?"', 'smollm2/ --system "Answer in French."', "smollm2/ Hi --show-prompt"],
    [
        Argument("model", "FOLDER", "An LLM folder."),
        Argument("prompt", "PROMPT", "What to say.", is_required=False),
        Argument("show_prompt", None, "Before each reply, show the text that the model reads.", ("--show-prompt",)),
    ],
    run=_run,
    live=_talk,
)
