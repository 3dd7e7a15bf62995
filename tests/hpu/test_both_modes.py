"""The main job in whichever mode this run uses: HPU graphs in lazy mode, torch.compile in eager mode."""

import pytest
import torch

from optimum_gen_hpu import Engine, SamplingParams
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.graphs import CapturePolicy, GraphCache
from tests.support.prompts import generate, random_prompts

pytestmark = pytest.mark.depends_on("mode", "classes", "stack", slow=True)


@pytest.fixture
def compilations():
    from habana_frameworks.torch.hpu.metrics import metric_global

    return lambda: dict(metric_global("graph_compilation").stats())["TotalNumber"]


@pytest.mark.depends_on("mode")
@pytest.mark.parametrize(
    "family", [pytest.param("llama", marks=pytest.mark.depends_on("mode", "classes", "stack")), "t5"]
)
def test_generate_equals_stock_and_compiles_nothing_after_warm_up(family, tiny, stock, strict, compilations):
    # With a size of its own, the model finds no recipe that another test has left.
    model, counts = tiny(family, vocab_size=101), [compilations()]
    for seed, (lengths, penalty, captures) in enumerate([((9, 4), 1.2, 1), ((3, 20), 1.7, 0)]):
        prompts = random_prompts(*lengths, seed=seed)
        options = {"max_new_tokens": 6 + seed, "repetition_penalty": penalty}
        assert generate(model, prompts, **options) == stock.solo(model, prompts, **options)
        assert (model.generation_stats.graph_captures, model.generation_stats.bypassed_calls) == (captures, 1)
        counts.append(compilations())
    assert counts[0] < counts[1] == counts[2]


@pytest.mark.depends_on("mode")
def test_sampling_does_not_depend_on_capture(tiny, capture):
    model, prompts = tiny(num_hidden_layers=1), random_prompts(5)
    options = {"do_sample": True, "top_p": 0.9, "seed": 3, "max_new_tokens": 10, "use_flash_attention": True}
    assert generate(model, prompts, **options) == generate(model, prompts, **options, **{capture: False})
    assert model.generation_stats.graph_replays == 0


@pytest.mark.depends_on("mode")
@pytest.mark.classes("transformers")
def test_the_engine_equals_stock(tiny, stock, runtime):
    model, prompts = tiny(num_hidden_layers=1), random_prompts(40, 3, 8)
    engine = Engine(model, max_batch_size=1, prefill_chunk_size=32)
    outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=6))
    assert [output.token_ids for output in outputs] == stock.solo(model, prompts, max_new_tokens=6)
    # A step, and a prompt's first chunk. Only eager mode compiles the later one.
    assert engine.stats.graph_captures == (2 if runtime.mode == "lazy" else 3)


@pytest.mark.slow_except("llama")
@pytest.mark.depends_on("mode")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_deeper_model_compiles_no_more(family, tiny, stock, strict, compilations):
    counts, prompts = [], random_prompts(6, 3)
    for layers, size in [(3, 40), (9, 56)]:  # with a size of its own, neither finds the other's recipes
        depth = (
            {"num_layers": layers, "d_model": size}
            if family == "t5"
            else {"num_hidden_layers": layers, "hidden_size": size}
        )
        model, before = tiny(family, **depth), compilations()
        assert generate(model, prompts, max_new_tokens=4) == stock.solo(model, prompts, max_new_tokens=4)
        counts.append(compilations() - before)
    assert 0 < counts[1] <= counts[0]


@pytest.mark.depends_on("mode")
@pytest.mark.classes("transformers")
@pytest.mark.usefixtures("restless_drafts")
def test_beams_drafts_and_scores_equal_stock_whatever_lazy_mode_says(tiny, stock):
    model, prompts = tiny(), random_prompts(7, 4)
    options = {"max_new_tokens": 8, "eos_token_id": None}
    beams = generate(model, prompts, num_beams=2, lazy_mode=True, **options)
    assert beams == stock.solo(model, prompts, num_beams=2, **options)
    scored = {"prompt_logprobs": 0, "return_dict_in_generate": True}
    drafted = generate(model, prompts, assistant_model=tiny(), num_assistant_tokens=2, **scored, **options)
    assert drafted == stock.solo(model, prompts, **options) and model.generation_stats.acceptance_rate > 0.6


@pytest.mark.depends_on("mode")
@pytest.mark.usefixtures("restless_drafts")
def test_layers_that_differ_get_functions_of_their_own(tiny, stock):
    """Every other layer of this model has no rotary embedding."""
    model, prompts = tiny("smollm3", num_hidden_layers=4), random_prompts(6, 20)
    engine = Engine(model, block_size=32, prompt_lookup_num_tokens=1)
    outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=6))
    assert [output.token_ids for output in outputs] == stock.solo(model, prompts, max_new_tokens=6)


@pytest.mark.depends_on("mode")
def test_autocast_acts_once_in_a_captured_step(tiny, capture, device):
    """A second time, it would round the rotary angles, which the model keeps in float32."""
    model, ids = tiny(num_hidden_layers=1), torch.tensor(random_prompts(300))
    options = {
        "max_new_tokens": 3,
        "ignore_eos": True,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    with torch.autocast(device.type, torch.bfloat16):
        captured, plain = (model.generate(ids, **options, **{capture: on}).logits for on in (True, False))
    torch.testing.assert_close(captured, plain, atol=0.1, rtol=0)


@pytest.mark.classes("transformers")
def test_autocast_leaves_the_sampler_alone(tiny, device):
    """A card's also rounds products and softmax, and bfloat16 cannot tell these tokens' blocks apart."""
    model, tokens = tiny(num_hidden_layers=1, vocab_size=70_001), [66_000, 70_000]
    params = SamplingParams(top_p=0.9, max_tokens=8, seed=1, logprobs=1, logit_bias=dict.fromkeys(tokens, 50))
    with torch.autocast(device.type, torch.bfloat16):
        assert (torch.ones(1, device=device) * 2).dtype == torch.bfloat16
        (output,) = Engine(model, max_batch_size=1, max_model_len=16).generate([[5, 6]], params)
    assert set(output.token_ids) <= set(tokens) and len(output.token_ids) == 8


@pytest.mark.depends_on("mode")
def test_a_users_processor_keeps_its_autocast(tiny, device):
    seen = []

    def processor(_, scores):
        seen.append(torch.is_autocast_enabled(device.type))
        return scores * 1

    with torch.autocast(device.type, torch.bfloat16):
        output = tiny(num_hidden_layers=1).generate(
            torch.tensor([[5, 6]]),
            max_new_tokens=2,
            ignore_eos=True,
            do_sample=True,
            logits_processor=[processor],
            return_dict_in_generate=True,
            output_scores=True,
        )
    assert seen == [True, True] and output.scores[0].dtype == torch.float32


@pytest.mark.depends_on("mode")
def test_the_other_modes_way_of_capturing_is_refused(tiny, runtime):
    name, needed = ("torch_compile", "eager") if runtime.mode == "lazy" else ("hpu_graphs", "lazy")
    with pytest.raises(ValueError, match=f"`{name}=True` needs {needed} mode"):
        generate(tiny(num_hidden_layers=1), random_prompts(3), max_new_tokens=2, **{name: True})


@pytest.mark.depends_on("mode")
@pytest.mark.parametrize("family", ["mamba", "gpt_oss", "deepseek_v3"])
def test_recurrent_states_experts_and_latents_equal_stock(family, tiny, stock):
    model, prompts, options = tiny(family), random_prompts(9, 3), {"max_new_tokens": 5, "eos_token_id": None}
    assert generate(model, prompts, **options) == stock.solo(model, prompts, **options)
    assert model.generation_stats.graph_replays == 3


@pytest.mark.depends_on("mode")
@pytest.mark.classes("transformers")
def test_blocks_that_swap_before_any_warm_up_stay_swapped(tiny, stock):
    """The first swap is traced or captured as it runs. A second run of its body would undo it."""
    model = tiny()
    engine = Engine(model)
    for seed in range(3):
        prompts = random_prompts(*[300] * 4, seed=seed)
        outputs = engine.generate(prompts, SamplingParams(temperature=0, max_tokens=4))
        assert [output.token_ids for output in outputs] == stock.solo(model, prompts, max_new_tokens=4)


@pytest.mark.depends_on("mode")
def test_a_body_takes_effect_once_however_it_writes(runtime):
    def zeros(*shape):
        return runtime.upload(torch.zeros(*shape))

    counter, pair, total, mean = zeros(1), runtime.upload(torch.tensor([1.0, 2.0])), zeros(1), zeros(1)

    def body(step):
        counter.view(1, 1).add_(step)
        pair.copy_(pair.flip(0))
        torch.add(total, step, out=total)
        torch._native_batch_norm_legit(pair[:, None], None, None, mean, mean * 0, True, 0.5, 1e-5)
        return (counter * 1).mul_(10)

    graphs = GraphCache(runtime.device)
    with runtime.launch():
        results = [
            graphs.run("body", body, [torch.ones(1)], CapturePolicy(captures=True), PassCounters()).item()
            for _ in range(3)
        ]
    assert results == [10, 20, 30]
    assert [tensor.tolist() for tensor in (counter, pair, total, mean)] == [[3], [2, 1], [3], [1.5 * 7 / 8]]


def test_a_replay_leaves_the_inputs_of_the_capture_alone(runtime):
    graphs, inputs = GraphCache(runtime.device), [torch.ones(1), torch.zeros(1)]
    with runtime.launch():
        for values in inputs:
            graphs.run(
                "double", lambda each: each * 2, [values], CapturePolicy(captures=True), PassCounters()
            )
    assert [values.item() for values in inputs] == [1, 0]
