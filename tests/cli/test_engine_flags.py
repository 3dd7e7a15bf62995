"""The flags that set up the engine of `serve` and `batch`."""

import argparse
import inspect
import re
import types
from unittest import mock

import pytest
import transformers

from optimum_gen_hpu import Engine
from optimum_gen_hpu.cli import values
from optimum_gen_hpu.cli.flags import engine_settings
from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.engine.engine import PrivateEngine
from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.doctor.checkup import Examination

pytestmark = pytest.mark.classes("transformers")

OPTIONS = {name: option.default for name, option in list(inspect.signature(Engine).parameters.items())[2:]}
REQUIRED = {"serve": [], "batch": ["in", "-o", "out", "--model", "m"]}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("7B", 7),
        ("40GB", 40 * 10**9),
        ("512MiB", 2**29),
        ("1.5 gib", 3 * 2**29),
        ("8.2MB", 8_200_000),
    ],
)
def test_sizes(text, size):
    assert values.byte_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "0", "0GB", "-1", "0.9", "1.5", "40G", "GB", "1e9", "nan", "4,096", "90%"]
)
def test_what_is_no_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 40GB"):
        values.byte_size(text)


@pytest.fixture(params=REQUIRED)
def options_from(request, monkeypatch, runtime):
    """What `Engine` is given for these flags."""
    parser = make_parser(request.param)
    loaded = types.SimpleNamespace(model=None, tokenizer=None)
    monkeypatch.delenv("PT_HPU_LAZY_MODE")
    engine_class = mock.create_autospec(PrivateEngine)
    engine_class.return_value = mock.Mock(max_batch_size=1, max_model_len=2, max_sequence_len=2)
    engine_class.return_value.stats.cache_bytes = 0
    monkeypatch.setattr("optimum_gen_hpu.engine.engine.PrivateEngine", engine_class)
    monkeypatch.setattr(loading, "load", lambda checkpoint: loaded)
    monkeypatch.setattr(loading, "load_config", lambda settings: transformers.LlamaConfig())
    monkeypatch.setattr(loading, "load_draft_model", lambda main, name: int(name))

    def options_from(*flags):
        args = parser.parse_args([*REQUIRED[request.param], "--model", "m", *flags])
        settings = engine_settings(args)
        unlimited = transformers.BloomConfig()
        loading.load_engine(loading.Checkpoint(settings.model, runtime, unlimited, None), settings)
        return {name: value for name, value in engine_class.call_args.kwargs.items() if name != "sizing"}

    # `batch` reads only text, so it has no flag for images, and sets no memory aside for them.
    options_from.fixed = {"max_image_tokens": 0} if request.param == "batch" else {}
    return options_from


def flag_for(name, value):
    name = "use_hpu_graphs" if name == "hpu_graphs" else name
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


@pytest.mark.emulator
def test_the_defaults_are_the_engines(options_from):
    assert options_from() == OPTIONS | options_from.fixed


@pytest.mark.emulator
def test_every_argument_of_the_engine_has_a_flag(options_from):
    for name in OPTIONS.keys() - options_from.fixed:
        default = OPTIONS[name]
        is_switch = "bool" in str(inspect.signature(Engine).parameters[name].annotation)
        value = not default if is_switch else {"kv_cache_dtype": "fp8"}.get(name, 5)
        needed = {"draft_model": 1} if name == "num_assistant_tokens" else {}
        implied = {"hpu_graphs": False} if name == "torch_compile" else {}
        given = needed | {name: value}
        expected = OPTIONS | options_from.fixed | given | implied
        assert options_from(*map(flag_for, given, given.values())) == expected


def test_the_doctors_workarounds_have_flags(options_from, runtime):
    advice = " ".join(probe.workaround for probe in Examination("auto", runtime.mode).list_probes())
    settings = {(name, value == "True") for name, value in re.findall(r"(\w+)=(True|False)", advice)}
    assert {("sample_in_graph", False), ("torch_compile", False)} <= settings
    # The engine never captures prefill, and greedy decoding is a request's temperature of 0.
    for name, value in settings - {("limit_hpu_graphs", True), ("do_sample", False)}:
        flags = [] if OPTIONS[name] is value else [flag_for(name, value)]
        assert options_from(*flags)[name] is value


@pytest.mark.parametrize("command", REQUIRED)
def test_compiling_selects_eager_mode(command, monkeypatch):
    monkeypatch.delenv("PT_HPU_LAZY_MODE")
    args = make_parser(command).parse_args([*REQUIRED[command], "--model", "m", "--torch_compile"])
    settings = engine_settings(args)
    assert (settings.model.execution_mode, settings.options["hpu_graphs"]) == ("eager", False)
