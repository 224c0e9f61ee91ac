import struct

import flatbuffers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt import FormatError, LimitError, Payload
from graphopt.mnn import tables as t
from graphopt.storage.payload import Memory, Zeros
from graphopt.wire.flatbuf.compare import differences
from graphopt.wire.flatbuf.reader import read
from graphopt.wire.flatbuf.table import Kind, Table, present, walk
from graphopt.wire.flatbuf.writer import encode, to_bytes

ALL_TABLES = [cls for cls in Table.__subclasses__() if cls.__module__ == t.__name__]


def scalars(field):
    if field.code == "f":
        return st.floats(width=32)
    if field.code == "?":
        return st.booleans()
    bits = 8 * field.itemsize
    numbers = (
        st.integers(0, 2**bits - 1) if field.code.isupper() else st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    )
    return numbers.map(field.enum) if field.enum else numbers


def values(field, depth):
    text = st.binary(max_size=8).map(lambda data: data.decode("utf-8", "surrogateescape")) | st.text(max_size=8)
    match field.kind:
        case Kind.SCALAR:
            return scalars(field)
        case Kind.SCALARS:
            return st.lists(scalars(field), max_size=3)
        case Kind.STRING:
            return text
        case Kind.STRINGS:
            return st.lists(text, max_size=3)
        case Kind.BULK:
            unit = st.binary(min_size=field.itemsize, max_size=field.itemsize)
            return st.builds(lambda data, times: Memory(data * times), unit, st.sampled_from([0, 1, 3, 301]))
        case Kind.UNION:
            return st.sampled_from(list(field.members.values())).flatmap(lambda cls: random_tables(cls, depth - 1))
        case Kind.TABLE:
            return random_tables(field.table, depth - 1)
    return st.lists(random_tables(field.table, depth - 1), max_size=2)


@st.composite
def random_tables(draw, cls, depth=3):
    nested = (Kind.TABLE, Kind.TABLES, Kind.UNION)
    fields = [field for field in cls.FIELDS if depth or field.kind not in nested]
    return cls(**{field.name: draw(values(field, depth)) for field in fields if field.required or draw(st.booleans())})


def presence(root):
    return sorted((type(table).__name__, [field.name for field, _ in present(table)]) for table in walk(root))


def built_by_the_reference_library(table):
    """The same table from the flatbuffers package, which lays things out the other way round."""
    builder = flatbuffers.Builder()

    def vector(data, count, itemsize, offsets=()):
        builder.StartVector(itemsize, count, max(itemsize, 4))
        for byte in reversed(data):
            builder.PrependUint8(byte)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def pointer(field, value):
        if isinstance(value, str):
            return builder.CreateString(value, errors="surrogateescape")
        if isinstance(value, Table):
            return build(value)
        if isinstance(value, Payload):
            return vector(value.read(), value.nbytes // field.itemsize, field.itemsize)
        if field.kind is Kind.SCALARS:
            return vector(struct.pack(f"<{len(value)}{field.code}", *value), len(value), field.itemsize)
        return vector(b"", len(value), 4, [pointer(field, item) for item in value])

    def build(table):
        offsets = {
            field.slot: pointer(field, value) for field, value in present(table) if field.kind is not Kind.SCALAR
        }
        builder.StartObject(20)
        for field, value in present(table):
            if field.kind is Kind.SCALAR:
                kind = {"?": "Bool", "b": "Int8", "i": "Int32", "I": "Uint32", "f": "Float32"}[field.code]
                getattr(builder, f"Prepend{kind}Slot")(field.slot, value, None)
            else:
                builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field.slot], 0)
            if field.kind is Kind.UNION:
                builder.PrependUint8Slot(
                    field.slot - 1, next(n for n, cls in field.members.items() if cls is type(value)), 0
                )
        return builder.EndObject()

    builder.Finish(build(table))
    return bytes(builder.Output())


@settings(max_examples=400)
@given(st.sampled_from([t.Net] * 30 + [t.Op] * 30 + ALL_TABLES).flatmap(random_tables))
def test_every_field_survives_either_writer(table):
    for data in (to_bytes(table), built_by_the_reference_library(table)):
        again = read(type(table), data)
        assert list(differences(table, again)) == []
        assert presence(again) == presence(table)
        assert to_bytes(again) == to_bytes(read(type(table), to_bytes(again)))


def test_absent_and_empty_stay_apart():
    absent, empty = (read(t.Permute, to_bytes(t.Permute(dims=dims))) for dims in (None, []))
    assert (absent.dims, empty.dims) == (None, [])
    assert [difference.path for difference in differences(absent, empty)] == ["dims"]


def test_an_unknown_enum_value_stays_a_number():
    op = read(t.Op, to_bytes(t.Op(type=9999)))
    assert (op.type, op.type.name) == (9999, "9999")


def test_large_vectors_are_aligned_and_not_read():
    data = Zeros(4000)
    parts = encode(t.Blob(dims=[500], uint8s=Zeros(301), int64s=data))
    assert parts[-1] is data
    assert sum(part.nbytes for part in parts[:-1]) % 8 == 0


@pytest.mark.parametrize(
    "table",
    [
        t.Axis(axis=2**40),
        t.Permute(dims=[1.5]),
        t.Blob(float32s=Zeros(5)),
        t.Blob(float32s=[1.0]),
        t.Net(oplists=[t.Axis()]),
    ],
)
def test_a_value_that_does_not_fit_is_refused(table):
    with pytest.raises(FormatError, match="does not fit"):
        to_bytes(table)


def test_a_misspelled_field_is_refused():
    with pytest.raises(TypeError, match="axes"):
        t.Axis(axes=1)
    table = t.Axis()
    table.axes = 1
    with pytest.raises(FormatError, match="axes"):
        to_bytes(table)


def nested_attributes(levels, fan_out=1):
    """Each level is one table, which the level above lists `fan_out` times."""
    builder = flatbuffers.Builder()
    key, below = builder.CreateString("k"), None
    for _ in range(levels):
        builder.StartObject(9)
        builder.PrependUOffsetTRelativeSlot(3, key, 0)
        if below:
            builder.PrependUOffsetTRelativeSlot(8, below, 0)
        attribute = builder.EndObject()
        builder.StartVector(4, fan_out, 4)
        for _ in range(fan_out):
            builder.PrependUOffsetTRelative(attribute)
        attributes = builder.EndVector()
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(1, attributes, 0)
        below = builder.EndObject()
    builder.Finish(below)
    return bytes(builder.Output())


def test_depth_is_limited_to_64():
    deepest = read(t.NamedAttrList, nested_attributes(32))
    assert len(list(walk(deepest))) == 64
    with pytest.raises(LimitError, match="64"):
        read(t.NamedAttrList, nested_attributes(33))
    with pytest.raises(LimitError, match="64"):
        to_bytes(t.Attribute(key="k", func=deepest))


def test_shared_tables_count_each_time():
    with pytest.raises(LimitError, match="1,000,000 tables"):
        read(t.NamedAttrList, nested_attributes(3, fan_out=101))


def test_shared_tables_come_out_as_separate_objects():
    first, second = read(t.NamedAttrList, nested_attributes(1, fan_out=2)).attr
    first.i = 5
    assert second.i == 0


def test_shared_strings_cannot_multiply():
    builder = flatbuffers.Builder()
    text = builder.CreateString("x" * 100_000)
    builder.StartVector(4, 10_000, 4)
    for _ in range(10_000):
        builder.PrependUOffsetTRelative(text)
    names = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, names, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(LimitError, match="shared"):
        read(t.StringVec, bytes(builder.Output()))


def test_an_attribute_needs_its_key():
    with pytest.raises(FormatError, match="key"):
        read(t.Attribute, to_bytes(t.AsString(fillString=None, width=None, T=None)) + bytes(8))
