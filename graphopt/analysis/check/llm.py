"""What makes MNN's LLM engine answer nonsense or nothing, though the model is sound."""

from collections.abc import Iterator
from typing import Any

from graphopt.analysis.check.findings import error, warning
from graphopt.analysis.check.report import Finding
from graphopt.compat.bug import Site
from graphopt.errors import GraphoptError
from graphopt.llm import tokenizer_file as tokenizer
from graphopt.llm.folder import LlmFolder, llm_folder_of, window_hazard
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import BitPacked, Writable
from graphopt.mnn.interface import interface_of
from graphopt.mnn.scope import Scope
from graphopt.mnn.tables import BinaryOp, BinaryOpOperation, OpType
from graphopt.mnn.weights import Weights

_INPUTS = {"input_ids", "attention_mask", "position_ids"}


def engine_findings(document: Document) -> Iterator[Finding]:
    llm, site, interface = llm_folder_of(document), Site(Scope(document.net)), interface_of(document.net)
    ports = {port.name: port for port in interface.inputs}
    has_attention = any(op.type == OpType.Attention for op in site.scope.ops)
    if llm is None or not (has_attention or _INPUTS & ports.keys()):
        return
    layers = [weights for weights in map(Weights.of, site.scope.ops) if weights and weights.shape]
    head = max(layers, key=lambda weights: weights.shape[0], default=None)
    rows, gives_logits = head.shape[0] if head else None, "sentence_embeddings" not in interface.outputs
    if missing := sorted((_INPUTS - ports.keys()) | ({"logits"} - set(interface.outputs) if gives_logits else set())):
        yield _error(f"the engine finds a model's tensors by name, and this one lacks {', '.join(missing)}")
        return
    hidden_size, declared = llm.setting("hidden_size"), (ports["input_ids"].dims or (-1,))[-1]
    if ports["input_ids"].dtype != "float32":
        yield _error("`input_ids` must be float: the engine passes rows of the token table, not ids")
    elif type(hidden_size) is not int or hidden_size <= 0 or (declared > 0 and hidden_size != declared):
        yield _error(f"`hidden_size` is {hidden_size}, and the model takes {declared}, so replies are empty")
    else:
        yield from _table_findings(document, llm, layers, rows if gives_logits else None, hidden_size)
    if not gives_logits:  # the Embedding class always passes floats, and the setting says whether they are causal
        if llm.setting("model_type") == "qwen3" and llm.setting("attention_mask") != "float":
            yield _error('`attention_mask` must be "float" for Qwen3, or its mask is not causal and vectors are wrong')
    elif (ports["attention_mask"].dtype == "float32") != (llm.setting("attention_mask") == "float"):
        yield _error(
            '`attention_mask` must be "float" if, and only if, the model\'s mask is float, or replies are wrong'
        )
    if (llm.setting("attention_type") == "mix") != (len(ports["attention_mask"].dims or ()) == 5):
        yield _error('`attention_type` must be "mix" if, and only if, the model picks from two stacked masks')
    elif llm.setting("attention_type") == "mix" and not llm.setting("sliding_window"):
        yield _error('`attention_type` is "mix", but no `sliding_window` is given')
    elif llm.setting("attention_type") == "mix":
        yield _window_finding(llm)
    if has_attention and llm.setting("layer_nums") is None:
        yield warning("llm-folder", "there is no `layer_nums`, which the engine's prefix cache needs")
    yield from _tokenizer_findings(llm, rows if gives_logits else None)
    yield from _sampler_findings(llm)
    for op in site.scope.ops:
        if isinstance(op.main, BinaryOp) and op.main.opType == BinaryOpOperation.MUL_SILU:
            first, second = ((source and source.name) or "" for source in (site.source(op, 0), site.source(op, 1)))
            if "gate_proj" in first and "up_proj" in second:
                yield _error(f"{site.scope.describe(op)} has its gate first, where MUL_SILU wants it second")


def _error(message: str) -> Finding:
    return error("llm-folder", message)


def _window_finding(llm: LlmFolder) -> Finding:
    hazard = window_hazard(llm.setting("sliding_window"))
    return _error(hazard) if llm.setting("backend_type") in ("metal", "opencl") else warning("gpu", hazard)


def _sampler_findings(llm: LlmFolder) -> Iterator[Finding]:
    sampler = llm.setting("sampler_type", "mixed")
    steps = llm.setting("mixed_samplers", ["topK", "temperature"]) if sampler == "mixed" else [sampler]
    if not isinstance(steps, list):
        return
    if "topK" in steps and llm.setting("top_k", llm.setting("topK")) == 0:
        yield _error("`top_k` is 0, which crashes the engine; convert the checkpoint again, or remove that key")
    if "greedy" not in steps and llm.setting("temperature") == 0:
        yield _error('`temperature` is 0, so replies are nonsense; set `sampler_type` to "greedy" instead')


def _tokenizer_findings(llm: LlmFolder, rows: int | None) -> Iterator[Finding]:
    name = llm.tokenizer_file
    try:
        data = llm.file(name).read()
        header, is_in_order = tokenizer.read(data)
    except GraphoptError as fault:
        yield _error(f"the `tokenizer_file`, {name}, cannot be used: {fault}")
        return
    if not is_in_order:
        yield _error(f"the tokens or the merges in {name} are not sorted, so the engine will not find them")
    if rows and not header.stop:
        yield _error(f"{name} has no stop id, so replies never end")
    if rows and (strays := [number for number in (*header.stop, *header.prefix) if not 0 <= number < rows]):
        yield _error(f"{name} has the id {strays[0]}, but the model has only {rows:,} tokens")


def _table_findings(
    document: Document, llm: LlmFolder, layers: list[Weights], rows: int | None, hidden_size: int
) -> Iterator[Finding]:
    tie = llm.table_settings()
    if llm.token_table and tie:
        layer = next(filter(document.is_token_table, layers), None)
        yield from _tie_findings(tie | llm.table_changes, layer) if layer else ()
    elif not (llm.tied_layer or llm.tie()):
        try:
            size = llm.file(llm.table_file).nbytes
        except GraphoptError:
            yield _error(f"it has no token table: neither `tie_embeddings` nor the file {llm.table_file}")
            return
        needed = (rows or 0) * hidden_size * 2 if tie is None else tie.get("alpha_offset", 0) + tie.get("alpha_size", 0)
        if size < needed:
            yield _error(f"{llm.table_file} has {size:,} bytes, and the token table needs {needed:,}")


def _tie_findings(tie: dict[str, Any], layer: Weights) -> Iterator[Finding]:
    encoding = layer.encoding
    said = {"quant_bit": tie.get("quant_bit")}
    true: dict[str, Any] = {"quant_bit": encoding.bits if isinstance(encoding, Writable) else None}
    if isinstance(encoding, BitPacked):
        dtype = "fp16" if tie.get("alpha_dtype") in ("fp16", 1) else "fp32"
        said |= {"quant_block": tie.get("quant_block") or layer.shape[1], "alpha_dtype": dtype}
        true |= {"quant_block": encoding.group, "alpha_dtype": "fp16" if encoding.half_scales else "fp32"}
        if not (encoding.symmetric or encoding.centered):
            yield _error(
                "the tied embedding table stores each block's lowest value, which the engine takes for its middle"
            )
    for key in (key for key in true if said[key] != true[key]):
        yield _error(f"`tie_embeddings` has the `{key}` {said[key]}, not the table's {true[key]}: replies are nonsense")
