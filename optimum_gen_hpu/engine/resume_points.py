"""Where later sequences are likely to resume from a prompt. No tensors.

Full attention can resume anywhere. A window needs its blocks before that place to have been kept, and a
recurrent layer a snapshot of its state just there, for which a chunk must end there.
"""

from optimum_gen_hpu.cache.tree import WORTH_REUSING, CachedPrefix
from optimum_gen_hpu.execution.buckets import PASS_OVERHEAD
from optimum_gen_hpu.execution.plans import Chunk
from optimum_gen_hpu.execution.prefill_shapes import cut_before_groups

from .sequence import Sequence

# A chat's prompt ends with the opening of the reply, which many templates write differently in later turns.
_REWRITTEN_TOKENS = 16
# A pass for those tokens alone adds a quarter at most to a prompt with so many new ones.
_WORTH_A_PASS = 4 * PASS_OVERHEAD
_EXPENDABLE_APART = 8192  # tokens


def plan(sequence: Sequence, prefix: CachedPrefix, takes_snapshots: bool, keyed: int) -> None:
    """For a sequence that starts: where it branches from an earlier one, and the end of its prompt.

    The pool can know only its first `keyed` positions until it has drawn a token.
    """
    end = len(sequence.prompt)
    opening = max(end - _REWRITTEN_TOKENS, 0)
    sequence.snapshot_points = set()
    sequence.table.resume_points.append(range(opening, end))
    if prefix.is_branch:
        add(sequence, prefix.known, takes_snapshots and prefix.known >= prefix.tokens + WORTH_REUSING)
    if not takes_snapshots:
        return
    # A branch for which no snapshot was ready suggests a client that rewrites each turn's end.
    is_rewritten = prefix.is_branch and prefix.known > prefix.tokens
    saved = opening - max(sequence.snapshot_points, default=prefix.tokens)
    if saved >= (WORTH_REUSING if is_rewritten else _WORTH_A_PASS):
        add(sequence, opening, takes_snapshots)
    if not any(point >= opening for point in sequence.snapshot_points):
        sequence.snapshot_points.add(
            cut_before_groups(keyed, sequence.media.groups if sequence.media else ())
        )


def add(sequence: Sequence, position: int, takes_snapshot: bool) -> None:
    points = sequence.table.resume_points
    if not any(point.start <= position <= point.stop for point in points):
        points.append(range(position, position))
    if takes_snapshot and position > sequence.prefilled:
        sequence.snapshot_points.add(
            cut_before_groups(position, sequence.media.groups if sequence.media else ())
        )


def takes_expendable_snapshot(chunk: Chunk, has_free_line: bool) -> bool:
    """For a branch that nothing foretells. They cost no pass, and are the first to be evicted."""
    is_due = chunk.end // _EXPENDABLE_APART > chunk.start // _EXPENDABLE_APART
    return not chunk.is_last and (has_free_line or is_due)
