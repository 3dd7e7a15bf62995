"""FP8, 4 bits and tensor parallelism at real sizes, on meta tensors. `pytest -rP` prints the figures."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from optimum_gen_hpu import emulator, quantize
from optimum_gen_hpu.checkpoint.formats import Entry
from optimum_gen_hpu.checkpoint.load import deferred_model
from optimum_gen_hpu.checkpoint.placing import Deferred, Placer
from optimum_gen_hpu.engine.memory import fit_pool, pass_bytes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.plans import CacheSize, Shape, Step
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.fp8_cache import with_fp8_cache
from optimum_gen_hpu.models.backends.select import make_backend
from optimum_gen_hpu.models.moe.experts import StackedExperts, gated
from optimum_gen_hpu.models.moe.forms import mix
from optimum_gen_hpu.models.parallel.plan import prepare_shares
from optimum_gen_hpu.models.quant.weights import Int4Weight
from optimum_gen_hpu.runtime.experts import Routing
from tests.support.counting import UNCAPTURED, figure, step_work
from tests.support.real_sizes import KV_BYTES, later_chunk, llama_8b, llama_70b
from tests.support.simulation import make_sizes

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

POOL = CacheSize(32, 8192, 1024, 128)


def size_of(module):
    return sum(weight.nbytes for weight in module.parameters())


def fp8_8b():
    return quantize(copy.deepcopy(llama_8b()), "fp8")


def test_fp8_layers_take_half_and_a_step_reads_half(weightless):
    wide, narrow = llama_8b(), fp8_8b()
    assert figure("bytes of the layers", size_of(narrow.model.layers) / size_of(wide.model.layers)) < 0.501
    head = wide.lm_head.weight.nbytes
    moved = [
        step_work(weightless(model, POOL), Shape(1, blocks=1)).bytes_moved - head for model in (narrow, wide)
    ]
    assert figure("bytes that the layers move at one row", moved[0] / moved[1]) < 0.52


@pytest.mark.parametrize("is_paged", [True, False], ids=["blocks", "dense"])
def test_an_fp8_cache_is_never_widened_in_a_step(is_paged, meta):
    def moved_by_more_tokens(backend, **options):
        runner = ModelRunner(meta, backend, POOL if is_paged else CacheSize(32, 4096))
        shapes = [Shape(32, blocks=n) if is_paged else Shape(32, length=4 * n) for n in (512, 1024)]
        less, more = (step_work(runner, shape, **options).bytes_moved for shape in shapes)
        return (more - less) / (512 * 128 * 2 * KV_BYTES)

    backend = make_backend(llama_8b())
    wide = figure("bytes moved for each one of a 16-bit cache", moved_by_more_tokens(backend))
    narrow = moved_by_more_tokens(with_fp8_cache(backend, meta, Notices()))
    assert figure("FP8 against that", narrow / wide) < 1
    # FusedSDPA, which counts no scores, takes no FP8. This is the cheapest 16-bit step that does without it.
    unfused = moved_by_more_tokens(backend, attn_softmax_bf16=True)
    assert figure("FP8 against a step without FusedSDPA", narrow / unfused) < 0.75


def test_the_headroom_covers_passes_in_fp8(meta):
    sizes = make_sizes(256, 2**17, 2048, 128, blocks=8000, has_hpu_graphs=False)
    runner = ModelRunner(meta, with_fp8_cache(make_backend(fp8_8b()), meta, Notices()), sizes.cache_size)
    with emulator.measure() as work:
        runner.prefill(later_chunk(sizes, 2048, 2**17), UNCAPTURED)
        runner.step(Step([], next(sizes.step_shapes.all_shapes(1))), UNCAPTURED)
    assert work.peak_temporaries < pass_bytes(runner.backend, sizes)


def test_4_bit_experts_that_no_token_chose_are_not_unpacked():
    """Qwen3-30B-A3B's 128 experts, of which one token uses eight."""

    def stack(outputs, inputs):
        words = functools.partial(torch.empty, dtype=torch.int32, device="meta")
        tensors = {
            "packed": words(128, inputs, outputs // 8),
            "zeros": words(128, inputs // 128, outputs // 8),
        }
        scales = torch.empty(128, inputs // 128, outputs, dtype=torch.bfloat16, device="meta")
        return Int4Weight((128, outputs, inputs), torch.bfloat16, scales=scales, **tensors)

    bank = StackedExperts(stack(1536, 2048), stack(2048, 768), gated(torch.nn.functional.silu), "silu")
    empty = functools.partial(torch.empty, device="meta")
    routing = Routing(empty(1, 2048, dtype=torch.bfloat16), empty(1, 8, dtype=torch.long), empty(1, 8))
    with emulator.measure() as work:
        mix(bank, routing, use_kernel=True, may_skip_kernel=True)
    chosen = (bank.inner.nbytes + bank.down.nbytes) * 8 / 128
    assert figure("bytes moved against those experts in bfloat16", work.bytes_moved / chosen) < 3


@pytest.fixture
def share_of_70b(meta):
    """share_of_70b(ranks, layers, to_fp8) is the last rank's, with collectives that only count."""

    def make(ranks, layers, to_fp8=False):
        if not dist.is_initialized():
            dist.init_process_group("fake", rank=ranks - 1, world_size=ranks, store=FakeStore())
        with torch.device("meta"):
            layouts = transformers.LlamaForCausalLM(llama_70b(layers)).state_dict()
        tensors = {key: Deferred(layout, Entry(layout, layout.clone)) for key, layout in layouts.items()}
        model = deferred_model(llama_70b(layers), tensors, torch.bfloat16)
        with meta.launch():
            Placer(model, prepare_shares(model, ranks - 1, ranks), to_fp8, meta).place_all()
        return model

    yield make
    dist.destroy_process_group()


def test_each_of_eight_ranks_does_an_eighth_of_a_70b_step(share_of_70b, meta, weightless):
    with torch.device("meta"):
        whole = transformers.LlamaForCausalLM(llama_70b()).to(torch.bfloat16).eval()
    share = share_of_70b(8, layers=2)
    assert figure("weights against an eighth", 8 * size_of(share) / size_of(whole)) < 1.001
    runner = ModelRunner(meta, make_backend(share), POOL, one_rank_samples=True)
    alone = weightless(whole, POOL)
    assert 8 * runner.bytes == alone.bytes
    work, all_work = (step_work(each, Shape(32, blocks=512)) for each in (runner, alone))
    assert 8 * work.matrix_flops == pytest.approx(all_work.matrix_flops, rel=1e-5)
    assert figure("bytes moved against an eighth", 8 * work.bytes_moved / all_work.bytes_moved) < 1.1
    assert work.collectives == 2 * 2 + 3  # for each layer; then the tokens, the embedding and the logits


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "to_fp8"), [(2, False), (8, False), (1, True), (2, True)])
def test_a_70b_model_fits(ranks, to_fp8, share_of_70b, meta):
    """On cards of 96 GB, with 64 rows and a context of 32k."""
    model = share_of_70b(ranks, 80, to_fp8)
    backend = with_fp8_cache(make_backend(model), meta, Notices()) if to_fp8 else make_backend(model)
    free = 96 * 10**9 - 10**9 * figure("GB of weights on each", size_of(model) / 10**9)
    sizes = fit_pool(backend, make_sizes(64, 2**15, 2048, 128).for_model(backend, Notices()), None, free)
    assert figure("tokens in the pool", sizes.blocks * 128) > 2**15
