"""The bridge's modules, imported on first use: our own names may be imported before `init` has run."""

import importlib
import sys
from typing import Any


class _OnFirstUse:
    def __init__(self, name: str) -> None:
        self._name = f"habana_frameworks.torch.{name}"

    def __getattr__(self, attribute: str) -> Any:
        module = sys.modules.get(self._name) or importlib.import_module(self._name)
        return getattr(module, attribute)


core = _OnFirstUse("core")
hpu = _OnFirstUse("hpu")
internal = _OnFirstUse("utils.internal")
metrics = _OnFirstUse("hpu.metrics")
kernels = _OnFirstUse("hpex.kernels")
normalization = _OnFirstUse("hpex.normalization")
experimental = _OnFirstUse("utils.experimental")


def is_gaudi2() -> bool:
    return experimental._get_device_type() == experimental.synDeviceType.synDeviceGaudi2


def flush() -> None:
    """Launch the ops that lazy mode has gathered. Eager mode has launched them already."""
    if internal.is_lazy():
        core.mark_step()
