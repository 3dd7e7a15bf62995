import pytest
import transformers

from optimum_gen_hpu.tools.estimate.loads import Lengths, Load
from optimum_gen_hpu.tools.estimate.report import price
from optimum_gen_hpu.tools.estimate.setup import Setup, count_work


@pytest.fixture(autouse=True)
def lazy_emulator(runtime):
    if not runtime.emulated or runtime.mode != "lazy":
        pytest.skip("estimates run on the emulator, in lazy mode")


@pytest.fixture
def small():
    """small(family, **config) is a config whose passes are counted in an instant."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 5, "vocab_size": 1024}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2**17}
    return lambda family="llama", **config: transformers.AutoConfig.for_model(
        family, **sizes | heads | config
    )


@pytest.fixture
def estimate():
    """estimate(config, rows or a load, **setup) is the estimate, and the run that it prices."""

    def run(config, load=1, lengths=(40, 6), with_warmup=False, **settings):
        if isinstance(load, int):
            load = Load([Lengths(*lengths)] * load, load, sum(lengths))
        setup = Setup(config, **settings)
        counted = count_work(setup, load, with_warmup)
        return price(setup, counted), counted

    return run
