"""Chooses the context and the rows that a command was not given, by what the memory holds. No tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from .memory import USABLE_SHARE
from .sizes import EngineSizes

# Those of the library's `Engine`. Memory only ever raises a command's rows, and cuts its context, from here.
DEFAULT_ROWS = 8
DEFAULT_LENGTH = 2048
# Rows beyond the default take their memory from the cache, which long conversations need more.
_CACHE_KEPT = 0.9

Fit = Callable[[int, int], EngineSizes]  # from rows and a context to what an engine would get for them


@dataclass(frozen=True)
class Sizing:
    """How an engine spends the memory. A size that it picks is at most the one that it is given."""

    picks_rows: bool = False
    picks_context: bool = False
    memory_share: float = USABLE_SHARE  # of what the weights leave free
    reuses_prefixes: bool = True

    @property
    def row_tokens(self) -> int | None:
        """What each row needs room for. Only a user who gave both sizes has asked for the whole context."""
        return DEFAULT_LENGTH if self.picks_rows or self.picks_context else None

    def choose(self, wanted: EngineSizes, fit: Fit, has_room: Callable[[EngineSizes], bool]) -> EngineSizes:
        """The context comes first, and the rows get what it can spare."""
        rows = min(DEFAULT_ROWS, wanted.slots) if self.picks_rows else wanted.slots
        context = wanted.max_length
        context, first = _longest(rows, context, fit) if self.picks_context else (context, fit(rows, context))
        best = first
        while rows < wanted.slots:
            rows = min(2 * rows, wanted.slots)
            try:
                more = fit(rows, context)
            except MemoryError:
                break
            if more.slots < rows or not has_room(more) or _costs_too_much(more, first, context):
                break
            best = more
        return best


def _longest(rows: int, context: int, fit: Fit) -> tuple[int, EngineSizes]:
    """The context to ask for, and what comes of it.

    Passes need memory for the context that is asked for, so asking for less can leave room for more. A
    recurrent model's context also gives way to its snapshots, without which no prefix is reused.
    """
    tried: dict[int, EngineSizes] = {}
    while True:
        try:
            sizes = tried[context] = fit(rows, context)
        except MemoryError:
            if context <= DEFAULT_LENGTH and not tried:
                raise
        else:
            lacks_snapshots = sizes.state_bytes and not sizes.exact_prompts and not sizes.snapshots
            if 2 * sizes.max_length >= context and not lacks_snapshots:
                break
        if context <= DEFAULT_LENGTH:
            break
        context = max(context // 2, DEFAULT_LENGTH)
    return max(tried.items(), key=lambda each: (each[1].reuses_prefixes, each[1].max_length))


def _costs_too_much(more: EngineSizes, first: EngineSizes, context: int) -> bool:
    return (
        more.blocks < more.slots * more.pages_for(min(DEFAULT_LENGTH, context), is_prefilling=False)
        or more.pool_bytes < _CACHE_KEPT * first.pool_bytes
        or more.max_length < first.max_length == context
        or (more.ranks, more.reuses_prefixes) != (first.ranks, first.reuses_prefixes)
    )
