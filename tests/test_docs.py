"""The manual is true: its examples run, its links resolve, and its messages and flags are the code's.

A page's examples run in order in an empty folder, and its Python blocks share their variables. A block whose
fence names a file is saved under that name instead.
"""

import ast
import configparser
import contextlib
import re
import runpy
import shlex
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest

from optimum_gen_hpu.cli.main import main, make_parser
from tests.support import harness, launching, loras, models

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
COMMAND = "optimum-gen-hpu"
MODULE = "optimum_gen_hpu.cli"

# What the examples say, and what runs in its place. `tiny` is a random Llama with SmolLM2's tokenizer.
STAND_INS = {
    r"HuggingFaceTB/SmolLM2-\w+-Instruct|Qwen/Qwen3-\w+|(?<!/)gpt2": "{tiny}",
    r"\./sql-adapter": "{tiny}/sql",
    r"--input_tokens 9000 --shared_tokens 8000": "--input_tokens 900 --shared_tokens 800",
    r"\b8000\b": "{port}",
    r"max_batch_size=8, max_model_len=512": "max_batch_size=2, max_model_len=128",
    r"optimum-gen-hpu serve": "optimum-gen-hpu serve --no-warmup --max_model_len 512",
    # On many CPUs, a vision tower takes minutes in bfloat16.
    r"load_model\(name\), processor": "load_model(name, dtype='float32'), processor",
    r"processor\(text=text,": "processor(do_image_splitting=False, text=text,",
    r"--tasks lambada_openai": "--tasks perplexity --include_path {tasks}",
    r"import lm_eval": "import lm_eval.tasks",
    r'\["lambada_openai"\]': '["perplexity"], task_manager=lm_eval.tasks.TaskManager(include_path="{tasks}")',
    r"pretrained=": "warmup=False,pretrained=",
    r'(EngineLM\(".*?")': r"\1, warmup=False",
}
# Commands that do not run here, and why. Ours among them must still parse, and a target must exist.
NOT_RUN = {
    "make ": "it would install into the clone, or run this suite again",
    "torchrun --nproc_per_node 8": "it needs eight processes; tests/ranks serves on two",
    "python -m sglang_router": "the router is not a dependency",
}
# Their commands take minutes, and some of their targets are made by pattern rules. They are only parsed.
CONTRIBUTORS_PAGES = {"architecture.md", "benchmark.md", "contributing.md"}
# Their examples patch torch or transformers, or choose a mode, which lasts as long as the process.
OWN_PROCESS = {"doctor.md", "emulator.md", "evaluation.md", "migrating.md", "run-generation.md"}
SLOW_PAGES = OWN_PROCESS | {"from-vllm.md", "estimate.md", "several-cards.md", "server.md", "tools.md"}
# A block with one of these loads a real model, so only the slow run of its page has it.
REAL_MODELS = (models.WHISPER, models.SMOL_VLM)
NEEDS = {"evaluation.md": "lm_eval", "migrating.md": "optimum"}

_BLOCK = re.compile(r"^```(\w*) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)


class Block(NamedTuple):
    language: str
    file_name: str
    code: str

    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [line for line in lines if shlex.split(line, comments=True)]

    def loads_real_model(self):
        return any(name in self.code for name in REAL_MODELS)


def blocks(name):
    found = map(Block._make, _BLOCK.findall(PAGES[name].read_text("utf-8")))
    return [block for block in found if block.language in ("python", "sh")]


def runnable_commands(block):
    return [line for line in block.commands() if not line.startswith(tuple(NOT_RUN))]


def runs():
    for name in sorted(PAGES.keys() - CONTRIBUTORS_PAGES):
        if any(block.language == "python" or runnable_commands(block) for block in blocks(name)):
            yield pytest.param(name, False, id=name, marks=[pytest.mark.slow] if name in SLOW_PAGES else [])
        if any(block.loads_real_model() for block in blocks(name)):
            yield pytest.param(name, True, id=f"{name}-real", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def stand_ins(stock, tmp_path_factory):
    tokenizer = models.tokenizer(models.SMOL)
    tiny = tmp_path_factory.mktemp("tiny")
    model = models.load(stock.tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=2048))
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(tiny)
    tokenizer.save_pretrained(tiny)
    loras.save_loras(tiny, tiny, {"sql": loras.VARIED["small"]})
    return {"tiny": tiny, "tasks": harness.write_tasks(tmp_path_factory.mktemp("tasks"))}


def run_process(command, **options):
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def environment():
    return launching.environment(PYTHONPATH=str(ROOT))


def run_in_shell(line):
    """The programs are this interpreter's, whatever the PATH holds."""
    python = shlex.quote(sys.executable)
    line = line.replace("python -m", f"{python} -m").replace(COMMAND, f"{python} -m {MODULE}")
    if line.startswith("torchrun"):
        _, _, processes, *words = shlex.split(line)
        line = shlex.join(launching.torchrun(processes, *words))
    run_process(line, shell=True)


@contextlib.contextmanager
def serving(words, port):
    with subprocess.Popen([sys.executable, "-m", MODULE, *words], env=environment()) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, "The server did not start."
                time.sleep(0.2)
            yield
        finally:
            server.terminate()
    assert server.returncode == 0


def is_ready(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"http://127.0.0.1:{port}/ready", timeout=60).close()
    except OSError:
        return False
    return True


@pytest.mark.emulator
@pytest.mark.classes("transformers")
@pytest.mark.parametrize(("name", "with_real_models"), list(runs()))
def test_a_pages_examples_run(name, with_real_models, stand_ins, tmp_path, monkeypatch):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    port = launching.free_port()
    variables, script = {}, []
    with contextlib.ExitStack() as servers:
        for block in blocks(name):
            if block.loads_real_model() and not with_real_models:
                continue
            code = block.code
            for pattern, stand_in in STAND_INS.items():
                code = re.sub(pattern, stand_in.format(port=port, **stand_ins), code)
            if block.file_name:
                Path(block.file_name).write_text(code)
            elif block.language == "python" and name in OWN_PROCESS:
                script.append(code)
            elif block.language == "python":
                exec(compile(code, name, "exec"), variables)
            for line in runnable_commands(block._replace(code=code)):
                program, *words = shlex.split(line, comments=True)
                if program != COMMAND or name in OWN_PROCESS:
                    run_in_shell(line)
                elif words[0] == "serve":
                    servers.enter_context(serving(words, port))
                else:
                    assert main(words) == 0
    if script:
        # One of the scripts takes `run`'s flags.
        run_process([sys.executable, "-c", "\n".join(script), "--model_name_or_path", stand_ins["tiny"]])


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_example_parses(name):
    """This also covers the examples that run only in the slow tests, or not at all."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    mentioned = re.findall(r"(?:^|`)make ([a-z][\w-]*)", PAGES[name].read_text("utf-8"), re.MULTILINE)
    assert name in CONTRIBUTORS_PAGES or set(mentioned) <= set(targets)
    for block in blocks(name):
        if block.language == "python":
            ast.parse(block.code)
        for line in block.commands():
            if ours := re.search(rf"(?:{COMMAND}|-m {MODULE}) ([^>|]+)", line):
                command, *words = shlex.split(ours[1], comments=True)
                make_parser(command).parse_args(words)


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def resolves(folder, link):
    """Anchors are made from headings as GitHub makes them."""
    path, _, anchor = link.partition("#")
    target = folder / path
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.+)", prose(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_resolve(name):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(PAGES[name]))
    links = [name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not resolves(PAGES[name].parent, link)] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"([\w-]+\.md)", PAGES["README.md"].read_text("utf-8")))
    assert PAGES.keys() - linked == {"README.md"}


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*.py")]


def test_references_in_the_source_resolve():
    # Other projects' pages are cited too, but each is in a subfolder of docs/ or has capitals in its name.
    references = {
        reference
        for path in [ROOT / "Makefile", *sources("optimum_gen_hpu", "scripts", "tests")]
        for reference in re.findall(r"\bdocs/[a-z-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))
    }
    assert "docs/emulator.md" in references
    assert [reference for reference in references if not resolves(ROOT, reference)] == []


def test_troubleshooting_quotes_real_messages():
    texts = "\n".join(
        node.value
        for path in sources("optimum_gen_hpu")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quotes = re.findall(r"\*\*`(.+?)`\*\*", PAGES["troubleshooting.md"].read_text("utf-8"))
    assert quotes
    assert [part for quote in quotes for part in quote.split("…") if part.strip() not in texts] == []


def test_the_flag_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_flag_reference.py"))
    for name, write in (("flags.md", "reference"), ("from-vllm.md", "vllm_page")):
        assert PAGES[name].read_text("utf-8") == script[write](), "Run scripts/write_flag_reference.py."


def test_the_changelog_has_this_version():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert f"\n## {setup['metadata']['version']}\n" in PAGES["CHANGELOG.md"].read_text("utf-8")
