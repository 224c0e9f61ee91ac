"""Get the vectors of texts from an embedding folder."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

import numpy as np

from graphopt.api.chat import ChatPrecision
from graphopt.api.shared_child import SharedChild
from graphopt.api.signature import public
from graphopt.errors import FormatError, OptionError, path_of
from graphopt.files.load import load_document
from graphopt.llm.embedding import PROMPTS, EmbeddingEngine, EmbeddingRuntime, is_embedding_folder
from graphopt.llm.engine import runnable_of
from graphopt.llm.folder import LlmFolder, is_checkpoint, llm_folder_of
from graphopt.mnn.model_file import is_onnx
from graphopt.mnn.values import Array
from graphopt.options import PathLike
from graphopt.runtime.capability import examine
from graphopt.runtime.options import TargetOptions
from graphopt.runtime.target import PRECISIONS, Target

_PLACE = TargetOptions.pick("python", "backend", "timeout")


class Embedder:
    """An embedding folder that is loaded once, in a child process, on MNN's engine. Close it, or use `with`.

    Threads may share an Embedder, and their calls take turns.
    """

    @public(place=_PLACE, arithmetic=ChatPrecision)
    def __init__(self, model: PathLike, *, place: TargetOptions, arithmetic: ChatPrecision) -> None:
        """Load a folder, with its own settings.

        Args:
            model: The folder.

        Returns:
            The Embedder.

        Raises:
            OptionError: The model is not an embedding folder.
            RunError: The engine cannot load it.
        """
        self._llm = _embedding_folder(model)
        self._folder = runnable_of(self._llm.model_path, os.fspath(model))
        asked = place.target._replace(precision=arithmetic.precision or place.precision)
        self._target = _as_configured(self._llm, asked, keeps_precision=arithmetic.precision is None)
        with ExitStack() as stack:
            self._runtime = stack.enter_context(EmbeddingRuntime())
            if not asked.is_here:
                examine(self._runtime, asked)
            self._engine: EmbeddingEngine | None = EmbeddingEngine(self._runtime, self._folder, self._target)
            self._child = SharedChild(stack.pop_all(), f"the Embedder of {self._folder.name}")

    def embed(self, texts: str | Iterable[str], prompt_name: str | None = None) -> Array:
        """Get the vector of each text.

        Args:
            texts: One text, or several.
            prompt_name: One of the model's prompts, such as "query", to put before each text in place of the default.

        Returns:
            A float32 array: the vector of one text, or a row for each of several.

        Raises:
            OptionError: A text is not a string, or the model has no such prompt.
            RunError: The engine failed or crashed, after which the Embedder can still be used.
        """
        listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | bytes) else [texts]
        checked, prompt = list(map(_checked, listed)), self._prompt(prompt_name)
        with self._child.turn():
            engine = self._engine or EmbeddingEngine(self._runtime, self._folder, self._target)
            self._engine = None  # a failure may end the child process, and the model with it
            engine.use_prompt(prompt)
            vectors = engine.vectors(checked or ["a"])[: len(checked)]  # even no rows have a length
            self._engine = engine
        return np.asarray(vectors[0] if isinstance(texts, str) else vectors)

    def _prompt(self, name: str | None) -> str:
        prompts = self._llm.setting(PROMPTS)
        if name is None:
            return str(self._llm.setting("system_prompt", ""))
        if not isinstance(prompts, dict) or str(name) not in prompts:
            known = f"has only {', '.join(map(repr, prompts))}" if isinstance(prompts, dict) and prompts else "has none"
            raise OptionError(f"there is no prompt {name!r:.60} to choose: {self._folder.name} {known}")
        return str(prompts[name])

    def close(self) -> None:
        """Wait for a call in another thread, and end the child process."""
        self._child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@public(place=_PLACE, arithmetic=ChatPrecision)
def embed(
    model: PathLike,
    texts: str | Iterable[str],
    *,
    prompt_name: str | None = None,
    place: TargetOptions,
    arithmetic: ChatPrecision,
) -> Array:
    """Get the vectors of texts from an embedding folder. To do so often, use an `Embedder`, which loads it only once.

    Args:
        model: The folder.
        texts: One text, or several.
        prompt_name: One of the model's prompts, such as "query", to put before each text in place of the default.

    Returns:
        A float32 array: the vector of one text, or a row for each of several.

    Raises:
        OptionError: The model is not an embedding folder, a text is not a string, or there is no such prompt.
        RunError: The engine cannot run it.
    """
    with Embedder(model, **place.given(), **arithmetic.given()) as embedder:
        return embedder.embed(texts, prompt_name)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise OptionError(f"a text must be a string, not {text!r:.60}")
    return text


def _embedding_folder(model: PathLike) -> LlmFolder:
    path = path_of(model, "the path of the folder")
    if is_checkpoint(path):
        raise OptionError(f"{path} is a checkpoint; first make an embedding folder of it with `graphopt convert`")
    document = None if is_onnx(path) else load_document(path)
    if document is None or not is_embedding_folder(document):
        raise OptionError(f"{path} is not an embedding folder, so it gives no vectors")
    for file in document.source.files:
        file.check_digest()
    llm = llm_folder_of(document)
    assert llm is not None
    return llm


def _as_configured(llm: LlmFolder, target: Target, keeps_precision: bool) -> Target:
    """The engine's own defaults hold where the folder does not say."""
    precision, threads = llm.setting("precision", "low"), llm.setting("thread_num", 4)
    if str(precision) not in PRECISIONS or type(threads) is not int or threads < 1:
        raise FormatError(f"the `precision` or the `thread_num` in {llm.folder} is not one that the engine knows")
    target = target._replace(low_memory=llm.setting("memory", "low") == "low", threads=threads)
    return target._replace(precision=precision) if keeps_precision else target
