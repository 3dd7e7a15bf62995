"""Sets up a call's drafts: from prompt lookup, or from its `assistant_model`."""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedModel

from optimum_gen_hpu import checks
from optimum_gen_hpu.cache.groups import DEFAULT_BLOCK_SIZE
from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.buckets import DEFAULT_CHUNK_SIZE, Buckets
from optimum_gen_hpu.execution.drafts.backoff import Backoff
from optimum_gen_hpu.execution.drafts.draft_model import DraftModel, DraftShapes
from optimum_gen_hpu.execution.drafts.speculation import Speculation
from optimum_gen_hpu.execution.prefill_shapes import PrefillShapes
from optimum_gen_hpu.execution.runner import ModelRunner
from optimum_gen_hpu.execution.step_shapes import StepShapes
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.backends.select import check_model, generating_model
from optimum_gen_hpu.models.families import is_sharded
from optimum_gen_hpu.params import DEFAULT_ASSISTANT_TOKENS, MAX_DRAFT_TOKENS
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.rows import Row

from .call import GenerateCall
from .session import Session

_STOCK_DEFAULT = 20  # which transformers cuts short where the assistant is unsure


class Assistant(NamedTuple):
    backend: ModelBackend
    drafts: int
    backoffs: dict[int, Backoff]  # by `drafts`; they last from call to call

    def speculation(
        self, runner: ModelRunner, buckets: Buckets, rows: Sequence[Row], counters: PassCounters
    ) -> Speculation:
        proposer = self._proposer(runner, buckets)
        backoff = self.backoffs.setdefault(self.drafts, Backoff(proposer.counts, proposer.draft_cost))
        backoff.start_call(sum(row.positions for row in rows), rows[0].max_new_tokens)
        return Speculation(runner, proposer, counters, backoff)

    def _proposer(self, runner: ModelRunner, buckets: Buckets) -> DraftModel:
        backend = self.backend
        size = runner.size
        paged = bool(size.blocks)
        columns = backend.max_length if paged else min(size.capacity, backend.max_length or size.capacity)
        # Where it catches up depends on the text, so few buckets keep the recipes few.
        coarse = Buckets(buckets.step, columns, coarse=True)
        widest = min(DEFAULT_CHUNK_SIZE, columns or DEFAULT_CHUNK_SIZE)
        heads = backend.query_heads if backend.uses_our_attention else 0
        prefills = PrefillShapes(coarse, widest, DEFAULT_CHUNK_SIZE, query_heads=heads)
        steps = None
        if paged:
            own = Buckets(buckets.step, columns)
            steps = StepShapes(
                own,
                DEFAULT_BLOCK_SIZE,
                backend.uses_our_attention,
                backend.windows_read[0],
                drafts=self.drafts,
            )
        return DraftModel(runner, backend, self.drafts, DraftShapes(prefills, steps))


def find_assistant(
    model: PreTrainedModel, call: GenerateCall, session: Session, runtime: Runtime
) -> Assistant | None:
    """Raises Refusal if only a parent's loop can use the call's `assistant_model`."""
    given = {  # in transformers' order of precedence
        "prompt_lookup_num_tokens": call.options.get("prompt_lookup_num_tokens"),
        "use_mtp": call.use_mtp,
        "assistant_model": "assistant_model" in call.named,
    }
    asked = list(filter(given.get, given))
    for name in asked[1:]:
        session.notices.say(f"`{name}` has no effect beside `{asked[0]}`.")
    if asked != ["assistant_model"]:
        return None
    assistant = generating_model(call.named["assistant_model"])
    try:
        if reason := _mismatch(model, assistant, call, runtime):
            raise Refusal(reason)
        check_model(assistant)
        backend = session.assistant_backend(assistant, runtime)
    except Refusal as refusal:
        raise Refusal(f"the step cannot run `assistant_model` ({refusal})") from None
    if backend.needs.exact_passes:
        raise Refusal(f"the step cannot run `assistant_model` ({backend.needs.exact_passes})")
    if not backend.takes_back_drafts:
        raise Refusal("the step cannot run `assistant_model` (its recurrent layers cannot take back a draft)")
    return Assistant(backend, _draft_count(assistant, call), session.backoffs)


def _mismatch(
    model: PreTrainedModel, assistant: PreTrainedModel, call: GenerateCall, runtime: Runtime
) -> str | None:
    sizes = {versions.text_config(each.config).vocab_size for each in (model, assistant)}
    if "assistant_tokenizer" in call.named or len(sizes) > 1:
        return "it has another vocabulary"
    if assistant.device.type != runtime.device.type:
        return f"it is on {assistant.device}"
    if is_sharded(assistant):
        return "it is sharded"
    if not model.config.is_encoder_decoder and not assistant.config.is_encoder_decoder:
        return None
    if assistant.config.model_type != model.config.model_type or not assistant.config.is_encoder_decoder:
        return "it is another kind of model"
    return (
        "the call gives its encoder no input"
        if {"encoder_outputs", "inputs_embeds"} & call.model_inputs.keys()
        else None
    )


def _draft_count(assistant: PreTrainedModel, call: GenerateCall) -> int:
    count = call.keywords.get("num_assistant_tokens")
    if count is None:
        stored = (config.num_assistant_tokens for config in (assistant.generation_config, call.config))
        # transformers' schedules write other numbers back, and not always whole ones.
        chosen = (int(value) for value in stored if value not in (None, _STOCK_DEFAULT))
        count = next(chosen, DEFAULT_ASSISTANT_TOKENS)
    return min(checks.integer("num_assistant_tokens", count, 1), MAX_DRAFT_TOKENS)
