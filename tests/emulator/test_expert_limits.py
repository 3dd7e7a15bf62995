"""Where `mixture_of_experts` is a loop, and where it is refused."""

import pytest
import torch
from torch.nn.functional import gelu

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator import EmulationError
from tests.support.counting import Dispatched

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers"), pytest.mark.depends_on("mode")]

moe = torch.ops.hpu.mixture_of_experts
HIDDEN = 4


def routing(tokens, dtype=torch.float32):
    states = torch.linspace(-2, 2, tokens * HIDDEN).view(tokens, HIDDEN).to(dtype)
    return states, torch.zeros(tokens, 1, dtype=torch.long), torch.ones(tokens, 1, dtype=dtype)


def weights(experts, fused=True, dtype=torch.float32):
    same = torch.eye(HIDDEN).to(dtype)
    return [[weight] * experts for weight in ([torch.cat([same, same]), same] if fused else [same] * 3)]


def biased(dtype):
    biases = [[torch.zeros(size, dtype=dtype)] * 8 for size in (2 * HIDDEN, HIDDEN)]
    operands = (*routing(2, dtype), *weights(8, dtype=dtype), *biases)
    return lambda: moe.bias_fused_weights(*operands, permuted_weights=True, experts_min=0, experts_max=7)


def compiled(body):
    return torch.compile(body, backend="hpu_backend", fullgraph=True)


def run_measured(body):
    with emulator.measure() as work:
        return body(), work


@pytest.fixture
def eager(runtime):
    if runtime.mode != "eager":
        pytest.skip("this describes eager mode")


@pytest.mark.parametrize("fused", [False, True])
def test_uncompiled_the_op_is_a_loop_over_all_experts(eager, fused):
    op, operands = moe.fused_weights if fused else moe.default, (*routing(2), *weights(8, fused))

    def body():
        return op(*operands, True, "gelu", 0, 7)

    with Dispatched() as seen:
        body()
    assert "mm" in seen.names and "mixture_of_experts" not in seen.names
    states = operands[0]
    for run, form, experts in [(body, "none", 8), (compiled(body), "tanh", 1)]:
        result, work = run_measured(run)
        torch.testing.assert_close(result, gelu(states, approximate=form) * states, atol=1e-6, rtol=0)
        assert work.matrix_flops == 2 * experts * 2 * 3 * HIDDEN**2


def test_uncompiled_the_overload_with_biases_copies_all_weights(eager):
    body = biased(torch.float32)
    (_, uncompiled), (_, kernel) = run_measured(body), run_measured(compiled(body))
    assert uncompiled.matrix_flops == 8 * kernel.matrix_flops
    assert uncompiled.bytes_moved - kernel.bytes_moved == (3 * 8 - 2) * 3 * HIDDEN * (HIDDEN + 1) * 4


def test_uncompiled_the_fp8_overloads_are_refused(eager):
    states, *routes = routing(2)
    one, e4m3 = torch.tensor(1.0), torch.float8_e4m3fn
    operands = (states.to(e4m3), *routes, *weights(1, dtype=e4m3), one, [one], [one])

    def body():
        return moe.fp8_fused_weights_dynamic(*operands, True, "relu", 0, 0)

    with pytest.raises(EmulationError, match=r"never undoes it.*gaudi-pytorch-bridge"):
        body()
    torch.testing.assert_close(compiled(body)().float(), states.relu() * states, atol=0, rtol=0.2)


def test_many_experts_need_the_chunk_arguments(runtime):
    def run(tokens, **chunking):
        operands = (*routing(tokens), *weights(512))

        def body():
            return moe.fused_weights(*operands, True, "relu", 0, 511, **chunking)

        return (compiled(body) if runtime.mode == "eager" else body)()

    with pytest.raises(EmulationError, match=r"Pass chunk_size.*gaudi2-setup, FINDINGS\.md"):
        run(16)
    for result in (run(4), run(16, chunk_size=256, total_experts=512)):
        assert result[-1, -1] == 4


def test_a_gaudi_2_refuses_biased_experts_in_bfloat16(monkeypatch):
    with pytest.raises(EmulationError, match=r"hangs a Gaudi 2.*gaudi-cookbook, docs/kernels/what-did-not"):
        biased(torch.bfloat16)()
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")
    torch.testing.assert_close(
        biased(torch.bfloat16)().float(), biased(torch.float32)(), atol=0.02, rtol=0.02
    )
