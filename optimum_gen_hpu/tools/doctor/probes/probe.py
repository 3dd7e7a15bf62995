"""What a probe is, and the few tools that probes share."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import habana_frameworks.torch.hpu as hpu
import numpy as np
import torch
from habana_frameworks.torch.hpu import metrics

from optimum_gen_hpu import emulator
from optimum_gen_hpu.errors import first_line
from optimum_gen_hpu.runtime.compiled import compile_statically
from optimum_gen_hpu.runtime.device import Runtime

NO_GRAPHS = "generate(hpu_graphs=False), or in eager mode generate(torch_compile=False)"
SAMPLE_OUTSIDE = "generate(sample_in_graph=False), which helps only if the fault is confined to graphs"
NO_SETTING = "none: every generate() call relies on this"
NOT_RELIED_ON = "none needed: generate() does not rely on this, but other code tested on the emulator may"

T = TypeVar("T")
Check = Callable[[Runtime], None]


class Mismatch(Exception):
    """The device did not do what the probe expected."""


@dataclass(frozen=True)
class Probe:
    name: str
    assumption: str
    workaround: str
    check: Check
    # The only execution mode in which it applies, or None for both.
    mode: str | None
    # If the probe has further conditions, this says why it does not apply, or returns None.
    skip_reason: Callable[[Runtime], str | None] | None = None

    def why_skipped(self, runtime: Runtime) -> str | None:
        if self.mode not in (None, runtime.mode):
            return f"{self.mode} mode only"
        return self.skip_reason(runtime) if self.skip_reason else None

    def failure(self, runtime: Runtime) -> str | None:
        """Run the check. Return what went wrong, in one line, or None."""
        try:
            with emulator.strict() if runtime.emulated else contextlib.nullcontext(), runtime.launch():
                self.check(runtime)
        except Exception as error:
            line = first_line(error)
            return line if isinstance(error, Mismatch) else f"{type(error).__name__}: {line}"
        return None


def probe(
    assumption: str,
    workaround: str,
    mode: str | None = None,
    skip_reason: Callable[[Runtime], str | None] | None = None,
) -> Callable[[Check], Probe]:
    return lambda check: Probe(check.__name__, assumption, workaround, check, mode, skip_reason)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Mismatch(otherwise)


def to_host(tensor: torch.Tensor) -> np.ndarray:
    host = tensor.cpu()
    return (host.float() if host.dtype == torch.bfloat16 else host).numpy().copy()


def expect(what: str, actual: torch.Tensor | np.ndarray, expected: object, tolerance: float = 0.0) -> None:
    """Compare with a value from the host. NaN equals NaN, and the tolerance is absolute."""
    got = to_host(actual) if isinstance(actual, torch.Tensor) else actual
    wanted = np.asarray(expected)
    require(got.shape == wanted.shape, f"{what}: the shape is {list(got.shape)}, not {list(wanted.shape)}")
    wrong = np.argwhere(~np.isclose(got.astype(float), wanted, rtol=0, atol=tolerance, equal_nan=True))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise Mismatch(f"{what}: got {got[at]} at {list(at)}, expected {wanted[at]}")


def upload(runtime: Runtime, values: object, dtype: type = np.float32) -> torch.Tensor:
    # `np.array` copies, so the tensor shares no memory with the values that it is compared with.
    return runtime.upload(np.array(values, dtype))


def as_graph(runtime: Runtime, body: Callable[..., T], **wrapper_options: bool) -> Callable[..., T]:
    """Wraps the body as the decode step is wrapped: in an HPU graph in lazy mode, else compiled."""
    if runtime.mode == "eager":
        return compile_statically(body)
    errors: list[Exception] = []

    def guarded(*args: torch.Tensor) -> T | None:
        # A capture left open would spoil the probes that follow.
        try:
            return body(*args)
        except Exception as error:
            errors.append(error)
            return None

    wrapped = hpu.wrap_in_hpu_graph_func(guarded, **wrapper_options)

    def call(*args: torch.Tensor, **kwargs: bool) -> T:
        output = wrapped(*args, **kwargs)
        if errors:
            raise errors.pop()
        return output

    return call


def metric(runtime: Runtime, name: str) -> dict[str, Any]:
    """One of the bridge's metrics, once the work so far has finished."""
    runtime.synchronize()
    found = metrics.metric_global(name)
    require(found is not None, f"the bridge has no metric named {name}")
    return dict(found.stats())


def recipes_compiled(runtime: Runtime) -> int:
    """How many recipes this process has compiled so far."""
    return int(metric(runtime, "graph_compilation")["TotalNumber"])


def unseen_constant() -> float:
    """A random number from 1 to 2, so that no cache of recipes is likely to hold work that uses it."""
    return float(np.random.default_rng().uniform(1, 2))
