"""Runs a load through our `generate()`, one batch after another."""

import weakref

import torch
from transformers import PreTrainedModel

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.generation.enable import enable
from optimum_gen_hpu.runtime.device import Runtime

from .model import not_modelled
from .run import Run
from .runner import WeightlessRunner


def run_generate(model: PreTrainedModel, runtime: Runtime, kv_cache_dtype: str, run: Run) -> None:
    wrapped: weakref.WeakKeyDictionary[ModelRunner, WeightlessRunner] = weakref.WeakKeyDictionary()

    def wrap_runner(runner: ModelRunner) -> WeightlessRunner:
        run.backend = runner.backend
        run.memory.kv_cache = max(run.memory.kv_cache, runner.bytes)
        # A cache that the session drops must free its memory on the card.
        return wrapped.setdefault(runner, WeightlessRunner(weakref.proxy(runner), run))

    session = enable(model)._session
    session.wrap_runner = wrap_runner
    try:
        session.notice_changes(model, runtime).backend()
    except Refusal as refusal:
        raise not_modelled(str(refusal)) from None
    load = run.load
    vocab_size = model.config.get_text_config().vocab_size
    for batch in load.batches:
        prompts = [torch.tensor(load.prompt(request, vocab_size)) for request in batch]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, True, padding_value=-1, padding_side="left")
        run.request_in = batch.__getitem__
        run.sent.update(dict.fromkeys(batch, run.timeline.now))
        try:
            model.generate(
                input_ids=ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=max(load.lengths[request].output for request in batch),
                pad_token_id=0,
                kv_cache_dtype=kv_cache_dtype,
                **load.generate_options,
            )
        except MemoryError:
            run.shortage = "the weights leave too little for a batch's KV cache"
            return
        if reason := model.generation_stats.delegated:
            raise not_modelled(reason)
    run.note_peak()
