"""Puts quantized weights into a model's own modules, which keep their identity and their hooks.

Code that reads the old weight gets its values, widened on each read. So a model's own loop over its experts
still works, and our passes go to the quantized weight itself.
"""

import functools
import re
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .weights import QuantizedWeight

_SUFFIX = "_quantized"


class Location(NamedTuple):
    """Where a module keeps a tensor."""

    module: nn.Module
    name: str

    def get(self) -> Tensor | QuantizedWeight:
        return stack_in(self.module, self.name)

    def put(self, tensor: Tensor) -> None:
        self.module._parameters[self.name] = nn.Parameter(tensor, requires_grad=False)


def stack_in(module: object, name: str) -> Any:
    """The module's attribute without widening it, or None."""
    return getattr(module, name + _SUFFIX, None) or getattr(module, name, None)


class _Copy(Tensor):
    """A widened weight. It refuses writes, which would be lost: PEFT merges a LoRA through `weight.data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            "A quantized weight cannot be changed. Merge an adapter before quantizing, or never."
        )

    data = property(_refuse, _refuse)


_IN_PLACE = re.compile(
    r"(?!requires_grad|detach|share_memory)[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv)__"
)
for _name in filter(_IN_PLACE.fullmatch, dir(Tensor)):
    setattr(_Copy, _name, _Copy._refuse)


def _read_only(values: Tensor) -> Tensor:
    values.__class__ = _Copy
    return values


class QuantizedLinear(nn.Linear):
    quantized: QuantizedWeight

    def forward(self, input: Tensor) -> Tensor:
        return self.quantized(input, self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _read_only(self.quantized.widened())


def weight_in(linear: nn.Module) -> Tensor | QuantizedWeight:
    """A linear layer's weight, without widening it."""
    return linear.quantized if isinstance(linear, QuantizedLinear) else linear.get_parameter("weight")


def linear_sizes(module: nn.Module) -> tuple[int, int] | None:
    """Its inputs and outputs. None for routers that derive from `Linear` but return more than a product."""
    if isinstance(module, Conv1D):
        return module.weight.shape[0], module.weight.shape[1]
    if isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear"):
        return module.in_features, module.out_features
    return None


def is_only_a_product(module: nn.Module) -> bool:
    """Whether a `QuantizedLinear` can take its place."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def quantize_linear(module: nn.Module, weight: QuantizedWeight) -> None:
    del module._parameters["weight"]
    module.__class__ = QuantizedLinear
    vars(module).update(out_features=weight.shape[0], in_features=weight.shape[1])
    module.quantized = weight.train(module.training)


def quantize_stack(location: Location, weight: QuantizedWeight, out_first: bool) -> None:
    module, name = location
    del module._parameters[name]
    module.add_module(name + _SUFFIX, weight.train(module.training))
    cls: type = type(module)
    module.__class__ = _widening(cls, name, out_first)


@functools.cache
def _widening(cls: type, name: str, out_first: bool) -> type:
    def read(module: nn.Module) -> Tensor:
        values = getattr(module, name + _SUFFIX).widened()
        return _read_only(values if out_first else values.mT)

    return type(cls.__name__, (cls,), {"__module__": cls.__module__, name: property(read)})
