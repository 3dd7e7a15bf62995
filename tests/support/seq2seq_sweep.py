"""As `sweep`, for each encoder-decoder architecture."""

import copy
from concurrent.futures.process import BrokenProcessPool

import torch
import transformers
from transformers.models.auto import modeling_auto

import optimum_gen_hpu

from .drafts import restless_drafts
from .models import EOS, PAD, load
from .prompts import batch, random_prompts
from .shrinking import POSITIONS
from .step_downs import step_downs
from .sweep import FULL, LOGITS, STACK, backend_or_reason, strict, without_details

TABLE = f"seq2seq {STACK}"
UNTESTED = "Not swept: no tiny config of ours loads in transformers"
_NAMES = {
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}


def _has_an_encoder(family):
    """The same auto classes also load decoders that are fed sounds."""
    return family.endswith("encoder-decoder") or transformers.CONFIG_MAPPING[family]().is_encoder_decoder


FAMILIES = sorted(filter(_has_an_encoder, _NAMES))

PROMPTS = random_prompts(37, 21, 3)
# As the checkpoints of Marian, mBART and NLLB have them.
TRANSLATING = {
    **{"num_beams": 4, "max_length": 14, "early_stopping": True, "renormalize_logits": True},
    **{"forced_bos_token_id": 5, "forced_eos_token_id": EOS, "bad_words_ids": [[PAD], [5, 7]]},
}


def examine(family, stock):
    """What the table says of it. Raises if it is admitted and wrong, or loses a speed-up."""
    runtime = optimum_gen_hpu.init()
    try:
        path = stock.tiny(family, shrunk="seq2seq")
        model = load(path).to(runtime.device)
    except BrokenProcessPool:
        raise
    except Exception:
        return UNTESTED
    if not isinstance(model, transformers.GenerationMixin):
        return "Not swept: it has no `generate()` for text"
    with step_downs() as said:
        with runtime.launch():
            backend = backend_or_reason(optimum_gen_hpu.enable(model))
        if isinstance(backend, str):
            return "Delegated: " + without_details(backend)
        with strict():
            check_logits(model, stock, PROMPTS, **FULL)
            check_tokens(model, stock, PROMPTS, **TRANSLATING)
            with restless_drafts():
                check_tokens(model, stock, PROMPTS, drafts=2, **FULL)
            long, prefix = random_prompts(POSITIONS, POSITIONS - 4)
            prefix = {"decoder_input_ids": torch.tensor([[1, *prefix[1:]]])}
            check_logits(model, stock, [long], **prefix, **FULL | {"max_new_tokens": 4})
        narrow = optimum_gen_hpu.enable(load(path, torch.bfloat16).to(runtime.device))
        _generate(narrow, PROMPTS, max_new_tokens=2)
    assert not said, said
    return "Captured"


def check_logits(model, stock, prompts, **options):
    output = _generate(model, prompts, **options, **LOGITS)
    logits = torch.stack(output["logits"], 1).cpu()
    for row, prompt in enumerate(prompts):
        alone = stock.generate(model, **_inputs(model, [prompt]), **options, **LOGITS)
        torch.testing.assert_close(logits[row], torch.cat(alone["logits"]), atol=5e-4, rtol=1e-4)
        assert output["sequences"][row].tolist() == alone["sequences"][0].tolist()


def check_tokens(model, stock, prompts, drafts=None, **options):
    rows = _generate(model, prompts, prompt_lookup_num_tokens=drafts, **options).tolist()
    for row, prompt in zip(rows, prompts, strict=True):
        alone = stock.generate(model, **_inputs(model, [prompt]), **options)[0].tolist()
        assert row[: len(alone)] == alone and set(row[len(alone) :]) <= {PAD, EOS}


def _generate(model, prompts, **options):
    def placed(value):
        if not torch.is_tensor(value):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    given = _inputs(model, prompts) | options
    output = model.generate(**{name: placed(value) for name, value in given.items()})
    assert model.generation_stats.delegated is None, model.generation_stats.delegated
    return output


def _inputs(model, prompts):
    """For a model that takes sounds, each prompt stands for features of its own."""
    inputs = batch(prompts, side="right")
    features = (inputs["input_ids"][:, :, None] * torch.arange(1, 321, device="cpu") * 2.4).sin()
    if model.config.model_type == "whisper":
        return {"input_features": features[:, 0].reshape(-1, 8, 40)}
    if model.config.model_type == "pop2piano":
        # Its generate() puts a composer before the features, and writes each call's options into the config.
        config = copy.deepcopy(model.generation_config)
        config.composer_to_feature_token = {"composer1": 0}
        del inputs["input_ids"]
        inputs |= {"input_features": features[:, :, :32].contiguous(), "generation_config": config}
    return inputs
