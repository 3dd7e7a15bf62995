"""The model and the tokenizer that lm-eval's `hf` back end would load for the same arguments."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from optimum_gen_hpu import checks
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import check_engine_fits, load, naming
from optimum_gen_hpu.tools.run.adapter import with_adapter

from .model_args import ModelArgs

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def load_checkpoint(args: ModelArgs) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    tokenizer = _load_tokenizer(args)
    if not isinstance(args.pretrained, str):
        _check_config(args, args.pretrained.config)
        return args.pretrained, tokenizer
    flags = args.as_flags()

    def check(config: PretrainedConfig, _: PreTrainedTokenizerBase) -> None:
        check_engine_fits(flags, config)
        _check_config(args, config)

    adapt = functools.partial(with_adapter, flags) if args.peft else None
    loaded = load(flags, check, adapt=adapt, tokenizer=tokenizer, dtype=str(args.dtype))
    return loaded.model, tokenizer


def _load_tokenizer(args: ModelArgs) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    if not isinstance(args.tokenizer, str | None):
        return args.tokenizer
    name = args.tokenizer or getattr(args.pretrained, "name_or_path", args.pretrained)
    # Some tokenizers, GPT-2's among them, add a BOS token only if they are built to.
    bos = {} if args.add_bos_token is None else {"add_bos_token": args.add_bos_token}
    with naming(name):
        return AutoTokenizer.from_pretrained(
            name,
            revision=args.revision,
            token=args.token,
            trust_remote_code=args.trust_remote_code,
            use_fast=args.use_fast_tokenizer,
            **bos,
        )


def _check_config(args: ModelArgs, config: PretrainedConfig) -> None:
    from optimum_gen_hpu.models.families import static_limit

    limit = static_limit(config)
    if limit and (args.max_length or 0) > limit:
        raise UsageError(f"`max_length={args.max_length}` is more than the {limit} that the model allows.")
    checks.token_ids("prefix_token_id", args.prefix_token_id, config.get_text_config().vocab_size)
