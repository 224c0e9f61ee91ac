"""`verify` under another Python, precision or back end."""

import sys

import numpy as np
import pytest

import graphopt
from graphopt import Payload, Verify
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from tests.support.devices import launcher
from tests.support.nets import Builder
from tests.support.placement_cases import MOVABLE
from tests.support.places import FIXTURES, listing, posix_only
from tests.support.wrappers import script


@posix_only
def test_a_wrapper_like_ssh_needs_no_shared_folder(external_digits, tmp_path):
    """It prints a banner, has a shell split its arguments again, and runs where neither the model nor graphopt is."""
    (remote := tmp_path / "remote").mkdir()
    python = script(
        tmp_path,
        f'printf "Welcome"; mv {external_digits}.weight {tmp_path}/hidden 2>/dev/null; cd {remote}\n'
        f'mv {tmp_path}/hidden {external_digits}.weight; TMPDIR={remote} exec sh -c "{sys.executable} -I $*"',
    )
    report = graphopt.verify(FIXTURES / "digits.mnn", external_digits, Verify(python=python))
    assert report.ok and report.outputs[0].relative_l2 == 0 and "MNN 3.6.1" in report.runtime
    assert listing(remote) == []


@posix_only
def test_a_crash_there_leaves_no_copy_of_the_model(tmp_path):
    (remote := tmp_path / "remote").mkdir()
    b = Builder()
    b.op(OpType.Reshape, [b.plain_input(2, 2)], t.Reshape(dims=[4]))
    good = b.write(tmp_path / "good.mnn")
    b.last.main.dims = None
    python = script(tmp_path, f'TMPDIR={remote} exec {sys.executable} "$@"')
    with pytest.raises(graphopt.RunError, match=r"under .*python could not .*bad.mnn: it crashed"):
        graphopt.verify(good, b.write(tmp_path / "bad.mnn"), Verify(python=python))
    assert listing(remote) == []


@posix_only
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("echo no device >&2; exit 1", "did not act as a Python that has NumPy and MNN (no device)"),
        (f'exec {sys.executable} -S -I "$@"', "No module named 'numpy'"),
        ("echo graphopt worker; echo '[1, 2'; exec cat >/dev/null", "garbled"),
        ("""echo graphopt worker; echo '{"arrays": [["y", "O", [1]]]}'; exec cat >/dev/null""", "garbled"),
    ],
)
def test_a_program_that_does_not_serve(text, words, digits, cli, tmp_path):
    result = cli("verify", digits, "--python", script(tmp_path, text))
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--precision", "low"], "ignores --precision low"),
        (["--backend", "OpenCL"], "cannot use the back end opencl"),
        (["--python", "no-such-program"], "cannot start no-such-program"),
        ([], "give a second model"),
    ],
)
def test_a_pass_means_that_it_was_tried(flags, words, digits, cli):
    result = cli("verify", digits, *flags)
    assert result.exit_code == 2 and words in result.stderr


def test_a_core_without_float16_is_refused(digits, cli):
    result = cli("verify", digits, "--python", launcher("a53"), "--precision", "low")
    assert result.exit_code == 2 and "aarch64 ignores --precision low" in result.stderr


def test_a_model_against_itself_in_float16(external_digits):
    report = graphopt.verify(external_digits, settings=Verify(python=launcher("a76"), precision="low"))
    assert report.ok and report.runtime == "MNN 3.6.1 on aarch64 (cpu, float16)"
    assert report.tolerance == 0.05 and 1e-4 < report.outputs[0].relative_l2 < 0.01


def test_overflow_fails_and_its_first_tensor_is_named(cli, tmp_path):
    b = Builder()
    x = b.plain_input(1, 16)
    mask = b.binary("MUL", b.const(np.full((1, 16), -60000.0)), b.binary("ADD", b.unary("ABS", x), b.const(2.0)))
    harmless = b.binary("MAXIMUM", mask, x)
    large = b.binary("MUL", b.binary("MUL", harmless, b.const(3000.0)), b.const(3000.0), name="overflows")
    b.binary("MUL", b.binary("SUB", large, b.binary("MUL", large, b.const(0.5))), b.const(0.001))
    result = cli("verify", b.write(tmp_path / "m.mnn"), "--python", launcher("a76"), "--precision", "low")
    assert result.exit_code == 1 and "NaN" in result.stdout and "'overflows'" in result.stdout


def test_each_command_verifies_there_before_it_writes(digits, cli, tmp_path):
    out, there = tmp_path / "out.mnn", ["--verify", "--python", launcher("mnn-3.5.0")]
    for command in (
        ["externalize", digits],
        ["optimize", digits],
        ["convert", FIXTURES / "digits.onnx"],
        ["cut", digits, "--inputs", graphopt.load(digits).net.tensorName[2]],
    ):
        assert "Run on MNN 3.5.0" in cli(*command, "-o", out, *there).stdout
    out.unlink()
    result = cli("quantize", digits, "-o", out, "--bits", 8, "--fp16-scales", "--external", *there)
    assert result.exit_code != 0 and not out.exists()
    assert "--python is one of the settings of --verify" in cli("optimize", digits, "-o", out, *there[1:]).stderr


def test_a_name_in_any_script(external_digits, tmp_path):
    (folder := tmp_path / "模型").mkdir()
    graphopt.externalize(external_digits, folder / "数字😀.mnn", verify=True)
    assert graphopt.verify(folder / "数字😀.mnn", settings=Verify(python=sys.executable)).ok


def test_a_loop_that_never_ends_meets_the_time_limit(cli, tmp_path):
    b = Builder()
    MOVABLE["subgraph_of_while"](b)
    b.ops[b.last.inputIndexes[0]].main.int32s = Payload.of([2**31 - 1], "int32")
    path = b.write(tmp_path / "m.mnn")
    result = cli("verify", path, path, "--timeout", 2)
    assert result.exit_code == 2 and "within 2 s; raise --timeout" in result.stderr
