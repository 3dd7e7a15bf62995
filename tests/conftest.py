"""One pytest process tests one setting: a stack, a mode, and transformers' or optimum-habana's classes."""

import contextlib
import functools
import gc

import pytest

import optimum_gen_hpu

pytest_plugins = ["tests.support.selection"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=["auto", "cpu", "hpu"], default="auto")


def pytest_configure(config):
    runtime = optimum_gen_hpu.init(config.getoption("--device"), config.getoption("--mode"))
    if runtime.emulated and config.getoption("--as-card"):
        pose_as_card(config)
    if config.getoption("--classes") == "gaudi":
        from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

        adapt_transformers_to_gaudi()


def pose_as_card(config):
    """For the whole process, since transformers remembers its first answer to whether there is a card."""
    from optimum_gen_hpu.emulator.posing import emulated_card

    posing = contextlib.ExitStack()
    config.add_cleanup(posing.close)
    posing.enter_context(emulated_card(tolerant=False))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("emulator") and not optimum_gen_hpu.init().emulated:
            item.add_marker(pytest.mark.skip(reason="needs the emulator"))


def pytest_collection_finish():
    """The imported modules live to the end, and each full garbage collection would visit them again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_step_down(request):
    """A fault of ours would otherwise pass as a card's, with right tokens and a notice."""
    from tests.support.step_downs import step_downs

    with step_downs() as said:
        yield
    assert not said or request.node.get_closest_marker("faulty_card"), said


@pytest.fixture(scope="session")
def runtime():
    return optimum_gen_hpu.init()


@pytest.fixture(scope="session")
def device(runtime):
    return runtime.device


@pytest.fixture
def says_hpu(request, runtime):
    """For tests of what optimum-habana's classes do only on an `hpu` device."""
    if runtime.emulated and not request.config.getoption("--as-card"):
        pytest.skip("needs a card, or --as-card")


@pytest.fixture(scope="session")
def capture(runtime):
    """The name of the option that turns capture on or off in this run's mode."""
    return "hpu_graphs" if runtime.mode == "lazy" else "torch_compile"


@pytest.fixture(scope="session")
def classes(request):
    return request.config.getoption("--classes")


@pytest.fixture
def strict(runtime):
    """The emulator's checks outside capture. A card has none to turn on."""
    from optimum_gen_hpu import emulator

    with emulator.strict() if runtime.emulated else contextlib.nullcontext():
        yield


@pytest.fixture
def as_hub_code(request, monkeypatch):
    """The test's code in a model counts as a published model's, which verification alone judges."""
    from optimum_gen_hpu.models import code

    monkeypatch.setattr(code, "_PUBLISHED", (*code._PUBLISHED, request.module.__name__, "tests."))


@pytest.fixture
def restless_drafts():
    from tests.support import drafts

    with drafts.restless_drafts():
        yield


@pytest.fixture(scope="session")
def stock():
    from tests.support.oracle import Stock

    with Stock() as oracle:
        yield oracle


@pytest.fixture(scope="session")
def tiny(stock, device):
    """tiny(family, **config) is a new enabled model with random weights, the same on each call."""
    from tests.support.models import load

    return lambda family="llama", **config: optimum_gen_hpu.enable(
        load(stock.tiny(family, **config)).to(device)
    )


@pytest.fixture
def wrapped(stock, device, runtime):
    """wrapped(family) is a tiny model as optimum-habana's scripts prepare it, and not yet enabled."""
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph

    from tests.support.models import load

    def build(family):
        model = load(stock.tiny(family)).to(device)
        return wrap_in_hpu_graph(model) if runtime.mode == "lazy" else model

    return build


@pytest.fixture(scope="session")
def _real_models(device):
    from tests.support.models import load

    return functools.cache(lambda name: load(name).to(device))


@pytest.fixture
def real(_real_models):
    """real(name) is a pretrained model with no graphs or caches yet."""
    used = []

    def get(name):
        used.append(_real_models(name))
        return optimum_gen_hpu.enable(used[-1])

    yield get
    for model in used:
        optimum_gen_hpu.disable(model)
