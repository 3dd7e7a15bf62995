"""A finished submission's token counts and times. The times have WebLLM's names."""

from typing import Any

from optimum_gen_hpu.engine.outputs import Completion

from .submission import Submission


def usage(submission: Submission) -> dict[str, Any]:
    outputs = [submission.outputs[position].outputs for position in range(len(submission.prompts))]
    firsts = [group[0] for group in outputs]
    samples = [sample for group in outputs for sample in group]
    prompt = sum(sample.prompt_tokens for sample in firsts)
    completion = sum(sample.completion_tokens for sample in samples)
    per_token = _time_per_token(samples)
    extra: dict[str, Any] = {
        "e2e_latency_s": submission.ended - submission.arrived,
        # The engine's clock starts once the prompt is tokenized and queued.
        "time_to_first_token_s": submission.queued
        - submission.arrived
        + (firsts[0].time_to_first_token_s or 0),
        "time_per_output_token_s": per_token,
        "prefill_tokens_per_s": _prefill_rate(firsts),
        "decode_tokens_per_s": 1 / per_token if per_token else None,
    }
    if submission.prompts[0].params.enable_latency_breakdown:
        extra["latencyBreakdown"] = _breakdown(samples)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(sample.cached_tokens for sample in firsts)},
        "extra": extra,
    }


def _time_per_token(samples: list[Completion]) -> float | None:
    gaps = sum(max(sample.completion_tokens - 1, 0) for sample in samples)
    seconds = sum(
        (sample.time_per_output_token_s or 0) * (sample.completion_tokens - 1) for sample in samples
    )
    return seconds / gaps if gaps else None


def _prefill_rate(samples: list[Completion]) -> float | None:
    """Neither reused tokens nor time in the queue count."""
    tokens = sum(sample.prompt_tokens - sample.cached_tokens for sample in samples)
    seconds = sum((sample.time_to_first_token_s or 0) - (sample.queue_time_s or 0) for sample in samples)
    return tokens / seconds if seconds > 0 else None


def _breakdown(samples: list[Completion]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = {}
    for sample in samples:
        for stage, seconds in (sample.latency_breakdown or {}).items():
            joined.setdefault(stage, []).extend(seconds)
    return joined
