"""Counts, which do not depend on the machine's speed."""

import math
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.emulator.machine.thread_state import EmulatorMode, thread
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import Contender
from .generate_timing import FirstTokenStreamer, inputs, options
from .measurement import SLOTS, Ids, Measure

_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 40, "repetition_penalty": 1.2},
    {"temperature": 0, "stop": ["\n\n"], "no_repeat_ngram_size": 3},
    {"min_p": 0.05, "logprobs": 2, "frequency_penalty": 0.5},
]
_LAYERS = 2


def syncs(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    settings = {**options(contender, eos=True), "stop_strings": ["THE END"], "tokenizer": contender.tokenizer}

    def call() -> Measurement:
        stream = FirstTokenStreamer()
        before = emulator.counters()
        with emulator.strict():
            contender.network.generate(
                **inputs(contender, prompts), **settings, streamer=stream, max_new_tokens=lengths[0]
            )
        used = emulator.counters() - before
        return {"count": used.blocking_syncs, "all syncs": used.syncs, "new tokens": stream.puts - 1}

    call()
    return call


class _Ops(EmulatorMode):
    """Views count too. A replay's ops do not: the emulator stops observing while it runs them."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += bool(thread.observed)
        return func(*args, **(kwargs or {}))


def ops(contender: Contender, prompt: list[int]) -> Measure:
    """The difference between a long call and a short one, which cancels prefill and set-up."""
    short, long = 4, 12

    def count(new_tokens: int) -> int:
        settings = {**inputs(contender, [prompt]), **options(contender), "max_new_tokens": new_tokens}
        with emulator.strict():
            contender.network.generate(**settings)
            with _Ops() as counted:
                contender.network.generate(**settings)
        return int(counted.count)

    return lambda: {"count": (count(long) - count(short)) / (long - short)}


def lm_head(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    settings = {**options(contender), "max_new_tokens": lengths[0]}

    def run() -> Measurement:
        positions: list[int] = []
        head = contender.network.get_output_embeddings()
        with head.register_forward_hook(lambda _, __, logits: positions.append(math.prod(logits.shape[:-1]))):
            for _ in range(2):  # a new hook makes our first call probe the model's cache shapes again
                positions.clear()
                contender.network.generate(**inputs(contender, prompts), **settings)
        if not positions:
            raise RuntimeError("the hook on the LM head never ran")
        return {"count": sum(positions) / len(prompts)}

    return run


def recompilations(contender: Contender, prompts: Ids, lengths: list[int]) -> Measure:
    """Depth adds no shapes, and strict mode is slow, so this runs the first layers only."""
    config = AutoConfig.from_pretrained(contender.model)
    config.num_hidden_layers = min(_LAYERS, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:_LAYERS]
    network = AutoModelForCausalLM.from_pretrained(contender.model, config=config)
    network = network.to(contender.runtime.device, torch.bfloat16 if contender.bf16 else torch.float32)
    params = [SamplingParams(max_tokens=n, **_SETTINGS[i % len(_SETTINGS)]) for i, n in enumerate(lengths)]

    def run() -> Measurement:
        with emulator.strict():
            built = Engine(network, contender.tokenizer, max_batch_size=SLOTS, max_model_len=256)
            built.warmup(progress=False)
            before = emulator.counters()
            outputs = built.generate(prompts, params)
        used = emulator.counters() - before
        if errors := [output.outputs[0].error for output in outputs if output.outputs[0].error]:
            raise RuntimeError(errors[0])
        return {
            "count": used.captures + used.compilations,
            "captures": used.captures,
            "replays": used.replays,
        }

    return run
