"""Images from data URLs, and the model's processor for them. No URL is fetched and no path is read."""

from __future__ import annotations

import base64
import functools
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from PIL import ExifTags, Image, ImageOps

from optimum_gen_hpu.errors import first_line
from optimum_gen_hpu.text.omissions import IMAGE_PART

from . import limits

if TYPE_CHECKING:
    from transformers import PretrainedConfig, ProcessorMixin

    from optimum_gen_hpu.text.prompts import PromptEncoder

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BLANKS = str.maketrans("", "", " \t\r\n")  # the base64 command breaks its lines
_ON_ITS_SIDE = (5, 6, 7, 8)  # of EXIF's orientations
_SIZES_KNOWN = 4096
_USUAL_SIZE = (1024, 768)


def load_processor(name: str, source: Mapping[str, object], config: PretrainedConfig) -> ProcessorMixin:
    """Without torchvision, transformers 5 processes images with Pillow, but cannot load a part for videos.

    The server takes no videos, so that part is then left empty.
    """
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(name, **source)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower() or type(config) not in PROCESSOR_MAPPING:
            raise
        missing = error

    class WithoutVideos(PROCESSOR_MAPPING[type(config)]):  # type: ignore[misc]
        def check_argument_for_proper_class(self, part: str, given: object) -> object:
            return None if part == "video_processor" else super().check_argument_for_proper_class(part, given)

    try:
        return WithoutVideos.from_pretrained(name, **source, video_processor={})
    except Exception:  # it needs torchvision for images too, or this transformers takes no given part
        raise missing from None


def read_images(urls: Sequence[str]) -> list[Image.Image]:
    """Decodes data URLs into RGB images. Raises ValueError."""
    return [_as_seen(image, f"Image {number}") for number, image in enumerate(_open_all(urls), 1)]


def _open_all(urls: Sequence[str]) -> list[Image.Image]:
    """Checks every limit, and decodes no pixel."""
    if len(urls) > limits.MAX_IMAGES:
        raise ValueError(f"The request has {len(urls)} images; the limit is {limits.MAX_IMAGES}.")
    opened = [_open(url, f"Image {number}") for number, url in enumerate(urls, 1)]
    pixels = sum(image.width * image.height for image in opened)
    if pixels > limits.MAX_REQUEST_PIXELS:
        raise ValueError(f"The images have {pixels} pixels in all; the limit is {limits.MAX_REQUEST_PIXELS}.")
    return opened


def _open(url: str, name: str) -> Image.Image:
    head = _DATA_URL.match(url)
    if head is None:
        raise ValueError(
            f"{name} is not a data URL (data:image/png;base64,...). "
            "This server fetches no URL and reads no file."
        )
    try:
        raw = base64.b64decode(url[head.end() :].translate(_BLANKS), validate=True)
    except ValueError:
        raise ValueError(f"{name} is not valid base64.") from None
    if len(raw) > limits.MAX_IMAGE_BYTES:
        raise ValueError(f"{name} has {len(raw)} bytes; the limit is {limits.MAX_IMAGE_BYTES}.")
    too_large = f"{name} has more than {limits.MAX_IMAGE_PIXELS} pixels, which is the limit."
    try:
        image = Image.open(io.BytesIO(raw), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Exception:  # Pillow's parsers raise many kinds
        raise ValueError(f"{name} is not a PNG, JPEG, WebP or GIF file.") from None
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        raise ValueError(too_large)
    if max(image.size) > limits.MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"{name} has one side more than {limits.MAX_ASPECT_RATIO} times as long as the other."
        )
    return image


def _as_seen(image: Image.Image, name: str) -> Image.Image:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = image.convert("I").point(lambda value: value / 256)
        if not image.has_transparency_data:
            return image.convert("RGB")
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(f"{name} is damaged: {first_line(error)}.") from None


def _size_as_seen(image: Image.Image) -> tuple[int, int]:
    try:
        # PNG's own method would decode the pixels, to look for a tag after them.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
    except Exception:  # the file is damaged, and `_as_seen` will refuse it
        is_turned = False
    return (image.height, image.width) if is_turned else image.size


class ImageTokens:
    """Counts images' tokens from their sizes, by what the processor makes of one blank image of each.

    Processors have a method for this, but it is private, and wrong for some.
    """

    def __init__(self, processor: ProcessorMixin, encoder: PromptEncoder) -> None:
        self._processor = processor
        self._encoder = encoder
        self._added = functools.lru_cache(_SIZES_KNOWN)(self._measure)

    def at_least(self, urls: Sequence[str], room: int) -> int:
        """How many tokens the images add to their placeholders. Counting stops once it is past `room`."""
        sizes = list(map(_size_as_seen, _open_all(urls)))
        total = 0
        # A lone image costs no more to process than to measure.
        for size in sizes if len(sizes) > 1 else ():
            if total > room:
                break
            total += self._added(size, self._copies)
        return total

    @functools.cached_property
    def _copies(self) -> int:
        """Some processors give an image fewer tokens when it is one of several."""
        return 2 if self._added(_USUAL_SIZE, 2) < self._added(_USUAL_SIZE, 1) else 1

    def _measure(self, size: tuple[int, int], copies: int) -> int:
        chat = [{"role": "user", "content": [IMAGE_PART] * copies}]
        call = ProcessorCall(self._processor, [Image.new("RGB", size)] * copies, may_add_bos=False)
        encode = self._encoder.chats.encode
        try:
            plain = encode(chat, expand=lambda text: self._encoder.text(text, False))
            added = Counter(encode(chat, expand=call.ids)) - Counter(plain)
        except ValueError:
            return 0  # the request's own chat may still pass, and is refused by name if not
        # Only the image's own token counts, since the markers around it may merge with a chat's text.
        return max(added.values(), default=0) // copies


class ProcessorCall:
    """One chat's pass through the processor. `ids` makes the pass, and `inputs` reads its other outputs."""

    def __init__(self, processor: ProcessorMixin, images: list[Image.Image], may_add_bos: bool) -> None:
        self._processor = processor
        self._images = images
        self._may_add_bos = may_add_bos
        self._outputs: dict[str, torch.Tensor] = {}

    def ids(self, text: str) -> list[int]:
        """Calls the processor as its own `apply_chat_template` would."""
        bos = self._processor.tokenizer.bos_token
        adds = self._may_add_bos and not (bos and text.startswith(bos))
        try:
            outputs = self._processor(
                text=[text], images=[self._images], add_special_tokens=adds, return_tensors="pt"
            )
        except Exception as error:  # each model has a processor of its own, which may fail in any way
            raise ValueError(f"The model's processor refuses these images: {first_line(error)}") from None
        self._outputs = dict(outputs)
        return self._outputs["input_ids"][0].tolist()

    def inputs(self, ids: Sequence[int]) -> dict[str, torch.Tensor]:
        """The model's other inputs, for the final ids. A token's type follows from its id."""
        inputs = dict(self._outputs)
        expanded = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        if not torch.as_tensor(inputs.get("token_type_ids", 0)).any():
            inputs.pop("token_type_ids", None)  # they are the tokenizer's, and the model takes none
        for name in inputs:
            if name.endswith("token_type_ids") and ids != expanded:
                types = dict(zip(expanded, torch.as_tensor(inputs[name])[0].tolist(), strict=True))
                inputs[name] = torch.tensor([[types.get(token, 0) for token in ids]], device="cpu")
        return inputs
