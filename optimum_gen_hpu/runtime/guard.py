"""Watches a body for what a captured graph would get wrong. On a card, little of that raises."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from .bridge import metrics
from .failures import recover
from .tracing import PLAIN_TENSORS, Args, Kwargs, leaves_of

aten = torch.ops.aten

# The first six never reach the dispatcher as a read, and a bridge may hide the others from it.
_READERS = frozenset(
    {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__format__, Tensor.__repr__, Tensor.cpu}
    | {Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__}
)
_LITERALS = frozenset({torch.tensor, torch.as_tensor, Tensor.new_tensor})
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_PLUMBING = ("torch.", "optimum_gen_hpu.runtime.", "optimum_gen_hpu.emulator.", "contextlib.")


class GuardError(RuntimeError):
    """Its message continues a sentence about the watched code, as in "reads a tensor on the host"."""


class Guard:
    """Raises at the first host read, data-dependent shape or lasting write through a view.

    It also numbers each tensor by the ops, constants and lasting tensors that it comes from. A replay runs
    no Python, so two runs of a body that is safe to replay give their results the same number.

    The lazy bridge hides some ops, such as `matmul`, from dispatch modes. What those make is numbered by
    the Python call in which it turns up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device_type = device.type
        self._error: GuardError | None = None
        self._allows_read = False
        self._numbers = WeakIdKeyDictionary()  # of the tensors made under the guard
        self._bases = WeakIdKeyDictionary()  # of views
        self._writes = WeakIdKeyDictionary()  # of tensors written in place
        self._lasting: list[Tensor] = []  # numbered by identity, which must not be reused
        self._open_call: list[object] = []  # the running function, and its operands

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with metrics.metric_localcontext("cpu_fallback") as fallbacks, _Calls(self._call), _Ops(self._op):
            yield
        if self._error is not None:
            raise self._error  # the body has swallowed it
        for name in dict(fallbacks.stats())["FallbackOps"]:
            raise GuardError(f"uses {name}, which falls back to the CPU")

    def number(self, tensor: Tensor) -> int:
        if tensor not in self._numbers:
            self._lasting.append(tensor)
        own = self._numbers.get(tensor, id(tensor))
        return hash((own, self._writes.get(self._bases.get(tensor, tensor))))

    def _call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if func in _READERS or (func is Tensor.to and "cpu" in _names_in(args, kwargs)):
            self._check_read(args[:1])
        if func in _LITERALS and not isinstance(data := args[-1] if args else kwargs["data"], Tensor):
            self._check_read(leaves_of(data))
            result = func(*args, **kwargs)
            self._numbers[result] = hash(repr(data))
            return result
        # A CPU reads the labels to validate them, and a card does not.
        classes = kwargs.get("num_classes", args[-1]) if func is torch.nn.functional.one_hot else None
        self._allows_read = isinstance(classes, int) and classes > 0
        # An attribute, such as `grad`, may be a lasting tensor.
        is_getter = getattr(func, "__name__", None) == "__get__"
        outer, self._open_call = self._open_call, [] if is_getter else [func, args, *kwargs.items()]
        try:
            result = func(*args, **kwargs)
            self._number_hidden(result)
            return result
        finally:
            self._allows_read = False
            self._open_call = outer

    def _number_hidden(self, values: object) -> None:
        """A tensor that no op was seen to make, and that the running call was not given, was made by it."""
        if not self._open_call:
            return
        unseen = [
            leaf
            for leaf in _unwrapped_leaves(values)
            if isinstance(leaf, Tensor) and leaf not in self._numbers
        ]
        if not unseen:
            return
        operands = _unwrapped_leaves(self._open_call[1:])
        given = {id(operand) for operand in operands if isinstance(operand, Tensor)}
        for tensor in unseen if given else ():
            if id(tensor) not in given:
                number = hash((self._open_call[0], *map(self._describe, operands)))
                self._numbers[tensor] = number
                self._open_call.append(number)  # so that the call's next hidden result gets another

    def _op(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        operands = leaves_of((args, kwargs))
        if torch.Tag.data_dependent_output in op.tags and not self._allows_read:
            self._check_read(operands)
        if _has_dynamic_shape(op, args, kwargs):
            self._refuse(f"makes a shape that depends on the data ({op})")
        if op is aten.lift_fresh.default:
            self._numbers[args[0]] = 0
        self._number_hidden(operands)
        number = hash((op, *map(self._describe, operands)))
        result = op(*args, **kwargs)
        results = [leaf for leaf in leaves_of(result) if isinstance(leaf, Tensor)]
        if op in (aten._to_copy.default, aten.copy_.default) and results[0].device.type != self._device_type:
            self._check_read(operands)
        if op.namespace == "c10d":  # its schema does not say that it writes its first operand
            for target in leaves_of(args[0]):
                if isinstance(target, Tensor):
                    self._note_write(op, target, number)
            return result
        if op._schema.is_mutable and isinstance(args[0], Tensor):
            self._note_write(op, args[0], number)
            return result
        for index, tensor in enumerate(results):
            if tensor.is_complex() or tensor.dtype == torch.float64:
                self._refuse(f"computes in {tensor.dtype}, which a Gaudi lacks")
            if op.is_view and tensor is not args[0]:
                self._bases[tensor] = self._bases.get(args[0], args[0])
            self._numbers[tensor] = hash((number, index))
        return result

    def _note_write(self, op: OpOverload, target: Tensor, number: int) -> None:
        base = self._bases.get(target, target)
        if base not in self._numbers and target.numel() != base.numel():
            self._refuse(f"writes through a view of a tensor that outlives the pass ({op})")
        self._writes[base] = number

    def _describe(self, operand: object) -> Hashable:
        if isinstance(operand, torch.ScriptObject):
            return None  # a process group, whose text holds the address of a new wrapper
        return self.number(operand) if isinstance(operand, Tensor) else repr(operand)

    def _check_read(self, operands: Iterable[object]) -> None:
        if any(isinstance(value, Tensor) and value.device.type == self._device_type for value in operands):
            self._refuse("reads a tensor on the host")

    def _refuse(self, what: str) -> NoReturn:
        self._error = GuardError(f"{what}, in {_culprit()}")
        raise self._error


class _Calls(TorchFunctionMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, func: Callable[..., Any], types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return self._handle(func, args, kwargs or {})


class _Ops(TorchDispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if FakeTensor in types or op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        if any(kind not in PLAIN_TENSORS for kind in types):
            return NotImplemented  # a sharded tensor comes back as local ops and collectives
        return self._handle(op, args, kwargs or {})


def _unwrapped_leaves(tree: object) -> list[object]:
    """The tree's leaves as a dispatch mode gets them: without the wrappers of vmap and of sharded tensors."""
    leaves: list[object] = []
    for leaf in leaves_of(tree):
        if isinstance(leaf, Tensor) and is_functorch_wrapped_tensor(leaf):
            leaves += _unwrapped_leaves(get_unwrapped(leaf))
        elif is_traceable_wrapper_subclass(leaf):
            leaves += _unwrapped_leaves([getattr(leaf, name) for name in leaf.__tensor_flatten__()[0]])
        else:
            leaves.append(leaf)
    return leaves


def _names_in(args: Args, kwargs: Kwargs) -> list[str]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, str)]


def _has_dynamic_shape(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if op in _INDEXING:
        has_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return has_mask and (op is aten.index.Tensor or args[2].numel() != 1)
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


def _culprit() -> str:
    frame = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}, line {frame.f_lineno}"


def is_guard_trustworthy(device: torch.device) -> bool:
    """Whether the guard judges a small control rightly. A bridge may hide more ops than we know of."""
    try:
        return _judges_control(device)
    except Exception as error:  # its own checks rest on the bridge's metrics
        recover(error)
        return False


def _judges_control(device: torch.device) -> bool:
    inputs = torch.ones(2, 4, device=device)
    weight = torch.ones(4, 4, device=device)

    def number(scale: float, read: Callable[[Tensor], object] = id) -> int | None:
        guard = Guard(device)
        try:
            with guard.watching():
                hidden = torch.nn.functional.linear(inputs @ weight, weight).view(2, 2, 2) * scale
                read(hidden.sum())
                result = (hidden @ hidden.softmax(2)).add_(1)
        except GuardError:
            return None
        kept.append(guard)  # it keeps tensors alive that it numbers by id, so no id is reused
        return guard.number(result)

    kept: list[Guard] = []
    right = number(1.0)
    is_accepted = right is not None and number(1.0) == right
    finds_frozen_value = number(2.0) not in (right, None)
    return (
        is_accepted
        and finds_frozen_value
        and all(number(1.0, read) is None for read in (float, Tensor.tolist, torch.nonzero))
    )
