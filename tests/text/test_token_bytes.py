"""One table of token bytes serves generate()'s stop strings and the server's log-probabilities."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.generation import StopStringCriteria

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.text.tokens import TokenBytes
from tests.support.models import FLAN, SMOL, tokenizer

pytestmark = pytest.mark.classes("transformers")


def numbered(pieces):
    return {piece: token for token, piece in enumerate(pieces)}


def byte_fallback():
    """Built as Llama 2's is."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefé", "▁a"]
    backend = Tokenizer(models.BPE(numbered(pieces), [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


def word_piece(pieces=("abc", "##def", "play", "##ing")):
    backend = Tokenizer(models.WordPiece(numbered(["[UNK]", *pieces]), unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]")


def with_added_words():
    backend = Tokenizer(models.BPE(numbered(sorted(pre_tokenizers.ByteLevel.alphabet())), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(["café", "two words"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


CASES = {
    "byte-level": (lambda: tokenizer(SMOL), " naïve 日本 🙂\n<|im_end|>", ""),
    "added words": (with_added_words, "a café, two words", ""),
    "sentencepiece": (lambda: tokenizer(FLAN), "the café", " "),
    "byte fallback": (byte_fallback, "a café 日本\n🙂", " "),
    "wordpiece": (word_piece, "playing abcdef", " "),
}


@pytest.mark.parametrize(("make", "text", "lead"), CASES.values(), ids=CASES)
def test_the_bytes_of_tokens_add_up_to_the_text(make, text, lead):
    words = make()
    ids = words(text, add_special_tokens=False).input_ids
    assert b"".join(map(TokenBytes(words).bytes_of, ids)) == (lead + text).encode()


@pytest.mark.parametrize("name", CASES)
def test_stop_strings_see_every_token_as_transformers_does(name):
    words = CASES[name][0]()
    options = {}
    if versions.STOP_STRINGS_MATCH_BYTES:
        options["stop_string_matching_mode"] = StopStringCriteria._get_stop_string_matching_mode(words)
    texts, ids = StopStringCriteria.clean_tokenizer_vocab(words, **options)
    expected = [text if isinstance(text, bytes) else text.encode() for text in texts]
    assert TokenBytes(words).for_stop_strings() == dict(zip(ids, expected, strict=True))


def test_part_of_a_character_is_spelt_out_and_an_unused_id_is_empty():
    words = byte_fallback()
    table = TokenBytes(words)
    assert table.text_of(words.convert_tokens_to_ids("<0xE6>")) == "bytes:\\xe6"
    assert table.bytes_of(len(words)) == b""


def test_a_vocabulary_without_latin_letters_has_bytes_too():
    table = TokenBytes(word_piece(["日", "##本"]))
    assert [table.text_of(1), table.text_of(2)] == [" 日", "本"]
