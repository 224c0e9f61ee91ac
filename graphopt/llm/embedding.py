"""Run an embedding folder on the engine's `Embedding` class, in a child process."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from graphopt.errors import OptionError
from graphopt.llm.engine import Engine, tokenizer_of
from graphopt.llm.folder import VECTOR, llm_folder_of
from graphopt.llm.inputs import fixed_inputs, table_of
from graphopt.mnn.document import Document
from graphopt.mnn.interface import interface_of
from graphopt.mnn.values import Array
from graphopt.runtime import embedding_worker
from graphopt.runtime.process import Arrays, Runtime
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.target import Target
from graphopt.storage.stream import Progress

# In llm_config.json: the model's prompts by name, or null if its graph is made for the default prompt alone.
PROMPTS = "prompts"
LEAST_COSINE = 0.999  # with the original's vector, that the defaults keep to
VECTOR_ERROR = round(math.sqrt(2 * (1 - LEAST_COSINE)), 3)  # the same, as a relative L2 error
# This hides a token as well as the engine's lowest float does, and is not taken for an overflow of float16.
_MASKED = -4000
_TEXTS_AT_ONCE, _MOST_TOKENS = 16, 512


def is_embedding_folder(document: Document) -> bool:
    return llm_folder_of(document) is not None and VECTOR in interface_of(document.net).outputs


class EmbeddingRuntime(Runtime):
    WORKER_FILES = (*Runtime.WORKER_FILES, Path(embedding_worker.__file__))


class EmbeddingEngine(Engine):
    def __init__(self, runtime: EmbeddingRuntime, folder: Runnable, target: Target) -> None:
        super().__init__(runtime, replace(folder, engine="embedding"), target)

    def use_prompt(self, prompt: str) -> None:
        """It goes before each text from now on."""
        self._ask("configure", changes={"system_prompt": _passable(prompt)})

    def vectors(self, texts: Sequence[str], progress: Progress | None = None, label: str = "Embedding") -> Array:
        """A row for each of one or more texts."""
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            parts.append(self._ask("embed", texts=list(map(_passable, texts[start : start + _TEXTS_AT_ONCE]))))
            if progress:
                progress(label, start + len(parts[-1]), len(texts))
        return np.concatenate(parts)


class Likeness(NamedTuple):
    """Of the vectors of some texts to the original's."""

    error: float  # relative L2, of all together
    worst_error: float  # of one text
    worst_cosine: float
    mean_cosine: float

    @classmethod
    def of(cls, wanted: Array, found: Array) -> Self:
        a, b = wanted.astype(np.float64), found.astype(np.float64)
        with np.errstate(all="ignore"):
            lengths, other_lengths, errors = (np.linalg.norm(x, axis=1) for x in (a, b, a - b))
            cosines = np.where(errors == 0, 1, (a * b).sum(1) / (lengths * other_lengths))
            worst_error = np.where(errors == 0, 0, errors / lengths).max()
            error = np.linalg.norm(errors) / np.linalg.norm(lengths) if errors.any() else 0
        return cls(float(error), float(worst_error), float(cosines.min()), float(cosines.mean()))


def arrays_for(document: Document, texts: Sequence[str]) -> list[Arrays]:
    """What the engine would feed the model for each text, so that it can be run without the engine."""
    llm, look_up = llm_folder_of(document), table_of(document)
    assert llm is not None
    system = [{"role": "system", "content": prompt}] if (prompt := llm.setting("system_prompt")) else []
    with tokenizer_of(document) as engine:
        tokenized = [engine.tokens([*system, {"role": "user", "content": _passable(text)}]) for text in texts]
    samples = []
    for ids in filter(None, (ids[:_MOST_TOKENS] for ids in tokenized)):
        fixed = fixed_inputs(llm, len(ids))
        mask = fixed["attention_mask"]
        mask = mask.clip(_MASKED) if llm.setting("attention_mask") == "float" else np.ones_like(mask)
        samples.append(
            {"input_ids": look_up(ids)[:, None], "attention_mask": mask, "position_ids": fixed["position_ids"]}
        )
    return samples


def _passable(text: str) -> str:
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in text):
        raise OptionError(f"the engine takes no text with a zero byte, or with bytes that are not UTF-8: {text!r:.60}")
    return text
