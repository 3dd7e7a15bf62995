"""The doctor's findings."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass
class ProbeOutcome:
    name: str
    assumption: str
    workaround: str
    # "passed", "failed" or "skipped", and "pending" until the probe has run.
    status: str
    detail: str | None


@dataclass
class Findings:
    versions: dict[str, str | None]
    environment: dict[str, str]
    runtime: dict[str, Any] = field(default_factory=dict)
    probes: list[ProbeOutcome] = field(default_factory=list)
    # Why the runtime did not start.
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and not self.names("failed")

    def names(self, status: str) -> list[str]:
        return [outcome.name for outcome in self.probes if outcome.status == status]

    def as_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}
