"""In optimum-habana's own loop, `enable` makes no working script worse.

That loop takes the models that fail verification, and some calls of those that pass. Here all of them fail.
"""

import contextlib
import copy

import peft
import pytest
import torch
import transformers

import optimum_gen_hpu
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models import verified
from tests.support import processors
from tests.support.models import CONFIGS, DECODERS, EOS, GPT2, PAD, load, make_tiny, tokenizer
from tests.support.prompts import batch, random_prompts
from tests.support.scripts import INPUTS, SCRIPTS, script

pytestmark = [pytest.mark.classes("gaudi"), pytest.mark.emulator, pytest.mark.usefixtures("says_hpu")]

CHANGES = {"gpt_neo": {"window_size": 400}}
NOT_IN_TRANSFORMERS = ["arctic", "baichuan", "chatglm", "deci", "minicpm3"]
# These read on the host in their forward pass, or keep a state that a graph cannot take.
NO_GRAPHS = ["arctic", "deci", "minicpm3", "falcon_mamba"]
WORK = [
    *(
        "deepseek_v2",
        "deepseek_v3",
        "falcon_mamba",
        "gemma3",
        "gpt_neo",
        "gpt_oss",
        "gptj",
        "idefics2",
        "mpt",
    ),
    *("persimmon", "qwen2_moe", "qwen3_moe", *NOT_IN_TRANSFORMERS),
]
CORRECTED = "deepseek_v2"  # its tokens become transformers', as a test below shows
# Without us, these raise or give other tokens than transformers on a prompt of text.
BROKEN = [
    *("codegen", "mamba", "xglm", "llava", "llava_next", "llava_onevision", "mllama", "paligemma"),
    *("qwen2_5_vl", "qwen2_vl", "video_llava"),
]


@pytest.fixture(autouse=True)
def _verification_fails(monkeypatch):
    def refuse(*_):
        raise Refusal("it has failed verification")

    monkeypatch.setattr(verified, "make_backend", refuse)


@pytest.fixture
def build(stock, device, runtime):
    def model(family, graphs=True, **changes):
        from habana_frameworks.torch.hpu import wrap_in_hpu_graph

        changes = {**CHANGES.get(family, {}), **changes}
        is_own = family in NOT_IN_TRANSFORMERS
        built = (make_tiny(family, changes) if is_own else load(stock.tiny(family, **changes))).to(device)
        return wrap_in_hpu_graph(built) if graphs and runtime.mode == "lazy" else built

    return model


def assert_no_worse(build, baseline=None, is_corrected=False, **options):
    expected, without = baseline or script(build(), **options)
    rows, counts = script(optimum_gen_hpu.enable(build()), **options)
    width = len(rows[0])
    assert (rows == [row[:width] for row in expected]) != is_corrected
    assert not any(token for row in expected for token in row[width:])  # only padding was cut off
    for name in ("syncs", "blocking_syncs", "compilations", "captures"):
        assert getattr(counts, name) <= getattr(without, name), name
    assert counts.replays == without.replays and without.compilations > 0


def test_every_causal_family_of_optimum_habana_is_here():
    from optimum.habana.transformers.generation import MODELS_OPTIMIZED_WITH_STATIC_SHAPES

    not_causal = {"blip_text_model", "seamless_m4t", "bart", "t5", "whisper"}
    uncaptured = set(MODELS_OPTIMIZED_WITH_STATIC_SHAPES) - set(DECODERS) - not_causal
    assert uncaptured <= {*WORK, *BROKEN}


@pytest.mark.slow_except("deepseek_v3", "gemma3", "gpt_neo", "gpt_oss", "qwen3_moe", "chatglm")
@pytest.mark.parametrize("family", WORK)
def test_a_plain_script_is_no_worse(family, build):
    graphs = family not in NO_GRAPHS
    assert_no_worse(lambda: build(family, graphs), is_corrected=family == CORRECTED, ignore_eos=True)


@pytest.mark.parametrize("name", SCRIPTS)
def test_options_make_a_script_no_worse(name, build):
    assert_no_worse(lambda: build("qwen3_moe"), **SCRIPTS[name])


def test_a_value_that_only_the_step_refuses_is_no_error(build):
    assert_no_worse(lambda: build("qwen3_moe", graphs=False), hpu_graphs=0)


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", WORK)
def test_every_working_script_is_no_worse(family, graphs, build):
    working = 0
    for options in SCRIPTS.values():
        if family == CORRECTED:  # other tokens would end at other steps
            options = options | {"ignore_eos": True}
        try:
            baseline = script(build(family, graphs), **options)
        except Exception:
            continue
        eos = options.get("eos_token_id") or [EOS]
        if any(row[8:15] == [PAD] * 7 and row[7] not in eos for row in baseline[0]):
            continue  # its loop has erased a row
        assert_no_worse(lambda: build(family, graphs), baseline, family == CORRECTED, **options)
        working += 1
    assert working >= 6 or (graphs and family in NO_GRAPHS)


def newest_by_index(ids, scores, token_idx):
    return ids.index_select(1, torch.tensor([token_idx - 1]).to(ids.device))[:, 0] == 200


@pytest.mark.parametrize(
    "criterion",
    [
        newest_by_index,
        lambda ids, scores, **_: ids.new_zeros(len(ids), dtype=torch.bool),
        lambda ids, scores, **_: ids[:, -1] == 200,
        lambda ids, scores, **_: ids[0, -3:].sum() < 0,
    ],
)
def test_a_criterion_that_reads_some_columns_is_no_worse(criterion, build):
    options = {"inputs": batch(random_prompts(7)), "max_new_tokens": 24, "ignore_eos": True}
    judge = lambda ids, scores, token_idx, **_: criterion(ids, scores, token_idx=token_idx)  # noqa: E731
    assert_no_worse(lambda: build("qwen3_moe"), stopping_criteria=[judge], **options)


def test_mamba_without_static_shapes_is_no_worse(build):
    assert_no_worse(lambda: build("mamba", graphs=False), static_shapes=False, ignore_eos=True)


def test_a_subclass_with_its_own_forward_pass_is_no_worse(build):
    assert_no_worse(lambda: subclassed(build("llama", graphs=False)), repetition_penalty=1.1, ignore_eos=True)


def test_prompt_tuning_is_no_worse(build):
    def tuned():
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = build("llama", graphs=False)
        return peft.get_peft_model(model, config).to(model.device).eval()

    assert_no_worse(tuned, static_shapes=False, ignore_eos=True)


@pytest.mark.slow_except("codegen", "mamba", "llava", "mllama", "qwen2_5_vl")
@pytest.mark.parametrize("family", BROKEN)
def test_a_family_that_its_loop_gets_wrong_equals_stock(family, build, stock, caplog):
    model = build(family)
    expected = stock.generate(model, **INPUTS, max_new_tokens=8, eos_token_id=None).tolist()
    with contextlib.suppress(AttributeError, IndexError, TypeError):
        assert script(build(family, graphs=False), ignore_eos=True)[0] != expected
    assert script(optimum_gen_hpu.enable(model), ignore_eos=True)[0] == expected
    assert "optimum-habana's loop mishandles this family" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.3, "pad_token_id": EOS},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
        {"min_new_tokens": 4, "eos_token_id": list(range(2, 60))},
        {"forced_eos_token_id": EOS, "begin_suppress_tokens": list(range(3, 60))},
        {"exponential_decay_length_penalty": (2, 1.5)},
        {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 9.0},
        {"encoder_repetition_penalty": 9.0},
        {"logits_processor": [lambda ids, scores: scores.scatter(1, (ids[:, -1:] + ids.shape[1]) % 96, 9.0)]},
        {"stopping_criteria": [processors.stop_on_multiple_of_five]},
        {"prefix_allowed_tokens_fn": processors.allow_by_row},
    ],
)
def test_options_that_read_the_history_equal_stock_in_its_loop(options, build, stock):
    model, inputs = optimum_gen_hpu.enable(build("qwen3_moe")), batch(random_prompts(5, 5))
    expected = stock.generate(model, **inputs, max_new_tokens=8, **options).tolist()
    rows, counts = script(model, inputs, **options)
    assert rows == expected != stock.generate(model, **inputs, max_new_tokens=8).tolist()
    assert counts.captures == 2


def test_a_processor_may_read_the_ids_in_any_way(build, caplog):
    readings = [
        lambda ids: ids,
        lambda ids: ids[:, -1],
        lambda ids: ids[1, -3:],
        lambda ids: ids[-1:, 2::2],
        lambda ids: ids[:, 99:],
        lambda ids: ids[0, 0],
        lambda ids: ids[0][-1],
        lambda ids: ids[..., -1],
        lambda ids: ids.view(-1),
        lambda ids: ids.gather(1, ids.new_ones(2, 1)),
        lambda ids: torch.as_tensor(ids, dtype=torch.int32),
        copy.copy,
    ]
    seen = []

    def processor(ids, scores):
        seen.append([read(ids).tolist() for read in readings])
        return scores

    model = optimum_gen_hpu.enable(build("qwen3_moe"))
    rows, _ = script(model, logits_processor=[processor], max_new_tokens=3, ignore_eos=True)
    histories = [torch.tensor([row[:length] for row in rows]) for length in (7, 8, 9)]
    assert seen == [[read(ids).tolist() for read in readings] for ids in histories]
    assert "transformers' own loop" not in caplog.text


def test_phrases_are_banned_and_stopped_at_with_no_compilation_per_token(build, stock):
    model, words = optimum_gen_hpu.enable(build("qwen3_moe")), tokenizer(GPT2)
    free = stock.generate(model, **INPUTS, max_new_tokens=24).tolist()
    stop = {"stop_strings": [words.decode(row[26:28]) for row in free], "tokenizer": words}
    for options in ({"bad_words_ids": [free[0][9:12]]}, stop):
        rows, counts = script(optimum_gen_hpu.enable(build("qwen3_moe")), max_new_tokens=24, **options)
        assert rows == stock.generate(model, **INPUTS, max_new_tokens=24, **options).tolist() != free
        assert counts.compilations < script(build("qwen3_moe"), max_new_tokens=24, **options)[1].compilations


@pytest.mark.parametrize("shapes", [{"static_shapes": False}, {"bucket_size": 8}])
def test_a_row_without_eos_is_not_erased(shapes, build, stock):
    model = optimum_gen_hpu.enable(build("qwen3_moe"))
    eos = stock.generate(model, **INPUTS, max_new_tokens=3)[0, -1].item()
    expected = stock.generate(model, **INPUTS, max_new_tokens=8, eos_token_id=eos).tolist()
    assert script(model, eos_token_id=eos, **shapes)[0] == expected
    assert model.generation_stats.finish_reasons == ["stop", "length"]


@pytest.mark.parametrize(
    ("family", "changes", "stays"),
    [
        ("gemma3", {"text_config": {**CONFIGS["gemma3"]["text_config"], **CONFIGS["gemma3_text"]}}, True),
        ("gpt_oss", {"sliding_window": 6}, True),
        ("qwen3_moe", {"sliding_window": 6, "use_sliding_window": True}, False),
        ("gpt_neo", {"window_size": 6}, False),
    ],
)
def test_sliding_windows_equal_stock(family, changes, stays, build, stock):
    model = optimum_gen_hpu.enable(build(family, **changes))
    expected = stock.generate(model, **INPUTS, max_new_tokens=8, eos_token_id=None).tolist()
    wrong, without = script(build(family, **changes), ignore_eos=True)
    rows, counts = script(model, ignore_eos=True)
    assert rows == expected != wrong
    assert not stays or (counts.syncs <= without.syncs and counts.compilations <= without.compilations)


@pytest.mark.parametrize(
    "options", [{"static_shapes": False}, {"use_flash_attention": True, "flash_attention_causal_mask": True}]
)
def test_a_window_is_exact_where_its_mask_cannot_be_narrowed(options, build, stock):
    model = optimum_gen_hpu.enable(build("gpt_oss", graphs=False, sliding_window=6))
    expected = stock.generate(model, **INPUTS, max_new_tokens=8, eos_token_id=None).tolist()
    assert script(model, ignore_eos=True, **options)[0] == expected


def test_a_window_is_exact_in_a_graph_that_a_short_call_captured(build, stock):
    model, inputs = optimum_gen_hpu.enable(build("gpt_oss", sliding_window=6)), batch(random_prompts(3))
    script(model, inputs, max_new_tokens=3, bucket_size=16, ignore_eos=True)
    rows, counts = script(model, inputs, max_new_tokens=12, bucket_size=16, ignore_eos=True)
    assert rows == stock.generate(model, **inputs, max_new_tokens=12, eos_token_id=None).tolist()
    assert counts.captures == 0


@pytest.mark.parametrize(
    ("family", "ids"), [("qwen3_moe", [[1], [1]]), ("gemma3", [[1], [1]]), ("gemma3", None)]
)
def test_embeddings_without_their_ids_equal_stock(family, ids, build, stock):
    model = optimum_gen_hpu.enable(build(family))
    inputs = {"attention_mask": INPUTS["attention_mask"], **({"input_ids": torch.tensor(ids)} if ids else {})}
    inputs["inputs_embeds"] = torch.randn(2, 7, 32, generator=torch.Generator().manual_seed(0))
    assert script(model, inputs)[0] == stock.generate(model, **inputs, max_new_tokens=8).tolist()


def test_llava_with_an_image_equals_stock(build, stock):
    model = optimum_gen_hpu.enable(build("llava", graphs=False, image_token_index=90, image_seq_length=4))
    inputs = batch([[1, 90, 90, 90, 90, 7, 8, 9]])
    inputs["pixel_values"] = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    assert script(model, inputs)[0] == stock.generate(model, **inputs, max_new_tokens=8).tolist()


def test_the_default_length_counts_new_tokens(build, stock):
    model = optimum_gen_hpu.enable(build("qwen3_moe"))
    rows, counts = script(model, max_new_tokens=None, eos_token_id=None)
    assert rows == stock.generate(model, **INPUTS, eos_token_id=None).tolist()
    assert counts.replays > 0


@pytest.mark.parametrize("cache", [lambda: None, transformers.DynamicCache])
def test_a_call_continues_from_a_returned_cache(cache, build, stock):
    model = optimum_gen_hpu.enable(build("qwen3_moe"))
    ids = batch(random_prompts(7))["input_ids"]
    first = model.generate(
        ids.to(model.device), max_new_tokens=3, past_key_values=cache(), return_dict_in_generate=True
    )
    second = model.generate(first.sequences, max_new_tokens=5, past_key_values=first.past_key_values)
    assert second.tolist() == stock.generate(model, input_ids=ids, max_new_tokens=8).tolist()


def test_a_chunk_size_is_said_to_have_no_effect(build, caplog):
    script(optimum_gen_hpu.enable(build("qwen3_moe")), prefill_chunk_size=4, max_new_tokens=2)
    assert "`prefill_chunk_size` has no effect" in caplog.text


def test_a_streamer_gets_the_prompt_and_then_each_token(build):
    streamer = processors.Streamer()
    rows, _ = script(optimum_gen_hpu.enable(build("qwen3_moe")), streamer=streamer, ignore_eos=True)
    assert streamer.chunks == [
        INPUTS["input_ids"].tolist(),
        *map(list, zip(*(r[7:] for r in rows), strict=True)),
    ]
    assert streamer.ended


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"streamer": processors.Streamer()}, {"reuse_cache": True}),
        ({"num_beams": 2}, {}),
        ({"num_beams": 2, "repetition_penalty": 1.3}, {}),
    ],
)
def test_a_call_that_fails_in_its_loop_runs_in_transformers(options, refused, build, stock, caplog):
    model = optimum_gen_hpu.enable(build("gpt_neo"))
    expected = stock.generate(model, **INPUTS, max_new_tokens=8, **options).tolist()
    assert script(model, **options, **refused)[0] == expected
    assert "runs in transformers' own loop" in caplog.text
    if "streamer" in options:
        assert len(options["streamer"].chunks) == 1 + 8


def test_an_error_after_the_first_token_is_not_retried(build):
    streamer = processors.Streamer(fail_at=3)
    with pytest.raises(RuntimeError, match="the reader has gone"):
        script(optimum_gen_hpu.enable(build("qwen3_moe")), streamer=streamer)
    assert len(streamer.chunks) == 3


def test_an_error_in_a_users_processor_is_not_retried(build):
    calls = []

    def processor(ids, scores):
        calls.append(ids.shape[1])
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        script(optimum_gen_hpu.enable(build("qwen3_moe")), logits_processor=[processor])
    assert calls == [7]


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
YARN |= dict.fromkeys(["mscale", "mscale_all_dim"], 0.707)
LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 4, "eos_token_id": None}


@pytest.mark.parametrize(
    ("family", "changes", "stays"),
    [
        ("deepseek_v2", {"norm_topk_prob": True, "rope_scaling": YARN}, True),
        ("deepseek_v3", {"rope_interleave": False}, True),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, False),
        (
            "llama",
            {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 8},
            False,
        ),
        *((family, {}, False) for family in ("gemma", "mistral", "opt")),
    ],
)
def test_a_class_that_miscomputes_equals_stock(family, changes, stays, build, stock):
    model = optimum_gen_hpu.enable(build(family, **changes))
    alone = [stock.generate(model, **batch([prompt]), **LOGITS)["logits"] for prompt in random_prompts(7, 4)]
    output = model.generate(**{name: tensor.to(model.device) for name, tensor in INPUTS.items()}, **LOGITS)
    logits = torch.stack(output.logits).cpu()
    torch.testing.assert_close(logits, torch.cat(list(map(torch.stack, alone)), dim=1), atol=2e-4, rtol=1e-4)
    if stays:
        _, without = script(build(family, **changes), ignore_eos=True)
        _, counts = script(optimum_gen_hpu.enable(build(family, **changes)), ignore_eos=True)
        assert counts.syncs <= without.syncs and counts.compilations <= without.compilations


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_every_family_that_fails_verification_equals_stock(family, build, stock):
    model = optimum_gen_hpu.enable(build(family, graphs=False))
    assert script(model)[0] == stock.generate(model, **INPUTS, max_new_tokens=8).tolist()


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe"])
def test_dense_layers_that_were_not_loaded_are_refused(family, build):
    with pytest.raises(ValueError, match="experts in layer 1, which `mlp_only_layers` makes dense"):
        script(optimum_gen_hpu.enable(build(family, mlp_only_layers=[1])))


def subclassed(model):
    class Own(type(model)):
        forward = type(model).forward

    model.__class__ = Own
    return model


@pytest.mark.parametrize(
    ("family", "change"), [("deepseek_v2", lambda model: model), ("llama", subclassed), ("opt", subclassed)]
)
def test_beams_end_as_in_transformers(family, change, build, stock, caplog):
    model = optimum_gen_hpu.enable(change(build(family)))
    # transformers would penalize the padding, which is no row's own history.
    for inputs, penalty in ((INPUTS, 1.0), (batch(random_prompts(7, 7)), 1.3)):
        options = {"num_beams": 3, "eos_token_id": list(range(2, 12)), "repetition_penalty": penalty}
        expected = stock.generate(model, **inputs, max_new_tokens=8, **options).tolist()
        assert script(model, inputs, **options)[0] == expected
    assert "mishandles beam search" in caplog.text


@pytest.mark.parametrize("family", NOT_IN_TRANSFORMERS)
def test_transformers_loop_runs_the_classes_that_it_lacks(family, build, caplog):
    model = optimum_gen_hpu.enable(build(family, graphs=False))
    options = {"max_new_tokens": 3, "ignore_eos": True}
    assert (
        script(model, **options, past_key_values=transformers.DynamicCache())[0]
        == script(model, **options)[0]
    )
    assert "runs in transformers' own loop" in caplog.text


def test_a_changed_layer_is_kept_in_transformers_loop(build, stock):
    def changed(model):
        mlp = model.model.layers[1].mlp
        name = "pre_mlp_forward" if hasattr(mlp, "pre_mlp_forward") else "forward"
        method = getattr(mlp, name)
        setattr(mlp, name, lambda states: -method(states))
        return model

    options = {"num_beams": 2, "max_new_tokens": 6}
    path = stock.tiny("llama")
    expected = stock.run(lambda: changed(load(path)).generate(**INPUTS, **options).tolist())
    assert script(optimum_gen_hpu.enable(changed(build("llama"))), **options)[0] == expected


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("mistral", {}, "a sliding window"),
        ("llama", {"penalty_alpha": 0.5, "top_k": 3, "min_new_tokens": 2}, "`min_.*` in contrastive search"),
    ],
)
def test_a_call_that_no_loop_gets_right_is_refused(family, options, cause, build):
    with pytest.raises(ValueError, match=f"mishandles {cause}, and only its class has this model's code"):
        script(optimum_gen_hpu.enable(subclassed(build(family))), **options)
