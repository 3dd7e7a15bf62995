"""The batch of prompts and its token ids."""

import argparse
import itertools
import logging
from typing import Any

from optimum_gen_hpu.cli.errors import UsageError

logger = logging.getLogger(__name__)

BUILT_IN = (
    "The lighthouse keeper opened the door and",
    "A good loaf of bread needs",
    "Rivers bend because",
    "On the last train home, we",
    "The simplest way to sort a list is",
    "Long before there were maps, sailors",
    "My neighbour's garden is",
    "Every winter the village",
)


def choose_prompts(args: argparse.Namespace) -> list[str]:
    return list(itertools.islice(itertools.cycle(args.prompt or BUILT_IN), args.batch_size))


def check_prompts(args: argparse.Namespace, tokenizer: Any, prompts: list[str]) -> None:
    if args.use_chat_template and not tokenizer.chat_template:
        raise UsageError(f"--use_chat_template: {args.model_name_or_path} has no chat template")
    longest = max(map(len, _tokenize(args, tokenizer, prompts)["input_ids"]))
    if not 0 < args.max_input_tokens < longest:
        return
    if args.use_chat_template:
        # Cutting would remove the end of the template, which is the assistant's cue.
        raise UsageError(
            f"--max_input_tokens {args.max_input_tokens} is too small: "
            f"a prompt has {longest} tokens with the chat template"
        )
    logger.warning("Prompts of up to %d tokens are cut to their first %d", longest, args.max_input_tokens)


def encode(args: argparse.Namespace, tokenizer: Any, prompts: list[str]) -> dict[str, Any]:
    padding: dict[str, Any] = {"padding": True}
    if args.max_input_tokens > 0:
        padding = {"padding": "max_length", "max_length": args.max_input_tokens, "truncation": True}
    batch = _tokenize(args, tokenizer, prompts, return_tensors="pt", **padding)
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def _tokenize(args: argparse.Namespace, tokenizer: Any, prompts: list[str], **options: Any) -> Any:
    if args.use_chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    # A template brings its own special tokens.
    return tokenizer(prompts, add_special_tokens=not args.use_chat_template, **options)
