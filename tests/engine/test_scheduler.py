"""The scheduler against a pretend device that only remembers which token each cache cell holds."""

import random
import subprocess
import sys

import pytest

from optimum_gen_hpu.decoding.shapes import Shape
from optimum_gen_hpu.engine.scheduler import Scheduler, Task

pytestmark = pytest.mark.classes("transformers")


class Simulation:
    def __init__(self, slots=4, capacity=200, chunk=64):
        self.scheduler, self.capacity, self.chunk = Scheduler(slots, capacity, chunk), capacity, chunk
        self.cells = [[None] * capacity for _ in range(slots)]
        self.late, self.texts, self.started, self.computed, self.passes = [], {}, [], 0, []

    def add(self, prompt, max_tokens=3):
        task = Task(prompt, max_tokens)
        self.texts[task] = list(prompt)
        self.scheduler.add(task)
        return task

    def tick(self):
        due, self.late = self.late, []
        if prefill := self.scheduler.next_prefill():
            self._prefill(prefill)
        if step := self.scheduler.next_step():
            for slot, task in step[0].items():
                position = len(self.texts[task]) - 1
                assert slot < step[1].rows and position < step[1].length
                self.cells[slot][position] = self.texts[task][-1]
                self._answer(slot, task)
        for task, token in due:
            self.scheduler.answer(task, [token])
            if task.answered == task.max_tokens:
                self.scheduler.end(task)
        for slot in self.scheduler.free_slots():
            self.cells[slot] = [None] * self.capacity

    def run(self):
        while self.scheduler.waiting or self.scheduler.running:
            self.tick()

    def _prefill(self, prefill):
        shape = prefill.shape
        self.passes.append(shape)
        assert (shape.rows, shape.width) in self.scheduler.prefill_sizes()
        assert shape.rows * shape.width <= self.chunk
        for source, target, count in prefill.copies:
            self.cells[target] = self.cells[source][:count] + [None] * (self.capacity - count)
        for slot, tokens, start, is_last in prefill.chunks:
            assert len(tokens) <= shape.width and start + shape.width <= shape.length <= self.capacity
            self.cells[slot][start : start + len(tokens)] = tokens
            self.computed += len(tokens)
            if is_last:
                self.started.append(self.scheduler.running[slot])
                self._answer(slot, self.started[-1])

    def _answer(self, slot, task):
        text = self.texts[task]
        assert self.cells[slot][: len(text)] == text, "the row attends to something other than its own tokens"
        text.append(sum(text) % 7)
        self.late.append((task, text[-1]))


@pytest.mark.parametrize("seed", range(30))
def test_random_traffic_keeps_every_row_on_its_own_tokens_and_starts_in_order(seed):
    rng = random.Random(seed)
    simulation, tasks = Simulation(rng.choice([1, 3, 8]), 200, rng.choice([20, 64, 256])), []
    for _ in range(150):
        if rng.random() < 0.4:
            earlier = rng.choice(list(simulation.texts.values()) or [[]])[: rng.choice([0, 20, 100, 170])]
            tasks.append(
                simulation.add(earlier + rng.choices(range(7), k=rng.randint(1, 20)), rng.randint(1, 10))
            )
        if tasks and rng.random() < 0.1:
            simulation.scheduler.end(rng.choice(tasks[-5:]))
        simulation.tick()
    simulation.run()
    assert all(task.ended and task.answered == task.launched for task in tasks)
    assert simulation.started == [task for task in tasks if task.launched]


def test_a_long_prompt_does_not_stall_a_running_row():
    simulation = Simulation(chunk=32)
    running = simulation.add([1], max_tokens=50)
    simulation.tick()
    long = simulation.add([2] * 150)
    for ticks in range(1, 6):
        simulation.tick()
        assert (running.launched, long.prefilled) == (2 + ticks, min(32 * ticks, 150))


def test_short_prompts_share_a_pass_unless_padding_costs_more():
    simulation = Simulation(slots=8, chunk=256)
    for token, length in enumerate([5, 9, 30, 100, 4]):
        simulation.add([token] * length)
    simulation.run()
    assert simulation.passes == [Shape(4, 32, 32), Shape(1, 128, 128), Shape(1, 32, 32)]


def test_a_shared_prefix_is_computed_once_even_when_all_arrive_together():
    simulation = Simulation()
    tasks = [simulation.add([9] * 60 + [ending]) for ending in range(6)]
    simulation.run()
    assert [task.cached for task in tasks] == [0] + [60] * 5 and simulation.computed == 66


def test_chats_that_take_turns_keep_their_history_and_run_in_slot_zero():
    simulation, chats = Simulation(), [[user] * 30 for user in range(3)]
    for turn in range(3):
        for user, history in enumerate(chats):
            task = simulation.add([*history, 5, 6])
            simulation.run()
            assert (task.slot.index, task.cached) == (0, len(history) - 1 if turn else 0)
            chats[user] = simulation.texts[task]


def test_a_slot_waits_for_its_last_result():
    simulation = Simulation(slots=1)
    first, second = simulation.add([1], max_tokens=9), simulation.add([2])
    simulation.tick()
    simulation.scheduler.end(first)
    assert simulation.scheduler.free_slots() == [] and simulation.scheduler.next_prefill() is None
    simulation.tick()
    simulation.tick()
    assert second.launched


def test_the_scheduler_needs_no_torch():
    code = "import sys, optimum_gen_hpu.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
