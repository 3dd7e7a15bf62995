"""Our sampling code on the device, over a vocabulary of real size, against plain NumPy."""

import numpy as np

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.draw import draw, truncate

from .probe import SAMPLE_OUTSIDE, as_graph, expect, probe, to_host, upload

_VOCABULARY = 100_003
_WORKAROUND = f"{SAMPLE_OUTSIDE}; else do_sample=False"


@probe("Top-k, top-p and min-p keep the tokens that a sort on the host keeps.", _WORKAROUND)
def truncation(runtime: Runtime) -> None:
    # Tokens share a rank in fours, so that ties are tested too.
    ranks = np.random.default_rng(0).permutation(_VOCABULARY) // 4
    # Probabilities fall by a fixed ratio from rank to rank, so no cut is a close call.
    weights = np.exp(-0.25 * np.arange(_VOCABULARY))
    before = (weights.cumsum() - weights) / weights.sum()
    counts = np.array([[48 // 4], [(before < 0.9).sum()], [(weights >= 0.2).sum()]])
    scores = upload(runtime, np.tile(-0.5 * ranks, (3, 1)))
    temperature = upload(runtime, [[2]] * 3)
    top_k = upload(runtime, [[48], [0], [0]], np.int64)
    top_p = upload(runtime, [[1], [0.9], [1]])
    min_p = upload(runtime, [[0], [0], [0.2]])
    kept = as_graph(runtime, lambda: truncate(scores, temperature, top_k, top_p, min_p))()
    expect("whether a token is kept", np.isfinite(to_host(kept)), ranks < counts)


@probe("A draw picks the token that the host's uniform numbers point at, on each call.", _WORKAROUND)
def token_draw(runtime: Runtime) -> None:
    # Four equally likely tokens, each far enough from the others for the first number alone to decide.
    tokens = np.array([3, 40_001, 70_000, _VOCABULARY - 1])
    host = np.full((2, _VOCABULARY), -np.inf)
    host[:, tokens] = 1.5
    scores = upload(runtime, host)
    uniform = upload(runtime, np.zeros((2, 2)))
    step = as_graph(runtime, lambda: draw(scores, uniform))
    for numbers in np.array([[[0.0, 0.0], [0.3, 0.999]], [[0.6, 0.5], [0.999, 0.1]]]):
        uniform.copy_(upload(runtime, numbers))
        expect("the tokens drawn", step(), tokens[(numbers[:, 0] * len(tokens)).astype(int)])
