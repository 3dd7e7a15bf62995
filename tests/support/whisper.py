"""Gives the tiny Whisper timestamps. The oracle process imports this."""

import torch

NO_TIMESTAMPS = 75
TINY = {"is_multilingual": True, "lang_to_id": {"<|en|>": 71}, "task_to_id": {"transcribe": 72}}
TINY |= {"no_timestamps_token_id": NO_TIMESTAMPS, "max_initial_timestamp_index": 5, "prev_sot_token_id": 73}
TINY |= {"eos_token_id": 70, "pad_token_id": 70, "suppress_tokens": [9, 71, 72], "_from_model_config": False}


class _FallbackSpy:
    """Notes the probability of no speech that each window's detector found."""

    def __init__(self, need_fallback):
        self._need_fallback = need_fallback
        self.found = []

    def __call__(self, sequence, outputs, index, processors, *arguments):
        if hasattr(processors[0], "no_speech_prob"):
            self.found.append(float(processors[0].no_speech_prob[index]))
        return self._need_fallback(sequence, outputs, index, processors, *arguments)


def transcribe(model, features, options):
    """The tokens, and each window's probability of no speech."""
    vars(model.generation_config).update(TINY)
    # A model keeps its spy. A new one would count as a change to the model, and cost a capture and two waits.
    if "_need_fallback" not in vars(model):
        model._need_fallback = _FallbackSpy(model._need_fallback)
    found = model._need_fallback.found = []
    mask = torch.ones(len(features), features.shape[2], dtype=torch.long, device=model.device)
    output = model.generate(features.to(model.device), attention_mask=mask, language="en", **options)
    return output.tolist(), found
