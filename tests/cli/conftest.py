from dataclasses import dataclass

import pytest

from optimum_gen_hpu.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def only_line(self):
        """The error of a command that was refused before it printed anything else."""
        assert self.status != 0
        assert self.out == ""
        [line] = [line for line in self.err.splitlines() if not line.startswith("Loading ")]
        return line


@pytest.fixture
def command(capsys):
    """Run `optimum-gen-hpu` in this process."""

    def run(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
