import itertools
import random

import pytest

from optimum_gen_hpu.cache.prefixes import PrefixIndex, as_key

pytestmark = pytest.mark.classes("transformers")


def common_length(first, second):
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def test_the_nearest_key_is_the_best_of_all():
    rng, index, held = random.Random(0), PrefixIndex(), []
    alphabet = [0, 1, 256, 257, 65536, 2**31 - 1]  # ids that share some of their bytes
    for _ in range(2000):
        tokens = rng.choices(alphabet, k=rng.randint(0, 5))
        best = max((common_length(other, tokens) for other in held), default=0)
        found, shared = index.nearest(as_key(tokens))
        assert shared == best and (found is None if not best else found[:best] == tokens[:best])
        index.add(as_key(tokens), tokens)
        held.append(tokens)
        if len(held) > 40:
            gone = held.pop(rng.randrange(len(held)))
            index.remove(as_key(gone), gone)
