"""A model that transformers itself has sharded, as its `tp_plan` argument does."""

import functools
import inspect

import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

from optimum_gen_hpu import Engine, enable, quantize
from tests.support.launching import on_ranks
from tests.support.prompts import generate, random_prompts

pytestmark = [pytest.mark.emulator, pytest.mark.slow, pytest.mark.classes("transformers")]

PROMPTS = random_prompts(9, 3)


def sharded(path):
    options = {"tp_plan": "auto"}
    if "tp_plan" in inspect.signature(DistributedConfig).parameters:
        options = {"distributed_config": DistributedConfig(**options)}
    model = transformers.AutoModelForCausalLM.from_pretrained(path, use_kernels=False, **options)
    return enable(model)


def generated(path):
    model = sharded(path)
    torch.manual_seed(torch.distributed.get_rank())
    sampled = generate(model, PROMPTS, max_new_tokens=8, do_sample=True, temperature=3.0)
    return {"greedy": generate(model, PROMPTS, max_new_tokens=8), "sampled": sampled}


def refusals(path):
    model = sharded(path)
    messages = []
    for action in (lambda: generate(model, PROMPTS), lambda: Engine(model), lambda: quantize(model, "fp8")):
        with pytest.raises(ValueError) as caught:
            action()
        messages.append(str(caught.value))
    return messages


@pytest.mark.parametrize("is_tied", [False, True])
def test_it_generates_in_eager_mode(is_tied, stock, tmp_path):
    path = stock.tiny("llama", tie_word_embeddings=is_tied)
    first, second = on_ranks(2, "eager", tmp_path, {"tokens": functools.partial(generated, path)})["tokens"]
    assert first == second and first["greedy"] == stock.solo(path, PROMPTS, max_new_tokens=8)
    assert first["sampled"] != first["greedy"]


def test_what_it_cannot_do_is_refused(stock, tmp_path):
    jobs = {"refusals": functools.partial(refusals, stock.tiny("llama"))}
    for lazy, engine, rounding in on_ranks(2, "lazy", tmp_path, jobs)["refusals"]:
        assert "needs eager mode" in lazy
        assert "parallel_strategy='tp'" in engine
        assert "load_model(quantization=" in rounding
