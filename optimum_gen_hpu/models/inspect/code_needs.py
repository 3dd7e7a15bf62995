"""Finds out whether a user's code allows padding, chunks, drafts, shared prefixes, batches and capture.

The model's own forward pass runs at two sizes, and what the code does is compared. No value is looked at, so
the answer also holds for a steering vector that is still zero.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import is_users_module
from optimum_gen_hpu.models.patches.layers import separate_layers
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import Rewrites, bypass_graph_wrappers, call_arguments

from .reference import check_tokens
from .users_code import UsersCode

_SIZES = (3, 5), (2, 7)  # rows and tokens. They differ from each other, and so do their products.
# Ops that treat each token alike, though torch does not call them pointwise, and that name no dimension.
_TOKEN_WISE = {
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "expand", "unsqueeze"),
    *("permute", "transpose", "t"),
    *("alias", "detach", "clone", "contiguous", "_to_copy", "to", "copy", "fill", "zero", "masked_fill"),
    *("where", "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("mm", "addmm", "bmm", "mv", "matmul", "linear", "embedding", "layer_norm", "native_layer_norm"),
    *("rms_norm", "_fused_rms_norm", "gelu", "silu", "softplus", "leaky_relu", "hardtanh", "elu", "mish"),
}
_FILLS = {"zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"}
_TAKES_SIZES = {"view", "reshape", "expand", "unflatten", "broadcast_to", "repeat", *_FILLS}
_HELPERS = ("torch.", "einops.", "contextlib", "functools", "habana_frameworks.", "optimum_gen_hpu.emulator.")

Shapes = Sequence[tuple[int, ...]]


class NeedsOwnPasses(Refusal):
    """The code must see the very passes that transformers would run."""


@dataclass(frozen=True)
class CodeNeeds:
    """What a user's code needs. Each reason continues a sentence that begins with "because"."""

    # A prompt must be fed whole, alone and unpadded, and a new token by itself. Steps may share a graph.
    exact_prompts: str | None = None
    # Besides, each pass must have transformers' own rows, and run its Python.
    exact_passes: str | None = None
    paths: frozenset[str] = frozenset()  # the modules on which a pass of text runs the code
    is_in_graphs: bool = False  # graphs capture the code, and so freeze the values that it reads

    @classmethod
    def every_pass(cls, reason: str) -> "CodeNeeds":
        return cls(reason, reason)


class _Event(NamedTuple):
    """Something that the code did."""

    where: str
    what: str
    constants: Sequence[object] = ()
    inputs: Shapes = ()
    outputs: Shapes = ()
    dims: Sequence[int] | None = ()  # the first input's dimensions that it picks or mixes; None for any
    outcome: object = None  # the result, if the event is a decision by a size


def find_needs(code: UsersCode, model: PreTrainedModel, rewrites: Rewrites) -> CodeNeeds:
    """Call it inside `code.leaving_no_trace()`. Raises NeedsOwnPasses."""
    if not code:
        return CodeNeeds()
    traces = []
    with watching_modules(model, code.paths) as idle:
        for events in _traces(code, model, rewrites):
            if changed := code.change():
                raise NeedsOwnPasses(f"your code changes `{changed}`")
            traces.append(events)
    if idle == code.paths:  # all of the code is in a tower, which always runs as transformers would run it
        return CodeNeeds()
    if idle:
        raise NeedsOwnPasses(f"your code is also on `{min(idle)}`, which a pass of text does not run")
    prompt, step, other_prompt, other_step = traces
    if where := _first_dependence(step, other_step):
        raise NeedsOwnPasses(f"your code depends on a pass's rows or context, in {where}")
    if where := _first_untried_branch(list(itertools.chain(*traces))):
        raise NeedsOwnPasses(f"your code asks for a size that our checks do not have, in {where}")
    where = _first_dependence(prompt, other_prompt) or _first_dependence(prompt, step)
    reason = where and f"your code depends on a pass's tokens, in {where}"
    return CodeNeeds(reason, paths=frozenset(code.paths), is_in_graphs=True)


@contextlib.contextmanager
def watching_modules(model: PreTrainedModel, paths: Collection[str]) -> Iterator[set[str]]:
    """Gives those of the paths whose modules have not been called yet."""
    modules = {path: module for path, module in model.named_modules() if path in paths}
    idle = set(modules)
    with Overrides() as overrides:
        for path, module in modules.items():
            overrides.before(module, functools.partial(idle.discard, path))
        yield idle


def _traces(code: UsersCode, model: PreTrainedModel, rewrites: Rewrites) -> Iterator[list[_Event]]:
    """The events of a prompt and of a step after it, at each size."""
    lists = [list(module) for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for rows, length in _SIZES:
        tokens = torch.tensor(check_tokens(model, rows * (length + 1)), device=model.device).view(rows, -1)
        cache: dict[str, object] = {}
        for start, end in itertools.pairwise([0, length, length + 1]):
            positions = torch.arange(start, end, device=model.device).repeat(rows, 1)
            arguments = call_arguments(model, None, positions) | {"use_cache": True, **cache}
            trace = _Trace(code)
            with Overrides() as overrides:
                bypass_graph_wrappers(model, overrides)
                separate_layers(max(lists, key=len, default=[model]), overrides)
                rewrites.apply(overrides)
                with _Calls(trace), _Ops(trace):
                    output = model(input_ids=tokens[:, start:end], return_dict=True, **arguments)
            cache = {name: output[name] for name in ("cache", "past_key_values") if name in output}
            yield trace.events


def _first_untried_branch(events: Sequence[_Event]) -> str | None:
    """A decision that has met several sizes and always gone one way. The other way may do anything."""
    decisions: defaultdict[tuple[object, ...], list[_Event]] = defaultdict(list)
    for event in events:
        if event.outcome is not None:
            decisions[(event.where, event.what, *event.constants[1:])].append(event)
    for alike in decisions.values():
        outcomes = {event.outcome for event in alike}
        if len({event.constants[0] for event in alike}) > 1 and outcomes != {False, True}:
            return alike[0].where
    return None


def _first_dependence(first: Sequence[_Event], second: Sequence[_Event]) -> str | None:
    """Where the code treats two passes differently, or one token of a pass differently from another."""
    for one, other in itertools.zip_longest(first, second):
        if one is None or other is None:
            return (one or other).where
        if one[:3] != other[:3] or not _treats_tokens_alike(one, other):
            return one.where
    return None


def _treats_tokens_alike(one: _Event, other: _Event) -> bool:
    """A dimension holds rows or tokens if its size differs between the two passes."""
    if one.inputs == other.inputs and one.outputs == other.outputs:
        return True
    if one.dims is None or [*map(len, one.inputs)] != [*map(len, other.inputs)]:
        return False
    if any(one.inputs[0][dim] != other.inputs[0][dim] for dim in one.dims):
        return False
    # A result that grows less than its input has summed over tokens, as a product can.
    grown = set(map(_growth, one.inputs, other.inputs)) - {1}
    results = set(map(_growth, one.outputs, other.outputs))
    return not grown or not results or results == grown or one.what in _FILLS


def _growth(one: tuple[int, ...], other: tuple[int, ...]) -> Fraction:
    return Fraction(max(math.prod(one), 1), max(math.prod(other), 1))


class _Trace:
    """What the user's code does in one pass."""

    def __init__(self, code: UsersCode) -> None:
        self.code = code
        self.events: list[_Event] = []
        self.caller: str | None = None  # the line of the user's whose torch call is running

    def note_size(self, what: str, outcome: object, size: int, *others: object) -> None:
        if where := _users_line():
            constants = [int.__add__(size, 0), *map(repr, others)]
            self.events.append(_Event(where, what, constants, outcome=outcome))


class _Size(int):
    """A size that the code has read. What it decides by one shows, whatever the threshold."""

    trace: _Trace

    @staticmethod
    def of(value: int, trace: _Trace) -> "_Size":
        size = _Size(value)
        size.trace = trace
        return size


def _follow(name: str) -> None:
    """Makes this operator give another `_Size`, or else note what it has decided."""
    plain = getattr(int, name)

    def compute(size: _Size, *others: object) -> object:
        result = plain(size, *others)
        if type(result) is int and name != "__hash__":
            return _Size.of(result, size.trace)
        # Two shapes that are always equal, as in an assertion, decide nothing.
        is_with_a_size = name in ("__eq__", "__ne__") and isinstance(others[0], _Size)
        if not (is_with_a_size and int.__eq__(size, others[0])):
            size.trace.note_size(name, result, size, *others)
        return result

    setattr(_Size, name, compute)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "and"):
    _follow(f"__{_name}__")
    _follow(f"__r{_name}__")
for _name in ("neg", "eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "float", "int"):
    _follow(f"__{_name}__")


class _Calls(TorchFunctionMode):
    """Sees sizes being read, indexing as it is written, and the ops that lazy mode hides from `_Ops`."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        trace = self._trace
        where = trace.caller = _users_line()
        try:
            result = func(*args, **(kwargs or {}))
        finally:
            trace.caller = None
        if where is None:
            return result
        name = getattr(func, "__name__", "")
        if name in ("__get__", "detach") and isinstance(result, Tensor) and isinstance(args[0], Tensor):
            trace.code.note_alias(result, args[0])
        if name == "__len__":  # Python makes a plain int of it
            trace.note_size(name, None, result)  # type: ignore[arg-type]
        elif isinstance(result, torch.Size):
            return torch.Size([_Size.of(size, trace) for size in result])
        elif name in ("size", "numel", "nelement") and isinstance(result, int):
            return _Size.of(result, trace)
        elif name != "__get__":
            leaves = tree_leaves((args, kwargs))
            constants = [] if name in _TAKES_SIZES else [repr(v) for v in leaves if not isinstance(v, Tensor)]
            dims = _indexed_dims(args[1]) if name in ("__getitem__", "__setitem__") else ()
            trace.events.append(_Event(where, name, constants, _shapes(leaves), _shapes(result), dims))
        return result


class _Ops(TorchDispatchMode):
    """Sees along which dimensions an op works, and what it writes to."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        trace = self._trace
        if trace.caller is None:
            return op(*args, **(kwargs or {}))
        names = [parameter.name for parameter in op._schema.arguments]
        operands = {p.name: p.default_value for p in op._schema.arguments}
        operands |= dict(zip(names, args, strict=False)) | dict(kwargs or {})
        target = operands.get("out", args[0] if args else None)
        if op._schema.is_mutable and isinstance(target, Tensor) and trace.code.outlasts(target):
            raise NeedsOwnPasses(f"your code writes to a tensor that outlasts the pass, in {trace.caller}")
        name = op.overloadpacket.__name__.rstrip("_")
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            raise NeedsOwnPasses(f"your code draws random numbers, in {trace.caller}")
        is_alike = torch.Tag.pointwise in op.tags or name in _TOKEN_WISE or _is_whole_slice(name, operands)
        if not is_alike and (inputs := _shapes(args)):
            dims = tree_leaves([operands.get(key) for key in ("dim", "dims")])
            listed = [dim for dim in dims if isinstance(dim, int)]
            if name not in ("index", "index_put"):  # `_Calls` has seen their index
                trace.events.append(_Event(trace.caller, name, (), inputs[:1], (), listed or None))
        return op(*args, **(kwargs or {}))


def _is_whole_slice(name: str, operands: Mapping[str, object]) -> bool:
    """Whether the op slices all of a dimension, as `[:, :, 3]` does with the first two."""
    return name == "slice" and operands["start"] in (0, None) and operands["end"] in (sys.maxsize, None)


def _indexed_dims(index: object) -> list[int]:
    """The dimensions of which the index takes only a part."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    cut = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    places = [*enumerate(parts[:cut]), *zip(itertools.count(-1, -1), reversed(parts[cut + 1 :]))]
    return [dim for dim, part in places if not (isinstance(part, slice) and part == slice(None))]


def _shapes(tree: object) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _users_line() -> str | None:
    """The user's line that is running, unless a model's own code is. Helpers like torch's are neither."""
    frame = sys._getframe(1)
    while frame is not None:
        home = frame.f_globals.get("__name__", "")
        if home != __name__ and not home.startswith(_HELPERS):
            if not is_users_module(home):
                return None
            return f"{home}.{frame.f_code.co_name}, line {frame.f_lineno}"
        frame = frame.f_back  # type: ignore[assignment]
    return None
