"""Eager mode's compiled bodies: with collectives that are not ours, and with repeated regions."""

import pytest
import torch
import torch.distributed as dist

from optimum_gen_hpu import emulator
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.compiled import Repeated, compile_body
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from optimum_gen_hpu.runtime.tracing import end_region

pytestmark = pytest.mark.emulator


@pytest.fixture
def one_rank(runtime):
    if runtime.mode != "eager":
        pytest.skip("needs eager mode")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_collectives_compile_and_are_restored(one_rank, device):
    def body(x):
        total, parts, joined = x * 2, [torch.zeros_like(x)], torch.zeros_like(x)
        dist.all_reduce(total)
        dist.all_gather(parts, total + 1)
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(joined, parts[0] * 3)
        return joined

    originals = dist.all_reduce, dist.all_gather, dist.all_gather_into_tensor
    compiled = compile_body(body, (torch.zeros(3, device=device),), device)
    assert (dist.all_reduce, dist.all_gather, dist.all_gather_into_tensor) == originals
    assert compiled(torch.arange(3.0, device=device)).tolist() == [3, 9, 15]


@pytest.mark.depends_on("mode")
def test_regions_that_read_a_repeated_input_run_once_for_each(runtime):
    if runtime.mode != "eager":
        pytest.skip("needs eager mode")

    def body(start, parts):
        total, doubled = start + 1, []
        for part in parts:
            end_region()
            doubled.append(part * 2)
        for each in doubled:
            end_region()
            total.mul_(10).add_(each)
        end_region()
        return -total

    graphs, counters = GraphCache(runtime.device), PassCounters()
    for digits, expected in ([], -1), ([1, 2, 3], -1246), ([4], -18):
        inputs = [torch.zeros(1), Repeated(torch.zeros(1), [torch.tensor([float(n)]) for n in digits])]
        assert graphs.run("key", body, inputs, CapturePolicy(True), counters).item() == expected
    assert counters.graph_captures == 1


@pytest.mark.depends_on("mode")
def test_the_host_stays_only_so_far_ahead_of_the_regions_that_it_launches(runtime, device, monkeypatch):
    if runtime.mode != "eager":
        pytest.skip("needs eager mode")

    def body(x):
        for _ in range(12):
            end_region()
            x = x + 1
        return x

    run = compile_body(body, (torch.zeros(100, device=device),), device)
    for limit, waits in (2**30, 0), (1600, 2):  # then an event after each third region of 400 bytes
        monkeypatch.setattr("optimum_gen_hpu.runtime.compiled.QUEUED_BYTES", limit)
        before = emulator.counters()
        result = run(torch.zeros(100, device=device))
        used = emulator.counters() - before
        assert (used.syncs, used.blocking_syncs, result[0].item()) == (waits, 0, 12)
