"""`quantize(model, "fp8")`, against unpatched transformers with its weights and inputs rounded."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from optimum_gen_hpu import Engine, emulator, load_model, quantize
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.quant.weights import inputs_unrounded
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from tests.support import loras, rounding
from tests.support.models import DECODERS
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import greedy, random_traffic

pytestmark = pytest.mark.depends_on("mode", slow=True)

PROMPTS = random_prompts(9, 3, 21)
OPTIONS = {"max_new_tokens": 8, "do_sample": False}
WITH_EXPERTS = ["mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss", "granitemoe"]
IN_CI = ("llama", "gpt2")


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in IN_CI else pytest.mark.slow)
        for family in [*DECODERS, "mamba"]
        if family not in WITH_EXPERTS
    ],
)
def test_tokens_equal_plain_rounding(family, tiny, stock, classes):
    expected = stock.run(rounding.solo, stock.tiny(family), PROMPTS, **OPTIONS)
    model = tiny(family)
    assert quantize(model, "fp8") is model
    assert generate(model, PROMPTS, **OPTIONS) == expected
    assert model.generation_stats.graph_replays > 0
    if classes == "transformers":
        assert [output.token_ids for output in Engine(model).generate(PROMPTS, greedy())] == expected


@pytest.mark.classes("transformers")
def test_the_largest_number_that_a_norm_can_give_is_not_clipped(tiny):
    """Every token has one number alone, under the norm's largest weight, which is written after a call."""
    model = tiny(num_hidden_layers=1)
    embeddings = model.get_input_embeddings().weight.data
    embeddings.copy_(torch.eye(*embeddings.shape)[3] * embeddings[:, :1])
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor(PROMPTS[:1], device=quantize(model, "fp8").device)
    for factor in (1, 16):
        model.model.layers[0].input_layernorm.weight.data *= factor
        torch.testing.assert_close(model.generate(ids, **options).logits[0], model(ids).logits[:, -1])
        assert model._session.verified.backend()._static_scales._scales


@pytest.mark.classes("transformers")
def test_a_norm_with_a_huge_weight_leaves_each_token_its_own_scale(tiny):
    """The number under that weight is always 0, so a static scale would flush all the others."""
    model = tiny(num_hidden_layers=1)
    model.get_input_embeddings().weight.data[:, 0] = 0
    model.model.layers[0].input_layernorm.weight.data[0] = 2**16
    quantize(model, "fp8")
    assert generate(model, PROMPTS, **OPTIONS) == generate(model, PROMPTS, use_cache=False, **OPTIONS)


def test_a_model_that_has_generated_is_captured_again(tiny, stock):
    model = tiny()
    before = generate(model, PROMPTS, **OPTIONS)
    after = generate(quantize(model, "fp8"), PROMPTS, **OPTIONS)
    assert before != after == stock.run(rounding.solo, stock.tiny("llama"), PROMPTS, **OPTIONS)
    assert generate(copy.deepcopy(quantize(model, "fp8")), PROMPTS, **OPTIONS) == after


@pytest.mark.emulator
def test_gaudi_3_uses_its_larger_codes(tiny, stock, monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")
    model = quantize(tiny(), "fp8")
    assert max(weight.cpu().float().max() for weight in model.parameters() if weight.itemsize == 1) > 240
    expected = stock.run(rounding.solo, stock.tiny("llama"), PROMPTS, 448, **OPTIONS)
    assert generate(model, PROMPTS, **OPTIONS) == expected


@pytest.mark.slow_except("mixtral", "deepseek_v3", "gpt_oss")
@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_the_weights_of_experts_are_rounded_too(family, tiny, stock, caplog):
    model = quantize(tiny(family), "fp8")
    experts = [weight for name, weight in model.named_parameters() if "expert" in name or "_linear" in name]
    codes = sum(weight.numel() for weight in experts if weight.itemsize == 1)
    assert codes > 0.85 * sum(weight.numel() for weight in experts)
    expected = stock.run(rounding.solo, stock.tiny(family), PROMPTS, rounds_inputs=False, **OPTIONS)
    with inputs_unrounded():
        assert generate(model, PROMPTS, **OPTIONS) == expected
        assert generate(model, PROMPTS[:1], **OPTIONS) == expected[:1]  # with fewer routes than experts
    assert model.generation_stats.graph_replays > 0 and "slower" not in caplog.text


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", [family for family in WITH_EXPERTS if family != "gpt_oss"])
def test_captured_experts_multiply_in_fp8(family, tiny, runtime):
    """Rounding to three bits of mantissa, twice, moves a result by some hundredths."""
    block = find_moe_layers(quantize(tiny(family), "fp8"))[-1]
    run = block.replacement(use_kernel=True)
    with runtime.launch():
        example = block.example()
        graphs = GraphCache(runtime.device)
        found = tree_leaves(
            graphs.run("experts", lambda: run(*example), [], CapturePolicy(captures=True), PassCounters())
        )[0]
        with inputs_unrounded():
            expected = tree_leaves(block.own_method()(*example))[0]
        assert 0.005 < ((found - expected).std() / expected.std()).item() < 0.1
        uncaptured = tree_leaves(run(*example))[0]
        assert ((uncaptured - found).std() / expected.std()).item() < 0.001


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_rounding_while_loading_gives_the_same_model(family, tiny, stock):
    loaded = load_model(stock.tiny(family), dtype=torch.float32, quantization="fp8")
    found, expected = (
        {name: weight.cpu().float() for name, weight in model.named_parameters()}
        for model in (loaded, quantize(tiny(family), "fp8"))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_encoder_decoder_models(family, tiny):
    model = quantize(tiny(family), "fp8")
    tokens = generate(model, PROMPTS[:1], **OPTIONS)
    assert model.generation_stats.graph_replays > 0
    assert tokens == generate(model, PROMPTS[:1], use_cache=False, **OPTIONS)


def test_a_change_of_dtype_keeps_the_codes(tiny):
    model = quantize(tiny(), "fp8").to(torch.bfloat16)
    layer = model.model.layers[0].mlp.up_proj
    assert [weight.dtype for weight in layer.parameters()] == [torch.float8_e4m3fn, torch.float32]
    assert model.dtype == layer.weight.dtype == torch.bfloat16
    assert generate(model, PROMPTS, **OPTIONS) == generate(
        quantize(tiny(), "fp8").bfloat16(), PROMPTS, **OPTIONS
    )
    assert model.generation_stats.graph_replays > 0


@pytest.mark.classes("transformers")
def test_loras_add_to_the_rounded_weights(tiny, stock, tmp_path):
    import peft

    stock.run(loras.save_loras, stock.tiny("llama"), str(tmp_path), {"wide": loras.VARIED["wide"]})
    engine = Engine(quantize(tiny(), "fp8"))
    engine.load_adapter("wide", tmp_path / "wide")
    tokens = [output.token_ids for output in engine.generate(PROMPTS, greedy(adapter="wide"))]
    assert tokens != [output.token_ids for output in engine.generate(PROMPTS, greedy())]
    tuned = peft.PeftModel.from_pretrained(quantize(tiny(), "fp8"), tmp_path / "wide")
    assert (
        generate(tuned, PROMPTS, use_cache=False, **OPTIONS) == generate(tuned, PROMPTS, **OPTIONS) == tokens
    )
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="quantized weight cannot be changed"):
            tuned.merge_and_unload(safe_merge=safe_merge)


def test_mistakes_are_named(tiny, tmp_path):
    with pytest.raises(ValueError, match="must be one of fp8, but is 'int8'"):
        quantize(tiny(), "int8")
    with pytest.raises(TypeError, match="a transformers model"):
        quantize(torch.nn.Linear(2, 2), "fp8")
    with pytest.raises(ValueError, match="cannot be saved"):
        quantize(tiny(), "fp8").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model = quantize(tiny(), "fp8")
    with pytest.raises(RuntimeError, match="cannot be trained"):
        model(torch.tensor([[5, 6]], device=model.device)).logits.sum().backward()


@pytest.mark.emulator
@pytest.mark.classes("transformers")
def test_nothing_is_compiled_after_warm_up(tiny, strict):
    model = quantize(tiny("qwen3_moe", num_hidden_layers=3), "fp8")
    settings = {"max_batch_size": 2, "max_model_len": 80, "prefill_chunk_size": 32, "block_size": 16}
    engine = Engine(model, kv_cache_dtype="fp8", **settings)
    engine.warmup(progress=False)
    before = emulator.counters()
    served = random_traffic(engine, random.Random(3), ticks=30, stems=(17, 29))
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0)
    assert any(output.cached_tokens for *_, output in served)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.copy_(torch.zeros_like(weight)),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: weight.__imul__(2),
        lambda weight: setattr(weight, "data", weight * 2),
        torch.nn.init.normal_,
    ],
    ids=["copy", "item", "operator", "data", "init"],
)
def test_a_write_to_a_quantized_weight_is_not_lost_silently(write, tiny):
    weight = quantize(tiny(), "fp8").model.layers[0].mlp.up_proj.weight
    with pytest.raises(RuntimeError, match="A quantized weight cannot be changed"):
        write(weight)
