"""The bodies of `/tokenize` and `/detokenize`, as vLLM has them."""

from pydantic import Field

from .chat_protocol import ChatBody
from .fields import Object


class TokenizeText(Object):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    return_token_strs: bool = False


class Detokenize(Object):
    model: str = ""
    tokens: list[int] = Field(fail_fast=True)
