"""With a user's code in the model, each call gives stock's tokens, and is captured if it can be."""

import functools

import pytest
import torch
import transformers

from optimum_gen_hpu import Engine
from tests.support import steering
from tests.support.models import load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.steering import (
    BY_PASSES,
    BY_TOKENS,
    FULL,
    TOKEN_WISE,
    before_and_after,
    each_alone,
    in_stock,
    whole_batch,
)
from tests.support.traffic import greedy

pytestmark = pytest.mark.depends_on("mode", slow=True)

RAGGED = random_prompts(40, 1, 9)
EVEN = random_prompts(40, 40)
REPLACING = "method", "subclass"  # the MLP's `forward`, which optimum-habana's layers do not call
on_stock_classes = pytest.mark.classes("transformers")


@pytest.mark.slow_except("tensor", "closure", "method", "subclass", "last")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=on_stock_classes if name in REPLACING else ())
        for name in TOKEN_WISE | BY_TOKENS
    ],
)
def test_code_that_keeps_nothing_is_captured(name, tiny, stock, caplog):
    model = tiny()
    expected = in_stock(stock, model.name_or_path, name, each_alone(RAGGED))
    assert before_and_after(model, name, lambda model: generate(model, RAGGED, **FULL)) == expected
    assert model.generation_stats.delegated is None and model.generation_stats.graph_replays
    assert ("fed alone and unpadded" in caplog.text) == (name in BY_TOKENS)
    generate(model, RAGGED, **FULL)
    assert model.generation_stats.graph_captures == 0


@pytest.mark.parametrize("name", BY_PASSES)
@pytest.mark.parametrize("prompts", [EVEN, RAGGED[::2]], ids=["even", "ragged"])
def test_other_code_gets_the_passes_that_stock_would_run(name, prompts, tiny, stock, classes):
    model = tiny()
    expected = in_stock(stock, model.name_or_path, name, whole_batch(prompts))
    assert before_and_after(model, name, whole_batch(prompts)) == expected
    assert (model.generation_stats.delegated is None) == (prompts is EVEN) or classes == "gaudi"


def test_a_hook_on_a_module_that_our_attention_would_skip_runs(tiny, stock):
    def masked(model):
        model.config._attn_implementation = "eager"
        keep = torch.ones(4, 1, 1, device=model.device)
        model.transformer.h[0].attn.attn_dropout.register_forward_hook(lambda _, args, x: x * keep)
        before = whole_batch(EVEN)(model)
        keep[:2] = 0
        return before, whole_batch(EVEN)(model)

    model = tiny("gpt2")
    path = model.name_or_path
    assert masked(model) == stock.run(lambda: masked(load(path)))


@pytest.mark.parametrize("options", [{"num_beams": 3, "eos_token_id": [1]}, {"prompt_lookup_num_tokens": 3}])
def test_a_hook_for_the_reply_is_not_skipped_with_beams_or_drafts(options, tiny, stock, restless_drafts):
    model, prompts = tiny(), [[5, 6, 7] * 6]
    plain = {name: value for name, value in options.items() if name != "prompt_lookup_num_tokens"}
    expected = in_stock(stock, model.name_or_path, "reply", whole_batch(prompts, **plain))
    assert before_and_after(model, "reply", whole_batch(prompts, **options)) == expected


@on_stock_classes
def test_a_conversation_keeps_what_a_hook_did_to_earlier_replies(tiny, stock):
    def two_turns(model):
        first = model.generate(**batch(EVEN[:1]), **FULL, return_dict_in_generate=True)
        model.generate(**batch(EVEN[1:]), **FULL)  # it takes the cache's place
        ids = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], dim=1)
        name = "cache" if "cache" in first else "past_key_values"
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), **{name: first[name]}, **FULL
        ).tolist()

    model = tiny()
    assert before_and_after(model, "reply", two_turns) == in_stock(
        stock, model.name_or_path, "reply", two_turns
    )


@on_stock_classes
@pytest.mark.parametrize("through", ["generate", "engine"])
def test_a_probe_records_what_it_would_without_us(through, tiny, stock):
    def probed(model, ask):
        seen = []
        model.config._attn_implementation = "eager"
        attention = model.model.layers[1].self_attn
        attention.register_forward_hook(lambda _, args, output: seen.append(output[1].flatten().tolist()))
        ask(model)
        return seen

    model = tiny()
    path, eos = model.name_or_path, stock.solo(model, EVEN[:1], **FULL)[0][4]
    asks = {
        "generate": whole_batch(EVEN[:1], eos_token_id=eos),
        "engine": lambda model: Engine(model).generate(EVEN[0], greedy(stop_token_ids=[eos])),
    }
    ask_stock = asks["generate"]
    expected = stock.run(lambda: probed(load(path), ask_stock))
    torch.testing.assert_close(probed(model, asks[through]), expected, atol=1e-4, rtol=1e-4)
    assert 1 < len(expected) < 8


@on_stock_classes
def test_a_row_that_has_ended_is_fed_what_stock_feeds_it(tiny, stock):
    def centred(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, x: x - x.mean(0, keepdim=True))
        eos = whole_batch(EVEN)(model)[0][42]
        return whole_batch(EVEN, eos_token_id=eos, pad_token_id=9)(model)

    model = tiny()
    path = model.name_or_path
    rows = centred(model)
    assert rows == stock.run(lambda: centred(load(path))) and rows[0][-3:] == [9, 9, 9]
    assert model.generation_stats.delegated is None


@on_stock_classes
@pytest.mark.parametrize("family", ["qwen2_5_vl", "rwkv"])
def test_a_probe_works_on_a_model_with_a_state_of_its_own(family, tiny, stock):
    model, calls = tiny(family), []
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(None))
    prompts = [[5, 6, 7, 8]]
    expected = stock.solo(model, prompts, **FULL)
    if family != "rwkv":  # which the engine does not take
        assert [Engine(model).generate(prompts, greedy(ignore_eos=True))[0].token_ids] == expected
        calls.clear()
    assert generate(model, prompts, **FULL) == expected and len(calls) == 8


def test_a_processor_may_switch_a_hook_on_in_the_middle_of_a_call(tiny, stock):
    def switched(model):
        turn_on = steering.from_a_closure(model)

        def switch(ids, scores):
            if ids.shape[1] == 43:
                turn_on()
            return scores

        return whole_batch(EVEN, logits_processor=transformers.LogitsProcessorList([switch]))(model)

    model = tiny()
    path = model.name_or_path
    assert switched(model) == stock.run(lambda: switched(load(path))) != whole_batch(EVEN)(tiny())


@on_stock_classes
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_hook_on_a_layer_of_an_encoder_decoder_model_runs(family, tiny, stock):
    def hooked(model):
        decoder = model.get_decoder()
        layer = (decoder.block if family == "t5" else decoder.layers)[0]
        layer.register_forward_hook(lambda _, args, x: (-x[0], *x[1:]) if isinstance(x, tuple) else -x)
        return whole_batch(EVEN)(model)

    model = tiny(family)
    path, plain = model.name_or_path, whole_batch(EVEN)(model)
    assert hooked(model) == stock.run(lambda: hooked(load(path))) != plain


@on_stock_classes
def test_a_users_own_preparation_of_inputs_is_used(tiny, stock):
    def shifted(model):
        own = model.prepare_inputs_for_generation

        @functools.wraps(own)
        def prepare(ids, **arguments):
            return own((ids + 1) % 90, **arguments)

        model.prepare_inputs_for_generation = prepare
        return whole_batch(EVEN)(model)

    model = tiny()
    path, plain = model.name_or_path, whole_batch(EVEN)(model)
    assert shifted(model) == stock.run(lambda: shifted(load(path))) != plain


@pytest.mark.slow_except("tensor", "reply", "once")
@on_stock_classes
@pytest.mark.parametrize(
    "name", ["tensor", "closure", "last", "reply", "long", "first-row", "iterator", "once"]
)
def test_the_engine_gives_each_request_stocks_tokens(name, tiny, stock, restless_drafts):
    """The pool is too small for the batch, the prompts share a prefix, and drafts are asked for."""
    model, engines = tiny(), []
    prompts = [*RAGGED, RAGGED[0][:35], [5, 6, 7] * 6]

    def ask(model):
        if not engines:
            sizes = {"max_batch_size": 4, "max_model_len": 64, "block_size": 4, "prefill_chunk_size": 32}
            engines.append(Engine(model, **sizes, kv_cache_bytes=14 * 4 * 256, prompt_lookup_num_tokens=2))
        return [output.token_ids for output in engines[0].generate(prompts, greedy(ignore_eos=True))]

    expected = in_stock(stock, model.name_or_path, name, each_alone(prompts))
    assert before_and_after(model, name, ask) == expected
    if name == "once":  # the first requests met no hook
        return
    assert bool(engines[0].stats.graph_replays) == (name not in BY_PASSES)
    assert bool(engines[0].stats.preemptions) == (name in TOKEN_WISE)
