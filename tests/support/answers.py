"""The oracle's answers on disk, so that test runs with the same libraries ask each question once."""

import functools
import hashlib
import importlib.metadata
import json
import os
import pickle
import platform
import shutil
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2] / ".oracle_cache"
_LIBRARIES = ("torch", "transformers", "tokenizers")
_OUR_SOURCES = ("answers.py", "models.py", "oracle.py", "shrinking.py")


class NotPlain(TypeError):
    """A value that may hold code or state, which a key could not capture."""


@functools.cache
def environment():
    """All that an answer depends on besides its question. Rounding differs between CPUs."""
    return (
        [importlib.metadata.version(name) for name in _LIBRARIES],
        platform.python_version(),
        torch.backends.cpu.get_cpu_capability(),
        [Path(__file__).with_name(name).read_text("utf-8") for name in _OUR_SOURCES],
    )


def key(question):
    return hashlib.sha256(json.dumps(_described(question)).encode()).hexdigest()[:32]


def _described(value):
    """JSON alone would confuse a tuple with a list, and the key 1 with "1"."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, *map(_described, value)]
    if type(value) is dict:
        return ["dict", *map(_described, value.items())]
    if type(value) is torch.Tensor:
        return [str(value.dtype), list(value.shape), value.tolist()]
    raise NotPlain(type(value).__name__)


class Answers:
    """Entries appear by renaming, since several test runs share them."""

    def __init__(self, root=ROOT):
        self.folder = Path(root) / key(environment())
        self.folder.mkdir(parents=True, exist_ok=True)

    def value(self, question, ask):
        """`ask()` returns a pickle. It is asked every time if the question is not plain data."""
        try:
            path = self.folder / f"{key(question)}.pickle"
        except NotPlain:
            return pickle.loads(ask())
        if not path.exists():
            answer = ask()
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(answer)
            os.replace(file.name, path)
        return pickle.loads(path.read_bytes())

    def files(self, name, question, write):
        """The folder that `write(path)` has filled."""
        path = self.folder / f"{name}-{key(question)}"
        if not path.exists():
            draft = tempfile.mkdtemp(dir=self.folder)
            try:
                write(draft)
                os.rename(draft, path)
            except OSError:
                if not path.exists():  # or else another run was first
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return str(path)
