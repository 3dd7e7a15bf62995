"""What each rank runs in the tests of tensor parallelism. Only rank 0 returns an engine's results."""

import math
import random
from unittest import mock

import pytest
import torch
import transformers

from optimum_gen_hpu import Engine, emulator, load_model
from optimum_gen_hpu.attention import sparse
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.quant.weights import inputs_unrounded

from . import agents, drafts, heads, loras
from .prompts import generate
from .spying import spy
from .traffic import drain, greedy, random_traffic

FULL = {"max_new_tokens": 8, "eos_token_id": None}


def shard(path, is_shared=True, **options):
    return load_model(path, dtype=torch.float32, parallel_strategy="tp" if is_shared else None, **options)


def lead(engine, work):
    if engine.rank:
        return engine.follow()
    try:
        return work()
    finally:
        engine.close()


def traffic(path, draft_path=None, **settings):
    model = shard(path)
    draft_model = draft_path and shard(draft_path, is_shared=False)
    sizes = {"max_batch_size": 4, "max_model_len": 96, "prefill_chunk_size": 40, "block_size": 8}
    per_token = 2 * 2 * 8 * 4 * (3 if draft_path else 1)  # one head in two layers, and the draft model's two

    def work():
        served = random_traffic(engine, random.Random(1), ticks=70, stems=(17, 30, 44))
        (heads,) = {shape.heads for shape in engine._core.runner.cache.shapes}
        return served, engine.stats, {"weights": model.num_parameters(), "heads": heads}

    with drafts.restless_drafts():
        engine = Engine(model, kv_cache_bytes=96 * per_token, draft_model=draft_model, **sizes, **settings)
        return lead(engine, work)


def with_agents(path, family):
    """The other rank returns what it still holds in the host's memory."""

    def work():
        heads = min(shape.heads for shape in engine._core.runner.cache.shapes)
        assert engine._core.sizes.ranks == 1 + (family in agents.SHARED)
        return *agents.run(engine, random.Random(family)), heads

    def top(*arguments, own=sparse._top):
        """Cards may order ties differently, so here the other rank orders everything differently."""
        return [each.flip(1) if torch.distributed.get_rank() else each for each in own(*arguments)]

    with agents.small_tiles(), drafts.restless_drafts(), mock.patch.object(sparse, "_top", top):
        engine = agents.engine_for(shard(path))
        found = lead(engine, work)
    return engine._follower._runner.copier.on_host.bytes if engine.rank else found


def with_head(path, prompts, **settings):
    """The tokens of `generate()` and of an engine, the drafts of both, and the ranks that share the cache."""

    def work():
        outputs = engine.generate(2 * prompts, greedy(ignore_eos=True))
        return [output.token_ids for output in outputs], seen, engine._core.sizes.ranks

    model = shard(path)
    with drafts.restless_drafts(), heads.watching_drafts() as seen:
        generated = generate(model, prompts, use_mtp=True, **FULL)
        engine = Engine(
            model, use_mtp=True, max_batch_size=2, block_size=4, prefill_chunk_size=16, **settings
        )
        return generated, lead(engine, work)


def in_a_pool_for_one(path, prompts):
    """Then in one for all four rows, which the ranks have no need to share."""
    model = shard(path)
    sizes = {"max_batch_size": 4, "max_model_len": 64, "block_size": 8, "prefill_chunk_size": 32}

    def work():
        outputs = engine.generate(prompts, greedy(ignore_eos=True))
        return engine._core.runner.size, [output.token_ids for output in outputs]

    found = []
    for sequences in (1, 4):
        engine = Engine(
            model, kv_cache_bytes=sequences * 64 * 2 * (8 + 8) * 4, **sizes
        )  # two layers' latents
        found.append(lead(engine, work))
    return found


def served(path, prompts, loading=None, is_shared=True, **settings):
    engine = Engine(shard(path, is_shared, **loading or {}), prefill_chunk_size=32, **settings)
    return lead(engine, lambda: engine.generate(prompts, greedy(ignore_eos=True, prompt_logprobs=0)))


@inputs_unrounded()
def with_experts(path, prompts, **loading):
    """Through the engine, and through the model's own forward pass."""
    model = shard(path, **loading)
    with torch.no_grad():
        own = model(torch.tensor(prompts[:1])).logits[0].log_softmax(1).tolist()
    held = find_moe_layers(model)[0].experts().held
    engine = Engine(model, prefill_chunk_size=32)
    outputs = lead(engine, lambda: engine.generate(prompts, greedy(ignore_eos=True)))
    tokens = [output.token_ids for output in outputs or ()]
    return {"tokens": tokens, "own logprobs": own, "held": held and held.ids}


def generated(path, prompts):
    model = shard(path)
    torch.manual_seed(torch.distributed.get_rank())
    sampled = generate(model, prompts, max_new_tokens=8, do_sample=True, temperature=3.0)
    return {"greedy": generate(model, prompts, max_new_tokens=8), "sampled": sampled}


def with_loras(path, folder, prompts):
    """The bank grows, and the last LoRA takes the lines of an unloaded one."""

    def tokens_with(name):
        return [output.token_ids for output in engine.generate(prompts, greedy(adapter=name))]

    def work():
        tokens = {loras.BASE: tokens_with(None)}
        for name in ("small", "wide"):
            engine.load_adapter(name, folder / name)
            tokens_with(name)
        tokens["small"] = tokens_with("small")
        engine.unload_adapter("small")
        engine.load_adapter("uneven", folder / "uneven")
        return tokens | {name: tokens_with(name) for name in ("wide", "uneven")}

    engine = Engine(shard(path), lora_capacity=4)
    return lead(engine, work)


def with_nan_on_the_last_rank(path, prompts):
    """In the last layer's values of a chunk without logits, from where nothing carries it to rank 0."""
    model, fed = shard(path), []
    poison = math.nan if torch.distributed.get_rank() else 0.0
    model.register_forward_pre_hook(spy(lambda *call: fed.append(call[2]["input_ids"])), with_kwargs=True)
    model.model.layers[-1].self_attn.v_proj.register_forward_hook(
        spy(lambda _, args, states: states + torch.where(fed[-1][:, :, None] == 1, poison, 0.0))
    )
    engine = Engine(model, max_batch_size=1, max_model_len=80, block_size=8, prefill_chunk_size=32)

    def work():
        failing = engine.add_request(
            [5] * 20 + [1] + [6] * 10, greedy(0, prompt_logprobs=0, prompt_logprobs_start=31)
        )
        reason = drain(engine)[failing].finish_reason
        outputs = engine.generate(prompts, greedy(logit_bias={1: -math.inf}))
        return reason, [output.token_ids for output in outputs]

    return lead(engine, work)


def misuse(path):
    def refusal(action):
        with pytest.raises(RuntimeError) as caught:
            action()
        return str(caught.value)

    model = shard(path)
    engine = Engine(model)
    if engine.rank:
        message = refusal(lambda: engine.generate([5]))
        engine.follow()
        return [message]
    messages = [
        refusal(action) for action in (engine.follow, lambda: Engine(model), lambda: generate(model, [[5]]))
    ]
    model.model.layers[0].self_attn.scaling = 2.0
    messages.append(refusal(lambda: engine.generate([5])))
    engine.close()
    return [*messages, refusal(lambda: engine.generate([5]))]


def compiled_after_warm_up(path):
    """A follower cannot tell when warm-up ends, so it counts one engine without traffic and one with."""
    model = shard(path)

    def counts(ticks):
        def work():
            engine.warmup(progress=False)
            served = random_traffic(engine, random.Random(3), ticks, stems=(9, 17))
            assert bool(served) == bool(ticks)

        engine = Engine(model, max_batch_size=1, max_model_len=72, prefill_chunk_size=32, block_size=16)
        before = emulator.counters()
        lead(engine, work)
        return emulator.counters() - before

    with emulator.strict():
        cold = counts(0)  # recipes and compiled regions last from one engine to the next
        return cold, counts(0), counts(12)


@torch.no_grad()
def logprobs(path, prompt):
    """From the model's own forward pass."""
    caps_scores = getattr(transformers.AutoConfig.from_pretrained(path), "attn_logit_softcapping", None)
    model = shard(path, attn_implementation="eager" if caps_scores else None)
    return model(torch.tensor([prompt])).logits[0].log_softmax(1).tolist()
