"""The pure tensor functions, against sorting and brute force."""

import math

import pytest
import torch
from transformers import generation as hf

from optimum_gen_hpu.sampling.draw import draw, truncate, uniforms
from optimum_gen_hpu.sampling.history import block_ngrams

pytestmark = pytest.mark.classes("transformers")


def ours(scores, device, *values):
    columns = (torch.full((len(scores), 1), value).to(device) for value in values)
    return truncate(scores.to(device), *columns).cpu()


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("spread", "offset"), [(0.05, 0), (3, 0), (3, -100), (20, 40)])
@pytest.mark.parametrize("top_k", [1, 2, 64, 65, 5000, 49_999])
def test_top_k_keeps_transformers_set(top_k, spread, offset, device):
    scores = randn(4, 50_000) * spread + offset
    scores[1, ::3] = -math.inf
    scores[2] = scores[2].bfloat16().float()  # many ties
    assert torch.equal(ours(scores, device, 1.0, top_k, 1.0, 0.0), hf.TopKLogitsWarper(top_k)(None, scores))


@pytest.mark.parametrize(("spread", "offset"), [(0.05, 0), (3, -100), (8, 0)])
@pytest.mark.parametrize("temperature", [0.01, 0.7, 3.0])
@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
def test_top_p_keeps_the_nucleus_and_its_ties(top_p, temperature, spread, offset, device):
    scores = randn(3, 50_000) * spread + offset
    scores[2] = scores[2].bfloat16().float()
    kept = ours(scores, device, temperature, 0, top_p, 0.0).isfinite()
    for row, row_kept in zip(scores / temperature, kept, strict=True):
        probabilities, worst = row.double().softmax(0), row[row_kept].min()
        assert torch.equal(row_kept, row >= worst)
        assert probabilities[row > worst].sum() < top_p + 1e-5 < probabilities[row_kept].sum() + 2e-5


@pytest.mark.parametrize("score", [-97.3, -1.0, -0.3, 0.7, 16.0, 3e7])
def test_top_k_tells_neighbouring_floats_apart(score, device):
    ladder = (torch.tensor(score).view(torch.int32) + torch.arange(-2, 3, dtype=torch.int32)).view(
        torch.float32
    )
    for top_k in range(1, 5):
        kept = ours(ladder[None], device, 1.0, top_k, 1.0, 0.0)
        assert torch.equal(kept, hf.TopKLogitsWarper(top_k)(None, ladder[None]))


@pytest.mark.parametrize("best", [-1e-12, 0.0, 1e-12, 3e38, -3e38, math.inf])
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(1, 1.0, 0.0), (0, 0.0, 0.0), (0, 1.0, 1.0)])
def test_extreme_scores_keep_the_best_token(best, top_k, top_p, min_p, device):
    scores = torch.tensor([[-math.inf, best, torch.finfo().min, best - 5 if abs(best) < 1 else -math.inf]])
    assert ours(scores, device, 1.0, top_k, top_p, min_p).tolist() == [
        [-math.inf, scores[0, 1].item(), -math.inf, -math.inf]
    ]


def test_all_filters_together_equal_transformers(device):
    scores = randn(64, 1000) * 3
    warpers = [hf.TemperatureLogitsWarper(0.8), hf.TopKLogitsWarper(40), hf.TopPLogitsWarper(0.93)]
    expected = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(0.02)])(None, scores)
    assert torch.equal(ours(scores, device, 0.8, 40, 0.93, 0.02), expected)


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-24])
def test_a_banned_token_is_never_drawn(uniform, device):
    scores = torch.full((1, 1000), -math.inf)
    scores[0, [300, 301, 700]] = torch.tensor([0.0, -3.0, -30.0])
    assert draw(scores.to(device), torch.full((1, 2), uniform).to(device)).item() in (300, 301, 700)


def test_a_long_tail_of_rare_tokens_keeps_its_mass(device):
    """Each is below the resolution of a float32 running sum that has passed the likely token."""
    scores = torch.full((1, 200_000), math.log(2e-8))
    scores[0, 0] = 0
    just_past_the_likely_one = torch.tensor([[0.998, 0.5]])
    assert 90_000 < draw(scores.to(device), just_past_the_likely_one.to(device)).item() < 110_000


def test_more_uniforms_extend_the_same_sequence():
    assert (uniforms((3, 0), 50)[:7] == uniforms((3, 0), 7)).all()


def test_ngram_blocking_with_a_size_and_a_length_per_row(device):
    history = torch.randint(3, (40, 30), generator=torch.Generator().manual_seed(0))
    lengths, sizes = torch.arange(40)[:, None] % 29 + 1, torch.arange(40)[:, None] % 6
    arguments = (tensor.to(device) for tensor in (torch.zeros(40, 4), history, lengths, sizes))
    for i, row in enumerate(block_ngrams(*arguments, 8).cpu()):
        expected, size = torch.zeros(1, 4), int(sizes[i])
        if size:
            expected = hf.NoRepeatNGramLogitsProcessor(size)(history[i : i + 1, : lengths[i]], expected)
        assert torch.equal(row, expected[0])
