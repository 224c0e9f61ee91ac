import contextlib
import functools

import pytest

from tests.support.devices import launcher
from tests.support.mnn import Runtime, run_on


@pytest.fixture(scope="package")
def there():
    """there(name) is like `run`, on that runtime. Each has one process, since an emulator starts slowly."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def on(name):
            return functools.partial(run_on, stack.enter_context(Runtime()), python=launcher(name))

        yield on
