"""Many clients at once, some of which leave or send rubbish."""

import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server.support import HELLO, MARKS, MESSAGES, NAME, TEXT, favour, wait_for

pytestmark = MARKS

CLIENTS = 64
SETTINGS = [
    {"temperature": 0},
    {"top_p": 0.8, "n": 2},
    {"frequency_penalty": 1, "logprobs": 2},
    {"logit_bias": favour("aé日", 6), "stop": "aa"},
    {"extra_body": {"top_k": 5, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}},
    {"extra_body": {"enable_latency_breakdown": True}},
    {"extra_body": {"allowed_token_ids": list(range(40, 200)), "priority": -1}},
]


def request(number):
    prompt = f"{number} " * (1 + number % 9)
    return {
        "prompt": prompt,
        "seed": number,
        "max_tokens": 4 + number % 5,
        **SETTINGS[number % len(SETTINGS)],
    }


def message(server, number, stream):
    options = {
        "model": NAME,
        "messages": [{"role": "user", "content": request(number)["prompt"]}],
        "max_tokens": 6 + number % 5,
        "stop_sequences": ["aa"],
        "extra_body": {"seed": number, "priority": number % 2},
    }
    if stream:
        with server.anthropic.messages.stream(**options) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**options)
    usage = reply.usage
    return reply.content[0].text, usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens


def answer(server, number, stream):
    if number % 3 == 0:
        return message(server, number, stream)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply, texts = server.text(**request(number), **options), {}
    for part in reply if stream else [reply]:
        for choice in part.choices:
            texts[choice.index] = texts.get(choice.index, "") + choice.text
    return texts, part.usage.total_tokens


def misbehave(server, chance):
    kind = chance.choice(["rubbish", "leave at once", "leave midway"])
    path, prompt = chance.choice([(TEXT, {"prompt": "a"}), (MESSAGES, {"messages": HELLO})])
    if kind == "rubbish":
        assert server.call(path, chance.randbytes(chance.randrange(200)))[0] == 400
        return
    stream = kind == "leave midway" or chance.random() < 0.5
    connection = server.send(path, {**prompt, "max_tokens": 60, "ignore_eos": True, "stream": stream})
    if kind == "leave midway":
        with connection.getresponse() as response:
            assert response.readline().startswith((b"data: ", b"event: "))
    connection.close()


def test_no_request_is_lost_or_crossed_and_no_graph_is_captured(server):
    captures, aborted = (
        server.metric("graph_captures_total"),
        server.metric("finished_samples_total", reason="abort"),
    )
    logged_before = len(server.log.read_text())
    alone = [answer(server, number, stream=False) for number in range(CLIENTS)]
    assert len(set(map(str, alone))) == CLIENTS  # or a crossed answer could pass
    start = threading.Barrier(CLIENTS)

    def client(number):
        chance = random.Random(number)
        start.wait()
        if chance.random() < 0.7:
            misbehave(server, chance)
        return answer(server, number, stream=chance.random() < 0.5)

    with ThreadPoolExecutor(CLIENTS) as pool:
        assert list(pool.map(client, range(CLIENTS))) == alone
    wait_for(server.is_idle)
    assert server.metric("graph_captures_total") == captures > 0
    assert server.metric("finished_samples_total", reason="abort") > aborted
    assert (
        server.metric("kv_blocks") >= server.metric("kv_blocks_cached") > server.metric("kv_blocks_used") == 0
    )
    assert server.call("/health")[0] == 200
    logged = server.log.read_text()[logged_before:].splitlines()
    assert len(logged) >= 2 * CLIENTS and all(re.search(" status=(200|400|499) ", line) for line in logged)
