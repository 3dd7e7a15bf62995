"""What changes on a model between two calls reaches the second one, or the user is told that it cannot."""

import pytest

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
