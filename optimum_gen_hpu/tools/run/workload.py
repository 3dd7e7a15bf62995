"""Which calls a run makes, with which prompts."""

from __future__ import annotations

import argparse
import itertools
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.text.prompts import BatchEncoder
from optimum_gen_hpu.tools.loading import LoadedModel

from .dataset import read_dataset

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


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


@dataclass(frozen=True)
class PromptBatch:
    prompts: list[str]
    heading: str | None = None  # printed before the call
    length: int | None = None  # tokens that each prompt is cut or stretched to


@dataclass(frozen=True)
class Workload:
    warmup: list[PromptBatch]
    timed: list[PromptBatch]

    def prompts(self) -> list[str]:
        return [prompt for batch in self.timed for prompt in batch.prompts]


def plan_workload(args: argparse.Namespace) -> Workload:
    if args.simulate_dyn_prompt:
        return _of_lengths(args, _choose_prompts(args))
    if args.dataset_name:
        prompts = read_dataset(args)
        size = args.batch_size
        timed = [PromptBatch(prompts[start : start + size]) for start in range(0, len(prompts), size)]
    else:
        timed = [PromptBatch(_choose_prompts(args))] * args.n_iterations
    warmup = [
        PromptBatch(batch.prompts, f"Warming up iteration {number}/{args.warmup}")
        for number, batch in enumerate(itertools.islice(itertools.cycle(timed), args.warmup), 1)
    ]
    return Workload(warmup, timed)


def _of_lengths(args: argparse.Namespace, prompts: list[str]) -> Workload:
    warmup = [
        PromptBatch(prompts, f"Warming up for shape {length} iteration {number}/{args.warmup}", length)
        for length in sorted(set(args.simulate_dyn_prompt))
        for number in range(1, args.warmup + 1)
    ]
    lengths = itertools.islice(itertools.cycle(args.simulate_dyn_prompt), args.n_iterations)
    return Workload(
        warmup, [PromptBatch(prompts, f"Generating for shape, {length}", length) for length in lengths]
    )


def _choose_prompts(args: argparse.Namespace) -> list[str]:
    return list(itertools.islice(itertools.cycle(args.prompt or BUILT_IN), args.batch_size))


def check_prompts(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, prompts: list[str]) -> None:
    if args.use_chat_template and not tokenizer.chat_template:
        raise UsageError(f"--use_chat_template: {args.model_name_or_path} has no chat template")
    longest = max(map(len, BatchEncoder(tokenizer, args.use_chat_template).rows(prompts)))
    if not 0 < args.max_input_tokens < longest:
        return
    if args.use_chat_template:
        # Cutting would remove the end of the template, which is the assistant's cue.
        raise UsageError(
            f"--max_input_tokens {args.max_input_tokens} is too small: "
            f"a prompt has {longest} tokens with the chat template"
        )
    logger.warning("Prompts of up to %d tokens are cut to their first %d", longest, args.max_input_tokens)


def check_room(args: argparse.Namespace, loaded: LoadedModel, prompts: list[str]) -> None:
    """`generate` would refuse a long prompt only on reaching it, and the batches before it would be lost."""
    from optimum_gen_hpu.models.families import position_limit

    config = loaded.model.config
    limit = position_limit(config)
    if limit is None:
        return
    room = limit - (0 if config.is_encoder_decoder else args.max_new_tokens)
    if 0 < args.max_input_tokens <= room:
        return
    for number, ids in enumerate(BatchEncoder(loaded.tokenizer, args.use_chat_template).rows(prompts), 1):
        if len(ids) > room:
            raise UsageError(
                f"--dataset_name: prompt {number} has {len(ids)} tokens, and the model's {limit} positions "
                f"leave room for {max(room, 0)}: lower --max_new_tokens or set --max_input_tokens"
            )


def resize(inputs: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    """Give each row exactly `length` real tokens, by cutting it or by repeating its last one."""
    import torch

    rows = [ids[mask.bool()] for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    ids = torch.stack([row[torch.arange(length).clamp(max=len(row) - 1)] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def embed(loaded: LoadedModel, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    with loaded.runtime.launch():
        embeds = loaded.model.get_input_embeddings()(loaded.runtime.upload(inputs["input_ids"]))
    if loaded.model.config.is_encoder_decoder:
        return {"inputs_embeds": embeds, "attention_mask": inputs["attention_mask"]}
    # The ids go along, so that the output holds the prompt and penalties see it.
    return {**inputs, "inputs_embeds": embeds}
