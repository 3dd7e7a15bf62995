"""Finds the backend that computes what a model does, or refuses the model."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from transformers import GenerationMixin, PreTrainedModel

from optimum_gen_hpu.compat import gaudi_backend, unpatched
from optimum_gen_hpu.errors import PLEASE_REPORT, Refusal, logger
from optimum_gen_hpu.models import families
from optimum_gen_hpu.models.code import is_users_code
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds, NeedsOwnPasses, find_needs
from optimum_gen_hpu.models.inspect.fingerprint import structure_of
from optimum_gen_hpu.models.inspect.reference import Reference
from optimum_gen_hpu.models.inspect.survey import Description, Survey
from optimum_gen_hpu.models.inspect.users_code import UsersCode
from optimum_gen_hpu.models.moe.layers import MoELayer
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.patches.indexers import SPARSE_LAYER_TYPES, Indexers
from optimum_gen_hpu.models.patches.rewrites import ExpertForms, Rewrites
from optimum_gen_hpu.runtime.failures import DeviceOutOfMemoryError, recover
from optimum_gen_hpu.runtime.guard import is_guard_trustworthy

from .base import ModelBackend, Speedup
from .latent import is_latent
from .our_attention import OurAttention
from .own_passes import OwnPassesBackend
from .seq2seq import Seq2SeqBackend
from .stock import StockBackend
from .verification import PROMPTS, choose_expert_forms, verify

_LAYER_TYPES = {
    *("attention", "full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding", "mlp", "moe"),
    *SPARSE_LAYER_TYPES,
}
# The methods of transformers' loop that decide what a pass is given, or what becomes of its logits.
_LOOP_METHODS = (
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prepare_model_inputs"),
    *("_prefill", "_sample", "_beam_search", "_get_stopping_criteria", "_prepare_cache_for_generation"),
    *("_prepare_encoder_decoder_kwargs_for_generation", "_prepare_decoder_input_ids_for_generation"),
)


class _Choice(NamedTuple):
    name: str
    backend: ModelBackend
    reasons: dict[str, str]  # why each earlier candidate was refused
    is_conclusive: bool  # false if it was not compared with finite logits


class _Verdict(NamedTuple):
    expert_forms: ExpertForms
    candidate: str
    passed_checks: set[frozenset[Speedup | str]]


# Models of the libraries' code alone that have passed, by their structure. A change of weights or adapters,
# or an engine on a model that has generated, then needs no second check.
_passed: dict[Hashable, _Verdict] = {}


def generating_model(model: object) -> PreTrainedModel:
    """The model inside PEFT's and torch.compile's wrappers, which forward `generate()` to it."""
    inner = getattr(model, "_orig_mod", model)
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    if not isinstance(inner, PreTrainedModel) or not isinstance(inner, GenerationMixin):
        raise TypeError(f"Expected a transformers model that can generate, but got a {type(model).__name__}.")
    return inner


def check_model(model: PreTrainedModel) -> None:
    """Raises Refusal if the step cannot run this model, for a reason that takes no pass to find."""
    config = model.config
    if config.is_encoder_decoder:
        families.check_encoder_decoder(model)
    has_twin = unpatched.is_gaudi_class(model)
    if config._attn_implementation not in (None, "eager", "sdpa") and not has_twin:
        raise Refusal(f"the attention implementation {config._attn_implementation!r} takes no ready mask")
    if model.training and (has_twin or config.is_encoder_decoder or model.is_gradient_checkpointing):
        raise Refusal("the model is in training mode (call model.eval())")
    if families.has_wrapped_inputs(model):
        raise Refusal("a wrapper, such as PEFT's prompt tuning, prepares the model's inputs")
    for method in _LOOP_METHODS:
        if is_users_code(getattr(model, method, None)):
            raise Refusal(f"your code replaces `{method}`, which the step does not call")
    if families.has_row_hooks(model):
        raise Refusal("PEFT passes its layers an argument for each row, such as aLoRA's offsets")
    unpatched.check_has_stock_class(model)
    for kind in getattr(config.get_text_config(), "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            raise Refusal(f"it has a layer type that we do not know ({kind})")
    # Without a cache, as verification runs it, such a model computes what the other mode does.
    if getattr(config, "recurrent_kv_cache_mode", None) == "last_loop":
        raise Refusal("its earlier loops read what its last loop has cached")
    families.check_rope_type(config)


def make_backend(model: PreTrainedModel, stock_code: bool = False) -> ModelBackend:
    """The cheapest backend that passes verification. Raises Refusal.

    With `stock_code`, the weights of an optimum-habana class run in transformers' code. Drafts and chunks
    need that, because those classes take any pass of several tokens for a whole prompt.
    """
    has_twin = unpatched.is_gaudi_class(model)
    with _refusing("its weights do not fit transformers' class"):
        stock = unpatched.stock_twin(model) if has_twin else model
    code = UsersCode(model, stock)
    if model.config.is_encoder_decoder:
        return _seq2seq_backend(model, stock, code)
    try:
        with code.leaving_no_trace():
            return _decoder_only_backend(model, stock, code, stock_code and has_twin)
    except NeedsOwnPasses as need:
        reason = str(need)
    except Refusal as refusal:
        # What a graph or a padded batch cannot take, such as a read on the host, may be the user's doing.
        if not code or isinstance(refusal.__cause__, DeviceOutOfMemoryError):
            raise
        reason = str(refusal)
    if has_twin and unpatched.loses_code(stock, model):
        raise Refusal(reason)
    return OwnPassesBackend(model, CodeNeeds.every_pass(reason))


def _seq2seq_backend(model: PreTrainedModel, stock: PreTrainedModel, code: UsersCode) -> ModelBackend:
    """`stock` is the model, or its twin. A user's code is refused, since we do not watch it in an encoder."""
    if code or (stock is not model and unpatched.loses_code(stock, model)):
        path = min(code.paths, default=None) or "the model"
        raise Refusal(f"it is an encoder-decoder model with your code on `{path}`")
    structure = None if model.device.type == "meta" else structure_of(model)
    known = _passed.get((structure, False))
    with _refusing("its forward pass fails on our cache"):
        backend = Seq2SeqBackend(stock)
        if known:
            backend.passed_checks = known.passed_checks
        if known or model.device.type == "meta":
            return backend
        guarded = is_guard_trustworthy(model.device)
        reference = backend.reference(PROMPTS)
        verify(backend, reference, guarded)
    _remember(structure, False, _Choice("seq2seq", backend, {}, reference.is_conclusive), {}, guarded)
    return backend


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
    moe_layers = find_moe_layers(stock)
    forms = known.expert_forms if known else choose_expert_forms(moe_layers)
    guarded = not has_values or bool(known) or is_guard_trustworthy(model.device)
    choose = functools.partial(
        _choose, model, stock, code, moe_layers, stock_code=stock_code, guarded=guarded
    )
    try:
        choice = choose(forms, known=known.candidate if known else None)
    except Refusal as refusal:
        if not any(forms.values()) or refusal.__cause__ is None:
            raise
        forms = dict.fromkeys(forms, False)  # Intel's op may work by itself, and fail in a whole layer
        try:
            choice = choose(forms, known=None)
        except Refusal:
            raise refusal from refusal.__cause__
    if known:
        choice.backend.passed_checks = known.passed_checks
    elif has_values:
        _remember(structure, stock_code, choice, forms, guarded)
    return choice.backend


def _remember(
    structure: Hashable | None, stock_code: bool, choice: _Choice, forms: ExpertForms, guarded: bool
) -> None:
    """A downgrade is reported and not remembered, because its cause may pass."""
    downgrades = list(_downgrades(choice.reasons, forms, guarded))
    for downgrade in downgrades:
        logger.warning("optimum-gen-hpu: %s.", downgrade)
    if structure is not None and choice.is_conclusive and not downgrades:
        _passed[structure, stock_code] = _Verdict(forms, choice.name, choice.backend.passed_checks)


def _choose(
    model: PreTrainedModel,
    stock: PreTrainedModel,
    code: UsersCode,
    moe_layers: list[MoELayer],
    forms: ExpertForms,
    *,
    stock_code: bool,
    guarded: bool,
    known: str | None,
) -> _Choice:
    """Lists the candidates, and takes the first that is verified. A `known` one is not verified again."""
    has_twin = stock is not model
    has_experts = bool(moe_layers)
    rewrites = Rewrites(moe_layers, forms, Indexers(stock))
    twin_differs = has_twin and unpatched.twin_differs(stock, model, has_experts)
    original = model if twin_differs else stock  # the one whose forward pass defines the right logits
    with _refusing("its own forward pass fails on our short prompts"):
        needs = CodeNeeds() if model.device.type == "meta" else find_needs(code, original, rewrites)
    with _refusing("its forward pass fails on our cache"):
        description = Survey(stock, rewrites).describe()
    candidates = {} if twin_differs else _stock_candidates(stock, description, rewrites)
    # optimum-habana's layers go around their attention's and their MLP's `forward`, and so skip hooks there.
    skips_hooks = bool(code) and not twin_differs
    if (
        has_twin
        and not (stock_code or has_experts or skips_hooks)
        and gaudi_backend.suits(model, description)
    ):
        candidates = {
            "gaudi": functools.partial(gaudi_backend.GaudiBackend, model, description),
            **candidates,
        }
    if not candidates:
        raise Refusal(description.own_attention_fault or "its own code is not in transformers' class")
    make_reference = functools.partial(Reference.of, original, description, rewrites)
    if known or model.device.type == "meta":
        name = known or next(iter(candidates))
        backend = candidates[name]()
        backend.make_reference = functools.partial(make_reference, False)
        return _Choice(name, backend, {}, is_conclusive=False)

    stepwise = bool(needs.exact_prompts) and not twin_differs
    with _refusing("its own forward pass fails"):
        reference = make_reference(stepwise, PROMPTS)
    choice = _first_verified(candidates, reference, needs, guarded)
    choice.backend.make_reference = functools.partial(make_reference, stepwise)
    return choice


def _stock_candidates(
    model: PreTrainedModel, description: Description, rewrites: Rewrites
) -> dict[str, Callable[[], ModelBackend]]:
    """The ways to run transformers' code, cheapest first."""
    calls = description.attention_calls
    attentions: dict[str, OurAttention | None] = {}
    if any(map(is_latent, calls)):
        attentions["latent"] = OurAttention(model, calls, caches_latents=True)
    if calls:
        attentions["ours"] = OurAttention(model, calls, caches_latents=False)
    if description.own_attention_fault is None:
        attentions["own"] = None
    return {
        name: functools.partial(StockBackend, model, description, rewrites, attention)
        for name, attention in attentions.items()
    }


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
            reasons = {earlier: str(refusal) for earlier, refusal in refusals.items()}
            return _Choice(name, backend, reasons, reference.is_conclusive)
    raise refusals.get("ours") or list(refusals.values())[-1]


def _downgrades(reasons: dict[str, str], forms: ExpertForms, guarded: bool) -> Iterator[str]:
    """What makes the model slower, or less well checked, than its kind should be."""
    if not guarded:
        yield (
            "the guard misjudges its own control on this device, so a model is judged by its replayed "
            f"results alone. {PLEASE_REPORT}"
        )
    if "ours" in reasons:
        yield f"this model keeps its own attention, which is slower, because with ours {reasons['ours']}"
    elif "latent" in reasons:
        yield f"this model caches whole keys and values, because with only the latent {reasons['latent']}"
    if any(is_expressible and not use_kernel for (*_, is_expressible), use_kernel in forms.items()):
        yield "experts run in a slower static form, because `mixture_of_experts` fails or differs for them"


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Turns any error into a refusal. A model's code can fail in any way on inputs that are new to it."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{what} ({recover(error)})") from error
