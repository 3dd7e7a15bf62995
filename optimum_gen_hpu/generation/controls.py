"""Translates a generation config into a call's length and the controls that its rows are built from."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.generation import MaxLengthCriteria

from optimum_gen_hpu import checks
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.families import position_limit
from optimum_gen_hpu.params import RANGES, check_range
from optimum_gen_hpu.sampling.rows import Controls, Row, RowBuilder

from .call import GenerateCall, Options
from .inputs import Prompts


def max_new_tokens(model: PreTrainedModel, call: GenerateCall, prompts: Prompts) -> int:
    """`max_length` bounds the output's width, so it counts padding, as in transformers."""
    config = call.config
    width = prompts.fed.real.shape[1] + prompts.unfed_ids
    longest = max(prompts.fed.lengths)
    own = [c.max_length for c in call.named.get("stopping_criteria", ()) if type(c) is MaxLengthCriteria]
    embeds_stand_apart = width != prompts.ids.real.shape[1]
    if own:  # it takes the place of the one that transformers would build
        new = max(own[0] - prompts.ids.real.shape[1], 1)
    elif config.max_new_tokens is not None:
        RANGES["max_tokens"].check("max_new_tokens", config.max_new_tokens)
        new = int(config.max_new_tokens)
    elif call.default_max_length and not (versions.DEFAULT_LENGTH_COUNTS_EMBEDS and embeds_stand_apart):
        new = default_new_tokens(model.config, width)
    else:
        new = checks.integer("max_length", config.max_length, 1) - width
        if new < 1:
            raise ValueError(
                f"The prompt has {width} tokens, which leaves no room within "
                f"`max_length={config.max_length}`. Set `max_new_tokens`."
            )
    _check_positions(model, call, prompts, longest, new)
    return new


def default_new_tokens(config: PretrainedConfig, width: int) -> int:
    """As in transformers: 20, or as many as the model has positions for."""
    limit = position_limit(config)
    return 20 if limit is None else max(min(20, limit - width), 1)


def _check_positions(
    model: PreTrainedModel, call: GenerateCall, prompts: Prompts, longest: int, new: int
) -> None:
    limit = position_limit(model.config)
    if limit is None:
        return
    if longest + new - call.spare_positions > limit:
        # transformers only warns, and an EOS may well come in time.
        if prompts.source or not call.is_plain(model):
            raise Refusal(f"`max_new_tokens` reaches past the model's {limit} positions")
        raise ValueError(
            f"The prompt's {longest} tokens plus {new} new tokens exceed the model's {limit} positions."
        )
    if prompts.source and model.main_input_name == "input_ids" and max(prompts.source.lengths) > limit:
        if any(hasattr(module, "make_weights") for module in model.modules()):  # as M2M100's table grows
            raise Refusal(f"the encoder's input reaches past the model's {limit} positions")
        raise ValueError(
            f"The encoder's input of {max(prompts.source.lengths)} tokens exceeds "
            f"the model's {limit} positions."
        )


# The config's options that the step computes, each with the processor that transformers builds for it,
# in transformers' order.
IN_GRAPH = {
    "sequence_bias": "SequenceBiasLogitsProcessor",
    "repetition_penalty": "RepetitionPenaltyLogitsProcessor",
    "no_repeat_ngram_size": "NoRepeatNGramLogitsProcessor",
    "bad_words_ids": "NoBadWordsLogitsProcessor",
    "min_length": "MinLengthLogitsProcessor",
    "min_new_tokens": "MinNewTokensLengthLogitsProcessor",
    "forced_bos_token_id": "ForcedBOSTokenLogitsProcessor",
    "forced_eos_token_id": "ForcedEOSTokenLogitsProcessor",
    "suppress_tokens": "SuppressTokensLogitsProcessor",
    "begin_suppress_tokens": "SuppressTokensAtBeginLogitsProcessor",
    "temperature": None,
    "top_k": None,
    "top_p": None,
    "min_p": None,
    "renormalize_logits": None,
}


class ConfigReader:
    """Checks the options that the step computes, and builds the sampler's rows from them."""

    def __init__(
        self, config: GenerationConfig, options: Options, vocab_size: int, stop_at_eos: bool
    ) -> None:
        self._config = config
        self._seed = options.seed
        self._vocab_size = vocab_size
        eos = self._known_ids("eos_token_id")
        controls = Controls(
            temperature=self._temperature(),
            top_k=self._value("top_k", 0),
            top_p=self._value("top_p", 1),
            min_p=self._value("min_p", 0),
            repetition_penalty=self._value("repetition_penalty", 1),
            frequency_penalty=options.frequency_penalty,
            presence_penalty=options.presence_penalty,
            no_repeat_ngram_size=self._value("no_repeat_ngram_size", 0),
            logit_bias=options.logit_bias,
            sequence_bias=self._sequence_bias(),
            bad_words=self._bad_words(eos),
            stop_ids=eos if stop_at_eos else (),
            banned_early=eos,
            suppressed=self._known_ids("suppress_tokens"),
            suppressed_first=self._known_ids("begin_suppress_tokens"),
            forced_first=checks.token_ids("forced_bos_token_id", config.forced_bos_token_id, vocab_size),
            forced_last=checks.token_ids("forced_eos_token_id", config.forced_eos_token_id, vocab_size),
            renormalized=config.renormalize_logits is True,
        )
        self._builder = RowBuilder(controls, vocab_size)

    def rows(
        self, prompts: Prompts, copies: int, max_new_tokens: int, fresh_seed: Callable[[], int]
    ) -> list[Row]:
        histories = prompts.ids.lists()
        seeds = self._seeds(len(histories), copies, fresh_seed)
        return [
            self._builder.build(
                history,
                fed,
                fewest=self._fewest(fed + prompts.unfed_ids),
                most=max_new_tokens,
                seed=seed,
                index=sample,
            )
            for history, fed, (seed, sample) in zip(histories, prompts.fed.lengths, seeds, strict=True)
        ]

    def _value(self, name: str, neutral: float) -> Any:
        value = getattr(self._config, name)
        return neutral if value is None else value

    def _known_ids(self, name: str) -> list[int]:
        """Here an id outside the vocabulary is no mistake: -1 is a common way to say "none"."""
        ids = [checks.integer(name, token, -(2**31)) for token in checks.id_list(getattr(self._config, name))]
        return [token for token in ids if 0 <= token < self._vocab_size]

    def _temperature(self) -> float:
        """Here `do_sample` chooses greedy search, and sampling at 0 is an error, as in transformers."""
        temperature = self._value("temperature", 1)
        check_range("temperature", temperature)
        if not self._config.do_sample:
            return 0.0
        return checks.number("temperature", temperature, 0, above=True)

    def _fewest(self, fed: int) -> int:
        """The fewest new tokens after a prompt of `fed` tokens."""
        by_length = checks.integer("min_length", self._value("min_length", 0), 0) - fed
        new = self._value("min_new_tokens", max(by_length, 0))
        RANGES["min_tokens"].check("min_new_tokens", new)
        return int(new)

    def _seeds(self, rows: int, copies: int, fresh_seed: Callable[[], int]) -> list[tuple[int, int]]:
        """With one seed, each prompt gets what it would alone; its return sequences still differ."""
        if self._seed is None:
            base = fresh_seed() if self._config.do_sample else 0
            return [(base, i) for i in range(rows)]
        seeds = checks.as_list(self._seed)
        if len(seeds) == rows:
            return [(seed, 0) for seed in seeds]
        if len(seeds) not in (1, rows // copies):
            raise ValueError(f"`seed` must be one integer or one per row ({rows}), but has {len(seeds)}.")
        return [(seeds[i // copies % len(seeds)], i % copies) for i in range(rows)]

    def _sequence_bias(self) -> dict[tuple[int, ...], float]:
        entries = self._config.sequence_bias or {}
        pairs = entries.items() if isinstance(entries, dict) else entries
        try:
            biases = {tuple(ids): bias for ids, bias in pairs}
        except (TypeError, ValueError):
            raise ValueError("`sequence_bias` must pair lists of token ids with numbers.") from None
        name = "sequence_bias"
        return {self._sequence(name, ids): checks.bias(name, bias) for ids, bias in biases.items()}

    def _bad_words(self, eos: list[int]) -> list[tuple[int, ...]]:
        words = self._config.bad_words_ids or []
        if not isinstance(words, Sequence) or not all(isinstance(word, list | tuple) for word in words):
            raise ValueError("`bad_words_ids` must be a list of lists of token ids.")
        # transformers lets a lone EOS through.
        return [
            self._sequence("bad_words_ids", word) for word in words if len(word) != 1 or word[0] not in eos
        ]

    def _sequence(self, name: str, ids: Sequence[int]) -> tuple[int, ...]:
        if not ids:
            raise ValueError(f"`{name}` holds an empty sequence.")
        return checks.token_ids(name, ids, self._vocab_size)
