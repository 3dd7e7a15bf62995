"""generate() stores only a window, shares a prompt among its copies, and keeps recurrent states."""

import copy

import pytest
import torch
from transformers import DynamicCache

from optimum_gen_hpu import emulator
from tests.parity.test_turns import FIVE, assert_continues, first_turn
from tests.support import agents, images
from tests.support.prompts import batch, generate, random_prompts

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]

HYBRID = "qwen3_5_text" if agents.IS_V5 else "bamba"
LONG = {"max_position_embeddings": 2**14}
RAGGED = (900, *[4] * 7)


def long_model(tiny, family):
    return tiny(family, **LONG, **agents.changes(family))


@pytest.mark.slow_except("gemma3_text-lengths0", "gemma3_text-lengths1")
@pytest.mark.parametrize("lengths", [(300, 270), RAGGED])
@pytest.mark.parametrize("family", [*agents.WITH_WINDOWS, *agents.WITH_BOTH])
@pytest.mark.usefixtures("restless_drafts")
def test_windows_that_wrap_around_give_stocks_tokens(family, lengths, tiny, stock, strict):
    model, prompts, options = (
        long_model(tiny, family),
        random_prompts(*lengths),
        FIVE | {"max_new_tokens": 100},
    )
    with agents.small_tiles():
        found = generate(model, prompts, prefill_chunk_size=50, prompt_lookup_num_tokens=3, **options)
    assert found[:2] == stock.solo(model, prompts[:2], **options)
    (runner,) = model._session._runners
    assert runner.size.window_margin == 50 and bool(runner.size.blocks) == (lengths == RAGGED)


@pytest.mark.parametrize("others", [(), (4,) * 7], ids=["dense", "paged"])
def test_a_windows_memory_does_not_follow_the_length(others, tiny):
    def cache_bytes(length):
        model = long_model(tiny, "mistral")
        generate(model, random_prompts(length, *others), prefill_chunk_size=256, max_new_tokens=1)
        return model.generation_stats.cache_bytes

    assert cache_bytes(1500) == cache_bytes(5000)


@pytest.mark.parametrize("family", ["gemma3_text", pytest.param("mistral", marks=pytest.mark.slow)])
@pytest.mark.parametrize("others", [(), (4,) * 7], ids=["dense", "paged"])
def test_a_cache_with_windows_goes_back_as_far_as_its_margin(others, family, tiny, stock):
    model = long_model(tiny, family)
    model.generation_config.prefill_chunk_size = 64
    cache, rows = first_turn(model, random_prompts(700, *others))
    for back, more, cached in [(0, 3, 704), (40, 300, 673), (0, 1, 977), (100, 9, 0)]:
        (message,) = random_prompts(more, seed=more)
        prompts = [rows[0][: len(rows[0]) - back] + message, *rows[1:]]
        new = generate(model, prompts, past_key_values=cache, **FIVE)
        assert model.generation_stats.cached_tokens[0] == cached
        assert new[:2] == stock.solo(
            stock.tiny(family, **LONG, **agents.changes(family)), prompts[:2], **FIVE
        )
        rows = [prompt + own for prompt, own in zip(prompts, new, strict=True)]
        generate(model, random_prompts(*map(len, rows), seed=3), max_new_tokens=1)  # which takes its place


def test_a_cache_does_not_claim_the_margin_of_an_earlier_call(tiny, stock):
    model = long_model(tiny, "mistral")
    first_turn(model, random_prompts(1500, *[4] * 7, seed=9), prefill_chunk_size=512)
    cache, rows = first_turn(model, random_prompts(1500, *[4] * 7), prefill_chunk_size=64)
    prompts = [[*rows[0][:-450], 9], *([*row, 5] for row in rows[1:])]
    found = generate(model, prompts, past_key_values=cache, prefill_chunk_size=64, **FIVE)
    assert found[:1] == stock.solo(model, prompts[:1], **FIVE)


def test_images_that_overlap_across_rows_fit_a_windows_ring(tiny, stock):
    changes = images.CHANGES["gemma3"]
    model = tiny("gemma3", **changes | {"text_config": changes["text_config"] | LONG})
    pictures = [("image", number) for number in range(45)]
    rows = [[*(token % 60 + 5 for token in text), *pictures, 7] for text in random_prompts(100, 103)]
    options = {
        "max_new_tokens": 2,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    found = model.generate(**images.processed("gemma3", *rows), **options, prefill_chunk_size=64)
    for logits, row in zip(torch.stack(found.logits, 1).cpu(), rows, strict=True):
        expected = stock.generate(model, **images.processed("gemma3", row), **options)["logits"]
        torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=0)


def test_a_cache_with_windows_serves_transformers_own_forward_pass(tiny, stock):
    model = long_model(tiny, "gemma3_text")
    cache, (row,) = first_turn(model, random_prompts(700), prefill_chunk_size=64)
    with torch.no_grad():
        logits = model(torch.tensor([row[-1:]], device=model.device), past_key_values=cache).logits
    assert [[int(logits[0, -1].argmax())]] == stock.solo(model, [row], max_new_tokens=1, eos_token_id=None)


@pytest.mark.depends_on("stack")
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_hybrids_cache_goes_on_from_its_states(drafts, tiny, stock):
    model = tiny(HYBRID)
    options = {"prompt_lookup_num_tokens": drafts} if drafts else {}
    prompts = random_prompts(9, 4)
    stops = stock.solo(model, prompts[1:], **FIVE)[0][1]  # the second row ends early
    cache, rows = first_turn(model, prompts, eos_token_id=stops, **options)
    assert len(rows[1]) <= 4 + 2
    for turn, lengths in enumerate([(3, 11), (250, 2)]):  # in its place, and then in a larger cache
        prompts = [row + more for row, more in zip(rows, random_prompts(*lengths, seed=turn), strict=True)]
        rows = assert_continues(model, stock, cache, prompts, [len(row) - 1 for row in rows])
    assert_continues(model, stock, cache, [rows[0][:-3], [*rows[1], 5]], [0, len(rows[1]) - 1])


@pytest.mark.parametrize("family", [HYBRID, "gemma3_text"])
def test_copies_of_a_cache_that_moves_on_do_not_disturb_each_other(family, tiny, stock):
    model = long_model(tiny, family)
    model.generation_config.prefill_chunk_size = 64
    cache, (row,) = first_turn(
        model, random_prompts(520), past_key_values=DynamicCache() if family != HYBRID else None
    )
    path = stock.tiny(family, **LONG, **agents.changes(family))
    for message in random_prompts(200, 7):
        found = generate(model, [row + message], past_key_values=copy.deepcopy(cache), **FIVE)
        assert model.generation_stats.cached_tokens == [524] and found == stock.solo(
            path, [row + message], **FIVE
        )


def test_a_row_that_ran_out_of_time_does_not_go_on_from_a_later_state(tiny, stock):
    model = tiny(HYBRID)
    cache, (row,) = first_turn(model, random_prompts(9), max_time=0.0)
    assert model.generation_stats.finish_reasons == ["time"]
    assert_continues(model, stock, cache, [[*row, 5]], [0])


@pytest.mark.slow_except("llama-lengths0", f"{agents.FAMILIES[0]}-lengths1")
@pytest.mark.parametrize("lengths", [(300,), (257, 100, 390)])
@pytest.mark.parametrize("family", ["llama", agents.FAMILIES[0], HYBRID, "mistral", "deepseek_v3"])
def test_copies_of_a_prompt_share_it_and_draw_as_if_they_did_not(family, lengths, tiny, stock, monkeypatch):
    model, prompts = long_model(tiny, family), random_prompts(*lengths)
    options = FIVE | {"do_sample": True, "num_return_sequences": 3, "prefill_chunk_size": 100}

    def draw(**more):
        torch.manual_seed(0)
        return model.generate(**batch(prompts), **options | more)[:, -5:].tolist()

    shared = draw()
    assert any(key.kind[0].tiers for runner in model._session._runners for key in runner.graphs._graphs)
    assert draw(top_k=1)[::3] == stock.solo(model, prompts, **FIVE)
    monkeypatch.setattr("optimum_gen_hpu.generation.layout._is_worth_sharing", lambda *_: False)
    assert shared == draw() and len(set(map(tuple, shared))) > len(prompts)


@pytest.mark.emulator
def test_copies_of_a_prompt_compute_and_store_it_once(tiny):
    def cost(copies):
        model = long_model(tiny, "llama")
        generate(model, [[5]], max_new_tokens=1)
        with emulator.measure() as work:
            model.generate(
                **batch(random_prompts(2049)), max_new_tokens=2, do_sample=True, num_return_sequences=copies
            )
        return work.matrix_flops, model.generation_stats.cache_bytes

    assert all(several < 1.6 * one for several, one in zip(cost(8), cost(1), strict=True))
