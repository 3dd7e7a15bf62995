"""The host's copies of pages and of recurrent states, which travel while the device goes on working."""

from collections.abc import Sequence

from torch import Tensor

from optimum_gen_hpu.runtime.device import Readback

# The device holds what it has gathered until the host has it. Past so many bytes, the host waits.
BYTES_IN_FLIGHT = 2**29


class HostCopies:
    def __init__(self) -> None:
        self._arrived: dict[int, list[Tensor]] = {}  # by key
        self._coming: dict[int, Readback] = {}  # oldest first
        self._bytes_coming = 0

    def add(self, key: int, readback: Readback) -> None:
        self._coming[key] = readback
        self._bytes_coming += readback.bytes
        while self._coming:
            oldest = next(iter(self._coming))
            if self._bytes_coming <= BYTES_IN_FLIGHT and not self._coming[oldest].has_arrived():
                break
            self.get(oldest)

    def get(self, key: int) -> list[Tensor]:
        if key in self._coming:
            # They arrive in pinned memory, whose allocator hands out more than is asked for, and keeps it.
            self._arrived[key] = [tensor.clone() for tensor in self._coming[key].wait_for_tensors()]
            self._bytes_coming -= self._coming.pop(key).bytes
        return self._arrived[key]

    def discard(self, keys: Sequence[int] | None) -> None:
        """None stands for all."""
        for key in [*self._arrived, *self._coming] if keys is None else keys:
            self.get(key)  # a copy in flight must have ended before its memory is freed
            del self._arrived[key]

    @property
    def bytes(self) -> int:
        return self._bytes_coming + sum(tensor.nbytes for copy in self._arrived.values() for tensor in copy)
