"""Random requests for an engine, and what each should get."""

from optimum_gen_hpu import Engine, SamplingParams

from . import simulation
from .models import EOS
from .prompts import random_prompts


def greedy(max_tokens=8, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **settings)


def small_engine(model, blocks, block_size, **settings):
    """With so many blocks of every layer, or with what a sequence of those needs for its windows."""
    use_mtp = settings.get("use_mtp", False)
    per_token = Engine(model, max_batch_size=1, max_model_len=2, use_mtp=use_mtp)._core.sizes.page_bytes // 2
    most = blocks * block_size * per_token
    engine = Engine(model, block_size=block_size, kv_cache_bytes=most, **settings)
    sizes = engine._core.sizes
    if not any(group.keeps.window for group in sizes.groups):
        return engine
    needed = sizes.pages_for(blocks * block_size) * most // sizes.blocks + 1
    return Engine(model, block_size=block_size, kv_cache_bytes=min(needed, most), **settings)


def step_outputs(engine):
    """Runs one step, and returns the outputs of the requests that it ended."""
    return {delta.request_id: delta.output for delta in engine.step() if delta.output}


def drain(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs.update(step_outputs(engine))
    return outputs


def random_params(rng):
    choices = {
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": rng.randint(1, 3),
        "logit_bias": {rng.randrange(3, 90): 2.0, EOS: 1.0},
        "stop_token_ids": rng.sample(range(3, 90), 5),
        "min_tokens": 3,
    }
    if rng.random() < 0.4:
        choices.update(top_k=rng.choice([5, 80]), top_p=0.8, min_p=0.05, frequency_penalty=0.5, logprobs=2)
        fixed = {"seed": rng.randrange(99), "n": rng.randint(1, 2), "temperature": 1.3}
    else:
        fixed = {"temperature": 0}
    chosen = {name: value for name, value in choices.items() if rng.random() < 0.3}
    return SamplingParams(max_tokens=rng.randint(3, 20), **fixed, **chosen)


def as_stock_options(params):
    return {
        "max_new_tokens": params.max_tokens,
        "min_new_tokens": params.min_tokens,
        "repetition_penalty": params.repetition_penalty,
        "no_repeat_ngram_size": params.no_repeat_ngram_size,
        "sequence_bias": [[[token], bias] for token, bias in (params.logit_bias or {}).items()] or None,
        "eos_token_id": [EOS, *(params.stop_token_ids or ())],
    }


def random_traffic(engine, rng, ticks, stems=(25, 70, 130)):
    """Returns each request's prompt, settings and output."""
    requests, outputs, stems = {}, {}, random_prompts(*stems)
    for _ in range(ticks):
        if rng.random() < 0.35:
            prompt = rng.choice([[], [], *stems]) + random_prompts(rng.randint(1, 30), seed=rng.random())[0]
            params = random_params(rng)
            requests[engine.add_request(prompt, params)] = prompt, params
        if requests and rng.random() < 0.08:
            engine.abort(rng.choice(list(requests)[-4:]))
        outputs.update(step_outputs(engine))
    outputs.update(drain(engine))
    assert outputs.keys() == requests.keys()
    return [(*requests[name], outputs[name]) for name in requests]


def assert_equal_solo_runs(served, model, stock):
    """Greedy requests against unpatched transformers, and seeded ones against an engine with only them."""
    alone = Engine(model, max_batch_size=1)
    for prompt, params, output in served:
        if params.temperature:
            alone.reset_prefix_cache()
            expected = [sample.token_ids for sample in alone.generate([prompt], params)[0].outputs]
        else:
            options = as_stock_options(params)
            # On 4.55, Mamba's own cache misplaces tokens until it has seen a convolution's worth.
            if len(prompt) < getattr(model.config, "conv_kernel", 0) - 1:
                options["use_cache"] = False
            expected = stock.solo(model, [prompt], **options)
        for sample, tokens in zip(output.outputs, expected, strict=True):
            assert sample.token_ids == (
                tokens[: len(sample.token_ids)] if sample.finish_reason == "abort" else tokens
            )


def assert_accounted_for(engine):
    """For an idle engine: every page, snapshot and copy on the host is cached, and then free."""
    core = engine._core
    stats, pool, on_host = engine.stats, core.scheduler.pool, core.runner.copier.on_host
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    core.loop.run_copies(core)
    simulation.assert_accounted_for(pool, on_host.bytes if core.sizes.page_bytes else None)
    engine.reset_prefix_cache()
    assert (engine.stats.cached_blocks, engine.stats.offloaded_bytes, on_host.bytes) == (0, 0, 0)
    assert sorted(pool.pages.free) == list(range(stats.total_blocks)) and not pool.root.children
    assert len(pool.snapshots.free) == core.sizes.snapshots
