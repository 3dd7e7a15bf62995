"""The running server: the device on the caller's thread, behind the HTTP front, and the drain."""

from __future__ import annotations

import dataclasses
import math
import socket
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu.engine.engine import Engine
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.text.reader import TextReader

from .chats import ChatSetup
from .engine_loop import EngineLoop, StallWatch
from .exchange import Backend, ImagePlaces
from .front import GRACE_S, Front, ServedModel
from .intake import Intake
from .limits import AdmissionLimit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_TEXT_ONLY = ChatSetup()


class Service:
    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        *,
        name: str,
        vocab_size: int,
        emulated: bool,
        defaults: Mapping[str, Any],
        max_queue_size: int,
        api_key: str | None,
        adapters: Sequence[str] = (),
        chat: ChatSetup = _TEXT_ONLY,
        front: Front | None = None,
        stall: StallWatch | None = None,
    ) -> None:
        """`adapters` are the names of those that the engine has loaded. A given `front` may be running."""
        self._front = front or Front(emulated, api_key)
        self.connections = self._front.connections
        self._engine_loop = EngineLoop(engine, self._front.metrics, vocab_size, stall or StallWatch(math.inf))
        self._intake = Intake(tokenizer, vocab_size, engine.max_sequence_len, defaults, adapters, chat)
        self.tool_format = self._intake.chats.formats.summary
        self._deadline = math.inf
        admission = AdmissionLimit(engine.max_batch_size + max_queue_size)
        images = ImagePlaces(engine.max_batch_size)
        backend = Backend(admission, images, self._front.metrics, self._intake, self._engine_loop)
        takes_images = chat.processor is not None
        served = ServedModel(
            name, engine.max_sequence_len, TextReader(tokenizer), backend, adapters, takes_images
        )
        self._front.startup.served.set_result(served)

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The calling thread is the only one on the device."""
        self._front.start(listener)
        try:
            while self._front.is_running and time.monotonic() < self._deadline + GRACE_S:
                if time.monotonic() >= self._deadline:
                    self._engine_loop.close("The server shut down before this request finished.")
                self._engine_loop.run_once()
        finally:
            self._intake.close()
        if self._engine_loop.died:
            raise RuntimeError("the engine died while serving; the cause is logged above")
        if self._deadline == math.inf:
            raise RuntimeError("the HTTP server stopped by itself")

    def abandon(self, reason: str) -> None:
        """Fail every request and `/health`, and end soon after. For any thread, since ours may be stuck."""
        self._engine_loop.abandon(reason)
        self._deadline = min(self._deadline, time.monotonic())

    def stop(self, drain_s: float) -> None:
        """Take no more connections, and give open requests so long to finish. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + drain_s)
        self._front.stop()


_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "no_repeat_ngram_size")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
# These would change transformers' answer, unless they have the value given here.
_NOT_APPLIED = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length"], 0),
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "stop_strings", "max_length"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}


def checkpoint_defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
    """SamplingParams fields, from what the checkpoint states. The rest keep OpenAI's defaults."""
    defaults = {ours: stated[theirs] for theirs, ours in _NAMES.items() if stated.get(theirs) is not None}
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        dataclasses.replace(SamplingParams(max_tokens=None), **defaults)
    except ValueError as error:
        raise ValueError(f"the checkpoint's generation config cannot be used: {error}") from None
    left_out = [name for name, idle in _NOT_APPLIED.items() if stated.get(name) not in (None, idle, [])]
    if left_out:
        logger.warning("The server does not apply the checkpoint's %s.", ", ".join(left_out))
    return defaults
