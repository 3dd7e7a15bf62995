"""Text, stop strings and tokens' labels against each kind of tokenizer's own `decode`."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from optimum_gen_hpu.text import detokenizer
from optimum_gen_hpu.text.chat import ChatIds
from optimum_gen_hpu.text.reader import TextReader, TextStream, TokenLabels
from tests.text.support import (
    INVALID,
    KINDS,
    assert_is_the_text,
    decoded,
    ids_of,
    of_kind,
    random_ids,
    shown_ids,
)

pytestmark = pytest.mark.classes("transformers")
ROUNDS = [150, pytest.param(4000, marks=pytest.mark.slow)]
PROMPTS = ["Say", "the sky ", "日本🙂", "a\n", "a<|end|>"]


def random_sequences(kind, rounds):
    """A prompt as the reader gets it, the ids that the text goes on from, and new ids."""
    words = of_kind(kind)
    rng = random.Random(kind)
    for _ in range(rounds):
        prompt = ids_of(words, rng.choice(PROMPTS))
        ids = random_ids(words, rng, rng.randint(1, 10))
        yield (ChatIds(prompt), [], ids) if rng.random() < 0.5 else (prompt, prompt, ids)


def streamed(reader, prompt, ids, **options):
    stream = TextStream(reader, prompt, **options)
    return "".join(map(stream.push, ids)) + stream.close()


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_any_ids_read_as_the_tokenizer_decodes_them(kind, skip, rounds):
    words = of_kind(kind)
    reader = TextReader(words)
    full_stop = words.convert_tokens_to_ids(["."])
    for prompt, context, ids in random_sequences(kind, rounds):
        text = streamed(reader, prompt, ids, skip_special_tokens=skip)
        assert_is_the_text(text, decoded(words, context, ids, skip))
        text = streamed(reader, prompt, ids + full_stop, skip_special_tokens=skip)
        assert text == decoded(words, context, ids + full_stop, skip)
        assert reader.whole(ids) == words.decode(shown_ids(words, ids))


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_the_text_at_the_token_that_completes_it(kind, rounds):
    words = of_kind(kind)
    reader = TextReader(words)
    rng = random.Random(0)
    stopped = 0
    for prompt, context, ids in random_sequences(kind, rounds):
        ids = shown_ids(words, ids)
        text = decoded(words, context, ids)
        start = rng.randrange(len(text) + 1)
        stop = text[start : start + rng.randint(1, 4)]
        if not stop or INVALID in stop:
            continue
        stream = TextStream(reader, prompt, stops=[stop])
        shown = ""
        for count, token in enumerate(ids, 1):
            shown += stream.push(token)
            assert (stream.stop_found == stop) == (stop in decoded(words, context, ids[:count]))
            if stream.stop_found:
                break
        assert shown + stream.close() == text.partition(stop)[0]
        stopped += 1
    assert stopped > rounds / 4


@pytest.mark.parametrize("rounds", ROUNDS)
@pytest.mark.parametrize("kind", KINDS)
def test_labels_and_offsets_agree_with_the_text(kind, rounds):
    words = of_kind(kind)
    reader = TextReader(words)
    for prompt, context, ids in random_sequences(kind, rounds):
        text = decoded(words, context, ids)
        labels = TokenLabels(reader, prompt)
        raw = b""
        offsets = []
        for count, token in enumerate(ids):
            label = labels.label(token)
            offsets.append(labels.advance(token))
            if not shown_ids(words, [token]):
                assert label.text.strip() == words.decode(shown_ids(words, [token], False))
                continue
            raw += label.raw
            if label.text.startswith("bytes:"):
                assert label.text == "bytes:" + "".join(f"\\x{byte:02x}" for byte in label.raw)
                continue
            assert label.text.encode() == label.raw
            assert offsets[-1] == len(decoded(words, context, ids[:count]))
            assert text[offsets[-1] :].startswith((label.text, INVALID))
        assert offsets == sorted(offsets)
        # In an invalid run of fallback bytes, the tokenizer counts every byte as a character.
        if INVALID not in text or "fallback" not in kind:
            assert raw.decode(errors="replace") == text


@pytest.mark.parametrize("kind", ["unigram", "byte fallback"])
def test_a_reply_has_no_leading_space_and_a_completion_keeps_it(kind):
    words = of_kind(kind)
    blue = words.convert_tokens_to_ids(["▁Blue"])
    prompt = ids_of(words, "sky")
    assert streamed(TextReader(words), ChatIds(prompt), blue) == "Blue"
    assert streamed(TextReader(words), prompt, blue) == " Blue"


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_only_a_character_that_was_cut_short_is_left_out(kind):
    words = of_kind(kind)
    reader = TextReader(words)
    ids = ids_of(words, "a龘")
    assert streamed(reader, ChatIds(), ids[:-1]) == "a"
    assert streamed(reader, ids[:-1], ids[-1:]) == "龘"
    assert streamed(reader, ids[:1], ids[-1:]) == INVALID
    assert streamed(reader, ChatIds(), ids_of(words, f"a{INVALID}")) == f"a{INVALID}"


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_library_is_never_left_with_tokens_to_decode_again(kind, monkeypatch):
    """`DecodeStream` keeps every token since its last answer, and decodes them all at each step."""
    answers = []

    class Watched:
        def __init__(self, **options):
            self._stream = decoders.DecodeStream(**options)

        def step(self, backend, token):
            answers.append(self._stream.step(backend, token))
            return answers[-1]

    monkeypatch.setattr(detokenizer, "DecodeStream", Watched)
    words = of_kind(kind)
    reader = TextReader(words)
    for token in set(random_ids(words, random.Random(0), 150)):
        answers.clear()
        streamed(reader, ChatIds(), [token] * 50)
        assert answers.count(None) <= 2
    assert streamed(reader, ChatIds(), ids_of(words, "Blue sky")) == "Blue sky"
    assert answers[-1].endswith("sky")


def test_a_decoder_that_rewrites_earlier_text_does_not_fail_the_stream():
    backend = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}))
    backend.decoder = decoders.Sequence([decoders.Fuse(), decoders.Replace("bc", "XYZ")])
    reader = TextReader(transformers.PreTrainedTokenizerFast(tokenizer_object=backend))
    assert streamed(reader, [0], [0, 1, 2, 0]) == "abca"


def test_a_python_tokenizer_that_drops_half_characters_loses_no_whole_ones():
    words = transformers.ByT5Tokenizer()
    text = "a 日本 🙂 é"
    assert streamed(TextReader(words), ids_of(words, "Say"), [*ids_of(words, text), 9999]) == text
