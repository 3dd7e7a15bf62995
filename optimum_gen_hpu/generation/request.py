"""A call, checked and translated. Building one does no device work but to read the inputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import EosTokenCriteria
from transformers.generation.streamers import BaseStreamer

from optimum_gen_hpu import checks
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.execution.buckets import Buckets, doubling
from optimum_gen_hpu.execution.drafts.prediction_head import HeadDrafts
from optimum_gen_hpu.execution.drafts.speculation import PromptLookup, Speculation
from optimum_gen_hpu.execution.plans import Kept
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.models.inspect.code_needs import CodeNeeds
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.params import LONGEST_MATCH, check_range, checked_constraint
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.rows import Row, Variant
from optimum_gen_hpu.sampling.stop_strings import StopAutomaton
from optimum_gen_hpu.text.grammars.matcher import Matcher
from optimum_gen_hpu.text.grammars.source import GrammarSource

from . import processors, ranks
from .assistant import Assistant
from .cache_reuse import Turn
from .call import GenerateCall, Options
from .controls import ConfigReader, max_new_tokens
from .inputs import Prompts, pad_id, read_prompts
from .lora import LoraChoice
from .prompt_scores import PromptScores, Scorer
from .session import Session

# The beams' tables are small beside their logits, so one size serves most calls.
_SHORTEST_BEAMS = 512


@dataclass(frozen=True)
class BeamSettings:
    beams: int
    eos_count: int
    length_penalty: float
    early_stopping: bool | str  # or "never"

    @property
    def candidates(self) -> int:
        """So many that each beam can go on, even if each EOS is a candidate of every beam."""
        return max(2, 1 + self.eos_count) * self.beams


@dataclass(frozen=True)
class GenerateRequest:
    config: GenerationConfig
    options: Options
    prompts: Prompts
    rows: list[Row]
    automaton: StopAutomaton | None
    host_processors: processors.PythonObjects
    streamer: BaseStreamer | None
    kept: Kept
    scorer: Scorer | None
    beams: BeamSettings | None
    copies: int  # the rows of each prompt
    media: Sequence[Media | None] = ()  # by row, if any has some
    assistant: Assistant | None = None
    use_mtp: bool = False
    turn: Turn | None = None  # if the call can take and return a cache
    lora: LoraChoice | None = None
    matchers: Sequence[Matcher] = ()  # by row, with `structured_outputs`
    needs: CodeNeeds = dataclasses.field(default_factory=CodeNeeds)  # of a user's code, in this call

    @property
    def max_new_tokens(self) -> int:
        return self.rows[0].max_new_tokens

    @property
    def longest_prompt(self) -> int:
        return max(row.positions for row in self.rows)

    @property
    def reused(self) -> Sequence[int]:
        """By row, the leading tokens that come from the call's cache."""
        return self.turn.reuse.starts if self.turn and self.turn.reuse else [0] * len(self.rows)

    @property
    def longest_row(self) -> int:
        """The most columns that a row fills. Its last token takes none."""
        return self.longest_prompt + (self.max_new_tokens - 1) * (self.beams.beams if self.beams else 1)

    @property
    def drafts(self) -> int:
        """Drafts make rows advance unevenly, which nothing that needs a step per token can follow."""
        per_token = self.host_processors.names() or self.options.enable_latency_breakdown
        return 0 if per_token or self.kept.names or self.beams else self.drafts_wanted

    @property
    def drafts_wanted(self) -> int:
        return (
            self.assistant.drafts
            if self.assistant
            else self.options.prompt_lookup_num_tokens or int(self.use_mtp)
        )

    def speculation(
        self, runner: ModelRunner, buckets: Buckets, counters: PassCounters
    ) -> Speculation | None:
        if not self.drafts:
            return None
        if self.assistant is not None:
            return self.assistant.speculation(runner, buckets, self.rows, counters)
        if self.use_mtp:
            return Speculation(runner, HeadDrafts(runner, runner.step), counters)
        longest_match = getattr(self.config, "max_matching_ngram_size", None) or LONGEST_MATCH
        longest_match = checks.integer("max_matching_ngram_size", longest_match, 1, 64)
        return Speculation(runner, PromptLookup(runner, self.drafts, longest_match), counters)

    @property
    def chunk_size(self) -> int | None:
        return getattr(self.config, "prefill_chunk_size", None) or None

    def with_options(self, **changes: Any) -> "GenerateRequest":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def variant(self) -> Variant:
        variant = Variant.of(self.rows)
        if self.beams is not None:
            variant = dataclasses.replace(
                variant,
                beams=self.beams.beams,
                candidates=self.beams.candidates,
                beam_length=doubling(self.max_new_tokens, _SHORTEST_BEAMS),
            )
        return dataclasses.replace(
            variant,
            stop_table=self.automaton.size if self.automaton else 0,
            keep_scores=bool(self.kept.names),
            drafts=self.drafts,
            masked=bool(self.matchers),
        )


def make_request(
    model: PreTrainedModel,
    call: GenerateCall,
    options: Options,
    session: Session,
    runtime: Runtime,
    counters: PassCounters,
) -> GenerateRequest:
    config = call.config
    vocab_size = versions.text_config(model.config).vocab_size
    if getattr(config, "prefill_chunk_size", None):
        check_range("prefill_chunk_size", config.prefill_chunk_size)
    if config.max_time is not None:
        checks.number("max_time", config.max_time, 0)
    _check_logprobs(model, call, options)
    beams = _beam_settings(call)
    stand_ins = processors.stand_ins_for(call)
    prompts, suppressed = read_prompts(model, call, stand_ins.tensors(), runtime, counters)
    width = prompts.ids.real.shape[1]
    inside_config, outside_config = processors.split_config(call)
    own_eos = any(type(c) is EosTokenCriteria for c in call.named.get("stopping_criteria", ()))
    reader = ConfigReader(inside_config, options, vocab_size, stop_at_eos=not (options.ignore_eos or own_eos))
    new_tokens = max_new_tokens(model, call, prompts)
    rows = reader.rows(prompts, call.copies, new_tokens, lambda: ranks.shared_seed(model))
    rows = [stand_ins.apply(row, suppressed, width, vocab_size) for row in rows]
    automaton = _automaton(call, session, vocab_size)
    if automaton is not None:
        rows = [dataclasses.replace(row, stop_state=automaton.state_after(row.history)) for row in rows]
    with runtime.launch():
        python_side = processors.PythonObjects(model, call, outside_config, prompts, new_tokens, runtime)
    scorer: Scorer | None = stand_ins.no_speech_scorer(width)
    if options.prompt_logprobs is not None:
        scorer = PromptScores(prompts.ids, options.prompt_logprobs, pad_id(config))
    constraint = options.structured_outputs
    return GenerateRequest(
        config=config,
        options=options,
        prompts=prompts,
        rows=rows,
        automaton=automaton,
        host_processors=python_side,
        streamer=call.named.get("streamer"),
        kept=_kept(model, call),
        scorer=scorer,
        beams=beams,
        copies=call.copies,
        use_mtp=call.use_mtp and not options.prompt_lookup_num_tokens,
        matchers=() if constraint is None else _matchers(constraint, call, rows, session),
    )


def _kept(model: PreTrainedModel, call: GenerateCall) -> Kept:
    config = call.config
    names = tuple(name for name in ("scores", "logits") if getattr(config, f"output_{name}"))
    # Whisper's own generate() would fetch each row of each step by itself.
    return Kept(names if config.return_dict_in_generate else (), on_host=model.config.model_type == "whisper")


def _beam_settings(call: GenerateCall) -> BeamSettings | None:
    if not call.has_beams:
        return None
    config = call.config
    beams = checks.integer("num_beams", config.num_beams, 2)
    checks.integer("num_return_sequences", config.num_return_sequences, 1, beams)
    eos = checks.id_list(config.eos_token_id)
    penalty = checks.number(
        "length_penalty", 1 if config.length_penalty is None else config.length_penalty, -1e30
    )
    return BeamSettings(beams, len(eos), penalty, config.early_stopping or False)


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


def _matchers(given: object, call: GenerateCall, rows: Sequence[Row], session: Session) -> list[Matcher]:
    """One for each row. The new tokens are taken as a text of their own, as their reader decodes them."""
    constraint = checked_constraint(given)
    if "tokenizer" not in call.named:
        raise ValueError("`structured_outputs` needs the model's tokenizer: pass `tokenizer=` to generate().")
    if not rows[0].stop_ids:
        raise ValueError(
            "`structured_outputs` ends a text with EOS, so it needs an `eos_token_id`, and no `ignore_eos`."
        )
    for name in ("forced_bos_token_id", "forced_eos_token_id"):
        if getattr(call.config, name) is not None:
            raise ValueError(f"`structured_outputs` chooses every token, so it needs `{name}=None`.")
    grammar = session.grammars(call.named["tokenizer"]).compile(GrammarSource.of(constraint))
    return [grammar.matcher(row.stop_ids, begins_text=True) for row in rows]
