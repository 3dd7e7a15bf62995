"""Our own code on the device: the sampler against NumPy, and whole generate() calls on a tiny Llama."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
import torch

import optimum_gen_hpu
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.draw import draw, truncate

from .probe import (
    NO_GRAPHS,
    SAMPLE_OUTSIDE,
    as_graph,
    expect,
    metric,
    probe,
    recipes_compiled,
    require,
    to_host,
    upload,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_VOCABULARY = 100_003
_NO_SAMPLING = f"{SAMPLE_OUTSIDE}; else do_sample=False"
_PROMPTS = [[5, 17, 42, 9, 30], [61, 3, 28, 11, 47]]
_NEW_TOKENS = 6
_NO_CAPTURE = {"hpu_graphs": False, "torch_compile": False}
_SAMPLING = {
    "do_sample": True,
    "temperature": 0.8,
    "top_k": 20,
    "top_p": 0.9,
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "suppress_tokens": [7],
}


@probe("Top-k, top-p and min-p keep the tokens that a sort on the host keeps.", _NO_SAMPLING)
def truncation(runtime: Runtime) -> None:
    # Tokens share a level in fours, so that ties are tested too.
    levels = np.random.default_rng(0).permutation(_VOCABULARY) // 4
    # Probabilities fall by a fixed ratio from level to level, so no cut is a close call.
    weights = np.exp(-0.25 * np.arange(_VOCABULARY))
    before = (weights.cumsum() - weights) / weights.sum()
    counts = np.array([[48 // 4], [(before < 0.9).sum()], [(weights >= 0.2).sum()]])
    scores = upload(runtime, np.tile(-0.5 * levels, (3, 1)))
    temperature = upload(runtime, [[2]] * 3)
    top_k = upload(runtime, [[48], [0], [0]], np.int64)
    top_p = upload(runtime, [[1], [0.9], [1]])
    min_p = upload(runtime, [[0], [0], [0.2]])
    kept = as_graph(runtime, lambda: truncate(scores, temperature, top_k, top_p, min_p))()
    expect("whether a token is kept", np.isfinite(to_host(kept)), levels < counts)


@probe("A draw picks the token that the host's uniform numbers point at, on each call.", _NO_SAMPLING)
def token_draw(runtime: Runtime) -> None:
    # Four equally likely tokens, each far enough from the others for the first number alone to decide.
    tokens = np.array([3, 40_001, 70_000, _VOCABULARY - 1])
    host = np.full((2, _VOCABULARY), -np.inf)
    host[:, tokens] = 1.5
    scores = upload(runtime, host)
    uniform = upload(runtime, np.zeros((2, 2)))
    step = as_graph(runtime, lambda: draw(scores, uniform))
    for numbers in np.array([[[0.0, 0.0], [0.3, 0.999]], [[0.6, 0.5], [0.999, 0.1]]]):
        uniform.copy_(upload(runtime, numbers))
        expect("the tokens drawn", step(), tokens[(numbers[:, 0] * len(tokens)).astype(int)])


def _host_model() -> PreTrainedModel:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        # Large weights spread the logits, so that a wrong token is far from the best.
        initializer_range=0.3,
        eos_token_id=None,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config).eval()


def _on_device(runtime: Runtime, model: PreTrainedModel) -> PreTrainedModel:
    return optimum_gen_hpu.enable(copy.deepcopy(model).to(runtime.device))


def _generate(
    runtime: Runtime, model: PreTrainedModel, prompts: list[list[int]], **options: object
) -> torch.Tensor:
    ids = torch.tensor(prompts)
    inputs = {"input_ids": runtime.upload(ids), "attention_mask": runtime.upload(torch.ones_like(ids))}
    return model.generate(**inputs, max_new_tokens=_NEW_TOKENS, **options).cpu()


def _check_greedy(runtime: Runtime, **options: object) -> None:
    """The host scores the device's own tokens, so that rounding at a near tie is not a failure."""
    reference = _host_model()
    start = len(_PROMPTS[0])
    model = _on_device(runtime, reference)
    ids = _generate(runtime, model, _PROMPTS, do_sample=False, **options)
    # A call that has found a fault and worked around it gives right tokens too, so ask whether it has.
    delegated = model.generation_stats.delegated
    require(delegated is None, f"the call ran in transformers' loop, because {delegated}")
    turned_off = sorted(speedup.value for speedup in model._session.turned_off())
    require(not turned_off, f"the self-check turned off {' and '.join(turned_off)}")
    require(ids.shape[1] == start + _NEW_TOKENS, f"{ids.shape[1] - start} new tokens, not {_NEW_TOKENS}")
    logits = reference(ids).logits[:, start - 1 : -1]
    chosen = logits.gather(2, ids[:, start:, None])[:, :, 0]
    expect("the host's logit of the chosen token", chosen, to_host(logits.amax(2)), tolerance=0.02)


@probe("Greedy generate() picks the tokens that transformers finds best on the host.", NO_GRAPHS)
def generate_default(runtime: Runtime) -> None:
    _check_greedy(runtime)


@probe(
    "So does generate() with neither HPU graphs nor compilation.",
    "generate(use_fused_rope=False, use_fused_rms_norm=False); else the other execution mode",
)
def generate_without_graphs(runtime: Runtime) -> None:
    _check_greedy(runtime, **_NO_CAPTURE)


@probe("So does generate(limit_hpu_graphs=False).", "keep limit_hpu_graphs=True, the default", mode="lazy")
def generate_graphed_prefill(runtime: Runtime) -> None:
    _check_greedy(runtime, limit_hpu_graphs=False)


@probe(
    "No op of prefill, decoding or sampling falls back to the CPU.",
    f"{NO_GRAPHS}: outside a graph a fallback is only slow, unless PT_HPU_PLACE_ON_CPU=none forbids it",
)
def no_cpu_fallback(runtime: Runtime) -> None:
    model = _on_device(runtime, _host_model())
    before = dict(metric(runtime, "cpu_fallback")["FallbackOps"])
    # Without graphs, a fallback is counted and all of them can be named.
    _generate(runtime, model, _PROMPTS, **_NO_CAPTURE, **_SAMPLING)
    after = metric(runtime, "cpu_fallback")["FallbackOps"]
    ops = sorted(name for name, count in after.items() if count > before.get(name, 0))
    require(not ops, f"these ran on the CPU: {', '.join(ops)}")


@probe(
    "After warm-up, other prompts of the same shape compile and capture nothing.",
    "none: results stay right, but calls are slow",
)
def no_recompilation(runtime: Runtime) -> None:
    model = _on_device(runtime, _host_model())
    for _ in range(2):
        _generate(runtime, model, _PROMPTS, **_SAMPLING)
    before = recipes_compiled(runtime)
    _generate(runtime, model, _PROMPTS[::-1], **_SAMPLING | {"temperature": 1.3, "top_k": 9})
    compiled = recipes_compiled(runtime) - before
    captured = model.generation_stats.graph_captures
    require(not compiled and not captured, f"{compiled} compilations and {captured} captures")
