"""A checkpoint as the document of an LLM folder that is yet to be written."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.compat.releases import HALF_SCALES, PIPELINE_TOKENIZER
from graphopt.errors import OptionError, UnsupportedError, naming, option
from graphopt.frontends.huggingface.architecture import Architecture
from graphopt.frontends.huggingface.checkpoint import Checkpoint
from graphopt.frontends.huggingface.decoder import HEAD, Decoder
from graphopt.frontends.huggingface.layers import layers_for
from graphopt.frontends.huggingface.sampler import sampler_of
from graphopt.graph.program import Program
from graphopt.llm.engine import written_out
from graphopt.llm.folder import CONFIG, LLM_CONFIG, MODEL, LlmFolder, window_hazard
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT16, BitPacked
from graphopt.mnn.metadata import label
from graphopt.mnn.values import stored_values
from graphopt.mnn.version import NEWEST, Release
from graphopt.quantization.algorithms.nearest import encode
from graphopt.runtime.runnable import ConvertedSource, Runnable
from graphopt.storage.payload import Joined, Memory, Payload
from graphopt.weights.tensors import LazyTensor

# `dynamic_option` 2 rounds activations block by block, which cuts the loss of an 8-bit folder tenfold.
RUNNING = {"backend_type": "cpu", "thread_num": 4, "precision": "low", "memory": "low", "dynamic_option": 2}
_GENERATION = "generation_config.json"
_TABLE_BLOCK = 64


def import_checkpoint(
    folder: Path,
    min_runtime: Release,
    may_tie: bool,
    table_bits: object = None,
    *,
    is_for_use: bool = False,
    adapter: Path | None = None,
) -> Document:
    """Its weights are float32. The offsets of a tied embedding table are filled in once they are encoded.

    `table_bits` are for a table that is not. A folder that `is_for_use`, and not only to compare predictions with, gets
    the checkpoint's sampler, and its tokenizer is tried on the engine.
    """
    from graphopt.frontends.huggingface.agreement import refuse_disagreement  # these two bring in tokenizers and jinja2
    from graphopt.frontends.huggingface.tokenizer import FILE, Tokenizer

    refuse_old_runtime(min_runtime)
    checkpoint = Checkpoint(folder, adapter)
    model, tokenizer = checkpoint.architecture, Tokenizer(checkpoint)
    net = t.Net(oplists=[], tensorName=[], outputName=["logits", "hidden_states"], sourceType=t.NetSource.ONNX)
    source = ConvertedSource(str(folder), None, checkpoint.files, partial(float_folder, folder, adapter))
    document = Document(net, {net: True}, source=source)
    program = Program(document)
    with program.rewriting() as (graph,), layers_for(graph, min_runtime) as layers:
        Decoder(layers, model, checkpoint.floats).write()
    label(net, "graphopt", {})

    config = {"llm_model": MODEL, "llm_weight": f"{MODEL}.weight", "tokenizer_file": FILE}
    shape = {"model_type": model.model_type, "hidden_size": model.hidden, "layer_nums": model.blocks}
    own: dict[str, Any] = {**shape, "attention_mask": "float", "attention_type": "full"}
    own |= {"attention_type": "mix", "sliding_window": model.window} if model.window else {}
    own |= {"jinja": tokenizer.jinja} if tokenizer.jinja else {}
    files: dict[str, Payload] = {FILE: Memory(tokenizer.data)}
    is_tied = model.is_tied and may_tie
    if is_tied:
        own["tie_embeddings"] = {} if min_runtime >= HALF_SCALES.first else []
    else:
        with naming(folder):
            add_table(checkpoint.stored(model.table, model.vocabulary, model.hidden), document, table_bits, own, files)
    checkpoint.refuse_unused_tensors()
    sampler = {}
    if is_for_use:
        settings = _GENERATION if checkpoint.path(_GENERATION).exists() else CONFIG  # as in transformers
        generation = checkpoint.settings(settings)
        with naming(checkpoint.path(settings)):
            sampler = sampler_of(generation)
        refuse_disagreement(tokenizer)
    source.notes = [*checkpoint.notes, *_limits_of(model), *tokenizer.notes]
    configs = {CONFIG: {**config, **RUNNING, **sampler}, LLM_CONFIG: own}
    llm = document.companions = LlmFolder(folder / MODEL, configs)
    llm.is_named_as_a_folder, llm.new_files, llm.tied_layer = True, files, HEAD if is_tied else None
    return program.document


def _limits_of(model: Architecture) -> Iterator[str]:
    """Where the engine cannot do as transformers does."""
    if model.window:
        yield window_hazard(model.window)
    for rope in model.ropes.values():
        if rope.late:
            yield (
                f"past {rope.late[0]:,} tokens its RoPE changes, and the engine does not read the chat again then, "
                "so the reply that crosses that length is approximate"
            )


def refuse_old_runtime(min_runtime: Release) -> None:
    if min_runtime < PIPELINE_TOKENIZER.first:
        raise UnsupportedError(
            f"a language model's tokenizer needs MNN {PIPELINE_TOKENIZER.first} or later, "
            f"but {option('min_runtime')} is {min_runtime}"
        )


def float_folder(checkpoint: Path, adapter: Path | None = None) -> AbstractContextManager[Runnable]:
    """The checkpoint converted without loss, for the time being, as a reference to run."""
    return written_out(import_checkpoint(checkpoint, NEWEST, may_tie=False, adapter=adapter))


def add_table(
    table: LazyTensor, document: Document, bits: object, config: dict[str, Any], files: dict[str, Payload]
) -> None:
    """In a file of its own. The engine reads only the rows that it needs, so by default nothing of them is lost."""
    rows, hidden = table.shape
    if bits not in (None, "keep", 4, 8, 16):
        raise OptionError(f"{option('embedding_bits')} must be 4, 8 or 16 for a language model, not {bits}")
    if table.dtype == "bfloat16" and bits not in (4, 8):
        files["embeddings_bf16.bin"] = table.data
        return
    block = hidden if hidden % _TABLE_BLOCK else _TABLE_BLOCK
    encoding = BitPacked(bits, block, centered=True) if isinstance(bits, int) and bits < 16 else FLOAT16
    encoded = encode(stored_values(table.data, table.dtype), rows, encoding, document.spill)
    parts, config["embedding_file"] = (encoded.stream, encoded.scales), f"embeddings_{encoding.name}.bin"
    config["tie_embeddings"] = [0, encoded.stream.nbytes, encoded.scales.nbytes, encoding.bits, block]
    files[config["embedding_file"]] = Joined(parts)
