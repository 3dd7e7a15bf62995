"""One input line as a request, or as the reason why it is none."""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import json
import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from optimum_gen_hpu.batch.input_file import Line
from optimum_gen_hpu.params import SamplingParams

if TYPE_CHECKING:
    from optimum_gen_hpu.text.prompts import Prompt

_LIBRARY_ONLY = ("logits_processors", "enable_latency_breakdown")
SETTINGS = [field.name for field in dataclasses.fields(SamplingParams) if field.name not in _LIBRARY_ONLY]
_KEYS = ["id", "prompt", "messages", *SETTINGS]
_OTHER_NAMES = {"max_new_tokens": "max_tokens", "custom_id": "id", "text": "prompt", "input": "prompt"}


@dataclass(frozen=True)
class Origin:
    line: int
    input_hash: str
    id: str | int | float | None


@dataclass(frozen=True)
class ValidLine(Origin):
    prompt: Prompt
    params: SamplingParams


@dataclass(frozen=True)
class BadLine(Origin):
    error: str


class LineParser:
    def __init__(self, input_format: str, defaults: dict[str, Any], use_chat_template: bool) -> None:
        self._format = input_format
        self._defaults = defaults
        self._use_chat_template = use_chat_template

    def hash(self, line: Line) -> str:
        """Stored in outputs, so a change here would keep them from being resumed."""
        return hashlib.sha256(f"{self._format}\n{line.text}".encode(errors="surrogatepass")).hexdigest()[:16]

    def parse(self, line: Line) -> ValidLine | BadLine:
        name = None
        try:
            if line.fault:
                raise ValueError(line.fault)
            fields = _object(line.text) if self._format == "jsonl" else {"prompt": line.text}
            name = _id(fields)
            _check_keys(fields)
            return ValidLine(line.number, self.hash(line), name, self._prompt(fields), self._params(fields))
        except ValueError as error:
            return BadLine(line.number, self.hash(line), name, str(error))

    def _prompt(self, fields: dict[str, Any]) -> Prompt:
        prompt = fields.get("prompt")
        messages = fields.get("messages")
        if (prompt is None) == (messages is None):
            raise ValueError("A line needs exactly one of `prompt` and `messages`.")
        if messages is not None:
            return _checked_messages(messages)
        if isinstance(prompt, list) and _is_list_of(prompt, int):
            return prompt
        if not isinstance(prompt, str) or not prompt:
            raise ValueError("`prompt` must be a non-empty string or list of token ids.")
        return [{"role": "user", "content": prompt}] if self._use_chat_template else prompt

    def _params(self, fields: dict[str, Any]) -> SamplingParams:
        # Table exports write null for a missing value, and 8.0 for 8 in a column that has any.
        given = {name: _whole(fields[name]) for name in SETTINGS if fields.get(name) is not None}
        if isinstance(biases := given.get("logit_bias"), dict):
            given["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        return SamplingParams(**self._defaults | given)


def _object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_constant=_refuse_constant, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"The line is not valid JSON: {reason} at column {error.colno}.") from None
    except RecursionError:
        raise ValueError("The line's JSON is nested too deeply.") from None
    if not isinstance(value, dict):
        raise ValueError('A line must be a JSON object, such as {"prompt": "Hello"}.')
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"The line is not valid JSON: it holds {name}. Write null for a missing value.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"The key {key[:40]!r} appears twice.")
        fields[key] = value
    return fields


def _id(fields: dict[str, Any]) -> str | int | float | None:
    name = fields.get("id")
    if name is None or type(name) in (str, int) or (type(name) is float and math.isfinite(name)):
        return name
    raise ValueError("`id` must be a string or a finite number.")


def _check_keys(fields: dict[str, Any]) -> None:
    for key in (key[:40] for key in fields if key not in _KEYS):
        close = difflib.get_close_matches(_OTHER_NAMES.get(key, key.lower()), _KEYS, n=1)
        raise ValueError(f"Unknown key {key!r}." + (f" Did you mean `{close[0]}`?" if close else ""))


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    if not _is_list_of(messages, dict):
        raise ValueError("`messages` must be a non-empty list of objects with `role` and `content`.")
    for role in (str(message.get("role", "")) for message in messages):
        # Given "User", a template would drop the turn or write a header that the model has never seen.
        if not re.fullmatch("[a-z][a-z0-9_]*", role):
            raise ValueError(
                f"A message's `role` must be a lower-case word, such as user, not {role[:40]!r}."
            )
    return messages


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
