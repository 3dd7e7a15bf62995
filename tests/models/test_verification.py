"""Verification admits what the step computes rightly, whoever wrote it, and nothing else."""

import functools
import inspect

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import optimum_gen_hpu
from optimum_gen_hpu import Engine
from optimum_gen_hpu.models.backends import select
from optimum_gen_hpu.runtime import experts, kernels
from tests.support.models import SMOL, load
from tests.support.prompts import batch, generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

PROMPTS = random_prompts(9, 9)
FULL = {"max_new_tokens": 6, "eos_token_id": None}
IS_V5 = not transformers.__version__.startswith("4.")


@pytest.fixture(autouse=True)
def _by_default_as_hub_code(request):
    if "users_code" not in request.fixturenames:
        request.getfixturevalue("as_hub_code")


@pytest.fixture
def users_code():
    """For a test in which this file's code is a user's own."""


def swallowed_read(states):
    try:
        states.sum().item()
    except RuntimeError:
        return states
    return states


def step_only_read(states):
    return states + 0 * states.max().item() if states.shape[1] == 1 else states


def counting():
    calls = []
    return lambda states: states + 1e-9 * len(calls.append(None) or calls)


def counting_behind_matmul():
    count = counting()
    return lambda states: (
        count(states) @ torch.eye(states.shape[-1], dtype=states.dtype, device=states.device)
    )


def writing_through_a_view():
    kept = []

    def fault(states):
        kept.append(kept[0] if kept else states.new_zeros(4))
        kept[0][:2].copy_(states[0, 0, :2])
        return states

    return fault


# Each takes and returns an MLP's output, [B, Q, hidden].
FAULTS = {
    "item": (lambda: lambda x: x + 0 * x.max().item(), "reads a tensor on the host"),
    "bool": (lambda: lambda x: x if x.isfinite().all() else -x, "reads a tensor on the host"),
    "tolist": (lambda: lambda x: x + 0 * x[0, 0].tolist()[0], "reads a tensor on the host"),
    "cpu": (lambda: lambda x: x.cpu().to(x.device), "reads a tensor on the host"),
    "swallowed": (lambda: swallowed_read, "reads a tensor on the host"),
    "in-steps-only": (lambda: step_only_read, "reads a tensor on the host"),
    "mask": (lambda: lambda x: x + 0 * x[x > 0].sum(), "a shape that depends on the data"),
    "nonzero": (lambda: lambda x: x + 0 * x.nonzero().sum(), "a shape that depends on the data"),
    "fallback": (lambda: lambda x: x + 0 * x.float().histc(4, -1, 1).sum(), "falls back to the CPU"),
    "float64": (lambda: lambda x: x.double().to(x.dtype), "float64"),
    "counter": (counting, "a Python value that changes from step to step"),
    "counter-behind-matmul": (counting_behind_matmul, "a Python value that changes from step to step"),
    "view": (writing_through_a_view, "writes through a view"),
    "mixes-tokens": (lambda: lambda x: x + x.cumsum(1), "differ from those of its own forward pass"),
    "mixes-rows": (lambda: lambda x: x + 2 * x.roll(1, 0), "differ from those of its own forward pass"),
}


def planted(model, fault):
    """As Hub code or a subclass would have it: in the class of one module."""
    mlp = model.model.layers[0].mlp

    class Faulty(type(mlp)):
        def forward(self, states):
            return fault(super().forward(states))

    mlp.__class__ = Faulty
    return model


@pytest.mark.slow_except(torch.bfloat16)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_delegated_with_its_reason(name, dtype, tiny, caplog):
    make_fault, reason = FAULTS[name]
    model = planted(tiny().to(dtype), make_fault())
    rows = generate(model, PROMPTS, **FULL)
    assert reason in model.generation_stats.delegated and reason in caplog.text
    own = optimum_gen_hpu.disable(model).generate(**batch(PROMPTS), **FULL)
    assert rows == own[:, 9:].tolist()
    with pytest.raises(ValueError, match=f"Engine cannot run this model, because .*{reason}"):
        Engine(model)


def test_the_reason_names_the_line(tiny):
    model = planted(tiny(), step_only_read)
    generate(model, PROMPTS, **FULL)
    assert "test_verification.step_only_read, line" in model.generation_stats.delegated


def test_a_fault_in_a_hook_comes_and_goes_with_the_hook(tiny):
    model = tiny()
    with model.model.norm.register_forward_hook(lambda _, args, output: step_only_read(output)):
        generate(model, PROMPTS, **FULL)
        assert "reads a tensor on the host" in model.generation_stats.delegated
    generate(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None


def test_a_patched_helper_function_is_checked_although_the_same_architecture_has_passed(tiny, monkeypatch):
    used = tiny("gemma")
    generate(used, PROMPTS, **FULL)
    home = transformers.models.gemma.modeling_gemma
    original = home.rotate_half
    monkeypatch.setattr(home, "rotate_half", lambda x: original(x) + 0 * x.max().item())
    for model in (tiny("gemma"), used):
        generate(model, PROMPTS, **FULL)
        assert "reads a tensor on the host" in model.generation_stats.delegated


@pytest.mark.depends_on("stack")
@pytest.mark.skipif(IS_V5, reason="transformers 5 has an interface for experts")
def test_a_patched_method_is_checked_although_the_same_architecture_has_passed(tiny, monkeypatch, caplog):
    used = tiny("deepseek_v3")
    generate(used, PROMPTS, **FULL)
    block = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3MoE
    original = block.moe
    monkeypatch.setattr(block, "moe", lambda *args: original(*args))
    for model in (tiny("deepseek_v3"), used):
        generate(model, PROMPTS, **FULL)
        assert model.generation_stats.delegated
    assert "`DeepseekV3MoE.moe` has changed" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_starts_at_a_long_cache_is_not_captured(dtype, tiny):
    model = tiny().to(dtype)

    class Late(type(model.model.layers[0].self_attn)):
        def forward(self, *args, **kwargs):
            cache = kwargs["cache" if IS_V5 else "past_key_value"]
            output, weights = super().forward(*args, **kwargs)
            return (output * 1.01 if cache is not None and cache.get_seq_length() > 300 else output), weights

    model.model.layers[0].self_attn.__class__ = Late
    generate(model, PROMPTS, **FULL)
    assert "the cache's length" in model.generation_stats.delegated


def test_a_model_that_checks_its_mask_against_the_caches_length_is_captured(tiny, stock):
    model = tiny("xglm")
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("layer_types", ["full_attention", "dilated_attention"], "layer type that we do not know"),
        ("attention_window", 200, "`attention_window=200`"),
    ],
)
def test_custom_attention_with_a_setting_that_we_do_not_understand_is_refused(name, value, reason, tiny):
    model = tiny()
    attention = model.model.layers[0].self_attn
    attention.__class__ = type("Custom", (type(attention),), {})
    Engine(model)
    setattr(model.config, name, value)
    with pytest.raises(ValueError, match=reason):
        Engine(model)


def test_a_mask_rule_that_we_do_not_know_is_refused(tiny, monkeypatch):
    masks = transformers.masking_utils
    rule = masks.and_masks(
        masks.causal_mask_function, lambda row, head, query, key: (query - key) % 300 < 299
    )
    monkeypatch.setattr(masks, "causal_mask_function", rule)
    with pytest.raises(ValueError, match="mask has a rule that we do not know"):
        Engine(tiny())


def test_a_subclass_with_its_own_forward_pass_is_captured(stock, device, users_code):
    def make(path):
        class Tempered(transformers.LlamaForCausalLM):
            def forward(self, *args, **kwargs):
                output = super().forward(*args, **kwargs)
                output.logits = -output.logits
                return output

        return Tempered.from_pretrained(path).eval()

    path, inputs = stock.tiny("llama"), batch(PROMPTS[:1])
    expected = stock.run(
        lambda: make(path).generate(**inputs, max_new_tokens=6, eos_token_id=None)[:, 9:].tolist()
    )
    assert expected != stock.solo(path, PROMPTS[:1], **FULL)
    model = optimum_gen_hpu.enable(make(path).to(device))
    assert generate(model, [PROMPTS[0], [5, 6]], **FULL)[:1] == expected
    assert model.generation_stats.delegated is None
    assert [Engine(model).generate(PROMPTS[0], greedy(6, ignore_eos=True))[0].token_ids] == expected


def test_hub_code_is_captured(stock, device, tmp_path):
    source = "from transformers import LlamaConfig, LlamaForCausalLM\n"
    source += "class NewConfig(LlamaConfig):\n    model_type = 'new'\n"
    source += "class NewForCausalLM(LlamaForCausalLM):\n    config_class = NewConfig\n"
    source += "    def forward(self, *args, **kwargs):\n        return super().forward(*args, **kwargs)\n"
    (tmp_path / "modeling_new.py").write_text(source)
    plain = load(stock.tiny("llama"))
    plain.config.auto_map = {
        "AutoConfig": "modeling_new.NewConfig",
        "AutoModelForCausalLM": "modeling_new.NewForCausalLM",
    }
    plain.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert type(model).__name__ == "NewForCausalLM"
    prompts = random_prompts(9, 3)
    rows = generate(optimum_gen_hpu.enable(model.to(device)), prompts, **FULL)
    assert rows == stock.solo(stock.tiny("llama"), prompts, **FULL)
    assert model.generation_stats.delegated is None


@pytest.mark.parametrize(
    ("home", "kernel", "family"),
    [(experts, "mixture_of_experts", "qwen3_moe"), (kernels, "attention", "llama")],
)
@pytest.mark.faulty_card
def test_a_faulty_kernel_is_left_out(home, kernel, family, tiny, stock, monkeypatch, caplog):
    right = getattr(home, kernel)
    monkeypatch.setattr(home, kernel, lambda *args: -right(*args))
    monkeypatch.setattr(select, "_passed", {})
    for model in (tiny(family), tiny(family)):  # the first's verdict must not admit the second unchecked
        caplog.clear()
        assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
        assert model.generation_stats.delegated is None and "slower" in caplog.text


@pytest.mark.parametrize("fault", [lambda x: x, step_only_read])
def test_a_model_is_verified_once(fault, tiny):
    model, widths = planted(tiny(), fault), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    generate(model, PROMPTS, max_new_tokens=1)
    assert len(widths) > 1
    widths.clear()
    generate(model, PROMPTS, max_new_tokens=1)
    assert len(widths) == 1


def test_an_error_that_passes_does_not_condemn_the_model(tiny):
    model, failures = tiny(), [RuntimeError("out of memory")]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    model.model.norm.register_forward_pre_hook(fail_once)
    generate(model, PROMPTS, **FULL)
    assert "out of memory" in model.generation_stats.delegated
    generate(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None


def test_verification_draws_no_random_numbers(tiny):
    model = planted(tiny("qwen3"), lambda x: x)
    before = torch.get_rng_state()
    Engine(model)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_a_real_model_passes_in_bfloat16_and_fails_with_wrong_positions(device):
    model = load(SMOL).to(device, torch.bfloat16)
    Engine(model, max_batch_size=1, max_model_len=16)
    rotary = model.model.rotary_emb

    class FromZero(type(rotary)):
        def forward(self, states, position_ids):
            return super().forward(
                states, position_ids * 0 + torch.arange(states.shape[1], device=states.device)
            )

    rotary.__class__ = FromZero
    with pytest.raises(ValueError, match="differ from those of its own forward pass"):
        Engine(model, max_batch_size=1, max_model_len=16)


def compare_logits_without_us(model):
    """Returns the statistics of the call with us."""
    options = {**batch(PROMPTS), **FULL, "return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(**options).logits
    stats = model.generation_stats
    own = optimum_gen_hpu.disable(model).generate(**options).logits
    torch.testing.assert_close(logits, own, atol=2e-4, rtol=0)
    return stats


def reversed_output(module):
    module.__class__ = type(
        "Own", (type(module),), {"forward": lambda self, *a: -super(type(self), self).forward(*a)}
    )


def without_an_expert(block):
    class Own(type(block)):
        def forward(self, states):
            is_banned = torch.arange(16, device=states.device) == 5
            with self.gate.register_forward_hook(lambda _, args, logits: logits.masked_fill(is_banned, -99)):
                return super().forward(states)

    block.__class__ = Own


@pytest.mark.depends_on("stack")
@pytest.mark.skipif(IS_V5, reason="transformers 5 has an interface for experts")
@pytest.mark.parametrize(
    ("family", "change", "is_captured"),
    [
        ("qwen3_moe", lambda layer: reversed_output(layer.mlp.experts[3]), True),
        ("qwen3_moe", lambda layer: setattr(layer.mlp.experts[3], "act_fn", torch.nn.Tanh()), True),
        ("qwen3_moe", lambda layer: without_an_expert(layer.mlp), False),
        ("granitemoe", lambda layer: reversed_output(layer.block_sparse_moe.output_linear), False),
    ],
)
def test_a_users_change_to_a_later_layers_experts_is_never_passed_over(family, change, is_captured, tiny):
    model = tiny(family, num_experts=16)
    change(model.model.layers[1])
    assert (compare_logits_without_us(model).delegated is None) == is_captured


def skipping_an_expert(own_loop):
    """Two tokens that go to other experts do not show it."""
    return lambda self, states, chosen, weights: own_loop(self, states, chosen, weights * (chosen != 5))


def in_a_subclass(model, experts, forward, monkeypatch):
    subclass = type("Own", (type(experts),), {"forward": forward})
    experts.__class__ = transformers.integrations.moe.use_experts_implementation(subclass)
    model.set_experts_implementation("eager")


def as_an_implementation(model, experts, forward, monkeypatch):
    monkeypatch.setitem(transformers.integrations.moe.ExpertsInterface._global_mapping, "batched_mm", forward)
    model.set_experts_implementation("batched_mm")


def as_a_callable_object(model, experts, forward, monkeypatch):
    experts.__class__ = type("Own", (type(experts),), {"forward": Bound(forward, experts)})


class Bound:
    def __init__(self, function, module):
        self.call = functools.partial(function, module)

    def __call__(self, *args):
        return self.call(*args)


@pytest.mark.skipif(not IS_V5, reason="transformers 4.55 has no interface for experts")
@pytest.mark.parametrize("install", [in_a_subclass, as_an_implementation, as_a_callable_object])
def test_a_users_loop_over_experts_is_never_passed_over(install, tiny, monkeypatch):
    model = tiny("qwen3_moe", num_experts=16)
    experts = model.model.layers[1].mlp.experts
    install(model, experts, skipping_an_expert(inspect.unwrap(type(experts).forward)), monkeypatch)
    assert compare_logits_without_us(model).delegated


@pytest.mark.depends_on("stack")
@pytest.mark.parametrize(
    ("family", "path"),
    [("qwen3_moe", "mlp.experts.act_fn") if IS_V5 else ("granitemoe", "block_sparse_moe.activation")],
)
def test_a_hook_on_the_experts_activation_runs(family, path, tiny, users_code):
    model = tiny(family)
    scale = torch.ones((), device=model.device)
    activation = model.model.layers[1].get_submodule(path)
    activation.register_forward_hook(lambda _, args, x: x * scale if x.device == scale.device else x)
    generate(model, PROMPTS, **FULL)
    scale.fill_(3)
    assert compare_logits_without_us(model).delegated is None


@pytest.mark.parametrize("attribute", ["forward", "act_fn"])
def test_a_patch_is_checked_although_the_same_architecture_has_passed(attribute, tiny):
    generate(tiny(), PROMPTS, **FULL)
    model, fault = tiny(), counting()
    mlp = model.model.layers[0].mlp
    original = mlp.forward if attribute == "forward" else torch.nn.functional.silu
    vars(mlp)[attribute] = functools.wraps(original)(lambda states: fault(original(states)))
    generate(model, PROMPTS, **FULL)
    assert "a Python value that changes" in model.generation_stats.delegated


@pytest.mark.parametrize("name", FAULTS)
def test_a_users_code_with_such_a_fault_runs_uncaptured(name, tiny, users_code):
    model = planted(tiny(), FAULTS[name][0]())
    rows, stats = generate(model, PROMPTS, **FULL), model.generation_stats
    assert stats.delegated is None and bool(stats.graph_replays) == (name == "mixes-tokens")
    assert rows == optimum_gen_hpu.disable(model).generate(**batch(PROMPTS), **FULL)[:, 9:].tolist()


def test_a_hook_may_read_on_the_host(tiny, stock, users_code):
    model, largest = tiny(), []
    model.model.norm.register_forward_hook(lambda _, args, output: largest.append(output.max().item()))
    expected = stock.solo(model, PROMPTS, **FULL)
    assert generate(model, PROMPTS, **FULL) == expected
    assert model.generation_stats.delegated is None and len(largest) == 6
    outputs = Engine(model).generate(PROMPTS, greedy(6, ignore_eos=True))
    assert [output.token_ids for output in outputs] == expected and len(largest) == 6 + 2 * 6


def test_a_hook_that_steers_only_the_reply_is_captured(tiny, users_code):
    model = tiny()
    plain = generate(model, PROMPTS, **FULL)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, x: x + 3 if x.shape[1] == 1 else x)
    steered = generate(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None
    assert (
        plain != steered == optimum_gen_hpu.disable(model).generate(**batch(PROMPTS), **FULL)[:, 9:].tolist()
    )


def keep_the_ends(_, args, kwargs):
    mask = kwargs.get("attention_mask")
    if mask is not None and mask.shape[-1] > 100:
        kwargs["attention_mask"] = torch.cat([mask[:, :4], mask[:, 4:-96] * 0, mask[:, -96:]], dim=1)
    return args, kwargs


def in_a_hook(module):
    module.register_forward_pre_hook(keep_the_ends, with_kwargs=True)


def in_its_class(module):
    class Own(type(module)):
        def forward(self, *args, **kwargs):
            args, kwargs = keep_the_ends(self, args, kwargs)
            return super().forward(*args, **kwargs)

    module.__class__ = Own


@pytest.mark.parametrize("install", [in_a_hook, in_its_class])
@pytest.mark.parametrize("path", ["", "model"])
def test_a_forward_pass_that_narrows_a_long_mask_is_refused(path, install, tiny):
    model = tiny()
    install(model.get_submodule(path))
    with pytest.raises(ValueError, match="changes the attention mask"):
        Engine(model)


@pytest.mark.slow
@pytest.mark.stack("5")
@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text", "deepseek_v4"])
def test_a_sparse_models_mask_is_watched_too(family, tiny):
    model = tiny(family)
    harmless = model.model.register_forward_pre_hook(lambda *_: None)
    assert Engine(model, max_batch_size=1)._core.sizes.is_sparse
    harmless.remove()
    in_a_hook(model.model)
    with pytest.raises(ValueError, match="changes the attention mask"):
        Engine(model)


def test_a_decoder_that_passes_its_mask_on_is_captured(tiny):
    model = tiny()
    model.model.register_forward_pre_hook(lambda *_: None)
    assert compare_logits_without_us(model).delegated is None


def attention_over(window):
    """Hub code has such windows, counted back from the last key, and no setting tells of them."""

    def attend(module, query, keys, values, mask, **settings):
        if window is not None and query.shape[2] == 1:
            keys, values = keys[:, :, -window:], values[:, :, -window:]
            mask = None if mask is None else mask[..., -window:]
        return sdpa_attention_forward(module, query, keys, values, mask, **settings)

    return attend


def as_the_eager_function(model, attend, monkeypatch):
    model.config._attn_implementation = "eager"
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", attend)


def in_the_registry(model, attend, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)


@pytest.mark.parametrize("install", [as_the_eager_function, in_the_registry])
@pytest.mark.parametrize("window", [10, None])
def test_a_users_attention_function_is_never_passed_over(window, install, tiny, monkeypatch):
    model = tiny()
    generate(model, PROMPTS, **FULL)
    install(model, attention_over(window), monkeypatch)
    reason = compare_logits_without_us(model).delegated
    assert reason is None if window is None else "depends on the number of keys" in reason


def test_a_window_shorter_than_the_check_keeps_our_attention(tiny, caplog, monkeypatch):
    monkeypatch.setattr(select, "_passed", {})
    assert compare_logits_without_us(tiny("mistral", sliding_window=2)).delegated is None
    assert "slower" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_config_left_from_training_the_router_is_captured(family, tiny, stock):
    model = tiny(family)
    model.config.output_router_logits = True
    assert generate(model, PROMPTS, **FULL) == stock.solo(model, PROMPTS, **FULL)
    assert model.generation_stats.delegated is None
