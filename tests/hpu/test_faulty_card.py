"""Faults planted in the emulated card cost speed and one notice, and never a token."""

import copy
import importlib

import pytest
import torch
from torch import Tensor

from optimum_gen_hpu import Engine, emulator
from optimum_gen_hpu.attention.access import CacheAccess
from optimum_gen_hpu.attention.dense import FreshAccess
from optimum_gen_hpu.cache.storage import KVCache
from optimum_gen_hpu.emulator.habana import compile_backend, hpu_graph, lazy_habits
from optimum_gen_hpu.emulator.hpex import kernel_classes
from optimum_gen_hpu.emulator.machine import streams
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.execution import self_check
from optimum_gen_hpu.models.backends import select, verification
from optimum_gen_hpu.models.moe.experts import StackedExperts
from optimum_gen_hpu.runtime import compiled, guard, tracing
from tests.support.models import GPT2
from tests.support.prompts import generate, random_prompts
from tests.support.spying import spy
from tests.support.step_downs import step_downs
from tests.support.traffic import greedy

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.faulty_card,
    pytest.mark.classes("transformers"),
    pytest.mark.depends_on("mode", "stack", slow=True),
]

PROMPTS = random_prompts(9, 4)
FULL = {"max_new_tokens": 6, "eos_token_id": None}
KERNELS = {
    "the fused attention kernel": kernel_classes.FusedSDPA,
    "the fused norm kernel": kernel_classes.FusedRMSNorm,
    "the fused rotary kernel": kernel_classes.RotaryPosEmbeddingHelperV2,
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """A process remembers the architectures that have passed, since a real card does not change."""
    monkeypatch.setattr(select, "_passed", {})


@pytest.fixture
def said():
    with step_downs() as notices:
        yield notices


def change_result(monkeypatch, owner, name, change):
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def wrong(result):
    return result.flip(-1)


def failing(result):
    raise RuntimeError("Graph compile failed. synStatus=26")


def in_graphs(change):
    def is_recorded():
        return thread.recorder is not None or getattr(tracing._thread, "on_region_end", None) is not None

    return lambda result: change(result) if is_recorded() else result


def assert_generate_is_right(model, stock, said, without, prompts=PROMPTS):
    expected = stock.solo(model, prompts, **FULL)
    for _ in range(2):
        assert generate(model, prompts, **FULL) == expected
        assert model.generation_stats.delegated is None
    assert len(said) == 1 and f"runs without {without}, which" in said[0] and "doctor --json" in said[0]


def assert_engine_is_right(model, stock, said, without):
    said.clear()
    engine = Engine(model, max_batch_size=2, max_model_len=32, block_size=4)
    outputs = engine.generate(PROMPTS, greedy(6, ignore_eos=True))
    assert [output.token_ids for output in outputs] == stock.solo(model, PROMPTS, **FULL)
    assert len(said) == 1 and f"runs without {without}, which" in said[0]
    return engine


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("the fused attention kernel", wrong),
        ("the fused norm kernel", failing),
        pytest.param("the fused attention kernel", failing, marks=pytest.mark.slow),
        pytest.param("the fused norm kernel", wrong, marks=pytest.mark.slow),
        pytest.param("the fused rotary kernel", in_graphs(wrong), marks=pytest.mark.slow),
    ],
)
def test_only_the_faulty_kernel_is_given_up(name, fault, tiny, stock, said, monkeypatch):
    change_result(monkeypatch, KERNELS[name], "apply", fault)
    model = tiny()
    assert_generate_is_right(model, stock, said, name)
    assert model.generation_stats.graph_replays == 5
    assert assert_engine_is_right(model, stock, said, name).stats.graph_replays > 0


@pytest.mark.slow_except("sum")
@pytest.mark.parametrize("part", ["largest", "sum"])
def test_softmax_sums_in_another_convention_are_noticed_in_16_bits(part, tiny, said, monkeypatch):
    def scaled(results):
        mixed, largest, inverse_sum, seed = results
        return (
            (mixed, largest * 1.44, inverse_sum, seed)
            if part == "largest"
            else (mixed, largest, inverse_sum / 128, seed)
        )

    change_result(monkeypatch, torch.ops.hpu, "sdpa_recomp_fwd", scaled)
    generate(tiny().to(torch.bfloat16), PROMPTS, **FULL)
    assert len(said) == 1 and "without the fused attention kernel for tiles and shared blocks," in said[0]


def plant_deferred_errors(monkeypatch, owner, name):
    """Each call leaves an error, which some later wait for the card raises."""
    pending = []
    change_result(monkeypatch, owner, name, lambda result: pending.append(None) or result)

    def raising(result):
        if pending:
            del pending[-max(len(pending) // 2, 1) :]
            raise RuntimeError("Exception in Launch thread...\nCheck $HABANA_LOGS/ for detailssynStatus=26")
        return result

    change_result(monkeypatch, streams.Event, "synchronize", raising)
    change_result(monkeypatch, "habana_frameworks.torch.hpu", "synchronize", raising)
    change_result(monkeypatch, verification, "differences", raising)


def test_errors_that_come_late_and_often_cost_only_their_kernel(tiny, stock, said, monkeypatch):
    plant_deferred_errors(monkeypatch, kernel_classes.FusedRMSNorm, "apply")
    assert_generate_is_right(tiny(num_hidden_layers=1), stock, said, "the fused norm kernel")
    assert "(RuntimeError: synStatus=26)" in said[0]


@pytest.mark.slow
def test_an_expert_kernel_that_fails_at_the_first_read_is_left_out(tiny, stock, caplog, monkeypatch):
    plant_deferred_errors(monkeypatch, "optimum_gen_hpu.runtime.experts", "mixture_of_experts")
    model = tiny("qwen3_moe")
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 4 and "experts run in a slower static form" in caplog.text


@pytest.mark.slow
def test_two_faulty_kernels_are_both_given_up(tiny, stock, said, monkeypatch):
    change_result(monkeypatch, kernel_classes.FusedSDPA, "apply", failing)
    change_result(monkeypatch, kernel_classes.FusedRMSNorm, "apply", wrong)
    assert_generate_is_right(tiny(), stock, said, "the fused norm kernel and the fused attention kernel")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", pytest.param("t5", marks=pytest.mark.stack("5"))])
def test_an_encoder_decoder_model_is_checked_too(family, tiny, stock, said, monkeypatch):
    change_result(monkeypatch, kernel_classes.FusedSDPA, "apply", wrong)
    assert_generate_is_right(tiny(family), stock, said, "the fused attention kernel")


@pytest.mark.slow
def test_experts_that_are_wrong_only_in_a_graph_leave_the_op(tiny, stock, said, monkeypatch):
    change_result(monkeypatch, "optimum_gen_hpu.runtime.experts", "mixture_of_experts", in_graphs(wrong))
    assert_generate_is_right(tiny("qwen3_moe"), stock, said, "the expert kernel")


@pytest.mark.parametrize("part", ["ordinary products in place of the expert kernel", "the expert kernel"])
def test_with_many_experts_both_the_op_and_the_products_are_checked(part, tiny, stock, said, monkeypatch):
    """The check's few tokens would never take the op by themselves."""
    if part == "the expert kernel":
        change_result(monkeypatch, "optimum_gen_hpu.runtime.experts", "mixture_of_experts", in_graphs(wrong))
    else:
        change_result(monkeypatch, StackedExperts, "run_gathered", failing)
    model = tiny("granitemoe", num_local_experts=64, num_hidden_layers=1)
    assert_generate_is_right(model, stock, said, part)


@pytest.mark.depends_on("mode")
@pytest.mark.slow_except("write")
@pytest.mark.parametrize("method", ["write", "_attend"])
def test_a_prefill_that_is_wrong_in_its_graph_runs_outside(method, tiny, stock, said, monkeypatch):
    """A whole prompt's logits do not show what it has stored."""
    if method == "write":
        monkeypatch.setattr(
            FreshAccess,
            "write",
            lambda self, *args: CacheAccess.write(self, *args[:2], in_graphs(wrong)(args[2])),
        )
    else:
        change_result(monkeypatch, FreshAccess, method, in_graphs(wrong))
    stats = assert_engine_is_right(tiny(), stock, said, "graphs for prefills").stats
    assert stats.graph_replays > 0 and stats.bypassed_calls == 1


@pytest.mark.slow
def test_a_fault_in_16_bits_is_told_from_rounding(tiny, said, monkeypatch):
    generate(tiny().to(torch.bfloat16), PROMPTS, **FULL)
    assert not said
    monkeypatch.setattr(select, "_passed", {})
    change_result(monkeypatch, kernel_classes.FusedSDPA, "apply", in_graphs(wrong))
    generate(tiny().to(torch.bfloat16), PROMPTS, **FULL)
    assert len(said) == 1 and "without the fused attention kernel" in said[0]


@pytest.mark.slow
def test_a_mask_that_is_ignored_shows_on_real_weights_in_16_bits(real, said, monkeypatch):
    apply = kernel_classes.FusedSDPA.apply

    def unmasked(query, keys, values, mask, *rest):
        return apply(query, keys, values, mask if mask is None else in_graphs(torch.zeros_like)(mask), *rest)

    monkeypatch.setattr(kernel_classes.FusedSDPA, "apply", unmasked)
    Engine(copy.deepcopy(real(GPT2)).to(torch.bfloat16), max_batch_size=1, max_model_len=32)
    assert len(said) == 1 and "without the fused attention kernel" in said[0]


@pytest.mark.slow
def test_where_blocks_do_not_move_steps_read_whole_rows(tiny, stock, said, monkeypatch):
    monkeypatch.setattr(KVCache, "move_pages", lambda *_: None)
    assert_engine_is_right(tiny(), stock, said, "attention over lists of blocks")


def test_an_error_that_passes_turns_nothing_off(tiny, said, monkeypatch):
    faults = iter([failing])
    change_result(monkeypatch, kernel_classes.FusedSDPA, "apply", lambda x: next(faults, Tensor.clone)(x))
    generate(tiny(num_hidden_layers=1), PROMPTS, **FULL)
    assert next(faults, None) is None and not said


@pytest.mark.slow
@pytest.mark.parametrize("message", ["tensor_data is empty", "Allocation failed for size::512"])
def test_a_lack_of_memory_while_stepping_down_is_forgotten(message, tiny, said, monkeypatch):
    def full(result):
        raise RuntimeError(message)

    model, faults = tiny(num_hidden_layers=1), iter([failing, failing])
    with monkeypatch.context() as planted:
        change_result(planted, self_check._Trial, "_prefill", lambda result: next(faults, full)(result))
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            generate(model, PROMPTS, **FULL)
    generate(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 4 and not model._session.turned_off() and not said


def plant_stale_replays(monkeypatch):
    monkeypatch.setattr(hpu_graph.HPUGraph, "replayV3", lambda *_: None)
    monkeypatch.setattr(compiled, "_functions", {})  # those that earlier tests have compiled are sound
    run = compile_backend._Recipes.run

    def run_once(recipes, *args):
        return vars(recipes).get("outputs") or vars(recipes).setdefault("outputs", run(recipes, *args))

    monkeypatch.setattr(compile_backend._Recipes, "run", run_once)


@pytest.mark.depends_on("mode")
def test_stale_replays_end_all_graphs(tiny, stock, said, monkeypatch):
    plant_stale_replays(monkeypatch)
    model = tiny(num_hidden_layers=1)
    assert_generate_is_right(model, stock, said, "the step's graphs")
    assert model.generation_stats.graph_replays == 0
    assert assert_engine_is_right(model, stock, said, "the step's graphs").stats.graph_replays == 0


@pytest.mark.slow
def test_a_sampler_that_is_wrong_in_its_graph_runs_outside(tiny, stock, said, monkeypatch):
    model = tiny(num_hidden_layers=1)
    options = FULL | {"do_sample": True, "top_p": 0.8, "seed": 1}
    sampled = generate(tiny(num_hidden_layers=1), PROMPTS, **options)
    monkeypatch.setattr(select, "_passed", {})
    change_result(monkeypatch, Tensor, "cumsum", in_graphs(torch.zeros_like))
    assert_generate_is_right(model, stock, said, "the sampler's graph")
    assert generate(model, PROMPTS, **options) == sampled
    assert (model.generation_stats.graph_replays, model.generation_stats.other_graphs_held) == (5, 0)


@pytest.mark.slow
def test_without_sums_over_blocks_steps_read_whole_rows(tiny, stock, said, monkeypatch):
    change_result(monkeypatch, Tensor, "index_reduce_", failing)
    model = tiny(max_position_embeddings=2048)
    ragged = random_prompts(2000, *[3] * 7)
    assert_generate_is_right(model, stock, said, "attention over lists of blocks", ragged)
    assert (
        assert_engine_is_right(model, stock, said, "attention over lists of blocks").stats.graph_replays > 0
    )


def plant_blind_guard(monkeypatch, runtime):
    """A bridge that hides every op. Eager mode hides none, and could not be traced if it did."""
    if runtime.mode == "lazy":
        monkeypatch.setattr(lazy_habits, "_is_hidden", lambda *_: True)
    else:
        monkeypatch.setattr(guard.Guard, "_op", lambda _, op, args, kwargs: op(*args, **kwargs))


def test_a_blind_guard_is_not_trusted_and_replays_decide(tiny, stock, said, runtime, monkeypatch):
    plant_blind_guard(monkeypatch, runtime)
    model = tiny(num_hidden_layers=1)
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 4 and len(said) == 1 and "guard misjudges" in said[0]
    said.clear()
    model.model.norm.register_forward_hook(
        spy(lambda _, args, output: output + (output.sum() - output.sum().item()))
    )
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 0 and "without the step's graphs" in said[-1]


def test_a_guard_that_refuses_right_code_is_not_trusted(tiny, stock, said, monkeypatch):
    """As it did while it took the result of a hidden `matmul` for a weight."""
    monkeypatch.setattr(
        guard.Guard, "number", lambda self, tensor: self._lasting.append(tensor) or id(tensor)
    )
    model = tiny(num_hidden_layers=1)
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 4 and len(said) == 1 and "guard misjudges" in said[0]


@pytest.mark.slow
def test_a_guard_that_raises_is_not_trusted(tiny, stock, said, monkeypatch):
    change_result(monkeypatch, guard.Guard, "_op", failing)
    model = tiny(num_hidden_layers=1)
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.graph_replays == 4 and len(said) == 1 and "guard misjudges" in said[0]


@pytest.mark.slow
def test_where_nothing_helps_generate_delegates_and_the_engine_refuses(tiny, stock, monkeypatch):
    change_result(monkeypatch, "optimum_gen_hpu.sampling.sampler", "draw", lambda token: 1 - token)
    model = tiny(num_hidden_layers=1)
    prompts = random_prompts(5)
    for _ in range(2):
        before = emulator.counters()
        assert generate(model, prompts, **FULL) == stock.solo(model, prompts, **FULL)
        assert "fails the self-check" in model.generation_stats.delegated
    assert (emulator.counters() - before).captures == 0
    with pytest.raises(ValueError, match=r"fails the self-check.*the sampler chose other tokens"):
        Engine(model)


def test_a_full_card_is_not_taken_for_a_faulty_kernel(tiny, said, monkeypatch):
    def full(result):
        raise RuntimeError("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::12582912")

    change_result(monkeypatch, kernel_classes.FusedRMSNorm, "apply", full)
    with pytest.raises(torch.OutOfMemoryError, match="The card is out of memory"):
        Engine(tiny())
    assert not said


def test_the_self_check_costs_a_second_call_nothing(tiny, said, strict):
    model, counts = tiny(num_hidden_layers=1), []
    for _ in range(3):
        with emulator.measure() as work:
            before = emulator.counters()
            generate(model, PROMPTS, **FULL)
        counts.append((work.matrix_flops, emulator.counters() - before))
    assert counts[1] == counts[2] and counts[1][1].captures == counts[1][1].compilations == 0
    assert not said
