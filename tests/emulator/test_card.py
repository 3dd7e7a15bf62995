"""The emulator posing as a card, for code that says "hpu"."""

import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator.posing import emulated_card

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

USER_TEST = """
import habana_frameworks.torch.core as htcore
import torch

def test_with(emulated_hpu):
    doubled = torch.ones(1, device="hpu") * 2
    htcore.mark_step()
    assert doubled.item() == 2 and emulated_hpu.total("syncs") == 1

def test_without():
    assert not torch.hpu.is_available() and torch.ones(1).to(torch.device("cpu")).device.type == "cpu"
"""


@pytest.fixture
def ledger():
    with emulated_card() as ledger:
        yield ledger


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_tensors_report_the_side_that_they_were_sent_to(ledger):
    host, card = torch.ones(2), torch.ones(2, device="hpu")
    with torch.device("hpu"):
        by_default = torch.ones(2)
    uploads = [host.to("hpu:0"), host.to(device=torch.device("hpu")), host.to(card.device, torch.int32)]
    made = [card + 1, by_default, torch.nn.Linear(2, 2).to("hpu").weight, torch.tensor([1], device="hpu")]
    assert {(tensor.device.type, tensor.is_cpu) for tensor in uploads + made} == {("hpu", False)}
    on_host = [host, card.cpu(), card.to(torch.device("cpu")), host.pin_memory()]
    assert {(tensor.device.type, tensor.is_cpu) for tensor in on_host} == {("cpu", True)}
    with pytest.raises(emulator.EmulationError, match="host and device"):
        host + card


def test_a_bare_index_names_the_card(ledger):
    made = [torch.ones(2).to(0), torch.ones(2, device=0), torch.nn.Linear(2, 2).to(torch.device(0)).weight]
    assert [tensor.device for tensor in made] == [torch.device("hpu", 0)] * 3


def test_the_runtimes_device_says_hpu_only_while_the_emulator_poses(runtime):
    with emulated_card():
        assert optimum_gen_hpu.init("hpu") is runtime
        assert runtime.device.type == "hpu"
        runtime.check_holds(torch.ones(1).to(runtime.device))
    assert runtime.device.type == "cpu"
    with pytest.raises(RuntimeError, match="already runs on the emulator"):
        optimum_gen_hpu.init("hpu")


def test_pinned_memory_is_known_through_its_views(ledger):
    plain = torch.ones(4)
    pinned = plain.pin_memory()
    assert [t.is_pinned() for t in (plain, pinned, pinned[1:], pinned.clone())] == [False, True, True, False]
    assert pinned.pin_memory() is pinned
    assert torch.zeros(2, pin_memory=True).is_pinned()
    with pytest.raises(RuntimeError, match="on the host"):
        plain.to("hpu").pin_memory()


def assigned(host, card):
    target = torch.zeros(3, device="hpu")
    target[1:] = host
    return target[1:] * card


CROSSINGS = {
    "assignment": assigned,
    "upload": lambda host, card: host.to("hpu") * card,
    "upload with a cast": lambda host, card: host.to("hpu", torch.bfloat16) * card,
    "download": lambda host, card: host * card.cpu(),
    "copy": lambda host, card: torch.empty_like(card).copy_(host) * card,
    "host scalar": lambda host, card: host[0] * card[0] + host[1] * card[1],
    "keyword": lambda host, card: torch.mul(card[0], other=host[0]) + torch.mul(card[1], other=host[1]),
    # The backward formula of `max` makes a tensor of zeros, which has to be on its gradient's side.
    "new tensors": lambda host, card: host[None].max(0).values.to("hpu") * card[None].max(0).values,
}


@pytest.mark.parametrize("crossing", CROSSINGS)
def test_gradients_arrive_on_the_side_of_their_tensors(ledger, crossing):
    host = torch.tensor([2.0, 3.0], requires_grad=True)
    card = torch.tensor([5.0, 7.0], device="hpu", requires_grad=True)
    for _ in range(2):
        CROSSINGS[crossing](host, card).sum().backward()
    assert (host.grad.device.type, host.grad.tolist()) == ("cpu", [10, 14])
    assert (card.grad.device.type, card.grad.tolist()) == ("hpu", [4, 6])
    assert ledger.total("fallbacks") == 0


def test_checkpoints_load_to_the_side_asked_for(ledger, tmp_path):
    saved, path = io.BytesIO(), tmp_path / "weights.safetensors"
    torch.save({"w": torch.ones(2)}, saved)
    safetensors.torch.save_file({"w": torch.ones(2)}, path)
    for side in ("cpu", "hpu"):
        assert torch.load(io.BytesIO(saved.getvalue()), map_location=side)["w"].device.type == side
        assert safetensors.torch.load_file(path, device=side)["w"].device.type == side
    assert ledger.total("syncs") == 0


def test_autocast_and_generators_take_hpu(ledger):
    values = torch.rand(2, 2, device="hpu", generator=torch.Generator(device="hpu"))
    with torch.autocast(device_type="hpu", dtype=torch.bfloat16):
        assert (values @ values).dtype == torch.bfloat16 and torch.is_autocast_enabled("hpu")
    assert isinstance(torch.default_generator, torch.Generator)


def test_new_threads_see_the_same_card(ledger):
    host = torch.ones(1)
    with ThreadPoolExecutor(1) as pool:
        sides = pool.submit(lambda: (host.device.type, host.to("hpu").device.type)).result()
    assert sides == ("cpu", "hpu")


def test_events_are_counted_by_line(hpu, ledger):
    step = hpu.wrap_in_hpu_graph_func(lambda x: x.sin().cosh())
    for size in (11, 12):
        call = next_line()
        result = step(torch.ones(size).to("hpu"))
        read = next_line()
        result.tolist()
    assert ledger.by_line("captures") == {call: 2}
    assert ledger.by_line("recompilations") == {call: 1}
    assert ledger.by_line("syncs") == {read: 2}
    with pytest.raises(ValueError, match="nothing named 'sync'"):
        ledger.total("sync")


def test_a_fallback_is_noted_and_raises_only_where_a_card_would(hpu, ledger, monkeypatch):
    monkeypatch.delenv("PT_HPU_PLACE_ON_CPU", raising=False)
    values = torch.ones(2, device="hpu")
    with hpu.metrics.metric_localcontext("cpu_fallback") as fallbacks:
        line = next_line()
        values.histc()
    assert ledger.by_line("fallbacks") == {f"{line} (aten.histc.default)": 1}
    assert dict(fallbacks.stats()) == {"TotalNumber": 1, "FallbackOps": {"aten.histc.default": 1}}
    with pytest.raises(emulator.EmulationError, match="falls back"):
        hpu.wrap_in_hpu_graph_func(torch.histc)(values)
    monkeypatch.setenv("PT_HPU_PLACE_ON_CPU", "none")
    with pytest.raises(emulator.EmulationError, match="falls back"):
        values.histc()


@pytest.mark.parametrize("graphed", [False, True])
def test_in_place_scatter_add_is_noted_and_the_script_goes_on(hpu, ledger, graphed):
    def add(values):
        return values.clone().scatter_add_(0, values.long(), values)

    step = hpu.wrap_in_hpu_graph_func(add) if graphed else add
    assert step(torch.ones(2, device="hpu")).tolist() == [1, 3]
    line = f"{__file__}:{add.__code__.co_firstlineno + 1}"
    assert ledger.by_line("unreliable") == {f"{line} (aten.scatter_add_.default)": 1}
    assert "sometimes wrong" in ledger.summary()


@pytest.mark.parametrize(
    "slip", [torch.histc, torch.Tensor.double, lambda x: x.scatter_add_(0, x.long(), x.clone())]
)
def test_a_card_that_is_not_tolerant_refuses_what_strict_mode_does(hpu, slip, monkeypatch):
    monkeypatch.delenv("PT_HPU_PLACE_ON_CPU", raising=False)
    with emulated_card(tolerant=False), pytest.raises(emulator.EmulationError):
        slip(torch.ones(2, device="hpu"))


def test_torch_is_restored_after_an_error():
    before = torch.Generator, torch.load, torch.autocast.__init__
    with pytest.raises(KeyError), emulated_card():
        assert torch.hpu.is_available()
        raise KeyError
    assert (torch.Generator, torch.load, torch.autocast.__init__) == before
    assert not torch.hpu.is_available() and not torch.overrides._get_current_function_mode_stack()


def test_recording_an_event_flushes_the_current_stream_only(hpu, strict):
    before = emulator.counters()
    torch.ones(13, 17, device=torch.device("cpu")).erf()
    hpu.Event().record(hpu.Stream())
    assert (emulator.counters() - before).compilations == 0
    hpu.Event().record()
    assert (emulator.counters() - before).compilations == 1


def test_the_plugin_gives_other_projects_a_fixture(python, tmp_path):
    (tmp_path / "test_theirs.py").write_text(USER_TEST)
    plugin = "optimum_gen_hpu.emulator.pytest_plugin"
    assert "2 passed" in python("-m", "pytest", "-p", plugin, "--rootdir", tmp_path, tmp_path).stdout
