"""The sequences that wait for a slot, and the order in which their groups take turns."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator

from .sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        # A line for each group. The group that has gone longest without a turn is first.
        self._lines: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence has not had its whole turn."""
        self.append(sequence)
        self._lines[sequence.group].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.group, last=False)

    def discard(self, sequence: Sequence) -> None:
        line = self._lines.get(sequence.group)
        if line is None or sequence not in line:
            return
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.group]

    def end_turn(self, group: Hashable) -> None:
        if group in self._lines:
            self._lines.move_to_end(group)

    def in_turns(self, held: Counter[Hashable]) -> Iterator[Sequence]:
        """Each is of the group that would then hold the fewest slots. Those not taken cost nothing."""
        lines = ((held[group], iter(line)) for group, line in self._lines.items())
        for level in itertools.count():
            unfinished = []
            for slots, line in lines:
                if slots <= level:
                    if (sequence := next(line, None)) is None:
                        continue
                    yield sequence
                unfinished.append((slots, line))
            if not unfinished:
                return
            lines = (pair for pair in unfinished)
