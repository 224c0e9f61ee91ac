"""The engine that turns texts into vectors.

This file's text is run after that of worker.py, and keeps to the same limits.
"""

from __future__ import annotations

from typing import Any

if "ENGINES" not in globals():  # in the child, worker.py has defined them
    from graphopt.runtime.worker import ENGINES, LlmEngine


class EmbeddingEngine(LlmEngine):
    """MNN's `Embedding` class."""

    IS_EMBEDDING = True

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__(job)
        if self._has_failed:
            raise RuntimeError("it is not an embedding model that the engine can read; try `graphopt check`")

    def configure(self, changes: dict[str, Any]) -> bool:
        self._llm.set_config(changes)
        return True

    def embed(self, texts: list[str]) -> Any:
        import numpy as np

        vectors = []
        for text in texts:
            vector = self._llm.txt_embedding(text)
            if not vector.shape:
                raise RuntimeError("it gave no vector; try `graphopt check`")
            vectors.append(np.array(vector.read()).ravel())
        return vectors


ENGINES["embedding"] = EmbeddingEngine
