import pytest

from optimum_gen_hpu.cli.errors import TRACEBACK_VARIABLE, exit_status


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("too long\nand much advice"), 1, "tool: error: too long"),
        (KeyError("x"), 1, f"tool: error: KeyError: 'x' (set {TRACEBACK_VARIABLE}=1 for the traceback)"),
        (KeyboardInterrupt(), 130, "tool: interrupted"),
    ],
)
def test_a_failure_is_one_line(capsys, monkeypatch, error, status, line):
    monkeypatch.delenv(TRACEBACK_VARIABLE, raising=False)
    assert exit_status(raising(error), "tool") == status
    assert capsys.readouterr().err == line + "\n"


def test_the_traceback_is_there_on_request_and_hides_tokens(capsys, monkeypatch):
    monkeypatch.setenv(TRACEBACK_VARIABLE, "1")
    given, from_environment = "s3cret", "hf_" + "a" * 34
    exit_status(raising(OSError(f"refused {given} and {from_environment}")), "tool", token=given)
    err = capsys.readouterr().err
    assert "Traceback" in err
    assert err.count("refused *** and ***") == 2
    assert given not in err
