"""DeepSeek V3.2's attention at its real sizes, on meta tensors. `pytest -rP` prints the figures."""

import functools

import pytest
import torch
import transformers

from optimum_gen_hpu import emulator
from optimum_gen_hpu.engine.memory import pass_bytes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.plans import Step, StepRow
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support.counting import UNCAPTURED, Dispatched, figure, step_work
from tests.support.real_sizes import later_chunk
from tests.support.simulation import make_sizes

pytestmark = [pytest.mark.emulator, pytest.mark.stack("5")]

CONTEXT, CHOSEN, INDEX_KEY_BYTES, LATENT_BYTES = 2**17, 2048, 2 * 128, 2 * 576


@functools.cache
def one_layer():
    config = transformers.AutoConfig.for_model("deepseek_v32", num_hidden_layers=1)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()


@pytest.fixture
def engine_of(meta):
    def make(rows, chunk_size=2048):
        backend = make_backend(one_layer())
        sizes = make_sizes(rows, CONTEXT, chunk_size, 128, has_hpu_graphs=False).for_model(backend, Notices())
        return sizes, ModelRunner(meta, backend, sizes.cache_size)

    return make


def gathers(runner, shape):
    """The bytes of each from the cache."""
    stored = {flat.untyped_storage() for parts in runner.cache.layers for flat in parts}
    with Dispatched() as ops:
        step_work(runner, shape)
    reads = [(name, args) for name, args, _ in ops.calls if any(is_in(stored, each) for each in args)]
    assert {name for name, _ in reads} == {"view", "index_copy", "index_select"}
    return [args[0][0].nbytes * len(args[2]) for name, args in reads if name == "index_select"]


def is_in(storages, value):
    return isinstance(value, torch.Tensor) and value.untyped_storage() in storages


def rows_at(*lengths):
    return [StepRow(slot, [0], length - 1, length - 1) for slot, length in enumerate(lengths)]


@pytest.mark.parametrize("rows", [1, 8])
def test_a_step_reads_the_indexers_keys_and_the_chosen_tokens(rows, engine_of):
    sizes, runner = engine_of(rows)
    (step,) = sizes.step_shapes.split(rows_at(*[CONTEXT - 100] * rows), 1)
    needed = rows * (CONTEXT * INDEX_KEY_BYTES + CHOSEN * LATENT_BYTES)
    assert 1 <= figure("bytes read from the cache", sum(gathers(runner, step.shape)) / needed) < 1.3


def test_no_gather_exceeds_512_mb(engine_of):
    sizes, runner = engine_of(256)
    shapes = list(sizes.step_shapes.all_shapes(1))
    for shape in (shapes[0], max(shapes, key=lambda shape: shape.rows * shape.length)):
        found = gathers(runner, shape)
        assert max(found) <= 512 * 10**6 < sum(found)


def test_short_rows_are_not_padded_to_a_long_one(engine_of):
    sizes, _ = engine_of(16)
    steps = sizes.step_shapes.split(rows_at(CONTEXT, *[1000] * 15), 1)
    assert [(step.shape.rows, step.shape.length) for step in steps] == [(16, 1024), (1, CONTEXT)]
    assert len(sizes.step_shapes.split(rows_at(CONTEXT, 1000), 1)) == 1  # a second pass would cost more


def test_a_wide_chunk_stays_within_the_kernels_workspace(engine_of):
    sizes, runner = engine_of(1, chunk_size=8192)
    with Dispatched() as ops:
        runner.prefill(later_chunk(sizes, 8192, 8192), UNCAPTURED)
    calls = [args for name, args, _ in ops.calls if name == "sdpa_recomp_fwd"]
    assert max(4 * query.shape[:-1].numel() * keys.shape[-2] for query, keys, *_ in calls) == 2**31


def test_the_headroom_covers_the_passes(engine_of):
    sizes, runner = engine_of(16)
    with emulator.measure() as work:
        runner.prefill(later_chunk(sizes, 2048, CONTEXT), UNCAPTURED)
        runner.step(Step([], next(sizes.step_shapes.all_shapes(1))), UNCAPTURED)
    assert figure("peak against the headroom", work.peak_temporaries / pass_bytes(runner.backend, sizes)) < 1
