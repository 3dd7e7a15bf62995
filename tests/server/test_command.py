"""Starting `optimum-gen-hpu serve`."""

import re
import shutil
import socket
import threading

import openai
import pytest
import transformers

from optimum_gen_hpu import Engine
from optimum_gen_hpu.cli import serve, values
from optimum_gen_hpu.cli.main import main
from optimum_gen_hpu.server.connections import bind
from optimum_gen_hpu.server.service import Service, checkpoint_defaults
from tests.server import support
from tests.support.signals import sigpipe_masks

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name the model once"),
        (["a", "--model", "b"], "name the model once"),
        (["./missing"], "no folder"),
        (["a", "--api_key", ""], "--api_key must be"),
        (["a", "--api-key", "two words"], "--api_key must be"),
    ],
)
def test_bad_flags_are_refused_in_one_line(capsys, words, cause):
    assert main(["serve", *words]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and "two words" not in line


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("bert", {"architectures": ["BertModel"]}, "is an encoder"),
        ("mpnet", {"architectures": ["MPNetForMaskedLM"]}, "is an encoder"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is an encoder"),
        ("mistral", {"architectures": ["MistralModel"]}, "no LM head"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "no LM head"),
    ],
)
def test_an_embedding_model_is_refused_as_one_before_its_weights_load(
    kind, settings, cause, checkpoint, tmp_path, capsys
):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
    assert main(["serve", str(tmp_path), "--port", "0"]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert cause in line and "embeddings" in line and "generate()" not in line


def test_the_engine_too_calls_an_encoder_one():
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, vocab_size=9)
    with pytest.raises(ValueError, match=r"is an encoder.*generates no text\.$"):
        Engine(transformers.BertLMHeadModel(config).eval())


def test_a_port_in_use_is_reported_before_the_model_loads(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", str(tmp_path), "--port", str(port)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"cannot listen on 127.0.0.1 port {port}" in line


def test_a_port_is_held_while_the_model_loads():
    with bind("127.0.0.1", 0) as loading, pytest.raises(OSError, match="cannot listen"):
        bind(*loading.getsockname())


def test_a_port_can_be_taken_again_right_after_a_stop():
    with socket.create_server(("127.0.0.1", 0)) as stopped:
        address = stopped.getsockname()
        with socket.create_connection(address):
            stopped.accept()[0].close()
    with bind(*address) as listener:
        assert listener.getsockname() == address


def test_every_thread_of_a_server_blocks_sigpipe(server):
    server.text(max_tokens=2)
    masks = sigpipe_masks(server.process.pid)
    assert len(masks) > 2 and all(masks.values())


@pytest.mark.parametrize(
    ("flags", "limit"), [([], 180), (["--no-warmup"], 600), (["--stall_timeout", "7"], 7)]
)
def test_the_stall_limit_allows_for_compilation(flags, limit, checkpoint, monkeypatch):
    limits = []

    def run(service, listener):
        limits.append(service._engine_loop.stall._limit_s)
        service._front.give_up()

    monkeypatch.setattr("optimum_gen_hpu.server.service.Service.run", run)
    monkeypatch.setattr("optimum_gen_hpu.Engine.warmup", lambda engine: None)
    monkeypatch.setattr(serve, "_stop_on_signals", lambda *_: None)
    words = ["serve", str(checkpoint), "--port", "0", "--max_model_len", "64"]
    assert main([*words, *flags]) == 0
    assert limits == [limit]


def test_the_generation_config_gives_defaults_and_the_rest_is_mentioned(caplog):
    stated = {"do_sample": False, "temperature": 0.6, "max_new_tokens": 9, "num_beams": 4, "typical_p": 1.0}
    assert checkpoint_defaults(stated) == {"temperature": 0, "max_tokens": 9}
    assert caplog.messages == ["The server does not apply the checkpoint's num_beams."]
    with pytest.raises(ValueError, match=r"generation config.*top_p"):
        checkpoint_defaults({"top_p": 7})


def test_a_small_pool_is_the_context_length(tmp_path, checkpoint):
    # A token takes 128 bytes, so this pool holds 40 at most. A sequence's last token is never cached.
    flags = ["--kv_cache_bytes", "5KiB", "--block_size", 4, "--no-warmup"]
    with support.serve(checkpoint, tmp_path / "log", *flags) as server:
        room = server.openai.models.retrieve(support.NAME).max_model_len
        assert 24 < room <= 41
        assert server.chat(extra_body={"ignore_eos": True}, max_tokens=None).usage.total_tokens == room
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {room} tokens"):
            server.chat(max_tokens=room)


def test_a_prefix_that_has_left_a_small_pool_comes_back_from_the_host(tmp_path, checkpoint):
    flags = ["--kv_cache_bytes", "5KiB", "--kv_offload_bytes", "1MB", "--block_size", 4, "--no-warmup"]
    with support.serve(checkpoint, tmp_path / "log", *flags) as server:
        first, _, again = (server.text([token] * 24, max_tokens=1, temperature=0) for token in (7, 8, 7))
        assert again.usage.prompt_tokens_details.cached_tokens == 23 and again.choices == first.choices
        assert 0 < server.metric("kv_offloaded_bytes") <= 10**6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "t").write_text("{{ messages }} é", encoding=encoding)
    assert values.chat_template(str(tmp_path / "t")) == values.chat_template("{{ messages }} é")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"{{ messages }} \xe9", "not UTF-8"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
        (b"{% for m in messages %}", "line 1: Unexpected end"),
        (b"Just words", "user's message"),
    ],
)
def test_a_bad_template_is_refused_before_the_weights_load(content, cause, checkpoint, tmp_path, capsys):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    words = ["serve", str(checkpoint), "--port", "0"]
    try:
        status = main([*words, "--chat_template", str(tmp_path / "t")])
    except SystemExit as stop:
        status = stop.code
    line = capsys.readouterr().err.splitlines()[-1]
    assert status == 2 and "--chat_template" in line and cause in line


def test_a_deployment_of_vllms_runs_with_its_flags_and_its_key(checkpoint, tmp_path, monkeypatch, capsys):
    replies = {}

    def run(service, listener):
        client = support.Client(listener.getsockname()[1])

        def call():
            try:
                replies["open"] = client.call("/v1/models", key=None)[0]
                replies["models"] = client.call("/v1/models")[1]["data"]
                body = {"model": "other", "prompt": "a" * 40}
                replies["texts"] = [client.call(support.TEXT, body)[1] for _ in range(2)]
            finally:
                service.stop(5)

        threading.Thread(target=call).start()
        serve_until_stopped(service, listener)

    serve_until_stopped = Service.run
    monkeypatch.setattr(Service, "run", run)
    monkeypatch.setattr(serve, "_stop_on_signals", lambda *_: None)
    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    for name, value in {"API_KEY": support.KEY, "SKIP_WARMUP": "true", "GRAPH_RESERVED_MEM": "0.1"}.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    (tmp_path / "flags.yaml").write_text(
        "max-model-len: 96\nblock-size: 16\nserved-model-name: [tiny, other]\n"
    )
    words = ["serve", str(checkpoint), "--port", "0", "--config", str(tmp_path / "flags.yaml")]
    words += ["--no-enable-prefix-caching", "--generation-config", "vllm", "--tool-call-parser", "hermes"]
    assert main([*words, "--override-generation-config", '{"max_new_tokens": 3, "min_new_tokens": 3}']) == 0

    assert replies["open"] == 401
    assert [(model["id"], model["max_model_len"]) for model in replies["models"]] == [
        ("tiny", 96),
        ("other", 96),
    ]
    usage = replies["texts"][1]["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3, 0)
    log = capsys.readouterr().err
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING) ", line) for line in log.splitlines())
    assert "--tool-call-parser changes nothing" in log and "not read: VLLM_GRAPH_RESERVED_MEM." in log
    assert log.count(support.TEXT) == 2
    assert "Warming up" not in log and "temperature" not in log and support.KEY not in log
