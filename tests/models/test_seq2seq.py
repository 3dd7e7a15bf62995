"""Encoder-decoder models, which verification admits. `test_the_table_is_true` goes through all of them."""

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu.models.backends import select
from optimum_gen_hpu.models.backends.seq2seq import Seq2SeqBackend
from optimum_gen_hpu.models.patches.positions import PositionEmbeddings
from tests.support import seq2seq_sweep, sweep
from tests.support.drafts import restless_drafts
from tests.support.models import FLAN, PAD, load, tokenizer
from tests.support.prompts import generate, random_prompts
from tests.support.seq2seq_sweep import PROMPTS, TRANSLATING, check_logits, check_tokens
from tests.support.sweep import FULL

NAMED = ["bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5", "umt5", "whisper"]


@pytest.fixture
def fresh(stock, device, monkeypatch):
    """Makes a model that no earlier verdict covers."""
    monkeypatch.setattr(select, "_passed", {})

    def make(family, **changes):
        return optimum_gen_hpu.enable(load(stock.tiny(family, shrunk="seq2seq", **changes)).to(device))

    return make


@pytest.mark.depends_on("stack")
@pytest.mark.depends_on("mode", "classes", slow=True)
@pytest.mark.slow_except("marian", "umt5")
@pytest.mark.parametrize("family", ["marian", "mbart", "m2m_100", "pegasus", "mt5", "umt5"])
def test_a_translation_equals_stock(family, fresh, stock, strict):
    check_tokens(fresh(family), stock, PROMPTS[1:], **TRANSLATING)


@pytest.mark.slow
@pytest.mark.classes("transformers")
@pytest.mark.depends_on("mode", "stack", slow=True)
@pytest.mark.parametrize("family", seq2seq_sweep.FAMILIES)
def test_the_table_is_true(family, stock):
    result = seq2seq_sweep.examine(family, stock)
    assert result == sweep.read_table(seq2seq_sweep.TABLE).get(
        family, result
    )  # a newer transformers has more


@pytest.mark.depends_on("stack")
def test_the_table_has_the_named_families():
    table = sweep.read_table(seq2seq_sweep.TABLE)
    assert {table[family] for family in NAMED} == {"Captured"}


@pytest.mark.depends_on("stack")
def test_m2m100_gives_no_position_to_a_pad_token_in_a_prompt_or_a_step(fresh, stock):
    model = fresh("m2m_100")
    options = FULL | {
        "decoder_input_ids": torch.tensor([[1, 9, PAD, 8]]),
        "sequence_bias": {(8, PAD): 99.0},
    }
    assert stock.solo(model, PROMPTS[2:], **options)[0][:4] == [9, PAD, 8, PAD]
    check_logits(model, stock, PROMPTS[2:], **options)
    with restless_drafts():
        check_tokens(model, stock, PROMPTS[2:], drafts=2, **options)


@pytest.mark.parametrize(
    ("family", "length", "new", "reason"),
    [
        ("m2m_100", 20, 3, "the encoder's input reaches past"),
        ("marian", 4, 16, "`max_new_tokens` reaches past"),
    ],
)
def test_what_transformers_runs_past_the_positions_is_delegated(family, length, new, reason, fresh, stock):
    model, prompts = fresh(family, max_position_embeddings=16), random_prompts(length)
    assert generate(model, prompts, max_new_tokens=new) == stock.solo(model, prompts, max_new_tokens=new)
    assert reason in model.generation_stats.delegated


@pytest.mark.classes("gaudi")
def test_whisper_with_optimum_habanas_fused_attention(stock, device):
    model = load(stock.tiny("whisper", shrunk="seq2seq"), attn_implementation="gaudi_fused_sdpa")
    check_logits(optimum_gen_hpu.enable(model.to(device)), stock, PROMPTS[1:], **FULL)


def assert_delegated(model, stock, reason):
    assert generate(model, PROMPTS[2:], **FULL) == stock.solo(model, PROMPTS[2:], **FULL)
    assert reason in model.generation_stats.delegated


def test_a_decoder_that_gets_wrong_positions_is_delegated(fresh, stock, monkeypatch):
    feed = PositionEmbeddings.feed
    monkeypatch.setattr(PositionEmbeddings, "feed", lambda self, overrides, at: feed(self, overrides, at * 0))
    assert_delegated(fresh("marian"), stock, "logits on our cache differ")


def test_an_encoder_that_attends_to_its_padding_is_delegated(fresh, stock, monkeypatch):
    encode = Seq2SeqBackend.encode
    monkeypatch.setattr(Seq2SeqBackend, "encode", lambda self, inputs, _: encode(self, inputs, None))
    assert_delegated(fresh("marian"), stock, "logits on our cache differ")


@pytest.mark.stack("5")  # 4.55 cannot load one
def test_a_decoder_with_another_vocabulary_is_delegated(fresh, stock):
    model = fresh("marian", share_encoder_decoder_embeddings=False, decoder_vocab_size=120)
    assert_delegated(model, stock, "vocabularies of different sizes")


@pytest.mark.slow
@pytest.mark.depends_on("stack", "classes", slow=True)
def test_a_real_model_is_admitted_in_bfloat16(device):
    model, words = optimum_gen_hpu.enable(load(FLAN, torch.bfloat16).to(device)), tokenizer(FLAN)
    output = model.generate(**words("translate English to German: Thank you.", return_tensors="pt"))
    assert model.generation_stats.delegated is None and "Dank" in words.decode(output[0])
