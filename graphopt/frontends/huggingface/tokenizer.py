"""A language model's tokenizer and chat template, in the engine's form."""

from graphopt.errors import FormatError, UnsupportedError, naming
from graphopt.frontends.huggingface.checkpoint import Checkpoint
from graphopt.frontends.huggingface.probes import CHATS
from graphopt.frontends.huggingface.reference import ChatTemplate, Original
from graphopt.frontends.huggingface.sampler import token_ids
from graphopt.frontends.huggingface.template import EngineTemplate
from graphopt.frontends.huggingface.tokenization.bpe import AFTER_BOS, Bpe

FILE = "tokenizer.mtok"


class Tokenizer:
    """`data` is the file, and `jinja` the entry for the configuration.

    The engine puts `prefix` before every text. So where each prompt starts with those ids too, its template writes the
    second of `new_start` in place of the first.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.original = original = Original(checkpoint, rows=checkpoint.architecture.vocabulary)
        self.lacking, self.new_start = set[str](), ("", "")
        with naming(original.path):
            if original.model["type"] != "BPE":
                raise UnsupportedError(f"its model is {original.model['type']}, and a language model's must be BPE")
            self.pipeline = Bpe(original, checkpoint.architecture.vocabulary)
            self.prefix, suffix = self.pipeline.ids_around_a_text()
            if suffix:
                raise UnsupportedError("its post_processor puts a token after each text, which the engine cannot do")
        self.notes = self.pipeline.notes
        if original.left_out:
            self.notes.append(f"the model has no embedding for {original.left_out[0]!r}, so that is read as plain text")
        if self.pipeline.stripping:
            self.notes.append("beside a token that strips white space, the engine keeps any that is not ASCII")
        template, eos = self._template(original.template), original.tokens.get("eos_token", "")
        self.jinja = {"chat_template": template, "eos": eos} if template else None
        with naming(original.path):
            self.data = self.pipeline.file(self._stop_ids(checkpoint), self.prefix, template)

    def _stop_ids(self, checkpoint: Checkpoint) -> list[int]:
        eos = self.original.tokenizer.token_to_id(self.original.tokens.get("eos_token", ""))
        stop = [] if eos is None else [eos]
        for name in ("generation_config.json", "config.json"):
            with naming(name):
                stop += token_ids(checkpoint.settings(name), "eos_token_id")
        with naming("config.json"):  # a multimodal model has its own in `text_config`
            stop += token_ids(checkpoint.architecture.config, "eos_token_id")
        if not stop:
            raise FormatError("no file of its folder names a token that ends a reply")
        if max(stop) >= (rows := self.pipeline.rows):
            raise FormatError(f"an `eos_token_id` beside it is {max(stop):,}, but the model has only {rows:,} tokens")
        return list(dict.fromkeys(stop))

    def _template(self, original: ChatTemplate | None) -> str:
        if original is None:
            self.notes.append("it has no chat template, so the engine will pass messages on as they are")
            return ""
        prompts = [prompt for prompt in map(original.render, CHATS.values()) if prompt is not None]
        if not prompts:
            raise UnsupportedError(f"{original.path}: its chat template raises an error for every ordinary chat")
        template = EngineTemplate(original.tree, original.tokens)
        bos = self.pipeline.spelling(self.prefix)
        if bos and all(prompt.startswith(bos) for prompt in prompts):
            self.new_start = bos, AFTER_BOS if bos in self.pipeline.aliased else ""
            template.replace_start(*self.new_start)
        elif bos:
            self.prefix = []
            self.notes.append(f"its chats do not start with {bos}, so put that before a text that skips the template")
        self.lacking = template.lacking
        return template.text
