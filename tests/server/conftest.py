import contextlib
import functools

import pytest

from tests.server.support import save_checkpoint, serve


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def _start_once(checkpoint, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start():
            log = tmp_path_factory.mktemp("log") / "server.log"
            return stack.enter_context(serve(checkpoint, log, "--max_batch_size", 4))

        yield functools.cache(start)


@pytest.fixture
def server(_start_once):
    """One warmed-up server process for all tests, unless a test has ended it."""
    if _start_once().process.poll() is not None:
        _start_once.cache_clear()
    return _start_once()
