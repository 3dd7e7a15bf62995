"""Requests take turns in a real engine, and no token changes for it."""

import gc
import weakref

import pytest

from optimum_gen_hpu import Engine, SamplingParams
from tests.support.prompts import random_prompts
from tests.support.traffic import drain, greedy

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.parametrize("drafts", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_samples_that_fill_every_slot_give_way_and_keep_their_tokens(tiny, stock, drafts):
    model = tiny()
    engine = Engine(model, max_batch_size=3, max_model_len=64, prompt_lookup_num_tokens=drafts)
    first, second = random_prompts(20, 9)
    many = SamplingParams(n=4, seed=1, max_tokens=20, ignore_eos=True, logprobs=0)
    (undisturbed,) = engine.generate([first], many)
    name = engine.add_request(first, many)
    for _ in range(3):
        engine.step()
    assert (engine.stats.running, engine.stats.preemptions) == (3, 0)

    other = engine.add_request(second, greedy(4))
    deltas = [delta for _ in range(2 + 4) for delta in engine.step()]
    (output,) = (delta.output for delta in deltas if delta.output)
    assert (output.request_id, engine.stats.preemptions) == (other, 1)
    assert [output.outputs[0].token_ids] == stock.solo(model, [second], max_new_tokens=4)
    samples = drain(engine)[name].outputs
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in undisturbed.outputs]


def test_an_urgent_request_takes_the_only_slot_and_no_token_changes(tiny, stock):
    model = tiny()
    engine = Engine(model, max_batch_size=1, max_model_len=64)
    prompts = random_prompts(20, 9)
    usual = engine.add_request(prompts[0], greedy(8))
    for _ in range(3):
        engine.step()
    urgent = engine.add_request(prompts[1], greedy(8, priority=-1))
    outputs = drain(engine)
    assert list(outputs) == [urgent, usual] and engine.stats.preemptions == 1
    assert [outputs[name].token_ids for name in (usual, urgent)] == stock.solo(
        model, prompts, max_new_tokens=8
    )


def test_the_prompts_of_one_call_or_one_group_never_preempt_each_other(tiny):
    engine = Engine(tiny(), max_batch_size=2, max_model_len=64)
    prompts = random_prompts(5, 6, 7)
    params = greedy(3, n=2, ignore_eos=True)
    engine.generate(prompts, params)
    names = []
    for prompt in prompts:
        names.append(engine.add_request(prompt, params, group="offline"))
        engine.step()
    assert list(drain(engine)) == names and not engine.stats.preemptions
    with pytest.raises(TypeError, match="unhashable"):
        engine.add_request(prompts[0], group=[])
    assert not engine._requests


def test_a_finished_sequence_is_freed_while_its_request_goes_on(tiny):
    engine = Engine(tiny(), max_batch_size=1, max_model_len=64)
    name = engine.add_request([5, 6], greedy(1, n=8))
    first = weakref.ref(next(iter(engine._core._open[name].unfinished)))
    for _ in range(3):
        engine.step()
    gc.collect()
    assert first() is None and engine.has_unfinished_requests()
