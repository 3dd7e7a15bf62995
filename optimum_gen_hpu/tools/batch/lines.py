"""Turns one row of the input into a request, or into the reason why it is invalid."""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.params import RANGES, SamplingParams
from optimum_gen_hpu.server.errors import ApiError
from optimum_gen_hpu.tools.prompt_file.reader import PromptFile
from optimum_gen_hpu.tools.prompt_file.rows import Row, plain_name

if TYPE_CHECKING:
    from optimum_gen_hpu.server.offline import Request
    from optimum_gen_hpu.text.prompts import Prompt

Json = dict[str, Any]

MAX_LINE_LENGTH = 2**21
MAX_OPENAI_LINE_LENGTH = 2**26  # as much as the server takes with images
_MOST_UNUSED = 20  # columns to warn of
_LIBRARY_ONLY = ("logits_processors", "enable_latency_breakdown", "priority")
SETTINGS = [each.name for each in dataclasses.fields(SamplingParams) if each.name not in _LIBRARY_ONLY]
# A line that has one of these goes through the server's code.
API_KEYS = [
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "documents"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "include_reasoning"),
]
_KEYS = ["id", "prompt", "messages", *SETTINGS, *API_KEYS]
_OPENAI_KEYS = ("custom_id", "method", "url", "body")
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
class ApiLine(Origin):
    """A request to one of the server's endpoints."""

    url: str
    body: Json
    overrides: Json = field(default_factory=dict)  # the fields of `SamplingParams` that a body cannot give
    request: Request | None = None  # once the server's code has read the body


@dataclass(frozen=True)
class BadLine(Origin):
    error: ApiError


Line = ValidLine | ApiLine | BadLine


def input_hash(input_format: str, row: Row) -> str:
    """Outputs store this hash, so changing it would keep them from being resumed."""
    return hashlib.sha256(f"{input_format}\n{row.text}".encode(errors="surrogatepass")).hexdigest()[:16]


def is_openai_file(source: PromptFile) -> bool:
    """The first row that looks like either kind of request decides, even if it cannot be read."""
    for row in source.rows() if source.format in ("json", "jsonl") else ():
        if row.fields.keys() & {"prompt", "messages"}:
            return False
        if row.fields.keys() >= {"url", "body"} or '"custom_id"' in row.text:
            return True
    return False


class OpenAiParser:
    """Reads the lines of OpenAI's batch files. The server's code reads their bodies."""

    unused: Collection[str] = ()

    def __init__(self, input_format: str) -> None:
        self._format = input_format

    def parse(self, row: Row) -> ApiLine | BadLine:
        name = None
        try:
            if row.fault:
                raise ValueError(row.fault)
            fields = row.fields
            name = _id(fields, "custom_id")
            url, body = fields.get("url"), fields.get("body")
            if name is None or not isinstance(url, str) or not isinstance(body, dict):
                raise ValueError(
                    "A line of OpenAI's format needs `custom_id`, `url` and an object as `body`."
                )
            if fields.get("method") not in ("POST", None):
                raise ValueError("`method` must be POST.")
            if unknown := [key for key in fields if key not in _OPENAI_KEYS]:
                raise ValueError(f"Unknown key {unknown[0][:40]!r}. A request's fields go in `body`.")
            return ApiLine(row.number, input_hash(self._format, row), name, url, body)
        except ValueError as error:
            return BadLine(row.number, input_hash(self._format, row), name, ApiError(400, str(error)))


class LineParser:
    """With a `column`, the rows are a dataset's: it holds the prompts, and unknown fields are unused."""

    def __init__(
        self,
        input_format: str,
        defaults: Json,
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

    def parse(self, row: Row) -> Line:
        name = None
        digest = input_hash(self._format, row)
        try:
            if row.fault:
                raise ValueError(row.fault)
            fields = row.fields if self._column is None else self._known_fields(row)
            name = _id(fields, "id")
            if self._column and fields.get("prompt") is None:
                raise ValueError(f"The row has no prompt under {self._column!r}.")
            _check_fields(fields)
            prompt = self._prompt(fields)
            settings = self._line_settings(fields, is_chat=_is_list_of(prompt, dict))
            params = SamplingParams(**settings)
            if params.adapter is not None and params.adapter not in self._adapters:
                raise ValueError(f"No --lora has the name {params.adapter[:40]!r}.")
            if for_api := {key: fields[key] for key in API_KEYS if fields.get(key) is not None}:
                return ApiLine(row.number, digest, name, *_as_request(prompt, settings | for_api))
            return ValidLine(row.number, digest, name, prompt, params)
        except ValueError as error:
            return BadLine(row.number, digest, name, ApiError(400, str(error)))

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

    def _line_settings(self, fields: Mapping[str, Any], is_chat: bool) -> Json:
        # Table exports write null for a missing value, and 8.0 for 8 in a column that has any.
        given: dict[str, Any] = {
            name: _int_if_whole(fields[name]) for name in SETTINGS if fields.get(name) is not None
        }
        if isinstance(biases := given.get("logit_bias"), dict):
            given["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        defaults = {"max_tokens": None, **self._defaults} if is_chat else self._defaults
        if fields.get("response_format") is not None:
            defaults = defaults | {"structured_outputs": None}
        return defaults | given


def _as_request(prompt: Prompt, fields: Json) -> tuple[str, Json, Json]:
    """The `url`, `body` and `overrides` of an `ApiLine`, for a line in our own format."""
    body = {"model" if name == "adapter" else name: value for name, value in fields.items()}
    overrides = {"prompt_logprobs_start": body.pop("prompt_logprobs_start", 0)}
    if _is_list_of(prompt, dict):
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        return "/v1/chat/completions", body | {"messages": prompt}, overrides
    for key in API_KEYS:
        if key in body and key != "response_format":
            raise ValueError(f"`{key}` needs `messages`, or a text and --use_chat_template.")
    if body.get("max_tokens", 0) is None:
        overrides["max_tokens"] = None  # in a body, null would mean a completion's 16
    return "/v1/completions", body | {"prompt": prompt}, overrides


def suggestion(key: str) -> str:
    """A sentence to add to a message about an unknown key or an unused column, or nothing."""
    if key in API_KEYS:
        return " It is read only from JSON, without --column_name."
    close = difflib.get_close_matches(_OTHER_NAMES.get(key, key.lower()), _KEYS, n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def _id(fields: Mapping[str, Any], key: str) -> str | int | float | None:
    name = fields.get(key)
    if name is None or type(name) in (str, int) or (type(name) is float and math.isfinite(name)):
        return name
    raise ValueError(f"`{key}` must be a string or a finite number.")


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
