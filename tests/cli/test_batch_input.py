"""How `optimum-gen-hpu batch` reads its input. No model is involved."""

import gzip
import io
import json
import sys
import tracemalloc
from contextlib import closing

import pytest

from optimum_gen_hpu.batch import records
from optimum_gen_hpu.batch.input_file import MAX_LINE_LENGTH, Line, open_input
from optimum_gen_hpu.batch.lines import LineParser
from optimum_gen_hpu.batch.output_file import OutputFile
from optimum_gen_hpu.batch.worklist import Worklist
from optimum_gen_hpu.errors import UsageError

pytestmark = pytest.mark.classes("transformers")

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def read(tmp_path):
    """Each line's prompt, or its error, by line number."""

    def run(data, name="in.txt", encoding=None):
        (tmp_path / name).write_bytes(data)
        with open_input(str(tmp_path / name), None, encoding) as source:
            jobs = map(LineParser(source.format, {}, False).parse, source.lines())
            return {job.line: getattr(job, "prompt", None) or job.error for job in jobs}

    return run


def parse(text, **defaults):
    return LineParser("jsonl", defaults, False).parse(Line(1, text))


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
            assert read(data) == {1: prompts[0], 3: prompts[1]}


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
    with open_input("-", None, None) as source:
        assert list(source.lines()) == list(source.lines()) == [Line(1, "a"), Line(2, "b")]


@pytest.mark.parametrize(
    "data, name, cause",
    [
        (b'[{"prompt": "a"}, {"prompt": "b"}]\n', "in.json", "JSON array"),
        (b'[\r\n{"prompt": "a"},\r\n{"prompt": "b"}\r\n]', "in.txt", "JSON array"),
        (b'{\n  "prompt": "a"\n}', "in.jsonl", "indented JSON"),
        (gzip.compress(b"a"), "in.txt", "not a text file"),
        (b"id,prompt\n1,a", "in.csv", "a table"),
    ],
)
def test_other_kinds_of_file_are_refused(read, data, name, cause):
    with pytest.raises(UsageError, match=cause):
        read(data, name)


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
        ('"a"', "JSON object"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_line_names_its_cause(text, cause):
    assert cause in parse(text).error


def test_a_line_overrides_the_flags_except_with_null():
    params = parse('{"prompt": "a", "max_tokens": 8.0, "seed": null}', max_tokens=2, seed=5).params
    assert (params.max_tokens, params.seed) == (8, 5)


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

    def resume():
        with (
            open_input(str(source_path), None, None) as source,
            OutputFile(str(output_path), may_exist=True) as output,
            closing(Worklist(source, parser)) as worklist,
        ):
            worklist.take_over(output, {})
            worklist.survey()
            return worklist.done

    def peak(count):
        lines = [Line(n, json.dumps({"id": n, "prompt": "a" * 700})) for n in range(1, count + 1)]
        done = [{"line": line.number, "input_hash": parser.hash(line), "outputs": []} for line in lines]
        source_path.write_text("\n".join(line.text for line in lines))
        output_path.write_bytes(b"".join(records.encode(record, {}) for record in done))
        kept, size = peak_bytes(resume)
        assert kept == count
        return size

    assert peak(3000) < peak(100) + 50_000
