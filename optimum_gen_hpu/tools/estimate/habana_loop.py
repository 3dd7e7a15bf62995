"""Runs a load through optimum-habana's own classes and loop, one padded batch after another.

It ignores EOS, so that it never waits for a token, and it is told how long each batch's longest reply is."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.checkpoint.load import quantization_settings
from optimum_gen_hpu.emulator.weightless.card import spelled_hpu
from optimum_gen_hpu.models.parallel.shares import sum_outputs
from optimum_gen_hpu.models.patches.layers import repeated_layers
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime import fp8
from optimum_gen_hpu.runtime.experts import Routing, mixture_of_fp8_experts

from .model import empty_model
from .run import Run
from .runner import repeat_layers
from .timeline import PREFILL, SAMPLER, STEP, Work

Flags = Mapping[str, int]

_ALWAYS = {"lazy_mode": True, "hpu_graphs": True, "ignore_eos": True, "use_cache": True, "pad_token_id": 0}
_ALL_FAMILIES = {"limit_hpu_graphs": True, "trim_logits": True, "use_flash_attention": True}
_WITH_A_REUSED_CACHE = {
    "reuse_cache": True,
    "bucket_size": 128,
    "bucket_internal": True,
    "flash_attention_recompute": True,
    "flash_attention_causal_mask": True,
}


def habana_model(
    config: PretrainedConfig, cards: int, to_fp8: bool, trust_remote_code: bool
) -> PreTrainedModel:
    """One card's share. This patches transformers for the whole process."""
    from optimum.habana.checkpoint_utils import model_is_optimized
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

    if not model_is_optimized(config):
        raise ValueError(f"optimum-habana has no static decoder loop for {config.model_type} models.")
    if config.get_text_config() is not config:
        raise ValueError("optimum-habana's loop can be estimated for models of text alone.")
    if quantization_settings(config):
        raise ValueError(
            "optimum-habana's loop cannot be estimated for a config with a `quantization_config`."
        )
    adapt_transformers_to_gaudi()
    from transformers import AutoConfig  # it has replaced some classes of configs too

    own_config = AutoConfig.for_model(**config.to_dict() | {"torch_dtype": torch.bfloat16})
    if cards > 1:
        own_config.head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            setattr(own_config, name, getattr(config, name) // cards)
    with spelled_hpu():
        model = empty_model(own_config, trust_remote_code)
    if cards > 1:
        _join_as_deepspeed(model, cards)
    if to_fp8:
        quantize_as_neural_compressor(model)
    return model


def _join_as_deepspeed(model: PreTrainedModel, cards: int) -> None:
    """Stands in for DeepSpeed, under which published baselines ran. It splits the LM head's inputs."""
    head = model.get_output_embeddings()
    inputs = head.in_features // cards
    head.weight = nn.Parameter(head.weight[:, :inputs].clone(), requires_grad=False)
    head.register_forward_pre_hook(lambda _, args: args[0][..., :inputs])
    for path, module in model.named_modules():
        if path.endswith(("lm_head", "o_proj", "down_proj", "block_sparse_moe")):
            module.register_forward_hook(sum_outputs)


def run_habana(model: PreTrainedModel, flags: Flags | None, run: Run) -> None:
    """Without `flags`, it gets those that make it fastest."""
    if flags is None:
        flags = _ALL_FAMILIES | (_WITH_A_REUSED_CACHE if hasattr(model, "allocate_kv_cache") else {})
    load = run.load
    for batch in load.batches:
        lengths = [load.lengths[request] for request in batch]
        run.sent.update(dict.fromkeys(batch, run.timeline.now))
        graphs = _Graphs(model, run)
        with spelled_hpu(), Overrides() as overrides:
            # `generate` reads the signature of `forward`.
            forward = functools.wraps(model.forward)(functools.partial(graphs.run, model.forward))
            overrides.attribute(model, "forward", forward)
            overrides.attribute(model, "clear_inputs", graphs.clear)
            ids = torch.empty(
                len(batch), max(each.prompt for each in lengths), dtype=torch.long, device="hpu"
            )
            model.generate(
                input_ids=ids,
                attention_mask=torch.empty_like(ids),
                max_new_tokens=max(each.output for each in lengths),
                **_ALWAYS,
                **flags,
                **load.generate_options,
            )
            graphs.launch_rest()
        run.timeline.wait(run.timeline.now)
        run.first_token.update(dict.fromkeys(batch, graphs.token_moments[0]))
        run.last_token |= {
            request: graphs.token_moments[load.lengths[request].output - 1] for request in batch
        }
    run.note_peak()


class _Graphs:
    """Stands in for the bridge's graph wrapper during one call."""

    def __init__(self, model: PreTrainedModel, run: Run) -> None:
        self._run = run
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        layers = list(max(lists, key=lambda modules: len(list(modules.modules()))))
        self._repeated = repeated_layers(layers, [Reach()] * len(layers))
        self._model = model
        self._steps: dict[Hashable, tuple[Any, Work]] = {}
        self._between: dict[Hashable, Work] = {}
        self._has_prefilled = False
        self.token_moments: list[int] = []

    def run(self, forward: Callable[..., Any], bypass_hpu_graphs: bool = False, **inputs: object) -> Any:
        self.launch_rest()
        card = self._run.card
        if not self._has_prefilled:
            self._has_prefilled = True
            output = forward(**inputs)  # through every layer, since each may make its own cache
            self._run.timeline.launch(Work(PREFILL, card.take_recipes(), not bypass_hpu_graphs))
            return output
        # The mask is as long as the cache, which is too many tensors to look through at every step.
        others = (value for name, value in inputs.items() if name != "past_key_values")
        key = tuple(value.shape if isinstance(value, Tensor) else value for value in others)
        if key not in self._steps:
            self._note_cache(inputs.get("past_key_values"))
            with Overrides() as overrides:
                repeat_layers(card, self._repeated, overrides)
                output = forward(**inputs)
            self._steps[key] = output, Work(STEP, card.take_recipes(), is_captured=True)
        output, work = self._steps[key]
        self._run.timeline.launch(work)
        return output

    def clear(self) -> None:
        self._steps.clear()

    def launch_rest(self) -> None:
        """The loop's own ops since the last pass."""
        recipes = tuple(self._run.card.take_recipes())
        stage = SAMPLER if self._has_prefilled else PREFILL
        self._run.timeline.launch(self._between.setdefault(recipes, Work(stage, recipes, is_captured=False)))
        if self._has_prefilled:
            self.token_moments.append(self._run.timeline.now)

    def _note_cache(self, given: object) -> None:
        reused = (getattr(module, "cache", None) for module in self._model.modules())
        tensors = {id(part): part for part in [*reused, *tree_leaves(given)] if isinstance(part, Tensor)}
        memory = self._run.memory
        memory.kv_cache = max(memory.kv_cache, sum(tensor.nbytes for tensor in tensors.values()))


def quantize_as_neural_compressor(model: PreTrainedModel) -> None:
    """Stands in for Intel Neural Compressor, which optimum-habana uses for FP8 and which needs real weights.

    As with its default settings, every linear layer, the KV cache and attention are in FP8 with static
    scales. Attention reads the cache without widening it, which is the best case.
    """
    if model.config.model_type not in ("llama", "mixtral"):
        raise ValueError("optimum-habana's FP8 can be estimated for Llama and Mixtral models only.")
    scale = torch.ones(1, device="meta")
    for module in model.modules():
        replaced = vars(module)
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.to(fp8.E4M3), requires_grad=False)
            replaced["forward"] = functools.partial(_linear, module, scale)
        elif type(module).__name__ == "KVCache":
            replaced["update"] = functools.partial(_update_cache, module.update, scale)
            replaced["allocate"] = functools.partial(_allocate_cache, module.allocate)
        elif type(module).__name__ == "ModuleFusedSDPA":
            replaced["forward"] = functools.partial(_attend, module.forward, scale)
        elif type(module).__name__ == "Matmul":
            replaced["forward"] = functools.partial(_matmul, scale)
        elif hasattr(module, "call_dynamic_moe_op"):
            replaced["call_dynamic_moe_op"] = functools.partial(_mix, module.experts, scale)
        elif hasattr(module, "get_k_proj_weight_dtype"):
            replaced["get_k_proj_weight_dtype"] = lambda: fp8.E4M3


def _encoded(states: Tensor, scale: Tensor) -> Tensor:
    if states.dtype == fp8.E4M3:
        return states
    return torch.ops.hpu.cast_to_fp8_v2(states, scale, False, False, fp8.E4M3)[0]


def _linear(module: nn.Linear, scale: Tensor, inputs: Tensor) -> Tensor:
    codes = _encoded(inputs, scale).flatten(0, -2)
    product = torch.ops.hpu.fp8_gemm_v2(codes, False, module.weight, True, None, inputs.dtype, scale, scale)
    return product.view(*inputs.shape[:-1], -1)


def _matmul(scale: Tensor, left: Tensor, right: Tensor) -> Tensor:
    left, right = _encoded(left, scale), _encoded(right, scale)
    return torch.ops.hpu.fp8_gemm_v2(left, False, right, False, None, torch.bfloat16, scale, scale)


def _mix(experts: nn.ModuleList, scale: Tensor, *routing: Tensor) -> Tensor:
    codes = [[expert.get_parameter(f"{name}.weight") for expert in experts] for name in ("w1", "w3", "w2")]
    return mixture_of_fp8_experts(Routing(*routing), codes, [[scale] * len(experts)] * 3, "silu")


def _allocate_cache(allocate: Callable[..., None], tokens: int, _: torch.dtype, *others: object) -> None:
    allocate(tokens, fp8.E4M3, *others)


def _update_cache(
    update: Callable[..., Tensor], scale: Tensor, cache: Tensor, new: Tensor, *others: object
) -> Tensor:
    return update(cache, _encoded(new, scale), *others)


def _attend(
    attend: Callable[..., Tensor],
    scale: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *options: object,
) -> Tensor:
    attended = attend(*(_encoded(states, scale) for states in (query, keys, values)), *options)
    return attended.to(query.dtype)
