"""Where test data lies."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"
REAL_MODELS = SHARED / "data" / "mnn"

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs links, a shell or POSIX's renames")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="other people's models are not in ../shared")


def real_models(*, runnable=False):
    """Parameters for each third-party model, or one skipped parameter where they are absent."""
    # MNN 3.6.1 no longer has an op that the int8kl model uses.
    paths = [path for path in sorted(REAL_MODELS.glob("*.mnn")) if not (runnable and "int8kl" in path.name)]
    return [pytest.param(path, id=path.stem) for path in paths] or [pytest.param(None, marks=needs_shared)]


def fixture_models():
    return [pytest.param(path, id=path.stem) for path in sorted(FIXTURES.glob("*.mnn"))]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def weights_of(model):
    return model.with_name(model.name + ".weight")
