"""`python -m tests.sweep [FAMILY ...]` rewrites this stack's table in docs/sweep.md."""

import sys
import textwrap

from tests.support.oracle import Stock


def main(families):
    # Not at the top: the oracle's process imports this module too, and must not import the package.
    from tests.support import sweep

    results, wrong = {}, []
    with Stock() as stock:
        for family in families or sweep.FAMILIES:
            try:
                results[family] = sweep.examine(family, stock)
                print(f"{family}: {results[family]}", flush=True)
            except Exception as error:
                wrong.append(family)
                print(f"{family}: WRONG {textwrap.shorten(repr(error), 300)}", flush=True)
    if wrong:
        sys.exit(f"Admitted and wrong: {', '.join(wrong)}")
    sweep.write_table(dict(sorted((sweep.read_table() | results).items())) if families else results)


if __name__ == "__main__":
    main(sys.argv[1:])
