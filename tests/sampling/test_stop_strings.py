import random

import pytest

from optimum_gen_hpu.sampling.stop_strings import MAX_STOP_BYTES, StopAutomaton, Vocabulary


@pytest.mark.parametrize("seed", range(20))
def test_the_automaton_equals_a_text_search(seed):
    rng = random.Random(seed)

    def word(shortest):
        return "".join(rng.choices("abé", k=rng.randint(shortest, 4)))

    texts = {token: word(1).encode() for token in range(30)}
    strings = [word(2) + word(0) for _ in range(rng.randint(1, 3))]
    automaton = StopAutomaton(Vocabulary(texts, 32), strings)
    tokens = rng.choices(range(30), k=60)
    state, text = automaton.state_after(tokens[:5]), b"".join(texts[token] for token in tokens[:5])
    for token in tokens[5:]:
        state, stopped = divmod(automaton.table[automaton.offsets[token] + state], 2)
        before, text = len(text), text + texts[token]
        ends = range(before + 1, len(text) + 1)
        assert stopped == any(text[:end].endswith(string.encode()) for string in strings for end in ends)


def test_too_much_text_is_refused():
    with pytest.raises(ValueError, match="stop_strings"):
        StopAutomaton(Vocabulary({0: b"a"}, 1), ["a" * (MAX_STOP_BYTES + 1)])
