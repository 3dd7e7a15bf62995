"""Packed weights: when they exist, and that a replay never uses a stale one."""

import gc

import pytest
import torch

import optimum_gen_hpu
from optimum_gen_hpu.emulator import tuning
from optimum_gen_hpu.emulator.tuning import kernels, weights
from tests.support.models import load, save_tiny

pytestmark = [pytest.mark.emulator, pytest.mark.skipif(not kernels.has_onednn(), reason="needs oneDNN")]
WIDTH = 256


@pytest.fixture(autouse=True)
def packed(monkeypatch):
    """How many weights of this test are packed."""
    monkeypatch.delenv(tuning.SWITCH, raising=False)
    monkeypatch.setattr(weights, "_weights", type(weights._weights)())
    with torch.no_grad():
        yield lambda: weights.packed_bytes() / (4 * WIDTH**2)


@pytest.fixture
def layer():
    return torch.nn.Linear(WIDTH, WIDTH)


@pytest.fixture
def graphed(hpu):
    """Capture a function. The result replays it and compares with a direct call."""

    def capture(function, rows=4):
        wrapped = hpu.wrap_in_hpu_graph_func(function)
        wrapped(torch.zeros(rows, WIDTH))

        def check():
            x = torch.randn(rows, WIDTH)
            torch.testing.assert_close(wrapped(x), function(x), atol=1e-3, rtol=1e-4)

        check()
        return check

    return capture


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.mul_(2),
    "one element of data": lambda layer: layer.weight.data[17, 5:6].fill_(9),
    "out": lambda layer: torch.add(layer.weight, 1, out=layer.weight.data),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(1),
    "bias": lambda layer: layer.bias.data.add_(1),
    "load_state_dict": lambda layer: layer.load_state_dict(torch.nn.Linear(WIDTH, WIDTH).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_graph_sees_a_changed_weight(graphed, layer, packed, change):
    checks = [graphed(layer), graphed(layer, 8), graphed(layer, 1), graphed(lambda x: x @ layer.weight)]
    assert packed() == 2
    CHANGES[change](layer)
    for check in checks:
        check()


@pytest.fixture
def narrow(layer):
    """A layer as it is when loaded from a bfloat16 checkpoint."""
    if not kernels._fbgemm_works():
        pytest.skip("needs FBGEMM")
    layer.weight[0, :2] = torch.tensor([3e-9, 0.0])
    return layer.bfloat16().float()


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_16_bit_weight_is_seen(graphed, narrow, packed, change, rows):
    check = graphed(narrow, rows)
    assert packed() == 0.5
    CHANGES[change](narrow)
    check()


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("changed", [0, 1])
def test_products_of_the_same_rows_share_a_copy_that_follows_each_weight(
    graphed, narrow, packed, changed, rows
):
    pair = narrow.weight, narrow.weight.repeat(2, 1).flip(0)

    def body(x):
        hidden = x.tanh()
        return [torch.nn.functional.linear(hidden, weight) for weight in pair]

    check = graphed(body, rows)
    assert (packed(), len(weights._weights)) == (1.5, 1)
    pair[changed].data[3, 4] = 0.1  # which 16 bits cannot hold
    check()
    assert packed() == (3 if rows > 1 else 0)


def test_rows_written_between_two_products_keep_them_apart(graphed, layer):
    def body(x):
        x = x.clone()
        return x @ layer.weight, x.add_(1) @ layer.weight

    graphed(body)()


def test_a_16_bit_copy_is_exact(narrow):
    rows = torch.eye(WIDTH) * 1.2345678
    assert kernels.pack_in_16_bits(narrow.weight)(rows).equal(rows @ narrow.weight.t())


@pytest.mark.parametrize("value", [0.1, 2.0**-60, 2.0**20, float("inf"), float("nan")])
def test_one_element_that_does_not_fit_rules_out_16_bits(narrow, value):
    narrow.weight[-1, -1] = value
    assert kernels.pack_in_16_bits(narrow.weight) is None


def test_one_row_does_not_copy_a_float32_weight(graphed, layer, packed):
    check = graphed(layer, 1)
    check()
    assert packed() == 0


def test_a_weight_can_be_resized_once_its_graphs_are_gone(graphed, layer):
    graphed(layer)
    assert layer.weight.data.resize_(2 * WIDTH, WIDTH).fill_(1).all()


def test_a_peft_merge_is_seen(hpu, layer, packed):
    peft = pytest.importorskip("peft")
    x, wrapped = torch.randn(4, WIDTH), hpu.wrap_in_hpu_graph_func(layer)
    wrapped(x)
    before = wrapped(x).clone()
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    peft.get_peft_model(torch.nn.Sequential(layer), config).merge_and_unload()
    assert packed() == 1 and not torch.allclose(wrapped(x), before, atol=1e-2)
    torch.testing.assert_close(wrapped(x), layer(x))


def test_a_weight_that_another_graph_keeps_writing_ends_up_unpacked(hpu, graphed, layer, packed):
    check, write = graphed(layer), hpu.wrap_in_hpu_graph_func(lambda: layer.weight.add_(0.01))
    assert packed() == 1
    for _ in range(5):
        write()
        check()
    assert packed() == 0


def test_reading_a_weight_does_not_repack_it(graphed, layer, packed, monkeypatch):
    checks = [graphed(layer), graphed(layer, 1), graphed(lambda x: x @ layer.weight)]
    monkeypatch.setattr(kernels, "pack_for_onednn", lambda weight: pytest.fail("packed again"))
    for check in checks * 2:
        check()
    assert packed() == 2


def test_copies_are_shared_and_freed_with_the_last_graph(graphed, layer, packed):
    gc.disable()
    try:
        checks = [graphed(layer, 2), graphed(layer, 8)]
        for expected in (1, 1):
            assert packed() == expected
            checks.pop()
        assert packed() == 0
    finally:
        gc.enable()


def test_a_weight_with_a_numpy_view_is_read_in_place(graphed, layer, packed):
    view = layer.weight.detach().numpy()
    check = graphed(layer)
    view[3, 3] = 9
    check()
    assert packed() == 0


def test_a_mapped_weight_is_read_in_place(graphed, packed, tmp_path):
    weight = torch.from_file(str(tmp_path / "weight"), shared=True, size=WIDTH**2).view(WIDTH, WIDTH)
    check = graphed(lambda x: x @ weight)
    torch.from_file(str(tmp_path / "weight"), shared=True, size=WIDTH**2).normal_()
    check()
    assert packed() == 0


def test_nothing_is_packed_if_writes_cannot_be_noticed(graphed, layer, packed, monkeypatch):
    monkeypatch.setattr(weights, "_mark_works", lambda: False)
    check = graphed(layer)
    layer.weight.data.mul_(2)
    check()
    assert packed() == 0


def test_copies_take_at_most_half_of_free_memory(graphed, packed, monkeypatch):
    monkeypatch.setattr(weights, "free_bytes", lambda: 5 * 4 * WIDTH**2 - weights.packed_bytes())
    check = graphed(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))))
    check()
    assert packed() == 2


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_tokens_do_not_change(tmp_path, device, packed, monkeypatch, family):
    ids = torch.arange(3, 19).view(2, 8).to(device)
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 8, "max_new_tokens": 8}
    save_tiny(tmp_path, family, {"hidden_size": WIDTH})
    model, plain = (optimum_gen_hpu.enable(load(tmp_path)) for _ in range(2))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # off the mapped checkpoint
    tuned = model.generate(ids, **options)
    assert packed() > 0
    monkeypatch.setenv(tuning.SWITCH, "0")
    assert tuned.equal(plain.generate(ids, **options))
