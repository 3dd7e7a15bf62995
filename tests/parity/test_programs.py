"""The calls that optimum-habana's example scripts and its trainer make run in the step, and cost no more."""

import copy
import operator

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from tests.support import whisper
from tests.support.models import load
from tests.support.prompts import batch, generate, random_prompts

PROMPTS = random_prompts(7, 4)
FULL = {"max_new_tokens": 12, "eos_token_id": None}
# Its text-generation script states every setting, whether or not a flag has turned it on.
SWITCHES = (
    *("trim_logits", "limit_hpu_graphs", "clear_hpu_graphs_cache", "reuse_cache", "bucket_internal"),
    *("use_flex_attention", "use_flash_attention", "attn_softmax_bf16", "reduce_recompile", "do_sample"),
)
STATED = dict.fromkeys(SWITCHES, False) | {"static_shapes": True, "bucket_size": -1, "top_k": None}
BUCKETS = {"limit_hpu_graphs": True, "bucket_size": 32, "bucket_internal": True}
FLAGS = {
    "plain": ("gpt2", {}),
    "no-cache": ("llama", {"use_cache": False}),
    "clearing": ("llama", {"clear_hpu_graphs_cache": True}),
    "clearing-a-reused-cache": ("llama", {**BUCKETS, "reuse_cache": True, "clear_hpu_graphs_cache": True}),
    "flash": ("llama", {**BUCKETS, "use_flash_attention": True, "trim_logits": True}),
    "flash-that-the-class-lacks": ("gpt2", {"use_flash_attention": True}),
}


def on_a_card(test):
    return pytest.mark.classes("gaudi")(pytest.mark.emulator(pytest.mark.usefixtures("says_hpu")(test)))


def modes():
    return dict.fromkeys(["lazy_mode", "hpu_graphs"], optimum_gen_hpu.init().mode == "lazy")


def on_device(inputs, model):
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def benchmark_call(model, settings):
    config = copy.deepcopy(model.generation_config)
    vars(config).update(STATED, max_new_tokens=12, **settings)
    inputs, times = on_device(batch(PROMPTS), model), []
    rows = model.generate(
        **inputs, generation_config=config, ignore_eos=True, iteration_times=times, **modes()
    )
    assert len(times) == 12
    return rows.tolist()


def trainer_call(model, inputs, **settings):
    """It passes the whole batch, and ignores EOS unless it is told not to."""
    labels = torch.full((len(PROMPTS), 5), -100)
    arguments = {**on_device({**inputs, "labels": labels}, model), "ignore_eos": True, **modes(), **settings}
    return model.generate(**arguments, generation_config=model.generation_config, synced_gpus=False).tolist()


def counted(call, model):
    before = emulator.counters()
    return call(model), emulator.counters() - before


def assert_captured_and_no_worse(call, make, expected):
    """Only the first call verifies the model, so the second is what a program goes on paying."""
    plain, model = make(), optimum_gen_hpu.enable(make())
    assert call(plain) == call(model) == expected
    (_, without), (rows, counts) = counted(call, plain), counted(call, model)
    assert rows == expected and model.generation_stats.delegated is None
    assert (counts.captures, counts.compilations) == (0, 0)
    assert counts.blocking_syncs <= without.blocking_syncs


@on_a_card
@pytest.mark.parametrize("name", FLAGS)
def test_the_generation_script(name, wrapped, stock):
    family, settings = FLAGS[name]
    expected = stock.generate(stock.tiny(family), **batch(PROMPTS), **FULL).tolist()
    assert_captured_and_no_worse(
        lambda model: benchmark_call(model, settings), lambda: wrapped(family), expected
    )


@on_a_card
def test_the_trainer_on_text(wrapped, stock):
    inputs = batch(PROMPTS, side="right")
    expected = stock.generate(stock.tiny("t5"), **inputs, max_length=12, eos_token_id=None).tolist()
    assert_captured_and_no_worse(
        lambda model: trainer_call(model, inputs, max_length=12), lambda: wrapped("t5"), expected
    )


def test_the_trainer_on_speech(tiny, stock):
    model = tiny("whisper")
    inputs = {"input_features": torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(0))}
    options = {"max_length": 12, "language": "en"}

    def transcribe(path=model.name_or_path):
        reference = load(path)
        vars(reference.generation_config).update(whisper.TINY)
        return reference.generate(**inputs, **options).tolist()

    vars(model.generation_config).update(whisper.TINY)
    assert trainer_call(model, inputs, ignore_eos=False, **options) == stock.run(transcribe)
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize("family", ["t5", "llama"])
def test_the_trainers_beams_end_at_eos(family, tiny, stock):
    model, inputs = tiny(family), batch(random_prompts(6, 6))
    options = {"num_beams": 2, "max_new_tokens": 8}
    endless = stock.generate(model, **inputs, **options, eos_token_id=None).tolist()
    options |= {"eos_token_id": list(range(2, 40)), "length_penalty": 0.0}
    expected = stock.generate(model, **inputs, **options).tolist()
    assert trainer_call(model, inputs, **options) == expected != endless
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize("parts", [["model"], ["model.layers.0", "model.layers.1", "model.norm"]])
def test_parts_that_a_script_has_compiled_do_not_keep_it_from_the_step(parts, tiny, stock):
    def never(*_):
        raise AssertionError("the script's own compilation has run")

    model = tiny("llama")
    for path in parts:
        model.set_submodule(path, torch.compile(model.get_submodule(path), backend=never))
    before = list(model.modules())
    for options in ({}, {"use_cache": False, "static_shapes": True}):
        assert generate(model, PROMPTS, **FULL, **options) == stock.solo(model, PROMPTS, **FULL)
        assert model.generation_stats.delegated is None
    assert model.generation_stats.graph_captures == 0
    assert all(map(operator.is_, before, model.modules()))


def test_a_hook_still_sees_the_whole_sequence_without_a_cache(tiny):
    model, widths = tiny("llama"), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    generate(model, PROMPTS, max_new_tokens=3, eos_token_id=None, use_cache=False, static_shapes=True)
    assert widths == [7, 8, 9]


@pytest.mark.depends_on("classes")
def test_buckets_grow_without_bucket_internal(tiny):
    model = tiny("llama")
    generate(model, PROMPTS, **FULL, bucket_size=8, bucket_internal=False)
    assert model.generation_stats.graph_captures == 3  # for 8, 16 and 24 columns


@pytest.mark.parametrize(
    "option", [{"use_flex_attention": True}, {"attn_batch_split": 2}, {"clear_hpu_graphs_cache": True}]
)
def test_an_option_that_does_nothing_here_says_so(option, tiny, stock, caplog):
    model = tiny("llama")
    assert generate(model, PROMPTS, **FULL, **option) == stock.solo(model, PROMPTS, **FULL)
    assert f"`{next(iter(option))}` has no effect" in caplog.text and model.generation_stats.graphs_held
