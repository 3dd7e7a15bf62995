"""The peak of a process's resident memory while it loads. On the emulator, that includes the card's share."""

import json
import shutil

import pytest

from tests.support.counting import figure
from tests.support.launching import launch
from tests.support.loading_peak import save_llama

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 32, "vocab_size": 4000}
LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
FP8, SHARDED = {"quantization": "fp8"}, {"parallel_strategy": "tp"}


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    yield folder, save_llama(folder, **{"small": SMALL, "8B": LLAMA_8B}[request.param])
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("checkpoint", "ranks", "options"),
    [
        ("small", 2, FP8 | SHARDED),
        pytest.param("8B", 1, FP8, marks=pytest.mark.slow),
        pytest.param("8B", 4, FP8 | SHARDED, marks=pytest.mark.slow),
        pytest.param("8B", 2, SHARDED, marks=pytest.mark.slow),
    ],
    indirect=["checkpoint"],
    ids=str,
)
def test_no_process_holds_much_more_than_its_share(checkpoint, ranks, options):
    folder, size = checkpoint
    done = launch(ranks, "-m", "tests.support.loading_peak", folder, json.dumps(options))
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    peak, held = (max(result[name] for result in results) / 10**9 for name in ("peak", "held"))
    whole = figure("GB in the checkpoint", size / 10**9)
    assert len(results) == ranks and figure("GB held", held) < 0.6 * whole
    assert held < figure("GB at the peak", peak) < held + 0.2 * whole
