"""A PEFT adapter's `adapter_config.json`: what we compute of it, and the refusal of all else."""

import math
import re
from collections.abc import Mapping
from typing import Any

from graphopt.errors import FormatError, UnsupportedError

_MERGE_FIRST = "merge it with PEFT's `merge_and_unload`, and convert the result"
_COMPUTED = {
    *("peft_type", "task_type", "init_lora_weights", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "modules_to_save"),
}
_HARMLESS = {
    # These choose the tensors that the adapter's file has.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "ensure_weight_tying"),
    # These tell of the training.
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "lora_dropout"),
    "runtime_config",
    # These count only with another key, which is judged.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
    # PEFT overrules this by the kind of layer, and only GPT-2's kind is stored transposed.
    "fan_in_fan_out",
}
_TASKS = None, "CAUSAL_LM", "FEATURE_EXTRACTION"
# Most others, such as PiSSA, take a part out of the base weights, and the adapter fits only what is left.
_PLAIN_INITIALIZATIONS = "true", "false", "gaussian", "eva", "orthogonal", "nora"


class LoraConfig:
    def __init__(self, config: Mapping[str, Any]) -> None:
        _refuse_variants(config)
        self._config = config
        self.is_dora = bool(config.get("use_dora"))
        self.base_model = config.get("base_model_name_or_path")

    def rank(self, module: str) -> int:
        rank = self._value_for(module, "r", "rank_pattern")
        if type(rank) is not int or rank < 1:
            raise FormatError(f"the rank of '{module}' must be a whole number above 0, not {rank!r:.60}")
        return rank

    def scale(self, module: str) -> float:
        alpha, rank = self._value_for(module, "lora_alpha", "alpha_pattern"), self.rank(module)
        if type(alpha) not in (int, float) or not abs(alpha) < 2**31:
            raise FormatError(f"the alpha of '{module}' must be a number, not {alpha!r:.60}")
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _value_for(self, module: str, key: str, patterns_key: str) -> Any:
        """The first pattern that matches the end of the name counts."""
        patterns = self._config.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise FormatError(f"`{patterns_key}` must map names to numbers, not {patterns!r:.60}")
        try:
            found = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        except re.error as error:
            raise FormatError(f"`{patterns_key}` has a pattern that is not valid: {error}") from error
        return found[0] if found else self._config.get(key, 8)

    def has_own_copy(self, module: str) -> bool:
        return module.endswith(tuple(self._names("modules_to_save")))

    def surely_targets(self, module: str) -> bool:
        if any(self._config.get(key) not in (None, [], "") for key in ("layers_to_transform", "exclude_modules")):
            return False
        return any(f".{module}".endswith(f".{name}") for name in self._names("target_modules"))

    def _names(self, key: str) -> list[str]:
        names = self._config.get(key)
        return list(map(str, names)) if isinstance(names, list) else []


def _refuse_variants(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise UnsupportedError(f"its `peft_type` is {kind!r:.60}, and only LORA is supported; {_MERGE_FIRST}")
    if (task := config.get("task_type")) not in _TASKS:
        raise UnsupportedError(f"its `task_type` is {task!r:.60}, and the engine only writes or embeds text")
    if str(start := config.get("init_lora_weights", True)).lower() not in _PLAIN_INITIALIZATIONS:
        raise UnsupportedError(
            f"its `init_lora_weights` is {start!r:.60}, so it may fit only weights that the training changed; "
            f"{_MERGE_FIRST}"
        )
    for key, value in config.items():
        if value and key not in _COMPUTED | _HARMLESS:
            raise UnsupportedError(f"it sets `{key}`, which graphopt does not compute; {_MERGE_FIRST}")
