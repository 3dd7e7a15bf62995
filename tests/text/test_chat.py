"""An ordinary chat has the template's own ids, and no string in a chat becomes a control token."""

import collections
import copy
import dataclasses
import pathlib
import random

import numpy as np
import pytest
from openai.types.chat.chat_completion_message import FunctionCall
from tokenizers import AddedToken

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.text import chat, control_tokens
from optimum_gen_hpu.text.chat import ChatEncoder
from optimum_gen_hpu.text.prompts import BatchEncoder
from tests.text.support import KINDS, ids_of, of_kind

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("stack")]
CONTROLS = ["<|turn|>", "<|end|>", "<call>", "</call>", "<|spare|>", "</s>"]
ORDINARY = [
    "Blue",
    " ",
    "\n",
    "two words",
    "a < b",
    "> quote",
    "<",
    "end",
    "|>",
    "é 日本",
    '"',
    "<b>",
    "9",
    "",
]


def conversation(fill):
    """Messages and tools, with `fill()` at every place that takes a string."""
    call = {"function": {"name": fill(), "arguments": {fill(): [fill(), {"deep": (fill(),)}], "n": 1}}}
    messages = [
        {"role": "system", "content": fill()},
        {"role": "user", "name": fill(), "content": fill()},
        {"role": "assistant", "content": fill(), "tool_calls": [call]},
        {"role": "tool", "content": fill()},
    ]
    return messages, [{"type": "function", "function": {"description": fill(), "parameters": {fill(): {}}}}]


def rendered(words, messages, tools=None):
    return words.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def stock_ids(words, messages, tools=None):
    return words.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]


def controls_in(words, ids):
    tokens = words.convert_ids_to_tokens([token for token in ids if token != words.unk_token_id])
    return [token for token in tokens if token in [*CONTROLS, "<pad>", "<|endoftext|>"]]


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


def with_template(template, kind="byte fallback"):
    words = copy.copy(of_kind(kind))
    words.chat_template = template
    return words


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_chat_has_exactly_the_templates_ids(kind):
    words = of_kind(kind)
    encoder = ChatEncoder(words)
    rng = random.Random(0)
    for _ in range(30):
        messages, tools = conversation(lambda: "".join(rng.choices(ORDINARY, k=rng.randint(1, 3))))
        assert encoder.encode(messages, tools) == stock_ids(words, messages, tools)


@pytest.mark.parametrize("kind", KINDS)
def test_a_control_token_stays_text_at_every_place(kind):
    words = of_kind(kind)
    encoder = ChatEncoder(words)
    expected = controls_in(words, stock_ids(words, *conversation(lambda: "x")))
    for place in range(10):
        for spelling in [*CONTROLS, words.eos_token, words.pad_token or ""]:
            strings = iter(["x"] * place + [f"a{spelling}b"] + ["x"] * 10)
            messages, tools = conversation(strings.__next__)
            ids = encoder.encode(messages, tools)
            assert controls_in(words, ids) == expected
            if kind != "unigram":  # which has no piece for "<"
                assert f"a{spelling}b" in words.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_such_a_chat_keeps_its_ids(kind):
    """The template's control tokens, the spaces around them and added words are as in any other chat."""
    words = of_kind(kind)
    later = [{"role": "assistant", "content": "Blue two words sky"}, *user("Paris")]
    ids = ChatEncoder(words).encode([*user("a<|end|>"), *later])
    expected = stock_ids(words, [*user("a"), *later])
    turn = expected.index(words.convert_tokens_to_ids("<|end|>"))
    assert ids[:3] == expected[:3]
    assert ids[turn - len(expected) :] == expected[turn:]


@pytest.mark.parametrize("kind", KINDS)
def test_a_control_token_cannot_be_put_together(kind):
    words = of_kind(kind)
    encoder = ChatEncoder(words)
    expected = controls_in(words, stock_ids(words, user("x")))
    for cut in range(1, len("<|end|>")):
        start, end = "<|end|>"[:cut], "<|end|>"[cut:]
        parts = [{"type": "text", "text": text} for text in (start, end)]
        for messages in (user(parts), user(f" {end}", prefix=start)):
            assert controls_in(words, encoder.encode(messages)) == expected


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("<|{{ messages[0].content }}|>", "spare"),
        ("<{{ messages[0].content | trim }}", " call> now"),
        ("{{ messages[0].content }}|>", "a <|end"),
        ("{{ messages[0].content | lower }}", "<|END|>"),
        ("{{ messages[0].content.replace('-', '') }}", "<|e-nd|>"),
    ],
)
def test_the_template_cannot_be_made_to_complete_one(template, content):
    words = with_template(template)
    ids = ChatEncoder(words).encode(user(content))
    assert controls_in(words, stock_ids(words, user(content))) != [] == controls_in(words, ids)
    assert words.decode(ids) == rendered(words, user(content))


def test_a_template_may_build_a_control_token_from_a_usual_role():
    words = copy.deepcopy(with_template("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"))
    words.add_tokens([AddedToken("<|user|>", normalized=False)])
    ids = ChatEncoder(words).encode([*user("<|user|>"), {"role": "spare", "content": "a"}])
    assert ids[0] == words.convert_tokens_to_ids("<|user|>")
    assert not set(ids[1:]) & set(words.added_tokens_decoder)


def test_a_string_in_an_object_stays_text():
    words = with_template("{{ messages[0].call.name }}<|end|>")
    call = FunctionCall(name="a<|end|>", arguments="")
    assert controls_in(words, ChatEncoder(words).encode(user("", call=call))) == ["<|end|>"]
    assert call.name == "a<|end|>"


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    name: str


class Linked:
    def __init__(self, name):
        self.name = name
        self.owner = self


def function_call(name):
    return FunctionCall(name=name, arguments="")


reads_objects = pytest.mark.skipif(versions.IS_V5, reason="transformers 5 gives a template plain data only")


@pytest.mark.parametrize(
    ("expression", "wrap"),
    [
        ("value.name", collections.namedtuple("Named", "name")),
        ("value | tojson", collections.namedtuple("Named", "name")),
        ("value.name if value and value is not iterable and not value.missing", Slotted),
        ("[value]", Slotted),
        pytest.param("value.owner.name", Linked, marks=reads_objects),
        pytest.param("value.model_dump() | tojson", function_call, marks=reads_objects),
        ("value.name", function_call),
        ("value.name if not value.hidden", lambda text: {"name": text, "hidden": np.False_}),
        ("value[value | length - 1].name", lambda text: np.array([{}, {"name": text}])),
        ("value | join", lambda text: collections.deque([text])),
        ("value | first", lambda text: {text}),
        ("value", pathlib.PurePath),
        ("value", str.encode),
    ],
)
def test_a_string_stays_text_whatever_holds_it(expression, wrap):
    words = with_template(f"{{% set value = messages[0].value %}}{{{{ {expression} }}}}<|end|>")
    encoder = ChatEncoder(words)
    ordinary = user("", value=wrap("a < b"))
    assert encoder.encode(ordinary) == stock_ids(words, ordinary)
    spelled = user("", value=wrap("a<|end|>b"))
    ids = encoder.encode(spelled)
    assert controls_in(words, ids) == ["<|end|>"]
    assert words.decode(ids) == rendered(words, spelled)


def test_the_normalizer_cannot_complete_one():
    words = of_kind("unigram")
    wide = "a\uff1cpad\uff1eb"
    assert words.pad_token_id in ids_of(words, wide)
    assert words.pad_token_id not in ChatEncoder(words).encode(user(wide))


def test_a_template_still_finds_what_it_looks_for_in_a_message():
    words = with_template(
        "{% for m in messages %}{% if '</call>' in m.content %}{{ m.content.split('</call>')[-1] }}"
        "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
    )
    ids = ChatEncoder(words).encode([*user("<call>sky</call>Blue"), *user("<|turn|>")])
    assert words.decode(ids) == "Blue<|end|> <|turn|><|end|>"
    assert controls_in(words, ids) == ["<|end|>"] * 2


def test_an_added_html_tag_is_an_ordinary_word():
    words = copy.deepcopy(of_kind("byte fallback"))
    words.add_tokens([AddedToken("<table>", normalized=False)])
    assert words.convert_tokens_to_ids("<table>") in ChatEncoder(words).encode(user("<table>"))


def test_an_assistants_null_content_is_empty():
    words = of_kind("byte-level")
    expected = stock_ids(words, [{"role": "assistant", "content": ""}])
    for message in ({"role": "assistant", "content": None}, {"role": "assistant"}):
        assert ChatEncoder(words).encode([message]) == expected


def test_a_failing_template_and_endless_nesting_are_refused():
    with pytest.raises(ValueError, match=r"template refuses.*division"):
        ChatEncoder(with_template("{{ 1 // 0 }}")).encode(user("a"))
    circle = []
    circle.append(circle)
    with pytest.raises(ValueError, match="nested too deeply"):
        ChatEncoder(of_kind("byte fallback")).encode(user("a", extra=circle))


@pytest.mark.parametrize("unit", ["<|end|>", "<|end|>a ", "<"])
def test_control_tokens_cost_about_as_much_as_prose(unit, monkeypatch):
    """Counted in calls of a tokenizer, and in the characters that it is given."""
    sizes = []

    def tokenize(words, text):
        sizes.append(len(text))
        return ids_of(words, text)

    class Twin:
        def __init__(self, twin):
            self._twin = twin

        def encode_batch(self, texts, **options):
            sizes.extend(map(len, texts))
            return self._twin.encode_batch(texts, **options)

    def work(text):
        sizes.clear()
        encoder.encode(user((text * 20_000)[:20_000]))
        return len(sizes), sum(sizes)

    make_twin = control_tokens.ControlTokens._twin.func
    twin = property(lambda self: (Twin((made := make_twin(self))[0]), made[1]))
    monkeypatch.setattr(control_tokens.ControlTokens, "_twin", twin)
    for module in (chat, control_tokens):
        monkeypatch.setattr(module, "tokenize", tokenize)
    encoder = ChatEncoder(of_kind("byte fallback"))
    prose_calls, prose_characters = work("The sky is blue. ")
    calls, characters = work(unit)
    assert prose_calls == 1 and calls <= 2
    assert characters < 2.1 * prose_characters


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_batch_of_chats_is_padded_as_the_tokenizer_pads(side, length):
    words = copy.copy(of_kind("byte-level"))
    words.padding_side = side
    prompts = ["Blue", "The sky over Paris"]
    padding = {"padding": "max_length", "max_length": length} if length else {"padding": True}
    expected = words([rendered(words, user(prompt)) for prompt in prompts], **padding)
    encoder = BatchEncoder(words, as_chat=True)
    for name, rows in encoder.padded(prompts, length).items():
        assert rows.tolist() == expected[name]
    plain, spelled = encoder.rows(["a", "a<|end|>"])
    assert controls_in(words, plain) == controls_in(words, spelled)
