"""The doctor's findings, as data and as text."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

_MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}


@dataclass
class Outcome:
    name: str
    assumption: str
    workaround: str
    # "passed", "failed" or "skipped", and "pending" until the probe has run.
    status: str
    detail: str | None


@dataclass
class Report:
    versions: dict[str, str | None]
    environment: dict[str, str]
    runtime: dict[str, Any] = field(default_factory=dict)
    probes: list[Outcome] = field(default_factory=list)
    # Why the runtime did not start.
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and not self.names("failed")

    def names(self, status: str) -> list[str]:
        return [outcome.name for outcome in self.probes if outcome.status == status]

    def as_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}


def describe_installation(report: Report) -> str:
    return _table(
        {name: version or "not installed" for name, version in report.versions.items()} | report.environment
    )


def describe_runtime(report: Report) -> str:
    return _table({name: report.runtime[name] for name in ("device", "mode")}) + "\n"


def describe_outcome(outcome: Outcome) -> str:
    head = f"{_MARKS[outcome.status]:<8}{outcome.name:<26}"
    if outcome.status == "skipped":
        return f"{head}{outcome.detail}"
    if outcome.status == "passed":
        return f"{head}{outcome.assumption}"
    return (
        f"{head}{outcome.assumption}\n{'':8}Found: {outcome.detail}\n{'':8}Workaround: {outcome.workaround}"
    )


def describe_totals(report: Report) -> str:
    totals = ", ".join(f"{len(report.names(status))} {status}" for status in _MARKS)
    caveat = " They ran on the emulator, so they say nothing about a Gaudi."
    return f"\nProbes: {totals}.{caveat if report.runtime.get('emulated') else ''}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<21} {value}" for name, value in rows.items())
