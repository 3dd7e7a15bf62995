"""Calls that the parent class runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.generation import GenerationMixin

from ..models.adapter import is_graph_wrapped
from ..models.overrides import Overrides
from ..models.positions import static_limit
from ..runtime.device import Runtime
from .call import Call
from .job import Job
from .options import Options
from .prompts import id_list
from .stats import GenerationStats

_STATIC_ONLY = ("seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")
_GAUDI_ONLY = ("iteration_times", "profiler")


def why_too_long(model: Any, job: Job) -> str | None:
    limit = static_limit(model.config)
    if limit is None or job.longest_prompt + job.max_new_tokens <= limit:
        return None
    return f"the model's rotary frequencies change past {limit} positions"


def parent_arguments(model: Any, call: Call, options: Options, reason: str, runtime: Runtime) -> dict[str, Any]:
    """What to pass to the parent. An option that it would drop is refused."""
    gaudi_loop = _parent_is_gaudi(model)
    refused = [name for name in _STATIC_ONLY if getattr(options, name) != getattr(Options, name)]
    if not gaudi_loop:
        refused += [name for name in _GAUDI_ONLY if name in call.options] + options.model.kernel_options()
    for name in refused:
        raise ValueError(f"`{name}` is not supported when {reason}.")
    arguments = {**call.named, **call.keywords}
    if gaudi_loop:
        arguments.update(_gaudi_arguments(call, options, runtime))
    elif options.ignore_eos:
        arguments.update(eos_token_id=None)
    return arguments


@contextlib.contextmanager
def parent_context(model: Any, runtime: Runtime) -> Iterator[None]:
    with runtime.launch(), Overrides():
        yield


def stats_of(model: Any, call: Call, output: Any, reason: str, runtime: Runtime) -> GenerationStats:
    stats = GenerationStats(emulated=runtime.emulated, delegated=reason)
    sequences = getattr(output, "sequences", output)
    if getattr(sequences, "ndim", 0) != 2:  # a custom loop may return anything
        return stats
    if model.config.is_encoder_decoder:
        prompt, width = call.model_inputs.get("decoder_input_ids"), 1
    else:
        prompt, width = call.named.get("inputs", call.model_inputs.get("input_ids")), 0
    eos = [] if call.options.get("ignore_eos") else id_list(call.config.eos_token_id)
    for row in runtime.read([sequences], stats)[0][:, width if prompt is None else prompt.shape[-1] :].tolist():
        end = next((i + 1 for i, token in enumerate(row) if token in eos), None)
        stats.new_tokens.append(end or len(row))
        stats.finish_reasons.append("stop" if end else "length")
    return stats


def _parent_is_gaudi(model: Any) -> bool:
    """optimum-habana replaces transformers' `generate` for the whole process, stock classes included."""
    inherited = any(cls.__name__ == "GaudiGenerationMixin" for cls in type(model).__mro__)
    return inherited or GenerationMixin.generate.__module__.startswith("optimum.habana")


def _gaudi_arguments(call: Call, options: Options, runtime: Runtime) -> dict[str, Any]:
    return {"lazy_mode": runtime.mode == "lazy", "ignore_eos": options.ignore_eos}
