"""What the headers and the log say of a request. Neither ever has its text, its key or its query string."""

import logging
import re
import time
import uuid
from collections.abc import Iterable

from .body import REQUEST_ID, Body, RequestBody
from .engine_loop import Submission

RECORD = "optimum_gen_hpu.record"  # the key of a request's `RequestRecord` in its ASGI scope
ID_HEADER = "X-Request-Id"
IGNORED_HEADER = "X-Ignored-Fields"
_MOST_LOGGED_FIELDS = 1024

logger = logging.getLogger("optimum_gen_hpu.server.requests")


class RequestRecord:
    """The parts of the server fill this in as the request passes them."""

    def __init__(self, sent_id: str) -> None:
        """An id that would not be safe in a header or a log is replaced."""
        self._sent_id = sent_id if re.fullmatch(REQUEST_ID, sent_id) else None
        self.id = self._sent_id or uuid.uuid4().hex
        self.status = 499  # nginx's code for a client that left before any answer
        self.ignored_fields: list[str] = []
        self._arrived = time.perf_counter()
        self._details: dict[str, object] = {}

    def note_body(self, body: RequestBody) -> None:
        """As in vLLM, the header's id comes before the body's."""
        self.ignored_fields = body.ignored_fields  # the same list, since the intake may add to it
        if isinstance(body, Body):
            self.id = body.request_id = self._sent_id or body.request_id or self.id

    def note(self, **details: object) -> None:
        self._details |= details

    def note_answer(self, submission: Submission) -> None:
        if submission.queued:
            self.note(prompt_tokens=sum(len(prompt.token_ids) for prompt in submission.prompts))
        if not submission.complete:
            return
        by_prompt = [output.outputs for _, output in sorted(submission.outputs.items())]
        choices = [choice for of_prompt in by_prompt for choice in of_prompt]
        self.note(
            cached_tokens=sum(of_prompt[0].cached_tokens for of_prompt in by_prompt),
            completion_tokens=sum(choice.completion_tokens for choice in choices),
            finish_reason=",".join(sorted({choice.finish_reason for choice in choices})),
            queue_s=choices[0].queue_time_s,
        )
        if (first_token_s := choices[0].time_to_first_token_s) is not None:
            self.note(first_token_s=submission.queued - self._arrived + first_token_s)

    def headers(self) -> dict[str, str]:
        ignored = {IGNORED_HEADER: ", ".join(self.ignored_fields)} if self.ignored_fields else {}
        return {ID_HEADER: self.id, **ignored}

    def log(self, method: str, route: str) -> None:
        fields = {"id": self.id, "method": method, "route": route, "status": self.status, **self._details}
        fields["total_s"] = time.perf_counter() - self._arrived
        words = (
            f"{name}={value:.3f}" if isinstance(value, float) else f"{name}={value}"
            for name, value in fields.items()
            if value is not None
        )
        logger.info("%s", " ".join(words))


class IgnoredFieldLog:
    """Names each ignored field once. Clients choose the names, so only so many are remembered and logged."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def note(self, fields: Iterable[str]) -> None:
        new = [field for field in fields if field not in self._named]
        if new and len(self._named) < _MOST_LOGGED_FIELDS:
            self._named.update(new)
            logger.warning("Ignoring these fields of a request (each is logged once): %s", ", ".join(new))
