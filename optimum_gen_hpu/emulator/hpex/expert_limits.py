"""Where `mixture_of_experts` is not the kernel at all, and where cards are reported to fail on it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from optimum_gen_hpu.emulator.machine.chip import GAUDI2, current_chip
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.reports import COOKBOOK, GAUDI2_SETUP, Report

from .kernel_math import ACTIVATIONS
from .untraced import untraced

_OP = "hpu.mixture_of_experts"
_LOOP_ACTIVATIONS = ACTIVATIONS | {"gelu": F.gelu}  # the exact form, unlike the kernel's
# The one size that is reported not to build. Four tokens did.
_UNCHUNKED_EXPERTS = 512
_UNCHUNKED_TOKENS = 16

_UNSCALED = Report(
    "outside torch.compile, eager mode multiplies by the intermediate scale and never undoes it",
    "Compile the call",
    "HabanaAI/gaudi-pytorch-bridge, habana_eager/ops/mixture_of_experts.cpp",
)
_HANG = Report(
    "in bfloat16 this overload hangs a Gaudi 2",
    "Use ordinary ops",
    f"{COOKBOOK}, docs/kernels/what-did-not-work.md",
)
_UNCHUNKED = Report(
    "for so many experts it fails to build on a Gaudi 2",
    "Pass chunk_size and total_experts",
    f"{GAUDI2_SETUP}, FINDINGS.md, section 18",
)


def check_limits(
    overload: str, states: Tensor, experts: int, chunk_size: int = 0, total_experts: int = 0, **_: object
) -> None:
    if isinstance(states, FakeTensor):
        return  # dynamo would bury the refusal in an error of its own, and the graph's first run follows
    if report := _report_on(overload, states, experts, bool(chunk_size and total_experts)):
        report.refuse(f"{_OP}.{overload}")


def _report_on(overload: str, states: Tensor, experts: int, is_chunked: bool) -> Report | None:
    if overload.startswith("fp8"):
        return _UNSCALED if device.runs_op_by_op() else None
    if current_chip() is not GAUDI2:
        return None
    if overload == "bias_fused_weights" and states.dtype == torch.bfloat16:
        return _HANG
    is_large = experts >= _UNCHUNKED_EXPERTS and len(states) >= _UNCHUNKED_TOKENS
    return _UNCHUNKED if is_large and not is_chunked else None


@untraced
def loop_or_kernel(op: OpOverload, states: Tensor, *operands: object, **chunking: int) -> Tensor:
    """The op as autograd meets it. Dispatch modes lie below, so of the loop they see only the parts."""
    if device.runs_op_by_op() and not isinstance(states, FakeTensor):
        named = dict(zip((argument.name for argument in op._schema.arguments[1:]), operands, strict=False))
        return _through_every_expert(states, **named)  # type: ignore[arg-type]
    return op._op_dk(torch._C.DispatchKey.Autograd, states, *operands, **chunking)


def _through_every_expert(
    states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    w1: Sequence[Tensor] = (),
    w2: Sequence[Tensor] = (),
    w12: Sequence[Tensor] = (),
) -> Tensor:
    total = torch.zeros_like(states, memory_format=torch.contiguous_format)
    for index, down in enumerate(w3):
        gate, up = w12[index].chunk(2, dim=0 if permuted_weights else 1) if w12 else (w1[index], w2[index])
        gate, up, down = (weight.mT if permuted_weights else weight for weight in (gate, up, down))
        share = (router_weights * (expert_routing_table == experts_min + index)).sum(-1, keepdim=True)
        total = total + (_LOOP_ACTIVATIONS[activation](states @ gate) * (states @ up)) @ down * share
    return total
