"""A constrained text that is stopped before it is complete does not end in `stop`."""

import pytest
import transformers

from optimum_gen_hpu import Engine, SamplingParams
from tests.support.formats import tokenizer_for
from tests.support.prompts import generate

WORDS = tokenizer_for("described")


@pytest.fixture
def model(tiny):
    return tiny("llama", vocab_size=len(WORDS) + 5, eos_token_id=WORDS.eos_token_id)


@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    ("pattern", "stop", "keeps_stop", "text", "reason"),
    [
        ("ab;c", ";", False, "ab", "length"),
        ("ab;", ";", False, "ab", "length"),
        ("ab;", ";", True, "ab;", "stop"),
        ("é(;;c)?", ";;", False, "é", "stop"),
        ("a}(})?x?", "}}", False, "a", "length"),
        ('a"(}x)?', "}", False, 'a"', "stop"),  # within the token `"}`
    ],
)
def test_a_stop_string_in_the_engine(model, pattern, stop, keeps_stop, text, reason):
    params = SamplingParams(
        structured_outputs={"regex": pattern},
        stop=stop,
        include_stop_str_in_output=keeps_stop,
        logit_bias={
            WORDS.eos_token_id: -100,
            **dict.fromkeys(WORDS.convert_tokens_to_ids(['"}', "}}"]), 100),
        },
    )
    (output,) = Engine(model, WORDS, max_batch_size=1, max_model_len=32).generate("a", params)
    assert (output.text, output.finish_reason, output.stop_reason) == (text, reason, stop)


@pytest.mark.parametrize(("choice", "reason"), [("ab;", "stop"), ("ab;c", "length")])
def test_stop_strings_and_criteria_in_generate(model, choice, reason):
    class AtSemicolon(transformers.StoppingCriteria):
        def __call__(self, ids, scores):
            return ids[:, -1] == WORDS.convert_tokens_to_ids(";")

    for stop in ({"stop_strings": [";"]}, {"stopping_criteria": [AtSemicolon()]}):
        options = {"structured_outputs": {"choice": [choice]}, "tokenizer": WORDS, **stop}
        (tokens,) = generate(model, [[5, 6]], max_new_tokens=8, **options)
        assert (WORDS.decode(tokens), model.generation_stats.finish_reasons) == ("ab;", [reason])
