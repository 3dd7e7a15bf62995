"""Each rewrite of a recorded program, against the plain replay of that program."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator import tuning
from optimum_gen_hpu.emulator.habana.codegen import compile_program
from optimum_gen_hpu.emulator.tuning import kernels, products, rewrites

pytestmark = pytest.mark.emulator


@pytest.fixture
def rewrite(hpu):
    """Capture a body, check that the passes keep its results, and return the ops that they leave."""

    def replay(program, state):
        for seed, tensor in enumerate(state):
            tensor.normal_(generator=torch.Generator().manual_seed(seed))
        torch.manual_seed(0)
        for output in program.outputs.values():
            output.fill_(-7)
        compile_program(program, check_values=False)()
        return [tensor.clone() for tensor in (*program.outputs.values(), *state)]

    def run(body, state, *passes, tolerance=0.0):
        graph = hpu.HPUGraph()
        with hpu.graph(graph):
            kept = body(*state)
        plain = tuned = graph._captured()
        for step in passes:
            tuned = step(tuned)
        assert kept is not None and plain.outputs
        torch.testing.assert_close(replay(tuned, state), replay(plain, state), atol=tolerance, rtol=tolerance)
        return tuned.ops

    with torch.no_grad():
        yield run


def count(ops, name):
    return sum(op.target.overloadpacket.__name__ == name for op in ops)


@pytest.mark.parametrize(
    ("body", "sines"),
    [
        (lambda x: (x * 2).sin() + (x * 2).sin(), 1),
        (lambda x: x[0].sin() + x[1].sin(), 2),
        (lambda x: (x * 0.0).sin().reciprocal().sign() - (x * -0.0).sin().reciprocal().sign(), 2),
        (lambda x: x.sin() + x.add_(1).sin(), 2),
        (lambda x: x.sin().add_(1) * x.sin(), 2),
        (lambda x: (x.sin(), x.sin()), 2),
        (lambda x: torch.rand_like(x).sin() - torch.rand_like(x).sin(), 2),
    ],
    ids=["same", "other view", "signed zero", "operand written", "result written", "outputs", "random"],
)
def test_only_true_duplicates_are_merged(rewrite, body, sines):
    assert count(rewrite(body, [torch.ones(2, 3)], rewrites.merge_duplicates), "sin") == sines


def test_a_rebound_input_may_be_a_tensor_that_the_graph_writes(hpu):
    state = torch.ones(3)

    def body(x):
        before = x * 2
        state.add_(1)
        return x * 2 - before

    wrapped = hpu.wrap_in_hpu_graph_func(body, disable_tensor_cache=True)
    assert wrapped(torch.ones(3)).tolist() == [0, 0, 0]
    assert wrapped(state).tolist() == [2, 2, 2]


def test_dead_ops_go_but_writes_and_random_draws_stay(rewrite):
    def body(x):
        x.cos().sin()
        torch.rand_like(x)
        x.add_(x.tanh())
        return torch.rand_like(x)

    ops = rewrite(body, [torch.ones(3)], rewrites.drop_dead_ops)
    assert [count(ops, name) for name in ("cos", "sin", "tanh")] == [0, 0, 1]


def test_strict_mode_still_checks_an_unused_result(hpu):
    wrapped = hpu.wrap_in_hpu_graph_func(lambda x: [x * 2**20, x + 1][1])
    wrapped(torch.tensor([1]))
    large = torch.tensor([2**20])
    with emulator.strict(), pytest.raises(emulator.EmulationError, match="on replay"):
        wrapped(large)


@pytest.mark.parametrize(("dtype", "left"), [(torch.float32, 0), (torch.bfloat16, 4)])
def test_prebuilt_scalars_give_the_same_bits(rewrite, dtype, left):
    state = [torch.ones(999, dtype=dtype)]
    ops = rewrite(lambda x: (x * 0.1 + 1e-5) / 0.7 - 0.3, state, rewrites.prebuild_scalars)
    assert sum(isinstance(op.args[1], float) for op in ops) == left


def repeat(heads):
    return heads[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


def eager(q, k, v, mask):
    return (q @ repeat(k).mT + mask).softmax(-1) @ repeat(v)


def broadcast(q, k, v, mask):
    return (q.unflatten(1, (2, 3)) @ k[:, :, None].mT).softmax(-1) @ v[:, :, None]


def fused(q, k, v, mask):
    return scaled_dot_product_attention(q, repeat(k), repeat(v), mask)


def causal(q, k, v, mask):
    return scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)


def sliced(q, k, v, mask):
    keys, values = k[:, :, :5].contiguous(), v[:, :, :5].contiguous()
    return scaled_dot_product_attention(q[:, :2], keys, values, mask[..., :5])


def sliced_eager(q, k, v, mask):
    return (q[:, ::3] @ k[:, :, :5].contiguous().mT) @ v[:, :, :5].contiguous()


def overwritten(q, k, v, mask):
    keys = repeat(k)
    k.add_(1)
    return q @ keys.mT


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("body", "queries", "mask_heads", "copies"),
    [
        (eager, 1, 1, 0),
        (eager, 4, 6, 0),
        (broadcast, 1, 1, 0),
        (fused, 1, 1, 0),
        (fused, 1, 6, 2),
        (fused, 4, 1, 0),
        (causal, 1, 1, 2),
        (sliced, 1, 1, 0),
        (sliced, 4, 1, 0),
        (sliced_eager, 1, 1, 0),
        (overwritten, 1, 1, 1),
    ],
)
def test_grouped_heads_are_copied_only_when_needed(rewrite, body, batch, queries, mask_heads, copies):
    shapes = [(6, queries, 8), (2, 8, 8), (2, 8, 8), (mask_heads, queries, 8)]
    state = [torch.ones(batch, *shape) for shape in shapes]
    ops = rewrite(body, state, rewrites.share_heads, rewrites.drop_dead_ops, tolerance=1e-5)
    assert count(ops, "clone") == copies


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("outputs", [256, 257])
@pytest.mark.parametrize(
    "body",
    [
        lambda x, w, b: x[:, :320] @ w.t(),
        lambda x, w, b: torch.addmm(b, x[:, ::2], w.t()),
        lambda x, w, b: torch.addmm(b, x[:, 320:], w.view(320, -1)),
        lambda x, w, b: x[:1, :320].expand(len(x), -1) @ w.view(320, -1),
    ],
    ids=["linear", "strided rows", "conv1d", "expanded rows"],
)
def test_large_products_get_a_kernel(rewrite, body, rows, outputs):
    if not kernels.has_onednn():
        pytest.skip("needs oneDNN")
    state = [torch.ones(rows, 640), torch.ones(outputs, 320), torch.ones(outputs)]
    assert rewrite(body, state, products.choose_kernels, tolerance=1e-4)[-1].kernel


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x[:, :32] @ w.view(-1)[:1024].view(32, 32),
        lambda x, w: x @ (w * 2),
        lambda x, w: (x @ w, w.add_(1)),
        lambda x, w: torch.addmm(x, x, w),
        lambda x, w: torch.addmm(x[0], x, w, alpha=2),
    ],
    ids=["tiny", "computed", "written", "matrix bias", "scaled"],
)
def test_other_products_stay_plain(rewrite, body):
    ops = rewrite(body, [torch.ones(4, 256), torch.ones(256, 256)], products.choose_kernels)
    assert not any(op.kernel for op in ops)


def test_products_stay_plain_without_onednn(rewrite, monkeypatch):
    monkeypatch.setattr(kernels, "_onednn_works", lambda: False)
    assert rewrite(torch.mm, [torch.ones(4, 256), torch.ones(256, 256)], tuning.tune)[0].kernel is None


def test_the_switch_turns_tuning_off(rewrite, monkeypatch):
    monkeypatch.setenv(tuning.SWITCH, "0")
    assert count(rewrite(lambda x: x.sin() + x.sin(), [torch.ones(3)], tuning.tune), "sin") == 2
