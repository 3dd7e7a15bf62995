"""What a run prints and writes.

Other people's scripts parse this. So optimum-habana's lines come first, under its labels, and a
measurement always has digits on both sides of a decimal point and no exponent.
"""

import argparse
import json
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.loading import LoadedModel
from optimum_gen_hpu.tools.run.timed_run import RunResult, TimedCall

_MEMORY = {"Memory allocated": "InUse", "Max memory allocated": "MaxInUse", "Total memory available": "Limit"}


def prepare_folder(flag: str, folder: str) -> None:
    """Fail before the run, not after it."""
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{flag}: cannot create {folder}: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{flag}: cannot write to {folder}")


def write_results(folder: str, result: RunResult, loaded: LoadedModel) -> None:
    calls = result.shown_calls
    results = {
        **_figures(result),
        # One-element lists, because optimum-habana's CI reads output[0][0].
        "input": [[prompt] for call in calls for prompt in call.prompts],
        "output": [[text] for call in calls for text in call.texts],
        "new_tokens": [count for call in calls for count in call.stats.new_tokens],
        "finish_reasons": [reason for call in calls for reason in call.stats.finish_reasons],
        "latency_breakdown": calls[-1].stats.latency_breakdown,
        "delegated": calls[-1].stats.delegated,
        "model_classes": loaded.settings.classes,
        "device": loaded.runtime.device_name,
        "emulated": loaded.runtime.emulated,
    }
    text = json.dumps(results, ensure_ascii=False, indent=4)
    Path(folder, "results.json").write_text(text + "\n", encoding="utf-8")


def print_batch(number: int, call: TimedCall) -> None:
    rule = "-" * 50
    print(
        rule,
        f"Batch n°{number}",
        f"Input: {call.prompts}",
        f"Output: {call.texts}",
        rule,
        sep="\n",
        flush=True,
    )


def print_outputs(call: TimedCall) -> None:
    texts = call.texts
    per_prompt = len(texts) // len(call.prompts)
    print("\nInput/outputs:")
    for row, prompt in enumerate(call.prompts):
        print(f"input {row + 1}: {(prompt,)}")
        for index, text in enumerate(texts[row * per_prompt : (row + 1) * per_prompt]):
            print(f"output {row + 1}.{index + 1}: {(text,)}")
        print()


def print_stats(result: RunResult, loaded: LoadedModel, args: argparse.Namespace) -> None:
    rows = _original_rows(result, loaded, args.show_graphs_count) | _added_rows(result, loaded)
    lines = [f"{label:35} = {value}" for label, value in rows.items()]
    if args.dataset_name:
        lines.insert(1, f"Total runtime for dataset: {result.timed_s:.3f}")
    else:
        lines.insert(0, "Input embeds" if args.input_embeds else "Input tokens")
    rule = "-" * max(map(len, lines))
    print("Stats:", rule, *lines, rule, sep="\n")


def _figures(result: RunResult) -> dict[str, Any]:
    calls = result.timed_calls
    generated = sum(sum(call.stats.new_tokens) for call in calls)
    return {
        "throughput": result.requested_tokens / result.timed_s,
        "avg_first_token_latency": fmean(call.first_token_s for call in calls),
        "avg_rest_token_latency": fmean(call.rest_token_s for call in calls),
        "avg_e2e_latency": fmean(call.end_to_end_s for call in calls),
        "generated_tokens": generated,
        "generated_throughput": generated / result.timed_s,
        "warmup_graph_captures": sum(call.stats.graph_captures for call in result.warmup_calls),
        "graph_captures": sum(call.stats.graph_captures for call in calls),
        "graph_replays": sum(call.stats.graph_replays for call in calls),
        "blocking_syncs": sum(call.stats.blocking_syncs for call in calls),
    }


def _original_rows(result: RunResult, loaded: LoadedModel, show_graphs_count: bool) -> dict[str, object]:
    figures = _figures(result)
    rows: dict[str, object] = {
        "Throughput (including tokenization)": f"{figures['throughput']:.3f} tokens/second",
        "Average first token latency": f"{figures['avg_first_token_latency'] * 1000:.3f} ms",
        "Average rest token latency": f"{figures['avg_rest_token_latency'] * 1000:.3f} ms",
        "Average end to end latency": f"{figures['avg_e2e_latency'] * 1000:.3f} ms",
    }
    if show_graphs_count:
        rows["Number of HPU graphs"] = result.timed_calls[-1].stats.graphs_held
    memory = loaded.runtime.memory_stats()
    rows |= {label: f"{memory[key] / 2**30:.2f} GB" for label, key in _MEMORY.items()}
    rows["Graph compilation duration"] = f"{result.warmup_s:.3f} seconds"
    return rows


def _added_rows(result: RunResult, loaded: LoadedModel) -> dict[str, object]:
    figures = _figures(result)
    rows: dict[str, object] = {
        "Tokens generated": figures["generated_tokens"],
        "Generated tokens per second": f"{figures['generated_throughput']:.3f}",
        "Graph captures in warm-up": figures["warmup_graph_captures"],
        "Graph captures in timed calls": figures["graph_captures"],
        "Graph replays in timed calls": figures["graph_replays"],
        "Blocking syncs in timed calls": figures["blocking_syncs"],
    }
    for stage, seconds in (result.timed_calls[-1].stats.latency_breakdown or {}).items():
        if seconds:
            rows[f"Average {stage}"] = f"{fmean(seconds) * 1000:.3f} ms"
    if reason := result.timed_calls[-1].stats.delegated:
        rows["Run by the parent class's loop"] = reason
    emulated = "yes: times and memory are this CPU's, not a Gaudi's" if loaded.runtime.emulated else "no"
    return rows | {
        "Model classes": loaded.settings.classes,
        "Device": loaded.runtime.device_name,
        "Emulated": emulated,
    }
