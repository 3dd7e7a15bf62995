"""The output format, which docs/batch.md describes. Users store it: add keys, but change none."""

import json
import math
from typing import Any

from optimum_gen_hpu.engine.outputs import Completion, Logprob, RequestOutput

from .lines import Origin

Record = dict[str, Any]  # one line of the output, as JSON

VERSION = 1
_START = b'{"line": '
# JSON allows these in a string, but many readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def result(origin: Origin, output: RequestOutput) -> Record:
    for completion in output.outputs:
        if completion.error is not None:
            return failure(origin, completion.error)
    completions = [_completion(completion) for completion in output.outputs]
    fields = {"outputs": completions, "prompt_tokens": len(output.prompt_token_ids)}
    if output.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [entry and _logprob(entry) for entry in output.prompt_logprobs]
    return _record(origin, **fields)


def failure(origin: Origin, error: str) -> Record:
    return _record(origin, error=error)


def encode(record: Record, settings: dict[str, Any]) -> bytes:
    text = json.dumps({**record, "settings": settings, "version": VERSION}, ensure_ascii=False)
    # Half a surrogate pair in an id goes back out as the JSON escape that it came in as.
    return f"{text.translate(_LINE_BREAKS)}\n".encode(errors="backslashreplace")


def decode(row: bytes) -> Record | None:
    """Return None if the row is not a record of this version."""
    try:
        record = json.loads(row)
    except (ValueError, RecursionError):
        return None
    kinds = {"line": int, "input_hash": str, "settings": dict, "version": int}
    if not isinstance(record, dict) or any(type(record.get(key)) is not kind for key, kind in kinds.items()):
        return None
    usable = record["version"] == VERSION and ("outputs" in record or "error" in record)
    return record if usable and 0 < record["line"] < 2**63 else None


def is_torn(row: bytes) -> bool:
    """Whether a kill cut this record short. A power cut can leave zeros in its place."""
    written = row.rstrip(b"\0")
    return not row.endswith(b"\n") and _START.startswith(written[: len(_START)]) and decode(row) is None


def _record(origin: Origin, **fields: object) -> Record:
    return {"line": origin.line, "id": origin.id, **fields, "input_hash": origin.input_hash}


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
