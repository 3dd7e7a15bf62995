"""Gives a model of deferred tensors its real weights. The host holds one of them at a time."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu.models.moe.layers import Stacked, Stacks, find_blocks
from optimum_gen_hpu.models.parallel.shares import ExpertShare, Shares, share_of
from optimum_gen_hpu.models.quant.matrices import WHOLE, Fp8Matrix, Matrix, PlainMatrix, joined
from optimum_gen_hpu.models.quant.modules import Location, linear_sizes, quantize_linear, quantize_stack
from optimum_gen_hpu.runtime.device import Runtime

from . import convert
from .deferred import Deferred

_UNSHARED = ExpertShare([WHOLE], WHOLE)


class Placer:
    def __init__(self, model: PreTrainedModel, shares: Shares, to_fp8: bool, runtime: Runtime) -> None:
        self._model = model
        self._shares = shares
        self._runtime = runtime
        self._to_fp8 = to_fp8
        self._rounded = set(convert.fp8_linears(model) if to_fp8 else ())
        self._quantizable = convert.quantizable_stacks(model)
        # By the identity of the deferred tensor, which is kept alive with it. Tied weights stay tied.
        self._placed: dict[int, tuple[Deferred, nn.Parameter]] = {}

    def place_all(self) -> None:
        for block in find_blocks(self._model):
            if isinstance(block, Stacked):
                self._place_experts(block.stacks())
        for path, module in list(self._model.named_modules()):
            weight = module._parameters.get("weight")
            if isinstance(weight, Deferred) and (share_of(module) or _is_projection(module, weight)):
                self._place_matrix(path.rpartition(".")[2], module, weight)
            self._place_rest(module)
            self._runtime.flush()
        self._model.to(self._runtime.device)  # the buffers that no checkpoint has

    def _place_matrix(self, name: str, module: nn.Module, weight: Deferred) -> None:
        share = share_of(module)
        outputs, inputs = share.slices if share else (WHOLE, WHOLE)
        is_transposed = isinstance(module, Conv1D)
        matrix = weight.matrix()
        if is_transposed:
            matrix = PlainMatrix(matrix.values().T)
        matrix = matrix.take(outputs, inputs)
        padding = self._shares.lines.get(module, matrix.shape[0]) - matrix.shape[0]
        if padding:
            matrix = PlainMatrix(pad(matrix.values(), (0, 0, 0, padding)))
        quantized = None
        if convert.can_stay_quantized(name, module) and module is not self._model.get_output_embeddings():
            quantized = convert.weight_of(self._for_the_card(matrix, module in self._rounded), weight.dtype)
        if quantized is not None:
            quantize_linear(module, quantized.to(self._runtime.device))
        elif id(weight) not in self._placed:
            self._keep(weight, matrix.values().T if is_transposed else matrix.values())
        if share and isinstance(module, nn.Linear):
            module.out_features, module.in_features = matrix.shape
            if isinstance(module.bias, Deferred):
                bias = pad(module.bias.read()[outputs], (0, padding))
                self._put(Location(module, "bias"), bias if share.inputs.start == 0 else bias * 0)

    def _place_experts(self, stacks: Stacks) -> None:
        share = self._shares.experts.get(stacks, _UNSHARED)
        self._place_stack(stacks, stacks.inner, list(share.inner_outputs), WHOLE)
        self._place_stack(stacks, stacks.down, [WHOLE], share.down_inputs)
        if stacks.biases and share is not _UNSHARED:
            inner, down = (getattr(*location).read() for location in stacks.biases)
            self._put(stacks.biases[0], torch.cat([inner[:, part] for part in share.inner_outputs], dim=1))
            self._put(stacks.biases[1], down if self._shares.rank == 0 else down * 0)

    def _place_stack(self, stacks: Stacks, location: Location, outputs: list[slice], inputs: slice) -> None:
        stack = getattr(*location)
        may_quantize = stacks in self._quantizable
        matrices = []
        for expert in range(len(stack)):
            matrix = stack.matrix(expert)
            to_fp8 = self._to_fp8 or isinstance(matrix, Fp8Matrix)
            if not stacks.out_first:  # any scales lie along the other axis, so FP8 is rounded again
                matrix = PlainMatrix(matrix.values().T)
            matrix = joined([matrix.take(part, inputs) for part in outputs])
            matrices.append(self._for_the_card(matrix, to_fp8) if may_quantize else matrix)
        quantized = convert.stack_of(matrices, stack.dtype) if may_quantize else None
        if quantized is not None:
            quantize_stack(location, quantized.to(self._runtime.device), stacks.out_first)
            return
        experts = [matrix.values().to(stack.dtype) for matrix in matrices]
        self._put(location, torch.stack([values if stacks.out_first else values.T for values in experts]))

    def _place_rest(self, module: nn.Module) -> None:
        for name, tensor in module._parameters.items():
            if not isinstance(tensor, Deferred):
                continue
            if id(tensor) not in self._placed:
                own = self._shares.vectors.get(Location(module, name))
                self._keep(tensor, tensor.read() if own is None else tensor.read()[own.start : own.stop])
            module._parameters[name] = self._placed[id(tensor)][1]
        for name, buffer in module._buffers.items():
            if isinstance(buffer, Deferred):
                module._buffers[name] = self._upload(buffer.read(), buffer.dtype)

    def _keep(self, tensor: Deferred, values: Tensor) -> None:
        self._placed[id(tensor)] = (
            tensor,
            nn.Parameter(self._upload(values, tensor.dtype), requires_grad=False),
        )

    def _put(self, location: Location, values: Tensor) -> None:
        location.put(self._upload(values, getattr(*location).dtype))

    def _upload(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """A view would keep its file mapped, and the other ranks' shares with it."""
        return self._runtime.upload(values.to(dtype, copy=True, memory_format=torch.contiguous_format))

    @staticmethod
    def _for_the_card(matrix: Matrix, to_fp8: bool) -> Matrix:
        return matrix.as_fp8() if to_fp8 or isinstance(matrix, Fp8Matrix) else matrix


def _is_projection(module: nn.Module, weight: Tensor) -> bool:
    return weight.dim() == 2 and linear_sizes(module) is not None
