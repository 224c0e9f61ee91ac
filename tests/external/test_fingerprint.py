import json

import pytest
import xxhash

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.metadata import read_metadata
from graphopt.storage.payload import Memory
from graphopt.wire.flatbuf.writer import to_bytes
from tests.support.mnn import assert_identical, field_differences, stored_net
from tests.support.nets import two_convolutions, write
from tests.support.places import FIXTURES, listing, weights_of


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_metadata(path, edit):
    net = stored_net(path)
    extra = read_metadata(net)
    edit(extra.attr)
    net.extraInfo.buffer = Memory(to_bytes(extra))
    write(net, path)


def test_the_record_is_as_documented(external_digits):
    (attribute,) = read_metadata(stored_net(external_digits)).attr
    weights = weights_of(external_digits).read_bytes()
    assert attribute.key == "graphopt.weights"
    assert json.loads(attribute.s) == {
        "version": 1,
        "size": len(weights),
        "xxh3_128": xxhash.xxh3_128_hexdigest(weights),
    }


def test_a_stored_version_1_pair_opens(tmp_path):
    stored = FIXTURES / "stored" / "fingerprint-v1.mnn"
    assert graphopt.check(stored).fingerprint == "matches"
    graphopt.inline(stored, tmp_path / "m.mnn")
    assert [attribute.key for attribute in read_metadata(stored_net(tmp_path / "m.mnn")).attr] == ["author"]


@pytest.mark.parametrize(
    "use",
    [
        graphopt.inline,
        graphopt.externalize,
        lambda path, **options: graphopt.diff(path, path, **options),
        lambda path, **options: graphopt.verify(path, path, **options),
        lambda path, **options: graphopt.load(path, **options).net.oplists[2].main.weight.read(),
        lambda path, **options: graphopt.load(path.read_bytes(), weights=weights_of(path).read_bytes(), **options),
    ],
)
def test_whatever_reads_weights_refuses_a_changed_file_unless_told(use, tmp_path):
    path = two_convolutions().write(tmp_path / "m.mnn")
    graphopt.externalize(path)
    flip_a_bit(weights_of(path))
    with pytest.raises(graphopt.WeightFileError, match="ignore_fingerprint=True"):
        use(path)
    assert listing(tmp_path) == ["m.mnn", "m.mnn.weight"]
    use(path, ignore_fingerprint=True)


def test_patched_weights_can_be_given_a_new_fingerprint(external_digits):
    flip_a_bit(weights_of(external_digits))
    assert graphopt.check(external_digits).fingerprint == "differs"
    graphopt.externalize(external_digits, ignore_fingerprint=True)
    assert graphopt.check(external_digits).fingerprint == "matches"


OTHERS = Memory(to_bytes(t.Extra(type="x", attr=[t.Attribute(key="a", s="1"), t.Attribute(key="z", i=2)])) + b"tail")


@pytest.mark.parametrize("info", [None, t.ExtraInfo(), t.ExtraInfo(version="3.6.1"), t.ExtraInfo(buffer=OTHERS)])
def test_inline_restores_the_metadata_exactly(info, run, tmp_path):
    b = two_convolutions()
    net = b.net()
    net.extraInfo = info
    original, out = write(net, tmp_path / "m.mnn"), tmp_path / "out.mnn"
    graphopt.externalize(original, out)
    keys = [attribute.key for attribute in read_metadata(stored_net(out)).attr]
    assert keys == (["a", "graphopt.weights", "z"] if info and info.buffer else ["graphopt.weights"])
    assert_identical(run(original, b.sample), run(out, b.sample))
    graphopt.inline(out)
    assert field_differences(original, out) == []


def test_metadata_added_later_by_another_tool_is_kept(external_digits):
    edit_metadata(external_digits, lambda attributes: attributes.append(t.Attribute(key="z", s="later")))
    graphopt.inline(external_digits)
    assert [attribute.s for attribute in read_metadata(stored_net(external_digits)).attr] == ["later"]


def test_metadata_in_a_foreign_form_is_left_alone(tmp_path):
    net = two_convolutions().net()
    net.extraInfo = t.ExtraInfo(buffer=Memory(b'{"not": "a flatbuffer"}'))
    report = graphopt.externalize(write(net, tmp_path / "m.mnn"))
    assert "no fingerprint" in report.notes[0]
    assert stored_net(tmp_path / "m.mnn").extraInfo.buffer.read() == net.extraInfo.buffer.read()


@pytest.mark.parametrize(
    ("text", "words"), [('{"version": 2}', "version 2"), ("[", "damaged"), ('{"version": 1}', "damaged")]
)
def test_a_record_that_cannot_be_read(text, words, external_digits):
    edit_metadata(external_digits, lambda attributes: setattr(attributes[0], "s", text))
    with pytest.raises(graphopt.GraphoptError, match=words):
        graphopt.load(external_digits)
    assert graphopt.inspect(external_digits).external_bytes > 0
    graphopt.inline(external_digits, ignore_fingerprint=True)
