"""`quantize`, beside MNNConvert. Models are calibrated on NAME.calibration, and measured on NAME.eval only."""

import json
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import GRAPHOPT, MNNCONVERT, Measurement, arguments, heading, measure, row, scratch

import graphopt

PLOT = Path(__file__).resolve().parents[1] / "docs" / "quantize.svg"


def run_with_children(command, stdout=subprocess.DEVNULL):
    """Calibration runs the model in other processes, so their memory is sampled and added up."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=stdout)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
        time.sleep(0.05)
    assert process.returncode == 0
    return Measurement(time.perf_counter() - start, peak / 2**20)


class Bench:
    def __init__(self, corpus, folder, runs):
        self.corpus, self.folder, self.runs = corpus, folder, runs
        self.single_widths = {}

    def ours(self, name, *flags, calibrated=False):
        """The result, and what making it cost."""
        flags += ("--calibration", self.corpus / f"{name}.calibration") if calibrated else ()
        for stale in self.folder.glob("ours.mnn*"):
            stale.unlink()
        out = self.folder / "ours.mnn"
        return out, run_with_children([*GRAPHOPT, "quantize", self.corpus / f"{name}.mnn", "-o", out, *flags])

    def peer(self, name, bits, *flags):
        out = self.folder / "peer.mnn"
        out.unlink(missing_ok=True)
        files = ["-f", "MNN", "--modelFile", self.corpus / f"{name}.mnn", "--MNNModel", out]
        command = [*MNNCONVERT, *files, "--weightQuantBits", bits, *flags]
        subprocess.run(list(map(str, command)), cwd=self.folder, check=True, capture_output=True)
        return out

    def judge(self, name, path, low_memory=False):
        """Megabytes, relative L2 error, and top-1 agreement."""
        settings = graphopt.Verify(inputs=self.corpus / f"{name}.eval", tolerance=1e9, low_memory=low_memory)
        (output,) = graphopt.verify(self.corpus / f"{name}.mnn", path, settings).outputs
        return (
            sum(file.stat().st_size for file in path.parent.glob(path.name + "*")) / 1e6,
            output.relative_l2,
            output.top1_agreement,
        )

    def eight_bits(self):
        heading("`--bits 8 --external`", "MNNConvert", "graphopt", "Error ratio", "In low-memory mode")
        for name in ("minilm", "distilgpt2", "resnet50"):
            paths = self.peer(name, 8), self.ours(name, "--bits", 8, "--external")[0]
            (theirs, ours), low = ([self.judge(name, path, mode) for path in paths] for mode in (False, True))
            in_low = f"{low[1][1]:.4f} against {low[0][1]:.4f}: {low[1][1] / low[0][1]:.2f}"
            row(name, shown(theirs), shown(ours), f"{ours[1] / theirs[1]:.2f}", in_low)

    def calibrated(self):
        heading("`--bits 4 --block 64`, calibrated", "MNNConvert `--hqq`", "graphopt", "Error ratio", "Cost")
        for name in ("resnet50", "minilm", "distilgpt2"):
            theirs = self.judge(name, self.peer(name, 4, "--weightQuantBlock", 64, "--hqq"))
            path, cost = self.ours(name, "--bits", 4, "--block", 64, "--external", calibrated=True)
            ours = self.single_widths[name, 4] = self.judge(name, path)
            row(name, shown(theirs, 3), shown(ours, 3), f"{ours[1] / theirs[1]:.2f}", cost)

    def single_width(self, name, bits):
        if (name, bits) not in self.single_widths:
            path, _ = self.ours(name, "--bits", bits, "--block", 64, "--external", calibrated=True)
            self.single_widths[name, bits] = self.judge(name, path)
        return self.single_widths[name, bits]

    def max_error(self):
        heading("`--max-error`, `--block 64`", "E", "Result", "Error / E", "Smallest single bit width within E", "Cost")
        for name, limit in (("resnet50", 0.05), ("minilm", 0.1), ("distilgpt2", 0.02)):
            path, cost = self.ours(name, "--max-error", limit, "--block", 64, "--external", calibrated=True)
            mixed = self.judge(name, path)
            # Start at 4 bits, and walk to the smallest bit width that is within the limit.
            bits = 4
            while bits < 8 and self.single_width(name, bits)[1] > limit:
                bits += 1
            while bits > 2 and self.single_width(name, bits - 1)[1] <= limit:
                bits -= 1
            single = self.single_width(name, bits)
            row(name, limit, shown(mixed), f"{mixed[1] / limit:.2f}", f"{bits} bits: {shown(single)}", cost)

    def speed(self):
        heading("`--bits 4 --block 64`, plain", "MNNConvert", "graphopt", "Faster by")
        model = self.corpus / "distilgpt2.mnn"
        flags = ["--weightQuantBits", 4, "--weightQuantBlock", 64]
        commands = {
            "peer": [*MNNCONVERT, "-f", "MNN", "--modelFile", model, "--MNNModel", "out", *flags],
            "ours": [*GRAPHOPT, "quantize", model, "-o", "out", "--bits", 4, "--block", 64],
        }
        peer, ours = measure(commands, self.corpus, self.runs).values()
        row("distilgpt2", peer, ours, f"{peer.seconds / ours.seconds:.1f}x")

    def plot(self):
        """Needs matplotlib."""
        from matplotlib import pyplot, ticker

        pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "graphopt"})
        blocks = "--weightQuantBlock", 64
        figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
        for panel, (name, title) in zip(panels, [("resnet50", "ResNet-50"), ("minilm", "MiniLM")], strict=True):
            makers = {
                "MNNConvert": lambda name, bits: self.judge(name, self.peer(name, bits, *blocks)),
                "MNNConvert --hqq": lambda name, bits: self.judge(name, self.peer(name, bits, *blocks, "--hqq")),
                "graphopt --calibration": self.single_width,
            }
            for label, make in makers.items():
                points = [make(name, bits)[:2] for bits in (3, 4, 5)]
                print(name, label, json.dumps(points))
                panel.plot(*zip(*points, strict=True), marker="o", label=label)
            panel.set(
                title=f"{title} at 3, 4 and 5 bits",
                xlabel="Size, MB",
                ylabel="Relative L2 error",
                yscale="log",
                xlim=0,
            )
            panel.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            panel.grid(alpha=0.3)
        panels[0].legend()
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def shown(result, digits=1):
    megabytes, error, agreement = result
    return f"{megabytes:.{digits}f} MB, {error:.4f}" + ("" if agreement is None else f", {agreement:.0%}")


if __name__ == "__main__":
    options = arguments(__doc__, ["eight_bits", "calibrated", "max_error", "speed", "plot"])
    with scratch(options.corpus) as temporary:
        bench = Bench(options.corpus, Path(temporary), options.runs)
        for part in options.only:
            getattr(bench, part)()
