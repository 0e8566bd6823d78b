"""Patterns are RE2's, over UTF-8."""

import numpy as np
import pytest

from asyncflow.ops.strings.regex import regex_match, regex_replace, text_tokens


def strings(*texts):
    return np.array([text.encode() if isinstance(text, str) else text for text in texts], object)


def replaced(text, pattern, rewrite, every=True):
    return regex_replace.kernel(strings(text), strings(pattern), strings(rewrite), every=every).item()


def tokens(text, pattern, keep="matches", shortest=1):
    found, _ = text_tokens.kernel(strings(text), patterns=(pattern.encode(),), keep=keep, shortest=shortest)
    return [token.decode() for token in found]


def test_a_pattern_that_backtracking_would_never_finish():
    text = "a" * 5000 + "!"
    assert regex_match.kernel(strings(text, text[:-1]), strings("(a+)+$")).tolist() == [False, True]
    assert replaced(text, "(a|aa)+$", "-") == text.encode()
    assert tokens(text, "(a*)*b|!") == ["!"]


def test_unicode_scripts():
    assert replaced("a漢字b", r"\p{Han}+", r"<\0>").decode() == "a<漢字>b"


@pytest.mark.parametrize(
    ("text", "pattern", "want"),
    [
        ("é€", "x*", "-é-€-".encode()),
        ("baac", "a*", b"-b-c-"),
        (b"a\xffb", ".", b"-\xff-"),
        (b"\xc3", "", b"-\xc3-"),
    ],
)
def test_an_empty_match_splits_no_character_and_follows_no_match(text, pattern, want):
    assert replaced(text, pattern, "-") == want


def test_a_group_that_took_no_part_is_empty():
    assert replaced("ab", "(a)|(b)", r"[\2\\]") == rb"[\][b\]"
    assert replaced("ab", "(a)|(b)", "-", every=False) == b"-b"


def test_tokens_are_the_longest_matches_and_are_measured_in_characters():
    assert tokens("abc ab", "a|ab|abc") == ["abc", "ab"]
    assert tokens("é éé", r"\pL+", shortest=2) == tokens("é éé", " ", "gaps", shortest=2) == ["éé"]


def test_a_bad_pattern_is_named(capfd):
    with pytest.raises(ValueError, match=r"\(\?=a\)"):
        regex_match.kernel(strings("a"), strings("(?=a)"))
    assert not capfd.readouterr().err
