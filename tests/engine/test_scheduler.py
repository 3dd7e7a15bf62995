"""The scheduler's policy, with no tensors."""

import random
import subprocess
import sys
import tracemalloc

import pytest

from optimum_gen_hpu.execution.plans import Shape
from tests.support.simulation import POISON, Simulation, alone, make_sizes

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.slow_except(*range(20))
@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_keeps_every_row_on_its_own_tokens_and_loses_no_block(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 3, 8, 32, 200])
    fewest_blocks = -(-200 // block_size)
    sizes = make_sizes(
        slots=rng.choice([1, 3, 8]),
        chunk_size=rng.choice([20, 64, 256]),
        block_size=block_size,
        blocks=rng.choice([fewest_blocks, fewest_blocks + 2, 2 * fewest_blocks, None]),
    )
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
            sequences += [
                simulation.add(prompt, rng.randint(1, 40), group) for _ in range(rng.choice([1, 1, 3]))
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


def test_a_step_that_reads_too_many_blocks_is_split():
    simulation = Simulation(make_sizes(slots=16, blocks=40))
    for ending in range(16):
        simulation.add([9] * 160 + [ending], max_tokens=7)
    simulation.run()
    assert simulation.most_running == 16
    assert max(step.shape.blocks for step in simulation.steps) <= 120 < 16 * 20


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


@pytest.mark.parametrize(("blocks", "in_place"), [(100, True), (30, False)])
def test_shared_blocks_are_mirrored_if_there_is_room_and_else_gathered(blocks, in_place):
    simulation = Simulation(make_sizes(blocks=blocks))
    sequences = [simulation.add([*[1] * 128, token], 20) for token in range(2, 6)]
    simulation.run()
    assert all(sequence.tokens[129:] == alone(sequence.prompt, 20) for sequence in sequences)
    assert {step.shape.in_place for step in simulation.steps if len(step.rows) == 4} == {in_place}
    assert simulation.scheduler.preemptions == 0


def test_mirrors_give_way_to_a_new_request():
    simulation = Simulation(make_sizes(blocks=56))
    sequences = [simulation.add([*[1] * 128, token], 40) for token in range(2, 5)]
    while not simulation.steps or len(simulation.steps[-1].rows) < 3:
        simulation.tick()
    assert simulation.steps[-1].shape.in_place
    sequences.append(simulation.add([6] * 150, 5))
    simulation.tick()
    assert sequences[-1].is_running
    simulation.run()
    assert all(
        sequence.tokens[len(sequence.prompt) :] == alone(sequence.prompt, sequence.max_tokens)
        for sequence in sequences
    )
    assert simulation.scheduler.preemptions == 0
