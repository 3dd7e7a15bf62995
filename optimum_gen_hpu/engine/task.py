"""One sequence's progress, as the scheduler sees it. No tensors and no text."""

from collections.abc import Sequence

from ..cache.blocks import Block


class Task:
    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        keys: Sequence[int] | None = None,
        groups: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        # Those to feed, then the new ones that the host has read. Only a new token needs the last one fed.
        self.tokens = list(prompt if max_tokens else prompt[:-1] or prompt)
        # What the prefix cache knows them by. An image's placeholders have a number of their own.
        self.keys = self.tokens if keys is None else list(keys[: len(self.tokens)])
        self.groups = groups  # runs of positions that see each other, and so must share a chunk
        self.arrival = 0  # its place in the order of arrival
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
        self.chunks_in_flight = 0
        self.draws_in_flight = 0  # each gives at least one token, unless the sequence has finished

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        if self.keys is not self.tokens:
            self.keys += tokens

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
        return not self.ended and self.prefilled == self.prefill_end and self.max_tokens > 0

    @property
    def needs_step(self) -> bool:
        return self.is_decoding and self.generated + self.draws_in_flight < self.max_tokens
