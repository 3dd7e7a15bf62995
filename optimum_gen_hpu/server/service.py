"""The running server: the engine on the caller's thread behind the HTTP front, and its defaults."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import math
import os
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import try_to_load_from_cache

from optimum_gen_hpu.engine.engine import Engine
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.text.reader import TextReader

from .chats import ChatSetup
from .engine_loop import EngineLoop, StallWatch
from .exchange import ServedModel
from .front import GRACE_S, Front
from .intake import Intake
from .limits import AdmissionLimit

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase


_TEXT_ONLY = ChatSetup()
# The generation config's settings that become defaults, and their names in `SamplingParams`.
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


class Service:
    def __init__(
        self,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
        front: Front,
        *,
        name: str,
        vocab_size: int,
        defaults: Mapping[str, object],
        max_queue_size: int,
        aliases: Sequence[str] = (),
        adapters: Sequence[str] = (),
        chat: ChatSetup = _TEXT_ONLY,
        stall: StallWatch | None = None,
    ) -> None:
        """`front` may be running already.

        Requests may call the model by any of its `aliases`, but answers and metrics show `name`. `adapters`
        names the LoRAs that the engine has loaded.
        """
        self._front = front
        front.metrics.describe_model(name, engine.block_size, adapters)
        self._engine_loop = EngineLoop(engine, front.metrics, vocab_size, stall or StallWatch(math.inf))
        self._intake = Intake(tokenizer, vocab_size, engine.max_sequence_len, defaults, adapters, chat)
        self.tool_format = self._intake.chats.formats.format().name
        self._deadline = math.inf
        served = ServedModel(
            name=name,
            aliases=aliases,
            adapters=adapters,
            fingerprint=fingerprint(front.emulated),
            max_sequence_len=engine.max_sequence_len,
            takes_images=chat.processor is not None,
            reader=TextReader(tokenizer),
            metrics=front.metrics,
            intake=self._intake,
            engine_loop=self._engine_loop,
            admission=AdmissionLimit(engine.max_batch_size + max_queue_size),
            images_in_processor=asyncio.Semaphore(2),  # the second is on its way to the vision tower
            images_in_engine=asyncio.Semaphore(2 * engine.max_batch_size),  # so a freed slot finds one
        )
        front.served.set_result(served)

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
        """Fail every request and `/health`, and end soon. Any thread may call it, as ours may be stuck."""
        self._engine_loop.abandon(reason)
        self._deadline = min(self._deadline, time.monotonic())

    def stop(self, drain_s: float) -> None:
        """Take no more connections, and give open requests `drain_s` to end. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + drain_s)
        self._front.stop()


def fingerprint(emulated: bool) -> str:
    return "optimum-gen-hpu-emulated" if emulated else "optimum-gen-hpu"


def stated_settings(name: str, revision: str | None, config: GenerationConfig) -> dict[str, Any]:
    """Reads the checkpoint's file, since transformers 4 cannot tell a stated `top_k: 50` from its default."""
    file = "generation_config.json"
    path: object = os.path.join(name, file)
    if not os.path.isdir(name):
        path = try_to_load_from_cache(name, file, revision=revision)
    if isinstance(path, str) and os.path.isfile(path):
        return json.loads(Path(path).read_bytes())
    return config.to_diff_dict()


def checkpoint_defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The `SamplingParams` fields that the checkpoint states. The others keep OpenAI's defaults."""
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
