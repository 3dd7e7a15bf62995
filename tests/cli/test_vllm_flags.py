"""vLLM's command lines, its config files, and hyphens in every command."""

import argparse
import json
import logging
import os
import shlex

import pytest
import transformers

from optimum_gen_hpu import SamplingParams
from optimum_gen_hpu.checkpoint.overrides import overridden
from optimum_gen_hpu.cli import serve
from optimum_gen_hpu.cli.flags import engine_settings
from optimum_gen_hpu.cli.main import COMMANDS, main, make_parser
from optimum_gen_hpu.cli.run import setup_parser
from optimum_gen_hpu.cli.vllm_flags import FLAGS
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.tools import loading
from tests.server.support import save_checkpoint

pytestmark = pytest.mark.classes("transformers")

SERVE = make_parser("serve")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def parsed(line):
    args = vars(SERVE.parse_args(shlex.split(line)))
    return {name: value for name, value in args.items() if name not in ("vllm_notes", "config")}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-num-seqs 64 --max-num-batched-tokens=4K", "--max_batch_size 64 --prefill_chunk_size 4096"),
        ("--max-model-len 1.5k --dtype half", "--max_model_len 1500 --dtype float16"),
        ("--max-model-len 99 --max-model-len -1", ""),
        ("-tp 4 -pp 1 --distributed-executor-backend mp", "--tensor_parallel_size 4"),
        (
            "-q inc --kv-cache-dtype fp8_inc --weights-load-device cpu",
            "--quantization fp8 --kv_cache_dtype fp8",
        ),
        ("--quantization awq_hpu --async_scheduling --swap-space 16", ""),
        (
            "--revision v2 --hf-token a-b --kv-cache-memory-bytes 2G",
            "--model_revision v2 --token a-b --kv_cache_bytes 2GiB",
        ),
        ("--enforce-eager", "--no-use_hpu_graphs --no-torch_compile"),
        ("--enable-auto-tool-choice --tool-call-parser glm45 --reasoning-parser glm45", ""),
        (
            """--enable-lora --lora-modules a=./a '{"name": "b", "path": "./b"}' --port 1""",
            "--lora a=./a --lora b=./b --port 1",
        ),
        ("""--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""", "--lookup_tokens 4"),
        ("""--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", "--use_mtp"),
        (
            """--speculative-config '{"model": "s", "num_speculative_tokens": 3}'""",
            "--draft_model s --num_assistant_tokens 3",
        ),
        ("--rope-theta 1e6", """--hf_overrides '{"rope_theta": 1e6}'"""),
        ("""--allowed-origins '["https://a.example", "*"]'""", "--allowed_origins https://a.example *"),
        ("""--limit-mm-per-prompt '{"image": 0}'""", "--max_image_tokens 0"),
        ("""--limit-mm-per-prompt '{"image": {"count": 2}}' --limit-mm-per-prompt image=4""", ""),
        ("--disable-log-requests", "--no-log_requests"),
        ("--uvicorn-log-level warning", "--no_log-requests"),
    ],
)
def test_a_line_of_vllms_means_what_ours_does(theirs, ours):
    assert parsed(f"m {theirs}") == parsed(f"m {ours}")
    assert (parsed(f"m {ours}") == parsed("m")) == (not ours)


def test_an_accepted_flag_ends_a_list_and_is_logged(caplog):
    args = SERVE.parse_args(["--served-model-name", "a", "b", "--enable-lora", "--model", "m"])
    with caplog.at_level("INFO", "optimum_gen_hpu"):
        engine_settings(args)
    assert args.served_model_name == ["a", "b"] and "--enable-lora changes nothing" in caplog.text


def test_no_entry_hides_a_flag_of_ours():
    same = {name for flag in FLAGS if flag.kind == "translated" for name in flag.names.split()}
    for command in ("serve", "batch"):
        parser = make_parser(command)
        for flag in parser._option_string_actions.keys() - same - {"--config"}:
            assert parser.rewrite([flag]) == [flag]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--pipeline-parallel-size 2", "--tensor_parallel_size"),
        ("--task embed", "not embeddings"),
        ("--ssl-keyfile secret", "reverse proxy"),
        ("--data-parallel-size-local=2", "router"),
        ("--speculative-config.method ngram", "as JSON"),
        ("""--speculative-config '{"method": "eagle", "model": "e"}'""", "ngram"),
        ("--speculative-config {", "not valid JSON"),
        ("--max-logprobs 100", "up to 20"),
        ("--max-num-seqs", "needs a value"),
        ("--enforce-eager=no", "takes no value"),
        ("--max-num-seqs 0", "max_batch_size"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--enable-dbo secret", "--enable-dbo. docs/from-vllm.md"),
        ("--max-model 8", "unrecognized"),
        ("--api-key one secret", "unrecognized"),
        ("-tp 16", "several hosts"),
        ("-tp 2 --num_assistant_tokens 2", "needs --draft_model"),
        ("--config missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_what_we_cannot_do_is_refused_with_advice(command, line, advice):
    outcome = command("serve", "m", *shlex.split(line))
    assert outcome.status == 2 and advice in outcome.only_line() and "secret" not in outcome.err


def test_a_size_must_be_torchruns(command, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert "is 2, but WORLD_SIZE is 4" in command("serve", "m", "-tp", 2).only_line()


def test_an_empty_key_of_vllms_does_not_open_the_server(command, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert "VLLM_API_KEY must be" in command("serve", "m").only_line()


def test_the_download_folder_is_the_hubs_cache(monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "elsewhere")
    engine_settings(SERVE.parse_args(["--model", "m", "--download-dir", "/models"]))
    assert os.environ["HF_HUB_CACHE"] == "/models"


@pytest.mark.parametrize(
    ("flags", "variable", "shown"),
    [
        ([], "", ["server", "request"]),
        (["--disable-log-requests"], "", ["server"]),
        ([], "WARNING", []),
        (["--disable-log-requests", "--uvicorn-log-level", "info"], "", ["server"]),
        (["--uvicorn-log-level", "INFO"], "", ["server", "request"]),
    ],
)
def test_what_the_log_shows(flags, variable, shown, monkeypatch, capsys):
    def execute(args):
        logging.getLogger("optimum_gen_hpu.server").info("server")
        logging.getLogger("optimum_gen_hpu.server.requests").info("request")
        logging.getLogger("optimum_gen_hpu.server.requests").warning("ignored")

    monkeypatch.setattr(serve, "execute", execute)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", variable)
    assert main(["serve", "m", *flags]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == [*shown, "ignored"]


CONFIG = """\
# Für die Agenten
model: from-file
port: 9
max_num_seqs: 4
trust-remote-code: true
enable-prefix-caching: false
enforce-eager: false
quantization: null
hf-overrides: {rope_theta: 5}
served-model-name: [a, 7]
"""
AS_FLAGS = """--max_batch_size 4 --trust_remote_code --no-enable_prefix_caching
--hf_overrides '{"rope_theta": 5}' --served_model_name a 7"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(encoding, tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text(CONFIG, encoding, newline="\r\n")
    assert parsed(f"--config={file}") == parsed(f"--model from-file --port 9 {AS_FLAGS}")
    assert parsed(f"m --port 1 --config {file}") == parsed(f"m --port 1 {AS_FLAGS}")
    file.write_text("enforce-eager: true\nallowed-origins: ['*']\nlora-modules: [a=b]", encoding)
    others = "--no-enforce-eager --allowed-origins '[]' --lora-modules c=d"
    assert parsed(f"m --config {file} {others}") == parsed("m --lora c=d")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"port: 1\napi-key: secret: x", "line 2"),
        (b"- port", "must map"),
        (b"# F\xfcr\nport: 1", "not text in UTF-8"),
        (b"prot: 1", "--prot"),
        (b"prot: false", "--prot"),
        (b"api-key:", "--api_key must be"),
        (b"api-key: [a, secret]", "one API key"),
        (b"ssl-keyfile: secret", "reverse proxy"),
    ],
)
def test_a_bad_config_file(text, cause, command, tmp_path):
    (tmp_path / "flags.yaml").write_bytes(text)
    line = command("serve", "m", "--config", tmp_path / "flags.yaml").only_line()
    assert cause in line and "secret" not in line


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"eval"}))
def test_every_flag_may_have_hyphens(name):
    parser = make_parser(name)
    for flag in parser._option_string_actions:
        assert parser._parse_optional(flag.replace("_", "-")) == parser._parse_optional(flag) is not None


def test_values_and_a_scripts_words_stay_as_typed():
    args = make_parser("run").parse_args(
        ["--model-name-or-path=a-b", "--max-new", "3", "--prompt", "--a-b c"]
    )
    assert (args.model_name_or_path, args.max_new_tokens, args.prompt) == ("a-b", 3, ["--a-b c"])
    assert make_parser("emulate").parse_args(["s.py", "--a-b"]).words == ["s.py", "--a-b"]


def test_another_script_keeps_its_abbreviations_and_its_own_flags(monkeypatch):
    parser = argparse.ArgumentParser()
    parser.add_argument("--input_format")
    monkeypatch.setattr("sys.argv", ["evaluate.py", "--model_name_or_path=m", "--use_hpu_g", "--input_f=xml"])
    args = setup_parser(parser)
    assert (args.use_hpu_graphs, args.input_format) == (True, "xml")


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, "rope_theta": 77.0},
        {
            "rope_theta": 77.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        },
        {"rope_parameters": YARN | {"rope_theta": 77.0}},
    ],
)
def test_overrides_take_each_form_of_the_rope(changes):
    config = overridden(transformers.LlamaConfig(max_position_embeddings=2048), changes)
    rope = versions.rope_parameters(config)
    assert rope.items() >= YARN.items() and (rope.get("rope_theta") or config.rope_theta) == 77


@pytest.mark.depends_on("stack")
def test_overrides_reach_a_language_model_and_refuse_what_it_lacks():
    config = transformers.LlavaConfig(text_config={"model_type": "llama", "vocab_size": 9})
    changed = overridden(config, {"text_config": {"max_position_embeddings": 7}}).text_config
    assert (changed.max_position_embeddings, changed.vocab_size) == (7, 9)
    with pytest.raises(ValueError, match=r"no setting 'rope_scaling'.*text_config"):
        overridden(config, {"rope_scaling": YARN})


@pytest.mark.depends_on("stack")
def test_an_overridden_model_equals_stock_with_that_config(stock, tmp_path):
    plain, edited = (save_checkpoint(tmp_path / name) for name in ("plain", "edited"))
    scaling = {"rope_type": "linear", "factor": 8.0}
    stated = json.loads((edited / "config.json").read_text())
    name = "rope_parameters" if "rope_parameters" in stated else "rope_scaling"
    (edited / "config.json").write_text(json.dumps(stated | {name: (stated[name] or {}) | scaling}))
    prompt = list(range(5, 45))
    before, after = (
        stock.solo(each, [prompt], max_new_tokens=8, do_sample=False)[0] for each in (plain, edited)
    )

    flags = [
        "--model",
        str(plain),
        "--dtype",
        "float32",
        "--hf-overrides",
        json.dumps({"rope_scaling": scaling}),
    ]
    settings = engine_settings(SERVE.parse_args(flags))
    _, engine = loading.load_engine(loading.read_for_engine(settings), settings)
    [output] = engine.generate([prompt], SamplingParams(max_tokens=8, temperature=0))
    assert list(output.outputs[0].token_ids) == after != before

    settings = engine_settings(SERVE.parse_args([*flags, "--quantization", "fp8"]))
    quantized = loading.load(loading.read_for_engine(settings)).model
    assert versions.rope_parameters(quantized.config).items() >= scaling.items()
