"""A sentence-transformers folder as the document of an embedding folder that is yet to be written."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.errors import UnsupportedError, naming
from graphopt.frontends.huggingface.architecture import Architecture
from graphopt.frontends.huggingface.block import Tensors
from graphopt.frontends.huggingface.decoder import Decoder
from graphopt.frontends.huggingface.embeddings.encoder import Encoder
from graphopt.frontends.huggingface.embeddings.families import architecture_in
from graphopt.frontends.huggingface.embeddings.modules import Dense, modules_of
from graphopt.frontends.huggingface.embeddings.pooling import sentence_vector
from graphopt.frontends.huggingface.embeddings.tokenizer import SentenceTokenizer
from graphopt.frontends.huggingface.importer import RUNNING, add_table, refuse_old_runtime
from graphopt.frontends.huggingface.layers import PlainLayers, channels_of, layers_for
from graphopt.frontends.huggingface.lora import Adapter
from graphopt.frontends.huggingface.model_folder import ModelFolder
from graphopt.frontends.huggingface.tokenizer import FILE
from graphopt.graph.op_graph import Graph, Tensor
from graphopt.graph.ops.arrange import cut, gather, length, reshape
from graphopt.graph.ops.compute import clamp
from graphopt.graph.program import Program
from graphopt.inference.sizes import fresh
from graphopt.llm.embedding import PROMPTS
from graphopt.llm.engine import written_out
from graphopt.llm.folder import CONFIG, LLM_CONFIG, MODEL, MODULES, VECTOR, LlmFolder
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.metadata import label
from graphopt.mnn.version import DEFAULT_MIN_RUNTIME, NEWEST, Release
from graphopt.passes.optimize import PASSES, optimize
from graphopt.runtime.runnable import ConvertedSource, Runnable
from graphopt.storage.payload import Memory, Payload


def import_embedding_model(
    folder: Path, min_runtime: Release | None = None, *, is_for_use: bool = False, adapter: Path | None = None
) -> Document:
    """Its weights are float32, and its embedding table has 16 bits.

    The tokenizer of a folder that `is_for_use`, and not only to compare vectors with, is tried on the engine.
    """
    refuse_old_runtime(min_runtime or NEWEST)
    model = _EmbeddingModel(folder, adapter)
    is_encoder = isinstance(model.architecture, Encoder)
    min_runtime = min_runtime or (DEFAULT_MIN_RUNTIME if is_encoder else NEWEST)
    net = t.Net(oplists=[], tensorName=[], outputName=[VECTOR], sourceType=t.NetSource.ONNX)
    source = ConvertedSource(str(folder), None, model.files, partial(float_embedding_folder, folder, adapter))
    document = Document(net, {net: True}, source=source)
    program = Program(document)
    program.min_runtime = min_runtime
    with program.rewriting() as (graph,):
        dimensions = model.write(graph, min_runtime)
    if is_encoder:  # a decoder is written with the engine's fused ops from the start
        optimize(program, PASSES, {}, static=False, approximate=False)
    label(net, "graphopt", {})

    configs, files = model.configs(dimensions), dict[str, Payload]({FILE: Memory(model.tokenizer.data)})
    architecture = model.architecture
    with naming(folder):
        table = model.transformer.stored(architecture.table, architecture.vocabulary, architecture.hidden)
        add_table(table, document, None, configs[LLM_CONFIG], files)
    model.refuse_unused_tensors()
    if is_for_use:
        model.tokenizer.refuse_disagreement()
    source.notes = [*model.transformer.notes, *model.tokenizer.pipeline.notes, *model.notes(dimensions)]
    llm = document.companions = LlmFolder(folder / MODEL, configs)
    llm.is_named_as_a_folder, llm.new_files = True, files
    return program.document


def float_embedding_folder(folder: Path, adapter: Path | None = None) -> AbstractContextManager[Runnable]:
    """The model converted without quantizing, for the time being, as a reference to run."""
    return written_out(import_embedding_model(folder, adapter=adapter))


class _EmbeddingModel:
    def __init__(self, folder: Path, adapter: Path | None) -> None:
        modules = modules_of(folder)
        if adapter and (adapter / MODULES).exists():  # the pooling and the prompts that it was trained with
            modules = replace(modules_of(adapter), transformer=modules.transformer)
        self.modules = modules
        self.architecture = model = architecture_in(modules)
        self.transformer = ModelFolder(modules.transformer)
        model.find_root(self.transformer.tensors)
        if adapter:
            lora = Adapter(adapter, lambda name: "pooler" in name.split("."))  # which no vector is made from
            model.vocabulary = self.transformer.merge(lora, model.table) or model.vocabulary
        self.transformer.note_unused_adapter(adapter)
        self._dense = {
            each.folder: ModelFolder(each.folder) for each in modules.after_pooling if isinstance(each, Dense)
        }
        self.files = [file for each in (self.transformer, *self._dense.values()) for file in each.files]
        self.max_length = min(modules.max_length or self._tokenizers_limit(), model.positions)
        self.tokenizer = SentenceTokenizer(self.transformer, model.vocabulary, self.max_length, modules.lowers_case)

    def _tokenizers_limit(self) -> int:
        """One that has none holds a huge number."""
        limit = self.transformer.settings("tokenizer_config.json").get("model_max_length")
        return int(limit) if isinstance(limit, int | float) and 0 < limit < 2**24 else self.architecture.positions

    def write(self, graph: Graph, min_runtime: Release) -> int:
        """Returns the length of the vector."""
        model, most, tokens = self.architecture, self.max_length, fresh()
        with PlainLayers(graph) if isinstance(model, Encoder) else layers_for(graph, min_runtime) as layers:
            inputs = [
                layers.input("input_ids", "float32", tokens, 1, model.hidden),
                mask := layers.input("attention_mask", "float32", 1, 1, tokens, tokens),
                layers.input("position_ids", "int32", 1, tokens),
            ]
            layers.place_name = "/truncation"
            rows, positions = _truncated(inputs[0], inputs[2], most, len(self.tokenizer.suffix))
            if isinstance(model, Encoder):
                states = model.write(layers, Tensors(self.transformer.floats, model.root), rows, positions, most)
            else:
                decoder, mask = Decoder(layers, model, self.transformer.floats), cut(cut(mask, 2, 0, most), 3, 0, most)
                states = decoder.last_norm(decoder.blocks(rows, mask, reshape(positions, [1, -1]), has_cache=False))
            return channels_of(self._finish(graph, layers.release(states), positions, inputs))

    def _finish(self, graph: Graph, states: Tensor, positions: Tensor, inputs: list[Tensor]) -> Tensor:
        skipped = 0 if self.modules.pools_the_prompt else self.tokenizer.tokens_of_prompt(self.modules.default_prompt)
        tensors = {path: Tensors(each.floats, "") for path, each in self._dense.items()}
        with PlainLayers(graph) as layers:
            vector = sentence_vector(layers, states, positions, self.modules, skipped, tensors)
            graph.rename(vector, VECTOR)
            graph.keep_only([vector], inputs)
        return vector

    def configs(self, dimensions: int) -> dict[str, dict[str, Any]]:
        model, modules = self.architecture, self.modules
        config = {"llm_model": MODEL, "llm_weight": f"{MODEL}.weight", "tokenizer_file": FILE, **RUNNING}
        # `memory: low` rounds activations, which costs many of these models more than their weights' rounding does.
        config |= {"memory": "high", "system_prompt": modules.default_prompt}
        own = {"model_type": model.model_type, "hidden_size": model.hidden, "layer_nums": model.blocks}
        # "float" has the engine make a causal mask. An encoder does not read the mask.
        own |= {"attention_mask": "int" if isinstance(model, Encoder) else "float", "jinja": self.tokenizer.jinja}
        own |= {"max_seq_length": self.max_length, "embedding_size": dimensions}
        own[PROMPTS] = modules.prompts if modules.pools_the_prompt else None
        return {CONFIG: config, LLM_CONFIG: own}

    def notes(self, dimensions: int) -> list[str]:
        notes, modules = [], self.modules
        if dimensions != self.architecture.hidden:
            notes.append(f"a vector has {dimensions} numbers, though `dim()` in C++ says {self.architecture.hidden}")
        if names := [name for name, text in modules.prompts.items() if text != modules.default_prompt]:
            if modules.pools_the_prompt:
                notes.append(f"to use its prompt '{names[0]}', set `system_prompt` to it; {LLM_CONFIG} has the text")
            else:
                notes.append(
                    f"its pooling leaves the prompt out, so only the default one can be used; for '{names[0]}', "
                    "make that the `default_prompt_name` in config_sentence_transformers.json and convert it again"
                )
        return notes

    def refuse_unused_tensors(self) -> None:
        model = self.architecture
        head = model.own_head if isinstance(model, Architecture) else None
        unused = {
            self.transformer: [name for name in self.transformer.unread if not model.leaves_out(name) and name != head]
        }
        unused |= {each: list(each.unread) for each in self._dense.values()}
        for each, names in unused.items():
            if names:
                raise UnsupportedError(
                    f"{each.folder} holds the tensor '{min(names)}', for which its config.json has no use"
                )


def _truncated(rows: Tensor, position_ids: Tensor, most: int, closing: int) -> tuple[Tensor, Tensor]:
    """At most `most` rows, and their positions. The last `closing` rows are special tokens, and are always kept."""
    positions = cut(reshape(position_ids, [-1]), 0, 0, most)
    kept = length(positions, 0)
    is_closing = clamp(positions - (kept - closing - 1), 0, 1)
    return gather(rows, positions + is_closing * (length(rows, 0) - kept), 0), positions
