"""Each probe passes on the emulator, and fails once the fault that it looks for is planted there."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import Tensor

from optimum_gen_hpu.emulator.habana import graph_wrappers as wrappers
from optimum_gen_hpu.emulator.habana import hpu_graph as graphs
from optimum_gen_hpu.emulator.habana import metrics_api as metrics
from optimum_gen_hpu.emulator.hpex import kernel_classes as kernels
from optimum_gen_hpu.emulator.machine import streams
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.models.backends import select
from optimum_gen_hpu.runtime import guard, recipe_cache
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.tools.doctor.checkup import Examination
from optimum_gen_hpu.tools.doctor.probes import graphs as graph_probes

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers")]

_unique = itertools.count(1)


def _through_float32(original, x, *args):
    return original(x.float().to(x.dtype) if x.dtype == torch.int64 else x, *args)


def _leaves_capture_open(original, graph):
    """After a body that wrote nothing, as a failed one has, the device stops executing."""
    stuck = not thread.recorder.written
    original(graph)
    if stuck:
        graphs.HPUGraph.replayV3 = lambda *_: None


def _falls_back(original, x):
    device.fallbacks["aten::isnan"] += 1
    return original(x)


def _first_write_only(original, table, dim, index, rows):
    return original(table, dim, index[:1], rows[:1])


def _spreads_nan(original, *args):
    maxima = original(*args)
    return maxima + 0 * maxima.nan_to_num(torch.nan, 0, 0).sum()


def _ends_the_recording(original, runtime):
    """Whatever a captured body does after its first mark_step is lost to a replay."""
    graphs.HPUGraph.replayV3 = lambda *_: None
    original(runtime)


def _stale_upload(original, target, source, non_blocking=False):
    return target if non_blocking else original(target, source)


def _nothing(original, *args, **kwargs):
    return None


def _result(change):
    return lambda original, *args, **kwargs: change(original(*args, **kwargs))


def _without_argument(position, value):
    return lambda original, *args: original(*args[:position], value, *args[position + 1 :])


def _divides_by_scale(original, codes, scale, dtype):
    return original(codes, scale.reciprocal(), dtype)


def _overflows_to_nan(original, values, *args):
    return original(values.where(values.abs() <= 448, torch.nan), *args)


def _first_token_scale(position):
    return lambda original, *args, **kwargs: original(
        *args[:position], args[position][:1], *args[position + 1 :], **kwargs
    )


def _gate_and_up_swapped(original, states, table, shares, gates, ups, *args, **kwargs):
    return original(states, table, shares, ups, gates, *args, **kwargs)


def _smaller_outside_graphs(original, *args, **kwargs):
    return original(*args, **kwargs) * (1 if thread.recorder else 0.5)


OPS = torch.ops.hpu
EXPERTS = OPS.mixture_of_experts
NO_REPLAY = graphs.HPUGraph, "replayV3", _nothing
WRONG_TOKEN = Tensor, "argmax", lambda original, x, *args, **kwargs: original(-x, *args, **kwargs)

# By probe: the owner and name of a function, and a replacement that is given the original first.
FAULTS = {
    "round_trip": (Tensor, "cpu", _result(lambda x: x.float().to(x.dtype))),
    "readback_order": (streams.Event, "synchronize", _nothing),
    "upload_order": (Tensor, "copy_", _stale_upload),
    "weight_addresses": (Tensor, "data_ptr", lambda *_: 0),
    "compilation_metric": (metrics.Metric, "stats", lambda *_: [("TotalNumber", 0)]),
    "memory_figures": ("habana_frameworks.torch.hpu", "memory_stats", _result(lambda s: s | {"InUse": 0})),
    "guard_sees_reads": (guard, "_has_dynamic_shape", lambda *_: False),
    "graph_arguments": (wrappers, "copy_input", _nothing),
    "graph_cache": (
        wrappers._GraphWrapper,
        "call",
        lambda original, cache, args, _: original(cache, args, {}),
    ),
    "graph_outputs": (Tensor, "clone", lambda _, x: x),
    "closed_over_state": (Tensor, "index_copy_", lambda _, *args: Tensor.index_copy(*args)),
    "cache_write_then_read": NO_REPLAY,
    "pool_write_then_gather": (Tensor, "index_copy_", lambda _, *args: Tensor.index_copy(*args)),
    "state_between_graphs": (Tensor, "copy_", lambda _, x, source: source),
    "split_capture": (Runtime, "flush", _ends_the_recording),
    "redirected_view_write": (Tensor, "view", _result(torch.clone)),
    "copied_argument_write": (wrappers._GraphWrapper, "_rebinds_inputs", lambda *_: True),
    "rebound_argument_write": (wrappers._GraphWrapper, "_rebinds_inputs", lambda *_: False),
    "random_in_graph": ("habana_frameworks.torch.hpu.random", "manual_seed", _nothing),
    "failed_capture": (graphs.HPUGraph, "capture_end", _leaves_capture_open),
    "layers_share_recipes": (Runtime, "flush", _nothing),
    "duplicate_indices": (Tensor, "index_copy_", _first_write_only),
    "scatter_add_sums": (Tensor, "scatter_add", lambda _, *args: Tensor.scatter(*args)),
    "long_topk": (Tensor, "topk", _result(lambda found: (found[0], found[1] % 2**14))),
    "grouped_maxima": (Tensor, "index_reduce_", _spreads_nan),
    "minus_infinity": (Tensor, "masked_fill", _without_argument(2, -1e30)),
    "nan_handling": (Tensor, "isnan", _result(torch.zeros_like)),
    "argmax_order": (Tensor, "argmax", lambda original, x, dim: x.shape[1] - 1 - original(x.flip(1), dim)),
    "integer_arithmetic": (Tensor, "gather", _through_float32),
    "integer_division": (Tensor, "__floordiv__", _through_float32),
    "integer_overflow": (Tensor, "__rshift__", _result(torch.abs)),
    "multinomial_bfloat16": (Tensor, "multinomial", _result(Tensor.short)),
    "fused_attention_masked": (kernels.FusedSDPA, "apply", _without_argument(3, None)),
    "fused_attention_causal": (kernels.FusedSDPA, "apply", _without_argument(5, False)),
    "fused_prefill_causal": (kernels.FusedSDPA, "apply", _without_argument(5, False)),
    "fused_prefill_chunk": (kernels.FusedSDPA, "apply", lambda f, *a: f(*a[:3], a[3][:, :, -1:], *a[4:])),
    "fused_softmax_fp32": (kernels.FusedSDPA, "apply", _result(Tensor.float)),
    "fused_attention_statistics": (OPS, "sdpa_recomp_fwd", _result(lambda r: (*r[:2], 1 / r[2], r[3]))),
    "fused_rms_norm": (kernels.FusedRMSNorm, "apply", _without_argument(2, 0.0)),
    "fused_rotary": (kernels.RotaryPosEmbeddingHelperV2, "apply", lambda f, *a: f(*a[:3], a[3].flip(0))),
    "fp8_casts": (OPS, "cast_from_fp8", _divides_by_scale),
    "fp8_saturation": (OPS, "cast_to_fp8_v2", _overflows_to_nan),
    "fp8_linear": (OPS, "fp8_gemm_v2", _first_token_scale(6)),
    "fp8_batched_product": (OPS, "fp8_gemm_v2", _result(lambda x: x.bfloat16().float())),
    "fp8_pool": (Tensor, "index_copy_", lambda _, *args: Tensor.index_copy(*args)),
    "fused_experts": (EXPERTS, "default", _gate_and_up_swapped),
    "fp8_experts_fused": (EXPERTS, "fp8_fused_weights_dynamic", _first_token_scale(5)),
    "fp8_experts_separate": (EXPERTS, "fp8_dynamic", _gate_and_up_swapped),
    "fp8_experts_ungraphed": (EXPERTS, "fp8_dynamic", _smaller_outside_graphs),
    "int4_unsigned": (OPS, "convert_from_uint4", _result(torch.relu)),
    "int4_signed": (OPS, "convert_from_int4", lambda _, *args: OPS.convert_from_uint4(*args)),
    "int4_group_index": (OPS, "convert_from_uint4", _without_argument(4, None)),
    "truncation": (Tensor, "softmax", _result(lambda x: x / 2)),
    "token_draw": (Tensor, "cumsum", lambda _, x, dim: x),
    "generate_default": WRONG_TOKEN,
    "generate_without_graphs": WRONG_TOKEN,
    "generate_graphed_prefill": WRONG_TOKEN,
    "no_cpu_fallback": (Tensor, "isnan", _falls_back),
    "no_recompilation": (
        Tensor,
        "clone",
        lambda original, x, **options: original(x, **options).masked_fill(x != x, next(_unique)),
    ),
}


def planted(fault, original):
    running = []

    def call(*args, **kwargs):
        # A torch mode looks the method up again by name, which would apply the fault twice.
        if running:
            return original(*args, **kwargs)
        running.append(True)
        try:
            return fault(original, *args, **kwargs)
        finally:
            running.pop()

    return call


@pytest.fixture(scope="module")
def examination(runtime):
    if runtime.mode != "lazy":
        pytest.skip("the faults are planted in lazy mode")
    return Examination("auto", "auto")


def test_every_probe_has_a_fault_to_find(examination):
    tested_below = ["layers_share_function", "recipes_on_disk"]
    names = [outcome.name for outcome in examination.list_probes()]
    assert sorted(names) == sorted([*FAULTS, *tested_below])


@pytest.mark.parametrize("name", FAULTS)
def test_a_probe_passes_until_its_fault_is_planted(examination, name, monkeypatch):
    assert examination.failure_of(name) is None
    owner, attribute, fault = FAULTS[name]
    owner = pytest.importorskip(owner) if isinstance(owner, str) else owner
    # One fault replaces this as it runs, and it has to be put back.
    monkeypatch.setattr(graphs.HPUGraph, "replayV3", graphs.HPUGraph.replayV3)
    monkeypatch.setattr(owner, attribute, planted(fault, getattr(owner, attribute)))
    found = examination.failure_of(name)
    assert found is not None
    # A fault that merely broke the probe with an exception would prove nothing.
    assert ("may not have landed" in found) if name == "readback_order" else ("Error" not in found), found


@pytest.mark.faulty_card
def test_a_fault_that_the_self_check_goes_round_is_still_reported(examination, monkeypatch):
    monkeypatch.setattr(select, "_passed", {})
    monkeypatch.setattr(kernels.FusedRMSNorm, "apply", lambda states, *_: states)
    assert "turned off the fused norm kernel" in examination.failure_of("generate_default")


EAGER_FAULTS = """
from unittest import mock

from optimum_gen_hpu.tools.doctor.checkup import Examination

examination = Examination("cpu", "eager")
import torch

print(examination.failure_of("layers_share_function"))
compile_ = torch.compile


def for_each_call(body, **options):
    def call(*args):
        torch.compiler.reset()
        return compile_(body, **options)(*args)

    return call


def on_copies(body, **options):
    compiled = compile_(body, **options)
    return lambda *args: compiled(*map(torch.clone, args))


for fault in (for_each_call, on_copies):
    with mock.patch.object(torch, "compile", fault):
        print(examination.failure_of("layers_share_function"))
"""


def test_a_function_that_compiles_for_each_layer_or_loses_its_write_is_found():
    environment = os.environ | {"PT_HPU_LAZY_MODE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", EAGER_FAULTS], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    healthy, recompiled, lost = done.stdout.splitlines()
    assert healthy == "None"
    assert "compiled 3 more recipes" in recompiled
    assert lost.startswith("the cache of layer 0")


def test_the_recipe_probe_is_skipped_here_and_wants_a_new_file(examination, tmp_path, monkeypatch):
    [outcome] = [outcome for outcome in examination.list_probes() if outcome.name == "recipes_on_disk"]
    assert outcome.status == "skipped" and "not applicable" in outcome.detail
    monkeypatch.setenv(recipe_cache.VARIABLE, f"{tmp_path},false,1")
    monkeypatch.setattr(graph_probes, "_SECONDS_TO_WRITE", 0)
    (tmp_path / "old.recipe").touch()
    assert examination.failure_of("recipes_on_disk") == f"no new file appeared in {tmp_path}"
    writing = _result(lambda _: (tmp_path / "new.recipe").touch())
    monkeypatch.setattr(graphs.HPUGraph, "capture_end", planted(writing, graphs.HPUGraph.capture_end))
    assert examination.failure_of("recipes_on_disk") is None
