"""Options that do not go together are refused, under the names that the caller used."""

import pytest

import graphopt
from graphopt.mnn.encodings import FLOAT16, BitPacked, Float, ForInt8
from graphopt.quantization.options import QuantizeOptions
from tests.support.places import FIXTURES

DIGITS = FIXTURES / "digits.mnn"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of `bits`"),
        ({"bits": 0}, "`bits` must be from 2 to 8"),
        ({"bits": 4, "fp16": True}, "only one of `bits` and `fp16`"),
        ({"bits": 4, "widths": [4], "max_error": "none"}, "`widths` is for a search"),
        ({"fp32": True, "symmetric": True}, "`symmetric` is for integer weights"),
        ({"int8": True, "fp16": True}, "`int8` takes 8-bit weights"),
        ({"max_error": float("nan")}, "`max_error` must be a positive number"),
        ({"int8": True}, "`int8` needs `calibration`"),
        ({"max_size": 10**6, "plain": True}, "`plain` runs nothing, so it cannot be used with `max_size`"),
        ({"bits": 4, "plain": True, "calibration": [{}]}, "`plain` runs nothing"),
        ({"fp16": True, "max_error": 0.1}, "only one of `fp16` and `max_error`"),
        ({"max_error": "never"}, "a number, or none"),
    ],
)
def test_the_library_names_keywords(options, message):
    with pytest.raises(graphopt.OptionError, match=message):
        graphopt.load(DIGITS).quantize(**options)


def test_the_command_names_flags(cli, tmp_path):
    assert "--int8 needs --calibration" in cli("quantize", DIGITS, "-o", tmp_path / "q.mnn", "--int8").stderr


def test_a_block_of_zero_asks_for_nothing():
    assert QuantizeOptions(int8=True, block=0).int8


def test_encodings_are_equal_by_class_and_fields():
    same, others = (
        [BitPacked(8, 4, True), BitPacked(8, 4, True)],
        [ForInt8(8, 4, True), BitPacked(8, 4), Float(16), Float(32)],
    )
    assert len({*same, *others, FLOAT16}) == 5 and same[0] == same[1] and same[0] not in others
