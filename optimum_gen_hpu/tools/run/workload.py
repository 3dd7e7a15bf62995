"""Which calls a run makes, in warm-up and timed."""

import argparse
import itertools
from dataclasses import dataclass

from .dataset import read_dataset
from .inputs import choose_prompts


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
        return _of_lengths(args, choose_prompts(args))
    if args.dataset_name:
        prompts = read_dataset(args)
        size = args.batch_size
        timed = [PromptBatch(prompts[start : start + size]) for start in range(0, len(prompts), size)]
    else:
        timed = [PromptBatch(choose_prompts(args))] * args.n_iterations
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
