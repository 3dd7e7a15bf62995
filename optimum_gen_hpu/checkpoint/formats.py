"""A checkpoint's tensors by name. A quantized one is seen as the plain one that it stands for.

Each tensor is mapped when it is asked for, so only what is used gets read. Shapes are named as in `matrices`.
"""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import utils

from optimum_gen_hpu.models.quant.matrices import (
    MXFP4_GROUP,
    NIBBLES_PER_WORD,
    SYMMETRIC_ZERO,
    Fp8Matrix,
    Int4Matrix,
    Matrix,
    Mxfp4Matrix,
    PlainMatrix,
    unpack_nibbles,
)

from .schemes import Scheme

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's outputs
_E8M0_BIAS = 127
_E8M0_NAN = 255
_ONE_IN_EACH_NIBBLE = 0x11111111
_COMPANIONS = (
    *("qzeros", "scales", "g_idx", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "input_scale", "input_scale_ub", "input_zero_point"),
    *("activation_scale", "scale"),
)
# Some checkpoints have these for an FP8 cache. Our cache finds its own scales.
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "k_zero_point", "v_zero_point")


class TensorFiles:
    def __init__(self, name: str, hub_options: Mapping[str, object]) -> None:
        self._paths: dict[str, str] = {}
        self.layouts: dict[str, Tensor] = {}  # on the meta device
        for path in _find_files(name, hub_options):
            try:
                layouts = {key: tensor.to("meta") for key, tensor in _map_file(path).items()}
            except SafetensorError as error:
                raise OSError(f"{Path(path).name} is damaged or incomplete ({error})") from error
            self.layouts |= layouts
            self._paths |= dict.fromkeys(layouts, path)

    def read(self, key: str) -> Tensor:
        """Map one tensor. Its pages leave the process when the tensor and its views are gone."""
        if key not in self._paths:
            raise ValueError(f"the checkpoint lacks `{key}`")
        return _map_file(self._paths[key], key)[key]


def _map_file(path: str, only: str | None = None) -> dict[str, Tensor]:
    if not path.endswith(".safetensors"):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in ([only] if only else file.keys())}


def _find_files(name: str, hub_options: Mapping[str, object]) -> list[str]:
    def find(file: str) -> str | None:
        return utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)

    for single, index in (
        (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME),
        (utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME),
    ):
        if path := find(single):
            return [path]
        if path := find(index):
            try:
                shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            except (ValueError, KeyError) as error:
                raise OSError(f"{index} is not JSON with a `weight_map` ({error})") from error
            return utils.hub.cached_files(name, shards, **hub_options)
    raise OSError(
        f"it has no file named {utils.SAFE_WEIGHTS_NAME} or {utils.WEIGHTS_NAME}, and no index of them"
    )


class Entry(NamedTuple):
    """One tensor of the plain checkpoint."""

    layout: Tensor  # on the meta device
    values: Callable[[], Tensor]
    # Of a quantized weight: its matrix, or with an index, that of one of a stack's experts.
    matrix: Callable[..., Matrix] | None = None


def read_entries(files: TensorFiles, scheme: Scheme | None) -> dict[str, Entry]:
    """The tensors, by their names in the plain checkpoint. No value is read yet."""
    reader = _Reader(files, scheme or Scheme("fp8"))
    entries = {}
    used = set()
    for key, layout in files.layouts.items():
        module, _, name = key.rpartition(".")
        if name == "qweight":
            entries[f"{module}.weight"] = reader.qweight_entry(module)
        elif name == "weight_packed":
            entries[f"{module}.weight"] = reader.packed_entry(module)
        elif name.endswith("_blocks") and layout.dtype == torch.uint8:
            stack = key.removesuffix("_blocks")
            entries[stack] = reader.mxfp4_entry(stack)
            used.add(f"{stack}_scales")
        elif name == "weight" and layout.dtype == torch.int8 and scheme and scheme.has_mxfp4:
            outputs, pairs = layout.shape
            entries[key] = _entry((outputs, 2 * pairs), functools.partial(reader.mxfp4, key))
        elif layout.dtype in _FP8:
            entries[key] = _entry(layout.shape, functools.partial(reader.fp8, key))
        else:
            continue
        used |= {
            key,
            f"{key}_scale",
            f"{key}_scale_inv",
            f"{key}_activation_scale",
            *(f"{module}.{other}" for other in _COMPANIONS),
        }
    for key, layout in files.layouts.items():
        if key not in used and not (scheme and key.rpartition(".")[2] in _CACHE_SCALES):
            entries[key] = Entry(layout, functools.partial(files.read, key))
    return entries


def matrix_of(entry: Entry, *expert: int) -> Matrix:
    return PlainMatrix(entry.values()[expert]) if entry.matrix is None else entry.matrix(*expert)


def _entry(shape: tuple[int, ...], matrix: Callable[..., Matrix]) -> Entry:
    def values() -> Tensor:
        if len(shape) == 2:
            return matrix().values()
        return torch.stack([matrix(expert).values() for expert in range(shape[0])])

    return Entry(torch.empty(shape, dtype=torch.float32, device="meta"), values, matrix)


class _Reader:
    def __init__(self, files: TensorFiles, scheme: Scheme) -> None:
        self._files = files
        self._scheme = scheme

    def qweight_entry(self, module: str) -> Entry:
        lines, columns = self._files.layouts[f"{module}.qweight"].shape
        if self._scheme.method == "awq":
            return _entry((columns * NIBBLES_PER_WORD, lines), functools.partial(self._awq, module))
        if self._scheme.method == "gptq":
            return _entry((columns, lines * NIBBLES_PER_WORD), functools.partial(self._gptq, module))
        raise ValueError(f"it has `{module}.qweight`, but no quantization_config for GPTQ or AWQ")

    def packed_entry(self, module: str) -> Entry:
        if not self._scheme.has_4_bits:
            raise ValueError(f"it has `{module}.weight_packed`, but no quantization_config for 4 bits")
        outputs, inputs = self._files.read(f"{module}.weight_shape").tolist()
        return _entry((outputs, inputs), functools.partial(self._packed, module, outputs, inputs))

    def mxfp4_entry(self, stack: str) -> Entry:
        blocks, scales = self._files.layouts[f"{stack}_blocks"], self._files.read(f"{stack}_scales")
        is_sound = scales.dim() == 3 and blocks.shape == (*scales.shape, MXFP4_GROUP // 2)
        if not is_sound or scales.dtype != torch.uint8:
            raise ValueError(f"the blocks and scales of `{stack}` do not fit each other as MXFP4")
        experts, outputs, groups = scales.shape
        return _entry((experts, groups * MXFP4_GROUP, outputs), functools.partial(self._mxfp4, stack))

    def fp8(self, key: str, *expert: int) -> Fp8Matrix:
        codes = self._files.read(key)[expert]
        scales = self._scales(key)
        scales = scales[expert] if scales.dim() else scales
        module = key.rpartition(".")[0]
        input_scale = self._optional(f"{module}.input_scale", f"{module}.activation_scale")
        input_scale = None if input_scale is None else input_scale.float().max().view(1)
        outputs, inputs = codes.shape
        if scales.numel() == 1 or scales.shape in ((outputs,), (outputs, 1)):
            return Fp8Matrix(codes, scales.reshape(-1, 1).expand(outputs, 1), None, input_scale)
        height, width = self._scheme.fp8_tile or (outputs, inputs)
        grid = -(-outputs // height), -(-inputs // width)
        if scales.squeeze().shape != tuple(size for size in grid if size > 1):
            raise ValueError(
                f"the scales of `{key}` fit neither its outputs nor the blocks that the config names"
            )
        return Fp8Matrix(
            codes, scales.reshape(grid)[_runs(outputs, height)], _runs(inputs, width), input_scale
        )

    def mxfp4(self, key: str) -> Matrix:
        pairs, scales = self._files.read(key).view(torch.uint8), self._scales(key)
        mantissas, exponents = scales.frexp()
        if scales.shape != (len(pairs), 2 * pairs.shape[1] / MXFP4_GROUP) or (mantissas != 0.5).any():
            raise ValueError(f"the scales of `{key}` are not those of MXFP4")
        return Mxfp4Matrix.of(pairs, (exponents - 1).to(torch.int8))

    def _scales(self, key: str) -> Tensor:
        """In float32. Despite its name, `scale_inv` multiplies too. A byte is an exponent of two."""
        scales = self._optional(f"{key}_scale_inv", f"{key.removesuffix('.weight')}.scale")
        scales = self._files.read(f"{key}_scale") if scales is None else scales
        return (scales.float() - _E8M0_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()

    def _mxfp4(self, stack: str, expert: int) -> Matrix:
        """[K, N], as the model keeps it."""
        scales = self._files.read(f"{stack}_scales")[expert]
        if scales.max() == _E8M0_NAN:
            raise ValueError(f"`{stack}_scales` holds NaN")
        pairs = self._files.read(f"{stack}_blocks")[expert].flatten(1)
        return Mxfp4Matrix.of(pairs, (scales.short() - _E8M0_BIAS).to(torch.int8)).transposed()

    def _gptq(self, module: str) -> Int4Matrix:
        codes = unpack_nibbles(self._files.read(f"{module}.qweight").T)
        words = self._files.read(f"{module}.qzeros")
        if self._scheme.offsets_words:
            zeros = unpack_nibbles(words + self._scheme.zero_offset * _ONE_IN_EACH_NIBBLE)
        else:
            zeros = (unpack_nibbles(words) + self._scheme.zero_offset) & 15
        return self._int4(codes, zeros.T, self._files.read(f"{module}.scales").T, f"{module}.g_idx")

    def _awq(self, module: str) -> Int4Matrix:
        def unpack(name: str) -> Tensor:
            nibbles = unpack_nibbles(self._files.read(f"{module}.{name}"))
            return nibbles.unflatten(1, (-1, NIBBLES_PER_WORD))[:, :, _AWQ_ORDER].flatten(1).T

        scales = self._files.read(f"{module}.scales").T
        return self._int4(unpack("qweight"), unpack("qzeros"), scales, f"{module}.g_idx")

    def _packed(self, module: str, outputs: int, inputs: int) -> Int4Matrix:
        codes = unpack_nibbles(self._files.read(f"{module}.weight_packed"))[:, :inputs]
        scales = self._files.read(f"{module}.weight_scale")
        scales = scales.reshape(-1, 1).expand(outputs, 1) if scales.dim() < 2 else scales
        zeros = self._optional(f"{module}.weight_zero_point")
        if zeros is None:
            zeros = torch.full(scales.shape, SYMMETRIC_ZERO, dtype=torch.uint8, device="cpu")
        elif zeros.dtype == torch.int32:
            zeros = unpack_nibbles(zeros.T).T[:outputs]
        else:
            zeros = (zeros + SYMMETRIC_ZERO).to(torch.uint8).expand(scales.shape)
        return self._int4(codes, zeros, scales, f"{module}.weight_g_idx")

    def _int4(self, codes: Tensor, zeros: Tensor, scales: Tensor, groups_key: str) -> Int4Matrix:
        inputs = codes.shape[1]
        groups = self._optional(groups_key)
        if groups is None:
            fitting = (size for size in self._scheme.group_sizes if -(-inputs // size) == scales.shape[1])
            groups = _runs(inputs, next(fitting, inputs))
        is_sound = zeros.shape == scales.shape and len(scales) == len(codes) and len(groups) == inputs
        if not is_sound or int(groups.min()) < 0 or int(groups.max()) + 1 != scales.shape[1]:
            raise ValueError(
                f"the tensors of `{groups_key.rpartition('.')[0]}` do not fit each other and the config"
            )
        return Int4Matrix(codes, zeros, scales, groups.long())

    def _optional(self, *keys: str) -> Tensor | None:
        return next((self._files.read(key) for key in keys if key in self._files.layouts), None)


def _runs(count: int, size: int) -> Tensor:
    """[count]: which run of `size` each index is in."""
    return torch.arange(count, device="cpu") // size
