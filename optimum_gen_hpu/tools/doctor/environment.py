"""What is installed and set. It imports no torch, so it also works where the bridge does not load."""

import os
import platform

from optimum_gen_hpu.tools.loading import installed_version

_DISTRIBUTIONS = ("optimum-gen-hpu", "torch", "transformers", "optimum-habana", "habana-torch-plugin")
# The bridge's own switches only: the report is meant to be posted, and other variables may hold secrets.
_PREFIXES = ("PT_HPU", "PT_ENABLE_", "PT_COMPILE_", "HABANA_VISIBLE_")


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in _DISTRIBUTIONS}


def settings() -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}
