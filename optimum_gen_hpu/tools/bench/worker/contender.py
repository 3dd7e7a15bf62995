"""One contender's runtime and model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import optimum_gen_hpu
from optimum_gen_hpu.tools.bench.spec import EAGER_LAUNCHER, HABANA, OURS, RANDOM_MODEL, SERVED, Measurement
from optimum_gen_hpu.tools.loading import ModelSettings, installed_version, load_config, load_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class Contender:
    name: str
    model: str
    device: str
    execution_mode: str
    bf16: bool
    use_flash_attention: bool
    threads: int
    runtime: Any = None
    network: PreTrainedModel = None
    tokenizer: PreTrainedTokenizerBase = None
    # Closed when a scenario ends.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def load(self) -> dict[str, Any]:
        """Returns the description that goes into the results."""
        if self.name in (SERVED, EAGER_LAUNCHER):  # the process that it starts needs the device
            about = {"emulated": self.device == "cpu", "device": self.device, "threads": self.threads}
            return about if self.name == SERVED else about | {"mode": "eager"}
        self._check_installed()
        self.runtime = optimum_gen_hpu.init(self.device, self._mode())
        import torch

        torch.set_num_threads(self.threads)
        if self.model != RANDOM_MODEL:
            self._load_checkpoint()
        return {
            "emulated": self.runtime.emulated,
            "device": self.runtime.device_name,
            "mode": self.runtime.mode,
            "dtype": str(torch.float32 if self.network is None else self.network.dtype),
            "threads": torch.get_num_threads(),
            "versions": {name: installed_version(name) for name in ("torch", "transformers", HABANA)},
        }

    def load_network(self, classes: str = "transformers") -> PreTrainedModel:
        settings = ModelSettings(self.model, dtype="bfloat16" if self.bf16 else "float32", classes=classes)
        return load_weights(settings, load_config(settings)).to(self.runtime.device)

    def captures(self) -> int:
        """So far, on the emulator."""
        from optimum_gen_hpu import emulator

        counters = emulator.counters()
        return counters.captures + counters.compilations

    def _load_checkpoint(self) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(self.model)
        self.network = self._load_habana() if self.name == HABANA else self.load_network()
        if self.name == OURS:
            optimum_gen_hpu.enable(self.network)

    def _load_habana(self) -> PreTrainedModel:
        from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi

        from optimum_gen_hpu.runtime.bridge import hpu

        adapt_transformers_to_gaudi()
        return hpu.wrap_in_hpu_graph(self.load_network("gaudi"))

    def _mode(self) -> str:
        if not self.name.startswith(("transformers", HABANA)):
            return self.execution_mode
        # Each peer gets the mode that suits it: in lazy mode, a growing cache compiles at every token.
        os.environ.pop("PT_HPU_LAZY_MODE", None)
        return "lazy" if self.name == HABANA else "eager"

    def _check_installed(self) -> None:
        if self.name == HABANA and installed_version(HABANA) is None:
            raise RuntimeError("optimum-habana is not installed")
        if self.name.startswith("transformers-"):
            major = self.name.split("-")[1]
            found = installed_version("transformers") or "none"
            if not found.startswith(f"{major}."):
                hint = "; pass --latest_python" if major == "5" else ""
                raise RuntimeError(f"this interpreter has transformers {found}{hint}")


Measure = Callable[[], Measurement]
Ids = list[list[int]]

SLOTS = 8
WARMUP_TOKENS = 4  # a prefill, a capture and two replays


def timed_measurement(prompts: Ids, tokens: Ids, first: float, total: float) -> Measurement:
    """`first` is the seconds until every row had a token. Time per step needs rows that began together."""
    made = sum(map(len, tokens))
    sample = {"tokens": tokens, "new tokens": made, "ms": 1000 * total, "tokens/s": made / total}
    sample["ms/prompt token"] = 1000 * total / sum(map(len, prompts))
    later_steps = max(map(len, tokens)) - 1
    if len(prompts) <= SLOTS and later_steps:
        sample["ms/step"] = 1000 * (total - first) / later_steps
        sample["ms/token"] = sample["ms/step"]
    return sample


def check_lengths(tokens: Ids, lengths: list[int]) -> None:
    if [len(row) for row in tokens] != lengths:
        raise RuntimeError("it did not produce the number of tokens that was asked for")
