"""Whole runs of `optimum-gen-hpu run`, in this process."""

import io
import json
import logging
import os
import re
import runpy
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import peft
import pytest
import torch
import transformers

from optimum_gen_hpu.cli.main import main
from tests.support.adapters import greedy_text, with_added_tokens
from tests.support.launching import launch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = Path(__file__).parents[2] / "scripts" / "run_generation.py"
WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", "a", *(f"w{number}" for number in range(58))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
PROMPT_TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
only_transformers_4 = pytest.mark.skipif(
    not transformers.__version__.startswith("4."), reason="transformers 5 does not include this search"
)


def save_with_tokenizer(model, folder, chat_template=None):
    """One token per word, so that a test can read the ids off the text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tiny_llama(classes, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.3,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # A checkpoint that asks for sampling: the script must stay greedy without --do_sample.
    model.generation_config.do_sample = True
    return save_with_tokenizer(model, tmp_path_factory.mktemp("llama"), TEMPLATE)


@pytest.fixture(scope="module")
def tiny_t5(classes, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=len(WORDS),
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return save_with_tokenizer(
        transformers.AutoModelForSeq2SeqLM.from_config(config), tmp_path_factory.mktemp("t5")
    )


@pytest.fixture
def base_flags(request, classes, tiny_llama):
    device = request.config.getoption("--device")
    return [
        *("--model_name_or_path", str(tiny_llama), "--device", device, "--model_classes", classes),
        *("--prompt", "w1 w2 w3", "--max_new_tokens", "8", "--warmup", "0", "--n_iterations", "1"),
    ]


@pytest.fixture
def run(command, base_flags, tmp_path):
    """Run to success. Later flags override the base ones. Adds `results` and `texts` to the outcome."""

    def run(*flags):
        outcome = command("run", *base_flags, "--output_dir", tmp_path / "out", *flags)
        assert outcome.status == 0, outcome.err
        outcome.results = json.loads((tmp_path / "out" / "results.json").read_text(encoding="utf-8"))
        outcome.texts = [text for [text] in outcome.results["output"]]
        return outcome

    return run


def new_words(outcome):
    return outcome.texts[0].split()[3:]


def test_an_optimum_habana_command_line_prints_its_labels(run):
    outcome = run(
        *("--use_hpu_graph", "--use_kv_cache", "--limit_hpu_graph", "--trim_logits", "--reduce_recompile"),
        *(
            "--batch_size",
            3,
            "--prompt",
            "w1 w2",
            "w3",
            "--warmup",
            2,
            "--n_iterations",
            2,
            "--show_graphs_count",
        ),
    )
    stats = [
        ("Throughput (including tokenization)", r"\d+\.\d+ tokens/second"),
        ("Average first token latency", r"\d+\.\d+ ms"),
        ("Average rest token latency", r"\d+\.\d+ ms"),
        ("Average end to end latency", r"\d+\.\d+ ms"),
        ("Number of HPU graphs", r"[1-9]\d*"),
        ("Memory allocated", r"\d+\.\d\d GB"),
        ("Max memory allocated", r"\d+\.\d\d GB"),
        ("Total memory available", r"\d+\.\d\d GB"),
        ("Graph compilation duration", r"\d+\.\d+ seconds"),
    ]
    block = "\n".join(f"{re.escape(label.ljust(35))} = {value}" for label, value in stats)
    assert re.search(f"\nStats:\n-+\nInput tokens\n{block}\n", outcome.out)
    assert outcome.out.startswith("Warming up iteration 1/2\nWarming up iteration 2/2\n\nInput/outputs:\n")
    assert f"input 2: ('w3',)\noutput 2.1: ({outcome.texts[1]!r},)\n" in outcome.out
    assert len(re.findall(r"Time to first token = \d+\.\d+ms", outcome.err)) == 4
    assert outcome.results["input"] == [["w1 w2"], ["w3"], ["w1 w2"]]
    assert outcome.texts[0] == outcome.texts[2]


def test_the_report_counts_tokens_captures_and_syncs(run):
    outcome = run("--batch_size", 2, "--warmup", 1, "--n_iterations", 2)
    results = outcome.results
    assert results["generated_tokens"] == 2 * 2 * 8
    assert results["generated_throughput"] == pytest.approx(results["throughput"])
    assert results["warmup_graph_captures"] > 0 == results["graph_captures"]
    assert 0 < results["blocking_syncs"] <= 2 * 3
    milliseconds = re.search(r"Average end to end latency += (\S+) ms", outcome.out)[1]
    assert float(milliseconds) == pytest.approx(results["avg_e2e_latency"] * 1000, abs=0.001)


def test_lookup_and_the_latency_breakdown_change_no_text(run):
    plain, drafted, timed = run(), run("--lookup_tokens", 3), run("--enable_latency_breakdown")
    assert plain.results["output"] == drafted.results["output"] == timed.results["output"]
    assert len(timed.results["latency_breakdown"]["sampleTime"]) == 8 and "Average sampleTime" in timed.out


@pytest.mark.emulator
def test_an_emulated_run_says_so(run):
    outcome = run()
    assert outcome.results["emulated"] is True
    assert re.search(r"^Emulated += yes", outcome.out, re.MULTILINE)


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize(
    "flags",
    [
        "--no-use_hpu_graphs",
        "--no-limit_hpu_graphs --no-trim_logits",
        "--no-sample_in_graph",
        "--no-use_kv_cache",
        "--no-reuse_cache --no-bucket_internal --clear_hpu_graphs_cache",
        "--bucket_size 4 --max_input_tokens 10",
        pytest.param(
            "--use_flash_attention --flash_attention_recompute --flash_attention_causal_mask",
            marks=pytest.mark.classes("gaudi"),
        ),
        "--do_sample --top_k 1",
        "--do_sample --top_p 0.001",
        "--do_sample --min_p 1",
        "--do_sample --temperature 0.001",
    ],
)
def test_flags_that_must_give_the_greedy_text(run, flags):
    assert run(*flags.split()).texts == run().texts


def test_graphs_can_be_turned_off(run):
    assert run("--no-use_hpu_graphs").results["graph_replays"] == 0 < run().results["graph_replays"]


def test_the_seed_decides_a_sampled_run(run):
    flags = ("--do_sample", "--temperature", 3, "--num_return_sequences", 2)
    first = run(*flags, "--seed", 1)
    assert first.texts == run(*flags, "--seed", 1).texts != run(*flags, "--seed", 2).texts
    assert f"output 1.2: ({first.texts[1]!r},)" in first.out


def test_unused_flags_and_prompts_draw_a_warning(run):
    err = run("--temperature", 0.5, "--prompt", "w1 w2 w3", "w4", "--max_input_tokens", 2).err
    assert "Unused without --do_sample: --temperature" in err
    assert "first 1 of 2 prompts" in err
    assert "cut to their first 2" in err


def test_the_chat_template_is_per_prompt(run):
    texts = run("--use_chat_template", "--prompt", "w1 w2", "w3", "--batch_size", 2).texts
    assert texts[0].startswith("user w1 w2 assistant ")
    assert texts[1].startswith("user w3 assistant ")


@pytest.mark.parametrize(
    ("flags", "count"),
    [("", 8), ("--no_repeat_ngram_size 1", 1), ("--suppress_tokens 16", 0), ("--bad_words w10", 0)],
)
def test_token_controls_hold_back_a_favoured_word(run, flags, count):
    assert new_words(run("--logit_bias", "16=30", *flags.split())).count("w10") == count


def test_only_the_captured_step_limits_an_ngrams_size(run, command, base_flags):
    longest = ("--no_repeat_ngram_size", 1025)
    assert run(*longest, "--num_beams", 2).texts == run("--num_beams", 2).texts
    refused = command("run", *base_flags, *longest)
    assert refused.status != 0 and "`no_repeat_ngram_size` must be an integer from 0 to 1024" in refused.err


@pytest.mark.parametrize(
    "flags", [("--repetition_penalty", 50), ("--presence_penalty", 2), ("--frequency_penalty", 2)]
)
def test_penalties_change_a_repetitive_text(run, flags):
    longer = ("--max_new_tokens", 40)
    assert len(set(new_words(run(*longer, *flags)))) > len(set(new_words(run(*longer))))


def test_eos_is_ignored_until_asked_for(run):
    eos_first = ("--logit_bias", "1=50")
    assert run(*eos_first).results["new_tokens"] == [8]
    assert run(*eos_first, "--no-ignore_eos").results["new_tokens"] == [1]
    assert run(*eos_first, "--no-ignore_eos", "--min_new_tokens", 3).results["new_tokens"] == [4]


def test_streamed_text_is_the_reported_text(run):
    outcome = run("--stream")
    assert outcome.out.partition("Input/outputs:")[0].split() == new_words(outcome)


@pytest.mark.parametrize("takes_beams", [True, False])
def test_beam_search_is_counted_and_timed(takes_beams, run, monkeypatch):
    if not takes_beams:
        monkeypatch.setattr(
            "optimum_gen_hpu.models.backends.stock.StockBackend.why_no_beams", lambda *_: "it says so"
        )
    results = run("--num_beams", 3, "--num_return_sequences", 2, "--suppress_tokens", 0, 1).results
    assert bool(results["delegated"]) != takes_beams
    assert results["new_tokens"] == [8, 8]
    assert 0 < results["avg_first_token_latency"] < results["avg_e2e_latency"]


@pytest.mark.depends_on("classes")
@only_transformers_4
def test_forced_words_appear(run):
    assert "w50" in new_words(run("--num_beams", 3, "--force_words", "w50"))


@pytest.mark.depends_on("classes")
@only_transformers_4
def test_contrastive_search_departs_from_greedy(run):
    assert run("--penalty_alpha", 0.95, "--top_k", 8).texts != run().texts


def test_an_encoder_decoder_model_runs(run, tiny_t5):
    assert run("--model_name_or_path", tiny_t5, "--logit_bias", "16=90").texts == [" ".join(["w10"] * 8)]


def test_embeddings_give_the_text_of_the_ids(run, tiny_llama, tiny_t5):
    for model in (tiny_llama, tiny_t5):
        flags = ("--model_name_or_path", model, "--batch_size", 2, "--prompt", "w1 w2 w3", "w4")
        outcome = run(*flags, "--input_embeds")
        assert outcome.texts == run(*flags).texts
        assert "\nInput embeds\n" in outcome.out


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64),
        pytest.param(PROMPT_TUNING, marks=pytest.mark.classes("transformers")),
    ],
    ids=["lora", "prompt_tuning"],
)
def test_an_adapter_gives_the_text_of_its_own_forward_pass(run, tiny_llama, tmp_path, config):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    outcome = run("--peft_model", tmp_path / "adapter", "--suppress_tokens", 0, 1)
    ids = torch.tensor([[WORDS.index(word) for word in outcome.texts[0].split()]])
    logits = tuned(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    assert (logits[0, -9:-1, 2:].argmax(-1) + 2).tolist() == ids[0, 3:].tolist()
    assert outcome.texts != run("--suppress_tokens", 0, 1).texts
    assert outcome.results["avg_rest_token_latency"] > 0


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"trainable_token_indices": [len(WORDS), len(WORDS) + 1]},
    ],
    ids=["resized", "saved", "lora_on_both", "lora_on_head", "trainable_tokens"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_with_added_tokens_gives_the_text_of_pefts_loader(
    run, stock, tiny_llama, tmp_path, options, tied
):
    base = tmp_path / "base"
    adapter = tmp_path / "adapter"
    prompt = "w1 <tool> w2 </tool>"

    def train_and_generate():
        model, tokenizer = with_added_tokens(tiny_llama, base, adapter, tie_word_embeddings=tied)
        tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.data.normal_(std=0.3)
        tuned.save_pretrained(adapter, save_embedding_layers=True)
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
        return greedy_text(loaded, tokenizer, prompt)

    expected = stock.run(train_and_generate)
    flags = ("--model_name_or_path", base, "--peft_model", adapter, "--suppress_tokens", 0, 1)
    assert run(*flags, "--prompt", prompt).texts == [expected]
    assert expected.startswith(prompt)


@pytest.mark.parametrize("rows", [len(WORDS) + 2, len(WORDS) + 16], ids=["shrunk", "rounded_up"])
@pytest.mark.parametrize("target", ["q_proj", "embed_tokens"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_have_resized_a_base_with_spare_rows(run, stock, tiny_llama, tmp_path, rows, target):
    base = tmp_path / "base"
    adapter = tmp_path / "adapter"
    prompt = "w1 <tool> w2 </tool>"

    def train_and_generate():
        model, tokenizer = with_added_tokens(tiny_llama, base, adapter, rows, vocab_size=len(WORDS) + 8)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False)
        tuned = peft.get_peft_model(model, lora)
        tuned.save_pretrained(adapter, save_embedding_layers=True)
        return greedy_text(tuned, tokenizer, prompt)

    expected = stock.run(train_and_generate)
    flags = ("--model_name_or_path", base, "--peft_model", adapter, "--suppress_tokens", 0, 1)
    assert run(*flags, "--prompt", prompt).texts == [expected]


@pytest.mark.classes("gaudi")
def test_prompt_tuning_is_refused_on_gaudi_classes(command, base_flags, tiny_llama, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    peft.get_peft_model(base, PROMPT_TUNING).save_pretrained(tmp_path)
    outcome = command("run", *base_flags, "--peft_model", tmp_path)
    assert outcome.status == 2
    assert "needs --model_classes transformers" in outcome.err


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("flags", ["--assistant_model {model}", "--lookup_tokens 2", "--input_embeds"])
def test_prompt_tuning_refuses_drafts_and_embeddings(command, base_flags, tiny_llama, tmp_path, flags):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    peft.get_peft_model(base, PROMPT_TUNING).save_pretrained(tmp_path)
    words = [word.format(model=tiny_llama) for word in flags.split()]
    outcome = command("run", *base_flags, "--peft_model", tmp_path, *words)
    assert outcome.status == 2
    assert f"does not work with {words[0]}" in outcome.err


def test_an_assistant_leaves_the_greedy_text(run, tiny_llama):
    outcome = run("--assistant_model", tiny_llama, "--stream")
    assert outcome.texts == run().texts
    assert outcome.out.partition("Input/outputs:")[0].split() == new_words(outcome)
    assert not outcome.results["delegated"]
    assert 0 < outcome.results["avg_first_token_latency"] < outcome.results["avg_e2e_latency"]
    assert run("--assistant_model", tiny_llama, "--batch_size", 2).texts == run("--batch_size", 2).texts


def test_prompt_lengths_cycle_and_are_all_warmed_up(run):
    flags = ("--simulate_dyn_prompt", 2, 40, "--batch_size", 2, "--prompt", "w1 w2 w3", "w4")
    outcome = run(*flags, "--warmup", 1, "--n_iterations", 4, "--no-limit_hpu_graphs")
    assert re.findall(r"Generating for shape, (\d+)", outcome.out) == ["2", "40", "2", "40"]
    assert [text.split()[:40] for text in outcome.texts] == [["w1", "w2"] + ["w3"] * 38, ["w4"] * 40]
    assert outcome.results["graph_captures"] == 0


def test_lengths_that_are_never_timed_draw_a_warning(run):
    assert "first 1 of 2 lengths" in run("--simulate_dyn_prompt", 2, 4).err


@pytest.mark.parametrize("flags", [("--max_new_tokens", 2), ("--profile_whole_sequences",)])
def test_the_trace_holds_the_steps_asked_for(run, tmp_path, flags):
    run("--profiling_warmup_steps", 1, "--profiling_steps", 2, "--n_iterations", 3, *flags)
    [trace] = (tmp_path / "out" / "hpu_profile" / "generate").iterdir()
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#1", "ProfilerStep#2"}


def test_a_dataset_runs_in_batches_and_counts_a_short_one_as_short(run, tmp_path):
    prompts = ["w1 w2", "w3", "w4 w5 w6"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    texts = run("--batch_size", 3, "--prompt", *prompts).texts
    outcome = run("--prompt", "--batch_size", 2, "--dataset_name", tmp_path / "prompts.txt")
    assert outcome.texts == texts
    assert f"Batch n°2\nInput: {prompts[2:]}\nOutput: {texts[2:]}\n" in outcome.out
    assert re.search(r"tokens/second\nTotal runtime for dataset: \d+\.\d+\n", outcome.out)
    assert outcome.results["generated_tokens"] == 3 * 8
    assert outcome.results["throughput"] == pytest.approx(outcome.results["generated_throughput"])


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("ascii", "n°1\nInput: ['w1 é上']".encode()), ("latin-1", b"n\xb01\nInput: ['w1 \xe9\\u4e0a']")],
)
def test_any_locale_takes_the_output(base_flags, tmp_path, monkeypatch, encoding, shown):
    (tmp_path / "prompts.txt").write_text("w1 é上", encoding="utf-8")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["run", *base_flags, "--prompt", "--dataset_name", str(tmp_path / "prompts.txt")]) == 0
    assert shown in sys.stdout.buffer.getvalue()


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.classes("gaudi")
def test_a_process_under_an_ascii_locale_imports_the_model_classes_and_runs(base_flags, tmp_path):
    (tmp_path / "é.txt").write_text("w1 é上", encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    words = [sys.executable, SCRIPT, *base_flags, "--prompt", "--dataset_name", tmp_path / "é.txt"]
    done = subprocess.run(words, env=os.environ | locale, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "n°1\nInput: ['w1 é上']".encode() in done.stdout


def test_a_long_prompt_in_a_dataset_is_refused_before_the_first_call(command, run, base_flags, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join("w1 " * words for words in (2, 120, 121)))
    flags = ("--prompt", "--dataset_name", tmp_path / "prompts.txt")
    outcome = command("run", *base_flags, *flags)
    assert (outcome.status, outcome.out) == (2, "")
    assert "prompt 3 has 121 tokens" in outcome.err
    assert len(run(*flags, "--max_input_tokens", 120).texts) == 3
    assert len(run(*flags, "--dataset_max_samples", 2).texts) == 2


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(
    ("flags", "tied"),
    [pytest.param("--torch_compile", False, marks=pytest.mark.slow), ("--do_sample --temperature 2", True)],
)
def test_two_processes_give_the_text_of_one(run, base_flags, tiny_llama, tmp_path, flags, tied):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(tiny_llama, tie_word_embeddings=tied)
    model = save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), tmp_path / "model")
    shared = ("--model_name_or_path", model, "--batch_size", 2, "--prompt", "w1 w2 w3", "w4", *flags.split())
    done = launch(
        2, SCRIPT, *base_flags, *shared, "--parallel_strategy", "tp", "--output_dir", tmp_path / "tp"
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "tp" / "results.json").read_text())
    assert results["output"] == run(*(word for word in shared if word != "--torch_compile")).results["output"]
    assert results["graph_replays"] > 0
    assert done.stdout.count("Stats:") == done.stderr.count("Time to first token") == 1


def test_the_token_is_never_shown(run):
    outcome = run("--token", "s3cret")
    assert "s3cret" not in outcome.out + outcome.err + json.dumps(outcome.results)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max_new_tokens 500", "128"),
        ("--logit_bias 9999=1", "logit_bias"),
        ("--use_chat_template --max_input_tokens 4", "--max_input_tokens 4 is too small"),
        ("--model_name_or_path {t5} --use_chat_template", "no chat template"),
        ("--model_name_or_path {empty}", "cannot load"),
        ("--peft_model {empty}", "cannot load"),
        ("--assistant_model {empty}", "cannot load"),
        ("--assistant_model {t5}", "must both be decoder-only"),
    ],
)
def test_a_mistake_found_after_loading_is_one_line(command, base_flags, tiny_t5, tmp_path, flags, cause):
    words = [word.format(t5=tiny_t5, empty=tmp_path) for word in flags.split()]
    outcome = command("run", *base_flags, *words)
    assert outcome.status != 0
    assert cause in outcome.err.splitlines()[-1]
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.float32), (["--bf16"], torch.bfloat16)])
def test_other_scripts_can_import_the_set_up(base_flags, monkeypatch, flags, dtype):
    script = runpy.run_path(str(SCRIPT))
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *base_flags, "--logit_bias", "16=50", *flags])
    args = script["setup_parser"](ArgumentParser())
    model, assistant, tokenizer, config = script["initialize_model"](args, logging.getLogger(__name__))
    inputs = tokenizer(["w1 w2"], return_tensors="pt", return_token_type_ids=False)
    assert model.generate(**inputs, generation_config=config)[0, 2:].tolist() == [16] * 8
    assert (assistant, model.dtype) == (None, dtype)


@pytest.mark.slow
def test_padding_leaves_no_filler_and_the_same_continuation(run):
    flags = (
        "--model_name_or_path",
        SMOL,
        "--use_chat_template",
        "--prompt",
        "What is the capital of France?",
    )
    [padded] = run(*flags, "--max_input_tokens", 64).texts
    assert [padded] == run(*flags).texts
    assert padded.startswith("system\n")
    assert "assistant\nThe capital of France is Paris." in padded


@pytest.mark.slow
def test_tokens_never_produced_are_not_counted(run):
    flags = ("--model_name_or_path", SMOL, "--use_chat_template", "--prompt", "Say hi.")
    outcome = run(*flags, "--no-ignore_eos", "--max_new_tokens", 200)
    results = outcome.results
    reply = outcome.texts[0].partition("\nassistant\n")[2]
    with_eos = len(transformers.AutoTokenizer.from_pretrained(SMOL).encode(reply)) + 1
    assert results["generated_tokens"] == with_eos < 200
    assert results["generated_throughput"] == pytest.approx(results["throughput"] * with_eos / 200)
    assert 0 < results["avg_first_token_latency"] < results["avg_e2e_latency"]


@pytest.mark.slow
def test_a_stop_string_ends_the_text(run):
    flags = ("--model_name_or_path", SMOL, "--prompt", "The capital of France is", "--stop_strings", "Pari")
    assert run(*flags).texts == ["The capital of France is Paris"]
