"""The fused kernels are really called, and change no answer."""

import pytest
import torch

from optimum_gen_hpu.compat.gaudi_backend import GaudiBackend
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support.models import SMOL, tokenizer
from tests.support.prompts import generate, random_prompts, verified

PROMPTS = random_prompts(11, 3)
FLASH = {"use_flash_attention": True}
EVERY_FLASH_OPTION = {**FLASH, "flash_attention_recompute": True, "flash_attention_causal_mask": True}
# The calls of the fused norm and of the fused rotary kernel in one pass through two layers.
CARD_BRANCHES = {
    "falcon": (0, 4),
    "gemma2": (9, 4),
    "gemma3_text": (13, 4),
    "gpt2": (0, 0),
    "gpt_neox": (0, 4),
    "llama": (5, 4),
    "mistral": (5, 4),
    "opt": (0, 0),
    "phi": (0, 0),
    "qwen2": (5, 4),
    "qwen3": (9, 4),
}


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each fused kernel's calls."""
    from habana_frameworks.torch.hpex import kernels, normalization

    def spy(kernel):
        seen, original = [], kernel.apply
        monkeypatch.setattr(kernel, "apply", staticmethod(lambda *args: seen.append(args) or original(*args)))
        return seen

    found = kernels.FusedSDPA, kernels.RotaryPosEmbeddingHelperV2, normalization.FusedRMSNorm
    return dict(zip(("attention", "rotary", "norm"), map(spy, found), strict=True))


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("family", ["llama", "qwen3", "starcoder2", "gpt_bigcode", "gemma", "phi3"])
def test_flash_attention_equals_stock(family, tiny, stock, calls):
    model = verified(tiny(family))
    calls["attention"].clear()
    assert generate(model, PROMPTS, max_new_tokens=9, **FLASH) == stock.solo(model, PROMPTS, max_new_tokens=9)
    assert len(calls["attention"]) == 4  # two layers, in prefill and in the capture
    assert all(key.shape[1] < query.shape[1] for query, key, *_ in calls["attention"])


def test_the_flash_options_reach_the_kernel_in_prefill(tiny, stock, calls):
    model = verified(tiny())
    calls["attention"].clear()
    rows = generate(model, PROMPTS, max_new_tokens=5, flash_attention_fast_softmax=True, **EVERY_FLASH_OPTION)
    assert rows == stock.solo(model, PROMPTS, max_new_tokens=5)
    prefill, step = ((args[3] is None, args[5], *args[7:9]) for args in calls["attention"][::2])
    assert (prefill, step) == ((True, True, "fast", True), (False, False, "None", False))


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_the_causal_kernel_does_not_widen_a_window(family, tiny, stock):
    model = tiny(family)
    expected = stock.solo(model, PROMPTS, max_new_tokens=5)
    assert generate(model, PROMPTS, max_new_tokens=5, **EVERY_FLASH_OPTION) == expected


@pytest.mark.slow
def test_fused_attention_does_not_read_padding(real, stock):
    model, prompts = real(SMOL), [tokenizer(SMOL)("The capital of France is")["input_ids"]]
    expected = stock.solo(SMOL, prompts, max_new_tokens=20)
    for width in (0, 50):
        assert (
            generate(model, prompts, pad=2, width=width, max_new_tokens=20, **EVERY_FLASH_OPTION) == expected
        )


def test_the_softmax_can_stay_in_bfloat16(tiny, stock, monkeypatch):
    model, dtypes = tiny(), []
    expected = stock.solo(model, PROMPTS, max_new_tokens=5)
    assert generate(model, PROMPTS, max_new_tokens=5, attn_softmax_bf16=True) == expected

    def noting(softmax):
        return lambda *args, **kwargs: dtypes.append((result := softmax(*args, **kwargs)).dtype) or result

    monkeypatch.setattr(torch, "softmax", noting(torch.softmax))
    monkeypatch.setattr(torch.nn.functional, "softmax", noting(torch.nn.functional.softmax))
    generate(model.to(torch.bfloat16), PROMPTS, max_new_tokens=3, attn_softmax_bf16=True)
    assert dtypes[-4:] == [torch.bfloat16] * 4


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("on", [True, False])
def test_stock_classes_use_the_fused_norm_and_rotary_kernels(on, tiny, calls):
    model = tiny()
    generate(model, PROMPTS, max_new_tokens=1)
    calls["norm"].clear(), calls["rotary"].clear()
    generate(model, PROMPTS, max_new_tokens=1, use_fused_rope=on, use_fused_rms_norm=on)
    assert (len(calls["norm"]), len(calls["rotary"])) == ((5, 4) if on else (0, 0))


@pytest.mark.classes("gaudi")
@pytest.mark.parametrize("family", CARD_BRANCHES)
def test_optimum_habanas_classes_take_their_card_branches(family, says_hpu, tiny, stock, calls):
    model = tiny(family)
    generate(model, PROMPTS, max_new_tokens=1)
    calls["norm"].clear()
    calls["rotary"].clear()
    options = {"max_new_tokens": 6, "eos_token_id": None}
    assert generate(model, PROMPTS, **options) == stock.solo(model, PROMPTS, **options)
    norms, rotations = CARD_BRANCHES[family]
    # The model's Python runs twice: in prefill, and to capture the step.
    assert (len(calls["norm"]), len(calls["rotary"])) == (2 * norms, 2 * rotations)
    # transformers' code would get the kernels from us, and prove nothing.
    assert isinstance(make_backend(model), GaudiBackend)


@pytest.mark.classes("gaudi")
def test_gpt_neox_in_bfloat16_runs_its_own_forward_pass_on_a_card(says_hpu, tiny):
    assert isinstance(make_backend(tiny("gpt_neox").to(torch.bfloat16)), GaudiBackend)


@pytest.mark.parametrize("family", ["bloom", "gemma2", "t5"])
def test_attention_that_the_kernel_cannot_compute_runs_without_it(family, tiny, stock, caplog):
    model = tiny(family)
    assert generate(model, PROMPTS, max_new_tokens=3, **FLASH) == stock.solo(model, PROMPTS, max_new_tokens=3)
    assert model.generation_stats.delegated is None and "`use_flash_attention` has no effect" in caplog.text


@pytest.mark.classes("transformers")
def test_a_kernel_option_is_said_to_have_no_effect_without_our_attention(tiny, stock, caplog):
    model = tiny("mamba")
    assert generate(model, PROMPTS, max_new_tokens=3, **FLASH) == stock.solo(model, PROMPTS, max_new_tokens=3)
    assert "`use_flash_attention` has no effect" in caplog.text
