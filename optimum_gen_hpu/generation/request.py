"""A call, checked and translated. Building one does no device work but to read the inputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel
from transformers.generation import EosTokenCriteria

from .. import checks, compat
from ..decoding.plans import Chunk
from ..decoding.rows import Row
from ..decoding.stop_strings import StopAutomaton
from ..decoding.variant import Variant
from ..models.media import Media
from ..params import LONGEST_MATCH, check_range
from ..runtime import PassCounters
from ..runtime.device import Runtime
from . import processors, ranks
from .call import GenerateCall
from .controls import ConfigReader
from .inputs import Prompts, read_prompts
from .lengths import max_new_tokens
from .options import Options
from .session import Session


@dataclass
class GenerateRequest:
    config: Any
    options: Options
    prompts: Prompts
    rows: list[Row]
    automaton: StopAutomaton | None
    outside: processors.PythonObjects
    streamer: Any
    media: Sequence[Media | None] = ()  # by row, if any has some

    @property
    def max_new_tokens(self) -> int:
        return self.rows[0].max_new_tokens

    @property
    def longest_prompt(self) -> int:
        return max(row.positions for row in self.rows)

    @property
    def drafts(self) -> int:
        """Drafts make rows advance unevenly, which nothing that needs a step per token can follow."""
        per_token = self.outside.names() or self.options.enable_latency_breakdown
        return 0 if per_token or self.keeps_scores else self.options.prompt_lookup_num_tokens

    @property
    def keeps_scores(self) -> bool:
        return self.returns("scores") or self.returns("logits")

    @property
    def chunk_size(self) -> int | None:
        return getattr(self.config, "prefill_chunk_size", None) or None

    def variant(self) -> Variant:
        longest_match = getattr(self.config, "max_matching_ngram_size", None) or LONGEST_MATCH
        return dataclasses.replace(
            Variant.of(self.rows),
            stop_table=self.automaton.size if self.automaton else 0,
            keep_scores=self.keeps_scores,
            drafts=self.drafts,
            longest_match=checks.integer("max_matching_ngram_size", longest_match, 1, 64)
            if self.drafts
            else 0,
        )

    def with_targets(self, chunk: Chunk) -> Chunk:
        """The chunk, with the tokens that the call wants it to score."""
        if self.options.prompt_logprobs is None:
            return chunk
        return chunk.scoring(self.rows[chunk.slot].history, first=1)

    def returns(self, name: str) -> bool:
        """Whether the output holds "scores" or "logits"."""
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{name}"))


def make_request(
    model: Any,
    call: GenerateCall,
    options: Options,
    session: Session,
    runtime: Runtime,
    counters: PassCounters,
) -> GenerateRequest:
    config = call.config
    vocab_size = compat.text_config(model.config).vocab_size
    if getattr(config, "prefill_chunk_size", None):
        check_range("prefill_chunk_size", config.prefill_chunk_size)
    if config.max_time is not None:
        checks.number("max_time", config.max_time, 0)
    _check_logprobs(model, call, options)
    prompts, suppressed = read_prompts(model, call, processors.suppressor_tensors(call), runtime, counters)
    inside_config, outside_config = processors.split_config(call)
    own_eos = any(type(c) is EosTokenCriteria for c in call.named.get("stopping_criteria", ()))
    reader = ConfigReader(inside_config, options, vocab_size, stop_at_eos=not (options.ignore_eos or own_eos))
    new_tokens = max_new_tokens(model, call, prompts)
    rows = reader.rows(prompts, new_tokens, lambda: ranks.shared_seed(model))
    rows = processors.with_suppressors(rows, call, suppressed, prompts.ids.real.shape[1], vocab_size)
    automaton = _automaton(call, session, vocab_size)
    if automaton is not None:
        rows = [dataclasses.replace(row, stop_state=automaton.state_after(row.history)) for row in rows]
    with runtime.launch():
        python_side = processors.PythonObjects(model, call, outside_config, prompts, new_tokens, runtime)
    return GenerateRequest(config, options, prompts, rows, automaton, python_side, call.named.get("streamer"))


def _check_logprobs(model: PreTrainedModel, call: GenerateCall, options: Options) -> None:
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(options, name) is None:
            continue
        if not call.config.return_dict_in_generate:
            raise ValueError(f"`{name}` needs `return_dict_in_generate=True`.")
        if model.config.model_type == "whisper":
            raise ValueError(f"`{name}` is not supported for Whisper, whose generate() would drop them.")
    is_embedded = "inputs_embeds" in call.model_inputs and not model.config.is_encoder_decoder
    if options.prompt_logprobs is not None and is_embedded:
        raise ValueError("`prompt_logprobs` needs a prompt of ids, but the call passes `inputs_embeds`.")


def _automaton(call: GenerateCall, session: Session, vocab_size: int) -> StopAutomaton | None:
    strings = checks.strings("stop_strings", call.config.stop_strings)
    if not strings:
        return None
    if "tokenizer" not in call.named:
        raise ValueError("`stop_strings` needs the model's tokenizer: pass `tokenizer=` to generate().")
    return session.automaton(call.named["tokenizer"], strings, vocab_size)
