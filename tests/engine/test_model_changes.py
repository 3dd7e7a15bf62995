"""No answer comes from a model as it no longer is, or from two versions of one."""

import itertools
import random

import pytest
import torch

from optimum_gen_hpu import Engine, emulator
from tests.support import changing
from tests.support.changing import CHANGES, WRITES, Changing, answers_in_turn
from tests.support.models import load
from tests.support.prompts import batch, random_prompts
from tests.support.steering import FULL, each_alone
from tests.support.traffic import drain, greedy, step_outputs

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]

(P, OTHER) = random_prompts(40, 33)
SIZES = {"max_batch_size": 2, "max_model_len": 64, "block_size": 8}
EIGHT = greedy(ignore_eos=True)
# Its projections are so large that a step looks only at the edges of each.
WIDE = {"hidden_size": 384, "num_attention_heads": 4, "num_key_value_heads": 4}


def after(change, stock, model, prompt=P):
    def answer(path=model.name_or_path):
        reference = load(path)
        change(reference, 1)
        return each_alone([prompt])(reference)[0]

    return stock.run(answer)


@pytest.mark.slow_except("load_state", "one_element", "merge_a_lora")
@pytest.mark.parametrize("change", [*WRITES.values(), changing.new_storage, changing.merge_a_lora])
def test_new_weights_leave_no_stale_prefix(change, tiny, stock):
    model = tiny(**WIDE)
    engine = Engine(model, **SIZES)
    before = engine.generate(P, EIGHT)[0].token_ids
    assert engine.generate(P, EIGHT)[0].cached_tokens
    change(model, 1)
    output = engine.generate(P, EIGHT)[0]
    assert output.token_ids == after(change, stock, model) != before
    assert (output.finish_reason, output.cached_tokens) == ("length", 0)
    assert engine.generate(P, EIGHT)[0].cached_tokens


@pytest.mark.emulator
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_new_weights_cost_no_capture_and_no_compilation(kv_cache_dtype, tiny):
    model = tiny()
    engine = Engine(model, max_batch_size=1, max_model_len=48, kv_cache_dtype=kv_cache_dtype)
    engine.warmup(progress=False)
    for change in WRITES.values():
        change(model, 1)
        torch.zeros(1, device=model.device).item()  # the change's own ops are not the engine's
        before = emulator.counters()
        engine.generate(P, EIGHT)
        used = emulator.counters() - before
        assert (used.captures, used.compilations) == (0, 0)


def test_an_fp8_caches_scales_follow_the_weights(tiny):
    def answers(model, engine):
        tokens = model.generate(**batch([P]), **FULL, kv_cache_dtype="fp8").tolist()
        return tokens, engine.generate(P, EIGHT)[0].token_ids

    def enlarged(model):
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight.data *= 1024
        attention.o_proj.weight.data /= 1024
        return model

    model = tiny()
    engine = Engine(model, **SIZES, kv_cache_dtype="fp8")
    before = answers(model, engine)
    assert answers(enlarged(model), engine) == before


def test_watching_a_stream_adds_no_wait_for_each_token(tiny):
    engine, waits = Engine(tiny(), **SIZES), []
    for tokens in (4, 20):
        before = engine.stats.blocking_syncs
        list(engine.stream(P, greedy(tokens, ignore_eos=True)))
        waits.append(engine.stats.blocking_syncs - before)
    assert waits[0] == waits[1]


def zero_a_row(model, _):
    model.model.layers[0].mlp.up_proj.weight.data[17] = 0


def zero_a_column(model, _):
    model.model.layers[0].self_attn.o_proj.weight.data[:, 17] = 0


@pytest.mark.parametrize("change", [changing.load_state, changing.through_data, zero_a_row, zero_a_column])
def test_a_write_ends_the_answers_that_have_begun_and_keeps_the_others(change, tiny, stock):
    model = tiny(**WIDE)
    engine = Engine(model, **SIZES | {"max_batch_size": 1})
    old = stock.solo(model, [P], **FULL)[0]
    begun, waiting = engine.add_request(P, EIGHT), engine.add_request(P, EIGHT)
    for _ in range(4):
        engine.step()
    change(model, 1)
    outputs = drain(engine)
    assert outputs[begun].finish_reason == "error" and "weights changed" in outputs[begun].error
    assert outputs[begun].token_ids == old[:4]
    fresh = Engine(model, **SIZES).generate(P, EIGHT)[0].token_ids
    assert (outputs[waiting].token_ids, outputs[waiting].cached_tokens) == (fresh, 0)


@pytest.mark.parametrize(
    "ending", [{"ignore_eos": True}, {"stop_token_ids": [*range(3, 30)], "min_tokens": 4}]
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_one_element_written_between_steps_spoils_no_answer_silently(ending, is_streamed, tiny, monkeypatch):
    model = tiny(**WIDE)
    engine = Engine(model, **SIZES)
    steps, step = itertools.count(), engine._core.runner.step

    def interrupted(*arguments):
        if next(steps) == 2:
            changing.one_element(model, 1)
        return step(*arguments)

    monkeypatch.setattr(engine._core.runner, "step", interrupted)
    params = greedy(20, **ending)
    output = list(engine.stream(P, params))[-1].output if is_streamed else engine.generate(P, params)[0]
    assert output.finish_reason == "error" and "weights changed" in output.error


def test_new_storage_under_a_weight_ends_an_open_request(tiny):
    model = tiny()
    engine = Engine(model, **SIZES)
    name = engine.add_request(P, EIGHT)
    for _ in range(3):
        engine.step()
    changing.new_storage(model, 1)
    assert "v_proj.weight` changed" in drain(engine)[name].error


def test_using_or_saving_the_model_ends_no_request(tiny, stock, tmp_path):
    model = tiny()
    engine = Engine(model, **SIZES)
    name = engine.add_request(P, EIGHT)
    ids = torch.tensor([OTHER]).to(model.device)
    for use in (
        lambda: model.generate(ids, max_new_tokens=2),
        lambda: model(ids, output_hidden_states=True),
        lambda: model.save_pretrained(tmp_path),
    ):
        engine.step()
        use()
    assert [drain(engine)[name].token_ids] == stock.solo(model, [P], **FULL)


def test_a_request_is_refused_while_adapters_are_off_and_a_stream_is_open(tiny, stock):
    subject = Changing(tiny())
    engine = Engine(subject.peft, **SIZES)
    questions = {name: (0, prompt, 8, 0) for name, prompt in (("stream", P), ("later", OTHER))}
    expected = stock.run(answers_in_turn, subject.model.name_or_path, [], questions)
    stream = engine.stream(P, greedy())
    tokens = list(next(stream).token_ids)
    with subject.peft.disable_adapter(), pytest.raises(RuntimeError, match="while requests are open"):
        engine.generate(OTHER, greedy())
    assert tokens + [token for delta in stream for token in delta.token_ids] == expected["stream"]
    assert engine.generate(OTHER, greedy())[0].token_ids == expected["later"]


@pytest.mark.parametrize("change", WRITES.values())
def test_a_returned_cache_is_not_reused_after_a_write(change, tiny, stock):
    model = tiny(**WIDE)
    first = model.generate(**batch([P]), **FULL, return_dict_in_generate=True)
    name = "cache" if "cache" in first else "past_key_values"
    longer = [*first.sequences[0].tolist(), 7]
    change(model, 1)
    output = model.generate(**batch([longer]), **FULL, **{name: first[name]})
    assert model.generation_stats.cached_tokens == [0] and not model.generation_stats.graph_captures
    assert output[0, len(longer) :].tolist() == after(change, stock, model, longer)
    model.generate(**batch([[*output[0].tolist(), 7]]), **FULL, **{name: first[name]})
    assert model.generation_stats.cached_tokens != [0]


def test_a_cache_that_lacks_its_tensors_is_not_computed_with_other_weights(tiny):
    model = tiny()
    output = model.generate(**batch([P]), **FULL, return_dict_in_generate=True)
    model.generate(**batch([OTHER]), **FULL)
    changing.through_data(model, 1)
    with pytest.raises(RuntimeError, match="the model has changed"):
        output["cache" if "cache" in output else "past_key_values"].fill()


@pytest.mark.slow_except(1)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 14))]
)
def test_every_answer_is_stocks_for_the_model_as_it_was(seed, tiny, stock):
    rng = random.Random(seed)
    subject = Changing(tiny())
    engine = Engine(subject.peft, **SIZES | {"max_batch_size": 3}, kv_cache_bytes=14 * 8 * 256)
    stems = random_prompts(20, 30)
    kinds = rng.sample(CHANGES, len(CHANGES))
    changes, asked, lives, outputs = [], {}, {}, {}

    def step():
        for name in asked.keys() - outputs.keys():
            lives[name].add(len(changes))
        outputs.update(step_outputs(engine))

    while len(changes) < 2 * len(CHANGES):
        if rng.random() < 0.4:
            prompt = rng.choice(stems) + random_prompts(rng.randint(1, 9), seed=rng.random())[0]
            tokens = rng.randint(1, 8)
            try:
                name = engine.add_request(prompt, greedy(tokens))
                asked[name], lives[name] = (prompt, tokens), {len(changes)}
            except RuntimeError as error:
                assert "while requests are open" in str(error)
        if asked and rng.random() < 0.05:
            engine.abort(rng.choice(list(asked)[-3:]))
        if rng.random() < 0.1:
            changes.append((kinds[len(changes) % len(kinds)], rng.randrange(100)))
            subject.change(*changes[-1])
        if rng.random() < 0.8:
            step()
    while engine.has_unfinished_requests():
        step()

    # A request's EOS ids are those of its arrival, whichever version answers it.
    questions = {
        (name, version): (version, *asked[name], min(lives[name]))
        for name in asked
        for version in lives[name]
    }
    expected = stock.run(answers_in_turn, subject.model.name_or_path, changes, questions)
    for name, output in outputs.items():
        is_whole = output.finish_reason in ("stop", "length")
        end = None if is_whole else len(output.token_ids)
        assert output.token_ids in [expected[name, version][:end] for version in lives[name]]
        assert output.finish_reason != "error" or "changed while" in output.error
    reasons = [output.finish_reason for output in outputs.values()]
    assert outputs.keys() == asked.keys() and 0 < reasons.count("error") < len(reasons) / 2
    assert any(output.cached_tokens for output in outputs.values())
