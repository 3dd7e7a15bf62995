"""In a parent's loop too, a row gets what it would get alone: whatever its padding, neighbours or past."""

import pytest
import torch

from optimum_gen_hpu import Engine
from tests.support import sweep
from tests.support.models import PAD
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import greedy

LIMIT = 24
FULL = {"max_new_tokens": 8, "eos_token_id": None}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 4.0, 6.0, 8.0]}
LONG = {"rope_scaling": {"type": "longrope", **FACTORS}, "original_max_position_embeddings": LIMIT}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 8.0}, "max_position_embeddings": LIMIT}
ROPES = {
    "phi3-long": ("phi3", {**LONG, "sliding_window": None}),
    "llama-long": ("llama", LONG),
    "llama-dynamic": ("llama", DYNAMIC),
    "experts-dynamic": ("qwen3_moe", DYNAMIC),
}
# Below the limit, crossing it at different steps, at it, and past it.
PROMPTS = random_prompts(6, 20, 40, 22, LIMIT, 20)


def rope_model(tiny, name):
    family, config = ROPES[name]
    return tiny(family, **config)


def fresh_solo(stock, model, prompts, **options):
    """Each after a short call, since stock's dynamic rope keeps the frequencies of a longer call."""
    return [stock.solo(model, [[3], prompt], **options)[1] for prompt in prompts]


@pytest.mark.parametrize("name", ROPES)
def test_rows_past_the_switch_of_rope_equal_stock_alone(name, tiny, stock):
    model = rope_model(tiny, name)
    expected = fresh_solo(stock, model, PROMPTS, **FULL)
    assert generate(model, PROMPTS, **FULL) == expected
    assert "rotary frequencies" in model.generation_stats.delegated
    assert generate(model, PROMPTS[:1], **FULL) == expected[:1]
    assert model.generation_stats.delegated is None


@pytest.mark.classes("transformers")
def test_dynamic_rope_forgets_a_longer_pass(tiny, stock):
    model, prompts = rope_model(tiny, "llama-dynamic"), random_prompts(30)
    model(torch.tensor(random_prompts(150), device=model.device))
    assert generate(model, prompts, **FULL) == fresh_solo(stock, model, prompts, **FULL)
    assert generate(model, PROMPTS[:1], **FULL) == fresh_solo(stock, model, PROMPTS[:1], **FULL)


@pytest.mark.parametrize(
    ("options", "same_as"),
    [
        ({"num_beams": 3}, {"num_beams": 3}),
        ({"use_cache": False}, {"use_cache": False}),
        ({"prefill_chunk_size": 16}, {}),
        ({"prompt_lookup_num_tokens": 3}, {}),
        ({"side": "right"}, {}),
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_other_modes_past_the_switch(options, same_as, tiny, stock):
    model = rope_model(tiny, "llama-dynamic")
    expected = fresh_solo(stock, model, PROMPTS[:3], **FULL, **same_as)
    assert generate(model, PROMPTS[:3], **FULL, **options) == expected


def test_rows_that_run_apart_are_one_batch_to_the_caller(tiny, stock):
    model, prompts = rope_model(tiny, "llama-dynamic"), PROMPTS[2::-1]
    seen = []

    def note(ids, scores):
        seen.append(tuple(ids.shape))
        return scores

    options = {**FULL, "output_hidden_states": True, "return_dict_in_generate": True}
    output = model.generate(**batch(prompts), logits_processor=[note], **options)
    assert seen == [(3, 40 + step) for step in range(8)]
    alone = stock.generate(model, **batch(prompts[2:]), **options)["hidden_states"]
    for step in (0, 7):
        own = alone[step][-1][0]
        torch.testing.assert_close(
            output.hidden_states[step][-1][2, -len(own) :].cpu(), own, atol=1e-4, rtol=0
        )

    inputs = batch(prompts)
    embeds = model.get_input_embeddings()(inputs.pop("input_ids").to(model.device))
    assert (
        model.generate(inputs_embeds=embeds, **inputs, **FULL).tolist() == output.sequences[:, 40:].tolist()
    )


def test_what_cannot_run_apart_is_refused(tiny):
    model = rope_model(tiny, "llama-dynamic")
    with pytest.raises(ValueError, match="Padded prompts are not supported with `custom_generate`, since"):
        model.generate(**batch(PROMPTS), custom_generate="a/b", **FULL)


def test_the_engine_stays_below_the_switch(tiny, stock):
    model = rope_model(tiny, "phi3-long")
    with pytest.raises(ValueError, match="max_model_len"):
        Engine(model, max_model_len=LIMIT + 1)
    generate(model, PROMPTS[2:3], **FULL)  # stock's own loop would leave the long factors behind
    outputs = Engine(model).generate(PROMPTS[:2], greedy(4, ignore_eos=True))
    expected = stock.solo(model, PROMPTS[:2], max_new_tokens=4, eos_token_id=None)
    assert [output.token_ids for output in outputs] == expected


def assert_padding_does_not_count(model, stock):
    prompts = random_prompts(5, 18)
    options = {
        "max_new_tokens": 4,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    output = model.generate(**batch(prompts), output_hidden_states=True, pad_token_id=PAD, **options)
    assert model.generation_stats.delegated
    expected = stock.generate(model, **batch(prompts[:1]), **options)["logits"]
    torch.testing.assert_close(
        torch.stack(output.logits)[:, :1].cpu(), torch.stack(expected), atol=1e-3, rtol=0
    )


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", ["rwkv", "llama4_text"])
def test_families_that_count_padding(family, tiny, stock):
    assert_padding_does_not_count(tiny(family), stock)


@pytest.mark.slow
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    "family", [name for name, result in sweep.read_table().items() if result != sweep.UNTESTED]
)
def test_no_family_counts_padding(family, tiny, stock):
    assert_padding_does_not_count(tiny(family, shrunk=True), stock)


@pytest.mark.depends_on("stack")
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 1, "sequence_bias": [[[5], 9.0]]},
        {"no_repeat_ngram_size": 2, "sequence_bias": [[[5], 9.0]]},
        {"min_length": 9, "eos_token_id": list(range(2, 90))},
        {"forced_bos_token_id": 7},
    ],
    ids=lambda options: next(iter(options)),
)
def test_padding_is_no_history_in_transformers_loop(options, tiny, stock):
    model, prompts = tiny(), random_prompts(1, 4, 12)
    options = {**FULL, "use_cache": False, **options}
    assert generate(model, prompts, pad=5, **options) == stock.solo(model, prompts, **options)


@pytest.mark.classes("gaudi")
@pytest.mark.parametrize(
    "options", [{"repetition_penalty": 0.3}, {"min_length": 9, "eos_token_id": list(range(2, 90))}], ids=str
)
def test_padding_is_no_history_in_optimum_habanas_loop(options, tiny, stock, caplog):
    model, prompts = tiny("gpt_neo", window_size=64), random_prompts(1, 4, 12)
    options = {**FULL, **options}
    assert generate(model, prompts, pad=5, **options) == stock.solo(model, prompts, **options)
    assert "optimum-habana's own loop" in caplog.text
