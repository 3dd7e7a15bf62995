"""Faults that people have hit elsewhere, on real models."""

import shutil
import subprocess

import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
import scipy.stats
import torch
import transformers

from tests.support.models import FLAN, GPT2, SMOL, WHISPER, chat, tokenizer
from tests.support.prompts import batch, generate, verified
from tests.support.spying import spy


def encode(name, *texts):
    return [tokenizer(name)(text)["input_ids"] for text in texts]


def run(model, prompts, **options):
    return generate(model, prompts, pad=tokenizer(model.name_or_path).pad_token_id, **options)


def test_padding_with_eos_does_not_stop_a_row(real, stock):
    prompts = encode(GPT2, "She is looking for", "It was a")
    rows = run(real(GPT2), prompts, width=32, max_new_tokens=20)
    assert rows == stock.solo(GPT2, prompts, max_new_tokens=20)
    assert [len(row) for row in rows] == [20, 20]


@pytest.mark.slow
def test_a_row_that_ends_early_does_not_erase_its_neighbour(real, stock):
    model, prompts = real(SMOL), encode(SMOL, chat("Hi"), chat("Explain in detail how rain forms."))
    expected = stock.solo(SMOL, prompts, max_new_tokens=40)
    assert run(model, prompts, max_new_tokens=40) == expected
    assert model.generation_stats.finish_reasons == ["stop", "length"]
    assert run(model, prompts, max_new_tokens=40, bucket_size=8) == expected


@pytest.mark.slow
def test_heavy_padding_changes_nothing(real, stock):
    prompts = encode(SMOL, "The capital of France is")
    assert run(real(SMOL), prompts, width=64, max_new_tokens=8) == stock.solo(SMOL, prompts, max_new_tokens=8)


@pytest.mark.slow
def test_stop_strings_stop_on_the_token_that_completes_them(real, stock):
    model, prompts = real(SMOL), encode(SMOL, chat("What is the capital of France?"))
    lengths = []
    for stop in ("Pari", "a", "never said"):
        options = {"max_new_tokens": 12, "stop_strings": [stop], "tokenizer": tokenizer(SMOL)}
        assert run(model, prompts, **options) == stock.solo(SMOL, prompts, **options)
        assert model.generation_stats.graph_captures == (stop == "Pari")
        lengths += model.generation_stats.new_tokens
    assert lengths[1] < lengths[0] < lengths[2]


@pytest.mark.slow
def test_growing_buckets_lose_no_context(real, stock):
    model, prompts = real(GPT2), encode(GPT2, "def add_two_numbers(a, b):")
    expected = stock.solo(GPT2, prompts, max_new_tokens=40) * 2
    for size in (8, 128):
        assert run(model, prompts * 2, max_new_tokens=40, bucket_size=size, bucket_internal=True) == expected


@pytest.mark.slow
def test_another_max_new_tokens_does_not_replay_an_old_answer(real, stock):
    model, prompts = real(SMOL), encode(SMOL, "Once upon a time")
    (expected,) = stock.solo(SMOL, prompts, max_new_tokens=30)
    for new, captures in [(10, 1), (30, 0), (10, 0)]:
        assert run(model, prompts, max_new_tokens=new) == [expected[:new]]
        assert model.generation_stats.graph_captures == captures


@pytest.mark.slow
def test_a_reused_cache_leaves_no_trace(real, stock):
    (story,) = encode(SMOL, "The old lighthouse keeper climbed the stairs to watch the storm come in. " * 5)
    model, prompts = real(SMOL), [story[:60], story[20:25]]
    long, short = stock.solo(SMOL, prompts, max_new_tokens=6)
    for prompt, expected in [(prompts[0], long), (prompts[1], short), (prompts[0], long)]:
        assert run(model, [prompt], max_new_tokens=6, reuse_cache=True) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [True, False])
def test_repeated_calls_grow_nothing(limit, real):
    model, held = real(GPT2), set()
    for _ in range(5):
        run(model, encode(GPT2, "It was a"), max_new_tokens=3, limit_hpu_graphs=limit)
        held.add((model.generation_stats.graphs_held, model.generation_stats.cache_bytes))
    assert held == {(1 if limit else 2, 8 * 256 * 12 * 2 * 768 * 4)}


@pytest.mark.slow
def test_prefill_is_neither_captured_nor_projected_whole(real, stock):
    model, seen = real(GPT2), []
    (text,) = encode(GPT2, "A river runs through the valley and past the mill. " * 60)
    with model.lm_head.register_forward_pre_hook(spy(lambda _, args: seen.append(args[0].shape[:2]))):
        verified(model)
        seen.clear()
        for length in (20, 200, 600):
            prompts = [text[:length]]
            assert run(model, prompts, max_new_tokens=1) == stock.solo(GPT2, prompts, max_new_tokens=1)
            assert (model.generation_stats.graphs_held, model.generation_stats.bypassed_calls) == (0, 1)
    assert set(seen) == {(1, 1)}


@pytest.mark.slow
def test_sampling_in_the_graph_is_repeatable_and_keeps_its_scores(real, capture):
    model, inputs = real(GPT2), batch(encode(GPT2, "Why is the sky blue?"))
    options = {"do_sample": True, "temperature": 0.9, "max_new_tokens": 10}
    outputs = []
    for graphs in (True, True, True, False):
        torch.manual_seed(5)
        outputs.append(
            model.generate(
                **inputs, **options, **{capture: graphs}, return_dict_in_generate=True, output_scores=True
            )
        )
    assert all(output.sequences.tolist() == outputs[0].sequences.tolist() for output in outputs)
    torch.testing.assert_close(outputs[0].scores, outputs[3].scores, atol=1e-3, rtol=0)
    assert model.generate(**inputs, **options).tolist() != outputs[0].sequences.tolist()


@pytest.mark.slow
def test_a_new_repetition_penalty_makes_no_new_graph(real):
    model, prompts = real(GPT2), encode(GPT2, "It was a")
    for penalty, captures in [(0.75, 1), (1.06, 0)]:
        run(model, prompts, do_sample=True, repetition_penalty=penalty, max_new_tokens=64, ignore_eos=True)
        assert (model.generation_stats.graph_captures, model.generation_stats.decode_steps) == (captures, 63)


def test_t5_translates_without_a_graph_per_input(real, stock):
    model = real(FLAN)
    for text, captures in [("Where is the station?", 1), ("The house by the river is very old.", 0)]:
        prompts = encode(FLAN, f"translate English to German: {text}")
        assert run(model, prompts, max_new_tokens=16) == stock.solo(FLAN, prompts, max_new_tokens=16)
        assert model.generation_stats.graph_captures == captures


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_whisper_transcribes_speech_without_a_graph_per_clip(real, stock, tmp_path):
    model, processor = real(WHISPER), transformers.AutoProcessor.from_pretrained(WHISPER)
    for text, captures in [("The weather is very nice today.", 1), ("Please open the window.", 0)]:
        subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "clip.wav", text], check=True)
        rate, samples = scipy.io.wavfile.read(tmp_path / "clip.wav")
        audio = scipy.signal.resample_poly(samples / np.float32(32768), 16000, rate)
        inputs = {**processor(audio, sampling_rate=16000, return_tensors="pt"), "language": "en"}
        output = model.generate(inputs["input_features"].to(model.device), language="en", max_new_tokens=20)
        assert output.tolist() == stock.generate(WHISPER, **inputs, max_new_tokens=20).tolist()
        assert text.split()[-1] in processor.decode(output[0])
        stats = model.generation_stats
        assert (stats.delegated, stats.graph_captures) == (None, captures) and stats.blocking_syncs <= 3
