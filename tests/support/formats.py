"""A small chat template and a tokenizer of bytes for each tool format, and replies as models write them."""

import functools
import json

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<pad>", "<bos>", "<eos>"]
_TOOLS = "{% if tools %}tools:{{ tools | tojson }}<eos>{% endif %}"
_EACH_CALL = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
_END = "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
_ONE_CALL = "{% if loop.length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
_SWITCH = "{% if enable_thinking is false %}<think></think>\n{% elif begins %}<think>\n{% endif %}"
_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_PAIRS = "{% for k, v in c.function.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"
_COMMA = "{{ '' if loop.last else ',' }}{% endfor %}"
_FIRST, _LAST, _IF_END = "{% if loop.first %}", "{% if loop.last %}", "{% endif %}"
# Each is a small imitation of one family's way to write a call.
_CALLS = {
    "hermes": "<tool_call>{{ c.function | tojson }}</tool_call>",
    "llama": f'{_ONE_CALL}{{"name": "{_NAME}", "parameters": {_JSON} }}',
    "mistral list": _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ c.function | tojson }}"
    "{{ ']' if loop.last }}",
    "mistral": f"{_NINE}[TOOL_CALLS]{_NAME}[ARGS]{_JSON}",
    "gpt-oss": f"{_ONE_CALL} to={_NAME}<|channel|><|message|>{_JSON}",
    "xml": f"<tool_call>\n<function={_NAME}>\n{_PAIRS}<parameter={{{{ k }}}}>\n{_RAW}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "glm": f"<tool_call>{_NAME}{_PAIRS}<arg_key>{{{{ k }}}}</arg_key><arg_value>{_RAW}</arg_value>"
    "{% endfor %}</tool_call>",
    "typed": f'{_FIRST}<‖calls>{_IF_END}<‖invoke name="{_NAME}">{_PAIRS}<‖value name="{{{{ k }}}}" '
    f'string="{{{{ (v is string) | tojson }}}}">{_RAW}</‖value>{{% endfor %}}</‖invoke>'
    f"{_LAST}</‖calls>{_IF_END}",
    "nested": f'‖<invoke name="{_NAME}">{{{{ nested(c.function.arguments) }}}}‖</invoke>',
    "gemma": f"<|call>call:{_NAME}{{{{ literal(c.function.arguments) }}}}<call|>",
    "python": f"{_FIRST}<|calls|>[{_IF_END}{_NAME}({_PAIRS}{{{{ k }}}}="
    f"{{{{ ([v] | string)[1:-1] }}}}{_COMMA})"
    "{{ ']<|done|>' if loop.last else ', ' }}",
    "kimi": f"{_FIRST}<|calls|>{_IF_END}<|call|>{{{{ c.id }}}}<|args|>{_JSON}<|done|>",
    "deepseek": f"{_FIRST}<|calls|>{_IF_END}<|call|>function<|sep|>{_NAME}\n```json\n"
    "{{ '' + c.function.arguments }}\n```<|done|>",
}
_MACROS = {
    "nested": "{% macro nested(v) %}{% if v is mapping %}{% for k, x in v.items() %}‖<{{ k }}>{{ nested(x) }}"
    "‖</{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}"
    "{{ nested({'item': x}) }}{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
    "gemma": "{% macro literal(v) %}{% if v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:"
    "{{ literal(x) }}" + _COMMA + "}{% elif v is string %}<|q|>{{ v }}<|q|>{% elif v is iterable %}["
    "{% for x in v %}{{ literal(x) }}" + _COMMA + "]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}",
}
TEMPLATES = {name: _MACROS.get(name, "") + _TOOLS + _EACH_CALL + call + _END for name, call in _CALLS.items()}
TEMPLATES["hermes"] += _SWITCH
TEMPLATES["mistral"] += "{# [THINK][/THINK] #}"
TEMPLATES["deepseek"] = TEMPLATES["deepseek"].replace(_TOOLS, "")
for _name, _thought in (("glm", "<hm>%s</hm>"), ("gemma", "<|channel>thought\n%s<channel|>")):
    _shown = "{% if m.thinking %}" + _thought % "{{ m.thinking }}" + "{% endif %}{{ m.content }}"
    TEMPLATES[_name] = TEMPLATES[_name].replace("{{ m.content }}", _shown)
TEMPLATES["described"] = "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}assistant:"
# These are ordinary added tokens, and the others are special.
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MARKERS = {
    "hermes": _ADDED,
    "llama": ["<|python_tag|>", "<|eom_id|>"],
    "mistral list": ["[TOOL_CALLS]"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    "gpt-oss": [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")],
    "xml": _ADDED[2:],
    "glm": [*_ADDED[2:], "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<hm>", "</hm>"],
    "typed": ["‖"],
    "nested": ["‖"],
    "gemma": ["<|call>", "<call|>", "<|q|>", "<|channel>", "<channel|>"],
    "python": ["<|calls|>", "<|done|>"],
    "kimi": ["<|calls|>", "<|call|>", "<|args|>", "<|done|>"],
    "deepseek": ["<|calls|>", "<|call|>", "<|sep|>", "<|done|>"],
    "described": [],
}
REASONING = ["hermes", "mistral", "gpt-oss", "glm", "gemma"]
BY_PAIRS = ["xml", "glm", "typed", "nested", "gemma", "python"]  # these write each argument by itself
# Without tokens, nothing would tell these formats' marks from a value's text.
NEEDS_TOKENS = ["nested", "gemma"]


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


def _as_the_template_writes(name, reasoning, content, calls):
    made = [
        {
            "id": f"functions.{tool}:{number}",
            "function": {"name": tool, "arguments": text if name == "deepseek" else json.loads(text)},
        }
        for number, (tool, text) in enumerate(calls)
    ]
    reply = {"role": "assistant", "content": content, "thinking": reasoning, "tool_calls": made}
    return tokenizer_for(name).apply_chat_template([reply], tokenize=False)[len("assistant:") : -len("<eos>")]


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
    if name in _CALLS and name not in ("hermes", "llama", "mistral", "mistral list"):
        return _as_the_template_writes(name, reasoning, content, calls)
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
