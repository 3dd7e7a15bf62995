"""An engine's memory by use, and how many of a load's sequences it can run at once."""

import bisect
import statistics

from optimum_gen_hpu.cache.blocks import blocks_for
from optimum_gen_hpu.engine.memory import USABLE_SHARE, fit_pool, pass_bytes
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.execution.runner import ModelRunner, state_bytes

from .run import Run

_MOST_SEQUENCES = 2**20


def note_capacity(runner: ModelRunner, wanted: EngineSizes, run: Run) -> None:
    """A larger batch needs more for its passes too, so each size is tried as an engine of its own."""
    load = run.load
    backend = runner.backend
    free = run.memory.total - run.memory.weights
    block_size = wanted.block_size
    shared = 0 if backend.state_shapes else load.shared_tokens // block_size
    # The last new token is never fed, so it takes no room.
    own = statistics.mean(blocks_for(sum(each) - 1, block_size) - shared for each in load.lengths)

    def sized(slots: int) -> EngineSizes:
        sizes = EngineSizes.wanted(slots, wanted.max_length, block_size, wanted.chunk_size)
        return fit_pool(backend, sizes.for_model(backend, Notices()), None, free)

    def is_too_many(slots: int) -> bool:
        try:
            sizes = sized(slots)
        except MemoryError:
            return True
        if not backend.cache_shapes:
            return pass_bytes(backend, sizes) > USABLE_SHARE * free
        return sizes.blocks < shared + own * slots

    run.backend = backend
    run.memory.kv_cache = runner.bytes
    run.memory.passes = pass_bytes(backend, sized(wanted.slots)) - state_bytes(backend, wanted.slots)
    run.cache_tokens = runner.size.tokens if backend.cache_shapes else None
    run.sequences = bisect.bisect_left(range(1, _MOST_SEQUENCES), True, key=is_too_many)
    at_once = min(load.batch_size, len(load.lengths))
    if run.sequences < at_once:
        run.shortage = f"the largest batch that does is {run.sequences:,}, so some of the {at_once:,} wait"
