import pytest

from optimum_gen_hpu.text.prompts import ids_after_space, spellings
from tests.text.support import KINDS, ids_of, of_kind

pytestmark = pytest.mark.classes("transformers")


@pytest.mark.parametrize("word", ["Paris", " Paris", "Blue sky", "naïve"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_word_is_spelt_with_and_without_a_space(kind, word):
    words = of_kind(kind)
    before = ids_of(words, "a")
    found = spellings(words, word)
    texts = sorted(words.decode(before + ids) for ids in found)
    assert texts == [words.decode(ids_of(words, f"a{space}{word.strip()}")) for space in (" ", "")]
    assert ids_after_space(words, word.strip()) in found
