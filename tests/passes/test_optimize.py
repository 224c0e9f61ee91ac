import json
import shutil

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import MNN_DATA_FORMAT as Layout
from graphopt.mnn.tables import OpType
from tests.support.devices import avoidable
from tests.support.llm import greedy_answer
from tests.support.mnn import relative_error, stored_net
from tests.support.nets import Builder, half_weights, packed_weights, two_convolutions, write
from tests.support.optimizing import optimized
from tests.support.places import FIXTURES, ROOT, SHARED, fixture_models, needs_shared, real_models, weights_of
from tests.support.samples import sample_for


def other_size(path):
    """A second sample, if the model takes one."""
    sample = sample_for(path)
    if "silero" in path.name:
        return sample_for(path, input=[2, 576], state=[2, 2, 128])
    ((name, array),) = sample.items()
    if path.stem in ("transformer", "digits"):
        return sample_for(path, **{name: [3, 11] if array.ndim == 2 else [3, *array.shape[1:]]})
    if path.stem.startswith(("ppocr", "ultraface")):
        return sample_for(path, **{name: [1, 3, 96, 160]})
    return None


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("path", fixture_models() + real_models(runnable=True))
def test_real_models_keep_their_outputs(path, static, run, tmp_path):
    model = graphopt.load(path)
    report = model.optimize(static=static)
    assert report.ops_after < report.ops_before
    assert model.optimize(static=static).changes == {}
    model.save(tmp_path / path.name)
    assert avoidable(tmp_path / path.name) == []
    for sample in filter(None, [sample_for(path), None if static else other_size(path)]):
        before, after = run(path, sample), run(tmp_path / path.name, sample)
        assert all(relative_error(before[name], after[name]) < 1e-3 for name in before)


@needs_shared
def test_a_real_llm_gives_the_same_answer(tmp_path):
    original = shutil.copytree(SHARED / "data" / "smollm2", tmp_path / "original", copy_function=shutil.copyfile)
    original.chmod(0o755)
    (tmp_path / "new").mkdir()
    model = graphopt.load(original / "llm.mnn")
    assert model.optimize().ops_after < 600
    model.save(tmp_path / "new" / "llm.mnn")
    assert greedy_answer(tmp_path / "new") == greedy_answer(original)


def random_graph(seed):
    """Ops drawn at random, each on any earlier tensor. Returns the builder and the outputs."""
    b = Builder(seed)
    pick = lambda options: options[b.random.integers(len(options))]  # noqa: E731
    start = pick([Layout.NCHW, Layout.NC4HW4])
    pool = [(b.input(2, 6, 6, 6, layout=start), start, 6)]  # tensor, layout, channels

    def in_layout(x, source, dest):
        return x if source == dest else b.convert(x, source, dest)

    for _ in range(b.random.integers(4, 16)):
        x, layout, channels = pool[-1] if b.random.random() < 0.75 else pick(pool)
        step = pick(
            ["conv", "conv", "affine", "affine", "affine", "activation", "join", "convert", "detour", "pad", "scale"]
        )
        if step in ("conv", "pad"):
            if step == "pad":
                x, layout = in_layout(x, layout, Layout.NCHW), Layout.NCHW
                x = b.op(OpType.Padding, [x, b.const([0, 0, 0, 0, *pick([(1, 1, 1, 1), (2, 0, 0, 2)])])])
            kernel = 3 if step == "pad" else pick([1, 3])
            kind = pick([OpType.Convolution, OpType.ConvolutionDepthwise] + [OpType.Deconvolution] * (step == "conv"))
            outputs, pad = (
                channels if "Depthwise" in kind.name else pick([3, 6, 8]),
                0 if step == "pad" else kernel // 2,
            )
            options = {
                "encode": pick([None, None, packed_weights, half_weights]) if kernel == 3 else None,
                "relu": pick([True, False, False]),
            }
            x = b.conv(
                in_layout(x, layout, Layout.NC4HW4), channels, outputs, kernel, kind, padX=pad, padY=pad, **options
            )
            layout, channels = Layout.NC4HW4, outputs
        elif step == "affine":
            shape = pick([(), (1,), (channels,) if layout == Layout.NHWC else (channels, 1, 1)])
            value = b.const(
                pick([1, -1]) * (0.5 + b.random.random(shape)),
                layout=Layout.NHWC if layout == Layout.NHWC else Layout.NCHW,
            )
            name = pick(["ADD", "SUB", "MUL", "REALDIV"])
            x = b.binary(
                name,
                *((x, value) if name == "REALDIV" or pick([0, 1]) else (value, x)),
                activationType=pick([0, 0, 0, 1]),
            )
        elif step == "scale":
            x, layout = b.scale(in_layout(x, layout, Layout.NC4HW4), channels), Layout.NC4HW4
        elif step == "activation":
            x = pick(
                [
                    lambda x: b.op(OpType.ReLU, [x], t.Relu(slope=pick([0, 0, 0.1]))),
                    lambda x: b.op(OpType.ReLU6, [x], t.Relu6(maxValue=pick([6, 1]))),
                    lambda x: b.binary("MUL", x, b.unary("SIGMOID", x)),
                    lambda x: b.unary("TANH", x),
                ]
            )(x)
        elif step == "join":
            y, other_layout, other_channels = pick(pool)
            y = in_layout(y, other_layout, layout)
            if other_channels == channels and pick([0, 1, 1]):
                x = b.binary(pick(["ADD", "MUL", "MAXIMUM"]), x, y)
            else:
                x, channels = (
                    b.op(OpType.Concat, [x, y], t.Axis(axis=3 if layout == Layout.NHWC else 1)),
                    channels + other_channels,
                )
        elif step == "convert":
            x, layout = b.convert(x, layout, dest := pick([Layout.NCHW, Layout.NHWC, Layout.NC4HW4])), dest
        else:
            flat = b.unary(pick(["ABS", "NEG"]), b.op(OpType.Reshape, [x], t.Reshape(dims=[0, -1])))
            x = b.op(OpType.Reshape, [flat, b.op(OpType.Shape, [x], defaultDimentionFormat=Layout.NCHW)], t.Reshape())
        pool.append((x, layout, channels))
    return b, list(dict.fromkeys([pool[-1][0], pick(pool[1:])[0]]))


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 300, 50)], ids=str)
def test_random_graphs(seeds, run, tmp_path):
    fired = set()
    for seed in seeds:
        b, outputs = random_graph(seed)
        try:
            report, _ = optimized(b, run, tmp_path, *outputs, samples=[{"x": b.normal(1, 6, 4, 7)}], tolerance=1e-3)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        fired |= report.changes.keys()
    assert len(fired) >= 10


def test_implied_outputs_stay_what_they_were(tmp_path):
    b = Builder()
    x = b.plain_input(3)
    b.unary("ABS", x, name="first"), b.op(OpType.Identity, [b.unary("ABS", x)], name="second")
    net = b.net()
    net.outputName = None
    model = graphopt.load(write(net, tmp_path / "m.mnn"))
    assert model.optimize().changes and model.inspect().outputs == ["first", "second"]


def test_a_graph_that_writes_a_tensor_twice_is_left_alone(tmp_path):
    b = two_convolutions()
    b.op(OpType.ReLU, [2], t.Relu())
    b.last.outputIndexes = [2]
    report = graphopt.load(b.write(tmp_path / "m.mnn")).optimize()
    assert report.changes == {} and "writes a tensor twice" in report.notes[0]


def test_the_command(external_digits, cli, tmp_path):
    out = tmp_path / "out.mnn"
    result = json.loads(
        cli("optimize", external_digits, "-o", out, "--verify", "--input-shape", "image=3,1,8,8", "--json").stdout
    )
    assert result["optimize"]["ops_after"] < 20 and result["verification"]["input_shapes"] == {"image": [3, 1, 8, 8]}
    assert weights_of(out).exists() and graphopt.inspect(out).inputs[0].shape == [3, 1, 8, 8]
    assert (
        "fuse-affine-into-previous-conv" in cli("optimize", external_digits, "-o", out, "--inline", "--verbose").stdout
    )
    assert graphopt.inspect(out).external_bytes == 0


@pytest.mark.parametrize("shape", [[1, 3, 8, 8], [1, 1, 8], [1, 1, 8, 2**40]])
def test_an_input_shape_that_the_model_cannot_take(shape, digits):
    model = graphopt.load(digits)
    with pytest.raises(graphopt.OptionError, match="input_shapes"):
        model.optimize(input_shapes={"image": shape})
    assert model.optimize(input_shapes={"image": np.array([2, 1, 8, 8])}).changes


def test_choosing_passes(digits, cli, tmp_path):
    def changes(*flags):
        return set(
            json.loads(cli("optimize", digits, "-o", tmp_path / "out.mnn", "--json", *flags).stdout)["optimize"][
                "changes"
            ]
        )

    assert changes("--only", "fold-constants,fuse-affine-into-previous-conv") == {
        "fold-constants",
        "fuse-affine-into-previous-conv",
    }
    assert "fuse-affine-into-previous-conv" not in changes("--skip", "fuse-affine-into-previous-conv")
    assert "did you mean fold-constants" in cli("optimize", digits, "-o", digits, "--skip", "fold-constant").stderr
    assert all(name in cli("optimize", "--list-passes").stdout for name in graphopt.list_passes())


@pytest.mark.parametrize("name", graphopt.list_passes())
def test_each_pass_is_right_alone_and_is_documented(name, run, tmp_path):
    assert f"`{name}`" in (ROOT / "docs" / "reference" / "optimize.md").read_text("utf-8")
    path = FIXTURES / "transformer.mnn"
    for options in ({"only": [name]}, {"skip": [name]}):
        model = graphopt.load(path)
        model.optimize(**options)
        model.save(tmp_path / "m.mnn")
        assert (
            relative_error(run(path, sample_for(path))["logits"], run(tmp_path / "m.mnn", sample_for(path))["logits"])
            < 1e-5
        )


def test_the_plugin_in_the_manual(cli, tmp_path):
    code = (ROOT / "docs" / "reference" / "optimize.md").read_text("utf-8").split("```python\n")[-1].partition("```")[0]
    (tmp_path / "plugin.py").write_text(code)
    b = Builder()
    x = b.unary("NEG", b.unary("NEG", b.plain_input(4)))
    b.unary("TANH", b.unary("RECIPROCAL", b.unary("SIGMOID", x)))
    result = cli(
        "optimize",
        b.write(tmp_path / "m.mnn"),
        "-o",
        tmp_path / "out.mnn",
        "--plugin",
        tmp_path / "plugin.py",
        "--verify",
        "--verbose",
    )
    assert "cancel-double-negation" in result.stdout and "divide-for-reciprocal" in result.stdout
    operations = [op.main.opType.name for op in stored_net(tmp_path / "out.mnn").oplists if op.inputs]
    assert operations == ["SIGMOID", "REALDIV", "TANH"]


@pytest.mark.parametrize("types", [(), ("UnaryOp",), ([OpType.UnaryOp],), (lambda graph, op: False,)])
def test_a_rule_needs_op_types(types):
    with pytest.raises(graphopt.OptionError, match="takes op types"):
        graphopt.rule(*types)


def test_a_rule_needs_a_function():
    with pytest.raises(graphopt.OptionError, match="decorates a function, not str"):
        graphopt.rule(OpType.UnaryOp)("my-pass")


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        (lambda graph, op: 1 / 0, "ZeroDivisionError"),
        (lambda graph, op: True, "never stops"),
        (lambda graph, op: graph.set_inputs(op, op.outputIndexes) or True, "cycle"),
    ],
)
def test_a_faulty_pass_is_named(misdeed, words, tmp_path):
    @graphopt.rule(OpType.Convolution)
    def my_pass(graph, op):
        return misdeed(graph, op)

    with pytest.raises(graphopt.PassError, match=f"'my-pass'.*{words}"):
        graphopt.load(two_convolutions().write(tmp_path / "m.mnn")).optimize(extra_passes=[my_pass])


def test_the_networkx_edges_follow_the_edits(tmp_path):
    @graphopt.rule(OpType.Convolution)
    def audit(graph, op):
        expected = {
            (graph.producer(x), reader, at, x) for reader in graph for at, x in enumerate(reader.inputIndexes or ())
        }
        assert set(graph.edges(keys=True, data="index")) == expected
        return False

    for seed in range(20):
        b, outputs = random_graph(seed)
        graphopt.load(b.write(tmp_path / "m.mnn", *outputs)).optimize(extra_passes=[audit])
