"""What importing the bridge does to torch."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from optimum_gen_hpu import emulator

pytestmark = pytest.mark.emulator

HOME = "habana_frameworks.torch.core.torch_overwrites"


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_children_have_names_and_hooks_in_lazy_mode_only(runtime):
    root = nn.Sequential(nn.ReLU())
    root.last = nn.ReLU()
    root.again = root[0]
    assert not root._forward_hooks and not hasattr(root, "custom_name")
    for model in (root, copy.deepcopy(root), pickle.loads(pickle.dumps(root))):
        for name, child in model.named_children():
            hooks = [*child._forward_pre_hooks.values(), *child._forward_hooks.values()]
            homes = [(hook.__module__, hook.__globals__["__name__"]) for hook in hooks]
            found = getattr(child, "custom_name", None), hasattr(child, "names_hook"), homes
            assert found == (
                (name, True, [(HOME, HOME)] * 2) if runtime.mode == "lazy" else (None, False, [])
            )


def test_the_hooks_need_the_name_and_each_other(hpu):
    child = nn.Sequential(nn.ReLU())[0]
    nameless = nn.ReLU()
    nameless._forward_pre_hooks.update(child._forward_pre_hooks)
    with pytest.raises(AttributeError, match="custom_name"):
        nameless(torch.ones(1))
    child._forward_pre_hooks.clear()
    with pytest.raises(IndexError):
        for _ in range(1000):  # an interrupted pass of an earlier test may have left names behind
            child(torch.ones(1))


def experts(x, overload=None):
    routes, weights = torch.zeros(4, 1, dtype=torch.long, device=x.device), x[:, :1].clone()
    op = torch.ops.hpu.mixture_of_experts
    matrices = [[torch.cat([x, x])], [x]] if overload else [[x]] * 3
    op = getattr(op, overload) if overload else op
    return lambda: op(x, routes, weights, *matrices, True, "silu", 0, 0)


def attention(x):
    heads = x[None, None]
    return lambda: nn.functional.scaled_dot_product_attention(heads, heads, heads)


HIDDEN = {
    "@": lambda x: lambda: x @ x,
    "function": lambda x: lambda: torch.matmul(x, x),
    "method": lambda x: lambda: x.matmul(x),
    "op": lambda x: lambda: torch.ops.aten.matmul.default(x, x),
    "attention": attention,
    "experts": experts,
    "fused experts": lambda x: experts(x, "fused_weights"),
}


@pytest.mark.parametrize("setting", [contextlib.nullcontext, emulator.strict, torch.no_grad])
@pytest.mark.parametrize("name", HIDDEN)
def test_only_a_function_mode_sees_a_hidden_op(hpu, device, name, setting):
    call = HIDDEN[name](torch.randn(4, 4).to(device))
    expected = call()
    with setting(), Ops() as outer, Calls() as calls, Ops() as inner:
        found = call()
    assert (outer.seen, inner.seen, len(calls.seen)) == ([], [], 1)
    assert torch.equal(found, expected)
    with setting(), torch.inference_mode(), Ops() as ops:
        call()
    assert ops.seen


def test_what_stays_visible(runtime, device):
    x = torch.ones(2, 4, 4, device=device)
    with emulator.strict():
        host, weight = x.cpu(), x[0]
        for call in (lambda: host @ host, lambda: nn.functional.linear(x, weight), lambda: x.bmm(x)):
            with Ops() as ops:
                call()
            assert any("mm" in op for op in ops.seen)
        with Ops() as ops:
            x @ x
    assert bool(ops.seen) == (runtime.mode == "eager")
    assert "bmm" in make_fx(lambda x: x @ x, tracing_mode="fake")(torch.ones(2, 4, 4)).code


def test_the_emulator_records_counts_and_checks_hidden_ops(hpu, device):
    x = torch.ones(4, 4, device=device)

    def square(x):
        with Ops() as ops:
            result = x @ x
        assert not ops.seen
        return result

    graphed = hpu.wrap_in_hpu_graph_func(square)
    assert [graphed(x * n)[0, 0].item() for n in (1, 2)] == [4, 16]
    with emulator.measure() as work:
        square(x)
    assert work.matrix_flops == 2 * 4**3
    with emulator.strict(), Ops(), pytest.raises(emulator.EmulationError, match="mixed"):
        x @ torch.ones(4, 4)


MOVE = """
import gc, os, weakref, torch
from optimum_gen_hpu.emulator.posing import emulated_card

with emulated_card():
    torch.nn.Sequential(torch.nn.Linear(1, 1))  # this must not fix the mode
    os.environ.update(PT_HPU_LAZY_MODE="{lazy}", PT_HPU_WEIGHT_SHARING="{sharing}")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = before = model[0].weight
    model.to(torch.bfloat16)
    assert model[0].weight is model[1].weight
    model.to("hpu")
    assert model(torch.ones(2, dtype=torch.bfloat16, device="hpu")).device.type == "hpu"
    print(type(torch.nn.Parameter(model[0].weight)).__name__, type(model[0].weight).__name__)
    print(hasattr(model[0], "names_hook"), hasattr(model[0], "checked_parameters"))
    print(model[0].weight is model[1].weight, before.device.type)
    weight = weakref.ref(model[0].weight)
    del model, before
    gc.collect()
    print("freed" if weight() is None else "kept")
"""


@pytest.mark.parametrize(
    ("lazy", "sharing", "expected"),
    [
        (1, 1, "Parameter HabanaParameterWrapper True True True hpu kept"),
        (1, 0, "Parameter Parameter True False False cpu freed"),
        (0, 1, "Parameter Parameter False False True hpu freed"),
    ],
)
def test_weight_sharing_follows_a_scripts_own_settings(python, lazy, sharing, expected):
    printed = python("-c", MOVE.format(lazy=lazy, sharing=sharing), lazy="0").stdout
    assert printed.split() == expected.split()
