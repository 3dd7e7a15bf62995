"""The bodies of `/tokenize` and `/detokenize`, as vLLM has them."""

from pydantic import Field

from optimum_gen_hpu.server.body import Object

from .chat_completions import ChatBody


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
