"""Random graphs against onnxruntime. By hand, try more: python -m tests.frontends.onnx.test_random_graphs FIRST LAST"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import graphopt
from tests.frontends.onnx.random_graphs import FAMILIES, RandomGraph
from tests.support.mnn import Runtime, mnnconvert, run_on

# After the first 36, each has found a fault.
SEEDS = [*range(36), 86, 95, 118, 186, 420, 501, 587, 716, 815, 844, 1339, 2347, 2428, 2575, 3301, 4157]
APIS = "module", "session"


def fault_of(runtime, path, graph, names, api):
    """One loaded model is run at each size in turn."""
    try:
        for number, sample in enumerate(graph.samples()):
            outputs = runtime.run(sample) if number else run_on(runtime, path, sample, api)
            for name in names:
                if name not in outputs:
                    return f"{name} is missing"
                expected, found = graph.values[name][number], outputs[name]
                if expected.shape != found.shape:
                    return f"{name} has the shape {found.shape}, not {expected.shape}"
                # Where large terms cancel, the error goes by them, and they are about 1.
                if not np.linalg.norm(found - expected) <= 2e-3 * max(np.linalg.norm(expected), expected.size**0.5):
                    return f"{name} differs on sample {number}"
    except graphopt.RunError as error:
        return str(error)
    return None


def faults_of(runtime, seed, folder):
    graph = RandomGraph(seed)
    model, path = (
        graph.model(),
        {name: folder / f"{seed}-{name}.mnn" for name in ("plain", "convert", "quantize", "peer", "optimize")},
    )
    names = [output.name for output in model.graph.output]
    graphopt.convert(model, path["plain"], optimize=False)
    graphopt.convert(model, path["convert"])
    graphopt.quantize(path["plain"], path["quantize"], [8, 4, 16][seed % 3], plain=True)
    graphopt.optimize(path["quantize"], path["quantize"].with_suffix(".new"))
    written = {"plain": path["plain"], "convert": path["convert"], "quantize": path["quantize"].with_suffix(".new")}
    (source := folder / f"{seed}.onnx").write_bytes(model.SerializeToString())
    with suppress(subprocess.CalledProcessError):
        mnnconvert(source, "--MNNModel", path["peer"], "--useGeluApproximation", 0)
    faults = {(step, api): fault_of(runtime, file, graph, names, api) for step, file in written.items() for api in APIS}
    # Where MNNConvert's own file is wrong, there is nothing to keep right. It may also spoil its process's memory.
    with Runtime() as own:
        apis = [api for api in APIS if path["peer"].exists() and not fault_of(own, path["peer"], graph, names, api)]
    if apis:
        graphopt.optimize(path["peer"], path["optimize"])
        faults |= {("optimize", api): fault_of(runtime, path["optimize"], graph, names, api) for api in apis}
    return faults


@pytest.mark.fresh_runtimes  # the peer's models can damage a process
@pytest.mark.parametrize("part", range(4))
def test_random_graphs(part, runtime, tmp_path):
    tried = {
        (seed, *key): fault for seed in SEEDS[part::4] for key, fault in faults_of(runtime, seed, tmp_path).items()
    }
    assert {key: fault for key, fault in tried.items() if fault} == {}
    assert sum(step == "optimize" for _, step, _ in tried) >= 6


def test_they_hold_each_family_and_a_length_of_one():
    graphs = [RandomGraph(seed) for seed in SEEDS]
    assert set().union(*(graph.families for graph in graphs)) == set(FAMILIES)
    assert all(1 in graph.samples()[1]["x"].shape and 5 <= len(graph.nodes) <= 35 for graph in graphs)
    assert sum(None in graph.dims("x") for graph in graphs) > 0.9 * len(graphs)


if __name__ == "__main__":
    os.environ["MALLOC_PERTURB_"] = "165"
    with Runtime() as shared:
        for each in range(*map(int, sys.argv[1:])):
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    found = {key: fault for key, fault in faults_of(shared, each, Path(scratch)).items() if fault}
                except graphopt.GraphoptError as refusal:
                    found = repr(refusal)
            if found:
                print(each, found, flush=True)
