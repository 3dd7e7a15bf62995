"""A checkpoint's tensors by name. Each is mapped when it is asked for, so only what is used gets read."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import utils


class TensorFiles:
    def __init__(self, name: str, hub_options: Mapping[str, object]) -> None:
        self._paths: dict[str, str] = {}
        self.layouts: dict[str, Tensor] = {}  # on the meta device
        for path in _find_files(name, hub_options):
            try:
                layouts = {key: tensor.to("meta") for key, tensor in _map_file(path).items()}
            except SafetensorError as error:
                raise OSError(f"{Path(path).name} is damaged or incomplete ({error})") from error
            self.layouts |= layouts
            self._paths |= dict.fromkeys(layouts, path)

    def read(self, key: str) -> Tensor:
        """Its pages leave the process when the tensor and its views are gone."""
        if key not in self._paths:
            raise ValueError(f"the checkpoint lacks `{key}`")
        return _map_file(self._paths[key], key)[key]


def _map_file(path: str, only: str | None = None) -> dict[str, Tensor]:
    if not path.endswith(".safetensors"):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in ([only] if only else file.keys())}


def _find_files(name: str, hub_options: Mapping[str, object]) -> list[str]:
    def find(file: str) -> str | None:
        return utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)

    for single, index in (
        (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME),
        (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME),
    ):
        if path := find(single):
            return [path]
        if path := find(index):
            try:
                shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise OSError(f"{index} is not JSON with a `weight_map` ({error})") from error
            return utils.hub.cached_files(name, shards, **hub_options)
    raise OSError(
        f"it has no file named {utils.SAFE_WEIGHTS_NAME} or {utils.WEIGHTS_NAME}, and no index of them"
    )
