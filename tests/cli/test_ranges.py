"""A flag takes the values that the library takes for the option that it sets."""

import inspect
import math

import pytest

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.cli.run.flags import fill_defaults
from optimum_gen_hpu.params import RANGES, REQUEST_RANGES, check_range

REQUIRED = {"run": ["--model_name_or_path=m"], "batch": ["in", "-o", "out", "--model=m"], "serve": ["m"]}
PARSERS = {name: make_parser(name) for name in REQUIRED}
FIELDS = [name for name in vars(SamplingParams()) if name in RANGES]
SIZES = [name for name in inspect.signature(Engine).parameters if name in RANGES]
UNLIMITED_IN_STOCK = ("temperature", "repetition_penalty", "no_repeat_ngram_size")
RUN_FLAGS = {name: name for name in RANGES if name in vars(PARSERS["run"].parse_args(REQUIRED["run"]))} | {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "prompt_lookup_num_tokens": "lookup_tokens",
}


def around(limits):
    """Each finite bound, with its neighbour on either side."""
    for bound in filter(math.isfinite, (limits.low, limits.high)):
        if limits.whole:
            yield from (bound - 1, bound, bound + 1)
        else:
            yield from (math.nextafter(bound, -math.inf), float(bound), math.nextafter(bound, math.inf))
    yield from (1.5, math.nan, math.inf)


def flag_takes(command, flag, value):
    try:
        args = PARSERS[command].parse_args([*REQUIRED[command], f"--{flag}={value!r}"])
    except SystemExit:
        return False
    assert getattr(args, flag) == value
    return True


def library_takes(function, *args, **options):
    try:
        function(*args, **options)
    except ValueError:
        return False
    return True


def test_every_range_is_compared():
    assert {*FIELDS, *SIZES, *RUN_FLAGS} == set(RANGES)


@pytest.mark.parametrize("name", FIELDS)
def test_batch_and_sampling_params(name):
    scoring = {"prompt_logprobs": 0}  # two ranges depend on it, which a flag's type cannot know
    verdicts = [
        (flag_takes("batch", name, value), library_takes(SamplingParams, **scoring | {name: value}))
        for value in around(REQUEST_RANGES[name])
    ]
    assert set(verdicts) == {(True, True), (False, False)}


@pytest.mark.parametrize("name", RUN_FLAGS)
def test_run_and_generate(name):
    def any_loop_takes(value):
        is_above = name in UNLIMITED_IN_STOCK and RANGES[name].high < value < math.inf
        return is_above or library_takes(check_range, name, value)

    verdicts = [
        (flag_takes("run", RUN_FLAGS[name], value), any_loop_takes(value)) for value in around(RANGES[name])
    ]
    assert set(verdicts) == {(True, True), (False, False)}


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("name", SIZES)
def test_engine_flags_and_the_engine(name, tiny, monkeypatch):
    model = tiny()
    monkeypatch.setattr(
        Engine, "_build", lambda engine: None
    )  # a pool of one byte is in range, but too small
    commands = "serve", "serve" if name == "max_image_tokens" else "batch"  # `batch` reads only text
    verdicts = [
        (
            *(flag_takes(command, name, value) for command in commands),
            library_takes(Engine, model, **{name: value}),
        )
        for value in around(RANGES[name])
    ]
    assert set(verdicts) == {(True, True, True), (False, False, False)}


@pytest.mark.parametrize(("bias", "taken"), [("-inf", True), ("1e30", True), ("1e31", False), ("nan", False)])
def test_a_bias(bias, taken):
    assert library_takes(SamplingParams, logit_bias={1: float(bias)}) == taken
    if taken:
        args = PARSERS["batch"].parse_args([*REQUIRED["batch"], "--logit_bias", f"1={bias}"])
        assert args.logit_bias == [(1, float(bias))]
    else:
        with pytest.raises(SystemExit):
            PARSERS["batch"].parse_args([*REQUIRED["batch"], "--logit_bias", f"1={bias}"])


def test_run_hands_transformers_only_values_that_it_takes():
    args = PARSERS["run"].parse_args([*REQUIRED["run"], "--top_k=-1", "--seed=-1"])
    fill_defaults(args)
    assert (args.top_k, args.seed) == (0, 2**32 - 1)
