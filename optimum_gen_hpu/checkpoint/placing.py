"""Tensors that only say where their values will come from, and placing those values one weight at a time.

transformers loads these in place of the weights. So it renames, merges and ties them as it does for any
checkpoint, and reads nothing. Each parameter can then be read by itself, or one expert of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu.compat.moe_layouts import projections, put_in_stacks, stackable_lists
from optimum_gen_hpu.models.moe.forms import FEW_EXPERTS
from optimum_gen_hpu.models.moe.layers import StackedMoE, Stacks
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.parallel.shares import ExpertShare, Shares, share_of
from optimum_gen_hpu.models.quant.matrices import WHOLE, Fp8Matrix, Matrix, PlainMatrix, joined
from optimum_gen_hpu.models.quant.modules import Location, linear_sizes, quantize_linear, quantize_stack
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.tracing import Args, Kwargs

from . import convert
from .formats import Entry, matrix_of

aten = torch.ops.aten
_NEW_TENSORS = (aten.empty_like.default, aten.zeros_like.default)
_INITIALIZERS = (aten.zero_.default, aten.normal_.default)
_SAME_VALUES = (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default)


class _Call(NamedTuple):
    op: OpOverload
    args: Args
    kwargs: Kwargs
    result: int  # which of the op's tensors


class Deferred(Tensor):
    """A tensor without values. Its `source` is a checkpoint's entry, or an op on other deferred tensors."""

    source: Entry | _Call
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["Deferred"], layout: Tensor, source: Entry | _Call) -> "Deferred":
        tensor: Any = Tensor._make_wrapper_subclass(cls, layout.shape, dtype=layout.dtype)
        tensor.source = source
        return tensor

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags:
            args, kwargs = tree_map_only(Deferred, Deferred.read, (args, kwargs))
            return op(*args, **kwargs)
        if op in _INITIALIZERS:
            return args[0]  # a few models initialize part of a weight that they have just loaded
        if op._schema.is_mutable:
            raise ValueError(f"transformers changes this model's weights while it loads them ({op})")
        meta_args, meta_kwargs = tree_map_only(Tensor, _layout, (args, kwargs))
        layouts = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if op in _NEW_TENSORS:
            return torch.zeros_like(layouts, device="cpu")
        if op in _SAME_VALUES:
            return Deferred(layouts, args[0].source)
        numbers = iter(range(len(tree_leaves(layouts))))
        return tree_map_only(
            Tensor, lambda layout: Deferred(layout, _Call(op, args, kwargs, next(numbers))), layouts
        )

    def read(self) -> Tensor:
        """Its values, which may be a view of the mapped file."""
        source = self.source
        if isinstance(source, Entry):
            return source.values().to(self.dtype)
        args, kwargs = tree_map_only(Deferred, _read_whole, (source.args, source.kwargs))
        return tree_leaves(source.op(*args, **kwargs))[source.result].to(self.dtype)

    def matrix(self, *expert: int) -> Matrix:
        """It, or one expert of it, as a matrix. A quantized one stays quantized unless it was rearranged."""
        source = self.source
        if isinstance(source, Entry):
            return matrix_of(source, *expert)
        if source.op in (aten.stack.default, aten.cat.default):
            parts, *axis = source.args
            dim = (axis[0] if axis else 0) % self.dim()
            if source.op is aten.stack.default and expert and dim == 0:
                return parts[expert[0]].matrix()
            if source.op is aten.cat.default and dim == self.dim() - 2:
                return joined([part.matrix(*expert) for part in parts])
        if source.op is aten.transpose.int and expert and {dim % 3 for dim in source.args[1:]} == {1, 2}:
            return source.args[0].matrix(*expert).transposed()
        return PlainMatrix(self.read()[expert])


def _layout(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _read_whole(tensor: Deferred) -> Tensor:
    """transformers was told that it is contiguous, and may have taken a view that needs that."""
    return tensor.read().contiguous()


class Placer:
    """Replaces a model's deferred tensors by this rank's share of their values, on the device."""

    def __init__(self, model: PreTrainedModel, shares: Shares, to_fp8: bool, runtime: Runtime) -> None:
        self._model = model
        self._shares = shares
        self._runtime = runtime
        self._to_fp8 = to_fp8
        self._rounded = set(convert.fp8_linears(model) if to_fp8 else ())
        # By the identity of the deferred tensor, which is kept alive with it. Tied weights stay tied.
        self._placed: dict[int, tuple[Deferred, nn.Parameter]] = {}

    def place_all(self) -> None:
        for layer in find_moe_layers(self._model):
            if isinstance(layer, StackedMoE):
                self._place_experts(layer.stacks())
        for experts in stackable_lists(self._model):
            self._place_listed(experts)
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
            matrix = matrix.transposed()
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
        share = self._shares.experts.get(stacks, ExpertShare())
        self._place_stack(stacks, stacks.inner, share.experts, share.inner_outputs, WHOLE)
        self._place_stack(stacks, stacks.down, share.experts, [WHOLE], share.down_inputs)
        if stacks.biases:
            inner, down = (getattr(*location).read()[share.experts] for location in stacks.biases)
            self._put(stacks.biases[0], torch.cat([inner[:, part] for part in share.inner_outputs], dim=1))
            self._put(stacks.biases[1], down * 0 if share.down_inputs.start else down)

    def _place_stack(
        self, stacks: Stacks, location: Location, experts: slice, outputs: Sequence[slice], inputs: slice
    ) -> None:
        stack = getattr(*location)
        matrices: list[Matrix] = []
        for expert in range(len(stack))[experts]:
            if matrices and matrices[0].is_meta:  # an estimate's experts are all alike
                matrices.append(matrices[0])
                continue
            matrix = stack.matrix(expert)
            to_fp8 = self._to_fp8 or isinstance(matrix, Fp8Matrix)
            if not stacks.out_first:  # any scales lie along the other axis, so FP8 is rounded again
                matrix = matrix.transposed()
            matrix = joined([matrix.take(part, inputs) for part in outputs])
            matrices.append(self._for_the_card(matrix, to_fp8))
        quantized = convert.stack_of(matrices, stack.dtype)
        if quantized is not None:
            quantize_stack(location, quantized.to(self._runtime.device), stacks.out_first)
            return
        plain = [matrix.values().to(stack.dtype) for matrix in matrices]
        self._put(location, torch.stack([values if stacks.out_first else values.T for values in plain]))

    def _place_listed(self, experts: Sequence[nn.Module]) -> None:
        """Stack them. A few plain ones gain nothing by it, and mixed formats would have to be widened."""

        def read(linear: Any) -> Matrix:
            share = share_of(linear)
            matrix = linear.weight.matrix().take(*share.slices if share else ())
            return self._for_the_card(matrix, linear in self._rounded)

        dtype = next(experts[0].parameters()).dtype
        inners, downs, is_plain = [], [], True
        for expert in experts:
            gate, up, down = parts = [read(linear) for linear in projections(expert)]
            is_plain &= all(isinstance(part, PlainMatrix) for part in parts)
            if is_plain and len(experts) <= FEW_EXPERTS:
                return
            inners.append(joined([gate, up]))
            downs.append(down)
        if is_plain:
            stacks = (torch.stack([matrix.values() for matrix in each]) for each in (inners, downs))
            put_in_stacks(experts, *(self._upload(stack, dtype) for stack in stacks))
        elif (inner := convert.stack_of(inners, dtype)) and (outer := convert.stack_of(downs, dtype)):
            put_in_stacks(experts, inner.to(self._runtime.device), outer.to(self._runtime.device))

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
        """Always copies. A view would keep its file mapped, and the other ranks' shares with it."""
        return self._runtime.upload(values.to(dtype, copy=True, memory_format=torch.contiguous_format))

    @staticmethod
    def _for_the_card(matrix: Matrix, to_fp8: bool) -> Matrix:
        return matrix.as_fp8() if to_fp8 or isinstance(matrix, Fp8Matrix) else matrix


def _is_projection(module: nn.Module, weight: Tensor) -> bool:
    return weight.dim() == 2 and linear_sizes(module) is not None
