"""Gaudi 2 has no FP8 code above 240, so a checkpoint's codes are halved for it."""

import pytest
import torch

from optimum_gen_hpu.emulator.machine.chip import VARIABLE
from optimum_gen_hpu.models.quant.matrices import Fp8Matrix
from optimum_gen_hpu.runtime import fp8
from optimum_gen_hpu.tools.doctor.probes.kernels import fp8_saturation

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.classes("transformers"),
    pytest.mark.depends_on("mode", slow=True),
]


@pytest.mark.parametrize(("card", "name", "largest"), [("gaudi2", "GAUDI2B", 240), ("gaudi3", "GAUDI2", 448)])
def test_the_range_follows_the_device_type_and_not_its_name(card, name, largest, runtime, monkeypatch):
    monkeypatch.setenv(VARIABLE, card)
    monkeypatch.setattr("habana_frameworks.torch.hpu.get_device_name", lambda: name)
    assert fp8.largest_code() == largest
    assert fp8_saturation.failure(runtime) is None


def test_every_code_is_halved_as_a_cast_would_without_widening_the_weight(monkeypatch):
    monkeypatch.setenv(VARIABLE, "gaudi2")
    codes = torch.arange(1024).to(torch.uint8).view(4, 256).view(fp8.E4M3).T
    expected = (codes.float() / 2).to(fp8.E4M3)
    widened, widen = [], torch.Tensor.float
    monkeypatch.setattr(torch.Tensor, "float", lambda tensor: widened.append(tensor.numel()) or widen(tensor))
    matrix = Fp8Matrix(codes, torch.ones(256, 1)).as_fp8()
    assert torch.equal(matrix.codes.view(torch.uint8), expected.view(torch.uint8))
    assert matrix.scales.eq(2).all()
    assert max(widened, default=0) <= 256
