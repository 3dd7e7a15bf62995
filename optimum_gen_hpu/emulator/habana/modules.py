"""Assembles the `habana_frameworks` package from the emulator's parts."""

import enum
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

import torch
from torch import nn

from optimum_gen_hpu.emulator.hpex import kernel_classes, ops
from optimum_gen_hpu.emulator.machine import counts, process_memory, streams
from optimum_gen_hpu.emulator.machine.chip import current_chip
from optimum_gen_hpu.emulator.machine.emulated_device import device, is_lazy, mark_step
from optimum_gen_hpu.emulator.machine.refusals import EmulationError

from . import compile_backend, graph_wrappers, hpu_graph, lazy_habits, metrics_api, optimum_habana

_ROOT = "habana_frameworks"
_lock = threading.Lock()


def _no_effect(names: str) -> dict[str, Callable[..., None]]:
    """Switches for the card and its graph compiler change no result, so here they do nothing."""
    return dict.fromkeys(names.split(), lambda *args, **kwargs: None)


def set_inference_env(model: nn.Module | None = None) -> nn.Module | None:
    """The bridge returns the model with its batch norms folded in, and scripts go on with that one."""
    return model


class _Recompute:
    enabled = True


def enable_recompute_sdp(enabled: bool) -> None:
    _Recompute.enabled = enabled


def recompute_sdp_enabled() -> bool:
    return _Recompute.enabled


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    previous = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield
    finally:
        enable_recompute_sdp(previous)


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _pick(module: ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


def _ranks() -> tuple[int, ...]:
    """The launcher's world size, rank and local rank. The collectives themselves need gloo here."""
    defaults = {"WORLD_SIZE": 1, "RANK": -1, "LOCAL_RANK": -1}
    return tuple(int(os.environ.get(name, default)) for name, default in defaults.items())


_GRAPHS = _pick(hpu_graph, "HPUGraph graph") | _pick(
    graph_wrappers, "wrap_in_hpu_graph wrap_in_hpu_graph_func"
)
_STREAMS = _pick(
    streams, "Stream stream set_stream current_stream default_stream get_stream_info record_stream"
)
_MEMORY = _pick(
    process_memory,
    "memory_stats mem_get_info memory_allocated max_memory_allocated memory_reserved max_memory_reserved "
    "memory_summary reset_peak_memory_stats",
) | _no_effect("reset_accumulated_memory_stats")
_METRICS = _pick(
    metrics_api, "metric_global metric_localcontext metrics_dump MetricNotFound MetricDumpFormat"
)
_CORE = {
    **dict.fromkeys(("mark_step", "iter_mark_step"), mark_step),
    # Releases after 1.19 add the last name.
    **dict.fromkeys(("hpu_set_env", "hpu_set_inference_env", "hpu_inference_set_env"), set_inference_env),
    **_no_effect("hpu_initialize hpu_inference_initialize hpu_reset_env hpu_teardown_inference_env"),
}
_DEBUG = {
    "_get_fallback_op_count": lambda: dict(device.fallbacks),
    # The compiler's passes, and the bridge's logs and files.
    **_no_effect(
        "_enable_eliminate_common_subexpression _enable_eliminate_dead_code _enable_constant_pooling "
        "_enable_peephole_optimization _enable_fuse_t_mm_optimization _enable_fuse_bn_relu_optimization "
        "_enable_bn_param_recalculation _enable_fuse_conv_bn_optimization _enable_permute_pass "
        "_enable_replace_inplace_ops _enable_replace_views _disable_bucket_refinement "
        "clear_dynamic_bucket_recipe_info _set_module_name _flush_disk_cache _bridge_cleanup "
        "_hb_print _hg_print _mem_log _towl_configure _towl_print"
    ),
}
# The bridge also draws its seeds from a CPU generator. Here it is torch's default one.
_RANDOM = {
    "default_generators": [torch.default_generator],
    "manual_seed": torch.default_generator.manual_seed,
    "manual_seed_all": torch.default_generator.manual_seed,
    **dict.fromkeys(("seed", "seed_all"), torch.default_generator.seed),
    **_pick(torch, "initial_seed get_rng_state set_rng_state"),
}
_HPU = {
    **_GRAPHS,
    **_STREAMS,
    **_MEMORY,
    **_RANDOM,
    **_METRICS,
    **_no_effect(
        "init set_device enable_dynamic_shape disable_dynamic_shape enable_inference_mode "
        "disable_inference_mode enable_matmul3d_2d_reshape disable_matmul3d_2d_reshape "
        "enable_quantization disable_quantization setDeterministic"
    ),
    **_pick(streams, "Event synchronize"),
    "sdp_kernel": sdp_kernel,
    "enable_recompute_sdp": enable_recompute_sdp,
    "recompute_sdp_enabled": recompute_sdp_enabled,
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_name": lambda device=None: current_chip().name,
    "get_device_properties": lambda device=None: "(emulated on the CPU)",
    "is_autocast_hpu_enabled": lambda: torch.is_autocast_enabled("cpu"),
    "get_autocast_hpu_dtype": lambda: torch.get_autocast_dtype("cpu"),
}
# Parents come before their children.
_MODULES: dict[str, Mapping[str, object]] = {
    "": {"EMULATED": True},
    ".torch": {},
    ".torch.core": _CORE,
    ".torch.core.torch_overwrites": lazy_habits.NAMING_HOOKS,
    ".torch.core.weight_sharing": _pick(lazy_habits, "HabanaParameterWrapper"),
    ".torch.hpu": _HPU,
    ".torch.hpu.graphs": _GRAPHS,
    ".torch.hpu.streams": _STREAMS,
    ".torch.hpu.events": _pick(streams, "Event"),
    ".torch.hpu.memory": _MEMORY,
    ".torch.hpu.random": _RANDOM,
    ".torch.hpu.metrics": _METRICS,
    ".torch.distributed": {},
    ".torch.distributed.hccl": {"initialize_distributed_hpu": _ranks},
    ".torch.dynamo": {},
    ".torch.dynamo.compile_backend": {},
    ".torch.dynamo.compile_backend.config": {
        **compile_backend.DEFAULTS,
        **_pick(compile_backend, "configuration_flags"),
    },
    ".torch.hpex": {},
    ".torch.hpex.kernels": _pick(
        kernel_classes,
        "CTCLoss FusedSDPA RotaryPosEmbeddingHelperV1 RotaryPosEmbeddingHelperV2 RotaryPosEmbeddingHelperV3 "
        "RotaryPosEmbeddingMode apply_rotary_pos_emb",
    ),
    ".torch.hpex.normalization": _pick(kernel_classes, "FusedRMSNorm RmsNormBwdMode"),
    ".torch.utils": {},
    ".torch.utils.debug": _DEBUG,
    ".torch.utils.event_dispatcher": _pick(counts, "EventDispatcher EventId"),
    ".torch.utils.internal": {"is_lazy": is_lazy},
    ".torch.utils.experimental": {
        "synDeviceType": synDeviceType,
        "_get_device_type": lambda: synDeviceType(current_chip().device_type),
    },
}


def install(defer_mode: bool = False) -> None:
    """Make `habana_frameworks` importable, in the mode that PT_HPU_LAZY_MODE gives at the first call.

    `defer_mode` reads the variable at the first use of the device, for scripts that set it themselves.
    """
    with _lock:
        present = sys.modules.get(_ROOT)
        if getattr(present, "EMULATED", False):
            return
        if present is not None:
            raise EmulationError("the emulator cannot be installed once habana_frameworks has been imported")
        if not defer_mode:
            is_lazy()
        for suffix, members in _MODULES.items():
            _add_module(_ROOT + suffix, members)
        _link_hpu_module()
        ops.register()
        compile_backend.register_on_first_use()
        optimum_habana.fix_on_import()
        if defer_mode or is_lazy():
            lazy_habits.adopt()


def _add_module(name: str, members: Mapping[str, object]) -> None:
    module = module_from_spec(ModuleSpec(name, None, origin="emulated", is_package=True))
    sys.modules[name] = module
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _link_hpu_module() -> None:
    hpu = sys.modules[f"{_ROOT}.torch.hpu"]
    for importer in ("core", "utils.experimental"):
        vars(sys.modules[f"{_ROOT}.torch.{importer}"])["hpu"] = hpu
    # transformers, accelerate and torch itself ask `torch.hpu` whether to move tensors to "hpu" and to
    # patch torch for it. No such device exists here, so this one alias says no.
    members = {name: value for name, value in vars(hpu).items() if not name.startswith("__")}
    _add_module("torch.hpu", members | {"is_available": lambda: False, "device_count": lambda: 0})
