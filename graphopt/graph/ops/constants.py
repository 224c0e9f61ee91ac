"""Tensors whose values are known, and that become ops only if an op has to read them."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from graphopt.errors import Refusal
from graphopt.graph.op_graph import Tensor, open_builder
from graphopt.inference import Fact
from graphopt.inference.base import SMALL, fits_int32
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.values import Array, stored_values
from graphopt.storage.payload import Payload
from graphopt.storage.spill import Spill


class Constant(Tensor):
    """Of any size. It counts as float32 or int32, which are what MNN computes in, whatever type `stored` has."""

    def __init__(self, stored: Payload, stored_dtype: str, dims: tuple[int, ...], spill: Spill) -> None:
        self.stored, self.stored_dtype, self._dims, self._spill = stored, stored_dtype, dims, spill
        self.label: str | None = None  # for its op
        self.producer, self.is_data = None, False

    def __index__(self) -> int:
        """It has no number until it is an op of the graph, so an edit that takes it makes it one."""
        return open_builder().place(self).index

    def __repr__(self) -> str:
        return f"<Constant {self.stored_dtype}{list(self._dims)}>"

    def with_bytes(self, stored: Payload, dims: tuple[int, ...]) -> Constant:
        return Constant(stored, self.stored_dtype, dims, self._spill)

    @property
    def fact(self) -> Fact:
        return self._fact

    @cached_property
    def _fact(self) -> Fact:
        return self.fact_up_to(SMALL)

    def fact_up_to(self, limit: int) -> Fact:
        """With its value, if that has no more elements."""
        fact = Fact(self._dims, self.dtype, Layout.NCHW)
        if (fact.size or 0) > limit:
            return fact
        value = self.array
        return fact._replace(value=value.astype(np.int32) if not self.is_float and fits_int32(value) else value)

    def assume(self, **known: Any) -> Tensor:
        return self

    @property
    def dtype(self) -> str:
        return "float32" if "float" in self.stored_dtype else "int32"

    @property
    def is_constant(self) -> bool:
        return True

    @property
    def array(self) -> Array:
        """As float32 or int64."""
        values = stored_values(self.stored, self.stored_dtype)
        flat = values.read(0, values.size)
        return flat.astype(np.float32 if self.is_float else np.int64, copy=False).reshape(self._dims)

    @property
    def payload(self) -> Payload:
        return self._narrowed

    @cached_property
    def _narrowed(self) -> Payload:
        if self.stored_dtype == self.dtype:
            return self.stored
        chunks = stored_values(self.stored, self.stored_dtype).chunks()
        return self._spill.store(self._narrow(chunk).tobytes() for chunk in chunks)

    def _narrow(self, wide: Array) -> Array:
        narrow = wide.astype(self.dtype)
        lost = np.isfinite(wide) & ~np.isfinite(narrow) if self.is_float else narrow != wide
        if lost.any():
            raise Refusal(f"the constant {wide[lost][0]} does not fit MNN's {narrow.dtype}")
        return narrow
