"""Prompts as token ids. They are made once, here, so that every contender gets the same ones."""

import argparse
import random
from typing import Any

from optimum_gen_hpu.bench import passages
from optimum_gen_hpu.bench.spec import RANDOM_MODEL
from optimum_gen_hpu.loading import naming
from optimum_gen_hpu.text.backend import tokenize
from optimum_gen_hpu.text.chat import ChatEncoder

Load = dict[str, Any]


class Loads:
    def __init__(self, args: argparse.Namespace, model: str) -> None:
        self.args = args
        if model == RANDOM_MODEL:  # it has no tokenizer, and its trials draw their own ids
            return
        from transformers import AutoTokenizer

        with naming(model):
            self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._prose = tokenize(self._tokenizer, passages.PROSE)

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
        sizes = [(draw.randint(16, 96), 8 + round(88 * draw.random() ** 3)) for _ in range(requests)]
        prompts = [self.prompt(length, number) for number, (length, _) in enumerate(sizes)]
        return {"prompts": prompts, "lengths": [new for _, new in sizes]}

    def chat(self, text: str) -> Load:
        """It ends at EOS: past that a model tends to loop, which would flatter speculation."""
        if self._tokenizer.chat_template:
            prompt = list(ChatEncoder(self._tokenizer).encode([{"role": "user", "content": text}]))
        else:
            prompt = tokenize(self._tokenizer, text)
        return {"prompts": [prompt], "lengths": [128], "eos": True}
