"""A call, checked and translated. Building one does no device work but to read the inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from transformers.generation import EosTokenCriteria

from .. import checks
from ..decoding.row import Row, Variant
from ..decoding.stop_strings import StopAutomaton
from ..params import LONGEST_MATCH
from ..runtime import Counters
from ..runtime.device import Runtime
from . import processors, ranks
from .call import GenerateCall
from .lengths import max_new_tokens
from .options import Options
from .prompts import Prompts, read_prompts
from .rows import RowBuilder
from .session import Session


@dataclass
class GenerateRequest:
    config: Any
    options: Options
    prompts: Prompts
    rows: list[Row]
    automaton: StopAutomaton | None
    outside: processors.Outside
    streamer: Any

    @property
    def max_new_tokens(self) -> int:
        return self.rows[0].max_new_tokens

    @property
    def longest_prompt(self) -> int:
        return max(row.prompt_positions for row in self.rows)

    @property
    def drafts(self) -> int:
        """Drafts make rows advance unevenly, which nothing that needs a step per token can follow."""
        per_token = self.outside.names() or self.options.enable_latency_breakdown
        return 0 if per_token or self.keeps_scores else self.options.prompt_lookup_num_tokens

    @property
    def keeps_scores(self) -> bool:
        return self.returns("scores") or self.returns("logits")

    def variant(self) -> Variant:
        longest_match = getattr(self.config, "max_matching_ngram_size", None) or LONGEST_MATCH
        return Variant.of(
            self.rows,
            stop_table=self.automaton.size if self.automaton else 0,
            keep_scores=self.keeps_scores,
            longest_match=self.drafts and checks.integer("max_matching_ngram_size", longest_match, 1, 64),
        )

    def returns(self, name: str) -> bool:
        """Whether the output holds "scores" or "logits"."""
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{name}"))


def make_request(
    model: Any, call: GenerateCall, options: Options, session: Session, runtime: Runtime, counters: Counters
) -> GenerateRequest:
    config, vocab_size = call.config, model.config.vocab_size
    if config.max_time is not None:
        checks.number("max_time", config.max_time, 0)
    if options.logprobs is not None and not config.return_dict_in_generate:
        raise ValueError("`logprobs` needs `return_dict_in_generate=True`.")
    if options.logprobs is not None and model.config.model_type == "whisper":
        raise ValueError("`logprobs` is not supported for Whisper, whose generate() would drop them.")
    prompts, suppressed = read_prompts(model, call, processors.suppressor_tensors(call), runtime, counters)
    inside_config, outside_config = processors.split_config(call)
    builder = RowBuilder(inside_config, options, vocab_size, max_new_tokens(model, call, prompts))
    own_eos = any(type(c) is EosTokenCriteria for c in call.named.get("stopping_criteria", ()))
    rows = builder.build(prompts, not (options.ignore_eos or own_eos), lambda: ranks.shared_seed(model))
    rows = processors.with_suppressors(rows, call, suppressed, prompts.ids.real.shape[1], vocab_size)
    automaton = _automaton(call, session, vocab_size)
    if automaton is not None:
        rows = [dataclasses.replace(row, stop_state=automaton.state_after(row.history)) for row in rows]
    with runtime.launch():
        python_side = processors.Outside(model, call, outside_config, prompts, runtime)
    return GenerateRequest(config, options, prompts, rows, automaton, python_side, call.named.get("streamer"))


def _automaton(call: GenerateCall, session: Session, vocab_size: int) -> StopAutomaton | None:
    strings = checks.strings("stop_strings", call.config.stop_strings)
    if not strings:
        return None
    if "tokenizer" not in call.named:
        raise ValueError("`stop_strings` needs the model's tokenizer: pass `tokenizer=` to generate().")
    return session.automaton(call.named["tokenizer"], strings, vocab_size)
