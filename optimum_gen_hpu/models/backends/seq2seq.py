"""The backend for encoder-decoder models.

Their decoders take one position for the whole batch from a cache's length, and each release and
optimum-habana do so differently. Their layers' weights are laid out alike everywhere, so we run those.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.attention.access import Store
from optimum_gen_hpu.attention.functions import Scoring, additive, attend
from optimum_gen_hpu.cache.layout import LayerShape
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.models.inspect.reference import LENGTH, Reference, check_sequences
from optimum_gen_hpu.models.patches.layers import separate_layers
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.quant.weights import inputs_unrounded
from optimum_gen_hpu.runtime.tracing import end_region

from .base import Batch, ModelBackend, ModelOptions, Speedup

KeysValues = tuple[Tensor, Tensor]


class Source:
    """What the encoder leaves for the decoder, in buffers that stay put from call to call."""

    def __init__(self, shapes: Sequence[LayerShape], slots: int, length: int, device: torch.device) -> None:
        def zeros(shape: LayerShape) -> Tensor:
            return torch.zeros(slots, shape.heads, length, shape.key_size, dtype=shape.dtype, device=device)

        self.layers = [(zeros(shape), zeros(shape)) for shape in shapes]
        self.mask = torch.zeros(slots, 1, 1, length, dtype=shapes[0].dtype, device=device)


@dataclasses.dataclass
class _Attention:
    """One attention module's projections."""

    query: nn.Module
    key: nn.Module
    value: nn.Module
    output: nn.Module
    head_size: int
    scale: float

    def keys_values(self, states: Tensor) -> KeysValues:
        return self._split(self.key(states)), self._split(self.value(states))

    def attend(self, states: Tensor, keys_values: KeysValues, mask: Tensor, fused: bool) -> Tensor:
        query = self._split(self.query(states))
        mixed = attend(query, *keys_values, mask.to(query.dtype), Scoring(self.scale, fused))
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(2, (-1, self.head_size)).transpose(1, 2)


@dataclasses.dataclass
class _Pass:
    """One pass over a stack. An encoder has no store and no source."""

    mask: Tensor
    store: Store | None = None
    source: Source | None = None
    fused: bool = True  # whether attention uses the kernel, which a decode step does not

    def self_attention(self, layer: int, attention: _Attention) -> Callable[[Tensor], Tensor]:
        def run(states: Tensor) -> Tensor:
            keys_values = attention.keys_values(states)
            if self.store is not None:
                keys_values = self.store.update(layer, *keys_values)
            return attention.attend(states, keys_values, self.mask, self.fused)

        return run

    def cross_attention(self, layer: int, attention: _Attention) -> Callable[[Tensor], Tensor]:
        def run(states: Tensor) -> Tensor:
            assert self.source is not None
            rows = states.shape[0]
            keys, values = self.source.layers[layer]
            return attention.attend(states, (keys[:rows], values[:rows]), self.source.mask[:rows], self.fused)

        return run


class Seq2SeqBackend(ModelBackend):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.speedups = {Speedup.ATTENTION}

    def reference(self, prompts: Sequence[int]) -> Reference:
        """Runs the decoder with no cache and no kernel. Each row attends to `example_source`."""
        device = self.model.device
        sequences = check_sequences(self.model)
        source = Source(self.cache_shapes, 2, LENGTH, device)
        states, visible = self.example_source(2)
        with inputs_unrounded():
            self.fill_source(source, states.to(device), visible.to(device), encoded=True)
            positions = torch.arange(LENGTH, device=device).repeat(2, 1)
            batch = Batch(torch.tensor(sequences, device=device), positions, LENGTH, fresh=True)
            run = _Pass(batch.mask(self.model.dtype), None, source, fused=False)
            logits = self.head(self.decode(batch, run))
        return Reference(self.model, sequences, logits)

    def example_source(self, rows: int) -> tuple[Tensor, Tensor]:
        """On the host: a made-up output of the encoder, and which of its columns are visible."""
        states = (torch.arange(LENGTH * self.text_config.hidden_size, device="cpu") * 2.4).sin()
        visible = torch.ones(rows, LENGTH, dtype=torch.bool, device="cpu")
        return states.view(1, LENGTH, -1).repeat(rows, 1, 1).to(self.model.dtype), visible

    def forward(
        self, batch: Batch, store: Store, options: ModelOptions, source: Source | None = None
    ) -> Tensor:
        fused = batch.is_prefill and Speedup.ATTENTION not in self.turned_off
        states = self.decode(batch, _Pass(batch.mask(self.model.dtype), store, source, fused))
        if batch.head_tap is not None:
            batch.head_tap.states = states
            batch.head_tap.run = self.head
        logits = self.head(batch.pick_last(states) if options.trim_logits else states)
        return batch.pick_last(logits).flatten(0, 1)

    def fill_source(self, source: Source, inputs: Tensor, visible: Tensor, encoded: bool) -> None:
        """Run the encoder, unless `inputs` is its output, and project that for every decoder layer."""
        mask = additive(visible[:, None, None, :], self.model.dtype)
        fused = Speedup.ATTENTION not in self.turned_off
        states = inputs if encoded else self.encode(inputs, _Pass(mask, fused=fused))
        slots = torch.arange(states.shape[0], device=states.device)
        source.mask.index_copy_(0, slots, mask.to(source.mask.dtype))
        for buffers, attention in zip(source.layers, self.cross_attentions(), strict=True):
            end_region()
            for buffer, projected in zip(buffers, attention.keys_values(states), strict=True):
                buffer.index_copy_(0, slots, projected)

    @abc.abstractmethod
    def encode(self, inputs: Tensor, run: _Pass) -> Tensor: ...

    @abc.abstractmethod
    def decode(self, batch: Batch, run: _Pass) -> Tensor: ...

    @abc.abstractmethod
    def cross_attentions(self) -> list[_Attention]: ...

    def head(self, states: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(states)


class T5Backend(Seq2SeqBackend):
    def encode(self, inputs: Tensor, run: _Pass) -> Tensor:
        stack = self.model.encoder
        states = inputs if inputs.is_floating_point() else stack.embed_tokens(inputs)
        positions = torch.arange(states.shape[1], device=states.device)[None]
        return self._run_stack(stack, states, positions[:, None] - positions[:, :, None], run)

    def decode(self, batch: Batch, run: _Pass) -> Tensor:
        stack = self.model.decoder
        distances = batch.key_positions()[:, None] - batch.positions[:, :, None]
        return self._run_stack(stack, stack.embed_tokens(batch.tokens), distances, run)

    def cross_attentions(self) -> list[_Attention]:
        return [self._attention(block.layer[1].EncDecAttention) for block in self.model.decoder.block]

    def head(self, states: Tensor) -> Tensor:
        config = self.model.config
        return super().head(states * config.d_model**-0.5 if versions.t5_scales_output(config) else states)

    def _run_stack(self, stack: PreTrainedModel, states: Tensor, distances: Tensor, run: _Pass) -> Tensor:
        """`distances` [B, Q, length] go from each query to each key."""
        bias = self._position_bias(stack, distances)
        run = dataclasses.replace(run, mask=run.mask + bias)
        for i, block in enumerate(stack.block):
            end_region()
            own = block.layer[0]
            sublayer = run.self_attention(i, self._attention(own.SelfAttention))
            states = _clamp_half(states + sublayer(own.layer_norm(states)))
            if run.source is not None:
                cross = block.layer[1]
                sublayer = run.cross_attention(i, self._attention(cross.EncDecAttention))
                states = _clamp_half(states + sublayer(cross.layer_norm(states)))
            states = _clamp_half(block.layer[-1](states))
        end_region()
        return stack.final_layer_norm(states)

    @staticmethod
    def _position_bias(stack: PreTrainedModel, distances: Tensor) -> Tensor:
        """[B, heads, Q, length]"""
        owner = stack.block[0].layer[0].SelfAttention
        buckets = owner._relative_position_bucket(
            distances,
            bidirectional=not owner.is_decoder,
            num_buckets=owner.relative_attention_num_buckets,
            max_distance=owner.relative_attention_max_distance,
        )
        return owner.relative_attention_bias(buckets).permute(0, 3, 1, 2)

    @staticmethod
    def _attention(module: Any) -> _Attention:
        return _Attention(module.q, module.k, module.v, module.o, module.key_value_proj_dim, scale=1.0)


class BartBackend(Seq2SeqBackend):
    def encode(self, inputs: Tensor, run: _Pass) -> Tensor:
        stack = self.model.model.encoder
        states = inputs if inputs.is_floating_point() else stack.embed_tokens(inputs)
        positions = torch.arange(states.shape[1], device=states.device)
        return self._run_stack(stack, states, positions, run)

    def decode(self, batch: Batch, run: _Pass) -> Tensor:
        stack = self.model.model.decoder
        return self._run_stack(stack, stack.embed_tokens(batch.tokens), batch.positions, run)

    def cross_attentions(self) -> list[_Attention]:
        return [self._attention(layer.encoder_attn) for layer in self.model.model.decoder.layers]

    def head(self, states: Tensor) -> Tensor:
        return super().head(states) + self.model.final_logits_bias

    def _run_stack(self, stack: PreTrainedModel, states: Tensor, positions: Tensor, run: _Pass) -> Tensor:
        table = stack.embed_positions
        states = stack.layernorm_embedding(states + torch.embedding(table.weight, positions + table.offset))
        for norm, sublayer in self._sublayers(stack, run):
            states = norm(states + sublayer(states))
        return states

    def _sublayers(
        self, stack: PreTrainedModel, run: _Pass
    ) -> Iterator[tuple[nn.Module, Callable[[Tensor], Tensor]]]:
        """Each sublayer with its norm. The caller runs one before it asks for the next."""
        for i, layer in enumerate(stack.layers):
            end_region()
            yield layer.self_attn_layer_norm, run.self_attention(i, self._attention(layer.self_attn))
            if run.source is not None:
                cross_attention = run.cross_attention(i, self._attention(layer.encoder_attn))
                yield layer.encoder_attn_layer_norm, cross_attention
            yield layer.final_layer_norm, _feed_forward(layer)
        end_region()

    @staticmethod
    def _attention(module: Any) -> _Attention:
        projections = module.q_proj, module.k_proj, module.v_proj, module.out_proj
        return _Attention(*projections, module.head_dim, module.scaling)


class WhisperBackend(BartBackend):
    """BART's layers with the norms first, behind an audio encoder whose input has a fixed length."""

    head = Seq2SeqBackend.head

    def encode(self, inputs: Tensor, run: _Pass) -> Tensor:
        encoder = self.model.model.encoder
        with Overrides() as overrides:
            separate_layers(encoder.layers, overrides)
            return encoder(inputs)[0]

    def _run_stack(self, stack: PreTrainedModel, states: Tensor, positions: Tensor, run: _Pass) -> Tensor:
        states = states + torch.embedding(stack.embed_positions.weight, positions)
        for norm, sublayer in self._sublayers(stack, run):
            states = states + sublayer(norm(states))
        return stack.layer_norm(states)


def _feed_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    return lambda states: layer.fc2(layer.activation_fn(layer.fc1(states)))


def _clamp_half(states: Tensor) -> Tensor:
    """T5's activations overflow float16."""
    limit = torch.finfo(torch.float16).max - 1000
    return states.clamp(-limit, limit) if states.dtype == torch.float16 else states
