"""Fits a call to what the model's backend can do, and says what then has no effect."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from optimum_gen_hpu.compat import gaudi_loop
from optimum_gen_hpu.compat.gaudi_backend import GaudiBackend
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.execution.runner import Launch
from optimum_gen_hpu.execution.self_check import self_check, without_failed_graphs
from optimum_gen_hpu.models.backends.base import ModelBackend, ModelOptions
from optimum_gen_hpu.models.code import is_users_code
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.graphs import CapturePolicy
from optimum_gen_hpu.sampling.hooks import name_of

from . import delegation
from .assistant import find_assistant
from .cache_reuse import Turn
from .call import GenerateCall, parse_options
from .inputs import encode_media
from .layout import CallLayout, lay_out
from .lora import LoraChoice
from .request import GenerateRequest, make_request
from .session import Session
from .stats import GenerationStats
from .whisper import is_for_whisper_alone


def fit_call(
    model: PreTrainedModel,
    call: GenerateCall,
    backend: ModelBackend,
    session: Session,
    runtime: Runtime,
    stats: GenerationStats,
    lora: LoraChoice | None = None,
) -> tuple[GenerateRequest, ModelBackend]:
    """Raises Refusal if the step runs this model, but not this call."""
    options = parse_options(call.options, runtime, session.notices)
    has_cache = not model.config.is_encoder_decoder or (call.has_beams and not is_for_whisper_alone(call))
    turn = Turn(model, call, session) if has_cache else None
    if (turn is not None and turn.keeps_cache) or options.kv_cache_dtype == "fp8":
        session.verified.update_version(options.hpu_graphs)
    request = make_request(model, call, options, session, runtime, stats)
    delegation.check_length(model, call, request)
    request = replace(request, turn=turn, assistant=find_assistant(model, call, session, runtime))
    backend = _backend_for(request, backend, session)
    if options.kv_cache_dtype == "fp8":
        backend = session.verified.with_fp8_cache(backend, session.notices)
    if request.prompts.embeds is not None and not backend.takes_embeds:
        raise Refusal("the call passes `inputs_embeds` to a model whose layers need the ids")
    request = _fit_users_code(call, request, backend, session.notices)
    if request.beams is not None:
        _check_takes_beams(request, backend)
    request = _fit_drafts(request, backend, session.notices)
    if request.use_mtp:
        headed = session.with_head(backend, runtime)
        request, backend = replace(request, use_mtp=headed is not None), headed or backend
    request = _fit_model_options(model, request, backend, session.notices)
    if lora is not None:
        if call.media_inputs(model):
            lora.check_media(backend)
        beams = request.beams.beams if request.beams else 1
        lora = lora.for_rows(len(request.rows), call.copies, beams)
    try:
        media: Sequence[Media | None] = encode_media(call, request.prompts, backend, runtime, stats)
    except (ValueError, RuntimeError) as error:
        if turn is None or not turn.has_earlier_media:
            raise
        raise Refusal("the call passes only the images that its cache lacks") from error
    if turn is not None:
        media = turn.plan(request.prompts, backend, media, lora)
    _say_what_is_slower(request, backend, session.notices)
    return replace(request, lora=lora, media=media), backend


def checked_layout(
    request: GenerateRequest, backend: ModelBackend, session: Session, runtime: Runtime
) -> tuple[GenerateRequest, CallLayout]:
    """The self-check has passed for the layout, and the request does without the graphs that have failed."""
    options = request.options
    launch = Launch(CapturePolicy(options.hpu_graphs), PassCounters(), options.model, options.sample_in_graph)
    layout = lay_out(request, backend, session, runtime)
    is_paged = bool(layout.needed.blocks)
    self_check(runtime, backend.with_wide_cache or backend, launch, is_paged, session.notices)
    if is_paged and not backend.attends_by_blocks:
        return checked_layout(request, backend, session, runtime)
    launch = without_failed_graphs(launch, backend)
    return request.with_options(hpu_graphs=launch.captures, sample_in_graph=launch.sample_in_graph), layout


def _backend_for(request: GenerateRequest, own: ModelBackend, session: Session) -> ModelBackend:
    """optimum-habana's classes take no drafts, beams or chunks, so those run in transformers' code."""
    has_fp8_cache = request.options.kv_cache_dtype == "fp8"  # their attention would widen all of it
    needs_stock_code = bool(request.drafts or request.beams or request.chunk_size or has_fp8_cache)
    is_long = request.longest_prompt > DEFAULT_CHUNK_SIZE or bool(request.turn and request.turn.is_continued)
    if not isinstance(own, GaudiBackend) or not (needs_stock_code or is_long):
        return own
    try:
        stock = session.verified.backend(stock_code=True)
    except Refusal:
        return own
    # A long or continued prompt alone is no reason to refuse an option that the class itself takes.
    return stock if needs_stock_code or not stock.refused_options(request.options.model) else own


def _fit_users_code(
    call: GenerateCall, request: GenerateRequest, backend: ModelBackend, notices: Notices
) -> GenerateRequest:
    """Gives the call transformers' own shapes where the code needs them, or else leaves it to a parent."""
    needs = backend.needs
    callback = next(filter(is_users_code, _callbacks(call)), None)
    if callback is not None and needs.is_in_graphs:
        needs = CodeNeeds.every_pass(f"{name_of(callback)} could change what your code in the model reads")
    request = replace(request, needs=needs)
    reason = needs.exact_passes or needs.exact_prompts
    if reason is None:
        return request
    asked = {
        "beam search": request.beams,
        "a cache": call.cache is not None,
        "`prefill_chunk_size`": request.chunk_size,
        "scores for its prompt": request.scorer,
        "a cache to return": backend.needs.exact_passes and _may_want_its_cache(call),
        "padded rows": needs.exact_passes and not request.prompts.fed.real.all(),
    }
    if name := next(filter(asked.get, asked), None):
        raise Refusal(f"the call has {name}, and {reason}")
    if needs.exact_passes:
        notices.say(f"every pass runs uncaptured and unpadded, because {reason}.")
        return request.with_options(hpu_graphs=False)
    notices.say(f"each prompt is fed alone and unpadded, so a new length compiles, because {reason}.")
    return request


def _may_want_its_cache(call: GenerateCall) -> bool:
    """Log-probabilities need a dictionary too, and no parent has them."""
    return bool(call.config.return_dict_in_generate) and call.options.get("logprobs") is None


def _callbacks(call: GenerateCall) -> list[object]:
    """What runs between a call's passes."""
    named = call.named
    singles = named.get("streamer"), named.get("prefix_allowed_tokens_fn")
    return [*named.get("logits_processor", ()), *named.get("stopping_criteria", ()), *filter(None, singles)]


def _check_takes_beams(request: GenerateRequest, backend: ModelBackend) -> None:
    if names := request.host_processors.names():
        raise Refusal(f"the call asks for beam search with {names[0]}")
    if reason := backend.why_no_beams(request.longest_row):
        raise Refusal(f"the call asks for beam search, and {reason}")


def _fit_drafts(request: GenerateRequest, backend: ModelBackend, notices: Notices) -> GenerateRequest:
    if not request.drafts_wanted:
        return request
    if not request.drafts:
        reason = "beams, processors, criteria and scores need single steps"
    elif request.needs.exact_prompts:
        reason = request.needs.exact_prompts
    elif backend.why_no_drafts or isinstance(backend, GaudiBackend):
        reason = backend.why_no_drafts or "this model cannot take back a draft"
    elif (request.assistant or request.use_mtp) and request.prompts.embeds is not None:
        reason = "it cannot read the model's `inputs_embeds`"
    else:
        return request
    proposer = "the assistant" if request.assistant else "`use_mtp`" if request.use_mtp else "prompt lookup"
    notices.say(f"{proposer} is off, since {reason}.")
    return replace(request, assistant=None, use_mtp=False).with_options(prompt_lookup_num_tokens=0)


def _fit_model_options(
    model: PreTrainedModel, request: GenerateRequest, backend: ModelBackend, notices: Notices
) -> GenerateRequest:
    options = request.options.model
    refused = backend.refused_options(options)
    if refused and request.beams is None and gaudi_loop.is_its_family(model):
        raise Refusal(f"the step has no `{refused[0]}` for this model")
    for name in refused:  # they choose how to compute, and optimum-habana's loop passes over them too
        notices.say(f"`{name}` has no effect on this model.")
    defaults = {name: getattr(ModelOptions, name) for name in refused}
    return request.with_options(model=replace(options, **defaults))


def _say_what_is_slower(request: GenerateRequest, backend: ModelBackend, notices: Notices) -> None:
    if request.chunk_size and not backend.takes_chunks:
        notices.say("`prefill_chunk_size` has no effect: this model takes its input whole.")
    for name in request.host_processors.names():
        notices.say(f"{name} runs outside the graph, which makes the host wait for every token.")
