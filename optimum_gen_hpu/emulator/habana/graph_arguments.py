"""How a graph wrapper sees the arguments of a call."""

from collections import deque
from types import ModuleType
from typing import Any

import torch

from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.storage_tags import is_view, on_host
from optimum_gen_hpu.emulator.machine.thread_state import thread

_PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device)
_WHAT = "a graph argument"


class GraphArguments:
    """The bridge's cache key for a call, with the detail that the key leaves out."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._details: list[tuple[str, Any]] = []
        self._objects: list[Any] = []
        self.key = hash((self._key((args, kwargs)), torch.is_autocast_enabled("cpu")))

    def _key(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self._key(list(value.items()))
        if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
            return tuple(map(self._key, value))
        if isinstance(value, torch.Tensor):
            return self._tensor_key(value)
        if not isinstance(value, _PLAIN):
            _refuse_if_holding_tensors(value)
            self._objects.append(value)
        self._details.append((type(value).__name__, value))
        return hash(value)

    def _tensor_key(self, tensor: torch.Tensor) -> Any:
        if thread.strict and on_host(tensor):
            raise refusal(_WHAT, "a host tensor would be frozen at its first value. Upload it first")
        self._details.append(("tensor of", tensor.dtype))
        geometry = (tensor.stride(), tensor.storage_offset()) if is_view(tensor) else None
        return tensor.shape, geometry

    def check_same_as(self, captured: "GraphArguments") -> None:
        for then, now in zip(captured._details, self._details, strict=True):
            if then != now:
                raise refusal(
                    _WHAT,
                    f"{now[0]} {now[1]!r} has the same cache key as {then[0]} {then[1]!r}, so the bridge "
                    "would replay the graph that was captured for the latter",
                )

    def check_objects(self) -> None:
        """Run after the body too: a cache object is still empty when it is first passed in."""
        for value in self._objects:
            _refuse_if_holding_tensors(value)


def _refuse_if_holding_tensors(value: Any) -> None:
    if reachable_tensors(value):
        raise refusal(
            _WHAT,
            f"the bridge neither copies nor rebinds the tensors inside a {type(value).__name__}. Pass "
            "them in tuples, lists or dicts, or close over them",
        )


def reachable_tensors(root: Any) -> list[torch.Tensor]:
    """The tensors in `root`, through containers and attributes."""
    found: list[torch.Tensor] = []
    # Holds each object, so that its id is not reused.
    seen: dict[int, object] = {}
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif id(value) not in seen and not isinstance(value, (*_PLAIN, type, ModuleType)):
            seen[id(value)] = value
            queue.extend(_members(value))
    return found


def _members(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    items = value.values() if isinstance(value, dict) else ()
    return [*items, *getattr(value, "__dict__", {}).values(), *slots]
