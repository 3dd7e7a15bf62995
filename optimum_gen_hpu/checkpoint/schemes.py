"""Which `quantization_config`s we read, and the few facts from one that the tensors do not show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]


class UnknownScheme(ValueError):
    """A kind of quantization that we do not read."""


@dataclass(frozen=True)
class Scheme:
    method: str
    has_4_bits: bool = False
    # GPTQ's first format stores each zero point one too small. GPTQModel subtracts from a whole word, so that
    # a zero point of 0 borrows from its neighbour.
    zero_offset: int = 0
    offsets_words: bool = False
    group_sizes: tuple[int, ...] = ()  # of inputs that share a 4-bit scale, where not all of them do
    fp8_tile: tuple[int, int] | None = None  # outputs and inputs that share an FP8 scale
    has_mxfp4: bool = False  # in its experts

    def packs_experts(self, to_fp8: bool) -> bool:
        """Whether its experts have 4 bits on the device."""
        return self.has_4_bits or (self.has_mxfp4 and not to_fp8)


def scheme_of(settings: Settings) -> Scheme:
    method = str(settings.get("quant_method", "")).lower()
    if method == "gptq":
        return _gptq(settings)
    if method == "awq":
        _require(method, settings, bits=(4,), version=("gemm", None), zero_point=(True, None))
        _require(method, settings, format=("gemm", None))
        return Scheme(method, has_4_bits=True, group_sizes=_group_sizes([settings]))
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "mxfp4":
        return Scheme(method, has_mxfp4=True)
    if method in ("fp8", "fbgemm_fp8"):
        tile = settings.get("weight_block_size")
        has_mxfp4 = settings.get("expert_dtype") == "fp4"  # as in DeepSeek V4
        return Scheme("fp8", fp8_tile=(tile[0], tile[1]) if tile else None, has_mxfp4=has_mxfp4)
    raise UnknownScheme(
        f"its quantization method {method!r} is not supported: "
        "only fp8, gptq, awq, compressed-tensors and mxfp4 are"
    )


def _gptq(settings: Settings) -> Scheme:
    formats = ("gptq", "gptq_v2", None)
    _require(
        "gptq", settings, bits=(4,), checkpoint_format=formats, format=formats, pack_dtype=("int32", None)
    )
    for overrides in (settings.get("dynamic") or {}).values():
        _require("gptq", overrides or {}, bits=(4, None))
    is_second = (settings.get("checkpoint_format") or settings.get("format")) == "gptq_v2"
    by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
    return Scheme("gptq", True, 0 if is_second else 1, by_gptqmodel, _group_sizes([settings]))


def _compressed_tensors(settings: Settings) -> Scheme:
    method = "compressed-tensors"
    formats = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")
    _require(method, settings, format=formats, transform_config=(None, {}))
    _require(f"{method} sparsity", settings.get("sparsity_config") or {}, format=("dense", None))
    with_4_bits = []
    tile = None
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if weights.get("type") == "float":
            _require(f"{method} float", weights, num_bits=(8,), symmetric=(True, None))
            if weights.get("strategy") in ("block", "group"):
                outputs, inputs = weights.get("block_structure") or (1, weights["group_size"])
                tile = outputs, inputs
        else:
            _require(f"{method} int", weights, num_bits=(4,))
            _require(f"{method} 4-bit", group, input_activations=(None,))
            with_4_bits.append(weights)
    return Scheme(method, bool(with_4_bits), group_sizes=_group_sizes(with_4_bits), fp8_tile=tile)


def _group_sizes(stated: Iterable[Settings]) -> tuple[int, ...]:
    return tuple(size for settings in stated if (size := settings.get("group_size") or 0) > 0)


def _require(what: str, settings: Settings, **allowed: tuple[object, ...]) -> None:
    for name, values in allowed.items():
        value = settings.get(name)
        if (value.lower() if isinstance(value, str) else value) not in values:
            raise UnknownScheme(f"{what} weights with `{name}` of {repr(value)[:80]} are not supported")
