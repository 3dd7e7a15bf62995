"""The contract between a model and the runner."""

import abc
import enum
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from optimum_gen_hpu.attention.access import ShapeProbe, Store
from optimum_gen_hpu.attention.beams import BeamTree
from optimum_gen_hpu.attention.functions import Queries, additive, sees
from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.cache.layout import LayerShape, can_share
from optimum_gen_hpu.cache.recurrent import StateAccess, StateKey, StateShape
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.models.families import rank_count, static_limit, without_adapter_names
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds
from optimum_gen_hpu.models.inspect.reference import Reference
from optimum_gen_hpu.models.inspect.survey import Description
from optimum_gen_hpu.models.patches.head import HeadTap, tap_head
from optimum_gen_hpu.models.patches.layers import pace_layers, repeated_layers, separate_layers, skip_layers
from optimum_gen_hpu.models.patches.overrides import Arguments, Overrides
from optimum_gen_hpu.models.patches.rewrites import bypass_graph_wrappers
from optimum_gen_hpu.models.patches.rotary import RotaryTables
from optimum_gen_hpu.runtime.device import QUEUED_BYTES
from optimum_gen_hpu.runtime.tracing import end_region

_WHOLE_CONTEXT = Reach()


@dataclass
class Batch:
    """A pass's inputs. Rows are padded on the right. A token's column is its position, but in a `tree`."""

    tokens: Tensor  # [B, Q]
    positions: Tensor  # [B, Q]
    length: int  # the columns that a model with its own attention is given
    fresh: bool = False  # every row starts at position 0, so nothing is read from the cache
    last: Tensor | None = None  # [B] in prefill: the token whose logits are wanted
    embeds: Tensor | None = None  # [B, Q, hidden], used in place of `tokens`
    wants_logits: bool = True
    rehearsal: bool = False  # only the recipes matter, so layers that repeat one are skipped
    feigned_length: int | None = None  # what the cache says in place of `length`, to see whether that matters
    states: StateAccess | None = None  # the states of recurrent layers
    position_ids: Tensor | None = None  # [B, Q] or [axes, B, Q], if images make them differ from `positions`
    media: Mapping[str, Tensor] | None = None  # as `pack_media` makes them
    head_tap: HeadTap | None = None  # to be filled in, if the prompt is scored
    tree: BeamTree | None = None  # a row's tokens are then its beams' newest
    rotary_tables: RotaryTables = field(default_factory=dict)
    is_paced: bool = False  # the host runs at most two layers ahead of the card

    @property
    def is_prefill(self) -> bool:
        return self.last is not None

    def visible(self, reach: Reach = _WHOLE_CONTEXT) -> Tensor:
        """[B, 1, Q, length] bool: the columns that each token attends to. B is 1 for a fresh batch."""
        columns = torch.arange(self.length, device=self.positions.device)[None]
        if self.tree is not None:
            return self.tree.sees(columns, reach)[:, None]
        return sees(Queries(columns if self.fresh else self.positions), columns, reach)[:, None]

    def key_positions(self) -> Tensor:
        """[B, length] or [1, length]: the position of the token in each column."""
        columns = torch.arange(self.length, device=self.positions.device)[None]
        return columns if self.tree is None else self.tree.key_positions(columns)

    def mask(self, dtype: torch.dtype, reach: Reach = _WHOLE_CONTEXT) -> Tensor:
        """`visible` as an additive mask, [B, 1, Q, length]."""
        return additive(self.visible(reach), dtype).expand(self.tokens.shape[0], -1, -1, -1)

    def pick_last(self, states: Tensor) -> Tensor:
        """[B, Q, X] to [B, 1, X], by an index tensor so that no prompt length enters the recipe."""
        rows, width, size = states.shape
        if self.last is None or width == 1:
            return states
        index = torch.arange(rows, device=states.device) * width + self.last
        return states.reshape(rows * width, size).index_select(0, index).view(rows, 1, size)


class Speedup(enum.Enum):
    """What a model can run without, in the order in which a failed self-check gives it up."""

    NORM = "the fused norm kernel"
    ROTARY = "the fused rotary kernel"
    STATISTICS = "the fused attention kernel for tiles and shared blocks"
    ATTENTION = "the fused attention kernel"
    EXPERT_PRODUCTS = "ordinary products in place of the expert kernel"
    EXPERTS = "the expert kernel"
    BLOCKS = "attention over lists of blocks"
    SHARED_CACHE = "a cache that the ranks share"
    PREFILL_GRAPHS = "graphs for prefills"
    SAMPLER_GRAPH = "the sampler's graph"
    GRAPHS = "the step's graphs"


@dataclass(frozen=True)
class ModelOptions:
    """Settings that change which ops the forward pass runs, under optimum-habana's names."""

    trim_logits: bool = True
    use_fused_rope: bool = True
    use_fused_rms_norm: bool = True
    attn_softmax_bf16: bool = False
    use_flash_attention: bool = False
    flash_attention_recompute: bool = False
    flash_attention_causal_mask: bool = False
    flash_attention_fast_softmax: bool = False

    def kernel_options(self) -> list[str]:
        """The names of the attention settings that are on."""
        return [name for name, on in vars(self).items() if on and not getattr(ModelOptions, name)]


class ModelBackend(abc.ABC):
    """Runs one model's forward pass with static shapes and no host read."""

    takes_embeds = True  # whether embeddings can be fed in place of ids
    takes_chunks = False  # whether a prompt can be fed in parts
    uses_our_attention = False  # if not, the model's own attention reads whole rows from the store
    has_wide_scores = False  # our attention computes them in float32
    takes_back_drafts = True  # False if a recurrent layer gives only its last state
    stores_as_stock = False  # each layer of our cache holds what that layer of transformers' would

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.text_config = versions.text_config(model.config)
        self.max_length = static_limit(model.config)
        self.needs = CodeNeeds()  # what a user's code in the model needs
        self.state_shapes: Mapping[StateKey, StateShape] = {}  # of recurrent layers
        self.cache_scales: Sequence[Sequence[Tensor]] = ()  # of an FP8 cache, as `KVCache` takes them
        self.with_wide_cache: ModelBackend | None = None  # the original, if this is a copy for FP8
        self.prediction_head: ModelBackend | None = None  # it has the cache's last layers
        self.language_model: nn.Module | None = None  # the decoder, if it can be fed images
        self.speedups: set[Speedup] = set()  # those that its forward pass has
        self.turned_off: set[Speedup] = set()  # by the self-check
        self.make_reference: Callable[[Sequence[int]], Reference] | None = None  # as verification made it
        self.passed_checks: set[frozenset[Speedup | str]] = set()  # what each self-check that passed covered
        self.failed_checks: dict[Hashable, str] = {}  # the settings with which nothing helped, and why

    @property
    def copied_bytes(self) -> int:
        """The most bytes of weights that a pass gathers or widens at once."""
        return 0

    def reference(self, prompts: Sequence[int]) -> Reference:
        """The model's own logits for two sequences that begin with prompts of these lengths."""
        assert self.make_reference is not None
        return self.make_reference(prompts)

    def rotary_tables(self, length: int) -> RotaryTables:
        """The tables that a `Batch` with positions below `length` needs."""
        return {}

    def overwritten(self) -> str | None:
        """The name of a tensor that it has made tables from, and that has been written to since."""
        return None

    def layer_bytes(self, tokens: int) -> int:
        """What one layer holds for so many tokens: a few of its widest results, and of the hidden states."""
        return tokens * self._layer_bytes_per_token

    @functools.cached_property
    def _layer_bytes_per_token(self) -> int:
        model = self.model
        # A rank's share of the vocabulary is not the logits' size, and would pass for a projection's.
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        vocabulary = {weight for end in ends if end is not None for weight in end.parameters()}
        matrices = (weight for weight in model.parameters() if weight.dim() > 1 and weight not in vocabulary)
        sizes = (size for weight in matrices for size in weight.shape[-2:] if size != self.logits_size)
        hidden = self.text_config.hidden_size
        widest = max([hidden, *sizes]) * (getattr(self.text_config, "num_experts_per_tok", None) or 1)
        return int(4 * widest * model.dtype.itemsize + 8 * hidden * torch.float32.itemsize)

    def needs_pacing(self, tokens: int, context: int) -> bool:
        """Whether a prefill's layers, all queued at once, would hold too much. Each reads `context` keys."""
        return False

    @property
    def attends_by_blocks(self) -> bool:
        """Whether its steps can read a list of blocks, and not only whole rows."""
        return self.uses_our_attention and not self.is_sparse and Speedup.BLOCKS not in self.turned_off

    @property
    def sharing_ranks(self) -> int:
        """Those over which a paged cache may be spread, because each would otherwise store the same."""
        is_possible = can_share(self.cache_shapes) and Speedup.SHARED_CACHE not in self.turned_off
        return rank_count(self.model) if is_possible else 1

    @property
    def is_sparse(self) -> bool:
        """Whether some layer attends to chosen or to compressed entries. Its steps then read whole rows."""
        return any(shape.chosen or shape.stride > 1 for shape in self.cache_shapes)

    @property
    def why_no_drafts(self) -> str | None:
        return self.needs.exact_prompts if self.takes_back_drafts else "this model cannot take back a draft"

    def why_no_beams(self, columns: int) -> str | None:
        """The reason that beams cannot share a row of so many columns, or None."""
        if self.is_sparse:
            return "it has sparse attention"
        return "it has recurrent layers" if self.state_shapes else self.needs.exact_prompts

    @abc.abstractmethod
    def forward(self, batch: Batch, store: Store, options: ModelOptions, source: Any = None) -> Tensor | None:
        """Logits, if they are wanted: [B, V] in prefill, or else [B x Q, V]. `source` is an encoder's."""

    def refused_options(self, options: ModelOptions) -> list[str]:
        """The names of those that are on but that this model cannot honour."""
        return options.kernel_options()

    @functools.cached_property
    def cache_shapes(self) -> Sequence[LayerShape]:
        return self._probed[0]

    @functools.cached_property
    def logits_size(self) -> int:
        return self._probed[1]

    @property
    def state_bytes(self) -> int:
        """Of all recurrent layers, for one sequence."""
        return sum(shape.bytes for shape in self.state_shapes.values())

    @property
    def query_heads(self) -> int:
        """This rank's. Some plans leave every head on every rank, and the cache then shows them all."""
        if not self.cache_shapes:
            return 1
        config = self.text_config
        groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        is_shared = all(shape.heads < groups for shape in self.cache_shapes if shape.value_size)
        return int(config.num_attention_heads) // (rank_count(self.model) if is_shared else 1)

    @property
    def windows_read(self) -> list[int | None]:
        """Each window that a layer reads, widest first. None stands for the whole context."""
        windows = {shape.window for shape in self.cache_shapes} or {None}
        return sorted(windows, key=lambda window: -(window or math.inf))

    @functools.cached_property
    def _probed(self) -> tuple[list[LayerShape], int]:
        """The cache's shapes and the logits' size, found by running one token."""
        zero = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
        probe = ShapeProbe()
        with without_adapter_names(self.model):
            logits = self.forward(Batch(zero, zero, length=1, fresh=True), probe, ModelOptions())
        assert logits is not None
        return probe.shapes, logits.shape[1]


class _HeadReached(Exception):
    """Ends a forward pass whose logits nobody wants."""


class DecoderOnlyBackend(ModelBackend):
    """Calls the model's own forward pass, with overrides on its layers."""

    def __init__(self, model: PreTrainedModel, description: Description) -> None:
        super().__init__(model)
        self.layers = [model.get_submodule(path) for path in description.layer_paths]
        self.reaches = description.reaches
        # A layer that hands its keys and values to later ones cannot be left out.
        is_sharing = any(call.source is not None for call in description.attention_calls)
        self.repeated_layers = {} if is_sharing else repeated_layers(self.layers, self.reaches)

    def _has_stock_shapes(self, description: Description) -> bool:
        own = {index: shape[:3] for index, shape in description.own_shapes.items()}
        return not description.states and own == {i: shape[:3] for i, shape in enumerate(self.cache_shapes)}

    def needs_pacing(self, tokens: int, context: int) -> bool:
        gathered = context * sum(shape.bytes_per_token for shape in self.cache_shapes)
        return len(self.layers) * self.layer_bytes(tokens) + gathered > QUEUED_BYTES

    def give_masks(self, batch: Batch, overrides: Overrides) -> dict[Reach, Tensor]:
        """Replace each layer's mask by ours for its reach, and return them."""
        masks = {reach: batch.mask(self.model.dtype, reach) for reach in dict.fromkeys(self.reaches)}
        for layer, reach in zip(self.layers, self.reaches, strict=True):
            overrides.argument(layer, "attention_mask", lambda _, mask=masks[reach]: mask)  # type: ignore[misc]
        return masks

    def call_model(
        self, batch: Batch, options: ModelOptions, overrides: Overrides, **kwargs: object
    ) -> ModelOutput | None:
        """The model's output, or None if no logits are wanted."""

        def at_head(args: tuple[Tensor, ...], kwargs: dict[str, object]) -> Arguments:
            if batch.is_prefill:
                end_region()  # so that a chunk's recipes are the same with and without the head
            if batch.head_tap is not None:
                batch.head_tap.states = args[0]
            if not batch.wants_logits:
                raise _HeadReached
            # Trimming happens here, so that what follows the head still runs.
            states = batch.pick_last(args[0]) if options.trim_logits else args[0]
            return (states, *args[1:]), kwargs

        if batch.rehearsal:
            skip_layers(self.layers, self.repeated_layers, overrides)
        if batch.is_paced:
            pace_layers(self.layers, overrides)
        separate_layers(self.layers, overrides)
        if (head := self.model.get_output_embeddings()) is not None:
            overrides.arguments(head, at_head)
        bypass_graph_wrappers(self.model, overrides)  # captures cannot nest
        inputs = {"input_ids": batch.tokens} if batch.embeds is None else {"inputs_embeds": batch.embeds}
        arguments = {**inputs, "return_dict": True, **kwargs}
        if batch.head_tap is not None:
            tap_head(batch.head_tap, self.model, self.layers, arguments, overrides)
        try:
            return self.model(**arguments)
        except _HeadReached:
            return None
