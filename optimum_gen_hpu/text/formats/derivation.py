"""Derives a model's format from its own chat template, by rendering replies whose words we know."""

import itertools
import json
import re
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.text.chat import ChatEncoder, ChatOptions
from optimum_gen_hpu.text.control_tokens import ControlTokens, all_templates
from optimum_gen_hpu.text.repairs import Chat, Repairs, one_call_a_turn, text_before_its_calls
from optimum_gen_hpu.text.tokens import added_tokens

from . import harmony, marks, values
from .format import CallObject, Calls, Format, Frame, Pairs
from .marks import INDEX, SIGN, SLOT, Signs, common_end, common_start, without_end, without_start
from .parts import Json

THINKING_ON = {"enable_thinking": True, "thinking": True}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# For the templates that leave every earlier thought out, so that no rendering shows its marks.
_USUAL_THOUGHTS = (Frame("<think>", "</think>"), Frame("[THINK]", "[/THINK]"))
# Llama 3 may write these around a call, though its template does not.
_BARE_OPENER, _BARE_CLOSER = "<|python_tag|>", "<|eom_id|>"

_QUESTION, _THOUGHT, _TEXT, _RESULT = "Quebec", "Romeo", "Tango", "Oscar"
_NAMES = ("foxtrot", "golf")
_IDS = ("indiaone1", "indiatwo2")
_ARGUMENTS = {"zulu": "victor", "kilo": "whiskey"}  # their order shows whether the template sorts them
_SAMPLES = ("victor", 7, 7.5, True, None, ["yankee"], {"lima": "yankee"})
_MARKUP = "victor<\n&>victor"
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A"} for key in _ARGUMENTS},
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "B", "parameters": _PARAMETERS | {"required": []}},
    }
    for name in _NAMES
]


class Derived(NamedTuple):
    format: Format
    has_calls: bool  # if not, `ModelFormats` gives the format the calls that it describes
    example: str  # of a call, as the model writes it
    reasoning_key: str  # of a message, where the template looks for its thought


class _Span(NamedTuple):
    """Where a call stands in a rendering, without the marks around it."""

    start: int
    end: int
    body: CallObject | Pairs | None
    after_name: str = ""


def derive(tokenizer: PreTrainedTokenizerBase, encoder: ChatEncoder, repairs: Repairs) -> Derived:
    return _Derivation(tokenizer, encoder, repairs).run()


class _Derivation:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, encoder: ChatEncoder, repairs: Repairs) -> None:
        self._encoder = encoder
        self._repairs = repairs
        self._template = all_templates(tokenizer)
        special = [token for token, added in added_tokens(tokenizer).items() if added.special]
        self._signs = Signs(ControlTokens.of(tokenizer), special)
        self._eos = self._signs.mark(getattr(tokenizer, "eos_token", None) or "\0")
        self._prompt = self._render([], is_prompt=True)
        self._thought: Frame | None = None

    def run(self) -> Derived:
        shown = (
            key
            for key in _REASONING_KEYS
            if _THOUGHT in self._thoughtful(key) + self._calling({key: _THOUGHT})
        )
        key = next(shown, _REASONING_KEYS[0])
        call = self._calling()
        if format := harmony.describe(self._signs, self._signs.spelt(call)):
            return Derived(format, True, "", key)
        self._thought = self._thought_frame(key)
        before, found, after = self._reply({"content": _TEXT}).partition(_TEXT)
        opener = self._after_thought(before).strip() if found else ""
        if self._thought and without_end(self._thought.closer, opener).strip():
            self._thought = self._thought._replace(closer=without_end(self._thought.closer, opener))
        closer = self._closer(after, after).strip()
        text = self._text_frame(before, opener, closer)
        span = self._span(call) if self._repairs.shows_calls else None
        if span is None:
            return Derived(Format("", self._signs, None, self._thought, text), False, "", key)
        closer = self._closer(call[span.end :], after)
        calls = self._calls(call, span, text._replace(opener=opener), closer)
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _IDS[0], "name": _NAMES[0]}
        answered = self._render([_assistant({}, [_call()]), result])
        follows = without_start(answered[(self._span(answered) or span).end :], closer).lstrip()[:1]
        ends = {follows, self._signs.mark(_BARE_CLOSER) if calls.is_bare else ""}
        within = "".join([calls.between or "", calls.opener, *(self._thought or ())])
        stops = [token for sign, token in self._signs.tokens.items() if sign in ends and sign not in within]
        example = calls.opener + call[span.start : span.end] + closer
        for word, meaning in (
            (_NAMES[0], "tool_name"),
            (SLOT, "id"),
            (INDEX, "0"),
            *zip(_ARGUMENTS, ("a", "b"), strict=True),
        ):
            example = example.replace(word, meaning)
        example = self._signs.spelt(re.sub("|".join(_ARGUMENTS.values()), "value", example)).strip()
        name = f"the template's own, {' '.join(example.split())}"
        return Derived(Format(name, self._signs, calls, self._thought, text, stops), True, example, key)

    # Renderings. Each is what follows the user's words, or is empty if the template refuses.

    def _render(self, turns: list[Json], is_prompt: bool = False) -> str:
        chat = self._repairs.apply(Chat([{"role": "user", "content": _QUESTION}, *turns], _TOOLS))
        try:
            text = self._encoder.render(*chat, ChatOptions(THINKING_ON, add_generation_prompt=is_prompt))
        except ValueError:
            return ""
        return self._signs.mark(text.rpartition(_QUESTION)[2])

    def _reply(self, fields: Json, calls: list[Json] | None = None) -> str:
        return self._render([_assistant(fields, calls)])

    def _thoughtful(self, key: str) -> str:
        return self._reply({"content": _TEXT, key: _THOUGHT})

    def _calling(self, fields: Json | None = None, arguments: Json = _ARGUMENTS) -> str:
        return self._reply(fields or {}, [_call(0, arguments)])

    # Thoughts and texts

    def _thought_frame(self, key: str) -> Frame | None:
        with_text, with_call = self._thoughtful(key), self._calling({key: _THOUGHT})
        before, found, rest = (with_text if _THOUGHT in with_text else with_call).partition(_THOUGHT)
        closer = marks.head(rest)
        if _THOUGHT in with_text:
            closer = rest.partition(_TEXT)[0]
            if _THOUGHT in with_call:
                closer = common_start(closer, with_call.partition(_THOUGHT)[2]) or marks.head(closer)
        if not found or not closer.strip():
            for frame in _USUAL_THOUGHTS:
                signed = Frame(*map(self._signs.mark, frame))
                if signed != frame or any(mark in self._template for mark in frame):
                    return signed
            return None
        opener = without_start(before, self._prompt)
        cue = without_start(self._prompt, before)
        if not opener.strip() and marks.head(closer) not in cue:
            opener = cue
        if not opener.strip():
            # The prompt has begun the thought. Take the fewest of its last tags that differ from the closer.
            opener = marks.tags(without_end(before, closer))[-1][0] + common_end(before, closer)
        return Frame(opener.strip(), closer.strip())

    def _text_frame(self, start: str, opener: str, closer: str) -> Frame:
        cue = without_start(self._prompt, start)
        if cue.strip() and not any(marks.head(mark) in cue for mark in self._thought or ()):
            opener = ""  # it is an earlier turn's header, for which the prompt has another
        # Decoding hides a special token by itself, so a text that has no other marks needs no parser.
        is_hidden = len(closer) == 1 and self._signs.is_special(closer)
        return Frame(opener, closer if opener or (SIGN.search(closer) and not is_hidden) else "")

    def _after_thought(self, start: str) -> str:
        """A reply's start, without the turn's header and without an empty thought."""
        header = common_start(start, self._prompt)
        opener, closer = self._thought or Frame()
        ends = [found.end() for found in re.finditer(marks.exact(closer), start)] if closer else []
        # A closer within the header is the end of the user's turn, unless a thought was opened.
        has_thought = ends and (ends[-1] > len(header) or opener in start)
        return start[ends[-1] if has_thought else len(header) :]

    def _closer(self, ending: str, after_text: str) -> str:
        """What follows a text or a call, without the end of its turn."""
        # Some templates go on with a turn of their own, whatever came before.
        ending = _with_slots(ending.removesuffix(after_text.partition(self._eos)[2]))
        if self._eos in ending:
            return ending.partition(self._eos)[0].rstrip()
        last = marks.tags(ending)[-1:] if after_text.strip() else []
        is_turns_end = last and (SIGN.match(last[0][0]) or after_text.rstrip().endswith(last[0][0]))
        return ending[: last[0].start() if is_turns_end else None].rstrip()

    # Calls

    def _calls(self, call: str, span: _Span, text: Frame, closer: str) -> Calls:
        opener = without_start(self._after_thought(_with_slots(call[: span.start])), text.opener)
        after_text = ""
        both = self._calling({"content": _TEXT})
        if text_before_its_calls not in self._repairs.needed and (later := self._span(both)):
            gap = _with_slots(both[: later.start].partition(_TEXT)[2])
            # Some templates close even an empty text before the calls.
            if text.closer and common_start(opener, text.closer).strip() == text.closer:
                opener = without_start(opener, text.closer)
            after_text = without_end(gap, opener).strip()
        between = None
        two = self._reply({}, [_call(0), _call(1)])
        first = self._span(two)
        if one_call_a_turn not in self._repairs.needed and first:
            second = self._span(two[first.end :], _NAMES[1])
            between = second and _with_slots(two[first.end :][: second.start])
        if between and opener.strip() and common_end(between, opener) == opener.lstrip():
            # Where each call is a message of its own, a text ends as a call's message does.
            glue = without_start(without_end(between, opener), closer).strip()
            after_text = after_text or (glue if SIGN.search(glue) else "")
        calls = Calls(opener.lstrip(), between, closer, span.body, span.after_name, after_text)
        if opener.strip():
            return calls
        if not after_text and isinstance(span.body, CallObject):
            after_text = self._signs.mark(_BARE_OPENER)
        return replace(calls, opener=after_text, after_text="", between=between or ";", is_bare=True)

    def _span(self, text: str, name: str = _NAMES[0]) -> _Span | None:
        key = re.search("|".join(_ARGUMENTS), text)
        if key is None or name not in text:
            return None
        arguments = None
        for start in reversed([brace.start() for brace in re.finditer("{", text[: key.start()])]):
            try:
                found, end = json.JSONDecoder().raw_decode(text, start)
            except ValueError:
                continue
            keys = {json.dumps(value, sort_keys=True): key for key, value in found.items()}
            wanted = [json.dumps(value, sort_keys=True) for value in (name, _ARGUMENTS)]
            if all(value in keys for value in wanted):
                return _Span(start, end, CallObject(list(found), *(keys[value] for value in wanted)))
            arguments = (start, end) if found == _ARGUMENTS else arguments
        start = text.rfind(name, 0, key.start())
        if start < 0:
            return None
        if arguments is None:
            return self._pairs_span(text, start, start + len(name))
        return _Span(start, arguments[1], None, _with_slots(text[start + len(name) : arguments[0]]))

    def _pairs_span(self, text: str, start: int, name_end: int) -> _Span | None:
        one, other = sorted(_ARGUMENTS, key=text.find)
        words = (one, _ARGUMENTS[one], other, _ARGUMENTS[other])
        found = re.compile("(.*?)".join(["", *words]), re.DOTALL).match(text, name_end)
        if found is None:
            return None
        first, before_value, middle = (_with_slots(gap).replace(one, SLOT) for gap in found.groups()[:3])
        last = text[found.end() :].replace(other, SLOT)

        def written(value: object) -> str:
            return self._calling(arguments={one: value}).partition(one)[2]

        before_number = _with_slots(written(7).partition("7")[0])
        quote = before_value.removeprefix(before_number) if before_value.startswith(before_number) else ""
        before_value, middle = before_value.removesuffix(quote), middle.removeprefix(quote)
        type_words = {}
        if before_value != before_number:
            spellings = itertools.zip_longest(
                *(re.split(r"(\w+)", gap) for gap in (before_value, before_number))
            )
            before_value = "".join(ours if ours == theirs else SLOT for ours, theirs in spellings)
            word = re.compile(re.escape(before_value).replace(SLOT, r"(\w+)"))
            matches = {values.type_of(value): word.match(written(value)) for value in _SAMPLES}
            type_words = {kind: match[1] for kind, match in matches.items() if match}
        after_value = common_start(middle, last.removeprefix(quote))
        if not quote and not after_value:
            return None  # nothing would tell where a value ends
        middle = middle.removeprefix(after_value)
        before_key = common_end(middle, first)
        wrapper = re.match(
            f"{re.escape(before_value)}(.+){_MARKUP}(.+?){re.escape(after_value)}", written(_MARKUP)
        )
        pairs = Pairs(
            before_key=before_key,
            before_value=before_value,
            after_value=after_value,
            separator=middle.removesuffix(before_key),
            quote=quote,
            type_words=type_words,
            wrapper=Frame(*wrapper.groups()) if wrapper and not quote else Frame(),
            nests=bool(before_key) and f"{before_key}lima" in written(_SAMPLES[-1]),
            sorts_keys=one != next(iter(_ARGUMENTS)),
        )
        end = found.end() + len(quote) + len(after_value.replace(SLOT, other))
        return _Span(start, end, pairs, without_end(first, before_key))


def _call(number: int = 0, arguments: Json = _ARGUMENTS) -> Json:
    function = {"name": _NAMES[number], "arguments": arguments}
    return {"id": _IDS[number], "type": "function", "function": function}


def _assistant(fields: Json, calls: list[Json] | None) -> Json:
    return {"role": "assistant", "content": ""} | fields | ({"tool_calls": calls} if calls else {})


def _with_slots(mark: str) -> str:
    """A call's id, its index and a repeat of its name differ from call to call."""
    return re.sub(r"\b\d\b", INDEX, re.sub("|".join([*_IDS, *_NAMES]), SLOT, mark))
