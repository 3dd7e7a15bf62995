"""The server's answers without HTTP, for a caller that drives the engine itself."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from optimum_gen_hpu.engine.outputs import RequestOutput
from optimum_gen_hpu.text.formats.parts import Json
from optimum_gen_hpu.text.reader import TextReader

from . import limits
from .body import TextBody, parse
from .chats import ChatSetup, image_urls
from .conversation import Conversation
from .engine_loop import Submission, failure
from .errors import ApiError, needs
from .intake import Intake
from .protocols.chat_completions import ChatBody, ChatReply
from .protocols.completions import CompletionBody, CompletionReply
from .protocols.responses import ResponsesBody, ResponsesReply
from .replies import Reply
from .request_log import IgnoredFieldLog
from .service import fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ENDPOINTS: dict[str, tuple[type[TextBody | Conversation], type[Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponsesBody, ResponsesReply),
}


class Request(NamedTuple):
    body: TextBody | Conversation
    reply_type: type[Reply]

    @property
    def has_images(self) -> bool:
        return isinstance(self.body, Conversation) and bool(image_urls(self.body.turns()))


def read_request(url: str, fields: Json) -> Request:
    """Checks all that can be checked without a model. Raises ApiError."""
    if url not in _ENDPOINTS:
        message = f"`url` must be one of {', '.join(_ENDPOINTS)}, but is {url[:64]!r}."
        raise ApiError(404, message, "url", "invalid_url")
    body_type, reply_type = _ENDPOINTS[url]
    sent = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    with _failing_alone():
        body = parse(body_type, limits.parse_object(sent))
    if body.stream:
        raise needs("stream", "to be false in a batch")
    return Request(body, reply_type)


class Offline:
    """The caller runs the prompts of what `submit` returns, and hands their outputs to `answer`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        name: str,
        emulated: bool,
        vocab_size: int,
        max_sequence_len: int,
        defaults: Mapping[str, object],
        adapters: Sequence[str],
        chat: ChatSetup,
    ) -> None:
        self._intake = Intake(tokenizer, vocab_size, max_sequence_len, defaults, adapters, chat)
        self._reader = TextReader(tokenizer)
        self._name = name
        self._fingerprint = fingerprint(emulated)
        self._vocab_size = vocab_size
        self._adapters = adapters
        self._ignored = IgnoredFieldLog()
        self._loop = asyncio.new_event_loop()

    def submit(self, request: Request) -> Submission:
        """Raises ApiError."""
        with _failing_alone():
            return self._loop.run_until_complete(self._submit(request.body))

    def answer(self, request: Request, submission: Submission, outputs: Sequence[RequestOutput]) -> Json:
        """Raises ApiError."""
        for prompt, output in zip(submission.prompts, outputs, strict=True):
            for completion in output.outputs:
                if completion.error:
                    raise failure(prompt, completion, self._vocab_size)
        submission.outputs = dict(enumerate(outputs))
        submission.end()
        body = request.body
        model = body.model if body.model in self._adapters else self._name
        with _failing_alone():
            return request.reply_type(body, submission, self._reader, model, self._fingerprint).whole()

    def close(self) -> None:
        self._intake.close()
        self._loop.close()

    async def _submit(self, body: TextBody | Conversation) -> Submission:
        submission = Submission(stream=False, arrived=time.perf_counter(), on_end=lambda _: None)
        # The caller bounds the open requests, so there is no memory to account for.
        prompts = await self._intake.encode(body, charge=lambda _: None)
        if isinstance(body, Conversation) and prompts[0].lacks_images:
            prompts = [await self._intake.process_images(body, prompts[0])]
        submission.prompts = prompts
        self._ignored.note(body.ignored_fields)
        return submission


@contextlib.contextmanager
def _failing_alone() -> Iterator[None]:
    """As over HTTP, an error that we did not foresee fails its own request and no other."""
    try:
        yield
    except ApiError:
        raise
    except Exception as error:
        raise ApiError(500, f"The request failed with {type(error).__name__}: {error}") from error
