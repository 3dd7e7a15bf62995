"""The passes of a prediction head, and the model's hidden states that they read.

The head's column p is made from the model's hidden state at p and the token at p + 1. Its keys and values
take no attention to compute, so storing them stops short of most of the head. Only a draft runs all of it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from optimum_gen_hpu.attention.access import CacheAccess, NewTokens, Piece
from optimum_gen_hpu.attention.functions import Scoring
from optimum_gen_hpu.cache.storage import KVCache, PageTable
from optimum_gen_hpu.models.backends.base import Batch, ModelBackend, ModelOptions
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rotary import RotaryTables
from optimum_gen_hpu.runtime.tracing import end_region
from optimum_gen_hpu.sampling.state import State

# A slot keeps the states of a step's two tokens, and that before them: a rehearsed step precedes the draft.
STATES_KEPT = 3
_NOWHERE = 2**30  # a position


class _Stored(Exception):
    """Ends a pass of the head that was only to store."""


class _StoreOnly(CacheAccess):
    def __init__(self, cache: KVCache, new: NewTokens, tables: Sequence[PageTable]) -> None:
        super().__init__(cache, new, tables)
        self._unwritten = sum(map(len, cache.layers))

    def write(self, layer: int, part: int, states: Tensor) -> None:
        """The pool learns only of the model's NaN, so the head must leave none in a page."""
        super().write(layer, part, torch.where(states.isfinite(), states, 0))  # `nan_to_num` takes no float16
        self._unwritten -= 1
        if not self._unwritten:
            raise _Stored

    def read_in_pieces(self, layer: int, new: Sequence[Tensor], take: Callable[[Piece], None]) -> None:
        """An indexer searches before its layer writes, and nothing will read what it finds."""

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        raise AssertionError("A layer writes before it attends.")


class HeadPasses:
    def __init__(
        self, backend: ModelBackend, cache: KVCache, state: State, rotary_tables: RotaryTables
    ) -> None:
        assert backend.prediction_head is not None
        self.cache = cache.last_layers(len(backend.prediction_head.cache_shapes))
        self._head = backend.prediction_head
        self._model = model = backend.model
        self._state = state
        self._rotary_tables = rotary_tables
        slots = state.spare_slot + 1
        size = slots * STATES_KEPT, backend.text_config.hidden_size
        self._hidden = torch.zeros(size, dtype=model.dtype, device=model.device)  # by slot, then by position
        # By slot: the position of the first state that its latest pass has kept.
        self._firsts = torch.zeros(slots, dtype=torch.long, device=model.device)

    @contextlib.contextmanager
    def after_step(self, slots: Tensor, new: NewTokens) -> Iterator[None]:
        """Frames the model's pass, and keeps its states until the sampler has chosen what follows them."""
        with self._watching() as hidden:
            yield
        self._keep(slots, new, hidden[0])

    @contextlib.contextmanager
    def after_prefill(
        self,
        slots: Tensor,
        batch: Batch,
        new: NewTokens,
        following: Tensor,
        tables: Sequence[PageTable],
        options: ModelOptions,
    ) -> Iterator[None]:
        """Frames the model's pass, and stores the chunks. [B, 1] tokens are `following` those."""
        with self._watching() as hidden:
            yield
        end_region()
        assert batch.last is not None
        last = batch.last[:, None]
        self._keep(slots, NewTokens(new.positions[:, :1] + last, new.real[:, :1]), batch.pick_last(hidden[0]))
        is_last = torch.arange(batch.tokens.shape[1], device=last.device) == last
        tokens = torch.where(is_last, following, torch.cat([batch.tokens[:, 1:], following], 1))
        tokens = tokens.clamp(max=self._head.text_config.vocab_size - 1)  # an image's may have no embedding
        with contextlib.suppress(_Stored):
            self._forward(tokens, new, hidden[0], _StoreOnly(self.cache, new, tables), options)

    def drawn_tokens(self, slots: Tensor, width: int) -> tuple[Tensor, NewTokens]:
        """The [B, Q] tokens that the sampler has just appended, with the positions that they follow."""
        progress = self._state.progress(slots)
        positions = self._firsts.index_select(0, slots)[:, None] + torch.arange(width, device=slots.device)
        real = positions < progress.position
        tokens = torch.where(positions + 1 == progress.position, progress.token, self._state.drafts(slots, 1))
        return tokens * real.long(), NewTokens(positions * real.long(), real)

    def store(
        self,
        slots: Tensor,
        tokens: Tensor,
        new: NewTokens,
        tables: Sequence[PageTable],
        options: ModelOptions,
    ) -> None:
        with contextlib.suppress(_Stored):
            self._forward(tokens, new, self._kept(slots, new), _StoreOnly(self.cache, new, tables), options)

    def predict(
        self, slots: Tensor, tokens: Tensor, new: NewTokens, access: CacheAccess, options: ModelOptions
    ) -> Tensor:
        """[B, V]: the logits of the token after each row's newest."""
        logits = self._forward(tokens, new, self._kept(slots, new), access, options)
        assert logits is not None
        return logits

    def _forward(
        self, tokens: Tensor, new: NewTokens, hidden: Tensor, access: CacheAccess, options: ModelOptions
    ) -> Tensor | None:
        """transformers counts its positions from 1, which comes to the same: rotary scores are relative."""
        batch = Batch(tokens, new.positions, tokens.shape[1], rotary_tables=self._rotary_tables)
        with Overrides() as overrides:
            overrides.argument(self._head.model, "hidden_states", lambda _: hidden)
            return self._head.forward(batch, access, options)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[list[Tensor]]:
        hidden: list[Tensor] = []
        with Overrides() as overrides:
            overrides.after(self._model.get_decoder(), lambda output: hidden.append(output[0]))
            yield hidden

    def _keep(self, slots: Tensor, new: NewTokens, hidden: Tensor) -> None:
        lines = torch.where(new.real, self._lines(slots, new), self._state.spare_slot * STATES_KEPT)
        self._hidden.index_copy_(0, lines.flatten(), hidden.flatten(0, 1).to(self._hidden.dtype))
        self._firsts.index_copy_(0, slots, torch.where(new.real[:, 0], new.positions[:, 0], _NOWHERE))

    def _kept(self, slots: Tensor, new: NewTokens) -> Tensor:
        return self._hidden.index_select(0, self._lines(slots, new).flatten()).view(*new.positions.shape, -1)

    @staticmethod
    def _lines(slots: Tensor, new: NewTokens) -> Tensor:
        return slots[:, None] * STATES_KEPT + new.positions % STATES_KEPT
