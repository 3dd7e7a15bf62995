"""One model's formats, and its prompts. What its template does not know of tools, the messages describe."""

import itertools
import json
import re
import secrets
import string
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.text.chat import ChatEncoder, ChatOptions
from optimum_gen_hpu.text.control_tokens import vouched
from optimum_gen_hpu.text.repairs import SHORT_ID_LENGTH, TOOLS, Chat, Repairs, joined, short_ids

from .derivation import THINKING_ON, derive
from .format import CallObject, Calls, Format
from .parts import Json

_INSTRUCTIONS = """You can use these tools, each given as JSON on a line of its own:

%s

To use one, write this, with its name and with arguments that fit its parameters:

%s"""
_EXAMPLE = """{"name": "the tool's name", "arguments": {"a parameter": "its value"}}"""
_OBJECT = CallObject(("name", "arguments"), "name", "arguments")
_TAGS = ("<tool_call%s>", "</tool_call%s>", "<tool_response%s>", "</tool_response%s>")
_IMITATION = re.compile(r"</?tool_(?:call|response)(\d*)>")
_QUESTION = [{"role": "user", "content": "A"}]


class ModelFormats:
    """This keeps nothing of a request, so any thread may use it with that thread's own encoder."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        encoder = ChatEncoder(tokenizer)
        self._repairs = Repairs(encoder)
        self._derived = derive(tokenizer, encoder, self._repairs)
        self._has_token_tags = all(len(self._derived.format.signs.mark(tag % "")) == 1 for tag in _TAGS)
        efforts = [
            {},
            THINKING_ON,
            self.effort_variables("none"),
            *map(self.effort_variables, ("low", "high")),
        ]
        self.has_effort_switch = len({_prompt(encoder, Chat(_QUESTION), each) for each in efforts} - {""}) > 1
        self._lists_tools = "probe" in _prompt(encoder, Chat(_QUESTION, TOOLS), {})

    def boundary(self, chat: Chat) -> str:
        """What the described format adds to its tags, so that no text of this chat imitates one."""
        if self._derived.has_calls or self._has_token_tags:
            return ""
        taken = set(_IMITATION.findall(json.dumps(chat)))
        return next(text for text in itertools.chain([""], map(str, itertools.count(1))) if text not in taken)

    def format(self, boundary: str = "") -> Format:
        format = self._derived.format
        if self._derived.has_calls:
            return format
        opener, closer, result = (format.signs.mark(tag % boundary) for tag in _TAGS[:3])
        calls = Calls(opener, f"{closer}\n{opener}", closer, _OBJECT)
        # A model that was not trained on these tags goes on to invent a result.
        if result in format.signs.tokens:
            format = replace(format, stop_ids=[format.signs.tokens[result]])
        else:
            format = replace(format, stop_strings=[result])
        return replace(format, name="described in the prompt", calls=calls)

    def for_template(self, chat: Chat, boundary: str, encoder: ChatEncoder) -> Chat:
        chat = chat._replace(messages=list(map(self._with_reasoning, chat.messages)))
        if not self._derived.has_calls:
            return self._repairs.fit(self._described(chat, boundary), encoder)
        if chat.tools and self._derived.example and not self._shows_tools(chat.tools, encoder):
            chat = _with_tools_listed(chat, vouched(self._derived.example))
            chat = chat._replace(tools=[] if self._lists_tools else None)
        return self._repairs.fit(chat, encoder)

    def effort_variables(self, effort: str) -> Json:
        """Templates have different names for the switch, and each reads only its own."""
        switches = dict.fromkeys(THINKING_ON, effort != "none")
        if effort != "none":
            return switches | {"reasoning_effort": effort}
        # gpt-oss cannot stop reasoning.
        return switches | {"reasoning_effort": "low"} if self.format().calls is None else switches

    def new_call_id(self) -> str:
        if short_ids not in self._repairs.needed:
            return f"call_{secrets.token_hex(12)}"
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(SHORT_ID_LENGTH))

    def _shows_tools(self, tools: list[Json], encoder: ChatEncoder) -> bool:
        """A template that lists tools may still fail on one schema, since it is a program that reads them."""
        return self._lists_tools and bool(_prompt(encoder, self._repairs.apply(Chat(_QUESTION, tools)), {}))

    def _with_reasoning(self, message: Json) -> Json:
        if "reasoning_content" not in message:
            return message
        return message | {self._derived.reasoning_key: message["reasoning_content"]}

    def _described(self, chat: Chat, boundary: str) -> Chat:
        """Writes tools, calls and results into the messages' text, with Hermes' tags."""
        tags = [tag % boundary for tag in _TAGS]
        call, call_end, result, result_end = (tag if boundary else vouched(tag) for tag in tags)
        turns: list[Json] = []
        for before, message in zip([{}, *chat.messages], chat.messages, strict=False):
            turn = dict(message)
            if message["role"] == "tool":
                content = message["content"]
                is_text = isinstance(content, str)
                content = (
                    f"{result}\n{content}\n{result_end}" if is_text else joined(result, content, result_end)
                )
                earlier = turns.pop()["content"] if before.get("role") == "tool" else ""
                turn = {"role": "user", "content": joined(earlier, content)}
            for made in turn.pop("tool_calls", ()):
                text = f"{call}\n{json.dumps(made['function'], ensure_ascii=False)}\n{call_end}"
                turn["content"] = joined(turn["content"], text)
            turns.append(turn)
        example = (
            f"{call}\n{_EXAMPLE}\n{call_end}\n\nIts result will come back between {result} and {result_end}."
        )
        return _with_tools_listed(Chat(turns, chat.tools), example) if chat.tools else Chat(turns)


def _with_tools_listed(chat: Chat, example: str) -> Chat:
    """Not every template has a system turn, so they go into whichever comes first."""
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools or ())
    first, *rest = chat.messages
    texts = [first["content"], _INSTRUCTIONS % (lines, example)]
    return Chat([first | {"content": joined(*(texts if first["role"] == "system" else texts[::-1]))}, *rest])


def _prompt(encoder: ChatEncoder, chat: Chat, variables: Json) -> str:
    try:
        return encoder.render(*chat, ChatOptions(variables))
    except ValueError:
        return ""
