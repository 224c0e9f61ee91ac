"""Made-up samples suit a model's inputs, and what the model shows of them."""

import numpy as np
import pytest

import graphopt
from graphopt.errors import OptionError
from graphopt.frontends.onnx.model import OnnxModel
from graphopt.mnn.interface import Port
from graphopt.runtime.preprocessing import Preprocessing
from graphopt.runtime.runnable import Runnable
from graphopt.runtime.synthetic import NoSamplesError, SyntheticSamples, make_samples
from graphopt.runtime.synthetic.pictures import picture
from graphopt.runtime.synthetic.roles import Role, roles_of
from tests.frontends.onnx.models import ints, parsed

NO_SCALE = Preprocessing()


def samples_of(model, folder, preprocessing=NO_SCALE, **shapes):
    graphopt.convert(model, folder / "m.mnn")
    return make_samples(Runnable.of(folder / "m.mnn"), preprocessing, shapes)


def normal(*shape, scale=1.0):
    return (np.random.default_rng(shape).standard_normal(shape) * scale).astype("float32")


@pytest.mark.parametrize(
    ("port", "role"),
    [
        (Port("x", (-1, 3, -1, -1), "float32"), Role.PICTURE),
        (Port("x", (1, 64, 64, 4), "uint8", "NHWC"), Role.PICTURE),
        (Port("x", (3, 64, 64), "float32"), Role.PICTURE),
        (Port("x", (1, 28, 28), "float32"), Role.FEATURES),
        (Port("x", (1, 3, 1, 1), "float32"), Role.SETTINGS),
        (Port("points", (1, 146, 2), "float32"), Role.FEATURES),
        (Port("input_features", (1, 80, 3000), "float32"), Role.SPECTROGRAM),
        (Port("input_values", (-1, -1), "float32"), Role.WAVEFORM),
        (Port("past_key_values.0.key", (-1, 3, -1, 64), "float32"), Role.STATE),
        (Port("encoder_hidden_states", (-1, -1, 384), "float32"), Role.FEATURES),
        (Port("attentionMask", (1, -1), "int32"), Role.MASK),
        (Port("token_type_ids", (1, -1), "int32", table_rows=2), Role.TOKEN_TYPES),
        (Port("position_ids", (1, -1), "int32", table_rows=512), Role.POSITIONS),
        (Port("input_lengths", (-1,), "int32"), Role.LENGTH),
        (Port("sr", None, "int32"), Role.SAMPLE_RATE),
    ],
)
def test_roles(port, role):
    assert roles_of([port, Port("ids", (1, 8), "int32", table_rows=100)])[port.name] == role


@pytest.mark.parametrize(
    ("port", "low", "high"),
    [
        (Port("x", (2, 16, 24, 4), "uint8", "NHWC"), 0, 255),
        (Port("x", (1, 1, 16, 64), "int8"), -128, 127),
        (Port("audio", (1, 4000), "float32"), -1, 1),
        (Port("mel", (1, 50, 80), "float32"), -1.5, 1.6),
        (Port("speaker", (8,), "int32", table_rows=5), 0, 4),
    ],
)
def test_samples_fit_and_differ_and_are_the_same_each_time(port, low, high):
    samples = SyntheticSamples([port], roles_of([port]), {}, {}, {})
    arrays = [sample[port.name] for kind in range(3) for sample in samples.of_kind(kind, 4)]
    assert {(array.shape, array.dtype.name) for array in arrays} == {(port.dims, port.dtype)}
    assert low <= np.min(arrays) < np.max(arrays) <= high
    assert len({array.tobytes() for array in arrays}) == 12
    assert np.array_equal([sample[port.name] for sample in samples.of_kind(0, 2)], arrays[:2])


@pytest.mark.parametrize("kind", range(3))
def test_pictures_are_as_smooth_and_as_gray_as_photographs(kind):
    pixels = np.stack([picture(np.random.default_rng(number), kind, number, 96, 96) for number in range(4)])
    assert 0.8 < np.corrcoef(pixels[:, 1:].ravel(), pixels[:, :-1].ravel())[0, 1] < 0.999
    assert 0.6 < np.corrcoef(pixels[..., 0].ravel(), pixels[..., 1].ravel())[0, 1] < 0.999


def convolutions(first_scale, mean=0.0, bias=1.0):
    graph = """(float[N,3,H,W] x) => (y) {
        centered = Sub(x, mean) a = Conv<strides=[4,4], pads=[1,1,1,1]>(centered, w1, b)
        r = Relu(a) y = Conv(r, w2) }"""
    weights = {"w1": normal(8, 3, 4, 4, scale=first_scale), "b": normal(8, scale=bias), "w2": normal(4, 8, 1, 1)}
    return parsed(graph, mean=np.float32(mean), **weights)


@pytest.mark.parametrize(
    ("model", "ranges"),
    [
        (convolutions(0.3), "from 0 to 1 and from -1 to 1"),
        (convolutions(0.015, bias=0), "from 0 to 1 and from -1 to 1"),  # faint, as a transformer's patches are
        (convolutions(0.3, mean=0.5), "from 0 to 1"),
        (convolutions(0.003), "from 0 to 255 and from -114 to 140"),
        (convolutions(0.003, mean=120), "from 0 to 255"),
    ],
)
def test_a_model_shows_the_range_of_its_pixels(model, ranges, tmp_path):
    assert samples_of(model, tmp_path).description == f"made-up pictures of 224x224 {ranges}"


def test_what_the_user_says_settles_it(tmp_path):
    samples = samples_of(convolutions(0.003), tmp_path, Preprocessing.of(0, 255, False), x=(1, 3, 32, 48))
    assert samples.description == "made-up pictures of 48x32 from 0 to 1"
    pixels = np.stack([sample["x"] for sample in samples.of_kind(0, 4)])
    assert pixels.shape == (4, 1, 3, 32, 48) and 0 <= pixels.min() < 0.9 < pixels.max() <= 1
    with pytest.raises(OptionError, match="has 4 numbers"):
        make_samples(Runnable.of(tmp_path / "m.mnn"), Preprocessing.of([1, 2, 3, 4], 1, False), {})


FIRST, LAST, FREQUENT = 301, 207, 155


def encoder():
    """As training leaves one: rare tokens share a direction, and the first token is like the first position."""
    table, positions = normal(400, 128) + 1, normal(128, 128, scale=0.5)
    table[FREQUENT] -= 2
    table[FIRST] = 1 + 2 * positions[0]
    table[LAST, 3] = 60
    graph = """(int64[1,L] input_ids, int64[1,L] attention_mask) => (y) {
        words = Gather(table, input_ids) shape = Shape<start=1>(input_ids) places = Slice(positions, zero, shape)
        x = Add(words, places) mask = Cast<to=1>(attention_mask) column = Unsqueeze(mask, two) kept = Mul(x, column)
        context = ReduceMean(kept, one) mixed = Add(x, context) y = MatMul(mixed, w) }"""
    return parsed(graph, table=table, positions=positions, zero=ints(0), one=ints(1), two=ints(2), w=normal(128, 16))


def test_text_has_the_tokens_that_the_weights_single_out(tmp_path):
    samples = samples_of(encoder(), tmp_path).of_kind(0, 64)
    texts = [sample["input_ids"][0] for sample in samples]
    assert {(text[0], text[-1]) for text in texts} == {(FIRST, LAST)}
    counts = np.bincount(np.concatenate([text[1:-1] for text in texts]), minlength=400)
    assert len(counts) == 400 and counts[FREQUENT] > 5 * counts.mean() and counts[FIRST] == counts[LAST] == 0
    assert len({len(text) for text in texts}) == 2
    assert all(np.array_equal(sample["attention_mask"], np.ones_like(sample["input_ids"])) for sample in samples)


@pytest.mark.parametrize(
    "body",
    [
        "kept = Slice(ids, zero, one, one) x = Gather(table, kept) y = MatMul(x, w)",
        "x = Gather(table, ids) high = Greater(ids, hundred) at = Squeeze(high, zero) "
        "kept = Compress<axis=1>(x, at) y = MatMul(kept, w)",
    ],
    ids=["only one token is embedded", "sizes depend on the tokens"],
)
def test_a_model_that_hides_its_vocabulary_still_gets_ids(body):
    weights = {"table": normal(400, 8), "w": normal(8, 4), "zero": ints(0), "one": ints(1), "hundred": ints(100)}
    with OnnxModel(parsed(f"(int64[1,L] ids) => (y) {{ {body} }}", **weights)).as_source().reference() as model:
        ids = make_samples(model, NO_SCALE, {}).sample(0, 0)["ids"]
    assert 0 <= ids.min() < ids.max() < 400


def test_the_description_admits_an_input_that_never_varies(tmp_path):
    graph = "(float[1,8] x, int64[1,8] codes) => (y) { c = Cast<to=1>(codes) y = Mul(x, c) }"
    assert samples_of(parsed(graph), tmp_path).description == "made-up noise, and ones for 'codes'"


MEAN = np.tile(np.float32([52000, 41, 2015, 0.02]), 8)
DEVIATION = np.tile(np.float32([20000, 12, 5, 0.01]), 8)


def table_model(is_folded):
    """It takes raw columns. Their scaler is in the graph, or folded into the first layer."""
    first, bias = normal(32, 64, scale=0.15), normal(64, scale=0.1)
    mean, deviation = MEAN, DEVIATION
    if is_folded:
        first = first / DEVIATION[:, None]
        mean, deviation, bias = 0 * MEAN, 1 + 0 * MEAN, bias - MEAN @ first
    graph = """(float[1,32] x) => (y) {
        c = Sub(x, mean) z = Div(c, deviation) a = Gemm(z, first, bias) r = Relu(a) y = MatMul(r, second) }"""
    return parsed(graph, mean=mean, deviation=deviation, first=first, bias=bias, second=normal(64, 32, scale=0.2))


@pytest.mark.parametrize("is_folded", [False, True])
def test_a_model_of_raw_columns_is_right_on_real_rows(is_folded, tmp_path):
    rows = np.concatenate([each["x"] for each in samples_of(table_model(is_folded), tmp_path).of_kind(0, 64)])
    standard = (rows - MEAN) / DEVIATION
    assert np.abs(standard.mean(0)).max() < 1.5 and 0.5 < standard.std(0).min() < standard.std(0).max() < 2
    real = list((normal(16, 1, 32) * DEVIATION + MEAN).astype("float32"))
    graphopt.quantize(tmp_path / "m.mnn", tmp_path / "q.mnn", bits=4)
    assert graphopt.verify(tmp_path / "m.mnn", tmp_path / "q.mnn", graphopt.Verify(inputs=real, tolerance=0.25)).ok


def test_a_range_that_the_model_hides_is_called_unknown(tmp_path):
    samples = samples_of(parsed("(float[1,32] x) => (y) { t = Tanh(x) y = MatMul(t, w) }", w=normal(32, 8)), tmp_path)
    assert samples.description == "made-up noise of unknown range" and not samples.is_range_known


def test_half_of_the_pairs_of_pictures_are_nearly_the_same():
    ports = [Port(name, (1, 3, 32, 32), "uint8") for name in ("left", "right")]
    pairs = SyntheticSamples(ports, roles_of(ports), {}, {}, {}).of_kind(1, 4)
    assert [np.array_equal(np.roll(pair["left"], 1, 3), pair["right"]) for pair in pairs] == [True, True, False, False]


def test_a_cache_and_its_mask_agree(tmp_path):
    graph = """(float[1,S] x, float[1,P] past, float[1,T] mask) => (y) {
        all = Concat<axis=1>(past, x) t = Transpose(mask) y = MatMul(all, t) }"""
    first, second = samples_of(parsed(graph), tmp_path).of_kind(0, 2)
    assert first["mask"].size == first["past"].size + first["x"].size
    assert not first["past"].any() and second["past"].all()


def test_values_are_moved_to_where_the_outputs_are_finite(tmp_path):
    samples = samples_of(parsed("(float[1,32] x) => (y) { l = Log(x) y = Sqrt(l) }"), tmp_path)
    assert samples.description == "made-up noise from 1 to 2"
    assert min(sample["x"].min() for kind in range(3) for sample in samples.of_kind(kind, 4)) > 1


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[1,8] x) => (y) { a = Abs(x) n = Neg(a) y = Sqrt(n) }", "gives NaN or infinity; pass .*calibration"),
        ("(int64[1,8] codes) => (y) { y = Cast<to=1>(codes) }", "does not show what values 'codes' may hold"),
    ],
)
def test_a_model_that_nothing_suits_says_what_to_pass(graph, message, tmp_path):
    with pytest.raises(NoSamplesError, match=message):
        samples_of(parsed(graph), tmp_path)


@pytest.mark.parametrize(
    ("model", "settings", "values"),
    [
        (encoder(), {}, "token ids"),
        (convolutions(0.3), {"mean": 0, "std": 1}, "pictures of 224x224 from 0 to 255"),
    ],
)
def test_a_lossy_result_is_verified_on_them(model, settings, values, tmp_path):
    verify = graphopt.Verify(**settings)
    report = graphopt.convert(model, tmp_path / "m.mnn", bits=8, plain=True, verify=verify).verification
    assert report.ok and (report.samples, report.made_up_inputs) == (8, values)


def test_an_onnx_model_gets_the_same_text(tmp_path):
    ours = samples_of(encoder(), tmp_path).sample(2, 0)
    with OnnxModel(encoder()).as_source().reference() as original:
        assert np.array_equal(make_samples(original, NO_SCALE, {}).sample(2, 0)["input_ids"], ours["input_ids"])


@pytest.mark.parametrize(
    ("kind", "nodes", "value"),
    [
        ("bool", "added = Where(mask, low, zero)", 0),
        ("bool", "added = Where(mask, zero, low)", 1),
        ("float", "added = Mul(mask, low)", 0),
        ("float", "hidden = Sub(one, mask) added = Mul(hidden, low)", 1),
    ],
)
def test_a_mask_hides_nothing_whichever_way_it_is_meant(kind, nodes, value, tmp_path):
    graph = f"(float[1,n] x, {kind}[1,n] mask) => (y) {{ {nodes} s = Add(x, added) y = Softmax(s) }}"
    model = parsed(graph, low=np.float32(-1e9), zero=np.float32(0), one=np.float32(1))
    assert (samples_of(model, tmp_path).shortest()["mask"] == value).all()
