"""Eager mode's compiled bodies, where other code than ours calls torch.distributed."""

import pytest
import torch
import torch.distributed as dist

from optimum_gen_hpu.runtime.compiled import compile_body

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
