"""A model from its config alone: one card's share of it on meta tensors, placed as `load_model` would."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.checkpoint import convert
from optimum_gen_hpu.checkpoint.formats import Entry
from optimum_gen_hpu.checkpoint.load import auto_class, keep_complex_on_host, take_scheme
from optimum_gen_hpu.checkpoint.placing import Deferred, Placer
from optimum_gen_hpu.checkpoint.schemes import Scheme
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import first_line
from optimum_gen_hpu.models.parallel.plan import prepare_shares
from optimum_gen_hpu.models.parallel.shares import Shares
from optimum_gen_hpu.models.quant.matrices import MXFP4_GROUP, Int4Matrix, Matrix, Mxfp4Matrix, PlainMatrix
from optimum_gen_hpu.runtime.device import Runtime


def empty_model(config: PretrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """In bfloat16."""
    options = {versions.DTYPE_NAME: torch.bfloat16, "trust_remote_code": trust_remote_code}
    try:
        with torch.device("meta"):
            model = auto_class(config).from_config(config, **options)
    except Exception as error:  # a model's code can fail in any way on a value that it does not expect
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ValueError(f"transformers cannot build a model from this config ({cause})") from error
    keep_complex_on_host(model)
    return model.eval().requires_grad_(False)


def placed_model(
    config: PretrainedConfig, runtime: Runtime, cards: int, to_fp8: bool, trust_remote_code: bool
) -> PreTrainedModel:
    """A quantized checkpoint is taken to have every projection quantized, or as gpt-oss only its experts."""
    config = copy.deepcopy(config)
    scheme = take_scheme(config)
    if to_fp8 and scheme and scheme.has_4_bits:
        raise ValueError("its weights have 4 bits already, so it cannot be quantized to fp8")
    to_fp8 = to_fp8 or bool(scheme and not scheme.has_4_bits and not scheme.has_mxfp4)
    model = empty_model(config, trust_remote_code)
    _defer_weights(model, scheme)
    is_packed = scheme is not None and scheme.packs_experts(to_fp8)
    shares = prepare_shares(model, 0, cards, is_packed) if cards > 1 else Shares()
    with runtime.launch():
        Placer(model, shares, to_fp8, runtime).place_all()
    return model


def not_modelled(reason: str) -> ValueError:
    return ValueError(f"This model has no estimate. It would run in a parent's loop, because {reason}.")


@contextlib.contextmanager
def first_of(cards: int) -> Iterator[None]:
    """Makes this process rank 0 of a group whose collectives do nothing."""
    if cards == 1:
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=cards, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _defer_weights(model: PreTrainedModel, scheme: Scheme | None) -> None:
    matrices: dict[object, Callable[..., Matrix]] = {}  # by weight
    if scheme and scheme.has_4_bits:
        for weight in (module.get_parameter("weight") for module in convert.fp8_linears(model)):
            matrices[weight] = functools.partial(_packed_matrix, weight, scheme, True)
    if scheme and scheme.method == "fp8" and scheme.has_mxfp4:
        for weight in (module.get_parameter("weight") for module in convert.fp8_linears(model)):
            matrices[weight] = PlainMatrix(weight.detach()).as_fp8
    if scheme and (scheme.has_4_bits or scheme.has_mxfp4):
        for stacks in convert.quantizable_stacks(model):
            for weight in (getattr(*stacks.inner), getattr(*stacks.down)):
                matrices[weight] = functools.partial(_packed_matrix, weight, scheme, stacks.out_first)

    @functools.cache  # tied weights stay tied
    def deferred(weight: Tensor) -> Deferred:
        return Deferred(weight, Entry(weight, weight.detach, matrices.get(weight)))

    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = deferred(weight)


def _packed_matrix(weight: Tensor, scheme: Scheme, out_first: bool, *_: int) -> Matrix:
    outputs, inputs = weight.shape[-2:][:: 1 if out_first else -1]
    is_mxfp4 = scheme.has_mxfp4
    size = MXFP4_GROUP if is_mxfp4 else min(scheme.group_sizes, default=inputs)
    groups = torch.arange(inputs, device="cpu") // size
    codes = weight.new_empty(outputs, inputs, dtype=torch.uint8)
    zeros = codes.new_empty(outputs, int(groups[-1]) + 1)
    scales = weight.new_empty(zeros.shape, dtype=torch.int8 if is_mxfp4 else None)
    matrix = (Mxfp4Matrix if is_mxfp4 else Int4Matrix)(codes, zeros, scales, groups)
    return matrix if out_first else matrix.transposed()
