"""torch.compile's `hpu_backend`."""

import pytest
import torch

from optimum_gen_hpu import emulator

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

# One process for all of it: the mode is fixed per process, and importing dynamo takes seconds.
EAGER = """\
import sys, pytest, torch
from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator.posing import emulated_card
emulator.install()
assert "torch._dynamo" not in sys.modules
card, state = torch.device("cpu"), torch.zeros(1)

def compiled(body, dynamic=False, **options):
    return torch.compile(body, backend="hpu_backend", dynamic=dynamic, fullgraph=True, options=options)

def compilations():
    return emulator.counters().compilations

step = compiled(lambda x: state.add_(x.sum()) * 2, force_static_compile=True)
assert step(torch.ones(2)).tolist() == [4] and compilations() == 1
with emulator.strict():
    assert step(torch.ones(2).to(card)).tolist() == [8] and compilations() == 1
    with pytest.raises(emulator.EmulationError, match="host and device"):
        compiled(lambda x: x + state)(torch.ones(2))
step(torch.ones(3))
assert state.tolist() == [7] and compilations() == 2

for static, recipes in [(False, 1), (True, 2)]:
    before, double = compilations(), compiled(lambda x: x * 2, dynamic=True, force_static_compile=static)
    for size in (2, 3, 2):
        double(torch.ones(size))
    assert compilations() - before == recipes

from habana_frameworks.torch.dynamo.compile_backend import config
config.configuration_flags["force_static_compile"] = True
before, triple = compilations(), compiled(lambda x: x * 3, dynamic=True)
for size in (2, 3, 2):
    triple(torch.ones(size))
assert config.force_static_compile and compilations() - before == 2
config.force_static_compile = False

for body, why in [(lambda x: x.histc(), "no known HPU kernel"), (lambda x: x.double(), "float64")]:
    with pytest.raises(emulator.EmulationError, match=rf"eager\\.py:\\d+: .*{why}"):
        compiled(body)(torch.ones(2))
with pytest.raises(emulator.EmulationError, match="no option named 'max_autotune'"):
    compiled(abs, max_autotune=True)

with emulated_card() as ledger:
    layer = compiled(torch.nn.Linear(2, 2).to("hpu"))
    shifted = compiled(lambda x: x + torch.arange(2, device="hpu"))
    for rows in (1, 1, 3):
        assert shifted(layer(torch.ones(rows, 2, device="hpu"))).device.type == "hpu"
assert ledger.total("compilations") == 4
"""


def test_it_compiles_counts_and_checks_in_eager_mode(python, tmp_path):
    script = tmp_path / "eager.py"
    script.write_text(EAGER)
    python(script, lazy="0")


def test_it_is_refused_in_lazy_mode(hpu):
    with pytest.raises(emulator.EmulationError, match="needs eager mode"):
        torch.compile(abs, backend="hpu_backend")
