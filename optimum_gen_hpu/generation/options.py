"""The arguments of `generate()` that transformers does not know: optimum-habana's and ours."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from optimum_gen_hpu import checks
from optimum_gen_hpu.models.backends.base import ModelOptions
from optimum_gen_hpu.notices import Notices
from optimum_gen_hpu.params import KV_CACHE_DTYPES, check_choice, check_range
from optimum_gen_hpu.runtime.device import Runtime


@dataclass(frozen=True)
class Options:
    hpu_graphs: bool = True  # or, in eager mode, `torch_compile`
    limit_hpu_graphs: bool = True
    sample_in_graph: bool = True
    clear_hpu_graphs_cache: bool = False
    bucket_size: int = -1
    bucket_internal: bool = True
    ignore_eos: bool = False
    seed: Any = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_lookup_num_tokens: int = 0
    enable_latency_breakdown: bool = False
    iteration_times: list[float] | None = None
    profiler: Any = None
    kv_cache_dtype: str = "auto"
    structured_outputs: Mapping[str, Any] | None = None
    model: ModelOptions = field(default_factory=ModelOptions)


_MODEL_NAMES = [entry.name for entry in dataclasses.fields(ModelOptions)]
_OWN_NAMES = [entry.name for entry in dataclasses.fields(Options) if entry.name != "model"]
_FLAGS = [entry.name for entry in dataclasses.fields(Options) if entry.type is bool] + _MODEL_NAMES

# What these ask for always holds here: inputs are padded on the host, and lengths come from the mask.
# Graphs outlast a call with or without `reuse_cache`, as in optimum-habana, and ours hold their cache.
_IMPLIED = ("reduce_recompile", "valid_sequence_lengths", "reuse_cache")
# Other ways to compute the same tokens, each with the value that turns it off. The step has none of them.
_UNUSED = {
    "use_flex_attention": False,
    "logits_bf16": False,
    "attn_batch_split": 1,
    "decode_attn_batch_split": 1,
}
_OTHERS = ("lazy_mode", "static_shapes", "torch_compile", "disable_compile", "num_virtual_tokens")

NAMES = (*_OWN_NAMES, *_MODEL_NAMES, *_IMPLIED, *_UNUSED, *_OTHERS)


def take_options(kwargs: dict[str, Any], configs: list[Any]) -> dict[str, Any]:
    """Remove our arguments from `kwargs`. One that is not there comes from the first config that sets it."""
    found = {}
    for name in NAMES:
        stored = (getattr(config, name, None) for config in configs)
        unset = -1 if name == "bucket_size" else None
        value = kwargs.pop(name, None)
        if value is None:
            value = next((v for v in stored if v is not None and (unset is None or v != unset)), None)
        if value is not None:
            found[name] = value
    return found


def parse_options(given: dict[str, Any], runtime: Runtime, notices: Notices) -> Options:
    for name in given.keys() & _FLAGS:
        checks.flag(name, given[name])
    own = {name: given[name] for name in _OWN_NAMES if name in given}
    own["hpu_graphs"] = _captures(given, runtime)
    own["clear_hpu_graphs_cache"] = _clears_graphs(given, notices)
    options = Options(
        **own, model=ModelOptions(**{name: given[name] for name in _MODEL_NAMES if name in given})
    )
    _check_values(options)
    if given.get("lazy_mode") and runtime.mode != "lazy":
        notices.say("`lazy_mode=True` has no effect, since the runtime is in eager mode.")
    if given.get("static_shapes") is False:
        notices.say("`static_shapes=False` has no effect: shapes are always static, and results are trimmed.")
    for name in options.model.kernel_options() if not options.model.use_flash_attention else ():
        if name.startswith("flash_attention"):
            notices.say(f"`{name}` has no effect without `use_flash_attention`.")
    for name, off in _UNUSED.items():
        if given.get(name, off) != off:
            notices.say(f"`{name}` has no effect outside optimum-habana's own loop.")
    # Without `bucket_internal`, optimum-habana grows its buffers bucket by bucket, and so reads no more.
    return dataclasses.replace(options, bucket_internal=True) if options.bucket_size > 0 else options


def _clears_graphs(given: dict[str, Any], notices: Notices) -> bool:
    """Only where optimum-habana does. Elsewhere, a script that has it on would now capture at every call."""
    if not given.get("clear_hpu_graphs_cache"):
        return False
    if given.get("limit_hpu_graphs") and given.get("bucket_internal") and not given.get("reuse_cache"):
        return True
    notices.say(
        "`clear_hpu_graphs_cache` has no effect unless `limit_hpu_graphs` and `bucket_internal` are set and "
        "`reuse_cache` is not. `model.free_generation_cache()` frees the graphs at any time."
    )
    return False


def _captures(given: dict[str, Any], runtime: Runtime) -> bool:
    graphs = given.get("hpu_graphs")
    lazy_mode = given.get("lazy_mode")
    if graphs and lazy_mode is False:
        raise ValueError("`hpu_graphs=True` needs lazy mode, but `lazy_mode` is False.")
    compiles = given.get("torch_compile", False if given.get("disable_compile") else None)
    return runtime.captures(False if lazy_mode is False else graphs, compiles)


def _check_values(options: Options) -> None:
    for name in ("bucket_size", "prompt_lookup_num_tokens", "frequency_penalty", "presence_penalty"):
        check_range(name, getattr(options, name))
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(options, name) is not None:
            check_range(name, getattr(options, name))
    check_choice("kv_cache_dtype", options.kv_cache_dtype, KV_CACHE_DTYPES)
    if not isinstance(options.iteration_times, list | None):
        raise ValueError("`iteration_times` must be a list.")
