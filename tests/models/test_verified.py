"""What `VerifiedModel` remembers of a refusal, and which engines watch their weights."""

import gc
import weakref

import pytest
import torch

from optimum_gen_hpu import Engine, emulator
from optimum_gen_hpu.engine.engine import PrivateEngine
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models import verified


@pytest.mark.parametrize(("cause", "tries"), [(None, 1), (RuntimeError, 2)])
def test_a_refusal_is_remembered_without_its_frames(cause, tries, tiny, runtime, monkeypatch):
    temporaries = []

    def refuse(*_):
        temporary = torch.zeros(1)
        temporaries.append(weakref.ref(temporary))
        raise Refusal("it says so") from cause

    monkeypatch.setattr(verified, "make_backend", refuse)
    model = verified.VerifiedModel(tiny(), runtime)
    for _ in range(3):
        with pytest.raises(Refusal, match="it says so"):
            model.backend()
    gc.collect()
    assert [temporary() for temporary in temporaries] == [None] * tries


@pytest.mark.emulator
def test_a_private_engine_takes_no_digests_of_the_weights(tiny):
    model = tiny()
    Engine(model)  # verifies the model
    syncs = {}
    for kind in (Engine, PrivateEngine):
        before = emulator.counters()
        kind(model)
        syncs[kind] = (emulator.counters() - before).syncs
    assert syncs[PrivateEngine] < syncs[Engine]
