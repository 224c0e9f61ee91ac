import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphopt.mnn.encodings.bits import pack, unpack
from graphopt.mnn.tables import OpType
from tests.support.mnn import mnnconvert, relative_error, stored_net
from tests.support.nets import (
    Builder,
    bit_stream,
    decoded_weights,
    floats,
    make_sparse,
    packed_weights,
    raw,
    raw_int8_weights,
    write,
)
from tests.support.placement_cases import ENCODINGS
from tests.support.places import FIXTURES
from tests.support.samples import sample_for


@given(
    st.integers(1, 8).flatmap(lambda bits: st.tuples(st.just(bits), st.lists(st.integers(0, 2**bits - 1), min_size=1)))
)
def test_bit_streams(case):
    bits, values = case
    stream = bit_stream(values, bits)
    assert pack(np.array(values, "uint8"), bits) == stream
    assert unpack(np.frombuffer(stream, "uint8"), bits, len(values)).tolist() == values


def assert_decoding_changes_nothing(run, path, sample):
    net = stored_net(path)
    encoded = [op.main for op in net.oplists if getattr(op.main, "quanParameter", None)]
    assert encoded
    for conv in encoded:
        values = decoded_weights(conv)
        assert np.array_equal(values.read(5, values.size - 3), values.array()[5:-3])
        conv.weight, conv.quanParameter, conv.sparseParameter = floats(values.array()), None, None
    before, after = run(path, sample), run(write(net, path.with_name("decoded.mnn")), sample)
    assert all(relative_error(before[name], after[name]) < 1e-5 for name in before)


def varied(**fields):
    def encode(weights):
        quan = packed_weights(weights, bits=5)
        vars(quan).update(fields)
        return quan

    return encode


def old_int8(weights):
    quan = raw_int8_weights(weights)
    quan.alpha, quan.quantScale = floats([-0.3, 0.002] * len(weights)), 0.0
    return quan


def unsorted_table(weights):
    quan = packed_weights(weights, bits=2)
    data = quan.buffer.read()
    quan.buffer = raw(data[:6] + np.array([90, -7, 3, -100], "int8").tobytes() + data[10:])
    return quan


CASES = {name: encode for name, encode in ENCODINGS.items() if encode} | {
    "old_lowest_level": varied(aMin=0),
    "exporter_offsets": varied(aMin=1),
    "quant_scale": varied(quantScale=0.5),
    "old_int8": old_int8,
    "unsorted_table": unsorted_table,
    "sparse_symmetric": lambda weights: packed_weights(weights, bits=4, sparse=True, asymmetric=False),
}


@pytest.mark.parametrize("kind", [OpType.Convolution, OpType.Deconvolution])
@pytest.mark.parametrize("case", CASES)
def test_we_decode_as_the_runtime_does(case, kind, run, tmp_path):
    b = Builder()
    b.conv(b.input(1, 8, 5, 5), 8, 16, kind=kind, encode=CASES[case])
    assert_decoding_changes_nothing(run, b.write(tmp_path / "m.mnn"), b.sample)


def test_sparse_floats(run, tmp_path):
    b = Builder()
    b.conv(b.input(1, 8, 5, 5), 8, 16)
    make_sparse(b.last.main)
    assert_decoding_changes_nothing(run, b.write(tmp_path / "m.mnn"), b.sample)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    "flags",
    [[], ["--weightQuantAsymmetric"], ["--weightQuantBlock", 16, "--hqq", "--weightQuantScaleBit", 16]],
    ids=str,
)
def test_files_from_mnnconvert(bits, flags, run, tmp_path):
    mnnconvert(FIXTURES / "digits.mnn", "--MNNModel", tmp_path / "m.mnn", "--weightQuantBits", bits, *flags)
    assert_decoding_changes_nothing(run, tmp_path / "m.mnn", sample_for(tmp_path / "m.mnn"))
