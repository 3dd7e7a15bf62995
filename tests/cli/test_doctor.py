"""`optimum-gen-hpu doctor`: the report, the exit status, and surviving a crash."""

import contextlib
import functools
import importlib
import itertools
import json
import signal
from types import SimpleNamespace

import pytest

from optimum_gen_hpu import emulator
from optimum_gen_hpu.tools.doctor import checkup
from optimum_gen_hpu.tools.doctor.checkup import ProbeOutcome, TimingOutcome
from optimum_gen_hpu.tools.doctor.isolation import ChildLost, Isolated

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.slow  # `make doctor` runs the same probes in CI
@pytest.mark.emulator
def test_every_probe_passes_in_eager_mode(command, monkeypatch):
    monkeypatch.delenv("PT_HPU_LAZY_MODE", raising=False)
    monkeypatch.setenv("PT_HPU_PLACE_ON_CPU", "none")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    outcome = command("doctor", "--json", "--device", "cpu", "--execution_mode", "eager")
    report = json.loads(outcome.out)
    assert [probe for probe in report["probes"] if probe["status"] == "failed"] == []
    assert outcome.status == 0 and report["passed"]
    assert report["runtime"]["emulated"] and report["runtime"]["mode"] == "eager"
    assert report["versions"]["torch"] and report["environment"]["PT_HPU_PLACE_ON_CPU"] == "none"
    assert "HF_HUB_OFFLINE" not in report["environment"]
    statuses = {probe["name"]: probe["status"] for probe in report["probes"]}
    assert (statuses["generate_default"], statuses["failed_capture"]) == ("passed", "skipped")
    assert (statuses["layers_share_function"], statuses["recipes_on_disk"]) == ("passed", "skipped")


@pytest.mark.emulator
def test_a_runtime_that_does_not_start_is_still_reported(command):
    outcome = command("doctor", "--json", "--device", "hpu")
    report = json.loads(outcome.out)
    assert outcome.status == 1 and not report["passed"] and report["versions"]["torch"]
    assert "needs a Gaudi" in report["error"] and report["error"] in outcome.err


def test_failures_name_their_workaround_and_do_not_stop_the_rest(command, monkeypatch):
    def call(method, name=None):
        if method == "describe_runtime":
            return {"device": "a stand-in", "mode": "lazy", "emulated": True}
        if method == "list_probes":
            return [
                ProbeOutcome(n, "It works.", f"avoid {n}", "pending", None)
                for n in ("wrong", "crash", "fine")
            ]
        if method == "list_timings":
            return [TimingOutcome(n, "us", 1.5) for n in ("quick", "crash")]
        if name == "crash":
            raise ChildLost("the process ended")
        if method == "measure":
            return 0.75
        return "got 1, expected 2" if name == "wrong" else None

    monkeypatch.setattr(checkup, "Isolated", lambda *_: contextlib.nullcontext(SimpleNamespace(call=call)))
    outcome = command("doctor")
    text = " ".join(outcome.out.split())
    assert "FAILED wrong It works. Found: got 1, expected 2 Workaround: avoid wrong" in text
    assert "Found: the process ended Workaround: avoid crash ok fine" in text
    assert "quick 0.75 us; assumed 1.5 us crash not timed (the process ended); assumed 1.5 us" in text
    assert "1 passed, 2 failed, 0 skipped. They ran on the emulator" in text
    assert (outcome.status, outcome.err) == (1, "optimum-gen-hpu doctor: error: failed: wrong, crash\n")


@pytest.mark.depends_on("mode", slow=True)
@pytest.mark.emulator
def test_each_timing_divides_the_work_that_it_runs_by_its_time(runtime, monkeypatch):
    """Every run takes a second here, so a rate is the work of one run, which the emulator counts too."""
    from optimum_gen_hpu.tools.doctor import timings

    monkeypatch.setattr(timings, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    for name, value in {"SIDE": 128, "_CHAIN": 4, "_EXPERTS": 4}.items():
        monkeypatch.setattr(timings, name, value)

    def timed(name, repeats):
        monkeypatch.setattr(timings, "_REPEATS", repeats)
        with emulator.strict(), emulator.measure() as work:
            return timings.timings(runtime)[name].measure(), work

    def figure_and_work(name, field):
        """Of one run. The work of setting it up cancels."""
        (_, twice), (found, once) = timed(name, 2), timed(name, 1)
        return found, getattr(twice, field) - getattr(once, field)

    found, flops = figure_and_work("large_products", "matrix_flops")
    assert found * 1e12 == pytest.approx(flops)
    for name in ("reading_weights", "gathers", "small_gathers"):
        found, moved = figure_and_work(name, "bytes_moved")
        assert found * 1e12 == pytest.approx(moved, rel=0.1)
    for name in ("kernel_start", "recipe_launch", "uncaptured_op"):
        found, ops = figure_and_work(name, "ops")
        assert 1e6 / found == pytest.approx(ops)
    assert timed("ranking", 1)[0] * 1e9 == pytest.approx(4 * 128)
    assert timed("exponentials", 1)[0] * 1e9 == pytest.approx(8 * 128**2)
    assert {timed(f"{size}_expert_matrix", 1)[0] for size in ("small", "large")} == {1e6 / (8 * 2 * 4)}


def test_the_worker_is_replaced_after_a_crash():
    with Isolated(functools.partial(importlib.import_module, "os"), timeout=600) as worker:
        first = worker.call("getpid")
        with pytest.raises(ChildLost, match="signal 9"):
            worker.call("kill", first, signal.SIGKILL)
        assert worker.call("getpid") != first


def test_a_worker_that_hangs_is_given_up():
    worker = Isolated(functools.partial(importlib.import_module, "signal"), timeout=0.01)
    with worker, pytest.raises(ChildLost, match="no answer"):
        worker.call("pause")
