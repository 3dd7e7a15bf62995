"""`batch` and `run --dataset_name` take the same prompts from a file. No model is involved."""

import json

import pytest

from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.errors import UsageError
from optimum_gen_hpu.tools.batch.job import parser_for
from optimum_gen_hpu.tools.batch.lines import BadLine
from optimum_gen_hpu.tools.prompt_file.reader import open_prompts
from optimum_gen_hpu.tools.run.dataset import read_dataset

PROMPTS = ["Café, or tea", "Why"]
ROWS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
ONE, TWO = (json.dumps(row, ensure_ascii=False) for row in ROWS)
PARSERS = {name: make_parser(name) for name in ("run", "batch")}


def by_run(path, flags):
    return read_dataset(PARSERS["run"].parse_args(["--model_name_or_path=m", "--dataset_name", path, *flags]))


def by_batch(path, flags):
    args = PARSERS["batch"].parse_args([path, "-o", "out", "--model", "m", *flags])
    with open_prompts(path, args.input_format, args.encoding, args.column_name) as source:
        lines = list(map(parser_for(source, args, {}).parse, source.rows()))
    for line in lines:
        if isinstance(line, BadLine):
            raise UsageError(f"line {line.line}: {line.error}")
    return [line.prompt for line in lines]


@pytest.fixture(params=[by_run, by_batch])
def read(request, tmp_path):
    def read(suffix, text, flags="", encoding="utf-8"):
        path = tmp_path / f"prompts.{suffix}"
        path.write_bytes(text.encode(encoding))
        return request.param(str(path), flags.split())

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("txt", "Café, or tea\n\nWhy"),
        ("list", "Café, or tea\nWhy\n"),
        ("txt", f"{ONE}\n{TWO}"),
        ("jsonl", f"{ONE}\n \n{TWO}\n"),
        ("jsonl", '"Café, or tea"\n"Why"'),
        ("jsonl", json.dumps(ROWS)),
        ("json", f"{ONE}\n{TWO}"),
        ("json", f"[\n{ONE},\n{TWO}\n]"),
        ("json", f"[{ONE},\n{TWO}]"),
        ("json", f"[{ONE}]\n[{TWO}]"),
        ("json", f'{{"data": [{ONE},\n{TWO}]}}'),
        ("json", json.dumps({"name": "set", "data": ROWS})),
        ("json", json.dumps({"prompts": PROMPTS}, indent=2)),
        ("json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("json", f'{{"data":\n[{ONE},\n{TWO}]}}'),
        ("json", f"[{ONE}\n,\n{TWO}\n]"),
        ("json", f'{{"prompt": "Café, or tea",\n "id": 0}}\n{TWO}'),
        ("JSON", json.dumps(ROWS, indent=2)),
        ("dat", json.dumps(PROMPTS, indent=2)),
        ("csv", 'id,question\nq1,"Café, or tea"\n,\nq2,Why\n'),
        ("csv", "sep=;\nid;question\n1;Café, or tea\n2;Why\n"),
        ("csv", "My prompts;\n\nid; Prompt\nq1;Café, or tea\nq2;Why\n"),
        ("csv", "question\nCafé, or tea\nWhy\n"),
        ("csv", 'question,type\n"Café, or tea",text\nWhy,prompt\n'),
        ("csv", 'ask,type\n"Café, or tea",text\nWhy,prompt\n'),
        ("csv", "Report\nDate:;2024-01-01\nid;prompt\n1;Café, or tea\n2;Why\n"),
        ("csv", "Report;\nAuthor;Ada\n;\nprompt;Max Tokens\nCafé, or tea;1\nWhy;2\n"),
        ("csv", "Report\n;prompt\n0;Café, or tea\n1;Why\n"),
        ("csv", '"Question\n(English)";score\nCafé, or tea;1\nWhy;2\n'),
        ("csv", "Timestamp;What would you ask?\n1/2/2024 10:00;Café, or tea\n1/2/2024 10:01;Why\n"),
        ("csv", ";;ask\n0;0;Café, or tea\n0;1;Why\n"),
        ("csv", "ask;;score\nCafé, or tea;x;1\nWhy;y;2\n"),
        ("csv", "seed;genre\nCafé, or tea;menu\nWhy;riddle\n"),
        ("csv", ',ask\n0,"Café, or tea"\n1,Why\n'),
        ("csv", "size|ask\n1E+06|Café, or tea\n2E+06|Why\n"),
        ("csv", '"prompt","a; b; c"\n"Café, or tea",""\n"Why",""\n'),
        ("csv", 'prompt,note\n"Café, or tea",a\n\ufeffprompt,note\nWhy,b\n'),
        ("tsv", "ask\tnotes (a, b, c)\nCafé, or tea\tx\nWhy\ty\n"),
    ],
)
def test_files_as_people_save_them(read, suffix, text):
    for encoding, end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")]:
        assert read(suffix, text.replace("\n", end), encoding=encoding) == PROMPTS


@pytest.mark.parametrize(
    ("suffix", "text", "prompts"),
    [
        ("txt", "%PDF-1.7 is\nPK", ["%PDF-1.7 is", "PK"]),
        ("txt", "BZh91AY", ["BZh91AY"]),
        ("txt", '["a"] or\n\ufffd', ['["a"] or', "\ufffd"]),
        ("csv", "question,type\nWhat is rain?,text\n", ["What is rain?"]),
        ("csv", "ask,kind\nWhy,question\nHow so?,question\n", ["Why", "How so?"]),
        ("txt", '{"prompt": "a"} is JSON?\nWhy', ['{"prompt": "a"} is JSON?', "Why"]),
        ("csv", "prompt\n007\n1e3\nNA\nnull\n", ["007", "1e3", "NA", "null"]),
        ("csv", 'ask\n"a\n\nb, c\nd, ""e"""\n', ['a\n\nb, c\nd, "e"']),
        ("jsonl", '{"prompt": "a", "stop": ["b"]}', ["a"]),
    ],
)
def test_text_stays_text(read, suffix, text, prompts):
    assert read(suffix, text) == prompts


@pytest.mark.parametrize(
    ("suffix", "text", "flags"),
    [
        ("txt", "ask\nCafé\n", "--input_format csv"),
        ("csv", "Café\n", "--input_format text"),
        ("pdf", "Café\n", "--input_format text"),
        ("csv", "Input,Meta\nquestion,type\nCafé,text\n", "--column_name question"),
        ("csv", "Survey\nwho;Ask Me\nAda;Café\n", "--column_name ask_me"),
        ("jsonl", '{"prompt": "no", "q": "Café", "score": NaN}', "--column_name q"),
        ("json", '{"q": ["Café"], "a": ["no"]}', "--column_name q"),
    ],
)
def test_the_flags_settle_it(read, suffix, text, flags):
    assert read(suffix, text, f"{flags} --encoding cp1252", encoding="cp1252") == ["Café"]


@pytest.mark.parametrize(
    ("suffix", "text", "flags", "cause"),
    [
        ("txt", "one\ncafé\n", "", "line 2: .*not valid utf-8 at column 4.*--encoding"),
        ("csv", "prompt\ncafé\n", "", "line 2: .*not valid utf-8.*--encoding"),
        ("json", '[\n"café"]', "", "line 2: .*not valid utf-8.*--encoding"),
        ("txt", "\n", "", "no prompts"),
        ("json", "[]", "", "no prompts"),
        ("csv", "id,prompt\n", "", "no prompts"),
        ("txt", "one", "--column_name q", "no columns"),
        ("jsonl", '{"prompt": "a"}\n{"prompt": }', "", "line 2: .*not valid JSON"),
        ("json", '[\n"a",\n"b"\n"c"]', "", "line 4: .*not valid JSON"),
        ("json", '[{"prompt": "a", "prompt": "b"}]', "", "'prompt' appears twice"),
        ("jsonl", '{"q": "a"}', "--column_name x", "no text column 'x', only 'q'"),
        ("csv", "id,q\n1,this, or that\n", "", "line 2: .*more cells"),
        ("csv", 'id,q\n1,"open\n2,b\n', "", "line 2: a quote"),
        ("csv", "prompt,prompt\na,b\n", "", "two columns are named 'prompt'"),
        ("csv", "id,max_tokens\n1,5\n", "", "no column of text"),
        ("csv", "Survey\nwho,ask\nAda,Why\n", "", "may be a title"),
        ("csv", "Survey\nnumber,question,type\n1,Why?,text\n", "", "may be a title"),
        ("csv", "Survey\n# Exported today\nquestion\nWhy?\n", "", "may be a title"),
        ("csv", "About,Content\nid,prompt\n1,Why\n", "", "may be a title"),
        ("csv", "Input,Meta\nquestion,type\nWhat is rain?,text\n", "", "may be a title"),
        ("csv", "Group,Meta\nquestion,type\nWhat is rain?,text\n", "", "may be a title"),
        ("csv", "Details,,Values\nwho,ask,score\nAda,Why?,1\n", "", "may be a title"),
        ("csv", "Survey\nwho,ask,type\nAda,Why?,text\n", "", "may be a title"),
        ("csv", "Survey\nwho,question,type\nAda,Why,text\n", "", "may be a title"),
        ("csv", "What is rain?\nWhy?\n", "", "or a prompt"),
        ("csv", "1,What is rain?\n2,Why?\n", "", "or a prompt"),
        ("xlsx", "PK", "", "not a text file"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, suffix, text, flags, cause):
    with pytest.raises(UsageError, match=cause):
        read(suffix, text, flags, encoding="cp1252")


def test_only_run_takes_ids_for_prompts_unasked(tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text("id,max_tokens\nq1,5\n")
    with pytest.raises(UsageError, match="no column of text but 'id'"):
        by_batch(str(path), [])
    assert by_run(str(path), []) == by_batch(str(path), ["--column_name", "id"]) == ["q1"]


def test_skipping_a_title_draws_a_warning(read, caplog):
    assert read("csv", "Survey\n\nid,prompt\n1,Why\n") == ["Why"]
    assert "is line 3. What is above it is skipped" in caplog.text
