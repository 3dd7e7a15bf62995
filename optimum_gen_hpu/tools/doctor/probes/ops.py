"""Edge cases of single ops that sampling and stopping rely on. Most run in a graph, as in the step."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime

from .probe import (
    NO_SETTING,
    NOT_RELIED_ON,
    SAMPLE_OUTSIDE,
    as_graph,
    expect,
    probe,
    require,
    to_host,
    upload,
)

_VOCABULARY = 150_000
_INF = math.inf
_NAN = math.nan


@probe("index_copy_ with a repeated index writes the other rows correctly.", NO_SETTING)
def duplicate_indices(runtime: Runtime) -> None:
    table = upload(runtime, np.zeros((4, 2)))
    # Padding all points at the spare last row, whose contents do not matter.
    index = upload(runtime, [3, 0, 3, 2, 3], np.int64)
    rows = upload(runtime, np.arange(10).reshape(5, 2))
    as_graph(runtime, lambda: table.index_copy_(0, index, rows) + 0)()
    expect("the rows written once or not at all", to_host(table)[:3], [[2, 3], [0, 0], [6, 7]])


@probe("scatter_add sums every value of a repeated index.", f"{SAMPLE_OUTSIDE}; else plain greedy decoding")
def scatter_add_sums(runtime: Runtime) -> None:
    bins = np.random.default_rng(0).integers(0, 8, (2, 4096))
    index = upload(runtime, bins, np.int64)
    weights = upload(runtime, np.ones(bins.shape))
    sums = as_graph(runtime, lambda: weights.new_zeros(2, 8).scatter_add(1, index, weights))()
    expect("the sums", sums, [np.bincount(row) for row in bins])


@probe(
    "index_reduce_ gives each group's maximum, and a NaN in one group reaches no other.",
    "none: the self-check finds wrong maxima, but a NaN may fail the other requests of its batch",
)
def grouped_maxima(runtime: Runtime) -> None:
    groups = np.array([2, 0, 2, 2, 0, 3] * 20)
    # All negative, so that a maximum which starts from zero shows. Group 1 is empty.
    values = np.random.default_rng(0).integers(-999, 0, (len(groups), 2)).astype(float)
    values[5] = _NAN
    source = upload(runtime, values)
    owners = upload(runtime, groups, np.int64)
    step = as_graph(runtime, lambda: source.new_full((4, 2), -_INF).index_reduce_(0, owners, source, "amax"))
    expected = [values[groups == group].max(0, initial=-_INF) for group in range(3)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")
        expect("the maxima", to_host(step())[:3], expected)


@probe("topk finds the largest 2,048 of a long row, each once, despite ties.", "none, for sparse attention")
def long_topk(runtime: Runtime) -> None:
    values = np.random.default_rng(0).integers(-9999, 9999, (2, 2**15)).astype(float)
    scores = upload(runtime, values)
    best, places = map(to_host, as_graph(runtime, lambda: tuple(scores.topk(2048)))())
    expect("the largest", best, -np.sort(-values)[:, :2048])
    expect("the values at their places", np.take_along_axis(values, places.astype(int), 1), best)
    expect("the different places", np.array([len(set(row)) for row in places]), [2048, 2048])


@probe("-inf survives masking and arithmetic, weighs nothing, and is never the maximum.", SAMPLE_OUTSIDE)
def minus_infinity(runtime: Runtime) -> None:
    scores = upload(runtime, [[9, -2, -1]])
    banned = upload(runtime, [[1, 0, 0]], np.bool_)

    def body() -> tuple[Tensor, ...]:
        masked = scores.masked_fill(banned, -_INF) / 0.5
        gaps = masked.amax(1, keepdim=True) - masked
        return masked, (-gaps).exp(), masked.argmax(1), masked.isfinite(), gaps.nan_to_num(0.0).clamp(-1, 8)

    masked, weights, best, finite, clamped = as_graph(runtime, body)()
    expect("the masked scores", masked, [[-_INF, -4, -2]])
    expect("the weight of a banned token", to_host(weights)[0, :1], [0])
    expect("argmax", best, [2])
    expect("isfinite", finite, [[False, True, True]])
    expect("the clamped gaps", clamped, [[8, 2, 0]])


@probe("NaN is detected, stays in its row, and is dropped by where and nan_to_num.", SAMPLE_OUTSIDE)
def nan_handling(runtime: Runtime) -> None:
    scores = upload(runtime, [[1, _NAN, 3], [4, 6, 5], [-_INF] * 3])

    def body() -> tuple[Tensor, ...]:
        gaps = scores.amax(1, keepdim=True) - scores
        found = scores.isnan()
        return found.any(1), scores.argmax(1), torch.where(found, 0.0, scores), gaps.nan_to_num(0.0)

    found, best, selected, gaps = map(to_host, as_graph(runtime, body)())
    expect("isnan", found, [True, False, False])
    require(best[1] == 1 and best.min() >= 0 and best.max() < 3, f"argmax gave {best.tolist()}")
    expect("where", selected[0], [1, 0, 3])
    expect("nan_to_num", gaps[1:], [[2, 0, 1], [0, 0, 0]])


@probe(
    "argmax reaches the end of a large vocabulary, and takes the first of equal scores.",
    "none: on a tie, greedy decoding picks another of the best tokens than transformers does on a CPU",
)
def argmax_order(runtime: Runtime) -> None:
    host = np.zeros((2, _VOCABULARY))
    host[0, -1] = 1
    host[1, [70_001, 70_002, 140_000]] = 1
    scores = upload(runtime, host)
    expect("argmax", as_graph(runtime, lambda: scores.argmax(1))(), [_VOCABULARY - 1, 70_001])


@probe("Integers below 2**31 stay exact in arithmetic, shifts and lookups.", NO_SETTING)
def integer_arithmetic(runtime: Runtime) -> None:
    # None of the large ones fits in a float32.
    host = np.array([[0, 5, 2**24 + 1, 2**30 - 1]])
    values = upload(runtime, host, np.int64)
    order = upload(runtime, [[3, 2, 1, 0]], np.int64)

    gathered = torch.int64 if runtime.mode == "lazy" else torch.int32  # as the step does it

    def body() -> tuple[Tensor, ...]:
        moved = values.to(gathered).gather(1, order), values.scatter(1, order, values)
        return values * 2 + 1, values >> 1, values & 1, values == 2**24, *moved

    expected = {
        "x * 2 + 1": host * 2 + 1,
        "x >> 1": host >> 1,
        "x & 1": host & 1,
        "x == 2**24": host == 2**24,
    }
    expected |= {"gather": host[:, ::-1], "scatter": host[:, ::-1]}
    for (name, wanted), result in zip(expected.items(), as_graph(runtime, body)(), strict=True):
        expect(name, result, wanted)


@probe("Floor division and remainder of int64 are exact, and round towards minus infinity.", NO_SETTING)
def integer_division(runtime: Runtime) -> None:
    # A division done in float32 gets the large ones wrong.
    host = np.array([0, 127, 128, 129, -1, 2**24 + 1, 2**30 - 1])
    values = upload(runtime, host, np.int64)
    divisors = (128, 48, 1)

    def body() -> list[tuple[Tensor, Tensor]]:
        return [(values // divisor, values % divisor) for divisor in divisors]

    for divisor, (quotient, remainder) in zip(divisors, as_graph(runtime, body)(), strict=True):
        expect(f"x // {divisor}", quotient, host // divisor)
        expect(f"x % {divisor}", remainder, host % divisor)


@probe("int32 wraps around on overflow, and a right shift keeps the sign.", NOT_RELIED_ON)
def integer_overflow(runtime: Runtime) -> None:
    values = upload(runtime, [2**31 - 1, -8], np.int32)
    expect("x + 1", values + 1, [-(2**31), -7])
    expect("x << 1", values << 1, [-2, -16])
    expect("x >> 1", values >> 1, [2**30 - 1, -4])


@probe(
    "multinomial in bfloat16 can draw token ids beyond 16 bits.",
    "avoid sampling in the modes that run in the model's own loop, such as beam search. "
    "The static loop does not use multinomial",
)
def multinomial_bfloat16(runtime: Runtime) -> None:
    tokens = [5, 40_001, _VOCABULARY - 1]
    weights = np.zeros((len(tokens), _VOCABULARY))
    weights[range(len(tokens)), tokens] = 1
    expect("the only possible draws", upload(runtime, weights).bfloat16().multinomial(1)[:, 0], tokens)
