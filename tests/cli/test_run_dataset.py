"""Reading --dataset_name. Nothing here loads a model."""

import argparse
import sys
import types

import pytest

from optimum_gen_hpu.cli.run import add_arguments
from optimum_gen_hpu.cli.run.flags import fill_defaults
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.run import dataset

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "Café, or tea\n\nWhy"),
        ("jsonl", '{"id": "a", "prompt": "Café, or tea"}\n{"id": "b"}\n{"id": "c", "prompt": "Why"}\n'),
        ("json", '[\n "Café, or tea",\n "Why"\n]'),
        ("json", '{"name": "set", "data": [{"q": "Café, or tea"}, {"q": "Why"}]}'),
        ("csv", 'id,question\n1,"Café, or tea"\n,\n2,Why\n'),
        ("csv", "sep=;\nid;question\n1;Café, or tea\n2;Why\n"),
        ("csv", "My prompts;\n\nid; Prompt\nq1;Café, or tea\nq2;Why\n"),
        ("csv", "question\nCafé, or tea\nWhy\n"),
        ("csv", "id;question;score\n1;Café, or tea;1,5\n2;Why;2,5\nTotal;;4,0\n"),
        ("tsv", "id\ttext\nq1\tCafé, or tea\nq2\tWhy\n"),
    ],
)
def test_files_as_people_save_them(read, suffix, text, encoding):
    assert read(suffix, text.replace("\n", "\r\n"), encoding=encoding) == PROMPTS


def test_a_named_column_is_found_below_a_title(read):
    assert read("csv", 'Survey\nwho,ask\nAda,"two\nlines"\n', "--column_name", "ask") == ["two\nlines"]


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
    ("suffix", "text", "flags", "cause"),
    [
        ("txt", "one\ncafé\n", "", "line 2: not valid utf-8"),
        ("txt", "\n", "", "no prompts"),
        ("txt", "one", "--column_name q", "no columns"),
        ("jsonl", '{"q": "a"}\n{"q": }', "", "line 2: not valid JSON"),
        ("jsonl", '{"q": "a"}\n{"q": 7}', "", "row 2: 'q' is not text"),
        ("jsonl", '{"q": "a"}', "--column_name x", "no text column 'x', only 'q'"),
        ("csv", "id,q\n1,this, or that\n", "", "line 2: more cells"),
        ("csv", 'id,q\n1,"open\n2,b\n', "", "line 2: a quote"),
        ("csv", "Survey\nwho,ask\nAda,Why\n", "", "may be a title"),
        ("csv", "About,Content\nid,prompt\n1,Why\n", "", "may be a title"),
        ("xlsx", "", "", "end in one of"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, suffix, text, flags, cause):
    with pytest.raises(UsageError, match=cause):
        read(suffix, text, *flags.split(), encoding="cp1252")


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
