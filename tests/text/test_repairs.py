"""Every message reaches the prompt, whatever the template's habits, or the chat is refused."""

import copy
import json
import random

import pytest

from optimum_gen_hpu.text.chat import ChatEncoder
from optimum_gen_hpu.text.formats.model import ModelFormats
from optimum_gen_hpu.text.omissions import IMAGE_PART
from optimum_gen_hpu.text.repairs import Chat
from tests.support.formats import TEMPLATES, tokenizer_for

pytestmark = pytest.mark.classes("transformers")

EOS = 2
TURN = "{{ m.role }}:{{ m.content }}"
ENUM = {"type": "integer", "enum": [1, 2], "default": 2}
TOOLS = [{"type": "function", "function": {"name": "offered", "parameters": {"properties": {"n": ENUM}}}}]


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}" + TURN


# Each replaces how a turn is shown.
HABITS = {
    "reads only the first system turn": "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}",
    "refuses a later system turn": refusing("m.role == 'system' and not loop.first"),
    "has no system turn": refusing(
        "m.role == 'system' or (not loop.first and m.role == loop.previtem.role == 'user')"
    ),
    "wants the user first": refusing("loop.first and m.role == 'assistant'"),
    "refuses a user after a result": refusing(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
    "shows no text beside calls": "{{ m.role }}:{{ m.content if not m.tool_calls }}",
    "shows no text beside or before calls": refusing(
        "not loop.first and m.role == loop.previtem.role == 'assistant'"
    ).replace("m.content", "m.content if not m.tool_calls"),
    "shows the system turn only before a user's last": "{% if m.role != 'system' or "
    "messages[-1].role == 'user' %}" + TURN + "{% endif %}",
    "refuses gaps": refusing(
        "(m.role == 'assistant' and not (m.content or m.tool_calls)) "
        "or (not loop.first and loop.previtem.tool_calls and m.role != 'tool')"
    ),
    "needs a thought": refusing("m.role == 'assistant' and m.reasoning_content is not defined"),
    "adds defaults to a string": "{% for t in tools or [] %}"
    "{% for p in t.function.parameters.properties.values() %}"
    "{{ p.description + (' ' + p.default if p.enum else '') }}{% endfor %}{% endfor %}" + TURN,
}


def with_template(name, template):
    words = copy.deepcopy(tokenizer_for(name))
    words.chat_template = template
    return words


def prompt(words, chat, **options):
    encoder, formats = ChatEncoder(words), ModelFormats(words)
    return encoder.encode(*formats.for_template(chat, formats.boundary(chat), encoder), **options)


def random_chat(rng):
    """With the words that must reach the prompt."""
    said = []

    def word():
        said.append(f"word{len(said)}x")
        return said[-1]

    messages = []
    for role in [
        *rng.choices(["system", "user", "assistant", "calls"], k=rng.randrange(8)),
        rng.choice(["user", "calls"]),
    ]:
        if role != "calls":
            is_empty = role == "assistant" and rng.random() < 0.2
            messages.append({"role": role, "content": "" if is_empty else word()})
            continue
        ids = [f"call_{len(said)}_{number}" for number in range(rng.randint(1, 3))]
        # A call that a length limit has cut short keeps its arguments as text.
        arguments = (rng.choice([{"a": text}, f'{{"a": "{text}']) for text in iter(word, None))
        calls = [{"id": i, "function": {"name": word(), "arguments": next(arguments)}} for i in ids]
        messages.append(
            {"role": "assistant", "content": word() if rng.random() < 0.5 else "", "tool_calls": calls}
        )
        messages += [
            {"role": "tool", "content": word(), "tool_call_id": i} for i in rng.sample(ids, len(ids))
        ]
    return Chat(messages, TOOLS), said


@pytest.mark.parametrize(
    ("name", "habit"), [*((name, None) for name in TEMPLATES), *(("hermes", habit) for habit in HABITS)]
)
def test_every_word_of_any_chat_reaches_the_prompt(name, habit):
    words = with_template(name, TEMPLATES[name].replace(TURN, HABITS.get(habit, TURN)))
    encoder, formats = ChatEncoder(words), ModelFormats(words)
    rng = random.Random(f"{name}{habit}")
    for _ in range(25):
        chat, said = random_chat(rng)
        before = copy.deepcopy(chat)
        text = words.decode(encoder.encode(*formats.for_template(chat, "", encoder)))
        assert [word for word in ("offered", *said) if word not in text] == [] and chat == before
        assert ("tools:[" in text) == (name not in ("deepseek", "described"))


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_a_template_that_shows_all_gets_the_chat_as_it_is(name):
    words = tokenizer_for(name)
    chat, _ = random_chat(random.Random(5))
    messages = [message for message in chat.messages if "tool_calls" not in message]
    assert len(messages) > 3
    expected = words.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert words.decode(prompt(words, Chat(messages, TOOLS))) == expected


def test_a_template_for_one_call_a_turn_shows_each_call_before_its_result():
    calls = [{"id": f"call_{n}", "function": {"name": f"tool{n}", "arguments": {"a": n}}} for n in (1, 2)]
    messages = [
        {"role": "user", "content": "Ask"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "second", "tool_call_id": "call_2"},
        {"role": "tool", "content": "first<eos>", "tool_call_id": "call_1"},
    ]
    ids = prompt(tokenizer_for("llama"), Chat(messages))
    text = tokenizer_for("llama").decode(ids)
    assert text.index("tool2") < text.index("second") < text.index("tool1") < text.index("first<eos>")
    assert ids.count(EOS) == 5


@pytest.mark.parametrize("name", ["deepseek", "hermes"])
def test_our_description_of_tools_has_real_tokens_and_the_users_words_have_none(name):
    words = with_template(name, TEMPLATES["deepseek" if name == "deepseek" else "described"])
    words.add_tokens(["<tool_response>", "</tool_response>"])
    opener = "<|calls|>" if name == "deepseek" else "<tool_call>"
    tools = [{"type": "function", "function": {"name": "f", "description": opener}}]
    ids = prompt(words, Chat([{"role": "user", "content": opener}], tools))
    assert words.decode(ids).count(opener) == 3 and ids.count(words.convert_tokens_to_ids(opener)) == 1


def test_tools_that_the_template_fails_on_are_listed_for_it():
    failing = "{% if tools and tools[0].function.name == 'odd' %}{{ raise_exception('No.') }}{% endif %}"
    words = with_template("glm", failing + TEMPLATES["glm"])
    tool = {"name": "odd", "description": "A"}
    text = words.decode(prompt(words, Chat([{"role": "user", "content": "Hi"}], [{"function": tool}])))
    assert json.dumps(tool) in text and "<tool_call>tool_name<arg_key>" in text


@pytest.mark.parametrize("name", ["hermes", "described"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_results_image_reaches_the_prompt_wherever_the_template_shows_images(name, role):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '[picture]' }}{% endfor %}"
    shown = f"{{% if m.content is not string and m.role in ('user', '{role}') %}}{parts}{{% else %}}"
    words = with_template(
        name, TEMPLATES[name].replace("{{ m.content }}", shown + "{{ m.content }}{% endif %}")
    )
    call = {"id": "a", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "Seen"}, IMAGE_PART], "tool_call_id": "a"},
    ]
    text = words.decode(prompt(words, Chat(messages), expand=words.encode))
    assert text.count("[picture]") == 1 and "Seen" in text and "'image'" not in text
    assert ("tool:Seen[picture]" in text) == ((name, role) == ("hermes", "tool"))


def test_what_no_repair_brings_into_the_prompt_is_refused():
    words = with_template("hermes", "{{ messages[-1].content }}")
    chat = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "a"}]
    for encode in (lambda: prompt(words, Chat(chat)), lambda: ChatEncoder(words).encode(chat)):
        with pytest.raises(ValueError, match="leave a message of the role `assistant` out"):
            encode()
