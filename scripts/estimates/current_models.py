"""Prints the table of current models in docs/performance.md. It needs transformers 5.

Each model is taken as it is published, on the fewest cards that hold 8 sequences of 32K at once.
"""

import argparse

from optimum_gen_hpu.tools.estimate.cards import CARDS, start_emulator
from optimum_gen_hpu.tools.estimate.loads import Lengths, Load

MODELS = {
    "gemma-4-31B": "bfloat16",
    "Qwen3.5-35B-A3B": "bfloat16",
    "Llama-3.3-70B": "bfloat16",
    "gpt-oss-120b": "MXFP4",
    "MiniMax-M2": "FP8",
    "Qwen3-235B-A22B": "bfloat16",
    "DeepSeek-V3.2": "FP8",
    "GLM-5-FP8": "FP8",
}
CONTEXT, REPLY, SESSIONS = 2**15, 2**10, 8
LOAD = Load([Lengths(CONTEXT - REPLY, REPLY)] * SESSIONS, SESSIONS, CONTEXT)
COUNTS = 1, 2, 4, 8, 16


def cells(model: str, card: str) -> list[str]:
    """The fewest cards, and the new tokens a second on those."""
    from shapes import config_of

    from optimum_gen_hpu.tools.estimate.report import price
    from optimum_gen_hpu.tools.estimate.setup import Setup, count_work

    least_weights = 0.0  # of all cards together
    for count in COUNTS:
        if least_weights > count * CARDS[card].memory:
            continue
        setup = Setup(config_of(model), card, count)
        sized = count_work(setup, LOAD, only_sizes=True)
        least_weights = least_weights or sized.memory.weights
        if sized.shortage is None:
            return [str(count), f"{price(setup, count_work(setup, LOAD)).tokens_per_s:,.0f}"]
    return [f"Over {COUNTS[-1]}", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="only these rows")
    args = parser.parse_args()
    start_emulator("lazy")
    titles = [title for spec in CARDS.values() for title in (f"{spec.title} cards", "Tokens/s, modelled")]
    print("| " + " | ".join(["Model", "Weights", *titles]) + " |")
    print("|---" * (2 + len(titles)) + "|")
    for model in args.models:
        row = [model, MODELS[model], *(cell for card in CARDS for cell in cells(model, card))]
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
