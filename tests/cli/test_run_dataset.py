"""What --dataset_name adds to the reader that test_prompt_files.py covers. Nothing here loads a model."""

import argparse
import sys
import types

import pytest

from optimum_gen_hpu.cli.run import add_arguments
from optimum_gen_hpu.cli.run.flags import fill_defaults
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.run import dataset

PROMPTS = ["Café, or tea", "Why"]


def parse(name, *flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    args = parser.parse_args(["--model_name_or_path", "never-loaded", "--dataset_name", str(name), *flags])
    fill_defaults(args)
    return args


@pytest.fixture
def read(tmp_path):
    def read(suffix, text, *flags, encoding="utf-8"):
        path = tmp_path / f"prompts.{suffix}"
        path.write_bytes(text.encode(encoding))
        return dataset.read_dataset(parse(path, *flags))

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("jsonl", '{"id": "a", "prompt": "Café, or tea"}\n{"id": "b"}\n{"id": "c", "prompt": "Why"}\n'),
        ("csv", "id;question;score\n1;Café, or tea;1,5\n2;Why;2,5\nTotal;;4,0\n"),
    ],
)
def test_rows_without_a_prompt_are_skipped_with_a_warning(read, caplog, suffix, text):
    assert read(suffix, text) == PROMPTS
    assert "Rows without a prompt are skipped" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "set", "data": [{"q": "Café, or tea"}, {"q": "Why"}]}',
        '{"id": "a", "q": "Café, or tea", "a": "x"}\n{"id": "b", "q": "Why", "score": NaN}',
        '{"who": "Ada", "Text": "Café, or tea"}\n{"who": "Bo", "Text": "Why"}',
        '{"id": "Café, or tea"}\n{"id": "Why"}',
    ],
)
def test_the_key_of_the_prompts_is_chosen(read, text):
    assert read("json", text) == PROMPTS


@pytest.mark.parametrize(
    "text",
    [
        '{"q": "a"}{"q": "b"} {"q": "c"}',
        '{"q": "a"}\n{"q": "b"}{"q": "c"}',
        '{"q": "a"}\n[{"q": "b"}, {"q": "c"}]',
        '{"q": "a"}\n{\n"q": "b"\n}\n{"q": "c"}',
        '{"q": "a", "tag": 1, "tag": 2}\n{"q": "b"}\n{"q": "c"}',
        '{"q": [null, "a", "b", "c"]}',
    ],
)
def test_json_values_need_not_be_one_to_a_line(read, text):
    assert read("jsonl", text) == read("jsonl", text, "--column_name", "q") == list("abc")


def test_a_line_may_have_any_length(read):
    assert read("txt", "a" * 2**22) == ["a" * 2**22]


def test_a_space_at_the_end_is_kept_with_a_warning(read, caplog):
    assert read("tsv", "id\ttext\n1\tWhy \n") == ["Why "]
    assert "as on line 2, stay in its prompt" in caplog.text


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 5),
        ("--dataset_max_samples 3", 3),
        ("--dataset_max_samples 9", 5),
        ("--run_partial_dataset --n_iterations 2 --batch_size 2", 4),
    ],
)
def test_limits(read, flags, count):
    assert read("txt", "a\nb\nc\nd\ne", *flags.split()) == list("abcde")[:count]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"q": "a"}\n\n{"q": 7}', "line 3: 'q' is not text"),
        ('{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: The key 'text' appears twice"),
        ('[{"q": "a"}, {"q": 7}]', "row 2: 'q' is not text"),
        ('{"q": "\\ud83d"}', "line 1: 'q' holds half of a surrogate pair"),
    ],
)
def test_what_is_no_text_is_refused(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read("jsonl", text)


def test_a_hub_dataset_takes_no_flags_for_files():
    with pytest.raises(UsageError, match="--encoding are for a file"):
        dataset.read_dataset(parse("someone/reviews", "--encoding", "cp1252"))


def test_a_hub_dataset_needs_the_extra(monkeypatch):
    monkeypatch.setattr(dataset, "installed_version", lambda distribution: None)
    with pytest.raises(UsageError, match="`datasets` extra"):
        dataset.read_dataset(parse("someone/reviews"))


def test_a_hub_dataset_gives_its_first_text_column_of_the_preferred_split(monkeypatch):
    def split(*texts):
        kinds = {"label": "int64", "review": "string", "text": "string"}
        rows = types.SimpleNamespace(features={k: types.SimpleNamespace(dtype=v) for k, v in kinds.items()})
        rows.select_columns = lambda names: rows
        rows.shuffle = lambda seed: [{"review": f"{text} {seed}"} for text in texts]
        return rows

    splits = {"train": split("seen"), "validation": split("unseen")}
    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=lambda *_, **__: splits))
    monkeypatch.setattr(dataset, "installed_version", lambda distribution: "3")
    args = parse("someone/reviews", "--seed", "5")
    assert (dataset.read_dataset(args), args.max_input_tokens) == (["unseen 5"], 16)
