"""Where a model runs, and how."""

from typing import NamedTuple

# MNN's number for each back end, and its mode. On a GPU the mode takes the place of the thread count: 1 skips the
# tuning of kernels, and 64 and 128 ask OpenCL for buffers and for images.
BACKENDS = {
    "cpu": (0, None),
    "opencl": (3, 1),
    "opencl-buffer": (3, 1 | 64),
    "opencl-image": (3, 1 | 128),
    "metal": (1, 1),
    "vulkan": (7, 1),
    "cuda": (2, 1),
}
# `normal` is MNN's default: float32 on a CPU, but float16 on most GPUs.
PRECISIONS = {"high": 1, "normal": 0, "low": 2}
_MEMORY_LOW = 2


class Target(NamedTuple):
    python: str | None = None  # a program that acts as `python`; None for the one that we run in
    precision: str = "high"
    backend: str = "cpu"
    low_memory: bool = False
    threads: int = 1
    timeout: float | None = None  # seconds for each load and each run

    @property
    def is_here(self) -> bool:
        """Whether this is our own runtime's CPU, in float32."""
        return (self.python, self.precision, self.backend) == (None, "high", "cpu")

    def config(self) -> dict[str, int]:
        """For MNN's runtime manager, which ignores in silence a `memory` that is given by name."""
        backend, mode = BACKENDS[self.backend]
        return {
            "backend": backend,
            "numThread": mode or self.threads,
            "precision": PRECISIONS[self.precision],
            "memory": _MEMORY_LOW if self.low_memory else 0,
        }


def calibration_target(*, low_memory: bool = False) -> Target:
    """Where the runs are made that decide what is written.

    MNN picks its kernels by the number of threads, and they round differently. The number of cores has no effect. So
    the number of threads is fixed, and the same input gives the same bytes on a small machine and on a large one.
    """
    return Target(low_memory=low_memory, threads=2)
