"""Each form that a card is reported to get wrong is refused in the report's mode, and its remedy is not."""

import pytest
import torch

from optimum_gen_hpu.emulator import EmulationError, measure, strict
from optimum_gen_hpu.emulator.posing import emulated_card

pytestmark = [pytest.mark.emulator, pytest.mark.classes("transformers"), pytest.mark.depends_on("mode")]

CARD = torch.device("cpu")
BOTH = ("lazy", "eager")


def ids():
    return torch.arange(4, device=CARD)


def ones(*shape, device=CARD):
    return torch.ones(*shape, device=device)


def flush():
    from habana_frameworks.torch.core import mark_step

    mark_step()


def attend(keys, *options, queries=None):
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    return FusedSDPA.apply(ones(1, 2, 3, 8) if queries is None else queries, keys, keys, *options)


def attend_masked(queries, heads=1):
    """A float32 mask over 2**20 keys."""
    with measure():
        keys, mask = ones(1, 1, 2**20, 8, device="meta"), ones(1, 1, queries, 2**20, device="meta")
        attend(keys, mask, queries=ones(1, heads, queries, 8, device="meta"))


def experts():
    routing = ones(1, 4), ids()[None, :1], ones(1, 1)
    torch.ops.hpu.mixture_of_experts.default(*routing, *[[ones(4, 4)]] * 3, True, "silu", 0, 0)


def high_rank():
    return ones(1, 1, 1, 1, 1, 2) * 2


def joined_and_flushed():
    joined = torch.cat([ids(), ids()])
    flush()
    return joined.int()


UP_TO_THE_WINDOW = (None, 0.0, True, None, "None", None, None, "left", False, False)
# The form, its modes, a word of its report, and the remedy.
FORMS = {
    "cat, then cast": (
        lambda: torch.cat([ids(), ids()])[:3].int(),
        ["lazy"],
        "gather-logprobs-int32",
        lambda: torch.cat([ids().int(), ids().int()]),
    ),
    "stack, then cast": (lambda: torch.stack([ids()]).int(), ["lazy"], "gather-logprobs", joined_and_flushed),
    "int64 gather": (
        lambda: ids().gather(0, ids()),
        ["eager"],
        "section 14",
        lambda: ids().int().gather(0, ids()),
    ),
    "boolean scatter": (
        lambda: (ids() > 0).scatter(0, ids(), True),
        ["eager"],
        "gaudi2-setup",
        lambda: ones(4).scatter(0, ids(), 1),
    ),
    "wide product": (lambda: ids() * 2**30, BOTH, "32 bits", lambda: ids() * 2**29),
    "sin": (lambda: (ones(2) * 2e5).sin(), BOTH, "platform-findings", lambda: (ones(2) * 1e5).sin()),
    "cos": (lambda: (ones(2) * -2e5).cos(), BOTH, "platform-findings", lambda: (ones(2).cpu() * 2e5).cos()),
    "scatter_reduce": (
        lambda: ones(4).scatter_reduce(0, ids(), ones(4), "amax"),
        ["lazy"],
        "inkling-small",
        lambda: None,
    ),
    "masked_scatter": (
        lambda: ones(4, 2).masked_scatter((ids() > 1)[:, None].expand(4, 2), ones(4)),
        BOTH,
        "mm-merge-idxcopy",
        lambda: ones(4).masked_scatter(ids() > 1, ones(2)),
    ),
    "unfold": (
        lambda: ones(4).unfold(0, 2, 1),
        ["lazy"],
        "embeddinggemma",
        lambda: ones(4).cpu().unfold(0, 2, 1),
    ),
    "sliced keys": (
        lambda: attend(ones(1, 2, 9, 8)[:, :, :5]),
        ["eager"],
        "section 23.2",
        lambda: attend(ones(1, 5, 2, 8).transpose(1, 2)),
    ),
    "window": (
        lambda: attend(ones(1, 2, 3, 8), *UP_TO_THE_WINDOW, (1, 0)),
        BOTH,
        "ignores both",
        lambda: attend(ones(1, 2, 3, 8), *UP_TO_THE_WINDOW, (-1, -1)),
    ),
    "huge mask": (lambda: attend_masked(512), BOTH, "1749", lambda: attend_masked(511)),
    "workspace": (lambda: attend_masked(128, 32), BOTH, "muse-spark", lambda: attend_masked(16, 32)),
    "rank before experts": (
        lambda: (high_rank(), experts()),
        ["lazy"],
        "glm-5-3-flash",
        lambda: (high_rank(), flush(), experts()),
    ),
    "rank after experts": (
        lambda: (experts(), high_rank()),
        ["lazy"],
        "glm-5-3-flash",
        lambda: (experts(), flush(), high_rank()),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_reported_form_is_refused_in_its_mode(name, bridge, runtime):
    form, modes, report, remedy = FORMS[name]
    with strict():
        remedy()
    with strict():
        if runtime.mode in modes:
            with pytest.raises(EmulationError, match=report):
                form()
        else:
            form()


@pytest.mark.parametrize("select", [lambda x: torch.where(x > 1, x, 0), lambda x: x.masked_fill(x > 1, 0)])
def test_compiled_code_may_select_floats_but_no_integers(select, runtime):
    if runtime.mode != "eager":
        pytest.skip("only eager mode compiles")
    with strict():
        select(ids())
    compiled = torch.compile(select, backend="hpu_backend", fullgraph=True, dynamic=False)
    compiled(ones(4))
    with pytest.raises(EmulationError, match="causal_conv1d_pytorch"):
        compiled(ids())


def test_a_large_angle_is_refused_on_replay_too(hpu):
    step = hpu.wrap_in_hpu_graph_func(lambda x: x.cos())
    with strict():
        step(ones(2))
        with pytest.raises(EmulationError, match=r"on replay.*150,000"):
            step(ones(2) * 2e5)


def test_another_projects_script_is_told_and_goes_on(bridge):
    with emulated_card() as ledger:
        torch.full((2,), 2e5, device="hpu").sin()
    assert ledger.total("unreliable") == 1 and "platform-findings" in ledger.summary()
