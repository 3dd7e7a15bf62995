"""A model from its config alone: one card's share of it on meta tensors, placed as `load_model` would."""

import contextlib
import copy
import functools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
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
from optimum_gen_hpu.models.quant.matrices import Int4Matrix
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
    """A quantized checkpoint is taken to have every projection of its layers quantized."""
    config = copy.deepcopy(config)
    scheme = take_scheme(config)
    if to_fp8 and scheme and scheme.has_4_bits:
        raise ValueError("its weights have 4 bits already, so it cannot be quantized to fp8")
    # MXFP4 is widened as it loads.
    to_fp8 = to_fp8 or bool(scheme and not scheme.has_4_bits and scheme.method != "mxfp4")
    model = empty_model(config, trust_remote_code)
    _defer_weights(model, scheme)
    shares = prepare_shares(model, 0, cards) if cards > 1 else Shares()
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
    with_4_bits: set[Tensor | nn.Module] = set()
    if scheme and scheme.has_4_bits:
        with_4_bits = {module.weight for module in convert.fp8_linears(model)}
        stacks = convert.quantizable_stacks(model)
        with_4_bits |= {getattr(*location) for each in stacks for location in (each.inner, each.down)}

    @functools.cache  # tied weights stay tied
    def deferred(weight: Tensor) -> Deferred:
        entry = Entry(weight, weight.detach)
        if scheme and weight in with_4_bits:
            entry = entry._replace(matrix=lambda *_: _int4_matrix(weight, scheme))
        return Deferred(weight, entry)

    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = deferred(weight)


def _int4_matrix(weight: Tensor, scheme: Scheme) -> Int4Matrix:
    outputs, inputs = weight.shape[-2:]
    groups = torch.arange(inputs, device="cpu") // min(scheme.group_sizes, default=inputs)
    codes = weight.new_empty(outputs, inputs, dtype=torch.uint8)
    tables = outputs, int(groups[-1]) + 1
    return Int4Matrix(codes, codes.new_empty(tables), weight.new_empty(tables), groups)
