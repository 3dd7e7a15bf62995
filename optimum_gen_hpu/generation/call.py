"""One call of `generate()`: transformers' arguments, optimum-habana's and ours, sorted and merged."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel
from transformers.generation import GenerationMode

from optimum_gen_hpu import checks
from optimum_gen_hpu.compat import unpatched, versions
from optimum_gen_hpu.errors import Notices, Refusal
from optimum_gen_hpu.models.backends.base import ModelOptions
from optimum_gen_hpu.models.backends.media_encoder import is_media_input
from optimum_gen_hpu.models.families import adapter_names
from optimum_gen_hpu.models.inspect.users_code import has_foreign_code
from optimum_gen_hpu.params import KV_CACHE_DTYPES, RANGES, UNLIMITED_IN_STOCK, check_choice, check_range
from optimum_gen_hpu.runtime.device import Runtime


class Profiler(Protocol):
    """What a call needs of its `profiler`. It steps once for each token."""

    def start(self) -> None: ...

    def step(self) -> None: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Options:
    """The arguments of `generate()` that transformers lacks, checked and with their defaults."""

    hpu_graphs: bool = True  # or, in eager mode, `torch_compile`
    limit_hpu_graphs: bool = True
    sample_in_graph: bool = True
    clear_hpu_graphs_cache: bool = False
    bucket_size: int = -1
    bucket_internal: bool = True
    ignore_eos: bool = False
    seed: int | Sequence[int] | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_lookup_num_tokens: int = 0
    enable_latency_breakdown: bool = False
    iteration_times: list[float] | None = None
    profiler: Profiler | None = None
    kv_cache_dtype: str = "auto"
    structured_outputs: Mapping[str, Any] | None = None
    model: ModelOptions = field(default_factory=ModelOptions)


_MODEL_NAMES = [entry.name for entry in dataclasses.fields(ModelOptions)]
_OWN_NAMES = [entry.name for entry in dataclasses.fields(Options) if entry.name != "model"]
_FLAGS = [entry.name for entry in dataclasses.fields(Options) if entry.type is bool] + _MODEL_NAMES

# What these options ask for always holds here: inputs are padded on the host, and lengths come from the mask.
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

_NAMES = (*_OWN_NAMES, *_MODEL_NAMES, *_IMPLIED, *_UNUSED, *_OTHERS)


def _take_options(kwargs: dict[str, Any], configs: Sequence[GenerationConfig | None]) -> dict[str, Any]:
    """Remove our arguments from `kwargs`. One that is not there comes from the first config that sets it."""
    found = {}
    for name in _NAMES:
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
    """Graphs are cleared only where optimum-habana clears them, so that no script captures more often."""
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


ONE_TOKEN_A_STEP = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_BEAMS = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
# What beam search in the step lacks.
_NOT_WITH_BEAMS = (
    *("streamer", "max_time", "low_memory", "assistant_model", "stopping_criteria"),
    *("prefix_allowed_tokens_fn", "logprobs", "prompt_logprobs", "enable_latency_breakdown"),
    "structured_outputs",
)

# The model's arguments that the static step handles. With any other, the parent class runs the call.
_DECODER_INPUTS = {"input_ids", "attention_mask", "inputs_embeds"}
_SEQ2SEQ_INPUTS = {"input_features", "encoder_outputs", "decoder_input_ids", "decoder_attention_mask"}
CACHE_NAMES = ("past_key_values", "cache")
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "dynamic_full")
_PARENT_ONLY = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")
_NUMBERS = ("max_new_tokens", "num_beams", "num_return_sequences", "top_k", "penalty_alpha")
_NAMED = (*versions.GENERATE_PARAMETERS, "tokenizer", "assistant_tokenizer", "trust_remote_code")


@dataclass
class GenerateCall:
    named: dict[str, Any]  # generate()'s own parameters, such as `streamer`; only those given
    keywords: dict[str, Any]  # the rest as given, without `options`
    options: dict[str, Any]  # optimum-habana's and ours
    config: GenerationConfig  # the generation config with the keywords merged in
    model_inputs: dict[str, Any]  # keywords that are left for the model
    default_max_length: bool
    use_mtp: bool = False  # it is taken out of `config`

    @property
    def mode(self) -> GenerationMode:
        """The mode as a parent class sees it. For the step, drafts are no mode of their own."""
        mode = self.config.get_generation_mode(self.named.get("assistant_model"))
        drafts = self.options.get("prompt_lookup_num_tokens") or self.use_mtp
        return GenerationMode.ASSISTED_GENERATION if drafts and mode in ONE_TOKEN_A_STEP else mode

    @property
    def cache(self) -> Any:
        return next((self.model_inputs[name] for name in CACHE_NAMES if name in self.model_inputs), None)

    @property
    def has_beams(self) -> bool:
        return self.mode in _BEAMS

    def is_plain(self, model: PreTrainedModel) -> bool:
        """Whether the call has no beams, assistant, head, cache or `adapter_names`.

        A plain call raises if it exceeds the model's positions or a limit in `UNLIMITED_IN_STOCK`. Any other
        call then falls back to a parent's loop.
        """
        return not (
            self.has_beams
            or "assistant_model" in self.named
            or self.use_mtp
            or self.cache is not None
            or adapter_names(model)
        )

    @property
    def spare_positions(self) -> int:
        """The last new token is never fed. Scoring counts on that, for a prompt that fills the model."""
        return int(self.options.get("prompt_logprobs") is not None)

    @property
    def copies(self) -> int:
        """The rows of the step that each prompt takes. Its beams share one."""
        return 1 if self.has_beams else self.config.num_return_sequences

    def media_inputs(self, model: PreTrainedModel) -> dict[str, Any]:
        """What a processor has made of images, videos and sounds, for a model that wraps a decoder."""
        if versions.text_config(model.config) is model.config or "inputs_embeds" in self.model_inputs:
            return {}
        return {name: value for name, value in self.model_inputs.items() if is_media_input(name)}

    def prompt_width(self, model: PreTrainedModel) -> int:
        """The columns of the output that come before the new tokens."""
        inputs = self.model_inputs
        if model.config.is_encoder_decoder:
            return int(inputs["decoder_input_ids"].shape[1]) if "decoder_input_ids" in inputs else 1
        prompt = self.named.get("inputs", inputs.get("input_ids"))
        if prompt is None:
            return 0 if "inputs_embeds" in inputs else 1  # the BOS token
        return int(prompt.shape[-1])

    def check_supported(self, model: PreTrainedModel) -> None:
        """Raises Refusal if only a parent class can run this call."""
        mode = self.config.get_generation_mode()  # for the step, drafts are no mode of their own
        if mode not in (*ONE_TOKEN_A_STEP, *_BEAMS):
            raise Refusal(f"the call asks for {mode.value.replace('_', ' ')}")
        given = {**vars(self.config), **self.named, **self.options} if self.has_beams else {}
        for name in _NOT_WITH_BEAMS:
            if given.get(name) or type(given.get(name)) in (int, float):  # 0 is a value too
                raise Refusal(f"the call asks for beam search with `{name}`")
        if self._outruns_embeds(model):
            raise Refusal("`input_ids` is longer than `inputs_embeds`")
        if argument := next(self._unsupported_arguments(model), None):
            raise Refusal(f"the call passes `{argument}`")

    def _unsupported_arguments(self, model: PreTrainedModel) -> Iterator[str]:
        config = self.config
        handled = _DECODER_INPUTS | self.media_inputs(model).keys()
        if model.config.is_encoder_decoder:
            handled |= _SEQ2SEQ_INPUTS
        elif isinstance(self.cache, DynamicCache) and not self.has_beams:
            handled |= {*CACHE_NAMES}
        yield from (name for name in self.model_inputs if name not in handled)
        yield from (name for name in ("custom_generate", "synced_gpus") if self.named.get(name))
        yield from (name for name in _PARENT_ONLY if getattr(config, name, None))
        if self.options.get("num_virtual_tokens"):
            yield "num_virtual_tokens"
        if config.guidance_scale not in (None, 1):  # its processor runs the model too
            yield "guidance_scale"
        if config.use_cache is False and not self._may_use_a_cache(model):
            yield "use_cache=False"
        if not self.is_plain(model):
            yield from filter(self._exceeds_the_step, UNLIMITED_IN_STOCK)
        if config.cache_implementation not in _PLAIN_CACHES:
            yield f"cache_implementation={config.cache_implementation!r}"

    def _may_use_a_cache(self, model: PreTrainedModel) -> bool:
        """optimum-habana's script asks for static shapes and no cache by default. Only the step has those.

        The tokens are the same, unless a user's code is to see the whole sequence at each step.
        """
        is_static = self.options.get("static_shapes", self.options.get("lazy_mode"))
        return bool(is_static) and self.cache is None and not has_foreign_code(model)

    def _exceeds_the_step(self, name: str) -> bool:
        value = getattr(self.config, name)
        return isinstance(value, int | float) and value > RANGES[name].high

    def _outruns_embeds(self, model: PreTrainedModel) -> bool:
        embeds = self.model_inputs.get("inputs_embeds")
        if model.config.is_encoder_decoder or not isinstance(embeds, Tensor) or embeds.dim() != 3:
            return False
        return 0 < embeds.shape[1] < self.prompt_width(model)


def parse_call(model: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, Any]) -> GenerateCall:
    if len(args) > len(versions.GENERATE_PARAMETERS):
        raise TypeError(f"generate() takes at most {len(versions.GENERATE_PARAMETERS)} positional arguments.")
    named = dict(zip(versions.GENERATE_PARAMETERS, args, strict=False))
    if twice := named.keys() & kwargs.keys():
        raise TypeError(f"generate() got multiple values for argument {min(twice)!r}.")
    named.update({name: kwargs.pop(name) for name in _NAMED if name in kwargs})
    named = {name: value for name, value in named.items() if value is not None}
    given = named.get("generation_config")
    options = _take_options(kwargs, [given, model.generation_config])
    for name in _NUMBERS:  # transformers compares these while merging, and its TypeError would not name them
        if isinstance(kwargs.get(name), str):
            raise ValueError(f"`{name}` must be a number, but is the string {kwargs[name]!r}.")
    if not versions.IS_V5 and kwargs.pop("use_mtp", getattr(given, "use_mtp", None)):
        raise ValueError(versions.NO_HEADS)
    merging = {name: named[name] for name in versions.MERGE_PARAMETERS if name in named}
    config, rest = unpatched.scratch_copy(model)._prepare_generation_config(given, **merging, **kwargs)
    config.prompt_lookup_num_tokens = None  # it is among our options, and does not change the mode here
    use_mtp = checks.flag("use_mtp", config.use_mtp or False) if versions.IS_V5 else False
    config.use_mtp = None
    _tolerate(config)
    inputs = {name: value for name, value in rest.items() if value is not None}
    if "custom_generate" not in named:
        model._validate_model_kwargs({k: v for k, v in inputs.items() if k != "past_key_values"})
    inputs.pop("labels", None)  # trainers pass their whole batch, and no loop gives these to the model
    default_max_length = versions.has_default_max_length(model, given, config, kwargs)
    call = GenerateCall(named, kwargs, options, config, inputs, default_max_length, use_mtp)
    if call.has_beams:
        # As in optimum-habana, whose trainer sets it by default, and expects summaries that end.
        options.pop("ignore_eos", None)
    return call


def _tolerate(config: GenerationConfig) -> None:
    """Normalises common spellings that transformers lets through, such as TRL's `top_k=0.0`."""
    for name in ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "top_k"):
        value = getattr(config, name)
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        is_off = value == -1 and name in ("min_length", "min_new_tokens", "top_k")
        setattr(config, name, 0 if is_off else value)
