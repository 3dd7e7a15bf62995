"""Turns a recipe's ops into kernels. Intel's graph compiler is closed, so there are three guesses at how."""

import enum
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Role(enum.Enum):
    ELEMENTWISE = enum.auto()
    REDUCTION = enum.auto()
    COPY = enum.auto()  # gathers too
    PRODUCT = enum.auto()
    COLLECTIVE = enum.auto()
    OTHER = enum.auto()  # scatters, sorts, and Intel's norm and rotary kernels


class Fusion(enum.Enum):
    """Which results never reach memory, because the ops that read them compute them."""

    MOST = enum.auto()  # those of elementwise ops, gathers and copies, whatever reads them
    ELEMENTWISE = enum.auto()  # those of elementwise ops that only such ops and reductions read
    NONE = enum.auto()


class _Rule(NamedTuple):
    producers: set[Role]
    readers: set[Role]


_RULES = {
    Fusion.MOST: _Rule({Role.ELEMENTWISE, Role.COPY}, set(Role) - {Role.COLLECTIVE}),
    Fusion.ELEMENTWISE: _Rule({Role.ELEMENTWISE}, {Role.ELEMENTWISE, Role.REDUCTION}),
    Fusion.NONE: _Rule(set(), set()),
}


@dataclass(eq=False)
class Memory:
    """One storage on the card."""

    bytes: int
    is_alive: bool = True  # Python still holds it, so a recipe that ends now must write it out
    is_weight: bool = False


class Read(NamedTuple):
    memory: Memory
    window: Hashable  # reads with one window are of the same elements
    bytes: int


class Node(NamedTuple):
    """One op of a recipe."""

    signature: int  # equal for ops that compile alike
    role: Role
    flops: int
    is_fp8: bool
    collective_bytes: int
    reads: Sequence[Read]
    written: int
    result: Memory | None  # if it makes just one new tensor


class Kernel(NamedTuple):
    """What the card runs as one unit."""

    role: Role  # of its last op
    bytes: int
    weight_bytes: int  # those of `bytes` that are the model's weights
    flops: int
    is_fp8: bool
    collective_bytes: int


@dataclass(eq=False)
class Recipe:
    signature: int
    ops: int
    kernels: dict[Fusion, Counter[Kernel]]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Recipe":
        signature = hash(tuple(node.signature for node in nodes))
        return cls(signature, len(nodes), {fusion: Counter(_kernels(nodes, fusion)) for fusion in Fusion})


def _kernels(nodes: Sequence[Node], fusion: Fusion) -> Iterator[Kernel]:
    rule = _RULES[fusion]
    readers: defaultdict[Memory | None, list[tuple[Role, int]]] = defaultdict(list)
    for node in nodes:
        for read in node.reads:
            readers[read.memory].append((node.role, read.bytes))

    fused: dict[Memory, list[Read]] = {}  # for each result that is never written: what it is computed from
    for node in nodes:
        reads = [source for read in node.reads for source in fused.get(read.memory, [read])]
        if fusion is not Fusion.NONE:
            reads = list(dict.fromkeys(reads))
        read_bytes = sum(read.bytes for read in reads)
        result = node.result
        is_temporary = result is not None and not result.is_alive and node.role in rule.producers
        if result is not None and is_temporary and _fuses(rule, readers[result], read_bytes, node.written):
            fused[result] = reads
            continue
        weight_bytes = sum(read.bytes for read in reads if read.memory.is_weight)
        moved = read_bytes + node.written
        yield Kernel(node.role, moved, weight_bytes, node.flops, node.is_fp8, node.collective_bytes)


def _fuses(rule: _Rule, readers: Sequence[tuple[Role, int]], read_bytes: int, written: int) -> bool:
    """Each reader then reads the op's operands itself, which must not move more than writing the result."""
    if any(role not in rule.readers for role, _ in readers):
        return False
    return len(readers) * read_bytes <= read_bytes + written + sum(size for _, size in readers)
