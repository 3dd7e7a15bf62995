"""Learns from a sparse layer's own code what it searches for and what it compresses.

transformers' indexers share a few helper functions, which count padding and build masks as wide as the
context. We stand in for those and for the cache. The projections, the norms and the pooling stay the model's.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optimum_gen_hpu.attention.sparse import Search
from optimum_gen_hpu.cache.recurrent import StateKey
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import homes_of, signature_of
from optimum_gen_hpu.runtime.kernels import without_autocast
from optimum_gen_hpu.runtime.tracing import Args, Kwargs

from .cache_view import CacheView, States
from .overrides import Overrides

SPARSE_LAYER_TYPES = {"indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"}
_HELPERS = """
    create_compression_mask prepare_indexer_keys prepare_compression_groups select_indexer_tokens
    select_compression_indices build_attention_mask_from_topk build_selection_mask
"""
_UNKNOWN_INDEXER = "it has an indexer of a kind that we do not know"
_TOLERANCE = 0.02  # of the sum of the heads' weights. Autocast may round them.


class Compressed(NamedTuple):
    """A layer that attends to these entries attends to only a window of its own tokens."""

    entries: Tensor  # [B, 1, L, D]: those that the new tokens may complete
    stride: int
    window: int
    latents: Tensor  # [B, 1, window - 1 + Q, D]: of the new tokens, and those before them


class Indexers:
    def __init__(self, model: nn.Module) -> None:
        homes = [
            home for home in homes_of(model.modules()) if home.__name__.startswith("transformers.models.")
        ]
        self.helpers = [
            (home, name, vars(home)[name])
            for home in homes
            for name in _HELPERS.split()
            if name in vars(home)
        ]

    def note_masks(self, overrides: Overrides, masks: list[Tensor]) -> None:
        """For a pass that ends before the first layer: adds the padding masks that the model passes on."""

        def note(*, attention_mask: Tensor | None, **_: object) -> None:
            masks.extend([] if attention_mask is None else [attention_mask])

        for home, name, _ in self.helpers:
            if name == "create_compression_mask":
                overrides.function(home, name, note)

    def run_on_host(self, overrides: Overrides) -> None:
        """For the pass that we compare with. Their `cummax` and scatters are reported not to compile."""

        def on_host(function: Callable[..., object], *args: object, **kwargs: object) -> object:
            devices: list[torch.device] = []

            def to_host(tensor: Tensor) -> Tensor:
                devices.append(tensor.device)
                return tensor.cpu()

            args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
            return tree_map_only(Tensor, lambda result: result.to(devices[0]), function(*args, **kwargs))

        for home, name, _ in self.helpers:
            overrides.around(home, name, on_host)


class Indexing:
    """The stand-ins for one pass, whose tokens have [B, Q] `positions`.

    With `checks`, it raises Refusal if an indexer's scores are not those that a `Search` describes.
    """

    def __init__(
        self,
        indexers: Indexers,
        overrides: Overrides,
        cache: CacheView,
        positions: Tensor,
        states: States | None,
        checks: bool = False,
    ) -> None:
        self._positions = positions
        self._states = states
        self._checks = checks
        self._keys: _Keys | None = None
        self._search: Search | None = None
        self._compressed: tuple[Tensor, int, StateKey] | None = None
        for home, name, own in indexers.helpers:
            overrides.function(home, name, functools.partial(getattr(self, f"_{name}"), own))
        if indexers.helpers:
            overrides.enter_context(_Products())
        # Our `prepare_compression_groups` gets this in place of a tail, and keeps the tail under it.
        overrides.attribute(
            cache, "get_compression_tail", lambda layer, name="indexer": StateKey(name, layer)
        )
        overrides.attribute(cache, "update_compressed_states", self._update)

    def take(self, keys: Tensor, settings: Mapping[str, object]) -> tuple[Search | None, Compressed | None]:
        """What a layer has asked for, on its way to the attention function that gets these arguments."""
        search, compressed = self._search, self._compressed
        self._search = self._compressed = None
        if compressed is None:
            return search, None
        entries, stride, key = compressed
        window = settings["sliding_window"]
        assert self._states is not None and isinstance(window, int)
        # The window is kept as a state, since a page of compressed entries has no room for its tokens.
        own = keys[:, 0, : self._positions.shape[1]]
        latents = self._states.extend(key, own.mT, window - 1).mT[:, None]
        return search, Compressed(entries.to(keys.dtype), stride, window, latents)

    def _update(
        self, states: Tensor, layer: int, *_: object, group_size: int = 1, name: str = "indexer", **__: object
    ) -> "Tensor | _Keys":
        if name != "indexer":
            self._compressed = states[:, None], group_size, StateKey("window", layer)
            return states
        self._keys = _Keys(states[:, None], group_size, self._checks)
        return self._keys

    # Each of these is given the function that it stands in for, and that function's arguments.

    def _create_compression_mask(self, *_: object, **__: object) -> Tensor:
        """The number of tokens before the pass, and after each of its own."""
        start = self._positions[:, :1]
        return start + torch.arange(self._positions.shape[1] + 1, device=start.device)

    def _prepare_indexer_keys(self, _: object, keys: Tensor, *__: object, **___: object) -> Tensor:
        return keys

    def _prepare_compression_groups(
        self, _: object, tokens: Tensor, *__: object, group_size: int, tail: StateKey, **settings: int
    ) -> tuple[Tensor, None]:
        """[B, L, tokens to pool, C], for the entries that the [B, Q, C] `tokens` may complete."""
        assert self._states is not None
        rows, width, size = tokens.shape
        pooled = (1 + settings.get("overlap_groups", 0)) * group_size
        joined = self._states.extend(tail, tokens.mT, max(pooled - 1, 1)).mT
        arange = functools.partial(torch.arange, device=tokens.device)
        ends = arange(0, width, group_size) + group_size - 1 - self._positions[:, :1] % group_size
        columns = (ends[:, :, None] + arange(1 - pooled, 1)).clamp(max=width - 1) + joined.shape[1] - width
        lines = (columns + arange(rows)[:, None, None] * joined.shape[1]).flatten()
        return joined.reshape(-1, size).index_select(0, lines).view(rows, -1, pooled, size), None

    def _select_indexer_tokens(
        self, own: Callable[..., object], scores: Tensor, _: object, budget: int, **settings: object
    ) -> Search:
        keys, self._keys = self._keys, None
        if keys is None or keys.query is None or settings.get("include_tail") is False:
            raise Refusal(_UNKNOWN_INDEXER)
        # With a tail, the budget counts tokens. Without, it counts compressed entries.
        spreads = "include_tail" in signature_of(own).parameters
        count = budget // keys.stride if spreads else budget
        return Search(keys.new, keys.stride, keys.query, keys.weights(scores), count, spreads)

    _select_compression_indices = _select_indexer_tokens

    def _build_attention_mask_from_topk(
        self, _: object, *__: object, topk_indices: object, **___: object
    ) -> None:
        if not isinstance(topk_indices, Search):
            raise Refusal(_UNKNOWN_INDEXER)
        self._search = topk_indices

    def _build_selection_mask(self, _: object, search: Search, entries: int) -> Tensor:
        self._build_attention_mask_from_topk(None, topk_indices=search)
        return self._positions.new_zeros(*self._positions.shape, entries, dtype=torch.bool)


class _Keys:
    """Stands for all of an indexer's keys, which its code may only multiply its queries by.

    The product is an identity matrix, one column for each head. So the scores that the code goes on to
    compute are the heads' weights.
    """

    def __init__(self, new: Tensor, stride: int, checks: bool) -> None:
        self.new = new
        self.stride = stride
        self.query: Tensor | None = None
        self._checks = checks

    def transpose(self, *_: int) -> "_Keys":
        return self

    unsqueeze = float = transpose

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise Refusal(_UNKNOWN_INDEXER)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Refusal(_UNKNOWN_INDEXER)

    def multiply(self, query: Tensor) -> Tensor:
        """`query` is [B, Q, heads, D]."""
        rows, width, heads, _ = query.shape
        self.query = query.transpose(1, 2)
        return self._products(heads).expand(rows, width, -1, -1)

    def _products(self, heads: int) -> Tensor:
        """To check the scores, further columns have products of either sign."""
        numbers = torch.arange(heads, device=self.new.device)
        identity = (numbers[:, None] == numbers).float()
        mixed = (numbers[:, None] * numbers % 5 - 1.5).float()
        return torch.cat([identity, mixed], dim=1) if self._checks else identity

    def weights(self, scores: Tensor) -> Tensor:
        if not self._checks:
            return scores.float()
        weights, found = scores.float().chunk(2, dim=2)
        heads = weights.shape[2]
        with without_autocast():
            expected = weights @ self._products(heads)[:, heads:].relu()
            is_wrong = (found - expected).abs() > _TOLERANCE * weights.abs().sum(2, keepdim=True)
        if not is_wrong.is_meta and bool(is_wrong.any()):
            raise Refusal("its indexer scores tokens in a way that we do not know")
        return weights


class _Products(TorchFunctionMode):
    """A mode comes before the bridge's own handling of `matmul`, which would hide our ops from a trace."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is torch.matmul and isinstance(args[1], _Keys):
            return args[1].multiply(args[0])
        return func(*args, **(kwargs or {}))
