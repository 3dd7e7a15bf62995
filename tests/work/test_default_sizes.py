"""The context and the rows that a command picks for an 8B model, from shapes alone."""

import pytest

from optimum_gen_hpu.engine.defaults import Sizing
from optimum_gen_hpu.engine.memory import fit_pool, left_over
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.models.backends.select import make_backend
from tests.support.real_sizes import llama_8b

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

CONTEXT = 2**17
BOTH = Sizing(picks_rows=True, picks_context=True)


@pytest.fixture
def choose(meta):
    backend = make_backend(llama_8b(32))

    def choose(sizing, gigabytes, rows=256, context=CONTEXT):
        free = gigabytes * 10**9
        wanted = EngineSizes.wanted(rows, context, 128, 2048)

        def fit(rows, context):
            sizes = wanted.resized(rows, context).for_model(backend, Notices())
            return fit_pool(backend, sizes, None, free, row_tokens=sizing.row_tokens)

        return sizing.choose(wanted, fit, lambda sizes: left_over(backend, sizes, free, None) >= 0)

    choose.backend = backend
    return choose


def test_rows_take_little_from_the_cache_and_nothing_from_the_context(choose):
    few, picked = choose(Sizing(), 40, rows=8), choose(BOTH, 40)
    assert picked.max_length == CONTEXT and 8 < picked.slots <= picked.blocks * 128 / 2048
    assert picked.blocks >= 0.9 * few.blocks


def test_a_context_whose_passes_alone_would_not_fit_is_cut(choose):
    with pytest.raises(MemoryError):
        choose(Sizing(), 12, rows=8, context=2**24)
    assert 2**14 < choose(Sizing(picks_context=True), 12, rows=8, context=2**24).max_length < CONTEXT


def test_ranks_share_a_cache_only_for_sizes_that_were_given_or_for_one_whole_context(choose, monkeypatch):
    monkeypatch.setattr(type(choose.backend), "sharing_ranks", 8)
    assert choose(Sizing(), 30, rows=8).ranks == 8
    assert choose(BOTH, 30).ranks == choose(Sizing(picks_context=True), 30, rows=8).ranks == 1
    short = choose(BOTH, 15, rows=8)
    assert (short.ranks, short.max_length) == (8, CONTEXT)
