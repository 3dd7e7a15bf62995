"""`structured_outputs` in `generate()`."""

from collections.abc import Sequence

from optimum_gen_hpu.params import checked_constraint
from optimum_gen_hpu.sampling.rows import Row
from optimum_gen_hpu.text.grammars.matcher import Matcher
from optimum_gen_hpu.text.grammars.source import GrammarSource

from .call import GenerateCall
from .session import Session


def make_matchers(given: object, call: GenerateCall, rows: Sequence[Row], session: Session) -> list[Matcher]:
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
