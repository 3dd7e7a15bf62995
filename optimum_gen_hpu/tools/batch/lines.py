"""Turns one row of the input into a request, or into the reason why it is invalid."""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.params import RANGES, SamplingParams
from optimum_gen_hpu.tools.prompt_file.rows import Row, plain_name

if TYPE_CHECKING:
    from optimum_gen_hpu.text.prompts import Prompt


MAX_LINE_LENGTH = 2**21
_MOST_UNUSED = 20  # columns to warn of
_LIBRARY_ONLY = ("logits_processors", "enable_latency_breakdown")
SETTINGS = [field.name for field in dataclasses.fields(SamplingParams) if field.name not in _LIBRARY_ONLY]
_KEYS = ["id", "prompt", "messages", *SETTINGS]
_OTHER_NAMES = {"max_new_tokens": "max_tokens", "custom_id": "id", "text": "prompt", "input": "prompt"}


@dataclass(frozen=True)
class Origin:
    """Where a record comes from."""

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
    """With a `column`, the rows are a dataset's: it holds the prompts, and unknown fields are unused."""

    def __init__(
        self,
        input_format: str,
        defaults: dict[str, Any],
        use_chat_template: bool,
        column: str | None = None,
        adapters: Collection[str] = (),
    ) -> None:
        self._format = input_format
        self._defaults = defaults
        self._use_chat_template = use_chat_template
        self._column = column
        self._adapters = adapters
        # A dataset may have a column of this name that is about something else.
        self._settings = [name for name in SETTINGS if name != "adapter" or adapters]
        self.unused: set[str] = set()

    def hash(self, row: Row) -> str:
        """Outputs store this hash, so changing it would keep them from being resumed."""
        return hashlib.sha256(f"{self._format}\n{row.text}".encode(errors="surrogatepass")).hexdigest()[:16]

    def parse(self, row: Row) -> ValidLine | BadLine:
        name = None
        try:
            if row.fault:
                raise ValueError(row.fault)
            fields = row.fields if self._column is None else self._known_fields(row)
            name = _id(fields)
            if self._column and fields.get("prompt") is None:
                raise ValueError(f"The row has no prompt under {self._column!r}.")
            _check_fields(fields)
            return ValidLine(row.number, self.hash(row), name, self._prompt(fields), self._params(fields))
        except ValueError as error:
            return BadLine(row.number, self.hash(row), name, str(error))

    def _known_fields(self, row: Row) -> dict[str, object]:
        fields: dict[str, object] = {}
        for key, value in row.fields.items():
            name = plain_name(key)
            if key == self._column:
                fields["prompt"] = value
            elif name in fields and name in (*self._settings, "id"):
                raise ValueError(f"Two columns give `{name}`.")
            elif name in self._settings and self._format == "csv":
                fields[name] = _setting_from_cell(name, str(value))
            elif name in self._settings or name == "id":
                fields[name] = value
            elif len(self.unused) < _MOST_UNUSED:
                self.unused.add(key[:40])
        return fields

    def _prompt(self, fields: Mapping[str, Any]) -> Prompt:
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

    def _params(self, fields: Mapping[str, Any]) -> SamplingParams:
        # Table exports write null for a missing value, and 8.0 for 8 in a column that has any.
        given: dict[str, Any] = {
            name: _int_if_whole(fields[name]) for name in SETTINGS if fields.get(name) is not None
        }
        if isinstance(biases := given.get("logit_bias"), dict):
            given["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        params = SamplingParams(**self._defaults | given)
        if params.adapter is not None and params.adapter not in self._adapters:
            raise ValueError(f"No --lora has the name {params.adapter[:40]!r}.")
        return params


def suggestion(key: str) -> str:
    """A sentence to add to a message about an unknown key, or nothing."""
    close = difflib.get_close_matches(_OTHER_NAMES.get(key, key.lower()), _KEYS, n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def _id(fields: Mapping[str, Any]) -> str | int | float | None:
    name = fields.get("id")
    if name is None or type(name) in (str, int) or (type(name) is float and math.isfinite(name)):
        return name
    raise ValueError("`id` must be a string or a finite number.")


def _check_fields(fields: Mapping[str, object]) -> None:
    for key, value in fields.items():
        if key not in _KEYS:
            has_prompt = "prompt" in fields or "messages" in fields
            hint = "" if has_prompt else " If the prompts are under another key, pass --column_name."
            raise ValueError(f"Unknown key {key[:40]!r}.{suggestion(key[:40])}{hint}")
        if isinstance(value, float) and math.isnan(value):
            raise ValueError(f"`{key}` is NaN. For a missing value, write null or leave the cell empty.")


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


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _int_if_whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _setting_from_cell(name: str, cell: str) -> object:
    """Read a table's cell as a setting's value. A bad one stays text, which `SamplingParams` refuses."""
    if name in ("adapter", "cache_salt"):
        return cell.strip()
    if name in ("stop", "bad_words"):
        listed = _json_or_text(cell)
        is_list = isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed)
        return listed if is_list or cell == "[]" else cell
    # In much of the world, 1.000 is a thousand.
    if name in RANGES and RANGES[name].whole and re.fullmatch(r"[1-9]\d*\.\d{3}", cell.strip()):
        return cell
    for kind in (int, float):
        try:
            return kind(cell)
        except ValueError:
            pass
    # Spreadsheets write TRUE, and pandas writes True.
    return _json_or_text(cell.lower() if cell.strip().isalpha() else cell)


def _json_or_text(cell: str) -> object:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return cell
