"""Streams, as a Gaudi script uses them. Waiting for copies is in test_strict.py."""

import pytest
import torch

from optimum_gen_hpu.emulator import EmulationError
from optimum_gen_hpu.emulator.posing import emulated_card

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]


@pytest.fixture(autouse=True)
def card():
    with emulated_card():
        yield


def test_each_stream_has_an_id_and_the_default_one_is_zero(hpu):
    first, second = hpu.Stream(), hpu.Stream()
    assert len({0, first.id(), second.id()}) == 3
    with hpu.stream(first):
        assert (hpu.current_stream().id(), hpu.default_stream().id()) == (first.stream_id, 0)
    assert hpu.get_stream_info(second) == (torch.device("hpu", 0), second.id())


def test_a_tensor_can_be_recorded_on_a_stream(hpu):
    values = torch.ones(2, device="hpu")
    assert values.record_stream(hpu.Stream()) is None
    assert hpu.record_stream(values, hpu.current_stream()) is None
    with pytest.raises(TypeError, match="needs a Stream"):
        values.record_stream(0)


def test_only_a_stream_that_follows_a_download_may_upload_its_target(hpu):
    side, host = hpu.Stream(), torch.zeros(2)
    with hpu.stream(side):
        host.copy_(torch.ones(2, device="hpu"), non_blocking=True)
        same_stream = host.to("hpu")
    with pytest.raises(EmulationError, match="non-blocking copy"):
        host.to("hpu")
    hpu.current_stream().wait_stream(side)
    assert same_stream.tolist() == host.to("hpu").tolist() == [1, 1]
    with pytest.raises(EmulationError, match="non-blocking copy"):
        host.tolist()
