import importlib
import os
import subprocess
import sys

import pytest


@pytest.fixture
def bridge(device):
    """`habana_frameworks.torch`, real or emulated."""
    for name in ("core", "hpu.metrics", "hpex.kernels", "hpex.normalization", "utils.internal"):
        importlib.import_module(f"habana_frameworks.torch.{name}")
    return importlib.import_module("habana_frameworks.torch")


@pytest.fixture
def hpu(bridge):
    if not bridge.utils.internal.is_lazy():
        pytest.skip("these tests describe lazy mode")
    return bridge.hpu


@pytest.fixture(scope="session")
def python():
    """Run Python in a fresh process, for what is fixed per process, and return that process."""

    def run(*args, lazy="1"):
        environment = os.environ | {"PT_HPU_LAZY_MODE": lazy}
        done = subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run
