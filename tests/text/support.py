"""A tokenizer of each kind, random ids for them, and what the tokenizer itself makes of those."""

import copy
import functools
import itertools

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.models import FLAN, GPT2, save_tiny, tokenizer

INVALID = "\ufffd"
SPARE_ROWS = 8  # of a model's head, beyond the tokenizer's vocabulary
TEMPLATE = (
    "{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}\n"
    "{{ m.prefix }}{{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|end|>\n{% endfor %}<|turn|>assistant\n"
)
_LETTER_OF = bytes_to_unicode()
_BYTE_OF = {letter: byte for byte, letter in _LETTER_OF.items()}
_DIVIDER = "~divider~"
_WORDS = ["Blue", "Paris", "sky", "user", "end"]
_SAMPLES = [" Blue sky", "Paris", "\n", " ", "  ", "é", " 日本", "🙂", INVALID, "two words", "a.b"]


def _llama(first_only=False):
    """Built as Llama 2's is. The newer form puts a space only before the first part of a text."""
    letters = [chr(code) for code in range(0x21, 0x7F)]
    stems = [f"{space}{word}"[:end] for word in _WORDS for space in ("▁", "") for end in range(2, 7)]
    stems = list(dict.fromkeys(stems))
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, "é", *stems]
    pieces.append(INVALID)
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [(stem[:-1], stem[-1]) for stem in sorted(stems, key=lambda stem: stem[0] != "▁")]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if first_only:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


class PythonBytes(transformers.PreTrainedTokenizer):
    """A byte-level tokenizer without a Rust backend, which fails on an id that it does not have."""

    byte_decoder = _BYTE_OF

    def __init__(self):
        self._pieces = list(_BYTE_OF)
        super().__init__(eos_token="</s>")

    @property
    def vocab_size(self):
        return len(self._pieces)

    def get_vocab(self):
        return {piece: token for token, piece in enumerate(self._pieces)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [_LETTER_OF[byte] for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return self._pieces.index(token) if token in self._pieces else None

    def _convert_id_to_token(self, index):
        return self._pieces[index]

    def convert_tokens_to_string(self, tokens):
        return bytes(_BYTE_OF.get(letter, 32) for letter in "".join(tokens)).decode(errors="replace")

    def _decode(self, token_ids, skip_special_tokens=False, **_):
        """Without the spaces that transformers 4 puts around added tokens."""
        return self.convert_tokens_to_string(self.convert_ids_to_tokens(token_ids, skip_special_tokens))


_MAKERS = {
    "byte-level": lambda: copy.deepcopy(tokenizer(GPT2)),
    "unigram": lambda: copy.deepcopy(tokenizer(FLAN)),
    "byte fallback": _llama,
    "byte fallback, first only": functools.partial(_llama, first_only=True),
    "python": PythonBytes,
}
KINDS = list(_MAKERS)


@functools.cache
def of_kind(kind):
    """With special tokens, control tokens that are not marked as special, and an ordinary added word."""
    words = _MAKERS[kind]()
    special = [AddedToken(text, special=True, normalized=False) for text in ("<|turn|>", "<|end|>")]
    words.add_tokens(special, special_tokens=True)
    plain = ("<call>", "</call>", "<|spare|>", "two words")
    words.add_tokens([AddedToken(text, normalized=False) for text in plain])
    words.chat_template = TEMPLATE
    return words


def ids_of(words, text):
    return words(text, add_special_tokens=False).input_ids


@functools.cache
def _facts(words):
    """The vocabulary's size, its special ids, and the ids of single bytes."""
    vocabulary = words.get_vocab()
    if "<0x80>" in vocabulary:
        single = [vocabulary[f"<0x{byte:02X}>"] for byte in range(256)]
    else:
        single = [vocabulary[letter] for letter in _BYTE_OF if letter in vocabulary]
    return len(words), {i for i, token in words.added_tokens_decoder.items() if token.special}, single


def special_ids(words):
    return _facts(words)[1]


def random_ids(words, rng, parts):
    """Any ids that a head can give, with many that are special, added, unknown or part of a character."""
    size, special, single = _facts(words)
    draws = [
        lambda: [rng.randrange(size)],
        lambda: [rng.randrange(size - 6, size + SPARE_ROWS)],
        lambda: [rng.choice(sorted(special))],
        lambda: [rng.choice(single)],
        lambda: ids_of(words, rng.choice(_SAMPLES)),
        lambda: ids_of(words, rng.choice(_SAMPLES))[1:],
        lambda: ids_of(words, rng.choice(_SAMPLES))[:-1],
    ]
    return [token for _ in range(parts) for token in rng.choice(draws)()]


def shown_ids(words, ids, skip_special_tokens=True):
    size, special, _ = _facts(words)
    return [token for token in ids if token < size and not (skip_special_tokens and token in special)]


def decoded(words, prompt, ids, skip_special_tokens=True):
    """What the ids add to the prompt's text, by the tokenizer's `decode`.

    That takes back a run's valid fallback bytes when an invalid one follows, which a stream cannot. So a
    divider goes in behind them.
    """
    ids = [*prompt, *shown_ids(words, ids, skip_special_tokens)]
    divided = []
    has_fallback = words.convert_ids_to_tokens(3) == "<0x00>"
    for is_byte, group in itertools.groupby(ids, lambda token: has_fallback and 3 <= token < 259):
        run = list(group)
        try:
            bytes(token - 3 for token in run if is_byte).decode()
        except UnicodeDecodeError as error:
            if error.start:
                run[error.start : error.start] = words.convert_tokens_to_ids(list(_DIVIDER))
        divided += run
    return _decode(words, divided).replace(_DIVIDER, "")[len(_decode(words, list(prompt))) :]


def assert_is_the_text(text, expected):
    """A last character that was cut short is left out, where the tokenizer shows it as invalid."""
    assert expected.startswith(text)
    assert not expected[len(text) :].strip(INVALID)


def _decode(words, ids):
    return words.decode(ids, clean_up_tokenization_spaces=False) if ids else ""


def save_checkpoint(folder, kind):
    """A tiny model with spare rows, whose generation config names another EOS than the tokenizer does."""
    words = of_kind(kind)
    save_tiny(folder, "llama", {"vocab_size": len(words) + SPARE_ROWS, "num_hidden_layers": 1})
    transformers.GenerationConfig(eos_token_id=words.convert_tokens_to_ids("<|spare|>")).save_pretrained(
        folder
    )
    return folder


def favouring(words, rng):
    """Biases under which a random model draws from `random_ids`."""
    return dict.fromkeys(random_ids(words, rng, 12), 50)
