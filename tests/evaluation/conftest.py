import importlib.util

import pytest

from tests.support import harness

# Only one of the two stacks has lm-eval.
collect_ignore_glob = [] if importlib.util.find_spec("lm_eval") else ["test_*.py"]


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    return harness.write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="session")
def folder(stock, tmp_path_factory):
    """Its 64 positions are fewer than the longest document's tokens."""
    tiny = stock.tiny("llama", max_position_embeddings=64)
    return harness.with_tokenizer(tiny, tmp_path_factory.mktemp("model"))
