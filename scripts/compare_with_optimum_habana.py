#!/usr/bin/env python
"""Times optimum-habana's own loop and ours on one model and one device, and compares their tokens."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optimum_gen_hpu

PROMPT = "The lighthouse keeper climbed the stairs and"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_name_or_path", required=True, help="a Llama-like model")
    parser.add_argument("--device", choices=["auto", "hpu", "cpu"], default="auto")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--max_new_tokens", type=int, default=100)
    parser.add_argument("--n_iterations", type=int, default=5)
    parser.add_argument("--output_dir", type=Path, required=True)
    return parser.parse_args()


def measure(generate: Callable[[], Any], iterations: int) -> tuple[list[list[int]], float]:
    """The tokens, and the median seconds of a call after one to warm up."""
    tokens = generate().tolist()
    seconds = []
    for _ in range(iterations):
        started = time.perf_counter()
        generate().tolist()
        seconds.append(time.perf_counter() - started)
    return tokens, statistics.median(seconds)


def main() -> None:
    args = parse_arguments()
    runtime = optimum_gen_hpu.init(args.device, mode="lazy")
    from habana_frameworks.torch.hpu import wrap_in_hpu_graph
    from optimum.habana.transformers.modeling_utils import adapt_transformers_to_gaudi
    from transformers import AutoModelForCausalLM, AutoTokenizer

    adapt_transformers_to_gaudi()
    name = args.model_name_or_path
    model = wrap_in_hpu_graph(AutoModelForCausalLM.from_pretrained(name).to(runtime.device))
    inputs = AutoTokenizer.from_pretrained(name)([PROMPT] * args.batch_size, return_tensors="pt")
    options = {
        **inputs.to(runtime.device),
        **dict.fromkeys(["lazy_mode", "hpu_graphs", "limit_hpu_graphs", "trim_logits", "reuse_cache"], True),
        **{"ignore_eos": True, "do_sample": False, "pad_token_id": 0, "max_new_tokens": args.max_new_tokens},
    }
    their_tokens, their_seconds = measure(lambda: model.generate(**options), args.n_iterations)
    model.clear_cache()
    optimum_gen_hpu.enable(model)
    our_tokens, our_seconds = measure(lambda: model.generate(**options), args.n_iterations)
    produced = args.batch_size * args.max_new_tokens
    report = {
        "device": runtime.device_name,
        "emulated": runtime.emulated,
        "same_tokens": our_tokens == their_tokens,
        "tokens_per_second": {"optimum-habana": produced / their_seconds, "ours": produced / our_seconds},
    }
    args.output_dir.mkdir(parents=True, exist_ok=True)
    (args.output_dir / "comparison.json").write_text(json.dumps(report, indent=4))
    print(json.dumps(report, indent=4))
    if not report["same_tokens"]:
        raise SystemExit("The two loops chose different tokens.")


if __name__ == "__main__":
    main()
