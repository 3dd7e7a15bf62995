"""Runs a tiny random model of each architecture against stock, for the tables in docs/sweep.md.

`make models-table` runs it, and `make test-slow` checks that the tables are true.
"""

import collections
import contextlib
import functools
import re
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import optimum_gen_hpu
from optimum_gen_hpu import emulator
from optimum_gen_hpu.cache.copies import Copy
from optimum_gen_hpu.compat.unpatched import is_gaudi_class
from optimum_gen_hpu.engine import warmup
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.execution.plans import Prefill, Step
from optimum_gen_hpu.models.backends.select import check_model, make_backend

from .drafts import restless_drafts
from .graphs import prefill_shapes, step_shapes
from .models import load
from .prompts import batch, generate, random_prompts
from .shrinking import POSITIONS
from .step_downs import step_downs
from .traffic import greedy

DOCUMENT = Path(__file__).parents[2] / "docs" / "sweep.md"
STACK = "4.55" if transformers.__version__.startswith("4.") else "5"
FAMILIES = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
UNTESTED = "Not swept: no tiny config of ours generates in transformers"

# Windows are 6 long, and blocks 4 or 128. The first two prompts share a prefix.
STEM, ENDING, SHORT, LONG = random_prompts(21, 16, 3, POSITIONS - 4)
PROMPTS = [STEM + ENDING, STEM, SHORT]
FULL = {"max_new_tokens": 10, "eos_token_id": None, "do_sample": False}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def examine(family, stock, thorough=True):
    """What the table says of it. Raises if it is admitted and wrong, or loses a speed-up."""
    with step_downs() as said:
        result = _examine(family, stock, thorough)
    assert not said, said
    return result


def _examine(family, stock, thorough):
    try:
        path = stock.tiny(family, shrunk=True)
        expected = [stock.generate(path, **batch([prompt]), **FULL, **LOGITS) for prompt in PROMPTS]
    except BrokenProcessPool:
        raise
    except Exception:
        return UNTESTED
    runtime = optimum_gen_hpu.init()
    model = optimum_gen_hpu.enable(load(path).to(runtime.device))
    with runtime.launch():
        backend = backend_or_reason(model)
    if isinstance(backend, str):
        return "Delegated: " + without_details(backend)
    check_generate(model, expected)
    with strict():
        tokens = [output["sequences"][0, -10:].tolist() for output in expected]
        if not is_gaudi_class(model):
            check_engine(model, tokens, warm_up=thorough)
        if thorough:
            check_last_positions(model, stock)
    check_bfloat16(path, runtime)
    return "Captured" + "".join(f", {trait}" for trait in _traits(backend))


def check_generate(model, expected):
    with strict():
        output = model.generate(**batch(PROMPTS), **FULL, **LOGITS, prefill_chunk_size=16)
    stats = model.generation_stats
    assert (stats.delegated, stats.graph_captures, stats.graph_replays) == (None, 1, 8)
    logits = torch.stack(output.logits, 1).cpu()
    for row, alone in enumerate(expected):
        torch.testing.assert_close(logits[row], torch.cat(alone["logits"]), atol=5e-4, rtol=1e-4)
        assert output.sequences[row, -10:].tolist() == alone["sequences"][0, -10:].tolist()


def check_engine(model, tokens, warm_up):
    """With drafts, a shared prefix, and a pool that holds one long sequence. First cold, and then warm."""
    sizes = {"max_batch_size": 2, "max_model_len": 48, "block_size": 4, "prefill_chunk_size": 16}
    stats = optimum_gen_hpu.Engine(model, **sizes | {"max_batch_size": 1}).stats
    engine = optimum_gen_hpu.Engine(
        model, **sizes, kv_cache_bytes=stats.cache_bytes, prompt_lookup_num_tokens=2
    )
    for is_warm in (False, True) if warm_up else (False,):
        if is_warm:
            _warm_up_again(engine)
        with restless_drafts():
            outputs = engine.generate(PROMPTS, greedy(10, ignore_eos=True))
        assert [output.token_ids for output in outputs] == tokens


def check_last_positions(model, stock):
    """A batch so ragged that it is paged, with a row that ends on the model's last position."""
    prompts = [LONG, *[SHORT] * 7]
    options = FULL | {"max_new_tokens": 4}
    expected = stock.solo(model, prompts[:2], **options)
    assert generate(model, prompts, prefill_chunk_size=130, **options)[:2] == expected
    assert model.generation_stats.delegated is None


def check_bfloat16(path, runtime):
    """Rounding must not be taken for a fault."""
    model = optimum_gen_hpu.enable(load(path, torch.bfloat16).to(runtime.device))
    generate(model, PROMPTS[1:], **FULL | {"max_new_tokens": 2})
    assert model.generation_stats.delegated is None, model.generation_stats.delegated


def read_table(name=STACK):
    """Each family's result, as docs/sweep.md has it for this stack."""
    rows = re.findall(r"^\| (.+) \| \d+ \| (.+) \|$", _section(DOCUMENT.read_text("utf-8"), name)[2], re.M)
    return {family: result for result, families in rows for family in re.findall(r"`([\w-]+)`", families)}


def write_table(results, name=STACK):
    groups = collections.defaultdict(list)
    for family, result in results.items():
        groups[result].append(f"`{family}`")
    captured = sum(result.startswith("Captured") for result in results.values())
    lines = [
        f"On transformers {transformers.__version__}, {captured} of {len(results)} are captured and exact.",
        "",
    ]
    lines += ["| Result | Count | `model_type` |", "|---|---|---|"]
    lines += [f"| {result} | {len(names)} | {', '.join(names)} |" for result, names in sorted(groups.items())]
    text = DOCUMENT.read_text("utf-8")
    start, end = _section(text, name).span(2)
    DOCUMENT.write_text(text[:start] + "\n".join(lines) + "\n" + text[end:], "utf-8")


def _section(text, name):
    return re.search(rf"(<!-- sweep {name} -->\n)(.*?)<!-- end -->", text, re.S)


def backend_or_reason(model):
    try:
        check_model(model)
        return make_backend(model, stock_code=True)
    except Refusal as refusal:
        return str(refusal)


def without_details(reason):
    """So that families with one cause share a row, which no change of a line number outdates."""
    return re.sub(r" \((?!\w+\)$).*|, in transformers\..*|=\d+|, such as.*|, which a short.*", "", reason)


def _traits(backend):
    shapes = backend.cache_shapes
    traits = {
        "own attention": shapes and not backend.uses_our_attention,
        "latent cached": any(shape.is_latent for shape in shapes),
        "sparse": backend.is_sparse,
        "recurrent state": backend.state_shapes,
        "experts in the op": any(use_kernel for _, use_kernel in backend.rewrites.moe_layers),
        "experts in a static form": not all(use_kernel for _, use_kernel in backend.rewrites.moe_layers),
    }
    return [name for name, applies in traits.items() if applies]


def _warm_up_again(engine):
    """`warmup()`, for just the steps that have run and one prefill. Every shape would take minutes."""
    core = engine._core
    used = {*step_shapes(engine), *prefill_shapes(engine)}
    prefill = next(core.sizes.prefill_shapes.all_shapes())
    engine.reset_prefix_cache()
    core.runner.drop_graphs()
    for launch in warmup.all_passes(core):
        plan = launch.args[0] if isinstance(launch, functools.partial) else None
        is_used = isinstance(plan, Prefill | Step) and plan.shape in {prefill, *used}
        if is_used or isinstance(plan, Copy):
            launch()


def strict():
    return emulator.strict() if optimum_gen_hpu.init().emulated else contextlib.nullcontext()
