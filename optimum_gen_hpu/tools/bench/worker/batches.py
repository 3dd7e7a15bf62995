"""How a peer that has no scheduler shares a load out between its calls of `generate()`."""

from .measurement import SLOTS, Ids

# On a CPU, prefilling this many tokens costs about as much as the decode steps of one more call.
_MOST_PADDING = 1000


def by_length(prompts: Ids) -> list[list[int]]:
    """The indices of each batch, whose prompts are of like length. A caller cannot know the outputs'."""
    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index])):
        if batches and _fits([prompts[member] for member in (*batches[-1], index)]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches[::-1]  # the shortest first, as a warm-up takes the first batch


def _fits(batch: Ids) -> bool:
    lengths = list(map(len, batch))
    padding = len(lengths) * max(lengths) - sum(lengths)
    return len(lengths) <= SLOTS and padding <= _MOST_PADDING
