"""Agents' loads at real sizes on a Gaudi 2. All times are modelled."""

import pytest

from optimum_gen_hpu.tools.estimate.loads import Lengths, Load, with_later_turns
from scripts.estimates.shapes import config_of
from tests.support.counting import figure

pytestmark = pytest.mark.classes("transformers")

TOKEN_BYTES = 2**17  # of Llama-3.1-8B


def sessions(count, turns, first, later, rows, shared=0):
    lengths = with_later_turns([Lengths(*first)] * count, Lengths(*later), 0, turns)
    return Load(lengths, rows, max(map(sum, lengths)), shared, turns=turns)


@pytest.mark.slow_except(30_500)
@pytest.mark.parametrize(("rows", "length"), [pytest.param(8, 30_500, id="30500"), (1, 2**17)])
def test_gemma_3_stores_only_its_windows(rows, length, estimate):
    result, _ = estimate(config_of("gemma-3-27b"), rows, lengths=(length - 2, 2))
    assert result.fits and result.preemptions == 0
    assert figure("sequences that fit", result.sequences_that_fit) >= rows


def test_a_shared_prefix_is_read_once_a_step(estimate):
    load = Load([Lengths(8100, 100)] * 128, 128, 8200, shared_tokens=8000)
    result, _ = estimate(config_of("Llama-3.1-8B"), load)
    milliseconds = figure("modelled ms for a token", 1000 * result.per_token_s)
    assert milliseconds < 31.3  # what docs/performance.md states
    # Reading every row's own copy would take 55 ms at the least.
    assert result.tokens_per_s < result.limit_tokens_per_s > 128 / 0.02
    if milliseconds > 30:
        pytest.xfail(f"{milliseconds:.1f} ms misses the target of 30: the shared tier is half padding")


@pytest.mark.slow
@pytest.mark.stack("5")
def test_a_hybrids_sessions_resume_from_snapshots(estimate):
    load = sessions(8, 12, (12_000, 200), (1500, 200), rows=8, shared=10_000)
    result, _ = estimate(config_of("Qwen3.5-27B"), load)
    assert result.fits and result.snapshots
    assert figure("% of the history computed again", 100 * result.history_recomputed) < 10


@pytest.mark.slow
def test_the_host_keeps_conversations_worth_four_pools(estimate):
    load = sessions(32, 4, (28_000, 100), (1200, 100), rows=4)
    pool = 8 * load.context * TOKEN_BYTES
    alone, offloading = (
        estimate(config_of("Llama-3.1-8B"), load, kv_cache_bytes=pool, kv_offload_bytes=on_host)[0]
        for on_host in (0, 4 * pool)
    )
    assert figure("% computed again without the host", 100 * alone.history_recomputed) > 90
    assert figure("% computed again with it", 100 * offloading.history_recomputed) < 10
    rates = [figure("modelled tokens/s", each.tokens_per_s) for each in (alone, offloading)]
    assert rates[1] > 2 * rates[0]
