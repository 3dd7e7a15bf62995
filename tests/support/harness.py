"""Small local tasks for lm-eval, and ways to run them. The oracle process imports this."""

import json
import shutil
import string
from unittest import mock

import transformers
from tokenizers import Tokenizer, decoders, models, processors

from .models import VOCAB

TASKS = ["choice", "completion", "perplexity", "reply"]
_LONG = "the miller ground the oats, and then he went to the inn by the river, where the rain kept him until"
DOCUMENTS = [
    {"text": "The capital of France is", "choices": ["Paris", "a large dog", "Rome"], "gold": 0},
    {"text": "Water freezes when it is ", "choices": ["hot and loud", "cold"], "gold": 1},
    {"text": f"On Monday {_LONG}", "choices": ["a", "b", "noon"], "gold": 2},
    {"text": "One, two, three,", "choices": ["four", "table", "nine hundred"], "gold": 0},
    {"text": "A", "choices": ["cat", "the"], "gold": 0},
]
TEXTS = [document["text"] for document in DOCUMENTS]
_ANSWER = "{{choices[gold]}}"
_CONFIGS = {
    "choice": ("multiple_choice", "acc_norm", {"doc_to_choice": "choices", "doc_to_target": "gold"}),
    "completion": ("loglikelihood", "perplexity", {"doc_to_target": _ANSWER}),
    "perplexity": ("loglikelihood_rolling", "bits_per_byte", {"doc_to_text": "", "doc_to_target": "text"}),
    "reply": (
        "generate_until",
        "exact_match",
        {"doc_to_target": _ANSWER, "generation_kwargs": {"until": [".", "k", "in"], "max_gen_toks": 12}},
    ),
}
_LOADER = f"""\
import datasets

def load(**_):
    return datasets.DatasetDict(test=datasets.Dataset.from_list({DOCUMENTS!r}))
"""
# It has no place for a system message.
_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    "[{{ m.role[0] }}]{{ m.content }}{% endfor %}{% if add_generation_prompt %}[a]{{ cue }}{% endif %}"
)


def write_tasks(folder):
    (folder / "documents.py").write_text(_LOADER)
    for name, (kind, metric, extra) in _CONFIGS.items():
        config = {"task": name, "output_type": kind, "test_split": "test", "doc_to_text": "text", **extra}
        config["metric_list"] = [{"metric": metric}]
        lines = [f"{key}: {json.dumps(value)}" for key, value in config.items()]
        (folder / f"{name}.yaml").write_text("\n".join([*lines, "custom_dataset: !function documents.load"]))
    return str(folder)


def with_tokenizer(model_folder, folder):
    """A copy of a tiny model, with a tokenizer of letters and a few pairs that puts BOS first."""
    shutil.copytree(model_folder, folder, dirs_exist_ok=True)
    merges = [("t", "h"), ("th", "e"), ("i", "n"), (" ", "a")]
    tokens = ["<pad>", "<s>", "</s>", *map("".join, merges), *" \n.,[]", *string.ascii_letters]
    tokens += [f"{number:02}" for number in range(VOCAB - len(tokens))]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def hf(**model_args):
    from lm_eval.models.huggingface import HFLM

    return HFLM(device="cpu", **model_args)


def evaluate(model, tasks_folder, tasks=TASKS, **options):
    """By task: the metrics, and every answer of the model."""
    from lm_eval import evaluator
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks_folder, include_defaults=False)
    with mock.patch.object(evaluator, "add_env_info"):  # it runs pip, which takes seconds
        results = evaluator.simple_evaluate(
            model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options
        )
    return {
        task: (metrics_of(results, task), [sample["resps"] for sample in results["samples"][task]])
        for task in tasks
    }


def metrics_of(results, task):
    named = results["results"][task].items()
    return {name: float(value) for name, value in named if "," in name and "stderr" not in name}


def ask(model, kind, arguments):
    from lm_eval.api.instance import Instance

    return getattr(model, kind)([Instance(kind, {}, args, index) for index, args in enumerate(arguments)])


def replies(model, **gen_kwargs):
    return ask(model, "generate_until", [(text, {"max_gen_toks": 10, **gen_kwargs}) for text in TEXTS])


def leaves(value):
    """Nested results as one flat list."""
    if isinstance(value, dict):
        value = sorted(value.items())
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, list | tuple) else [value]
