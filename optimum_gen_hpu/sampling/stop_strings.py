"""Stop strings as an automaton over tokens, so that the device tests them with two lookups per step."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from .rows import table_size

MAX_STOP_BYTES = 2048  # in all strings together; building takes this times the vocabulary in time and memory


class Vocabulary:
    """Every token's bytes, laid out for running an automaton over all tokens at once."""

    def __init__(self, texts: dict[int, bytes], size: int) -> None:
        self.texts = [texts.get(token, b"") for token in range(size)]
        self.longest_first = np.array(sorted(range(size), key=lambda token: -len(self.texts[token])))
        columns: list[bytearray] = [bytearray() for _ in self.texts[self.longest_first[0]]]
        for token in self.longest_first:
            for column, byte in zip(columns, self.texts[token], strict=False):
                column.append(byte)
        # Column i holds byte i of the tokens that have one, which come first in `longest_first`.
        self.columns = [np.frombuffer(column, np.uint8) for column in columns]


class StopAutomaton:
    """`table[offsets[token] + state]` is twice the next state, plus 1 if a string ended within the token."""

    def __init__(self, vocabulary: Vocabulary, strings: Sequence[str]) -> None:
        encoded = [string.encode() for string in strings]
        self._longest = max(map(len, encoded))
        if sum(map(len, encoded)) > MAX_STOP_BYTES:
            raise ValueError(f"`stop_strings` may hold {MAX_STOP_BYTES} bytes in all.")
        self._vocabulary = vocabulary
        self._next, self._ends = _byte_automaton(encoded)
        states = len(self._ends)
        entries = np.stack([self._run_all_tokens(state) for state in range(states)], axis=1)
        # Most tokens act alike, and share one line of the table.
        lines: dict[bytes, int] = {}
        line_of = [lines.setdefault(line.tobytes(), len(lines)) for line in entries]
        self.offsets = np.array(line_of, np.int64) * states
        self.size = table_size(len(lines) * states, 2**16)
        self.table = np.zeros(self.size, np.int64)
        self.table[: len(lines) * states] = np.frombuffer(b"".join(lines), entries.dtype)

    def state_after(self, tokens: Sequence[int]) -> int:
        """A string may begin in the prompt, as in transformers."""
        state = 0
        for byte in b"".join(self._vocabulary.texts[token] for token in tokens[-self._longest :]):
            state = self._next[state, byte]
        return int(state)

    def _run_all_tokens(self, start: int) -> np.ndarray:
        order = self._vocabulary.longest_first
        states = np.full(len(order), start, np.int16)
        ended = np.zeros(len(order), bool)
        for column in self._vocabulary.columns:
            reached = states[: len(column)] = self._next[states[: len(column)], column]
            ended[: len(column)] |= self._ends[reached]
        entries = np.empty_like(states)
        entries[order] = states * 2 + ended
        return entries


def _byte_automaton(strings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Aho-Corasick: the [states, 256] transitions, and whether a string ends in each state."""
    prefixes = {b"": 0}
    for string in strings:
        for end in range(1, len(string) + 1):
            prefixes.setdefault(string[:end], len(prefixes))
    transitions = np.zeros((len(prefixes), 256), np.int16)
    ends = np.zeros(len(prefixes), bool)
    queue = deque([(b"", 0)])  # a prefix, and the state of its longest proper suffix
    while queue:
        prefix, suffix = queue.popleft()
        state = prefixes[prefix]
        transitions[state] = transitions[suffix]
        ends[state] = ends[suffix] or prefix in strings
        for byte in {s[len(prefix)] for s in strings if s.startswith(prefix) and s != prefix}:
            longer = prefix + bytes([byte])
            queue.append((longer, int(transitions[state, byte])))
            transitions[state, byte] = prefixes[longer]
    return transitions, ends
