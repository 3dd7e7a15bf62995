"""A projection's weight on the host, in any format. It is cut to a rank's share before anything is widened.

Shapes: N outputs, K inputs, G groups of inputs that share a scale.
"""

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optimum_gen_hpu.runtime import fp8

WHOLE = slice(None)
NIBBLES_PER_WORD = 8  # in an int32
SYMMETRIC_ZERO = 8  # the code of zero, where a format has no zero points
MXFP4_GROUP = 32  # inputs that share an exponent
_WIDENED_AT_ONCE = 2**20  # numbers


class Matrix(abc.ABC):
    @property
    @abc.abstractmethod
    def shape(self) -> torch.Size:
        """[N, K]"""

    @abc.abstractmethod
    def take(self, outputs: slice = WHOLE, inputs: slice = WHOLE) -> "Matrix": ...

    @abc.abstractmethod
    def values(self) -> Tensor:
        """[N, K]"""

    @property
    def is_meta(self) -> bool:
        return any(isinstance(part, Tensor) and part.is_meta for part in vars(self).values())

    def transposed(self) -> "Matrix":
        return TransposedMatrix(self)

    def as_fp8(self) -> "Fp8Matrix":
        """The matrix in FP8, with one scale for each output, and no code that the card lacks."""
        outputs, inputs = self.shape
        step = outputs if self.is_meta else max(_WIDENED_AT_ONCE // inputs, 1)
        parts = [self.take(slice(start, start + step))._rounded() for start in range(0, outputs, step)]
        return Fp8Matrix.joined(parts)

    def _rounded(self) -> "Fp8Matrix":
        values = self.values().float()
        scales = fp8.row_scales(values)
        return Fp8Matrix((values / scales).to(fp8.E4M3), scales)


@dataclass(frozen=True)
class PlainMatrix(Matrix):
    weight: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def take(self, outputs: slice = WHOLE, inputs: slice = WHOLE) -> "PlainMatrix":
        return PlainMatrix(self.weight[outputs, inputs])

    def values(self) -> Tensor:
        return self.weight


@dataclass(frozen=True)
class TransposedMatrix(Matrix):
    """It counts as plain, since any scales lie along the wrong axis, until it is transposed again."""

    original: Matrix

    @property
    def shape(self) -> torch.Size:
        return torch.Size(reversed(self.original.shape))

    @property
    def is_meta(self) -> bool:
        return self.original.is_meta

    def take(self, outputs: slice = WHOLE, inputs: slice = WHOLE) -> "TransposedMatrix":
        return TransposedMatrix(self.original.take(inputs, outputs))

    def values(self) -> Tensor:
        return self.original.values().T

    def transposed(self) -> Matrix:
        return self.original


@dataclass(frozen=True)
class Fp8Matrix(Matrix):
    codes: Tensor  # [N, K]
    scales: Tensor  # [N, G] float32
    groups: Tensor | None = None  # [K], unless G is 1
    input_scale: Tensor | None = None  # [1], if the checkpoint has calibrated one

    @classmethod
    def joined(cls, parts: Sequence["Fp8Matrix"]) -> "Fp8Matrix":
        codes = torch.cat([part.codes for part in parts])
        return dataclasses.replace(parts[0], codes=codes, scales=torch.cat([part.scales for part in parts]))

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def take(self, outputs: slice = WHOLE, inputs: slice = WHOLE) -> "Fp8Matrix":
        groups = None if self.groups is None else self.groups[inputs]
        return Fp8Matrix(self.codes[outputs, inputs], self.scales[outputs], groups, self.input_scale)

    def values(self) -> Tensor:
        return self.codes.float() * (self.scales if self.groups is None else self.scales[:, self.groups])

    def _rounded(self) -> "Fp8Matrix":
        # Checkpoints are made for codes up to 448. Halving a code is exact, but for the very smallest.
        factor = 1 if fp8.largest_code() == torch.finfo(fp8.E4M3).max else 2
        input_scale = None if self.input_scale is None else self.input_scale * factor
        if self.groups is not None or self.codes.dtype != fp8.E4M3:
            # No scale of Intel's product varies along the inputs.
            return dataclasses.replace(super()._rounded(), input_scale=input_scale)
        codes = self.codes if factor == 1 else _halved(self.codes)
        return Fp8Matrix(codes, self.scales * factor, None, input_scale)


@dataclass(frozen=True)
class Int4Matrix(Matrix):
    codes: Tensor  # [N, K] uint8, from 0 to 15
    zeros: Tensor  # [N, G] uint8
    scales: Tensor  # [N, G]
    groups: Tensor  # [K]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def take(self, outputs: slice = WHOLE, inputs: slice = WHOLE) -> "Int4Matrix":
        codes = self.codes[outputs, inputs]
        return type(self)(codes, self.zeros[outputs], self.scales[outputs], self.groups[inputs])

    def values(self) -> Tensor:
        return (self.codes.float() - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()

    def regrouped(self, size: int) -> "Int4Matrix":
        """With a group for each `size` inputs in turn. Each such run must lie in one of its own groups."""
        kept = self.groups[::size]
        groups = torch.arange(self.shape[1], device="cpu") // size
        return type(self)(self.codes, self.zeros[:, kept], self.scales[:, kept], groups)


class Mxfp4Matrix(Int4Matrix):
    """Its `scales` are int8 exponents of two, and its codes count E2M1's values outward from `zeros`.

    Intel's op for 4-bit integers can then unpack them, and `e2m1_values` spaces them out.
    """

    @classmethod
    def of(cls, pairs: Tensor, exponents: Tensor) -> "Mxfp4Matrix":
        """From a checkpoint's [N, K / 2] bytes, each of which has two signs and two magnitudes."""
        magnitudes = pairs & 0x77
        negatives = magnitudes & (pairs >> 3 & 0x11) * 7
        codes = unpack_nibbles(SYMMETRIC_ZERO * 0x11 + magnitudes - 2 * negatives)
        zeros = pairs.new_full(exponents.shape, SYMMETRIC_ZERO)
        return cls(codes, zeros, exponents, torch.arange(codes.shape[1], device="cpu") // MXFP4_GROUP)

    def values(self) -> Tensor:
        evenly_spaced = 2 * (self.codes.float() - SYMMETRIC_ZERO)
        return e2m1_values(evenly_spaced) * self.scales.float().exp2().index_select(1, self.groups)


def e2m1_values(evenly_spaced: Tensor) -> Tensor:
    """0, 2, 4, ... 14 become 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with their signs. No step rounds in bfloat16.

    A lookup would be a gather of single numbers, which a card is slow at.
    """
    up_to_2, up_to_4 = evenly_spaced.clamp(-8, 8), evenly_spaced.clamp(-12, 12)  # where the spacing doubles
    return evenly_spaced.sub(up_to_2, alpha=0.25).sub(up_to_4, alpha=0.5)


def joined(parts: Sequence[Matrix]) -> Matrix:
    """The matrices one after another along the outputs. Parts that are not alike are widened."""
    first = parts[0]
    if len(parts) == 1:
        return first
    fp8_parts = [part for part in parts if isinstance(part, Fp8Matrix) and _has_groups_of(part, first)]
    if len(fp8_parts) == len(parts):
        return Fp8Matrix.joined(fp8_parts)
    int4_parts = [part for part in parts if isinstance(part, Int4Matrix) and _has_groups_of(part, first)]
    if len(int4_parts) == len(parts):
        tables = [(part.codes, part.zeros, part.scales) for part in int4_parts]
        codes, zeros, scales = map(torch.cat, zip(*tables, strict=True))
        return type(int4_parts[0])(codes, zeros, scales, int4_parts[0].groups)
    return PlainMatrix(torch.cat([part.values() for part in parts]))


def _halved(codes: Tensor) -> Tensor:
    """Halve each code by looking its byte up, since a CPU's casts to and from FP8 are slow."""
    every_code = torch.arange(256, dtype=torch.uint8, device=codes.device).view(fp8.E4M3)
    table = (every_code.float() / 2).to(fp8.E4M3).view(torch.uint8)
    halves = table.index_select(0, codes.view(torch.uint8).flatten().int())
    return halves.view(codes.shape).view(fp8.E4M3)


def _has_groups_of(part: Fp8Matrix | Int4Matrix, other: Matrix) -> bool:
    if type(part) is not type(other):
        return False
    groups = getattr(other, "groups", None)
    if part.groups is None or groups is None:
        return part.groups is groups
    return torch.equal(part.groups, groups)


def unpack_nibbles(words: Tensor) -> Tensor:
    """[..., N] words of any width to uint8, with each word's nibbles in turn, lowest first."""
    pairs = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def pack_nibbles(nibbles: Tensor) -> Tensor:
    pairs = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return pairs.flatten().view(torch.int32).view(*nibbles.shape[:-1], -1)
