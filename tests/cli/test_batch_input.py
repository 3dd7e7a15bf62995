"""How `optimum-gen-hpu batch` reads its input. No model is involved."""

import argparse
import io
import json
import sys
import tracemalloc
from contextlib import closing

import pytest

from optimum_gen_hpu.tools.batch.job import parser_for
from optimum_gen_hpu.tools.batch.lines import MAX_LINE_LENGTH, LineParser, input_hash
from optimum_gen_hpu.tools.batch.output_file import OutputFile
from optimum_gen_hpu.tools.batch.worklist import Worklist
from optimum_gen_hpu.tools.prompt_file.json_rows import parse_line
from optimum_gen_hpu.tools.prompt_file.reader import open_prompts
from optimum_gen_hpu.tools.prompt_file.rows import Row

pytestmark = pytest.mark.classes("transformers")

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def requests(tmp_path):
    def run(data, name="in.txt", encoding=None, column=None):
        (tmp_path / name).write_bytes(data)
        with open_prompts(str(tmp_path / name), None, encoding, column, MAX_LINE_LENGTH) as source:
            parser = parser_for(
                source, argparse.Namespace(column_name=column, use_chat_template=False, lora=[]), {}
            )
            return list(map(parser.parse, source.rows()))

    return run


@pytest.fixture
def read(requests):
    """Each line's prompt, or its error, by line number."""
    return lambda *args, **options: {
        line.line: getattr(line, "prompt", None) or line.error.message for line in requests(*args, **options)
    }


def parse(text, **defaults):
    return LineParser("jsonl", defaults, False).parse(parse_line(Row(1, text)))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    "prompts", [(" a\u2028b\x85c\f ", "é 😀"), ("一个问题", "上海在哪里"), ("Привет", "мир")]
)
def test_encodings_and_line_ends(read, encoding, mark, prompts):
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    for first, second in (prompts, lines):
        for end in ("\n", "\r\n", "\r"):
            data = f"{mark}{first}{end} {end}{second}".encode(encoding)
            # Without a byte-order mark, a wide encoding shows only in a first character that is ASCII.
            is_told = mark or encoding == "utf-8" or first[0].isascii()
            assert read(data, encoding=None if is_told else encoding) == {1: prompts[0], 3: prompts[1]}


@pytest.mark.parametrize(
    "encoding, damage, cause",
    [("utf-8", b"\xe9", "column 2"), ("utf-16-le", b"\x00\xd8", "column 2"), ("utf-8", b"\0", "NUL")],
)
def test_damage_spoils_one_line(read, encoding, damage, cause):
    found = read("first line\nx".encode(encoding) + damage + "\nlast line".encode(encoding))
    assert cause in found.pop(2) and found == {1: "first line", 3: "last line"}


def test_a_named_encoding(read):
    assert read("café".encode("cp1252"), encoding="cp1252") == {1: "café"}


def test_joined_files(read):
    assert read('\ufeff{"prompt": "a"}\n'.encode() * 2 + b"\x1a") == {1: "a", 2: "a"}


def test_text_may_begin_with_json(read):
    assert read(b'{"a": 1} as YAML?\n[b]') == {1: '{"a": 1} as YAML?', 2: "[b]"}


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\nb\n")))
    with open_prompts("-", None, None, None) as source:
        for _ in range(2):
            assert [(row.number, row.text) for row in source.rows()] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    "first", ['{"prompt": "a",', '{"stop": [', '{"prompt": "a"},', "[1, 2]", "```json", '{"promt": "a"}']
)
def test_a_bad_first_line_does_not_lose_the_others(requests, first):
    lines = requests(f'{first}\nalso bad\n{{"prompt": "b"}}'.encode(), "in.jsonl")
    assert [getattr(line, "prompt", None) for line in lines] == [None, None, "b"]


def test_an_arrays_items_are_numbered_by_position_and_may_be_indented_anew(requests):
    items = [{"id": "a", "prompt": "x"}, 7, "y"]
    lines = requests(json.dumps(items).encode(), "in.json")
    assert [(line.line, getattr(line, "prompt", None)) for line in lines] == [(1, "x"), (2, None), (3, "y")]
    assert repr(requests(json.dumps(items, indent=2).encode(), "in.json")) == repr(lines)


def test_an_array_on_one_line_may_be_longer_than_a_line(read):
    prompts = ["a" * (MAX_LINE_LENGTH // 2)] * 3
    assert list(read(json.dumps(prompts).encode(), "in.json").values()) == prompts


def test_a_tables_rows_are_numbered_by_line_and_fail_alone(read):
    found = read(b'id,prompt\n1,"a\nb"\n2,c,d\n3,\n4,e', "in.csv")
    assert "more cells" in found.pop(4) and "no prompt under 'prompt'" in found.pop(5)
    assert found == {2: "a\nb", 6: "e"}


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("Max Tokens", "8.0", 8),
        ("max_tokens", " ", 16),
        ("temperature", ".5", 0.5),
        ("temperature", "1.000", 1),
        ("seed", str(2**60 + 1), 2**60 + 1),
        ("ignore_eos", "TRUE", True),
        ("stop", "1", ("1",)),
        ("stop", "[1]", ("[1]",)),
        ("stop", '["a", "b"]', ("a", "b")),
        ("stop_token_ids", "[1, 2]", (1, 2)),
        ("logit_bias", '{"13": -5}', {13: -5}),
    ],
)
def test_a_column_gives_a_setting(requests, column, cell, value):
    [line] = requests(f"ID\tprompt\t{column}\n007\ta\t{cell}".encode(), "in.tsv")
    assert (line.id, getattr(line.params, column.lower().replace(" ", "_"))) == ("007", value)


@pytest.mark.parametrize("cell", ["1,200", "1.000", "0,5", "n/a"])
def test_a_doubtful_number_fails_its_row(read, cell):
    assert f"but is '{cell}'" in read(f"prompt;max_tokens\na;{cell}".encode(), "in.csv")[2]


@pytest.mark.parametrize(
    "text, cause",
    [
        ('{"prompt": "a"', "column 15"),
        ('{"prompt": "a", "temperature": NaN}', "NaN"),
        ('{"prompt": "a", "temperature": 1e999}', "`temperature`"),
        ('{"prompt": "a", "id": 1e999}', "`id`"),
        ('{"prompt": "a", "max_new_tokens": 1}', "Did you mean `max_tokens`"),
        ('{"prompt": "a", "logits_processors": []}', "Unknown key"),
        ('{"prompt": "a", "logit_bias": {"x": 1}}', "`logit_bias`"),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "a", "messages": [{}]}', "exactly one"),
        ('{"prompt": ["a", "b"]}', "`prompt`"),
        ('{"messages": "a"}', "`messages`"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "lower-case"),
        ('{"prompt": "a", "tools": []}', "`tools` needs `messages`"),
        ('{"messages": [{"role": "user"}], "tool": []}', "Did you mean `tools`"),
        ("7", "JSON object"),
        ('{"question": "a"}', "--column_name"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_line_names_its_cause(text, cause):
    assert cause in parse(text).error.message


def test_a_line_overrides_the_flags_except_with_null():
    params = parse('{"prompt": "a", "max_tokens": 8.0, "seed": null}', max_tokens=2, seed=5).params
    assert (params.max_tokens, params.seed) == (8, 5)


@pytest.mark.parametrize(
    ("text", "defaults", "max_tokens"),
    [
        ('{"prompt": "a"}', {}, 16),
        ('{"messages": [{"role": "user", "content": "a"}]}', {}, None),
        ('{"messages": [{"role": "user", "content": "a"}]}', {"max_tokens": 16}, 16),
    ],
)
def test_only_a_chat_has_no_default_length(text, defaults, max_tokens):
    assert parse(text, **defaults).params.max_tokens == max_tokens


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_enormous_line_is_skipped_in_bounded_memory(read):
    data = b"a\n" + b"x" * (16 * MAX_LINE_LENGTH) + b"\nb"
    found, peak = peak_bytes(lambda: read(data))
    assert "longer than" in found.pop(2) and found == {1: "a", 3: "b"}
    assert peak < 4 * MAX_LINE_LENGTH


def test_resuming_holds_nothing_per_line(tmp_path):
    parser, source_path, output_path = LineParser("jsonl", {}, False), tmp_path / "in.jsonl", tmp_path / "out"

    settings = {"dtype": "float32"}

    def resume():
        with (
            open_prompts(str(source_path), None, None, None) as source,
            OutputFile(str(output_path), may_exist=True) as output,
            closing(Worklist(source, parser, lambda line: line)) as worklist,
        ):
            worklist.take_over(output, settings)
            worklist.survey()
            return worklist.done

    def peak(count):
        lines = [Row(n, json.dumps({"id": n, "prompt": "a" * 700})) for n in range(1, count + 1)]
        shared = {"outputs": [], "settings": settings, "version": 1}
        done = [{"line": line.number, "input_hash": input_hash("jsonl", line), **shared} for line in lines]
        source_path.write_text("\n".join(line.text for line in lines))
        output_path.write_text("".join(f"{json.dumps(record)}\n" for record in done))
        kept, size = peak_bytes(resume)
        assert kept == count
        return size

    assert peak(3000) < peak(100) + 50_000
