"""Leaves the families that optimum-habana has, and that we do not capture, in its own loop.

Its static shapes and the user's HPU graphs then keep working, so `enable` adds no sync and no compilation.
Only a call that this loop is known to answer wrongly, or that fails in it, goes to transformers' loop.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.generation import StoppingCriteriaList
from transformers.utils import ModelOutput

from optimum_gen_hpu.errors import Notices, Refusal, first_line
from optimum_gen_hpu.generation.call import CACHE_NAMES, ONE_TOKEN_A_STEP, GenerateCall
from optimum_gen_hpu.generation.controls import IN_GRAPH, default_new_tokens
from optimum_gen_hpu.generation.endings import Criterion, Endings, Verdict, WrappedCriterion, is_a
from optimum_gen_hpu.models import families
from optimum_gen_hpu.models.code import is_graph_wrapped
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.patches.overrides import Arguments, Overrides
from optimum_gen_hpu.runtime.device import Runtime

from . import gaudi_faults, unpatched
from .gaudi_history import History, PromptFirstStreamer

_READ_HISTORY = (
    *(name for name, processor in IN_GRAPH.items() if processor and name != "suppress_tokens"),
    *("stop_strings", "exponential_decay_length_penalty", "watermarking_config"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"),
)
# Options of ours that change nothing in a loop that has no step of ours.
_IDLE = ("sample_in_graph", "torch_compile", "use_fused_rms_norm")
_SPECIAL_TOKENS = ("bos", "eos", "pad", "decoder_start")


def _has_no_other_loop(model: PreTrainedModel) -> bool:
    """Whether only optimum-habana's class computes what this model does."""
    if not unpatched.is_gaudi_class(model):
        return False
    is_plain = families.is_library_class(model) and not families.has_wrapped_inputs(model)
    if not is_plain or unpatched.stock_class(type(model)) is None:
        return True
    try:
        twin = unpatched.stock_twin(model)
    except AttributeError:  # it lacks one of the weights of transformers' class
        return True
    return unpatched.twin_differs(twin, model, has_experts=bool(find_moe_layers(twin)))


def is_its_family(model: PreTrainedModel, is_refused: bool = False) -> bool:
    """Whether optimum-habana's loop is the place for a call that the step cannot take.

    `is_refused` says that the model has failed verification.
    """
    config = model.config
    if config.is_encoder_decoder or not unpatched.is_patched():
        return False
    if not is_refused and config.model_type not in gaudi_faults.LOOP_IS_TESTED:
        return False
    prepares_inputs = type(model).prepare_inputs_for_generation.__module__
    return unpatched.is_gaudi_class(model) or prepares_inputs.startswith(
        "optimum.habana.transformers.models."
    )


def check_call(model: PreTrainedModel, call: GenerateCall) -> None:
    """Raises Refusal if the call works in optimum-habana's loop, and would be an error in the step."""
    if not is_its_family(model):
        return
    for criterion in call.named.get("stopping_criteria", ()):
        parameter = inspect.signature(criterion).parameters.get("token_idx")
        if parameter is not None and parameter.default is parameter.empty:
            raise Refusal("a stopping criterion takes `token_idx`")


def _check_prompt_tuning(model: PreTrainedModel, call: GenerateCall) -> None:
    """optimum-habana's own patches for PEFT pass `num_virtual_tokens`. Without it, its buffer overflows."""
    is_static = call.options.get("static_shapes", True)
    if families.has_wrapped_inputs(model) and is_static and not call.options.get("num_virtual_tokens"):
        raise ValueError(
            "PEFT prompt tuning is not supported on optimum-habana's classes, unless PEFT has its patches "
            "or `static_shapes` is False. Stock classes take it as it is."
        )


def _known_fault(model: PreTrainedModel, call: GenerateCall) -> str | None:
    """What optimum-habana's loop would get wrong in this call, or None."""
    config = call.config
    mode = call.mode
    if call.has_beams:
        return "beam search"  # it prefers any finished beam, and knows only the EOS of the model's config
    if mode not in ONE_TOKEN_A_STEP:
        for name in _READ_HISTORY:
            value = call.named.get(name, getattr(config, name, None))
            if value and (name, value) != ("repetition_penalty", 1.0):
                return f"`{name}` in {mode.value.replace('_', ' ')}"
    if config.guidance_scale not in (None, 1):
        return "`guidance_scale`"
    if _longest_output(model, call) <= call.prompt_width(model):
        return "a prompt that is longer than `max_length`"
    if isinstance(call.model_inputs.get("past_key_values"), Cache):
        return "a `Cache` in `past_key_values`"
    if call.prompt_width(model) not in (0, _fed_width(model, call)):
        return "`input_ids` of another length than `inputs_embeds`"
    return _model_fault(model, call)


def _do_without_a_cache(
    model: PreTrainedModel, call: GenerateCall, arguments: dict[str, Any], fault: str
) -> None:
    """Changes the arguments so that transformers' loop is right on optimum-habana's own forward pass.

    That pass takes no cache of transformers' kind. A call that needs one, or a pass at fault, is an error.
    """
    needs_cache = (
        not (call.has_beams or call.mode in ONE_TOKEN_A_STEP) or "inputs_embeds" in call.model_inputs
    )
    is_cured = model.config.model_type in gaudi_faults.RIGHT_WITHOUT_A_CACHE
    remaining = None if is_cured else _model_fault(model, call)
    if remaining or needs_cache:
        raise ValueError(
            f"optimum-habana's loop mishandles {remaining or fault}, and only its class has this model's "
            "code. If transformers has the model, load it without `adapt_transformers_to_gaudi()`."
        )
    for name in CACHE_NAMES:
        arguments.pop(name, None)
    arguments["use_cache"] = False


def _model_fault(model: PreTrainedModel, call: GenerateCall) -> str | None:
    input_names = {*call.model_inputs, *(["input_ids"] if "inputs" in call.named else [])}
    return gaudi_faults.model_fault(model, _longest_output(model, call), input_names, call.options)


def _fed_width(model: PreTrainedModel, call: GenerateCall) -> int:
    """The number of positions in the decoder's first pass."""
    embeds = None if model.config.is_encoder_decoder else call.model_inputs.get("inputs_embeds")
    return call.prompt_width(model) if embeds is None else int(embeds.shape[1])


def _max_new_tokens(model: PreTrainedModel, call: GenerateCall) -> int | None:
    """None where `max_length` decides. The loop would count the prompt against the default length."""
    if call.config.max_new_tokens is None and call.default_max_length and call.prompt_width(model):
        return default_new_tokens(model.config, call.prompt_width(model))
    return call.config.max_new_tokens


def _longest_output(model: PreTrainedModel, call: GenerateCall) -> int:
    new = _max_new_tokens(model, call)
    return int(call.config.max_length if new is None else _fed_width(model, call) + new)


class GaudiLoop:
    """One call. It runs on the model itself, whose graph wrapper and caches are the user's."""

    def __init__(
        self, model: PreTrainedModel, call: GenerateCall, endings: Endings, runtime: Runtime
    ) -> None:
        self.is_the_only_loop = _has_no_other_loop(model)  # then transformers' loop must keep the class
        self._model = model
        self._call = call
        self._endings = endings
        self._runtime = runtime
        self._start = call.prompt_width(model)
        self._history = History(self._start, runtime) if call.mode in ONE_TOKEN_A_STEP else None
        self._in_graph = False

    def is_wanted(self, is_refused: bool) -> bool:
        """Whether to try this loop before transformers'. `is_refused` is as in `is_its_family`."""
        return self.is_the_only_loop or is_its_family(self._model, is_refused)

    def check(self, arguments: dict[str, Any], is_past_rope_switch: bool, runs_apart: bool) -> None:
        """Raises Refusal if this loop would answer wrongly, having fitted `arguments` to transformers' loop.

        `runs_apart` says that the prompts are padded, and that this family counts padding.
        """
        _check_prompt_tuning(self._model, self._call)
        gaudi_faults.check_layers(self._model)  # no loop is right for such a model
        fault = _known_fault(self._model, self._call)
        if is_past_rope_switch or runs_apart:
            fault = "rotary frequencies that change" if is_past_rope_switch else "padding in this family"
            if self.is_the_only_loop:
                raise ValueError(
                    f"optimum-habana's loop mishandles {fault}, and no other can run this model."
                )
        if fault is not None:
            if self.is_the_only_loop:
                _do_without_a_cache(self._model, self._call, arguments, fault)
            raise Refusal(f"optimum-habana's loop mishandles {fault}")

    def run(
        self, parent_generate: Callable[..., object], arguments: dict[str, Any], reason: str, notices: Notices
    ) -> object:
        """The call's output. Raises Refusal if the loop fails so early that transformers' can start over."""
        try:
            output = self._generate(parent_generate, arguments, notices)
        except Exception as error:
            # It is too late once a user's callback has run, or the bridge has a capture left open.
            has_begun = self._in_graph or (self._history is not None and self._history.has_begun)
            if self.is_the_only_loop or has_begun:
                raise
            failure = f"{type(error).__name__}: {first_line(error)}"
            raise Refusal(f"optimum-habana's loop fails on this call ({failure})") from None
        notices.say(f"generate() runs in optimum-habana's own loop, because {reason}.")
        return output

    def _generate(
        self, parent_generate: Callable[..., object], arguments: dict[str, Any], notices: Notices
    ) -> object:
        model = self._model
        arguments = {**arguments, **self._options()}
        # A padded buffer does not say how far it is filled, and the ids hold the same history.
        is_static = self._call.options.get("static_shapes", True)
        if is_static and isinstance(arguments.get("past_key_values"), list | tuple):
            del arguments["past_key_values"]
            notices.say(
                "optimum-habana's loop cannot continue from its cache, so the prompt is computed again."
            )
        if self._call.config.prefill_chunk_size:
            notices.say("`prefill_chunk_size` has no effect in optimum-habana's own loop.")
        with Overrides() as overrides:
            # The loop writes a call's options onto this config, where later calls would find them.
            overrides.attribute(model, "generation_config", copy.deepcopy(model.generation_config))
            overrides.around(model, "_prepare_special_tokens", _check_special_tokens_on_host)
            overrides.around(model, "_get_stopping_criteria", self._criteria)
            overrides.arguments(model, self._enter_pass)
            overrides.after(model, self._leave_pass)
            keeps_logits = self._call.config.output_logits or self._call.config.output_scores
            if keeps_logits and is_graph_wrapped(model):
                copying = functools.partial(_with_own_logits, model.forward)
                overrides.attribute(model, "forward", functools.update_wrapper(copying, model.forward))
            gaudi_faults.correct(model, _longest_output(model, self._call), overrides)
            if self._history is not None:
                seq2seq = model.config.is_encoder_decoder
                mask = arguments.get("attention_mask")
                if not seq2seq and mask is not None and mask.shape[1:] == (self._start,):
                    self._history.mask = mask
                processors = functools.partial(self._history.processors, is_encoder_decoder=seq2seq)
                overrides.around(model, "_get_logits_processor", processors)
                if "streamer" in arguments:
                    arguments["streamer"] = PromptFirstStreamer(arguments["streamer"], self._start)
            return self._trimmed(parent_generate(model, **arguments))

    def _options(self) -> Mapping[str, object]:
        options = {name: value for name, value in self._call.options.items() if name not in _IDLE}
        if (new := _max_new_tokens(self._model, self._call)) is not None:
            options["max_new_tokens"] = new
        if options.get("hpu_graphs"):
            options.setdefault("lazy_mode", True)
        if not is_graph_wrapped(self._model):
            options["limit_hpu_graphs"] = False  # only a wrapper takes the keyword that it adds
        return options

    def _enter_pass(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        self._in_graph = is_graph_wrapped(self._model) and not kwargs.get("bypass_hpu_graphs")
        return args, kwargs

    def _leave_pass(self, output: object) -> None:
        self._in_graph = False

    def _criteria(
        self,
        build: Callable[..., StoppingCriteriaList],
        generation_config: GenerationConfig,
        **arguments: object,
    ) -> StoppingCriteriaList:
        criteria = build(generation_config=generation_config, **arguments)
        if self._history is None:
            return StoppingCriteriaList(map(self._endings.watch, criteria))
        if generation_config.eos_token_id is not None:
            # The loop's last act is to erase what follows each row's first EOS, and all of a row that has
            # none. Finished rows are padded by then, so it gets an id that never comes.
            generation_config.eos_token_id = -1
        watched = [self._endings.watch(self._history.criterion(criterion)) for criterion in criteria]
        if generation_config.ignore_eos:
            watched = list(map(_for_whole_batch, watched))
        return StoppingCriteriaList([self._history.count_token, *watched])

    def _trimmed(self, output: ModelOutput) -> object:
        """The loop pads to the longest output that was possible. `output` may also be a tensor."""
        sequences = getattr(output, "sequences", output)
        if self._history is None or not self._start < self._history.length < sequences.shape[1]:
            return output
        trimmed = sequences[:, : self._history.length]
        return trimmed if output is sequences else type(output)(**{**output, "sequences": trimmed})


def _with_own_logits(forward: Callable[..., ModelOutput], *args: object, **kwargs: object) -> ModelOutput:
    """The loop keeps each step's logits, which the next replay would overwrite."""
    output = forward(*args, **kwargs)
    return type(output)(**{**output, "logits": output["logits"].clone()})


def _check_special_tokens_on_host(
    prepare: Callable[..., None], config: GenerationConfig, has_mask: bool | None, device: torch.device
) -> None:
    """On the device, the checks of these ids would wait twice and compile twice."""
    prepare(config, has_mask, device="cpu")
    for name in (f"_{kind}_token_tensor" for kind in _SPECIAL_TOKENS):
        if getattr(config, name) is not None:
            setattr(config, name, getattr(config, name).to(device))


def _for_whole_batch(criterion: Criterion) -> Criterion:
    """With `ignore_eos`, the loop takes one verdict for all rows: here, that each has stopped by now."""
    if is_a(criterion, "MaxLengthCriteria", "MaxTimeCriteria"):
        return criterion
    stopped: Verdict = False

    def judge(buffer: Tensor, scores: object, **kwargs: object) -> Verdict:
        nonlocal stopped
        verdict = criterion(buffer, scores, **kwargs)
        if not isinstance(verdict, Tensor) or verdict.numel() == 1:
            return verdict
        before = stopped if isinstance(stopped, Tensor) else torch.zeros_like(verdict.bool())
        stopped = verdict.bool() | before
        return stopped.all()

    return WrappedCriterion(criterion, judge)
