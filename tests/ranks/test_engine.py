"""Engines on two and four gloo processes, against one process and against stock.

In lazy mode, starting the processes takes most of the time, so one launch runs a whole group of cases.
In eager mode compiling does, so each case has a launch of its own.
"""

import functools
from pathlib import Path

import numpy as np
import pytest

from tests.support import agents, images, loras, mxfp4, ranked
from tests.support.launching import on_ranks
from tests.support.models import load
from tests.support.prompts import random_prompts
from tests.support.selection import STACK
from tests.support.traffic import assert_equal_solo_runs

pytestmark = [
    pytest.mark.emulator,
    pytest.mark.classes("transformers"),
    pytest.mark.depends_on("mode", slow=True),
]

CHECKPOINTS = Path(__file__).parents[1] / "quantization" / "checkpoints"
PROMPTS = random_prompts(9, 3, 37)
IMAGE_PROMPT = images.processed("llava", [5, ("image", 0), 6, 7])
# Four ranks hold each of its two heads of keys and values twice. Neither number divides its vocabulary.
ODD = {"vocab_size": 99, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
PLAIN = ["qwen2_moe", "gpt_oss", "deepseek_v3", "phi3", "cohere"]
FP8 = {"quantization": "fp8"}
# For each: the model, and the arguments of `load_model` and of `Engine`.
QUANTIZED = {
    **{name: (name, {}, {}) for name in ("gptq-act-order", "gptq-experts", "ct-w4a16-channel", "fp8-block")},
    "fp8": ("llama", FP8, {"kv_cache_dtype": "fp8"}),
    "fp8 experts": ("qwen3_moe", FP8, {}),
}


@pytest.fixture(scope="module")
def paths(stock, tmp_path_factory):
    named = {family: stock.tiny(family) for family in (*PLAIN, "llama", "qwen3_moe")}
    named |= {family: stock.tiny(family, **agents.changes(family)) for family in agents.ON_RANKS}
    named["many experts"] = stock.tiny("qwen2_moe", num_experts=20)
    # Half of its three groups of inner features ends inside a group.
    named["mxfp4"], named["dequantized"] = mxfp4.write(stock, tmp_path_factory.mktemp("mxfp4"))
    named["cohere"] = stock.tiny("cohere", use_qk_norm=True)
    named |= {"odd": stock.tiny("llama", **ODD), "llava": stock.tiny("llava", **images.CHANGES["llava"])}
    return (
        named
        | {path.name: path for path in CHECKPOINTS.iterdir()}
        | {"loras": tmp_path_factory.mktemp("loras")}
    )


@pytest.fixture(scope="module")
def lora_tokens(stock, paths):
    return loras.prepare(stock, paths["llama"], paths["loras"], loras.VARIED, PROMPTS, max_new_tokens=8)


def quantized_job(name, paths):
    model, loading, settings = QUANTIZED[name]
    return functools.partial(ranked.served, paths[model], PROMPTS, loading, **settings)


@pytest.fixture(scope="module")
def results(runtime, paths, lora_tokens, tmp_path_factory):
    """results(ranks, case) has what each rank returned."""
    job = functools.partial
    odd = job(ranked.traffic, paths["odd"], prompt_lookup_num_tokens=2)
    with_experts = job(ranked.traffic, paths["qwen3_moe"], draft_path=paths["llama"])
    quick_on_two = {
        "odd": odd,
        "generate": job(ranked.generated, paths["odd"], PROMPTS),
        "loras": job(ranked.with_loras, paths["llama"], paths["loras"], PROMPTS),
        "image": job(ranked.served, paths["llava"], [IMAGE_PROMPT]),
        "nan": job(ranked.with_nan_on_the_last_rank, paths["llama"], PROMPTS),
        "latent": job(ranked.in_a_pool_for_one, paths["deepseek_v3"], PROMPTS),
        "misuse": job(ranked.misuse, paths["llama"]),
        "many experts": job(ranked.with_experts, paths["many experts"], PROMPTS),
    }
    agents_on_two = [{family: job(ranked.with_agents, paths[family], family)} for family in agents.ON_RANKS]
    slow_on_two = {"qwen3_moe": with_experts, "warm": job(ranked.compiled_after_warm_up, paths["llama"])}
    slow_on_two["many fp8 experts"] = job(ranked.with_experts, paths["many experts"], PROMPTS, **FP8)
    slow_on_two["mxfp4"] = job(ranked.with_experts, paths["mxfp4"], PROMPTS)
    slow_on_two["mxfp4 as fp8"] = job(ranked.with_experts, paths["mxfp4"], PROMPTS, **FP8)
    on_four = {
        "many experts": quick_on_two["many experts"],
        "mxfp4": slow_on_two["mxfp4"],
        "odd": odd,
        "qwen3_moe": with_experts,
        "latent": quick_on_two["latent"],
        **{family: job(ranked.served, paths[family], PROMPTS) for family in PLAIN},
        **{name: quantized_job(name, paths) for name in QUANTIZED},
    }
    groups = {2: [quick_on_two | agents_on_two[0], slow_on_two, *agents_on_two[1:]], 4: [on_four]}
    found = {}

    def result(ranks, case):
        if (ranks, case) not in found:
            group = next(jobs for jobs in groups[ranks] if case in jobs)
            jobs = group if runtime.mode == "lazy" else {case: group[case]}
            returned = on_ranks(ranks, runtime.mode, tmp_path_factory.mktemp("ranks"), jobs)
            found.update({(ranks, name): value for name, value in returned.items()})
        return found[ranks, case]

    return result


def prompt_logprobs(outputs):
    return np.array([entry.logprob for output in outputs for entry in output.prompt_logprobs[1:]])


@pytest.mark.slow_except("2-odd")
@pytest.mark.parametrize("model", ["odd", "qwen3_moe"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_random_traffic_in_a_tiny_pool_equals_solo_runs(ranks, model, results, paths, stock):
    served, stats, share = results(ranks, model)[0]
    whole = load(paths[model])
    assert_equal_solo_runs(served, whole, stock)
    assert stats.preemptions > 0 and stats.graph_replays > 0 and stats.draft_tokens > 0
    assert any(output.cached_tokens for *_, output in served)
    assert any(params.temperature for _, params, _ in served)
    assert share["weights"] < 1.3 * whole.num_parameters() / ranks and share["heads"] == 1


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_share_a_latent_cache_where_room_is_short(ranks, results, paths, stock):
    (short, tokens), (ample, same_tokens) = results(ranks, "latent")[0]
    assert tokens == same_tokens == stock.solo(paths["deepseek_v3"], PROMPTS, **ranked.FULL)
    assert (short.ranks, short.tokens, ample.ranks, ample.tokens) == (ranks, 64 * ranks, 1, 64 * 4)


@pytest.mark.slow_except(agents.ON_RANKS[0])
@pytest.mark.parametrize("family", agents.ON_RANKS)
def test_agents_in_a_tiny_pool_equal_solo_runs(family, results, paths, stock):
    (served, seen, share), left_on_host = results(2, family)
    assert_equal_solo_runs(served, load(paths[family]), stock)
    assert seen == agents.expected(family) and share == 1 and left_on_host == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in QUANTIZED if name != "fp8 experts"])
def test_quantized_shares_equal_the_whole(name, results, paths):
    outputs, alone = results(4, name)[0], quantized_job(name, paths)(is_shared=False)
    assert [output.token_ids for output in outputs] == [output.token_ids for output in alone]
    assert np.median(abs(prompt_logprobs(outputs) - prompt_logprobs(alone))) < 1e-4


@pytest.mark.slow
def test_fp8_experts_stay_near_the_whole(results, paths):
    """Intel's op finds a scale for each rank's part of an expert's inner results."""
    found = prompt_logprobs(results(4, "fp8 experts")[0])
    alone = prompt_logprobs(quantized_job("fp8 experts", paths)(is_shared=False))
    assert np.median(abs(found - alone)) < 0.1 * alone.std()


@pytest.mark.slow
@pytest.mark.parametrize("family", PLAIN)
def test_other_kinds_of_model(family, results, paths, stock):
    outputs = results(4, family)[0]
    assert [output.token_ids for output in outputs] == stock.solo(paths[family], PROMPTS, **ranked.FULL)
    expected = -stock.losses(paths[family], PROMPTS[2]).numpy()
    assert prompt_logprobs(outputs[2:]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow_except("many experts-many experts-2")
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(("case", "plain"), [("many experts", "many experts"), ("mxfp4", "dequantized")])
def test_whole_experts_and_packed_slices_equal_stock(case, plain, ranks, results, paths, stock):
    found = results(ranks, case)
    assert found[0]["tokens"] == stock.solo(paths[plain], PROMPTS, **ranked.FULL)
    expected = stock.logprobs(paths[plain], PROMPTS[0]).numpy()
    assert all(np.allclose(rank["own logprobs"], expected, atol=1e-4) for rank in found)
    is_whole = case == "many experts" and STACK == "5"
    shares = [range(rank * 20 // ranks, (rank + 1) * 20 // ranks) for rank in range(ranks)]
    assert [rank["held"] for rank in found] == (shares if is_whole else [None] * ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "model"), [("many fp8 experts", "many experts"), ("mxfp4 as fp8", "mxfp4")])
def test_fp8_experts_on_two_ranks_have_the_weights_of_one(case, model, results, paths):
    alone = ranked.with_experts(paths[model], PROMPTS, is_shared=False, **FP8)
    found = results(2, case)[0]
    assert found["tokens"] == alone["tokens"]
    assert np.allclose(found["own logprobs"], alone["own logprobs"], atol=1e-4)


def test_every_rank_generates_the_same(results, paths, stock):
    first, second = results(2, "generate")
    assert first == second and first["greedy"] == stock.solo(paths["odd"], PROMPTS, max_new_tokens=8)
    assert first["sampled"] != first["greedy"]


def test_loras(results, lora_tokens):
    assert results(2, "loras")[0] == lora_tokens


def test_an_image(results, paths, stock):
    (output,) = results(2, "image")[0]
    assert output.token_ids == stock.generate(paths["llava"], **IMAGE_PROMPT, **ranked.FULL)[0, -8:].tolist()


def test_a_nan_that_only_another_rank_stores_fails_its_request_alone(results, paths, stock):
    reason, tokens = results(2, "nan")[0]
    assert reason == "error"
    assert tokens == stock.solo(paths["llama"], PROMPTS, max_new_tokens=8, suppress_tokens=[1])


def test_what_would_hang_is_refused(results):
    leader, follower = results(2, "misuse")
    assert leader == [
        "Rank 0 takes the requests. Only the other ranks call follow().",
        "The other ranks are following an earlier engine. Close that one first.",
        "The other ranks are following an engine. Close it before calling generate().",
        "`model.layers.0.self_attn.scaling` has changed. Close this engine, and make a new one on each rank.",
        "This engine is closed.",
    ]
    assert follower == ["Rank 0 takes the requests. Call follow() on this one, rank 1."]


@pytest.mark.slow
def test_no_rank_compiles_after_warm_up(results, runtime):
    for cold, only_warm_up, with_traffic in results(2, "warm"):
        assert cold.compilations > 0
        assert with_traffic.captures == only_warm_up.captures
        assert with_traffic.compilations == only_warm_up.compilations == 0
        if runtime.mode == "lazy":
            assert with_traffic.captures == cold.captures > 0
            assert with_traffic.replays > only_warm_up.replays
