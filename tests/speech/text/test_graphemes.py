import itertools

import pytest
import regex
from hypothesis import given, strategies as st

from shardwright.speech.text import graphemes


def parts(text, cuts):
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])]


@pytest.mark.parametrize(
    "marked",
    [
        "เด็|ก|น้ำ|แข็|ง|ไป",  # Thai: vowels before, above and after their consonants.
        "วัน|อา|ทิตย์|ดีๆ",  # A vowel that needs its final, a silent letter and the sign for repetition.
        "ເຈົ້າ|ສະ|ບາ|ຍ",  # Lao
        "ខ្ញុំ|ស្រ|ឡាញ់|ភា|សា",  # Khmer
        "မင်္ဂ|လာ|ပါ|က|မ္ဘာ|ကျေး",  # Myanmar
        "क्ष|त्रि|य",
        "ශ්\u200dරී|ලං",
        "e\u0301|👩\u200d👩\u200d👧|🇹🇭|か\u3099|\u1112\u1161\u11ab",
    ],
)
def test_what_is_written_as_one_is_not_cut(marked):
    text = marked.replace("|", "")
    assert parts(text, graphemes.boundaries(text)) == marked.split("|")


@pytest.mark.parametrize(
    "marked", ["a| well-known| 3.5%", "彼|は|「は|い。」|と|iPhone|をっ", "안녕| 하세요", "བོད་|སྐད་|ཡིག"]
)
def test_lines_end_at_spaces_and_inside_unspaced_scripts_but_not_beside_punctuation(marked):
    text = marked.replace("|", "")
    assert parts(text, graphemes.line_breaks(text)) == marked.split("|")


def test_tokens_that_start_inside_a_cluster_join_the_word_before():
    words = [(" ", 1), ("เ", 1), ("ด", 1), ("็", 2), ("ก", 1), ("น", 1), ("้ำ", 1), (" ok", 1), (".", 1)]
    assert graphemes.join_clusters(words) == [(" ", 1), ("เด็", 4), ("ก", 1), ("น้ำ", 2), (" ok", 1), (".", 1)]


@given(st.text(st.characters(min_codepoint=0xE00, max_codepoint=0x109F) | st.characters(), max_size=30))
def test_no_cut_is_inside_one_of_unicodes_clusters(text):
    starts = {cluster.start() for cluster in regex.finditer(r"\X", text)}
    assert graphemes.line_breaks(text) <= graphemes.boundaries(text) <= starts
