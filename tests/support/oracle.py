"""Unpatched transformers, in a process that has imported neither optimum-habana nor this package."""

import concurrent.futures
import functools
import io
import multiprocessing
import os
import pickle
import sys

import cloudpickle
import torch

from . import models


class Stock:
    def __init__(self, folder):
        self._folder, self._tiny = folder, {}
        self._pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def run(self, function, *args, **kwargs):
        """`function` must be a lambda, a nested function, or come from tests.support."""
        return pickle.loads(self._pool.submit(_serve, cloudpickle.dumps((function, args, kwargs))).result())

    def tiny(self, family, **changes):
        """The folder of a tiny random model."""
        key = repr((family, changes))
        if key not in self._tiny:
            path = os.path.join(self._folder, f"{family}-{len(self._tiny)}")
            self.run(models.save_tiny, path, family, changes)
            self._tiny[key] = path
        return self._tiny[key]

    def generate(self, model, **kwargs):
        """What `generate` returns. `model` is a name, a folder, or a model loaded from one."""
        return self.run(_generate, getattr(model, "name_or_path", model), kwargs)

    def solo(self, model, prompts, **kwargs):
        """The new tokens of each prompt, a list of ids, run alone."""
        return self.run(_solo, getattr(model, "name_or_path", model), prompts, kwargs)


def _serve(request):
    function, args, kwargs = pickle.loads(request)
    result = function(*args, **kwargs)
    assert not {"optimum.habana", "optimum_gen_hpu"} & sys.modules.keys()
    buffer = io.BytesIO()
    _HostPickler(buffer).dump(result)
    return buffer.getvalue()


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value):
        """The emulator's strict mode takes a plainly unpickled tensor to be on the device."""
        return (_on_host, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _on_host(array):
    return torch.from_numpy(array)


load = functools.lru_cache(8)(models.load)


def _generate(path, kwargs):
    output = load(path).generate(**kwargs)
    if isinstance(output, torch.Tensor):
        return output
    return {name: value for name, value in output.items() if name not in ("cache", "past_key_values")}


def _solo(path, prompts, kwargs):
    def new_tokens(prompt):
        ids = torch.tensor([prompt])
        output = _generate(path, {"input_ids": ids, "attention_mask": torch.ones_like(ids), **kwargs})
        return output[0, 1 if load(path).config.is_encoder_decoder else len(prompt) :].tolist()

    return [new_tokens(prompt) for prompt in prompts]
