"""Turns a recipe's ops into kernels. Intel's graph compiler is closed, so there are three guesses at how."""

import enum
import itertools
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
    vector_adds: int  # these three are as in `nodes`
    piece_bytes: int
    expert_matrices: tuple[int, int]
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
    vector_adds: int
    piece_bytes: int
    expert_matrices: tuple[int, int]


@dataclass(eq=False)
class Recipe:
    signature: int
    ops: int
    launches: int  # that the host makes: one for each collective, and one for each run of other ops
    kernels: dict[Fusion, Counter[Kernel]]

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Recipe":
        signature = hash(tuple(node.signature for node in nodes))
        runs = itertools.groupby(nodes, lambda node: node.role is Role.COLLECTIVE)
        launches = sum(len(list(run)) if is_collective else 1 for is_collective, run in runs)
        kernels = {fusion: Counter(_kernels(nodes, fusion)) for fusion in Fusion}
        return cls(signature, len(nodes), launches, kernels)


def _kernels(nodes: Sequence[Node], fusion: Fusion) -> Iterator[Kernel]:
    rule = _RULES[fusion]
    readers: defaultdict[Memory | None, list[tuple[Role, int]]] = defaultdict(list)
    for node in nodes:
        for read in node.reads:
            readers[read.memory].append((node.role, read.bytes))

    fused: dict[Memory, list[Read]] = {}  # for each result that is never written: what it is computed from
    inside: dict[Memory, dict[int, int]] = {}  # and the ops that do so, as the `vector_adds` of each by place
    for place, node in enumerate(nodes):
        reads = [source for read in node.reads for source in fused.get(read.memory, [read])]
        if fusion is not Fusion.NONE:
            reads = list(dict.fromkeys(reads))
        adds = {place: node.vector_adds}
        for read in node.reads:
            adds |= inside.get(read.memory, {})
        read_bytes = sum(read.bytes for read in reads)
        result = node.result
        is_temporary = result is not None and not result.is_alive and node.role in rule.producers
        if result is not None and is_temporary and _fuses(rule, readers[result], read_bytes, node.written):
            fused[result], inside[result] = reads, adds
            continue
        yield Kernel(
            node.role,
            bytes=read_bytes + node.written,
            weight_bytes=sum(read.bytes for read in reads if read.memory.is_weight),
            flops=node.flops,
            is_fp8=node.is_fp8,
            collective_bytes=node.collective_bytes,
            vector_adds=sum(adds.values()),
            piece_bytes=node.piece_bytes,
            expert_matrices=node.expert_matrices,
        )


def _fuses(rule: _Rule, readers: Sequence[tuple[Role, int]], read_bytes: int, written: int) -> bool:
    """Each reader then reads the op's operands itself, which must not move more than writing the result."""
    if any(role not in rule.readers for role, _ in readers):
        return False
    return len(readers) * read_bytes <= read_bytes + written + sum(size for _, size in readers)
