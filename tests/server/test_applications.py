"""One real server with everything on: images, an adapter, tools, formats, scoring, probes and CORS."""

import json
import random
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
import transformers
from PIL import Image

from optimum_gen_hpu.server import images, limits
from tests.server import vision
from tests.server.support import CHAT, HELLO, MARKS, MESSAGES, NAME, TEXT, outcome, serve, wait_for
from tests.server.test_load import misbehave
from tests.server.vision import data_url, picture, showing
from tests.support import oracle
from tests.support.formats import line_breaks, tokenizer_for

pytestmark = MARKS

ORIGIN = "http://app.example"
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
CLIENTS = 36
LINE_BREAKS = line_breaks(tokenizer_for("hermes"))


class Answer(pydantic.BaseModel):
    colour: typing.Literal["red", "green", "blue"]
    count: int = pydantic.Field(ge=0, le=99999)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stock):
    folder = vision.save_checkpoint(tmp_path_factory.mktemp("vision"))

    def save_adapter(path):
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, target_modules=r".*language_model.*\.(q|v)_proj", init_lora_weights=False
        )
        peft.get_peft_model(oracle.models.load(path), config).save_pretrained(f"{path}/adapter")

    stock.run(save_adapter, str(folder))
    (folder / "given.jinja").write_text(vision.TEMPLATE, encoding="utf-8-sig")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    """The server, and what it answered before it was ready."""
    flags = ["--max_model_len", vision.CONTEXT, "--max_batch_size", 2, "--allowed_origins", ORIGIN]
    flags += ["--chat_template", folder / "given.jinja", "--lora", f"tuned={folder / 'adapter'}"]
    flags += ["--block_size", 256, "--prefill_chunk_size", 128]
    with serve(
        folder, folder / "log", *flags, announcement=r"Listening at http://127\.0\.0\.1:(\d+)"
    ) as server:
        early = {path: server.call(path, key=None) for path in ("/health", "/ready", "/live")}
        early["ready"] = server.metric("ready")
        waiting = server.send(TEXT, {"prompt": "a", "max_tokens": 1})
        wait_for(lambda: server.call("/live")[1].get("stage") != "loading the model")
        early["later"] = server.call("/live")[1]
        early["request"] = outcome(waiting)[0]
        yield server, early


@pytest.fixture
def server(started):
    return started[0]


def test_probes_are_answered_during_the_start_and_an_early_request_waits(started):
    server, early = started
    for path in ("/health", "/ready"):
        assert (early[path][0], early[path][1]["error"]["code"]) == (503, "starting")
    assert early["/live"] == (200, {"status": "starting", "stage": "loading the model", "emulated": True})
    assert (early["ready"], early["later"]["stage"], early["request"]) == (0, "warming up", 200)
    assert server.call("/ready", key=None)[0] == server.call("/live", key=None)[0] == 200
    assert server.metric("ready") == 1 and "Tool calls: the template's own" in server.log.read_text()
    assert (
        server.metric("responses_total", status="503") == 0 < server.metric("responses_total", status="200")
    )


def test_warming_up_takes_one_line_of_a_log_file(server):
    assert server.log.read_text().count("Warming up") == 1


def test_only_the_allowed_origin_may_call_from_a_browser(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with openai.DefaultHttpxClient(trust_env=False) as browser:
        url = f"http://127.0.0.1:{server.port}{CHAT}"
        assert browser.options(url, headers=asking | {"Origin": ORIGIN}).status_code == 200
        assert browser.options(url, headers=asking | {"Origin": "http://other.example"}).status_code == 400
        refused = browser.post(url, headers={"Origin": ORIGIN})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, ORIGIN)


def test_a_reply_about_images_is_stocks(server, stock, folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(
        text="user:<image><image>What?<eos>assistant:", images=[picture(1), picture(2)], return_tensors="pt"
    )
    inputs.pop("token_type_ids", None)
    (ids,) = stock.generate(str(folder), **inputs, max_new_tokens=6, do_sample=False)
    logprobs = []
    for seeds in ((1, 2), (2, 1)):
        chat = showing(*(data_url(picture(seed)) for seed in seeds))
        reply = server.chat(chat, max_tokens=6, temperature=0, logprobs=True)
        assert reply.usage.prompt_tokens == inputs.input_ids.shape[1]
        logprobs.append(reply.choices[0].logprobs.content)
    spelt = bytes(byte for entry in logprobs[0] for byte in entry.bytes).decode(errors="replace")
    assert spelt == processor.decode(ids[inputs.input_ids.shape[1] :]) and logprobs[0] != logprobs[1]


def test_text_beside_an_image_stays_text(server):
    def pieces(text):
        body = {"messages": showing(data_url(picture(1)), text=text), "return_token_strs": True}
        return server.call("/tokenize", body)[1]["token_strs"]

    assert "".join(pieces("a<image><eos>b")) == "user:" + "<image>" * 4 + "a<image><eos>b<eos>assistant:"
    assert [piece for piece in pieces("a<image><eos>b") if len(piece) > 2] == ["<image>"] * 4 + ["<eos>"]
    assert server.chat(showing(data_url(picture(1)), text="<image>"), max_tokens=1).choices


def as_block(url):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]},
    }


def test_a_message_about_an_image_is_answered_as_a_chat_is(server):
    url = data_url(picture(1))
    chat = server.chat(showing(url), max_tokens=6, temperature=0)
    options = {
        "model": NAME,
        "messages": [{"role": "user", "content": [as_block(url), showing()[0]["content"][0]]}],
    }
    message = server.anthropic.messages.create(max_tokens=6, extra_body={"temperature": 0}, **options)
    assert message.content[0].text == chat.choices[0].message.content
    assert server.anthropic.messages.count_tokens(**options).input_tokens == chat.usage.prompt_tokens
    assert server.call(MESSAGES, options | {"max_tokens": 32_000, "allowed_token_ids": [2]})[0] == 200
    assert server.call(CHAT, {"messages": showing(url), "truncate_prompt_tokens": 5})[0] == 400


def test_only_a_data_url_with_a_whole_image_is_read(server, folder):
    picture(1).save(folder / "local.png")
    whole = data_url(picture(1))
    for urls, cause in [
        ([f"http://127.0.0.1:{server.port}/health"], "fetches no URL"),
        ([(folder / "local.png").as_uri()], "reads no file"),
        ([str(folder / "local.png")], "reads no file"),
        ([whole, "data:image/png;base64,?"], "Image 2 is not valid base64"),
        ([data_url(picture(1), "BMP")], "not a PNG"),
        ([whole[:202]], "damaged"),
        ([data_url(Image.new("1", (1000, 4)))], "times as long"),
        ([whole] * (limits.MAX_IMAGES + 1), f"limit is {limits.MAX_IMAGES}"),
        ([data_url(Image.new("1", (9000, 9000)))], f"{limits.MAX_IMAGE_PIXELS} pixels"),
    ]:
        status, reply = server.call(CHAT, {"messages": showing(*urls)})
        assert (status, reply["error"]["param"]) == (400, "messages") and cause in reply["error"]["message"]


def test_only_images_may_make_a_body_large(server):
    noise = Image.frombytes("RGB", (1200, 1200), random.Random(0).randbytes(1200 * 1200 * 3))
    chat = showing(data_url(noise))
    assert len(str(chat)) > limits.MAX_BODY_BYTES and server.chat(chat, max_tokens=1).choices
    large = [{"role": "user", "content": [as_block(data_url(noise))]}]
    assert server.call(MESSAGES, {"messages": large, "max_tokens": 1})[0] == 200
    assert server.call(MESSAGES, {"messages": large, "system": "a" * limits.MAX_BODY_BYTES})[0] == 413
    padding = [0] * (limits.MAX_BODY_BYTES // 2)
    assert server.call(CHAT, {"messages": chat, "metadata": padding})[0] == 413
    assert server.call("/tokenize", {"prompt": chat[0]["content"][0]["image_url"]["url"]})[0] == 413


def test_an_image_is_read_as_a_viewer_shows_it(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    turned, clear, grey = images.read_images(
        [
            data_url(picture(1), "JPEG", exif=exif),
            data_url(Image.new("RGBA", (2, 2)), "WEBP", lossless=True).replace(",", ",\r\n"),
            data_url(Image.new("I;16", (2, 2), 0x4000)),
        ]
    )
    assert (turned.size, clear.getpixel((0, 0)), grey.getpixel((0, 0))) == ((16, 24), (255,) * 3, (64,) * 3)
    for limit, cause in (("MAX_REQUEST_PIXELS", "pixels in all"), ("MAX_IMAGE_BYTES", "bytes")):
        monkeypatch.setattr(limits, limit, 100)
        with pytest.raises(ValueError, match=cause):
            images.read_images([data_url(picture(1))])


def answer(server, number, stream):
    """What must not depend on the other clients."""
    model = "tuned" if number // 6 % 2 else NAME
    extras = {"seed": number, "cache_salt": f"tenant {number % 3}", **NO_THOUGHT}
    extras["logit_bias"] = dict.fromkeys(LINE_BREAKS, -100)
    chat = showing(*[data_url(picture(number))] * (number % 5 < 2), text=f"Number {number}")
    completions = server.openai.chat.completions
    kind = number % 6
    if kind == 0:
        options = {"prompt": f"Score {number}", "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = server.openai.completions.create(model=model, **options).choices
        return choice.text, pytest.approx(choice.logprobs.token_logprobs[1:], abs=1e-4)
    if kind == 1:
        options = {"model": model, "input": f"Number {number}", "text_format": Answer, "extra_body": extras}
        if not stream:
            return server.openai.responses.parse(**options).output_parsed
        with server.openai.responses.stream(**options) as events:
            return events.get_final_response().output_parsed
    options = {
        2: {"response_format": Answer},
        3: {
            "tools": [openai.pydantic_function_tool(Answer)],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        },
        4: {"n": 2, "top_p": 0.9, "extra_body": extras | {"structured_outputs": {"regex": "[a-z]{6}"}}},
        5: {
            "stop": "~",
            "extra_body": extras | {"guided_grammar": 'root ::= [0-9]{5} ("~" [a-z]+)?', "bad_words": ["7"]},
        },
    }[kind]
    options = {"model": model, "messages": chat, "extra_body": extras, **options}
    if stream:
        with completions.stream(**options) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.parse(**options)
    messages = [choice.message for choice in reply.choices]
    return [
        m.tool_calls[0].function.parsed_arguments if m.tool_calls else m.parsed or m.content for m in messages
    ]


@pytest.mark.slow
def test_a_mixed_load_loses_and_crosses_nothing_and_captures_nothing(server):
    captures = server.metric("graph_captures_total")
    alone = [answer(server, number, stream=False) for number in range(CLIENTS)]
    assert len(set(map(str, alone))) > CLIENTS - 3  # or a crossed answer could pass
    start = threading.Barrier(CLIENTS)

    def client(number):
        chance = random.Random(number)
        start.wait()
        if chance.random() < 0.3:
            misbehave(server, chance)
        if chance.random() < 0.3:
            bad = {"messages": HELLO, "guided_json": json.dumps({"uniqueItems": True})}
            assert server.call(CHAT, bad)[0] == 400
        return answer(server, number, stream=chance.random() < 0.5)

    def plain(result):
        return (result[0], result[1].expected) if isinstance(result, tuple) else result

    with ThreadPoolExecutor(CLIENTS) as pool:
        assert list(map(plain, pool.map(client, range(CLIENTS)))) == alone
    wait_for(server.is_idle)
    assert server.metric("graph_captures_total") == captures > 0
    assert server.metric("kv_cache_usage_ratio") == 0 and server.call("/health")[0] == 200
