"""The engine against unpatched transformers, and against itself running one request alone."""

import concurrent.futures
import dataclasses
import gc
import math
import random
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.engine.core import Core
from optimum_gen_hpu.sampling import sampler
from tests.support.models import DECODERS, SMOL, chat, tokenizer
from tests.support.prompts import generate, random_prompts
from tests.support.spying import spy
from tests.support.traffic import assert_equal_solo_runs, drain, greedy, random_traffic

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    ("family", "drafts"),
    [
        ("llama", 0),
        pytest.param("gpt2", 4, marks=pytest.mark.slow),
        pytest.param("gemma2", 0, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("restless_drafts")
def test_under_random_traffic_each_request_equals_its_solo_run(family, drafts, tiny, stock):
    model = tiny(family)
    engine = Engine(
        model, max_batch_size=3, max_model_len=180, prefill_chunk_size=64, prompt_lookup_num_tokens=drafts
    )
    served = random_traffic(engine, random.Random(family), ticks=120)
    assert_equal_solo_runs(served, model, stock)
    assert {output.finish_reason for *_, output in served} == {"stop", "length", "abort"}
    assert any(output.cached_tokens for *_, output in served)


@pytest.mark.slow_except("llama", "gemma2", "gpt2", "bloom")
@pytest.mark.parametrize("family", DECODERS)
def test_every_family_takes_chunks_and_reused_prefixes(family, tiny, stock):
    model, (stem, *endings) = tiny(family), random_prompts(21, 3, 30)
    prompts = [stem + ending for ending in endings]
    outputs = Engine(model, max_model_len=56, prefill_chunk_size=16).generate(prompts, greedy(5))
    assert [output.token_ids for output in outputs] == stock.solo(model, prompts, max_new_tokens=5)
    assert [output.cached_tokens for output in outputs] == [0, 21]


@pytest.mark.emulator
def test_after_warm_up_nothing_is_captured_or_compiled_and_the_host_runs_ahead(tiny, strict):
    model = tiny(num_hidden_layers=4)
    engine = Engine(model, max_batch_size=3, max_model_len=180, prefill_chunk_size=64)
    engine.warmup(progress=False)
    before = emulator.counters()
    random_traffic(engine, random.Random(0), ticks=40)
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0)
    engine.generate(random_prompts(5, 6), greedy(30, ignore_eos=True))
    assert (emulator.counters() - before - used).blocking_syncs == 2


def live_tensor_bytes():
    """Of every storage that Python can reach. The cache's stated size is a constant, and shows no leak."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta and not tensor.is_sparse]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def growth_under_load(engine, rounds, requests):
    """What the rounds after the first two leave behind: graphs, tensor bytes and objects per request."""
    held = []
    for seed in range(rounds):
        prompts = random_prompts(*[3, 20] * (requests // 2), seed=seed)
        outputs = engine.generate(prompts, [greedy(2), greedy(1)] * (requests // 2))
        assert sum(output.completion_tokens for output in outputs) > 1.4 * requests
        del prompts, outputs
        if seed in (1, rounds - 1):
            held.append((engine.stats.graph_captures, live_tensor_bytes(), sys.getallocatedblocks()))
    graphs, tensor_bytes, objects = (last - first for first, last in zip(*held, strict=True))
    return graphs, tensor_bytes, objects / ((rounds - 2) * requests)


def small_engine(model):
    return Engine(model, max_batch_size=16, max_model_len=64, prefill_chunk_size=512)


@pytest.mark.slow
def test_five_thousand_requests_leave_memory_and_graphs_flat(tiny):
    engine = small_engine(tiny(num_hidden_layers=1))
    engine.warmup(progress=False)
    captures = engine.stats.graph_captures
    graphs, tensor_bytes, objects = growth_under_load(engine, rounds=5, requests=1000)
    assert (graphs, engine.stats.graph_captures) == (0, captures)
    assert tensor_bytes < 256  # the last pass's results vary; one number kept per pass would make 750
    assert objects < 0.5


def test_that_measurement_shows_a_planted_leak(tiny, monkeypatch):
    kept = []
    take_prefill = Core.take_prefill

    def leaking(core, plan, sequences, result):
        kept.append((torch.zeros(256), sequences))
        take_prefill(core, plan, sequences, result)

    monkeypatch.setattr(Core, "take_prefill", leaking)
    _, tensor_bytes, objects = growth_under_load(
        small_engine(tiny(num_hidden_layers=1)), rounds=3, requests=64
    )
    assert tensor_bytes > 3 * 1024  # 64 requests take at least four prefills
    assert objects > 0.5


def test_generate_and_the_engine_share_one_step(tiny, monkeypatch):
    model, prompts = tiny(), random_prompts(5, 9)
    params = SamplingParams(seed=4, top_k=20, repetition_penalty=1.2, max_tokens=9)
    options = {"do_sample": True, "seed": 4, "top_k": 20, "repetition_penalty": 1.2, "max_new_tokens": 9}

    def both():
        model.free_generation_cache()
        engine_rows = [output.token_ids for output in Engine(model).generate(prompts, params)]
        assert engine_rows == generate(model, prompts, **options)
        return engine_rows

    assert both() != [[7] * 9] * 2
    monkeypatch.setattr(sampler, "draw", lambda scores, _: torch.full_like(scores[:, 0], 7).long())
    assert both() == [[7] * 9] * 2


def test_a_lone_short_request_runs_in_the_smallest_buckets(tiny):
    model, fed = tiny(), []
    model.model.layers[0].register_forward_pre_hook(spy(lambda _, args: fed.append(tuple(args[0].shape[:2]))))
    engine = Engine(model, max_batch_size=16)
    fed.clear()
    engine.add_request(*random_prompts(5), greedy())
    engine.step()
    assert engine.stats.used_blocks == 1
    drain(engine)
    assert fed == [(1, 32), (1, 1)]


def test_a_processor_sees_only_its_own_request_and_the_forward_pass_stays_captured(tiny, stock):
    model, prompts, seen = tiny(), random_prompts(4, 6, 9), []

    def record(prompt, output, scores):
        seen.append((prompt, output, tuple(scores.shape)))
        return scores

    own = [[record, lambda output, scores: scores], [transformers.NoRepeatNGramLogitsProcessor(1)], None]
    engine = Engine(model)
    outputs = engine.generate(prompts, [greedy(20, logits_processors=processors) for processors in own])
    expected = stock.solo(model, prompts, max_new_tokens=20)
    expected[1] = stock.solo(model, prompts[1:2], max_new_tokens=20, no_repeat_ngram_size=1)[0]
    assert [output.token_ids for output in outputs] == expected
    assert seen == [(prompts[0], expected[0][:i], (96,)) for i in range(len(expected[0]))]
    assert engine.stats.bypassed_calls == 0 and engine.stats.graph_replays > 10


@pytest.mark.parametrize(
    ("misbehave", "message"),
    [(lambda s: 1 / 0, "ZeroDivisionError"), (lambda s: s[:3], "shape"), (lambda s: s * math.nan, "NaN")],
)
@pytest.mark.parametrize("after", [0, 3])
def test_a_failing_processor_fails_its_request_alone(after, misbehave, message, tiny, stock):
    model, prompts = tiny(), random_prompts(4, 6, 9)
    bad = greedy(
        logits_processors=[lambda output, scores: misbehave(scores) if len(output) == after else scores]
    )
    failed, *others = Engine(model, max_batch_size=2).generate(prompts, [bad, greedy(), greedy()])
    assert (failed.finish_reason, failed.completion_tokens) == ("error", after) and message in failed.error
    assert [output.token_ids for output in others] == stock.solo(model, prompts[1:], max_new_tokens=8)


@pytest.mark.parametrize("abort_after", [None, 1, 3])
def test_nan_in_the_cache_fails_one_request_and_leaves_its_slot_clean(abort_after, tiny, stock):
    model, (poisoned, *prompts) = tiny(), random_prompts(40, 4, 6)
    expected = stock.solo(model, prompts, max_new_tokens=8)
    model.get_input_embeddings().weight.data[1] = math.nan
    engine = Engine(model, max_batch_size=1, prefill_chunk_size=16)
    name = engine.add_request([*poisoned[:10], 1, *poisoned[10:]], greedy())
    outputs = [delta.output for _ in range(abort_after or 0) for delta in engine.step()]
    if abort_after:
        engine.abort(name)
    assert [output.token_ids for output in engine.generate(prompts, greedy())] == expected
    (output,) = outputs + list(drain(engine).values())
    assert output.finish_reason == ("abort" if abort_after == 1 else "error")


def test_an_interrupt_fails_what_ran_and_keeps_what_waited(tiny, stock):
    def interrupt(output, scores):
        if len(output) == 2:
            raise KeyboardInterrupt
        return scores

    model, prompts = tiny(), random_prompts(4, 6)
    engine = Engine(model, max_batch_size=1)
    engine.add_request(prompts[0], greedy(logits_processors=[interrupt]), "ran")
    engine.add_request(prompts[1], greedy(), "waited")
    with pytest.raises(KeyboardInterrupt):
        drain(engine)
    outputs = drain(engine)
    assert outputs["ran"].finish_reason == "error"
    assert [outputs["waited"].token_ids] == stock.solo(model, prompts[1:], max_new_tokens=8)


def test_threads_share_one_engine(tiny, stock):
    model, prompts = tiny(), random_prompts(*range(2, 14))
    engine = Engine(model, max_batch_size=4)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda prompt: engine.generate(prompt, greedy())[0].token_ids, prompts))
    assert rows == stock.solo(model, prompts, max_new_tokens=8)


def test_closing_a_stream_frees_its_slot(tiny):
    engine = Engine(tiny())
    stream = engine.stream([5, 6], greedy(300, ignore_eos=True))
    assert len([next(stream) for _ in range(3)]) == 3 and engine.stats.running == 1
    stream.close()
    assert engine.step() == [] and not engine.has_unfinished_requests()


def test_closing_the_engine_frees_its_cache_at_once_with_a_step_in_flight(tiny):
    engine = Engine(tiny(), max_model_len=32)
    engine.add_request([5, 6, 7], greedy(8, ignore_eos=True))
    for _ in range(3):
        engine.step()
    runner = weakref.ref(engine._core.runner)
    gc.disable()
    try:
        engine.close()
        assert runner() is None
    finally:
        gc.enable()


def test_new_weights_are_noticed(tiny):
    model, prompts = tiny(), random_prompts(30)
    engine = Engine(model)
    first = engine.generate(prompts, greedy())[0].token_ids
    embeddings = model.get_input_embeddings()
    embeddings.weight = torch.nn.Parameter(embeddings.weight.roll(1, 0))
    assert (
        [engine.generate(prompts, greedy())[0].token_ids]
        == generate(model, prompts, max_new_tokens=8)
        != [first]
    )


@pytest.mark.slow
def test_text_chat_stops_and_streaming_on_a_real_model(real, stock):
    words, question = tokenizer(SMOL), "What is the capital of France?"
    engine, messages = Engine(real(SMOL), words, max_model_len=128), [{"role": "user", "content": question}]
    (expected,) = stock.solo(SMOL, [words(chat(question))["input_ids"]], max_new_tokens=12)
    settings = [greedy(12, logprobs=1), greedy(12, stop="of Fr"), greedy(12, bad_words=["Paris"])]
    plain, stopped, banned = engine.generate([messages, chat(question), messages], settings)
    assert (plain.token_ids, plain.text) == (expected, words.decode(expected, skip_special_tokens=True))
    assert [list(entry.top) for entry in plain.logprobs] == [[token] for token in expected]
    assert (stopped.text, stopped.stop_reason) == (plain.text.partition("of Fr")[0], "of Fr")
    assert "Paris" in plain.text and words(" Paris")["input_ids"][0] not in banned.token_ids
    assert 0 <= plain.queue_time_s < plain.time_to_first_token_s and plain.time_per_output_token_s > 0
    deltas = list(engine.stream(messages, dataclasses.replace(settings[1], include_stop_str_in_output=True)))
    assert "".join(delta.text for delta in deltas) == deltas[-1].output.text == stopped.text + "of Fr"
    follow_up = [*messages, {"role": "assistant", "content": plain.text}, {"role": "user", "content": "Why?"}]
    assert engine.generate(follow_up, greedy(1))[0].cached_tokens > plain.prompt_tokens


def test_a_closed_stream_does_not_hide_a_change_of_weights(tiny):
    model, prompts = tiny(), random_prompts(27)
    engine = Engine(model)
    stream = engine.stream(prompts[0], greedy())
    assert len([next(stream) for _ in range(3)]) == 3
    stream.close()
    embeddings = model.get_input_embeddings()
    embeddings.weight = torch.nn.Parameter(embeddings.weight.roll(1, 0))
    assert [engine.generate(prompts, greedy())[0].token_ids] == generate(model, prompts, max_new_tokens=8)


def test_a_stream_closed_in_the_middle_of_a_step_is_aborted_after_it(tiny):
    engine = Engine(tiny())
    stream = engine.stream([5, 6], greedy(300, ignore_eos=True))
    next(stream)
    (output,) = engine.generate(
        [7], greedy(3, logits_processors=[lambda _, scores: stream.close() or scores])
    )
    assert output.finish_reason == "length" and not engine.has_unfinished_requests()


def test_the_engine_survives_a_failed_rebuild(tiny):
    model = tiny()
    engine, params = Engine(model), SamplingParams(seed=np.int64(3))
    expected = engine.generate([5], params)[0].token_ids
    with (
        model.register_forward_pre_hook(spy(lambda *_: 1 / 0)),
        pytest.raises(ValueError, match="ZeroDivisionError"),
    ):
        engine.generate([5], params)
    assert engine.generate([5], params)[0].token_ids == expected
