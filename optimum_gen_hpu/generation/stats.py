"""What a call did."""

from dataclasses import dataclass, field

from optimum_gen_hpu.runtime import PassCounters


@dataclass
class GenerationStats(PassCounters):
    """`model.generation_stats`. Counts hold for a card too; times hold only for the device that ran."""

    new_tokens: list[int] = field(default_factory=list)  # per row, its EOS included
    finish_reasons: list[str] = field(default_factory=list)  # per row: "stop", "length" or "time"
    decode_steps: int = 0  # launched after prefill, a surplus one included
    time_to_first_token_s: float | None = None
    time_per_output_token_s: float | None = None
    latency_breakdown: dict[str, list[float]] | None = None  # seconds per token and sampler stage
    graphs_held: int = 0
    cache_bytes: int = 0
    emulated: bool = False
    delegated: str | None = None  # why the parent class ran the call; it keeps no counts or times
    other_graphs_held: int = 0  # the sampler's; `graphs_held` counts forward passes
    cached_tokens: list[int] = field(default_factory=list)  # per row: taken from a cache that was passed in
