"""What is to be estimated, and the run that counts its work."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from unittest import mock

import torch
from transformers import PretrainedConfig

from optimum_gen_hpu import runtime as runtimes
from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.checkpoint.load import quantization_settings
from optimum_gen_hpu.checkpoint.schemes import scheme_of
from optimum_gen_hpu.emulator.machine import chip
from optimum_gen_hpu.emulator.weightless.card import weightless_card
from optimum_gen_hpu.engine.sizes import EngineSizes
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE
from optimum_gen_hpu.models.backends.select import check_model
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.tracing import noting_regions

from .cards import CARDS
from .engine_loop import build_engine, count_warmup, serve
from .generate_loop import run_generate
from .habana_loop import habana_model, run_habana
from .loads import ENGINE, GENERATE, HABANA, Load
from .model import first_of, not_modelled, placed_model
from .run import Memory, Run


@dataclass(frozen=True)
class Setup:
    config: PretrainedConfig
    card: str = "gaudi2"
    cards: int = 1
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    loop: str = ENGINE
    block_size: int = DEFAULT_BLOCK_SIZE
    chunk_size: int = DEFAULT_CHUNK_SIZE
    trust_remote_code: bool = False
    habana_flags: Mapping[str, int] | None = None
    kv_cache_bytes: int | None = None
    kv_offload_bytes: int = 0

    @property
    def has_mxfp4(self) -> bool:
        settings = quantization_settings(self.config)
        return settings is not None and scheme_of(settings).has_mxfp4


def count_work(setup: Setup, load: Load, with_warmup: bool = False, only_sizes: bool = False) -> Run:
    """The runtime must be the emulator, in the mode that is to be modelled.

    With `only_sizes`, an engine finds out whether the load fits, and does not run it.
    """
    if setup.config.is_encoder_decoder:
        raise ValueError("Only decoders can be estimated, and this is an encoder-decoder model.")
    memory = Memory(CARDS[setup.card].memory)
    to_fp8 = setup.quantization == "fp8"
    with (
        mock.patch.dict(os.environ, {chip.VARIABLE: setup.card}),  # some forms depend on the kind of card
        first_of(setup.cards),
        _on_meta() as runtime,
        weightless_card(memory.total) as card,
        noting_regions(card.end_recipe),
    ):
        if setup.loop == HABANA:
            model = habana_model(setup.config, setup.cards, to_fp8, setup.trust_remote_code)
        else:
            model = placed_model(setup.config, runtime, setup.cards, to_fp8, setup.trust_remote_code)
            try:
                check_model(model)
            except Refusal as refusal:
                raise not_modelled(str(refusal)) from None
        card.start(weights=[*model.parameters(), *model.buffers()])
        memory.weights = card.allocated
        run = Run(card, load, memory, runtime.mode)
        if memory.weights > memory.total:
            run.shortage = f"the weights take {memory.weights / 1e9:.1f} GB"
        elif setup.loop == HABANA:
            run_habana(model, setup.habana_flags, run)
        elif setup.loop == GENERATE:
            run_generate(model, runtime, setup.kv_cache_dtype, run)
        else:
            wanted = EngineSizes.wanted(load.batch_size, load.context, setup.block_size, setup.chunk_size)
            wanted = replace(wanted, host_bytes=setup.kv_offload_bytes)
            core = build_engine(
                model, runtime, wanted, setup.kv_cache_bytes, setup.kv_cache_dtype, run, only_sizes
            )
            if core and not only_sizes:
                serve(core, runtime, wanted.max_length, run)
            run.warmup = count_warmup(core) if core and with_warmup else None
    return run


@contextlib.contextmanager
def _on_meta() -> Iterator[Runtime]:
    runtime = runtimes.init("cpu")
    runtime.device = torch.device("meta")
    try:
        yield runtime
    finally:
        runtime.device = None
