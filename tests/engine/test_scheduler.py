"""The scheduler's policy, with no tensors."""

import dataclasses
import itertools
import math
import random
import subprocess
import sys
import tracemalloc

import pytest

from optimum_gen_hpu.cache.copies import Offload, Reload
from optimum_gen_hpu.cache.groups import CacheGroup, Reach
from optimum_gen_hpu.execution.plans import Shape
from optimum_gen_hpu.execution.step_shapes import _cost, _step_cost
from tests.support.simulation import POISON, Simulation, alone, make_sizes

pytestmark = pytest.mark.classes("transformers")


LAYERS = {
    "full": {},
    "windows": {"groups": (CacheGroup(), CacheGroup(Reach(9), 2), CacheGroup(Reach(24, chunked=True)))},
    "only a window": {"groups": (CacheGroup(Reach(30)),), "window": 30},
    "recurrent": {"state_bytes": 3, "snapshots": 5},
    "all": {"groups": (CacheGroup(), CacheGroup(Reach(20), 3)), "state_bytes": 3, "snapshots": 2},
}


@pytest.mark.slow_except(*range(40), *range(400, 410))
@pytest.mark.parametrize("seed", range(600))
def test_random_traffic_keeps_every_row_on_its_own_tokens_and_loses_no_block(seed):
    rng = random.Random(seed)
    sizes = make_sizes(
        slots=rng.choice([1, 3, 8, 20]),
        chunk_size=rng.choice([20, 64, 256]),
        block_size=rng.choice([1, 3, 8, 32, 200]),
        page_bytes=1,
        short_row=rng.choice([0, 4096]),
        has_head=seed >= 400,
        **list(LAYERS.values())[seed % len(LAYERS)],
    )
    fewest = sizes.pages_for(200)
    blocks = rng.choice([fewest, fewest + 2, 2 * fewest, sizes.slots * fewest])
    sizes = dataclasses.replace(sizes, blocks=blocks, host_bytes=rng.choice([0, 5, fewest, 9 * fewest]))
    simulation, sequences, aborted = Simulation(sizes), [], set()
    for _ in range(150):
        if rng.random() < 0.4:
            earlier = rng.choice([[], *(sequence.tokens for sequence in sequences)])[
                : rng.choice([0, 20, 64, 100, 140])
            ]
            prompt = [token % POISON for token in earlier] + rng.choices(range(7), k=rng.randint(0, 20)) or [
                1
            ]
            if rng.random() < 0.05:
                prompt[rng.randrange(len(prompt))] = POISON
            group = rng.choice([None, None, 1, object()]) if seed % 3 else None
            priority = rng.randint(-1, 1) if seed % 4 == 1 else 0
            sequences += [
                simulation.add(prompt, rng.randint(1, 40), group, priority)
                for _ in range(rng.choice([1, 1, 3]))
            ]
        if sequences and rng.random() < 0.1 and not (sequence := rng.choice(sequences[-5:])).ended:
            simulation.scheduler.end(sequence)
            aborted.add(sequence)
        simulation.tick()
    simulation.run()
    for sequence in sequences:
        count = (
            sequence.generated
            if sequence in aborted
            else 0
            if POISON in sequence.prompt
            else sequence.max_tokens
        )
        assert sequence.ended and sequence.tokens[len(sequence.prompt) :] == alone(sequence.prompt, count)


def ticks_until(simulation, condition):
    start = simulation.ticks
    while not condition():
        assert simulation.ticks - start < 1000
        simulation.tick()
    return simulation.ticks - start


@pytest.mark.parametrize("same_prompt", [True, False])
@pytest.mark.parametrize("blocks", [None, 40], ids=["full slots", "a full pool"])
def test_a_group_of_256_long_sequences_does_not_hold_up_another(same_prompt, blocks):
    simulation = Simulation(make_sizes(slots=8, blocks=blocks))
    many = [simulation.add([1] * 20 + [0 if same_prompt else n + 100], 170, "many") for n in range(256)]
    for _ in range(40):
        simulation.tick()
    other = simulation.add([2] * 40, 30, "other")
    assert ticks_until(simulation, lambda: other.generated) <= 4
    assert ticks_until(simulation, lambda: other.ended) <= 30 and not other.preemptions
    for sequence in many[9:]:
        simulation.scheduler.end(sequence)
    simulation.run()
    assert any(sequence.preemptions for sequence in many)
    for sequence in (other, *many[:9]):
        assert sequence.tokens[len(sequence.prompt) :] == alone(sequence.prompt, sequence.max_tokens)


@pytest.mark.parametrize("sizes", [{"slots": 2}, {"blocks": 40}], ids=["full slots", "a full pool"])
def test_an_urgent_sequence_takes_the_room_of_the_least_urgent(sizes):
    simulation = Simulation(make_sizes(**sizes))
    least, middle = (simulation.add([number] * 120, 30, number, priority=number) for number in (2, 1))
    ticks_until(simulation, lambda: least.generated and middle.generated)
    late = simulation.add([3] * 120, 5, "late", priority=2)
    urgent = simulation.add([4] * 120, 5, "urgent", priority=-1)
    assert ticks_until(simulation, lambda: urgent.ended) <= 12
    assert (least.preemptions, middle.preemptions, urgent.preemptions, late.generated) == (1, 0, 0, 0)
    simulation.run()
    for sequence in (least, middle, late, urgent):
        assert sequence.tokens[len(sequence.prompt) :] == alone(sequence.prompt, sequence.max_tokens)


def test_when_the_pool_runs_dry_the_less_urgent_gives_way_though_it_is_older():
    simulation = Simulation(make_sizes(blocks=30))
    older = simulation.add([1] * 20, 170, "older", priority=1)
    simulation.tick()
    newer = simulation.add([2] * 20, 170, "newer")
    simulation.run()
    assert older.preemptions > newer.preemptions == 0


def test_groups_take_turns_within_a_priority():
    simulation = Simulation(make_sizes(slots=1))
    asked = [("a", 1), ("a", 1), ("b", 1), ("b", 0), ("b", 0), ("c", 0)]
    sequences = [simulation.add([number] * 9, 3, *each) for number, each in enumerate(asked)]
    simulation.run()
    assert sorted(range(6), key=lambda number: sequences[number].started) == [3, 5, 4, 0, 2, 1]


def test_groups_settle_on_equal_shares_and_then_preempt_no_more():
    simulation = Simulation(make_sizes(slots=10))
    for group in range(3):
        for _ in range(50):
            simulation.add([group], 150, group)
        for _ in range(4):
            simulation.tick()
    for _ in range(2):
        groups = [sequence.group for sequence in simulation.scheduler.running.values()]
        assert sorted(map(groups.count, range(3))) == [3, 3, 4]
        assert simulation.scheduler.preemptions == 5 + 3
        for _ in range(50):
            simulation.tick()


@pytest.mark.parametrize("sizes", [{"slots": 1}, {"blocks": 25}], ids=["one slot", "blocks for one"])
def test_with_room_for_one_sequence_groups_alternate(sizes):
    simulation = Simulation(make_sizes(**sizes))
    sequences = [simulation.add([group, number] * 60, 5, group) for group in range(2) for number in range(3)]
    order = []
    while len(order) < len(sequences):
        simulation.tick()
        order += [
            number for number, sequence in enumerate(sequences) if sequence.ended and number not in order
        ]
    assert order == [0, 3, 1, 4, 2, 5] and not simulation.scheduler.preemptions


def test_a_flood_of_single_sequences_does_not_starve_a_group():
    simulation = Simulation(make_sizes(slots=2))
    sequences = [simulation.add([1], 3, "several") for _ in range(5)]
    for tick in range(60):
        while len(simulation.scheduler.waiting) < 8:
            simulation.add([2, tick], 3, object())
        simulation.tick()
    assert all(sequence.ended for sequence in sequences)


def test_a_groups_long_prompts_leave_steps_to_anothers():
    simulation = Simulation(make_sizes(slots=4, max_length=2000), checked=False)
    for number in range(256):
        simulation.add([number] * 640, 1, "many")  # ten steps each
    simulation.tick()
    short = simulation.add([300] * 10, 1, "short")
    assert ticks_until(simulation, lambda: short.ended) <= 5
    # The longest prompt waits for those that were admitted before it, and for no later ones' ends.
    long = simulation.add([301] * 704, 1, "long")
    assert ticks_until(simulation, lambda: long.ended) <= 2 * (3 * 10 + 11)


def test_one_group_runs_in_order_of_arrival_and_never_gives_way_to_itself():
    simulation = Simulation(make_sizes())
    sequences = [simulation.add([number], 5 + number % 7) for number in range(30)]
    while not all(sequence.ended for sequence in sequences):
        simulation.tick()
        started = [bool(sequence.prefilled) for sequence in sequences]
        assert started == sorted(started, reverse=True)
    assert not simulation.scheduler.preemptions


def test_waiting_sequences_hold_no_copy_of_their_prompt():
    simulation = Simulation(make_sizes(slots=1, max_length=20_000), checked=False)
    prompt = [1] * 10_000
    tracemalloc.start()
    try:
        for _ in range(128):
            simulation.add(prompt)
        simulation.tick()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 8 * sys.getsizeof(prompt)


def test_a_long_prompt_does_not_stall_a_running_row():
    simulation = Simulation(make_sizes(chunk_size=32))
    running = simulation.add([1], max_tokens=50)
    simulation.tick()
    long = simulation.add([2] * 150)
    for ticks in range(1, 6):
        simulation.tick()
        assert (running.generated, long.prefilled) == (ticks, min(32 * ticks, 150))


def test_a_flood_of_short_prompts_leaves_a_long_one_every_other_step():
    simulation = Simulation(make_sizes(slots=16, max_length=2000))
    long = simulation.add([9] * 640)
    for tick in range(20):
        for token in range(3):
            simulation.add([token, tick], max_tokens=1)
        simulation.tick()
    assert long.prefilled == 640


def test_prompts_share_a_pass_unless_padding_costs_more():
    simulation = Simulation(make_sizes(slots=8, max_length=1000, chunk_size=2048))
    for token, length in enumerate([5, 30, 700, 4, 60]):
        simulation.add([token] * length)
    simulation.run()
    assert [prefill.shape for prefill in simulation.prefills] == [Shape(4, 64), Shape(1, 768)]


def test_a_shared_prefix_is_computed_and_stored_once_even_when_all_arrive_together():
    simulation = Simulation(make_sizes(slots=6, blocks=7 + 6 * 2))
    sequences = [simulation.add([9] * 60 + [ending], max_tokens=9) for ending in range(6)]
    simulation.run()
    assert [sequence.cached for sequence in sequences] == [0] + [60] * 5 and simulation.computed == 66
    assert (simulation.most_running, simulation.scheduler.preemptions) == (6, 0)


def test_waiting_for_a_prefix_holds_up_neither_later_prompts_nor_itself():
    simulation = Simulation(make_sizes(slots=8, max_length=2000))
    simulation.add([1] * 1500)
    simulation.add([2] * 1500)
    simulation.add([2] * 1500)
    sharing, other = simulation.add([2] * 30 + [3]), simulation.add([4])
    for _ in range(8):
        simulation.tick()
    assert other.ended and sharing.generated and sharing.cached == 30


def test_the_newest_is_preempted_and_resumes_from_what_is_still_cached():
    simulation = Simulation(make_sizes(blocks=12))
    old, new = simulation.add([1] * 30, max_tokens=25), simulation.add([2] * 30, max_tokens=25)
    simulation.run()
    assert (old.preemptions, new.preemptions, new.cached) == (0, 1, 0)
    assert 0 < simulation.computed - 60 <= 9  # the block that it gave up, and its newest token


def test_prefixes_are_evicted_least_recently_used_first():
    simulation = Simulation(make_sizes(slots=1, blocks=9))

    def reused(token):
        sequence = simulation.add([token] * 24, max_tokens=1)
        simulation.run()
        return sequence.cached

    assert [reused(token) for token in (1, 2, 1, 3, 4, 1, 2)] == [0, 0, 23, 0, 0, 23, 0]


def test_rows_take_turns_where_they_share_more_than_a_step_has_room_for():
    simulation = Simulation(make_sizes(slots=16, blocks=40, query_heads=2**18))
    sequences = [simulation.add([9] * 160 + [ending], max_tokens=7) for ending in range(16)]
    simulation.run()
    assert all(sequence.tokens[161:] == alone(sequence.prompt, 7) for sequence in sequences)
    assert simulation.most_running == 16 and max(step.shape.rows for step in simulation.steps) == 4


def test_a_slot_waits_for_its_last_result():
    simulation = Simulation(make_sizes(slots=1))
    first, second = simulation.add([1], max_tokens=9), simulation.add([2])
    simulation.tick()
    simulation.tick()  # this one leaves a step in flight
    simulation.scheduler.end(first)
    simulation.scheduler.retire()
    assert simulation.scheduler.next_prefills() == []
    simulation.tick()
    simulation.tick()
    assert second.generated


def test_the_scheduler_needs_no_torch():
    code = "import sys, optimum_gen_hpu.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_shrinking_batch_is_moved_to_the_front_of_the_pool_once():
    simulation = Simulation(make_sizes(slots=16, chunk_size=4096))
    sequences = [simulation.add([token] * 100, 60 if token >= 14 else 3) for token in range(16)]
    simulation.run()
    assert all(sequence.tokens[100:] == alone(sequence.prompt, sequence.max_tokens) for sequence in sequences)
    assert all(step.shape.in_place for step in simulation.steps)
    assert [simulation.steps[at].shape.blocks for at in (0, -1)] == [256, 2 * 25]
    assert 0 < simulation.moves <= 2 * 2 * 20  # each block of the two long rows swaps with one other


@pytest.mark.parametrize(("groups", "size"), [(1, 64), (16, 4), (4, 16)])
def test_a_steps_attention_follows_the_different_blocks_however_rows_share_them(groups, size):
    simulation = Simulation(make_sizes(64, 4096, 2048, 8, blocks=6000), checked=False)
    for group, ending in itertools.product(range(groups), range(size)):
        simulation.add([0] * 64 + [group + 1] * 1600 + [ending], 40)
    simulation.run()
    steps = [step for step in simulation.steps if len(step.rows) == 64]
    different = 8 + groups * 200 + 64 * 5
    assert steps and not simulation.scheduler.preemptions
    # With its readers, a step costs less than a copy of each row's 213 blocks would, even if read in place.
    assert all(step.shape.blocks <= 4 * different and _cost(step.shape) < 0.7 * 64 * 213 for step in steps)


@pytest.mark.parametrize(("rows", "groups", "tokens"), [(16, 4, 100_000), (64, 4, 50_000), (256, 8, 30_000)])
def test_a_few_long_prefixes_fit_one_step(rows, groups, tokens):
    shapes = make_sizes(rows, 2**17, 2048, 128, blocks=4000, query_heads=32).step_shapes
    shared = [rows // groups] * (groups * tokens // 128)
    assert shapes.shape(rows, 1, len(shared) + 2 * rows, shared).rows == rows


@pytest.mark.parametrize("slots", [16, 100, 256])
def test_the_limit_on_shapes_slows_no_step_by_much(slots, monkeypatch):
    def shapes_for(loads):
        shapes = make_sizes(slots, 2**17, 2048, 128, blocks=4000, query_heads=32).step_shapes
        return [shapes.shape(rows, 1, *blocks) for rows, *blocks in loads], set(shapes.all_shapes(1))

    rng, loads = random.Random(slots), []
    while len(loads) < 300:
        rows, groups = round(slots ** rng.random()), rng.choice([0, 0, 1, 1, 2, 8])
        own, shared = (round(500 ** rng.random()) for _ in range(2))
        if rows >= 2 * groups and (blocks := rows * own + groups * shared) <= 4000:
            loads.append((rows, blocks, [rows // groups for _ in range(groups * shared)]))
    chosen, kept = shapes_for(loads)
    monkeypatch.setattr("optimum_gen_hpu.execution.step_shapes._MOST_SHAPES", 1000)
    monkeypatch.setattr("optimum_gen_hpu.execution.step_shapes._WORTH_A_FINER_BUCKET", math.inf)
    best, wanted = shapes_for(loads)
    assert set(chosen) <= kept < wanted and len(kept) == max(112, sum(not shape.tiers for shape in wanted))
    slowdowns = [_step_cost(each) / _step_cost(other) for each, other in zip(chosen, best, strict=True)]
    assert max(slowdowns) < 2 and sum(slowdowns) < 1.15 * len(loads)
    assert all(
        min(rows, other.rows) <= each.rows < 4 * rows
        for (rows, *_), each, other in zip(loads, chosen, best, strict=True)
    )


@pytest.mark.parametrize(("slots", "context"), [(8, 2**16), (32, 6000)])
def test_room_under_the_limit_goes_to_finer_buckets_of_blocks(slots, context):
    shapes = make_sizes(slots, context, 2048, 128, blocks=slots * context // 128, query_heads=32).step_shapes
    for blocks in range(slots, shapes.pages, 7):
        assert _step_cost(shapes.shape(slots, 1, blocks, [])) <= 1.15 * _step_cost(
            Shape(slots, blocks=blocks)
        )
    assert len(list(shapes.all_shapes(1))) <= 112


def converse(
    simulation, sessions, turns, start=(), message=40, reply=12, rewrite=lambda sequence: sequence.tokens
):
    """All sessions take each turn together. Returns the share of their history that was computed again."""
    rng = random.Random(0)
    chats, history, again = [list(start)] * sessions, 0, 0
    for turn in range(turns):
        sequences = [simulation.add(chat + rng.choices(range(7, 90), k=message), reply) for chat in chats]
        simulation.run()
        assert all(
            sequence.tokens[len(sequence.prompt) :] == alone(sequence.prompt, reply) for sequence in sequences
        )
        history += sum(map(len, chats)) if turn else 0
        again += sum(
            max(len(chat) - each.cached, 0) for chat, each in zip(chats, sequences, strict=True) if turn
        )
        chats = [list(rewrite(sequence)) for sequence in sequences]
    return again / history


def without_reasoning(sequence):
    """As templates do that drop the opening of a reply, and the thoughts in it."""
    return [*sequence.prompt[:-3], 8, *sequence.tokens[-4:]]


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_sessions_resume_their_history(layers, is_rewritten):
    sizes = make_sizes(8, 800, 64, 8, blocks=2000, **LAYERS[layers])
    sizes = dataclasses.replace(sizes, snapshots=sizes.snapshots and 24)
    options = {"rewrite": without_reasoning} if is_rewritten else {}
    assert converse(Simulation(sizes), 8, 12, start=[1] * 100, **options) < (0.1 if is_rewritten else 0.01)


@pytest.mark.parametrize("layers", LAYERS)
def test_conversations_worth_four_pools_come_back_from_the_host(layers):
    def again(host_bytes):
        sizes = make_sizes(2, 330, 64, 8, page_bytes=1, host_bytes=host_bytes, **LAYERS[layers])
        sizes = dataclasses.replace(sizes, blocks=2 * sizes.pages_for(330))
        return converse(Simulation(sizes), 16, 6)

    assert again(10_000) < 0.01 and again(0) > 0.5


def test_a_prefix_returns_from_the_host_a_chunk_at_a_time_while_others_decode():
    simulation = Simulation(make_sizes(2, 2000, 64, 8, blocks=280, page_bytes=1, host_bytes=1000))
    for token in (1, 2):
        simulation.add([token] * 1900)
        simulation.run()
    running = simulation.add([3], 90)
    simulation.tick()
    back = simulation.add([1] * 1900)
    while not back.generated:
        before, simulation.copies = running.generated, []
        simulation.tick()
        assert running.generated >= before + 1 - (before == 1)
        assert all(
            sum(isinstance(copy, kind) for copy in simulation.copies) <= 8 + 2 for kind in (Offload, Reload)
        )
    assert back.cached == 1899 and running.generated > 20


def test_a_long_prompts_windows_do_not_push_out_another_conversation():
    sizes = make_sizes(2, 2000, 64, 8, blocks=400, groups=(CacheGroup(), CacheGroup(Reach(16), 6)))
    simulation = Simulation(sizes)
    first = simulation.add([1] * 200)
    simulation.run()
    simulation.add([2] * 1900)  # its windows pass through 1,400 pages
    simulation.run()
    again = simulation.add([*first.tokens, 5])
    simulation.run()
    assert again.cached == len(first.tokens) - 1


@pytest.mark.parametrize("layers", ["recurrent", "all"])
@pytest.mark.parametrize("are_together", [False, True])
def test_branches_from_a_shared_start_compute_it_twice_at_most(layers, are_together):
    simulation = Simulation(make_sizes(8, chunk_size=256, blocks=900, **LAYERS[layers] | {"snapshots": 24}))
    first = simulation.add([1] * 150 + [2] * 20)
    if not are_together:
        simulation.run()
    later = [simulation.add([1] * 150 + [ending] * 20) for ending in range(3, 8)]
    simulation.run()
    assert [sequence.cached for sequence in (first, *later)] == [0, 150 * are_together, *[150] * 4]


def test_a_preempted_recurrent_sequence_resumes_from_a_snapshot():
    simulation = Simulation(make_sizes(blocks=12, state_bytes=1, snapshots=8))
    _, new = simulation.add([1] * 30, max_tokens=25), simulation.add([2] * 30, max_tokens=25)
    simulation.run()
    assert new.preemptions == 1 and new.resumed >= 30
