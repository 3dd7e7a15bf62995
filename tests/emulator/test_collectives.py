"""Collectives between two gloo processes, which two_ranks.py runs, and on meta tensors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers"), pytest.mark.depends_on("mode")]

# At step s, rank r holds [s, r + 1]. Doubled and summed that is [4s, 6], and each rank adds r to its part.
# Each call sums 2 floats and gathers 4.
THREE_CALLS = [[[4 * step, 6, 4 * step + 1, 7], 2, 8 + 16] for step in range(3)]


@pytest.fixture(scope="module")
def ranks(runtime, tmp_path_factory):
    """Each rank's results, by scenario, in this run's mode."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    environment = os.environ | {
        "PT_HPU_LAZY_MODE": "1" if runtime.mode == "lazy" else "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = Path(__file__).with_name("two_ranks.py")
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, script, rank, store], **options) for rank in "01"]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], [errors for _, errors in outputs]
    return [json.loads(printed.splitlines()[-1]) for printed, _ in outputs]


def both(ranks, scenario):
    assert ranks[0][scenario] == ranks[1][scenario]
    return ranks[0][scenario]


def test_collectives_run_and_are_counted_under_strict_mode(ranks):
    assert both(ranks, "direct") == THREE_CALLS


def test_every_replay_runs_and_counts_them(hpu, ranks):
    assert both(ranks, "captured") == [THREE_CALLS, 2]


def test_functional_collectives_are_counted_in_compiled_code(runtime, ranks):
    if runtime.mode != "eager":
        pytest.skip("torch.compile needs eager mode")
    assert both(ranks, "compiled") == THREE_CALLS


def test_tuning_neither_drops_them_nor_merges_across_them(hpu, ranks):
    # The last call has x = 2 and 3. The state is doubled twice in each of three calls.
    assert ranks[0]["tuned"] == [[4, 5, 11, 15], [64]]
    assert ranks[1]["tuned"] == [[6, 7, 11, 3], [64]]


def test_integers_are_summed_in_float32_and_gathered_exactly(ranks):
    odd = 2**24 + 1
    rounded_sum = [2**25, 6]
    assert both(ranks, "integers") == [[*rounded_sum, odd, 3, odd, 3, *rounded_sum]] * 2


def test_only_a_lazy_collective_stays_inside_its_recipe(hpu, ranks):
    assert both(ranks, "recipes") == [1, 0, 2, 0]


def test_capture_needs_lazy_collectives(hpu, ranks):
    message = both(ranks, "refused")
    assert "two_ranks.py" in message
    assert "without PT_HPU_ENABLE_LAZY_COLLECTIVES=true" in message


def test_collectives_on_the_host_pass_untouched(ranks):
    objects, everyone, wide, beat, counted = both(ranks, "on_the_host")
    assert (objects, everyone) == ([{"from": 0}], [0, 1])
    assert (wide, beat) == ([2**41 + 2], [2**41 + 1])
    assert counted == [0, 0, 0]


ON_META = """
import os, pytest, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from optimum_gen_hpu import emulator
emulator.install()
from habana_frameworks.torch.hpu import wrap_in_hpu_graph_func

os.environ["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "1"
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
x = torch.empty(5, dtype=torch.bfloat16, device="meta")
whole = x.new_empty(40)

def body():
    dist.all_reduce(x)
    dist.reduce_scatter_tensor(x, whole)

graph = wrap_in_hpu_graph_func(body)
for call in (body, graph, graph):
    with emulator.measure() as work:
        call()
    print(work.ops, work.bytes_moved, work.collectives, work.collective_bytes)
with emulator.measure(), pytest.raises(emulator.EmulationError, match="no scatter"):
    dist.scatter(x, [x] * 8)
for form, report in [
    (lambda: dist.all_gather_into_tensor(whole, x), "stale values"),
    (lambda: dist.all_reduce((x * 2).view(1, 5)), "platform-findings"),
]:
    with emulator.measure():
        form()
        with pytest.raises(emulator.EmulationError, match=report):
            wrap_in_hpu_graph_func(form)()
"""


def test_on_meta_tensors_they_are_only_counted(hpu, python):
    # The sum reads and writes 10 bytes. The scattered sum reads 80 and writes 10.
    assert python("-c", ON_META).stdout.splitlines() == ["2 110 2 90"] * 3
