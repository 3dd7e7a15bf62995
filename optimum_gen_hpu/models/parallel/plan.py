"""Decides each rank's share from transformers' plan, and prepares the modules for it. It reads no weight.

What a plan leaves out, or says in a way that we do not know, stays whole on every rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.models.families import RANK_COUNT
from optimum_gen_hpu.models.moe.layouts import find_moe_layers
from optimum_gen_hpu.models.quant.modules import Location, linear_sizes

from .experts import share_experts
from .shares import (
    Share,
    Shares,
    gather_outputs,
    set_share,
    share_of,
    sum_outputs,
    take_own_inputs,
    take_own_tokens,
)

_COLUMNS = {"colwise", "local_colwise", "unit_colwise"}
_ROWS = {"rowwise", "local_rowwise"}
_GATHERED = {"colwise_rep", "colwise_gather_output"}
_SPLIT = {"rowwise_rep", "rowwise_split_input"}
# These ask for nothing that inference on whole hidden states needs.
_IDLE = {
    *("local", "gather", "local_params", "sequence_parallel", "replicate", "mla_kv_a_proj"),
    *("replicated_with_grad_allreduce", "embedding_rowwise", "embedding_colwise"),
}
_HEADS = {
    "layers.*.self_attn.q_proj": "colwise",
    "layers.*.self_attn.o_proj": "rowwise",
}
_LATENT_HEADS = {
    **_HEADS,
    "layers.*.self_attn.q_a_proj": "replicate",
    "layers.*.self_attn.q_b_proj": "colwise",
    "layers.*.self_attn.kv_b_proj": "colwise",
}
# Where a plan leaves a large model's attention out, or shards what the model's code needs whole.
_AMENDMENTS = {
    # Its mask is made from all heads' values.
    "doge": {f"layers.*.self_attn.{name}_proj": "replicate" for name in ("o", "dt")},
    # Its gate's cutoff is a statistic of all features.
    "gemma3n_text": {"layers.*.mlp.down_proj": "replicate"},
    "starcoder2": {"layers.*.mlp.c_proj": "rowwise"},
    "deepseek_v2": _LATENT_HEADS,
    "deepseek_v3": _LATENT_HEADS,
    "gpt_oss": _HEADS | {f"layers.*.self_attn.{name}": "colwise" for name in ("k_proj", "v_proj", "sinks")},
}
_ALIGNMENT = 8  # of the lines of a rank's embedding


def plan_of(config: PretrainedConfig) -> dict[str, str]:
    """transformers' plan for this config, with our amendments. Raises ValueError if there is none."""
    text = config.get_text_config()
    plan = getattr(text, "base_model_tp_plan", None)
    if not plan or config.is_encoder_decoder:
        raise ValueError(f"transformers has no tensor-parallel plan for {config.model_type}")
    return plan | _AMENDMENTS.get(text.model_type, {})


def check_heads(config: PretrainedConfig, ranks: int) -> None:
    """Raises ValueError unless each rank's query heads can have their keys and values beside them."""
    settings = vars(config.get_text_config())  # reading an attribute fails where the layers differ in it
    heads = settings.get("num_attention_heads")
    if isinstance(heads, int) and heads % ranks:
        raise ValueError(f"{ranks} processes cannot share the model's num_attention_heads of {heads}")
    groups = settings.get("num_key_value_heads")
    if isinstance(groups, int) and groups % ranks and ranks % groups:
        raise ValueError(f"{ranks} processes cannot share the model's num_key_value_heads of {groups}")


def prepare_shares(model: PreTrainedModel, rank: int, count: int, has_packed_experts: bool = False) -> Shares:
    """Adds the hooks and changes the counts of heads. The caller must then cut the weights."""
    shares = Shares(rank, count)
    plan = plan_of(model.config)
    check_heads(model.config, count)
    vars(model)[RANK_COUNT] = count
    moe_layers = find_moe_layers(model)
    for layer in moe_layers:
        share_experts(layer, shares, has_packed_experts)
    in_moe_layers = {module for layer in moe_layers for module in layer.module.modules()}
    for parent, styles in _planned(model, plan).items():
        if parent not in in_moe_layers:
            _share_unit(parent, styles, shares)
    _share_vocabulary(model, shares)
    return shares


def whole_weights(model: PreTrainedModel, shares: Shares) -> Iterator[tuple[str, Tensor]]:
    """The weights that every rank holds whole, with their names."""
    stacks = {location.module for stacks in shares.experts for location in (stacks.inner, stacks.down)}
    shared = {weight for module in model.modules() if share_of(module) for weight in module.parameters()}
    shared |= {weight for module in stacks for weight in module.parameters(recurse=False)}
    return ((path, weight) for path, weight in model.named_parameters() if weight not in shared)


def _planned(model: PreTrainedModel, plan: Mapping[str, str]) -> dict[nn.Module, dict[str, str]]:
    """For each module of the language model: the styles of its projections and its own parameters."""
    text = model.config.get_text_config()
    owners = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    decoder = [owner for owner in owners if type(owner.config) is type(text)][-1]
    styles: defaultdict[nn.Module, dict[str, str]] = defaultdict(dict)
    for path, parent in decoder.named_modules():
        linears = (name for name, child in parent.named_children() if linear_sizes(child))
        for name in (*linears, *parent._parameters):
            style = plan.get(re.sub(r"\b\d+\b", "*", f"{path}.{name}"))
            if style is not None and style not in _IDLE:
                styles[parent][name] = style
    return styles


def _share_unit(parent: nn.Module, styles: Mapping[str, str], shares: Shares) -> None:
    """Share an attention or an MLP. Between its column and row projections, each rank works alone."""
    linears = {name: getattr(parent, name) for name in styles if name not in parent._parameters}
    if not all(type(linear) is nn.Linear for linear in linears.values()):
        return
    for name, linear in linears.items():
        if styles[name] in _GATHERED:
            shares.cut_outputs(linear)
            shares.lines[linear] = len(shares.part(linear.out_features))
            linear.register_forward_hook(gather_outputs)
        elif styles[name] in _SPLIT and linear.in_features % shares.count == 0:
            shares.cut_inputs(linear)
            linear.register_forward_pre_hook(take_own_inputs)
            linear.register_forward_hook(sum_outputs)
    if {*styles.values()} <= _COLUMNS | _ROWS | _GATHERED | _SPLIT:
        columns = {name: linear for name, linear in linears.items() if styles[name] in _COLUMNS}
        rows = [linear for name, linear in linears.items() if styles[name] in _ROWS]
        _share_parts(parent, columns, rows, [name for name in styles if name not in linears], shares)


def _share_parts(
    parent: nn.Module,
    columns: Mapping[str, nn.Linear],
    rows: Sequence[nn.Linear],
    vectors: Sequence[str],
    shares: Shares,
) -> None:
    groups = _heads(parent, columns.get("k_proj"))
    is_copied = groups is not None and groups < shares.count  # several ranks then hold each of these heads
    copied = {"k_proj", "v_proj"} if is_copied else set()
    sizes = [linear.out_features for name, linear in columns.items() if name not in copied]
    sizes += [linear.in_features for linear in rows]
    if not (columns and rows) or any(size % shares.count for size in sizes):
        return
    if not _has_whole_heads(parent, columns, shares.count):
        return  # this layer has other heads than the config says
    for name, linear in columns.items():
        if groups is not None and name in copied:
            size = linear.out_features // groups
            head = shares.rank * groups // shares.count
            shares.cut_outputs(linear, range(head * size, (head + 1) * size))
        else:
            shares.cut_outputs(linear)
    for linear in rows:
        shares.cut_inputs(linear)
        linear.register_forward_hook(sum_outputs)
    for name in vectors:
        shares.vectors[Location(parent, name)] = shares.part(len(getattr(parent, name)))
    _share_norms_by_head(parent, columns, shares)
    _recount_heads(parent, groups, shares.count)


def _share_norms_by_head(attention: nn.Module, columns: Mapping[str, nn.Linear], shares: Shares) -> None:
    """Cohere's query and key norms have a line for each head, which no plan mentions."""
    for kind in "qk":
        norm: Any = getattr(attention, f"{kind}_norm", None)
        weight = getattr(norm, "weight", None)
        if weight is not None and weight.dim() == 2 and (share := share_of(columns[f"{kind}_proj"])):
            size = weight.shape[1]
            shares.vectors[Location(norm, "weight")] = range(
                share.outputs.start // size, share.outputs.stop // size
            )


def _heads(attention: nn.Module, projection: nn.Linear | None) -> int | None:
    head_size = getattr(attention, "head_dim", None)
    return projection.out_features // head_size if head_size and projection is not None else None


def _has_whole_heads(attention: nn.Module, columns: Mapping[str, nn.Linear], ranks: int) -> bool:
    heads = getattr(attention, "num_heads", None) or _heads(attention, columns.get("q_proj")) or ranks
    groups = _heads(attention, columns.get("k_proj")) or ranks
    return heads % ranks == 0 and max(groups, ranks) % min(groups, ranks) == 0


def _recount_heads(attention: nn.Module, groups: int | None, ranks: int) -> None:
    """Most attention code takes its counts of heads from its tensors. The rest reads these attributes."""
    settings = vars(attention)
    change = functools.partial(_change, settings)
    if "num_heads" in settings:  # older code joins the heads into this size
        change(("hidden_size",), lambda size: size // ranks)
    change(("num_heads", "num_attention_heads"), lambda heads: heads // ranks)
    change(("num_key_value_heads", "num_kv_heads"), lambda heads: max(heads // ranks, 1))
    if groups is not None and groups < ranks:
        change(("num_key_value_groups",), lambda queries: queries * groups // ranks)


def _change(settings: dict[str, int], names: Sequence[str], change: Callable[[int], int]) -> None:
    for name in settings.keys() & set(names):
        settings[name] = change(settings[name])


def _share_vocabulary(model: PreTrainedModel, shares: Shares) -> None:
    """A multimodal model's embedding stays whole, since rank 0 alone puts the images into a prompt."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return
    is_lookup = type(embedding) is nn.Embedding or type(embedding).__name__.endswith("ScaledWordEmbedding")
    is_shared = is_lookup and model.config.get_text_config() is model.config
    if is_shared:
        tokens = shares.part(embedding.num_embeddings)
        size = embedding.embedding_dim
        set_share(embedding, Share(tokens, range(size), embedding.num_embeddings, size))
        shares.lines[embedding] = (len(tokens) // _ALIGNMENT + 1) * _ALIGNMENT
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(take_own_tokens)
        embedding.register_forward_hook(sum_outputs)
    is_tied = head.weight is embedding.weight
    if is_shared or not is_tied:
        shares.cut_outputs(head)
        shares.lines[head] = shares.lines[embedding] if is_tied else len(shares.part(head.out_features))
        head.register_forward_hook(gather_outputs)
