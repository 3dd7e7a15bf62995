"""One sequence's progress, as the scheduler sees it. No tensors and no text."""

import functools
from collections.abc import Hashable, Sequence

from optimum_gen_hpu.cache.blocks import Block


class Task:
    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        keys: Sequence[int] | None = None,
        spans: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        self._prompt_keys = keys
        self.spans = spans  # runs of positions that see each other, and so must share a chunk
        self.group: Hashable = None  # the tasks that share one turn
        self.seniority = 0  # its place in the order in which tasks were first offered a slot
        self.cached = 0  # prompt tokens that were reused when it first started
        self.preemptions = 0
        self.ended = False
        self.unscored = len(prompt)  # the first token of the prompt whose log-probability is still wanted

        # While it waits: another task that is computing a prefix of its tokens, and that prefix's length.
        self.awaits: tuple[Task, int] | None = None

        # While it runs. After a preemption, its prefill covers the new tokens too.
        self.slot: int | None = None
        self.blocks: list[Block] = []
        self.block_ids: list[int] = []
        self.prefill_key = b""  # the tokens to prefill, until they are verified
        self.prefill_end = 0
        self.prefilled = 0  # launched or reused
        self.awaited = 0  # leading tokens that a waiting task will reuse
        self.verified = 0  # leading tokens whose keys and values are known to be stored and finite
        self.tainted = False  # the rest may hold NaN
        self.is_leaving = False  # it gives up its slot once its results are back
        self.chunks_in_flight = 0
        self.draws_in_flight = 0  # each gives at least one token, unless the sequence has finished

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Those to feed, then the new ones that the host has read. Until its turn, a task holds no copy."""
        # Only a new token needs the last one fed.
        return list(self.prompt if self.max_tokens else self.prompt[:-1] or self.prompt)

    @functools.cached_property
    def keys(self) -> list[int]:
        """What the prefix cache knows the tokens by. An image's placeholders have a number of their own."""
        return self.tokens if self._prompt_keys is None else list(self._prompt_keys[: len(self.tokens)])

    def extend(self, tokens: Sequence[int]) -> None:
        if self.keys is not self.tokens:
            self.keys.extend(tokens)
        self.tokens.extend(tokens)

    @property
    def generated(self) -> int:
        return max(len(self.tokens) - len(self.prompt), 0)

    @property
    def reusable(self) -> int:
        """The most tokens that a cached prefix may supply. Those whose logits are needed are computed."""
        return (self.unscored if self.unscored < len(self.prompt) else len(self.tokens)) - 1

    @property
    def positions(self) -> int:
        """The most that it can fill. The last new token is never fed."""
        return len(self.prompt) + self.max_tokens - 1

    @property
    def is_prefilling(self) -> bool:
        return not self.ended and self.prefilled < self.prefill_end

    @property
    def is_decoding(self) -> bool:
        stays = not (self.ended or self.is_leaving)
        return stays and self.prefilled == self.prefill_end and self.max_tokens > 0

    @property
    def needs_step(self) -> bool:
        return self.is_decoding and self.generated + self.draws_in_flight < self.max_tokens
