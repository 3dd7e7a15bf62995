"""`python -m tests.sweep [--seq2seq] [FAMILY ...]` rewrites this stack's tables in docs/sweep.md."""

import argparse
import sys
import textwrap

from tests.support.oracle import Stock


def main(families, seq2seq):
    # Not at the top: the oracle's process imports this module too, and must not import the package.
    from tests.support import seq2seq_sweep, sweep

    kind, table = (seq2seq_sweep, seq2seq_sweep.TABLE) if seq2seq else (sweep, sweep.STACK)
    results, wrong = {}, []
    with Stock() as stock:
        for family in families or kind.FAMILIES:
            try:
                results[family] = kind.examine(family, stock)
                print(f"{family}: {results[family]}", flush=True)
            except Exception as error:
                wrong.append(family)
                print(f"{family}: WRONG {textwrap.shorten(repr(error), 300)}", flush=True)
    if wrong:
        sys.exit(f"Admitted and wrong: {', '.join(wrong)}")
    sweep.write_table(
        dict(sorted((sweep.read_table(table) | results).items())) if families else results, table
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--seq2seq", action="store_true", help="only encoder-decoder models")
    given = parser.parse_args()
    main(given.families, given.seq2seq)
    if not given.families and not given.seq2seq:
        main([], seq2seq=True)
