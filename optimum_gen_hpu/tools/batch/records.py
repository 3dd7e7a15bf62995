"""The two output formats, which docs/batch.md describes. Users store them: add keys, but change none."""

import json
import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optimum_gen_hpu.engine.outputs import Completion, Logprob, RequestOutput
from optimum_gen_hpu.server.errors import ApiError

from .lines import Json, Origin

VERSION = 1
_OURS = "optimum_gen_hpu"  # in OpenAI's format, the key that holds what a resumed run needs
_OPENAI_ID = "batch_req_"
_STARTS = (b'{"line": ', b'{"id": "%s' % _OPENAI_ID.encode())
# JSON allows these in a string, but many readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@dataclass(frozen=True)
class Outcome:
    """What became of a line."""

    origin: Origin
    outputs: Sequence[RequestOutput] = ()  # one for each of its prompts
    reply: Json | None = None  # the server's, if the line went through its code
    error: ApiError | None = None


class Stored(NamedTuple):
    """What a resumed run reads of a record."""

    line: int
    input_hash: str
    settings: dict[str, Any]
    max_model_len: int | None
    has_failed: bool


def encode(outcome: Outcome, settings: Json, max_model_len: int | None, as_openai: bool) -> bytes:
    origin = outcome.origin
    for_resuming = {
        "input_hash": origin.input_hash,
        "settings": settings,
        "max_model_len": max_model_len,
        "version": VERSION,
    }
    if as_openai:
        record = _openai_record(outcome) | {_OURS: {"line": origin.line, **for_resuming}}
    else:
        record = {"line": origin.line, "id": origin.id, **_own_fields(outcome), **for_resuming}
    text = json.dumps(record, ensure_ascii=False)
    # Half a surrogate pair in an id goes back out as the JSON escape that it came in as.
    return f"{text.translate(_LINE_BREAKS)}\n".encode(errors="backslashreplace")


def decode(row: bytes) -> Stored | None:
    """Return None if the row is not a record of this version."""
    try:
        record = json.loads(row)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not record.keys() & {"outputs", "response", "error"}:
        return None
    ours = record.get(_OURS, record)
    kinds = {"line": int, "input_hash": str, "settings": dict, "version": int}
    if not isinstance(ours, dict) or any(type(ours.get(key)) is not kind for key, kind in kinds.items()):
        return None
    length = ours.get("max_model_len")
    if ours["version"] != VERSION or not 0 < ours["line"] < 2**63 or not isinstance(length, int | None):
        return None
    return Stored(ours["line"], ours["input_hash"], ours["settings"], length, record.get("error") is not None)


def is_result(row: bytes) -> bool:
    record = decode(row)
    return record is not None and not record.has_failed


def first_result(rows: Iterable[bytes]) -> Stored | None:
    return next(map(decode, filter(is_result, rows)), None)


def is_torn(row: bytes) -> bool:
    """Whether a kill cut this record short. A power cut can leave zeros in its place."""
    written = row.rstrip(b"\0")
    begins_as_record = any(start.startswith(written[: len(start)]) for start in _STARTS)
    return not row.endswith(b"\n") and begins_as_record and decode(row) is None


def _openai_record(outcome: Outcome) -> Json:
    """Some readers look for a failure in `status_code` and others in `error`, so both show it."""
    error = outcome.error
    key = uuid.uuid4().hex
    return {
        "id": _OPENAI_ID + key,
        "custom_id": outcome.origin.id,
        "response": {
            "status_code": error.status if error else 200,
            "request_id": key,
            "body": error.body() if error else outcome.reply,
        },
        "error": error and {"code": error.code or _general_code(error), "message": error.message},
    }


def _general_code(error: ApiError) -> str:
    return "server_error" if error.status >= 500 else "invalid_request"


def _own_fields(outcome: Outcome) -> Json:
    if outcome.error:
        return {"error": outcome.error.message}
    [output] = outcome.outputs
    completions = [_completion(completion) for completion in output.outputs]
    for choice in outcome.reply["choices"] if outcome.reply else ():
        if "message" in choice:
            completions[choice["index"]]["message"] = choice["message"]
    fields: Json = {"outputs": completions, "prompt_tokens": len(output.prompt_token_ids)}
    if output.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [entry and _logprob(entry) for entry in output.prompt_logprobs]
    return fields


def _completion(completion: Completion) -> dict[str, object]:
    names = ("text", "token_ids", "finish_reason", "stop_reason")
    fields = {name: getattr(completion, name) for name in names}
    if completion.logprobs is not None:
        fields["logprobs"] = [_logprob(entry) for entry in completion.logprobs]
    return fields


def _logprob(entry: Logprob) -> dict[str, object]:
    top = [{"token_id": token, "logprob": _finite(value)} for token, value in entry.top.items()]
    return {"token_id": entry.token_id, "logprob": _finite(entry.logprob), "top": top}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
