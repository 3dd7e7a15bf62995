"""What optimum-habana's other scripts expect of `args`, the generation config and the model once loaded."""

from __future__ import annotations

import argparse
import copy
import os
from typing import TYPE_CHECKING

from optimum_gen_hpu.errors import Notices, UsageError
from optimum_gen_hpu.tools.loading import LoadedModel

from .generate_options import generate_options

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import GenerationConfig

# Scripts read these from the config, on or off, and hand them to the forward pass.
_ALWAYS_STATED = (
    "attn_softmax_bf16",
    "use_flash_attention",
    "flash_attention_recompute",
    "flash_attention_causal_mask",
    "flash_attention_fast_softmax",
    "use_flex_attention",
    "clear_hpu_graphs_cache",
    "reduce_recompile",
)


def script_config(args: argparse.Namespace, loaded: LoadedModel) -> GenerationConfig:
    config = copy.deepcopy(loaded.model.generation_config)
    stated = {name: getattr(args, name) for name in _ALWAYS_STATED}
    for name, value in (stated | generate_options(args, loaded)).items():
        setattr(config, name, value)
    # A script pads its own forward passes to a few lengths only if this is set.
    config.static_shapes = True
    config.valid_sequence_lengths = None
    # True would make a script call `allocate_kv_cache`, which few classes have. None keeps our cache too.
    config.reuse_cache = None if args.reuse_cache else False
    return config


def record_choices(args: argparse.Namespace, loaded: LoadedModel, config: GenerationConfig) -> None:
    """Replace what the flags left open by what was chosen, since scripts use these values as they are."""
    args.device = loaded.runtime.device.type
    for name in ("temperature", "top_p"):
        if getattr(args, name) is None:
            chosen = getattr(config, name)
            setattr(args, name, 1.0 if chosen is None else chosen)
    args.local_rank = int(os.environ.get("LOCAL_RANK") or 0)
    args.global_rank = int(os.environ.get("RANK") or 0)
    args.world_size = int(os.environ.get("WORLD_SIZE") or 0)


def prepare_for_scoring(args: argparse.Namespace, loaded: LoadedModel) -> None:
    """Prepare the model for a script that calls it directly, as `run_lm_eval.py` does.

    A script with a --max_graphs flag keeps to a few fixed shapes, so its passes can be captured. Any other
    script might get a graph for every length.
    """
    if "max_graphs" not in args:
        return
    _check_own_passes(loaded)
    # With graphs, that script pads its prompts on the right, and only our step passes over such padding.
    must_not_pad = args.use_hpu_graphs and not _takes_the_step(loaded)
    _capture_forward(args, loaded)
    if must_not_pad:
        args.use_hpu_graphs = False
        Notices().say("`args.use_hpu_graphs` is now False: this model cannot continue a right-padded prompt.")


def _check_own_passes(loaded: LoadedModel) -> None:
    """The script calls the model itself, so nothing of ours corrects those passes."""
    from optimum_gen_hpu.compat.gaudi_faults import forward_fault
    from optimum_gen_hpu.compat.unpatched import is_gaudi_class
    from optimum_gen_hpu.models.backends.select import generating_model

    model = generating_model(loaded.model)
    if is_gaudi_class(model) and (fault := forward_fault(model)):
        raise UsageError(
            f"optimum-habana's forward pass mishandles {fault}, so this script's scores would be wrong: "
            "pass --model_classes transformers"
        )


def _takes_the_step(loaded: LoadedModel) -> bool:
    from optimum_gen_hpu.errors import Refusal
    from optimum_gen_hpu.models.backends.select import check_model, generating_model, make_backend

    model = generating_model(loaded.model)
    if model is not loaded.model:
        return False
    try:
        check_model(model)
        with loaded.runtime.launch():
            make_backend(model)
    except Refusal:
        return False
    return True


def _capture_forward(args: argparse.Namespace, loaded: LoadedModel) -> None:
    from optimum_gen_hpu.compat.unpatched import is_gaudi_class
    from optimum_gen_hpu.runtime.bridge import hpu

    if args.use_hpu_graphs and is_gaudi_class(loaded.model):
        # This warning looks for padding on the host, which a capture does not allow.
        loaded.model.base_model.warn_if_padding_and_no_attention_mask = _no_warning
        hpu.wrap_in_hpu_graph(loaded.model, max_graphs=args.max_graphs)
    elif args.use_hpu_graphs or args.torch_compile:
        Notices().say(
            "the script's own forward passes are neither captured nor compiled: "
            "that needs HPU graphs and optimum-habana's class for the model."
        )


def _no_warning(input_ids: Tensor, attention_mask: Tensor | None) -> None:
    """A script that pads on the right needs no mask."""
