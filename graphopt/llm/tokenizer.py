"""A checkpoint's tokenizer and chat template, in the engine's form."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.llm.checkpoint import Checkpoint
from graphopt.mnn.llm import read_json
from graphopt.mnn.tokenizer import PIPELINE, Header, string

Step = Mapping[str, Any]

_BYTE_LEVEL_DECODER, _NO_DECODER = 0, 255  # without one, the engine still turns "\u2581" and "<0x0A>" back
_BEHAVIOURS = {"Isolated": 0, "Removed": 1, "MergedWithPrevious": 2}


def _steps(step: Step | None, key: str) -> Iterator[Step]:
    """Sequences are flattened."""
    if step and step["type"] == "Sequence":
        for inner in step[key]:
            yield from _steps(inner, key)
    elif step:
        yield step


def _ids(value: Any) -> list[int]:
    return [] if value is None else list(map(int, value)) if isinstance(value, list) else [int(value)]


class Tokenizer:
    """`data` is the file, `jinja` the entry for the configuration, and `notes` say where the engine will differ."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        source, self.notes = read_json(path), list[str]()
        self._settings = checkpoint.settings("special_tokens_map.json") | checkpoint.settings("tokenizer_config.json")
        with naming(path):
            try:
                self._transcribe(source, checkpoint)
            except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
                raise FormatError(f"it, or a file beside it, is not as transformers writes it: {error!r}") from error

    def _transcribe(self, source: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        added, decoders = source.get("added_tokens") or [], _steps(source.get("decoder"), "decoders")
        self._ids = self._vocabulary(source["model"], added, checkpoint.architecture.vocabulary)
        bos, eos = (self._token(f"{name}_token") for name in ("bos", "eos"))
        ends = (each.get("eos_token_id") for each in (checkpoint.settings("generation_config.json"), checkpoint.config))
        stop = [*_ids(self._ids.get(eos)), *(number for each in ends for number in _ids(each))]
        if not stop:
            raise FormatError("no file of its folder names a token that ends a reply")
        prefix, template = self._prefix(source.get("post_processor")), self._template(checkpoint)
        if "bos_token" in template and self._ids.get(bos) in prefix:
            self.notes.append(f"the engine starts every text with {bos}, so its chat template leaves that out")
            bos = ""
        self.jinja = {"chat_template": template, "bos": bos, "eos": eos} if template else None
        special = [token["id"] for token in added if token["special"] and not (token["lstrip"] or token["rstrip"])]
        parts = [
            Header(PIPELINE, special, list(dict.fromkeys(stop)), prefix).encode(),
            _sequence(4, list(map(self._normaliser, _steps(source.get("normalizer"), "normalizers")))),
            _sequence(6, list(map(self._pre_tokeniser, _steps(source.get("pre_tokenizer"), "pretokenizers")))),
            *self._model(source["model"]),
            bytes([_BYTE_LEVEL_DECODER if any(step["type"] == "ByteLevel" for step in decoders) else _NO_DECODER]),
            struct.pack("<I", len(added)),
            *map(_added_token, added),
            struct.pack("<I", len(template.encode())) + template.encode(),
            string(eos) + bytes(1) + string(bos),
        ]
        self.data = b"".join(parts)
        if any(token.get("single_word") for token in added):
            self.notes.append("the engine finds a `single_word` token inside other words too")

    def _token(self, key: str) -> str:
        token = self._settings.get(key) or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def _template(self, checkpoint: Checkpoint) -> str:
        template = checkpoint.text("chat_template.jinja") or self._settings.get("chat_template") or ""
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default", "")
        if not template:
            self.notes.append("it has no chat template, so the engine will pass messages on as they are")
        return str(template)

    def _vocabulary(self, model: Step, added: list[Step], rows: int) -> dict[str, int]:
        """With the added tokens, which the engine could not otherwise print. It needs an entry for every id."""
        if model.get("type", "BPE") != "BPE":
            raise UnsupportedError(f"its model is {model['type']}, and only BPE is supported")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(key):
                raise UnsupportedError(f"its model has a `{key}`, which the engine lacks")
        ids = dict(model["vocab"]) | {token["content"]: token["id"] for token in added}
        if not 0 <= min(ids.values()) <= max(ids.values()) < rows:
            raise FormatError(f"it has the id {max(ids.values()):,}, and the model only {rows:,} tokens")
        unused = set(range(max(ids.values()))).difference(ids.values())
        return ids | {f"<unused {number}>": number for number in sorted(unused)}

    def _model(self, model: Step) -> Iterator[bytes]:
        ids, ranks = self._ids, dict[tuple[int, int], int]()
        for rank, merge in enumerate(model["merges"]):
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            ranks[ids[left], ids[right]] = rank
        if model.get("ignore_merges"):
            self.notes.append("the engine lacks `ignore_merges`, so it splits the rare token that no merges lead to")
        yield struct.pack("<BI??I", 0, len(ids), model.get("byte_fallback"), False, len(ranks))
        yield b"".join(string(token) + struct.pack("<I", ids[token]) for token in sorted(ids))
        yield b"".join(struct.pack("<3I", *pair, ranks[pair]) for pair in sorted(ranks))

    def _normaliser(self, step: Step) -> bytes:
        match step:
            case {"type": "NFC"}:
                self.notes.append("the engine cannot compose characters; for the same ids, give it text in NFC")
                return b""
            case {"type": "Prepend", "prepend": text}:
                return b"\2" + string(text)
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                return b"\3" + string(old) + string(new)
        raise UnsupportedError(f"its normalizer {step['type']} is not supported in this form")

    def _pre_tokeniser(self, step: Step) -> bytes:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return bytes([1, step.get("use_regex", True)])
            case {"type": "Digits"}:  # the engine's own knows only those of ASCII
                return b"\4" + string(r"\p{N}" if step["individual_digits"] else r"\p{N}+") + bytes(2)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behaviour} if behaviour in _BEHAVIOURS:
                return b"\4" + string(pattern) + bytes([step["invert"], _BEHAVIOURS[behaviour]])
            case {"type": "Metaspace", "split": False, "prepend_scheme": scheme}:
                if scheme == "first":
                    self.notes.append("the engine puts a space after each special token, as at the start of a text")
                return b"\3" + string(step["replacement"]) + bytes([scheme != "never"])
        raise UnsupportedError(f"its pre_tokenizer {step['type']} is not supported in this form")

    def _prefix(self, post_processor: Step | None) -> list[int]:
        prefix = []
        for step in _steps(post_processor, "processors"):
            if step["type"] == "TemplateProcessing":
                *before, last = step["single"]
                if "Sequence" not in last:
                    raise UnsupportedError("its post_processor puts a token after each text, which the engine cannot")
                prefix += [n for item in before for n in step["special_tokens"][item["SpecialToken"]["id"]]["ids"]]
            elif step["type"] != "ByteLevel":
                raise UnsupportedError(f"its post_processor {step['type']} is not supported")
        return prefix


def _added_token(token: Step) -> bytes:
    return struct.pack("<I3?", token["id"], token["special"], token["lstrip"], token["rstrip"]) + string(
        token["content"]
    )


def _sequence(tag: int, parts: list[bytes]) -> bytes:
    parts = list(filter(None, parts))
    return struct.pack("<BI", tag, len(parts)) + b"".join(parts) if parts else bytes(1)
