"""What follows a forward pass in beam search: choose the candidates, and the beams that go on.

Shapes: B prompts, K beams, M candidates, T the bucket of new tokens. A prompt's slot holds all its beams. Its
progress and its history stay as the prompt left them. Which finished candidates are the best is up to the
host, which reads them one step late.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from optimum_gen_hpu.attention.beams import BeamTree
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.runtime.kernels import gather

from .draw import draw_distinct
from .finish import SamplerKind, find_stops
from .hooks import Hooks
from .rows import UNLIKELY, Variant
from .sampler import Branches, Sampler, SamplerInputs
from .state import State


class _Beams(NamedTuple):
    """Each is the state's table of this name, after "beam_"."""

    generated: Tensor  # [B, 1] new tokens of each beam
    tokens: Tensor  # [B, K, T]
    ancestors: Tensor  # [B, K, T], as in `BeamTree`
    sums: Tensor  # [B, K] of the tokens' scores
    stop_states: Tensor  # [B, K]

    @classmethod
    def read(cls, state: State, slots: Tensor, variant: Variant) -> "_Beams":
        return cls(*(state.read(f"beam_{name}", slots, variant) for name in cls._fields))

    def write(self, state: State, slots: Tensor, variant: Variant) -> None:
        for name, values in self._asdict().items():
            state.write(f"beam_{name}", slots, values, variant)


def newest_beam_tokens(
    state: State, slots: Tensor, beams: int, length: int
) -> tuple[Tensor, Tensor, BeamTree]:
    """What a step feeds: [B, K] tokens, which of them are real, and where they stand."""
    variant = Variant(beams=beams, beam_length=length)
    progress = state.progress(slots)
    # An idle row feeds its first tokens at position 0.
    step = ((state.read("beam_generated", slots, variant) - 1) * progress.active).expand(-1, beams)
    tokens = gather(state.read("beam_tokens", slots, variant), 2, step[:, :, None])[:, :, 0]
    first = progress.position + 1
    positions = (first + step) * progress.active
    tree = BeamTree(first, positions, state.read("beam_ancestors", slots, variant))
    return tokens, (progress.active > 0).expand(-1, beams), tree


def advance_beams(
    state: State, kind: SamplerKind, logits: Tensor, packed: Tensor, uniforms: Tensor | None = None
) -> dict[str, Tensor]:
    """`logits` has a line for each beam, or after a prefill one for each prompt. `uniforms` is [B, M, 2].

    The results are the fields of `Candidates`, and the scores and logits if the variant keeps them.
    """
    variant = kind.variant
    slots = packed[:, 0].contiguous()
    old = _Beams.read(state, slots, variant)
    progress = state.progress(slots)
    logits = logits.view(kind.rows, kind.width, -1).expand(-1, variant.beams, -1).flatten(0, 1)
    branches = Branches(old.tokens, old.generated.expand(-1, variant.beams))
    inputs = SamplerInputs(logits.log_softmax(1), slots, branches, kind.history_width)
    scores, _, invalid = Sampler(state, inputs, variant, timer=None).process(Hooks())

    totals = (scores.view(kind.rows, variant.beams, -1) + old.sums[:, :, None]).flatten(1)  # [B, K x V]
    sums, chosen = _choose(totals, variant.candidates, uniforms)
    parents = chosen // logits.shape[1]
    tokens = chosen % logits.shape[1]
    stopped, stop_states = find_stops(state, slots, variant, tokens, gather(old.stop_states, 1, parents))
    ended = stopped | (progress.length + old.generated + 1 >= progress.end_length)
    running_sums, running = (sums + ended.float() * UNLIKELY).topk(variant.beams, dim=1)

    inherited = gather(parents, 1, running)[:, :, None].expand_as(old.tokens)
    is_new = torch.arange(variant.beam_length, device=slots.device) == old.generated[:, :, None]
    own_index = torch.arange(variant.beams, device=slots.device)[:, None]
    new = _Beams(
        old.generated + 1,
        torch.where(is_new, gather(tokens, 1, running)[:, :, None], gather(old.tokens, 1, inherited)),
        torch.where(is_new, own_index, gather(old.ancestors, 1, inherited)),
        running_sums,
        gather(stop_states, 1, running),
    )
    new.write(state, slots, variant)
    outputs = {
        "tokens": tokens.int(),
        "parents": parents.int(),
        "sums": sums,
        "stopped": stopped,
        "running": running.int(),
        "invalid": invalid.view(kind.rows, -1).any(1),
    }
    return outputs | ({"scores": scores, "logits": logits} if variant.keep_scores else {})


def _choose(totals: Tensor, count: int, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    """[B, M] sums and their columns. Only the first K may finish, so their order matters."""
    if uniforms is None:
        return totals.topk(count, dim=1)
    sums, chosen = draw_distinct(totals, uniforms)
    if not versions.SORTS_SAMPLED_BEAMS:
        return sums, chosen
    sums, order = sums.topk(count, dim=1)
    return sums, gather(chosen, 1, order)
