"""Rewrites a chat wherever its template would refuse a part of it, or leave that part out.

Each repair has a small chat that needs it. A template gets only the repairs that make it show their chats.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from .chat import ChatEncoder
from .omissions import IMAGE_PART

Json = dict[str, Any]
SHORT_ID_LENGTH = 9
_FILLER = "..."  # a turn that says nothing; some templates refuse an empty one


class Chat(NamedTuple):
    messages: list[Json]
    tools: list[Json] | None = None


Repair = Callable[[Chat], Chat]


class Repairs:
    def __init__(self, encoder: ChatEncoder) -> None:
        self.needed: list[Repair] = []
        # One repair may work only together with a later one, so the list is tried twice.
        for repair, chat in [*_REPAIRS.items()] * 2:
            with_it = _in_order([repair, *self.needed])
            if not _shows(encoder, self.apply(chat)) and _shows(encoder, _applied(with_it, chat)):
                self.needed = with_it
        self.shows_calls = _shows(encoder, self.apply(_LOOP))

    def apply(self, chat: Chat) -> Chat:
        return _applied(self.needed, chat)

    def fit(self, chat: Chat, encoder: ChatEncoder) -> Chat:
        """A template may fail only on some order of turns. That chat gets one more repair, if one helps."""
        further = ({repair, taking_turns} for repair in _REPAIRS if repair not in self.needed)
        tried: list[Chat] = []
        for more in [set(), *further]:
            repaired = _applied(_in_order(more.union(self.needed)), chat)
            if repaired not in tried and _shows(encoder, repaired):
                return repaired
            tried.append(repaired)
        return tried[0]


def _in_order(repairs: Collection[Repair]) -> list[Repair]:
    return [repair for repair in _REPAIRS if repair in repairs]


def _shows(encoder: ChatEncoder, chat: Chat) -> bool:
    try:
        return encoder.left_out(*chat) is None
    except ValueError:
        return False


def _applied(repairs: list[Repair], chat: Chat) -> Chat:
    for repair in repairs:
        chat = repair(chat)
    return chat


def joined(*contents: str | list[Json]) -> str | list[Json]:
    """One content for several, with a blank line between them."""
    filled = list(filter(None, contents))
    if all(isinstance(content, str) for content in filled):
        return "\n\n".join(map(str, filled))
    parts = (part for content in filled for part in [_text("\n\n"), *_parts(content)])
    return list(parts)[1:]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _parts(content: str | list[Json]) -> list[Json]:
    return [_text(content)] if isinstance(content, str) else content


# Tools


def _each_schema(chat: Chat, change: Callable[[Json], Json]) -> Chat:
    """Changes each function, and each of its parameters at any depth."""

    def changed(node: object) -> object:
        if not isinstance(node, dict):
            return node
        inner = {key: changed(node[key]) for key in ("parameters", "items") if key in node}
        if isinstance(node.get("properties"), dict):
            inner["properties"] = {name: changed(value) for name, value in node["properties"].items()}
        return change(node | inner)

    return chat._replace(tools=chat.tools and [t | {"function": changed(t["function"])} for t in chat.tools])


def with_descriptions(chat: Chat) -> Chat:
    return _each_schema(chat, lambda node: node | {"description": node.get("description") or ""})


def with_a_list_of_tools(chat: Chat) -> Chat:
    """Some templates show calls only beside a list of tools, though it be empty."""
    has_calls = any(message.get("tool_calls") for message in chat.messages)
    return chat._replace(tools=[]) if has_calls and chat.tools is None else chat


def defaults_as_text(chat: Chat) -> Chat:
    """gpt-oss's template adds the default of an `enum` or a `oneOf` to a string."""

    def change(node: Json) -> Json:
        is_added = node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str)
        return node | {"default": json.dumps(node["default"])} if is_added else node

    return _each_schema(chat, change)


# Calls


def _each_call(chat: Chat, change: Callable[[Json, int], Json]) -> Chat:
    """`change` gets each call and its number. A result follows its call's new id."""
    ids: dict[str, str] = {}
    count = 0
    turns = []
    for message in chat.messages:
        turn = dict(message)
        if calls := message.get("tool_calls"):
            turn["tool_calls"] = [change(call, count + number) for number, call in enumerate(calls)]
            ids |= {old["id"]: new["id"] for old, new in zip(calls, turn["tool_calls"], strict=True)}
            count += len(calls)
        if message.get("tool_call_id") in ids:
            turn["tool_call_id"] = ids[message["tool_call_id"]]
        turns.append(turn)
    return chat._replace(messages=turns)


def _each_arguments(chat: Chat, change: Callable[[object], object]) -> Chat:
    def changed(call: Json, _: int) -> Json:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return _each_call(chat, changed)


def arguments_as_text(chat: Chat) -> Chat:
    return _each_arguments(chat, lambda a: a if isinstance(a, str) else json.dumps(a, ensure_ascii=False))


def arguments_as_objects(chat: Chat) -> Chat:
    """Those of a call that was cut short are no JSON."""
    return _each_arguments(chat, lambda given: given if isinstance(given, dict) else {"arguments": given})


def ids_with_names(chat: Chat) -> Chat:
    """Kimi's template writes only a call's id, which must have this form."""
    return _each_call(
        chat, lambda call, number: call | {"id": f"functions.{call['function']['name']}:{number}"}
    )


def short_ids(chat: Chat) -> Chat:
    """Mistral's templates refuse any other, and a conversation may have begun with another model."""

    def short(given: str) -> str:
        fits = re.fullmatch(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}", given)
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:SHORT_ID_LENGTH]

    return _each_call(chat, lambda call, _: call | {"id": short(call["id"])})


def one_call_a_turn(chat: Chat) -> Chat:
    """Each call is followed by its result."""
    turns: list[Json] = []
    waiting: dict[str, Json] = {}  # the latest turn's calls that have not been shown, by id
    for message in chat.messages:
        if message["role"] != "tool":
            turns += waiting.values()
            waiting = {}
        if len(calls := message.get("tool_calls", ())) > 1:
            # The turn's text and reasoning go with its first call.
            heads = [message, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            for number, (head, call) in enumerate(zip(heads, calls, strict=True)):
                waiting[f"{number}" if call["id"] in waiting else call["id"]] = head | {"tool_calls": [call]}
            continue
        if waiting:
            answered = message.get("tool_call_id")
            turns.append(waiting.pop(answered if answered in waiting else next(iter(waiting))))
        turns.append(message)
    return chat._replace(messages=[*turns, *waiting.values()])


def text_before_its_calls(chat: Chat) -> Chat:
    turns = []
    for message in chat.messages:
        if message.get("tool_calls") and message["content"]:
            turns += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            turns.append(message)
    return chat._replace(messages=turns)


def text_with_the_result(chat: Chat) -> Chat:
    """For a template that shows no text beside calls, and takes no turn of text before them either."""
    turns = list(chat.messages)
    for number, message in enumerate(turns[:-1]):
        result = turns[number + 1]
        if message.get("tool_calls") and message["content"] and result["role"] == "tool":
            said = joined(
                "The assistant wrote with this call:", message["content"], "Result:", result["content"]
            )
            turns[number : number + 2] = message | {"content": ""}, result | {"content": said}
    return chat._replace(messages=turns)


# Turns


def with_empty_thoughts(chat: Chat) -> Chat:
    thought = {"reasoning_content": ""}
    return chat._replace(messages=[thought | m if m["role"] == "assistant" else m for m in chat.messages])


def images_after_results(chat: Chat) -> Chat:
    """The images of a turn's results go into a user's turn after the last of them."""
    turns: list[Json] = []
    images: list[Json] = []
    for message, following in zip(chat.messages, [*chat.messages[1:], {}], strict=True):
        if message["role"] == "tool" and isinstance(parts := message["content"], list):
            images += [part for part in parts if part == IMAGE_PART]
            text = "".join(part.get("text", "[The image follows.]") for part in parts)
            message = message | {"content": text}
        turns.append(message)
        if images and following.get("role") != "tool":
            turns.append({"role": "user", "content": images})
            images = []
    return chat._replace(messages=turns)


def one_opening_system_turn(chat: Chat) -> Chat:
    roles = [message["role"] for message in chat.messages]
    count = next((number for number, role in enumerate(roles) if role != "system"), len(roles))
    if count < 2:
        return chat
    content = joined(*(message["content"] for message in chat.messages[:count]))
    return chat._replace(messages=[chat.messages[0] | {"content": content}, *chat.messages[count:]])


def later_system_turns_as_users(chat: Chat) -> Chat:
    """They stay in their place, so that the prompt before them is still cached."""
    later = system_turns_as_users(Chat(chat.messages[1:])).messages
    return chat._replace(messages=[*chat.messages[:1], *later])


def system_turns_as_users(chat: Chat) -> Chat:
    return chat._replace(
        messages=[m | {"role": "user"} if m["role"] == "system" else m for m in chat.messages]
    )


def taking_turns(chat: Chat) -> Chat:
    """The user speaks first, and neither side twice in a row."""
    turns: list[Json] = []
    for message in chat.messages:
        role, last = message["role"], turns[-1] if turns else {"role": "system"}
        if role == "assistant" and last["role"] == "system":
            turns.append({"role": "user", "content": _FILLER})
        if role in ("user", "assistant") and role == last["role"] and not last.get("tool_calls"):
            turns[-1] = last | message | {"content": joined(last["content"], message["content"])}
        else:
            turns.append(message)
    return chat._replace(messages=turns)


def without_gaps(chat: Chat) -> Chat:
    """No assistant's turn is empty, and no turn's calls are left without any result."""
    turns = []
    for message, following in zip(chat.messages, [*chat.messages[1:], None], strict=True):
        calls = message.get("tool_calls", ())
        is_empty = message["role"] == "assistant" and following and not (calls or message["content"])
        turns.append(message | {"content": _FILLER} if is_empty else message)
        if following and following["role"] != "tool":
            turns += [{"role": "tool", "content": _FILLER, "tool_call_id": call["id"]} for call in calls]
    return chat._replace(messages=turns)


def assistant_after_results(chat: Chat) -> Chat:
    turns: list[Json] = []
    for message in chat.messages:
        if message["role"] == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": _FILLER})
        turns.append(message)
    return chat._replace(messages=turns)


def _tool(parameter: Json, **described: str) -> list[Json]:
    parameters = {"type": "object", "properties": {"a": parameter | described}, "required": ["a"]}
    return [{"type": "function", "function": {"name": "probe", **described, "parameters": parameters}}]


def _calling(*ids: str, text: str = "", arguments: object = None, result: object = "A") -> list[Json]:
    function = {"name": "probe", "arguments": arguments or {"a": "b"}}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids or ["abcdefghi"]]
    results = [{"role": "tool", "content": result, "tool_call_id": c["id"], "name": "probe"} for c in calls]
    return [_USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "A"} for role in ("system", "user", "assistant"))
TOOLS = _tool({"type": "string"}, description="A")
_LOOP = Chat(_calling(), TOOLS)
_TEXT_AND_CALL = Chat([*_calling(text="A"), _ASSISTANT, _USER], TOOLS)
# In the order in which they apply.
_REPAIRS: dict[Repair, Chat] = {
    with_descriptions: Chat([_USER], _tool({"type": "string"})),
    defaults_as_text: Chat(
        [_USER], _tool({"type": "integer", "enum": [1, 2], "default": 1}, description="A")
    ),
    with_a_list_of_tools: Chat(_calling()),
    without_gaps: Chat([*_calling()[:2], _USER, _ASSISTANT | {"content": ""}, _USER], TOOLS),
    arguments_as_text: _LOOP,
    arguments_as_objects: Chat(_calling(arguments='{"a'), TOOLS),
    ids_with_names: _LOOP,
    short_ids: Chat(_calling("call_0123456789"), TOOLS),
    images_after_results: Chat(_calling(result=[_text("A"), IMAGE_PART]), TOOLS),
    one_opening_system_turn: Chat([_SYSTEM, _SYSTEM, _USER]),
    later_system_turns_as_users: Chat([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER, _SYSTEM, _USER]),
    system_turns_as_users: Chat([_SYSTEM, _USER]),
    taking_turns: Chat([_ASSISTANT, _USER, _USER, _ASSISTANT, _ASSISTANT, _USER]),
    one_call_a_turn: Chat(_calling("abcdefghi", "jklmnopqr"), TOOLS),
    text_before_its_calls: _TEXT_AND_CALL,
    text_with_the_result: _TEXT_AND_CALL,
    assistant_after_results: Chat([*_calling(), _USER], TOOLS),
    with_empty_thoughts: Chat([_USER, _ASSISTANT, _USER]),
}
