"""Finds which format a model writes, by letting its own template render a call."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.text.chat import ChatEncoder
from optimum_gen_hpu.text.control_tokens import ControlTokens, all_templates

from .format import Format, Markers
from .harmony import Harmony
from .hermes import Described, Hermes
from .llama import Llama3
from .mistral import Mistral
from .parser import XML_SIGNATURE, XML_TEMPLATE
from .parts import Json, Wanted

_FORMATS: tuple[type[Format], ...] = (Harmony, Mistral, Hermes, Llama3)
_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "A"}},
    "required": ["a"],
}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "B", "parameters": _PARAMETERS}}]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"a": "b"}}}
_CHAT: list[Json] = [
    {"role": "user", "content": "C"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "D", "tool_call_id": _CALL["id"], "name": "probe"},
]


@dataclass(frozen=True)
class ModelFormats:
    native: Format  # `Described` if we do not know the template's format
    response_template: Json | None  # transformers can parse the replies by this
    shows_tools: bool  # whether the chat template puts tools into the prompt

    def leaves_to_transformers(self, wanted: Wanted) -> bool:
        """A grammar is written in our format, so our parser reads what it allows."""
        if self.response_template is None or wanted.needs_grammar:
            return False
        return self.shows_tools or not wanted.tools

    @property
    def summary(self) -> str:
        if self.response_template is None or not self.shows_tools:
            return self.native.name
        return f"parsed by transformers, and under a grammar {self.native.name}"


def detect_formats(tokenizer: PreTrainedTokenizerBase) -> ModelFormats:
    encoder = ChatEncoder(tokenizer)
    asked = _rendered(encoder, _CHAT[:1])
    shows_tools = "probe" in asked
    rendered = _rendered(encoder, _CHAT) or asked
    known = (kind for kind in _FORMATS if kind.signature.search(rendered))
    kind = next(known, Described) if shows_tools else Described
    native = kind(Markers(ControlTokens.of(tokenizer).spellings), all_templates(tokenizer), rendered)
    declared = getattr(tokenizer, "response_template", None)
    declared = declared or (XML_TEMPLATE if XML_SIGNATURE.search(rendered) else None)
    return ModelFormats(native, declared if versions.parses_responses(tokenizer) else None, shows_tools)


def _rendered(encoder: ChatEncoder, messages: list[Json]) -> str:
    try:
        return encoder.render(messages, _TOOLS)
    except ValueError:
        return ""
