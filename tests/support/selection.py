"""A pytest plugin that decides, from its markers, whether a test runs in this process's setting.

The Makefile has the table of settings. `make test` runs a test in the first setting that can run it, and
repeats it only where the test depends on what differs. `make test-slow` runs all the rest.
"""

import dataclasses
import importlib.metadata
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
STACK = "4.55" if importlib.metadata.version("transformers").startswith("4.") else "5"
COLUMNS = {"stack", "mode", "classes"}
# Folders are never divided, so that each starts its servers and loads its models once.
SECOND_HALF_STARTS_AT = "h"


@dataclasses.dataclass(frozen=True)
class Setting:
    stack: str
    mode: str
    classes: str
    as_card: bool

    def can_run(self, item):
        return required(item, "stack") <= {self.stack} and required(item, "classes") <= {self.classes}

    def differences(self, item):
        """The columns in which this setting differs from the first one that can run the test."""
        differs = {
            "mode": self.mode == "eager",
            "classes": self.classes == "gaudi" and not required(item, "classes"),
            # optimum-habana's classes exist only on 4.55, so with them the stack is no further difference.
            "stack": self.stack == "4.55" and self.classes != "gaudi" and not required(item, "stack"),
        }
        return {column for column in COLUMNS if differs[column]}

    def suites(self, item):
        """Which of "quick", "slow" and "card" run the test in this setting."""
        if self.classes == "gaudi" and self.as_card != needs_to_say_hpu(item):
            return set()
        differences = self.differences(item)
        # Compiling is slow, so eager mode gets only the tests that ask for it.
        if self.mode == "eager" and not depends_on(item, differences, with_slow=True):
            return set()
        if item.get_closest_marker("slow"):
            return {"slow"}
        is_quick = depends_on(item, differences, with_slow=False) and not is_slow_case(item)
        return {"quick" if is_quick else "slow", "card"}


def required(item, column):
    return {mark.args[0] for mark in item.iter_markers(column)}


def depends_on(item, columns, with_slow):
    """Whether one marker names all these columns. Two markers do not ask for their combination."""
    marks = [mark for mark in item.iter_markers("depends_on") if with_slow or not mark.kwargs.get("slow")]
    if unknown := {column for mark in marks for column in mark.args} - COLUMNS:
        raise pytest.UsageError(f"{item.nodeid}: depends_on takes {sorted(COLUMNS)}, not {sorted(unknown)}.")
    return not columns or any(columns <= set(mark.args) for mark in marks)


def is_slow_case(item):
    """A case is named by its id, or by one of its parameters."""
    mark = item.get_closest_marker("slow_except")
    return bool(mark) and not any(
        case in (item.callspec.id, *item.callspec.params.values()) for case in mark.args
    )


def needs_to_say_hpu(item):
    """optimum-habana's classes take a card's branches only for tensors that say hpu."""
    return folder_of(item) == "parity" or "says_hpu" in item.fixturenames


def folder_of(item):
    return item.path.relative_to(TESTS).parts[0]


def half_of(item):
    return 1 if folder_of(item) < SECOND_HALF_STARTS_AT else 2


def check_quick_cases(items):
    """A renamed case would otherwise take its whole test out of `make test`."""
    marked = [item for item in items if item.get_closest_marker("slow_except")]
    quick = {item.function for item in marked if not is_slow_case(item)}
    if lost := {item.originalname for item in marked if item.function not in quick}:
        raise pytest.UsageError(f"slow_except names no case of {', '.join(sorted(lost))}.")


def pytest_addoption(parser):
    parser.addoption("--mode", choices=["lazy", "eager"], default="lazy")
    parser.addoption("--classes", choices=["transformers", "gaudi"], default="transformers")
    parser.addoption("--as-card", action="store_true", help='emulated tensors say "hpu", as under `emulate`')
    parser.addoption(
        "--suite",
        choices=["quick", "slow", "card"],
        help="only what `make test`, `make test-slow` or `make test-hpu` runs in this setting",
    )
    parser.addoption("--half", type=int, choices=[1, 2], help="only one half of the folders")


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(config, items):
    option = config.option
    setting = Setting(STACK, option.mode, option.classes, option.as_card)
    if config.args_source == config.ArgsSource.TESTPATHS:
        check_quick_cases(items)

    def is_selected(item):
        is_in_suite = option.suite is None or option.suite in setting.suites(item)
        return setting.can_run(item) and is_in_suite and option.half in (None, half_of(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    for item in filter(is_slow_case, items):
        item.add_marker(pytest.mark.slow)
