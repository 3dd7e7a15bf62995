"""An opt-in fixture for other projects. Name this module in `pytest_plugins`, or pass it to `pytest -p`."""

from collections.abc import Iterator

import pytest

from .habana.modules import install
from .machine.counts import Ledger
from .posing import emulated_card

# Test modules import habana_frameworks while they are collected, before any fixture runs.
install(defer_mode=True)


@pytest.fixture
def emulated_hpu(request: pytest.FixtureRequest) -> Iterator[Ledger]:
    """Run the test as `optimum-gen-hpu emulate` runs a script. The value counts events by source line."""
    with emulated_card() as ledger:
        yield ledger
    request.node.add_report_section("teardown", "emulator", ledger.summary())
