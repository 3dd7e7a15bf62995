"""Prompts as token ids. They are made once, here, so that every contender gets the same ones."""

import argparse
import random
from statistics import NormalDist

from optimum_gen_hpu.text.tokens import tokenize
from optimum_gen_hpu.tools.loading import ModelSettings, load_tokenizer

from .spec import Load

_SUMMARY_TASK = "Summarize this text:"

# The text of every prompt. A model wrote it for this benchmark.
PROSE = " ".join(
    [
        "The ferry leaves the north pier at seven every morning, and it carries the post, the bread and "
        "about forty passengers to the island. The crossing takes fifty minutes when the sea is calm. In "
        "winter the captain often waits for the fog to lift, so the school on the island starts an hour "
        "later. Most visitors walk straight to the lighthouse, which was built from granite that the "
        "islanders cut themselves. The last boat returns at six, and anyone who misses it must sleep at "
        "the inn.",
        "A river changes its course slowly. Water on the outside of a bend moves faster and wears the bank "
        "away, while sand settles on the inside. After some centuries the loop is so wide that a flood cuts "
        "across its neck and leaves a curved lake behind.",
        "To make the soup, soften two onions in butter, then add carrots, barley and enough stock to cover "
        "them. Keep the heat low and stir now and then. Salt goes in last, because the liquid reduces.",
        "The committee met on Tuesday to discuss the library roof. Three builders had sent estimates, and "
        "the cheapest could not begin before autumn. Members agreed to move the maps to the ground floor "
        "and to ask the county for a grant.",
        "When a program asks for a file, the operating system first looks in memory. Only if the pages are "
        "absent does it go to the disk, which is why a second run is usually quicker than the first.",
        "Marta had repaired clocks for thirty years before anyone brought her one that ran backwards. She "
        "opened the case, counted the wheels twice, and put the kettle on. Its owner would not say where "
        "it had come from.",
    ]
)


class Loads:
    def __init__(self, args: argparse.Namespace, model: str) -> None:
        self.args = args
        self._tokenizer = load_tokenizer(ModelSettings(model))
        self._prose = tokenize(self._tokenizer, PROSE)

    def prompt(self, length: int, number: int = 0) -> list[int]:
        """Prose from a place that depends on `number`, going round as often as needed."""
        prose = self._prose
        ids = [prose[(number * 37 + i) % len(prose)] for i in range(length)]
        if number * 37 >= len(prose):
            # A start may come up again, and a shared prefix would spare the engine its prefill.
            ids[0] = prose[number * 37 // len(prose) % len(prose)]
        return ids

    def batch(self, rows: int, prompt_tokens: int = 0, new_tokens: int = 0) -> Load:
        prompts = [self.prompt(prompt_tokens or self.args.prompt_tokens, row) for row in range(rows)]
        return {"prompts": prompts, "lengths": [new_tokens or self.args.new_tokens] * rows}

    def mixed(self, requests: int) -> Load:
        """Prompts of 16 to 96 tokens. Outputs have 8 to 96, and half of them at most 19."""
        draw = random.Random(0)
        sizes = [(draw.randint(16, 96), _output_length(draw)) for _ in range(requests)]
        prompts = [self.prompt(length, number) for number, (length, _) in enumerate(sizes)]
        return {"prompts": prompts, "lengths": [new for _, new in sizes]}

    def ragged(self, requests: int, shortest: int, longest: int) -> Load:
        """Prompt lengths at even quantiles of a log-normal curve, shuffled. Outputs are as in `mixed`."""
        draw = random.Random(0)
        scores = [NormalDist().inv_cdf((index + 0.5) / requests) for index in range(requests)]
        shares = [(score - scores[0]) / (scores[-1] - scores[0]) for score in scores]
        sizes = [round(shortest * (longest / shortest) ** share) for share in shares]
        draw.shuffle(sizes)
        prompts = [self.prompt(size, number) for number, size in enumerate(sizes)]
        return {"prompts": prompts, "lengths": [_output_length(draw) for _ in sizes]}

    def conversations(self, count: int, turns: int) -> Load:
        """One system prompt of 30 tokens opens them all. Messages have 12 to 36, and replies 8 to 16."""
        draw = random.Random(0)
        system = self.prompt(30, count * turns)
        listed = []
        for turn in range(turns):
            opening = [] if turn else system
            numbers = range(turn * count, (turn + 1) * count)
            messages = [opening + self.prompt(draw.randint(12, 36), number) for number in numbers]
            listed.append({"messages": messages, "lengths": [draw.randint(8, 16) for _ in numbers]})
        return {"turns": listed}

    def summary(self) -> Load:
        """A task for an encoder-decoder model, whose input ends with EOS."""
        size = self.args.prompt_tokens
        text = tokenize(self._tokenizer, _SUMMARY_TASK) + self.prompt(size)
        return {"prompt": [*text[: size - 1], self._tokenizer.eos_token_id], "length": self.args.new_tokens}


def _output_length(draw: random.Random) -> int:
    return 8 + round(88 * draw.random() ** 3)
