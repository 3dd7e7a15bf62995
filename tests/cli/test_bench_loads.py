"""The benchmark's loads, and that each way of serving one gives the same tokens."""

import argparse
import json

import pytest

import optimum_gen_hpu
from optimum_gen_hpu.cli import bench
from optimum_gen_hpu.execution.buckets import Buckets
from optimum_gen_hpu.tools.bench.loads import Loads
from optimum_gen_hpu.tools.bench.scenarios import SCENARIOS
from optimum_gen_hpu.tools.bench.spec import CONTINUOUS, HABANA, OURS
from optimum_gen_hpu.tools.bench.worker import conversations, generate_timing
from optimum_gen_hpu.tools.bench.worker.contender import Contender
from optimum_gen_hpu.tools.bench.worker.generate_timing import by_length
from optimum_gen_hpu.tools.loading import has_transformers_4, installed_version
from tests.support.models import SMOL, make_tiny, save_tiny, tokenizer

pytestmark = pytest.mark.classes("transformers")

STOCK = "transformers-4"  # for either version, as nothing here goes through a worker's check of it
# Nine conversations make two batches, and their messages and replies differ in length.
TURNS = [
    {
        "messages": [list(range(3 + row + turn, 20 + 2 * row)) for row in range(9)],
        "lengths": [2 + (row + turn) % 3 for row in range(9)],
    }
    for turn in range(3)
]


def load_of(name, *words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return SCENARIOS[name](Loads(parser.parse_args(words), SMOL)).entries[0].arguments


def contender(name, runtime, family="llama"):
    model = make_tiny(family, {}).eval().to(runtime.device)
    if name == OURS:
        optimum_gen_hpu.enable(model)
    made = Contender(name, family, "cpu", "auto", False, False, 1, model)
    made.runtime = runtime
    return made


@pytest.fixture(scope="module")
def each_alone(runtime):
    """The replies to TURNS, with a call for each prompt."""
    stock = contender(STOCK, runtime)
    caller = generate_timing.Caller(stock, generate_timing.options(stock), several_shapes=False)

    def reply(prompts, lengths):
        return [caller.call([prompt], length)[0][0] for prompt, length in zip(prompts, lengths, strict=True)]

    return conversations.converse(TURNS, reply)["tokens"]


def test_the_usual_load_fills_no_bucket():
    load = load_of("decode-1")
    prompt = len(load["prompts"][0])
    total = prompt + load["lengths"][0]
    assert Buckets().prompt(prompt) > prompt
    assert Buckets().length(total) > total


@pytest.mark.parametrize(("words", "length"), [([], 129), (["--prompt_tokens", "150"], 193)])
def test_the_padded_prompt_is_one_token_past_a_bucket(words, length):
    assert len(load_of("first-token-padded", *words)["prompts"][0]) == length


def test_ragged_prompts_span_their_range_and_share_no_prefix():
    prompts = load_of("engine-ragged")["prompts"]
    lengths = list(map(len, prompts))
    assert (min(lengths), max(lengths)) == (30, 2000)
    assert lengths != sorted(lengths)
    assert len({tuple(prompt[:4]) for prompt in prompts}) == len(prompts)


def test_conversations_share_their_system_prompt_and_no_more():
    turns = load_of("engine-chat")["turns"]
    assert [len(turn["messages"]) for turn in turns] == [24] * 4
    assert len({tuple(message[:30]) for message in turns[0]["messages"]}) == 1
    assert len({tuple(message[:34]) for message in turns[0]["messages"]}) == 24


@pytest.mark.parametrize(
    ("lengths", "batches"),
    [
        ([5] * 8, [list(range(8))]),
        ([5] * 8 + [4], [[8], list(range(8))]),
        ([30, 2000, 40, 1500], [[2, 0], [1, 3]]),
    ],
)
def test_a_peers_batches_hold_prompts_of_like_length(lengths, batches):
    assert by_length([[1] * length for length in lengths]) == batches


def test_a_turns_prompt_is_the_whole_history_with_the_replies():
    seen = []

    def reply(prompts, lengths):
        seen.append(prompts)
        return [[9] * length for length in lengths]

    turns = [{"messages": [[1], [2]], "lengths": [1, 2]}, {"messages": [[3], [4]], "lengths": [1, 1]}]
    assert conversations.converse(turns, reply)["new tokens"] == 5
    assert seen == [[[1], [2]], [[1, 9, 3], [2, 9, 9, 4]]]


def test_sorted_batches_reply_as_each_prompt_alone_does(runtime, each_alone):
    assert conversations.from_scratch(contender(STOCK, runtime), TURNS)()["tokens"] == each_alone


def test_stock_generate_computes_no_history_twice(runtime, each_alone):
    stock = contender(STOCK, runtime)
    run = conversations.with_caches(stock, TURNS)
    widths = []
    stock.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: widths.append(ids[0].shape[1])
    )
    assert run()["tokens"] == each_alone
    assert max(widths) == len(TURNS[0]["messages"][-1])


def test_the_engine_reuses_earlier_turns_and_not_an_earlier_round(runtime, each_alone):
    run = conversations.in_engine(contender(OURS, runtime), TURNS)
    first = run()
    assert first["tokens"] == each_alone
    assert run()["cached tokens"] == first["cached tokens"] > 0


@pytest.mark.emulator
@pytest.mark.skipif(has_transformers_4(), reason="the manager is transformers 5's")
def test_the_manager_reuses_earlier_turns_and_not_an_earlier_round(runtime, each_alone):
    peer = contender(CONTINUOUS, runtime)
    fed = []
    peer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    messages = sum(len(message) for turn in TURNS for message in turn["messages"])
    with peer.cleanup:
        run = conversations.in_manager(peer, TURNS)
        for _ in range(2):
            fed.clear()
            assert run()["tokens"] == each_alone
            assert messages < sum(fed) < 2 * messages


def test_beam_search_runs_to_its_length_and_agrees_with_stock(runtime):
    ours, stock = (
        generate_timing.beam_search(contender(name, runtime, "t5"), [5, 6, 7, 2], length=6, beams=4)()
        for name in (OURS, STOCK)
    )
    assert ours["tokens"] == stock["tokens"]
    assert ours["decode steps"] == 5


def test_beam_search_refuses_a_model_without_an_encoder(runtime):
    with pytest.raises(RuntimeError, match="--beam_model"):
        generate_timing.beam_search(contender(OURS, runtime), [5, 6, 7], length=6, beams=4)


@pytest.mark.depends_on("stack")
@pytest.mark.emulator
@pytest.mark.skipif(installed_version(HABANA) is None, reason="needs optimum-habana")
def test_optimum_habana_keeps_its_tokens_with_a_graph_for_each_batch(command, tmp_path):
    model = tmp_path / "model"
    save_tiny(model, "llama", {"vocab_size": len(tokenizer(SMOL)), "hidden_size": 16})
    tokenizer(SMOL).save_pretrained(model)
    outcome = command(
        *("bench", "--model", model, "--device", "cpu", "--threads", 1, "--output_dir", tmp_path),
        *("--only", "engine", "--requests", 10, "--peers", HABANA, "--repeats", 1),
    )
    assert outcome.status == 0, outcome.err
    [row] = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["against"], row["tokens_differ"]) == (HABANA, [])
