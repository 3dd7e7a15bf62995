"""Where chunks are cut, for the scheduler, a static batch and a draft model alike."""

import dataclasses

import pytest

from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.execution.prefill_shapes import PrefillShapes

SHAPES = PrefillShapes(Buckets(), widest=1024, pass_tokens=1024)


@pytest.mark.parametrize(
    ("positions", "options", "end"),
    [
        ((100, 700), {}, 700),
        ((100, 5000), {}, 1124),
        ((100, 700), {"room": 700}, 100 + 512),  # 600 tokens are padded to 768
        ((100, 700), {"room": 200}, 100),  # too few to be worth a pass
        ((0, 5000), {"groups": [(900, 1100)]}, 900),
        ((0, 5000), {"groups": [(800, 950), (900, 1100)]}, 800),
        ((0, 5000), {"groups": [(0, 1500)]}, 1500),
        ((0, 5000), {"groups": [(0, 600)], "room": 512}, 0),  # it waits for a step with more room
    ],
)
def test_chunk_end(positions, options, end):
    assert SHAPES.chunk_end(*positions, **options) == end


def test_a_draft_model_takes_whole_chunks_only():
    shapes = dataclasses.replace(SHAPES, fills_room=False)
    assert [shapes.chunk_end(0, 5000, room=room) for room in (1000, 1024)] == [0, 1024]
