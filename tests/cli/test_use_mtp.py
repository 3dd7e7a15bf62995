"""`--use_mtp` in `run` and `batch`. `serve` shares its engine's flags with `batch`."""

import json
from unittest import mock

import pytest

from optimum_gen_hpu.tools import loading
from tests.support import agents, harness, heads

pytestmark = pytest.mark.classes("transformers")


@pytest.fixture
def commands(request, tmp_path):
    """commands(path) has the words of each command for that model, which it gives a tokenizer."""
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "the inn"}\n', "utf-8")

    def words(path):
        model = "--model_name_or_path", harness.with_tokenizer(path, tmp_path / "model")
        model += "--device", request.config.getoption("--device")
        once = "--warmup", 0, "--n_iterations", 1, "--output_dir", tmp_path, "--model_classes", "transformers"
        output = "-o", tmp_path / "out.jsonl", "--overwrite", "--temperature", 0
        return {
            "run": ["run", *model, *once, "--prompt", "the inn", "--max_new_tokens", 8],
            "batch": ["batch", prompts, *model, *output, "--max_tokens", 8],
        }

    return words


@pytest.mark.slow
@pytest.mark.stack("5")
@pytest.mark.parametrize(("name", "output"), [("run", "results.json"), ("batch", "out.jsonl")])
def test_the_head_drafts_and_changes_no_text(name, output, command, commands, stock, tmp_path):
    words = commands(heads.checkpoint(stock, "glm4_moe", is_right=True))[name]

    def texts(*flags):
        outcome = command(*words, *flags)
        assert outcome.status == 0, outcome.err
        found = json.loads((tmp_path / output).read_text("utf-8"))
        return found["output" if name == "run" else "outputs"]

    with heads.watching_drafts() as seen:
        assert texts("--use_mtp") == texts() and seen


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize("name", ["run", "batch"])
def test_it_is_refused_before_the_weights_are_loaded(name, command, commands, stock):
    words = commands(stock.tiny("llama"))[name]
    cause = "needs a checkpoint with prediction heads" if agents.IS_V5 else "needs transformers 5"
    with mock.patch.object(loading, "load_weights", side_effect=AssertionError):
        assert f"--use_mtp {cause}" in command(*words, "--use_mtp").err.splitlines()[-1]
        assert (
            "--use_mtp cannot be" in command(*words, "--use_mtp", "--lookup_tokens", 2).err.splitlines()[-1]
        )
