"""What to make of a field that a request's object does not declare."""

import re
from collections.abc import Iterable

# A refused field passes with one of its listed values, which ask for nothing. Clients often send those.
Refused = dict[str, list[object]]

NO_BEARING = {
    *("metadata", "user", "safety_identifier", "service_tier", "speed", "store", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"),
}
# Ignoring one of these would change the answer, so a body refuses it unless its protocol declares it.
CHANGES_THE_ANSWER: Refused = {
    # OpenAI's
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logprobs": [False],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["none"],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Those of one route, which are sent to another by mistake
    **{name: ["", []] for name in ("prompt", "messages", "input", "instructions", "system", "documents")},
    **{name: [{}] for name in ("text", "reasoning", "thinking", "output_config", "chat_template_kwargs")},
    "previous_response_id": [],
    "continue_final_message": [False],
    "include_reasoning": [True],
    # vLLM's
    "chat_template": [],
    "guided_json_object": [False],
    "guided_whitespace_pattern": [],
    "kv_transfer_params": [{}],
    "length_penalty": [1],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "media_io_kwargs": [{}],
    "mm_processor_kwargs": [{}],
    "prompt_embeds": [],
    "repetition_detection": [],
    "return_tokens_as_token_ids": [False],
    "structural_tag": [],
    "thinking_token_budget": [],
    "truncation_side": ["left"],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    # SGLang's, some of which its router adds to each request
    **{name: [] for name in ("ebnf", "json_schema", "regex", "stop_regex", "lora_path")},
    "no_stop_trim": [False],
    "return_hidden_states": [False],
    "separate_reasoning": [True],
    "stream_reasoning": [True],
    # Other servers'
    "do_sample": [True],
    "enable_thinking": [],
    "grammar": [""],
    "mirostat": [0],
    "num_beams": [1],
    "top_a": [0],
    "typical_p": [1],
}
# Each lists what APIs call one setting.
_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "max_length", "n_predict"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences", "stop_strings"),
    ("repetition_penalty", "repeat_penalty"),
    ("seed", "random_seed"),
    ("parameters", "input_schema"),
)
_SHORTEST_MISSPELT = 4  # any two shorter names are alike
LONGEST_NAME = 64


class KnownNames:
    """Finds the field that a near miss stands for: one typo, another case or another API's name for it."""

    def __init__(self, names: Iterable[str]) -> None:
        known = sorted(names)
        self._by_letters = {_letters(name): name for name in known}
        for synonyms in _SYNONYMS:
            if ours := next(filter(known.__contains__, synonyms), None):
                self._by_letters = dict.fromkeys(map(_letters, synonyms), ours) | self._by_letters
        self._by_variant = {variant: name for name in known for variant in _variants(_letters(name))}

    def meant_by(self, name: str) -> str | None:
        letters = _letters(name[:LONGEST_NAME])
        alike = (self._by_variant.get(variant) for variant in _variants(letters))
        return self._by_letters.get(letters) or next(filter(None, alike), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _variants(letters: str) -> list[str]:
    """Two words share one of these if a letter is added, left out or changed, or if two are swapped."""
    if len(letters) < _SHORTEST_MISSPELT:
        return [letters]
    return [letters, *(letters[:place] + letters[place + 1 :] for place in range(len(letters)))]
