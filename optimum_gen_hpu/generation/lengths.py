"""How many tokens a call may produce."""

from typing import Any

from transformers import PretrainedConfig
from transformers.generation import MaxLengthCriteria

from optimum_gen_hpu import checks
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.models.inspect.description import NotCapturable
from optimum_gen_hpu.models.positions import position_limit
from optimum_gen_hpu.params import RANGES

from .call import GenerateCall
from .inputs import Prompts


def max_new_tokens(model: Any, call: GenerateCall, prompts: Prompts) -> int:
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


def _check_positions(model: Any, call: GenerateCall, prompts: Prompts, longest: int, new: int) -> None:
    limit = position_limit(model.config)
    if limit is None:
        return
    if longest + new - call.spare_positions > limit:
        if not call.is_plain(model):  # transformers only warns, and an EOS may well come in time
            raise NotCapturable(f"`max_new_tokens` reaches past the model's {limit} positions")
        raise ValueError(
            f"The prompt's {longest} tokens plus {new} new tokens exceed the model's {limit} positions."
        )
    if prompts.source and model.main_input_name == "input_ids" and max(prompts.source.lengths) > limit:
        raise ValueError(
            f"The encoder's input of {max(prompts.source.lengths)} tokens exceeds "
            f"the model's {limit} positions."
        )
