"""`initialize_model` in scripts that use it as optimum-habana's evaluation and pipeline examples do."""

import argparse
import logging
import sys

import pytest
import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.cli.run import initialize_model, setup_parser
from tests.support import harness, models, oracle

ATTENTION = (
    "attn_softmax_bf16",
    "use_flash_attention",
    "flash_attention_recompute",
    "flash_attention_causal_mask",
    "flash_attention_fast_softmax",
    "use_flex_attention",
)
IDS = [1, 20, 31, 42, 53]


@pytest.fixture
def start(stock, classes, tmp_path, monkeypatch):
    def start(*flags, family="llama", own_flags=()):
        folder = harness.with_tokenizer(stock.tiny(family), tmp_path)
        words = ["--model_name_or_path", folder, "--model_classes", classes, "--max_new_tokens", "4", *flags]
        monkeypatch.setattr(sys, "argv", ["script.py", *words])
        parser = argparse.ArgumentParser()
        for flag in own_flags:
            parser.add_argument(flag, type=int)
        args = setup_parser(parser)
        model, _, _, config = initialize_model(args, logging.getLogger(__name__))
        return args, model, config

    return start


@pytest.mark.depends_on("classes")
def test_args_hold_what_was_chosen(start, device):
    args, _, config = start("--do_sample", "--top_p", "0.5")
    assert (args.device, args.quant_config) == (device.type, "")
    assert (args.local_rank, args.global_rank, args.world_size) == (0, 0, 0)
    assert (args.temperature, args.top_p) == (1.0, 0.5)
    assert [getattr(config, name) for name in ATTENTION] == [False] * len(ATTENTION)


@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_script_scores_with_its_own_padded_passes_and_then_generates(
    family, start, stock, classes, runtime
):
    args, model, config = start(family=family, own_flags=["--max_graphs"])
    # Otherwise it would not pad, or it would ask the model for a cache of its own.
    assert config.static_shapes and not config.reuse_cache
    keywords = {name: getattr(config, name) for name in (*ATTENTION, "reuse_cache") if family == "llama"}
    path = stock.tiny(family)
    expected = stock.run(lambda: oracle.load(path)(torch.tensor([IDS])).logits.detach())
    before = emulator.counters() if runtime.emulated else None
    for length in (3, 5):
        padded = torch.tensor([IDS[:length] + [models.PAD] * (8 - length)])
        with torch.no_grad():
            logits = model(padded.to(args.device), use_cache=config.use_cache, **keywords)["logits"]
        torch.testing.assert_close(logits.cpu()[:, :length], expected[:, :length], atol=1e-4, rtol=1e-4)
    if before is not None:
        assert (emulator.counters() - before).captures == (classes == "gaudi" and runtime.mode == "lazy")
    # It pads a prompt on the right too, and cuts the output after the padding.
    output = model.generate(
        input_ids=padded.to(args.device),
        attention_mask=(padded != models.PAD).long().to(args.device),
        max_new_tokens=4,
        hpu_graphs=args.use_hpu_graphs,
    )
    assert output[:, 8:].tolist() == stock.solo(path, [IDS], max_new_tokens=4)


@pytest.mark.classes("gaudi")
@pytest.mark.parametrize("family", ["gemma", "mistral", "deepseek_v2"])
def test_a_class_that_would_score_wrongly_is_refused(family, start):
    with pytest.raises(ValueError, match="scores would be wrong: pass --model_classes transformers"):
        start(family=family, own_flags=["--max_graphs"])


def test_a_model_that_the_step_refuses_is_not_given_right_padded_prompts(start, runtime):
    assert start(family="mpt", own_flags=["--max_graphs"])[0].use_hpu_graphs is False
    assert start(own_flags=["--max_graphs"])[0].use_hpu_graphs is (runtime.mode == "lazy")


def test_the_config_keeps_graphs_from_call_to_call_unless_told_not_to(start):
    args, model, config = start()
    for _ in range(2):
        model.generate(torch.tensor([IDS]).to(args.device), generation_config=config)
    assert model.generation_stats.graph_captures == 0 < model.generation_stats.graph_replays
    assert "clear_cache" not in vars(model)  # its own forward pass is not wrapped
    assert start("--no-reuse_cache")[2].reuse_cache is False


@pytest.mark.depends_on("classes")
def test_args_from_optimum_habanas_own_parser_are_completed(stock, classes, tmp_path, monkeypatch):
    # That parser has no flag for the classes, and this process must keep its own.
    monkeypatch.setattr("optimum_gen_hpu.tools.loading._choose_classes", lambda wanted: classes)
    folder = harness.with_tokenizer(stock.tiny("llama"), tmp_path)
    theirs = {"model_name_or_path": folder, "max_new_tokens": 4, "reuse_cache": False, "temperature": 1.0}
    args = argparse.Namespace(**theirs)
    model, _, _, config = initialize_model(args, logging.getLogger(__name__))
    for _ in range(2):
        output = model.generate(torch.tensor([IDS]).to(args.device), generation_config=config)
    assert output[:, len(IDS) :].tolist() == stock.solo(stock.tiny("llama"), [IDS], max_new_tokens=4)
    assert model.generation_stats.graph_captures == 0
    with pytest.raises(ValueError, match="--quantize_with_bnb"):
        initialize_model(argparse.Namespace(**theirs, quantize_with_bnb=True), logging.getLogger(__name__))
