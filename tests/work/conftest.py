import contextlib
import copy

import pytest
import torch

from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.backends.select import make_backend


@pytest.fixture
def meta(runtime, monkeypatch):
    """A runtime whose tensors have shapes and no values."""
    # Rotary embeddings turn autocast off for their device, which torch refuses for this one.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    meta = copy.copy(runtime)
    meta.device = torch.device("meta")
    meta.free_memory = lambda: 2**50
    meta.start_read = lambda tensors: None
    return meta


@pytest.fixture
def weightless(meta):
    """weightless(model, size) is a decoder whose passes can be counted, but not read."""
    return lambda model, size: ModelRunner(meta, make_backend(model), size)
