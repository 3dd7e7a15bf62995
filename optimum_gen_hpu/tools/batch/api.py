"""Runs lines through the server's code. That needs the `serve` extra, so it is imported for the first one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.server.errors import ApiError
from optimum_gen_hpu.tools import loading

from .lines import ApiLine, BadLine, Json, Line

if TYPE_CHECKING:
    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.server.chats import ChatSetup
    from optimum_gen_hpu.server.offline import Offline, Request


class Api:
    def __init__(self, settings: loading.EngineSettings, names: Sequence[str]) -> None:
        """A request may name any of `names`, and its answer shows the first."""
        self._settings = settings
        self._names = names
        self._chat: ChatSetup | None = None
        self.is_needed = False
        self.has_images = False

    def checked(self, line: Line) -> Line:
        """Gives an `ApiLine` its request, or else turns it into a `BadLine`."""
        if not isinstance(line, ApiLine):
            return line
        try:
            request = self._read(line)
        except ApiError as error:
            return BadLine(line.line, line.input_hash, line.id, error)
        self.is_needed = True
        self.has_images = self.has_images or request.has_images
        return replace(line, request=request)

    def set_up_chats(self, checkpoint: loading.Checkpoint) -> None:
        """Call this before the engine is made, since it may give the tokenizer its template."""
        from optimum_gen_hpu.server.chats import set_up_chats

        model = checkpoint.settings
        self._chat = set_up_chats(
            model.name, model.hub_options, checkpoint.config, checkpoint.tokenizer, None
        )

    def start(self, loaded: loading.LoadedModel, engine: Engine, defaults: Json) -> Offline:
        from optimum_gen_hpu.server.offline import Offline

        assert self._chat is not None
        return Offline(
            loaded.tokenizer,
            name=self._names[0],
            emulated=loaded.runtime.emulated,
            vocab_size=loaded.model.config.get_text_config().vocab_size,
            max_sequence_len=engine.max_sequence_len,
            defaults=defaults,
            adapters=list(self._settings.adapters),
            chat=self._chat,
        )

    def _read(self, line: ApiLine) -> Request:
        if not self.is_needed:
            loading.start_runtime(self._settings.model)  # before the server's code imports torch
        try:
            from optimum_gen_hpu.server.offline import read_request
        except ModuleNotFoundError as error:
            raise UsageError(
                f"line {line.line} needs the server's code, and {error.name} is not installed: "
                "pip install 'optimum-gen-hpu[serve]'"
            ) from None
        request = read_request(line.url, line.body)
        name = request.body.model
        if name and name not in (*self._names, *self._settings.adapters):
            message = (
                f"The model {name[:200]!r} is neither --model nor a --lora. "
                "To have --model answer to that name, give it to --served_model_name."
            )
            raise ApiError(404, message, "model", "model_not_found")
        return request
