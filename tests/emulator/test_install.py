"""The emulated package as other code finds it."""

import importlib.util
import mmap

import pytest
import torch
import transformers

from optimum_gen_hpu import emulator

pytestmark = pytest.mark.emulator

EAGER = """
import pytest, sys, torch
from optimum_gen_hpu import emulator
emulator.install()
assert "transformers" not in sys.modules and "optimum" not in sys.modules
import habana_frameworks.torch as bridge
with pytest.raises(emulator.EmulationError, match="lazy mode"):
    bridge.hpu.wrap_in_hpu_graph_func(abs)
with pytest.raises(emulator.EmulationError, match="lazy mode"):
    bridge.hpu.HPUGraph().capture_begin()
with emulator.strict():
    wide = (torch.tensor([1], device=torch.device("cpu")) << 40).item()
print(bridge.utils.internal.is_lazy(), wide, emulator.counters().compilations)
"""


def test_eager_mode_has_real_int64_and_no_graphs(python):
    assert python("-c", EAGER, lazy="0").stdout.split() == ["False", str(2**40), "0"]


def test_installing_again_changes_nothing(bridge, monkeypatch):
    lazy = bridge.utils.internal.is_lazy()
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "0" if lazy else "1")
    emulator.install()
    assert importlib.import_module("habana_frameworks.torch") is bridge
    assert importlib.util.find_spec("habana_frameworks.torch.hpu") is bridge.hpu.__spec__
    assert bridge.utils.internal.is_lazy() == lazy


def test_transformers_does_not_take_it_for_a_card(bridge):
    assert bridge.hpu.is_available()
    assert torch.hpu.Event is bridge.hpu.Event
    assert not transformers.utils.is_torch_hpu_available()
    assert torch.gather is torch._C._VariableFunctions.gather


def test_memory_figures_follow_the_process(bridge):
    before = bridge.hpu.memory_allocated()
    # Mapped directly, or the allocator might hand back memory that is already resident.
    block = torch.frombuffer(mmap.mmap(-1, 2**27), dtype=torch.uint8).fill_(1)
    stats = bridge.hpu.memory_stats()
    assert before + block.numel() // 2 < stats["InUse"] <= stats["MaxInUse"]
    free, limit = bridge.hpu.mem_get_info()
    assert 0 < free < limit == stats["Limit"]


def test_the_bridge_names_a_real_card_and_the_runtime_adds_that_it_is_emulated(bridge, runtime):
    assert bridge.hpu.get_device_name() == "GAUDI2"
    assert runtime.device_name == "GAUDI2 (emulated on the CPU)"


@pytest.mark.parametrize("name", ["hpu_set_env", "hpu_set_inference_env", "hpu_inference_set_env"])
def test_setting_up_for_inference_hands_the_model_back(bridge, name):
    model = torch.nn.Linear(2, 2)
    assert getattr(bridge.core, name)(model) is model
    assert getattr(bridge.core, name)() is None


def test_the_recompute_switch_is_restored(bridge):
    with bridge.hpu.sdp_kernel(enable_recompute=False):
        assert not bridge.hpu.recompute_sdp_enabled()
    assert bridge.hpu.recompute_sdp_enabled()


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "gemma2", "falcon", "bloom"])
def test_stock_decoders_pass_strict_mode_unchanged(device, family, dtype):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()
    inputs = {"input_ids": torch.tensor([[3, 4, 5]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    with torch.inference_mode():
        expected = model(**inputs).logits
        with emulator.strict():
            logits = model(**inputs).logits
    torch.testing.assert_close(logits, expected)
