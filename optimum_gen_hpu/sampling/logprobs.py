"""Log-probabilities of the chosen and the most likely tokens."""

import torch
from torch import Tensor

from optimum_gen_hpu.params import MAX_LOGPROBS
from optimum_gen_hpu.runtime.kernels import without_autocast


def top_logprobs(logits: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities [B, 1 + top], the chosen token's first, and the top tokens' ids [B, top]."""
    with without_autocast():
        logprobs = logits.log_softmax(1)
    values, ids = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]), dim=1)
    return torch.cat([logprobs.gather(1, chosen[:, None]), values], 1), ids.int()
