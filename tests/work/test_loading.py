"""The peak of a process's resident memory while it loads. On the emulator, that includes the card's share."""

import functools
import json
import re
import shutil

import pytest

from tests.support.counting import figure
from tests.support.launching import launch
from tests.support.loading_peak import save_llama

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 32, "vocab_size": 4000}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
IMPORTS_GB = 0.3  # torch and transformers import more on first use
FP8, SHARDED = {"quantization": "fp8"}, {"parallel_strategy": "tp"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name):
        (root / name).mkdir()
        return root / name, save_llama(root / name, **{"small": SMALL, "8B": LLAMA_8B}[name])

    root = tmp_path_factory.mktemp("large")
    yield save
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("small", 2, FP8 | SHARDED),
        pytest.param("8B", 1, FP8, marks=pytest.mark.slow),
        pytest.param("8B", 4, FP8 | SHARDED, marks=pytest.mark.slow),
        pytest.param("8B", 2, SHARDED, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_no_process_holds_much_more_than_its_share(name, ranks, options, checkpoint):
    folder, size = checkpoint(name)
    done = launch(ranks, "-m", "tests.support.loading_peak", folder, json.dumps(options))
    assert done.returncode == 0, done.stderr
    results = list(map(json.loads, re.findall(r"{.*?}", done.stdout)))
    peak, held = (max(result[key] for result in results) / 10**9 for key in ("peak", "held"))
    whole = figure("GB in the checkpoint", size / 10**9)
    assert len(results) == ranks and figure("GB held", held) < 0.6 * whole
    assert held < figure("GB at the peak", peak) < held + 0.1 * whole + IMPORTS_GB
