"""What changes on a model between two calls reaches the second one, or the user is told that it cannot."""

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams
from tests.support.models import load, set_everywhere
from tests.support.prompts import batch, generate, random_prompts

PROMPTS = random_prompts(6, 3)
FROZEN = "replays repeat its tensor operations"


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


@pytest.mark.parametrize("by_class", [False, True])
def test_a_users_module_is_said_to_be_frozen(by_class, tiny, caplog, monkeypatch):
    class Steered(torch.nn.SiLU):
        def forward(self, hidden):
            return hidden * hidden.sigmoid()

    model = tiny()
    mlp = model.model.layers[0].mlp
    if by_class:
        monkeypatch.setattr(type(mlp.act_fn), "forward", Steered.forward)
    else:
        mlp.act_fn = Steered()
    generate(model, PROMPTS, max_new_tokens=4)
    assert FROZEN in caplog.text and "`model.layers.0.mlp.act_fn`" in caplog.text


def test_a_hook_is_said_to_be_frozen_and_the_remedy_works(tiny, caplog, capture):
    model, shift = tiny(), [0]
    plain = generate(model, PROMPTS, max_new_tokens=4)
    assert FROZEN not in caplog.text
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.roll(shift[0], -1))
    assert generate(model, PROMPTS, max_new_tokens=4) == plain
    shift[0] = 1
    model.free_generation_cache()
    shifted = generate(model, PROMPTS, max_new_tokens=4)
    assert shifted == generate(model, PROMPTS, max_new_tokens=4, **{capture: False}) != plain
    assert caplog.text.count(FROZEN) == 1
    assert "`lm_head`" in caplog.text and "free_generation_cache()" in caplog.text


def test_a_hook_may_read_a_number_from_its_module(tiny, capture):
    model = tiny()
    model.lm_head.shift = 0
    model.lm_head.register_forward_hook(lambda head, args, logits: logits.roll(head.shift, -1))
    plain = generate(model, PROMPTS, max_new_tokens=4)
    model.lm_head.shift = 1
    shifted = generate(model, PROMPTS, max_new_tokens=4)
    assert shifted == generate(model, PROMPTS, max_new_tokens=4, **{capture: False}) != plain


def test_what_a_hook_stores_on_its_module_is_no_change(tiny):
    model = tiny()
    model.lm_head.register_forward_hook(lambda head, args, logits: setattr(head, "seen", args[0]))
    for captures in (1, 0, 0):
        generate(model, PROMPTS, max_new_tokens=4)
        assert model.generation_stats.graph_captures == captures


@pytest.mark.classes("transformers")
def test_the_engine_notices_a_number_and_speaks_of_a_hook(tiny, stock, caplog):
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
    assert caplog.text.count(FROZEN) == 1
