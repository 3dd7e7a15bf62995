"""Gives torch the habits that importing the bridge in lazy mode does."""

from torch import nn
from torch.nn.modules import module as every_module

from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.observing import hidden_ops

from . import module_names, weight_sharing


def adopt() -> None:
    """Each habit asks for the mode when its turn comes, since a script may not have chosen one yet."""
    every_module.register_module_module_registration_hook(_on_child)
    every_module.register_module_parameter_registration_hook(_on_parameter)
    hidden_ops.hide_from_other_modes()
    if device.has_mode and device.lazy:
        weight_sharing.start_weight_sharing()


def _on_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and device.expects_lazy:
        module_names.name_child(child, name)


def _on_parameter(owner: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if device.expects_lazy:
        weight_sharing.start_weight_sharing()
