"""vLLM's flags, in one table. Each is turned into ours, is accepted as what we do anyway, or is refused.

A flag that has the same name and values here needs no entry. docs/from-vllm.md is written from the table.
"""

import argparse
import json
import logging
import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.params import MAX_LOGPROBS

from . import values
from .config_file import with_config_file
from .parser import CommandParser, underscored

_NOTE = "--vllm_note"  # it takes the place of an accepted flag, and is logged
_READ_VARIABLES = {"VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "VLLM_SKIP_WARMUP"}
logger = logging.getLogger(__name__)


class Flag(NamedTuple):
    kind: Literal["translated", "accepted", "refused"]
    names: str  # with underscores, and separated by spaces. Those of a refused flag may be patterns.
    meaning: str  # what it becomes, why it changes nothing, or what to use instead
    takes: Literal["nothing", "one", "several"] = "one"
    # From one value to our flags. For one that changes nothing it gives none, and else raises ValueError.
    translate: Callable[[str], Sequence[str]] = lambda _: ()
    only_serve: bool = False


def _translated(names: str, meaning: str, translate: Callable[[str], Sequence[str]]) -> Flag:
    return Flag("translated", names, meaning, "one", translate)


def _renamed(names: str, ours: str, **synonyms: str) -> Flag:
    meaning = ", ".join(f"`{theirs}` is `{own}`" for theirs, own in synonyms.items()) or f"`{ours}`"
    return _translated(names, meaning, lambda value: [f"{ours}={synonyms.get(value, value)}"])


def _switch(names: str, *ours: str) -> Flag:
    return Flag("translated", names, f"`{' '.join(ours).replace('=', ' ')}`", "nothing", lambda _: ours)


def _accepted(names: str, why: str, *allowed: str) -> Flag:
    """With any value, or only with these."""

    def check(value: str) -> list[str]:
        if allowed and value not in allowed:
            raise ValueError(f"only {' or '.join(allowed)} is, since {why}")
        return []

    return Flag(
        "accepted", names, why + (f" (only `{'`, `'.join(allowed)}`)" if allowed else ""), "one", check
    )


def _accepted_switch(names: str, why: str) -> Flag:
    return Flag("accepted", names, why, "nothing")


def _refused(names: str, instead: str) -> Flag:
    return Flag("refused", names, instead)


def _tokens(ours: str) -> Callable[[str], list[str]]:
    def translate(value: str) -> list[str]:
        if found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmMgG])", value):
            unit = (1024 if found[2].isupper() else 1000) ** ("kmg".index(found[2].lower()) + 1)
            value = str(round(float(found[1]) * unit))
        return [f"{ours}={'auto' if value == '-1' else value}"]

    return translate


def _quantization(value: str) -> list[str]:
    if value.removesuffix("_hpu") in ("awq", "gptq", "compressed-tensors", "mxfp4"):
        return [f"{_NOTE}=--quantization {value} changes nothing: the checkpoint's config states its scheme"]
    if value == "inc":
        return ["--quantization=fp8", f"{_NOTE}=--quantization inc runs as fp8, which needs no calibration"]
    return [f"--quantization={value}"]


def _speculation(value: str) -> list[str]:
    config = dict(values.json_object(value))
    model, drafts = config.pop("model", None), config.pop("num_speculative_tokens", None)
    method = str(config.pop("method", None) or ("ngram" if model in ("ngram", "[ngram]") else "draft_model"))
    if method == "ngram" and drafts:
        ours = [f"--prompt_lookup_num_tokens={drafts}"]
    elif method == "draft_model" and model:
        ours = [f"--draft_model={model}", *([f"--num_assistant_tokens={drafts}"] if drafts else [])]
    elif method.endswith("mtp") and not model:
        ours = ["--use_mtp"]
        config |= {} if drafts in (None, 1) else {"num_speculative_tokens": drafts}  # a head drafts one
    else:
        raise ValueError("use the method ngram with num_speculative_tokens, draft_model with a model, or mtp")
    return ours + [f"{_NOTE}=--speculative_config: {name} is not used" for name in config]


def _lora(value: str) -> list[str]:
    if value.lstrip().startswith("{"):
        module = values.json_object(value)
        value = f"{module.get('name', '')}={module.get('path', '')}"
    return [f"--lora={value}"]


def _media_limits(value: str) -> list[str]:
    pairs = dict(re.findall(r"(\w+)=(\d+)", value))
    images = (pairs or values.json_object(value)).get("image")
    if images in (0, "0"):
        return ["--max_image_tokens=0"]
    return [f"{_NOTE}=--limit_mm_per_prompt changes nothing: the limits are those of docs/server.md"]


def _origins(value: str) -> list[str]:
    if not value.startswith("["):
        return ["--allowed_origins", value]
    origins = json.loads(value)
    return ["--allowed_origins", *map(str, origins)] if origins else []


def _override(name: str) -> Callable[[str], list[str]]:
    return lambda value: [f"--hf_overrides={json.dumps({name: json.loads(value)})}"]


def _request_log(level: str) -> list[str]:
    if level.lower() not in ("trace", "debug", "info", "warning", "error", "critical"):
        raise ValueError("it is no level of a log")
    return [] if level.lower() in ("trace", "debug", "info") else ["--no-log_requests"]


def _most_logprobs(value: str) -> list[str]:
    if not 0 <= int(value) <= MAX_LOGPROBS:
        raise ValueError(f"a request may ask for up to {MAX_LOGPROBS}")
    return []


_REPLICAS = "run several servers behind a router (docs/several-cards.md)"
_PROXY = "put a reverse proxy in front of the server"
_ENGINE = (
    _renamed("--max_num_seqs", "--max_batch_size"),
    _renamed("--revision", "--model_revision"),
    _renamed("--hf_token", "--token"),
    _renamed("-tp", "--tensor_parallel_size"),
    _switch("--enforce_eager", "--no-use_hpu_graphs", "--no-torch_compile"),
    _renamed("--dtype", "--dtype", half="float16", float="float32"),
    _renamed("--kv_cache_dtype", "--kv_cache_dtype", fp8_inc="fp8", fp8_e4m3="fp8"),
    _translated(
        "--max_model_len", "`32k` is 32,000, `32K` is 32,768, `-1` is `auto`", _tokens("--max_model_len")
    ),
    _translated("--max_num_batched_tokens", "`--prefill_chunk_size`", _tokens("--prefill_chunk_size")),
    _translated("--kv_cache_memory_bytes", "`--kv_cache_bytes`", _tokens("--kv_cache_bytes")),
    _translated(
        "--quantization -q", "`inc` is `fp8`; a checkpoint's own scheme is read from it", _quantization
    ),
    _translated(
        "--speculative_config", "`--prompt_lookup_num_tokens`, `--draft_model` or `--use_mtp`", _speculation
    ),
    _translated("--rope_scaling", "that key of `--hf_overrides`", _override("rope_scaling")),
    _translated("--rope_theta", "that key of `--hf_overrides`", _override("rope_theta")),
    Flag("translated", "--lora_modules", "`--lora` for each", "several", _lora),
    _accepted_switch("--async_scheduling", "the next step is planned while the card runs this one"),
    _accepted_switch("--enable_chunked_prefill", "prompts are fed in chunks"),
    _accepted_switch("--no_enforce_eager", "steps are captured or compiled by default"),
    _accepted_switch(
        "--enable_expert_parallel -ep", "ranks hold whole experts where that is modelled to be faster"
    ),
    _accepted_switch("--disable_custom_all_reduce", "the collectives are HCCL's own"),
    _accepted_switch("--disable_log_stats", "no periodic statistics are logged"),
    _accepted_switch("--enable_lora", "LoRAs need no switch"),
    _accepted("--max_loras --max_cpu_loras --max_lora_rank", "all the LoRAs that are named get room"),
    _accepted("--swap_space", "a preempted request is computed again, not swapped"),
    _accepted("--weights_load_device", "weights are read on the host, and then moved"),
    _accepted("--distributed_executor_backend", "torchrun starts the ranks"),
    _accepted("--scheduling_policy", "a request's `priority` always counts", "fcfs", "priority"),
    _accepted("--pipeline_parallel_size -pp", "a model is sharded with --tensor_parallel_size alone", "1"),
    _accepted("--data_parallel_size -dp", f"replicas are separate: {_REPLICAS}", "1"),
    _accepted("--cpu_offload_gb", "weights stay on the card: use --quantization fp8, or more cards", "0"),
    _accepted("--task --runner", "only generation is served, not embeddings or scores", "auto", "generate"),
    _accepted("--load_format", "checkpoints are read in Hugging Face's format", "auto", "hf", "safetensors"),
    _accepted("--tokenizer_mode --config_format", "transformers reads the checkpoint's files", "auto", "hf"),
    _accepted("--model_impl", "the model's code is transformers' own", "auto", "transformers"),
    _accepted_switch("--no_trust_remote_code", "a checkpoint's code runs only with --trust_remote_code"),
    _accepted("--num_scheduler_steps", "the next step is planned while the card runs this one"),
    _accepted("--max_seq_len_to_capture", "steps of every length are captured"),
    _accepted_switch("--use_padding_aware_scheduling", "prefills are packed by their padded size"),
    _accepted("--guided_decoding_backend", "llguidance enforces every grammar"),
    _refused("--speculative_model --num_speculative_tokens", "use --speculative_config"),
    _refused("--tokenizer --tokenizer_revision --hf_config_path", "put those files in the model's folder"),
    _refused("--no_async_scheduling", "drop it, since planning ahead changes no token"),
    _refused("--num_gpu_blocks_override", "use --kv_cache_bytes"),
    _refused(
        "--kv_offloading_* --kv_transfer_config", "--kv_offload_bytes keeps prefixes in the host's memory"
    ),
    _refused(
        "--no_enable_chunked_prefill --max_*_partial_prefills --max_num_prefill_seqs --long_prefill_*",
        "set --prefill_chunk_size",
    ),
    _refused("--compilation_config -O* -cc* --*cuda*graph*", "use --execution_mode and --recipe_cache"),
    _refused("--data_parallel_* --api_server_count", _REPLICAS),
    _refused("--nnodes --node_rank --master_* --headless", "give those to torchrun (docs/several-cards.md)"),
    _refused("--convert --*pooler_config", "only generation is served, not embeddings or scores"),
    _refused("--structured_outputs_config", "give each request its options in `structured_outputs`"),
    _refused("--logits_processor*", "use `SamplingParams(logits_processors=...)` in Python"),
    _refused("--*.*", "give the whole value as JSON, to the flag before the dot"),
)
_SERVER = (
    _renamed("--shutdown_timeout", "--drain_timeout"),
    _switch(
        "--disable_log_requests --no_enable_log_requests --disable_uvicorn_access_log", "--no-log_requests"
    ),
    _switch("--enable_log_requests", "--log_requests"),
    _switch("--language_model_only", "--max_image_tokens=0"),
    _translated("--uvicorn_log_level", "`--no-log_requests` above `info`", _request_log),
    _translated("--allowed_origins", "a JSON list is taken too", _origins),
    _translated("--limit_mm_per_prompt", "0 images is `--max_image_tokens 0`", _media_limits),
    _accepted_switch("--enable_auto_tool_choice", "a model may always call the tools that it is offered"),
    _accepted(
        "--tool_call_parser --tool_parser_plugin --reasoning_parser --reasoning_parser_plugin",
        "the formats of calls and reasoning come from the chat template",
    ),
    _accepted("--chat_template_content_format", "the template gets the form that it reads", "auto"),
    _accepted("--max_log_len", "prompts are never logged"),
    Flag("accepted", "--max_logprobs", f"a request may ask for up to {MAX_LOGPROBS}", "one", _most_logprobs),
    _accepted_switch("--enable_prompt_tokens_details", "usage always counts the cached tokens"),
    _accepted_switch("--enable_request_id_headers", "every reply has X-Request-Id"),
    _accepted_switch("--disable_fastapi_docs", "no API docs are served"),
    _refused("--seed", "give each request a `seed`"),
    _refused(
        "--default_chat_template_kwargs", "send `chat_template_kwargs`, or set them in a --chat_template"
    ),
    _refused("--enable_force_include_usage", "send `stream_options.include_usage`"),
    _refused("--return_tokens_as_token_ids", "send `return_token_ids`"),
    _refused("--mm_processor_kwargs", "limit an image's size with --max_image_tokens"),
    _refused("--allowed_local_media_path --allowed_media_domains", "send images as data URLs"),
    _refused("--ssl_* --enable_ssl_refresh --uds --root_path --middleware", _PROXY),
    _refused(
        "--allow_credentials --allowed_methods --allowed_headers", f"use --allowed_origins, or {_PROXY}"
    ),
    _refused("--otlp_* --collect_detailed_traces --enable_log_outputs", "use /metrics and the request log"),
    _refused("--enable_sleep_mode", "stop the server, and start it again with --recipe_cache"),
)
FLAGS = (*_ENGINE, *(flag._replace(only_serve=True) for flag in _SERVER))


def accept(parser: CommandParser, is_server: bool) -> None:
    table = {name: flag for flag in FLAGS if is_server or not flag.only_serve for name in flag.names.split()}

    def rewrite(words: Sequence[str]) -> list[str]:
        if is_server:
            words = with_config_file(words, lambda flag: bool(parser.spelling(flag) or _entry(table, flag)))
        return _in_our_words(words, table)

    parser.add_argument(_NOTE, dest="vllm_notes", action="append", default=[], help=argparse.SUPPRESS)
    parser.epilog = "docs/from-vllm.md says what becomes of vLLM's flags."
    parser.rewrite = rewrite


def log_what_has_no_effect(args: argparse.Namespace) -> None:
    for note in args.vllm_notes:
        logger.info("%s.", note)
    if unread := sorted({name for name in os.environ if name.startswith("VLLM_")} - _READ_VARIABLES):
        logger.info("These variables of vLLM's are not read: %s.", ", ".join(unread))


def _entry(table: Mapping[str, Flag], name: str) -> Flag | None:
    name = underscored(name)
    return next((flag for pattern, flag in table.items() if fnmatchcase(name, pattern)), None)


def _in_our_words(words: Sequence[str], table: Mapping[str, Flag]) -> list[str]:
    ours: list[str] = []
    rest = deque(words)
    while rest and rest[0] != "--":
        word = rest.popleft()
        name, equals, attached = word.partition("=")
        flag = None if " " in name else _entry(table, name)
        if flag is None:
            ours.append(word)
            continue
        if flag.kind == "refused":
            raise UsageError(f"{name} is not supported: {flag.meaning}")
        given = [attached] if equals else []
        while not equals and rest and not re.match(r"-\D", rest[0]) and _wants_more(flag, given):
            given.append(rest.popleft())
        if bool(given) == (flag.takes == "nothing"):
            raise UsageError(f"{name} takes no value" if given else f"{name} needs a value")
        try:
            translated = [word for value in given or [""] for word in flag.translate(value)]
        except (ValueError, RecursionError, argparse.ArgumentTypeError) as error:
            raise UsageError(f"{name}: this value is not supported: {error}") from None
        ours += translated or [f"{_NOTE}={name} changes nothing: {flag.meaning}"]
    return [*ours, *rest]


def _wants_more(flag: Flag, given: Sequence[str]) -> bool:
    return flag.takes == "several" or (flag.takes == "one" and not given)
