"""Work follows need. Each test counts one figure of docs/performance.md, and `pytest -rP` prints them.

Llama-3.1-8B runs on meta tensors, which have shapes and no values. Where only a ratio per layer matters it
has two layers.
"""

import functools
import random

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.engine.memory import fit_pool, pass_bytes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.passes import Passes
from optimum_gen_hpu.execution.plans import CacheSize, Prefill, Shape, Step
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support.counting import UNCAPTURED, figure, step_work
from tests.support.graphs import prefill_shapes
from tests.support.prompts import generate, random_prompts
from tests.support.real_sizes import HEAD_SIZE, HEADS, KV_BYTES, LONG, later_chunk, llama_8b, projection_flops
from tests.support.simulation import Simulation, make_sizes
from tests.support.traffic import drain, greedy

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


def log_normal(rng, median, sigma, low, high):
    return min(max(round(median * rng.lognormvariate(0, sigma)), low), high)


def test_decode_attention_follows_the_live_tokens(weightless):
    model, sizes = llama_8b(), make_sizes(32, 8192, 2048, 128)
    runner = weightless(model, sizes.cache_size)
    flops = functools.cache(lambda s: step_work(runner, s).matrix_flops - projection_flops(model, s.rows))
    ratios = []
    for seed in range(10):
        rng, simulation = random.Random(seed), Simulation(sizes, checked=False)
        for token in range(32):
            simulation.add([token] * log_normal(rng, 450, 1.2, 30, 6000), log_normal(rng, 180, 0.7, 8, 1000))
        simulation.run()
        live = sum(row.last + 1 for step in simulation.steps for row in step.rows)
        ratios.append(
            sum(flops(step.shape) for step in simulation.steps) / (live * 2 * 4 * HEADS * HEAD_SIZE)
        )
    figure("decode attention against need, mean of ten loads", sum(ratios) / len(ratios))
    assert min(ratios) >= 1 and figure("the worst of them", max(ratios)) <= 1.5


def test_a_request_left_over_from_a_full_batch_runs_alone(tiny):
    engine = Engine(tiny(num_hidden_layers=1), max_batch_size=256, max_model_len=64, prefill_chunk_size=8192)

    def flops_of_the_last_step(neighbours):
        for prompt in random_prompts(*[4] * neighbours):
            engine.add_request(prompt, greedy(3, ignore_eos=True))
        engine.add_request([5, 6, 7], greedy(12, ignore_eos=True))
        engine.step()
        assert engine.stats.running == neighbours + 1
        for _ in range(6):
            engine.step()
        with emulator.measure() as work:
            engine.step()
        drain(engine)
        return work.matrix_flops

    assert (
        figure("a leftover request's step, in rows", flops_of_the_last_step(255) / flops_of_the_last_step(0))
        == 1
    )


@pytest.mark.usefixtures("weightless")
def test_a_card_holds_256_chats_at_a_context_of_128k():
    model = llama_8b(layers=32)
    free = 96 * 10**9 - sum(weight.nbytes for weight in model.parameters())
    backend = make_backend(model)
    sizes = fit_pool(backend, make_sizes(256, 2**17, 2048, 128).for_model(backend, Notices()), None, free)
    assert sizes.max_length == 2**17
    figure("tokens in the pool", sizes.blocks * 128)
    rng, simulation = random.Random(0), Simulation(sizes, checked=False)
    for token in range(256):
        simulation.add([token] * log_normal(rng, 600, 1, 10, 20_000), 400)
    simulation.run()
    assert figure("sequences at once", max(len(step.rows) for step in simulation.steps)) == 256
    assert simulation.scheduler.preemptions == 0


def test_the_headroom_covers_the_largest_passes(weightless):
    model, sizes = llama_8b(), make_sizes(256, 2**17, 2048, 128, blocks=4000, has_hpu_graphs=False)
    runner = weightless(model, sizes.cache_size)
    with emulator.measure() as work:
        for width in (2048, 512):
            runner.prefill(later_chunk(sizes, width, 2**17), UNCAPTURED)
        for shape in (next(sizes.prefill_shapes.all_shapes()), Shape(1, 2048)):
            runner.prefill(Prefill([], shape, is_last=True), UNCAPTURED)
        for size in (lambda shape: shape.blocks, lambda shape: shape.readers):
            runner.step(Step([], max(sizes.step_shapes.all_shapes(1), key=size)), UNCAPTURED)
    assert work.peak_temporaries < pass_bytes(runner.backend, sizes) < 10 * 2**30


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "bloom"))]
)
def test_the_headroom_covers_a_whole_warm_up(family, tiny):
    model = tiny(family, vocab_size=4000)
    engine = Engine(model, max_batch_size=2, max_model_len=400, prompt_lookup_num_tokens=2)
    with emulator.measure() as work:
        engine.warmup(progress=False)
    assert work.peak_temporaries < pass_bytes(make_backend(model), engine._core.scheduler.sizes)


def test_conversations_that_take_turns_keep_their_history(tiny):
    engine = Engine(tiny(num_hidden_layers=1, **LONG), max_batch_size=8)
    chats, history, recomputed = random_prompts(*[90] * 24), 0, 0
    for turn in range(4):
        prompts = [
            chat + message
            for chat, message in zip(chats, random_prompts(*[40] * 24, seed=turn + 1), strict=True)
        ]
        outputs = engine.generate(prompts, greedy(10, ignore_eos=True))
        if turn:
            history += sum(map(len, chats))
            recomputed += sum(map(len, chats)) - sum(output.cached_tokens for output in outputs)
        chats = [output.prompt_token_ids + output.token_ids for output in outputs]
    assert figure("share of history recomputed", recomputed / history) < 0.1


@pytest.mark.parametrize("shared", [0, 40])
def test_a_short_prompt_does_not_wait_for_a_long_one(shared, tiny):
    engine = Engine(tiny(num_hidden_layers=1, **LONG), max_model_len=16384)
    long, short = random_prompts(12_000, 20)
    engine.add_request(long, greedy())
    engine.add_request(long[:shared] + short, greedy(), "short")
    steps = next(n for n in range(1, 99) if any(delta.request_id == "short" for delta in engine.step()))
    assert figure(f"steps to the first token, with {shared} tokens shared", steps) <= 4


@pytest.mark.slow_except("mistral")
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generates_memory_is_linear_in_the_prompt(family, tiny):
    def peak(tokens):
        model = tiny(family, **LONG)
        with emulator.measure() as work:
            generate(model, random_prompts(tokens), max_new_tokens=2)
        return figure(f"peak MB at {tokens} tokens", work.peak_temporaries / 1e6)

    # A tiny model's activations are so small that the mask of one tile of queries is most of this.
    short, half, long = peak(1600), peak(8000), peak(16_000)
    assert figure("memory for ten times the prompt", long / short) <= 12 and long <= 2 * half


def test_generates_prefill_follows_the_real_tokens(tiny, weightless, monkeypatch):
    lengths, plans, prefill = [1025, *[125] * 7], [], ModelRunner.prefill
    with monkeypatch.context() as patch:
        patch.setattr(
            ModelRunner, "prefill", lambda self, plan, *rest: plans.append(plan) or prefill(self, plan, *rest)
        )
        generate(tiny(**LONG), random_prompts(*lengths), max_new_tokens=1)
    model = llama_8b()
    runner = weightless(model, CacheSize(8, 2048))
    with emulator.measure() as work:
        for plan in plans:
            runner.prefill(plan._replace(is_last=False), UNCAPTURED)
    attention = sum(2 * 4 * HEADS * HEAD_SIZE * length * (length + 1) // 2 for length in lengths)
    needed = projection_flops(model.model, sum(lengths)) + attention
    assert 1 <= figure("prefill FLOPs against need", work.matrix_flops / needed) <= 1.3


@pytest.mark.parametrize(
    ("size", "shape", "tokens"),
    [
        (CacheSize(32, 8192, 2048, 128), Shape(32, blocks=1024), 1024 * 128),
        (CacheSize(32, 8192, 2048, 128), Shape(32, width=5, blocks=1024), 1024 * 128),
        (CacheSize(32, 8192), Shape(32, length=4096), 32 * 4096),
    ],
    ids=["blocks", "blocks with four drafts", "dense"],
)
def test_attentions_temporaries_are_small_beside_what_it_reads(size, shape, tokens, weightless):
    work = step_work(weightless(llama_8b(), size), shape)
    assert (
        figure("temporaries against one layer's KV bytes", work.peak_temporaries / (tokens * KV_BYTES)) <= 1.5
    )


@pytest.mark.slow_except(True)
@pytest.mark.parametrize("paged", [False, True])
def test_a_sliding_window_reads_only_its_window(paged, tiny):
    def flops(family, tokens):
        model, prompts = tiny(family, **LONG), random_prompts(tokens)
        engine = Engine(model, max_model_len=4096, block_size=8) if paged else None

        def run(new):
            with emulator.measure() as work:
                if engine:
                    engine.reset_prefix_cache()
                    engine.generate(prompts, greedy(new, ignore_eos=True))
                else:
                    generate(model, prompts, max_new_tokens=new, ignore_eos=True)
            return work.matrix_flops

        run(1)
        return run(5) - run(1)

    assert flops("mistral", 2000) == flops("mistral", 200)
    # One of Qwen3's two layers slides.
    assert flops("qwen3", 2000) < 0.6 * flops("llama", 2000)


@pytest.mark.slow
def test_warm_up_compiles_as_many_ops_for_twelve_times_the_layers(tiny, runtime):
    def ops_compiled(layers, hidden_size):
        """A size of its own keeps each model from finding the other's recipes."""
        model = tiny(num_hidden_layers=layers, hidden_size=hidden_size, vocab_size=70 + layers)
        with emulator.measure() as work:
            Engine(model, max_batch_size=1, max_model_len=hidden_size).warmup(progress=False)
        return work.ops_compiled

    deep = ops_compiled(24, 48)
    assert (
        figure(f"ops compiled in {runtime.mode} mode, 24 layers against 2", deep / ops_compiled(2, 56)) <= 1.2
    )


@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_warm_up_at_256_rows_of_32k_tokens_captures_at_most_160_graphs(runs, tiny, runtime, monkeypatch):
    """The quick form captures the same graphs, with nothing in the model's and the sampler's."""
    model = tiny(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, hidden_size=4, **LONG)
    engine = Engine(model, max_batch_size=256, max_model_len=32768)
    if not runs:
        outputs = {
            "record": torch.zeros(1, 1, 2, dtype=torch.int32),
            "tokens": torch.zeros(1, 1, dtype=torch.long),
        }
        monkeypatch.setattr(ModelRunner, "prefill", lambda *_, **__: None)
        monkeypatch.setattr(Passes, "step", lambda *_: None)
        monkeypatch.setattr("optimum_gen_hpu.execution.runner.finish_pass", lambda *_: outputs)
        monkeypatch.setattr(
            "optimum_gen_hpu.execution.runner.top_logprobs", lambda *_: [outputs["record"]] * 2
        )
    before = emulator.counters()
    engine.warmup(progress=False)
    graphs = engine.stats.graphs_held + engine.stats.other_graphs_held
    prefills = prefill_shapes(engine)
    assert figure("graphs of steps and samplers", graphs - len(prefills)) <= 160
    shapes = list(engine._core.sizes.prefill_shapes.all_shapes())
    assert figure("graphs of prefills", len(prefills)) <= len(shapes)
    if runs and runtime.mode == "lazy":
        small = [shape for shape in shapes if not shape.length and shape.tokens <= 1024]
        assert sorted(prefills) == sorted(small) and len(small) == 26
    assert (emulator.counters() - before).captures == (graphs if runtime.mode == "lazy" else 0)


def test_the_sampler_pays_only_for_the_features_in_use(tiny):
    engine = Engine(tiny(num_hidden_layers=1, vocab_size=30_000))

    def ops(new, **settings):
        with emulator.measure() as work:
            engine.generate([5, 6], SamplingParams(max_tokens=new, ignore_eos=True, **settings))
        return work.bytes_moved

    for new in (1, 4):
        best, temperature, top_p = ops(new, temperature=0), ops(new, temperature=0.7), ops(new, top_p=0.9)
        assert 0 < temperature - best < (top_p - best) / 4


def test_a_steps_work_does_not_follow_the_configured_limits(tiny):
    def bytes_moved(rows, length):
        engine = Engine(tiny(**LONG), max_batch_size=rows, max_model_len=length, prompt_lookup_num_tokens=2)
        params = SamplingParams(seed=0, top_p=0.9, repetition_penalty=1.1, max_tokens=6, ignore_eos=True)
        engine.generate([7], params)
        with emulator.measure() as work:
            engine.generate([5, 6], params)
        return work.bytes_moved

    assert bytes_moved(64, 32768) == bytes_moved(2, 8192)
