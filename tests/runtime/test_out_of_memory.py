"""The bridge's errors for a full card, with the texts that its source gives them."""

import numpy as np
import pytest
import torch

from optimum_gen_hpu import Engine, quantize
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.bridge import hpu
from optimum_gen_hpu.runtime.failures import explaining_out_of_memory, is_out_of_memory
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

FATAL = "[Rank:0] FATAL ERROR :: MODULE:"
TENSOR = f"{FATAL}PT_DEVMEM Allocation failed for size::12582912 (12)MB"
WORKSPACE = f"{FATAL}PT_SYNHELPER workspace Allocation of size ::4434558976 failed!"
LAUNCH = f"{FATAL}PT_BRIDGE Exception in Launch thread...\nCheck $HABANA_LOGS/ for details"
DISGUISED = f"{FATAL}PT_LAZY Error, ValidateSyncInputTensors tensor_data is empty. Tensorid:7"
PROMPTS = random_prompts(5)


def fail(*args, **kwargs):
    raise RuntimeError(DISGUISED)


@pytest.mark.parametrize("text", [TENSOR, WORKSPACE, LAUNCH + TENSOR, DISGUISED])
def test_a_full_card_is_named_once_with_what_to_lower(text, runtime):
    original = RuntimeError(text)
    plain = r"^The card is .*out of memory.*Lower `kv_cache_bytes`"
    with pytest.raises(torch.OutOfMemoryError, match=plain) as caught, runtime.launch(), runtime.launch():
        raise original
    assert caught.value.__cause__ is original
    # A faulty graph can leave a missing output too, so the self-check may still step down for that.
    assert is_out_of_memory(original) == is_out_of_memory(caught.value) == (text != DISGUISED)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(LAUNCH + "Graph compile failed. synStatus 26"),
        RuntimeError(f"{FATAL}PT_DEVMEM address not aligned"),
        ValueError(f"There is no adapter named {TENSOR!r}"),
    ],
)
def test_other_errors_pass_unchanged(error):
    with pytest.raises(type(error)) as caught, explaining_out_of_memory():
        raise error
    assert caught.value is error and not is_out_of_memory(error)


@pytest.mark.emulator
def test_transfers_and_waits_name_a_full_card(runtime, monkeypatch):
    tensor = runtime.upload(np.zeros(2, np.int32))
    readback = runtime.start_read([tensor])
    layer = torch.nn.Linear(2, 2)
    for name in ("to", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, fail)
    monkeypatch.setattr(hpu.Event, "synchronize", fail)
    monkeypatch.setattr("habana_frameworks.torch.hpu.synchronize", fail)
    for action in (
        lambda: runtime.place(layer),
        lambda: runtime.upload(np.zeros(2)),
        lambda: runtime.start_upload(np.zeros(2)),
        lambda: runtime.read([tensor], PassCounters()),
        lambda: runtime.start_read([tensor]),
        readback.wait,
        runtime.synchronize,
    ):
        with pytest.raises(torch.OutOfMemoryError):
            action()


def test_the_engine_transformers_own_loop_and_quantize_name_a_full_card(tiny, monkeypatch):
    model = tiny()
    engine = Engine(model)
    monkeypatch.setattr("optimum_gen_hpu.runtime.graphs.GraphCache.run", fail)
    with pytest.raises(torch.OutOfMemoryError):
        engine.generate(PROMPTS, greedy())
    monkeypatch.setattr("transformers.GenerationMixin.generate", fail)
    with pytest.raises(torch.OutOfMemoryError):
        generate(model, PROMPTS, max_new_tokens=2, output_attentions=True, return_dict_in_generate=True)
    monkeypatch.setattr("optimum_gen_hpu.models.quant.weights.Fp8Weight.to", fail)
    with pytest.raises(torch.OutOfMemoryError):
        quantize(model, "fp8")
