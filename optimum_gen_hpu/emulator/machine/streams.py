"""Streams and events. They decide when the host may read a non-blocking copy."""

import itertools
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from .emulated_device import device
from .storage_tags import Download, download_into

_in_flight: "weakref.WeakSet[Download]" = weakref.WeakSet()
# The default stream is made first, and gets 0.
_stream_ids = itertools.count()


def _land(downloads: Iterable[Download]) -> None:
    for download in list(downloads):
        download.landed = True


class Stream:
    device = torch.device("hpu", 0)
    # The bridge gives the device here too, and not a number.
    device_index = device

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.stream_id = next(_stream_ids)
        # The copies that are complete once this stream has drained.
        self._downloads: list[Download] = []

    def __repr__(self) -> str:
        return f"<emulated torch.hpu.Stream device={self.device} stream_id={self.stream_id}>"

    def id(self) -> int:
        return self.stream_id

    def _follow(self, downloads: Iterable[Download]) -> None:
        self._downloads = [d for d in dict.fromkeys([*self._downloads, *downloads]) if not d.landed]

    def wait_event(self, event: "Event") -> None:
        self._follow(event._downloads)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        device.flush()
        return self.record_event().query()

    def synchronize(self) -> None:
        device.wait("Stream.synchronize")
        _land(self._downloads)


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None
        self._position = 0
        self._downloads: list[Download] = []

    def record(self, stream: Stream | None = None) -> None:
        # The bridge flushes only for the current stream.
        if stream in (None, current_stream()):
            device.flush()
        self._position = device.launched
        self._downloads = list((stream or current_stream())._downloads)
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        """Always true, since the CPU has finished. The host may then read the copies before the event."""
        device.finish(self._position)
        _land(self._downloads)
        return True

    def synchronize(self) -> None:
        device.wait("Event.synchronize", self._position)
        _land(self._downloads)

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds on this machine's clock."""
        start = self._recorded_at
        end = end_event._recorded_at
        if not (self._timed and end_event._timed) or start is None or end is None:
            raise RuntimeError("elapsed_time needs two recorded events made with enable_timing=True")
        return (end - start) * 1000


class _SelectedStream(threading.local):
    stream: Stream | None = None


_selected = _SelectedStream()
_default_stream = Stream()


def default_stream(device: object = None) -> Stream:
    return _default_stream


def current_stream(device: object = None) -> Stream:
    return _selected.stream or _default_stream


def set_stream(stream: Stream | None) -> None:
    _selected.stream = stream or _selected.stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    previous = _selected.stream
    _selected.stream = stream or previous
    try:
        yield
    finally:
        _selected.stream = previous


def get_stream_info(stream: Stream) -> tuple[torch.device, int]:
    return stream.device, stream.stream_id


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """On a card this keeps the tensor's memory from reuse. Here the stream has finished with it already."""
    if not isinstance(stream, Stream):
        raise TypeError(f"record_stream needs a Stream, not a {type(stream).__name__}")


def synchronize() -> None:
    device.wait("synchronize")
    _land(_in_flight)


def start_download() -> Download:
    download = Download()
    _in_flight.add(download)
    current_stream()._follow([download])
    return download


def queued_behind_download(tensor: torch.Tensor) -> bool:
    """Whether new work on the current stream runs after the non-blocking copy into this tensor."""
    return download_into(tensor) in current_stream()._downloads
