"""Merge a LoRA adapter into a checkpoint's tensors, a few rows at a time, as they are read.

The result is what PEFT computes with the adapter loaded. Nothing here knows a family: tensors are matched by name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from graphopt.errors import FileError, FormatError, OptionError, UnsupportedError, naming, option
from graphopt.frontends.huggingface.lora_config import LoraConfig
from graphopt.llm.folder import read_json
from graphopt.mnn.values import CHUNK_VALUES, Array, stored_values
from graphopt.storage.payload import Chunk, Payload
from graphopt.storage.source import SourceFile
from graphopt.weights.formats import safetensors
from graphopt.weights.tensors import LazyTensor

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Tensors = dict[str, LazyTensor]

_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?",
)
# Whole tensors that stand in for the checkpoint's. PEFT's wrapper around the module may show in the name.
_WHOLE = re.compile(r"(?P<module>.+?)(\.(?P<wrapper>base_layer|original_module|modules_to_save))?\.(?P<last>[^.]+)")
# A file and the class that loads it often differ in these: `language_model.model.layers` may be `model.layers`.
_OUTER_MODULES = re.compile(r"^((model|language_model|bert|distilbert|mpnet|roberta)\.)+")
_FLOATS = "float32", "float16", "bfloat16"


def config_of_adapter(folder: Path) -> LoraConfig:
    if not (folder / ADAPTER_CONFIG).exists():
        raise FileError(f"{folder} is not the folder of a PEFT adapter: there is no {folder / ADAPTER_CONFIG}")
    settings = read_json(folder / ADAPTER_CONFIG)
    with naming(folder / ADAPTER_CONFIG):
        config = LoraConfig(settings)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise FormatError(
            f"{folder} has no {ADAPTER_WEIGHTS}, and a pickled adapter_model.bin is not read; "
            "load the adapter with PEFT and save it again as safetensors"
        )
    return config


class Adapter:
    def __init__(self, folder: Path, leaves_out: Callable[[str], bool]) -> None:
        """`leaves_out` tells the tensors of parts that are not converted, such as a vision model."""
        self.folder = folder
        self.config = config_of_adapter(folder)
        self.file = SourceFile(folder / ADAPTER_WEIGHTS)
        self._factors: defaultdict[str, Tensors] = defaultdict(dict)  # by module, and then by role
        self._shared: Tensors = {}  # these replace a tensor for all that use it
        self._copies: Tensors = {}  # and these for one module alone
        with naming(self.file.path):
            self._read(leaves_out)
        self._array = lru_cache(maxsize=4)(self._finite_array)  # the factors of the layer that is being read

    def _read(self, leaves_out: Callable[[str], bool]) -> None:
        found = safetensors.read(self.file)
        if found.left_out:
            raise UnsupportedError(f"it holds '{found.left_out[0].name}', and {found.left_out[0].reason}")
        for key, tensor in found.tensors.items():
            name = key.removeprefix("base_model.model.")
            if leaves_out(name):
                continue
            if tensor.dtype not in _FLOATS:
                raise UnsupportedError(f"'{key}' holds {tensor.dtype}, not float32, float16 or bfloat16")
            if factor := _FACTOR.fullmatch(name):
                self._factors[factor["module"]][factor["role"]] = tensor
            elif (whole := _WHOLE.fullmatch(name)) and "lora_" not in name:
                module, wrapper = whole["module"], whole["wrapper"]
                is_copy = wrapper == "modules_to_save" if wrapper else self.config.has_own_copy(module)
                (self._copies if is_copy else self._shared)[f"{module}.{whole['last']}"] = tensor
            else:
                raise UnsupportedError(f"it holds the tensor '{key}', which graphopt does not compute with")
        if not (self._factors or self._shared or self._copies):
            raise FormatError("it holds no tensors for a text model")

    def merged_into(self, base: Mapping[str, LazyTensor], table: str, head: str, is_tied: bool) -> Tensors:
        """`table` and `head` name the two tensors whose rows are tokens. Only they may get more or fewer rows.

        If they are tied, an adapter may change one and not the other. The result then has both.
        """
        tensors = dict(base)
        is_tied = is_tied and table in base and head not in base
        if is_tied:
            tensors[head] = base[table]
        with naming(self.folder):
            locate = self._locator(tensors)
            for whole in (self._shared, self._copies):
                for name, tensor in whole.items():
                    own = locate(name)
                    first = int(own in (table, head))
                    if tensor.shape[first:] != tensors[own].shape[first:]:
                        raise self._misfit(f"its '{name}' is {list(tensor.shape)}, not {list(tensors[own].shape)}")
                    shares = is_tied and whole is self._shared and own in (table, head)
                    tensors |= dict.fromkeys((table, head) if shares else (own,), tensor)
            for module, factors in self._factors.items():
                self._merge(module, dict(factors), tensors, locate(f"{module}.weight"))
            self._refuse_missing_layers(base, locate)
        if is_tied and tensors[head] is tensors[table]:
            del tensors[head]
        return tensors

    def _locator(self, tensors: Tensors) -> Callable[[str], str]:
        """From the adapter's name for a tensor to the checkpoint's."""
        by_inner_name = {_OUTER_MODULES.sub("", name): name for name in tensors}

        def locate(name: str) -> str:
            if own := name if name in tensors else by_inner_name.get(_OUTER_MODULES.sub("", name)):
                return own
            raise self._misfit(f"it changes '{name}', which the checkpoint lacks")

        return locate

    def _misfit(self, sign: str) -> UnsupportedError:
        which = f", '{self.config.base_model!s:.100}'" if self.config.base_model else ""
        return UnsupportedError(f"it is an adapter for another model{which}: {sign}")

    def _merge(self, module: str, factors: Tensors, tensors: Tensors, name: str) -> None:
        weight, rank, scale = tensors[name], self.config.rank(module), self.config.scale(module)
        is_table = "embedding_A" in factors
        if len(weight.shape) != 2 or weight.dtype not in _FLOATS or (is_table and self.config.is_dora):
            raise UnsupportedError(
                f"it changes '{module}', but graphopt merges LoRA only into float linear layers and embeddings, "
                "and DoRA only into the former"
            )

        def take(role: str, *shape: int) -> LazyTensor:
            if (tensor := factors.pop(role, None)) is None:
                raise FormatError(f"it lacks the tensor 'lora_{role}' of '{module}'")
            if tensor.shape != shape:
                implied = f"but the checkpoint and the rank {rank} imply {list(shape)}"
                raise self._misfit(f"'lora_{role}' of '{module}' is {list(tensor.shape)}, {implied}")
            return tensor

        rows, columns = weight.shape
        if is_table:
            left, right = take("embedding_A", rank, rows), take("embedding_B", columns, rank)
        else:
            left, right = take("B", rows, rank), take("A", rank, columns)
        lengths = take("magnitude_vector", rows) if self.config.is_dora else None
        old = stored_values(weight.data, weight.dtype)

        def merged_rows(start: int, stop: int) -> Array:
            b, a = (self._array(each).T if is_table else self._array(each) for each in (left, right))
            # In float64, so that the order in which a machine adds does not show in the result.
            new: Array = np.matmul(b[start:stop], a, dtype=np.float64) * scale
            new += old.read(start * columns, stop * columns).reshape(-1, columns)
            if lengths:
                new *= (self._array(lengths)[start:stop] / np.linalg.norm(new, axis=1))[:, None]
            return new

        tensors[name] = _computed(weight, merged_rows)
        if "B.bias" in factors:
            if (bias := tensors.get(bias_name := name.removesuffix("weight") + "bias")) is None:
                raise UnsupportedError(f"its `lora_bias` gives a bias to '{module}', which has none in the checkpoint")
            total = self._finite_array(bias) + scale * self._finite_array(take("B.bias", *bias.shape))
            tensors[bias_name] = _computed(bias, lambda start, stop: total[start:stop])
        if factors:
            raise UnsupportedError(f"it holds 'lora_{min(factors)}' for '{module}', which its configuration rules out")

    def _refuse_missing_layers(self, base: Mapping[str, LazyTensor], locate: Callable[[str], str]) -> None:
        """An adapter for a model with fewer blocks of the same width would otherwise fit."""
        changed = {locate(f"{module}.weight") for module in self._factors}
        kinds = set(map(_in_any_block, changed))
        for name in base:
            module = name.removesuffix(".weight")
            if name not in changed and _in_any_block(name) in kinds and self.config.surely_targets(module):
                raise self._misfit(f"its `target_modules` take in '{module}', but it has nothing for that layer")

    def _finite_array(self, tensor: LazyTensor) -> Array:
        array = stored_values(tensor.data, tensor.dtype).array().reshape(tensor.shape)
        if not np.isfinite(array).all():
            raise FormatError(f"{self.file.path} holds NaN or infinity, so its training went wrong")
        return array


def adapter_alone(folder: Path, name: str) -> OptionError:
    """The error for converting it. Its base model is not fetched unasked, since a stranger may have named it."""
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    which = f", '{base!s:.100}'," if base else ""
    return OptionError(
        f"{name} is only an adapter; convert the model that it is for{which} with {option('lora', name)}"
    )


def _in_any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


def _computed(like: LazyTensor, rows: Callable[[int, int], Array]) -> LazyTensor:
    data = _Rows(rows, like.size // max(1, like.shape[0]) * 4, 0, like.size * 4)
    return replace(like, dtype="float32", encoding="float32", data=data, stored_bytes=data.nbytes)


class _Rows(Payload):
    """Float32 values that are computed by whole rows. A slice computes only the rows that it touches."""

    def __init__(self, rows: Callable[[int, int], Array], row_bytes: int, start: int, nbytes: int) -> None:
        self._rows, self._row_bytes, self._start, self.nbytes = rows, row_bytes, start, nbytes

    def chunks(self) -> Iterator[Chunk]:
        if not self.nbytes:
            return
        size, end = self._row_bytes, self._start + self.nbytes
        step, last = max(1, CHUNK_VALUES * 4 // size), -(-end // size)
        for row in range(self._start // size, last, step):
            data = np.ascontiguousarray(self._rows(row, min(row + step, last)), np.float32).ravel().view(np.uint8)
            yield data[max(0, self._start - row * size) : end - row * size].data

    def slice(self, start: int, nbytes: int) -> Payload:
        return _Rows(self._rows, self._row_bytes, self._start + start, nbytes)
