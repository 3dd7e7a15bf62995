"""The parts of a text stream: the detokenizer for Python tokenizers, and the stop scanner."""

import random

import pytest
import tokenizers

from optimum_gen_hpu.text.detokenizer import WindowDetokenizer
from optimum_gen_hpu.text.reader import StopScanner
from tests.support.models import FLAN, GPT2, SMOL, tokenizer

pytestmark = pytest.mark.classes("transformers")
TEXT = " naïve café, 你好世界 👩‍👩‍👧 done. " + "龘靐齉" * 20


def pieces(decode, prompt, ids):
    detokenizer = WindowDetokenizer(decode, prompt)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize(("name", "text"), [(GPT2, TEXT), (SMOL, TEXT), (FLAN, " spaces come from context")])
def test_pieces_add_up_to_the_text_and_hold_whole_characters(name, text):
    words = tokenizer(name)
    prompt, ids = (words(part, add_special_tokens=False)["input_ids"] for part in ("Say", text))
    assert "".join(pieces(words.decode, prompt, ids)) == text
    for cut in range(1, len(ids)):
        assert text.startswith("".join(pieces(words.decode, prompt, ids[:cut])))


def test_byte_fallback_tokens_which_decode_all_or_nothing():
    def decode(ids):
        return tokenizers.decoders.ByteFallback().decode([f"<0x{byte:02X}>" for byte in ids])

    assert "".join(pieces(decode, list("好好".encode()), TEXT.encode())) == TEXT


@pytest.mark.parametrize("prompt", ["😀!", "龘龘", "a"])
def test_a_leading_space_survives_any_prompt(prompt):
    def decode(ids):
        return bytes(ids).decode(errors="replace").removeprefix(" ")  # as SentencePiece does

    assert "".join(pieces(decode, list(prompt.encode()), b" hello")) == " hello"


@pytest.mark.parametrize("data", [b"plain " * 500, b"\xe4" * 3000, random.Random(0).randbytes(3000)], ids=len)
def test_the_cost_is_linear_even_for_invalid_bytes(data):
    decoded = []

    def decode(ids):
        decoded.append(len(ids))
        return bytes(ids).decode(errors="replace")

    assert "".join(pieces(decode, [], data + b".")) == (data + b".").decode(errors="replace")
    assert max(decoded) < 80 and len(decoded) < 3 * len(data)


@pytest.mark.parametrize("seed", range(50))
def test_no_part_of_a_stop_string_is_shown(seed):
    rng = random.Random(seed)
    stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
    chunks = ["".join(rng.choices("abc", k=rng.randint(0, 3))) for _ in range(15)]
    text, scanner, shown = "".join(chunks), StopScanner(stops, include_stop=False), ""
    for chunk in chunks:
        shown += scanner.push(chunk, may_stop=True) if scanner.found is None else ""
    matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert shown + scanner.flush() == (text[: min(matches)[1]] if matches else text)
    assert (scanner.found is not None) == bool(matches)


@pytest.mark.parametrize("include_stop", [False, True])
def test_a_stop_string_matches_with_and_without_the_hidden_text(include_stop):
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abX", k=rng.randint(1, 4))) for _ in range(2)]
        chunks = rng.choices(["a", "b", "ab", "", "X", "XX"], k=8)  # the capitals are hidden
        scanner = StopScanner(stops, include_stop)
        shown = ""
        for count, chunk in enumerate(chunks, 1):
            shown += scanner.push(chunk, may_stop=True, is_shown="X" not in chunk)
            whole = "".join(chunks[:count])
            visible = whole.replace("X", "")
            matches = [
                tuple(
                    len(text[:at].replace("X", "")) for at in (text.index(stop) + len(stop), text.index(stop))
                )
                for text in (whole, visible)
                for stop in stops
                if stop in text
            ]
            assert (scanner.found is not None) == bool(matches)
            if matches:
                break
        assert shown + scanner.flush() == (visible[: min(matches)[not include_stop]] if matches else visible)
