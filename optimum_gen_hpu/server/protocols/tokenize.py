"""vLLM's `/tokenize` and `/detokenize`."""

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import Field

from optimum_gen_hpu.server.body import RequestBody
from optimum_gen_hpu.server.exchange import checked_body, served_model
from optimum_gen_hpu.server.limits import read_object

from .chat_completions import ChatBody

router = APIRouter()


class TokenizeText(RequestBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    return_token_strs: bool = False


class Detokenize(RequestBody):
    tokens: list[int] = Field(fail_fast=True)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    served = await served_model(request)
    fields = await read_object(request, served.takes_images)
    body: TokenizeChat | TokenizeText
    if "messages" in fields:
        body = await checked_body(request, served, TokenizeChat, fields)
    else:
        body = await checked_body(request, served, TokenizeText, fields)
    with served.admission.holding(1):
        if isinstance(body, TokenizeChat):
            ids = await served.intake.tokenize_chat(body)
        else:
            ids = await served.intake.tokenize_text(body.prompt, body.add_special_tokens)
        pieces = await served.intake.pieces(ids) if body.return_token_strs else None
    answer = {"count": len(ids), "max_model_len": served.max_sequence_len, "tokens": ids}
    return Response(pydantic_core.to_json(answer | {"token_strs": pieces}), media_type="application/json")


@router.post("/detokenize")
async def detokenize(request: Request) -> dict[str, str]:
    served = await served_model(request)
    body = await checked_body(request, served, Detokenize, await read_object(request))
    with served.admission.holding(1):
        return {"prompt": await served.intake.detokenize(body.tokens)}
