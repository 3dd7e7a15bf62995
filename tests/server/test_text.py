"""Every field that shows text or tokens, whole and streamed, against each kind of tokenizer."""

import random

import pytest

from optimum_gen_hpu import Engine
from optimum_gen_hpu.engine.outputs import Logprob
from optimum_gen_hpu.server.protocols.completions import _top_logprobs
from optimum_gen_hpu.text.prompts import PromptEncoder
from optimum_gen_hpu.text.reader import TextReader, TokenLabels
from tests.server.support import CHAT, HELLO, MARKS, TEXT, events, serve_here
from tests.support.models import load
from tests.text.support import (
    INVALID,
    KINDS,
    SPARE_ROWS,
    assert_is_the_text,
    decoded,
    favouring,
    of_kind,
    save_checkpoint,
    shown_ids,
)

pytestmark = MARKS
PROMPT = "Say é"


class Served:
    def __init__(self, client, words, outputs):
        self.words = words
        self._client = client
        self._outputs = outputs

    def choice(self, path, rng, **fields):
        """The whole choice, its streamed parts, and the engine's output for it."""
        body = {
            "seed": 0,
            "max_tokens": 8,
            "ignore_eos": True,
            "logit_bias": favouring(self.words, rng),
            **fields,
        }
        [whole] = self._client.call(path, body)[1]["choices"]
        output = self._outputs[-1]
        chunks = events(self._client.call(path, {**body, "stream": True})[1])
        return whole, [chunk["choices"][0] for chunk in chunks], output


@pytest.fixture(scope="module", params=KINDS[:3])
def served(request, tmp_path_factory, device):
    words = of_kind(request.param)
    model = load(save_checkpoint(tmp_path_factory.mktemp("text"), request.param)).to(device)
    engine = Engine(model, words, max_batch_size=1, max_model_len=64)
    outputs = []
    step = engine.step

    def recording_step():
        deltas = step()
        outputs.extend(delta.output for delta in deltas if delta.output)
        return deltas

    engine.step = recording_step
    with serve_here(engine, words, len(words) + SPARE_ROWS) as client:
        yield Served(client, words, outputs)


@pytest.mark.slow_except("byte fallback")
def test_a_chats_content_and_bytes_are_the_tokenizers(served):
    words = served.words
    rng = random.Random(0)
    blue = words.encode("a Blue", add_special_tokens=False)[-1]
    for more in ({}, {}, {"logit_bias": {blue: 100}}):
        whole, parts, output = served.choice(CHAT, rng, messages=HELLO, logprobs=True, top_logprobs=2, **more)
        expected = decoded(words, [], output.token_ids)
        content = whole["message"]["content"]
        assert_is_the_text(content, expected)
        assert "".join(part["delta"].get("content", "") for part in parts) == content
        entries = whole["logprobs"]["content"]
        streamed = [entry for part in parts[1:] for entry in part["logprobs"]["content"]]
        assert [(e["token"], e["bytes"]) for e in streamed] == [(e["token"], e["bytes"]) for e in entries]
        shown = [e for e, token in zip(entries, output.token_ids, strict=True) if shown_ids(words, [token])]
        raw = b"".join(bytes(entry["bytes"]) for entry in shown)
        if INVALID not in expected:
            assert raw.decode() == content
        for top, token in zip(entries[0]["top_logprobs"], output.logprobs[0].top, strict=True):
            assert bytes(top["bytes"]).decode(errors="replace") == decoded(words, [], [token], False)
    assert content == words.decode([blue] * 8)


def test_a_completions_text_tokens_and_offsets_are_the_tokenizers(served):
    words = served.words
    rng = random.Random(1)
    for _ in range(3):
        whole, parts, output = served.choice(TEXT, rng, prompt=PROMPT, logprobs=2)
        prompt = output.prompt_token_ids
        ids = output.token_ids
        assert_is_the_text(whole["text"], decoded(words, prompt, ids))
        assert "".join(part["text"] for part in parts) == whole["text"]
        fields = whole["logprobs"]
        for name in ("tokens", "text_offset"):
            assert [value for part in parts for value in part["logprobs"][name]] == fields[name]
        for count, token in enumerate(fields["tokens"]):
            assert fields["top_logprobs"][count][token] == fields["token_logprobs"][count]
            if shown_ids(words, [ids[count]]) and not token.startswith("bytes:"):
                assert token == decoded(words, prompt, [ids[count]])
                assert fields["text_offset"][count] == len(PROMPT + decoded(words, prompt, ids[:count]))


def test_of_tokens_that_read_alike_the_likeliest_is_listed():
    words = of_kind("byte fallback")
    piece, byte, chosen = words.convert_tokens_to_ids(["a", "<0x61>", "b"])
    entry = Logprob(chosen, -3.0, {piece: -1.0, byte: -2.0})
    assert _top_logprobs(TokenLabels(TextReader(words), [piece]), entry, 2) == {"a": -1.0, "b": -3.0}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "python"])
def test_an_echos_offsets_point_into_the_prompt_as_it_was_sent(kind):
    words = of_kind(kind)
    encoder = PromptEncoder(words, len(words))
    for text in ("Blue<|turn|>sky<|end|>e Paris", " Blue sky"):
        offsets = encoder.offsets(text, True)
        assert offsets == sorted(offsets) and offsets[0] == 0
        for token, offset in zip(encoder.encode(text), offsets, strict=True):
            piece = words.convert_ids_to_tokens(token).strip("▁Ġ")
            assert piece in ("<s>", "</s>") or text[offset:].lstrip().startswith(piece)
