"""Text generation for Hugging Face models on Intel Gaudi.

Names are imported on first use, because `init` must be able to run before torch loads the Gaudi bridge.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoint.convert import quantize
    from .compat.hpu_mixin import HpuGenerationMixin  # noqa: F401
    from .engine.engine import Engine
    from .generation.enable import disable, enable
    from .generation.load import load_model
    from .generation.mixin import StaticGenerationMixin
    from .params import SamplingParams
    from .runtime import init

_HOMES = {
    "init": ".runtime",
    "Engine": ".engine.engine",
    "SamplingParams": ".params",
    "enable": ".generation.enable",
    "disable": ".generation.enable",
    "load_model": ".generation.load",
    "quantize": ".checkpoint.convert",
    "StaticGenerationMixin": ".generation.mixin",
    "HpuGenerationMixin": ".compat.hpu_mixin",
}

# HpuGenerationMixin needs optimum-habana, so `import *` leaves it out.
__all__ = [
    "Engine",
    "SamplingParams",
    "StaticGenerationMixin",
    "disable",
    "enable",
    "init",
    "load_model",
    "quantize",
]


def __dir__() -> list[str]:
    """Tools such as `help` get every listed name, so this too leaves out the one that may not import."""
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
