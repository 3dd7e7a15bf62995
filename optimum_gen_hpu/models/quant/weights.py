"""Quantized weights as the device keeps them: one projection's, or a stack with one for each expert.

Shapes are named as in `matrices`. A stack has the experts as a first axis.
"""

import abc
import contextlib
import contextvars
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from optimum_gen_hpu.runtime import fp8, kernels

from .matrices import NIBBLES_PER_WORD, Fp8Matrix, Int4Matrix, e2m1_values, pack_nibbles

Pick = Callable[[Tensor], Tensor]  # chooses among a stack's experts

_SMALLEST_GROUP = 8  # below it, a scale for each run of inputs would take as much room as their codes
_rounds_inputs = contextvars.ContextVar("rounds_inputs", default=True)


class StaticScale(NamedTuple):
    """[1] each. Inputs that have one need a cast and no reduction."""

    scale: Tensor
    inverse: Tensor


class _Seen(NamedTuple):
    """A tensor as it was. A reference that kept it alive at a flush would make it a result of the recipe."""

    tensor: "weakref.ref[Tensor]"
    version: int

    def is_still(self, tensor: Tensor) -> bool:
        return self.tensor() is tensor and self.version == tensor._version


class RoundedInputs:
    """The latest inputs that were rounded. A layer gives the same ones to two or three projections."""

    def __init__(self) -> None:
        self._announced: tuple[_Seen, StaticScale] | None = None
        self._latest: tuple[_Seen, tuple[Tensor, Tensor]] | None = None

    def announce(self, inputs: Tensor, scale: StaticScale) -> None:
        """None of these inputs is too large for the scale, so long as nobody changes them."""
        if not inputs.is_inference():
            self._announced = _Seen(weakref.ref(inputs), inputs._version), scale

    def of(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """[T, K] codes, and [T, 1] or [1] scales."""
        if self._latest is None or not self._latest[0].is_still(inputs):
            announced = self._announced
            static = announced[1] if announced and announced[0].is_still(inputs) else None
            self._latest = _Seen(weakref.ref(inputs, self._forget), inputs._version), _rounded(inputs, static)
        return self._latest[1]

    def _forget(self, _: object) -> None:
        self._latest = None


def _rounded(inputs: Tensor, static: StaticScale | None) -> tuple[Tensor, Tensor]:
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if static is None:
        return fp8.encode_rows(tokens)
    return fp8.encode(tokens, inverse_scales=static.inverse), static.scale


_shared_inputs = contextvars.ContextVar[RoundedInputs | None]("shared_inputs", default=None)


@contextlib.contextmanager
def sharing_rounded_inputs() -> Iterator[RoundedInputs]:
    """Share rounded inputs for one pass. A later pass may find a replay's new values in the same tensor."""
    shared = RoundedInputs()
    token = _shared_inputs.set(shared)
    try:
        yield shared
    finally:
        _shared_inputs.reset(token)


@contextlib.contextmanager
def inputs_unrounded() -> Iterator[None]:
    """Widen FP8 weights instead of rounding inputs, which would magnify tiny differences between passes."""
    token = _rounds_inputs.set(False)
    try:
        yield
    finally:
        _rounds_inputs.reset(token)


def runs_in_fp8(weight: object) -> bool:
    return isinstance(weight, Fp8Weight) and _rounds_inputs.get()


def is_quantized(module: nn.Module) -> bool:
    return any(isinstance(part, QuantizedWeight) for part in module.modules())


def has_fp8_weights(module: nn.Module) -> bool:
    return any(isinstance(part, Fp8Weight) for part in module.modules())


class QuantizedWeight(nn.Module, abc.ABC):
    scales: Tensor
    is_read_out_first = True  # False for a stack that its model's own code reads as [E, K, N]

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, **tensors: Tensor | None) -> None:
        super().__init__()
        self.shape = torch.Size(shape)  # of its values
        self.dtype = dtype
        for name, tensor in tensors.items():
            self.register_parameter(name, None if tensor is None else nn.Parameter(tensor, False))

    @property
    def device(self) -> torch.device:
        return self.scales.device

    @property
    def nbytes(self) -> int:
        """The size of its values when they are widened."""
        return self.shape.numel() * self.dtype.itemsize

    @abc.abstractmethod
    def widened(self, pick: Pick = lambda stacked: stacked) -> Tensor:
        """[..., N, K] values"""

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return linear(inputs, self.widened(), bias)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Move it, but only note a new dtype. `model.to(dtype)` would widen codes and round scales."""
        example = convert(self.scales.new_empty(0, dtype=self.dtype))
        self.dtype = example.dtype
        return super()._apply(lambda tensor: tensor.to(example.device), recurse)


class Fp8Weight(QuantizedWeight):
    codes: Tensor  # [..., N, K]
    input_scale: Tensor | None

    @classmethod
    def of(cls, matrix: Fp8Matrix, dtype: torch.dtype) -> "Fp8Weight":
        scales = matrix.scales[:, 0].clone()
        return cls(matrix.shape, dtype, codes=matrix.codes, scales=scales, input_scale=matrix.input_scale)

    @classmethod
    def stacked(cls, matrices: Sequence[Fp8Matrix], dtype: torch.dtype) -> "Fp8Weight":
        codes = torch.stack([matrix.codes for matrix in matrices])
        scales = torch.stack([matrix.scales[:, 0] for matrix in matrices])
        return cls(codes.shape, dtype, codes=codes, scales=scales, input_scale=None)

    def widened(self, pick: Pick = lambda stacked: stacked) -> Tensor:
        return fp8.decode(pick(self.codes), pick(self.scales).unsqueeze(-1), self.dtype)

    def forward(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if not runs_in_fp8(self):
            return super().forward(inputs, bias)
        shared = _shared_inputs.get()
        if self.input_scale is not None:
            rounded, input_scales = _rounded(
                inputs, StaticScale(self.input_scale, self.input_scale.reciprocal())
            )
        elif shared is not None and not inputs.is_inference():
            rounded, input_scales = shared.of(inputs)
        else:
            rounded, input_scales = _rounded(inputs, None)
        result = fp8.product(rounded, input_scales, self.codes, self.scales, bias, inputs.dtype)
        if result.requires_grad:
            result.register_hook(_refuse_gradient)
        return result.view(*inputs.shape[:-1], -1)

    def batched_product(self, inputs: Tensor, pick: Pick) -> Tensor:
        """[experts, T, N], for a stack. The inputs are [experts, T, K], or [T, K] for all alike."""
        rounded, input_scales = fp8.encode_rows(inputs)
        result = fp8.matmul(rounded, pick(self.codes), None, True, inputs.dtype)
        return (result * input_scales * pick(self.scales)[:, None]).to(inputs.dtype)


class Int4Weight(QuantizedWeight):
    """In the layout of Intel's op, with N padded to whole words. `scales` is [..., G, N]."""

    packed: Tensor  # [..., K, N / 8]
    zeros: Tensor  # [..., G, N / 8]
    groups: Tensor | None  # [..., K], unless the groups are equal runs of inputs

    @classmethod
    def of(cls, matrix: Int4Matrix, dtype: torch.dtype) -> "Int4Weight":
        return cls(matrix.shape, dtype, **_for_the_op(matrix, group_size(matrix), dtype))

    @classmethod
    def stacked(cls, matrices: Sequence[Int4Matrix], dtype: torch.dtype) -> "Int4Weight":
        size = math.gcd(*map(group_size, matrices))
        members = [_for_the_op(matrix, size, dtype) for matrix in matrices]
        tensors = {name: [member[name] for member in members] for name in members[0]}
        stacks = {name: torch.stack(parts) for name, parts in tensors.items()}
        return cls((len(matrices), *matrices[0].shape), dtype, **stacks)

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, **tensors: Tensor | None) -> None:
        super().__init__(shape, dtype, **{"groups": None} | tensors)

    def widened(self, pick: Pick = lambda stacked: stacked) -> Tensor:
        """The op takes one matrix, so a stack's lie one after another along K."""
        packed, scales, zeros = map(pick, (self.packed, self.scales, self.zeros))
        groups = None if self.groups is None else pick(self.groups)
        if groups is not None and groups.dim() == 2:
            experts = torch.arange(len(groups), dtype=groups.dtype, device=groups.device)
            groups = (groups + experts[:, None] * scales.shape[1]).flatten()
        scales = scales.to(fp8.op_dtype(self.dtype))
        values = kernels.unpack_uint4(
            packed.flatten(0, -2), scales.flatten(0, -2), zeros.flatten(0, -2), groups
        )
        values = values.view(*packed.shape[:-1], -1)[..., : self.shape[-2]]
        return values.to(self.dtype).mT


class Mxfp4Weight(Int4Weight):
    """A stack. Intel's own op for MXFP4 is left alone: docs/quantization.md says why."""

    exponents: Tensor  # [E, G, N] int8

    @classmethod
    def stacked(cls, matrices: Sequence[Int4Matrix], dtype: torch.dtype) -> "Mxfp4Weight":
        size = math.gcd(*map(group_size, matrices))
        exponents = torch.stack([matrix.regrouped(size).scales.T for matrix in matrices])
        codes = Int4Weight.stacked(list(map(_evenly_spaced, matrices)), dtype)
        return cls(codes.shape, dtype, exponents=exponents, **dict(codes.named_parameters()))

    def widened(self, pick: Pick = lambda stacked: stacked) -> Tensor:
        scales = pick(self.exponents).float().exp2().to(self.dtype).unsqueeze(-2)  # [..., G, 1, N]
        values = e2m1_values(super().widened(pick).mT).unflatten(-2, (scales.shape[-3], -1))
        return (values * scales).flatten(-3, -2).mT


def _evenly_spaced(matrix: Int4Matrix) -> Int4Matrix:
    """The codes of an MXFP4 matrix, scaled as `e2m1_values` takes them."""
    zeros = matrix.zeros[:, :1]
    return Int4Matrix(matrix.codes, zeros, torch.full_like(zeros, 2), torch.zeros_like(matrix.groups))


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError("An FP8 model cannot be trained: no gradient passes through its rounding.")


def group_size(matrix: Int4Matrix) -> int:
    """The longest equal runs of inputs that each lie in one group. A shard may begin inside a group."""
    starts = matrix.groups.diff().nonzero()[:, 0] + 1
    return math.gcd(matrix.shape[1], *starts.tolist())


def _for_the_op(matrix: Int4Matrix, size: int, dtype: torch.dtype) -> dict[str, Tensor]:
    is_in_runs = size >= _SMALLEST_GROUP
    if is_in_runs:
        matrix = matrix.regrouped(size)
    outputs, inputs = matrix.shape
    groups = matrix.scales.shape[1]
    # The op wants a number of groups that divides K, even where it is told each input's group.
    spare_groups = next(count for count in range(groups, inputs + 1) if inputs % count == 0) - groups
    spare_outputs = -outputs % NIBBLES_PER_WORD
    codes = pad(matrix.codes.T, (0, spare_outputs))
    zeros, scales = (
        pad(part.T, (0, spare_outputs, 0, spare_groups)) for part in (matrix.zeros, matrix.scales)
    )
    tensors = {
        "packed": pack_nibbles(codes),
        "zeros": pack_nibbles(zeros),
        "scales": scales.to(fp8.op_dtype(dtype)).contiguous(),
    }
    return tensors if is_in_runs else tensors | {"groups": matrix.groups.int()}
