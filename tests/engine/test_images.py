"""The engine's buckets for images: stock's results, nothing to compile after warm-up, and room for them."""

import random

import pytest
import torch
import transformers

from optimum_gen_hpu import Engine, emulator
from optimum_gen_hpu.attention import functions
from optimum_gen_hpu.emulator.machine import emulated_device
from optimum_gen_hpu.emulator.observing.execution import Execution
from optimum_gen_hpu.models.backends import bucketed_encoder
from optimum_gen_hpu.models.backends.media_encoder import MediaEncoder
from optimum_gen_hpu.models.inspect.tower import describe_tower
from optimum_gen_hpu.runtime import PassCounters
from tests.support import images
from tests.support.images import CHANGES, processed
from tests.support.models import SMOL_VLM
from tests.support.traffic import greedy

pytestmark = [pytest.mark.stack("5"), pytest.mark.classes("transformers")]

FAMILIES = ["llava", "gemma3", "idefics3", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
SMALL = {"max_batch_size": 1, "max_model_len": 160, "prefill_chunk_size": 64, "block_size": 32}
FOUR = greedy(4, ignore_eos=True, logprobs=0)
LARGE = [5, ("image", 1, 9, 13), 6]


@pytest.fixture
def model_of(tiny, stock, device, tmp_path):
    def make(family):
        if family in CHANGES:
            return tiny(family, **CHANGES[family])
        stock.run(images.save_with_tower, tmp_path, family, images.settings_with_tower(family))
        return transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).to(device)

    return make


@pytest.fixture
def lone_ops(monkeypatch):
    """The ops that eager mode has run one by one, with their shapes. A card compiles each, uncounted."""
    seen, enqueue = set(), Execution._enqueue

    def note(self):
        if emulated_device.device.runs_op_by_op():
            seen.add((self.op, *((tensor.shape, tensor.dtype) for tensor in self.inputs)))
        enqueue(self)

    monkeypatch.setattr(Execution, "_enqueue", note)
    return seen


def stocks(stock, model, inputs):
    """The tokens, and their log-probabilities: a random model may give the same tokens for any image."""
    if model.config.model_type == "qwen3_5":
        return stock.run(images.greedy_with_tower, model.name_or_path, inputs, 4)
    options = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    output = stock.generate(model, **inputs, max_new_tokens=4, **options)
    return output["sequences"][0, -4:].tolist(), torch.cat(output["logits"]).log_softmax(1).amax(1).tolist()


def assert_answers(engine, inputs, expected):
    (output,) = engine.generate(inputs, FOUR)
    assert output.token_ids == expected[0]
    assert [entry.logprob for entry in output.outputs[0].logprobs] == pytest.approx(expected[1], abs=2e-4)


def traffic(family):
    """One image that fills its bucket, one of a single token, and then any sizes in any number."""
    rng = random.Random(family)
    longest = 7 if family == "gemma4" else 12  # a chunk must hold its image
    sizes = [(8, 8), (1, 1), (longest, 9), (rng.randint(2, longest), rng.randint(2, 9))]
    rows = [[5, ("image", seed, *size), 6] for seed, size in enumerate(sizes)]
    for count in (2, rng.randint(9, 15)):
        rows.append([7, *(("image", seed, rng.randint(1, 2), rng.randint(1, 3)) for seed in range(count)), 8])
    return rows


@pytest.mark.emulator
@pytest.mark.depends_on("mode", slow=True)
@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("family", FAMILIES)
def test_after_warm_up_no_image_compiles_and_the_results_are_stocks(
    family, model_of, stock, lone_ops, caplog
):
    model = model_of(family)
    expected = [stocks(stock, model, processed(family, row)) for row in traffic(family)]
    with emulator.strict():
        engine = Engine(model, **SMALL)
        engine.warmup()
        before, warm = emulator.counters(), set(lone_ops)
        for row, answer in zip(traffic(family), expected, strict=True):
            assert_answers(engine, processed(family, row), answer)
        counts = emulator.counters() - before
    assert (counts.compilations, counts.captures, lone_ops - warm) == (
        0,
        0,
        set(),
    ) and "compiles" not in caplog.text


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
def test_images_that_share_their_prefills_with_text_compile_nothing(family, model_of, stock):
    model, rows = model_of(family), [*traffic(family), [5, 6, 7], list(range(10, 80))]
    expected = [stocks(stock, model, processed(family, row))[0] for row in rows]
    with emulator.strict():
        engine = Engine(model, **SMALL | {"max_batch_size": 4, "prefill_chunk_size": 128})
        engine.warmup()
        before = emulator.counters()
        outputs = engine.generate([processed(family, row) for row in rows], FOUR)
        assert (emulator.counters() - before).compilations == 0
    assert [output.token_ids for output in outputs] == expected


def test_windows_and_tiles_of_queries_change_nothing(model_of, stock, monkeypatch, caplog):
    model, inputs = model_of("qwen2_5_vl"), processed("qwen2_5_vl", LARGE)
    monkeypatch.setattr(functions, "WORKSPACE_BYTES", 2**19)
    calls, attend = [], bucketed_encoder.attend
    monkeypatch.setattr(
        bucketed_encoder, "attend", lambda *args: calls.append(args[3].shape) or attend(*args)
    )
    assert_answers(Engine(model, **SMALL), inputs, stocks(stock, model, inputs))
    # Of the bucket of 512 patches: a layer with windows, and one that sees the whole image.
    assert calls[-8:] == [(4, 1, 32, 384)] * 4 + [(1, 1, 128, 512)] * 4 and "compiles" not in caplog.text


@pytest.mark.slow_except("idefics3")
@pytest.mark.parametrize("family", ["idefics3", "gemma4"])
def test_a_tower_does_not_attend_to_its_processors_padding(family, model_of, stock):
    model, inputs = model_of(family), processed(family, [5, ("image", 1), 6])
    if family == "idefics3":
        inputs["pixel_attention_mask"] = torch.ones(1, 1, 16, 16, dtype=torch.long)
        inputs["pixel_attention_mask"][..., 8:] = 0
    expected = stocks(stock, model, inputs)
    assert_answers(Engine(model, **SMALL), inputs, expected)
    output = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert output.logits[0].log_softmax(1).max().item() == pytest.approx(expected[1][0], abs=2e-4)


def test_a_tower_whose_results_padding_changes_gets_none(model_of, caplog):
    model, inputs = model_of("qwen3_vl"), processed("qwen3_vl", LARGE)
    model.model.visual.blocks[0].register_forward_hook(lambda _, args, states: states - states.mean(0))
    output = model.generate(**inputs, max_new_tokens=4, eos_token_id=None)[0, -4:].tolist()
    engine = Engine(model, **SMALL)
    assert [each.token_ids for each in engine.generate([inputs] * 2, FOUR)] == [output] * 2
    assert caplog.text.count("media compiles, because padding changes") == 1


@pytest.mark.slow
def test_a_video_is_not_padded_and_the_engine_says_so_once(model_of, stock, caplog):
    model, image = model_of("qwen2_5_vl"), processed("qwen2_5_vl", [5, ("image", 1), 6])
    inputs = {
        "input_ids": image["input_ids"].masked_fill(image["input_ids"] == images.IMAGE, images.VIDEO),
        "mm_token_type_ids": 2 * image["mm_token_type_ids"],
        "pixel_values_videos": image["pixel_values"],
        "video_grid_thw": image["image_grid_thw"],
    }
    engine = Engine(model, **SMALL)
    for _ in range(2):
        assert_answers(engine, inputs, stocks(stock, model, inputs))
    assert caplog.text.count("each new size of `pixel_values_videos` compiles") == 1


def test_an_image_beyond_the_limit_is_refused_before_the_tower_runs(model_of):
    model, towers = model_of("qwen3_vl"), []
    model.model.visual.register_forward_pre_hook(lambda *_: towers.append(None))
    engine = Engine(model, **SMALL, max_image_tokens=116)
    with pytest.raises(ValueError, match="has 117 tokens, but `max_image_tokens` is 116"):
        engine.add_request(processed("qwen3_vl", LARGE))
    assert not towers
    assert engine.generate(processed("qwen3_vl", [("image", 1, 4, 29), ("image", 2)]), FOUR)[0].token_ids
    with pytest.raises(ValueError, match="`max_image_tokens` must be"):
        Engine(model, max_image_tokens=-1)


@pytest.mark.slow
def test_tiles_side_by_side_are_not_one_image(model_of, stock):
    model, inputs = model_of("llava"), processed("llava", [5, ("image", 0), ("image", 1), 6])
    assert_answers(Engine(model, **SMALL, max_image_tokens=4), inputs, stocks(stock, model, inputs))


@pytest.mark.slow
def test_tiles_that_have_no_buckets_are_within_the_limit(tiny):
    engine = Engine(tiny("llava_next", image_token_index=90), **SMALL, max_image_tokens=4)
    inputs = {"pixel_values": torch.zeros(1, 5, 3, 16, 16), "image_sizes": torch.tensor([[32, 32]])}
    with pytest.raises(ValueError, match="has 24 tokens, but `max_image_tokens` is 4"):
        engine.add_request(inputs | {"input_ids": torch.tensor([[5, *[90] * 24, 6]])})


@pytest.mark.slow
def test_an_engine_for_text_never_runs_the_tower(model_of):
    model, towers = model_of("gemma3"), []
    model.model.vision_tower.register_forward_pre_hook(lambda *_: towers.append(None))
    engine = Engine(model, max_batch_size=1, max_model_len=32, max_image_tokens=0)
    engine.warmup()
    text = processed("gemma3", [5, 6])
    assert engine.generate(text | {"token_type_ids": 0 * text["input_ids"]}, FOUR)[0].token_ids
    with pytest.raises(ValueError, match="text only, because `max_image_tokens` is 0"):
        engine.add_request(processed("gemma3", [5, ("image", 1), 6]))
    assert not towers


def test_the_pool_leaves_the_towers_memory_free(model_of, runtime, monkeypatch):
    model = model_of("qwen3_vl")
    model.config.text_config.max_position_embeddings = 4096
    tower = describe_tower(model, 4096)
    monkeypatch.setattr(runtime, "free_memory", lambda: tower.attention_bytes)
    assert Engine(model, max_model_len=4096, max_image_tokens=0).stats.total_blocks
    with pytest.raises(MemoryError, match="`max_image_tokens`"):
        Engine(model, max_model_len=4096)


# Published towers at an eighth of their width, with two layers, and the tokens of their largest image.
_WIDTHS = {"hidden_size": 144, "intermediate_size": 538}
_QWEN = _WIDTHS | {"depth": 2, "num_heads": 2, "out_hidden_size": 512, "patch_size": 6}
_LAYERS = _WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 6}
PUBLISHED = {
    "qwen3_vl": (_QWEN | {"deepstack_visual_indexes": [0, 1]}, 64),
    "qwen2_5_vl": (_QWEN | {"hidden_size": 160, "intermediate_size": 428, "fullatt_block_indexes": [1]}, 64),
    "gemma3": (_LAYERS | {"image_size": 48}, 4),
    "gemma4": (_LAYERS | {"head_dim": 72, "num_key_value_heads": 2}, 70),
}


@pytest.mark.emulator
@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED)
def test_a_tower_of_published_proportions_stays_within_the_memory_of_two_layers(family, runtime):
    vision, tokens = PUBLISHED[family]
    settings = images.settings_with_tower(family) | {"vision_config": vision}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    tower = describe_tower(model, tokens)
    encoder = bucketed_encoder.BucketedEncoder(
        MediaEncoder(model, model.model.language_model, runtime), tower
    )
    with emulator.measure() as work:
        encoder.count_tokens(list(tower.all_sizes())[-1], PassCounters())
    assert tower.layer_bytes / 2 < work.peak_temporaries <= 2 * tower.layer_bytes


@pytest.mark.emulator
@pytest.mark.slow
def test_smolvlm_compiles_nothing_for_a_new_number_of_tiles(real, stock, caplog):
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, size={"longest_edge": 1024})
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What color is this?"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def prompt(size, colour):
        return dict(processor(text=text, images=[Image.new("RGB", size, colour)], return_tensors="pt"))

    pictures = [((600, 200), "red"), ((300, 300), "blue")]
    expected = [stocks(stock, real(SMOL_VLM), prompt(*each)) for each in pictures]
    assert expected[0][0] != expected[1][0]
    with emulator.strict():
        engine = Engine(real(SMOL_VLM), max_batch_size=1, max_model_len=384, prefill_chunk_size=128)
        engine.warmup()
        before = emulator.counters()
        for each, answer in zip(pictures, expected, strict=True):
            assert_answers(engine, prompt(*each), answer)
        assert (emulator.counters() - before).compilations == 0 and "compiles" not in caplog.text
