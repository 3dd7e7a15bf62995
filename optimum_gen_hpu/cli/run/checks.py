"""Combinations of flags that cannot work, or that would go unused, found before anything is loaded."""

import argparse
import logging
import os

from optimum_gen_hpu.cli.flags import settle_mode
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.runtime import process
from optimum_gen_hpu.tools.loading import (
    QUANT_CONFIG_ADVICE,
    TENSOR_PARALLEL,
    check_folder,
    has_transformers_4,
    installed_version,
)
from optimum_gen_hpu.tools.run.generate_options import leaves_the_step

from .flags import UNSUPPORTED, add_arguments, fill_defaults

logger = logging.getLogger(__name__)

_EXCLUSIVE = (
    ("dataset_name", "prompt"),
    ("dataset_name", "simulate_dyn_prompt"),
    ("simulate_dyn_prompt", "use_chat_template"),  # resizing would spoil the assistant's cue
    ("assistant_model", "input_embeds"),  # the draft model has embeddings of its own
    ("assistant_model", "penalty_alpha"),
    ("lookup_tokens", "assistant_model"),
    *(("use_mtp", other) for other in ("lookup_tokens", "assistant_model", "input_embeds")),
)
_DEPENDENT = {
    "dataset_name": ("column_name", "input_format", "encoding", "dataset_max_samples", "run_partial_dataset"),
    "profiling_steps": ("profiling_warmup_steps", "profiling_record_shapes", "profile_whole_sequences"),
}


def check_arguments(args: argparse.Namespace) -> None:
    _refuse_conflicts(args)
    _warn_of_unused(args)


def complete_arguments(args: argparse.Namespace) -> None:
    """Give `args` the flags that it lacks, at their defaults, and check it if another parser made it.

    A script may replace only `initialize_model`, and go on parsing with optimum-habana's `setup_parser`.
    """
    is_checked = "execution_mode" in args and "model_classes" in args
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = parser.parse_args([f"--model_name_or_path={args.model_name_or_path}"])
    for name, value in vars(defaults).items():
        vars(args).setdefault(name, value)
    if not is_checked:
        fill_defaults(args)
        _refuse_conflicts(args)


def _refuse_conflicts(args: argparse.Namespace) -> None:
    """This also writes the mode and the classes that other flags imply into `args`."""
    _refuse_unsupported(args)
    settle_mode(args, args.regional_compile)
    _check_parallel(args)
    _check_search(args)
    _check_prompt_source(args)
    _check_other_models(args)
    if args.do_sample and args.temperature == 0:
        raise UsageError("--temperature must be above 0 with --do_sample; drop --do_sample for greedy output")
    if (args.min_new_tokens or 0) > args.max_new_tokens:
        raise UsageError("--min_new_tokens cannot exceed --max_new_tokens")
    if args.stream and max(args.batch_size, args.num_return_sequences, args.num_beams) > 1:
        raise UsageError("--stream needs --batch_size, --num_return_sequences and --num_beams to be 1")
    if leaves_the_step(args):
        _check_parents_loop(args)


def _refuse_unsupported(args: argparse.Namespace) -> None:
    """Name everything unsupported at once, so that one edit fixes the command line."""
    found = [
        f"{flag} ({feature})"
        for feature, flags in UNSUPPORTED.items()
        for flag, parsing in flags.items()
        if getattr(args, flag.removeprefix("--")) != parsing["default"]
    ]
    if args.parallel_strategy == "ep":
        found.append("--parallel_strategy ep (expert parallelism)")
    if args.dataset_name in ("mlcommons", "openorca"):
        found.append(f"--dataset_name {args.dataset_name} (MLPerf's pickled prompts)")
    # optimum-habana's script takes these two requests from the environment.
    if os.environ.get("QUANT_CONFIG") and not args.quantization:
        found.append(f"the variable QUANT_CONFIG ({QUANT_CONFIG_ADVICE})")
    if process.has_several_processes() and args.parallel_strategy == "none":
        found.append("the variable WORLD_SIZE above 1 without --parallel_strategy tp (DeepSpeed)")
    if found:
        raise UsageError(f"not supported: {', '.join(found)}")


def _check_parallel(args: argparse.Namespace) -> None:
    if args.parallel_strategy != "tp":
        return
    conflicts = {
        "--model_classes gaudi": args.model_classes == "gaudi",
        "--assistant_model": args.assistant_model,
        "--peft_model": args.peft_model,
    }
    if found := [flag for flag, given in conflicts.items() if given]:
        raise UsageError(f"{TENSOR_PARALLEL} does not support {', '.join(found)}")
    process.check_launched(TENSOR_PARALLEL)
    args.model_classes = "transformers"


def _check_parents_loop(args: argparse.Namespace) -> None:
    causes = "--force_words, --penalty_alpha or --no-use_kv_cache"
    if args.profiling_steps and not args.profile_whole_sequences:
        raise UsageError(f"--profiling_steps needs --profile_whole_sequences with {causes}")
    for name in ("lookup_tokens", "use_mtp", "enable_latency_breakdown"):
        if getattr(args, name):
            raise UsageError(f"--{name} cannot be combined with {causes}")
    if args.kv_cache_dtype != "auto":
        raise UsageError(f"--kv_cache_dtype cannot be combined with {causes}")


def _check_search(args: argparse.Namespace) -> None:
    for name in ("penalty_alpha", "force_words"):
        if getattr(args, name) and not has_transformers_4():
            raise UsageError(f"--{name} needs transformers 4: version 5 no longer includes that search")
    for name in ("lookup_tokens", "assistant_model", "use_mtp", "enable_latency_breakdown"):
        if getattr(args, name) and args.num_beams > 1:
            raise UsageError(f"--{name} cannot be combined with --num_beams")
    if args.penalty_alpha and ((args.top_k or 0) < 2 or args.do_sample or args.num_beams > 1):
        raise UsageError("--penalty_alpha needs --top_k of 2 or more, one beam and no --do_sample")
    if args.force_words and (args.num_beams == 1 or args.do_sample):
        raise UsageError("--force_words needs --num_beams of 2 or more and no --do_sample")
    if args.num_return_sequences > args.num_beams and (args.num_beams > 1 or not args.do_sample):
        raise UsageError("--num_return_sequences needs as many --num_beams, or --do_sample with one beam")


def _check_prompt_source(args: argparse.Namespace) -> None:
    for one, other in _EXCLUSIVE:
        if getattr(args, one) and getattr(args, other):
            raise UsageError(f"--{one} cannot be combined with --{other}")
    if args.simulate_dyn_prompt == []:
        raise UsageError("--simulate_dyn_prompt needs one or more lengths")


def _check_other_models(args: argparse.Namespace) -> None:
    for name in ("peft_model", "assistant_model"):
        check_folder(f"--{name}", getattr(args, name) or "")
    if args.peft_model and installed_version("peft") is None:
        raise UsageError("--peft_model needs the `peft` extra")
    if args.assistant_model and not args.use_kv_cache:
        raise UsageError("--assistant_model needs the KV cache: drop --no-use_kv_cache")


def _warn_of_unused(args: argparse.Namespace) -> None:
    for main, dependent in _DEPENDENT.items():
        unused = [f"--{name}" for name in dependent if getattr(args, name) not in (None, 0, -1)]
        if unused and not getattr(args, main):
            logger.warning("Unused without --%s: %s", main, ", ".join(unused))
    if not args.do_sample:
        names = ["temperature", "top_p", "min_p"] + ([] if args.penalty_alpha else ["top_k"])
        if unused := [f"--{name}" for name in names if getattr(args, name) is not None]:
            logger.warning("Unused without --do_sample: %s", ", ".join(unused))
    if len(lengths := args.simulate_dyn_prompt or ()) > args.n_iterations:
        logger.warning(
            "Only the first %d of %d lengths will be timed: raise --n_iterations",
            args.n_iterations,
            len(lengths),
        )
    if len(args.prompt or ()) > args.batch_size:
        logger.warning(
            "Only the first %d of %d prompts will run: raise --batch_size", args.batch_size, len(args.prompt)
        )
