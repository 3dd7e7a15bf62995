"""Runs ops on meta tensors, which stand for the card's, and notes each recipe. CPU tensors are the host's."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, overrides
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, EmulatorMode, Kwargs, thread
from optimum_gen_hpu.emulator.observing.placement import GET_DEVICE
from optimum_gen_hpu.emulator.posing import HPU, autocast_on_cpu, names_hpu, patched_torch, replaced
from optimum_gen_hpu.emulator.program import pricing
from optimum_gen_hpu.emulator.program.ir import COMPOSITE, Layout, OpInfo, describe

from .fusion import Memory, Node, Read, Recipe, Role
from .nodes import expert_matrices, piece_bytes, role_of, vector_adds

aten = torch.ops.aten
_META = torch.device("meta")


class _Known(NamedTuple):
    """All about an op that follows from the layouts of its operands."""

    node: Node  # without its reads and its result
    reads: list[int]  # bytes, for each tensor among the operands
    result: Layout | None  # if that is one new tensor


class Card(EmulatorMode):
    """A card with `memory` bytes, whose tensors have no values. Any value that the host reads is 0."""

    def __init__(self, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self.allocated = 0
        self.peak = 0
        self.recipes: list[Recipe] = []  # in order of launch, for the caller to take
        self._nodes: list[Node] = []
        self._storages: dict[weakref.ref[torch.UntypedStorage], Memory] = {}
        self._known_ops: dict[Hashable, _Known] = {}
        self._known_recipes: dict[Hashable, Recipe] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports dynamo, and enters a guard around every op

    def start(self, weights: Iterable[Tensor]) -> None:
        """Forget the work and the memory of making a model, all but its weights."""
        self.take_recipes()
        self._storages.clear()
        self.allocated = 0
        self.peak = 0
        for weight in weights:
            self._memory_of(weight).is_weight = True

    def end_recipe(self) -> None:
        nodes = self._nodes
        if not nodes:
            return
        self._nodes = []
        key = _wiring(nodes)
        if key not in self._known_recipes:
            self._known_recipes[key] = Recipe.of(nodes)
        self.recipes.append(self._known_recipes[key])

    def take_recipes(self) -> list[Recipe]:
        self.end_recipe()
        recipes = self.recipes
        self.recipes = []
        return recipes

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        with torch._C.DisableTorchFunction():
            if info.composite:
                with self:
                    return op._op_dk(COMPOSITE, *args, **kwargs)
            if info.free:
                return op(*args, **kwargs)
            tensors = tensors_in((args, kwargs))
            target = kwargs.get("device")
            has_meta_operand = any(tensor.is_meta for tensor in tensors)
            if target is not None and target.type == "cpu" and has_meta_operand:
                return torch.zeros_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
            if not has_meta_operand and (target is None or target.type != "meta"):
                return op(*args, **kwargs)
            if op is aten._local_scalar_dense.default:
                return torch.zeros((), dtype=args[0].dtype).item()
            return self._run(op, info, args, kwargs, tensors)

    def _run(self, op: OpOverload, info: OpInfo, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        key = op, _signature(args), *kwargs, _signature(list(kwargs.values()))
        known = self._known_ops.get(key)
        # Many meta kernels are written in Python, and take far longer than making the result does.
        if known is not None and known.result is not None:
            layout = known.result
            result = torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")
        elif known is not None and info.written == ("self",):
            result = args[0]
        else:
            on_card = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            result = op(*on_card[0], **on_card[1])
        if known is None:
            known = _describe(op, hash(key), args, kwargs, result)
            self._known_ops[key] = known
        made = [self._memory_of(tensor) for tensor in tensors_in([result]) if tensor.numel()]
        if not info.allocates_only:
            reads = [
                Read(self._memory_of(tensor), (tensor.storage_offset(), tensor.stride()), size)
                for tensor, size in zip(tensors, known.reads, strict=True)
                if size
            ]
            is_new = len(made) == 1 and not info.written
            self._nodes.append(known.node._replace(reads=reads, result=made[0] if is_new else None))
        return result

    def _memory_of(self, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        memory = self._storages.get(weakref.ref(storage))
        if memory is None:
            memory = Memory(storage.nbytes() if tensor.is_meta else 0)
            self._storages[weakref.ref(storage, self._release)] = memory
            self.allocated += memory.bytes
            self.peak = max(self.peak, self.allocated)
        return memory

    def _release(self, storage: "weakref.ref[torch.UntypedStorage]") -> None:
        memory = self._storages.pop(storage)
        memory.is_alive = False
        self.allocated -= memory.bytes


@contextlib.contextmanager
def weightless_card(memory: int) -> Iterator[Card]:
    """In this thread, the bridge's flushes and memory figures are then those of a card of so many bytes."""
    card = Card(memory)
    # Rotary embeddings turn autocast off for their device, which torch refuses for this one.
    with replaced(thread, "weightless", card), autocast_on_cpu(lambda name: name == "meta"), card:
        yield card


def _describe(op: OpOverload, signature: int, args: Args, kwargs: Kwargs, result: Any) -> _Known:
    info = describe(op)
    given = info.bind(args, kwargs)
    operands = {name: _as_stored(value) for name, value in given.items()}
    results = _as_stored(tensors_in([result]))
    by_operand, written = pricing.traffic(info, operands, results)
    reads: list[int] = []
    for name, value in given.items():
        # What is read of a list, such as one of experts, is spread evenly over it.
        sizes = [layout.distinct_bytes for layout in _as_stored(tensors_in([value]))]
        reads += [by_operand[name] * size // max(sum(sizes), 1) for size in sizes]
    flops = pricing.matrix_flops(info, operands, results)
    role = Role.PRODUCT if flops else role_of(op)
    node = Node(
        signature,
        role,
        flops,
        is_fp8=any(tensor.dtype == torch.float8_e4m3fn for tensor in tensors_in((args, kwargs))),
        collective_bytes=pricing.collective_bytes(operands, results) if info.collective else 0,
        vector_adds=vector_adds(info, role, operands, results),
        piece_bytes=piece_bytes(info, operands),
        expert_matrices=expert_matrices(info, operands),
        reads=(),
        written=written,
        result=None,
    )
    is_one_new_tensor = isinstance(result, Tensor) and not info.written and not info.collective
    return _Known(node, reads, Layout.of(result) if is_one_new_tensor else None)


def _as_stored(value: Any) -> Any:
    """The value with a layout in place of each tensor. Lazy mode keeps int64 in 32 bits."""
    if isinstance(value, list | tuple):
        return list(map(_as_stored, value))
    if not isinstance(value, Tensor):
        return value
    return Layout.of(value)._replace(dtype=torch.int32 if value.dtype == torch.int64 else value.dtype)


def _signature(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # A process group arrives in a new wrapper each time. 1, 1.0 and True are equal, and give unlike results.
    return type(value).__name__, None if isinstance(value, torch.ScriptObject) else value


def _wiring(nodes: list[Node]) -> Hashable:
    """A key that is equal for recipes with the same kernels."""
    numbers: dict[Memory | None, int] = {}

    def number(memory: Memory | None) -> int:
        return numbers.setdefault(memory, len(numbers))

    return tuple(
        (
            node.signature,
            *((number(read.memory), read.window, read.memory.is_weight) for read in node.reads),
            number(node.result),
            node.result is not None and node.result.is_alive,
        )
        for node in nodes
    )


class _HpuIsMeta(overrides.TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func == GET_DEVICE:
            return HPU
        if func is torch.device:
            return func(*args, **kwargs)
        # The emulator's own fixes to optimum-habana write its card as a CPU device object.
        if isinstance(kwargs.get("device"), torch.device) or names_hpu(kwargs.get("device")):
            # A counter, such as `token_idx`, keeps its value, since the host reads it back.
            is_counter = func is torch.tensor and isinstance(args[0], int)
            kwargs["device"] = "cpu" if is_counter else _META
        if func in (Tensor.to, torch._C._nn._parse_to):
            args = tuple(_META if names_hpu(arg) else arg for arg in args)
        return func(*args, **kwargs)


@contextlib.contextmanager
def spelled_hpu() -> Iterator[None]:
    """Let code that spells its card "hpu" run on meta tensors, and take its branches for a Gaudi."""
    with patched_torch(), _HpuIsMeta():
        yield
