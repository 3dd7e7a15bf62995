"""What HPU graphs do. A card should pass every test that lacks the `emulator` marker."""

import weakref

import pytest
import torch

from optimum_gen_hpu.emulator import EmulationError, counters, strict


class Counting(torch.nn.Module):
    """Counts how often its Python runs."""

    def __init__(self, body=lambda x, **_: x * 2):
        super().__init__()
        self.body, self.calls = body, 0

    def forward(self, *args, **kwargs):
        self.calls += 1
        return self.body(*args, **kwargs)


@pytest.fixture
def full(device):
    return lambda value, size=2: torch.full((size,), float(value), device=device)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("disable_tensor_cache", [False, True])
def test_replay_computes_new_inputs_without_python(hpu, device, grad_mode, disable_tensor_cache):
    layer = torch.nn.Linear(4, 6).to(device)

    def body(x):
        query, key = layer(x).chunk(2, dim=-1)
        return (query @ key.transpose(1, 2)).softmax(-1)[:, -1].topk(2).values

    module = hpu.wrap_in_hpu_graph(Counting(body), disable_tensor_cache=disable_tensor_cache)
    with grad_mode():
        for _ in range(3):
            x = torch.randn(2, 3, 4).to(device)
            torch.testing.assert_close(module(x).cpu(), body(x).cpu())
    assert module.calls == 1


def test_planted_bug_a_python_scalar_is_frozen(hpu, full):
    settings = {"temperature": 2.0}
    step = hpu.wrap_in_hpu_graph_func(lambda x: x / settings["temperature"])
    step(full(8))
    settings["temperature"] = 4.0
    assert step(full(8)).tolist() == [4, 4]


def test_planted_bug_a_kept_output_is_overwritten(hpu, full):
    step = hpu.wrap_in_hpu_graph_func(lambda x: {"y": x + 1})
    kept = [step(full(value)) for value in range(3)]
    assert kept[0] is kept[2]
    assert [output["y"][0].item() for output in kept] == [3, 3, 3]


def test_shapes_scalars_and_keyword_order_are_in_the_key(hpu, full):
    module = hpu.wrap_in_hpu_graph(Counting())
    for _ in range(2):
        module(full(1))
        module(full(1, size=3))
        module(x=full(1))
        module(full(1), a=1, b=2)
        module(full(1), b=2, a=1)
        module(full(1), a=1, b=3)
    assert module.calls == 6


def test_each_slice_offset_captures_again(hpu, device):
    module, buffer = hpu.wrap_in_hpu_graph(Counting()), torch.arange(3.0, device=device)
    assert [module(buffer[i : i + 1]).item() for i in range(3)] == [0, 2, 4]
    assert module.calls == 3


def test_bypass_runs_python_and_caches_nothing(hpu, full):
    module = hpu.wrap_in_hpu_graph(Counting(lambda x: x * 2))
    outputs = [module(full(value), bypass_hpu_graphs=True) for value in (1, 2)]
    module(full(3), bypass_hpu_graphs=False)
    assert (module.calls, outputs[0].tolist()) == (3, [2, 2])


def test_warmup_mode_skips_the_replay(hpu, full):
    module = hpu.wrap_in_hpu_graph(Counting())
    module(full(1))
    assert module(full(5), warmup_mode=True).tolist() == [2, 2]


def test_a_full_cache_runs_ungraphed_until_cleared(hpu, full):
    module = hpu.wrap_in_hpu_graph(Counting(), max_graphs=1)
    for size in (1, 2, 2, 1):
        module(full(1, size))
    assert module.calls == 3
    module.clear_cache()
    module(full(1, 2))
    module(full(1, 2))
    assert module.calls == 4


def test_with_the_tensor_cache_writes_land_in_the_first_argument(hpu, full):
    step = hpu.wrap_in_hpu_graph_func(lambda x: x.add_(1) * 1)
    first, second = full(0), full(10)
    step(first)
    step(second)
    assert (first.tolist(), second.tolist()) == ([11, 11], [10, 10])


@pytest.mark.parametrize("by_environment", [False, True])
def test_without_it_they_land_in_the_argument_given(hpu, full, monkeypatch, by_environment):
    step = hpu.wrap_in_hpu_graph_func(lambda x: x.add_(1) * 1, disable_tensor_cache=not by_environment)
    if by_environment:
        monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", "1")
    first, second = full(0), full(10)
    step(first)
    step(second)
    assert (first.tolist(), second.tolist()) == ([1, 1], [11, 11])


def test_writes_to_a_weight_are_seen_but_rebinding_is_not(hpu, full):
    state = {"weight": full(1)}
    step = hpu.wrap_in_hpu_graph_func(lambda: state["weight"][:1] * 2)
    step()
    state["weight"].fill_(3)
    assert step().item() == 6
    state["weight"] = full(5)
    assert step().item() == 6


def test_state_advances_once_per_call(hpu, device):
    history, position = torch.zeros(4, device=device), torch.zeros(1, dtype=torch.long, device=device)

    def body():
        history.index_copy_(0, position, position.float() + 1)
        position.add_(1)

    step = hpu.wrap_in_hpu_graph_func(body, dry_run=True)
    for _ in range(3):
        step()
    assert history.tolist() == [1, 2, 3, 0]


def test_each_replay_draws_afresh_and_follows_the_seed(hpu, device):
    draw = hpu.wrap_in_hpu_graph_func(lambda: torch.rand(8, device=device))
    draw()
    runs = []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([draw().tolist(), draw().tolist()])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_a_graph_can_be_captured_by_hand(hpu, full):
    graph, x = hpu.HPUGraph(), full(1)
    with hpu.graph(graph):
        y = x + 1
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [5, 5]
    graph.replayV2([x], [full(7)])
    assert y.tolist() == [8, 8]


@pytest.mark.emulator
class TestEmulatedDetails:
    def test_a_dry_run_has_no_effect_until_replay(self, hpu, full, device):
        graph, total, seed = hpu.HPUGraph(), full(0), torch.get_rng_state()
        with hpu.graph(graph, dry_run=True):
            y = total.add_(1) + torch.rand(2, device=device).floor()
        assert total.tolist() == [0, 0] and y.isnan().all()
        assert torch.equal(torch.get_rng_state(), seed)
        graph.replay()
        assert total.tolist() == y.tolist() == [1, 1]

    def test_literals_and_host_work_are_frozen(self, hpu, device):
        step = hpu.wrap_in_hpu_graph_func(
            lambda: torch.tensor([1.0], device=device).add_(1) + torch.rand(1).to(device)
        )
        assert step().item() == step().item() == step().item()

    def test_reassigning_data_is_not_seen(self, hpu, full):
        weight = torch.nn.Parameter(full(1))
        step = hpu.wrap_in_hpu_graph_func(lambda: weight * 2)
        step()
        weight.data = full(5)
        assert step().tolist() == [2, 2]

    def test_views_of_temporaries_replay(self, hpu, device):
        def body(x):
            y = x.t() * 2
            y[0] = 7
            y.unsqueeze_(0)
            return (
                y[:, 1:],
                y.contiguous().view(torch.int32) & 0x7F800000,
                torch.add(x, 1, out=x.new_empty(0)),
            )

        step = hpu.wrap_in_hpu_graph_func(body)
        for x in torch.randn(3, 2, 3):
            torch.testing.assert_close(step(x.clone()), body(x))

    def test_a_rebound_argument_may_have_other_strides(self, hpu):
        step = hpu.wrap_in_hpu_graph_func(lambda x: x.add_(1)[0] * 1, disable_tensor_cache=True)
        step(torch.zeros(2, 2))
        transposed = torch.tensor([[1.0, 2], [3, 4]]).t().clone()
        assert step(transposed).tolist() == [2, 4]
        assert transposed.tolist() == [[2, 4], [3, 5]]

    def test_a_returned_argument_follows_its_replacement(self, hpu, full):
        step = hpu.wrap_in_hpu_graph_func(lambda x: x.add_(1), disable_tensor_cache=True)
        step(full(0))
        assert step(step(full(10))).tolist() == [12, 12]

    def test_an_expanded_argument_is_copied(self, hpu, full):
        step = hpu.wrap_in_hpu_graph_func(lambda x: x.sum())
        assert [step(full(value).expand(3, 2)).item() for value in (1, 2)] == [6, 12]

    def test_replay_keeps_the_precision_of_capture(self, hpu):
        x = torch.randn(4, 4)
        step = hpu.wrap_in_hpu_graph_func(lambda: x @ x)
        with torch.autocast("cpu", torch.bfloat16):
            assert step().dtype == torch.bfloat16
        assert torch.equal(step(), x @ x)

    def test_without_the_tensor_cache_unreturned_tensors_are_freed(self, hpu, full):
        kept, listed = [], []

        def body(x):
            kept.append(x + 1)
            listed.append(x + 2)
            return x * 2

        hpu.wrap_in_hpu_graph_func(body, disable_tensor_cache=True)(full(1), cache_tensors_list=listed)
        assert kept[0].isnan().all() and listed[0].tolist() == [3, 3]
        with strict(), pytest.raises(EmulationError, match="freed by disable_tensor_cache"):
            kept[0] + 1

    @pytest.mark.parametrize("disable_tensor_cache", [False, True])
    def test_clear_inputs_frees_even_a_closed_over_cache(self, hpu, full, disable_tensor_cache):
        cache, x = full(0), full(1)
        module = Counting(lambda x: cache.add_(x) * x.mul_(1))
        hpu.wrap_in_hpu_graph(module, disable_tensor_cache=disable_tensor_cache)(x)
        module.clear_inputs()
        assert cache.isnan().all() == x.isnan().all() == disable_tensor_cache
        if disable_tensor_cache:
            with pytest.raises(EmulationError, match="freed by clear_inputs"):
                module(full(1))

    def test_dropping_the_function_frees_its_memory_at_once(self, hpu, full):
        step = hpu.wrap_in_hpu_graph_func(lambda x: x + 1)
        step(full(1))
        memory = weakref.ref(step(full(2)).untyped_storage())
        assert memory() is not None
        del step
        assert memory() is None

    def test_captures_and_replays_are_counted(self, hpu, full):
        before, step = counters(), hpu.wrap_in_hpu_graph_func(lambda x: x + 1)
        for size in (1, 1, 2, 1, 2):
            step(full(1, size))
        spent = counters() - before
        assert (spent.captures, spent.replays, spent.syncs) == (2, 3, 0)
