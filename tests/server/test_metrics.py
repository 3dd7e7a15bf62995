"""/metrics gives what vLLM's dashboards, routers and autoscalers read, and what the manual lists."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from optimum_gen_hpu.server.limits import MemoryBudget
from optimum_gen_hpu.server.metrics import Metrics
from tests.server import support

pytestmark = support.MARKS

MODEL = {"engine": "0", "model_name": support.NAME}
NO_EOS = {"ignore_eos": True}


def scrape(server):
    return list(text_string_to_metric_families(server.call("/metrics")[1]))


def value(families, name, **labels):
    samples = (sample for family in families for sample in family.samples)
    (found,) = [s.value for s in samples if (s.name, s.labels) == (f"vllm:{name}", MODEL | labels)]
    return found


def test_vllms_names_have_its_meanings(server):
    support.wait_for(server.is_idle)
    before = scrape(server)
    server.text("m" * 30, max_tokens=4, extra_body=NO_EOS)
    reply = server.text("m" * 30, max_tokens=3, n=2, extra_body=NO_EOS)
    after = scrape(server)

    def growth(name, **labels):
        return value(after, name, **labels) - value(before, name, **labels)

    wanted = {
        "prompt_tokens_total": 60,
        "generation_tokens_total": 10,
        "iteration_tokens_total_sum": 70,
        "prefix_cache_queries_total": 60,
        "gpu_prefix_cache_queries_total": 60,
        "prefix_cache_hits_total": 29,
        "gpu_prefix_cache_hits_total": 29,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 7,
        "time_per_output_token_seconds_count": 7,
        "e2e_request_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 3,
        "request_time_per_output_token_seconds_count": 3,
        "request_prompt_tokens_sum": 90,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 7,
        "num_preemptions_total": 0,
    }
    assert reply.usage.completion_tokens == 6
    assert {name: growth(name) for name in wanted} == wanted
    assert [growth("request_prompt_tokens_bucket", le=bound) for bound in ("20.0", "50.0")] == [0, 3]
    reasons = ("stop", "length", "abort")
    assert [growth("request_success_total", finished_reason=reason) for reason in reasons] == [0, 3, 0]
    # The phases follow one another, so they fit into the whole.
    phases = [growth(f"request_{phase}_time_seconds_sum") for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) < growth("e2e_request_latency_seconds_sum")


def test_a_prompt_that_is_only_scored_counts_without_a_first_token(server):
    support.wait_for(server.is_idle)
    before = scrape(server)
    server.text("score", max_tokens=0, echo=True, logprobs=1)
    after = scrape(server)
    names = ("prompt_tokens_total", "e2e_request_latency_seconds_count", "time_to_first_token_seconds_count")
    assert [value(after, name) - value(before, name) for name in names] == [5, 1, 0]


def test_routers_find_the_load_and_the_adapters():
    metrics = Metrics(emulated=True, memory=MemoryBudget())
    assert b"vllm:" not in metrics.render()
    metrics.describe_model(support.NAME, 128, ["sql", "law"])
    stats = metrics.stats
    stats.waiting, stats.running, stats.used_blocks, stats.total_blocks, metrics.held_back = 5, 3, 10, 40, 2
    families = list(text_string_to_metric_families(metrics.render().decode()))
    load = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "gpu_cache_usage_perc")
    assert [value(families, name) for name in load] == [7, 3, 0.25, 0.25]
    assert value(families, "cache_config_info", block_size="128", num_gpu_blocks="40") == 1
    loras = {"max_lora": "2", "running_lora_adapters": "sql,law", "waiting_lora_adapters": ""}
    assert value(families, "lora_requests_info", **loras) > 0


def test_the_manual_lists_every_metric(server):
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text("utf-8")
    section = page.partition("## Metrics")[2].partition("\n## ")[0]
    rows = [row.split("|") for row in section.splitlines() if row.startswith("| ")]
    listed = {
        prefix + name
        for row in rows
        for prefix, cell in (("optimum_gen_hpu_", row[1]), ("vllm:", row[2]))
        for name in re.findall(r"`(\w+)[`{]", cell)
    }
    families = (family for family in scrape(server) if not family.name.endswith("_created"))
    reported = {family.name + "_total" * (family.type == "counter") for family in families}
    assert listed == reported | {"vllm:lora_requests_info"}
