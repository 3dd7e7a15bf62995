"""The log-probabilities of a prompt's own tokens, a tile of positions at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from optimum_gen_hpu.models.patches.head import HeadTap
from optimum_gen_hpu.runtime.device import Readback, Runtime
from optimum_gen_hpu.sampling.draw import top_logprobs

from .buckets import round_up
from .plans import Chunk

# Logits exist for so many positions at once. Computing them takes about as long as reading the head does.
SCORED_AT_ONCE = 128


def score_chunks(runtime: Runtime, tap: HeadTap, chunks: Sequence[Chunk]) -> Iterator[Readback]:
    """For each tile, what `top_logprobs` gives. The chunks' targets follow one another in the tiles."""
    if tap.states is None:
        raise ValueError("`prompt_logprobs` is not supported for this model, which never calls its LM head.")
    width = tap.states.shape[1]
    places = [
        row * width + chunk.first_scored - chunk.start + offset
        for row, chunk in enumerate(chunks)
        for offset in range(len(chunk.targets))
    ]
    packed = np.zeros((round_up(len(places) or 1, SCORED_AT_ONCE), 2), np.int64)
    packed[: len(places), 0] = places
    packed[: len(places), 1] = [token for chunk in chunks for token in chunk.targets]
    for tile in packed.reshape(-1, SCORED_AT_ONCE, 2):
        runtime.flush()
        index, targets = (runtime.start_upload(column.copy()) for column in tile.T)
        logits = tap.run(tap.states.flatten(0, 1).index_select(0, index)[None])
        yield runtime.start_read(top_logprobs(logits[0].float(), targets))
