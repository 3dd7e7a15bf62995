"""Prints the table of docs/performance.md that compares whole experts on each rank with slices of all.

It needs transformers 5. The models are cut to 12 layers, which changes a ratio little.
"""

from unittest import mock

from optimum_gen_hpu.tools.estimate.cards import start_emulator
from optimum_gen_hpu.tools.estimate.loads import Lengths, Load

CASES = [
    ("Qwen3-30B-A3B", 2),
    ("Qwen3-30B-A3B", 8),
    ("Qwen3-235B-A22B", 8),
    ("DeepSeek-V3", 8),
    ("Mixtral-8x7B", 2),
    ("Mixtral-8x7B", 8),
    ("gpt-oss-120b", 2),
    ("gpt-oss-120b", 8),
]
ROWS = 1, 8, 128
LENGTHS = Lengths(2048, 256)


def rate(model: str, cards: int, rows: int, is_whole: bool) -> float:
    from shapes import config_of

    from optimum_gen_hpu.models.parallel import experts
    from optimum_gen_hpu.tools.estimate.report import price
    from optimum_gen_hpu.tools.estimate.setup import Setup, count_work

    setup = Setup(config_of(model, num_hidden_layers=12), cards=cards)
    with mock.patch.object(experts, "favours_whole_experts", return_value=is_whole):
        tokens_per_s = price(
            setup, count_work(setup, Load([LENGTHS] * rows, rows, sum(LENGTHS)))
        ).tokens_per_s
    assert tokens_per_s is not None
    return tokens_per_s


def main() -> None:
    start_emulator("lazy")
    print("| Model | Cards | " + " | ".join(f"Batch {rows}" for rows in ROWS) + " |")
    print("|---" * (2 + len(ROWS)) + "|")
    for model, cards in CASES:
        ratios = (rate(model, cards, rows, True) / rate(model, cards, rows, False) for rows in ROWS)
        print(f"| {model} | {cards} | " + " | ".join(f"{ratio:.2f}x" for ratio in ratios) + " |", flush=True)


if __name__ == "__main__":
    main()
