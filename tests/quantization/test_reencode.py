import numpy as np
import pytest

import graphopt
from graphopt.api.state import document_of
from graphopt.mnn.encodings import Integers, encoding_of
from graphopt.mnn.weights import Weights
from graphopt.quantization.weights.reencode import reencode
from tests.support.llm import HEADER, embedding_bytes, make_llm_folder
from tests.support.mnn import relative_error
from tests.support.nets import Builder, decoded_weights, floats, make_sparse
from tests.support.placement_cases import ENCODINGS, convolution


def replace_weights(model, weights):
    reencode(document_of(model), Weights.of(model.net.oplists[-1]), weights)


@pytest.mark.parametrize("name", ENCODINGS)
def test_new_weights_take_the_old_encoding(name, run, tmp_path):
    b = Builder()
    convolution(b, encode=ENCODINGS[name])
    model, weights = graphopt.load(b.write(tmp_path / "m.mnn")), b.normal(16, 16, 3, 3)
    conv = model.net.oplists[-1].main
    old = encoding_of(conv)
    replace_weights(model, weights)
    assert encoding_of(conv) == (old.as_packed() if isinstance(old, Integers) else old)
    decoded = decoded_weights(conv).array()
    assert relative_error(weights.ravel(), decoded) <= (3 / 2**old.bits if isinstance(old, Integers) else 1e-3)
    model.save(tmp_path / "new.mnn")
    b.last.main.weight, b.last.main.quanParameter = floats(decoded), None
    (expected,), (got,) = (run(path, b.sample).values() for path in (b.write(tmp_path / "f.mnn"), tmp_path / "new.mnn"))
    assert relative_error(expected, got) < 1e-5


def test_sparse_floats_keep_their_pattern(tmp_path):
    b = Builder()
    convolution(b)
    make_sparse(b.last.main)
    model = graphopt.load(b.write(tmp_path / "m.mnn"))
    doubled = decoded_weights(b.last.main).array() * 2
    replace_weights(model, doubled)
    assert np.array_equal(decoded_weights(model.net.oplists[-1].main).array(), doubled)
    with pytest.raises(graphopt.UnsupportedError, match="sparse"):
        replace_weights(model, doubled + 1)


def test_a_tied_embedding_table_follows_its_layer(tmp_path):
    model = graphopt.load(path := make_llm_folder(tmp_path / "llm"))
    replace_weights(model, Builder(5).normal(100, 32))
    model.save(path)
    quan = graphopt.load(path).net.oplists[-1].main.quanParameter
    assert embedding_bytes(path.parent)[0] == quan.buffer.read()[HEADER:] + quan.alpha.read()
