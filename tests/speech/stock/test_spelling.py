import pytest

from shardwright.speech.stock.spelling import keep_only, spell


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([b"A", b"A", b" ", b"B", b" "], ["A", "A", " ", "B", ""]),
        ([b" one", b"", b" two", b"\n", b"x"], ["one", " ", "two", " ", "x"]),
        ([b"a", b" \xe6", b"\x99", b"\xb4", b"\xe6\x99", b"\xb4"], ["a", "", "", " 晴", "", "晴"]),
    ],
)
def test_each_token_adds_its_own_text_though_the_tokenizer_strips_spaces(tokens, expected):
    assert spell(tokens, lambda part: b"".join(part).decode(errors="replace").strip()) == expected


def test_framing_is_taken_off():
    pieces = ["language", " English", "<asr_text>Hi", " you", '"']
    assert keep_only(pieces, "Hi you") == ["", "", "Hi", " you", ""]
    assert keep_only(pieces, "") == [""] * 5
    assert keep_only(["[0]a", "[1] b"], "a b") == ["a b", ""]
