"""`optimum-gen-hpu eval` without a usable lm-eval."""

import pytest

from optimum_gen_hpu.cli import eval as eval_command


@pytest.mark.parametrize(("version", "said"), [(None, "needs the `eval` extra"), ("0.4.9.1", "too old")])
def test_the_extra_is_named(version, said, command, monkeypatch):
    monkeypatch.setattr(eval_command, "installed_version", lambda distribution: version)
    line = command("eval", "--model_args", "pretrained=gpt2", "--tasks", "piqa").only_line()
    assert said in line and "optimum-gen-hpu[eval]" in line
