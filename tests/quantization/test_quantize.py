import json

import numpy as np
import pytest

import graphopt
from graphopt.mnn import tables as t
from graphopt.mnn.tables import OpType
from tests.quantization.int8_models import MODELS, samples
from tests.support.devices import faults
from tests.support.llm import embedding_bytes, greedy_answer, make_llm_folder
from tests.support.mnn import assert_identical, relative_error, stored_net
from tests.support.nets import Builder, decoded_weights, floats, make_sparse, two_convolutions, write
from tests.support.placement_cases import ENCODINGS, MOVABLE
from tests.support.places import FIXTURES, SHARED, fixture_models, listing, needs_shared, real_models
from tests.support.samples import sample_for

TRANSFORMER = FIXTURES / "transformer.mnn"


def quantized(path, target, *arguments, external=None, **options):
    model = graphopt.load(path)
    report = model.quantize(*arguments, plain=not options.get("calibration"), max_error="none", **options)
    model.save(target, external=external)
    assert faults(target) == []
    return report


def only(outputs):
    (array,) = outputs.values()
    return array


def assert_the_runtime_reads_what_we_wrote(run, path, sample):
    """In normal mode it must agree with our decoder. In low-memory mode it rounds the activations too."""
    net = graphopt.load(path).net
    for op in net.oplists:
        if isinstance(op.main, t.Convolution2D):
            op.main.weight, op.main.quanParameter = floats(decoded_weights(op.main).array()), None
    expected = only(run(write(net, path.with_name("decoded.mnn")), sample))
    assert relative_error(expected, only(run(path, sample))) < 1e-5
    assert relative_error(expected, only(run(path, sample, low_memory=True))) < 0.04


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("block", [0, 4, 16, 32])
@pytest.mark.parametrize(("symmetric", "fp16_scales"), [(False, False), (True, False), (False, True), (True, True)])
def test_every_bit_width_and_grouping(bits, block, symmetric, fp16_scales, run, tmp_path):
    b = Builder()
    b.conv(b.conv(b.input(1, 64, 5, 5), 64, 96), 96, 35, kernel=1)
    options = {"block": block, "symmetric": symmetric, "fp16_scales": fp16_scales, "external": bool(bits % 2)}
    report = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", bits, **options)
    first = report.layers[0]
    assert (first.encoding_after, first.block) == (f"int{bits}", max(block, 16) if block else None)
    decoded = decoded_weights(graphopt.load(tmp_path / "q.mnn").net.oplists[1].main).array()
    assert first.error == pytest.approx(relative_error(b.ops[1].main.weight.array("float32"), decoded), rel=1e-3)
    assert first.error < 3.7 / 2**bits  # a step is at most 7 deviations over 2**bits, and its error a step over 3.46
    assert_the_runtime_reads_what_we_wrote(run, tmp_path / "q.mnn", b.sample)


@pytest.mark.parametrize("bits", [3, 8, 16, 32])
@pytest.mark.parametrize("source", [*ENCODINGS, "sparse_float"])
def test_any_encoding_to_any_other(source, bits, run, tmp_path):
    b = Builder()
    b.conv(b.input(1, 16, 6, 6), 16, 16, encode=ENCODINGS.get(source))
    if source == "sparse_float":
        make_sparse(b.last.main)
    graphopt.externalize(path := b.write(tmp_path / "m.mnn"))
    quantized(path, tmp_path / "q.mnn", bits)
    (tensor,) = graphopt.inspect(tmp_path / "q.mnn").largest
    assert (tensor.encoding, tensor.external) == (f"int{bits}" if bits <= 8 else f"float{bits}", True)
    limit = {3: 0.3, 8: 0.01, 16: 1e-3, 32: 1e-6}[bits]
    assert relative_error(only(run(path, b.sample)), only(run(tmp_path / "q.mnn", b.sample))) < limit


@pytest.mark.parametrize(
    ("options", "encoding", "block"),
    [
        ({"inputCount": 0}, "int4", 16),
        ({"group": 2}, "float16", None),
        ({"inputs": 24}, "int4", None),
        ({"inputs": 3, "kernel": 7}, "int4", None),
        ({"kind": OpType.Deconvolution}, "int4", None),
        ({"kind": OpType.ConvolutionDepthwise, "kernel": 5}, "int4", None),
        ({"kind": OpType.DeconvolutionDepthwise, "kernel": 5}, "int4", None),
        ({"kind": OpType.ConvolutionDepthwise, "kernel": 2}, "float16", None),
    ],
)
@pytest.mark.parametrize("calibrated", [False, True])
def test_layers_fall_back_to_what_the_runtime_gets_right(options, encoding, block, calibrated, run, tmp_path):
    b, options = Builder(), {"inputs": 32, "outputs": 32} | options
    b.conv(b.input(1, options["inputs"], 8, 8), **options)
    calibration = [{"x": b.normal(*b.sample["x"].shape)} for _ in range(8)] if calibrated else None
    (layer,) = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 4, block=16, calibration=calibration).layers
    assert (layer.encoding_after, layer.block) == (encoding, block)
    assert_the_runtime_reads_what_we_wrote(run, tmp_path / "q.mnn", b.sample)
    assert relative_error(only(run(tmp_path / "m.mnn", b.sample)), only(run(tmp_path / "q.mnn", b.sample))) < 0.15


def test_a_block_that_would_give_garbage_is_widened(tmp_path):
    b = Builder()
    b.conv(b.input(1, 96, 3, 3), 96, 16)
    (layer,) = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 4, block=6).layers
    assert layer.block == 16 and "do not suit" in layer.note


@pytest.mark.parametrize(("inputs", "block"), [(24, 0), (36, 0), (96, 16)])
def test_a_layer_gets_what_every_core_can_run_and_the_report_says_so(inputs, block, tmp_path):
    b = Builder()
    b.conv(b.input(1, inputs, 1, 1), inputs, 64, kernel=1)
    (layer,) = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 4, block=block).layers
    assert (layer.encoding_after, layer.block) == (("int4", 32) if block else ("int8", None))
    assert "core" in layer.note


@pytest.mark.parametrize(
    ("bits", "words"), [(3, "2 and 3 bits fail"), (6, "save only disk"), (16, "do not make the arithmetic float16")]
)
def test_the_report_says_what_a_bit_width_is_good_for(bits, words, digits):
    assert any(words in note for note in graphopt.load(digits).quantize(bits, plain=True).notes)


def test_more_than_65535_outputs(run, tmp_path):
    b = Builder()
    b.conv(b.input(1, 16, 1, 1), 16, 70_001, kernel=1)
    quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 5, external=True)
    assert_the_runtime_reads_what_we_wrote(run, tmp_path / "q.mnn", b.sample)


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"fp16_scales": True}])
@pytest.mark.parametrize("bits", [4, 8])
def test_constant_rows(bits, options, run, tmp_path):
    b = Builder()
    weights = b.normal(16, 32, 3, 3) / 17
    weights[0], weights[1], weights[2], weights[3, :16] = 0, 0.125, -0.25, 0
    b.conv(b.input(1, 32, 5, 5), 32, 16, weights=weights)
    quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", bits, block=16, **options)
    decoded = decoded_weights(stored_net(tmp_path / "q.mnn").oplists[1].main).array().reshape(weights.shape)
    assert np.allclose(decoded[:3], weights[:3], rtol=1e-6)
    assert_the_runtime_reads_what_we_wrote(run, tmp_path / "q.mnn", b.sample)


def with_one_weight(value, tmp_path):
    b = two_convolutions()
    weights = b.last.main.weight.array("float32")
    weights[5] = value
    b.last.main.weight = floats(weights)
    return graphopt.load(b.write(tmp_path / "m.mnn"))


def test_values_that_overflow_float16(tmp_path):
    report = with_one_weight(1e6, tmp_path).quantize(16)
    assert [(layer.name, "overflows float16" in layer.reason) for layer in report.left_alone] == [("second", True)]
    model = with_one_weight(1e8, tmp_path)
    assert "overflows" in model.quantize(4, plain=True, fp16_scales=True).layers[1].note
    assert [op.main.quanParameter.scaleStorage.name for op in model.net.oplists[1:]] == ["FP16", "FP32"]


def test_a_weight_as_large_as_a_mask_is_left_alone(tmp_path):
    assert "too large" in with_one_weight(-3.4e38, tmp_path).quantize(8, plain=True).left_alone[0].reason


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("bits", [4, 16])
def test_nan_is_refused_by_name_and_nothing_changes(value, word, bits, tmp_path):
    model = with_one_weight(value, tmp_path)
    with pytest.raises(graphopt.UnsupportedError, match=f"'second'.*{word}"):
        model.quantize(bits, plain=True)
    assert model.net.oplists[1].main.quanParameter is None


@pytest.mark.parametrize("case", ["calibrated_int8", "conv_int8", "old_integer_convolution"])
def test_int8_convolutions_are_left_alone(case, tmp_path):
    b = Builder()
    MOVABLE[case](b)
    report = graphopt.load(b.write(tmp_path / "m.mnn")).quantize(4, plain=True)
    assert report.layers == [] and len(report.left_alone) == 1


def test_subgraphs(run, tmp_path):
    b = Builder()
    MOVABLE["subgraphs_of_if"](b)
    report = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 8, calibration=b.sample)
    assert [layer.name[:4] for layer in report.layers] == ["then", "else"]
    assert 0 < relative_error(only(run(tmp_path / "m.mnn", b.sample)), only(run(tmp_path / "q.mnn", b.sample))) < 0.02


@pytest.mark.parametrize("path", fixture_models() + real_models(runnable=True))
def test_real_models(path, run, tmp_path):
    quantized(path, tmp_path / path.name, 8, external=True)
    sample = sample_for(path)
    before = run(path, sample)
    for low_memory in (False, True):
        after = run(tmp_path / path.name, sample, low_memory=low_memory)
        assert all(np.isfinite(after[name]).all() and after[name].shape == before[name].shape for name in before)
    # Dequantizing is exact, so the runtime and we agree on every layer.
    quantized(tmp_path / path.name, tmp_path / "back.mnn", 32)
    after, back = run(tmp_path / path.name, sample), run(tmp_path / "back.mnn", sample)
    assert all(relative_error(after[name], back[name]) < 1e-3 for name in before)


def lookup(b, ids, width=128):
    table = b.const(b.normal(300, width) * b.random.random((300, 1)), name="table")
    return table, b.op(
        OpType.GatherV2, [table, b.plain_input(*ids.shape, name="ids", value=ids.astype("int32"))], name="rows"
    )


@pytest.mark.parametrize(
    "ids", [np.array(7), np.array([0, 299, 5]), np.arange(24).reshape(2, 3, 4)], ids=lambda ids: str(ids.shape)
)
@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"fp16_scales": True}], ids=str)
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_embedding_tables_there_and_back(bits, options, ids, run, tmp_path):
    b = Builder()
    lookup(b, ids)
    path, small, back = b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", tmp_path / "back.mnn"
    (layer,) = quantized(path, small, 8, embedding_bits=bits, **options).layers
    assert (layer.name, layer.kind) == ("table", "Embedding") and small.stat().st_size < 300 * 128 * (bits + 1.7) / 8
    rows = run(small, b.sample)
    assert_identical(rows, run(small, b.sample, "session"))
    assert 0 < relative_error(only(run(path, b.sample)), rows["rows"]) < {4: 0.13, 8: 0.01, 16: 1e-3}[bits]
    assert [layer.name for layer in quantized(small, back, 32).layers] == ["table"]
    assert relative_error(rows["rows"], only(run(back, b.sample))) < 1e-6
    quantized(small, back, 8, embedding_bits=12 - bits if bits < 16 else 8)
    assert relative_error(rows["rows"], only(run(back, b.sample))) < 0.13


def test_a_table_that_is_not_only_looked_up_stays_float(tmp_path):
    b = Builder()
    table, rows = lookup(b, np.array([1]))
    b.binary("ADD", table, rows)
    (layer,) = graphopt.load(b.write(tmp_path / "m.mnn")).quantize(8, plain=True).left_alone
    assert layer.name == "table" and "not an embedding table" in layer.reason


@pytest.mark.parametrize(
    ("bits", "options", "shared"),
    [
        (8, {}, 200 * (32 + 8)),
        (4, {"block": 16}, 200 * (32 + 8)),
        (4, {"embedding_bits": 4, "block": 16}, 200 * (16 + 8)),
        (16, {}, 200 * 64),
    ],
)
def test_tied_weights_share_one_record(bits, options, shared, run, tmp_path):
    model = graphopt.load(TRANSFORMER)
    model.quantize(bits, plain=True, **options)
    assert model.save(tmp_path / "q.mnn", external=True, min_elements=200).shared_bytes == shared
    sample = sample_for(TRANSFORMER)
    for low_memory in (False, True):
        assert (
            relative_error(only(run(TRANSFORMER, sample)), only(run(tmp_path / "q.mnn", sample, low_memory=low_memory)))
            < 0.15
        )
    again = graphopt.load(tmp_path / "q.mnn")
    again.quantize(32)
    assert again.save(tmp_path / "back.mnn", min_elements=200, external=True).shared_bytes == 200 * 32 * 4


def test_tables_can_be_left(tmp_path):
    report = quantized(TRANSFORMER, tmp_path / "q.mnn", 4, embedding_bits="keep")
    assert [layer.kind for layer in report.left_alone] == ["Embedding"]
    assert {layer.encoding_after for layer in report.layers} == {"int4"}


def test_skips_and_recipes(tmp_path):
    recipe = tmp_path / "r.toml"
    rules = 'layers = "*feed.0*"\nbits = 6', 'layers = ["*feed*"]\nblock = 16', 'layers = "/merge*"\nskip = true'
    text = "".join(f"[[rule]]\n{rule}\n" for rule in rules)
    recipe.write_text(text, "utf-8-sig", newline="\r\n")
    report = quantized(TRANSFORMER, tmp_path / "q.mnn", 3, recipe=recipe, skip="/attention*")
    assert [(layer.encoding_after, layer.block) for layer in report.layers if "feed" in layer.name] == [
        ("int6", None),
        ("int3", 32),
    ]
    assert [layer.reason for layer in report.left_alone] == ["`skip` says so", f"rule 3 of {recipe} says so"]
    recipe.write_text(report.recipe)
    quantized(TRANSFORMER, tmp_path / "again.mnn", recipe=recipe)
    assert (tmp_path / "again.mnn").read_bytes() == (tmp_path / "q.mnn").read_bytes()


def test_a_stored_version_1_recipe_opens(tmp_path):
    report = quantized(TRANSFORMER, tmp_path / "q.mnn", recipe=FIXTURES / "stored" / "recipe-v1.toml")
    assert [layer.encoding_after for layer in report.layers] == ["int8", "float16", "int4", "int4", "int8"]


def test_awkward_names_survive_a_recipe(tmp_path):
    b = Builder()
    x = b.input(1, 16, 9, 9)
    for name in ['a[0]*"\\\n', "a0x", "同名", "同名"]:
        x = b.conv(x, 16, 16)
        b.last.name = name
    report = quantized(b.write(tmp_path / "m.mnn"), tmp_path / "q.mnn", 4, skip=["a0x", "同名#2"])
    (tmp_path / "r.toml").write_text(report.recipe, "utf-8")
    assert quantized(tmp_path / "m.mnn", tmp_path / "again.mnn", recipe=tmp_path / "r.toml").layers == report.layers


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[rule]]\nlayers = "secnd"\nbits = 4', "matches no layer; the nearest names are 'second'"),
        ('[[rule]]\nlayers = "*"\nbits = 4\n[[rule]]\nlayers = "first"\nbits = 8', "rule 2 .* does nothing"),
        ('[[rule]]\nlayers = "*"\nbit = 4', "unknown key `bit`"),
        ('[[rule]]\nlayers = "*"\nbits = "4"', "whole number"),
        ('[[rule]]\nlayers = "*"\nbits = 9', "2 to 8"),
        ("[[rule]]\nbits = 4", "needs `layers`"),
        ('[rule]\nlayers = "*"', r"\[\[rule\]\]"),
        ('version = 3\n[[rule]]\nlayers = "*"', "version 3"),
        ("[[rule]]\nlayers = “*”", "line 2"),
    ],
)
def test_a_bad_recipe(text, words, tmp_path):
    (tmp_path / "r.toml").write_text(text, "utf-8")
    with pytest.raises(graphopt.GraphoptError, match=words):
        graphopt.load(two_convolutions().write(tmp_path / "m.mnn")).quantize(8, plain=True, recipe=tmp_path / "r.toml")


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--bits", 1],
        ["--bits", 4, "--fp16"],
        ["--fp16", "--block", 8],
        ["--max-error", 0.1, "--plain"],
        ["--bits", 8, "--skip", "nothing"],
        ["--max-size", "1,5MB"],
    ],
)
def test_options_that_make_no_sense(flags, digits, cli, tmp_path):
    assert cli("quantize", digits, "-o", tmp_path / "q.mnn", *flags).exit_code == 2
    assert listing(tmp_path) == ["digits.mnn"]


def test_the_command(digits, cli, tmp_path):
    result = json.loads(
        cli("quantize", digits, "-o", tmp_path / "q.mnn", "--bits", 8, "--external", "--verify", "--json").stdout
    )
    assert result["quantize"]["bytes_after"]["int8"] < result["quantize"]["bytes_before"]["float32"] / 3
    assert result["verification"]["ok"] and result["after"]["weights"]
    assert cli("quantize", digits, "-o", tmp_path / "coarse.mnn", "--bits", 2, "--plain", "--verify").exit_code == 1
    assert not (tmp_path / "coarse.mnn").exists()
    assert "float16" in cli("quantize", tmp_path / "q.mnn", "-o", tmp_path / "half.mnn", "--fp16").stdout


def test_a_failed_run_keeps_the_recipe_and_no_model_replaces_it(digits, cli, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(text := 'version = 1\n\n[[rule]]\nbits = 2\nlayers = [\n    "*",\n]\n')
    flags = ["--recipe", recipe, "--save-recipe", recipe]
    assert cli("quantize", digits, "-o", tmp_path / "q.mnn", *flags, "--verify").exit_code == 1
    assert cli("quantize", digits, "-o", recipe, *flags).exit_code == 2
    assert cli("quantize", digits, "-o", f"{tmp_path}/folder/", *flags).exit_code == 2
    assert recipe.read_text() == text and listing(tmp_path) == ["digits.mnn", "r.toml"]


def test_from_onnx_to_a_quantized_external_model_in_one_step(cli, tmp_path):
    flags = ["--bits", 8, "--external", "--verify", "--json"]
    result = json.loads(cli("convert", FIXTURES / "transformer.onnx", "-o", tmp_path / "m.mnn", *flags).stdout)
    assert result["quantize"]["bytes_after"].keys() == {"int8"} and result["shared_bytes"] >= 200 * 32
    assert 0 < result["verification"]["outputs"][0]["relative_l2"] < 0.02


@pytest.mark.parametrize("as_list", [False, True])
def test_an_llm_folder_is_kept_true(as_list, tmp_path):
    path = make_llm_folder(tmp_path / "llm", as_list)
    quantized(path, path, 6, block=32, fp16_scales=True)
    quan = graphopt.load(path).net.oplists[-1].main.quanParameter
    assert quan.aMin == 1 and embedding_bytes(path.parent)[0] == quan.buffer.read()[-3200:] + quan.alphaFp16.read()
    tie = json.loads((path.parent / "llm_config.json").read_bytes())["tie_embeddings"]
    assert (tie[3:] if as_list else list(tie.values())[3:]) == [8, 32, 1 if as_list else "fp16"]


@needs_shared
@pytest.mark.parametrize(
    "options", [{"bits": 8}, {"bits": 8, "block": 32, "symmetric": True, "embedding_bits": 4}], ids=str
)
def test_a_real_llm_still_answers(options, tmp_path):
    (tmp_path / "new").mkdir()
    quantized(SHARED / "data" / "smollm2" / "llm.mnn", tmp_path / "new" / "llm.mnn", **options)
    assert "Paris" in greedy_answer(tmp_path / "new")


def test_a_table_of_bytes_is_kept_off_the_gpu_and_the_older_form_still_opens(run, tmp_path):
    def is_misread_by_vulkan(path):
        return any("constant of bytes" in finding.message for finding in graphopt.check(path).findings)

    new, old, sample = tmp_path / "new.mnn", tmp_path / "old.mnn", sample_for(TRANSFORMER)
    quantized(TRANSFORMER, new, 8)
    net = graphopt.load(new).net
    (gather,) = (op for op in net.oplists if op.type == OpType.GatherV2 and op.inputs[0] in op.inputs[2:])
    gather.inputIndexes, gather.main = gather.inputs[:2], None
    write(net, old)
    assert is_misread_by_vulkan(old) and not is_misread_by_vulkan(new)
    assert_identical(run(old, sample), run(new, sample))
    for path in (old, new):
        assert "Embedding" in {layer.kind for layer in quantized(path, tmp_path / "float.mnn", 32).layers}
        graphopt.optimize(path, tmp_path / "optimized.mnn")
    assert not is_misread_by_vulkan(tmp_path / "optimized.mnn")


@pytest.mark.parametrize("int8", [False, True])
def test_a_layer_answers_to_the_tensor_that_it_writes(int8, tmp_path):
    def changed(**options):
        model = graphopt.from_onnx(MODELS["arithmetic"])
        report = model.quantize(8, int8=int8, plain=not int8, calibration=samples(2, 0) if int8 else None, **options)
        return {layer.name for layer in report.layers}

    (recipe := tmp_path / "r.toml").write_text('[[rule]]\nlayers = "b"\nskip = true\n')
    (skipped,) = changed() - changed(skip=["b"])
    assert skipped != "b" and skipped.startswith("b") and skipped not in changed(recipe=recipe)
    with pytest.raises(graphopt.OptionError, match="matches no layer"):
        changed(skip=["no such tensor"])


def test_experts_are_not_calibrated_on_text(tmp_path):
    model = graphopt.load(make_llm_folder(tmp_path / "llm"))
    net = model.net
    net.tensorName.append("mixed")
    net.oplists.append(t.Op(type=OpType.MoE, inputIndexes=[0], outputIndexes=[len(net.tensorName) - 1]))
    with pytest.raises(graphopt.UnsupportedError, match="has a MoE op"):
        model.quantize(4, calibration="self")
