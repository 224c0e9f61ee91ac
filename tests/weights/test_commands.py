import json

import numpy as np
import pytest

import graphopt
from tests.support.nets import Builder, packed_weights
from tests.weights.helpers import npz


def test_list_shows_each_encoding_and_its_bytes(cli, tmp_path):
    b = Builder()
    b.conv(b.input(1, 8, 3, 3), 8, 4, encode=lambda weights: packed_weights(weights, bits=4), name="\x1b[2J层")
    path = b.write(tmp_path / "m.mnn")
    stored = 1 + 2 * 2 + 1 + 16 + 288 // 2 + 4 * 8  # the header, the levels and the scales
    expected = {"name": "\x1b[2J层.weight", "shape": [4, 8, 3, 3], "dtype": "float32", "encoding": "int4"}
    report = json.loads(cli("weights", "list", path, "--json").stdout)
    assert report["tensors"][0] == expected | {"bytes": stored, "statistics": None}
    assert rf"\x1b[2J层.weight  [4, 8, 3, 3]  float32  int4        {stored}" in cli("weights", "list", path).stdout


def test_statistics_span_chunks_and_set_aside_what_is_not_finite(cli, tmp_path):
    long = np.concatenate([np.linspace(1000, 1001, 700_000, dtype="float32"), [0, 0]]).astype("float32")
    source = npz(tmp_path / "w.npz", {"long": np.append(long, np.float32([np.nan, -np.inf])), "mask": [np.inf]})
    rows = json.loads(cli("weights", "list", source, "--stats", "--json").stdout)["tensors"]
    exact = long.astype("float64")
    expected = {"min": 0, "max": 1001, "mean": exact.mean(), "std": exact.std(), "zeros": 2, "non_finite": 2}
    assert rows[0]["statistics"] == pytest.approx(expected, rel=1e-9)
    assert rows[1]["statistics"] == dict.fromkeys(["min", "max", "mean", "std"]) | {"zeros": 0, "non_finite": 1}
    assert "not finite" in cli("weights", "list", source, "--stats").stdout


def test_out_and_back_in(cli, external_digits, tmp_path):
    moved = (tmp_path / "digits.mnn.weight").rename(tmp_path / "权重 文件")
    out = cli(
        "weights",
        "export",
        external_digits,
        "--weights",
        moved,
        "-o",
        tmp_path / "w",
        "--format",
        "NPZ",
        "--layers",
        "/stem/*",
    )
    assert "npz, 2 tensors" in out.stdout
    command = ["weights", "import", external_digits, tmp_path / "w", "--weights", moved, "-o", tmp_path / "new.mnn"]
    assert all(
        words in cli(*command).stdout for words in ("Filled 2 tensors", "by name", "Not filled", "new.mnn.weight")
    )
    keys = {"source", "matched_by", "filled", "not_filled", "not_used", "notes", "saved"}
    assert json.loads(cli(*command, "--json").stdout).keys() == keys
    assert graphopt.check(tmp_path / "new.mnn").ok


def test_errors_are_one_line(cli, digits, tmp_path):
    result = cli("weights", "import", digits, npz(tmp_path / "w.npz", {"w": [1]}), "-o", tmp_path / "new.mnn")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "-o/--output" in cli("weights", "import", digits, tmp_path / "w.npz").stderr
