"""What every trial works with: one contender's runtime and model, and the figures of a timed call."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.bench.spec import HABANA, OURS, PEERS, SERVED, About, Measurement

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from optimum_gen_hpu.runtime.device import Runtime

Measure = Callable[[], Measurement]
Ids = list[list[int]]

SLOTS = 8
WARMUP_TOKENS = 4  # a prefill, a capture and two replays


@dataclass
class Contender:
    name: str
    checkpoint: str
    device: str
    execution_mode: str
    bf16: bool
    use_flash_attention: bool
    threads: int
    # `load` sets these three.
    runtime: Runtime = field(init=False)
    model: PreTrainedModel = None
    tokenizer: PreTrainedTokenizerBase = None
    # This is closed when a scenario ends.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def load(self) -> About:
        if self.name == SERVED:  # the server that this worker starts needs the device
            return {"emulated": self.device == "cpu", "device": self.device, "threads": self.threads}
        self._check_installed()
        settings = loading.ModelSettings(
            self.checkpoint,
            dtype="bfloat16" if self.bf16 else "float32",
            classes="gaudi" if self.name == HABANA else "transformers",
            device=self.device,
            execution_mode=self._choose_mode(),
        )
        checkpoint = loading.read_checkpoint(settings)
        import torch

        from optimum_gen_hpu.runtime.bridge import hpu

        torch.set_num_threads(self.threads)
        self.runtime = checkpoint.runtime
        self.tokenizer = checkpoint.tokenizer
        if self.name == OURS:
            self.model = loading.load(checkpoint).model
        else:
            self.model = self.runtime.place(loading.load_weights(settings, checkpoint.config))
        if self.name == HABANA:
            self.model = hpu.wrap_in_hpu_graph(self.model)
        return {
            "emulated": self.runtime.emulated,
            "device": self.runtime.device_name,
            "mode": self.runtime.mode,
            "dtype": str(self.model.dtype),
            "threads": torch.get_num_threads(),
            "versions": {name: loading.installed_version(name) for name in ("torch", "transformers", HABANA)},
        }

    def _choose_mode(self) -> str:
        if self.name not in PEERS:
            return self.execution_mode
        # Each peer gets the mode that suits it: in lazy mode, a growing cache compiles at every token.
        os.environ.pop("PT_HPU_LAZY_MODE", None)
        return "lazy" if self.name == HABANA else "eager"

    def _check_installed(self) -> None:
        if self.name == HABANA and loading.installed_version(HABANA) is None:
            raise RuntimeError("optimum-habana is not installed")
        if self.name.startswith("transformers-"):
            major = self.name.split("-")[1]
            found = loading.installed_version("transformers") or "none"
            if not found.startswith(f"{major}."):
                hint = "; pass --latest_python" if major == "5" else ""
                raise RuntimeError(f"this interpreter has transformers {found}{hint}")


def timed_measurement(tokens: Ids, first: float, total: float) -> Measurement:
    """`first` is the seconds until every row had a token. A time per step needs rows that began together."""
    made = sum(map(len, tokens))
    measurement = {"tokens": tokens, "new tokens": made, "ms": 1000 * total, "tokens/s": made / total}
    later_steps = max(map(len, tokens)) - 1
    if len(tokens) <= SLOTS and later_steps:
        measurement["ms/step"] = 1000 * (total - first) / later_steps
    return measurement


def check_lengths(tokens: Ids, lengths: list[int]) -> None:
    if [len(row) for row in tokens] != lengths:
        raise RuntimeError("it did not produce the number of tokens that was asked for")
