"""Chooses the device and the execution mode, once per process."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import sys
import threading
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import Notices

from . import recipe_cache as recipes
from .process import LAZY_COLLECTIVES, block_sigpipe, has_several_processes, limit_torch_threads

if TYPE_CHECKING:
    from .device import Runtime

_MODE_VARIABLE = "PT_HPU_LAZY_MODE"
_NO_RECIPES = "the emulator compiles no recipes, so the recipe cache stays empty."
_lock = threading.Lock()
_runtime: Runtime | None = None


def init(
    device: str = "auto", mode: str = "auto", recipe_cache: str | os.PathLike[str] | None = None
) -> Runtime:
    """Start the Gaudi runtime, or its emulator, and return it. Call this before importing `optimum.habana`.

    `device` is "hpu", "cpu" (the emulator) or "auto", which emulates only where `habana_frameworks` is
    not installed. `mode` is "lazy", "eager" or "auto", which follows PT_HPU_LAZY_MODE and else prefers lazy.
    `recipe_cache` is a directory in which a card keeps compiled recipes for later processes.
    """
    global _runtime
    if device not in ("auto", "hpu", "cpu"):
        raise ValueError(f"`device` must be 'auto', 'hpu' or 'cpu', but is {device!r}.")
    if mode not in ("auto", "lazy", "eager"):
        raise ValueError(f"`mode` must be 'auto', 'lazy' or 'eager', but is {mode!r}.")
    block_sigpipe()  # before torch and the bridge start their threads
    folder = None if recipe_cache is None else recipes.checked_folder(recipe_cache)
    with _lock:
        if _runtime is None and _emulator_poses_as_card():
            _configure_posing_emulator(mode, folder)
        if folder is not None and _bridge_is_loaded() and not recipes.is_configured(folder):
            raise RuntimeError(
                "`recipe_cache` comes too late: the bridge is already loaded. "
                f"Pass it to the first init(), before importing torch, or set {recipes.VARIABLE}."
            )
        if _runtime is None:
            _runtime = _start(device, mode, folder)
    if device == "hpu" and _runtime.device.type != "hpu":
        raise RuntimeError("Device 'hpu' was asked for, but this process already runs on the emulator.")
    if device == "cpu" and not _runtime.emulated:
        raise RuntimeError("The emulator was asked for, but this process already uses the Gaudi bridge.")
    if mode not in ("auto", _runtime.mode):
        raise RuntimeError(
            f"Mode {mode!r} was asked for, but the bridge is already loaded in {_runtime.mode} mode. "
            f"Call init() before importing torch, or set {_MODE_VARIABLE}."
        )
    return _runtime


def current() -> Runtime:
    """The process's runtime, started with the defaults if `init` has not been called."""
    return _runtime or init()


def _bridge_is_loaded() -> bool:
    return "habana_frameworks.torch" in sys.modules


def _is_emulator_loaded() -> bool:
    return getattr(sys.modules.get("habana_frameworks"), "EMULATED", False)


def _emulator_poses_as_card() -> bool:
    return _is_emulator_loaded() and sys.modules["torch.hpu"].is_available()


def _configure_posing_emulator(mode: str, recipe_folder: str | None) -> None:
    """`emulate` loads the emulator before the script starts, but its mode can be set until its first use."""
    if mode != "auto":
        os.environ.setdefault(_MODE_VARIABLE, "1" if mode == "lazy" else "0")
    if recipe_folder is not None:
        recipes.configure(recipe_folder)
        Notices().say(_NO_RECIPES)


def _start(device: str, mode: str, recipe_folder: str | None) -> Runtime:
    loaded = _bridge_is_loaded()
    if not loaded or _is_emulator_loaded():  # the bridge reads these when it is imported
        os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")  # with it, no parameter is ever freed
        if has_several_processes():
            os.environ.setdefault(LAZY_COLLECTIVES, "true")  # without it, a collective cannot be captured
    installed = loaded or importlib.util.find_spec("habana_frameworks") is not None
    if device == "hpu" and not installed:
        raise RuntimeError(
            "Device 'hpu' needs a Gaudi and Intel's habana_frameworks, which is not installed. "
            "Use 'auto' or 'cpu' for the emulator."
        )
    if not loaded:
        emulate = device == "cpu" or not installed
        _select_mode(mode, lazy_possible=emulate or _is_intel_torch())
        if recipe_folder is not None:
            recipes.configure(recipe_folder)
        if emulate:
            os.environ.setdefault("PT_HPU_AUTOLOAD", "0")  # or importing torch may load a real bridge
            from optimum_gen_hpu import emulator

            emulator.install()
        if emulate and device == "auto":
            Notices().say("habana_frameworks is not installed, so the Gaudi runtime is emulated on the CPU.")
        if emulate and recipe_folder is not None:
            Notices().say(_NO_RECIPES)
    runtime = _connect()
    from .parameters import manage_parameters

    limit_torch_threads()
    if runtime.mode == "lazy":
        manage_parameters()
    return runtime


def _select_mode(mode: str, lazy_possible: bool) -> None:
    """The bridge reads the variable once, when it is imported."""
    if mode == "auto":
        os.environ.setdefault(_MODE_VARIABLE, "1" if lazy_possible else "0")
        return
    wanted = "1" if mode == "lazy" else "0"
    if os.environ.get(_MODE_VARIABLE, wanted) != wanted:
        raise ValueError(f"Mode {mode!r} contradicts {_MODE_VARIABLE}={os.environ[_MODE_VARIABLE]}.")
    os.environ[_MODE_VARIABLE] = wanted


def _is_intel_torch() -> bool:
    """Lazy mode exists only on Intel's fork of torch, whose local version is `git…` or `hpu…`."""
    local = importlib.metadata.version("torch").partition("+")[2]
    return local.startswith(("git", "hpu")) and "upstream" not in local


def _connect() -> Runtime:
    try:
        importlib.import_module("habana_frameworks.torch")
        from .device import Runtime

        return Runtime(emulated=_is_emulator_loaded())
    except Exception as error:
        raise RuntimeError(f"habana_frameworks is installed but does not work: {error}") from error
