"""`optimum-gen-hpu emulate`."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from optimum_gen_hpu.cli.emulate import _run_script
from tests.support.models import SMOL, tokenizer

pytestmark = pytest.mark.classes("transformers")

SCRIPT = """\
import os, sys
os.environ["PT_HPU_LAZY_MODE"] = "1"
import habana_frameworks.torch as ht
import torch
from beside import SCALE

model = ht.hpu.wrap_in_hpu_graph(torch.nn.ReLU().to("hpu"))
with ht.hpu.metrics.metric_localcontext("graph_compilation") as compiled:
    for size in (1, 2):
        result = model(torch.full((size,), SCALE).to("hpu"))
        values = result.tolist()
print(__name__, sys.argv[1:], values, result.device, dict(compiled.stats())["TotalNumber"])
assert torch.hpu.is_available() and torch.hpu.max_memory_allocated() > 0
sys.exit(7)
"""

LOADING = """\
import argparse, json, logging, torch, transformers
from optimum_gen_hpu.cli.run import initialize_model, setup_parser

args = setup_parser(argparse.ArgumentParser())
ours, *_ = initialize_model(args, logging.getLogger(__name__))
# Version 5 would look for kernels on the Hub, which has none for a Gaudi.
mapped = transformers.AutoModelForCausalLM.from_pretrained(
    args.model_name_or_path, device_map="auto", use_kernels=False
)
for model in (ours, mapped):
    ids = model.generate(torch.tensor([[5, 6, 7]], device="hpu"), max_new_tokens=4)
    print(json.dumps([str(model.device), ids[0, 3:].tolist()]))
"""


@pytest.mark.emulator
def test_a_gaudi_script_runs_unchanged_and_is_summarised(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("SCALE = 3.0")
    done = subprocess.run(
        [sys.executable, "-m", "optimum_gen_hpu.cli", "emulate", tmp_path / "script.py", "--", "--help"],
        env=os.environ | {"PT_HPU_LAZY_MODE": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 7, done.stderr
    assert done.stdout == "__main__ ['--', '--help'] [3.0, 3.0] hpu:0 2\n"
    summary = " ".join(done.stderr.split())
    assert "say nothing about a Gaudi" in summary
    assert "Graph captures: 2 script.py:10" in summary
    assert "after a line's first): 1 script.py:10" in summary
    assert "Host syncs: 2 script.py:11" in summary


@pytest.mark.emulator
@pytest.mark.slow
def test_a_script_loads_models_onto_the_card(stock, tmp_path):
    folder = shutil.copytree(stock.tiny("llama"), tmp_path / "model")
    tokenizer(SMOL).save_pretrained(folder)
    (tmp_path / "script.py").write_text(LOADING)
    flags = ["--model_name_or_path", folder, "--model_classes", "transformers", "--device", "hpu"]
    flags += ["--execution_mode", "lazy", "--use_hpu_graphs", "--recipe_cache", tmp_path / "recipes"]
    done = subprocess.run(
        [sys.executable, "-m", "optimum_gen_hpu.cli", "emulate", tmp_path / "script.py", *flags],
        env={name: value for name, value in os.environ.items() if not name.startswith("PT_HPU")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (expected,) = stock.solo(stock.tiny("llama"), [[5, 6, 7]], max_new_tokens=4)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [["hpu:0", expected]] * 2
    assert "Graph captures:" in done.stderr


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("pass", 0, ""),
        ("raise SystemExit", 0, ""),
        ("raise SystemExit('no luck')", 1, "no luck"),
        ("1 / 0", 1, 'script.py", line 1'),
        ("def", 1, "SyntaxError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_a_script_ends_as_it_would_under_python(source, status, said, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text(source)
    assert _run_script([str(tmp_path / "script.py")]) == status
    errors = capsys.readouterr().err
    assert said in errors and "runpy" not in errors


@pytest.mark.parametrize(("words", "said"), [([], "name the script"), (["gone.py"], "no file gone.py")])
def test_a_missing_script_is_one_line(command, words, said):
    assert said in command("emulate", *words).only_line()
