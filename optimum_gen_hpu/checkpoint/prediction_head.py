"""Loads a checkpoint's first prediction head beside its model, quantized and sharded as that is."""

import copy
import re
from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import nn
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel, modeling_layers, modeling_utils
from transformers.utils import ContextManagers

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal, first_line
from optimum_gen_hpu.models.families import RANK_COUNT, rank_count
from optimum_gen_hpu.models.parallel.plan import prepare_shares
from optimum_gen_hpu.models.parallel.shares import Shares
from optimum_gen_hpu.models.prediction_head import MtpModel, PredictionHead
from optimum_gen_hpu.models.quant.weights import has_fp8_weights
from optimum_gen_hpu.runtime.device import Runtime

from .formats import TensorFiles, read_entries
from .load import FOLDER, take_scheme
from .placing import Deferred, Placer


def head_files(name: str, config: PretrainedConfig, hub_options: Mapping[str, object]) -> TensorFiles:
    """The checkpoint's files. Raises ValueError if they have no head, which takes no weight to find out."""
    if not versions.IS_V5:
        raise ValueError(versions.NO_HEADS)
    try:
        files = TensorFiles(name, hub_options)
    except (OSError, ValueError) as error:
        raise ValueError(f"`use_mtp` cannot read the checkpoint {name!r}: {first_line(error)}") from error
    if not any(map(_head_keys(config).search, files.layouts)):
        raise ValueError(f"`use_mtp` needs a checkpoint with prediction heads, and {name} has none.")
    return files


def load_head(model: PreTrainedModel, runtime: Runtime) -> PredictionHead:
    """Raises ValueError if the checkpoint has none, and Refusal if transformers cannot build it."""
    folder = vars(model).get(FOLDER, model.name_or_path)
    files = head_files(folder, model.config, {})
    from transformers import conversion_mapping  # version 4.55 has none

    scheme = take_scheme(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    wanted = re.compile(
        "|".join([_head_keys(model.config).pattern, *getattr(model, "_keys_shared_with_mtp", ())])
    )
    entries = read_entries(files, scheme)
    tensors = {key: Deferred(entry.layout, entry) for key, entry in entries.items() if wanted.search(key)}
    head = empty_head(model)
    # The model's own are only those that it has needed, and apply only inside its decoder.
    conversions = conversion_mapping.get_checkpoint_conversion_mapping(head.config.model_type)
    main = SimpleNamespace(config=model.config, _weight_conversions=conversions) if conversions else model
    settings = modeling_utils.LoadStateDictConfig(
        weight_mapping=head.get_weight_conversions(main),
        dtype=model.dtype,
        dtype_plan=model._get_dtype_plan(model.dtype),
    )
    report, _ = modeling_layers.convert_and_load_state_dict_in_model(head, tensors, settings)
    if unfit := report.missing_keys | {key for key, *_ in report.mismatched_keys}:
        raise Refusal(f"transformers finds no fitting weight for `{min(unfit)}`")
    return placed_head(head, model, runtime, to_fp8=scheme is None and has_fp8_weights(model))


def empty_head(model: PreTrainedModel) -> PreTrainedModel:
    """On the meta device, and without the model's embedding and LM head, which loading must not touch."""
    config = copy.deepcopy(versions.text_config(model.config))
    config.num_mtp_layers = 1
    # Qwen3-Next and Qwen3.5 do not describe their head, which is like their last layer.
    for kinds in ("layer_types", "mlp_layer_types"):
        if getattr(config, kinds, None) and not getattr(config, f"mtp_{kinds}", None):
            setattr(config, f"mtp_{kinds}", getattr(config, kinds)[-1:])
    bare = SimpleNamespace(
        config=config, get_decoder=model.get_decoder, get_input_embeddings=lambda: None, lm_head=None
    )
    try:
        with ContextManagers(MtpModel.get_init_context(model.dtype, False, False, None)):
            return MtpModel(bare, 1).eval()
    except Exception as error:  # it guesses at the model's parts
        raise Refusal(f"transformers cannot build it ({first_line(error)})") from error


def placed_head(
    head: PreTrainedModel, model: PreTrainedModel, runtime: Runtime, to_fp8: bool
) -> PredictionHead:
    """Takes an `empty_head` with deferred weights."""
    head.__class__ = PredictionHead
    shares = Shares()
    if (ranks := rank_count(model)) > 1:
        # A plan names the parts of a decoder's layers, so the head's layer is shown as one of those.
        decoder = copy.copy(head)
        decoder._modules = head._modules | {"layers": nn.ModuleList([head.layers[0].mtp_block])}
        shares = prepare_shares(decoder, torch.distributed.get_rank(), ranks)
        vars(head)[RANK_COUNT] = ranks
    with runtime.launch():
        Placer(head, shares, to_fp8, runtime).place_all()
    head.tie_with_main_model(model)
    return head


def _head_keys(config: PretrainedConfig) -> re.Pattern[str]:
    """A head is saved as one more layer, or else under a name of its own."""
    return re.compile(rf"^(model\.)?(layers\.{versions.text_config(config).num_hidden_layers}\.|mtp[._])")
