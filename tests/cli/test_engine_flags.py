"""The flags that size the engine of `serve` and `batch`."""

import argparse
import inspect

import pytest

from optimum_gen_hpu import Engine
from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.engine_flags import add_engine_arguments

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("7B", 7),
        ("40GB", 40 * 10**9),
        ("512MiB", 2**29),
        ("1.5 gib", 3 * 2**29),
        ("8.2MB", 8_200_000),
    ],
)
def test_sizes(text, size):
    assert values.byte_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "0", "0GB", "-1", "0.9", "1.5", "40G", "GB", "1e9", "nan", "4,096", "90%"]
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 40GB"):
        values.byte_size(text)


@pytest.mark.parametrize(
    "name", ["max_batch_size", "max_model_len", "prefill_chunk_size", "kv_cache_bytes", "block_size"]
)
def test_the_defaults_are_the_engines(name):
    parser = argparse.ArgumentParser()
    add_engine_arguments(parser)
    assert parser.get_default(name) == inspect.signature(Engine).parameters[name].default
