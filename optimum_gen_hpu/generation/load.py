"""`load_model`: for a model that is quantized, or sharded, or too large to be held whole before it is."""

import os
from collections import Counter
from contextlib import suppress

import torch
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.checkpoint import convert
from optimum_gen_hpu.checkpoint.formats import TensorFiles, read_entries
from optimum_gen_hpu.checkpoint.load import FOLDER, deferred_model, find_folder, name_some, take_scheme
from optimum_gen_hpu.checkpoint.placing import Deferred, Placer
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import logger
from optimum_gen_hpu.models.parallel.plan import check_heads, plan_of, prepare_shares, whole_weights
from optimum_gen_hpu.models.parallel.shares import Shares
from optimum_gen_hpu.models.quant.weights import is_quantized
from optimum_gen_hpu.params import PARALLEL_STRATEGIES, QUANTIZATIONS, check_choice
from optimum_gen_hpu.runtime import ranks
from optimum_gen_hpu.runtime.process import check_launched

from .enable import enable

_WORTH_MENTIONING = 0.1  # of a model's weights


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = torch.bfloat16,
    quantization: str | None = None,
    parallel_strategy: str | None = None,
    revision: str = "main",
    token: str | None = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> PreTrainedModel:
    """The model, enabled and on the device. FP8 and 4-bit checkpoints stay quantized.

    `quantization="fp8"` rounds a plain checkpoint as it loads. With `parallel_strategy="tp"`, each of
    torchrun's processes calls this and gets its share. `dtype` may be "auto", for the checkpoint's.
    """
    check_choice("quantization", quantization, (None, *QUANTIZATIONS))
    check_choice("parallel_strategy", parallel_strategy, (None, *PARALLEL_STRATEGIES))
    runtimes.current()  # it must start before a config imports a model's code
    name = os.fspath(name_or_path)
    return load_configured(
        name,
        AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision, token=token),
        dtype=dtype,
        quantization=quantization,
        parallel_strategy=parallel_strategy,
        revision=revision,
        token=token,
        trust_remote_code=trust_remote_code,
        attn_implementation=attn_implementation,
    )


def load_configured(
    name: str,
    config: PretrainedConfig,
    *,
    dtype: torch.dtype | str,
    quantization: str | None,
    parallel_strategy: str | None,
    revision: str,
    token: str | None,
    trust_remote_code: bool,
    attn_implementation: str | None,
) -> PreTrainedModel:
    """`load_model` for a config that has been read, and perhaps changed."""
    runtime = runtimes.current()
    hub_options = {"revision": revision, "token": token}
    dtype = _chosen_dtype(dtype, config)
    scheme = take_scheme(config)
    if quantization and scheme and scheme.has_4_bits:
        raise ValueError(f"its weights have 4 bits already, so it cannot be quantized to {quantization}")
    group = _join(config) if parallel_strategy == "tp" else None

    folder = find_folder(name, revision, token)
    entries = read_entries(TensorFiles(name, hub_options), scheme)
    deferred = {key: Deferred(entry.layout, entry) for key, entry in entries.items()}
    model = deferred_model(
        config, deferred, dtype, trust_remote_code, attn_implementation, scheme is not None
    )
    model.name_or_path = name
    model.config.name_or_path = name
    vars(model)[FOLDER] = folder
    with suppress(OSError):  # it has no file for this, and keeps what its config says
        model.generation_config = type(model.generation_config).from_pretrained(name, **hub_options)
    if scheme is not None:
        model.generation_config.use_cache = True  # calibration turns it off, and AutoAWQ leaves it so

    is_packed = scheme is not None and scheme.packs_experts(quantization == "fp8")
    shares = Shares() if group is None else prepare_shares(model, group.rank, group.count, is_packed)
    if group is not None:
        _mention_whole_weights(model, shares)
        vars(model)["save_pretrained"] = convert.refuse_saving
    with runtime.launch():
        Placer(model, shares, quantization == "fp8", runtime).place_all()
    if quantization or is_quantized(model):
        convert.finish(model)
    return enable(model)


def _chosen_dtype(dtype: torch.dtype | str, config: PretrainedConfig) -> torch.dtype:
    wanted = (getattr(config, versions.DTYPE_NAME, None) or torch.float32) if dtype == "auto" else dtype
    found = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
    if found not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"`dtype` must be bfloat16, float16, float32 or 'auto', but is {wanted!r}.")
    return found


def _join(config: PretrainedConfig) -> ranks.Ranks | None:
    """Join the other ranks, if there are any. What the config rules out is refused before any download."""
    check_launched("`parallel_strategy='tp'`")
    count = int(os.environ["WORLD_SIZE"])
    plan_of(config)
    check_heads(config, count)
    return ranks.join(runtimes.current()) if count > 1 else None


def _mention_whole_weights(model: PreTrainedModel, shares: Shares) -> None:
    sizes: Counter[str] = Counter()
    for path, weight in whole_weights(model, shares):
        sizes[".".join("*" if name.isdigit() else name for name in path.split("."))] += weight.numel()
    share = sizes.total() / model.num_parameters()
    if share > _WORTH_MENTIONING and shares.rank == 0:
        largest = name_some([path for path, _ in sizes.most_common()])
        logger.warning(
            "optimum-gen-hpu: every rank holds %.0f%% of the weights whole: %s.", 100 * share, largest
        )
