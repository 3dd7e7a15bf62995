"""Drafts never change a token, so these tests also compare the head's logits with those of transformers."""

import math
import random
import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optimum_gen_hpu import Engine, SamplingParams, emulator, enable, load_model
from optimum_gen_hpu.execution.drafts.backoff import Backoff
from optimum_gen_hpu.models.quant.weights import has_fp8_weights
from tests.models.test_published import TOWERS
from tests.support import agents, heads, images, ranked
from tests.support.launching import on_ranks
from tests.support.models import load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import assert_equal_solo_runs, greedy, random_traffic, small_engine

pytestmark = [pytest.mark.stack("5"), pytest.mark.depends_on("mode", slow=True)]

PROMPTS = random_prompts(1, 9, 37)
FULL = {"max_new_tokens": 12, "eos_token_id": None}
SMALL = {"max_batch_size": 4, "max_model_len": 64, "block_size": 4, "prefill_chunk_size": 16}


@pytest.fixture
def headed(stock, device):
    return lambda *args, **changes: enable(load(heads.checkpoint(stock, *args, **changes)).to(device))


@pytest.fixture
def always_drafting():
    with mock.patch.object(Backoff, "next_count", lambda *_: 1):
        yield


def served(engine, prompts, params=None):
    return [output.token_ids for output in engine.generate(prompts, params or greedy(12, ignore_eos=True))]


def rewritten(path, folder, change):
    shutil.copytree(path, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow_except("glm4_moe")
@pytest.mark.parametrize("family", heads.FAMILIES)
@pytest.mark.usefixtures("always_drafting")
def test_a_batch_gets_the_drafts_that_transformers_makes_for_each_prompt(family, headed, stock, strict):
    model = headed(family)
    with heads.watching_drafts() as seen:
        tokens = generate(model, PROMPTS, use_mtp=True, prefill_chunk_size=16, **FULL)
    assert tokens == stock.solo(model, PROMPTS, **FULL) and not model.generation_stats.delegated
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=25)
    if family == "deepseek_v32":
        return  # with its own cache for heads, transformers' indexer disagrees with its uncached pass
    prompt = PROMPTS[2]
    drafts = {position: draft for text, position, _, draft in seen if text[: len(prompt)] == prompt}
    expected = stock.run(heads.stock_drafts, model.name_or_path, prompt, 12)
    assert len(drafts) > 8 and drafts == expected


@pytest.mark.usefixtures("restless_drafts")
def test_a_short_run_of_random_traffic_drafts_as_transformers(headed, stock):
    model = headed("deepseek_v3")
    engine = small_engine(
        model, 9, 8, max_batch_size=2, max_model_len=72, prefill_chunk_size=32, use_mtp=True
    )
    with heads.watching_drafts() as seen:
        found = random_traffic(engine, random.Random(0), ticks=40, stems=(17, 20))
    assert_equal_solo_runs(found, model, stock)
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=50)
    assert engine.stats.preemptions and any(output.cached_tokens for *_, output in found)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe_lite", "deepseek_v32", "qwen3_next", "qwen3_5_text"])
@pytest.mark.usefixtures("restless_drafts")
def test_agents_in_a_tiny_pool_draft_as_transformers(family, headed, stock):
    model = headed(family)
    with agents.small_tiles(), heads.watching_drafts() as seen:
        found, used = agents.run(agents.engine_for(model, use_mtp=True), random.Random(family))
    assert_equal_solo_runs(found, model, stock)
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=100)
    assert used == agents.expected({"qwen3_next": "qwen3_5_text"}.get(family, family))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "mellum"])
@pytest.mark.usefixtures("restless_drafts")
def test_copies_of_a_long_prompt_and_a_next_turn_draft_as_transformers(family, headed, stock):
    model = headed(family)
    sampling = {"do_sample": True, "seed": 3, "num_return_sequences": 4, "max_new_tokens": 6, "top_k": 2}
    prompts = random_prompts(300)
    with heads.watching_drafts() as seen:
        tokens = generate(model, prompts, use_mtp=True, **sampling)
        assert all(runner.size.blocks for runner in model._session._runners)  # the copies share blocks
        first = model.generate(**batch(PROMPTS[2:]), use_mtp=True, return_dict_in_generate=True, **FULL)
        prompt = [*first.sequences[0].tolist(), 5, 6]
        later = generate(model, [prompt], use_mtp=True, past_key_values=first.past_key_values, **FULL)
    assert model.generation_stats.cached_tokens == [len(prompt) - 3]
    assert tokens == generate(model, prompts, **sampling) and later == stock.solo(model, [prompt], **FULL)
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=20)


@pytest.mark.slow_except("qwen3_5_text")
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_a_head_that_is_right_halves_the_steps_also_of_sampling(family, headed, stock):
    model = headed(family, is_right=True)
    engine = Engine(model, use_mtp=True, **SMALL)
    assert served(engine, PROMPTS[:2]) == stock.solo(model, PROMPTS[:2], **FULL)
    assert engine.stats.accepted_draft_tokens >= 2 * 5
    sampled = {
        "do_sample": True,
        "seed": 1,
        "temperature": 2.0,
        "repetition_penalty": 1.3,
        "eos_token_id": None,
    }
    tokens = generate(model, PROMPTS[:2], use_mtp=True, max_new_tokens=21, **sampled)
    stats = model.generation_stats
    assert stats.accepted_draft_tokens == stats.draft_tokens == 2 * 10 and stats.decode_steps <= 11
    assert tokens == generate(model, PROMPTS[:2], max_new_tokens=21, **sampled)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "mellum"])
def test_accepted_drafts_leave_the_heads_cache_right(family, headed, stock):
    """With two tokens to choose from, about half of a random head's drafts are accepted."""
    model = headed(family)
    params = SamplingParams(max_tokens=20, seed=2, n=2, logit_bias={7: 50.0, 8: 50.0})
    engine = Engine(model, use_mtp=True, **SMALL)
    with heads.watching_drafts() as seen, mock.patch.object(Backoff, "next_count", lambda *_: 1):
        tokens = served(engine, PROMPTS, params)
        served(engine, [prompt + reply for prompt, reply in zip(PROMPTS, tokens, strict=True)], greedy(5))
    stats = engine.stats
    assert 0.2 < stats.accepted_draft_tokens / stats.draft_tokens < 0.9
    assert tokens == served(Engine(model, **SMALL), PROMPTS, params)
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=50)


@pytest.mark.slow
@pytest.mark.parametrize("auto", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
@pytest.mark.usefixtures("always_drafting")
def test_qwens_head_loads_from_a_checkpoint_with_a_tower(auto, stock, device, tmp_path):
    """As in the published ones, the model's experts are stacked, and the head's are not."""
    text = heads.checkpoint(stock, "qwen3_5_moe_text")
    stock.run(heads.save_with_tower, text, tmp_path, TOWERS["qwen3_5_moe"])
    model = getattr(transformers, auto).from_pretrained(tmp_path).to(device)
    engine = Engine(model, use_mtp=True, **SMALL)
    prompts = [[token % 80 + 3 for token in prompt] for prompt in PROMPTS]  # no image's id
    with heads.watching_drafts() as seen:
        assert served(engine, prompts) == stock.solo(text, prompts, **FULL)
    heads.assert_drafts_as_stock(seen, text, stock, at_least=25)
    if auto == "AutoModelForImageTextToText":
        prompt = [images.processed("qwen3_vl", [5, ("image", 0), 6, 7])]
        assert served(engine, prompt) == served(Engine(model, **SMALL), prompt)


@pytest.mark.slow
def test_a_wrong_head_is_backed_off_and_drafts_rightly_at_its_next_trial(headed, stock):
    model = headed("glm4_moe")
    engine = Engine(model, use_mtp=True, max_batch_size=1, max_model_len=128)
    with heads.watching_drafts() as seen:
        served(engine, PROMPTS[1:2], greedy(100, ignore_eos=True))
    assert engine.stats.draft_tokens < 15 and max(position for _, position, *_ in seen) > 70
    heads.assert_drafts_as_stock(seen, model.name_or_path, stock, at_least=3)


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
@pytest.mark.usefixtures("restless_drafts")
def test_nothing_is_compiled_after_warm_up(family, headed, strict):
    sizes = {"max_batch_size": 2, "max_model_len": 56, "prefill_chunk_size": 32}
    engine = small_engine(headed(family), 7, 8, use_mtp=True, **sizes)
    engine.warmup(progress=False)
    before = emulator.counters()
    random_traffic(engine, random.Random(0), ticks=40, stems=(3, 4, 5))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0) and engine.stats.draft_tokens > 20


@pytest.mark.slow
def test_the_heads_layer_is_paid_for_from_the_pool(headed):
    model = headed("glm4_moe")
    plain, drafting = (
        Engine(model, kv_cache_bytes=6 * 2**12, use_mtp=on, **SMALL).stats for on in (False, True)
    )
    assert drafting.cache_bytes == plain.cache_bytes and 3 * drafting.total_blocks == 2 * plain.total_blocks


def test_a_private_models_head_needs_neither_the_hub_nor_the_token_again(stock, tmp_path, monkeypatch):
    """Only a revision other than `main` is cached here, and the Hub is out of reach."""
    repo, commit = tmp_path / "models--owner--private", "a" * 40
    shutil.copytree(heads.checkpoint(stock, "glm4_moe", is_right=True), repo / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = load_model("owner/private", dtype=torch.float32, revision=commit, token="hf_secret")
    assert "hf_secret" not in str(vars(model))
    with mock.patch.object(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty")):
        generate(model, PROMPTS[1:2], use_mtp=True, **FULL)
    assert model.generation_stats.accepted_draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize("is_published_so", [True, False])
@pytest.mark.usefixtures("always_drafting")
def test_the_head_of_an_fp8_model_is_in_fp8(is_published_so, stock, tmp_path):
    path = heads.checkpoint(stock, "deepseek_v3")
    if is_published_so:
        model = load_model(heads.in_fp8(path, tmp_path), dtype=torch.float32)
    else:
        model = load_model(path, dtype=torch.float32, quantization="fp8")
    engine = Engine(model, use_mtp=True, kv_cache_dtype="fp8", **SMALL)
    with heads.watching_drafts() as seen:
        served(engine, PROMPTS)
    assert has_fp8_weights(engine._core.runner.backend.prediction_head.model.layers[0].mtp_block.mlp.experts)
    heads.assert_drafts_as_stock(seen, path, stock, at_least=25, is_rounded=True)


@pytest.mark.slow
@pytest.mark.emulator
def test_two_ranks_share_the_head(stock, runtime, tmp_path):
    families = "deepseek_v3", "deepseek_v32", "glm4_moe", "qwen3_next"
    paths = {family: heads.checkpoint(stock, family) for family in families}
    loaded = paths | {"fp8": heads.in_fp8(paths["deepseek_v3"], tmp_path / "fp8")}
    jobs = {name: lambda path=path: ranked.with_head(path, PROMPTS) for name, path in loaded.items()}
    short_of_room = {"max_model_len": 48, "kv_cache_bytes": 2**13}
    jobs["shared"] = lambda: ranked.with_head(paths["deepseek_v3"], PROMPTS, **short_of_room)
    for name, (first, second) in on_ranks(2, runtime.mode, tmp_path, jobs).items():
        generated, (from_engine, seen, sharing_ranks) = first
        path = paths.get(name, paths["deepseek_v3"])
        assert generated == second[0] and sharing_ranks == (2 if name == "shared" else 1)
        if name != "fp8":
            assert 2 * generated == from_engine == 2 * stock.solo(path, PROMPTS, **ranked.FULL)
        heads.assert_drafts_as_stock(seen, path, stock, at_least=25, is_rounded=name == "fp8")


@pytest.mark.slow
@pytest.mark.usefixtures("always_drafting")
def test_a_head_of_nan_changes_no_token(stock, device, tmp_path):
    path = heads.checkpoint(stock, "mellum")
    folder = rewritten(path, tmp_path, lambda tensors: tensors["mtp.fc.weight"].fill_(math.nan))
    engine = Engine(load(folder).to(device), use_mtp=True, **SMALL)
    assert served(engine, 3 * PROMPTS) == 3 * stock.solo(path, PROMPTS, **FULL)


@pytest.mark.slow
def test_a_head_drafts_in_float16(stock, device):
    model = enable(load(heads.checkpoint(stock, "glm4_moe"), torch.float16).to(device))
    plain = generate(model, [[5, 9, 33]], max_new_tokens=4, eos_token_id=None)
    assert generate(model, [[5, 9, 33]], max_new_tokens=4, eos_token_id=None, use_mtp=True) == plain
    assert model.generation_stats.draft_tokens > 0


def test_what_has_no_usable_head_is_refused_by_name(headed, tiny, stock, device, tmp_path):
    without = tiny("deepseek_v3")  # its config says that it has one
    for ask in (lambda: Engine(without, use_mtp=True), lambda: generate(without, [[5]], use_mtp=True)):
        with pytest.raises(ValueError, match=r"`use_mtp` needs a checkpoint with prediction heads"):
            ask()
    without.name_or_path = ""
    with pytest.raises(ValueError, match="`use_mtp` cannot read the checkpoint"):
        Engine(without, use_mtp=True)
    path = heads.checkpoint(stock, "deepseek_v3")
    folder = rewritten(path, tmp_path, lambda tensors: tensors.pop("model.layers.2.hnorm.weight"))
    with pytest.raises(ValueError, match=r"`use_mtp`.*no fitting weight for `layers.0.hnorm.weight`"):
        Engine(load(folder).to(device), use_mtp=True)
    with pytest.raises(ValueError, match="`use_mtp` cannot be combined with"):
        Engine(without, use_mtp=True, prompt_lookup_num_tokens=2)


@pytest.mark.slow
def test_a_head_that_transformers_cannot_run_is_refused_or_left_out(headed, stock, caplog):
    model = headed("glm_moe_dsa")
    with pytest.raises(ValueError, match="cannot run the prediction head of `use_mtp`, because its forward"):
        Engine(model, use_mtp=True)
    for _ in range(2):
        assert generate(model, PROMPTS, use_mtp=True, **FULL) == stock.solo(model, PROMPTS, **FULL)
        assert (model.generation_stats.delegated, model.generation_stats.draft_tokens) == (None, 0)
    assert caplog.text.count("`use_mtp` is off, since the step cannot run the head") == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5_text"])
def test_a_delegated_call_runs_without_the_head(family, headed, stock, caplog):
    model = headed(family)
    found = generate(
        model, PROMPTS[1:2], use_mtp=True, output_hidden_states=True, return_dict_in_generate=True, **FULL
    )
    assert found == stock.solo(model, PROMPTS[1:2], **FULL) and "`use_mtp` is off, since" in caplog.text


@pytest.mark.slow
def test_a_call_that_takes_no_drafts_says_so_and_later_calls_capture_nothing(headed, stock, caplog):
    model = headed("glm4_moe", is_right=True)
    expected = stock.solo(model, PROMPTS, **FULL)
    assert (
        generate(model, PROMPTS, use_mtp=True, output_scores=True, return_dict_in_generate=True, **FULL)
        == expected
    )
    assert "`use_mtp` is off" in caplog.text
    for use_mtp in (False, True, False, True):
        assert generate(model, PROMPTS, use_mtp=use_mtp, **FULL) == expected
        stats = model.generation_stats
        assert bool(stats.draft_tokens) == use_mtp
    assert stats.graph_captures == stats.other_captures == 0 and "has changed" not in caplog.text
