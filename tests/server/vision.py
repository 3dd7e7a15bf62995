"""A tiny vision-language checkpoint with a processor, and images as clients send them."""

import base64
import copy
import io

import transformers
from PIL import Image

from tests.support import images
from tests.support.formats import tokenizer_for
from tests.support.models import save_tiny

CONTEXT = 512
_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
)
TEMPLATE = tokenizer_for("hermes").chat_template.replace("{{ m.content }}", _CONTENT)


def save_checkpoint(folder):
    """It has no chat template."""
    words = copy.deepcopy(tokenizer_for("hermes"))
    words.add_tokens(["<image>"], special_tokens=True)
    words.chat_template = None
    changes = images.CHANGES["llava"] | {"image_token_index": len(words) - 1}
    text = {"model_type": "llama", **images.TEXT, "vocab_size": len(words), "num_hidden_layers": 1}
    save_tiny(
        folder,
        "llava",
        changes | {"text_config": text | {"eos_token_id": 2, "max_position_embeddings": CONTEXT}},
    )
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    sizes = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(pixels, words, **sizes).save_pretrained(folder)
    return folder


def picture(seed):
    return Image.frombytes(
        "RGB", (24, 16), bytes((seed * 37 + n * n * (seed + 1)) % 256 for n in range(1152))
    )


def data_url(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def showing(*urls, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
