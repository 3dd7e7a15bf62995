"""What waiting requests hold, and that none can keep another out. The tests hold the engine's steps."""

import contextlib
import gc
import json
import socket
import threading
import tracemalloc
import weakref

import pytest
import transformers
from PIL import ExifTags, Image

from optimum_gen_hpu.engine.engine import PrivateEngine
from optimum_gen_hpu.server import engine_loop, limits
from optimum_gen_hpu.server.chats import set_up_chats
from optimum_gen_hpu.server.images import ImageTokens
from optimum_gen_hpu.text.prompts import PromptEncoder
from tests.server import vision
from tests.server.support import CHAT, HELLO, MARKS, PATIENCE_S, TEXT, outcome, serve_here, wait_for
from tests.server.vision import data_url, picture, showing
from tests.support.models import load

pytestmark = MARKS

SLOTS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save_checkpoint(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def held(folder, device, monkeypatch):
    """A server whose steps do nothing until `go` is set. It notes each call of its processor."""
    model = load(folder).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = set_up_chats(str(folder), {}, model.config, tokenizer, vision.TEMPLATE)
    engine = PrivateEngine(model, tokenizer, max_batch_size=SLOTS, max_model_len=vision.CONTEXT)
    step = engine.step
    process = type(chat.processor).__call__

    def held_step():
        if not server.go.wait(0.01):
            return []
        server.steps.append(step())
        return server.steps[-1]

    def noting(processor, **inputs):
        outputs = process(processor, **inputs)
        server.processed.append(sum(image.getbbox() is not None for image in inputs["images"][0]))
        server.pixels.append(weakref.ref(outputs["pixel_values"]))
        return outputs

    engine.step = held_step
    monkeypatch.setattr(type(chat.processor), "__call__", noting)
    with serve_here(engine, tokenizer, len(tokenizer), chat=chat, max_queue_size=256) as server:
        server.engine, server.go, server.steps = engine, threading.Event(), []
        server.processor, server.processed, server.pixels = chat.processor, [], []
        yield server


def test_a_request_for_every_place_neither_shuts_out_nor_holds_up_another(held):
    body = {"prompt": ["a", "b", "c"], "n": 86, "max_tokens": 400, "ignore_eos": True}
    with contextlib.closing(held.send(TEXT, body)):
        wait_for(lambda: held.engine.stats.waiting == SLOTS + 256)
        other = held.send(TEXT, {"prompt": "d", "max_tokens": 2, "ignore_eos": True})
        wait_for(lambda: held.engine.stats.waiting == SLOTS + 257)
        held.go.set()
        assert outcome(other)[0] == 200
    assert any(delta.output for deltas in held.steps[:3] for delta in deltas)


def test_prompts_that_take_long_to_add_leave_room_for_steps(held, monkeypatch):
    add_request = held.engine.add_request
    steps_before = []

    def noting(*arguments, **options):
        steps_before.append(len(held.steps))
        return add_request(*arguments, **options)

    held.engine.add_request = noting
    monkeypatch.setattr(engine_loop, "_WORK_PER_STEP", 100)
    held.go.set()
    body = {"prompt": list("abcdef"), "max_tokens": 1, "echo": True, "logit_bias": {"7": 1, "8": 1}}
    status, reply = held.call(TEXT, body)
    assert (status, [choice["text"][0] for choice in reply["choices"]]) == (200, body["prompt"])
    assert steps_before[0] == steps_before[1] < steps_before[-1]


def test_requests_with_images_wait_as_files_and_those_that_leave_are_never_processed(held):
    def send(seed):
        return held.send(CHAT, {"messages": showing(data_url(picture(seed))), "max_tokens": 1})

    staying = [send(seed) for seed in range(3 * SLOTS)]
    wait_for(lambda: held.engine.stats.waiting == 2 * SLOTS and held.metric("queue_length") == 3 * SLOTS)
    wait_for(lambda: not any(pixels() is not None for pixels in held.pixels))
    with contextlib.closing(send(9)):
        wait_for(lambda: held.metric("queue_length") == 3 * SLOTS + 1)
    wait_for(lambda: held.metric("queue_length") == 3 * SLOTS)
    assert held.processed == [1] * 2 * SLOTS
    held.go.set()
    assert {outcome(connection)[0] for connection in staying} == {200}
    assert held.processed == [1] * 3 * SLOTS
    wait_for(lambda: held.is_idle() and held.metric("request_bytes") == 0)


def test_a_chat_is_refused_for_its_length_before_its_images_are_processed(held):
    held.go.set()
    chat = showing(*(data_url(picture(seed)) for seed in range(16)))
    room = vision.CONTEXT - held.call("/tokenize", {"messages": chat})[1]["count"]
    held.processed.clear()
    for body in (
        {"messages": chat, "max_tokens": room + 1},
        {"messages": showing(data_url(picture(1)), text="?" * vision.CONTEXT)},
    ):
        status, reply = held.call(CHAT, body)
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert not held.processed  # and the size has been measured already
    status, reply = held.call(CHAT, {"messages": chat, "max_tokens": room, "logit_bias": {"2": 100}})
    assert status == 200 and held.processed == [16]


def test_images_that_exceed_the_context_are_not_processed_to_be_counted_either(held):
    held.processor.patch_size = 1  # 256 tokens for each
    status, reply = held.call("/tokenize", {"messages": showing(*[data_url(picture(1))] * 3)})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded") and not any(held.processed)


@pytest.mark.parametrize("shrinks", [False, True])
def test_images_are_counted_upright_and_as_one_of_several_until_they_are_too_many(folder, shrinks):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = vision.TEMPLATE
    widths = []

    def processor(text, images, **options):
        """A token for each column, or for every other one where several images share a prompt."""
        width = images[0][0].width
        widths.append(width)
        count = width // 2 if shrinks and len(images[0]) > 1 else width
        return tokenizer([text[0].replace("<image>", "<image>" * count)], **options)

    processor.tokenizer = tokenizer
    tokens = ImageTokens(processor, PromptEncoder(tokenizer, len(tokenizer)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    urls = [data_url(Image.new("RGB", (40, 20)), "JPEG", exif=exif), data_url(Image.new("RGB", (60, 20)))]
    assert tokens.at_least(urls, room=5) == (9 if shrinks else 19) and 60 not in widths
    assert tokens.at_least(urls, room=100) == (9 + 29 if shrinks else 19 + 59) and widths.count(20) == 1


def _tools(parameters):
    return {"messages": HELLO, "tools": [{"function": {"name": "f", "parameters": parameters}}]}


@pytest.mark.slow_except("prompts", "rules")
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": ["a" * 400] * 64, "echo": True, "logprobs": 0}),
        (TEXT, {"prompt": "a" * 400, "n": 128, "cache_salt": "salt"}),
        (TEXT, {"prompt": ["a"] * 32, "logit_bias": dict.fromkeys(map(str, range(250)), 1.5)}),
        (CHAT, {**_tools({"examples": [{"a": {}}] * 20_000}), "tool_choice": "none"}),
        (CHAT, {**_tools({"description": "😀" + "a" * 10**6}), "tool_choice": "none"}),
    ],
    ids=["prompts", "sequences", "rules", "values", "wide text"],
)
def test_a_waiting_request_holds_no_more_than_it_is_charged(held, path, body):
    data = json.dumps(body).encode()
    sequences = body.get("n", 1) * (len(body["prompt"]) if isinstance(body.get("prompt"), list) else 1)
    with contextlib.ExitStack() as stack:
        stack.callback(held.send(path, data).close)  # it fills the caches
        wait_for(lambda: held.engine.stats.waiting == sequences)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        stack.callback(held.send(path, data).close)
        wait_for(lambda: held.engine.stats.waiting == 2 * sequences)
        gc.collect()
        taken, _ = tracemalloc.get_traced_memory()
        assert taken <= held.metric("request_bytes") / 2


def test_large_requests_are_refused_while_memory_is_short_and_small_ones_are_not(held, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 10**6)
    with socket.create_connection(("127.0.0.1", held.port), PATIENCE_S) as unfinished:
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 999999\r\n\r\n")
        unfinished.sendall(b" " * 400_000)
        wait_for(lambda: held.metric("request_bytes") == 400_000)
        held.go.set()
        large = {"prompt": ["a" * 400] * 3, "max_tokens": 1}
        status, reply = held.call(TEXT, large)
        assert (status, reply["error"]["code"]) == (429, "queue_full") and "bytes" in reply["error"][
            "message"
        ]
        assert held.call(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
    wait_for(lambda: held.metric("request_bytes") == 0)
    assert held.call(TEXT, large)[0] == 200
