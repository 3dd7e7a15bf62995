"""Capture raises where a Gaudi would be silently wrong or slow."""

import contextlib
import dataclasses
from collections import UserDict

import numpy as np
import pytest
import torch

from optimum_gen_hpu.emulator import EmulationError, strict

pytestmark = pytest.mark.emulator

READ = "host reads"
DYNAMIC = "data-dependent shape"
REFUSED = {
    "item": (lambda x: x.sum().item(), READ),
    "branch": (lambda x: x if x.sum() > 0 else -x, READ),
    "tolist": (lambda x: x.tolist(), READ),
    "numpy": (lambda x: x.numpy(), READ),
    "asarray": (lambda x: np.asarray(x), READ),
    "dlpack": (lambda x: np.from_dlpack(x), READ),
    "repr": (lambda x: repr(x), READ),
    "format": (lambda x: f"{x[0]:.1f}", READ),
    "cpu": (lambda x: x.cpu(), READ),
    "to cpu": (lambda x: x.to("cpu", non_blocking=True), READ),
    "equal": (lambda x: torch.equal(x, x + 1), READ),
    "list of tensors": (lambda x: torch.tensor([x[0], x[1]]), READ),
    "slice bound": (lambda x: x[: x.argmax()], READ),
    "size": (lambda x: x.new_zeros((2, x.argmax())), READ),
    "nonzero": (lambda x: x.nonzero(), DYNAMIC),
    "mask": (lambda x: x[x > 0], DYNAMIC),
    "unique": (lambda x: x.unique(), DYNAMIC),
    "repeats": (lambda x: x.repeat_interleave(x.long()), DYNAMIC),
    "float64": (lambda x: x.double(), "float64"),
    "wide result": (lambda x: x.long() << 40, "32 bits"),
    "wide scalar": (lambda x: x.long() % 2**32, "32 bits"),
    "unknown op": (lambda x: x.cummax(0), "cummax.*no known HPU kernel"),
    "integer scatter_add": (lambda x: x.long().scatter_add(0, x.long(), x.long()), "scatter_add.*int64"),
    "in-place scatter_add": (lambda x: x.clone().scatter_add_(0, x.long(), x), "sometimes wrong"),
    "integer logical_or": (lambda x: x.int().logical_or(x.int()), "logical_or.*int32"),
    "stable sort": (lambda x: x.repeat(2, 10).sort(stable=True), "stable sort"),
    "negative index": (lambda x: x.index_put((-x.long(),), x), "negative"),
    "write to a slice": (lambda x: x[1:].add_(1), "through a view"),
    "host operand": (lambda x: x + torch.arange(4), "mixed"),
}
ALLOWED = {
    "host arithmetic": lambda x: x + torch.arange(3).sum().item(),
    "host scalar": lambda x: x * torch.tensor(2.0, dtype=torch.float64),
    "masked assignment": lambda x: x.clone().index_put_((x > 1,), x.new_tensor(0.0)),
    "one_hot": lambda x: torch.nn.functional.one_hot(x.long(), 5),
    "scatter_add": lambda x: x.scatter_add(0, x.long() % 4, x),
    "fixed repeats": lambda x: x.repeat_interleave(2),
    "short stable sort": lambda x: x.repeat(2, 2).sort(stable=True).indices,
    "cast of infinity": lambda x: torch.where(x > 0, x.log().long(), 0),
    "whole view": lambda x: x.view(2, 2).mul_(1) + 1,
    "vmap": lambda x: torch.vmap(lambda value: value * x)(x),
}


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", REFUSED)
def test_capture_refuses_and_names_the_line(hpu, case, grad_mode):
    body, reason = REFUSED[case]
    with grad_mode(), pytest.raises(EmulationError, match=reason) as caught:
        hpu.wrap_in_hpu_graph_func(body)(torch.arange(4.0))
    assert f"{__file__}:{body.__code__.co_firstlineno}:" in str(caught.value)

    double = hpu.wrap_in_hpu_graph_func(lambda x: x * 2)
    assert [double(torch.tensor(value)).item() for value in (1, 2)] == [2, 4]


@pytest.mark.parametrize("case", ALLOWED)
def test_capture_allows_their_static_neighbours(hpu, case):
    step = hpu.wrap_in_hpu_graph_func(ALLOWED[case])
    for values in ([0.0, 1, 2, 3], [3.0, 0, 4, 1]):
        assert torch.equal(step(torch.tensor(values)), ALLOWED[case](torch.tensor(values)))


def test_planted_bug_a_swallowed_host_read_still_fails_the_capture(hpu):
    def body(x):
        with contextlib.suppress(RuntimeError):
            x.item()
        return x + 1

    with pytest.raises(EmulationError, match=READ):
        hpu.wrap_in_hpu_graph_func(body)(torch.ones(1))


def test_a_capture_abandoned_after_an_error_does_not_block_the_next(hpu):
    x = torch.ones(1)
    hpu.HPUGraph().capture_begin()
    with pytest.raises(EmulationError):
        x.item()
    assert x.item() == 1
    assert hpu.wrap_in_hpu_graph_func(lambda: x + 1)().item() == 2


def test_an_interrupted_capture_caches_nothing(hpu):
    errors = [KeyboardInterrupt]

    def body(x):
        y = x + 1
        if errors:
            raise errors.pop()
        return y * 2

    step = hpu.wrap_in_hpu_graph_func(body)
    with pytest.raises(KeyboardInterrupt):
        step(torch.ones(1))
    assert [step(torch.tensor([value])).item() for value in (1.0, 2.0)] == [4, 6]


@pytest.mark.parametrize(
    ("first", "second"), [(-1, -2), (1, True), (1, 1.0), (torch.ones(2), torch.ones(2, dtype=torch.int32))]
)
def test_colliding_keys_are_refused(hpu, first, second):
    step = hpu.wrap_in_hpu_graph_func(lambda x, value: x * value)
    step(torch.ones(2), first)
    with pytest.raises(EmulationError, match="same cache key"):
        step(torch.ones(2), second)


@dataclasses.dataclass
class Batch:
    ids: object


@pytest.mark.parametrize(
    "holder", [Batch([torch.ones(1)]), UserDict(ids=torch.ones(1)), torch.nn.Linear(1, 1)]
)
def test_objects_that_hold_tensors_are_refused(hpu, holder):
    with pytest.raises(EmulationError, match=type(holder).__name__):
        hpu.wrap_in_hpu_graph_func(lambda holder: None)(holder)


def test_a_cache_that_the_body_fills_is_refused(hpu):
    from transformers import DynamicCache

    step = hpu.wrap_in_hpu_graph_func(lambda x, cache: cache.update(x, x, 0))
    with pytest.raises(EmulationError, match="DynamicCache"):
        step(torch.ones(1, 1, 1, 2), DynamicCache())


def test_arguments_tied_at_capture_must_stay_tied(hpu):
    step, x = hpu.wrap_in_hpu_graph_func(lambda a, b: a - b), torch.ones(1)
    step(x, x)
    with pytest.raises(EmulationError, match="one tensor at capture"):
        step(x, torch.zeros(1))


def test_wrappers_cannot_nest(hpu):
    inner = hpu.wrap_in_hpu_graph_func(lambda x: x + 1)
    with pytest.raises(EmulationError, match="inside another capture"):
        hpu.wrap_in_hpu_graph_func(inner)(torch.ones(1))


def test_strict_mode_checks_int64_on_replay(hpu):
    x = torch.tensor([2])
    square = hpu.wrap_in_hpu_graph_func(lambda: (x * x).float())
    square()
    x.fill_(2**20)
    with strict(), pytest.raises(EmulationError, match=r"aten.mul.*test_refusals.py.*on replay.*32 bits"):
        square()
