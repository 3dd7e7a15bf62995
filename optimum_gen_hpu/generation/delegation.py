"""Calls that a parent class runs: transformers' loops, or optimum-habana's for its own families."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import GenerationMode, LogitsProcessorList, StoppingCriteriaList
from transformers.utils import ModelOutput

from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.compat import gaudi_loop, unpatched, versions
from optimum_gen_hpu.compat.gaudi_history import with_stock_signature
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.models import families
from optimum_gen_hpu.models.families import rope_switch, static_limit, why_padding_counts
from optimum_gen_hpu.models.patches.forms import RealForms, WithoutFallbacks
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import bypass_graph_wrappers
from optimum_gen_hpu.models.patches.rotary import forget_earlier_passes
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime

from .call import GenerateCall, Options, parse_options
from .endings import Criterion, Endings
from .padding import RowsApart, unsplittable_input, without_padding
from .request import GenerateRequest
from .returned_cache import DeferredCache
from .stats import GenerationStats

# A parent's loop has these options too, or they change no token. A delegated call refuses all others.
_DELEGABLE = (
    *("hpu_graphs", "limit_hpu_graphs", "sample_in_graph", "clear_hpu_graphs_cache", "model", "profiler"),
    *("bucket_size", "bucket_internal", "ignore_eos", "prompt_lookup_num_tokens", "iteration_times"),
)
_STATIC_ONLY = [option.name for option in dataclasses.fields(Options) if option.name not in _DELEGABLE]
_COMPLEX_ROPE = ("deepseek_v2", "llama4_text")  # these families rotate with complex numbers


def check_length(model: PreTrainedModel, call: GenerateCall, request: GenerateRequest) -> None:
    limit = static_limit(model.config)
    if limit is not None and request.longest_prompt + request.max_new_tokens - call.spare_positions > limit:
        raise Refusal(f"the model's rotary frequencies change past {limit} positions")


class Delegation:
    """One call that the step has refused, for the given `reason`.

    `parent_generate(model, **arguments)` is the next `generate` in the model's method order.
    `is_refused` says that the model has failed verification.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        call: GenerateCall,
        reason: str,
        parent_generate: Callable[..., object],
        runtime: Runtime,
        notices: Notices,
        is_refused: bool,
    ) -> None:
        self._model = model
        self._call = call
        self._reason = reason
        self._parent_generate = parent_generate
        self._runtime = runtime
        self._notices = notices
        self._is_refused = is_refused
        fed = _most_columns(model, call) - 1  # the last token is never fed
        self._is_past_switch = fed > (rope_switch(model.config) or fed)
        self._why_apart = why_padding_counts(model.config, fed)
        for name in _STATIC_ONLY:
            default = getattr(Options, name)
            if call.options.pop(name, default) != default:
                raise ValueError(f"`{name}` is not supported when {reason}.")
        if call.config.do_sample and families.is_sharded(model):  # each rank would draw its own tokens
            raise ValueError(f"`do_sample` is not supported when {reason}.")

    def run(self) -> tuple[object, Callable[[], GenerationStats]]:
        """The output, and a function that reads the statistics from the device."""
        call = self._call
        device = self._model.device
        inputs = (call.named.get("inputs"), *call.model_inputs.values())
        given = [value for value in inputs if isinstance(value, Tensor)]
        home = given[0].device if given else device
        real = self._padded_rows() if self._why_apart else None
        if isinstance(call.cache, DeferredCache):
            self._fill(call.cache, prompts=len(given[0]) if given else 1)
        with self._runtime.launch():
            arguments = {name: _moved(v, device) for name, v in {**call.named, **call.keywords}.items()}
            if call.use_mtp:  # transformers' loop takes few of the heads that we do, and only one row
                self._notices.say(f"`use_mtp` is off, since {self._reason}.")
                arguments["use_mtp"] = False
            output, endings = self._run_in_a_loop(arguments, real)
            output = _moved(output, home)
        sequences = getattr(output, "sequences", output)
        return output, functools.partial(_read_stats, endings, sequences, self._reason, self._runtime)

    def _fill(self, cache: DeferredCache, prompts: int) -> None:
        """Gives a returned cache its tensors, with a row for each beam, as a parent's loop expects."""
        rows = len(cache.past.stored)
        cache.fill(self._model)
        if self._call.has_beams and rows == prompts:
            with self._runtime.launch():
                self._call.cache.batch_repeat_interleave(self._call.config.num_beams)

    def _mask(self, arguments: dict[str, Any]) -> Tensor | None:
        """The prompts' mask, as the loop will infer it. None for an encoder-decoder model."""
        ids = arguments.get("inputs", arguments.get("input_ids"))
        mask = arguments.get("attention_mask")
        pad = self._call.config.pad_token_id
        if mask is None and ids is not None and pad not in (None, *id_list(self._call.config.eos_token_id)):
            mask = ids != pad
        is_plain = isinstance(mask, Tensor) and mask.dim() == 2
        return mask if is_plain and not self._model.config.is_encoder_decoder else None

    def _padded_rows(self) -> np.ndarray | None:
        """Which tokens are real, [prompts, width], or None if all are. Raises if rows cannot run apart."""
        call = self._call
        inputs = call.model_inputs | ({"input_ids": call.named["inputs"]} if "inputs" in call.named else {})
        mask = self._mask(inputs)
        real = None if mask is None else self._runtime.read([mask], PassCounters())[0].numpy() != 0
        if real is None or real.all():
            return None
        obstacle = None
        if name := unsplittable_input(inputs, real.shape):
            obstacle = f"this `{name}`"
        elif "custom_generate" in call.named:
            obstacle = "`custom_generate`"
        elif call.mode in (GenerationMode.CONTRASTIVE_SEARCH, GenerationMode.DOLA_GENERATION):
            obstacle = call.mode.value.replace("_", " ")
        elif not real.any(1).all():
            obstacle = "an empty prompt"
        if obstacle:
            raise ValueError(
                f"Padded prompts are not supported with {obstacle}, since {self._why_apart}. "
                "Pass one prompt at a time, without padding."
            )
        return real

    def _run_in_a_loop(self, arguments: dict[str, Any], real: np.ndarray | None) -> tuple[object, Endings]:
        """Tries optimum-habana's loop if the model belongs there, and otherwise takes transformers'."""
        endings = self._new_endings()
        loop = gaudi_loop.GaudiLoop(self._model, self._call, endings, self._runtime)
        why = self._reason
        if loop.is_wanted(self._is_refused):
            try:
                loop.check(arguments, self._is_past_switch, runs_apart=real is not None)
                return loop.run(self._parent_generate, arguments, why, self._notices), endings
            except Refusal as refusal:
                why = f"{why}, and {refusal}"
        return self._run_in_transformers(arguments, why, real, keeps_class=loop.is_the_only_loop)

    def _run_in_transformers(
        self, arguments: dict[str, Any], why: str, real: np.ndarray | None, keeps_class: bool
    ) -> tuple[object, Endings]:
        options = parse_options(self._call.options, self._runtime, self._notices)
        self._notices.say(f"generate() runs in transformers' own loop, because {why}.")
        for name in options.model.kernel_options():
            self._notices.say(f"`{name}` has no effect in transformers' own loop.")
        model = self._model
        generate = self._parent_generate
        drafts = options.prompt_lookup_num_tokens
        if self._is_past_switch or real is not None:
            self._without_wider_passes(arguments, drafts)
            drafts = 0
        if drafts:
            arguments["prompt_lookup_num_tokens"] = drafts
        if options.ignore_eos:
            arguments["eos_token_id"] = versions.no_eos(model.config, has_drafts=bool(drafts))
        if unpatched.is_patched() or unpatched.is_gaudi_class(model):
            model = unpatched.on_stock_loops(model, keeps_class)
            generate = unpatched.generation_mixin().generate
            if "assistant_model" in arguments:
                arguments["assistant_model"] = unpatched.on_stock_loops(arguments["assistant_model"])
        endings = self._new_endings()
        with Overrides() as overrides:
            for runs in filter(None, (model, arguments.get("assistant_model"))):
                bypass_graph_wrappers(runs, overrides)  # a graph would freeze transformers' growing cache
            if drafts or self._call.media_inputs(model):
                overrides.enter_context(WithoutFallbacks())
            if versions.text_config(model.config).model_type in _COMPLEX_ROPE:
                overrides.enter_context(RealForms())
            if rope_switch(model.config):
                forget_earlier_passes(model, overrides)
            if real is not None:
                self._notices.say(
                    f"prompts of different lengths run apart and return no cache, since {self._why_apart}."
                )
                model = RowsApart(model, real, self._runtime).stand_in()
                generate = functools.partial(_without_cache, generate)
            _watch(model, endings, _clock(options, overrides), overrides)
            mask = self._mask(arguments)
            if mask is not None and mask.shape[1] == self._call.prompt_width(model):
                counts_prompt = not self._call.config.min_new_tokens
                overrides.around(
                    model, "_get_logits_processor", functools.partial(_unpadded, mask, counts_prompt)
                )
            return generate(model, **arguments), endings

    def _without_wider_passes(self, arguments: dict[str, Any], drafts: int) -> None:
        """Turns off drafts and chunks, whose passes would have another longest position."""
        is_on = {
            "assistant_model": arguments.pop("assistant_model", None) is not None,
            "prompt_lookup_num_tokens": drafts,
            "prefill_chunk_size": self._call.config.prefill_chunk_size,
        }
        for name in filter(is_on.get, is_on):
            self._notices.say(f"`{name}` has no effect, since {self._why_apart}.")
            arguments[name] = None

    def _new_endings(self) -> Endings:
        call = self._call
        ignore_eos = bool(call.options.get("ignore_eos"))
        return Endings(call.config, call.mode, ignore_eos, call.prompt_width(self._model))


def _most_columns(model: PreTrainedModel, call: GenerateCall) -> int:
    """An upper bound on a row's length. A mask also covers what a cache holds."""
    given = (call.model_inputs.get(name) for name in ("attention_mask", "inputs_embeds"))
    widths = [each.shape[1] for each in given if isinstance(each, Tensor) and each.dim() > 1]
    width = max([call.prompt_width(model), *widths])
    new = call.config.max_new_tokens
    if new is None and not call.default_max_length:
        return max(int(call.config.max_length), width + 1)
    return width + int(new or 20)


def _without_cache(generate: Callable[..., object], model: PreTrainedModel, **arguments: object) -> object:
    output = generate(model, **arguments)
    if not isinstance(output, ModelOutput):
        return output
    return type(output)(**{name: value for name, value in output.items() if name != versions.CACHE_NAME})


def _unpadded(
    mask: Tensor, counts_prompt: bool, build: Callable[..., LogitsProcessorList], **arguments: Any
) -> LogitsProcessorList:
    """Builds processors that ignore padding. The user's own see the batch as it is."""
    built = build(**arguments)
    own = arguments.get("logits_processor") or ()
    if arguments["input_ids_seq_length"] == mask.shape[1]:  # or else the model is drafting for itself
        built[:] = [each if each in own else without_padding(each, mask, counts_prompt) for each in built]
    return built


def _watch(model: PreTrainedModel, endings: Endings, extras: list[Criterion], overrides: Overrides) -> None:
    """Shows `endings` the criteria of the outermost call. A model that drafts for itself makes inner ones."""
    outermost = True

    def processors(build: Callable[..., LogitsProcessorList], **arguments: Any) -> LogitsProcessorList:
        if outermost:
            endings.start = arguments["input_ids_seq_length"]
        return build(**arguments)

    def criteria(build: Callable[..., StoppingCriteriaList], **arguments: Any) -> StoppingCriteriaList:
        nonlocal outermost
        built = build(**arguments)
        if outermost:
            built[:] = [*(endings.watch(with_stock_signature(criterion)) for criterion in built), *extras]
        outermost = False
        return built

    overrides.around(model, "_get_logits_processor", processors)
    overrides.around(model, "_get_stopping_criteria", criteria)


def _clock(options: Options, cleanup: Overrides) -> list[Criterion]:
    """A criterion that stops nothing, and serves `iteration_times` and `profiler`."""
    times = options.iteration_times
    profiler = options.profiler
    last = [time.perf_counter()]

    def tick(input_ids: Tensor, *_: object, **__: object) -> Tensor:
        last.append(time.perf_counter())
        if times is not None:
            times.append(last[-1] - last.pop(0))
        if profiler is not None:
            profiler.step()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    if profiler is not None:
        profiler.start()
        cleanup.callback(profiler.stop)
    return [] if times is None and profiler is None else [tick]


def _read_stats(endings: Endings, sequences: object, reason: str, runtime: Runtime) -> GenerationStats:
    stats = GenerationStats(emulated=runtime.emulated, delegated=reason)
    if isinstance(sequences, Tensor) and sequences.ndim == 2:  # a custom loop may return anything
        endings.fill(stats, sequences, runtime)
    return stats


def _moved(value: object, device: torch.device) -> object:
    if isinstance(value, ModelOutput):
        return type(value)(**{name: _moved(field, device) for name, field in value.items()})
    if type(value) is tuple:
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value
