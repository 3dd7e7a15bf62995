"""Parsing and refusals. Nothing here loads a model."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from optimum_gen_hpu.cli.parser import CommandParser
from optimum_gen_hpu.cli.run import add_arguments, checks, setup_parser
from optimum_gen_hpu.cli.run.flags import UNSUPPORTED, fill_defaults
from optimum_gen_hpu.tools import loading

ROOT = Path(__file__).parents[2]
MODEL = ["--model_name_or_path", "never-loaded"]
TP = ["--parallel_strategy", "tp"]
LINES = [
    line.split() for line in Path(__file__).with_name("optimum_habana_flags.txt").read_text().splitlines()
]
ORIGINAL = {spelling: value for names, *value in LINES[1:] for spelling in names.split(",")}
REFUSED = [flag for flags in UNSUPPORTED.values() for flag in flags]


@pytest.fixture(scope="module")
def parse():
    parser = CommandParser()
    add_arguments(parser)
    return lambda *words: parser.parse_args([*MODEL, *words])


def test_all_81_flags_parse(parse):
    assert len(LINES[1:]) == 81
    on_by_default = {name for name, value in vars(parse()).items() if value is True}
    for spelling, value in ORIGINAL.items():
        assert parse(spelling, *value) != parse() or spelling[2:] in on_by_default, spelling


def test_every_abbreviation_keeps_its_meaning(parse):
    prefixes = {flag[:end] for flag in ORIGINAL for end in range(3, len(flag))} - set(ORIGINAL)
    checked = set()
    for prefix in prefixes:
        matches = [flag for flag in ORIGINAL if flag.startswith(prefix)]
        if len(matches) == 1:
            value = ORIGINAL[matches[0]]
            assert parse(prefix, *value) == parse(matches[0], *value), prefix
            checked.add(prefix)
    assert checked >= {"--limit_hpu_graph", "--use_hpu_graph", "--num_return_sequence", "--no", "--no-"}


@pytest.mark.parametrize(("words", "expected"), [([], True), (["true"], True), (["False"], False)])
def test_fast_softmax_honours_its_value(parse, words, expected):
    args = parse("--use_flash_attention", "--flash_attention_fast_softmax", *words)
    assert args.flash_attention_fast_softmax is expected


@pytest.mark.parametrize("flag", REFUSED)
def test_unsupported_flag_is_refused_by_name(command, flag):
    outcome = command("run", *MODEL, flag, *ORIGINAL[flag])
    assert outcome.status == 2
    assert f"not supported: {flag} (" in outcome.only_line()


@pytest.mark.parametrize(("name", "value"), [("QUANT_CONFIG", "fp8.json"), ("WORLD_SIZE", "8")])
def test_unsupported_variable_is_refused_by_name(command, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    line = command("run", *MODEL).only_line()
    assert name in line and {"QUANT_CONFIG": "--quantization fp8", "WORLD_SIZE": " ".join(TP)}[name] in line


@pytest.mark.parametrize(
    "words", [["serve", "m"], ["batch", __file__, "-o", "never-written", "--model", "m"]]
)
def test_a_launcher_and_a_strategy_need_each_other(command, monkeypatch, words):
    assert "needs a launcher" in command(*words, *TP).only_line()
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "--parallel_strategy tp is not given" in command(*words).only_line()
    monkeypatch.setenv("OPTIMUM_GEN_HPU_RANK_TIMEOUT", "soon")
    assert "OPTIMUM_GEN_HPU_RANK_TIMEOUT must be" in command(*words, *TP).only_line()


def test_the_manual_lists_the_refused_flags():
    [line] = re.findall(r"^\*\*Refused.*", (ROOT / "docs/flags.md").read_text(), re.MULTILINE)
    assert re.findall(r"`(.+?)`", line) == [flag for flags in UNSUPPORTED.values() for flag in flags]


def test_the_manual_lists_the_added_flags(command):
    manual = (ROOT / "docs/flags.md").read_text()
    added = set(re.findall(r"--[a-z][\w-]*\w", command("run", "--help").out)) - {*ORIGINAL, "--help", "--no"}
    assert "--stream" in added
    assert [flag for flag in added if f"`{flag}" not in manual] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--max_new_tokens", "0"], "--max_new_tokens"),
        (["--batch_size", "many"], "--batch_size"),
        (["--n_iterations", "0"], "--n_iterations"),
        (["--bucket_size", "-2"], "--bucket_size"),
        (["--top_p", "1.5"], "--top_p"),
        (["--temperature", "nan"], "--temperature"),
        (["--do_sample", "--temperature", "0"], "--temperature"),
        (["--logit_bias", "13"], "ID=BIAS"),
        (["--prompt", ""], "--prompt"),
        (["--min_new_tokens", "101"], "--min_new_tokens"),
        (["--stream", "--batch_size", "2"], "--stream"),
        (["--num_return_sequences", "2"], "--num_return_sequences"),
        (["--penalty_alpha", "0.5"], "--penalty_alpha"),
        (["--force_words", "sea"], "--force_words"),
        (["--use_hpu_graphs", "--execution_mode", "eager"], "lazy mode"),
        (["--attn_implementation", "flash_attention_2"], "flash_attention_2"),
        (["--model_name_or_path", "./no/such/folder"], "no folder ./no/such/folder"),
        (["--output_dir", f"{__file__}/below"], "--output_dir"),
        (["--no_such_flag"], "--no_such_flag"),
        (["--torch_compile", "--execution_mode", "lazy"], "--torch_compile needs eager mode"),
        (["--regional_compile", "--no-torch_compile"], "--regional_compile"),
        (["--parallel_strategy", "ep"], "--parallel_strategy ep"),
        ([*TP], "torchrun"),
        (["--kv_cache_dtype", "fp8", "--no-use_kv_cache"], "--kv_cache_dtype cannot"),
        (["--quantization", "int8"], "--quantization"),
        ([*TP, "--model_classes", "gaudi"], "tp does not support --model_classes gaudi"),
        ([*TP, "--assistant_model", "a", "--peft_model", "b"], "--assistant_model, --peft_model"),
        (["--peft_model", "./no/adapter"], "--peft_model: there is no folder"),
        (["--assistant_model", "a", "--num_beams", "2"], "--assistant_model cannot"),
        (["--assistant_model", "a", "--input_embeds"], "--input_embeds"),
        (["--profiling_steps", "2", "--no-use_kv_cache"], "--profile_whole_sequences"),
        (["--lookup_tokens", "3", "--num_beams", "2"], "--lookup_tokens cannot"),
        (["--lookup_tokens", "3", "--assistant_model", "a"], "--lookup_tokens cannot"),
        (["--lookup_tokens", "3", "--no-use_kv_cache"], "--lookup_tokens cannot"),
        (["--enable_latency_breakdown", "--num_beams", "2"], "--enable_latency_breakdown cannot"),
        (["--dataset_name", "mlcommons"], "not supported: --dataset_name mlcommons"),
        (["--dataset_name", "missing.csv"], "cannot read missing.csv"),
        (["--dataset_name", "a.csv", "--simulate_dyn_prompt", "8"], "--simulate_dyn_prompt"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(command, monkeypatch, words, cause):
    monkeypatch.delenv("PT_HPU_LAZY_MODE")
    outcome = command("run", *MODEL, *words)
    assert outcome.status == 2
    assert cause in outcome.only_line()


@pytest.mark.parametrize("words", [["--torch_compile"], ["--regional_compile"]])
def test_eager_flags_do_not_override_the_lazy_variable(command, monkeypatch, words):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    assert "unset PT_HPU_LAZY_MODE=1" in command("run", *MODEL, *words).only_line()


@pytest.mark.parametrize("flag", ["--torch_compile", "--regional_compile"])
def test_compiling_selects_eager_mode_and_turns_graphs_off(parse, monkeypatch, caplog, flag):
    monkeypatch.delenv("PT_HPU_LAZY_MODE")
    args = parse(flag, "--use_hpu_graphs")
    fill_defaults(args)
    checks.check_arguments(args)
    assert (args.execution_mode, args.torch_compile, args.use_hpu_graphs) == ("eager", True, False)
    assert f"{flag} turns --use_hpu_graphs off" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "processes", "cause"),
    [("t5", "2", "no tensor-parallel plan for t5"), ("llama", "3", "heads")],
)
def test_a_model_that_cannot_be_sharded_is_refused(monkeypatch, model_type, processes, cause):
    from transformers import AutoConfig

    monkeypatch.setenv("WORLD_SIZE", processes)
    with pytest.raises(ValueError, match=cause):
        loading._check_plan(AutoConfig.for_model(model_type))


def test_gaudi_classes_need_the_extra(command, monkeypatch):
    monkeypatch.setattr(loading, "installed_version", lambda distribution: None)
    assert "`optimum` extra" in command("run", *MODEL, "--model_classes", "gaudi").only_line()


def test_searches_that_left_transformers_5_are_refused_there(command, monkeypatch):
    monkeypatch.setattr(checks, "has_transformers_4", lambda: False)
    outcome = command("run", *MODEL, "--penalty_alpha", "0.5", "--top_k", "4")
    assert "--penalty_alpha needs transformers 4" in outcome.only_line()


@pytest.mark.parametrize("words", [["--tokne", "s3cret"], ["--tokne=s3cret"], ["--to=s3cret"]])
def test_a_misspelt_token_flag_does_not_show_the_token(command, words):
    line = command("run", *MODEL, *words).only_line()
    assert "--to" in line
    assert "s3cret" not in line


@pytest.mark.parametrize("flag", ["prompt", "stop_strings", "bad_words", "force_words", "column_name"])
def test_words_that_an_ascii_locale_could_not_decode_stay_text(parse, command, flag):
    assert "é上" in getattr(parse(f"--{flag}", "é上".encode().decode("ascii", "surrogateescape")), flag)
    assert "expected text in UTF-8" in command("run", *MODEL, f"--{flag}", "caf\udce9").only_line()


def test_a_message_under_an_ascii_locale_shows_paths_and_text_as_they_are(tmp_path):
    (tmp_path / "é.csv").write_text("größe\nWhy", encoding="utf-8")
    words = [
        "batch",
        tmp_path / "é.csv",
        "-o",
        tmp_path / "out",
        *MODEL,
        "--stop",
        "é",
        "--column_name",
        "上",
    ]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    command = [sys.executable, "-m", "optimum_gen_hpu.cli", *words]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | locale, capture_output=True, encoding="utf-8")
    assert done.returncode == 2
    assert "é.csv has no text column '上', only 'größe'" in done.stderr


def test_an_unknown_command_is_named(command):
    assert "'walk'" in command("walk").only_line()


def test_setup_parser_serves_another_scripts_flags(monkeypatch):
    parser = argparse.ArgumentParser()
    parser.add_argument("--limit", type=int)
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *MODEL, "--limit", "7", "--parallel_strategy", "none"])
    args = setup_parser(parser)
    assert (args.limit, args.warmup, args.n_iterations, args.ignore_eos) == (7, 3, 5, True)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["scripts/run_generation.py", "--help"], 0),
        (["scripts/run_generation.py", *MODEL, "--disk_offload"], 2),
        (["-m", "optimum_gen_hpu.cli", "--help"], 0),
        (["-m", "optimum_gen_hpu.cli", "run", *MODEL, "--top_p", "2"], 2),
        (["-m", "optimum_gen_hpu.cli", "serve", "m", "--torch_compile", "--execution_mode", "lazy"], 2),
        (
            [
                "-m",
                "optimum_gen_hpu.cli",
                "batch",
                "in",
                "-o",
                "out",
                "--model",
                "m",
                "--lookup_tokens",
                "33",
            ],
            2,
        ),
    ],
)
def test_help_and_flag_errors_do_not_import_torch(words, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *words], cwd=ROOT, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "optimum_gen_hpu.cli.errors" in imported
    assert not imported & {"torch", "transformers"}
