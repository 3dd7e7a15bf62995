"""Calls that a parent class runs.

There are two parents: transformers' loops and optimum-habana's. The latter get history-based options, beam
search with EOS, assisted decoding and some local attention wrong. So they run only plain calls, and only
for a class that transformers lacks, or with `static_shapes=True` for a family that we do not capture.
"""

import time
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from ..checks import id_list
from ..models import families, unpatched
from ..models.adapter import bypass_graph_wrappers, is_graph_wrapped
from ..models.overrides import Overrides
from ..models.positions import static_limit
from ..runtime.device import Runtime
from .call import GenerateCall, scratch_copy
from .controls import IN_GRAPH
from .options import Options
from .processors import with_extras
from .request import GenerateRequest
from .stats import GenerationStats

_STATIC_ONLY = (
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "logprobs",
    "enable_latency_breakdown",
)
_NOT_FOR_GAUDI = (*_STATIC_ONLY, "sample_in_graph", "torch_compile", "use_fused_rms_norm")
_NOT_PLAIN = (
    *(name for name, processor in IN_GRAPH.items() if processor),
    *("stop_strings", "exponential_decay_length_penalty", "watermarking_config", "guidance_scale"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"),
)
_NEUTRAL = [("repetition_penalty", 1.0), ("guidance_scale", 1.0)]


def why_too_long(model: Any, request: GenerateRequest) -> str | None:
    limit = static_limit(model.config)
    if limit is None or request.longest_prompt + request.max_new_tokens <= limit:
        return None
    return f"the model's rotary frequencies change past {limit} positions"


class Delegation:
    def __init__(
        self, model: Any, call: GenerateCall, options: Options, reason: str, runtime: Runtime
    ) -> None:
        self._model = model
        self._call = call
        self._options = options
        self._runtime = runtime
        self.stats = GenerationStats(emulated=runtime.emulated, delegated=reason)
        self.in_gaudi_loop = self._choose_gaudi_loop()
        refused = [name for name in _STATIC_ONLY if getattr(options, name) != getattr(Options, name)]
        if call.config.do_sample and families.is_sharded(model):
            refused.append("do_sample")  # each rank would draw its own tokens
        for name in refused:
            raise ValueError(f"`{name}` is not supported when {reason}.")

    def run(self, parent_generate: Any) -> Any:
        """`parent_generate(model, **arguments)` is the next `generate` in the model's method order."""
        arguments = {
            name: _moved(v, self._runtime.device)
            for name, v in {**self._call.named, **self._call.keywords}.items()
        }
        with self._runtime.launch(), Overrides() as overrides:
            if self.in_gaudi_loop:
                output = parent_generate(scratch_copy(self._model), **arguments, **self._gaudi_arguments())
            else:
                output = self._run_stock_loop(parent_generate, arguments, overrides)
            given = (v for v in (self._call.named.get("inputs"), *self._call.model_inputs.values()))
            home = next((v.device for v in given if isinstance(v, Tensor)), self._runtime.device)
            return _moved(self._count_and_trim(output), home)

    def _choose_gaudi_loop(self) -> bool:
        model = self._model
        call = self._call
        if not families.is_gaudi_class(model):
            return False
        values = {name: call.named.get(name, getattr(call.config, name, None)) for name in _NOT_PLAIN}
        asked = [name for name, value in values.items() if value and (name, value) not in _NEUTRAL]
        mode = call.config.get_generation_mode(call.named.get("assistant_model"))
        asked += [] if mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) else [mode.value]
        asked += ["prompt_lookup_num_tokens"] if self._options.prompt_lookup_num_tokens else []
        if families.has_wrapped_inputs(model):
            raise ValueError(
                "PEFT prompt tuning is not supported on optimum-habana's classes: use stock ones."
            )
        if families.is_library_class(model) and unpatched.stock_class(model) is not None:
            captured = model.config.model_type in families.STOCK_DECODERS | families.ENCODER_DECODERS
            return not asked and not captured and call.options.get("static_shapes") is True
        for name in asked:
            raise ValueError(f"`{name}` is not supported for {type(model).__name__}.")
        return True

    def _run_stock_loop(self, parent_generate: Any, arguments: dict[str, Any], overrides: Overrides) -> Any:
        drafts = self._options.prompt_lookup_num_tokens
        if drafts:
            arguments["prompt_lookup_num_tokens"] = drafts
        if self._options.ignore_eos:
            # Prompt lookup in transformers 4.55 fails without an EOS id, so it gets one that never comes.
            arguments["eos_token_id"] = self._model.config.get_text_config().vocab_size if drafts else None
        criteria = [*map(with_extras, arguments.get("stopping_criteria", ())), *self._clock(overrides)]
        arguments.update({"stopping_criteria": criteria} if criteria else {})
        model = self._model
        patched = unpatched.is_patched() or families.is_gaudi_class(self._model)
        if patched:
            model = _on_stock_loops(model)
            parent_generate = unpatched.generation_mixin().generate
        if patched and "assistant_model" in arguments:
            arguments["assistant_model"] = _on_stock_loops(arguments["assistant_model"])
        for runs in filter(None, (model, arguments.get("assistant_model"))):
            bypass_graph_wrappers(runs, overrides)  # a graph would freeze transformers' growing cache
        return parent_generate(model, **arguments)

    def _clock(self, cleanup: Overrides) -> list[Any]:
        """A criterion that stops nothing, and serves `iteration_times` and `profiler`."""
        times = self._options.iteration_times
        profiler = self._options.profiler
        last = [time.perf_counter()]

        def tick(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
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

    def _gaudi_arguments(self) -> dict[str, Any]:
        options = self._options
        wrapped = is_graph_wrapped(self._model)
        given = {k: v for k, v in self._call.options.items() if k not in _NOT_FOR_GAUDI}
        return {
            **given,
            "lazy_mode": self._runtime.mode == "lazy",
            "ignore_eos": options.ignore_eos,
            "trim_logits": options.model.trim_logits,
            "hpu_graphs": wrapped,
            "limit_hpu_graphs": wrapped and options.limit_hpu_graphs,
        }

    def _count_and_trim(self, output: Any) -> Any:
        sequences = getattr(output, "sequences", output)
        if getattr(sequences, "ndim", 0) != 2:  # a custom loop may return anything
            return output
        start = self._prompt_width()
        eos = [] if self._options.ignore_eos else id_list(self._call.config.eos_token_id)
        for row in self._runtime.read([sequences], self.stats)[0][:, start:].tolist():
            end = next((i + 1 for i, token in enumerate(row) if token in eos), None)
            self.stats.new_tokens.append(end or len(row))
            self.stats.finish_reasons.append("stop" if end else "length")
        if not self.in_gaudi_loop:
            return output
        trimmed = sequences[:, : start + max(self.stats.new_tokens)]  # its loop pads to the longest possible
        return trimmed if output is sequences else type(output)(**{**output, "sequences": trimmed})

    def _prompt_width(self) -> int:
        inputs = self._call.model_inputs
        if self._model.config.is_encoder_decoder:
            return int(inputs["decoder_input_ids"].shape[1]) if "decoder_input_ids" in inputs else 1
        prompt = self._call.named.get("inputs", inputs.get("input_ids"))
        return 0 if prompt is None else int(prompt.shape[-1])


def _on_stock_loops(model: Any) -> Any:
    if families.is_gaudi_class(model):
        return unpatched.stock_twin(model)
    twin = scratch_copy(model)
    twin.__class__ = unpatched.with_stock_loops(getattr(model, "_original_class", None) or model.__class__)
    return twin


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, ModelOutput):
        return type(value)(**{name: _moved(field, device) for name, field in value.items()})
    if type(value) is tuple:
        return tuple(_moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value
