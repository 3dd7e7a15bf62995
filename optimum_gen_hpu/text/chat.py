"""Chat messages as token ids. Only the template can write a control token, such as the end of a turn."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, cast

from optimum_gen_hpu import checks

from .control_tokens import ControlTokens, Mask, with_vouched_texts
from .omissions import IMAGE_PART, Message, first_omission
from .tokens import tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates build a control token from the role, as in `'<|' + role + '|>'`.
_ROLES = {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"}


class ChatIds(list[int]):
    """The ids of a chat. What the model adds is a reply of its own, and does not continue their text."""


@dataclass(frozen=True)
class ChatOptions:
    variables: Mapping[str, object] = field(default_factory=dict)  # such as `enable_thinking`
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # those that the tokenizer puts around any text


_USUAL = ChatOptions()


class _Refused(ValueError):
    """The template has raised."""


class _Template(NamedTuple):
    controls: ControlTokens
    mask: Mask
    words: set[str]  # every word in its source
    takes_parts: bool  # a vision-language model's template may print only the parts of a list


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer: PreTrainedTokenizerBase = tokenizer
        self._templates: dict[str, _Template] = {}

    def encode(
        self,
        messages: Sequence[object],
        tools: Sequence[Message] | None = None,
        options: ChatOptions = _USUAL,
        expand: Callable[[str], list[int]] | None = None,
    ) -> list[int]:
        """The ids of `apply_chat_template`, except that no string of the chat makes a control token.

        With `expand`, content may have parts of the type "image". `expand` is called once, and gives the ids
        of a text with each image's tokens in place of the template's placeholder.
        """
        chat = [_checked(message, has_images=expand is not None) for message in messages]
        source = self._source(tools)
        controls, mask, words, takes_parts = self._template(source)
        options = replace(options, variables=self._variables(options.variables, words))
        strings: list[str] = []
        try:
            hidden = {name: mask.hide(value, strings) for name, value in options.variables.items()}
            masked_options = replace(options, variables=hidden)
            masked_chat = [_masked(message, mask, strings) for message in chat]
            masked_tools = mask.hide(tools, strings)
        except RecursionError:
            raise ValueError("The chat messages are nested too deeply.") from None

        if takes_parts:
            chat = [_with_parts(message) for message in chat]
            masked_chat = [_with_parts(message) for message in masked_chat]

        text = self._render(source, chat, tools, options)
        checks.strings("text", text or None)
        with contextlib.suppress(_Refused):  # this template needs the real words, and has taken those
            if part := self.left_out(chat, tools, options):
                raise ValueError(f"The model's chat template would leave {part} out of the prompt.")
        masked = self._render(source, masked_chat, masked_tools, masked_options)

        ids = tokenize(self._tokenizer, text)
        if not _has_stray_control(ids, controls.split(masked)[1], "\0".join(strings), controls):
            return self._finished(expand(text) if expand else ids, options)
        if mask.reveal(masked) != text:
            # The template acts on something that the mask hid from it.
            searching = self._render(mask.hide_searches(source), masked_chat, masked_tools, masked_options)
            masked = searching if mask.reveal(searching) == text else masked
        if expand is not None:
            return self._finished(self._revealed(expand(masked), controls, mask), options)
        texts, written = controls.split(masked)
        return self._finished(controls.join([mask.reveal(part) for part in texts], written), options)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] | None, options: ChatOptions = _USUAL
    ) -> str:
        """Use this only for our own messages, since a user's words could pass for control tokens in it."""
        source = self._source(tools)
        takes_parts = self._template(source).takes_parts
        return self._render(
            source, list(map(_with_parts, messages)) if takes_parts else messages, tools, options
        )

    def left_out(
        self, messages: Sequence[Message], tools: Sequence[Message] | None, options: ChatOptions = _USUAL
    ) -> str | None:
        """Names the first part of the chat that the template does not show. Raises ValueError as `render`."""
        return first_omission(messages, lambda labelled: self.render(labelled, tools, options))

    def reads(self, variable: str) -> bool:
        """Whether the template has this name in it."""
        return variable in self._template(self._source(None)).words

    def _source(self, tools: Sequence[Message] | None) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("The tokenizer has no chat template, so pass text and not messages.")
        return self._tokenizer.get_chat_template(None, tools)

    def _variables(self, given: Mapping[str, object], words: set[str]) -> dict[str, object]:
        """The variables that the template reads. transformers takes them among its own arguments."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        taken = {*arguments, *self._tokenizer.special_tokens_map, "messages", "conversations"}
        if name := next(filter(taken.__contains__, given), None):
            raise ValueError(f"`chat_template_kwargs` cannot set `{name}`, which is not the template's own.")
        return {name: value for name, value in given.items() if name in words}

    def _revealed(self, ids: list[int], controls: ControlTokens, mask: Mask) -> list[int]:
        """The ids of a masked text, with each stretch between control tokens as the user wrote it."""
        revealed = []
        for is_control, group in itertools.groupby(ids, controls.spellings.__contains__):
            run = list(group)
            text = "" if is_control else self._tokenizer.decode(run, clean_up_tokenization_spaces=False)
            revealed += run if mask.reveal(text) == text else controls.join([mask.reveal(text)], [])
        return revealed

    def _finished(self, ids: list[int], options: ChatOptions) -> list[int]:
        if options.add_special_tokens:
            plain = tokenize(self._tokenizer, "a")
            framed = tokenize(self._tokenizer, "a", add_special_tokens=True)
            start = framed.index(plain[0])
            ids = [*framed[:start], *ids, *framed[start + len(plain) :]]
        return ids if options.continue_final_message else ChatIds(ids)

    def _template(self, source: str) -> _Template:
        if source not in self._templates:
            controls = ControlTokens(self._tokenizer, source)
            words = set(re.findall(r"\w+", " ".join(controls.split(source)[0])))
            mask = Mask(controls.spellings.values(), words)
            self._templates[source] = _Template(controls, mask, words, self._takes_parts(source))
        return self._templates[source]

    def _takes_parts(self, source: str) -> bool:
        message = {"role": "user", "content": "Some words"}

        def shows(given: Message) -> bool:
            try:
                return message["content"] in self._render(source, [given], None)
            except ValueError:
                return False

        return not shows(message) and shows(_with_parts(message))

    def _render(
        self, source: str, chat: Sequence[object], tools: object, options: ChatOptions = _USUAL
    ) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                chat,
                tools=tools,
                chat_template=source,
                add_generation_prompt=options.add_generation_prompt,
                continue_final_message=options.continue_final_message,
                tokenize=False,
                **options.variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            cause = with_vouched_texts(str(error))
            raise _Refused(f"The chat template refuses these messages: {cause}") from error
        return with_vouched_texts(text)


def _has_stray_control(ids: list[int], written: list[int], strings: str, controls: ControlTokens) -> bool:
    """Whether the ids hold a control token that the template did not write.

    The ids are checked as well as the strings, since the tokenizer's normalizer may complete a spelling.
    """
    found = Counter(filter(controls.spellings.__contains__, ids))
    if any(token != controls.unknown for token in found - Counter(written)):
        return True
    return any(controls.spellings[token] in strings for token in found)


def _masked(message: Message, mask: Mask, seen: list[str]) -> Message:
    masked: dict[str, object] = {}
    for key, value in message.items():
        name = key if key in ("role", "content") else cast(str, mask.hide(key, seen))
        if key == "content" and isinstance(value, list):
            masked[name] = [
                part | {"text": mask.hide(part["text"], seen)} if "text" in part else part for part in value
            ]
        else:
            masked[name] = value if key == "role" and value in _ROLES else mask.hide(value, seen)
    return masked


def _with_parts(message: Message) -> Message:
    content = message["content"]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return {**message, "content": parts}


def _checked(message: object, has_images: bool) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(message, Mapping) or not isinstance(role, str) or not re.fullmatch(r"\w+", role):
        raise ValueError("Each chat message needs a `role`, which is one word, and a `content`.")
    content = message.get("content")
    if content is None and role == "assistant":  # OpenAI's form of a turn without text
        content = ""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if has_images and IMAGE_PART in parts:
        return message
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("A chat message's `content` must be a string or a list of text parts.")
    return {**message, "content": "".join(map(str, texts))}
