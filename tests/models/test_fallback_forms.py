"""Our forms for media code give torch's values, without the ops that cards fail on."""

import pytest
import torch

from optimum_gen_hpu.models.patches.forms import WithoutFallbacks
from tests.support.counting import Dispatched
from tests.support.images import CHANGES, processed

pytestmark = pytest.mark.classes("transformers")

DOUBTFUL = {"masked_scatter", "unfold", "gather", "index_put"}


def assigned(x, index, value):
    x[index] = value
    return x


def scattered_in_place(x, mask, source):
    x.masked_scatter_(mask, source)
    return x


# `x` is [2, 5, 3], `mask` [2, 5] with four places set, and `rows` [4, 3].
CASES = {
    "expanded": lambda x, mask, rows: x.masked_scatter(mask[..., None].expand_as(x), rows),
    "broadcast": lambda x, mask, rows: torch.masked_scatter(x, mask[..., None], rows.view(2, 2, 3)),
    "spare source": lambda x, mask, rows: x.masked_scatter(mask[..., None], x * 2),
    "nothing chosen": lambda x, mask, rows: x.masked_scatter(mask[..., None] & False, rows),
    "by element": lambda x, mask, rows: x.masked_scatter(mask[0, :3], x * 2),
    "in place": lambda x, mask, rows: scattered_in_place(x.transpose(0, 1), mask.T[..., None], rows),
    "assigned": lambda x, mask, rows: assigned(x, mask, rows),
    "assigned one row": lambda x, mask, rows: assigned(x[0], (mask[0], slice(None)), rows[1]),
    "windows": lambda x, mask, rows: x.unfold(1, 3, 2),
    "patches": lambda x, mask, rows: (x > 7).unfold(dimension=1, size=2, step=2).unfold(-2, 2, 1),
    "gather": lambda x, mask, rows: torch.gather(x.long(), 1, x.long()[:, :2, :2] % 5),
    "gather last": lambda x, mask, rows: x.long().mT.gather(dim=-1, index=x.long()[:1, :3] * 2 % 5),
}


@pytest.mark.parametrize("case", CASES)
def test_a_form_gives_torchs_values(case, device):
    def operands(where):
        mask = torch.tensor([[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]]).bool()
        return [t.to(where) for t in (torch.arange(30.0).view(2, 5, 3), mask, -torch.arange(12.0).view(4, 3))]

    with Dispatched() as own:
        expected = CASES[case](*operands("cpu"))
    with Dispatched() as ours, WithoutFallbacks():
        found = CASES[case](*operands(device))
    assert torch.equal(found.cpu(), expected)
    assert own.names & DOUBTFUL and not ours.names & DOUBTFUL


@pytest.mark.slow_except("llava", "idefics3", "qwen3_vl")
@pytest.mark.parametrize("family", CHANGES)
def test_several_images_are_merged_by_index(family, tiny):
    model, inputs = tiny(family, **CHANGES[family]), processed(family, [5, ("image", 1), 7, ("image", 2), 9])
    with Dispatched() as seen:
        model.generate(**inputs, max_new_tokens=1)
    assert model.generation_stats.delegated is None
    assert "index_copy" in seen.names and not seen.names & {"masked_scatter", "unfold"}
