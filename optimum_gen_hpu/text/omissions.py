"""Finds what a chat template leaves out, by rendering the chat with a label in place of each text.

Many templates read only the first system turn, or only a turn's first call, and say nothing of the rest.
"""

import re
from collections.abc import Callable, Mapping, Sequence

Message = Mapping[str, object]
IMAGE_PART = {"type": "image"}
# Digits pass unchanged through filters such as `tojson` and `upper`.
_STEM = "86420975"
_LABEL = re.compile(rf"{_STEM}\d{{7}}")
_PRINTED_IMAGE = re.compile(r"""\{["']type["']: ["']image["']\}""")


def first_omission(messages: Sequence[Message], render: Callable[[Sequence[Message]], str]) -> str | None:
    """Reasoning does not count, since templates leave earlier thoughts out on purpose."""
    meanings: dict[str, str] = {}

    def label(meaning: str) -> str:
        text = f"{_STEM}{len(meanings):07d}"
        meanings[text] = meaning
        return text

    labelled = [_labelled(message, label) for message in messages]
    text = render(labelled)
    shown = set(_LABEL.findall(text))
    if missing := next((meaning for key, meaning in meanings.items() if key not in shown), None):
        return missing
    for role in dict.fromkeys(message["role"] for message in labelled if IMAGE_PART in _parts(message)):
        without = [_without_images(message) if message["role"] == role else message for message in labelled]
        # A template that expects a string prints the list of parts itself.
        other = render(without)
        if other == text or len(_PRINTED_IMAGE.findall(other)) < len(_PRINTED_IMAGE.findall(text)):
            return f"the images in messages of the role `{role}`"
    return None


def _labelled(message: Message, label: Callable[[str], str]) -> Message:
    def text(given: object) -> object:
        is_said = isinstance(given, str) and given.strip()
        return label(f"a message of the role `{message['role']}`") if is_said else given

    labelled = dict(message)
    if isinstance(message["content"], list):
        labelled["content"] = [
            {**part, "text": text(part["text"])} if "text" in part else part for part in _parts(message)
        ]
    else:
        labelled["content"] = text(message["content"])
    if isinstance(calls := message.get("tool_calls"), list):
        labelled["tool_calls"] = [_labelled_call(call, label) for call in calls]
    return labelled


def _labelled_call(call: object, label: Callable[[str], str]) -> object:
    if not isinstance(call, Mapping) or not isinstance(function := call.get("function"), Mapping):
        return call
    value = label("a tool call")
    arguments = {"a": value} if isinstance(function.get("arguments"), Mapping) else value
    name = function.get("name")
    # Some templates write only an id, which has the name in it.
    name = name if f".{name}:" in str(call.get("id")) else label("a tool call's name")
    return {**call, "function": {**function, "name": name, "arguments": arguments}}


def _parts(message: Message) -> list[Message]:
    return content if isinstance(content := message["content"], list) else []


def _without_images(message: Message) -> Message:
    parts = _parts(message)
    return {**message, "content": [part for part in parts if part != IMAGE_PART]} if parts else message
