import struct

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

import graphopt
from graphopt import OptionError, UnsupportedError
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from tests.support.mnn import mnnconvert, relative_error
from tests.support.nets import Builder, floats, packed_weights
from tests.weights.helpers import as_row, npz

INPUTS, WIDTH, HIDDEN, OUTPUTS, STEPS = 5, 7, 6, 3, 4  # no multiples of 4, so everything is padded


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


ACTIVATIONS = [lambda x: x, lambda x: np.maximum(x, 0), np.tanh, sigmoid, softmax, lambda x: np.log(softmax(x))]


def run_text(path, frames):
    """A reader of the text that knows only the format's description."""
    numbers = iter(struct.unpack("<f", struct.pack("<i", int(line)))[0] for line in path.read_text().splitlines())

    def take(count):
        return np.array([next(numbers) for _ in range(count)])

    def vector(size):
        padded = take((size + 3) // 4 * 4)
        assert not padded[size:].any()
        return padded[:size]

    def matrix(rows, columns):
        return np.array([vector(columns) for _ in range(rows)])

    network = take(10).astype(int)
    assert network[2] == len(frames[0]) and not network[5:].any()
    for kind, _, inputs, outputs, *rest in [take(10).astype(int) for _ in range(network[4])]:
        if kind == 1:
            weight, bias = matrix(outputs, inputs), vector(outputs)
            assert rest[0] == 1
            frames = [ACTIVATIONS[rest[1]](weight @ frame + bias) for frame in frames]
            continue
        assert kind == 2
        wz, wr, wn = (matrix(outputs, inputs) for _ in range(3))
        uz, ur, un = (matrix(outputs, outputs) for _ in range(3))
        bz, br, bn, cz, cr, cn = (vector(outputs) for _ in range(6))
        states = [np.zeros(outputs)]
        for x in frames:
            h = states[-1]
            z, r = sigmoid(wz @ x + bz + uz @ h + cz), sigmoid(wr @ x + br + ur @ h + cr)
            states.append((1 - z) * ACTIVATIONS[rest[0]](wn @ x + bn + r * (un @ h + cn)) + z * h)
        frames = states[1:]
    assert next(numbers, None) is None and network[3] == len(frames[0])
    return np.array(frames)


def state_dict():
    shapes = {"front.weight": (WIDTH, INPUTS), "front.bias": (WIDTH,)}
    shapes |= {"gru.weight_ih_l0": (3 * HIDDEN, WIDTH), "gru.weight_hh_l0": (3 * HIDDEN, HIDDEN)}
    shapes |= {"gru.bias_ih_l0": (3 * HIDDEN,), "gru.bias_hh_l0": (3 * HIDDEN,)}
    shapes |= {"back.weight": (OUTPUTS, HIDDEN), "back.bias": (OUTPUTS,)}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, "float32") / 2 for name, shape in shapes.items()}


def convert_spotter(folder, *flags, **gru):
    """The network of `state_dict` as PyTorch exports it, converted by MNN's own converter."""
    state = state_dict()

    def gates(name):
        reset, update, new = np.split(state[f"gru.{name}_l0"], 3)
        return np.concatenate([update, reset, new])[None]

    arrays = {
        "A": state["front.weight"].T,
        "a": state["front.bias"],
        "C": state["back.weight"].T,
        "c": state["back.bias"],
    }
    arrays |= {"W": gates("weight_ih"), "R": gates("weight_hh"), "B": np.hstack([gates("bias_ih"), gates("bias_hh")])}
    nodes = [
        helper.make_node("MatMul", ["x", "A"], ["xa"]),
        helper.make_node("Add", ["xa", "a"], ["front"]),
        helper.make_node("Relu", ["front"], ["active"]),
        helper.make_node(
            "GRU", ["active", "W", "R", "B"], ["gru"], hidden_size=HIDDEN, **{"linear_before_reset": 1} | gru
        ),
        helper.make_node("Squeeze", ["gru"], ["states"], axes=[1]),
        helper.make_node("MatMul", ["states", "C"], ["sc"]),
        helper.make_node("Add", ["sc", "c"], ["back"]),
        helper.make_node("Softmax", ["back"], ["y"], axis=2),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [STEPS, 1, size]) for name, size in (("x", INPUTS), ("y", OUTPUTS)))
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(v, k) for k, v in arrays.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), folder / "m.onnx")
    mnnconvert(folder / "m.onnx", "--MNNModel", folder / "m.mnn", *flags)
    return folder / "m.mnn"


@pytest.fixture(scope="module")
def spotter(tmp_path_factory):
    return convert_spotter(tmp_path_factory.mktemp("spotter"), "--useOriginRNNImpl")


def test_a_pass_over_the_text_equals_the_runtime(spotter, run, tmp_path):
    report = graphopt.export_weights(spotter, text := tmp_path / "net.txt")
    x = np.random.default_rng(1).standard_normal((STEPS, 1, INPUTS), "float32")
    assert relative_error(run(spotter, {"x": x})["y"][:, 0], run_text(text, x[:, 0])) < 1e-4
    assert report.notes == []


def test_pytorch_tensors_give_the_same_text(spotter, tmp_path, cli):
    graphopt.export_weights(spotter, expected := tmp_path / "expected.txt")
    activations = {"front": "relu", "back": "softmax"}
    graphopt.export_weights(npz(tmp_path / "s.npz", state_dict()), tmp_path / "a.txt", activations=activations)
    assert (tmp_path / "a.txt").read_bytes() == expected.read_bytes()

    # The safetensors library forgets the order of the layers.
    save_file(state_dict(), source := tmp_path / "s.safetensors")
    command = [
        "weights",
        "export",
        source,
        "-o",
        tmp_path / "b.txt",
        "--activation=front=ReLU",
        "--activation=b*=softmax",
    ]
    assert "'back' gives 3 values and 'front' takes 5; name the layers in order" in cli(*command).stderr
    assert cli(*command, "--layers=front", "--layers=gru", "--layers=back").exit_code == 0
    assert (tmp_path / "b.txt").read_bytes() == expected.read_bytes()


def test_a_gru_is_chosen_by_the_name_of_its_op(spotter, tmp_path):
    (gru,) = (op for op in graphopt.load(spotter).net.oplists if op.type == OpType.RNNSequenceGRU)
    graphopt.export_weights(spotter, tmp_path / "a.txt", layers=gru.name)
    graphopt.export_weights(npz(tmp_path / "s.npz", state_dict()), tmp_path / "b.txt", layers="gru")
    assert (tmp_path / "a.txt").read_bytes() == (tmp_path / "b.txt").read_bytes()


def test_a_first_state_must_be_zero(spotter, tmp_path):
    model, b = graphopt.load(spotter), Builder()
    b.names = model.net.tensorName
    (gru,) = (op for op in model.net.oplists if op.type == OpType.RNNSequenceGRU)
    gru.inputIndexes.append(b.op(OpType.BroadcastTo, [b.const([0.0], name="h0"), b.const([1, 1, HIDDEN])]))
    model.net.oplists[:0] = b.ops
    model.save(path := tmp_path / "m.mnn")
    graphopt.export_weights(spotter, tmp_path / "a.txt")
    graphopt.export_weights(path, tmp_path / "b.txt")
    assert (tmp_path / "a.txt").read_bytes() == (tmp_path / "b.txt").read_bytes()
    model.weights["h0"] = [1]
    model.save(path)
    with pytest.raises(UnsupportedError, match="a stored state that is not zero"):
        graphopt.export_weights(path, tmp_path / "b.txt")


def test_grus_that_the_text_cannot_hold(tmp_path):
    with pytest.raises(UnsupportedError, match="--useOriginRNNImpl"):
        graphopt.export_weights(convert_spotter(tmp_path), tmp_path / "net.txt")
    with pytest.raises(UnsupportedError, match="reset gate before"):
        graphopt.export_weights(
            convert_spotter(tmp_path, "--useOriginRNNImpl", linear_before_reset=0), tmp_path / "net.txt"
        )


FOLLOWERS = {
    "none": lambda b, x: x,
    "relu": lambda b, x: b.op(OpType.ReLU, [x], t.Relu()),
    "tanh": lambda b, x: b.op(OpType.TanH, [x]),
    "sigmoid": lambda b, x: b.unary("SIGMOID", x),
    "log-softmax": lambda b, x: b.unary("LOG", b.op(OpType.Softmax, [x], t.Axis(axis=1))),
}


@pytest.mark.parametrize("follower", FOLLOWERS)
def test_dense_layers_and_their_activations(follower, run, tmp_path):
    b = Builder()
    x = b.conv(b.input(1, INPUTS, 1, 1), INPUTS, WIDTH, kernel=1, encode=packed_weights, relu=True)
    x = FOLLOWERS[follower](b, b.conv(x, WIDTH, HIDDEN, kernel=1))
    dense = t.InnerProduct(
        outputCount=OUTPUTS, weight=floats(b.normal(OUTPUTS, HIDDEN)), bias=floats(b.normal(OUTPUTS))
    )
    b.op(OpType.InnerProduct, [as_row(b, x)], dense, name="y")
    graphopt.export_weights(path := b.write(tmp_path / "m.mnn"), text := tmp_path / "net.txt")
    assert relative_error(run(path, b.sample)["y"].ravel(), run_text(text, [b.sample["x"].ravel()])[0]) < 1e-4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.conv(x, 4, 4, name="odd"), r"'odd': its weights, \[4, 4, 3, 3\], are not a matrix"),
        (lambda b, x: b.conv(x, 4, 4, 1, name="odd", group=2), "'odd': it is grouped"),
        (lambda b, x: b.conv(x, 4, 4, 1, name="odd", strideX=2), "'odd': it has a stride"),
        (lambda b, x: b.conv(x, 4, 4, 1, name="odd", relu6=True), "'odd': .* ReLU6"),
        (lambda b, x: b.op(OpType.Softmax, [x], t.Axis(axis=-1), name="wide"), "'a' feeds Softmax op 'wide'"),
        (lambda b, x: b.layer_norm(x, 4), "'layernorm2.weight': it is not part of a dense layer or a GRU"),
        (lambda b, x: b.op(OpType.ReLU, [x], t.Relu(slope=0.1), name="leaky"), "'a' feeds ReLU op 'leaky', not 'b'"),
    ],
)
def test_a_layer_that_the_text_cannot_hold_is_an_error(build, message, tmp_path):
    b = Builder()
    b.conv(build(b, b.conv(b.input(1, 4, 5, 5), 4, 4, 1, name="a")), 4, 4, 1, name="b")
    with pytest.raises(UnsupportedError, match=message):
        graphopt.export_weights(path := b.write(tmp_path / "m.mnn"), tmp_path / "net.txt")
    assert not (tmp_path / "net.txt").exists()
    assert "which follows 'a'" in graphopt.export_weights(path, tmp_path / "net.txt", layers="a").notes[0]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lstm.weight_ih_l0": (8, 3), "lstm.weight_hh_l0": (8, 2)}, "'lstm': its shapes, .* are not a GRU's"),
        ({"gru.weight_ih_l0_reverse": (6, 3)}, "'gru': it is bidirectional"),
        ({"gru.weight_ih_l0": (6, 3)}, "'gru': it has only weight_ih"),
        ({"fc.weight": (6, 3), "fc.bias": (3,)}, "6 outputs, but a bias of 3"),
        ({"norm.weight": (6,)}, "not a matrix"),
        ({"norm.running_mean": (6,)}, "not named like"),
    ],
)
def test_pytorch_tensors_that_the_text_cannot_hold(shapes, message, tmp_path):
    source = npz(tmp_path / "s.npz", {name: np.ones(shape) for name, shape in shapes.items()})
    with pytest.raises(UnsupportedError, match=message):
        graphopt.export_weights(source, tmp_path / "net.txt")


def test_activations_that_are_unknown_or_unsaid(tmp_path):
    source = npz(tmp_path / "s.npz", {"fc.weight": np.eye(2)})
    text = tmp_path / "net.txt"
    assert "'fc' got no activation" in graphopt.export_weights(source, text).notes[0]
    assert run_text(text, [np.array([-1, 2])]).tolist() == [[-1, 2]]
    for activations, message in (({"fc": "gelu"}, "not 'gelu'"), ({"cf": "relu"}, "matches none")):
        with pytest.raises(OptionError, match=message):
            graphopt.export_weights(source, text, activations=activations)
