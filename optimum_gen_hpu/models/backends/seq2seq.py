"""The backend for encoder-decoder models. Their own code runs, on our cache and on a stored `Source`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedModel

from optimum_gen_hpu.attention.access import ShapeProbe, Store
from optimum_gen_hpu.attention.functions import Scoring, additive, attend, within_workspace
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_parameters
from optimum_gen_hpu.models.inspect.reference import LENGTH, Reference, check_sequences
from optimum_gen_hpu.models.patches.attention import hides_nothing, is_pluggable, plug
from optimum_gen_hpu.models.patches.cache_view import CacheView, Update
from optimum_gen_hpu.models.patches.head import HeadTap, tap_head
from optimum_gen_hpu.models.patches.layers import separate_layers
from optimum_gen_hpu.models.patches.overrides import Arguments, Overrides
from optimum_gen_hpu.models.patches.positions import PositionEmbeddings, feed_distances, relative_biases
from optimum_gen_hpu.models.patches.rewrites import bypass_graph_wrappers
from optimum_gen_hpu.models.quant.weights import inputs_unrounded
from optimum_gen_hpu.runtime.tracing import Args, Kwargs, end_region

from .base import Batch, ModelBackend, ModelOptions, Speedup
from .fused import FusedKernels

_SOURCE_TOKENS = 5  # of the example's LENGTH columns; the others are padding
# What an attention function may be given beside its mask and its bias, and ours can do without.
_PLAIN_SETTINGS = {"scaling", "position_bias", "use_cache", "is_causal", "return_dict"}


class Source:
    """What the encoder leaves for the decoder, in buffers that stay put from call to call."""

    def __init__(self, shapes: Sequence[LayerShape], slots: int, length: int, device: torch.device) -> None:
        def zeros(shape: LayerShape) -> Tensor:
            return torch.zeros(slots, shape.heads, length, shape.key_size, dtype=shape.dtype, device=device)

        self.layers = [(zeros(shape), zeros(shape)) for shape in shapes]
        self.mask = torch.zeros(slots, 1, 1, length, dtype=shapes[0].dtype, device=device)


class _SourceLayer(NamedTuple):
    """As a layer of transformers' cache. Its rows are cut only in the region that reads them."""

    buffers: tuple[Tensor, Tensor]
    rows: int

    @property
    def keys(self) -> Tensor:
        return self.buffers[0][: self.rows]

    @property
    def values(self) -> Tensor:
        return self.buffers[1][: self.rows]


class _CrossAttention(NamedTuple):
    module: nn.Module
    states_name: str  # the keywords by which it takes the encoder's output, and the cache
    cache_name: str


class _Stack:
    """An encoder or a decoder."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.layers = list(next(each for each in module.modules() if isinstance(each, nn.ModuleList)))
        self.attentions = [each for each in module.modules() if is_pluggable(each) and hides_nothing(each)]
        self.biased = relative_biases(module)

    def apply(self, overrides: Overrides, mask: Tensor, source_mask: Tensor | None, fused: bool) -> None:
        """Gives the layers our attention where they can take it, and these additive masks."""
        width = mask.shape[3] if source_mask is None else mask.shape[2]
        arguments = {"attention_mask": mask, "encoder_attention_mask": source_mask}
        # T5's first layer would make the biases for all, and so have a recipe of its own.
        shares_biases = "position_bias" in forward_parameters(self.layers[0])
        if shares_biases:
            bias = self.biased[0].compute_bias(width, mask.shape[3])
            arguments |= {"position_bias": bias + mask, "encoder_decoder_position_bias": source_mask}
        for name, value in arguments.items():
            if value is not None:
                given = value if self.attentions else value.expand(-1, -1, width, -1)  # some check its shape
                for layer in self.layers:
                    overrides.argument(layer, name, lambda _, given=given: given)  # type: ignore[misc]
        for module in self.attentions:
            plug(module, functools.partial(_attend, fused, shares_biases), overrides)


def _attend(
    fused: bool,
    bias_has_mask: bool,
    _: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Any,
    settings: dict[str, Any],
) -> Tensor:
    for name, value in settings.items():
        if name not in _PLAIN_SETTINGS and (isinstance(value, Tensor) or value):
            raise Refusal(f"its attention takes `{name}`")
    if (bias := settings.get("position_bias")) is not None:
        mask = bias if bias_has_mask else bias + mask
    scoring = Scoring(settings.get("scaling") or query.shape[3] ** -0.5, fused)
    mask = mask.to(query.dtype)
    return within_workspace(
        lambda some, own: [attend(some, keys, values, own, scoring)], query, keys.shape[2], mask
    )[0]


class _Projected(Exception):
    """Ends a cross-attention that has made its keys and values."""


class Seq2SeqBackend(ModelBackend):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._takes_text = model.main_input_name == "input_ids"
        self._encoder = _Stack(model.get_encoder())
        self._decoder = _Stack(model.get_decoder())
        self._positions = PositionEmbeddings(self._decoder.module)
        self._fused = FusedKernels(self._decoder.module, attentions=())
        self.speedups = self._fused.speedups | ({Speedup.ATTENTION} if self._decoder.attentions else set())
        self._cross_attentions: list[_CrossAttention] = []
        self._survey()

    def _survey(self) -> None:
        """Watches one token, for the cache's shapes and for the modules that project the encoder's output."""
        model = self.model
        states = torch.zeros(1, 1, self.text_config.hidden_size, dtype=model.dtype, device=model.device)
        readers: list[_CrossAttention] = []  # the last one to begin is the innermost
        own, cross = ShapeProbe(), ShapeProbe()

        def note_reader(module: nn.Module, args: Args, kwargs: Kwargs) -> Arguments:
            names = {id(value): name for name, value in kwargs.items()}
            if id(states) in names and id(cache) in names:
                readers.append(_CrossAttention(module, names[id(states)], names[id(cache)]))
            return args, kwargs

        def note_projection(layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            self._cross_attentions += readers[-1:]
            return cross.update(layer, keys, values)

        cache = _cache(CacheView(1, 1, own.update, None), note_projection)
        with Overrides() as overrides:
            for module in self._decoder.module.modules():
                overrides.arguments(module, functools.partial(note_reader, module))
            tokens = torch.zeros(1, 1, dtype=torch.long, device=model.device)
            mask = states.new_zeros(1, 1, 1, 1)
            self.logits_size = self._call(overrides, tokens, states, mask, cache).shape[-1]
        self.cache_shapes = own.shapes
        if own.shapes != cross.shapes or not len(own.shapes) == len(self._cross_attentions) > 0:
            raise Refusal("its layers do not each cache their own tokens and the encoder's output alike")
        if self.logits_size != self.text_config.vocab_size:
            raise Refusal("its encoder and its decoder have vocabularies of different sizes")

    def reference(self, prompts: Sequence[int]) -> Reference:
        """The model's own passes with no cache. Each row attends to `example_source`, without its padding."""
        device = self.model.device
        sequences = [
            self._with_token(each, 0, "decoder_start_token_id") for each in check_sequences(self.model)
        ]
        inputs, _, encoded = self.example_source(2)
        inputs = inputs[:, :_SOURCE_TOKENS].contiguous().to(device)
        with inputs_unrounded(), Overrides() as overrides:
            states = inputs if encoded else self.encode(inputs, None)
            logits = self._call(overrides, torch.tensor(sequences, device=device), states, None, None)
        return Reference(self.model, sequences, logits)

    def example_source(self, rows: int) -> tuple[Tensor, Tensor, bool]:
        """The arguments of `fill_source`, on the host, for rows that are alike.

        A sound would be long, and we change nothing in its encoder, so that one's output is made up.
        """
        visible = (torch.arange(LENGTH, device="cpu") < _SOURCE_TOKENS).repeat(rows, 1)
        if self._takes_text:
            text = self._with_token(check_sequences(self.model)[1], _SOURCE_TOKENS - 1, "eos_token_id")
            return torch.tensor([text] * rows, device="cpu"), visible, False
        states = (torch.arange(LENGTH * self.text_config.hidden_size, device="cpu") * 2.4).sin()
        return states.view(1, LENGTH, -1).repeat(rows, 1, 1).to(self.model.dtype), visible, True

    def _with_token(self, tokens: list[int], at: int, name: str) -> list[int]:
        """Without the special tokens that it was trained with, BART magnifies rounding several times."""
        token = getattr(self.text_config, name, None)
        if isinstance(token, int) and 0 <= token < self.logits_size:
            return [*tokens[:at], token, *tokens[at + 1 :]]
        return tokens

    def forward(
        self, batch: Batch, store: Store, options: ModelOptions, source: Source | None = None
    ) -> Tensor:
        def at_head(args: Args, kwargs: Kwargs) -> Arguments:
            if batch.head_tap is not None:
                batch.head_tap.states = args[0]
            return (batch.pick_last(args[0]) if options.trim_logits else args[0], *args[1:]), kwargs

        assert source is not None
        rows, width = batch.tokens.shape
        length = batch.feigned_length or batch.length
        cache = _cache(CacheView(width, length, store.update, None), None, source, rows)
        mask = batch.mask(self.model.dtype)
        # The layers read neither of these, but the model checks their shapes.
        states = mask.new_zeros(()).expand(rows, 1, self.text_config.hidden_size)
        blank = mask.new_zeros(()).expand(rows, 1, width, length)
        with Overrides() as overrides:
            self._feed_positions(batch, overrides)
            fused = batch.is_prefill and Speedup.ATTENTION not in self.turned_off
            self._decoder.apply(overrides, mask, source.mask[:rows], fused)
            self._fused.apply(overrides, options, batch.positions, self.turned_off)
            overrides.arguments(self.model.get_output_embeddings(), at_head)
            logits = self._call(overrides, batch.tokens, states, blank, cache, batch.head_tap)
        return batch.pick_last(logits).flatten(0, 1)

    def _feed_positions(self, batch: Batch, overrides: Overrides) -> None:
        self._positions.feed(overrides, batch.positions)
        if not batch.fresh:
            self._positions.feed_counters(overrides, batch.positions)
        if self._decoder.biased:
            distances = (batch.positions[:, :, None] - batch.key_positions()[:, None]).clamp(min=0)
            for module in self._decoder.biased:
                feed_distances(module, overrides, distances)

    def _call(
        self,
        overrides: Overrides,
        tokens: Tensor,
        states: Tensor,
        mask: Tensor | None,
        cache: EncoderDecoderCache | None,
        tap: HeadTap | None = None,
    ) -> Tensor:
        """The decoder's logits."""
        arguments = {
            "decoder_input_ids": tokens,
            "decoder_attention_mask": mask,
            "encoder_outputs": (states,),
            versions.CACHE_NAME: cache,
            "use_cache": cache is not None,
            "return_dict": True,
        }
        separate_layers(self._decoder.layers, overrides)
        bypass_graph_wrappers(self.model, overrides)
        if tap is not None:
            tap_head(tap, self.model, self._decoder.layers, arguments, overrides)
        return self.model(**arguments).logits

    def encode(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """`mask` is additive, [B, 1, 1, S]. The model would read one of its own on the host."""
        name = (
            "inputs_embeds" if self._takes_text and inputs.is_floating_point() else self.model.main_input_name
        )
        with Overrides() as overrides:
            if mask is not None:
                self._encoder.apply(overrides, mask, None, Speedup.ATTENTION not in self.turned_off)
            separate_layers(self._encoder.layers, overrides)
            bypass_graph_wrappers(self.model, overrides)
            return self._encoder.module(**{name: inputs})[0]

    def fill_source(self, source: Source, inputs: Tensor, visible: Tensor, encoded: bool) -> None:
        """Run the encoder, unless `inputs` is its output, and project that for every decoder layer."""

        def keep(layer: int, *projected: Tensor) -> NoReturn:
            for buffer, part in zip(source.layers[layer], projected, strict=True):
                buffer.index_copy_(0, slots, part)
            raise _Projected

        mask = additive(visible[:, None, None, :], self.model.dtype)
        states = inputs if encoded else self.encode(inputs, mask if self._takes_text else None)
        slots = torch.arange(states.shape[0], device=states.device)
        source.mask.index_copy_(0, slots, mask.to(source.mask.dtype))
        for module, states_name, cache_name in self._cross_attentions:
            end_region()
            cache = _cache(CacheView(1, 1, None, None), keep)
            with contextlib.suppress(_Projected):
                module(states[:, :1], **{states_name: states, cache_name: cache})


def _cache(
    own: CacheView, project: Update | None, source: Source | None = None, rows: int = 0
) -> EncoderDecoderCache:
    """Cross-attention reads the `source` if there is one, and else hands its keys and values to `project`."""
    cross = CacheView(0, 1, project, None)
    cross.layers = [_SourceLayer(buffers, rows) for buffers in (source.layers if source else ())]
    return EncoderDecoderCache(own, cross)
