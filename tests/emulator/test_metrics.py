"""The bridge's metrics and events."""

import itertools
import json

import pytest
import torch

from optimum_gen_hpu.emulator.posing import emulated_card

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

# Recipes last as long as the process, so each test needs shapes of its own.
SIZES = itertools.count(701)


@pytest.fixture
def launch(hpu, bridge):
    def run(size):
        torch.ones(size, device="hpu").erfinv()
        bridge.core.mark_step()

    with emulated_card():
        yield run


def test_unknown_metrics(bridge):
    metrics = bridge.hpu.metrics
    assert metrics.metric_global("captures") is None
    with pytest.raises(metrics.MetricNotFound), metrics.metric_localcontext("captures"):
        pass


def test_the_recipe_cache_metric_needs_its_variable(hpu, monkeypatch):
    monkeypatch.delenv("PT_HPU_ENABLE_CACHE_METRICS", raising=False)
    assert hpu.metric_global("recipe_cache") is None
    with pytest.raises(hpu.MetricNotFound, match="CACHE_METRICS"), hpu.metric_localcontext("recipe_cache"):
        pass


def test_a_recipe_is_missed_once_and_then_hit(hpu, launch, monkeypatch):
    monkeypatch.setenv("PT_HPU_ENABLE_CACHE_METRICS", "1")
    metric = hpu.metric_global("recipe_cache")
    metric.reset()
    repeated, single = next(SIZES), next(SIZES)
    for size in (repeated, single, repeated, repeated):
        launch(size)
    stats = dict(metric.stats())
    first, second = stats["RecipeMiss"]
    assert stats == {
        "TotalHit": 2,
        "RecipeHit": {first: 2},
        "TotalMiss": 2,
        "RecipeMiss": {first: 1, second: 1},
    }


def test_only_new_recipes_add_time_and_a_stopped_metric_counts_nothing(hpu, launch, monkeypatch):
    monkeypatch.setenv("PT_HPU_METRICS_GC_DETAILS", "1")
    size = next(SIZES)
    with hpu.metric_localcontext("graph_compilation") as metric:
        launch(size)
        once = dict(metric.stats())
        launch(size)
        metric.stop()
        launch(next(SIZES))
        assert dict(metric.stats()) == once
        metric.start()
        launch(next(SIZES))
    stats = dict(metric.stats())
    times = [time for _, time in stats["recipe"]]
    assert (stats["TotalNumber"], stats["TotalTime"], stats["AvgTime"]) == (2, sum(times), sum(times) / 2)
    assert stats["TotalTime"] > once["TotalTime"] > 0


def test_a_subscriber_hears_of_compilations_until_it_unsubscribes(launch):
    from habana_frameworks.torch.utils.event_dispatcher import EventDispatcher, EventId

    heard, size = [], next(SIZES)
    events = EventDispatcher.instance()
    subscription = events.subscribe(EventId.GRAPH_COMPILATION, lambda _, details: heard.append(dict(details)))
    launch(size)
    launch(size)
    events.unsubscribe(subscription)
    launch(next(SIZES))
    assert [details.keys() for details in heard] == [{"duration", "recipe"}]


def test_the_debug_module_counts_fallbacks_by_op(launch, monkeypatch):
    from habana_frameworks.torch.utils import debug

    monkeypatch.delenv("PT_HPU_PLACE_ON_CPU", raising=False)
    before = debug._get_fallback_op_count().get("aten.histc.default", 0)
    torch.ones(2, device="hpu").histc()
    assert debug._get_fallback_op_count()["aten.histc.default"] == before + 1


def test_a_dump_overwrites_nothing_and_names_the_rank(hpu, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    hpu.metric_global("graph_compilation").reset()
    launch(next(SIZES))
    hpu.metrics_dump(tmp_path / "new" / "metrics.log")
    hpu.metrics_dump(tmp_path / "new" / "metrics.log", "text")
    compilations, *_ = json.loads((tmp_path / "new" / "metrics-rank3.log").read_text())
    assert (compilations["metric_name"], compilations["statistics"]["TotalNumber"]) == (
        "graph_compilation",
        1,
    )
    text = (tmp_path / "new" / "metrics-rank3.log.1").read_text()
    assert text.startswith("Metric name: graph_compilation\n")
    assert "Statistics:\n\tTotalNumber: 1\n" in text
