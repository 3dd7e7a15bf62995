"""The started runtime: transfers, flushes and memory figures."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch

from optimum_gen_hpu import checks

from .bridge import flush, hpu, internal
from .counters import PassCounters
from .failures import explaining_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=torch.nn.Module)

# The bytes that launched work may hold while it is queued on the card. Past that, the host waits for it.
QUEUED_BYTES = 2**30


class Offer(NamedTuple):
    """What a command may take by default, as far as the model and the memory allow."""

    device: str  # as a message names it
    dtypes: tuple[str, ...]  # a checkpoint in none of these runs in the first
    rows: int
    context: int | None


# float16 is left out: the FP8 and 4-bit ops take none, and vllm-gaudi too runs such checkpoints in bfloat16.
# By `PASS_OVERHEAD`, a step of more rows is bound by its products, so they would add little but latency.
CARD_OFFER = Offer("a card", ("bfloat16", "float32"), rows=256, context=None)
# Warm-up runs every shape, which is slow on a CPU. Only in float32 are the tokens exactly transformers'.
EMULATOR_OFFER = Offer("the emulator", ("float32",), rows=8, context=2048)


class Readback:
    """Device tensors on their way to the host."""

    def __init__(self, tensors: Sequence[torch.Tensor], side_stream: Any) -> None:
        # The next replay overwrites a graph's outputs, perhaps while they are still being copied.
        self._snapshots = [tensor.clone() for tensor in tensors]
        flush()
        self._copied = hpu.Event()
        side_stream.wait_stream(hpu.current_stream())
        with hpu.stream(side_stream):
            self._copies = [tensor.to("cpu", non_blocking=True) for tensor in self._snapshots]
            self._copied.record()

    @property
    def bytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies)

    def has_arrived(self) -> bool:
        return bool(self._copied.query())

    @explaining_out_of_memory()
    def wait_for_tensors(self) -> list[torch.Tensor]:
        self._copied.synchronize()
        return self._copies

    def wait(self) -> list[np.ndarray]:
        return [copy.numpy() for copy in self.wait_for_tensors()]


class Pacer:
    """Keeps the host from running far ahead of the card, and still leaves the card busy."""

    def __init__(self) -> None:
        self._wait: Callable[[], None] = lambda: None

    def mark(self) -> None:
        """Launch the work so far, and wait until the card has reached the mark before this one."""
        flush()
        event = hpu.Event()
        event.record()
        self._wait()
        self._wait = event.synchronize


class Runtime:
    """What `init` returns. `device`, `emulated`, `mode` and `device_name` describe it."""

    def __init__(self, emulated: bool) -> None:
        if not emulated and not hpu.is_available():
            raise RuntimeError("it finds no Gaudi card")
        self.emulated = emulated
        self.offer = EMULATOR_OFFER if emulated else CARD_OFFER
        self._assigned_device: torch.device | None = None
        self.mode = "lazy" if internal.is_lazy() else "eager"
        self.device_name: str = hpu.get_device_name() + (" (emulated on the CPU)" if emulated else "")
        self._side_stream = hpu.Stream()
        # The bridge has one capture flag per process, so a capture would record other threads' ops too.
        self._lock = threading.RLock()

    @property
    def device(self) -> torch.device:
        # Made anew each time: the emulator's device reads "hpu" only while it poses as a card.
        return self._assigned_device or torch.device("cpu" if self.emulated else "hpu")

    @device.setter
    def device(self, device: torch.device | None) -> None:
        self._assigned_device = device

    def __repr__(self) -> str:
        return f"Runtime(device={self.device.type!r}, mode={self.mode!r}, emulated={self.emulated})"

    @contextlib.contextmanager
    def launch(self) -> Iterator[None]:
        """Frame one piece of device work. Flushing at its end keeps recipes the same from call to call."""
        # Buffers made under a caller's inference_mode could not be written by a later call outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad(), explaining_out_of_memory():
            yield
            self.flush()

    @explaining_out_of_memory()
    def flush(self) -> None:
        flush()

    def captures(self, hpu_graphs: bool | None, torch_compile: bool | None) -> bool:
        """Whether to capture the step: with HPU graphs in lazy mode, by compiling in eager mode.

        Each is on by default in its mode, and refused in the other.
        """
        for name, wanted, mode in (
            ("hpu_graphs", hpu_graphs, "lazy"),
            ("torch_compile", torch_compile, "eager"),
        ):
            if wanted is not None and checks.flag(name, wanted) and self.mode != mode:
                raise ValueError(f"`{name}=True` needs {mode} mode, but the runtime is in {self.mode} mode.")
        return (hpu_graphs if self.mode == "lazy" else torch_compile) is not False

    def check_holds(self, model: "PreTrainedModel") -> None:
        if model.device.type != self.device.type:
            raise ValueError(f"The model is on {model.device}. Move it first: model.to(runtime.device).")

    @explaining_out_of_memory()
    def place(self, model: Model) -> Model:
        return model.to(self.device)

    @explaining_out_of_memory()
    def upload(self, values: np.ndarray | torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        host = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
        with self._lock:
            return host.to(device or self.device)

    @explaining_out_of_memory()
    def start_upload(self, values: np.ndarray) -> torch.Tensor:
        """Begin a copy that does not wait. The caller must leave `values` alone from now on."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    @explaining_out_of_memory()
    def read(self, tensors: Sequence[torch.Tensor], counters: PassCounters) -> list[torch.Tensor]:
        """Copy tensors to the host now, in one wait. No op runs on them, so new shapes compile nothing."""
        counters.blocking_syncs += any(tensor.device.type == self.device.type for tensor in tensors)
        with self._lock:
            return [tensor.cpu().detach() for tensor in tensors]

    @explaining_out_of_memory()
    def start_read(self, tensors: Sequence[torch.Tensor]) -> Readback:
        """Begin a copy that does not wait. int64 and float64 would block, so pass neither."""
        return Readback(tensors, self._side_stream)

    @explaining_out_of_memory()
    def synchronize(self) -> None:
        hpu.synchronize()

    def memory_stats(self) -> dict[str, int]:
        """The bridge's figures in bytes, among them `InUse`, `MaxInUse` and `Limit`."""
        return dict(hpu.memory_stats())

    def free_memory(self) -> int:
        return int(hpu.mem_get_info()[0])
