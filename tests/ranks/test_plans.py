"""Every architecture that transformers has a plan for, sharded over two processes, against stock."""

import contextlib
import functools

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from tests.support import ranked
from tests.support.launching import on_ranks
from tests.support.prompts import random_prompts
from tests.support.sweep import FAMILIES

pytestmark = [pytest.mark.emulator, pytest.mark.slow, pytest.mark.classes("transformers")]


def test_every_plan_gives_stocks_logits(stock, runtime, tmp_path):
    (prompt,) = random_prompts(12)
    expected, jobs = {}, {}
    for family in FAMILIES:
        if getattr(CONFIG_MAPPING[family], "base_model_tp_plan", None):
            with contextlib.suppress(Exception):  # no tiny config of ours runs in transformers
                path = stock.tiny(family)
                expected[family] = stock.logprobs(path, prompt)
                jobs[family] = functools.partial(ranked.logprobs, path, prompt)
    found = {
        family: torch.tensor(ranks[0]) for family, ranks in on_ranks(2, runtime.mode, tmp_path, jobs).items()
    }
    print(f"architectures: {len(found)}")
    assert len(found) > 30
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
