"""Finds a LoRA's modules in a model of another class than it was trained on.

One checkpoint's layers are `model.layers` in its text class, and `model.language_model.layers` or
`language_model.model.layers` in its multimodal one, depending on the version of transformers.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection

from transformers import PreTrainedModel

_WRAPPERS = {"model", "language_model", "text_model", "thinker"}
_TOWER = re.compile(r"vis(ion|ual)|image|audio|projector|connector")


def paths_in(model: PreTrainedModel, paths: Collection[str]) -> dict[str, str]:
    """The model's own path for each. One that it has no single module for stays as it is.

    Those in a tower that the model lacks altogether are left out, since no text passes through them.
    """
    wrappers = _WRAPPERS | {model.base_model_prefix}

    def inner(path: str) -> str:
        names = itertools.dropwhile(wrappers.__contains__, path.split("."))
        # Version 5 has removed this level from CLIP and SigLIP.
        return ".".join(name for depth, name in enumerate(names) if not depth or name != "vision_model")

    modules = dict(model.named_modules(remove_duplicate=False))
    by_inner = defaultdict(list)
    for path in modules:
        by_inner[inner(path)].append(path)
    found: dict[str, str] = {}
    for path in paths:
        matches = [path] if path in modules else by_inner[inner(path)]
        part = inner(path).partition(".")[0]
        if by_inner[part] or not _TOWER.search(part):
            found[path] = matches[0] if len(matches) == 1 else path
    if not found:
        raise ValueError(f"it changes only `{min(paths)}` and its like, which this model does not have")
    if len(set(found.values())) < len(found):
        raise ValueError("it has weights for one module under two names")
    return found
