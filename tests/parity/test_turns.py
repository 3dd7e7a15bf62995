"""A cache that a call returns, or that a user brings, gives stock's tokens and spares their prefill."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from optimum_gen_hpu.compat import unpatched, versions
from tests.support.caches import prefilled, tensors_of
from tests.support.images import CHANGES, processed
from tests.support.models import DECODERS, PAD, load
from tests.support.prompts import batch, generate, random_prompts

FIVE = {"max_new_tokens": 5, "eos_token_id": None}
RETURNING = {**FIVE, "return_dict_in_generate": True, "pad_token_id": PAD}
QUICK = ["llama", "gpt2", "gemma2", "bloom"]
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in DECODERS]


def first_turn(model, prompts, **options):
    """The cache, and each row's tokens."""
    output = model.generate(**batch(prompts), **RETURNING | options)
    new = output.sequences[:, max(map(len, prompts)) :].tolist()
    counts = model.generation_stats.new_tokens
    return output.past_key_values, [p + row[:n] for p, row, n in zip(prompts, new, counts, strict=True)]


def assert_continues(model, stock, cache, prompts, cached):
    """Returns the rows with their new tokens."""
    rows = generate(model, prompts, past_key_values=cache, **FIVE)
    stats = model.generation_stats
    assert (stats.delegated, stats.cached_tokens) == (None, cached) and stats.blocking_syncs <= 3
    assert rows == stock.solo(model, prompts, **FIVE)
    return [prompt + row for prompt, row in zip(prompts, rows, strict=True)]


def in_stock_code(model):
    return unpatched.stock_twin(model) if unpatched.is_patched() else model


@pytest.mark.depends_on("stack", "classes")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_turn_prefills_only_its_new_tokens(family, tiny, stock, strict):
    model = tiny(family)
    cache, rows = first_turn(model, random_prompts(9, 4))
    # The second turn stays in its cache, and the third outgrows it.
    for turn, lengths in enumerate([(3, 11), (250, 2), (1, 0)]):
        prompts = [row + more for row, more in zip(rows, random_prompts(*lengths, seed=turn), strict=True)]
        rows = assert_continues(model, stock, cache, prompts, [len(row) - 1 for row in rows])
    assert cache.get_seq_length() == max(map(len, rows)) - 1


def test_turns_move_between_dense_and_paged_caches(tiny, stock):
    model = tiny(max_position_embeddings=1024)
    cache, rows = first_turn(model, random_prompts(*[4] * 8))
    for lengths in [(900, *[1] * 7), (1, 130, *[1] * 6)]:
        prompts = [row + more for row, more in zip(rows, random_prompts(*lengths), strict=True)]
        rows = assert_continues(model, stock, cache, prompts, [len(row) - 1 for row in rows])
    assert any(runner.size.blocks for runner in model._session._runners)


def test_a_cache_stays_right_after_other_calls(tiny, stock):
    model, others = tiny(), random_prompts(20, seed=5)
    cache, (row,) = first_turn(model, random_prompts(9))
    generate(model, others, **FIVE)
    # It had not been used, so it was dropped. From now on it is kept.
    (row,) = assert_continues(model, stock, cache, [[*row, 7]], [0])
    for disturb in (lambda: generate(model, others, num_beams=2, **FIVE), model.free_generation_cache):
        disturb()
        (row,) = assert_continues(model, stock, cache, [[*row, 7]], [len(row) - 1])


def test_copies_go_their_own_ways(tiny, stock):
    model = tiny()
    cache, (row,) = first_turn(model, random_prompts(9))
    copies = [copy.deepcopy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(copy.deepcopy(cache)))]
    grown = [assert_continues(model, stock, own, [[*row, 10 + i]], [13]) for i, own in enumerate(copies)]
    assert_continues(model, stock, copies[0], [[*grown[0][0], 5]], [19])
    assert_continues(model, stock, cache, [[*row, 20, 21]], [13])


def test_saving_a_cache_does_not_change_it(tiny, stock):
    model = tiny()
    cache, rows = first_turn(model, random_prompts(9, 4))
    cache.owner = "a user"
    saved = pickle.loads(pickle.dumps(cache))
    assert (type(saved), saved.owner, saved.get_seq_length()) == (DynamicCache, "a user", 13)
    # The rows' padding changes, which a plain cache could not follow.
    prompts = [row + more for row, more in zip(rows, random_prompts(1, 20, seed=1), strict=True)]
    assert_continues(model, stock, cache, prompts, [13, 8])


def test_a_rewritten_turn_is_computed_from_where_it_differs(tiny, stock):
    model = tiny()
    cache, (row,) = first_turn(
        model, random_prompts(9), prefill_chunk_size=64
    )  # in stock code, as later turns
    spare = copy.deepcopy(cache)
    assert_continues(model, stock, cache, [[*row[:6], 3, *row[7:]]], [6])
    assert_continues(model, stock, spare, [[*row, 5]], [6])
    assert_continues(model, stock, spare, [row[:4]], [3])
    assert_continues(model, stock, spare, [row, row], [0, 0])


def test_nothing_is_reused_from_before_a_change_of_the_model(tiny, stock):
    model = tiny()
    weight = model.model.embed_tokens.weight
    model.model.embed_tokens.weight = torch.nn.Parameter(weight.flip(0))
    cache, (row,) = first_turn(model, random_prompts(9), past_key_values=DynamicCache())
    model.model.embed_tokens.weight = weight
    assert_continues(model, stock, cache, [row], [0])


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("from_config", [False, True] if versions.IS_V5 else [False])
def test_a_users_own_cache_is_continued_and_updated(family, from_config, tiny, stock):
    model = tiny(family)
    inputs = {name: ids.to(model.device) for name, ids in batch(random_prompts(12, 9)).items()}
    cache = DynamicCache(config=model.config) if from_config else DynamicCache()
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        in_stock_code(model)(**inputs, position_ids=positions, past_key_values=cache)
    prompts = [[*row, 5, 6] for row in random_prompts(12, 9)]
    rows = assert_continues(model, stock, cache, prompts, [12, 9])
    assert_continues(model, stock, cache, [[*row, 7] for row in rows], [18, 15])


@pytest.mark.slow_except("llama", "in place")
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("fate", ["in place", "dropped", "a row ended early", "of embeddings"])
def test_the_models_own_forward_pass_can_use_a_returned_cache(family, fate, tiny, stock):
    model, prompts = tiny(family), random_prompts(7, 7)
    options = (
        {"eos_token_id": stock.solo(model, prompts, **FIVE)[0][1]} if fate == "a row ended early" else {}
    )
    inputs = batch(prompts)
    if fate == "of embeddings":
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs["input_ids"].to(model.device)).cpu()
    output = model.generate(**inputs, **RETURNING | options)
    if fate in ("dropped", "of embeddings"):
        generate(model, random_prompts(20, 20, seed=5), **FIVE)
    cache, sequences = output.past_key_values, output.sequences
    with torch.no_grad():
        logits = in_stock_code(model)(sequences[:, -1:].to(model.device), past_key_values=cache).logits
    expected = torch.stack([stock.logprobs(model, row)[-1] for row in sequences.tolist()])
    torch.testing.assert_close(logits[:, 0].log_softmax(1).cpu(), expected, atol=2e-4, rtol=0)
    assert type(cache) is DynamicCache and cache.get_seq_length() == 12


def test_a_cropped_cache_and_a_delegated_call_continue_too(tiny, stock):
    model = tiny()
    cache, (row,) = first_turn(model, random_prompts(9))
    cache.crop(-3)
    (row,) = assert_continues(model, stock, cache, [row], [10])
    output = model.generate(**batch([row]), past_key_values=cache, output_hidden_states=True, **RETURNING)
    assert model.generation_stats.delegated and output.hidden_states[0][0].shape[1] == 1
    assert output.sequences[:, -5:].tolist() == stock.solo(model, [row], **FIVE)


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", ["deepseek_v3", "mamba"])
def test_latent_and_recurrent_models_take_their_caches_back(family, tiny, stock):
    model = tiny(family)
    cache, (row,) = first_turn(model, random_prompts(9))
    assert_continues(model, stock, cache, [[*row, 5]], [13])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_cache_remembers_its_images(family, tiny, stock):
    model, row = tiny(family, **CHANGES[family]), [5, ("image", 1), 7]
    first = model.generate(**processed(family, row), **RETURNING)
    width = first.sequences.shape[1]
    row = [*row, *first.sequences[0, -5:].tolist(), 9]

    def turn(parts, cache, with_images=True):
        inputs = processed(family, parts)
        given = inputs if with_images else {"input_ids": inputs["input_ids"]}
        new = model.generate(**given, past_key_values=cache, **FIVE)[0, -5:].tolist()
        assert new == stock.generate(model, **inputs, **FIVE)[0, -5:].tolist()
        assert model.generation_stats.delegated is None
        return model.generation_stats.cached_tokens[0]

    assert turn(row, copy.deepcopy(first.past_key_values), with_images=False) == width - 1
    assert turn([*row, ("image", 2), 8], copy.deepcopy(first.past_key_values)) == width - 1
    assert turn([5, ("image", 2), *row[2:]], copy.deepcopy(first.past_key_values)) < 3
    if family == "gemma3" or model.device.type == "cpu":  # Qwen's own tower mixes host and device tensors
        assert first.past_key_values.layers[0].keys.shape[0] == 1


@pytest.mark.emulator
def test_a_cache_that_is_never_used_costs_only_a_look_at_the_weights(tiny):
    model, inputs = tiny(), batch(random_prompts(9, 4))
    works, outputs = [], []
    for returns in (True, False, True, True):
        with emulator.measure() as work:
            outputs.append(model.generate(**inputs, **RETURNING | {"return_dict_in_generate": returns}))
        works.append(work)
    with emulator.measure() as look:
        model._session.verified.update_version(captures=True)
    assert works[2] == works[3]
    assert works[2].bytes_moved == works[1].bytes_moved + look.bytes_moved


def test_an_output_does_not_keep_its_model_alive(stock, device):
    model = optimum_gen_hpu.enable(load(stock.tiny("llama")).to(device))
    cache, (row,) = first_turn(model, random_prompts(9))
    watched = weakref.ref(model)
    del model
    gc.collect()
    assert watched() is None
    saved = pickle.loads(pickle.dumps(cache))
    with pytest.raises(RuntimeError, match="gone with its model"):
        cache.crop(-1)
    model = optimum_gen_hpu.enable(load(stock.tiny("llama")).to(device))
    assert_continues(model, stock, saved, [[*row, 5]], [0])


def test_a_users_own_cache_outlives_the_model_and_keeps_its_attributes(tiny, stock):
    cache = DynamicCache()
    cache.owner = "a user"
    _, (row,) = first_turn(tiny(), random_prompts(9), past_key_values=cache)
    gc.collect()
    assert_continues(tiny(), stock, cache, [[*row, 5]], [13])
    assert cache.owner == "a user"


def test_saving_a_dropped_cache_does_not_run_the_model(tiny, stock):
    model = tiny()
    cache, (row,) = first_turn(model, random_prompts(9))
    generate(model, random_prompts(5, seed=1), **FIVE)
    with mock.patch.object(model.lm_head, "forward", side_effect=AssertionError):
        saved = pickle.loads(pickle.dumps(cache))
    assert_continues(model, stock, saved, [[*row, 5]], [0])


def test_a_dropped_cache_is_not_computed_in_another_mode(tiny):
    model = tiny()
    cache, _ = first_turn(model, random_prompts(9))
    model.free_generation_cache()
    model.train()
    with pytest.raises(RuntimeError, match="another training mode"):
        cache.crop(-1)
    model.eval()
    cache.crop(-1)
    assert cache.get_seq_length() == 12


def test_beam_search_returns_the_cache_of_its_sequences(tiny, stock):
    model = tiny()
    output = model.generate(**batch(random_prompts(6)), num_beams=3, num_return_sequences=2, **RETURNING)
    rows = output.sequences.tolist()
    assert_continues(model, stock, copy.deepcopy(output.past_key_values), rows, [0, 0])
    output.past_key_values.crop(-1)
    assert_continues(model, stock, output.past_key_values, rows, [9, 9])


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("source", ["input_ids", "inputs_embeds", "encoder_outputs"])
def test_an_encoder_decoder_search_returns_the_cache_of_its_sequences(family, source, tiny, stock):
    model, inputs = tiny(family), batch(random_prompts(7, 3), side="right")
    given = {name: ids.to(model.device) for name, ids in inputs.items()}
    with torch.no_grad():
        encoder = in_stock_code(model).get_encoder()
        embeds = encoder.embed_tokens(given["input_ids"])
        sources = {**given, "inputs_embeds": embeds, "encoder_outputs": encoder(**given)}
    given = {source: sources[source], "attention_mask": given["attention_mask"]}
    output = model.generate(**given, num_beams=3, num_return_sequences=2, **RETURNING)
    assert model.generation_stats.delegated is None
    cache, sequences = output.past_key_values, output.sequences.cpu()
    assert isinstance(cache, EncoderDecoderCache)
    saved = pickle.loads(pickle.dumps(cache))

    inputs = {name: ids.repeat_interleave(2, 0) for name, ids in inputs.items()}
    expected = stock.run(lambda path=model.name_or_path: prefilled(load(path), sequences, **inputs))
    torch.testing.assert_close(tensors_of(cache), expected, atol=1e-4, rtol=1e-4)
    assert type(cache) is EncoderDecoderCache
    # Without a mask, transformers 5 takes all of the ids for new ones.
    inputs |= {"decoder_input_ids": sequences, "decoder_attention_mask": torch.ones_like(sequences)}
    for continued in (cache, saved):
        longer = model.generate(**inputs, past_key_values=continued, **FIVE)
        assert longer.tolist() == stock.generate(model, **inputs, **FIVE).tolist()


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_one_search_continues_from_the_cache_of_another(family, tiny, stock):
    model, inputs = tiny(family), batch(random_prompts(6, 6))
    output = model.generate(**inputs, num_beams=3, **RETURNING)
    side = "decoder_" if model.config.is_encoder_decoder else ""
    sequences = output.sequences.cpu()
    inputs |= {f"{side}input_ids": sequences, f"{side}attention_mask": torch.ones_like(sequences)}
    longer = model.generate(**inputs, past_key_values=output.past_key_values, num_beams=3, **FIVE)
    assert longer.tolist() == stock.generate(model, **inputs, num_beams=3, **FIVE).tolist()


@pytest.mark.skipif(not versions.IS_V5, reason="only there has a DynamicCache sliding layers")
def test_a_users_sliding_layers_stay_so(tiny):
    model = tiny("mistral")
    cache, _ = first_turn(model, random_prompts(12), past_key_values=DynamicCache(config=model.config))
    assert cache.layers[0].keys.shape[2] == 5 and cache.get_seq_length() == 16


@pytest.mark.parametrize("kind", ["cache", "beams", "assistant"])
def test_a_limit_beyond_the_positions_is_left_to_transformers(kind, tiny, stock):
    model, inputs = tiny(), batch(random_prompts(9))
    options = {"max_new_tokens": 400, "eos_token_id": list(range(2, 60)), "num_beams": 1 + (kind == "beams")}
    more = {"cache": {"past_key_values": DynamicCache()}, "assistant": {"assistant_model": tiny()}}
    output = model.generate(**inputs, **options, **more.get(kind, {}))
    assert output.tolist() == stock.generate(model, **inputs, **options).tolist()
    assert "400 positions" in model.generation_stats.delegated
