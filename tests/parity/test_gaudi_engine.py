"""An engine runs the weights of optimum-habana's classes in transformers' code, and changes no model."""

import pytest
import torch

from optimum_gen_hpu import Engine
from tests.support import loras
from tests.support.models import CONFIGS, load, make_tiny
from tests.support.prompts import random_prompts
from tests.support.scripts import script
from tests.support.traffic import drain, greedy

pytestmark = [pytest.mark.classes("gaudi"), pytest.mark.usefixtures("says_hpu")]

QUICK = ["llama", "mistral", "opt", "bloom", "qwen3_moe", "deepseek_v3", "mamba"]
ONLY_THEIRS = ["arctic", "baichuan", "chatglm", "deci", "minicpm3"]
# The engine refuses these on transformers' classes too.
REFUSED = {
    "gpt_neo": "may act on `window_size",
    "mpt": "may act on `max_seq_len",
    "mllama": "reads a tensor on the host",
    "paligemma": "logits on our cache differ",
    **dict.fromkeys(["bart", "t5", "whisper"], "it is an encoder-decoder model"),
}
OTHERS = [name for name in CONFIGS if name not in (*QUICK, *ONLY_THEIRS, *REFUSED)]
PROMPTS = random_prompts(21, 5)
SIZES = {"max_batch_size": 2, "max_model_len": 40, "block_size": 8, "prefill_chunk_size": 16}
FULL = {"max_new_tokens": 8, "eos_token_id": None}
EIGHT = greedy(ignore_eos=True)


@pytest.fixture
def build(stock, device):
    return lambda family="llama", **changes: load(stock.tiny(family, **changes)).to(device)


def tokens(engine, params=EIGHT):
    return [output.token_ids for output in engine.generate(PROMPTS, params)]


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_a_family_gets_stocks_tokens_with_chunks_and_a_reused_prefix(family, build, stock):
    model = build(family)
    engine = Engine(model, **SIZES)
    expected = stock.solo(model, PROMPTS, **FULL)
    assert tokens(engine) == expected
    (again,) = engine.generate(PROMPTS[0], EIGHT)
    assert again.token_ids == expected[0]
    assert again.cached_tokens or "mamba" in family  # a recurrent state has no prefix to share


@pytest.mark.parametrize("has_draft_model", [False, True])
@pytest.mark.usefixtures("restless_drafts")
def test_drafts_change_no_token(has_draft_model, build, stock):
    model = build()
    drafts = {"draft_model": build()} if has_draft_model else {"prompt_lookup_num_tokens": 2}
    engine = Engine(model, **SIZES, **drafts)
    assert tokens(engine) == stock.solo(model, PROMPTS, **FULL)
    assert engine.stats.accepted_draft_tokens if has_draft_model else engine.stats.draft_tokens


def test_each_request_gets_its_lora(build, stock, device, tmp_path):
    configs = {"wide": loras.VARIED["wide"]}
    expected = loras.prepare(stock, stock.tiny("llama"), tmp_path, configs, PROMPTS, **FULL)
    engine = Engine(build(), **SIZES)
    engine.load_adapter("wide", tmp_path / "wide")
    mixed = tokens(engine, [greedy(ignore_eos=True, adapter="wide"), EIGHT])
    assert mixed == [expected["wide"][0], expected[loras.BASE][1]]
    peft_model = loras.with_loras(stock.tiny("llama"), tmp_path, ["wide"]).to(device)
    assert tokens(Engine(peft_model, **SIZES)) == expected["wide"]


@pytest.mark.emulator
@pytest.mark.parametrize("options", [{}, {"reuse_cache": True, "bucket_size": 8, "bucket_internal": True}])
def test_the_models_own_generate_and_an_open_request_leave_each_other_alone(options, wrapped, stock):
    expected, without = script(wrapped("llama"), ignore_eos=True, **options)
    model = wrapped("llama")
    kind = type(model)
    engine = Engine(model, **SIZES)
    name = engine.add_request(PROMPTS[0], EIGHT)
    for _ in range(3):
        engine.step()
    rows, counts = script(model, ignore_eos=True, **options)
    assert (rows, type(model), counts.replays) == (expected, kind, without.replays)
    assert [drain(engine)[name].token_ids] == stock.solo(model, PROMPTS[:1], **FULL)


def test_changes_to_the_model_reach_the_engine(build, stock):
    model = build()
    engine = Engine(model, **SIZES)
    before = tokens(engine)
    model.generation_config.eos_token_id = before[0][2]
    assert tokens(engine, greedy()) == stock.solo(model, PROMPTS, max_new_tokens=8, eos_token_id=before[0][2])

    def scale(model):
        model.model.layers[0].self_attn.v_proj.weight.data *= -1
        model.model.norm.register_forward_hook(lambda module, args, output: -output)
        return model

    def answers(path=model.name_or_path, prompts=PROMPTS, options=FULL):
        changed = scale(load(path))
        return [changed.generate(torch.tensor([row]), **options)[0, len(row) :].tolist() for row in prompts]

    scale(model)
    assert tokens(engine) == stock.run(answers) != before


def test_a_class_whose_code_transformers_lacks_is_refused(build):
    model = build()
    mlp = model.model.layers[1].mlp
    mlp.pre_mlp_forward = lambda states, own=mlp.pre_mlp_forward: -own(states)
    with pytest.raises(ValueError, match="its own code is not in transformers' class"):
        Engine(model)


@pytest.mark.parametrize("family", ONLY_THEIRS)
def test_a_family_that_transformers_lacks_is_refused_by_name(family, device):
    model = make_tiny(family, {}).to(device)
    with pytest.raises(ValueError, match=f"only optimum-habana has {type(model).__name__}"):
        Engine(model)


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_that_the_step_cannot_run_is_refused(family, build):
    with pytest.raises(ValueError, match=REFUSED[family]):
        Engine(build(family))


def test_starcoder2s_own_pass_edits_its_config_and_ends_no_request(build, stock, device):
    model = build("starcoder2")
    model.config._attn_implementation = "sdpa"
    engine = Engine(model, **SIZES)
    name = engine.add_request(PROMPTS[0], EIGHT)
    engine.step()
    model(torch.tensor(PROMPTS[1:], device=device), use_flash_attention=True)
    assert model.config._attn_implementation == "eager"
    assert [drain(engine)[name].token_ids] == stock.solo(model, PROMPTS[:1], **FULL)

    name = engine.add_request(PROMPTS[0], EIGHT)
    model.config.sliding_window += 1
    assert drain(engine)[name].error == "`config` changed while this request was open."
