"""`optimum-gen-hpu eval`, with lm-eval installed."""

import functools
import json

import pytest
from lm_eval import evaluator
from lm_eval import tasks as lm_eval_tasks
from lm_eval.api.registry import get_model

from optimum_gen_hpu.cli.main import main
from tests.support.harness import evaluate, hf, metrics_of

pytestmark = pytest.mark.classes("transformers")


@pytest.fixture
def run(tasks, tmp_path, monkeypatch):
    """Returns the results file. lm-eval is spared its index of thousands of tasks, and its call of pip."""
    local_only = functools.partialmethod(lm_eval_tasks.TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(lm_eval_tasks.TaskManager, "__init__", local_only)
    monkeypatch.setattr(evaluator, "add_env_info", lambda results: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # the command sets it

    def run(*words):
        flags = ["--tasks", "perplexity", "--include_path", tasks, "--output_path", str(tmp_path / "out")]
        assert main(["eval", *words, *flags]) == 0
        [path] = (tmp_path / "out").rglob("results*.json")
        return json.loads(path.read_text())

    return run


def test_our_back_end_is_the_default(run, folder, tasks, stock, runtime, capsys):
    results = run("--model_args", f"pretrained={folder},warmup=False", "--batch_size", "auto")
    expected, _ = stock.run(lambda: evaluate(hf(pretrained=folder), tasks, ["perplexity"]))["perplexity"]
    assert metrics_of(results, "perplexity") == pytest.approx(expected, rel=1e-5)
    assert (results["config"]["model"], results["config"]["emulated"]) == (
        "optimum-gen-hpu",
        runtime.emulated,
    )
    assert "bits_per_byte" in capsys.readouterr().out


def test_a_config_file_may_name_another_back_end(run, tmp_path):
    (tmp_path / "run.yaml").write_text("model: dummy")
    assert run("run", "--config", str(tmp_path / "run.yaml"))["config"]["model"] == "dummy"


def test_lm_evals_own_back_ends_stay_registered():
    assert get_model("hf").__name__ == "HFLM"


def test_a_mistake_is_one_line_before_any_task_loads(folder, capsys):
    assert main(["eval", "--tasks", "absent", "--model_args", f"pretrained={folder},load_in_4bit=True"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("does not have: `load_in_4bit`")


def test_help_is_lm_evals(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["eval", "--help"])
    assert "--num_fewshot" in capsys.readouterr().out
