"""The tasks that wait for a slot, and the order in which their groups take turns."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from .task import Task

T = TypeVar("T", bound=Task)


class WaitingQueue(Generic[T]):
    def __init__(self) -> None:
        # A line for each group. The group that has gone longest without a turn is first.
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, task: T) -> None:
        self._lines.setdefault(task.group, OrderedDict())[task] = None
        self._count += 1

    def put_back(self, task: T) -> None:
        """A preempted task has not had its whole turn."""
        self.append(task)
        self._lines[task.group].move_to_end(task, last=False)
        self._lines.move_to_end(task.group, last=False)

    def discard(self, task: T) -> None:
        line = self._lines.get(task.group)
        if line is None or task not in line:
            return
        del line[task]
        self._count -= 1
        if not line:
            del self._lines[task.group]

    def end_turn(self, group: Hashable) -> None:
        if group in self._lines:
            self._lines.move_to_end(group)

    def in_turns(self, held: Counter[Hashable]) -> Iterator[T]:
        """Each is of the group that would then hold the fewest slots. The cost follows the tasks taken."""
        lines = ((held[group], iter(line)) for group, line in self._lines.items())
        for level in itertools.count():
            unfinished = []
            for slots, line in lines:
                if slots <= level:
                    if (task := next(line, None)) is None:
                        continue
                    yield task
                unfinished.append((slots, line))
            if not unfinished:
                return
            lines = (pair for pair in unfinished)
