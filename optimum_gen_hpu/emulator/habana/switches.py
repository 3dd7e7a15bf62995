"""Switches for the card and its graph compiler. They change no result, so most have nothing to act on."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


def variable_is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "on", "t", "true", "y", "yes")


def no_effect(names: str) -> dict[str, Callable[..., None]]:
    return dict.fromkeys(names.split(), lambda *args, **kwargs: None)


def set_inference_env(model: nn.Module | None = None) -> nn.Module | None:
    """The bridge returns the model with its batch norms folded in, and scripts go on with that one."""
    return model


class _Recompute:
    enabled = True


def enable_recompute_sdp(enabled: bool) -> None:
    _Recompute.enabled = enabled


def recompute_sdp_enabled() -> bool:
    return _Recompute.enabled


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    previous = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(previous)
