"""Opens the causal masks that some attention code keeps as buffers, since our own mask says what is visible.

That code cuts its mask as if the queries were the last columns. Ours are not, in a padded chunk that ends
near the model's last position, and the cut would hide keys that they must see.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor, nn

from .overrides import Overrides


class CausalBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._names = {
            module: names
            for module in model.modules()
            if (names := [name for name, buffer in module._buffers.items() if _is_causal(buffer)])
        }

    def apply(self, overrides: Overrides) -> None:
        for module, names in self._names.items():
            own = module._buffers
            opened = own | {name: _first_value(module.get_buffer(name)) for name in names}
            look_up = overrides.in_this_thread(opened.__getitem__, own.__getitem__)
            overrides.attribute(module, "_buffers", _Buffers(own, look_up))


class _Buffers(dict[str, Tensor | None]):
    def __init__(self, own: dict[str, Tensor | None], look_up: Callable[[str], Tensor | None]) -> None:
        super().__init__(own)
        self._look_up = look_up

    def __getitem__(self, name: str) -> Tensor | None:
        return self._look_up(name)


def _first_value(mask: Tensor) -> Tensor:
    return mask[..., :1, :1].expand_as(mask)


def _is_causal(buffer: Tensor | None) -> bool:
    """One value on and below the diagonal, and another above it."""
    if buffer is None or buffer.dim() < 2 or buffer.is_meta:
        return False
    size = buffer.shape[-1]
    if size < 2 or buffer.shape[-2] != size or buffer.numel() != size * size:
        return False
    on_host = buffer.cpu().view(size, size)
    values = (on_host.float() if on_host.is_floating_point() else on_host).numpy()
    visible, hidden = values[0, 0], values[0, -1]
    return bool(visible != hidden and (values == np.where(np.tri(size, dtype=bool), visible, hidden)).all())
