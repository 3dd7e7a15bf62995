"""A request picks a LoRA by its `model`."""

import openai
import pytest

from optimum_gen_hpu import Engine
from optimum_gen_hpu.cli.main import main
from tests.server import support
from tests.support import loras
from tests.support.models import load, tokenizer

pytestmark = support.MARKS

PROMPT = [40, 41, 42]
CONFIGS = {"wide": loras.VARIED["wide"], "small": loras.VARIED["small"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loras")


@pytest.fixture(scope="module")
def texts(stock, checkpoint, folder):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    tokens = loras.prepare(stock, str(checkpoint), folder, CONFIGS, [PROMPT], **options)
    tokens[support.NAME] = tokens.pop(loras.BASE)
    return {
        name: tokenizer(checkpoint).decode(ids, skip_special_tokens=True) for name, (ids,) in tokens.items()
    }


def assert_serves_each(client, texts):
    cards = [(card.id, getattr(card, "parent", None)) for card in client.openai.models.list()]
    assert cards == [(support.NAME, None), ("wide", support.NAME), ("small", support.NAME)]
    options = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    for name, text in texts.items():
        reply = client.openai.completions.create(model=name, **options)
        # The server leaves out a last character that was cut short.
        assert (reply.model, reply.choices[0].text.rstrip("\ufffd")) == (name, text.rstrip("\ufffd"))
    with pytest.raises(openai.NotFoundError, match="This server has `tiny`, `wide`, `small`"):
        client.openai.completions.create(model="other", **options)


def test_a_request_picks_its_adapter(checkpoint, device, folder, texts):
    model = load(checkpoint).to(device)
    engine = Engine(model, tokenizer(checkpoint), max_batch_size=1, max_model_len=support.LENGTH)
    for name in CONFIGS:
        engine.load_adapter(name, folder / name)
    with support.serve_here(engine, tokenizer(checkpoint), model.config.vocab_size, list(CONFIGS)) as client:
        assert_serves_each(client, texts)


@pytest.mark.slow
def test_the_command_warms_its_adapters_and_its_draft_model_up(checkpoint, folder, texts, tmp_path):
    flags = [f"--lora={name}={folder / name}" for name in CONFIGS]
    flags += ["--draft_model", checkpoint, "--num_assistant_tokens", 2]
    with support.serve(checkpoint, tmp_path / "log", "--max_batch_size", 1, *flags) as server:
        server.text(max_tokens=8, temperature=0, extra_body={"ignore_eos": True})
        captures = server.metric("graph_captures_total")
        assert_serves_each(server, texts)
        assert server.metric("graph_captures_total") == captures
        # The draft model is the base model, so it is right for that and often wrong for the adapters.
        assert 0 < server.metric("accepted_draft_tokens_total") < server.metric("draft_tokens_total")


def test_an_adapter_cannot_have_the_models_name(capsys, tmp_path):
    assert main(["serve", str(tmp_path), "--served_model_name", "a", "--lora", f"a={tmp_path}"]) == 2
    assert "the model's own name" in capsys.readouterr().err
