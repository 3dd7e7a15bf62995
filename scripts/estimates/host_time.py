"""Measures the host's part of a real engine's step, at a load's lengths, with a very small model."""

import statistics
import time
from typing import Any
from unittest import mock

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.emulator.habana.hpu_graph import HPUGraph
from optimum_gen_hpu.tools.estimate.loads import Load

_STEPS = 40


def host_seconds_per_step(load: Load) -> float:
    """The median, for a full batch that samples and makes text. The replays are a card's work."""
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, vocab_size=len(tokenizer), max_position_embeddings=load.context)
    model = LlamaForCausalLM(config).eval()
    engine = Engine(model, tokenizer, max_batch_size=load.batch_size, max_model_len=load.context)
    for request, lengths in enumerate(load.lengths[: load.batch_size]):
        # Each request is as long as it is near its end.
        prompt = load.prompt(request, len(tokenizer)) + [1] * lengths.output
        engine.add_request(prompt[: load.context // 2], SamplingParams(max_tokens=None, ignore_eos=True))
    while len({delta.request_id for delta in engine.step()}) < load.batch_size:
        pass

    replay = HPUGraph._run
    replays: list[float] = []

    def timed_replay(*args: Any) -> None:
        started = time.perf_counter()
        replay(*args)
        replays.append(time.perf_counter() - started)

    steps = []
    with mock.patch.object(HPUGraph, "_run", timed_replay):
        for _ in range(_STEPS):
            replays.clear()
            started = time.perf_counter()
            engine.step()
            steps.append(time.perf_counter() - started - sum(replays))
    return statistics.median(steps)
