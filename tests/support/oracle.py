"""Unpatched transformers, in a process that has imported neither optimum-habana nor this package."""

import concurrent.futures
import functools
import hashlib
import io
import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import cloudpickle
import huggingface_hub
import torch

from . import models
from .answers import Answers


class Stock:
    """The process starts with the first question that has no stored answer."""

    def __init__(self):
        self._answers = Answers()
        self._pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def run(self, function, *args, **kwargs):
        """`function` must be a lambda, a nested function, or come from tests.support. It always runs."""
        return pickle.loads(self._ask(function, *args, **kwargs))

    def tiny(self, family, **changes):
        """The folder of a tiny random model. It outlasts the run, so write nothing into it."""
        return self._answers.files(
            family, changes, lambda path: self.run(models.save_tiny, path, family, changes)
        )

    def generate(self, model, **kwargs):
        """What `generate` returns. `model` is a name, a folder, or a model loaded from one."""
        return self._about(model, _generate, kwargs)

    def solo(self, model, prompts, **kwargs):
        """The new tokens of each prompt, a list of ids, run alone."""
        return self._about(model, _solo, prompts, kwargs)

    def logprobs(self, model, prompt):
        """[tokens, vocabulary]: of the token that follows each of the prompt's."""
        return self._about(model, _logprobs, prompt)

    def losses(self, model, prompt):
        """[tokens - 1]: the negative log-probability of each token after the first."""
        return self._about(model, _losses, prompt)

    def _about(self, model, function, *args):
        name = str(getattr(model, "name_or_path", model))
        question = (function.__name__, _version_of(name), args)
        return self._answers.value(question, lambda: self._ask(function, name, *args))

    def _ask(self, function, *args, **kwargs):
        return self._pool.submit(_serve, cloudpickle.dumps((function, args, kwargs))).result()


def _version_of(model):
    """A folder goes by its contents, and a Hub model by the commit that its name stands for here."""
    if not os.path.isdir(model):
        return _hub_version(model)
    files = sorted(path for path in Path(model).iterdir() if path.is_file())
    return [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]


@functools.cache
def _hub_version(name):
    return name, Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name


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


def load(path):
    """A folder that was rewritten is loaded again."""
    return _load_version(path, repr(_version_of(path)))


@functools.lru_cache(8)
def _load_version(path, version):
    return models.load(path)


def _generate(path, kwargs):
    output = load(path).generate(**kwargs)
    if isinstance(output, torch.Tensor):
        return output
    return {name: value for name, value in output.items() if name not in ("cache", "past_key_values")}


def _logprobs(path, prompt):
    with torch.no_grad():
        return load(path)(torch.tensor([prompt])).logits[0].log_softmax(1)


def _losses(path, prompt):
    return -_logprobs(path, prompt)[:-1].gather(1, torch.tensor(prompt[1:])[:, None]).flatten()


def _solo(path, prompts, kwargs):
    def new_tokens(prompt):
        ids = torch.tensor([prompt])
        output = _generate(path, {"input_ids": ids, "attention_mask": torch.ones_like(ids), **kwargs})
        return output[0, 1 if load(path).config.is_encoder_decoder else len(prompt) :].tolist()

    return [new_tokens(prompt) for prompt in prompts]
