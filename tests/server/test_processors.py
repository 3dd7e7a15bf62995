"""Served images, through the real processors of Qwen and Gemma, with files as their checkpoints have them."""

import copy
import json

import pytest
import transformers

from optimum_gen_hpu.engine.engine import PrivateEngine
from optimum_gen_hpu.models.inspect.tower import describe_tower
from optimum_gen_hpu.server.chats import set_up_chats
from tests.server.support import CHAT, MARKS, serve, serve_here
from tests.server.vision import TEMPLATE, data_url, picture, showing
from tests.support import images
from tests.support.formats import tokenizer_for

pytestmark = [*MARKS, pytest.mark.stack("5")]

_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "files": {
        "preprocessor_config.json": {
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 16, "longest_edge": 2048},
            "patch_size": 2,
        },
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    },
}
PUBLISHED = {
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "placeholder": "<start_of_image>",
        "files": {
            "preprocessor_config.json": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 16, "width": 16},
            },
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        },
    },
    "gemma4": {
        "tokens": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
            "video_token": "<|video|>",
        },
        "placeholder": "<|image|>",
        "files": {
            "processor_config.json": {
                "processor_class": "Gemma4Processor",
                "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
                "image_processor": {
                    "image_processor_type": "Gemma4ImageProcessor",
                    "max_soft_tokens": 70,
                    "patch_size": 2,
                    "pooling_kernel_size": 2,
                },
                "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            }
        },
    },
}
PICTURES = [picture(1), picture(2).resize((12, 20))]
URLS = [data_url(each) for each in PICTURES]


def save_published(folder, family, stock):
    published = PUBLISHED[family]
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(tokenizer_for("hermes").backend_tokenizer),
        eos_token="<eos>",
        pad_token="<pad>",
        bos_token="<bos>",
        extra_special_tokens=published["tokens"],
    )
    words.chat_template = TEMPLATE.replace("<image>", published["placeholder"])
    words.save_pretrained(folder)
    for name, contents in published["files"].items():
        (folder / name).write_text(json.dumps(contents))
    settings = images.settings_with_tower(family)
    settings.pop("image_token_index", None)
    settings |= {
        f"{name}_id": words.convert_tokens_to_ids(text) for name, text in published["tokens"].items()
    }
    sizes = {
        "vocab_size": len(words),
        "vocab_size_per_layer_input": len(words),
        "max_position_embeddings": 512,
    }
    settings["text_config"] = settings["text_config"] | sizes
    stock.run(images.save_with_tower, folder, family, settings)
    return folder


def chats_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer, set_up_chats(
        str(folder), {}, transformers.AutoConfig.from_pretrained(folder), tokenizer, None
    )


def assert_answers_as_stock(server, folder, stock):
    processor = chats_of(folder)[1].processor
    parts = [*({"type": "image", "image": each} for each in PICTURES), {"type": "text", "text": "What?"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens, logprobs = stock.run(images.greedy_with_tower, folder, dict(inputs), 4)
    reply = server.chat(
        showing(*URLS), max_tokens=4, temperature=0, logprobs=True, extra_body={"ignore_eos": True}
    )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    entries = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(
        errors="replace"
    ) == processor.decode(tokens)
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=2e-4)
    return inputs


@pytest.mark.slow_except("qwen3_vl")
@pytest.mark.parametrize("family", PUBLISHED)
def test_a_reply_about_images_is_stocks(family, tmp_path, stock, device, caplog):
    folder = save_published(tmp_path, family, stock)
    tokenizer, chat = chats_of(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).to(device)
    engine = PrivateEngine(model, tokenizer, max_batch_size=1, max_model_len=256)
    with serve_here(engine, tokenizer, len(tokenizer), chat=chat) as server:
        inputs = assert_answers_as_stock(server, folder, stock)
    assert "compiles" not in caplog.text
    # Another dtype would have other recipes than warm-up has compiled.
    assert all(inputs[name].dtype == own.dtype for name, own in describe_tower(model, 64).sample().items())


@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED)
def test_the_command_warms_up_and_shows_images(family, tmp_path, stock):
    folder = save_published(tmp_path, family, stock)
    with serve(folder, folder / "log", "--max_model_len", 256, "--max_batch_size", 1) as server:
        assert_answers_as_stock(server, folder, stock)
    assert "compiles" not in (folder / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "cause"), [(0, "--max_image_tokens 0"), (20, "has 24 tokens, but `max_image")]
)
def test_the_command_refuses_an_image_beyond_its_limit(limit, cause, tmp_path, stock):
    folder = save_published(tmp_path, "qwen3_vl", stock)
    with serve(folder, folder / "log", "--max_image_tokens", limit, "--no-warmup") as server:
        status, reply = server.call(CHAT, {"messages": showing(URLS[0]), "max_tokens": 1})
        assert status == 400 and cause in reply["error"]["message"]
        assert server.chat(max_tokens=1).choices
