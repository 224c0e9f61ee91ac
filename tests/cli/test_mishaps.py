"""What goes wrong around a command: its samples, its terminal, its temporary folder, a signal."""

import io
import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import onnx
import pytest

import graphopt
from tests.frontends.onnx.models import normal, parsed
from tests.support.places import FIXTURES, listing, posix_only

COMMAND = [sys.executable, "-m", "graphopt"]


def archive(path, name="image.npy", shape=(1, 1, 8, 8), method=0):
    member = io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "w") as out, out.open(zipfile.ZipInfo(name), "w") as file:
        file.write(member.getvalue() + np.arange(64 * (0 not in shape), dtype="<f4").tobytes())
    data = bytearray(path.read_bytes())
    data[8] = data[data.index(b"PK\x01\x02") + 10] = method
    path.write_bytes(data)
    return path


BAD_ARCHIVES = {
    "a batch of 0": {"shape": (0, 1, 8, 8)},
    "a header that claims too much": {"shape": (10**12,)},
    "Deflate64": {"method": 9},
    "an entry without a name": {"name": ""},
}


@pytest.mark.parametrize("fault", BAD_ARCHIVES)
@pytest.mark.parametrize("use", ["verify", "quantize", "import"])
def test_a_bad_archive_gets_one_line(use, fault, digits, cli, tmp_path):
    path, out = archive(tmp_path / "sample.npz", **BAD_ARCHIVES[fault]), tmp_path / "out.mnn"
    result = cli(
        *{
            "verify": ["verify", digits, digits, "--inputs", path],
            "quantize": ["quantize", digits, "-o", out, "--bits", 4, "--calibration", path],
            "import": ["weights", "import", digits, path, "-o", out],
        }[use]
    )
    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and "sample.npz" in result.stderr
    assert not out.exists()


def test_that_archive_is_sound_without_its_fault(digits, cli, tmp_path):
    assert cli("verify", digits, digits, "--inputs", archive(tmp_path / "sample.npz")).exit_code == 0


@posix_only
@pytest.mark.parametrize("how", ["closed", "no reader"])
@pytest.mark.parametrize(("other", "code"), [("digits.mnn", 0), ("transformer.mnn", 1)])
def test_the_verdict_stands_when_nobody_listens(how, other, code, digits):
    reader, writer = os.pipe()
    os.close(reader)
    close = (lambda: os.close(1)) if how == "closed" else None
    command = [*COMMAND, "diff", digits, FIXTURES / other]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, preexec_fn=close)
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, b"")


@posix_only
def test_a_full_temporary_folder(digits, tmp_path):
    import resource

    command = [*COMMAND, "quantize", digits, "-o", tmp_path / "out.mnn", "--bits", "4", "--calibration"]
    result = subprocess.run(
        [*command, archive(tmp_path / "sample.npz")],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would cut a .pyc file short
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and result.stderr.startswith("graphopt: cannot write")
    assert result.stderr.count("\n") == 1 and listing(tmp_path) == ["digits.mnn", "sample.npz"]


@pytest.mark.parametrize("recipe", ["missing/recipe.toml", "folder.toml"])
def test_the_model_is_not_written_without_its_recipe(recipe, digits, cli, tmp_path):
    (tmp_path / "folder.toml").mkdir()
    (tmp_path / "missing").touch()
    result = cli("quantize", digits, "-o", tmp_path / "out.mnn", "--bits", 8, "--save-recipe", tmp_path / recipe)
    assert result.exit_code == 2 and listing(tmp_path) == ["digits.mnn", "folder.toml", "missing"]


def test_nor_the_recipe_without_its_model(digits, cli, tmp_path):
    flags = ["--bits", 2, "--plain", "--save-recipe", tmp_path / "recipe.toml", "--verify", "--tolerance", 0]
    assert cli("quantize", digits, "-o", tmp_path / "out.mnn", *flags).exit_code == 1
    assert listing(tmp_path) == ["digits.mnn"]


@posix_only
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_a_calibration_that_is_stopped_leaves_no_work_folder(name, digits, tmp_path):
    (samples := tmp_path / "samples").mkdir()
    (temporary := tmp_path / "temporary").mkdir()
    for number in range(30):
        np.savez(samples / f"{number}.npz", image=normal(64, 1, 8, 8))
    env = os.environ | {"TMPDIR": str(temporary)}
    command = [
        *COMMAND,
        "quantize",
        digits,
        "-o",
        tmp_path / "out.mnn",
        "--max-error",
        "0.05",
        "--calibration",
        samples,
    ]
    with subprocess.Popen(command, env=env, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as child:
        while not any(temporary.glob("*/model.mnn")):
            assert child.poll() is None
            time.sleep(0.005)
        child.send_signal(getattr(signal, name))
    if name == "SIGKILL":
        assert listing(temporary)
        subprocess.run([*COMMAND, "inspect", digits], env=env, check=True, capture_output=True)
    else:
        assert child.returncode == 128 + signal.SIGHUP
    assert listing(temporary) == [] and not (tmp_path / "out.mnn").exists()


def test_onnx_data_outside_its_folder_needs_the_flag(cli, tmp_path):
    model = parsed("(float[1,64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    (weights,), path = model.graph.initializer, tmp_path / "inner" / "m.onnx"
    (tmp_path / "w.bin").write_bytes(weights.raw_data)
    onnx.external_data_helper.set_external_data(weights, "../w.bin")
    weights.ClearField("raw_data")
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    out = tmp_path / "m.mnn"
    for arguments in (["convert", path, "-o", out], ["verify", path, out], ["weights", "list", path]):
        assert "--allow-outside-paths" in cli(*arguments).stderr
        assert cli(*arguments, "--allow-outside-paths").exit_code == 0


def test_a_fault_of_ours_does_not_pass_as_a_refusal(monkeypatch):
    from graphopt.frontends.onnx import lowering

    model = parsed("(float[2] x) => (y) { y = Relu(x) }")
    monkeypatch.setitem(lowering.LOWERINGS, "Relu", lowering.LOWERINGS["Relu"]._replace(lower=lambda node: [][0]))
    with pytest.raises(graphopt.PassError, match="bug in graphopt"):
        graphopt.from_onnx(model)
    assert not issubclass(graphopt.PassError, graphopt.UnsupportedError)
