"""Rotary embeddings from tables, which the model's own code fills on the host.

A card's `sin` and `cos` are reported to go wrong from about 150,000 on, and so at long positions.
Shapes: A axes of positions (images have several), B rows, Q tokens, D a table's columns.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from optimum_gen_hpu.models.code import forward_code, is_library_code, positional_names
from optimum_gen_hpu.runtime.kernels import without_autocast
from optimum_gen_hpu.runtime.tracing import Args, Kwargs

from .forms import Complex
from .overrides import Overrides

# A video can take more rotary positions than it has tokens. Tables with several axes allow for so many more.
LARGEST_SHIFT = 2**17
_PROBED = (1, 7, 1000)  # positions
_FAR = 2**24
# 2 pi in parts, of which the first two have so few bits that their products with a count of turns are exact.
_TURN = (6.25, 17 / 512, math.tau - 6.25 - 17 / 512)
_WAVES = {torch.sin, torch.cos, Tensor.sin, Tensor.cos}

Call = tuple[nn.Module, tuple[tuple[str, Hashable], ...]]  # with its further arguments, such as a layer type


class _Table(NamedTuple):
    parts: Sequence[Tensor]  # the cosines and the sines, each [positions, D]
    axes: Tensor | None  # [A, 1, 1, D]: 1 for the axis that a column follows, if the module joins them
    is_complex: bool

    def look_up(self, positions: Tensor) -> tuple[Tensor, ...] | Complex:
        found = [part.index_select(0, positions.flatten()).view(*positions.shape, -1) for part in self.parts]
        if self.axes is not None and positions.dim() == 3:
            found = [
                part[0] if len(part) == 1 else (part * self.axes).sum(0).to(part.dtype) for part in found
            ]
        return Complex(*found) if self.is_complex else tuple(found)


RotaryTables = Mapping[Call, _Table]


class _OnHost:
    """One call of a rotary module, with a copy of its frequencies. Raises if no table could stand for it."""

    def __init__(self, module: nn.Module, options: dict[str, Any], dtype: torch.dtype, axes: int) -> None:
        self._module = module
        self._options = options
        self._dtype = dtype
        self._buffers = {name: (_values(buffer), buffer.dtype) for name, buffer in module.named_buffers()}
        self.axes = axes
        near, self._is_complex = self._run(np.array(_PROBED))
        with_far, _ = self._run(np.array([*_PROBED, _FAR]))
        first, _ = self._run(np.array(_PROBED[:1]))
        for part, far in zip((*near, *first), with_far * 2, strict=True):
            if not torch.allclose(part, far[..., : part.shape[-2], :], 0, 1e-2):
                raise ValueError("its frequencies follow the longest position")
        self._columns = self._find_columns() if axes and near[0].dim() == 3 else None
        # Some models have a module in each layer, and those share a table.
        self.key = axes, near[0].dtype, *(part.float().numpy().tobytes() for part in near)

    def is_stale(self) -> bool:
        """Whether the module's buffers have changed. They are read, as a write to `.data` leaves no trace."""
        now = {name: _values(buffer).tobytes() for name, buffer in self._module.named_buffers()}
        return now != {name: values.tobytes() for name, (values, _) in self._buffers.items()}

    def table(self, length: int, device: torch.device) -> _Table:
        parts, _ = self._run(np.arange(length))
        lines = [part.flatten(0, -3)[0].contiguous().to(device) for part in parts]
        axes = (
            None if self._columns is None else torch.from_numpy(self._columns).to(lines[0].dtype).to(device)
        )
        return _Table(lines, axes, self._is_complex)

    def _find_columns(self) -> np.ndarray:
        """A column follows the axis at whose positions alone it has the values that it has at all of them."""
        positions = np.array(_PROBED) + 3 * np.arange(self.axes)[:, None]
        mixed, *alone = (torch.cat(self._run(each)[0], 1).float().numpy() for each in (positions, *positions))
        errors = np.abs(np.stack(alone) - mixed).max((1, 2))  # [A, D]
        if errors.min(0).max() > 1e-2:
            raise ValueError("a column follows several axes")
        return (errors.argmin(0) == np.arange(self.axes)[:, None])[:, None, None]

    def _run(self, positions: np.ndarray) -> tuple[tuple[Tensor, Tensor], bool]:
        """`positions` is [Q], or [A, Q]. Also returns whether the two results were one complex tensor."""
        twin = copy.copy(self._module)
        twin._buffers = {
            name: torch.from_numpy(kept).to(dtype) for name, (kept, dtype) in self._buffers.items()
        }
        count = positions.shape[-1]
        shape = (self.axes, 1, count) if self.axes else (1, count)
        ids = torch.from_numpy(
            np.broadcast_to(positions.reshape(-1, 1, count) if self.axes else positions, shape).copy()
        )
        states = torch.zeros(1, 1, 1, dtype=self._dtype, device="cpu")
        with without_autocast():
            output = type(twin).forward(twin, states, position_ids=ids, **self._options)
        is_complex = isinstance(output, Tensor)
        cos, sin = (output.real, output.imag) if is_complex else output
        if cos.shape != sin.shape or cos.shape[-3:-1] != (1, count) or cos.dim() > len(shape) + 1:
            raise ValueError("it has no line for each position")
        return (cos, sin), is_complex


class Rotaries:
    """A model's rotary modules.

    Call `watch` before a pass and `learn` after it. `tables` then has a table for each call that it made.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._modules = {
            module: _fixed(module, model.device) for module in model.modules() if _is_rotary(module)
        }
        self._seen: dict[Call, tuple[torch.dtype, int]] = {}
        self._on_host: dict[Call, _OnHost] = {}

    def watch(self, overrides: Overrides) -> None:
        def note(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if parsed := _parse(module, args, kwargs):
                call, states, positions = parsed
                axes = len(positions) if positions.dim() == 3 else 0
                sections = getattr(module, "mrope_section", None)  # one for each axis
                if isinstance(sections, Mapping):
                    sections = sections.get(dict(call[1]).get("layer_type"))
                self._seen[call] = states.dtype, len(sections) if sections else axes
            return forward(*args, **kwargs)

        self.apply(overrides, {})
        for module in self._modules:
            overrides.around(module, "forward", functools.partial(note, module))

    def learn(self) -> None:
        """Find out which of the watched calls a table can stand for."""
        for (module, options), (dtype, axes) in self._seen.items():
            if not all(map(is_library_code, forward_code(module))):
                continue  # a user's code may read values that change
            try:
                self._on_host[module, options] = _OnHost(self._modules[module], dict(options), dtype, axes)
            except (RuntimeError, TypeError, ValueError, IndexError):  # it then computes on the device
                continue

    def tables(self, length: int, device: torch.device, takes_media: bool = False) -> RotaryTables:
        """Tables for the positions below `length`."""
        distinct = {source.key: source for source in self._on_host.values()}
        made = {
            key: source.table(length + LARGEST_SHIFT * (takes_media and source.axes > 0), device)
            for key, source in distinct.items()
        }
        return {call: made[source.key] for call, source in self._on_host.items()}

    def are_stale(self) -> bool:
        return any(source.is_stale() for source in self._on_host.values())

    def apply(self, overrides: Overrides, tables: RotaryTables, clamps: bool = False) -> None:
        """A call that has no table computes on the device, from angles that are made small first.

        `clamps` is for a model that works out positions of its own, which in padding may lie past the tables.
        """

        def rotate(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            parsed = _parse(module, args, kwargs) if tables else None
            with without_autocast():
                if parsed and parsed[0] in tables:
                    table, positions = tables[parsed[0]], parsed[2]
                    return table.look_up(
                        positions.clamp(max=len(table.parts[0]) - 1) if clamps else positions
                    )
                with _SmallAngles():
                    return forward(*args, **kwargs)

        for module, fixed in self._modules.items():
            overrides.function(module, "forward", functools.partial(rotate, module, fixed.forward))


class _SmallAngles(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if (func in _WAVES or func is torch.polar) and args[-1].dtype == torch.float32:
            angles = args[-1]
            turns = (angles * (1 / math.tau)).round()
            for part in _TURN:
                angles = angles - turns * part
            args = *args[:-1], angles
        return func(*args, **(kwargs or {}))


def forget_earlier_passes(model: nn.Module, overrides: Overrides) -> None:
    """Dynamic rope keeps the frequencies of any call's longest pass. This makes each pass start anew."""

    def rotate(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = vars(module)
        before = dict(state)
        # Some write to a buffer in place, and others register a new one.
        state["_buffers"] = module._buffers | {
            name: buffer.clone()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if "inv_freq" in name
        }
        for name in [name for name in state if name.endswith("max_seq_len_cached")]:
            prefix = name.removesuffix("max_seq_len_cached")
            original = getattr(module, f"{prefix}original_inv_freq", None)
            if original is not None and state[name] > module.original_max_seq_len:
                state[name] = module.original_max_seq_len
                module._buffers[f"{prefix}inv_freq"] = original.to(model.device)
        try:
            return forward(*args, **kwargs)
        finally:
            for name in state.keys() - before.keys():
                del state[name]
            state.update(before)

    for module in filter(_is_rotary, model.modules()):
        overrides.around(module, "forward", functools.partial(rotate, module))


def _is_rotary(module: nn.Module) -> bool:
    return "Rotary" in type(module).__name__ or any("inv_freq" in name for name in module._buffers)


def _fixed(module: nn.Module, device: torch.device) -> nn.Module:
    """Dynamic and long rope read positions on the host. A twin keeps the frequencies below `static_limit`."""
    switches = getattr(module, "rope_type", None) in ("dynamic", "longrope")
    if not switches or "position_ids" not in inspect.signature(module.forward).parameters:
        return module
    twin: Any = copy.copy(module)
    twin._buffers = {**module._buffers, "inv_freq": twin.original_inv_freq.to(device)}
    twin.rope_type = "default"
    return twin


def _parse(
    module: nn.Module, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Call, Tensor, Tensor] | None:
    """The call, its hidden states and its positions. None if it takes other tensors, or no positions."""
    arguments = dict(zip(positional_names(module), args, strict=False)) | kwargs
    positions = arguments.pop("position_ids", None)
    states = arguments.pop(next(iter(arguments), ""), None)
    if not isinstance(positions, Tensor) or not isinstance(states, Tensor) or positions.is_floating_point():
        return None
    if not all(isinstance(value, str | None) for value in arguments.values()):
        return None
    return (module, tuple(arguments.items())), states, positions


def _values(buffer: Tensor) -> np.ndarray:
    """The buffer's values on the host. A meta buffer gets made-up ones, which differ from each other."""
    if buffer.is_meta:
        return np.linspace(1, 0.01, buffer.numel(), dtype=np.float32).reshape(buffer.shape)
    return buffer.cpu().float().numpy().copy()
