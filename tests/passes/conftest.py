import pytest

from tests.support.nets import Builder
from tests.support.optimizing import optimized


@pytest.fixture
def b():
    return Builder()


@pytest.fixture
def left(b, run, tmp_path):
    """Optimize `b`, and say which ops are left."""
    return lambda *outputs, **options: optimized(b, run, tmp_path, *outputs, **options)[1]
