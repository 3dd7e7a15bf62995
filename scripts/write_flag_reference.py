"""Writes docs/flags.md, and the tables that end docs/from-vllm.md. Run it after changing a flag."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.cli.vllm_flags import FLAGS

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
VLLM_PAGE = PAGE.with_name("from-vllm.md")
VLLM_TABLES = {
    "translated": "### Translated\n\n| vLLM's flag | Here |",
    "accepted": "### Accepted, with nothing to change\n\n| vLLM's flag | Why |",
    "refused": "### Refused\n\n| vLLM's flag | Instead |",
}
# A flag is described under the first of these that has it.
GUIDES = {
    "serve": "server.md",
    "batch": "batch.md",
    "run": "run-generation.md",
    "estimate": "estimate.md",
    "bench": "benchmark.md",
    "doctor": "doctor.md",
    "emulate": "emulator.md",
}
INTRODUCTION = """\
# Flags

`scripts/write_flag_reference.py` writes this page from each command's `--help`. A flag that several
commands share is described under the first of them. [`eval`](evaluation.md) takes lm-eval's own flags.

Hyphens and underscores in a flag's name are alike. `serve` and `batch` also take
[vLLM's flags](from-vllm.md#flags). Only `run` takes abbreviations.

A command's exit status is 2 for bad flags, 1 for other failures and 130 after Ctrl-C. In a size, `KB` to `TB`
are powers of 1,000, and `KiB` to `TiB` are powers of 1,024. Under an ASCII locale, arguments and output are
taken to be UTF-8. Any other locale gets escapes for what it cannot show.
"""


def spelling(action: argparse.Action) -> str:
    names = action.option_strings or [str(action.metavar or action.dest)]
    if action.metavar and action.option_strings:
        names = [f"{names[0]} {action.metavar}", *names[1:]]
    elif action.choices:
        names = [f"{names[0]} {{{','.join(map(str, action.choices))}}}", *names[1:]]
    return ", ".join(f"`{name}`" for name in names)


def entry(action: argparse.Action) -> str:
    # The default number of threads is this machine's, and the page must be the same on all.
    default = "all cores" if action.dest == "threads" else action.default
    return f"- {spelling(action)}: {(action.help or '') % {'default': default}}"


def section(command: str, described: dict[str, str]) -> Iterator[str]:
    """Yields the command's paragraphs. `described` maps each entry so far to the command that has it."""
    parser = make_parser(command)
    yield f"## {command}"
    yield f"{parser.description} See [its guide]({GUIDES[command]})."
    shared: dict[str, list[str]] = {}
    for group in parser._action_groups:
        entries = []
        for action in group._group_actions:
            if action.help == argparse.SUPPRESS or action.dest == "help":
                continue
            first = described.setdefault(entry(action), command)
            if first == command or not action.option_strings:
                entries.append(entry(action))
            else:
                shared.setdefault(first, []).append(f"`{action.option_strings[0]}`")
        if entries and group not in (parser._positionals, parser._optionals):
            yield f"**{str(group.title).capitalize()}.** {group.description or ''}".rstrip()
        if entries:
            yield "\n".join(entries)
    for first, flags in shared.items():
        yield f"**As for [`{first}`](#{first}):** {', '.join(flags)}."
    if refused := refused_flags(parser):
        yield f"**Refused, unless given their default:** {', '.join(f'`{flag}`' for flag in refused)}."


def refused_flags(parser: argparse.ArgumentParser) -> list[str]:
    """The help hides them. It also hides abbreviations, which set what a listed flag sets."""
    listed = {action.dest for action in parser._actions if action.help != argparse.SUPPRESS}
    listed.add("vllm_notes")
    return [action.option_strings[0] for action in parser._actions if action.dest not in listed]


def reference() -> str:
    described: dict[str, str] = {}
    paragraphs = [paragraph for command in GUIDES for paragraph in section(command, described)]
    return INTRODUCTION + "\n" + "\n\n".join(paragraphs) + "\n"


def vllm_page() -> str:
    """What comes before the first table is written by hand."""
    parts = [VLLM_PAGE.read_text("utf-8").partition("### Translated")[0].rstrip()]
    for kind, head in VLLM_TABLES.items():
        rows = [head, "|---|---|"]
        for flag in (flag for flag in FLAGS if flag.kind == kind):
            names = ", ".join(f"`{name}`" for name in flag.names.replace("_", "-").split())
            meaning = re.sub(r"\(docs/(\S+)\)", r"([how](\1))", flag.meaning)
            meaning = re.sub(r"(?<![`\w-])(--[a-z_]+)(?=[ ,]|$)", r"`\1`", meaning)
            rows.append(f"| {names} | {meaning} |")
        parts.append("\n".join(rows))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    VLLM_PAGE.write_text(vllm_page(), "utf-8")
    PAGE.write_text(reference(), "utf-8")
