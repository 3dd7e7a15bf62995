"""A LoRA for each request."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_gen_hpu import Engine, SamplingParams, emulator
from tests.support import loras
from tests.support.loras import BASE, VARIED
from tests.support.prompts import random_prompts
from tests.support.traffic import drain, greedy, step_outputs

pytestmark = pytest.mark.classes("transformers")

PROMPTS = random_prompts(5, 21, 40)
NEW = 8
FULL = {"max_new_tokens": NEW, "eos_token_id": None}
SMALL = {"max_batch_size": 2, "max_model_len": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def expected(stock, folder):
    return loras.prepare(stock, stock.tiny("llama"), folder, VARIED, PROMPTS, **FULL)


def using(name, **settings):
    return greedy(NEW, ignore_eos=True, adapter=None if name == BASE else name, **settings)


def assert_each_equals_peft_alone(engine, expected, names=None):
    cases = [(name, row) for row in range(len(PROMPTS)) for name in names or expected]
    outputs = engine.generate([PROMPTS[row] for _, row in cases], [using(name) for name, _ in cases])
    assert [output.token_ids for output in outputs] == [expected[name][row] for name, row in cases]


def loaded(engine, folder, names=VARIED):
    for name in names:
        engine.load_adapter(name, folder / name)
    return engine


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_lookup_num_tokens": 2, "prefill_chunk_size": 16, "lora_capacity": 512},
        pytest.param({"block_size": 8, "kv_cache_bytes": 2**14, "lora_capacity": 2}, marks=pytest.mark.slow),
    ],
    ids=["defaults", "drafts, chunks and gathered lines", "preemption and growth"],
)
def test_rows_with_different_adapters_share_a_batch(options, tiny, folder, expected, strict, restless_drafts):
    assert_each_equals_peft_alone(loaded(Engine(tiny(), **options), folder), expected)


@pytest.mark.emulator
@pytest.mark.parametrize(
    "capacity", [None, pytest.param(20, marks=pytest.mark.slow), pytest.param(512, marks=pytest.mark.slow)]
)
def test_a_warm_engine_loads_switches_and_unloads_without_compiling(capacity, tiny, folder, expected):
    engine = Engine(tiny(), max_batch_size=1, max_model_len=64, lora_capacity=capacity)
    engine.warmup(progress=False)
    if capacity is None:
        running = engine.add_request(PROMPTS[2], using(BASE))
        engine.step()
        engine.step()
        engine.load_adapter("first", folder / "small")  # makes the room, and warms it up around the request
        assert drain(engine)[running].token_ids == expected[BASE][2]
    before = emulator.counters()
    for name in VARIED:  # more in all than the smaller room holds at once
        engine.load_adapter(name, folder / name)
        assert_each_equals_peft_alone(engine, expected, [name, BASE])
        engine.unload_adapter(name)
    used = emulator.counters() - before
    assert (used.captures, used.compilations) == (0, 0)


@pytest.mark.emulator
def test_requests_without_an_adapter_pay_nothing(tiny, folder, expected):
    def work_of(engine):
        engine.generate(PROMPTS[:1], using(BASE))
        with emulator.measure() as work:
            engine.generate(PROMPTS[:1], using(BASE))
        return work.matrix_flops, work.bytes_moved

    assert work_of(loaded(Engine(tiny(), **SMALL), folder)) == work_of(Engine(tiny(), **SMALL))


def test_a_prefix_serves_only_the_loading_that_computed_it(tiny, folder, expected):
    engine = loaded(Engine(tiny(), **SMALL, block_size=8, kv_cache_bytes=2**17), folder, ["small", "wide"])

    def cached_tokens(name, weights=None):
        (output,) = engine.generate([PROMPTS[2]], using(name))
        assert output.token_ids == expected[weights or name][2]
        return output.cached_tokens

    assert [cached_tokens(name) for name in ["small", BASE, "wide"] * 2] == [0, 0, 0, 39, 39, 39]
    engine.unload_adapter("small")
    engine.load_adapter("small", folder / "uneven")
    assert cached_tokens("small", weights="uneven") == 0


def test_unloading_loses_no_request(tiny, folder, expected):
    engine = loaded(Engine(tiny(), **SMALL, lora_capacity=20), folder, ["wide"])
    queued = [engine.add_request(prompt, using("wide")) for prompt in PROMPTS]
    unstarted = engine.stream(PROMPTS[0], using("wide"))
    engine.step()
    engine.step()
    engine.unload_adapter("wide")
    with pytest.raises(ValueError, match="'wide' is not loaded"):
        engine.add_request(PROMPTS[0], using("wide"))
    engine.load_adapter("wide", folder / "uneven")  # the room is still taken, so it grows
    newer = engine.add_request(PROMPTS[1], using("wide"))
    outputs = drain(engine)
    assert [outputs[name].token_ids for name in queued] == expected["wide"]
    assert outputs[newer].token_ids == expected["uneven"][1]
    engine.load_adapter("small", folder / "small")  # takes the lines that the stream's adapter had
    assert [token for delta in unstarted for token in delta.token_ids] == expected["wide"][0]


def test_adapters_outlast_a_change_of_the_model(tiny, folder, expected):
    model = tiny()
    engine = loaded(Engine(model, **SMALL), folder, ["small"])
    model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.clone())
    assert_each_equals_peft_alone(engine, expected, ["small"])


def edited(folder, target, settings=None, change=None):
    shutil.copytree(folder / "small", target)
    config = target / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | (settings or {})))
    if change is not None:
        file = target / "adapter_model.safetensors"
        save_file(change(load_file(file)), file)
    return target


def scaled(factor):
    return lambda weights: {key: weight * factor for key, weight in weights.items()}


def moved_to(path):
    old = "model.layers.0.self_attn.q_proj"
    return lambda weights: {key.replace(old, path): weight for key, weight in weights.items()}


def test_an_adapter_that_overflows_fails_alone(tiny, folder, expected, tmp_path):
    engine = loaded(Engine(tiny(), **SMALL), folder, ["wide"])
    engine.load_adapter("huge", edited(folder, tmp_path / "huge", change=scaled(1e38)))
    bad, good = engine.generate(PROMPTS[:1] * 2, [using("huge"), using("wide")])
    assert (bad.finish_reason, good.token_ids) == ("error", expected["wide"][0])


def test_what_cannot_be_loaded_is_refused_by_name(tiny, folder, expected, tmp_path):
    engine = loaded(Engine(tiny(), **SMALL), folder, ["small"])
    cases = [
        ("`use_dora`", {"use_dora": True}, None),
        ("`modules_to_save`", {"modules_to_save": ["lm_head"]}, None),
        ("`alora_invocation_tokens`", {"alora_invocation_tokens": [5]}, None),
        ("init_lora_weights='pissa'", {"init_lora_weights": "pissa"}, None),
        ("`peft_type` is IA3", {"peft_type": "IA3"}, None),
        ("not of the rank 3", {"r": 3}, None),
        ("`lora_alpha` must be", {"lora_alpha": "8"}, None),
        ("`rank_pattern`", {"rank_pattern": {"(": 2}}, None),
        ("`lm_head`, which is the LM head", None, moved_to("lm_head")),
        ("which this model does not have", None, moved_to("model.layers.9.self_attn.q_proj")),
        ("made for another model", None, moved_to("model.layers.0.mlp.down_proj")),
        ("NaN or infinite", None, scaled(float("nan"))),
        ("only one of the two", None, lambda weights: dict(list(weights.items())[1:])),
        ("lora_embedding_A", None, lambda _: {"model.embed_tokens.lora_embedding_A": torch.ones(2, 2)}),
    ]
    for number, (cause, settings, change) in enumerate(cases):
        with pytest.raises(ValueError, match=f"Cannot load the adapter 'new' from .*{cause}"):
            engine.load_adapter("new", edited(folder, tmp_path / str(number), settings, change))
    (tmp_path / "0/adapter_config.json").write_text("{")
    (tmp_path / "5/adapter_model.safetensors").write_text("cut short")
    for path, cause in [
        ("0", "json cannot be read"),
        ("5", "safetensors cannot be"),
        ("no", "no such folder"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.load_adapter("new", tmp_path / path)
    with pytest.raises(ValueError, match="loaded already"):
        engine.load_adapter("small", folder / "wide")
    with pytest.raises(ValueError, match=r"'new' is not loaded\. The engine has 'small'"):
        engine.unload_adapter("new")
    with pytest.raises(ValueError, match="`adapter` must be"):
        SamplingParams(adapter=1)
    with pytest.raises(MemoryError, match="Room for LoRAs"):
        Engine(tiny(hidden_size=512, intermediate_size=8192), lora_capacity=2**20)
    assert_each_equals_peft_alone(engine, expected, ["small"])


def test_a_model_with_pefts_layers_takes_no_more(stock, device, folder, expected):
    engine = Engine(loras.with_loras(stock.tiny("llama"), folder, ["small"]).to(device), **SMALL)
    with pytest.raises(ValueError, match="Give the engine the base model"):
        engine.load_adapter("wide", folder / "wide")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear"),  # Conv1D
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((family, "all-linear") for family in ("opt", "falcon", "bloom", "phi3", "gemma2")),
                ("qwen2_moe", r".*(q_proj|shared_expert_gate)"),
                ("deepseek_v3", ["kv_a_proj_with_mqa", "o_proj"]),
                ("mamba", ["in_proj", "x_proj"]),
                ("llava", r".*language_model.*(q|v)_proj"),
            ]
        ),
    ],
)
def test_other_families(family, targets, tiny, stock, tmp_path):
    configs = {name: {"r": rank, "target_modules": targets} for name, rank in (("a", 2), ("b", 5))}
    expected = loras.prepare(stock, stock.tiny(family), tmp_path, configs, PROMPTS, **FULL)
    engine = Engine(tiny(family), max_batch_size=4, max_model_len=64)
    assert_each_equals_peft_alone(loaded(engine, tmp_path, configs), expected)


@pytest.mark.slow
def test_a_weight_that_the_step_reads_directly_is_refused(tiny, stock, tmp_path):
    stock.run(loras.save_loras, stock.tiny("deepseek_v3"), tmp_path, {"a": {"target_modules": ["kv_b_proj"]}})
    with pytest.raises(ValueError, match="kv_b_proj`, which is folded into the attention"):
        loaded(Engine(tiny("deepseek_v3"), **SMALL), tmp_path, ["a"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_with_loading_and_unloading(seed, tiny, folder, expected):
    rng = random.Random(seed)
    engine = Engine(tiny(), max_batch_size=4, block_size=8, kv_cache_bytes=2**15, lora_capacity=8)
    holds, wanted, outputs = {BASE: BASE}, {}, {}
    for _ in range(150):
        name = rng.choice(["x", "y", BASE])
        if name != BASE and rng.random() < 0.2:
            if holds.pop(name, None) is not None:
                engine.unload_adapter(name)
            holds[name] = rng.choice(list(VARIED))
            engine.load_adapter(name, folder / holds[name])
        if name in holds and rng.random() < 0.5:
            row = rng.randrange(len(PROMPTS))
            wanted[engine.add_request(PROMPTS[row], using(name))] = expected[holds[name]][row]
        outputs.update(step_outputs(engine))
    assert {name: output.token_ids for name, output in (outputs | drain(engine)).items()} == wanted
