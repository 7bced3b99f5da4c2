import pytest

from shardwright.speech.text.phrases import split_phrases


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("Kowloon Kubernetes", ["Kowloon", "Kubernetes"]),
        ("New York,", ["New York"]),
        ('\ufeff"1,000 Oaks"; O’Brien,GPT-4,5G\r\nO\'Brien.', ["1,000 Oaks", "O'Brien", "GPT-4", "5G"]),
        ("東京、大阪", ["東京", "大阪"]),
        (" , ", []),
    ],
)
def test_a_list_is_split_as_it_was_meant(text, phrases):
    assert split_phrases(text) == phrases
