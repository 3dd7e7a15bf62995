"""`optimum-gen-hpu batch` with lines that go through the server's code: OpenAI's files, and tools."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from optimum_gen_hpu import Engine
from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.batch import records
from optimum_gen_hpu.tools.batch.lines import MAX_LINE_LENGTH
from tests.server import support, vision
from tests.server.support import CHAT, HELLO, TEXT, strictly
from tests.support import loras
from tests.support.formats import tokenizer_for, written
from tests.support.models import GPT2, load, save_tiny, tokenizer

pytestmark = support.MARKS

RESPONSES = "/v1/responses"
CITY = {"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return support.save_checkpoint(tmp_path_factory.mktemp("bytes"))


class Batch:
    def __init__(self, command, checkpoint, folder):
        self.command, self.input, self.output = command, folder / "in.jsonl", folder / "out.jsonl"
        self.words = ["batch", self.input, "-o", self.output, "--model", checkpoint, "--no-progress"]
        self.words += ["--served_model_name", support.NAME, "other", "--max_batch_size", 2]

    def __call__(self, *flags):
        return self.command(*self.words, *flags)

    def write(self, *lines):
        self.input.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))

    def records(self):
        found = map(json.loads, self.output.read_text().splitlines())
        return sorted(found, key=lambda record: record.get("optimum_gen_hpu", record)["line"])

    def bodies(self):
        return [record["response"]["body"] for record in self.records()]


@pytest.fixture
def batch(command, checkpoint, tmp_path):
    return Batch(command, checkpoint, tmp_path)


def request(custom_id, url=TEXT, **body):
    usual = {"prompt": "Hi", "max_tokens": 2} if url == TEXT else {}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "other", **usual, **body}}


def forbid_weights(monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the weights were loaded"))


def test_each_endpoint_gives_what_the_server_gives(batch, checkpoint, device):
    """The samples are seeded, so they agree only if the checkpoint's temperature and top_k apply in both."""
    lines = [
        request("a", CHAT, messages=HELLO, max_completion_tokens=6, n=2, seed=1, colour="red"),
        request("b", TEXT, prompt=["One", "Two", "Three", "Four", "Five"], seed=2, echo=True, colour="red"),
        request("c", RESPONSES, input="Hello", max_output_tokens=6, temperature=0),
    ]
    batch.write(*lines)
    outcome = batch()
    assert outcome.status == 0 and outcome.err.count("colour") == 1
    engine = Engine(load(checkpoint).to(device), tokenizer(checkpoint), max_batch_size=2)
    options = {"defaults": support.CHECKPOINT_DEFAULTS, "aliases": ["other"]}
    with support.serve_here(engine, tokenizer(checkpoint), len(tokenizer(checkpoint)), **options) as server:
        chat, text, response = (server.call(line["url"], line["body"])[1] for line in lines)
    shown = [(r["custom_id"], r["response"]["status_code"], r["error"]) for r in batch.records()]
    assert shown == [("a", 200, None), ("b", 200, None), ("c", 200, None)]
    ours = batch.bodies()
    assert [body["choices"] for body in ours[:2]] == [chat["choices"], text["choices"]]
    assert strictly(Response, ours[2]).output_text == strictly(Response, response).output_text != ""
    assert strictly(ChatCompletion, ours[0]).model == chat["model"] == support.NAME
    assert Completion.model_validate(ours[1]).usage.total_tokens == text["usage"]["total_tokens"]


BAD_REQUESTS = [
    ('{"custom_id": "cut", "method": "PO', 400, "not valid JSON"),
    (request("a", "/v1/embeddings", input="a"), 404, "`url` must be one of"),
    (request("b", model="gpt-4o"), 404, "--served_model_name"),
    (request("c") | {"method": "GET"}, 400, "POST"),
    (request("d") | {"max_tokens": 1}, 400, "go in `body`"),
    (request(None), 400, "needs `custom_id`"),
    ({"prompt": "Hi"}, 400, "needs `custom_id`"),
    (request("e", stream=True), 400, "`stream`"),
    (request("f", temprature=0), 400, "Did you mean `temperature`"),
    (request("g", temperature=float("nan")), 400, "not valid JSON"),
    (request("h", prompt="\ud83d"), 400, "not valid JSON"),
    (request("i", metadata=json.loads("[" * 70 + "]" * 70)), 400, "nested"),
    (request("j", prompt="a" * 2**22), 413, "larger than"),
]


def test_bad_requests_are_found_before_the_model_loads(batch, monkeypatch):
    forbid_weights(monkeypatch)
    batch.write(*(line for line, _, _ in BAD_REQUESTS))
    assert batch().status == 3
    for record, (_, status, cause) in zip(batch.records(), BAD_REQUESTS, strict=True):
        assert record["response"]["status_code"] == status and record["error"]["code"]
        assert cause in record["error"]["message"] == record["response"]["body"]["error"]["message"]


def test_failed_requests_run_again_once_mended(batch):
    good = request("good", user="u" * MAX_LINE_LENGTH)
    refused_late = request("late", prompt=["Hi", "Ho"], stop_token_ids=[999])
    batch.write(good, request("long", max_tokens=999), refused_late, request("good"))
    outcome = batch()
    assert outcome.status == 3 and "Ids repeat, as on lines 1 and 4" in outcome.err
    first, long, late, last = batch.records()
    assert (
        long["error"]["code"] == "context_length_exceeded" and "--max_model_len" in long["error"]["message"]
    )
    assert "outside the vocabulary" in late["error"]["message"]

    batch.write(good, request("long"), request("late"), request("good", seed=1))
    assert "line 4 of" in batch("--resume").only_line()
    batch.write(good, request("long"), request("late"), request("good"))
    assert "--temperature was its default" in batch("--resume", "--temperature", 1).only_line()
    assert "--n does not apply" in batch("--resume", "--n", 2).only_line()
    assert batch("--resume").status == 0
    assert [record["error"] for record in batch.records()] == [None] * 4
    assert batch.records()[::3] == [first, last]


def test_the_flags_are_the_defaults_of_requests(batch):
    batch.write(request("a", max_tokens=None, ignore_eos=True), request("b", ignore_eos=True))
    assert batch("--max_tokens", "none", "--max_model_len", 24).status == 0
    assert [body["usage"]["completion_tokens"] for body in batch.bodies()] == [22, 2]


def test_a_record_that_is_cut_anywhere_is_torn():
    row = (Path(__file__).parent / "released/batch_output_v1_openai.jsonl").read_bytes().splitlines()[0]
    assert all(records.is_torn(row[:size]) for size in range(1, len(row)))
    assert not records.is_torn(row) and not records.is_torn(b'{"id": "my notes')


def test_a_stored_output_in_openais_format_is_completed(command, tmp_path, stock):
    released, output = Path(__file__).parent / "released", tmp_path / "out.jsonl"
    result, failure = (released / "batch_output_v1_openai.jsonl").read_text().splitlines(keepends=True)
    output.write_text(result + failure + result[:50])
    flags = ["--model", GPT2, "--temperature", 0, "--resume"]
    outcome = command("batch", released / "openai_requests.jsonl", "-o", output, *flags)
    assert outcome.status == 3 and output.read_text().startswith(result), outcome.err
    _, failed, added = map(json.loads, output.read_text().splitlines())
    assert (failed["custom_id"], added["custom_id"]) == ("q2", "q3")
    [expected] = stock.solo(GPT2, [tokenizer(GPT2)("She is looking for")["input_ids"]], max_new_tokens=3)
    assert added["response"]["body"]["choices"][0]["text"] == tokenizer(GPT2).decode(expected)
    assert added["optimum_gen_hpu"]["max_model_len"] == 32


def test_our_own_lines_get_calls_reasoning_and_formats(batch, tmp_path, monkeypatch):
    words = tokenizer_for("hermes")
    folder = tmp_path / "model"
    save_tiny(folder, "llama", {"vocab_size": 280, "num_hidden_layers": 1, "max_position_embeddings": 1024})
    words.save_pretrained(folder)
    text = written("hermes", reasoning="Hm", calls=[("weather", '{"city": "Rome"}')])
    script = [*words(text, add_special_tokens=False).input_ids, words.eos_token_id]
    add_request, prompts = Engine.add_request, []

    def follow(output, scores):
        """Where a grammar bans the script, the model takes the first token that is left."""
        preferred = -torch.arange(len(scores), dtype=torch.float32) * 100
        preferred[script[min(len(output), len(script) - 1)]] = 100
        return preferred

    def add_scripted(engine, prompt, params, **options):
        prompts.append(prompt)
        return add_request(engine, prompt, dataclasses.replace(params, logits_processors=[follow]), **options)

    monkeypatch.setattr(Engine, "add_request", add_scripted)
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": CITY | {"additionalProperties": False}},
    }
    batch.write(
        {"id": "call", "messages": HELLO, "tools": [TOOL], "tool_choice": "required", "logprobs": 1},
        {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}, "max_tokens": 1},
        {"prompt": "Where?", "response_format": {"type": "regex", "value": "x{20}"}, "max_tokens": 30},
        {"messages": HELLO, "response_format": schema, "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": HELLO, "max_tokens": 1},
        {"messages": HELLO, "tools": [TOOL], "tool_choice": {"type": "function", "name": "clock"}},
    )
    assert batch("--model", folder, "--temperature", 0).status == 3
    call, switched, continued, shaped, plain, bad = batch.records()
    [output] = call["outputs"]
    message = output["message"]
    assert (call["id"], output["token_ids"], output["finish_reason"]) == ("call", script, "stop")
    assert (message["reasoning"], len(output["logprobs"])) == ("Hm", len(script))
    functions = [each["function"] for each in message["tool_calls"]]
    assert functions == [{"name": "weather", "arguments": '{"city": "Rome"}'}]
    assert "weather" in words.decode(prompts[0])
    assert switched["prompt_tokens"] > plain["prompt_tokens"] and "message" not in plain["outputs"][0]
    assert continued["outputs"][0]["text"] == "x" * 20
    assert json.loads(shaped["outputs"][0]["message"]["content"]) == {"city": "Rome"}
    assert "`tool_choice` needs" in bad["error"]


def test_the_servers_code_changes_no_sample_of_our_own_lines(batch):
    line = {
        "messages": HELLO,
        "n": 2,
        "logit_bias": {"70": 2},
        "prompt_logprobs": 0,
        "prompt_logprobs_start": 3,
    }
    batch.write(line, line | {"chat_template_kwargs": {}})
    assert (
        batch("--seed", 3, "--max_tokens", 6, "--top_p", 0.9, "--bad_words", "a", "--stop", "zz").status == 0
    )
    plain, served = batch.records()
    assert [each.pop("message")["content"] for each in served["outputs"]] == [
        each["text"] for each in plain["outputs"]
    ]
    assert served["outputs"] == plain["outputs"]
    assert [entry is None for entry in served["prompt_logprobs"][:4]] == [True, True, True, False]


@pytest.mark.slow
def test_a_request_picks_its_adapter(batch, checkpoint, stock, tmp_path):
    options = {"max_new_tokens": 3, "eos_token_id": None, "do_sample": False}
    expected = loras.prepare(
        stock, str(checkpoint), tmp_path, {"sql": loras.VARIED["wide"]}, [[7, 8]], **options
    )
    body = {"prompt": [7, 8], "max_tokens": 3, "ignore_eos": True, "return_token_ids": True}
    batch.write(request("a", model="sql", **body), request("b", **body))
    assert batch("--lora", f"sql={tmp_path / 'sql'}", "--temperature", 0).status == 0
    found = [(body["model"], [body["choices"][0]["token_ids"]]) for body in batch.bodies()]
    assert found == [("sql", expected["sql"]), (support.NAME, expected[loras.BASE])]


@pytest.mark.slow
def test_a_request_may_have_images(batch, tmp_path):
    folder = vision.save_checkpoint(tmp_path / "model")
    transformers_tokenizer = tokenizer(folder)
    transformers_tokenizer.chat_template = vision.TEMPLATE
    transformers_tokenizer.save_pretrained(folder)
    chats = [vision.showing(vision.data_url(vision.picture(seed))) for seed in (1, 2, 1)]
    body = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    batch.write(*(request(str(n), CHAT, messages=chat, **body) for n, chat in enumerate(chats)))
    assert batch("--model", folder).status == 0
    first, other, again = (body["choices"][0]["logprobs"]["content"][0]["logprob"] for body in batch.bodies())
    assert first == pytest.approx(again, abs=1e-5) and first != pytest.approx(other, abs=1e-5)


def test_only_such_lines_need_the_serve_extra(batch):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'prometheus_client'])); "
        "from optimum_gen_hpu.cli.main import main; words = sys.argv[2:]; assert main(words) == 0; "
        "words[1] = sys.argv[1]; sys.exit(main([*words, '--overwrite']))"
    )
    batch.write({"messages": HELLO, "max_tokens": 1})
    other = batch.input.with_name("openai.jsonl")
    other.write_text(json.dumps(request("a")))
    words = [sys.executable, "-c", script, other, *batch.words, "--device", "cpu"]
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert result.returncode == 2 and "optimum-gen-hpu[serve]" in result.stderr.splitlines()[-1], (
        result.stderr
    )
    assert "outputs" in batch.records()[0]
