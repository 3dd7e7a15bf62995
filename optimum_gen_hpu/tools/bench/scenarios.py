"""Every row of the benchmark, with its contenders and its target."""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.tools.loading import check_folder

from .loads import COPY_TASK, OPEN_TASK, Load, Loads
from .spec import (
    CONTINUOUS,
    EAGER_LAUNCHER,
    HABANA,
    OURS,
    PEERS,
    RANDOM_MODEL,
    SERVED,
    STOCK,
    Entry,
    Scenario,
    Target,
)

_SAMPLING = {"top_p": 0.9, "repetition_penalty": 1.2}
_PERSON = {
    "name": {"type": "string", "maxLength": 20},
    "age": {"type": "integer"},
    "about": {"type": "string"},
}
# No request reaches its end, so all run for as long as they would without it.
_ENDLESS_SCHEMA = {
    "type": "array",
    "minItems": 10_000,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}


def _against_peers(load: Load, trial: str = "generate") -> list[Entry]:
    peers = [Entry(p, p, "continuous" if p == CONTINUOUS else "generate", load, "rival") for p in PEERS]
    return [Entry(OURS, OURS, trial, load), *peers]


def _sizes(load: Load) -> str:
    return f"{len(load['prompts'][0])} + {load['lengths'][0]} tokens"


def _decode(loads: Loads, rows: int, ratio: float) -> Scenario:
    load = loads.batch(rows)
    floors = [
        Entry(label, "floor", "floor", {"rows": rows, "replayed": replayed}, "reference")
        for label, replayed in [("floor", False), ("floor, replayed", True)]
    ]
    title = f"decode, greedy, batch {rows}, {_sizes(load)}"
    return Scenario(title, "ms/step", _against_peers(load) + floors, Target("ratio", ratio))


def _decode_sampled(loads: Loads) -> Scenario:
    load = {**loads.batch(8), "sampling": _SAMPLING}
    title = f"decode, batch 8, top-p 0.9 without top-k, repetition penalty, {_sizes(load)}"
    return Scenario(title, "ms/step", _against_peers(load), Target("ratio", 1.31), same_tokens=False)


def _first_token(loads: Loads) -> Scenario:
    load = loads.batch(1, new_tokens=1)
    return Scenario(f"time to first token, {_sizes(load)}", "ms", _against_peers(load), Target("ratio", 1))


def _first_token_padded(loads: Loads) -> Scenario:
    """One token more than the usual prompt's bucket holds is our worst case."""
    load = loads.batch(1, Buckets().prompt(loads.args.prompt_tokens) + 1, new_tokens=1)
    return Scenario(f"time to first token, {_sizes(load)}", "ms", _against_peers(load), Target("ratio", 0.95))


def _engine(loads: Loads) -> Scenario:
    title = f"engine, 8 slots, {loads.args.requests} mixed requests"
    entries = _against_peers(loads.mixed(loads.args.requests), "engine")
    return Scenario(title, "tokens/s", entries)


def _engine_ragged(loads: Loads) -> Scenario:
    title = "engine, 8 slots, 12 ragged prompts of 30 to 2,000 tokens"
    entries = _against_peers(loads.ragged(12, 30, 2000), "engine")
    return Scenario(title, "tokens/s", entries, Target("ratio", 2.5))


def _engine_chat(loads: Loads) -> Scenario:
    load = loads.conversations(24, turns=4)
    trials = dict.fromkeys(STOCK, "chat_with_caches")
    trials |= {HABANA: "chat_from_scratch", CONTINUOUS: "chat_in_manager"}
    peers = [Entry(peer, peer, trials[peer], load, "rival") for peer in PEERS]
    entries = [Entry(OURS, OURS, "chat_in_engine", load), *peers]
    title = "engine, 8 slots, 24 conversations of four turns"
    return Scenario(title, "tokens/s", entries, Target("ratio", 3))


def _beam_search(loads: Loads) -> Scenario:
    load = {**loads.summary(), "beams": 4}
    peers = [Entry(peer, peer, "beam_search", load, "rival") for peer in PEERS if peer != CONTINUOUS]
    title = f"beam search, 4 beams, batch 1, {len(load['prompt'])} + {load['length']} tokens"
    return Scenario(title, "ms", [Entry(OURS, OURS, "beam_search", load), *peers], Target("ratio", 1.5))


def _served(loads: Loads) -> Scenario:
    # A server cannot be told to forget prompts, so there must be enough to push out the last round's.
    requests = max(loads.args.requests, 16)
    load = loads.mixed(requests)
    entries = [
        Entry("ours, served", SERVED, "served", load),
        Entry("ours, engine", OURS, "engine", load, "rival"),
    ]
    return Scenario(
        f"served over loopback, {requests} mixed requests at once", "tokens/s", entries, Target("ratio", 0.9)
    )


def _prefix(loads: Loads) -> Scenario:
    load = {"prefix": loads.prompt(1000), "endings": [loads.prompt(16, number) for number in (1, 2)]}
    entries = [
        Entry("ours, reused", OURS, "prefix", {**load, "reuse": True}),
        Entry("ours, cold", OURS, "prefix", {**load, "reuse": False}, "rival"),
    ]
    return Scenario("first token after a reused 1,000-token prefix", "ms", entries, Target("ratio", 5))


def _host_time(loads: Loads) -> Scenario:
    entries = [Entry(OURS, OURS, "host_time", {"prompts": loads.batch(64, 16)["prompts"]})]
    return Scenario("host time per engine step at 64 slots", "% of the step", entries, Target("under", 5))


def _grammar(loads: Loads) -> Scenario:
    load = loads.batch(8)
    entries = [
        Entry("ours, half with a schema", OURS, "engine", {**load, "schema": _ENDLESS_SCHEMA}),
        Entry("ours, none", OURS, "engine", load, "rival"),
    ]
    title = f"engine, batch 8, every second request held to a JSON schema, {_sizes(load)}"
    return Scenario(title, "ms/step", entries, Target("growth", 1.1), same_tokens=False)


def _capture(loads: Loads) -> Scenario:
    entries = [Entry(OURS, OURS, "capture", {"prompt": loads.prompt(16)})]
    return Scenario("capturing one graph, first replay included", "s", entries, Target("under", 5))


def _count(title: str, trial: str, load: Load, target: Target, metric: str = "count") -> Scenario:
    relative = target.kind == "ratio"
    emulator = trial in ("syncs", "ops")
    entries = [
        Entry(OURS, OURS, trial, load, "subject", emulator),
        Entry(HABANA, HABANA, trial, load, "rival" if relative else "reference", emulator),
    ]
    return Scenario(title, metric, entries, target, timed=False)


def _syncs(loads: Loads) -> Scenario:
    title = "blocking syncs per call, with EOS, stop strings and streaming on"
    return _count(title, "syncs", loads.batch(1, 32, 16), Target("at most", 3))


def _ops(loads: Loads) -> Scenario:
    title = "ops issued from Python per decode token"
    return _count(title, "ops", {"prompt": loads.prompt(32)}, Target("at most", 10))


def _lm_head(loads: Loads) -> Scenario:
    title = "positions through the LM head in prefill, per row"
    return _count(title, "lm_head", loads.batch(2, new_tokens=1), Target("at most", 1))


def _prefill_memory(loads: Loads) -> Scenario:
    title = "prefill's peak memory above weights and KV cache, 8 x 512 tokens"
    return _count(title, "prefill_memory", loads.batch(8, 512, 1), Target("ratio", 3), "MiB")


def _recompilations(loads: Loads) -> Scenario:
    title = "captures and recompilations over 200 mixed requests after warm-up, first 2 layers"
    entries = [Entry(OURS, OURS, "recompilations", loads.mixed(200), needs_emulator=True)]
    return Scenario(title, "count", entries, Target("at most", 0), timed=False)


def _speculation(loads: Loads, copying: bool, trial: str) -> Scenario:
    load = loads.chat(COPY_TASK if copying else OPEN_TASK)
    width = loads.args.prompt_lookup_num_tokens
    entries = [
        Entry("ours, prompt lookup", OURS, trial, {**load, "lookup": width}),
        Entry("ours, plain", OURS, trial, load, "rival"),
    ]
    what = "correcting a passage" if copying else "open-ended text"
    title = f"prompt lookup of {width} tokens, {trial}, batch 1, {what}"
    return Scenario(title, "ms/token", entries, Target("ratio", 2) if copying else None)


def _scaling(what: str, metric: str, trial: str, usual: int, load: Callable[[int], Any]) -> Scenario:
    entries = [
        Entry(f"ours, {10 * usual} {what}", OURS, trial, load(10 * usual)),
        Entry(f"ours, {usual} {what}", OURS, trial, load(usual), "rival"),
    ]
    return Scenario(f"ten times the {what}", metric, entries, same_tokens=False)


def _scale_prompt(loads: Loads) -> Scenario:
    load = partial(loads.batch, 1, new_tokens=1)
    return _scaling("prompt tokens", "ms/prompt token", "generate", loads.args.prompt_tokens, load)


def _scale_output(loads: Loads) -> Scenario:
    return _scaling("new tokens", "ms/step", "generate", loads.args.new_tokens, partial(loads.batch, 1, 0))


def _scale_requests(loads: Loads) -> Scenario:
    return _scaling("requests", "tokens/s", "engine", loads.args.requests, loads.mixed)


def _scale_admission(loads: Loads) -> Scenario:
    entries = [
        Entry("ours, 256 rows", OURS, "admission", {"rows": 256, "prefix_tokens": 4000}),
        Entry("ours, 26 rows", OURS, "admission", {"rows": 26, "prefix_tokens": 4000}, "rival"),
    ]
    title = "host time to admit a request with a shared 4,000-token prefix, 256 running rows against 26"
    return Scenario(title, "ms", entries, Target("growth", 1.5), same_tokens=False)


def _scale_depth(loads: Loads) -> Scenario:
    entries = [
        Entry("ours, 24 layers", EAGER_LAUNCHER, "eager_warmup", {"layers": 24}),
        Entry("ours, 2 layers", EAGER_LAUNCHER, "eager_warmup", {"layers": 2}, "rival"),
    ]
    title = "eager warm-up for twelve times the layers"
    return Scenario(title, "s", entries, Target("growth", 3), same_tokens=False)


Builders = dict[str, Callable[[Loads], Scenario]]

_GROUPED: dict[str, Builders] = {
    "speed": {
        # First, while no graph holds packed weights, so that its time includes the packing.
        "capture": _capture,
        "decode-1": partial(_decode, rows=1, ratio=0.97),
        "decode-8": partial(_decode, rows=8, ratio=1.02),
        "decode-sampled": _decode_sampled,
        "first-token": _first_token,
        "first-token-padded": _first_token_padded,
        "engine": _engine,
        "engine-ragged": _engine_ragged,
        "engine-chat": _engine_chat,
        "beam-search": _beam_search,
        "served": _served,
        "prefix": _prefix,
        "host-time": _host_time,
        "grammar": _grammar,
    },
    "speculation": {
        "lookup-copy": partial(_speculation, copying=True, trial="generate"),
        "lookup-open": partial(_speculation, copying=False, trial="generate"),
        "lookup-engine": partial(_speculation, copying=True, trial="engine"),
    },
    "scaling": {
        "scale-prompt": _scale_prompt,
        "scale-output": _scale_output,
        "scale-requests": _scale_requests,
        "scale-admission": _scale_admission,
        "scale-depth": _scale_depth,
    },
    "counts": {
        "syncs": _syncs,
        "ops": _ops,
        "lm-head": _lm_head,
        "prefill-memory": _prefill_memory,
        "recompilations": _recompilations,
    },
}

SCENARIOS: Builders = {name: build for group in _GROUPED.values() for name, build in group.items()}
GROUPS = {name: list(group) for name, group in _GROUPED.items()}
ON_RANDOM_MODEL = ("scale-admission", "scale-depth")
ON_BEAM_MODEL = ("beam-search",)
SECOND_MODEL = ("decode-1", "decode-8", "decode-sampled", "first-token", "prefill-memory")


def plan(args: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each model with the names of its scenarios."""
    if args.latest_python and not shutil.which(args.latest_python):
        raise UsageError(f"--latest_python: there is no program {args.latest_python}")
    check_folder("--model_name_or_path", args.model_name_or_path)
    check_folder("--second_model", args.second_model)
    check_folder("--beam_model", args.beam_model)
    wanted = _expand(args.only or ["counts", "speed", "speculation", "scaling"]) - _expand(args.skip or [])
    if not wanted:
        raise UsageError("--only and --skip leave no scenario")
    first = [name for name in SCENARIOS if name in wanted and name not in (*ON_BEAM_MODEL, *ON_RANDOM_MODEL)]
    second = []
    if args.second_model not in ("none", args.model_name_or_path):
        second = [name for name in first if name in SECOND_MODEL]
        first = [name for name in first if name != "prefill-memory"]
    shares = [
        (args.model_name_or_path, first),
        (args.second_model, second),
        (args.beam_model, [name for name in ON_BEAM_MODEL if name in wanted]),
        (RANDOM_MODEL, [name for name in ON_RANDOM_MODEL if name in wanted]),
    ]
    return [(model, names) for model, names in shares if names]


def _expand(names: list[str]) -> set[str]:
    return {scenario for name in names for scenario in GROUPS.get(name, [name])}
