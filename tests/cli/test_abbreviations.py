"""Every abbreviation of a flag that worked in the first release keeps its meaning."""

import argparse
import sys
from pathlib import Path

import pytest

from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.cli.run import setup_parser

LISTS = (Path(__file__).parent / "released" / "flags.txt").read_text().strip().split("\n\n")
RELEASED = {command: flags for command, *flags in map(str.split, LISTS)}
RELEASED["bench"].remove("--prompt_lookup_num_tokens")  # it went with the scenarios that used it


def meanings(parser, word):
    if word in parser._option_string_actions:
        return [word]
    return [match[1] for match in parser._get_option_tuples(word)]


@pytest.mark.parametrize("command", RELEASED)
def test_every_released_abbreviation(command):
    parser = make_parser(command)
    flags = RELEASED[command]
    for flag in flags:
        for prefix in (flag[:end] for end in range(3, len(flag) + 1)):
            if prefix == flag or [other for other in flags if other.startswith(prefix)] == [flag]:
                assert meanings(parser, prefix) == [flag], f"{prefix}: add the new flag to _NEWER_FLAGS"


def test_older_and_newer_flags_can_both_be_shortened():
    args = make_parser("batch").parse_args(["in", "-o", "out", "--model=m", "--no-s", "--pro", "--prom=3"])
    assert (args.skip_special_tokens, args.sample_in_graph, args.prompt_lookup_num_tokens) == (False, True, 3)


def test_another_script_keeps_its_abbreviations_and_its_own_flags(monkeypatch):
    parser = argparse.ArgumentParser()
    parser.add_argument("--input_format")
    monkeypatch.setattr(sys, "argv", ["evaluate.py", "--model_name_or_path=m", "--en", "--input_format=xml"])
    args = setup_parser(parser)
    assert (args.enable_latency_breakdown, args.input_format) == (True, "xml")
