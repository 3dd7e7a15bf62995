"""Which of a model's weights become FP8, and `quantize`, which rounds them in place."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NoReturn, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.compat.moe_layouts import projections, put_in_stacks, stackable_lists
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.models.backends.select import generating_model
from optimum_gen_hpu.models.code import is_plain_tensor
from optimum_gen_hpu.models.families import has_dtensors
from optimum_gen_hpu.models.moe.layers import StackedMoE, Stacks
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.quant.matrices import Fp8Matrix, Int4Matrix, Matrix, Mxfp4Matrix, PlainMatrix
from optimum_gen_hpu.models.quant.modules import is_only_a_product, quantize_linear, quantize_stack
from optimum_gen_hpu.models.quant.weights import Fp8Weight, Int4Weight, Mxfp4Weight, QuantizedWeight
from optimum_gen_hpu.params import QUANTIZATIONS, check_choice
from optimum_gen_hpu.runtime.failures import explaining_out_of_memory

Model = TypeVar("Model")

# Routers decide between experts by small differences, and PEFT's layers are read and trained by PEFT.
_LEFT_WIDE = {"gate", "router", "shared_expert_gate", "lora_A", "lora_B"}
# Their weights are read as matrices on every pass: by our latent attention, and by Mamba's own code.
_READ_AS_MATRICES = {"kv_b_proj", "dt_proj"}
_TOWERS = {"vision_tower", "vision_model", "visual", "audio_tower", "multi_modal_projector"}
_WORTH_MENTIONING = 0.1  # of the layers' weights


def quantize(model: Model, method: str) -> Model:
    """Round the weights of the model's layers to FP8. Changes the model in place, and returns it."""
    check_choice("method", method, QUANTIZATIONS)
    target = generating_model(model)
    runtimes.current()
    if has_dtensors(target):
        raise ValueError("transformers has sharded this model. Use load_model(quantization=...) instead.")
    if any(type(module) is Int4Weight for module in target.modules()):
        raise ValueError("This model has 4-bit weights already.")
    if hasattr(target, "free_generation_cache"):
        target.free_generation_cache()  # its graphs would keep the wide weights
    with torch.no_grad(), explaining_out_of_memory():
        rounded = set(fp8_linears(target))
        for experts in stackable_lists(target):
            if rounded.issuperset(projections(experts[0])):
                _round_listed(experts)
        for module in fp8_linears(target):
            weight = module.get_parameter("weight")
            matrix = PlainMatrix(_on_host(weight.T if isinstance(module, Conv1D) else weight))
            quantize_linear(module, Fp8Weight.of(matrix.as_fp8(), weight.dtype).to(weight.device))
        for stacks in quantizable_stacks(target):
            _round_stacks(stacks)
    finish(target)
    return model


def fp8_linears(model: PreTrainedModel) -> list[nn.Module]:
    """The projections in the language model's layers. Embeddings and the LM head stay as they are."""
    # T5's code reads this weight on every pass, for its dtype.
    left_wide = _LEFT_WIDE | {"wo"} if model.config.is_encoder_decoder else _LEFT_WIDE
    return [
        module
        for names, module in _in_layers(model)
        if can_stay_quantized(names[-1], module) and left_wide.isdisjoint(names)
    ]


def can_stay_quantized(name: str, module: nn.Module) -> bool:
    return is_only_a_product(module) and name not in _READ_AS_MATRICES | _LEFT_WIDE


def quantizable_stacks(model: PreTrainedModel) -> list[Stacks]:
    return [layer.stacks() for layer in find_moe_layers(model) if isinstance(layer, StackedMoE)]


def weight_of(matrix: Matrix, dtype: torch.dtype) -> QuantizedWeight | None:
    """The device's form of a quantized matrix, or None for a plain one. FP8 must come from `as_fp8`."""
    if isinstance(matrix, Fp8Matrix):
        return Fp8Weight.of(matrix, dtype)
    return Int4Weight.of(matrix, dtype) if isinstance(matrix, Int4Matrix) else None


def stack_of(matrices: Sequence[Matrix], dtype: torch.dtype) -> QuantizedWeight | None:
    """The matrices as one quantized stack, or None unless all have one quantized format."""
    fp8_matrices = [matrix for matrix in matrices if isinstance(matrix, Fp8Matrix)]
    if len(fp8_matrices) == len(matrices):
        return Fp8Weight.stacked(fp8_matrices, dtype)
    int4_matrices = [matrix for matrix in matrices if isinstance(matrix, Int4Matrix)]
    if len(int4_matrices) < len(matrices):
        return None
    return (Mxfp4Weight if isinstance(matrices[0], Mxfp4Matrix) else Int4Weight).stacked(int4_matrices, dtype)


def finish(model: PreTrainedModel) -> None:
    """Keep a quantized model from being saved, and warn if many of its weights were left wide."""
    vars(model)["save_pretrained"] = refuse_saving
    layers = [module for _, module in _in_layers(model)]
    quantized = sum(module.shape.numel() for module in layers if isinstance(module, QuantizedWeight))
    wide = sum(weight.numel() for weight in _wide_matrices(layers))
    if wide > _WORTH_MENTIONING * (wide + quantized):
        share = 100 * wide / (wide + quantized)
        logger.warning(
            "optimum-gen-hpu: %.0f%% of the weights in this model's layers are not quantized.", share
        )


def refuse_saving(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "A quantized or sharded model cannot be saved: its weights are laid out for this card. "
        "Keep the checkpoint that it was loaded from."
    )


def _round_stacks(stacks: Stacks) -> None:
    for location in (stacks.inner, stacks.down):
        weight = location.get()
        experts: Iterable[Tensor]
        if isinstance(weight, Mxfp4Weight):
            experts = (_on_host(weight.widened(itemgetter(expert))) for expert in range(weight.shape[0]))
        elif isinstance(weight, Tensor) and is_plain_tensor(weight):
            experts = _on_host(weight if stacks.out_first else weight.mT)
        else:
            continue
        rounded = Fp8Weight.stacked([PlainMatrix(expert).as_fp8() for expert in experts], weight.dtype)
        quantize_stack(location, rounded.to(weight.device), stacks.out_first)


def _round_listed(experts: Sequence[nn.Module]) -> None:
    weights = [[linear.get_parameter("weight") for linear in projections(expert)] for expert in experts]
    rounded = [[PlainMatrix(_on_host(weight)).as_fp8() for weight in own] for own in weights]
    first = weights[0][0]
    inner = Fp8Weight.stacked([Fp8Matrix.joined([gate, up]) for gate, up, _ in rounded], first.dtype)
    down = Fp8Weight.stacked([down for *_, down in rounded], first.dtype)
    put_in_stacks(experts, inner.to(first.device), down.to(first.device))


def _on_host(weight: Tensor) -> Tensor:
    """Rounding on the host compiles nothing, and gives the codes that loading would."""
    return weight.detach() if weight.is_meta else weight.detach().cpu()


def _in_layers(model: PreTrainedModel) -> Iterator[tuple[list[str], nn.Module]]:
    """The modules inside a numbered layer, each with the parts of its name."""
    for path, module in model.named_modules():
        names = path.split(".")
        if any(map(str.isdigit, names)) and _TOWERS.isdisjoint(names):
            yield names, module


def _wide_matrices(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        if not isinstance(module, QuantizedWeight):
            yield from (weight for weight in module.parameters(recurse=False) if weight.dim() > 1)
