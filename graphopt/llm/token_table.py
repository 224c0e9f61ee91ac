"""A token table that has a file of its own, as a layer that can be quantized like the others."""

from dataclasses import replace

from graphopt.llm.folder import LLM_CONFIG, llm_folder_of
from graphopt.llm.inputs import table_values
from graphopt.mnn import tables as t
from graphopt.mnn.document import Document
from graphopt.mnn.encodings import FLOAT16, BitPacked, Encoded, Writable
from graphopt.mnn.tables import Op, OpType
from graphopt.quantization.weights.layers import Layer, Place
from graphopt.storage.payload import Joined, Zeros

NAME, PLACE = "/embed_tokens", Place(0, -1)


def separate_table(document: Document) -> Layer | None:
    """Its op is in no graph. It only holds the shape."""
    llm = llm_folder_of(document)
    assert llm is not None
    if llm.tied_layer or llm.token_table:
        return None
    values, hidden = table_values(document), llm.setting("hidden_size")
    rows = values.size // hidden
    main = t.Convolution2D(common=t.Convolution2DCommon(inputCount=hidden, outputCount=rows), bias=Zeros(4 * rows))
    op, shape, nbytes = Op(type=OpType.Convolution, main=main), (rows, hidden, 1, 1), llm.file(llm.table_file).nbytes
    tie = llm.table_settings() or {"quant_bit": 16}
    bits = tie["quant_bit"]
    encoding = FLOAT16 if bits == 16 else BitPacked(bits, tie["quant_block"] or hidden, centered=True)
    return Layer(NAME, "convolution", PLACE, op, shape, values, encoding, nbytes, feeds_the_llm_engine=True)


def for_its_file(encoding: Writable) -> Writable:
    """Every release of the engine reads this form."""
    if not isinstance(encoding, BitPacked):
        return encoding
    return replace(encoding, symmetric=False, half_scales=False, centered=True)


def put_separate_table(document: Document, encoded: Encoded) -> None:
    """Into a folder that is not yet on disk."""
    llm, encoding = llm_folder_of(document), encoded.encoding
    assert llm is not None and llm.new_files is not None
    name, parts = f"embeddings_{encoding.name}.bin", (encoded.stream, encoded.scales)
    block = encoding.group if isinstance(encoding, BitPacked) else 0
    settings = {"embedding_file": name, "tie_embeddings": [0, parts[0].nbytes, parts[1].nbytes, encoding.bits, block]}
    # Copies of the document share these dictionaries.
    llm.new_files = {key: file for key, file in llm.new_files.items() if key != llm.table_file} | {name: Joined(parts)}
    llm.configs = llm.configs | {LLM_CONFIG: llm.configs[LLM_CONFIG] | settings}
