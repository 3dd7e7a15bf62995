"""What one client may ask of the server. The limits on single settings are in `optimum_gen_hpu.params`."""

import asyncio
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator

import pydantic_core
from fastapi import Request

from optimum_gen_hpu import checks
from optimum_gen_hpu.text.formats.parts import Json

from .errors import ApiError, ContextOverflow

Charge = Callable[[int], None]  # counts bytes towards a request, or raises ApiError
CHARGE = "optimum_gen_hpu.charge"  # the key of a request's `Charge` in its ASGI scope

MAX_BODY_BYTES = 4 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20  # for a model that takes images
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_PROMPTS = 256
MAX_TOOLS = 512
MAX_BAD_WORD_LENGTH = 1024
MAX_IGNORED_NAMED = 32  # fields in one response's header, which proxies limit to 4 KiB in all
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 2**26  # a phone's camera has 50 million
MAX_ASPECT_RATIO = 200  # processors scale the short side up
MAX_REQUEST_PIXELS = 2**29
CHARACTERS_PER_TOKEN = 32  # prose has about four; a longer prompt is refused without being tokenized
MAX_HELD_BYTES = 4 * 2**30  # by all open requests, for their bodies and token ids
MAX_UNSENT_TOKENS = 4096  # of one stream, beyond what its socket holds
MAX_CONNECTIONS = 16384  # fewer if the open-file limit is lower
HEADER_TIMEOUT_S = 30
CLIENT_TIMEOUT_S = 60  # to send a body, or to accept one write

# What Python's objects take at most, with the copies that a waiting request keeps.
_BYTES_PER_CHARACTER = 4  # one emoji makes a whole string that wide
_BYTES_PER_VALUE = 256
_BYTES_PER_PROMPT = 64 * 2**10  # with its connection and its coroutines
_BYTES_PER_TOKEN = 96  # with an echo's offsets
_BYTES_PER_RULE = 384
_BYTES_PER_SEQUENCE = 16 * 2**10

_IMAGE_DATA = re.compile(rb';base64,|"data" ?: ?"')  # in a data URL, or in the source of Anthropic's image


class MemoryBudget:
    """The bytes that open requests hold. Only the event loop uses it."""

    def __init__(self) -> None:
        self.held = 0

    @contextlib.contextmanager
    def account(self) -> Iterator[Charge]:
        """One request's account. It may take half of what the others leave, so that smaller ones fit."""
        own = 0

        def charge(size: int) -> None:
            nonlocal own
            if 2 * (own + size) > MAX_HELD_BYTES - (self.held - own):
                message = f"Open requests hold {self.held} of {MAX_HELD_BYTES} bytes, and this one needs "
                raise ApiError(429, f"{message}{own + size} or more. Try again.", code="queue_full")
            own += size
            self.held += size

        try:
            yield charge
        finally:
            self.held -= own


def prompt_bytes(tokens: int, rules: int, n: int) -> int:
    return _BYTES_PER_PROMPT + _BYTES_PER_TOKEN * tokens + _BYTES_PER_RULE * rules + _BYTES_PER_SEQUENCE * n


class AdmissionLimit:
    """Room for running and waiting sequences. Only the event loop uses it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._taken = 0

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if count > self._capacity:
            message = f"Prompts times `n` make {count} sequences, but this server holds {self._capacity}."
            raise ApiError(400, message, "n")
        places = min(count, (self._capacity + 1) // 2)  # so that no request fills the queue alone
        if self._taken + places > self._capacity:
            message = f"The queue is full: {self._taken} of {self._capacity} places are taken. Try again."
            raise ApiError(429, message, code="queue_full")
        self._taken += places
        try:
            yield
        finally:
            self._taken -= places


def check_prompt_size(param: str, size: int, max_sequence_len: int) -> None:
    """Tokenizing takes time in proportion to the text, so its size is bounded first."""
    if size > (limit := max_sequence_len * CHARACTERS_PER_TOKEN):
        cause = f"`{param}` has {size} characters, and may have {limit}"
        raise ContextOverflow(param, cause, -(-size // CHARACTERS_PER_TOKEN), max_sequence_len)


async def read_object(request: Request, takes_images: bool = False) -> Json:
    limit = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
    try:
        body = await asyncio.wait_for(_read_body(request, limit), CLIENT_TIMEOUT_S)
    except asyncio.TimeoutError:
        raise ApiError(408, f"The request body did not arrive within {CLIENT_TIMEOUT_S} seconds.") from None
    return parse_object(body, request.scope[CHARGE])


def parse_object(body: bytes, charge: Charge = lambda size: None) -> Json:
    if len(body) > MAX_BODY_BYTES and _size_without_images(body) > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is larger than {MAX_BODY_BYTES} bytes, apart from its images.")
    values = sum(map(body.count, (b",", b"[", b"{")))
    charge((_BYTES_PER_CHARACTER - 1) * len(body) + _BYTES_PER_VALUE * values)
    try:
        # Unlike json.loads, this refuses half a surrogate pair, which no tokenizer can take.
        value = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError(400, "The request body must be a JSON object.")
    if checks.is_nested_beyond(value, MAX_NESTING):
        raise _too_deep()
    return value


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"The request body is larger than {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        request.scope[CHARGE](len(piece))
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _size_without_images(body: bytes) -> int:
    """Images may exceed the limit, because parsing takes time for each value and an image is one value."""
    size = len(body)
    for found in itertools.islice(_IMAGE_DATA.finditer(body), 4 * MAX_IMAGES):
        end = body.find(b'"', found.end())
        if body.find(b",", found.end(), end) < 0:  # or the same bytes could count twice
            size -= max(end - found.end(), 0)
    return size


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested more than {MAX_NESTING} levels deep.")
