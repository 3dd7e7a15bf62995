"""From a conversation to its prompt, to what its reply may be, and to the parser of that reply."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from optimum_gen_hpu.errors import UsageError, first_line, logger
from optimum_gen_hpu.models.backends.media_encoder import placeholder_ids
from optimum_gen_hpu.text.chat import IMAGE_PART, ChatEncoder, ChatOptions
from optimum_gen_hpu.text.formats.detection import detect_formats
from optimum_gen_hpu.text.formats.format import Format
from optimum_gen_hpu.text.formats.parser import DeclaredParser, FormatParser, ReplyParser, TokenParser
from optimum_gen_hpu.text.formats.parts import Json, Thinking, Tool, Wanted
from optimum_gen_hpu.text.reader import TextReader

from .conversation import Conversation, Function, Image
from .errors import ApiError
from .images import load_processor

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_CUE_TOKENS = 16  # enough for the marker that a prompt may end with, spelt byte by byte
_ANY_ARGUMENTS = {"type": "object"}
# If a schema has only these keywords, its properties are all the parameters that its function has.
_ANNOTATIONS = ("title", "description", "$schema")
_PLAIN_KEYWORDS = {"type", "properties", "required", "$defs", "definitions", *_ANNOTATIONS}


@dataclass(frozen=True)
class ChatSetup:
    """What the server needs for chats, besides the tokenizer and its template."""

    processor: ProcessorMixin | None = None  # for images
    why_no_images: str = "this model takes text only"
    separates_reasoning: bool = True


def set_up_chats(
    name: str,
    source: Mapping[str, object],
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
) -> ChatSetup:
    """Loads the processor, and gives the tokenizer its template. `source` goes to `from_pretrained`."""
    has_images = getattr(config, "vision_config", None) or placeholder_ids(config)
    setup = _load_processor(name, source, config) if has_images else ChatSetup()
    if template is not None:
        tokenizer.chat_template = template
        _check_template(tokenizer)
    if setup.processor is not None:
        setup.processor.chat_template = template or setup.processor.chat_template
        tokenizer.chat_template = tokenizer.chat_template or setup.processor.chat_template
    if not tokenizer.chat_template:
        logger.warning("The tokenizer has no chat template, so chats are refused. --chat_template gives one.")
    return setup


def _load_processor(name: str, source: Mapping[str, object], config: PretrainedConfig) -> ChatSetup:
    """If the processor does not load, as when it needs a missing package, text is still served."""
    try:
        processor = load_processor(name, source, config)
    except Exception as error:  # each model has a processor of its own, which may fail in any way
        why = f"the model's processor did not load ({first_line(error)})"
    else:
        if hasattr(processor, "image_processor"):
            return ChatSetup(processor)
        why = "the checkpoint has no processor for images"
    logger.warning("Images are refused, since %s.", why)
    return ChatSetup(why_no_images=why)


def _check_template(tokenizer: PreTrainedTokenizerBase) -> None:
    words = "Some words"
    try:
        rendered = ChatEncoder(tokenizer).render([{"role": "user", "content": words}], None)
    except ValueError as error:
        cause = error.__cause__ or error
        place = f"line {cause.lineno}: " if isinstance(cause, TemplateSyntaxError) else ""
        raise UsageError(f"--chat_template: {place}{first_line(cause)}") from None
    if words not in rendered:
        raise UsageError("--chat_template: what it renders does not have the user's message in it")


def image_urls(turns: Sequence[Json]) -> list[str]:
    listed = (turn["content"] for turn in turns if isinstance(turn["content"], list))
    return [part.url for parts in listed for part in parts if isinstance(part, Image)]


class Chats:
    """This keeps nothing of a request, so any thread may use it with that thread's own encoder."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, separates_reasoning: bool) -> None:
        self._tokenizer = tokenizer
        self._separates_reasoning = separates_reasoning
        self._reader = TextReader(tokenizer)
        self.formats = detect_formats(tokenizer)

    def wanted(self, body: Conversation) -> Wanted:
        choice = body.choice()
        must_call = choice.mode == "required"
        tools = [
            Tool(function.name, _arguments_schema(function, must_call), f"`tools[{number}]`")
            for number, function in enumerate(body.offered())
            if choice.names is None or function.name in choice.names
        ]
        parallel = body.parallel_tool_calls and not choice.is_single
        is_strict = any(function.strict for function in body.offered())
        checks_calls = must_call or is_strict or not parallel or choice.names is not None
        origin, answer = body.constraint or ("", None)
        return Wanted(tools, must_call, parallel, bool(tools) and checks_calls, answer, f"`{origin}`")

    def encode(
        self,
        body: Conversation,
        turns: list[Json],
        wanted: Wanted,
        encoder: ChatEncoder,
        expand: Callable[[str], list[int]] | None = None,
    ) -> list[int]:
        """`expand` is for images, as in `ChatEncoder.encode`. Raises ValueError."""
        messages = _with_names(list(map(_with_placeholders, turns)))
        tools = _tools_for_template(body)
        if not (self.formats.leaves_to_transformers(wanted) and self.formats.shows_tools):
            messages, tools = self.formats.native.for_template(messages, tools)
        adds_prompt = body.add_generation_prompt
        options = ChatOptions(
            _effort_variables(body, encoder, self.formats.native) | body.chat_template_kwargs,
            not body.continue_final_message if adds_prompt is None else adds_prompt,
            body.continue_final_message,
            body.add_special_tokens,
        )
        return encoder.encode(messages, tools, options, expand)

    def after_prompt(self, body: Conversation, wanted: Wanted, ids: Sequence[int]) -> Wanted:
        """Adds whether the model may still reason, which depends on how the prompt ends."""
        if body.continue_final_message or not self.formats.native.reasons:
            return replace(wanted, thinking=Thinking.OVER)
        cue = b"".join(map(self._reader.token_bytes.bytes_of, ids[-_CUE_TOKENS:]))
        return replace(wanted, thinking=self.formats.native.thinking_after(cue.decode(errors="replace")))

    def parser_factory(
        self, body: Conversation, wanted: Wanted, ids: list[int]
    ) -> Callable[[], ReplyParser] | None:
        """A function that makes a parser for each choice, or None if the reply is plain text."""
        native = self.formats.native
        if not (self._separates_reasoning or wanted.tools or wanted.needs_grammar) and body.include_reasoning:
            return None
        make: Callable[[], TokenParser]
        if (template := self.formats.response_template) and self.formats.leaves_to_transformers(wanted):
            make = functools.partial(
                DeclaredParser, self._tokenizer, template, ids, _tools_for_template(body)
            )
        elif wanted.tools or native.reasons:
            make = functools.partial(FormatParser, native, wanted)
        else:
            return None
        return lambda: ReplyParser(make(), self._reader, ids, body.skip_special_tokens, native.new_call_id)


def _tools_for_template(body: Conversation) -> list[Json] | None:
    return [function.for_template() for function in body.offered()] or None


def _arguments_schema(function: Function, must_call: bool) -> Json:
    """What the grammar holds a call's arguments to. Only a strict or a forced call must fit its schema."""
    if not (function.strict or must_call):
        return _ANY_ARGUMENTS
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list):
        schema["additionalProperties"] = not all(str(name) in properties for name in required)
    return schema


def _with_placeholders(turn: Json) -> Json:
    if isinstance(turn["content"], str):
        return turn
    parts = [
        IMAGE_PART if isinstance(part, Image) else {"type": "text", "text": part} for part in turn["content"]
    ]
    return turn | {"content": parts}


def _with_names(turns: list[Json]) -> list[Json]:
    """Some templates show a result under its tool's name, which OpenAI's messages leave out."""
    names: dict[str, str] = {}
    named = []
    for turn in turns:
        names |= {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
        name = names.get(turn["tool_call_id"]) if "tool_call_id" in turn else None
        named.append(turn if name is None else {"name": name} | turn)
    return named


def _effort_variables(body: Conversation, encoder: ChatEncoder, native: Format) -> Json:
    given = body.effort()
    if given is None:
        return {}
    field, effort = given
    variables: Json = {"enable_thinking": effort != "none"}
    if effort == "none":
        return variables | native.least_effort
    variables["reasoning_effort"] = effort
    if not any(map(encoder.reads, variables)):
        message = f"`{field}` is not supported for this model, whose chat template has no switch for it."
        raise ApiError(400, message, field, "unsupported_parameter")
    return variables
