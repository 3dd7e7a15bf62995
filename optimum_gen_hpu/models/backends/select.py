"""Finds the backend that computes what a model does, or says why there is none."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from transformers import GenerationMixin, PreTrainedModel

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.compat.gaudi_backend import GaudiBackend
from optimum_gen_hpu.compat.unpatched import loses_code, stock_class, stock_twin
from optimum_gen_hpu.errors import PLEASE_REPORT, Refusal, logger
from optimum_gen_hpu.models import families
from optimum_gen_hpu.models.code import forward_parameters, is_users_code
from optimum_gen_hpu.models.families import has_row_hooks, unknown_rope_type
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds, NeedsOwnPasses, find_needs
from optimum_gen_hpu.models.inspect.fingerprint import structure_of
from optimum_gen_hpu.models.inspect.reference import Reference
from optimum_gen_hpu.models.inspect.survey import Description, Survey
from optimum_gen_hpu.models.inspect.users_code import UsersCode
from optimum_gen_hpu.models.moe.layers import Block, find_blocks
from optimum_gen_hpu.models.patches.rewrites import ExpertForms, Rewrites
from optimum_gen_hpu.runtime.failures import DeviceOutOfMemoryError, recover
from optimum_gen_hpu.runtime.guard import is_guard_trustworthy

from .base import ModelBackend, Speedup
from .latent import is_latent
from .our_attention import OurAttention
from .own_passes import OwnPassesBackend
from .seq2seq import BartBackend, T5Backend, WhisperBackend
from .stock import StockBackend
from .verification import PROMPTS, choose_expert_forms, verify

_SEQ2SEQ: dict[str, Any] = {"bart": BartBackend, "t5": T5Backend, "whisper": WhisperBackend}
_LAYER_TYPES = {
    *("attention", "full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding", "mlp", "moe"),
}
# Those of transformers' loop that decide what a pass is given, or what becomes of its logits.
_LOOP_METHODS = (
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prepare_model_inputs"),
    *("_prefill", "_sample", "_beam_search", "_get_stopping_criteria", "_prepare_cache_for_generation"),
    *("_prepare_encoder_decoder_kwargs_for_generation", "_prepare_decoder_input_ids_for_generation"),
)


class _Choice(NamedTuple):
    name: str
    backend: ModelBackend
    refusals: dict[str, Refusal]  # of the candidates before it
    is_conclusive: bool


class _Verdict(NamedTuple):
    expert_forms: ExpertForms
    candidate: str
    passed_checks: set[frozenset[Speedup | str]]


# Models of the libraries' code alone that have passed, by their structure. A change of weights or adapters,
# or an engine on a model that has generated, then needs no second check.
_passed: dict[Hashable, _Verdict] = {}


def why_not_static(model: Any) -> str | None:
    """A reason that this model cannot run through the step, of those that need no pass to find."""
    config = model.config
    gaudi = families.is_gaudi_class(model)
    if config.is_encoder_decoder and config.model_type not in _SEQ2SEQ:
        return f"{type(model).__name__} is an encoder-decoder model other than BART, T5 and Whisper"
    if config.is_encoder_decoder and not families.is_library_class(model):
        return f"{type(model).__name__} is an encoder-decoder model with custom code"
    if config._attn_implementation not in (None, "eager", "sdpa") and not (
        gaudi or config.is_encoder_decoder
    ):
        return f"the attention implementation {config._attn_implementation!r} takes no ready mask"
    if model.training and (gaudi or config.is_encoder_decoder or model.is_gradient_checkpointing):
        return "the model is in training mode (call model.eval())"
    if families.has_wrapped_inputs(model):
        return "a wrapper, such as PEFT's prompt tuning, prepares the model's inputs"
    for name in _LOOP_METHODS:
        if is_users_code(getattr(model, name, None)):
            return f"your code replaces `{name}`, which the step does not call"
    if has_row_hooks(model):
        return "PEFT passes its layers an argument for each row, such as aLoRA's offsets"
    if gaudi and stock_class(model) is None:
        return f"only optimum-habana has {type(model).__name__}, so there is nothing to check it against"
    for kind in getattr(config.get_text_config(), "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            return f"it has a layer type that we do not know ({kind})"
    if kind := unknown_rope_type(config):
        return f"it has a rope type that we do not know ({kind})"
    return None


def make_backend(model: Any, stock_code: bool = False) -> ModelBackend:
    """The first that passes verification. Raises Refusal.

    With `stock_code`, an optimum-habana class's weights run in transformers' code. Drafts and chunks need
    that: those classes take any pass of several tokens for a whole prompt.
    """
    has_twin = families.is_gaudi_class(model) and not model.config.is_encoder_decoder
    with _refusing("its weights do not fit transformers' class"):
        stock = stock_twin(model) if has_twin else model
    code = UsersCode(model, stock)
    if code and model.config.is_encoder_decoder:  # we run their layers' parts ourselves
        raise Refusal(f"it is an encoder-decoder model with your code on `{min(code.paths) or 'the model'}`")
    if model.config.is_encoder_decoder:
        return _seq2seq_backend(model)
    try:
        with code.leaving_no_trace():
            return _decoder_only_backend(model, stock, code, stock_code)
    except NeedsOwnPasses as need:
        reason = str(need)
    except Refusal as refusal:
        # What a graph or a padded batch cannot take, such as a read on the host, may be the user's doing.
        if not code or isinstance(refusal.__cause__, DeviceOutOfMemoryError):
            raise
        reason = str(refusal)
    if has_twin and loses_code(stock, model):
        raise Refusal(reason)
    return OwnPassesBackend(model, CodeNeeds.every_pass(reason))


def _decoder_only_backend(
    model: PreTrainedModel, stock: PreTrainedModel, code: UsersCode, stock_code: bool
) -> ModelBackend:
    """`stock` is the model, or its twin in transformers' code."""
    if code.unseen:
        raise NeedsOwnPasses(f"your code uses `{code.unseen}`, which we cannot look into")
    has_values = model.device.type != "meta"
    structure = structure_of(model) if has_values else None
    # Verification runs collectives, so no rank may skip it by itself.
    known = None if families.rank_count(model) > 1 else _passed.get((structure, stock_code))
    blocks = find_blocks(stock)
    forms = known.expert_forms if known else choose_expert_forms(blocks)
    downgrades = []
    guarded = not has_values or bool(known) or is_guard_trustworthy(model.device)
    if not guarded:
        downgrades.append(
            "the guard misjudges its own control on this device, so a model is judged by its replayed "
            f"results alone. {PLEASE_REPORT}"
        )
    choose = functools.partial(_choose, model, stock, blocks, stock_code, guarded, code)
    try:
        choice = choose(forms, known.candidate if known else None)
    except Refusal as refusal:
        if not any(forms.values()) or refusal.__cause__ is None:
            raise
        forms = dict.fromkeys(forms, False)  # Intel's op may work by itself, and fail in a whole layer
        choice = _or_raise(refusal, functools.partial(choose, forms, None))
    if known:
        choice.backend.passed_checks = known.passed_checks
    if known or not has_values:
        return choice.backend
    downgrades += _downgrades(choice.refusals, forms)
    for downgrade in downgrades:
        logger.warning("optimum-gen-hpu: %s.", downgrade)
    if structure is not None and choice.is_conclusive and not downgrades:  # the cause may pass
        _passed[structure, stock_code] = _Verdict(forms, choice.name, choice.backend.passed_checks)
    return choice.backend


def _seq2seq_backend(model: PreTrainedModel) -> ModelBackend:
    """Its passes are our own code, so only the self-check judges them."""
    backend: ModelBackend = _SEQ2SEQ[model.config.model_type](model)
    structure = None if model.device.type == "meta" or families.rank_count(model) > 1 else structure_of(model)
    if structure is not None:
        verdict = _passed.setdefault((structure, False), _Verdict({}, model.config.model_type, set()))
        backend.passed_checks = verdict.passed_checks
    return backend


def _choose(
    model: PreTrainedModel,
    stock: PreTrainedModel,
    blocks: list[Block],
    stock_code: bool,
    guarded: bool,
    code: UsersCode,
    forms: ExpertForms,
    known: str | None,
) -> _Choice:
    """A `known` candidate is not verified again."""
    rewrites = Rewrites(blocks, forms)
    is_gaudi = stock is not model
    is_split = bool(blocks) and families.is_split_by_deepspeed(model)
    has_own_code = is_gaudi and (loses_code(stock, model) or is_split)
    runs_code = model if has_own_code else stock
    with _refusing("its own forward pass fails on our short prompts"):
        needs = CodeNeeds() if model.device.type == "meta" else find_needs(code, runs_code, rewrites)
    with _refusing("its forward pass fails on our cache"):
        description = Survey(stock, rewrites).describe()
    candidates = {} if has_own_code else _stock_candidates(stock, description, rewrites)
    # optimum-habana's layers go around their attention's and their MLP's `forward`, and so skip hooks there.
    skips_hooks = bool(code) and not has_own_code
    if is_gaudi and not (stock_code or blocks or skips_hooks) and _may_run_its_own_pass(model, description):
        candidates = {"gaudi": lambda: GaudiBackend(model, description), **candidates}
    if not candidates:
        raise Refusal(description.own_attention_fault or "its own code is not in transformers' class")
    make_reference = functools.partial(Reference.of, runs_code, description, rewrites)
    if known or model.device.type == "meta":
        name = known or next(iter(candidates))
        backend = candidates[name]()
        backend.make_reference = functools.partial(make_reference, False)
        return _Choice(name, backend, {}, is_conclusive=False)

    stepwise = bool(needs.exact_prompts) and not has_own_code
    with _refusing("its own forward pass fails"):
        reference = make_reference(stepwise, PROMPTS)
    choice = _first_verified(candidates, reference, needs, guarded)
    choice.backend.make_reference = functools.partial(make_reference, stepwise)
    return choice


def _or_raise(first: Refusal, second_chance: Callable[[], _Choice]) -> _Choice:
    try:
        return second_chance()
    except Refusal:
        raise first from first.__cause__


def generating_model(model: Any) -> Any:
    """PEFT's and torch.compile's wrappers forward `generate()` to the model inside them."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if not isinstance(inner, PreTrainedModel) or not isinstance(inner, GenerationMixin):
        raise TypeError(f"Expected a transformers model that can generate, but got a {type(model).__name__}.")
    return inner


def _stock_candidates(
    model: PreTrainedModel, description: Description, rewrites: Rewrites
) -> dict[str, Callable[[], ModelBackend]]:
    """Cheapest first."""
    calls = description.attention_calls
    attentions: dict[str, OurAttention | None] = {}
    if any(map(is_latent, calls)):
        attentions["latent"] = OurAttention(model, calls, caches_latents=True)
    if calls:
        attentions["ours"] = OurAttention(model, calls, caches_latents=False)
    if description.own_attention_fault is None:
        attentions["own"] = None
    return {
        name: lambda attention=attention: StockBackend(model, description, rewrites, attention)  # type: ignore[misc]
        for name, attention in attentions.items()
    }


def _may_run_its_own_pass(model: PreTrainedModel, description: Description) -> bool:
    """Whether an optimum-habana class is a plain decoder with static shapes."""
    if description.states or description.language_model or any(map(is_latent, description.attention_calls)):
        return False
    # Its Llama applies a linear factor twice, which few tokens barely show, and the dynamic kinds keep state.
    has_plain_rope = versions.rope_parameters(model.config)["rope_type"] in ("default", "llama3", "yarn")
    return has_plain_rope and "token_idx" in forward_parameters(model)


def _first_verified(
    candidates: dict[str, Callable[[], ModelBackend]], reference: Reference, needs: CodeNeeds, guarded: bool
) -> _Choice:
    refusals: dict[str, Refusal] = {}
    for name, make in candidates.items():
        try:
            with _refusing("its forward pass fails on our cache"):
                backend = make()
                backend.needs = needs
                verify(backend, reference, guarded)
        except Refusal as refusal:
            refusals[name] = refusal
        else:
            return _Choice(name, backend, refusals, reference.is_conclusive)
    raise refusals.get("ours") or list(refusals.values())[-1]


def _downgrades(refusals: dict[str, Refusal], forms: ExpertForms) -> Iterator[str]:
    """What makes the model slower than its kind should be."""
    if "ours" in refusals:
        yield f"this model keeps its own attention, which is slower, because with ours {refusals['ours']}"
    elif "latent" in refusals:
        yield f"this model caches whole keys and values, because with only the latent {refusals['latent']}"
    if any(is_expressible and not use_kernel for (*_, is_expressible), use_kernel in forms.items()):
        yield "experts run in a slower static form, because `mixture_of_experts` fails or differs for them"


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """A model's code can fail in any way on inputs that it was not written for."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{what} ({recover(error)})") from error
