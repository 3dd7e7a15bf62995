"""From a conversation to its prompt, to what its reply may be, and to the parser of that reply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from optimum_gen_hpu.errors import UsageError, first_line, logger
from optimum_gen_hpu.models.backends.media_encoder import placeholder_ids
from optimum_gen_hpu.text.chat import ChatEncoder, ChatOptions
from optimum_gen_hpu.text.formats.grammar import grammar_of
from optimum_gen_hpu.text.formats.model import ModelFormats
from optimum_gen_hpu.text.formats.parser import FormatParser, ReplyParser
from optimum_gen_hpu.text.formats.parts import Json, Thinking, Tool, Wanted
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.schema import loosened
from optimum_gen_hpu.text.omissions import IMAGE_PART
from optimum_gen_hpu.text.reader import TextReader
from optimum_gen_hpu.text.repairs import Chat

from .conversation import Conversation, Function, Image
from .errors import ApiError
from .images import load_processor

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin


_CUE_TOKENS = 64  # enough for the mark that a prompt may end with, spelt byte by byte
_MOST_TOOLS_FREED = 3  # one by one, since each takes another compilation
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
        logger.warning(
            "The tokenizer has no chat template, so chats are refused. `serve --chat_template` gives one."
        )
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
        self._separates_reasoning = separates_reasoning
        self._reader = TextReader(tokenizer)
        self.formats = ModelFormats(tokenizer)

    def wanted(self, body: Conversation, turns: list[Json]) -> Wanted:
        choice = body.choice()
        must_call = choice.mode == "required"
        tools = [
            _tool(function, f"`tools[{number}]`", must_call)
            for number, function in enumerate(body.offered())
            if choice.names is None or function.name in choice.names
        ]
        parallel = body.parallel_tool_calls and not choice.is_single
        is_strict = any(function.strict for function in body.offered())
        checks_calls = bool(tools) and (must_call or is_strict or not parallel or choice.names is not None)
        origin, answer = body.constraint or ("", None)
        boundary = self.formats.boundary(_chat(body, turns))
        return Wanted(tools, must_call, parallel, checks_calls, answer, f"`{origin}`", boundary=boundary)

    def encode(
        self,
        body: Conversation,
        turns: list[Json],
        wanted: Wanted,
        encoder: ChatEncoder,
        expand: Callable[[str], list[int]] | None = None,
    ) -> list[int]:
        """`expand` is for images, as in `ChatEncoder.encode`. Raises ValueError."""
        messages, tools = self.formats.for_template(_chat(body, turns), wanted.boundary, encoder)
        adds_prompt = body.add_generation_prompt
        options = ChatOptions(
            self._variables(body, encoder),
            not body.continue_final_message if adds_prompt is None else adds_prompt,
            body.continue_final_message,
            body.add_special_tokens,
        )
        return encoder.encode(messages, tools, options, expand)

    def after_prompt(self, body: Conversation, wanted: Wanted, ids: Sequence[int]) -> Wanted:
        """Adds whether the model may still reason, which depends on how the prompt ends."""
        if body.continue_final_message:
            return replace(wanted, thinking=Thinking.OVER)
        cue = b"".join(map(self._reader.token_bytes.bytes_of, ids[-_CUE_TOKENS:]))
        return replace(wanted, thinking=self.formats.format().thinking_after(cue.decode(errors="replace")))

    def stops(self, wanted: Wanted, given: Json) -> Json:
        """The request's `stop` and `stop_token_ids`, with what follows a call."""
        format = self.formats.format(wanted.boundary)
        # Under a grammar, a string of the answer or of an argument may have any text in it.
        is_free = wanted.answer is None and not wanted.must_call
        return {
            "stop_token_ids": [*given.get("stop_token_ids", ()), *format.stop_ids],
            "stop": [*given.get("stop", ()), *(format.stop_strings if is_free else ())],
        }

    def compile(self, wanted: Wanted, compiler: GrammarCompiler) -> Grammar:
        """A tool that is not strict may have any arguments if even its loosened schema fails."""
        format = self.formats.format(wanted.boundary)
        failures = 0
        while True:
            try:
                return compiler.compile(grammar_of(format, wanted))
            except ValueError as error:
                loose = [tool for tool in wanted.tools if tool.is_held and not tool.is_strict]
                if not loose:
                    raise
                named = [tool for tool in loose if str(error).startswith(tool.origin)]
                freed = named if named and failures < _MOST_TOOLS_FREED else loose
                tools = [tool._replace(is_held=False) if tool in freed else tool for tool in wanted.tools]
                wanted = replace(wanted, tools=tools)
                failures += 1

    def parser_factory(
        self, body: Conversation, wanted: Wanted, ids: list[int]
    ) -> Callable[[], ReplyParser] | None:
        """A function that makes a parser for each choice, or None if the reply is plain text."""
        format = self.formats.format(wanted.boundary)
        separates = self._separates_reasoning or wanted.needs_grammar or not body.include_reasoning
        if not (wanted.tools or (separates and format.has_frames)):
            return None
        skips = body.skip_special_tokens
        return lambda: ReplyParser(
            FormatParser(format, wanted), self._reader, ids, skips, self.formats.new_call_id
        )

    def _variables(self, body: Conversation, encoder: ChatEncoder) -> Json:
        variables: Json = {}
        if given := body.effort():
            field, effort = given
            variables = self.formats.effort_variables(effort)
            if effort != "none" and not self.formats.has_effort_switch:
                body.ignore(field)
        if body.documents:
            if not encoder.reads("documents"):
                message = (
                    "`documents` is not supported for this model, whose chat template does not show them."
                )
                raise ApiError(400, message, "documents", "unsupported_parameter")
            variables["documents"] = body.documents
        return variables | body.chat_template_kwargs


def _chat(body: Conversation, turns: list[Json]) -> Chat:
    tools = [function.for_template() for function in body.offered()]
    return Chat(_with_names(list(map(_with_placeholders, turns))), tools or None)


def _tool(function: Function, origin: str, must_call: bool) -> Tool:
    """Only a strict or a forced call must fit its schema."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list):
        schema["additionalProperties"] = not all(str(name) in properties for name in required)
    if must_call and not function.strict:
        schema = loosened(schema)
    return Tool(function.name, schema, origin, function.strict or must_call, function.strict)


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
