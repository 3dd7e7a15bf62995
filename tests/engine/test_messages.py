"""What rank 0 sends is what the other ranks run."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from optimum_gen_hpu import Engine
from optimum_gen_hpu.cache.copies import Discard, Offload, PageCopy, PageMoves, Reload, StateCopy
from optimum_gen_hpu.engine.ranks import LoraPlace, PoolSize, Setup, receive, send
from optimum_gen_hpu.execution.plans import CacheSize, Chunk, Prefill, Shape, Step, StepRow, Tier
from optimum_gen_hpu.models.lora.bank import Factors, LoraRows
from optimum_gen_hpu.runtime.ranks import decode, encode
from tests.support.traffic import greedy

LORAS = LoraRows([[0, 1], []], 128)


def travelled(message):
    sent = []
    send(SimpleNamespace(send=lambda value: sent.append(encode(value))), message)
    json.loads(sent[0].partition(b"\n")[0])
    return receive(SimpleNamespace(receive=lambda: decode(sent[0])))


@pytest.mark.parametrize(
    "message",
    [
        Setup(True, False, {"use_fused_rope": False}, "fp8", None, True),
        PoolSize(CacheSize(4, 96, 10, 8), 2, 2**40, 512),
        Prefill(
            [Chunk(1, [3, 4], [7, 8], 8, False, 8, [8, 9], [[1, [5, 6]]])],
            Shape(1, 32, 128),
            False,
            0,
            LORAS,
            {},
            [-5],
            following=[9],
        ),
        Step(
            [StepRow(2, [5, 6], 9, 11, [[0, [1]]])],
            Shape(2, 3, blocks=16, drafts=2, in_place=True, tiers=(Tier(4, 2),)),
            loras=LORAS,
        ),
        Step([], Shape(1)),
        PageCopy(1, 2, 3, 1),
        StateCopy(4, 9),
        Offload(3, True, 7),
        Reload(2, False, 7),
        Discard([7]),
        Discard(),
        PageMoves([1, 2], [2, 1]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_with_its_values_and_types(message):
    assert repr(travelled(message)) == repr(message)


def test_tensors_arrive_exactly_even_if_they_share_memory():
    embeds = torch.randn(2, 4, 6, device="cpu").bfloat16()
    inputs = {"embeds": embeds, "is_media": embeds[..., 0] > 0, "ends": torch.arange(3, device="cpu")}
    found = travelled(Prefill([], Shape(2, 4), True, inputs=inputs)).inputs
    assert list(found) == list(inputs)
    torch.testing.assert_close(found, inputs, rtol=0, atol=0)
    factors = Factors(embeds[0], embeds[0].T)
    found = travelled(LoraPlace({"q": factors}, [0, 1], 256)).weights["q"]
    assert torch.equal(found.down, factors.down) and torch.equal(found.up, factors.up)


def test_numpys_scalars_arrive_as_pythons():
    """`SamplingParams` takes them, and what is computed from one is one too."""
    plan = Prefill([Chunk(0, [1], [np.int64(7)], is_last=np.True_)], Shape(1, 32), np.True_)
    assert repr(travelled(plan).chunks) == repr([Chunk(0, [1], [7], scored=[], windows=[])])


@pytest.mark.classes("transformers")
def test_the_plans_of_a_request_with_numpy_integers_travel(tiny, monkeypatch):
    engine = Engine(tiny(), max_model_len=32, prompt_lookup_num_tokens=3)

    def answer(number):
        params = greedy(
            number(4), ignore_eos=True, prompt_logprobs=number(0), prompt_logprobs_start=number(2)
        )
        (output,) = engine.generate(list(map(number, [5, 6, 7, 5, 6])), params)
        return output.token_ids, [each and each.token_id for each in output.prompt_logprobs]

    expected = answer(int)
    runner = engine._core.runner
    for name in ("prefill", "step"):
        run = getattr(runner, name)
        monkeypatch.setattr(runner, name, lambda plan, launch, run=run: run(travelled(plan), launch))
    assert answer(np.int64) == expected
