"""Vision-language models: the tower runs once, and the rest in the step, with stock's results."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import optimum_gen_hpu
from optimum_gen_hpu import Engine, emulator
from tests.support.images import CHANGES, processed
from tests.support.models import SMOL_VLM
from tests.support.traffic import greedy

FULL = {"max_new_tokens": 8, "eos_token_id": None}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}
CAT, DOG = ("image", 1), ("image", 2)
STEM = list(range(10, 28))
ROWS = [[5, CAT, 7, 8, DOG, 9, 10, 11], [5, 6, 7], [4, 5, 6, DOG, 8]]


@pytest.fixture
def new_tokens(stock):
    def alone(model, family, row, count=8):
        return stock.generate(model, **processed(family, row), **FULL | {"max_new_tokens": count})[
            0, -count:
        ].tolist()

    return alone


@pytest.mark.slow_except("llava", "gemma3", "qwen2_5_vl")
@pytest.mark.depends_on("classes")
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}])
@pytest.mark.parametrize("family", CHANGES)
def test_each_row_of_a_batch_equals_stock(family, options, tiny, stock):
    model = tiny(family, **CHANGES[family])
    inputs = {name: value.to(model.device) for name, value in processed(family, *ROWS).items()}
    output = model.generate(**inputs, **FULL, **LOGITS, **options)
    assert (model.generation_stats.delegated, model.generation_stats.graph_replays) == (None, 6)
    logits = torch.stack(output.logits, 1).cpu()
    for index, row in enumerate(ROWS):
        expected = stock.generate(model, **processed(family, row), **FULL, **LOGITS)["logits"]
        assert (logits[index] - torch.cat(expected)).abs().max() < 2e-4


@pytest.mark.slow_except("llava", "idefics3", "qwen3_vl")
@pytest.mark.parametrize("family", CHANGES)
def test_a_tower_uses_no_op_that_a_card_lacks(family, tiny, new_tokens, request):
    model, inputs = tiny(family, **CHANGES[family]), processed(family, ROWS[0])
    expected = new_tokens(model, family, ROWS[0])
    request.getfixturevalue("strict")
    assert model.generate(**inputs, **FULL)[0, -8:].tolist() == expected


def test_the_tower_runs_once_and_text_then_uses_the_same_graph(tiny, new_tokens):
    model, towers = tiny("qwen2_5_vl", **CHANGES["qwen2_5_vl"]), []
    model.model.visual.register_forward_hook(lambda *_: towers.append(None))
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, **FULL}
    for row in (ROWS[0], ROWS[1]):
        output = model.generate(**processed("qwen2_5_vl", row), **options)
        assert output[:, -8:].tolist() == [new_tokens(model, "qwen2_5_vl", row)] * 2
    assert (len(towers), model.generation_stats.graph_captures) == (1, 0)


@pytest.mark.emulator
def test_a_new_prompt_length_compiles_nothing_with_an_image_or_without(tiny):
    model = tiny("gemma3", **CHANGES["gemma3"])

    def ops_compiled(row):
        inputs = processed("gemma3", row)
        inputs.setdefault("token_type_ids", torch.zeros_like(inputs["input_ids"]))
        with emulator.measure() as work:
            model.generate(**inputs, max_new_tokens=2)
        return work.ops_compiled

    ops_compiled([5, CAT, 6])
    ops_compiled([5, 6])
    assert ops_compiled([5, 6, 7]) == 0 and ops_compiled([5, 6, DOG, 7, 8]) <= 1  # it pads the token types


def test_a_prefill_that_was_captured_under_inference_mode_takes_other_images(tiny, new_tokens):
    model = tiny("gemma3", **CHANGES["gemma3"])
    for image, is_inference in [(CAT, True), (DOG, False)]:
        with torch.inference_mode(is_inference):
            output = model.generate(**processed("gemma3", [5, image, 6]), **FULL, limit_hpu_graphs=False)
        assert output[0, -8:].tolist() == new_tokens(model, "gemma3", [5, image, 6])


def test_a_hook_on_the_model_sees_the_image(tiny, new_tokens):
    model, other = tiny("llava", **CHANGES["llava"]), processed("llava", [5, DOG, 6])["pixel_values"]

    def swap(_, args, kwargs):
        return args, kwargs | ({"pixel_values": other.to(model.device)} if "pixel_values" in kwargs else {})

    model.register_forward_pre_hook(swap, with_kwargs=True)
    output = model.generate(**processed("llava", [5, CAT, 6]), **FULL)[0, -8:].tolist()
    assert output == new_tokens(model, "llava", [5, DOG, 6]) != new_tokens(model, "llava", [5, CAT, 6])


def test_a_wrong_number_of_images_is_an_error_that_leaves_the_model_usable(tiny, new_tokens):
    model, inputs = tiny("llava", **CHANGES["llava"]), processed("llava", ROWS[0])
    with pytest.raises(ValueError, match="Image features and image tokens do not match"):
        model.generate(**inputs | {"pixel_values": inputs["pixel_values"][:1]}, **FULL)
    assert model.generate(**inputs, **FULL)[0, -8:].tolist() == new_tokens(model, "llava", ROWS[0])


@pytest.mark.slow_except("idefics3", "qwen3_vl")
@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", CHANGES)
def test_the_engine_reuses_a_prefix_only_as_far_as_its_images_are_the_same(family, tiny, new_tokens):
    model = tiny(family, **CHANGES[family])
    engine = Engine(model, max_model_len=64, block_size=4, prefill_chunk_size=21)
    rows = [[*STEM, CAT, 7, 8], [*STEM, DOG, 7, 8], [*STEM, CAT, 7, 9], [*STEM, 5]]
    prompts = [processed(family, row) for row in rows]
    outputs = engine.generate(prompts, greedy(8, ignore_eos=True))
    expected = [new_tokens(model, family, row) for row in rows]
    assert [output.token_ids for output in outputs] == expected and expected[0] != expected[1]
    length = prompts[0]["input_ids"].shape[1]
    assert [output.cached_tokens for output in outputs] == [0, len(STEM) + 1, length - 1, len(STEM)]


@pytest.mark.classes("transformers")
@pytest.mark.parametrize("family", ["gemma3", list(CHANGES)[-1]])
@pytest.mark.usefixtures("restless_drafts")
def test_a_preempted_request_keeps_its_images(family, tiny, new_tokens):
    model = tiny(family, **CHANGES[family])
    sizes = {"max_model_len": 56, "block_size": 4, "prefill_chunk_size": 8, "prompt_lookup_num_tokens": 2}
    engine = Engine(model, kv_cache_bytes=Engine(model, max_batch_size=1, **sizes).stats.cache_bytes, **sizes)
    outputs = engine.generate([processed(family, row) for row in ROWS], greedy(24, ignore_eos=True))
    assert [output.token_ids for output in outputs] == [new_tokens(model, family, row, 24) for row in ROWS]
    assert engine.stats.preemptions > 0


@pytest.mark.classes("transformers")
def test_the_engine_names_what_is_wrong_with_a_processed_prompt(tiny):
    inputs = processed("gemma3", ROWS[0])
    engine = Engine(tiny("gemma3", **CHANGES["gemma3"]), prefill_chunk_size=3)
    for prompt, cause in [
        (inputs, "`prefill_chunk_size` must be at least"),
        (processed("gemma3", *ROWS), "A request is one prompt"),
        (inputs | {"labels": inputs["input_ids"]}, "does not take the input `labels`"),
        (inputs | {"pixel_values": inputs["pixel_values"][:1]}, "do not match"),
        (inputs | {"pixel_values": inputs["pixel_values"].tolist()}, "return_tensors"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.add_request(prompt)
    with pytest.raises(ValueError, match="takes text only, but the prompt has `pixel_values`"):
        Engine(tiny()).add_request(inputs)
    assert not engine.has_unfinished_requests()


@pytest.mark.classes("transformers")
@pytest.mark.slow
def test_smolvlm_describes_an_image_as_stock_does(real, stock):
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, do_image_splitting=False)
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill="red")
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the shape and its color."}]
    chat = [{"role": "user", "content": parts}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[image],
        return_tensors="pt",
    )
    (sequence,) = stock.generate(SMOL_VLM, **inputs, max_new_tokens=12)
    expected = processor.decode(sequence[inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert "circle" in expected

    model = real(SMOL_VLM)
    pipeline = transformers.pipeline(
        "image-text-to-text", model=model, processor=processor, device=model.device
    )
    (answer,) = pipeline(text=chat, max_new_tokens=12, return_full_text=False)
    assert answer["generated_text"] == expected and model.generation_stats.delegated is None

    engine = Engine(optimum_gen_hpu.disable(model), processor.tokenizer, max_batch_size=2, max_model_len=128)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    described, answered = engine.generate([inputs, question], greedy(12))
    assert described.text == expected and "Paris" in answered.text
