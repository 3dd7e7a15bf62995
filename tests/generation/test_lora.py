"""PEFT's `adapter_names` and `set_adapter` in the step."""

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from tests.support import images, loras
from tests.support.loras import BASE, VARIED
from tests.support.prompts import batch, generate, random_prompts

PROMPTS = random_prompts(5, 21, 9, 14)
FULL = {"max_new_tokens": 6, "eos_token_id": None}
MIXED = ["wide", BASE, "uneven", "small"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def expected(stock, folder):
    return loras.prepare(stock, stock.tiny("llama"), folder, VARIED, PROMPTS, **FULL)


@pytest.fixture
def tuned(stock, device, folder, expected):
    def make(names=VARIED, family="llama", folder=folder):
        return optimum_gen_hpu.enable(loras.with_loras(stock.tiny(family), folder, names).to(device))

    return make


def by_row(expected, names):
    return [expected[name][row] for row, name in enumerate(names)]


def in_the_step(model, prompts=PROMPTS, **options):
    rows = generate(model, prompts, **FULL | options)
    assert model.generation_stats.delegated is None
    return rows


def captures(model):
    return model.generation_stats.graph_captures + model.generation_stats.other_captures


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 2, "prefill_chunk_size": 8}])
def test_each_row_equals_its_adapter_alone(options, tuned, expected, restless_drafts):
    assert in_the_step(tuned(), adapter_names=MIXED, **options) == by_row(expected, MIXED)


@pytest.mark.slow
def test_drafts_of_another_model_are_checked_with_the_rows_adapter(tuned, tiny, expected, restless_drafts):
    assert in_the_step(tuned(), adapter_names=MIXED, assistant_model=tiny()) == by_row(expected, MIXED)


@pytest.mark.emulator
def test_switching_and_loading_capture_nothing(tuned, expected, folder):
    model = tuned(["wide", "small"])
    in_the_step(model, adapter_names=["small"] * 4)
    in_the_step(model)
    before = emulator.counters()
    for names in (["wide", "small", BASE, "wide"], [BASE] * 4):
        assert in_the_step(model, adapter_names=names) == by_row(expected, names)
    model.set_adapter("small")
    assert in_the_step(model) == expected["small"]
    with model.disable_adapter():
        assert in_the_step(model) == expected[BASE]
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0)
    model.load_adapter(str(folder / "uneven"), adapter_name="uneven", torch_device="cpu")
    model.eval()
    assert (in_the_step(model, adapter_names=MIXED), captures(model)) == (by_row(expected, MIXED), 0)


def test_a_lone_adapter_sees_changes_made_between_calls_with_names(tuned, expected):
    model = tuned(["small"])
    assert in_the_step(model) == expected["small"]
    model.base_model.disable_adapter_layers()
    assert in_the_step(model) == expected[BASE]
    model.base_model.enable_adapter_layers()
    names = ["small", BASE] * 2
    assert in_the_step(model, adapter_names=names) == by_row(expected, names)
    assert in_the_step(model) == expected["small"]


def test_training_between_calls_is_seen(tuned, expected):
    model = tuned()
    in_the_step(model, adapter_names=MIXED)
    for name, weight in model.named_parameters():
        if "lora_B.wide" in name:
            weight.data.zero_()
    assert in_the_step(model, adapter_names=MIXED) == by_row(expected, [BASE, *MIXED[1:]])


def test_the_copies_of_a_prompt_share_its_name_or_have_their_own(tuned, expected):
    model = tuned()
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    wide, small = expected["wide"], expected["small"]
    rows = in_the_step(model, PROMPTS[:2], adapter_names=["wide", "small"], **options)
    assert rows == [wide[0], wide[0], small[1], small[1]]
    rows = in_the_step(model, PROMPTS[:2], adapter_names=["wide", "small"] * 2, **options)
    assert rows == [wide[0], small[0], wide[1], small[1]]
    with pytest.raises(ValueError, match="`adapter_names` has 3 names for 4 prompts"):
        in_the_step(model, adapter_names=MIXED[:3])
    assert in_the_step(model) == small


@pytest.mark.parametrize("part", ["lora_A", "lora_B"])
def test_an_adapters_nan_stays_in_its_rows(part, tuned, expected):
    model = tuned()
    for name, weight in model.named_parameters():
        if f"{part}.wide" in name:
            weight.data.fill_(float("nan"))
    rows = in_the_step(model, adapter_names=MIXED, remove_invalid_values=True)
    assert rows[1:] == by_row(expected, MIXED)[1:]
    with pytest.raises(RuntimeError, match="NaN"):
        in_the_step(model, adapter_names=MIXED)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, "modules_to_save"),
        pytest.param({"target_modules": ["v_proj", "lm_head"]}, "the LM head", marks=pytest.mark.slow),
        pytest.param({"target_modules": ["embed_tokens"]}, "not a plain linear", marks=pytest.mark.slow),
        pytest.param({"target_modules": ["v_proj"], "lora_bias": True}, "has a bias", marks=pytest.mark.slow),
    ],
)
def test_what_is_no_plain_lora_is_delegated_with_its_reason(settings, reason, tuned, stock, tmp_path):
    base, configs = stock.tiny("llama"), {"a": settings, "b": settings}
    expected = loras.prepare(stock, base, tmp_path, configs, PROMPTS, **FULL)
    model, names = tuned(configs, folder=tmp_path), ["b", "a", BASE, "a"]
    assert generate(model, PROMPTS, adapter_names=names, **FULL) == by_row(expected, names)
    assert reason in model.generation_stats.delegated
    for name in configs:
        model.set_adapter(name)
        assert in_the_step(model) == expected[name]


@pytest.mark.slow
def test_dora_keeps_pefts_own_layers(tuned, stock, tmp_path):
    configs = {"plain": VARIED["small"], "dora": {**VARIED["small"], "use_dora": True}}
    expected = loras.prepare(stock, stock.tiny("llama"), tmp_path, configs, PROMPTS, **FULL)
    model = tuned(configs, folder=tmp_path)
    for name in [*configs, *configs]:
        model.set_adapter(name)
        assert generate(model, PROMPTS, **FULL) == expected[name]
    with pytest.raises(ValueError, match="DoRA"):
        generate(model, PROMPTS, adapter_names=["dora"] * 4, **FULL)


@pytest.mark.parametrize(
    "family",
    ["t5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "bart", "opt", "falcon"))],
)
def test_other_families(family, tuned, stock, tmp_path):
    configs = {name: {"r": rank, "target_modules": "all-linear"} for name, rank in (("a", 2), ("b", 5))}
    expected = loras.prepare(stock, stock.tiny(family), tmp_path, configs, PROMPTS, **FULL)
    model, names = tuned(configs, family, tmp_path), ["b", "a", BASE, "a"]
    assert in_the_step(model, adapter_names=names) == by_row(expected, names)
    model.set_adapter("b")
    assert in_the_step(model) == expected["b"]


@pytest.mark.slow
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    ("targets", "is_delegated"), [(".*language_model.*v_proj", False), (".*v_proj", True)]
)
def test_images(targets, is_delegated, stock, device, tmp_path):
    base = stock.tiny("llava", **images.CHANGES["llava"])
    stock.run(loras.save_loras, base, tmp_path, {name: {"target_modules": targets} for name in "ab"})
    inputs = images.processed("llava", [5, ("image", 0), 6], [7, ("image", 1), 8])
    calls = [{**inputs, **FULL, "adapter_names": ["b", "a"]}, {**inputs, **FULL}]

    def describe(model, call):
        return model.generate(**call).tolist()

    expected = stock.run(lambda: [describe(loras.with_loras(base, tmp_path, "ab"), call) for call in calls])
    model = optimum_gen_hpu.enable(loras.with_loras(base, tmp_path, "ab").to(device))
    assert describe(model, calls[0]) == expected[0]
    assert ("outside the language model" in str(model.generation_stats.delegated)) == is_delegated
    assert (describe(model, calls[1]), model.generation_stats.delegated) == (expected[1], None)


@pytest.mark.slow
def test_whisper(tuned, stock, device, tmp_path):
    base, names = stock.tiny("whisper"), ["b", BASE, "a"]
    configs = {name: {"lora_alpha": 32, "target_modules": ["q_proj", "v_proj", "fc1"]} for name in "ab"}
    stock.run(loras.save_loras, base, tmp_path, configs)

    def transcribe(model, device="cpu"):
        size = 3, model.config.num_mel_bins, 2 * model.config.max_source_positions
        features = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
        return model.generate(input_features=features, adapter_names=names, max_new_tokens=6).tolist()

    model = tuned(configs, "whisper", tmp_path)
    assert transcribe(model, device) == stock.run(lambda: transcribe(loras.with_loras(base, tmp_path, "ab")))
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize("family", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_beams_take_their_prompts_adapter(family, tuned, stock, tmp_path):
    base, configs = stock.tiny(family), {name: {"target_modules": "all-linear"} for name in "ab"}
    stock.run(loras.save_loras, base, tmp_path, configs)
    options = {**batch(PROMPTS), **FULL, "num_beams": 2, "num_return_sequences": 2}
    options["adapter_names"] = ["b", BASE, "a", "b"]
    expected = stock.run(lambda: loras.with_loras(base, tmp_path, "ab").generate(**options).tolist())
    model = tuned(configs, family, tmp_path)
    assert model.generate(**options).tolist() == expected
    assert model.generation_stats.delegated is None
    with pytest.raises(ValueError, match="has 2 names for 4 prompts"):
        model.generate(**options | {"adapter_names": ["a", "b"]})


def test_a_processor_that_runs_the_model_gets_the_rows_adapters(tuned, stock, folder):
    def guided(model):
        def sharpen(ids, scores):
            return scores + model.get_base_model()(ids[:, -1:]).logits[:, 0]

        options = {**batch(PROMPTS), **FULL, "adapter_names": MIXED, "logits_processor": [sharpen]}
        return model.generate(**options).tolist()

    base, model = stock.tiny("llama"), tuned()
    assert guided(model) == stock.run(lambda: guided(loras.with_loras(base, folder, VARIED)))
    assert model.generation_stats.delegated is None
