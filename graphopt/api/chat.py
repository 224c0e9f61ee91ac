"""Talk to an LLM folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graphopt.api.signature import public
from graphopt.errors import OptionError, option, path_of
from graphopt.files.load import load_document
from graphopt.llm.chat import Conversation, Turn
from graphopt.llm.engine import runnable_of
from graphopt.llm.folder import is_checkpoint
from graphopt.mnn.model_file import is_onnx
from graphopt.options import FLAG, INTEGER, TEXT, Options, PathLike, declare, option_group
from graphopt.runtime.capability import examine
from graphopt.runtime.options import TargetOptions
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import PRECISIONS


@option_group("The conversation")
class ChatOptions(Options):
    system: str | None = declare(TEXT, "The system prompt. The default is the folder's, or its template's.")
    max_tokens: int | None = declare(
        INTEGER, "Cut a reply off after N tokens. The default is the folder's max_new_tokens, or 512."
    )
    greedy: bool = declare(FLAG, "Always take the most likely token, whatever the folder's sampler.", default=False)

    def validate(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise OptionError(f"{option('max_tokens')} must be 1 or more, not {self.max_tokens}")


@option_group(TargetOptions.TITLE)
class ChatPrecision(Options):
    precision: str | None = declare(
        TEXT,
        "high is float32. low is float16. normal is the back end's own choice. The default is the folder's.",
        choices=tuple(PRECISIONS),
    )


@dataclass(frozen=True)
class ChatReport:
    turns: list[Turn]
    notes: list[str] = field(default_factory=list)

    @property
    def reply(self) -> str:
        """The last one."""
        return self.turns[-1].reply if self.turns else ""


@public(options=ChatOptions, place=TargetOptions.pick("python", "backend", "timeout"), arithmetic=ChatPrecision)
def chat(
    model: PathLike,
    prompt: str | Iterable[str],
    *,
    options: ChatOptions,
    place: TargetOptions,
    arithmetic: ChatPrecision,
    on_text: Callable[[str], object] | None = None,
) -> ChatReport:
    """Have an LLM folder reply on MNN's engine, with its own chat template and sampler.

    Args:
        model: The folder.
        prompt: What the user says. Several prompts are the turns of one conversation, and each is taken from the
            iterable only after the reply to the one before.
        on_text: Called with each piece of a reply, as it is written.

    Returns:
        A ChatReport. Its `reply` is the last one, and its `turns` have each prompt, rendered prompt and reply.

    Raises:
        OptionError: The model is not an LLM folder that writes text.
        RunError: The engine cannot run it.
    """
    if on_text is not None and not callable(on_text):
        raise OptionError(f"`on_text` must be a function, not {on_text!r:.60}")
    prompts = prompt if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else [prompt]
    with conversation_with(model, options, place, arithmetic.precision) as (conversation, notes):
        return ChatReport([conversation.say(_checked(each), on_text) for each in prompts], notes)


def _checked(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise OptionError(f"a prompt must be text, not {prompt!r:.60}")
    return prompt


@contextmanager
def conversation_with(
    model: PathLike, options: ChatOptions, place: TargetOptions, precision: str | None
) -> Iterator[tuple[Conversation, list[str]]]:
    """Also gives the notes."""
    folder = _language_model(model)
    target = place.target._replace(precision=precision or place.precision)
    with Runtime() as runtime:
        if not target.is_here:
            examine(runtime, target)
        conversation = Conversation(
            runtime,
            folder,
            target,
            system=options.system,
            max_tokens=options.max_tokens,
            greedy=options.greedy,
            keeps_precision=precision is None,
        )
        note = f"{folder.name} has no chat template, so the model only continues the text"
        yield conversation, [] if conversation.has_template else [note]


def _language_model(model: PathLike) -> Runnable:
    path = path_of(model, "the path of the folder")
    if is_checkpoint(path):
        raise OptionError(f"{path} is a checkpoint; first make an LLM folder of it with `graphopt convert`")
    document = None if is_onnx(path) else load_document(path)
    if document is None or document.companions is None or document.path is None:
        raise OptionError(f"{path} is not the language model of an LLM folder, so it cannot chat")
    for file in document.source.files:
        file.check_digest()
    folder = runnable_of(document.path, os.fspath(path))
    if "sentence_embeddings" in folder.outputs:
        raise OptionError(f"{path} holds an embedding model, which gives vectors and cannot chat")
    return folder
