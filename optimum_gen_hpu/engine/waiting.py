"""The sequences that wait for a slot, and the order in which their groups take turns."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

from .sequence import Line, Sequence

_Lines = OrderedDict[Line, OrderedDict[Sequence, None]]


class WaitingQueue:
    def __init__(self) -> None:
        # By priority, a line for each group. The group that has gone longest without a turn is first.
        self._lines: dict[int, _Lines] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def first_priority(self) -> int:
        return min(self._lines)

    def append(self, sequence: Sequence) -> None:
        lines = self._lines.setdefault(sequence.priority, OrderedDict())
        lines.setdefault(sequence.line, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence has not had its whole turn."""
        self.append(sequence)
        lines = self._lines[sequence.priority]
        lines[sequence.line].move_to_end(sequence, last=False)
        lines.move_to_end(sequence.line, last=False)

    def discard(self, sequence: Sequence) -> None:
        lines = self._lines.get(sequence.priority)
        if lines is None or sequence not in lines.get(sequence.line, ()):
            return
        del lines[sequence.line][sequence]
        self._count -= 1
        if not lines[sequence.line]:
            del lines[sequence.line]
        if not lines:
            del self._lines[sequence.priority]

    def end_turn(self, sequence: Sequence) -> None:
        if sequence.line in self._lines.get(sequence.priority, ()):
            self._lines[sequence.priority].move_to_end(sequence.line)

    def in_turns(self, held: Counter[Line]) -> Iterator[Sequence]:
        """Those not taken cost nothing."""
        for priority in sorted(self._lines):
            yield from _in_turns(self._lines[priority], held)


def _in_turns(waiting: _Lines, held: Counter[Line]) -> Iterator[Sequence]:
    """Each is of the group that would then hold the fewest slots."""
    lines = ((held[name], iter(line)) for name, line in waiting.items())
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
