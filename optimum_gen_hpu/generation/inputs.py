"""A call's input tensors, read in one wait, checked, and rid of their padding.

All work on them happens on the host: on the device, every new input shape would compile a recipe.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from optimum_gen_hpu import checks
from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.media_encoder import MediaEncoder, placeholder_ids
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime

from .call import CACHE_NAMES, GenerateCall


@dataclass
class Ragged:
    """Host values of [B, W, ...], and which of the W are not padding."""

    values: Tensor
    real: np.ndarray

    @property
    def lengths(self) -> list[int]:
        return self.real.sum(1).tolist()

    def lists(self) -> list[list[int]]:
        return [row[real].tolist() for row, real in zip(self.values.numpy(), self.real, strict=True)]

    def repeated(self, times: int) -> "Ragged":
        return Ragged(self.values.repeat_interleave(times, 0), self.real.repeat(times, 0))

    def padded(self, rows: int, width: int) -> Tensor:
        """[rows, width, ...] with zeros on the right and below."""
        return self.parts([(row, 0, length) for row, length in enumerate(self.lengths)], rows, width)

    def parts(self, spans: Sequence[tuple[int, int, int]], rows: int, width: int) -> Tensor:
        """As `padded`, with a line for each (row, start, count) of real values."""
        padded = torch.zeros(rows, width, *self.values.shape[2:], dtype=self.values.dtype, device="cpu")
        for line, (row, start, count) in zip(padded, spans, strict=False):
            columns = np.flatnonzero(self.real[row])[start : start + count]
            line[:count] = self.values[row][torch.from_numpy(columns)]
        return padded


@dataclass
class Prompts:
    """One row per returned sequence, or in beam search per prompt."""

    ids: Ragged  # what the decoder continues, and what the output starts with
    device: torch.device  # where the results go
    embeds: Ragged | None = None  # fed in place of `ids`
    source: Ragged | None = None  # the encoder's input, or its output if `encoded`
    encoded: bool = False

    @property
    def fed(self) -> Ragged:
        return self.embeds or self.ids

    @property
    def unfed_ids(self) -> int:
        """The width of ids that do not stand for the embeddings. transformers' lengths count both."""
        width = self.ids.real.shape[1]
        return 0 if width == self.fed.real.shape[1] else width


def read_prompts(
    model: PreTrainedModel,
    call: GenerateCall,
    extras: Sequence[Tensor],
    runtime: Runtime,
    counters: PassCounters,
) -> tuple[Prompts, list[Tensor]]:
    """`extras` are other tensors that the call needs on the host; they share the wait."""
    given = _named_tensors(model, call)
    device = next(iter(given.values())).device if given else runtime.device
    read = runtime.read([*given.values(), *extras], counters)
    host = dict(zip(given, read, strict=False))
    build = _for_encoder_decoder if model.config.is_encoder_decoder else _for_decoder
    prompts = build(model, call.config, host, device)
    copies = checks.integer("num_return_sequences", call.copies, 1)
    for name in ("ids", "embeds", "source"):
        if getattr(prompts, name) is not None:
            setattr(prompts, name, getattr(prompts, name).repeated(copies))
    return prompts, read[len(given) :]


def encode_media(
    call: GenerateCall, prompts: Prompts, backend: ModelBackend, runtime: Runtime, counters: PassCounters
) -> list[Media | None]:
    """Each row's media, or an empty list for a call without any. A prompt's copies share its media."""
    inputs = call.media_inputs(backend.model)
    if not inputs:
        return []
    if backend.language_model is None:
        raise Refusal(f"the call passes `{next(iter(inputs))}`")
    copies = call.copies
    encoder = MediaEncoder(backend.model, backend.language_model, runtime)
    rows = encoder.encode(
        prompts.ids.values[::copies].contiguous(), prompts.ids.real[::copies], inputs, counters
    )
    return [media for media in rows for _ in range(copies)]


def is_audio(model: PreTrainedModel) -> bool:
    return model.main_input_name == "input_features"


def pad_id(config: GenerationConfig) -> int:
    """What fills a row after its end."""
    for candidate in (config.pad_token_id, config.eos_token_id):
        if ids := id_list(candidate):
            return ids[0]
    return 0


def _named_tensors(model: PreTrainedModel, call: GenerateCall) -> dict[str, Tensor]:
    media = call.media_inputs(model)
    given = {name: value for name, value in call.model_inputs.items() if name not in (*media, *CACHE_NAMES)}
    if "inputs" in call.named:
        if model.main_input_name in given:
            raise ValueError(f"Pass either `inputs` or `{model.main_input_name}`, not both.")
        given = {model.main_input_name: call.named["inputs"], **given}
    if "encoder_outputs" in given and not isinstance(given["encoder_outputs"], Tensor):
        given["encoder_outputs"] = given["encoder_outputs"][0]
    for name, value in given.items():
        if not isinstance(value, Tensor):
            hint = " Unpack a tokenizer's output: generate(**inputs)." if hasattr(value, "keys") else ""
            raise TypeError(f"`{name}` must be a tensor, but is a {type(value).__name__}.{hint}")
    return given


def _for_decoder(
    model: PreTrainedModel, config: GenerationConfig, host: dict[str, Tensor], device: torch.device
) -> Prompts:
    mask = host.get("attention_mask")
    ids = host.get("input_ids")
    if "inputs_embeds" not in host:
        if ids is None and config.bos_token_id is None:
            raise ValueError("The prompt is empty: there are no `input_ids` and no `bos_token_id`.")
        ids = _column([config.bos_token_id]) if ids is None else ids
        return Prompts(_ids("input_ids", ids, _mask_or_guess(ids, mask, config), model), device)
    embeds = _embeds(host["inputs_embeds"], mask, model)
    if ids is None or ids.shape[-1] == 0:
        nothing = np.zeros((len(embeds.real), 0), np.int64)
        return Prompts(Ragged(torch.from_numpy(nothing), nothing > 0), device, embeds)
    # Shorter ids, such as a lone BOS, only begin the output and the history. The mask is the embeddings'.
    history = _ids("input_ids", ids, mask if ids.shape == embeds.real.shape else None, model)
    if len(ids) != len(embeds.real):
        raise ValueError("`input_ids` and `inputs_embeds` must have the same batch size.")
    return Prompts(history, device, embeds)


def _for_encoder_decoder(
    model: PreTrainedModel, config: GenerationConfig, host: dict[str, Tensor], device: torch.device
) -> Prompts:
    source = _source(model, config, host)
    rows = len(source.real)
    start = id_list(config.decoder_start_token_id) or id_list(config.bos_token_id)
    if len(start) not in (1, rows):
        raise ValueError(f"`decoder_start_token_id` must be one id or {rows}, but {len(start)} are set.")
    start_ids = _column(start * (rows // len(start)))
    given = host.get("decoder_input_ids", host.get("input_ids") if "input_features" in host else None)
    mask = None if given is None else host.get("decoder_attention_mask")
    ids = _ids("decoder_input_ids", start_ids if given is None else given, mask, model)
    if len(ids.real) != rows:
        raise ValueError(f"`decoder_input_ids` has {len(ids.real)} rows, but the encoder's input has {rows}.")
    if _lacks_start(model, ids, start_ids):
        ids = Ragged(torch.cat([start_ids, ids.values], 1), np.insert(ids.real, 0, True, axis=1))
    return Prompts(ids, device, source=source, encoded="encoder_outputs" in host)


def _lacks_start(model: PreTrainedModel, ids: Ragged, start_ids: Tensor) -> bool:
    """Whether to put the start id first. Whisper's and Donut's prompts begin with tokens of their own."""
    encoder = getattr(getattr(model.config, "encoder", None), "model_type", "")
    if model.config.model_type == "whisper" or "donut" in f"{type(model).__name__} {encoder}".lower():
        return False
    return all(row[0] != start for row, (start,) in zip(ids.lists(), start_ids.tolist(), strict=True))


def _source(model: PreTrainedModel, config: GenerationConfig, host: dict[str, Tensor]) -> Ragged:
    audio = is_audio(model)
    mask = None if audio else host.get("attention_mask")  # Whisper attends to its padding
    if "encoder_outputs" in host:
        return _embeds(host["encoder_outputs"], mask, model, "encoder_outputs")
    if audio and "input_features" in host:
        return _ragged("input_features", host["input_features"], None, dims=3)
    if "inputs_embeds" in host and "input_ids" in host:
        raise ValueError("Pass either `inputs_embeds` or `input_ids`, not both.")
    if "inputs_embeds" in host:
        return _embeds(host["inputs_embeds"], mask, model)
    if "input_ids" not in host:
        raise ValueError(f"The prompt is empty: there are no `{model.main_input_name}`.")
    mask = _mask_or_guess(host["input_ids"], mask, config) if versions.INFERS_ENCODER_MASK else mask
    return _ids("input_ids", host["input_ids"], mask, model)


def _mask_or_guess(ids: Tensor, mask: Tensor | None, config: GenerationConfig) -> Tensor | None:
    """Without a mask, the pad id marks padding, unless it is also an EOS."""
    pad = id_list(config.pad_token_id)
    return ids != pad[0] if mask is None and pad and pad[0] not in id_list(config.eos_token_id) else mask


def _ids(name: str, ids: Tensor, mask: Tensor | None, model: PreTrainedModel) -> Ragged:
    ragged = _ragged(name, ids, mask, dims=2)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`{name}` must hold integers, but its dtype is {ids.dtype}.")
    real = ids.numpy()[ragged.real]
    size = versions.text_config(model.config).vocab_size
    outside = real[(real < 0) | (real >= size)]
    if outside.size:
        if outside[0] in placeholder_ids(model.config):
            raise Refusal("its placeholder for media lies outside its vocabulary")
        raise ValueError(f"`{name}` holds the id {outside[0]}, outside the vocabulary of {size} tokens.")
    return Ragged(ids.long(), ragged.real)


def _embeds(
    embeds: Tensor, mask: Tensor | None, model: PreTrainedModel, name: str = "inputs_embeds"
) -> Ragged:
    ragged = _ragged(name, embeds, mask, dims=3)
    is_encoded = name == "encoder_outputs"
    size = model.config.hidden_size if is_encoded else model.get_input_embeddings().weight.shape[1]
    if embeds.shape[2] != size or not embeds.is_floating_point():
        raise ValueError(f"`{name}` must hold {size} real numbers per token, but is {tuple(embeds.shape)}.")
    return Ragged(embeds.to(model.dtype), ragged.real)


def _ragged(name: str, values: Tensor, mask: Tensor | None, dims: int) -> Ragged:
    if values.dim() != dims:
        raise ValueError(f"`{name}` must have {dims} dimensions, but its shape is {tuple(values.shape)}.")
    if values.numel() == 0:
        raise ValueError(f"The prompt is empty: `{name}` has the shape {tuple(values.shape)}.")
    if mask is not None and mask.shape != values.shape[:2]:
        raise ValueError(f"The attention mask is {tuple(mask.shape)}, but `{name}` is {tuple(values.shape)}.")
    real = np.ones(values.shape[:2], bool) if mask is None else (mask != 0).numpy()
    if not real.any(1).all():
        raise ValueError(f"The prompt in row {real.any(1).argmin()} is empty: it is all padding.")
    return Ragged(values, real)


def _column(ids: list[int]) -> Tensor:
    return torch.from_numpy(np.array(ids, np.int64)[:, None])
