"""Run a folder on MNN's LLM engine, in a child process."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import OptionError, RunError, file_errors
from graphopt.external.externalize import externalize
from graphopt.external.stored_form import stored_form
from graphopt.external.writer import Objections
from graphopt.llm.folder import CONFIG, LLM_CONFIG, MODEL, json_payload, llm_folder_around, llm_folder_of
from graphopt.llm.output import LlmOutput
from graphopt.llm.prompts import OPENINGS, QUESTIONS
from graphopt.llm.texts import Text
from graphopt.mnn.document import Document
from graphopt.mnn.values import Array
from graphopt.runtime.process import Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.atomic_write import atomic_write
from graphopt.storage.overwrite import OverwritePolicy
from graphopt.storage.payload import Memory, Payload
from graphopt.storage.scratch import scratch_folder
from graphopt.storage.stream import Progress, write_payloads

WINDOW = 512  # tokens that are run together
_TOKENS_AT_ONCE = 64  # whose logits are held
_CHARACTERS_IN_A_WINDOW = 4 * WINDOW
_PROMPT_KEYS = "jinja", "system_prompt"


def runnable_of(model: Path, name: str | None = None) -> Runnable:
    """Of the language model of a folder, as it is on disk."""
    llm = llm_folder_around(model)
    assert llm is not None
    files = [path.name for path in llm.other_files()]
    runnable = Runnable.of(model, name, weights=llm.weight_path)
    return replace(runnable, engine="llm", external_paths=files, settings=CONFIG if CONFIG in files else LLM_CONFIG)


@contextmanager
def written_out(document: Document) -> Iterator[Runnable]:
    """The folder as it now stands, for the time being."""
    copy = replace(document, external=dict.fromkeys(document.opaque, True))
    externalize(copy)
    with scratch_folder() as folder:
        with atomic_write(folder / MODEL, OverwritePolicy()) as write:
            LlmOutput(copy, folder / MODEL).stage(stored_form(copy), write, Objections(), with_weights=True)
            write.commit(main_first=True)
        yield runnable_of(folder / MODEL, document.name)


class Engine:
    def __init__(self, runtime: Runtime, folder: Runnable, target: Target) -> None:
        self._runtime, self._name = runtime, folder.name
        runtime.load(folder.on(target))

    def _ask(self, verb: str, **arguments: Any) -> Array:
        request = json.dumps({"verb": verb, **arguments}).encode()
        return self._runtime.run({"request": np.frombuffer(request, np.uint8)})["result"]

    def rendered(self, text: Text) -> str:
        """A chat, through its template. That ends with the start of a reply."""
        if isinstance(text, str):
            return text
        return self._ask("render", messages=text).tobytes().decode("utf-8", "replace")

    def tokens(self, text: Text) -> list[int]:
        ids: list[int] = self._ask("encode", text=self.rendered(text)).tolist()
        return ids

    def logits(self, ids: Sequence[int]) -> Iterator[Array]:
        """[tokens, vocabulary], a few tokens at a time."""
        for start in range(0, len(ids), _TOKENS_AT_ONCE):
            yield self._ask("forward", ids=list(ids[start : start + _TOKENS_AT_ONCE]), resets=start == 0)

    def windows(self, texts: Sequence[Text], most: int) -> list[list[int]]:
        """About `most` tokens, from all over the texts."""
        pieces = [piece for text in texts for piece in _pieces(text)]
        found, total = {}, 0
        for at in np.random.default_rng(0).permutation(len(pieces)):
            if total < most and len(ids := self.tokens(pieces[at])[:WINDOW]) > 1:
                found[at], total = ids, total + len(ids)
        if not found:
            raise OptionError(
                f"each of the texts is shorter than two tokens for the tokenizer of {self._name}; give longer ones"
            )
        return [found[at] for at in sorted(found)]

    def own_samples(self, most: int, length: int, progress: Progress | None) -> list[list[int]]:
        """About `most` tokens that the model writes itself, from a fixed seed: replies and running text by turns."""
        chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
        prompts: list[Text] = list(chain.from_iterable(zip(chats, OPENINGS, strict=True)))
        samples, total = list[list[int]](), 0
        for seed, prompt in enumerate(prompts * 4):
            if total < most:
                ids = self.tokens(prompt)
                if not ids:
                    raise RunError(f"the tokenizer or the chat template of {self._name} gives nothing")
                samples.append(self._ask("write", ids=ids, length=length, seed=seed).tolist())
                total += len(samples[-1])
                if progress:
                    progress("Writing samples", min(total, most), most)
        return samples


def tokenizer_of(document: Document) -> AbstractContextManager[Engine]:
    llm = llm_folder_of(document)
    assert llm is not None
    name = Path(llm.tokenizer_file).name
    settings = {key: value for key in _PROMPT_KEYS if (value := llm.setting(key)) is not None}
    files = {name: llm.file(llm.tokenizer_file), LLM_CONFIG: json_payload(settings)}
    return without_a_model(name, files, f"the tokenizer of {document.name}", Target())


@contextmanager
def without_a_model(tokenizer_file: str, files: Mapping[str, Payload], name: str, target: Target) -> Iterator[Engine]:
    """The engine reads its tokenizer and template first, and keeps them when the model fails to load."""
    files = {**files, CONFIG: json_payload({"tokenizer_file": tokenizer_file})}
    with scratch_folder() as folder, Runtime() as runtime:
        with file_errors("write to", "the temporary folder"):
            for file_name, payload in {**files, MODEL: Memory(b"")}.items():
                write_payloads(folder / file_name, [payload])
        empty = Runnable(
            name=name,
            path=folder / MODEL,
            inputs=[],
            outputs=[],
            operands={},
            op_types={},
            has_loop=True,  # a template may have one that never ends
            sources={},
            rankings=(),
            computes_in_float16=False,
            engine="llm",
            weights=folder / MODEL,
            external_paths=list(files),
            settings=CONFIG,
        )
        yield Engine(runtime, empty, target)


def _pieces(text: Text) -> Iterable[Text]:
    if not isinstance(text, str):
        return [text]
    return (text[at : at + _CHARACTERS_IN_A_WINDOW] for at in range(0, len(text), _CHARACTERS_IN_A_WINDOW))
