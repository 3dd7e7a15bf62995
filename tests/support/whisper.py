"""Gives the tiny Whisper timestamps. The oracle process imports this."""

import torch

NO_TIMESTAMPS = 75
TINY = {"is_multilingual": True, "lang_to_id": {"<|en|>": 71}, "task_to_id": {"transcribe": 72}}
TINY |= {"no_timestamps_token_id": NO_TIMESTAMPS, "max_initial_timestamp_index": 5, "prev_sot_token_id": 73}
TINY |= {"eos_token_id": 70, "pad_token_id": 70, "suppress_tokens": [9, 71, 72], "_from_model_config": False}


def transcribe(model, features, options):
    """The tokens, and the probabilities of no speech that each window's detector found."""
    vars(model.generation_config).update(TINY)
    found = []
    need_fallback = model._need_fallback

    def note(sequence, outputs, index, processors, *arguments):
        found.append(float(processors[0].no_speech_prob[index]))
        return need_fallback(sequence, outputs, index, processors, *arguments)

    model._need_fallback = note if "no_speech_threshold" in options else need_fallback
    mask = torch.ones(len(features), features.shape[2], dtype=torch.long, device=model.device)
    output = model.generate(features.to(model.device), attention_mask=mask, language="en", **options)
    del model._need_fallback
    return output.tolist(), found
