"""Failures, in the shape of OpenAI's error body."""

import re
from collections.abc import Mapping


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def body(self) -> dict[str, object]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def headers(self) -> dict[str, str]:
        if self.code == "starting":
            return {"Retry-After": "5"}
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


class ContextOverflow(ApiError):
    """Agents shorten their conversation when they see its code, or the words that its message begins with."""

    def __init__(self, param: str, cause: str, needed: int, limit: int) -> None:
        message = (
            f"This model's maximum context length is {limit} tokens, but {cause}. Shorten the request, or "
            "use a larger --max_model_len and a KV cache that holds it."
        )
        super().__init__(400, message, param, "context_length_exceeded")
        self.needed = needed
        self.limit = limit


def invalid(error: ValueError, fields: Mapping[str, str] | None = None) -> ApiError:
    """Blames the setting that the library's message begins with. `fields` maps it to the request's name."""
    named = re.match(r"`([\w.\[\]]+)`", str(error))
    if named is None:
        return ApiError(400, str(error))
    field = (fields or {}).get(named[1], named[1])
    return ApiError(400, f"`{field}`{str(error)[named.end() :]}", field, "invalid_value")


def unsupported(param: str, instead: str | None = None) -> ApiError:
    advice = f" Use `{instead}`." if instead else ""
    return ApiError(400, f"`{param}` is not supported.{advice}", param, "unsupported_parameter")


def unsupported_type(param: str, what: str, kind: object, known: str) -> ApiError:
    message = f"`{param}` has {what} of type `{str(kind)[:64]}`, and this server takes only {known}."
    return ApiError(400, message, param, "unsupported_value")


def needs(param: str, what: str) -> ApiError:
    return ApiError(400, f"`{param}` needs {what}.", param, "invalid_value")
