"""Whole runs of `optimum-gen-hpu batch`."""

import errno
import fcntl
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.runtime.device import CARD_OFFER
from optimum_gen_hpu.tools import loading
from optimum_gen_hpu.tools.batch import output_file
from optimum_gen_hpu.tools.batch.lines import input_hash
from optimum_gen_hpu.tools.prompt_file.rows import Row
from tests.support import loras
from tests.support.models import GPT2, VOCAB, load, save_tiny, tokenizer
from tests.support.schemas import PANICS

pytestmark = pytest.mark.classes("transformers")

WORDS = ["<pad>", "<bos>", "<eos>", "<unk>", "user", "assistant", *(f"w{n}" for n in range(6, VOCAB))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}assistant"
FLAGS = ["--temperature", "0", "--max_tokens", "3", "--ignore_eos", "--max_batch_size", "2", "--no-progress"]


def save_checkpoint(folder, template=TEMPLATE, family="llama"):
    """The word w7 is token 7."""
    save_tiny(folder, family, {})
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=2, do_sample=True, repetition_penalty=5.0).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


class Batch:
    def __init__(self, command, checkpoint, folder):
        self.command, self.input, self.output = command, folder / "in.jsonl", folder / "out.jsonl"
        self.words = ["batch", self.input, "-o", self.output, "--model", checkpoint, *FLAGS]

    def __call__(self, *flags):
        return self.command(*self.words, *flags)

    def write(self, *lines):
        self.input.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))

    def write_prompts(self, count):
        self.write(*({"prompt": f"w{6 + n % 90} w{6 + n // 90}"} for n in range(count)))

    def records(self):
        return sorted(map(json.loads, self.output.read_text().splitlines()), key=lambda r: r["line"])

    def lines(self):
        return [record["line"] for record in self.records()]


@pytest.fixture
def batch(command, checkpoint, tmp_path):
    return Batch(command, checkpoint, tmp_path)


@pytest.fixture(scope="module")
def first_run():
    return {}


@pytest.fixture
def finished(batch, first_run):
    """The output of three lines, which only the first test has to generate."""
    batch.write_prompts(3)
    if not first_run:
        assert batch().status == 0
        first_run["output"] = batch.output.read_bytes()
    batch.output.write_bytes(first_run["output"])
    return first_run["output"]


def forbid_weights(monkeypatch):
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("the weights were loaded"))


def test_each_kind_of_line_gives_what_the_engine_gives(batch, checkpoint, device):
    batch.write(
        {"id": "a", "prompt": "w7 w8"},
        "",
        {"id": "a", "prompt": [9, 10, 11], "max_tokens": 5},
        {"id": 7, "messages": [{"role": "user", "content": "w12"}]},
    )
    outcome = batch()
    engine, greedy = (
        Engine(load(checkpoint).to(device)),
        SamplingParams(temperature=0, max_tokens=5, ignore_eos=True),
    )
    expected = [output.token_ids for output in engine.generate([[7, 8], [9, 10, 11], [4, 12, 5]], greedy)]
    records = batch.records()
    assert outcome.status == 0
    assert [(r["line"], r["id"], r["prompt_tokens"]) for r in records] == [
        (1, "a", 2),
        (3, "a", 3),
        (4, 7, 3),
    ]
    assert [r["outputs"][0]["token_ids"] for r in records] == [expected[0][:3], expected[1], expected[2][:3]]
    assert "Ids repeat, as on lines 1 and 3" in outcome.err
    assert "not applied. It suggests --repetition_penalty 5.0" in outcome.err


def test_the_stored_format(batch, checkpoint):
    batch.write({"id": "é\u2028\ud83d", "prompt": "w7", "logit_bias": {"9": 100}, "max_tokens": 1})
    assert batch("--token", "secret").status == 0
    assert batch.records() == [
        {
            "line": 1,
            "id": "é\u2028\ud83d",
            "outputs": [{"text": " w9", "token_ids": [9], "finish_reason": "length", "stop_reason": None}],
            "prompt_tokens": 1,
            "input_hash": "5b26f77f03faf125",
            "settings": {
                "model": str(checkpoint),
                "dtype": "float32",
                "temperature": 0,
                "max_tokens": 3,
                "ignore_eos": True,
            },
            "max_model_len": 400,
            "version": 1,
        }
    ]


def test_text_lines_in_the_chat_template_with_samples_and_logprobs(batch):
    batch.write("w7 w8 ")
    outcome = batch("--input_format", "text", "--use_chat_template", "--n", 3, "--logprobs", 2, "--progress")
    [record] = batch.records()
    assert (record["prompt_tokens"], len(record["outputs"])) == (4, 3)
    first = record["outputs"][0]["logprobs"][0]
    assert first["top"][0] == {"token_id": first["token_id"], "logprob": pytest.approx(first["logprob"])}
    assert "1/1" in outcome.err and "as on line 1, stay in its prompt" in outcome.err
    assert "\r" not in outcome.err  # a log file would keep every redraw of a bar


def test_a_table_gives_what_its_json_lines_give_and_resumes(batch, finished):
    expected = [record["outputs"][0]["token_ids"] for record in batch.records()]
    table = ["--input_format", "csv"]
    batch.write("id;question;Max Tokens;temprature", "a;w6 w6;;1", "b;w7 w6;two;1")
    outcome = batch(*table, "--overwrite")
    assert outcome.status == 3
    assert "The column 'temprature' is not used. Did you mean `temperature`?" in outcome.err
    batch.write("id;question;Max Tokens;temprature", "a;w6 w6;;1", "b;w7 w6;2;1")
    assert "--column_name was its default" in batch(*table, "--resume", "--column_name", "id").err
    outcome = batch(*table, "--resume")
    assert outcome.status == 0 and "1 kept from before" in outcome.err
    found = [(r["line"], r["id"], r["outputs"][0]["token_ids"]) for r in batch.records()]
    assert found == [(2, "a", expected[0]), (3, "b", expected[1][:2])]


def test_the_engines_switches_change_no_record(batch, finished):
    expected = batch.records()
    flags = ["--no-sample_in_graph", "--lookup_tokens", 2, "--prefill_chunk_size", 1]
    flags += ["--no-use_fused_rope", "--no-use_fused_rms_norm"]
    assert batch("--overwrite", *flags).status == 0
    assert batch.records() == expected


def test_bad_lines_fail_alone_and_run_again_once_mended(batch):
    batch.write("{oops", {"prompt": "w7"}, {"prompt": [VOCAB]}, {"prompt": "w7", "max_tokens": 999})
    assert batch().status == 3
    before = batch.records()
    assert ["error" in record for record in before] == [True, False, True, True]
    assert "outside the vocabulary" in before[2]["error"] and "--max_model_len=400" in before[3]["error"]
    batch.output.chmod(0o640)
    batch.write(*[{"prompt": "w7"}] * 5)
    assert batch("--resume").status == 0
    assert batch.lines() == [1, 2, 3, 4, 5]
    assert all(record["outputs"] == before[1]["outputs"] for record in batch.records())
    assert batch.output.stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir(batch.output.parent)) == ["in.jsonl", "out.jsonl"]


def test_scores_that_turn_nan_make_an_error_record(batch):
    folder = save_checkpoint(batch.output.parent / "model")
    model = load(folder)
    model.get_input_embeddings().weight.data[7] = float("nan")
    model.save_pretrained(folder)
    batch.write({"prompt": "w7"}, {"prompt": "w8", "max_tokens": 1})
    assert batch("--model", folder).status == 3
    failed, completed = batch.records()
    assert "NaN" in failed["error"] and "outputs" not in failed and "outputs" in completed


def test_a_killed_run_resumes_with_nothing_lost_or_doubled(batch):
    batch.write_prompts(120)
    command = [sys.executable, "-m", "optimum_gen_hpu.cli", *map(str, batch.words)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (batch.output.exists() and batch.output.stat().st_size):
            time.sleep(0.002)
        process.kill()
    saved = batch.output.read_bytes()
    assert process.returncode == -signal.SIGKILL and 0 < saved.count(b"\n") < 120
    assert batch("--resume").status == 0
    assert batch.lines() == list(range(1, 121))
    assert batch.output.read_bytes().startswith(saved)


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_the_next_run_removes_the_copy_that_a_kill_left(batch, finished, flag):
    script = (
        "import os, sys; from optimum_gen_hpu.tools.batch.output_file import OutputFile; "
        "os.replace = lambda *_: os.kill(os.getpid(), 9); OutputFile(sys.argv[1], True).replace([b'a'])"
    )
    assert subprocess.run([sys.executable, "-c", script, batch.output]).returncode == -signal.SIGKILL
    assert len(os.listdir(batch.output.parent)) == 3 and batch.output.read_bytes() == finished
    assert batch(flag).status == 0
    assert sorted(os.listdir(batch.output.parent)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("cut, padding", [(40, b""), (40, b"\0" * 99), (1, b"")])
def test_a_half_written_record_is_completed(batch, finished, cut, padding):
    whole = batch.records()
    batch.output.write_bytes(finished[:-cut] + padding)
    assert batch("--resume").status == 0
    assert batch.records() == whole and batch.output.read_bytes().endswith(b"\n")


def test_a_complete_output_needs_no_model_even_if_the_input_was_saved_again(batch, finished, monkeypatch):
    forbid_weights(monkeypatch)
    batch.input.write_text(batch.input.read_text(), encoding="utf-16", newline="\r\n")
    assert batch("--resume", "--max_batch_size", 4).status == 0
    assert batch("--resume", "--seed", 1, "--allow_changed_settings").status == 0
    assert batch.output.read_bytes() == finished


def edit(name, change):
    return lambda batch: (path := getattr(batch, name)).write_text(change(path.read_text()))


@pytest.mark.parametrize(
    "prepare, flags, cause",
    [
        (None, [], "pass --resume"),
        (None, ["--resume", "--temperature", "0.5"], "--temperature was 0.0 and is now 0.5"),
        (None, ["--resume", "--bf16"], '--dtype was "float32" and is now "bfloat16"'),
        (None, ["--resume", "--hf_overrides", '{"rope_theta": 5}'], "--hf_overrides was its default"),
        (None, ["--resume", "--input_format", "text"], "line 1 of"),
        (edit("input", lambda text: text.replace("w7", "w9")), ["--resume"], "line 2 of"),
        (edit("input", lambda text: "\n" + text), ["--resume"], "changed or moved"),
        (edit("input", lambda text: text.partition("\n")[0]), ["--resume"], "line 2 of"),
        (edit("output", lambda text: text * 2), ["--resume"], "two results"),
        (edit("output", lambda text: "my notes"), ["--resume"], "line 1 is not"),
        (edit("output", lambda text: text[:30] + "\n" + text), ["--resume"], "line 1 is not"),
        (
            edit("output", lambda text: text.replace('"version": 1', '"version": 2')),
            ["--resume"],
            "version 1",
        ),
        (edit("input", lambda text: " \n"), ["--overwrite"], "holds no prompts"),
        (edit("input", lambda text: "w7\n"), ["--overwrite"], "no line is valid"),
        (lambda batch: batch.input.unlink(), ["--overwrite"], "cannot read"),
        (
            lambda batch: (batch.input.unlink(), batch.input.hardlink_to(batch.output)),
            ["--overwrite"],
            "is the input",
        ),
        (None, ["--overwrite", "--frequency_penalty", "3"], "frequency_penalty"),
        (None, ["--overwrite", "--max_model_len", "3"], "no room for a prompt"),
        (None, ["--overwrite", "--encoding", "hex"], "expected a text encoding"),
        (None, ["--model_classes", "gaudi"], "--model_classes"),
        (None, ["-o", "."], "regular file"),
        (None, ["-o", "no/such/folder.jsonl"], "cannot write"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(batch, finished, monkeypatch, prepare, flags, cause):
    forbid_weights(monkeypatch)
    if prepare:
        prepare(batch)
    before = batch.output.read_bytes()
    outcome = batch(*flags)
    assert outcome.status == 2 and cause in outcome.only_line()
    assert batch.output.read_bytes() == before


@pytest.mark.parametrize(
    "family, flags, cause",
    [
        ("llama", ["--use_chat_template"], "no chat template"),
        ("llama", ["--max_model_len", "401"], "more than the 400"),
        ("llama", ["--stop_token_ids", VOCAB], "outside the vocabulary"),
        ("t5", [], "encoder-decoder"),
    ],
)
def test_an_unfit_checkpoint_is_refused_before_its_weights(
    batch, finished, monkeypatch, family, flags, cause
):
    folder = save_checkpoint(batch.output.parent / "model", None, family)
    forbid_weights(monkeypatch)
    outcome = batch("--overwrite", "--model", folder, *flags)
    assert outcome.status == 2 and cause in outcome.err.splitlines()[-1]
    assert batch.output.read_bytes() == finished


def test_a_refused_run_leaves_no_file(batch):
    batch.write("")
    assert batch().status == 2 and not batch.output.exists()


def test_overwrite(batch, finished):
    batch.write_prompts(1)
    assert batch("--overwrite").status == 0 and batch.lines() == [1]


def test_a_second_run_on_one_output_is_refused(batch, finished):
    with output_file.OutputFile(str(batch.output), may_exist=True) as held:
        assert "another run" in batch("--overwrite").only_line()
        held.replace([finished])
        assert "another run" in batch("--resume").only_line()
    assert batch.output.read_bytes() == finished


def test_a_file_system_without_locks_draws_a_warning(batch, finished, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    outcome = batch("--resume")
    assert outcome.status == 0 and "cannot be locked" in outcome.err


def test_ctrl_c_keeps_finished_lines_and_few_are_in_flight(batch, monkeypatch):
    step, in_flight = Engine.step, []

    def interrupted_step(engine):
        in_flight.append(len(engine._requests))
        if batch.output.read_bytes().count(b"\n") >= 5:
            raise KeyboardInterrupt
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupted_step)
    batch.write_prompts(50)
    outcome = batch()
    assert outcome.status == 130 and "--resume" in outcome.err
    assert len(batch.lines()) >= 5 and all("outputs" in record for record in batch.records())
    assert max(in_flight) == 4


def test_a_full_disk_leaves_whole_records(batch, monkeypatch):
    class SmallDisk(io.FileIO):
        def write(self, data):
            room = 500 - os.fstat(self.fileno()).st_size
            if not room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[:room])

    batch.write_prompts(4)
    monkeypatch.setattr(output_file.io, "FileIO", SmallDisk)
    outcome = batch()
    assert outcome.status == 1 and "No space left on device" in outcome.err.splitlines()[-1]
    assert batch.lines() == [1]


def test_every_setting_has_a_flag(command):
    """Except the library's own, and those for which one value would keep no lines apart."""
    text = command("batch", "--help").out
    assert [name for name in vars(SamplingParams()) if f"--{name}" not in text] == [
        "logits_processors",
        "enable_latency_breakdown",
        "cache_salt",
        "priority",
    ]


def test_a_small_pool_is_the_room_for_a_line(batch):
    # A token takes 256 bytes, so this pool holds 40 at most. A sequence's last token is never cached.
    pool = ["--kv_cache_bytes", "10KiB", "--block_size", 4, "--max_model_len", 100]
    batch.write({"prompt": [7, 8]}, {"prompt": [7] * 50})
    refused = batch(*pool, "--max_tokens", 60)
    assert refused.status == 2 and "raise --kv_cache_bytes" in refused.err
    assert not batch.output.exists()
    assert batch(*pool, "--max_tokens", "none").status == 3
    fits, too_long = batch.records()
    assert 24 < 2 + len(fits["outputs"][0]["token_ids"]) <= 41
    assert "--kv_cache_bytes" in too_long["error"]


@pytest.mark.slow_except("batch_output_v1.jsonl")
@pytest.mark.parametrize("name", ["batch_output_v1.jsonl", "batch_output_v1_with_dtype.jsonl"])
def test_an_output_of_format_version_1_is_completed(command, tmp_path, stock, name):
    """The first fixture was written by the first release."""
    released, output = Path(__file__).parent / "released", tmp_path / "out.jsonl"
    earlier = (released / name).read_text()
    output.write_text(earlier)
    settings = ["--model", GPT2, "--temperature", "0", "--max_tokens", "3", "--max_model_len", "32"]
    outcome = command("batch", released / "prompts.jsonl", "-o", output, *settings, "--resume")
    assert outcome.status == 0 and output.read_text().startswith(earlier), outcome.err
    added = json.loads(output.read_text().removeprefix(earlier))
    expected = stock.solo(GPT2, [tokenizer(GPT2)("She is looking for")["input_ids"]], max_new_tokens=3)
    assert (added["line"], [added["outputs"][0]["token_ids"]]) == (3, expected)


def chats(count):
    return [{"messages": [{"role": "user", "content": f"w{7 + n}"}]} for n in range(count)]


def lengths(batch):
    return [(len(r["outputs"][0]["token_ids"]), r["settings"].get("dtype")) for r in batch.records()]


@pytest.fixture
def defaulting(batch, runtime, monkeypatch):
    """Leaves the lengths to default, on a device that would choose bfloat16 and 24 tokens."""
    at = batch.words.index("--max_tokens")
    del batch.words[at : at + 2]
    offer = CARD_OFFER._replace(dtypes=("bfloat16",), context=24)
    monkeypatch.setattr(runtime, "offer", offer)
    return batch


def test_a_chat_runs_to_its_end_and_resumes_with_what_was_chosen(defaulting, runtime, monkeypatch):
    batch = defaulting
    batch.write(*chats(1), {"prompt": "w7"})
    assert batch().status == 0
    assert lengths(batch) == [(21, "bfloat16"), (16, "bfloat16")]
    monkeypatch.setattr(runtime, "offer", CARD_OFFER._replace(dtypes=("float32",), context=40))
    batch.write(*chats(1), {"prompt": "w7"}, *chats(1))
    assert "--max_tokens was its default and is now 16" in batch("--resume", "--max_tokens", 16).err
    outcome = batch("--resume")
    assert outcome.status == 0 and "Resuming with --dtype bfloat16 --max_model_len 24." in outcome.err
    assert lengths(batch)[2] == (21, "bfloat16")


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_output_begun_under_the_earlier_defaults_resumes_under_them(defaulting, checkpoint, dtype):
    batch = defaulting
    longer = shutil.copytree(checkpoint, batch.output.parent / "model")
    config = json.loads((longer / "config.json").read_text())
    (longer / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    settings = {"model": str(longer), "temperature": 0.0, "ignore_eos": True}
    settings |= {"bf16": True} if dtype == "bfloat16" else {}
    begun = {"line": 1, "id": None, "outputs": [{"token_ids": [9] * 16}], "prompt_tokens": 3}
    begun |= {"input_hash": input_hash("jsonl", Row(1, json.dumps(chats(1)[0])))}
    batch.output.write_text(json.dumps(begun | {"settings": settings, "version": 1}) + "\n")
    for count in (2, 3):  # the second time, the output has records of both releases
        batch.write(*chats(count))
        assert batch("--resume", "--model", longer).status == 0
    assert lengths(batch)[1:] == [(16, dtype)] * 2
    assert batch.records()[-1]["max_model_len"] == 2048
    assert batch("--resume", "--model", longer, "--max_tokens", 16, "--dtype", dtype).status == 0


def test_each_line_picks_its_adapter(batch, checkpoint, stock, tmp_path):
    configs = {"7": loras.VARIED["wide"], "b": loras.VARIED["uneven"]}
    options = {"max_new_tokens": 3, "eos_token_id": None, "do_sample": False, "repetition_penalty": 1.0}
    expected = loras.prepare(stock, str(checkpoint), tmp_path, configs, [[7, 8, 9]], **options)
    first, second = (["--lora", f"{name}={tmp_path / name}"] for name in configs)
    batch.input.write_text("prompt,adapter\nw7 w8 w9,7\nw7 w8 w9,\nw7 w8 w9,b\n")
    assert batch("--input_format", "csv", *first).status == 3
    assert batch.records()[2]["error"] == "No --lora has the name 'b'."
    assert batch("--input_format", "csv", "--resume", *first, *second).status == 0
    tokens = [[record["outputs"][0]["token_ids"]] for record in batch.records()]
    assert tokens == [expected["7"], expected[loras.BASE], expected["b"]]
    swapped = ["--lora", f"7={tmp_path / 'b'}", *second]
    refused = batch("--input_format", "csv", "--resume", *swapped)
    assert refused.status == 2 and "--lora was" in refused.err

    batch.write({"prompt": "w7 w8 w9"})
    assert batch("--overwrite", *second, "--adapter", "b").status == 0
    assert [batch.records()[0]["outputs"][0]["token_ids"]] == expected["b"]


def test_a_datasets_own_adapter_column_is_left_alone_without_lora(batch):
    batch.input.write_text("prompt,adapter\nw7,USB\n")
    outcome = batch("--input_format", "csv")
    assert outcome.status == 0 and "'adapter' is not used. It needs --lora." in outcome.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora", "{folder}"], "expected NAME=PATH"),
        (["--lora", "a=./missing"], "--lora: there is no folder"),
        (["--lora", "a={folder}", "--lora", "a={folder}"], "given twice"),
        (["--lora", "a={folder}"], "it has no adapter_config.json"),
        (["--adapter", "a"], "no --lora has the name a"),
        (["--draft_model", "./missing"], "--draft_model: there is no folder"),
        (["--draft_model", "{folder}", "--lookup_tokens", "2"], "not both"),
        (["--num_assistant_tokens", "2"], "needs --draft_model"),
        (["--max_tokens", "0"], "`max_tokens` must be"),
    ],
)
def test_bad_adapter_draft_and_scoring_flags_leave_the_output_alone(flags, cause, batch, tmp_path):
    batch.write_prompts(1)
    batch.output.write_text("kept")
    outcome = batch("--overwrite", *(flag.format(folder=tmp_path) for flag in flags))
    assert (outcome.status, batch.output.read_text()) == (2, "kept")
    assert cause in outcome.err.splitlines()[-1]


def test_a_draft_model_changes_no_record(batch, checkpoint, monkeypatch):
    batch.write_prompts(3)
    assert batch("--max_tokens", 8).status == 0
    plain, engines, step = batch.records(), set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: engines.add(engine) or step(engine))
    assert batch("--max_tokens", 8, "--overwrite", "--draft_model", checkpoint).status == 0
    assert batch.records() == plain
    assert engines.pop().stats.accepted_draft_tokens > 0


def test_prompts_are_scored(batch, checkpoint, stock):
    def stock_scores(path=str(checkpoint)):
        return load(path)(torch.tensor([[7, 8, 9]])).logits[0].log_softmax(1).tolist()

    scores = stock.run(stock_scores)
    batch.write({"prompt": "w7 w8 w9"}, {"prompt": "w7 w8 w9", "prompt_logprobs": 2, "max_tokens": 1})
    outcome = batch("--prompt_logprobs", 0, "--max_tokens", 0)
    assert outcome.status == 0 and "; 1 ran into max_tokens" in outcome.err
    for record, alternatives, new in zip(batch.records(), (0, 2), (0, 1), strict=True):
        nothing, *scored = record["prompt_logprobs"]
        assert nothing is None and len(record["outputs"][0]["token_ids"]) == new
        assert [(entry["token_id"], len(entry["top"])) for entry in scored] == [
            (8, alternatives),
            (9, alternatives),
        ]
        assert [entry["logprob"] for entry in scored] == pytest.approx([scores[0][8], scores[1][9]], abs=1e-4)


def test_a_schema_that_breaks_the_compiler_fails_its_line_alone(batch):
    batch.words.remove("--ignore_eos")
    batch.write({"prompt": "w7", "structured_outputs": {"json": PANICS}}, {"prompt": "w7"})
    for flags in ([], ["--resume"]):
        assert batch(*flags).status == 3
        bad, good = batch.records()
        assert "cannot be enforced" in bad["error"] and good["outputs"]


def test_structured_outputs_come_from_the_flag_a_line_or_a_cell(batch, tmp_path):
    batch.words.remove("--ignore_eos")
    flag = ["--structured_outputs", '{"choice": [" w40"]}']
    own = {"prompt": "w7", "structured_outputs": {"regex": " w1[0-2]"}, "cache_salt": "a"}
    batch.write({"prompt": "w7"}, own, {"prompt": "w7", "structured_outputs": {"regex": "("}})
    assert batch(*flag).status == 3
    by_flag, by_line, bad = batch.records()
    assert by_flag["outputs"][0]["token_ids"] == [40, 2] and by_line["outputs"][0]["text"] in (
        " w10",
        " w11",
        " w12",
    )
    assert "`structured_outputs`" in bad["error"] and batch(*flag, "--resume").status == 3
    refused = batch("--overwrite", flag[0], '{"json": {"uniqueItems": true}}')
    assert refused.status == 2 and "uniqueItems" in refused.err.splitlines()[-1] and len(batch.records()) == 3

    batch.input.write_text('prompt,structured outputs,cache_salt\nw7,"{""choice"": ["" w41""]}",12\n')
    assert batch("--overwrite", "--input_format", "csv").status == 0
    assert batch.records()[0]["outputs"][0]["text"] == " w41"
