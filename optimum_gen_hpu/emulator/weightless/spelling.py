"""Lets code that spells its card "hpu" run on meta tensors, and take its branches for a Gaudi."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, overrides

from optimum_gen_hpu.emulator.posing.spelling import names_hpu
from optimum_gen_hpu.emulator.posing.torch_patches import patched_torch

_HPU = torch.device("hpu", 0)
_META = torch.device("meta")
_GET_DEVICE = vars(torch._C.TensorBase)["device"].__get__


class _HpuIsMeta(overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func == _GET_DEVICE:
            return _HPU
        if func is torch.device:
            return func(*args, **kwargs)
        # The emulator's own fixes to optimum-habana write its card as a CPU device object.
        if isinstance(kwargs.get("device"), torch.device) or names_hpu(kwargs.get("device")):
            # A counter, such as `token_idx`, keeps its value, since the host reads it back.
            is_counter = func is torch.tensor and isinstance(args[0], int)
            kwargs["device"] = "cpu" if is_counter else _META
        if func in (Tensor.to, torch._C._nn._parse_to):
            args = tuple(_META if names_hpu(arg) else arg for arg in args)
        return func(*args, **kwargs)


@contextlib.contextmanager
def spelled_hpu() -> Iterator[None]:
    with patched_torch(), _HpuIsMeta():
        yield
