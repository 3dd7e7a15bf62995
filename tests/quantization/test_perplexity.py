"""What FP8 costs SmolLM2, in perplexity."""

import math
import pydoc_data.topics
from pathlib import Path

import pytest
import torch

from optimum_gen_hpu import Engine, load_model
from optimum_gen_hpu.tools.bench.loads import PROSE
from tests.support.counting import figure
from tests.support.models import SMOL, tokenizer
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

TEXTS = [PROSE, (Path(__file__).parents[2] / "LICENSE").read_text(), pydoc_data.topics.topics["objects"]]
# The rise allowed, by the types of the weights and the cache. Rounding both costs more than either.
MOST_PERCENT = {("fp8", "auto"): 5, (None, "fp8"): 5, ("fp8", "fp8"): 6}


def prefill_loss(engine, prompts):
    outputs = engine.generate(prompts, greedy(0, prompt_logprobs=0))
    return -torch.tensor([entry.logprob for output in outputs for entry in output.prompt_logprobs[1:]]).mean()


def step_loss(engine, prompts):
    """A processor forces each token, and log-probabilities are taken before it."""

    def forcing(prompt):
        def force(output, scores):
            return scores.masked_fill(
                torch.arange(len(scores), device=scores.device) != prompt[len(output) + 1], -math.inf
            )

        return greedy(len(prompt) - 1, ignore_eos=True, logprobs=0, logits_processors=[force])

    outputs = engine.generate([prompt[:1] for prompt in prompts], list(map(forcing, prompts)))
    assert [output.token_ids for output in outputs] == [prompt[1:] for prompt in prompts]
    return -torch.tensor([entry.logprob for output in outputs for entry in output.outputs[0].logprobs]).mean()


def passages(count, length):
    """Rounding errors are as good as random: over 1,300 tokens, a rise is uncertain by a whole point."""
    texts = map(tokenizer(SMOL).encode, [*TEXTS, pydoc_data.topics.topics["types"]])
    return [ids[start : start + length] for ids in texts for start in range(0, len(ids), length)][:count]


def rise(stock, prompts, loss, dtype=torch.bfloat16, quantization=None, **settings):
    expected = torch.cat([stock.losses(SMOL, prompt) for prompt in prompts]).mean()
    engine = Engine(load_model(SMOL, dtype=dtype, quantization=quantization), **settings)
    return 100 * (math.exp(loss(engine, prompts) - expected) - 1)


@pytest.mark.slow
@pytest.mark.depends_on("mode", slow=True)
def test_fp8_weights_cost_at_most_five_percent(stock):
    prompts = [tokenizer(SMOL).encode(text)[:256] for text in TEXTS]
    assert 0.1 < figure("percent", rise(stock, prompts, prefill_loss, torch.float32, "fp8")) <= 5


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "kv_cache_dtype"), MOST_PERCENT)
def test_token_by_token(quantization, kv_cache_dtype, stock):
    prompts = passages(24, 512)
    settings = {"kv_cache_dtype": kv_cache_dtype, "max_batch_size": len(prompts), "max_model_len": 1024}
    percent = figure("percent", rise(stock, prompts, step_loss, quantization=quantization, **settings))
    assert percent <= MOST_PERCENT[quantization, kv_cache_dtype]
