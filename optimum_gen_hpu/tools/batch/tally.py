"""The counts that close a run."""

import time
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Tally:
    kept: int  # from earlier runs
    completed: int = 0
    failed: int = 0
    cut_short: int = 0
    tokens: int = 0
    first_failure: str = ""
    started: float = field(default_factory=time.perf_counter)

    def add(self, record: dict[str, Any]) -> None:
        if "error" in record:
            self.failed += 1
            self.first_failure = self.first_failure or f"line {record['line']}: {record['error']}"
            return
        self.completed += 1
        generated = [output for output in record["outputs"] if output["token_ids"]]  # or else only scored
        self.cut_short += any(
            output["finish_reason"] == "length" and output["stop_reason"] is None for output in generated
        )
        self.tokens += sum(len(output["token_ids"]) for output in record["outputs"])

    def summary(self, path: str) -> str:
        text = f"{path}: {self.completed} completed, {self.failed} failed"
        if self.kept:
            text += f", {self.kept} kept from before"
        if self.completed:
            text += f"; {self.tokens} new tokens in {time.perf_counter() - self.started:.1f}s"
        if self.cut_short:
            text += f"; {self.cut_short} ran into max_tokens"
        return text + (f". First failure, {self.first_failure}" if self.failed else ".")
