"""Sessions of agents in a pool that is far too small, which use every part of the cache at once."""

import contextlib
import dataclasses
from unittest import mock

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.cache import storage
from optimum_gen_hpu.cache.copies import Offload, Reload, StateCopy
from optimum_gen_hpu.compat.versions import IS_V5
from optimum_gen_hpu.execution import prefill_shapes

from .prompts import random_prompts
from .traffic import assert_accounted_for, drain, greedy, random_params, step_outputs

# The first has windows, recurrent layers and full attention, where transformers has such a model.
WITH_BOTH = ["lara_mini"] if IS_V5 else []
WITH_WINDOWS = [
    "gemma3_text",
    "mistral",
    "gpt_oss",
    "gemma2",
    *(["gemma4_text", "llama4_text"] if IS_V5 else []),
]
RECURRENT = ["bamba", "mamba", "lfm2", *(["qwen3_5_text", "kimi_linear"] if IS_V5 else [])]
SPARSE = ["deepseek_v32", "glm_moe_dsa", "dots3_note_text", "qwen4_text", "deepseek_v4"] if IS_V5 else []
FAMILIES = [*WITH_BOTH, *WITH_WINDOWS, *RECURRENT, "deepseek_v3", *SPARSE]
# Ranks share the caches of these.
SHARED = ["deepseek_v3", *(["glm_moe_dsa", "hy_v4"] if IS_V5 else [])]
ON_RANKS = [*WITH_BOTH, "gemma3_text", "qwen3_5_text" if IS_V5 else "bamba", *SHARED, *SPARSE[-3:]]
LENGTH, BLOCK_SIZE, CHUNK_SIZE, DRAFTS = 112, 4, 32, 2
_SLIDING = "sliding_attention"


def changes(family):
    """Three layers with a window beside two without, so that a block of theirs takes two pages."""
    if family == "gemma3_text":
        return {"num_hidden_layers": 5, "layer_types": [_SLIDING, "full_attention"] * 2 + [_SLIDING]}
    if family == "glm_moe_dsa":
        return {"indexer_types": ["full", "shared"] * 2}
    return {"sliding_window": 6} if family == "gpt_oss" else {}


@contextlib.contextmanager
def small_tiles():
    """So that a context of a hundred tokens has several sizes of them."""
    sizes = {"_TILE_KEYS": 32, "_SMALLEST_TILE": 8, "_TILE_STEP": 4, "_SHORT_CONTEXT": 0}
    with mock.patch.multiple(prefill_shapes, **sizes), mock.patch.object(storage, "_LONGEST_RUN", 4):
        yield


def engine_for(model, **settings):
    """Its pool holds one sequence at its longest, and a third more. The host has room for four pools."""
    drafts = {} if {"draft_model", "use_mtp"} & settings.keys() else {"prompt_lookup_num_tokens": DRAFTS}
    with mock.patch("optimum_gen_hpu.engine.building.fit_pool", _sized):
        return Engine(
            model,
            max_batch_size=4,
            max_model_len=LENGTH,
            block_size=BLOCK_SIZE,
            prefill_chunk_size=CHUNK_SIZE,
            **drafts,
            **settings,
        )


def _sized(backend, sizes, *_):
    """A tiny model's states are large beside its pages, and a pool of so few bytes would get no snapshot."""
    sizes = sizes.shared_by(backend.sharing_ranks) if backend.sharing_ranks > 1 else sizes
    pages = sizes.pages_for(LENGTH) * 4 // 3 if sizes.page_bytes else sizes.slots + 3
    snapshots = 3 if sizes.state_bytes else 0
    on_host = 4 * (pages * sizes.page_bytes + snapshots * sizes.state_bytes) + 2**12
    return dataclasses.replace(sizes, blocks=pages, snapshots=snapshots, host_bytes=on_host)


def run(engine, rng, ticks=110):
    """Returns each request's prompt, settings and output, and which mechanisms were used."""
    seen = set()
    runner = engine._core.runner
    system, *tasks = random_prompts(18, 17, 20, 33)
    starts = [system, *(system + task for task in tasks), []]  # shared prefixes, one inside the other
    requests, outputs = {}, {}

    def note_copy(copy, _):
        if isinstance(copy, Offload | Reload):
            seen.add(f"{type(copy).__name__} of {'states' if copy.is_state else 'pages'}")
        seen.update(["snapshots"] if isinstance(copy, StateCopy) else [])

    def note_step(plan, _):
        seen.update(["shared blocks"] if plan.shape.tiers else [])
        is_sliding = (
            row.blocks[0] == row.blocks[1] or any(first for first, _ in row.windows)
            for row in plan.rows
            if len(row.blocks) > 1
        )
        seen.update(["freed windows"] if any(is_sliding) else [])

    def note_prefill(plan, _):
        seen.update(["tiles"] if plan.shape.common else [])

    with contextlib.ExitStack() as patches:
        for name, note in (("copy_blocks", note_copy), ("step", note_step), ("prefill", note_prefill)):
            patches.enter_context(mock.patch.object(runner, name, _noting(getattr(runner, name), note)))
        for tick in range(2 * ticks):
            if tick >= ticks and (engine.stats.preemptions or not engine._core.sizes.page_bytes):
                break
            if rng.random() < 0.3:
                histories = (output.prompt_token_ids + output.token_ids for output in outputs.values())
                earlier = [history for history in histories if len(history) < LENGTH - 34]
                start = rng.choice(earlier[-8:] if earlier and rng.random() < 0.5 else starts)
                start = start[: len(start) - rng.choice([0, 0, 0, 3])]  # as a template rewrites a turn's end
                prompt = start + random_prompts(rng.randint(1, 12), seed=rng.random())[0]
                params = random_params(rng)
                requests[engine.add_request(prompt, params)] = prompt, params
            if requests and rng.random() < 0.04:
                engine.abort(rng.choice(list(requests)[-4:]))
            outputs.update(step_outputs(engine))
        outputs.update(drain(engine))
        if not engine._core.sizes.page_bytes:
            # Without attention nothing runs out of pages, so only a request with every slot gives way.
            four_samples = SamplingParams(n=4, seed=1, max_tokens=20, ignore_eos=True)
            for prompt, params in ((system, four_samples), (tasks[0], greedy())):
                requests[engine.add_request(prompt, params)] = prompt, params
                for _ in range(4):
                    outputs.update(step_outputs(engine))
            outputs.update(drain(engine))
    stats = engine.stats
    counts = {"preemptions": stats.preemptions, "drafts": stats.draft_tokens}
    counts["reuse"] = sum(output.cached_tokens for output in outputs.values())
    assert_accounted_for(engine)
    return [(*requests[name], outputs[name]) for name in requests], seen | set(filter(counts.get, counts))


def _noting(method, note):
    return lambda *arguments: note(*arguments) or method(*arguments)


def expected(family):
    seen = {"drafts", "reuse", "preemptions", "Offload of pages", "Reload of pages"}
    if family != "mamba":
        seen |= {"shared blocks", "tiles"}
    if family in (*SPARSE, "hy_v4"):
        seen.remove("shared blocks")
    if family in (*WITH_BOTH, *WITH_WINDOWS, "dots3_note_text"):
        seen.add("freed windows")
    if family in (*WITH_BOTH, *RECURRENT, "qwen4_text", "deepseek_v4"):
        seen |= {"snapshots", "Offload of states", "Reload of states"}
    return seen
