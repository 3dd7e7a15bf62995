"""On a tiny model's text, the backoff would soon turn drafts off, and leave them untested."""

import random
from unittest import mock

from optimum_gen_hpu.execution.drafts.backoff import Backoff


def restless_drafts():
    """Within it, drafts come and go at random."""
    rng = random.Random(0)
    return mock.patch.object(Backoff, "next_count", lambda self, rows: rng.choice([0, *self._counts * 2]))
