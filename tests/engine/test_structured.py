"""`structured_outputs` in the engine and in `generate()`."""

import json
import random
import re
import threading

import jsonschema
import pytest
import regex
import torch

from optimum_gen_hpu import Engine, SamplingParams, emulator
from optimum_gen_hpu.params import MAX_GRAMMAR_CHARACTERS
from optimum_gen_hpu.text.grammars.compiler import GrammarCompiler
from tests.support import oracle
from tests.support.formats import line_breaks, tokenizer_for
from tests.support.models import FLAN, SMOL, tokenizer
from tests.support.prompts import generate, random_prompts
from tests.support.schemas import PANICS, random_schema
from tests.text.support import KINDS, of_kind

EOS = 2
WORDS = tokenizer_for("described")
CONFIG = {"vocab_size": len(WORDS) + 5, "eos_token_id": EOS}
PATTERNS = [r"(ab|ba|abc){3,8}!", r"[a-h]{2,20}(, [0-9]+)?", r'\{"[xy]{9}":(1|22|333)\}\}', r"yes|no"]
PROMPTS = random_prompts(3, 20, 9, 14)
ENGINE_ONLY = pytest.mark.classes("transformers")


def under(constraint, **settings):
    return SamplingParams(**{"structured_outputs": constraint, "max_tokens": 24, **settings})


@pytest.fixture
def model(tiny):
    return tiny("llama", **CONFIG)


@pytest.fixture(scope="module")
def expected(stock):
    """By pattern and prompt: stock's greedy tokens, with each token tried against the pattern by `regex`."""
    texts = {token: WORDS.decode([token]) for token in range(3, len(WORDS))}

    def search(path):
        def run(pattern, prompt):
            def allowed(_, ids):
                text = "".join(texts[token] for token in ids[len(prompt) :].tolist())
                fitting = [
                    t for t, more in texts.items() if regex.fullmatch(pattern, text + more, partial=True)
                ]
                return fitting + [EOS] * bool(regex.fullmatch(pattern, text))

            options = {"max_new_tokens": 24, "prefix_allowed_tokens_fn": allowed, "do_sample": False}
            return oracle.load(path).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()

        return {pattern: [run(pattern, prompt) for prompt in PROMPTS] for pattern in PATTERNS}

    return stock.run(search, stock.tiny("llama", **CONFIG))


@pytest.mark.slow_except("lookup")
@ENGINE_ONLY
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("proposer", ["none", "lookup", "model"])
def test_greedy_tokens_are_stocks_among_other_requests_and_through_preemptions(
    model, tiny, stock, expected, proposer
):
    drafts = {"lookup": {"prompt_lookup_num_tokens": 3}, "model": {"draft_model": tiny("llama", **CONFIG)}}
    per_token = Engine(model, max_batch_size=1, max_model_len=2).stats.cache_bytes // 2
    sizes = {"max_batch_size": 4, "max_model_len": 48, "block_size": 4}
    pool = 56 * per_token * (2 if proposer == "model" else 1)
    engine = Engine(model, WORDS, kv_cache_bytes=pool, **sizes, **drafts.get(proposer, {}))
    settings = [under({"regex": pattern}, temperature=0) for pattern in PATTERNS] + [
        under(None, temperature=0)
    ]
    outputs = engine.generate([prompt for prompt in PROMPTS for _ in settings], settings * len(PROMPTS))
    free = stock.solo(model.name_or_path, PROMPTS, max_new_tokens=24)
    wanted = [tokens for row in zip(*expected.values(), free, strict=True) for tokens in row]
    assert [output.token_ids for output in outputs] == wanted
    assert engine.stats.preemptions and bool(engine.stats.accepted_draft_tokens) == (proposer != "none")

    sampled = under({"regex": PATTERNS[0]}, n=4, seed=1, top_k=5, repetition_penalty=1.2)
    alone = Engine(model, WORDS, **sizes).generate(PROMPTS[1], sampled)[0].outputs
    assert [s.text for s in engine.generate(PROMPTS[1], sampled)[0].outputs] == [s.text for s in alone]
    assert len({sample.text for sample in alone}) > 1


@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("drafts", [None, 3])
def test_generate_gives_stocks_tokens_and_does_not_wait_for_them(model, expected, drafts):
    for pattern, wanted in expected.items():
        options = {"structured_outputs": {"regex": pattern}, "prompt_lookup_num_tokens": drafts}
        assert generate(model, PROMPTS, max_new_tokens=24, tokenizer=WORDS, **options) == wanted
        assert model.generation_stats.blocking_syncs <= 3 and model.generation_stats.delegated is None


@pytest.mark.slow
@ENGINE_ONLY
def test_500_sampled_replies_all_validate_or_run_out_of_tokens(tiny):
    model = tiny("llama", num_hidden_layers=1, **CONFIG)
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(100)]
    rarely = dict.fromkeys(line_breaks(WORDS), -4.0)
    settings = [
        under({"json": schema}, n=5, seed=seed, max_tokens=60, top_p=rng.choice([1, 0.9]), logit_bias=rarely)
        for seed, schema in enumerate(schemas)
    ]
    outputs = Engine(model, WORDS, max_batch_size=128, max_model_len=64, block_size=64).generate(
        [[5]] * 100, settings
    )
    reasons = []
    for schema, output in zip(schemas, outputs, strict=True):
        for sample in output.outputs:
            reasons.append(sample.finish_reason)
            if sample.finish_reason == "stop":
                jsonschema.validate(json.loads(sample.text), schema)
    assert len(reasons) == 500 and set(reasons) <= {"stop", "length"} and reasons.count("stop") > 300


@ENGINE_ONLY
@pytest.mark.emulator
@pytest.mark.usefixtures("restless_drafts", "strict")
def test_a_grammar_adds_no_wait_and_nothing_to_compile_after_warm_up(model):
    engine = Engine(model, WORDS, max_batch_size=2, max_model_len=32, prompt_lookup_num_tokens=2)
    engine.warmup(progress=False)
    counts = []
    for constraint in (None, {"regex": "[a-z]{40}"}):
        engine.reset_prefix_cache()
        before = engine.stats.blocking_syncs
        start = emulator.counters()
        engine.generate(["a", "b"], [under(None, ignore_eos=True), under(constraint, min_tokens=24)])
        work = emulator.counters() - start
        assert work.compilations == work.captures == 0
        counts.append((work.blocking_syncs, engine.stats.blocking_syncs - before))
    assert all(with_one <= without <= 3 for without, with_one in zip(*counts, strict=True)), counts


@pytest.mark.slow_except("byte fallback")
@ENGINE_ONLY
@pytest.mark.parametrize("kind", KINDS)
def test_the_text_is_what_the_grammar_allows_with_every_kind_of_tokenizer(kind, tiny):
    words = of_kind(kind)
    model = tiny("llama", vocab_size=len(words) + 8, eos_token_id=words.eos_token_id, num_hidden_layers=1)
    engine = Engine(model, words, max_batch_size=8, max_model_len=96)
    for choices in (["Blue sky", "Paris", "é, two words"], [" Blue", "sky"]):
        for prompt in ("Say", [{"role": "user", "content": "Say"}]):
            (output,) = engine.generate(prompt, under({"choice": choices}, n=8, seed=0))
            assert {sample.text for sample in output.outputs} <= set(choices)


@ENGINE_ONLY
def test_each_kind_of_constraint(model):
    engine = Engine(model, WORDS, max_batch_size=4, max_model_len=64)
    pair = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2}
    for constraint, pattern in [
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "a" [0-9] [0-9]?', "json": None, "json_object": False}, r"a\d\d?"),
        ({"json": json.dumps(pair), "disable_any_whitespace": True}, r"\[1,1\]"),
        ({"json": pair, "whitespace_pattern": "_"}, r"\[_?1_?,_?1_?\]"),
        ({"choice": ["\x7f\0"]}, "\x7f\0"),
        ({"regex": r"^\d/\w$"}, r"[0-9]/[a-zA-Z0-9_]"),
    ]:
        (output,) = engine.generate("a", under(constraint, n=4, seed=0, max_tokens=60))
        assert all(re.fullmatch(pattern, sample.text) for sample in output.outputs), constraint
    closing = dict.fromkeys(WORDS.convert_tokens_to_ids(['"', ":", "}", '"}']), 8.0)
    (output,) = engine.generate(
        "a", under({"json_object": True}, n=4, seed=0, max_tokens=60, logit_bias=closing)
    )
    assert all(isinstance(json.loads(sample.text), dict) for sample in output.outputs)


@ENGINE_ONLY
def test_log_probabilities_stay_the_models_own_and_the_breakdown_has_the_mask(model):
    engine = Engine(model, WORDS, max_batch_size=2, max_model_len=32)
    settings = {"logprobs": 3, "enable_latency_breakdown": True, "max_tokens": 4}
    masked, free = engine.generate(
        ["a", "a"], [under({"regex": "z+!z{9}"}, **settings), under(None, **settings)]
    )
    assert masked.logprobs[0].top == pytest.approx(free.logprobs[0].top)
    assert len(masked.latency_breakdown["grammarBitmaskTime"]) == 4
    assert free.latency_breakdown["grammarBitmaskTime"] == []


@ENGINE_ONLY
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_dead_end_fails_its_request_alone(model, temperature):
    engine = Engine(model, WORDS, max_batch_size=2, max_model_len=32)
    settings = [under({"choice": ["a"]}, temperature=temperature, min_tokens=fewest) for fewest in (3, 0)]
    stuck, fine = engine.generate(["a", "b"], settings)
    assert (stuck.finish_reason, fine.text) == ("error", "a") and "ban" in stuck.error


@ENGINE_ONLY
@pytest.mark.usefixtures("restless_drafts")
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_grammar_that_proves_too_complex_midway_fails_its_request_alone(model, drafts):
    engine = Engine(model, WORDS, max_batch_size=2, max_model_len=32, prompt_lookup_num_tokens=drafts)
    failed, fine = engine.generate(["xyzaaa", "b"], [under({"regex": "xyz" + "a?" * n}) for n in (4000, 0)])
    assert (failed.finish_reason, fine.finish_reason, fine.text) == ("error", "stop", "xyz")
    assert "too many expressions" in failed.error


@ENGINE_ONLY
def test_a_stop_id_ends_only_a_complete_text(model):
    engine = Engine(model, WORDS, max_batch_size=2, max_model_len=32)
    comma = WORDS.convert_tokens_to_ids(",")
    eager = {"stop_token_ids": [comma], "logit_bias": {comma: 100}}
    settings = [under({"regex": pattern}, **eager) for pattern in ("a[,;]b,?", "a,b")]
    around, stuck = engine.generate(["a", "b"], settings)
    assert (around.text, around.finish_reason, around.stop_reason) == ("a;b", "stop", comma)
    assert stuck.finish_reason == "error" and "`stop_token_ids`" in stuck.error


@ENGINE_ONLY
@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ("a", "must be a mapping"),
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
        ({"structural_tag": "a"}, "structural_tag"),
        ({"choice": []}, "non-empty list"),
        ({"choice": "ab"}, "non-empty list"),
        ({"choice": ["\ud800"]}, "surrogate"),
        ({"regex": "a", "whitespace_pattern": " "}, "only for JSON"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": dict}, "model_json_schema"),
        ({"json": {"const": float("nan")}}, "JSON values only"),
        ({"json": {"const": "a" * MAX_GRAMMAR_CHARACTERS}}, f"limit is {MAX_GRAMMAR_CHARACTERS}"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": {"type": "integer", "enum": [1234567890123456789]}}, "would be rounded"),
        ({"json": PANICS}, "malformed"),
        ({"grammar": "start: %json {1}"}, "property name"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "start: missing"}, "missing"),
        ({"json": '{"items":' * 101 + "{}" + "}" * 101}, "nested"),
        ({"grammar": "".join(f"r{n} ::= r{n + 1}\n" for n in range(513))}, "513 rules"),
        ({"grammar": "".join(f"r{n}: r{n + 1}\n" for n in range(513))}, "513 rules"),
        ({"grammar": 'start: a\na[capture="]", stop="x"]: /.*/'}, "stop"),
        ({"grammar": 'root ::= "a"' + "\n" * 200_000}, "GBNF of 200012 characters"),
        ({"grammar": "no rules"}, "neither Lark nor GBNF"),
        ({"grammar": "start: a\na[max_tokens=3]: /.*/"}, "max_tokens"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(model, constraint, cause):
    engine = Engine(model, WORDS, max_batch_size=1, max_model_len=32)
    with pytest.raises(ValueError, match=f"`structured_outputs`.*{cause}"):
        engine.add_request("a", under(constraint))
    assert not engine.has_unfinished_requests()


@ENGINE_ONLY
def test_a_long_chain_of_references_does_not_overflow_the_stack(model):
    chain = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(12_000)}
    schema = {"$ref": "#/$defs/a0", "$defs": chain | {"a12000": {"const": 7}}}
    (output,) = Engine(model, WORDS, max_batch_size=1, max_model_len=32).generate(
        "a", under({"json": schema})
    )
    assert output.text == "7"


@ENGINE_ONLY
def test_steps_go_on_while_another_thread_compiles(model, monkeypatch):
    engine = Engine(model, WORDS, max_batch_size=1, max_model_len=32)
    compile_, outputs = GrammarCompiler.compile, []

    def slowly(self, source):
        other = threading.Thread(target=lambda: outputs.extend(engine.generate("b")), daemon=True)
        other.start()
        other.join(60)
        assert outputs
        return compile_(self, source)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    assert engine.generate("a", under({"choice": ["x"]}))[0].text == "x"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer": None}, "tokenizer="),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"forced_eos_token_id": EOS}, "forced_eos_token_id"),
        ({"num_beams": 2}, "beam search"),
        ({"structured_outputs": {"json": PANICS}}, "malformed"),
    ],
)
def test_generate_refuses_what_cannot_go_with_a_grammar(model, options, cause):
    options = {"tokenizer": WORDS, "structured_outputs": {"choice": ["a"]}, **options}
    with pytest.raises(ValueError, match=f"`structured_outputs`.*{cause}"):
        generate(model, PROMPTS, max_new_tokens=4, **options)


@pytest.mark.slow
def test_real_models_answer_within_their_grammars(real):
    words = tokenizer(FLAN)
    inputs = words(["Is this review positive or negative? I loved it."], return_tensors="pt")
    ids = real(FLAN).generate(
        **inputs, tokenizer=words, structured_outputs={"choice": ["negative", "positive"]}
    )
    assert words.decode(ids[0], skip_special_tokens=True) == "positive"

    words = tokenizer(SMOL)
    chat = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    inputs = words.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    city = {"type": "object", "properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    schema = {"json": city | {"additionalProperties": False}}
    ids = real(SMOL).generate(**inputs, tokenizer=words, structured_outputs=schema, max_new_tokens=30)
    assert json.loads(words.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)) == {
        "capital": "Paris"
    }


@ENGINE_ONLY
@pytest.mark.usefixtures("restless_drafts")
def test_allowed_tokens_are_stocks_beside_other_rows_and_need_no_new_graph(tiny, stock):
    size = 3000
    model = tiny("llama", vocab_size=size)
    engine = Engine(model, max_batch_size=2, max_model_len=32, prompt_lookup_num_tokens=2)
    engine.warmup(progress=False)
    captures = engine.stats.graph_captures
    sets = [[31, 32, size - 1], range(1, size, 2), None]
    settings = [SamplingParams(temperature=0, max_tokens=10, allowed_token_ids=ids) for ids in sets]
    outputs = engine.generate(PROMPTS[:3], settings)
    for prompt, ids, output in zip(PROMPTS, sets, outputs, strict=False):
        banned = sorted(set(range(size)) - set(ids)) if ids else None
        assert [output.token_ids] == stock.solo(model, [prompt], max_new_tokens=10, suppress_tokens=banned)
    (drawn,) = engine.generate([PROMPTS[0]], SamplingParams(temperature=9, seed=0, allowed_token_ids=sets[0]))
    assert set(drawn.token_ids) == set(sets[0])
    assert engine.stats.graph_captures == captures and engine.stats.accepted_draft_tokens > 0
