"""The step's stand-ins for the processors that Whisper's own `generate()` passes to ours."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import generation as hf
from transformers.generation.logits_process import WhisperNoSpeechDetection

from optimum_gen_hpu.execution.plans import Chunk
from optimum_gen_hpu.execution.results import Scored
from optimum_gen_hpu.sampling.rows import Row
from optimum_gen_hpu.sampling.rules import NEVER, Rule, TimestampRules

from .call import GenerateCall

SUPPRESSORS = {
    hf.SuppressTokensLogitsProcessor: "suppress_tokens",
    hf.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}


class StandIns:
    """The step does the work of all of a call's processors, or else of none."""

    def __init__(self, call: GenerateCall, is_allowed: bool) -> None:
        given = list(call.named.get("logits_processor", ()))
        self.processors = given if is_allowed and _has_stand_ins(given, call) else []
        self._suppressors = [processor for processor in self.processors if type(processor) in SUPPRESSORS]

    @property
    def options_replaced(self) -> list[str]:
        """A processor takes the place of the built-in one of its class."""
        return [SUPPRESSORS[type(processor)] for processor in self._suppressors]

    def tensors(self) -> list[Tensor]:
        """The suppressed tokens, which must be read from the device."""
        return [getattr(processor, SUPPRESSORS[type(processor)]) for processor in self._suppressors]

    def apply(self, row: Row, suppressed: Sequence[Tensor], width: int, vocab_size: int) -> Row:
        """`suppressed` are the `tensors` on the host. A `begin_index` counts the padded `width`."""
        padding = width - len(row.history)
        rules = list(row.rules)
        for processor, ids in zip(self._suppressors, suppressed, strict=True):
            start, end = 0, NEVER
            if hasattr(processor, "begin_index"):
                start = processor.begin_index - padding
                end = start + 1
            rules += [Rule(int(id_), start=start, end=end) for id_ in ids.tolist() if 0 <= id_ < vocab_size]
        processor = self._of_class(hf.WhisperTimeStampLogitsProcessor)
        timestamps = None if processor is None else _timestamp_rules(processor, padding)
        return dataclasses.replace(row, rules=rules, timestamps=timestamps)

    def no_speech_scorer(self, width: int) -> "NoSpeechScorer | None":
        detector = self._of_class(WhisperNoSpeechDetection)
        return detector and NoSpeechScorer(detector, width)

    def _of_class(self, kind: type) -> hf.LogitsProcessor | None:
        return next((processor for processor in self.processors if type(processor) is kind), None)


class NoSpeechScorer:
    """The prefill scores the no-speech token, where the detector would run the whole model once more."""

    def __init__(self, detector: WhisperNoSpeechDetection, width: int) -> None:
        self._detector = detector
        self._from_end = width - detector.begin_index + detector.start_of_trans_offset

    def scoring(self, chunk: Chunk) -> Chunk:
        position = max(len(chunk.tokens) - self._from_end, 0)
        return chunk._replace(first_scored=position, scored=[self._detector.no_speech_token])

    def take(self, chunks: Sequence[Chunk], scores: Sequence[Scored]) -> None:
        """An encoder-decoder model's prompts are all in one prefill, in order."""
        self._detector._no_speech_prob = torch.from_numpy(np.exp([row.logprobs[0, 0] for row in scores]))


def averaging_on_host(average: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Given tokens on the device, Whisper's mean log-probability reads them one at a time."""
    return lambda scores, tokens, *args, **kwargs: average(scores, tokens.cpu(), *args, **kwargs)


def noting_who_asks(set_outputs: Callable[..., bool]) -> Callable[..., bool]:
    """For its `logprob_threshold`, Whisper asks for a full output even if the user has not."""

    def set_and_note(*, generation_config: hf.GenerationConfig, **arguments: object) -> bool:
        user_asks = set_outputs(generation_config=generation_config, **arguments)
        generation_config._is_for_whisper_alone = not user_asks
        return user_asks

    return set_and_note


def is_for_whisper_alone(call: GenerateCall) -> bool:
    """Whether only Whisper reads the full output. It gets no cache, which it would fill and then drop."""
    return getattr(call.config, "_is_for_whisper_alone", False)


def _has_stand_ins(processors: Sequence[object], call: GenerateCall) -> bool:
    kinds = [type(processor) for processor in processors]
    # The timestamp rules weigh the scores, so they must follow every ban.
    if kinds and kinds[-1] is hf.WhisperTimeStampLogitsProcessor:
        kinds.pop()
    if WhisperNoSpeechDetection in kinds and "decoder_input_ids" in call.model_inputs:
        kinds.remove(WhisperNoSpeechDetection)
    return set(kinds) <= SUPPRESSORS.keys()


def _timestamp_rules(processor: hf.WhisperTimeStampLogitsProcessor, padding: int) -> TimestampRules:
    initial = processor.max_initial_timestamp_index
    return TimestampRules(
        begin=processor.begin_index - padding,
        first_timestamp=processor.timestamp_begin,
        text_end=processor.eos_token_id,
        last_initial=NEVER if initial is None else processor.timestamp_begin + initial,
        by_mass=bool(processor._detect_timestamp_from_logprob),
    )
