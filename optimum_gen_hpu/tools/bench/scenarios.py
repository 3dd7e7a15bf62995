"""The benchmark's scenarios, and which of them each model runs."""

import argparse
from collections.abc import Callable
from functools import partial

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.execution.buckets import Buckets

from .loads import Loads
from .spec import CONTINUOUS, HABANA, OURS, PEERS, SERVED, STOCK, Entry, Load, Scenario


def _against_peers(load: Load, trial: str = "generate") -> list[Entry]:
    peers = [Entry(p, p, "continuous" if p == CONTINUOUS else "generate", load, "rival") for p in PEERS]
    return [Entry(OURS, OURS, trial, load), *peers]


def _sizes(load: Load) -> str:
    return f"{len(load['prompts'][0])} + {load['lengths'][0]} tokens"


def _decode(loads: Loads, rows: int) -> Scenario:
    load = loads.batch(rows)
    floors = [
        Entry(label, "floor", "floor", {"rows": rows, "replayed": replayed}, "reference")
        for label, replayed in [("floor", False), ("floor, replayed", True)]
    ]
    return Scenario(f"decode, greedy, batch {rows}, {_sizes(load)}", "ms/step", _against_peers(load) + floors)


def _decode_sampled(loads: Loads) -> Scenario:
    load = {**loads.batch(8), "sampling": {"top_p": 0.9, "repetition_penalty": 1.2}}
    title = f"decode, batch 8, top-p 0.9 without top-k, repetition penalty, {_sizes(load)}"
    return Scenario(title, "ms/step", _against_peers(load), same_tokens=False)


def _first_token(loads: Loads, padded: bool) -> Scenario:
    """The padded prompt has one token more than the usual one's bucket holds, which is our worst case."""
    usual = loads.args.prompt_tokens
    load = loads.batch(1, Buckets().prompt(usual) + 1 if padded else usual, new_tokens=1)
    return Scenario(f"time to first token, {_sizes(load)}", "ms", _against_peers(load))


def _engine(loads: Loads) -> Scenario:
    title = f"engine, 8 slots, {loads.args.requests} mixed requests"
    return Scenario(title, "tokens/s", _against_peers(loads.mixed(loads.args.requests), "engine"))


def _engine_ragged(loads: Loads) -> Scenario:
    title = "engine, 8 slots, 12 ragged prompts of 30 to 2,000 tokens"
    return Scenario(title, "tokens/s", _against_peers(loads.ragged(12, 30, 2000), "engine"))


def _engine_chat(loads: Loads) -> Scenario:
    load = loads.conversations(24, turns=4)
    trials = dict.fromkeys(STOCK, "turns_with_caches")
    trials |= {HABANA: "turns_from_scratch", CONTINUOUS: "turns_in_manager"}
    peers = [Entry(peer, peer, trials[peer], load, "rival") for peer in PEERS]
    entries = [Entry(OURS, OURS, "turns_in_engine", load), *peers]
    return Scenario("engine, 8 slots, 24 conversations of four turns", "tokens/s", entries)


def _beam_search(loads: Loads) -> Scenario:
    load = {**loads.summary(), "beams": 4}
    peers = [Entry(peer, peer, "beam_search", load, "rival") for peer in PEERS if peer != CONTINUOUS]
    title = f"beam search, 4 beams, batch 1, {len(load['prompt'])} + {load['length']} tokens"
    return Scenario(title, "ms", [Entry(OURS, OURS, "beam_search", load), *peers])


def _served(loads: Loads) -> Scenario:
    # A server cannot be told to forget prompts, so there must be enough to push out the last round's.
    requests = max(loads.args.requests, 16)
    load = loads.mixed(requests)
    entries = [
        Entry("ours, served", SERVED, "served", load),
        Entry("ours, engine", OURS, "engine", load, "rival"),
    ]
    return Scenario(f"served over loopback, {requests} mixed requests at once", "tokens/s", entries)


def _count(title: str, trial: str, load: Load, metric: str = "count", on_emulator: bool = False) -> Scenario:
    entries = [
        Entry(OURS, OURS, trial, load, "subject", on_emulator),
        Entry(HABANA, HABANA, trial, load, "rival", on_emulator),
    ]
    return Scenario(title, metric, entries, timed=False)


def _syncs(loads: Loads) -> Scenario:
    title = "blocking syncs per call, with EOS, stop strings and streaming on"
    return _count(title, "syncs", loads.batch(1, 32, 16), on_emulator=True)


def _ops(loads: Loads) -> Scenario:
    title = "ops issued from Python per decode token"
    return _count(title, "ops", {"prompt": loads.prompt(32)}, on_emulator=True)


def _lm_head(loads: Loads) -> Scenario:
    title = "positions through the LM head in prefill, per row"
    return _count(title, "lm_head", loads.batch(2, new_tokens=1))


def _prefill_memory(loads: Loads) -> Scenario:
    title = "prefill's peak memory above weights and KV cache, 8 x 512 tokens"
    return _count(title, "prefill_memory", loads.batch(8, 512, 1), "MiB")


GROUPS: dict[str, dict[str, Callable[[Loads], Scenario]]] = {
    "speed": {
        "decode-1": partial(_decode, rows=1),
        "decode-8": partial(_decode, rows=8),
        "decode-sampled": _decode_sampled,
        "first-token": partial(_first_token, padded=False),
        "first-token-padded": partial(_first_token, padded=True),
        "engine": _engine,
        "engine-ragged": _engine_ragged,
        "engine-chat": _engine_chat,
        "beam-search": _beam_search,
        "served": _served,
    },
    "counts": {"syncs": _syncs, "ops": _ops, "lm-head": _lm_head, "prefill-memory": _prefill_memory},
}
SCENARIOS = {name: build for group in GROUPS.values() for name, build in group.items()}
_ON_SECOND_MODEL = ("decode-1", "decode-8", "decode-sampled", "first-token", "prefill-memory")


def plan(args: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each model with the names of the scenarios that the flags select for it."""
    wanted = _expand(args.only or list(GROUPS)) - _expand(args.skip or [])
    if not wanted:
        raise UsageError("--only and --skip leave no scenario")
    first = [name for name in SCENARIOS if name in wanted and name != "beam-search"]
    second = []
    if args.second_model not in ("none", args.model_name_or_path):
        second = [name for name in first if name in _ON_SECOND_MODEL]
        first = [name for name in first if name != "prefill-memory"]
    shares = [
        (args.model_name_or_path, first),
        (args.second_model, second),
        (args.beam_model, ["beam-search"] if "beam-search" in wanted else []),
    ]
    return [(model, names) for model, names in shares if names]


def _expand(names: list[str]) -> set[str]:
    return {scenario for name in names for scenario in GROUPS.get(name, [name])}
