"""The back end for lm-eval, against lm-eval's own `hf` back end."""

import contextlib
import shutil

import peft
import pytest
import torch
import transformers
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model

from optimum_gen_hpu import emulator
from optimum_gen_hpu.evaluation import EngineLM
from optimum_gen_hpu.tools.eval import runner
from tests.support import models
from tests.support.harness import TEXTS, ask, evaluate, hf, leaves, replies

pytestmark = pytest.mark.classes("transformers")

PAIRS = [("", "the inn"), ("<s>One", " two"), *((text, " and so on") for text in TEXTS)]


def same(expected, absolute=None):
    """Numbers within float32's rounding, and texts and flags exactly."""
    return [
        pytest.approx(leaf, rel=2e-5, abs=absolute) if isinstance(leaf, float) else leaf
        for leaf in leaves(expected)
    ]


def cold(pretrained, **model_args):
    return EngineLM(pretrained, warmup=False, **model_args)


@pytest.fixture(scope="module")
def lm(folder, runtime):
    arguments = f"pretrained={folder},batch_size=2,block_size=32,prefill_chunk_size=32"
    # The second argument is what lm-eval's command passes when it is given no flags.
    defaults = {"batch_size": 1, "max_batch_size": None, "device": "cuda:0"}
    # The emulator sees what is compiled outside a graph only in strict mode.
    with emulator.strict() if runtime.emulated else contextlib.nullcontext():
        return get_model("optimum-gen-hpu").create_from_arg_string(arguments, defaults)


@pytest.mark.emulator
def test_scores_equal_hf_and_nothing_is_compiled_after_warm_up(lm, folder, tasks, stock, strict):
    expected = stock.run(lambda: evaluate(hf(pretrained=folder), tasks))
    before = emulator.counters()
    found = evaluate(lm, tasks)
    used = emulator.counters() - before
    assert leaves(found) == same(expected)
    assert (used.captures, used.compilations) == (0, 0) and used.replays > 0
    assert (lm.engine.max_batch_size, lm.max_length) == (2, 64)


def test_chats_with_examples_equal_hf(folder, tasks, stock):
    given = {"chat_template_args": {"cue": "So"}}
    options = {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "Be brief"}
    options["tasks"] = ["choice", "reply"]
    expected = stock.run(lambda: evaluate(hf(pretrained=folder, **given), tasks, **options))
    assert leaves(evaluate(cold(folder, batch_size=4, **given), tasks, **options)) == same(expected)


def test_a_continuation_is_greedy_only_if_all_its_tokens_are(lm, folder, stock):
    context = lm.tok_encode(TEXTS[0])
    [best] = stock.solo(folder, [context], max_new_tokens=3, min_new_tokens=3)
    endings = [best, [*best[:2], best[2] ^ 1], [best[0] ^ 1, *best[1:]]]
    scores = lm._loglikelihood_tokens([(None, context, ending) for ending in endings])
    assert [is_greedy for _, is_greedy in scores] == [True, False, False]


@pytest.mark.parametrize(
    "given",
    [
        {"add_bos_token": False, "prefix_token_id": 7, "max_length": 24, "think_end_token": "e"},
        {"think_end_token": "40", "revision": 3000},
    ],
    ids=["prefixes", "thinking"],
)
def test_model_args_mean_what_they_mean_for_hf(given, folder, stock):
    def answers(model):
        rolling = ask(model, "loglikelihood_rolling", [(text,) for text in TEXTS])
        return ask(model, "loglikelihood", PAIRS), rolling, replies(model)

    expected = stock.run(lambda: answers(hf(pretrained=folder, **given)))
    assert leaves(answers(cold(folder, **given))) == same(expected)


def test_generation_arguments_mean_what_they_mean_for_hf(lm, folder, stock):
    settings = [
        {"until": "e"},
        {"until": [" a", "th", "K", "25"], "num_beams": 1},
        {"repetition_penalty": 1.6, "no_repeat_ngram_size": 1, "min_new_tokens": 6},
        {"suppress_tokens": list(range(20, 60)), "do_sample": False, "temperature": 0.8, "top_p": 0.5},
        {"do_sample": True, "temperature": 0.7, "top_k": 1},
        {"max_length": 40, "max_gen_toks": 30},
    ]

    def answers(model):
        return [replies(model, **gen_kwargs) for gen_kwargs in settings]

    assert answers(lm) == stock.run(lambda: answers(hf(pretrained=folder)))


def test_an_empty_stop_string_is_none_and_many_are_all_applied(lm):
    assert replies(lm, until=[""]) == replies(lm) != replies(lm, until=["K"])
    assert replies(lm, until=[*(f"absent {number}" for number in range(70)), "K"]) == replies(lm, until=["K"])


def test_samples_differ_and_follow_lm_evals_seed(lm):
    def sample():
        torch.manual_seed(5)
        return ask(lm, "generate_until", [("A", {"temperature": 1.0, "max_gen_toks": 8})] * 3)

    first = sample()
    assert len(set(first)) == 3 and sample() == first


def test_the_checkpoints_settings_an_adapter_and_another_tokenizer_apply(lm, folder, stock, tmp_path):
    base = str(shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer*")))
    transformers.GenerationConfig(eos_token_id=2, repetition_penalty=1.8).save_pretrained(base)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(models.load(base), lora).save_pretrained(tmp_path / "lora")
    given = {"pretrained": base, "tokenizer": folder, "peft": str(tmp_path / "lora")}

    def answers(model):
        return ask(model, "loglikelihood", PAIRS), replies(model)

    expected = stock.run(lambda: answers(hf(**given)))
    assert leaves(answers(cold(**given))) == same(expected)
    assert leaves(ask(lm, "loglikelihood", PAIRS)) != same(expected[0])


def test_a_checkpoints_setting_that_the_engine_lacks_is_refused_unless_it_is_idle(lm, monkeypatch):
    usual = replies(lm)
    monkeypatch.setattr(lm.model.generation_config, "typical_p", 0.5)
    assert replies(lm) == usual
    monkeypatch.setattr(lm.model.generation_config, "bad_words_ids", [[5]])
    with pytest.raises(ValueError, match="--gen_kwargs bad_words_ids=None"):
        replies(lm)
    assert replies(lm, bad_words_ids=None) == usual


def test_the_dtype_is_the_checkpoints_unless_given(folder, tmp_path):
    half = shutil.copytree(folder, tmp_path / "half")
    models.load(folder, torch.bfloat16).save_pretrained(half)
    assert cold(half).model.dtype == torch.bfloat16
    assert cold(half, dtype="float32").get_model_info()["model_dtype"] == "torch.float32"


def test_a_loaded_model_gets_a_longer_engine_when_a_request_needs_one(lm, folder, device, monkeypatch):
    monkeypatch.setattr(runner, "FIRST_LENGTH", 16)
    growing = cold(models.load(folder).to(device), batch_size="auto:2", max_batch_size=3)
    assert (growing.engine.max_model_len, growing.engine.max_batch_size) == (16, 3)
    assert leaves(ask(growing, "loglikelihood", PAIRS)) == same(ask(lm, "loglikelihood", PAIRS))
    assert growing.engine.max_model_len == 64


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("loglikelihood", PAIRS),
        ("loglikelihood_rolling", [(text,) for text in TEXTS]),
        ("generate_until", [(text, {"until": ["k"], "max_gen_toks": 4}) for text in TEXTS]),
    ],
)
def test_each_answer_is_cached_as_it_comes(kind, arguments, lm, tmp_path, monkeypatch):
    monkeypatch.setattr(lm, "cache_hook", lm.cache_hook)
    caching = CachingLM(lm, str(tmp_path / "answers.db"))
    first = ask(lm, kind, arguments)  # as in a run that is interrupted before lm-eval stores anything
    monkeypatch.setattr(lm, kind, lambda requests: pytest.fail("a request ran again"))
    assert ask(caching, kind, arguments) == first


def test_a_failed_request_is_an_error_and_not_a_score(folder, device):
    model = models.load(folder)
    broken = cold(model.to(device))
    with torch.no_grad():
        model.lm_head.weight[5] = torch.nan
    with pytest.raises(RuntimeError, match=r"Request \d+ failed.*NaN"):
        ask(broken, "loglikelihood", PAIRS)


@pytest.mark.parametrize(
    ("kind", "arguments", "said"),
    [
        ("generate_until", ("A", {"num_beams": 4, "typo": 1}), "`num_beams`, `typo`"),
        ("generate_until", ("A", {}), "`max_gen_toks=256` leaves no room"),
        ("generate_until", ("A", {"until": [5], "max_gen_toks": 4}), "`until`"),
        ("generate_until", ("A", {"temperature": 1, "top_p": 7, "max_gen_toks": 4}), "`top_p`"),
        ("loglikelihood", ("A", "b" * 65), "`max_length=64`.* has 65"),
        ("loglikelihood", ("A", ""), "has 0"),
    ],
)
def test_a_bad_request_is_refused_by_name(kind, arguments, said, lm):
    with pytest.raises(ValueError, match=said):
        ask(lm, kind, [arguments])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"parallelize": True, "gguf_file": "x"}, "`parallelize`, `gguf_file`"),
        ({"pretrained": None}, "pretrained=MODEL"),
        ({"tokenizer": "./gone"}, "`tokenizer`: there is no folder"),
        ({"dtype": "int8"}, "`dtype`"),
        ({"device": "mps"}, "`device`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"block_size": 0}, "`block_size`"),
        ({"max_model_len": 65}, "`max_length=65` is more than the 64"),
        ({"max_model_len": 8, "max_length": 8}, "give one"),
        ({"prefix_token_id": 96}, "`prefix_token_id`"),
        ({"add_bos_token": "yes"}, "`add_bos_token`"),
        ({"enable_thinking": True}, "`think_end_token`"),
    ],
)
def test_bad_model_args_are_refused_by_name(given, said, folder):
    with pytest.raises(ValueError, match=said):
        EngineLM(**{"pretrained": folder, **given})


@pytest.mark.slow
@pytest.mark.emulator
def test_gpt2_scores_equal_hf_and_nothing_is_compiled_after_warm_up(tasks, stock, strict):
    given = {"pretrained": models.GPT2, "max_length": 24, "batch_size": 2, "add_bos_token": True}
    expected = stock.run(lambda: evaluate(hf(**given), tasks))
    gpt2 = EngineLM(**given)
    before = emulator.counters()
    # A log-probability is a difference of logits, so it has their absolute error however near 0 it is.
    # GPT-2's logits reach 160 on these texts, and each is a sum of 768 products. Each addition rounds by at
    # most 2**-24 of the sum, and independent roundings add up as the square root of their number.
    rounding = 160 * 2**-24 * 768**0.5  # 2.6e-4
    for task, (metrics, answers) in evaluate(gpt2, tasks).items():
        assert leaves(answers) == same(expected[task][1], absolute=rounding)
        # A perplexity is an exponential, which turns that absolute error into a relative one.
        assert metrics == pytest.approx(expected[task][0], rel=rounding)
    assert (emulator.counters() - before).compilations == 0
