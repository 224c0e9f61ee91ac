"""Subgraphs, state and detection, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import graphopt
from graphopt.errors import UnsupportedError
from tests.frontends.tflite.models import Graph, assert_converts, interpreter_of, options, random_inputs, run_litert

i32, f32 = np.int32, np.float32
TANH, RELU = 4, 1


def weights(rng, *shape):
    return (rng.standard_normal(shape) * 0.6).astype(f32)


def branches():
    g = Graph()
    then, otherwise = Graph(g), Graph(g)
    for side, kind in ((then, "ADD"), (otherwise, "MUL")):
        x, y = side.input((2, 3)), side.input((3,))
        side.returns(side.op(kind, [x, y], shape=(2, 3)), y)
    inputs = [g.input((1,), "bool", name="flag"), g.input((2, 3), name="x"), f32([1, 2, 3])]
    table = options("If", thenSubgraphIndex=then.number, elseSubgraphIndex=otherwise.number)
    return g.returns(*g.op("IF", inputs, table, outputs=[g.tensor((2, 3)), g.tensor((3,))]))


def loop():
    """It applies a layer `n` times. The weights come in as a loop variable, as TensorFlow writes them."""
    g, ports = Graph(), [((), "int32"), ((), "int32"), ((2, 3), "float32"), ((3, 3), "float32")]
    condition, body = Graph(g), Graph(g)
    done, limit, *_ = [condition.input(*port) for port in ports]
    condition.returns(condition.op("LESS", [done, limit], dtype="bool"))
    done, limit, x, matrix = [body.input(*port) for port in ports]
    y = body.op("TANH", [body.op("FULLY_CONNECTED", [x, matrix, None], options("FullyConnected"))], shape=(2, 3))
    body.returns(body.op("ADD", [done, i32(1)], dtype="int32"), limit, y, matrix)
    start = [i32(0), g.input((), "int32", name="n"), g.input((2, 3), name="x"), weights(np.random.default_rng(0), 3, 3)]
    table = options("While", condSubgraphIndex=condition.number, bodySubgraphIndex=body.number)
    return g.returns(*g.op("WHILE", start, table, outputs=[g.tensor(*port) for port in ports])[::2])


def keras_loop():
    """As Keras's recurrent layers come when they are not fused. Each step replaces a row, between two slices."""
    g, ports = Graph(), [((), "int32"), ((4, 2, 3), "float32"), ((2, 3), "float32"), ((4, 2, 3), "float32")]
    condition, body = Graph(g), Graph(g)
    time, *_ = [condition.input(*port) for port in ports]
    condition.returns(condition.op("LESS", [time, i32(4)], dtype="bool"))
    time, rows, h, x = [body.input(*port) for port in ports]
    h = body.op("TANH", [body.op("ADD", [h, body.op("GATHER", [x, time], options("Gather"))])], shape=(2, 3))
    following = body.op("ADD", [time, i32(1)], dtype="int32")

    def vector(first, rest):
        parts = [body.op("RESHAPE", [first, [1]], dtype="int32", shape=(1,)), [rest, rest]]
        return body.op("CONCATENATION", parts, options("Concatenation"), dtype="int32", shape=(3,))

    before = body.op("SLICE", [rows, [0, 0, 0], vector(time, -1)])
    after = body.op("SLICE", [rows, vector(following, 0), [-1, -1, -1]])
    parts = [before, body.op("EXPAND_DIMS", [h, i32(0)]), after]
    body.returns(following, body.op("CONCATENATION", parts, options("Concatenation"), shape=(4, 2, 3)), h, x)
    start = [i32(0), np.zeros((4, 2, 3)), np.zeros((2, 3)), g.input((4, 2, 3))]
    table = options("While", condSubgraphIndex=condition.number, bodySubgraphIndex=body.number)
    _, rows, h, _ = g.op("WHILE", start, table, outputs=[g.tensor(*port) for port in ports])
    return g.returns(g.op("FULLY_CONNECTED", [rows, np.ones((2, 3)), None], options("FullyConnected")), h)


def test_a_loop_that_fills_a_list(tmp_path):
    assert_converts(keras_loop(), tmp_path)


@pytest.mark.parametrize("flag", [False, True])
def test_if(flag, tmp_path):
    assert_converts(branches(), tmp_path, random_inputs(branches()) | {"flag": np.array([flag])})


@pytest.mark.parametrize("count", [0, 1, 4])
def test_while(count, tmp_path):
    assert_converts(loop(), tmp_path, random_inputs(loop()) | {"n": np.array(count, i32)})


def test_a_composite_is_written_out(tmp_path):
    g = Graph()
    inner = Graph(g)
    x = inner.input((2, 3))
    inner.returns(inner.op("MUL", [x, inner.op("LOGISTIC", [x])], shape=(2, 3)))
    table = options("StableHLOComposite", name="any.name", decompositionSubgraphIndex=1, compositeAttributes=[0])
    y = g.op("STABLEHLO_COMPOSITE", [g.input((2, 3))], table, shape=(2, 3))
    assert_converts(g.returns(g.op("STABLEHLO_COMPOSITE", [y], table, shape=(2, 3))), tmp_path)


def assert_follows_over_calls(model, folder, state):
    """`state` has the shape of each input that holds state."""
    graphopt.convert(model, path := folder / "model.mnn")
    interpreter, held = interpreter_of(model), {name: np.zeros(shape, f32) for name, shape in state.items()}
    interpreter.allocate_tensors()
    for call in range(3):
        inputs = random_inputs(model, call)
        for port in interpreter.get_input_details():
            interpreter.set_tensor(port["index"], inputs[port["name"]])
        interpreter.invoke()
        actual = graphopt.run(path, inputs | held)
        held = {name: actual.pop(f"{name}_next") for name in held}
        for port, y in zip(interpreter.get_output_details(), actual.values(), strict=True):
            np.testing.assert_allclose(y, interpreter.get_tensor(port["index"]), atol=2e-4, strict=True)


def lstm(*features, steps=5):
    g, rng, batch, cells = Graph(), np.random.default_rng(0), 2, 6
    size = 4 if "projection" in features else cells

    def gates(*shape, count=4):
        return [
            None if "coupled" in features else weights(rng, *shape),
            *(weights(rng, *shape) for _ in range(count - 1)),
        ]

    inputs = [
        g.input((steps, batch, 3) if "time major" in features else (batch, steps, 3), name="x"),
        *gates(cells, 3),
        *gates(cells, size),
        *(gates(cells, count=3) if "peepholes" in features else [None] * 3),
        *gates(cells),
        *([weights(rng, size, cells), weights(rng, size)] if "projection" in features else [None] * 2),
        g.tensor((batch, size), name="h", isVariable=True),
        g.tensor((batch, cells), name="c", isVariable=True),
        *(gates(cells) if "norm" in features else [None] * 4),
    ]
    table = options(
        "UnidirectionalSequenceLSTM",
        fusedActivationFunction=RELU if "relu" in features else TANH,
        cellClip=0.7,
        projClip=0.8,
        timeMajor="time major" in features,
    )
    return g.returns(g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table)), {"h": (batch, size), "c": (batch, cells)}


@pytest.mark.parametrize(
    ("features", "steps"),
    [((), 5), ((), 1), (("time major", "peepholes", "projection", "norm"), 3), (("coupled", "peepholes", "relu"), 4)],
)
def test_lstm(features, steps, tmp_path):
    model, state = lstm(*features, steps=steps)
    assert_follows_over_calls(model, tmp_path, state)


def test_an_lstm_keeps_its_quantized_weights(tmp_path):
    g, rng = Graph(), np.random.default_rng(0)
    matrices = [g.constant(rng.integers(-127, 128, (64, 64)), "int8", scale=0.0005 * (n + 1)) for n in range(8)]
    states = [g.tensor((1, 64), name=name, isVariable=True) for name in "hc"]
    inputs = [g.input((1, 3, 64)), *matrices, *[None] * 3, *weights(rng, 4, 64), None, None, *states]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    model = g.returns(g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table))
    assert graphopt.convert(model, tmp_path / "model.mnn", verify=True).verification.ok
    assert (tmp_path / "model.mnn").stat().st_size < 1.5 * len(model)


def rnn():
    g, rng = Graph(), np.random.default_rng(0)
    state = g.tensor((2, 5), name="h", isVariable=True)
    inputs = [g.input((2, 4, 3)), weights(rng, 5, 3), weights(rng, 5, 5), weights(rng, 5), state]
    y = g.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, options("SequenceRNN", fusedActivationFunction=TANH))
    return g.returns(y)


def test_rnn(tmp_path):
    assert_follows_over_calls(rnn(), tmp_path, {"h": (2, 5)})


def variable(g, name):
    return g.op("VAR_HANDLE", [], options("VarHandle", container="", sharedName=name), dtype="resource")


def streaming(first, kept_from=1):
    """A window over the last inputs, and a variable that never changes."""
    g = Graph()
    start = Graph(g)
    start.op("ASSIGN_VARIABLE", [variable(start, "window"), f32(first)], outputs=[])
    start.op("ASSIGN_VARIABLE", [variable(start, "gain"), f32([1, 2, 3, 400])], outputs=[])
    g.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=start.number), outputs=[])
    window = variable(g, "window")
    parts = [g.op("READ_VARIABLE", [window], shape=(3,)), g.input((1,), name="x")]
    longer = g.op("CONCATENATION", parts, options("Concatenation"))
    g.op("ASSIGN_VARIABLE", [window, g.op("SLICE", [longer, [kept_from], [3]])], outputs=[])
    scaled = g.op("MUL", [longer, g.op("READ_VARIABLE", [variable(g, "gain")], shape=(4,))])
    return g.returns(scaled, g.op("READ_VARIABLE", [window], shape=(3,)))


@pytest.mark.parametrize("first", [[0, 0, 0], [1, -2, 3]])
def test_variables_start_from_zeros_whatever_their_first_values(first, tmp_path):
    assert_follows_over_calls(streaming(first), tmp_path, {"window": (3,)})


def test_verify_carries_the_state_over_calls(tmp_path):
    (tmp_path / "model.tflite").write_bytes(streaming([0, 0, 0]))
    graphopt.convert(streaming([0, 0, 0]), tmp_path / "right.mnn")
    graphopt.convert(streaming([0, 0, 0], kept_from=0), tmp_path / "stuck.mnn")
    assert graphopt.verify(tmp_path / "model.tflite", tmp_path / "right.mnn").ok
    report = graphopt.verify(tmp_path / "model.tflite", tmp_path / "stuck.mnn")
    assert not report.outputs[0].ok  # which is right in the first call


def detector(custom=None, background=1, **changes):
    g, rng = Graph(), np.random.default_rng(0)
    settings = {"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 5}
    settings |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.3, "use_regular_nms": False}
    settings |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    scores = g.op("ROUND", [g.input((1, 60, 3 + background), name="scores")])  # with ties, as quantized scores have
    inputs = [g.input((1, 60, 4), name="boxes"), scores, rng.uniform(0.2, 0.8, (60, 4))]
    custom = flexbuffers.Dumps(settings | changes) if custom is None else custom
    outputs = [g.tensor(name=name) for name in ("corners", "classes", "best", "count")]
    return g.returns(*g.op("TFLite_Detection_PostProcess", inputs, outputs=outputs, custom=custom))


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(("threshold", "background"), [(0.0, 1), (2.0, 0), (9.0, 1)])
def test_detection(regular, threshold, background, tmp_path):
    model = detector(background=background, use_regular_nms=regular, nms_score_threshold=threshold)
    graphopt.convert(model, tmp_path / "model.mnn")
    inputs = random_inputs(model)
    expected, actual = run_litert(model, inputs), graphopt.run(tmp_path / "model.mnn", inputs)
    count = int(expected["count"][0])
    assert (count == 0) == (threshold == 9)
    for name in ("corners", "classes", "best"):
        expected[name][:, count:] = 0  # LiteRT leaves whatever was in memory
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5, strict=True, err_msg=name)


def test_verify_passes_over_the_rows_that_litert_does_not_write(tmp_path):
    assert graphopt.convert(detector(max_detections=50), tmp_path / "model.mnn", verify=True).verification.ok


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_classes_per_detection": 2}, "max_classes_per_detection"),
        ({"max_detections": 2**31}, "max_detections"),
        ({"num_classes": 9}, "do not fit"),
        ({"custom": b""}, "damaged"),
        ({"custom": bytes(flexbuffers.Dumps({"max_detections": 1}))}, "incomplete"),
    ],
)
def test_detection_refuses(changes, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        graphopt.convert(detector(**changes), tmp_path / "model.mnn")


def suppression(version):
    g = Graph()
    inputs = [g.input((30, 4)), g.input((30,)), i32(20), f32(0.2), f32(0.1), *[f32(0)] * (version - 4)]
    outputs = [g.tensor(dtype=dtype) for dtype in ("int32", *["float32"] * (version - 4), "int32")]
    return g.returns(*g.op(f"NON_MAX_SUPPRESSION_V{version}", inputs, outputs=outputs))


@pytest.mark.parametrize("version", [4, 5])
def test_non_max_suppression(version, tmp_path):
    assert_converts(suppression(version), tmp_path)
