"""The oldest release that a file needs, and --min-runtime."""

import json
import re

import numpy as np
import pytest

import graphopt
from graphopt.compat import devices, releases
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from graphopt.passes.legalize.variants import REWRITES
from tests.devices.forms import FORMS
from tests.support.devices import launcher
from tests.support.nets import Builder, packed_weights, two_convolutions
from tests.support.places import ROOT


def padded_pool(b):
    pool = t.Pool(kernelX=3, kernelY=3, strideX=2, strideY=2, pads=[1, 1, 1, 1], ceilModel=False)
    b.op(OpType.Pooling, [b.input(1, 8, 12, 12)], pool)


def integers(inputs, kernel, groups=None, **options):
    def encode(weights):
        return packed_weights(weights, groups=groups, **options)

    return lambda b: b.conv(b.input(1, inputs, 5, 5), inputs, 8, kernel, encode=encode)


# What builds it, the release that it needs, and whether `optimize` can legalize it.
NEWER = {
    "silu": (lambda b: b.unary("SILU", b.plain_input(2, 8)), "3.0.1", True),
    "deconvolution": (lambda b: b.conv(b.input(1, 8, 5, 5), 8, 8, kind=OpType.Deconvolution), "3.1.0", True),
    "odd channels": (integers(3, 3), "3.1.0", False),
    "blocks": (integers(64, 3, groups=16), "3.2.0", False),
    "half scales": (integers(32, 1, half_scales=True), "3.6.0", False),
    "pool": (padded_pool, "3.6.1", True),
}


def built(case, tmp_path):
    NEWER[case][0](b := Builder())
    return b.write(tmp_path / "m.mnn")


def is_right_on(release, reference, path):
    settings = graphopt.Verify(python=launcher(f"mnn-{release}"), low_memory=True)
    try:
        return graphopt.verify(reference, path, settings).ok
    except graphopt.RunError as error:
        assert "could not run" in str(error) or "could not load" in str(error)
        return False


@pytest.mark.parametrize("case", NEWER)
def test_every_report_names_the_release_and_the_op(case, cli, tmp_path):
    path, release = built(case, tmp_path), NEWER[case][1]
    for command in (["check", path], ["externalize", path], ["inspect", path]):
        result = cli(*command, "--json")
        report = json.loads(result.stdout)
        assert (result.exit_code, report["min_runtime"]) == (0, release)
        assert re.search(r" op '\w+'", report["min_runtime_reason"])
        assert f"Needs MNN {release} or later, for " in cli(*command).stdout
    refused = cli("check", path, "--min-runtime", "3.0.0")
    assert refused.exit_code == 1 and f"error: MNN {release} is needed" in refused.stdout
    assert cli("check", path, "--min-runtime", release).exit_code == 0


@pytest.mark.parametrize("case", NEWER)
def test_the_table_agrees_with_the_releases(case, tmp_path):
    path = built(case, tmp_path)
    for release in ("3.0.0", "3.5.0"):
        assert is_right_on(release, path, path) == (release >= NEWER[case][1])


@pytest.mark.parametrize("case", [case for case in NEWER if NEWER[case][2]])
def test_optimize_legalizes_what_it_can(case, cli, tmp_path):
    path, out = built(case, tmp_path), tmp_path / "out.mnn"
    assert "Runs on MNN 3.0.0 or later" in cli("optimize", path, "-o", out, "--min-runtime", "3.0", "--verify").stdout
    assert is_right_on("3.0.0", path, out)


@pytest.mark.parametrize("case", [case for case in NEWER if not NEWER[case][2]])
def test_optimize_refuses_the_rest_and_quantize_encodes_them_anew(case, cli, tmp_path):
    path, out = built(case, tmp_path), tmp_path / "out.mnn"
    result = cli("optimize", path, "-o", out, "--min-runtime", "3.0.0")
    assert result.exit_code == 2 and "Convolution op 'convolution1'" in result.stderr and not out.exists()
    assert (
        cli("quantize", path, "-o", out, "--bits", 8, "--block", 32, "--plain", "--min-runtime", "3.0.0").exit_code == 0
    )
    assert is_right_on("3.0.0", path, out)


def test_without_a_minimum_version_the_result_runs_on_3_5(tmp_path):
    model = graphopt.load(built("pool", tmp_path))
    model.optimize()
    assert model.save(tmp_path / "out.mnn").min_runtime == "3.0.0"
    assert graphopt.convert(FORMS["silu"][0], tmp_path / "out.mnn").min_runtime == "3.0.1"


def test_a_minimum_version_holds_for_later_steps():
    model = graphopt.from_onnx(FORMS["silu"][0], min_runtime="3.0.0")
    assert "fuse-gated-activations" not in model.optimize().changes


def test_an_option_or_a_node_that_needs_more_is_named(cli, tmp_path):
    path, out = two_convolutions().write(tmp_path / "two.mnn"), tmp_path / "out.mnn"
    flags = "-o", out, "--bits", 8, "--plain", "--min-runtime"
    assert "--fp16-scales needs MNN 3.6.0" in cli("quantize", path, *flags, "3.5.0", "--fp16-scales").stderr
    assert "UnaryOp op 'unaryop1', needs MNN 3.0.1" in cli("quantize", built("silu", tmp_path), *flags, "3").stderr
    assert "supports MNN from 3.0.0" in cli("quantize", path, *flags, "2.9.6").stderr
    assert "such as 3.5.0" in cli("quantize", path, *flags, "latest").stderr
    assert not out.exists()


def test_an_op_from_after_the_newest_release(tmp_path):
    b = Builder()
    b.op(OpType(9999), [b.plain_input(1)])
    assert graphopt.inspect(b.write(tmp_path / "m.mnn")).min_runtime == ">3.6.1"


def row(*cells):
    return "| " + " | ".join(cell[:1].upper() + cell[1:] if cell[:3] != "x86" else cell for cell in cells) + " |"


def instead(bug):
    return (bug.instead or "") + (" (also by `optimize`)" if bug.is_legalized else "")


MANUAL_TABLES = [
    [row(str(bug.first), bug.what, bug.effect, instead(bug)) for bug in releases.FIXED_BUGS],
    [row(bug.what, bug.where, bug.effect, instead(bug)) for bug in devices.OPEN_BUGS if bug.instead],
    [row(bug.what, bug.where, bug.effect) for bug in devices.OPEN_BUGS if not bug.instead],
]


@pytest.mark.parametrize("rows", MANUAL_TABLES)
def test_the_manual_prints_the_table(rows):
    table = "\n".join(rows)
    assert f"---|\n{table}\n\n" in (ROOT / "docs" / "reference" / "devices.md").read_text("utf-8"), table


def test_what_the_table_says_that_optimize_fixes_has_a_rewrite():
    promised = {bug.what for bug in devices.OPEN_BUGS if bug.is_legalized and bug.types}
    assert promised | {releases.SILU.what} == {bug.what for bug, _ in REWRITES}
    assert len({bug.what for bug in devices.OPEN_BUGS}) == len(devices.OPEN_BUGS)


def window(kind, **fields):
    pool = t.Pool(type=t.PoolType.AVEPOOL, kernelX=3, kernelY=3, strideX=1, strideY=1, **fields)
    return lambda b: b.op(kind, [b.input(1, 8, 6, 6)], pool)


def clip(low, high):
    return lambda b: b.op(OpType.ReLU6, [b.plain_input(4)], t.Relu6(minValue=low, maxValue=high))


def convolution(kernel=3, kind=OpType.Convolution, **common):
    return lambda b: b.conv(b.input(1, 8, 6, 6), 8, 8, kernel, kind, **common)


def adding_scatter(b):
    operands = [b.plain_input(4, 2), b.const([[3, 1]]), b.const(b.normal(1, 2))]
    b.op(OpType.ScatterElements, operands, t.BinaryOp(opType=t.BinaryOpOperation.ADD))


def squared_shift(b):
    x = b.plain_input(4, value=np.arange(4, dtype="int32"))
    b.unary("SQUARE", b.binary("RIGHTSHIFT", x, b.const(1)))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (padded_pool, "on Metal and Vulkan, `pads` without"),
        (padded_pool, "MNN 3.6.1 is needed"),
        (window(OpType.Pooling, padX=1, padY=1), "leaves the padding out"),
        (convolution(pads=[1, 1, 0, 0]), "on Metal and Vulkan, `pads` without"),
        (convolution(1, pads=[0, 0, 1, 1]), "only at the end"),
        (convolution(kind=OpType.ConvolutionDepthwise, padX=1, padY=1, pads=[1, 1, 3, 1]), "3 or more at the end"),
        (lambda b: b.op(OpType.CumSum, [b.plain_input(3, 2), b.const(1)], t.CumSum()), "axis of length 2"),
        (adding_scatter, "lose updates"),
        (convolution(kind=OpType.Deconvolution, dilateX=2), "on OpenCL, a dilated deconvolution ignores"),
        (clip(0.1, np.inf), "on OpenCL, a clip with an infinite bound crashes"),
        (clip(1e-9, 1), "six decimals"),
        (squared_shift, "square of an integer"),
        (squared_shift, "OpenCL falls back to the CPU for RIGHTSHIFT"),
        (lambda b: b.unary("GELU_STANDARD", b.plain_input(4)), "image mode falls back"),
        (lambda b: b.layer_norm(b.plain_input(2, 4), 4), "Vulkan's default build falls back to the CPU for LayerNorm"),
        (integers(32, 1, bits=3), "2 and 3 bits fail"),
        (integers(32, 1, bits=7), "save only disk"),
        (integers(36, 1, bits=4), "Cortex-A76"),
        (integers(32, 1, groups=16), "on Metal, blocks that 32"),
    ],
)
def test_check_warns_of_each_hazard_and_says_where(build, words, cli, tmp_path):
    build(b := Builder())
    result = cli("check", b.write(tmp_path / "m.mnn"))
    assert result.exit_code == 0 and any(words in line for line in result.stdout.splitlines() if "warning: " in line)


def test_check_warns_of_the_newest_need_and_lists_all_for_a_minimum_version(tmp_path):
    b = Builder()
    b.conv(x := b.input(1, 32, 5, 5), 32, 8, 1, encode=lambda weights: packed_weights(weights, half_scales=True))
    b.op(OpType.RoPE, [x], name="rotate")
    path = b.write(tmp_path / "m.mnn")

    def needs(**options):
        return [found.message[:9] for found in graphopt.check(path, **options).findings if found.code == "min-runtime"]

    assert needs() == ["MNN 3.6.1"] and needs(min_runtime="3.5.0") == ["MNN 3.6.1", "MNN 3.6.0"]
    assert graphopt.inspect(path).min_runtime_reason == "the RoPE op 'rotate'"
