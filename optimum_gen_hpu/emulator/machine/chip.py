"""What is known about real cards: the two generations, and the faults that their owners have reported."""

import os
from typing import NamedTuple

import torch

from .emulated_device import device
from .refusals import EmulationError, called_by_optimum_habana, refusal, user_line

VARIABLE = "OPTIMUM_GEN_HPU_EMULATED_CARD"

# The repositories that reports come from.
COOKBOOK = "thediymaker/gaudi-cookbook"
GAUDI2_SETUP = "richard-rhino/gaudi2-setup"
SINGLE_CARD = "JChen-318/gaudi2-single-card-vllm"
VLLM_GAUDI = "vllm-project/vllm-gaudi"


class Chip(NamedTuple):
    # Intel's code compares this name, so it cannot say that the card is emulated.
    name: str
    # Its value in the bridge's `synDeviceType`.
    device_type: int
    largest_e4m3: float


GAUDI2 = Chip("GAUDI2", 4, 240.0)
GAUDI3 = Chip("GAUDI3", 5, 448.0)
_CHIPS = {"gaudi2": GAUDI2, "gaudi3": GAUDI3}

# float8_e4m3fn codes, without the sign bit.
_MAGNITUDE_BITS = 0x7F
_CODE_OF_240 = 0x77
_CODE_OF_NAN = 0x7F


def current_chip() -> Chip:
    choice = os.environ.get(VARIABLE, "gaudi2")
    if choice not in _CHIPS:
        raise EmulationError(f"{VARIABLE} must be gaudi2 or gaudi3, not {choice!r}")
    return _CHIPS[choice]


def largest_fp8(dtype: torch.dtype) -> float:
    return current_chip().largest_e4m3 if dtype == torch.float8_e4m3fn else torch.finfo(dtype).max


def check_fp8_codes(what: object, tensor: torch.Tensor) -> None:
    """Refuse the codes that are numbers on a CPU but not on the chip. NaN is NaN on both."""
    if tensor.dtype != torch.float8_e4m3fn or tensor.is_meta or not tensor.numel():
        return
    if current_chip() is not GAUDI2:
        return
    magnitudes = tensor.view(torch.uint8) & _MAGNITUDE_BITS
    if int(magnitudes.amax()) <= _CODE_OF_240:
        return
    if ((magnitudes > _CODE_OF_240) & (magnitudes != _CODE_OF_NAN)).any():
        raise refusal(
            what,
            "a float8_e4m3fn value is above 240, and Gaudi 2 silently reads it as infinity or NaN. "
            f"Halve the values and double their scale, or set {VARIABLE}=gaudi3",
        )


class Report(NamedTuple):
    """A fault that someone has seen on a card. Each has one source, and we have reproduced none of them."""

    fault: str
    remedy: str
    source: str

    def __str__(self) -> str:
        return f"{self.fault}. {self.remedy}. Source: {self.source}"

    def refuse(self, what: object) -> None:
        """Raise, unless the code is another project's script, which may well run on its owner's card.

        Such a script only finds the report in its summary.
        """
        if ledger := device.tolerant_ledger:
            ledger.note("unreliable", f"{user_line()} ({what}: {self})")
        elif not called_by_optimum_habana():  # its own CI ran it on cards
            raise refusal(what, str(self))
