"""The oracle's disk cache never answers for another question or another model."""

import pytest
import torch

from tests.support import answers, models

pytestmark = pytest.mark.classes("transformers")


def test_questions_that_differ_have_different_keys():
    questions = [1, 1.0, True, "1", [1], (1,), {1: 1}, {"1": 1}, torch.tensor([1]), torch.tensor([1.0])]
    assert len({answers.key(question) for question in questions}) == len(questions)


def test_a_folder_that_is_rewritten_is_answered_anew(stock, tmp_path):
    folder, prompt = str(tmp_path), [5, 6, 7]

    def save_and_generate(layers):
        models.save_tiny(folder, "llama", {"num_hidden_layers": layers})
        return models.load(folder).generate(torch.tensor([prompt]), max_new_tokens=6)[:, 3:].tolist()

    expected = []
    for layers in (2, 1):
        expected.append(stock.run(save_and_generate, layers))
        assert stock.solo(folder, [prompt], max_new_tokens=6) == expected[-1]
    assert expected[0] != expected[1]
