"""Have a folder reply on MNN's LLM engine, with its own template and sampler, as it will in an app."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from graphopt.errors import FormatError, OptionError, RunError
from graphopt.llm.engine import Engine
from graphopt.llm.folder import llm_folder_around
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target

# What the engine takes where a folder does not say.
_ENGINE_DEFAULTS = {"precision": "low", "memory": "low", "thread_num": 4, "max_new_tokens": 512, "system_prompt": ""}


@dataclass(frozen=True)
class Turn:
    """One prompt and its reply."""

    prompt: str
    rendered: str  # the conversation so far as the model read it, through the chat template
    reply: str
    tokens: int  # of the reply
    is_cut_off: bool  # by the limit on its length


class Conversation(Engine):
    """The folder's settings hold, but for the back end and for those that are given here.

    `target.precision` counts only if `keeps_precision` is false.
    """

    def __init__(
        self,
        runtime: Runtime,
        folder: Runnable,
        target: Target,
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        greedy: bool = False,
        keeps_precision: bool = True,
    ) -> None:
        own = _settings_of(folder)
        self.max_tokens: int = max_tokens or own["max_new_tokens"]
        system = own["system_prompt"] if system is None else system
        self._messages = [_message("system", system)] if system else []

        changes = {"memory": own["memory"]}
        if target.backend == "cpu":  # on a GPU this number is a mode
            changes["thread_num"] = own["thread_num"]
        if keeps_precision:
            changes["precision"] = own["precision"]
        if greedy:
            changes["sampler_type"] = "greedy"
        super().__init__(runtime, replace(folder, engine="chat"), target)
        self._ask("open", changes=changes)

    @property
    def has_template(self) -> bool:
        """Without one, the engine only joins the messages."""
        return self.rendered([_message("user", "Hello")]) != "Hello"

    def rendered_with(self, prompt: str) -> str:
        """What the model would read, were this the next prompt."""
        return self.rendered([*self._messages, _message("user", prompt)])

    def say(self, prompt: str, on_text: Callable[[str], object] | None = None) -> Turn:
        """`on_text` gets the reply as it is written, in whole characters."""
        rendered = self.rendered_with(prompt)
        if not (ids := self.tokens(rendered)):
            raise RunError(f"the tokenizer or the chat template of {self._name} gives nothing for this prompt")
        self._ask("begin", ids=ids)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        reply, tokens, has_ended = "", 0, False
        while not has_ended and tokens < self.max_tokens:
            answer = self._ask("step")
            has_ended = bool(answer[0])
            tokens += not has_ended
            # A character that the limit cuts in two is left out.
            if text := decoder.decode(answer[1:].tobytes(), final=has_ended):
                reply += text
                if on_text:
                    on_text(text)
        self._messages += [_message("user", prompt), _message("assistant", reply)]
        return Turn(prompt, rendered, reply, tokens, not has_ended)


def greedy_reply(folder: Runnable, prompt: str, max_tokens: int) -> Turn:
    """The most likely reply, which is the same each time."""
    with Runtime() as runtime:
        return Conversation(runtime, folder, Target(), max_tokens=max_tokens, greedy=True).say(prompt)


def _message(role: str, content: str) -> dict[str, str]:
    # The engine would cut the text short at the first, and crash on the second.
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in content):
        raise OptionError(f"the {role}'s text holds a zero byte, or bytes that are not UTF-8: {content!r:.60}")
    return {"role": role, "content": content}


def _settings_of(folder: Runnable) -> dict[str, Any]:
    llm = llm_folder_around(folder.path)
    assert llm is not None
    settings = {key: llm.setting(key, default) for key, default in _ENGINE_DEFAULTS.items()}
    for key, value in settings.items():
        is_count = isinstance(_ENGINE_DEFAULTS[key], int)
        if not (type(value) is int and value > 0 if is_count else isinstance(value, str)):
            wanted = "a whole number above 0" if is_count else "text"
            raise FormatError(f"in the configuration of {folder.name}, `{key}` must be {wanted}, not {value!r:.60}")
    return settings
