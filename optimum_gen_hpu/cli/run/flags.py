"""The flags of `run`. Names, and the abbreviations that argparse derives from them, are optimum-habana's."""

import argparse
import functools
from typing import Any

from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.flags import PAIR, add_file_arguments, add_model_arguments
from optimum_gen_hpu.params import RUN_RANGES
from optimum_gen_hpu.tools.run.dataset import is_local_file

_option = functools.partial(values.option, ranges=RUN_RANGES)
# optimum-habana lacks these, so they must not make one of its abbreviations ambiguous.
_OWN_FLAGS = ("--input_format", "--kv_cache_dtype", "--quantization", "--recipe_cache", "--use_mtp")

_SWITCH: dict[str, Any] = {"action": "store_true", "default": False}
_TEXT: dict[str, Any] = {"default": None}

# optimum-habana's flags that parse here but are refused: by feature, each flag with how it parses. A flag
# that is given its default asks for nothing, and passes.
UNSUPPORTED: dict[str, dict[str, dict[str, Any]]] = {
    "MLPerf's pickled prompts": {"--mlcommons_dataset": _TEXT},
    "downloaded books": {"--book_source": _SWITCH},
    "other libraries' quantization": {
        "--load_quantized_model_with_inc": _SWITCH,
        "--local_quantized_inc_model_path": _TEXT,
        "--save_quantized_model_with_inc": _SWITCH,
        "--saved_model_path": {"default": "inc_quantized_model"},
        "--quantize_with_bnb": _SWITCH,
        "--pt2e_save": _SWITCH,
        "--pt2e_path": _TEXT,
        "--pt2e_quant_dtype": {"choices": ["int8", "fp8_143", "fp8_152"], "default": "fp8_143"},
    },
    "offloading to disk": {"--disk_offload": _SWITCH, "--const_serialization_path": _TEXT},
}
_ALIASES = {"--const_serialization_path": ["--csp"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    _add_prompts(parser)
    _add_dataset(parser)
    _add_other_models(parser)
    _add_search(parser)
    _add_token_controls(parser)
    _add_stopping(parser)
    _add_speed(parser)
    _add_eager_mode(parser)
    _add_attention(parser)
    _add_measurement(parser)
    _add_profiling(parser)
    _add_without_effect(parser)
    _add_unsupported(parser)
    find_all = parser._get_option_tuples

    def find(prefix: str) -> list[Any]:
        matches = find_all(prefix)
        return [match for match in matches if match[1] not in _OWN_FLAGS] or matches

    # argparse has no public hook for this, and `setup_parser` is handed a parser that we cannot subclass.
    parser._get_option_tuples = find  # type: ignore[method-assign, assignment]


def fill_defaults(args: argparse.Namespace) -> None:
    # optimum-habana cuts a Hub dataset's texts, which are often whole documents, to this length.
    is_hub = args.dataset_name and not is_local_file(args.dataset_name)
    if is_hub and args.max_input_tokens == 0 and not args.use_chat_template:
        args.max_input_tokens = 16
    # The library takes these values too, but transformers' own loops and numpy's seed do not.
    if args.top_k == -1:
        args.top_k = 0
    args.seed %= 2**32
    # Whoever streams wants to read the text now, not after seven silent calls.
    if args.warmup is None:
        args.warmup = 0 if args.stream else 3
    if args.n_iterations is None:
        args.n_iterations = 1 if args.stream else 5


def _add_prompts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", nargs="*", type=values.words, help="prompts to use in place of the eight built in")
    add(
        "--batch_size",
        type=values.positive_int,
        default=1,
        help="rows per call; prompts are repeated or dropped to fit (default: 1)",
    )
    add("--max_input_tokens", type=int, default=0, help="if positive, pad or cut prompts to this length")
    add("--use_chat_template", action="store_true", help="make each prompt a user's message of its own")
    add("--input_embeds", action="store_true", help="give the model the prompts' embeddings")
    add(
        "--simulate_dyn_prompt",
        nargs="*",
        type=values.positive_int,
        metavar="LENGTH",
        help="cycle through these prompt lengths, one per timed call",
    )


def _add_dataset(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("datasets").add_argument
    add("--dataset_name", type=values.non_empty, help="Hub id, or a text, JSON Lines, JSON or CSV file")
    add_file_arguments(add)
    add("--dataset_max_samples", type=int, default=-1, help="if positive, use at most this many prompts")
    add("--run_partial_dataset", action="store_true", help="stop after --n_iterations batches")


def _add_other_models(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("adapter and assistant").add_argument
    add("--peft_model", type=values.non_empty, help="PEFT adapter to apply to the model; merged if it can be")
    add("--assistant_model", type=values.non_empty, help="draft model for assisted decoding")


def _add_search(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling and search").add_argument
    add("--do_sample", action="store_true", help="draw each token, rather than take the most likely")
    add("--temperature", type=_option("temperature"), help="divides the logits (default: the model's)")
    add("--top_k", type=_option("top_k"), help="keep this many candidates (default: all)")
    add("--top_p", type=_option("top_p"), help="keep this much probability (default: the model's)")
    add("--min_p", type=_option("min_p"), help="drop tokens less likely than this share of the best")
    add("--seed", type=_option("seed"), default=27, help="set once, before the first call (default: 27)")
    add("--num_beams", type=values.positive_int, default=1, help="beam width (default: 1)")
    add("--num_return_sequences", type=values.positive_int, default=1, help="outputs per prompt (default: 1)")
    add("--penalty_alpha", type=values.fraction, help="contrastive search, with --top_k (transformers 4)")
    add("--force_words", nargs="+", type=values.words, help="words that beams must hold (transformers 4)")


def _add_token_controls(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("penalties and bans").add_argument
    add(
        "--repetition_penalty",
        type=_option("repetition_penalty"),
        help="above 1 discourages tokens already seen",
    )
    add(
        "--frequency_penalty",
        type=_option("frequency_penalty"),
        help="taken from a logit each time its token is produced",
    )
    add(
        "--presence_penalty",
        type=_option("presence_penalty"),
        help="taken from a logit once its token is produced",
    )
    add(
        "--no_repeat_ngram_size",
        type=_option("no_repeat_ngram_size"),
        help="never repeat a run of this many tokens",
    )
    add("--logit_bias", nargs="+", type=values.token_bias, metavar="ID=BIAS", help="added to these logits")
    add("--suppress_tokens", nargs="+", type=values.count, metavar="ID", help="token ids never to produce")
    add("--bad_words", nargs="+", type=values.words, help="words never to produce")


def _add_stopping(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stopping").add_argument
    add("--max_new_tokens", type=_option("max_tokens"), default=100, help="tokens per row (default: 100)")
    add("--min_new_tokens", type=_option("min_tokens"), help="hold EOS back for this many tokens")
    add("--stop_strings", nargs="+", type=values.words, help="end a row once its text holds one of these")
    add("--ignore_eos", action=PAIR, default=True, help="run on past EOS, as a benchmark does (default: on)")
    # In optimum-habana these abbreviate --no-ignore_eos, its only flag that starts that way.
    add("--no", "--no-", dest="ignore_eos", action="store_false", help=argparse.SUPPRESS)


def _add_speed(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("speed", "Each switch with a --no- form is on by default.").add_argument
    add("--use_hpu_graphs", action=PAIR, help="capture the decode step and replay it (off in eager mode)")
    add(
        "--lookup_tokens",
        type=_option("prompt_lookup_num_tokens"),
        metavar="K",
        help="verify K prompt-lookup drafts per step",
    )
    add("--use_mtp", action="store_true", help="draft with the checkpoint's own prediction head")
    add("--enable_latency_breakdown", action="store_true", help="time the sampler's stages; slows the run")
    add("--limit_hpu_graphs", action=PAIR, default=True, help="keep prefill out of the graphs")
    add("--sample_in_graph", action=PAIR, default=True, help="capture sampling and stopping too")
    add("--trim_logits", action=PAIR, default=True, help="run the LM head on one position per row")
    add("--use_kv_cache", action=PAIR, default=True, help="keep keys and values between steps")
    add("--reuse_cache", action=PAIR, default=True, help="only for optimum-habana's own loop")
    add("--bucket_internal", action=PAIR, default=True, help="attend only to the buckets filled so far")
    add(
        "--bucket_size",
        type=_option("bucket_size"),
        default=-1,
        help="bucket width; -1 (default) is geometric",
    )
    add("--clear_hpu_graphs_cache", action="store_true", help="free the graphs and the cache after each call")


def _add_eager_mode(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("eager mode and several cards").add_argument
    add("--torch_compile", action=PAIR, help="select eager mode and compile the step (on in eager mode)")
    add(
        "--regional_compile",
        action="store_true",
        help="compile one function for all layers of a kind, as --torch_compile always does",
    )
    add(
        "--parallel_strategy",
        choices=["tp", "ep", "none"],
        default="none",
        help="tp shards the model over torchrun's processes; ep is refused",
    )
    add("--verbose_workers", action="store_true", help="let every rank print, not only rank 0")


def _add_attention(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("attention").add_argument
    add("--attn_softmax_bf16", action="store_true", help="compute the attention softmax in bfloat16")
    add("--sdp_on_bf16", action="store_true", help="let PyTorch's math attention reduce in bfloat16")
    add("--use_flash_attention", action="store_true", help="use Gaudi's fused attention kernel")
    add("--use_flex_attention", action="store_true", help="only for optimum-habana's own loop")
    for name in ("--attn_batch_split", "--decode_attn_batch_split"):
        add(name, type=values.positive_int, default=1, help="only for optimum-habana's own loop")
    add("--flash_attention_recompute", action="store_true", help="that kernel's low-memory prefill")
    add("--flash_attention_causal_mask", action="store_true", help="that kernel's own causal mask")
    add(
        "--flash_attention_fast_softmax",
        nargs="?",
        type=values.boolean,
        const=True,
        default=False,
        metavar="true|false",
        help="that kernel's approximate softmax",
    )


def _add_measurement(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("measurement and output").add_argument
    add("--warmup", type=values.count, help="untimed calls (default: 3, or 0 with --stream)")
    add("--n_iterations", type=values.positive_int, help="timed calls (default: 5, or 1 with --stream)")
    add("--stream", action="store_true", help="print the last call's text as it is produced (one row only)")
    add("--show_graphs_count", action="store_true", help="report how many graphs the model holds")
    add("--output_dir", type=values.non_empty, help="write results.json into this folder")


def _add_profiling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("profiling").add_argument
    add("--profiling_steps", type=values.count, default=0, help="tokens to record in a torch.profiler trace")
    add("--profiling_warmup_steps", type=values.count, default=0, help="tokens to skip before recording")
    add("--profiling_record_shapes", action="store_true", help="put tensor shapes in the trace")
    add("--profile_whole_sequences", action="store_true", help="count calls as the steps, not tokens")


def _add_without_effect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("accepted, with nothing to change").add_argument
    add("--reduce_recompile", action="store_true", help="prompts are always padded on the host")
    for library, method in (("autogptq", "GPTQ"), ("autoawq", "AWQ")):
        add(
            f"--load_quantized_model_with_{library}",
            action="store_true",
            help=f"only checks that the checkpoint is {method}, which loads without it too",
        )
    add("--local_rank", type=int, default=0, help="the launcher's LOCAL_RANK variable decides")
    add("--force_static_compile", action="store_true", help="the step always compiles with static shapes")
    add("--cache_size_limit", type=values.count, help="each region and shape is a function of its own")
    add("--dynamo_specialize_float", action="store_true", help="Dynamo sees no Python float variable")
    add("--dynamo_allow_unspec_int_on_nn_module", action="store_true", help="Dynamo sees no model's modules")


def _add_unsupported(parser: argparse.ArgumentParser) -> None:
    parser.add_argument_group("refused", f"optimum-habana's flags for {', '.join(UNSUPPORTED)}.")
    for flags in UNSUPPORTED.values():
        for flag, parsing in flags.items():
            parser.add_argument(flag, *_ALIASES.get(flag, []), help=argparse.SUPPRESS, **parsing)
    # Other scripts read the variable QUANT_CONFIG from here. Any other value of it is refused.
    parser.set_defaults(quant_config="")
