"""A small chat template and a tokenizer of bytes for each tool format, and replies as models write them."""

import functools
import json

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<pad>", "<bos>", "<eos>"]
_TOOLS = "{% if tools %}tools:{{ tools | tojson }}<eos>{% endif %}"
_EACH_CALL = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
_END = "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}>{% endif %}"
_ONE_CALL = "{% if loop.length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think></think>\n{% elif begins %}<think>\n{% endif %}"
_CALLS = {
    "hermes": "<tool_call>{{ c.function | tojson }}</tool_call>",
    "llama": _ONE_CALL
    + '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }} }',
    "mistral list": _NINE + "[TOOL_CALLS][{{ c.function | tojson }}]",
    "mistral": _NINE + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
    "gpt-oss": _ONE_CALL
    + " to={{ c.function.name }}<|channel|><|message|>{{ c.function.arguments | tojson }}",
}
TEMPLATES = {name: _TOOLS + _EACH_CALL + call + _END for name, call in _CALLS.items()}
TEMPLATES["hermes"] += _SWITCH
TEMPLATES["mistral"] += "{# [THINK][/THINK] #}"
TEMPLATES["described"] = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}>"
# Qwen's are ordinary added tokens, and the others' are special.
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MARKERS = {
    "hermes": _ADDED,
    "llama": ["<|python_tag|>", "<|eom_id|>"],
    "mistral list": ["[TOOL_CALLS]"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    "gpt-oss": [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")],
    "described": [],
}
REASONING = ["hermes", "mistral", "gpt-oss"]


def byte_tokenizer(merges=()):
    pieces = (
        SPECIAL + [letter for _, letter in sorted(bytes_to_unicode().items())] + list(map("".join, merges))
    )
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


@functools.cache
def tokenizer_for(name, has_tokens=True):
    """Without `has_tokens`, its markers are spelt in ordinary text."""
    words = byte_tokenizer([("{", '"'), ('"', "}"), ("}", "}"), (">", "Ċ"), ("Ċ", "Ċ"), ('"', ":")])
    words.add_special_tokens({"pad_token": "<pad>", "bos_token": "<bos>"})
    for marker in _MARKERS[name] if has_tokens else ():
        is_special = marker not in _ADDED
        words.add_tokens(
            [AddedToken(marker, special=is_special, normalized=False)], special_tokens=is_special
        )
    words.chat_template = TEMPLATES[name]
    return words


def line_breaks(words):
    """After one, JSON may be indented, and a random model would go on with that until its tokens run out."""
    return [token for piece, token in words.get_vocab().items() if "Ċ" in piece or "č" in piece]


def written(name, reasoning="", content="", calls=()):
    """`calls` are pairs of a name and its arguments' text."""
    if name == "gpt-oss":
        messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
        messages += (
            [f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}"] if content else []
        )
        header = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s"
        return "<|end|><|start|>assistant".join(messages + [header % call for call in calls])
    thought = f"[THINK]{reasoning}[/THINK]" if name == "mistral" else f"<think>\n{reasoning}\n</think>\n\n"
    text = (thought if reasoning else "") + content
    key = "parameters" if name == "llama" else "arguments"
    objects = [f'{{"name": {json.dumps(tool)}, "{key}": {arguments}}}' for tool, arguments in calls]
    if not calls:
        return text
    if name == "llama":
        return text + ("<|python_tag|>" if content else "") + "; ".join(objects)
    if name == "mistral list":
        return f"{text}[TOOL_CALLS] [{', '.join(objects)}]"
    if name == "mistral":
        return text + "".join("[TOOL_CALLS]%s[ARGS]%s" % call for call in calls)  # noqa: UP031
    return text + "\n" * bool(content) + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)
