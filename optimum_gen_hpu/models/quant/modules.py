"""Puts quantized weights into a model's own modules, which keep their identity and their hooks.

Code that reads the old weight gets its values, widened on each read. So a model's own loop over its experts
still works, and our passes go to the quantized weight itself.
"""

import functools
import re
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu.models.code import address_of
from optimum_gen_hpu.runtime.bridge import flush

from .weights import QuantizedWeight

_SUFFIX = "_quantized"
_PART = "stack_part"
_EXPERTS_AT_ONCE = 16  # unpacking a whole stack at once could take five times its widened size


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


@dataclass(frozen=True)
class StackPart:
    """Where the weight of a linear layer lies in a stack of [E, N, K]."""

    stack: Tensor | QuantizedWeight
    expert: int
    outputs: slice
    address: int | None  # of a plain weight, which is a view


class StackedLinear(nn.Linear):
    """Its weight is a part of a quantized stack."""

    quantized: QuantizedWeight  # the whole stack

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        part = vars(self)[_PART]
        return _read_only(self.quantized.widened(lambda stacked: stacked[part.expert])[part.outputs])


def put_in_stack(linear: nn.Module, stack: Tensor | QuantizedWeight, expert: int, outputs: slice) -> None:
    """A plain weight stays a parameter under its own name, so that it can be saved and written to."""
    address = None
    if isinstance(stack, Tensor):
        Location(linear, "weight").put(stack[expert, outputs])
        address = address_of(linear.get_parameter("weight"))
    else:
        del linear._parameters["weight"]
        linear.__class__ = StackedLinear
        linear.quantized = stack.train(linear.training)
    vars(linear).update(out_features=outputs.stop - outputs.start, in_features=stack.shape[2])
    vars(linear)[_PART] = StackPart(stack, expert, outputs, address)


def stack_part(linear: nn.Module) -> StackPart | None:
    """None once the weight has been moved or replaced. The stack is then let go."""
    part = vars(linear).get(_PART)
    if part is not None and part.address is not None:
        weight = linear._parameters.get("weight")
        if weight is None or address_of(weight) != part.address:
            del vars(linear)[_PART]
            return None
    return part


def weight_in(linear: nn.Module) -> Tensor | QuantizedWeight:
    """A linear layer's weight without widening it, or the quantized stack that has it."""
    is_quantized = isinstance(linear, QuantizedLinear | StackedLinear)
    return linear.quantized if is_quantized else linear.get_parameter("weight")  # type: ignore[return-value]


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
    module._parameters.pop(name, None)
    weight.is_read_out_first = out_first
    module.add_module(name + _SUFFIX, weight.train(module.training))
    cls: type = type(module)
    module.__class__ = _widening(cls, name)


@functools.cache
def _widening(cls: type, name: str) -> type:
    def read(module: nn.Module) -> Tensor:
        weight = getattr(module, name + _SUFFIX)
        runs = []
        for start in range(0, weight.shape[0], _EXPERTS_AT_ONCE):
            values = weight.widened(itemgetter(slice(start, start + _EXPERTS_AT_ONCE)))
            runs.append(values if weight.is_read_out_first else values.mT)
            flush()
        return _read_only(torch.cat(runs))

    return type(cls.__name__, (cls,), {"__module__": cls.__module__, name: property(read)})
