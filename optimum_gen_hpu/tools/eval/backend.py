"""lm-eval's three kinds of request, answered by the engine as the `hf` back end would answer them."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import has_bos_prefix, postprocess_generated_text, resolve_max_length

import optimum_gen_hpu
from optimum_gen_hpu.errors import Notices
from optimum_gen_hpu.params import SamplingParams

from .gen_kwargs import GenerationSettings
from .model_args import load_as_hf_would, start_with
from .runner import RequestRunner, TokenRequest

if TYPE_CHECKING:
    from lm_eval.api.instance import Instance
    from transformers import PreTrainedModel

    from optimum_gen_hpu.engine.engine import Engine
    from optimum_gen_hpu.engine.outputs import RequestOutput

NAME = "optimum-gen-hpu"

# The texts that key lm-eval's cache, if there are any; the context's ids; the continuation's ids.
Pair = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model(NAME)
class EngineLM(TemplateLM):
    """Takes the `hf` back end's usual arguments, and `Engine`'s. It is warmed up when this returns."""

    def __init__(self, pretrained: str | PreTrainedModel | None = None, **model_args: Any) -> None:
        super().__init__()
        self._args = start_with({"pretrained": pretrained, **model_args})
        self._notices = Notices()
        self.model, self.tokenizer = load_as_hf_would(self._args)
        self.config = self.model.config
        self.max_length: int = self._args.max_length or resolve_max_length(self.config, self.tokenizer)
        # lm-eval puts its own counters on this device, and reads them back at once.
        self._device = "cpu"
        self._runner = RequestRunner(self.model, self.tokenizer, self._args, self.max_length)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: Mapping[str, Any], additional_config: Mapping[str, Any] | None = None
    ) -> EngineLM:
        """lm-eval always passes a batch size and a device, so those in `model_args` come first."""
        return cls(**{**(additional_config or {}), **arg_dict})

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: Mapping[str, Any] | None = None
    ) -> EngineLM:
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    @property
    def engine(self) -> Engine:
        return self._runner.engine

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        candidates = (self._args.prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id)
        for token_id in candidates:
            if token_id is not None:
                return token_id
        raise ValueError("The tokenizer has neither a BOS nor an EOS token: pass `prefix_token_id`.")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval stores this in its results, under `config`."""
        runtime = optimum_gen_hpu.init()
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": str(self.model.dtype),
            "model_revision": self._args.revision,
            "device_name": runtime.device_name,
            "emulated": runtime.emulated,
        }

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = dict(self._args.chat_template_args or {})
        if self._args.enable_thinking is not None:
            options["enable_thinking"] = self._args.enable_thinking
        options["add_generation_prompt"] = add_generation_prompt
        options["continue_final_message"] = not add_generation_prompt
        try:
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options)
        except jinja2.TemplateError:
            others = [message for message in chat_history if message["role"] != "system"]
            text = self.tokenizer.apply_chat_template(others, tokenize=False, **options)
        self._notices.say("the chat template refuses a system message, so that is left out.")
        return text

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._args.enable_thinking:
            raise ValueError("`enable_thinking` is for generation tasks, but this one scores continuations.")
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: Sequence[Pair], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        scores = [(0.0, False)] * len(requests)

        def keep(index: int, output: RequestOutput) -> None:
            texts = requests[index][0]
            scores[index] = _score(output)
            if texts is not None:
                self.cache_hook.add_partial("loglikelihood", texts, scores[index])

        scoring = [self._scoring_request(context, continuation) for _, context, continuation in requests]
        self._runner.run(scoring, keep, "Running loglikelihood requests", disable_tqdm)
        return scores

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners: list[int] = []
        scoring: list[TokenRequest] = []
        for document, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(document)
                scoring.append(self._scoring_request(*utils.make_disjoint_window(window)))
        windows = collections.Counter(owners)
        parts: list[list[float]] = [[] for _ in requests]

        def keep(index: int, output: RequestOutput) -> None:
            document = owners[index]
            parts[document].append(_score(output)[0])
            if len(parts[document]) == windows[document]:
                total = math.fsum(parts[document])
                self.cache_hook.add_partial("loglikelihood_rolling", requests[document].args, total)

        self._runner.run(scoring, keep, "Running loglikelihood_rolling windows", disable_tqdm)
        return [math.fsum(scores) for scores in parts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        config = self.model.generation_config
        settings = [GenerationSettings(request.args[1], config) for request in requests]
        texts = [""] * len(requests)

        def keep(index: int, output: RequestOutput) -> None:
            texts[index] = self._reply(output.token_ids, settings[index].until)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        contexts = (request.args[0] for request in requests)
        generating = list(map(self._generation_request, contexts, settings))
        self._runner.run(generating, keep, "Running generate_until requests", disable_tqdm)
        return texts

    def _encode(self, text: str, prefix: str | None) -> list[int]:
        """A text that already begins with `prefix`, as a chat template's may, gets no BOS token."""
        is_bare = has_bos_prefix(text, prefix) or self._args.add_bos_token is False
        return self.tokenizer.encode(text, add_special_tokens=not is_bare)

    def _scoring_request(self, context: list[int], continuation: list[int]) -> TokenRequest:
        if not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"A continuation must have from 1 to `max_length={self.max_length}` tokens, but the one "
                f"after {self.tokenizer.decode(context[-8:])!r} has {len(continuation)}."
            )
        # lm-eval moves a context's last spaces into the continuation, which may leave the context empty.
        context = context or [self.prefix_token_id]
        prompt = self._last(context + continuation, self.max_length + 1)
        start = len(prompt) - len(continuation)
        params = SamplingParams(max_tokens=0, temperature=0, prompt_logprobs=1, prompt_logprobs_start=start)
        return TokenRequest(prompt, params)

    def _generation_request(self, context: str, settings: GenerationSettings) -> TokenRequest:
        room = self.max_length - settings.new_tokens
        if room < 1:
            raise ValueError(
                f"`max_gen_toks={settings.new_tokens}` leaves no room for a context "
                f"in `max_length={self.max_length}`."
            )
        ids = self._encode(context, self.tokenizer.bos_token) or [self.prefix_token_id]
        prompt = self._last(ids, room)
        return TokenRequest(prompt, settings.params(len(prompt), self.max_length))

    def _last(self, ids: list[int], count: int) -> list[int]:
        if len(ids) > count:
            self._notices.say(f"some contexts lose their beginning, to fit `max_length={self.max_length}`.")
        return ids[-count:]

    def _reply(self, ids: list[int], until: list[str]) -> str:
        """Decode with the tokenizer, since the engine's own text lacks its clean-up of spaces."""
        marker = self._args.think_end_token
        if isinstance(marker, int) and marker in ids:
            ids = ids[len(ids) - ids[::-1].index(marker) :]
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if self.tokenizer.eos_token:
            until = [*until, self.tokenizer.eos_token]
        if isinstance(marker, int):
            return postprocess_generated_text(text.lstrip(), until, None)
        return postprocess_generated_text(text, until, marker)


def _score(output: RequestOutput) -> tuple[float, bool]:
    """The continuation's log-probability, and whether greedy search would have made it."""
    scored = [entry for entry in output.prompt_logprobs or () if entry is not None]
    is_greedy = all(entry.token_id in entry.top for entry in scored)
    return math.fsum(entry.logprob for entry in scored), is_greedy
