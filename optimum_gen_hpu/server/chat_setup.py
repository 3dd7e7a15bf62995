"""What the server needs of a checkpoint for chats, besides its tokenizer: a template, and a processor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from optimum_gen_hpu.errors import UsageError, first_line, logger
from optimum_gen_hpu.models.backends.media_encoder import placeholder_ids
from optimum_gen_hpu.text.chat import ChatEncoder

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class ChatSetup:
    processor: ProcessorMixin | None = None  # for images
    why_no_images: str = "this model takes text only"
    separates_reasoning: bool = True


def set_up_chats(
    name: str,
    source: dict[str, Any],
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    template: str | None,
) -> ChatSetup:
    """Also gives the tokenizer its template. `source` has the keywords of `from_pretrained`."""
    setup = _load_processor(name, source) if _has_images(config) else ChatSetup()
    if template is not None:
        tokenizer.chat_template = template
        _check_template(tokenizer)
    if setup.processor is not None:
        setup.processor.chat_template = template or setup.processor.chat_template
        tokenizer.chat_template = tokenizer.chat_template or setup.processor.chat_template
    if not tokenizer.chat_template:
        logger.warning("The tokenizer has no chat template, so chats are refused. --chat_template gives one.")
    return setup


def _has_images(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "vision_config", None) or placeholder_ids(config))


def _load_processor(name: str, source: dict[str, Any]) -> ChatSetup:
    """Text is served without one, as where its package is missing."""
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(name, **source)
    except Exception as error:  # each model has its own, with needs of its own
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
