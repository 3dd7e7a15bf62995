"""What changes on a model between two calls reaches the second one."""

import functools

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.models.inspect.fingerprint import ChangeWatch
from tests.support.models import load, set_everywhere
from tests.support.prompts import batch, generate, random_prompts
from tests.support.spying import spy

PROMPTS = random_prompts(6, 3)


@pytest.mark.slow_except("llama")
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "scaling", 0.01),
        ("llama", "variance_epsilon", 5.0),
        ("llama", "attention_scaling", 3.0),
        ("granite", "residual_multiplier", 0.1),
        ("granite", "logits_scaling", -1.0),  # of the config
        ("t5", "variance_epsilon", 50.0),
    ],
)
def test_a_changed_number_is_noticed(family, name, value, tiny, stock, caplog):
    model, options = tiny(family), {**batch(PROMPTS), "max_new_tokens": 8, "eos_token_id": None}

    def changed(path=model.name_or_path):
        return set_everywhere(load(path), name, value).generate(**options).tolist()

    before = model.generate(**options).tolist()
    assert set_everywhere(model, name, value).generate(**options).tolist() == stock.run(changed) != before
    assert caplog.text.count("has changed, so the step is captured again") == 1
    model.generate(**options)
    assert model.generation_stats.graph_captures == 0


@pytest.mark.classes("gaudi")
@pytest.mark.parametrize(
    ("family", "mode"),
    [("gemma", {}), ("llama", {"prompt_lookup_num_tokens": 2}), ("llama", {"num_beams": 2})],
)
def test_a_changed_number_reaches_transformers_code_on_a_gaudi_class(family, mode, tiny, stock):
    model = tiny(family)
    options = {**batch(PROMPTS[:1]), "max_new_tokens": 8, "eos_token_id": [1], **mode}

    def changed(path=model.name_or_path):
        return set_everywhere(load(path), "scaling", 0.01).generate(**options).tolist()

    before = model.generate(**options).tolist()
    after = set_everywhere(model, "scaling", 0.01).generate(**options).tolist()
    assert after == stock.run(changed) != before


def test_a_hook_may_read_a_number_from_its_module(tiny, capture):
    model = tiny()
    model.lm_head.shift = 0
    model.lm_head.register_forward_hook(lambda head, args, logits: logits.roll(head.shift, -1))
    plain = generate(model, PROMPTS, max_new_tokens=4)
    model.lm_head.shift = 1
    shifted = generate(model, PROMPTS, max_new_tokens=4)
    assert shifted == generate(model, PROMPTS, max_new_tokens=4, **{capture: False}) != plain


def test_what_a_published_model_stores_on_its_module_is_no_change(tiny):
    model = tiny()
    model.lm_head.register_forward_hook(spy(lambda head, args, logits: setattr(head, "seen", args[0])))
    for captures in (1, 0, 0):
        generate(model, PROMPTS, max_new_tokens=4)
        assert model.generation_stats.graph_captures == captures


@pytest.mark.classes("transformers")
def test_the_engine_notices_a_number_and_not_what_a_hook_stores(tiny, stock, caplog):
    model, greedy = tiny(), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    model.lm_head.register_forward_hook(lambda head, args, logits: setattr(head, "seen", args[0]))
    engine = Engine(model, max_batch_size=2, max_model_len=32)

    def tokens():
        return list(engine.generate(PROMPTS[:1], greedy)[0].outputs[0].token_ids)

    def changed(path=model.name_or_path):
        reference = set_everywhere(load(path), "scaling", 0.01)
        return reference.generate(**batch(PROMPTS[:1]), max_new_tokens=6, eos_token_id=None)[0, 6:].tolist()

    before = tokens()
    assert tokens() == before and caplog.text.count("the KV cache of") == 1
    set_everywhere(model, "scaling", 0.01)
    assert tokens() == stock.run(changed) != before


def test_a_function_at_the_address_of_a_freed_one_is_noticed(tiny):
    model = tiny()
    mlp = model.model.layers[0].mlp
    del mlp.act_fn
    mlp.act_fn = functools.partial(torch.relu)
    watch, address = ChangeWatch(model), id(mlp.act_fn)
    del mlp.act_fn
    others = [functools.partial(torch.tanh) for _ in range(1000)]
    (mlp.act_fn,) = [function for function in others if id(function) == address]
    assert watch.change() == "model.layers.0.mlp.act_fn"
