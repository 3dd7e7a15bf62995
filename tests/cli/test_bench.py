import argparse
import json
from pathlib import Path

import pytest

from optimum_gen_hpu.cli import bench
from optimum_gen_hpu.tools.bench import report, scenarios
from optimum_gen_hpu.tools.bench.processes import Unavailable
from optimum_gen_hpu.tools.bench.results import ResultsFolder, summarize
from optimum_gen_hpu.tools.bench.rounds import run_rounds
from optimum_gen_hpu.tools.bench.spec import Entry, EntryOutcome, Scenario
from tests.support.models import SMOL, save_tiny, tokenizer

pytestmark = pytest.mark.classes("transformers")

FAST, SLOW = "transformers-5", "transformers-4"


def parse(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return parser.parse_args(words)


def scenario(metric="ms"):
    peers = [Entry(name, name, "", role="rival") for name in (SLOW, FAST)]
    entries = [Entry("ours", "ours", ""), *peers, Entry("floor", "floor", "", role="reference")]
    return Scenario("title", metric, entries)


def row_of(metric="ms", tokens=None, **given):
    def outcome(label, values):
        if isinstance(values, str):
            return EntryOutcome(error=values)
        ids = (tokens or {}).get(label, [[1, 2, 3]])
        return EntryOutcome([{metric: value, "tokens": ids} for value in values], {"emulated": True})

    given = {"ours": [10, 11, 90], SLOW: [40], FAST: [22], "floor": [1], **given}
    outcomes = {name: outcome(name, values) for name, values in given.items()}
    return summarize("name", "model", scenario(metric), outcomes, wall_s=0)


class FakePool:
    """Its own worker too. Every round of a contender gives the same figure."""

    def __init__(self, one_at_a_time=False, broken=None):
        self.one_at_a_time, self.broken, self.order = one_at_a_time, broken, []

    def get(self, entry):
        if entry.label == self.broken:
            raise Unavailable("broken")
        return self

    def about(self):
        return {}

    def ask(self, do, label, **_):
        self.order += [label] * (do == "run")
        return {"ms": {SLOW: 40, FAST: 20}.get(label, 10)}

    def forget_trials(self, entries):
        pass


def test_the_ratio_is_of_medians_and_against_the_fastest_peer_and_not_the_floor():
    row = row_of()
    assert (row["against"], row["contenders"][0]["ratio"]) == (FAST, 2)
    assert f"| 11 ms | 2.00x | {FAST} |" in report.summary([row])


def test_the_best_throughput_is_the_highest():
    row = row_of("tokens/s")
    assert (row["against"], row["contenders"][0]["ratio"]) == (SLOW, 11 / 40)


def test_a_peer_that_cannot_run_stays_in_the_table_and_in_the_summary():
    row = row_of(**{FAST: "not installed"})
    assert f"| {FAST} | did not run: not installed |" in report.section(row)
    assert f"| {SLOW} | without {FAST} |" in report.summary([row])
    assert row_of(**{FAST: "no", SLOW: "no"})["against"] is None
    assert "ours did not run" in report.summary([row_of(ours="broken")])


def test_different_tokens_show_in_the_summary():
    row = row_of(tokens={SLOW: [[1, 2, 4]]})
    assert "1 of 1 differ, from token 3" in report.section(row)
    assert f"tokens differ: {SLOW}" in report.summary([row])


def test_rounds_go_back_and_forth_and_only_a_slow_peer_loses_repeats():
    pool = FakePool()
    run_rounds(scenario(), pool, parse("--repeats", "2", "--slow_peer_repeats", "1"))
    assert pool.order == ["ours", SLOW, FAST, "floor", "floor", FAST, "ours"]


def test_on_a_card_contenders_take_it_in_turn_and_a_broken_one_stops_nobody():
    pool = FakePool(one_at_a_time=True, broken=SLOW)
    outcomes = run_rounds(scenario(), pool, parse("--repeats", "2"))
    assert pool.order == ["ours", "ours", FAST, FAST, "floor", "floor"]
    assert outcomes[SLOW].error == "broken"


def test_the_second_model_runs_its_share_of_the_selection():
    args = parse("--model", "a", "--second_model", "b", "--only", "decode-1", "engine", "prefill-memory")
    assert scenarios.plan(args) == [("a", ["decode-1", "engine"]), ("b", ["decode-1", "prefill-memory"])]


def test_beam_search_loads_only_its_own_model():
    assert scenarios.plan(parse("--beam_model", "c", "--only", "beam-search")) == [("c", ["beam-search"])]


@pytest.mark.parametrize(
    "words",
    [
        ["--only", "nothing"],
        ["--only", "ops", "--skip", "counts"],
        ["--latest_python", "./absent"],
        ["--second_model", "./absent"],
        ["--beam_model", "./absent"],
        ["--output_dir", __file__],
    ],
)
def test_mistakes_are_refused_in_one_line(command, words):
    assert words[0] in command("bench", *words).only_line()


def test_a_failed_rerun_keeps_the_earlier_row(tmp_path):
    results = ResultsFolder(parse("--output_dir", str(tmp_path)))
    for ours in ([7], [5], "broken"):
        results.add(row_of(ours=ours))
    [row] = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["contenders"][0]["median"], results.faults) == (5, ["name"])


@pytest.mark.emulator
def test_a_run_with_a_real_worker_keeps_earlier_rows(command, tmp_path):
    model, folder = tmp_path / "model", tmp_path / "results"
    save_tiny(model, "llama", {"vocab_size": len(tokenizer(SMOL)), "hidden_size": 16})
    tokenizer(SMOL).save_pretrained(model)
    folder.mkdir()
    (folder / "results.json").write_text(json.dumps({"rows": [row_of()]}))
    outcome = command(
        *("bench", "--model", model, "--second_model", "none", "--device", "cpu", "--threads", 1),
        *("--only", "first-token", "lm-head", "--peers", "--repeats", 2, "--output_dir", folder),
    )
    assert outcome.status == 0, outcome.err
    assert report.EMULATED in outcome.out
    earlier, first_token, lm_head = json.loads((folder / "results.json").read_text())["rows"]
    assert earlier["name"] == "name"
    assert (first_token["emulated"], first_token["against"]) == (True, None)
    assert len(first_token["contenders"][0]["samples"]) == 2
    assert lm_head["contenders"][0]["median"] == 1
    assert "left out by --peers" in (folder / "results.md").read_text()


def test_the_first_releases_results_are_kept_and_shown(tmp_path):
    released = (Path(__file__).parent / "released" / "bench_results.json").read_text()
    (tmp_path / "results.json").write_text(released)
    ResultsFolder(parse("--output_dir", str(tmp_path))).add(row_of())
    assert json.loads(released)["rows"][0] in json.loads((tmp_path / "results.json").read_text())["rows"]
    shown = (tmp_path / "results.md").read_text()
    assert "| 265 MiB | 3.02x | optimum-habana |" in shown
    assert "| optimum-habana | 799 |" in shown


def test_a_stored_row_of_a_scenario_that_no_longer_exists_is_kept_and_shown(tmp_path):
    old = row_of(ours=[33]) | {"name": "scale-depth", "model": "random Llama", "verdict": "met"}
    old["contenders"][0]["growth"] = 1.5
    (tmp_path / "results.json").write_text(json.dumps({"rows": [old]}))
    ResultsFolder(parse("--output_dir", str(tmp_path))).add(row_of())
    assert json.loads((tmp_path / "results.json").read_text())["rows"][0] == old
    shown = (tmp_path / "results.md").read_text()
    assert "## scale-depth: title (random Llama, emulated)" in shown
    assert f"| 33 ms | 0.67x | {FAST} |" in shown
