"""Whisper's timestamp rules and no-speech test in the step, against unpatched transformers."""

import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
import torch
import transformers

from optimum_gen_hpu import emulator
from optimum_gen_hpu.generation.returned_cache import DeferredCache
from optimum_gen_hpu.sampling.rules import TimestampRules, apply_timestamp_rules
from tests.support.caches import prefilled, tensors_of
from tests.support.models import WHISPER, load
from tests.support.whisper import NO_TIMESTAMPS, TINY, transcribe

needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")


def test_the_rules_ban_what_transformers_bans(device):
    generator = torch.Generator().manual_seed(0)
    config = transformers.GenerationConfig(**TINY)
    processor = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=2)
    rules = torch.tensor([TimestampRules(2, NO_TIMESTAMPS + 1, 70, NO_TIMESTAMPS + 6, True)] * 64)
    history = torch.full(
        (64, 12), 90
    )  # the prompt's timestamps do not count, nor does what lies past the end
    for length in range(2, 12):
        scores = 3 * torch.randn(64, 96, generator=generator)
        expected = processor(history[:, :length], scores)
        arguments = scores, history, torch.full((64, 1), length), rules
        assert apply_timestamp_rules(*(tensor.to(device) for tensor in arguments)).cpu().equal(expected)
        history[:, length] = expected.argmax(1)


@pytest.mark.slow_except(100)
@pytest.mark.classes("transformers")
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("frames", [40, 100])
@pytest.mark.parametrize("options", [{}, {"no_speech_threshold": 0.9, "logprob_threshold": -9.0}])
def test_windows_of_a_tiny_model_equal_stock(beams, frames, options, tiny, stock):
    model = tiny("whisper")
    features = torch.randn(2, 8, frames, generator=torch.Generator().manual_seed(1))
    options = {**options, "return_timestamps": True, "num_beams": beams, "max_new_tokens": 12}
    options |= {"temperature": 0.0, "condition_on_prev_tokens": frames > 40}
    tokens, no_speech = transcribe(model, features, options)
    expected = stock.run(lambda path=model.name_or_path: transcribe(load(path), features, options))
    assert tokens == expected[0]
    assert no_speech == pytest.approx(expected[1], rel=1e-3)
    assert model.generation_stats.delegated is None and model.generation_stats.blocking_syncs <= 3


@pytest.mark.depends_on("classes")
@pytest.mark.emulator
@pytest.mark.parametrize("beams", [1, 3])
def test_waits_do_not_grow_with_the_tokens(beams, tiny, says_hpu):
    model = tiny("whisper")
    features = torch.randn(1, 8, 40, generator=torch.Generator().manual_seed(1))
    options = {"return_timestamps": True, "no_speech_threshold": 0.9, "logprob_threshold": -9.0}
    options |= {"temperature": 0.0, "num_beams": beams, "force_unique_generate_call": True}
    options["logit_bias"] = dict.fromkeys([70, *range(78, 96)], -50.0)  # so there is one long segment
    waits = []
    for tokens in (8, 8, 40):
        before = emulator.counters()
        transcribe(model, features, {**options, "max_new_tokens": tokens})
        waits.append((emulator.counters() - before).blocking_syncs)
        assert model.generation_stats.new_tokens == [tokens]
    assert waits[2] == waits[1]


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize("threshold", [None, -9.0])
def test_beam_search_computes_its_cache_only_for_a_user_who_asks(threshold, tiny, stock):
    model = tiny("whisper")
    vars(model.generation_config).update(TINY)
    features = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(1))
    options = {"language": "en", "num_beams": 3, "max_new_tokens": 6, "temperature": 0.0}
    options |= {"input_features": features.to(model.device), "logprob_threshold": threshold}
    with mock.patch.object(DeferredCache, "fill", side_effect=AssertionError):
        model.generate(**options)
    output = model.generate(**options, return_dict_in_generate=True)
    assert model.generation_stats.delegated is None
    sequences = output.sequences.cpu()
    expected = stock.run(
        lambda path=model.name_or_path: prefilled(load(path), sequences, input_features=features)
    )
    torch.testing.assert_close(tensors_of(output.past_key_values), expected, atol=1e-4, rtol=1e-4)


@needs_speech
@pytest.mark.classes("transformers")
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"return_timestamps": True}])
def test_the_default_pipeline_equals_stock(options, real, stock, tmp_path, caplog):
    text = "The weather is very nice today. Please open the window, and then we can go for a walk."
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "clip.wav", text], check=True)
    rate, samples = scipy.io.wavfile.read(tmp_path / "clip.wav")
    audio = scipy.signal.resample_poly(samples / np.float32(32768), 16000, rate)

    def recognize(model):
        processor = transformers.AutoProcessor.from_pretrained(WHISPER)
        parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
        pipe = transformers.pipeline("automatic-speech-recognition", model, device=model.device, **parts)
        return pipe(audio, **options)

    model = real(WHISPER)
    result = recognize(model)
    assert result == stock.run(lambda: recognize(load(WHISPER))) and "window" in result["text"]
    stats = model.generation_stats
    assert stats.delegated is None and stats.blocking_syncs <= 3 and "outside the graph" not in caplog.text
