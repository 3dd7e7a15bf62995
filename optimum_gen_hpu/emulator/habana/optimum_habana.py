"""What optimum-habana needs in order to import and generate without a Gaudi.

Each fix touches one of its modules as that module is imported. Nothing outside it is affected.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

Fix = Callable[[ModuleType], None]


def _skip_version_probes(module: ModuleType) -> None:
    """It greps `pip list` and crashes on no match, then runs `hl-smi` and warns about the driver."""
    validated = module.CURRENTLY_VALIDATED_SYNAPSE_VERSION
    vars(module).update(get_habana_frameworks_version=lambda: validated, get_driver_version=lambda: validated)


def _skip_build_probe(module: ModuleType) -> None:
    validated = sys.modules["optimum.habana.utils.misc"].CURRENTLY_VALIDATED_SYNAPSE_VERSION
    vars(module)["get_build"] = lambda: str(validated)


class _TorchWithoutHpu:
    """`torch`, for modules that spell out the device "hpu"."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def arange(self, *args: Any, device: torch.device | str | None = None, **kwargs: Any) -> Tensor:
        return torch.arange(*args, device=torch.device("cpu") if device == "hpu" else device, **kwargs)

    def autocast(self, device_type: str, *args: Any, **kwargs: Any) -> torch.autocast:
        return torch.autocast("cpu" if device_type == "hpu" else device_type, *args, **kwargs)


def _redirect_device(module: ModuleType) -> None:
    vars(module)["torch"] = _TorchWithoutHpu()


def _use_fused_rope(module: ModuleType) -> None:
    """The branch that Mistral and Mixtral take on other devices ignores the positions and crashes."""
    original = module.apply_customized_rope
    fused = module.apply_customized_rope_module

    def apply_rope(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor, training: bool = True
    ) -> tuple[Tensor, Tensor]:
        rotate = original if q.device.type == "hpu" else fused
        return rotate(q, k, cos, sin, position_ids, training)

    vars(module)["apply_customized_rope"] = apply_rope


class _TransformsOnDemand:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("torchvision.transforms"), name)


def _defer_torchvision(module: ModuleType) -> None:
    """One tokenizer imports torchvision, an undeclared dependency, and uses it only for images.

    A private `__import__` keeps the stand-in out of `sys.modules`, where other packages would find it.
    """

    def import_(name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "torchvision":
            return SimpleNamespace(transforms=_TransformsOnDemand())
        return builtins.__import__(name, *args, **kwargs)

    vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}


_BEFORE: dict[str, Fix] = {
    "optimum.habana.transformers.models.glm4v.tokenization_chatglm": _defer_torchvision
}
_AFTER: dict[str, Fix] = {
    "optimum.habana.utils.misc": _skip_version_probes,
    "optimum.habana.utils.environment": _skip_build_probe,
    "optimum.habana.transformers.generation.utils": _redirect_device,
    "optimum.habana.transformers.models.modeling_all_models": _redirect_device,
    "optimum.habana.transformers.models.gpt2.modeling_gpt2": _redirect_device,
    "optimum.habana.transformers.models.mistral.modeling_mistral": _use_fused_rope,
    "optimum.habana.transformers.models.mixtral.modeling_mixtral": _use_fused_rope,
}


class _FixingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name in _BEFORE:
            _BEFORE[self.name](module)
        super().exec_module(module)
        if self.name in _AFTER:
            _AFTER[self.name](module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _BEFORE and name not in _AFTER:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _FixingLoader(name, spec.origin)
        return spec


def fix_on_import() -> None:
    sys.meta_path.insert(0, _Finder())
