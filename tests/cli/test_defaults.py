"""The dtype, the context and the rows that `serve` and `batch` take when no flag gives them."""

import shutil

import pytest
import torch
import transformers

from optimum_gen_hpu import SamplingParams
from optimum_gen_hpu.cli.flags import engine_settings
from optimum_gen_hpu.cli.main import make_parser
from optimum_gen_hpu.compat.versions import DTYPE_NAME
from optimum_gen_hpu.runtime.device import CARD_OFFER
from optimum_gen_hpu.tools import loading
from tests.server.support import save_checkpoint

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.emulator]

CONTEXT = 2**14
BLOCK = 128


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("defaults"))
    restate(folder, max_position_embeddings=CONTEXT, **{DTYPE_NAME: torch.bfloat16})
    return folder


def restate(folder, **settings):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update(settings)
    config.save_pretrained(folder)


def settings_of(checkpoint, *flags):
    return engine_settings(make_parser("serve").parse_args(["--model", *map(str, (checkpoint, *flags))]))


@pytest.fixture
def card(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "offer", CARD_OFFER)
    monkeypatch.setattr(runtime, "free_memory", lambda: 2**34)


@pytest.fixture
def start(checkpoint, caplog):
    def start(*flags):
        settings = settings_of(checkpoint, *flags)
        with caplog.at_level("INFO", "optimum_gen_hpu"):
            loaded, engine = loading.load_engine(loading.read_for_engine(settings), settings)
        return loaded.model.dtype, engine

    return start


def test_the_emulator_stays_small_and_exact(start, caplog):
    dtype, engine = start()
    assert (dtype, engine.max_sequence_len, engine.max_batch_size) == (torch.float32, 2048, 8)
    assert "float32, the default of the emulator; the checkpoint states bfloat16" in caplog.text
    assert (
        f"(--max_model_len): 2048 tokens, the default of the emulator; the model allows {CONTEXT}"
        in caplog.text
    )


def test_a_card_takes_the_checkpoints_dtype_and_context_and_the_rows_that_its_cache_holds(
    card, start, caplog
):
    page_bytes = start("--max_batch_size", 1, "--max_model_len", BLOCK)[1]._core.sizes.page_bytes
    dtype, engine = start("--kv_cache_bytes", 40 * 2048 // BLOCK * page_bytes)
    assert (dtype, engine.max_sequence_len, engine.max_batch_size) == (torch.bfloat16, CONTEXT, 32)
    assert "(--max_batch_size): 32, as many as the memory" in caplog.text
    outputs = engine.generate([[5] * 2100, [6]], SamplingParams(max_tokens=2, ignore_eos=True))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 2]

    _, engine = start("--kv_cache_bytes", 24 * page_bytes)
    assert (engine.max_sequence_len, engine.max_batch_size) == (24 * BLOCK + 1, 8)
    assert f"as many of {CONTEXT} as the KV cache holds" in caplog.text


def test_what_is_given_is_kept(card, start, caplog):
    dtype, engine = start("--dtype", "float", "--max_model_len", 300, "--max_batch_size", 3)
    assert (dtype, engine.max_sequence_len, engine.max_batch_size) == (torch.float32, 300, 3)
    assert caplog.text.count("as given") == 3


def test_the_utilization_is_a_share_of_the_free_memory(card, start, runtime, monkeypatch):
    def blocks(free, *flags):
        monkeypatch.setattr(runtime, "free_memory", lambda: free)
        return start("--max_batch_size", 32, "--prefill_chunk_size", 128, *flags)[1].stats.total_blocks

    assert blocks(2**29, "--gpu_memory_utilization", 0.45) == blocks(2**28) < blocks(2**29)


@pytest.mark.parametrize(
    ("stated", "flags", "chosen"),
    [
        (torch.float32, [], "float32"),
        (torch.float16, [], "bfloat16"),
        (None, [], "bfloat16"),
        (torch.float16, ["--dtype", "half"], "float16"),
        (torch.float32, ["--bf16"], "bfloat16"),
    ],
)
def test_a_cards_dtype(stated, flags, chosen, card, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    restate(tmp_path, **{DTYPE_NAME: stated})
    assert loading.read_for_engine(settings_of(tmp_path, *flags)).settings.dtype == chosen


def test_two_dtypes_are_refused(command):
    assert "--bf16 contradicts" in command("serve", "m", "--bf16", "--dtype", "float32").only_line()
