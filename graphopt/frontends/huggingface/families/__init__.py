"""The families of decoders, a file for each, and the choice among them."""

from collections.abc import Mapping
from typing import Any

from graphopt.errors import UnsupportedError
from graphopt.frontends.huggingface.architecture import Architecture
from graphopt.frontends.huggingface.families.gemma3 import Gemma3
from graphopt.frontends.huggingface.families.lfm2 import Lfm2
from graphopt.frontends.huggingface.families.llama import Llama
from graphopt.frontends.huggingface.families.mistral import Mistral
from graphopt.frontends.huggingface.families.phi3 import Phi3
from graphopt.frontends.huggingface.families.qwen2 import Qwen2
from graphopt.frontends.huggingface.families.qwen3 import Qwen3
from graphopt.frontends.huggingface.families.qwen3_5 import Qwen35
from graphopt.frontends.huggingface.settings import Settings

# By `model_type`
FAMILIES: dict[str, type[Architecture]] = {
    "gemma3_text": Gemma3,
    "lfm2": Lfm2,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_text": Qwen35,
}
# Multimodal models that leave text to a decoder alone: their class, its usual type, and whether they tie its head.
_MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text", True),
    "lfm2_vl": ("Lfm2VlForConditionalGeneration", "lfm2", True),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral", True),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text", False),
}
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_OF_IMAGES = "vision_config", "image_size", "num_channels", "pretrained_cfg"


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """Of a checkpoint's `config.json`, or of the text model in it."""
    whole = Settings(config)
    _refuse_by_kind(whole)
    _refuse_by_kind(whole.part("text_config"))
    is_multimodal = str(whole.get("model_type")) in _MULTIMODAL
    architecture = _text_model(whole) if is_multimodal else _family_of(whole)(whole)
    if whole.get("auto_map"):
        architecture.notes.append(
            f"the checkpoint's own code is not read; this is the {architecture.class_names[0]} of transformers"
        )
    return architecture


def _text_model(whole: Settings) -> Architecture:
    name, usual_type, ties = _MULTIMODAL[whole["model_type"]]
    if whole.get("architectures") not in (None, [name]):
        raise _unknown(whole)
    text = Settings({"model_type": usual_type} | whole.part("text_config") | {"architectures": None})
    architecture = _family_of(text)(text)
    architecture.is_tied |= whole.flag("tie_word_embeddings", ties)  # a head that differs from the table still wins
    architecture.notes.append("the checkpoint is multimodal, and this is only its text model: it takes no images")
    return architecture


def _family_of(config: Settings) -> type[Architecture]:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("architectures") not in (None, *([name] for name in family.class_names)):
        raise _unknown(config)
    return family


def _unknown(config: Settings) -> UnsupportedError:
    names, kind = config.get("architectures") or "", config.get("model_type")
    known = ", ".join(dict.fromkeys(family.class_names[0] for family in FAMILIES.values()))
    is_for_images = any(key in config for key in _OF_IMAGES)
    vision = "it is a vision model: " if is_for_images else ""
    if "bert" in str(kind) or kind == "mpnet":
        known += "; an encoder needs the modules.json that sentence-transformers saves, which says how to pool"
    return UnsupportedError(
        f"{vision}its architecture is {names!s:.80} of the type {kind!r:.80}, and graphopt converts {known}"
    )


def _refuse_by_kind(config: Settings) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key):
            method = config[key].get("quant_method") if isinstance(config[key], dict) else None
            raise UnsupportedError(
                f"it is already quantized{f' by {method!s:.40}' if method else ''} (it has a `{key}`); "
                "convert the float checkpoint that it was made from"
            )
    for key in _EXPERTS:
        if config.get(key):
            raise UnsupportedError(
                f"its type, {config.get('model_type')!r:.80}, is a mixture of experts (it has `{key}`), "
                "which is not supported"
            )
