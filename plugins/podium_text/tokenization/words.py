"""Word tokenization, stemming and stop words."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

import Stemmer

MAX_CHARACTERS = 5000
"""Only the start of a longer text is read, which bounds the cost of one row."""

# Chinese and Japanese have no spaces: each character is a word, and word bigrams cover compounds.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Python's \w leaves out the vowel signs of Indic scripts and Thai, which would split their words.
_LETTER = rf"(?:[^\W\d_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0e4e])"
_WORD = re.compile(rf"[{_UNSPACED}]|\d+(?:\.\d+)?|{_LETTER}+[+#]*")
_REPLACEMENTS = {
    re.compile(pattern): replacement
    for pattern, replacement in {
        r"\bcan['\u2019]?t\b|\bcannot\b": "can not",
        r"\bwon['\u2019]t\b": "will not",
        r"n['\u2019]t\b": " not",
        r"['\u2019](?:s|m|re|ve|ll|d)\b|,(?=\d{3}\b)|\.(?<=\b[a-z]\.)(?=[a-z]\b)": "",
    }.items()
}


def _parse_word_list(text: str) -> tuple[str, ...]:
    return tuple(text.split())


QUESTION_WORDS = _parse_word_list("what why how when where who which 什 哪 谁 怎 几 吗")
NEGATIONS = frozenset(_parse_word_list("no not never none nothing nobody neither nor without 不 没 无 未 别"))
STOP_WORDS = frozenset(QUESTION_WORDS).union(
    _parse_word_list(
        "a an the this that these those some any each such there here and or but if so as than then"
    ),
    _parse_word_list("i me my we us our you your he him his she her it its they them their whom whose"),
    _parse_word_list("am is are was were be been being do does did have has had having also just very"),
    _parse_word_list(
        "can could shall should will would may might must of to in on at by for from with into about"
    ),
    _parse_word_list("的 了 是 在 和 与 也 就 都 呢 吧 啊 么 这 那 我 你 他 她 它 们"),
)
_NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate(
        _parse_word_list("zero one two three four five six seven eight nine ten eleven twelve")
    )
}


class Word(NamedTuple):
    """One analyzed word.

    Attributes:
        stem: Its English stem, or the digits of a number word.
        code: The CRC-32 of `stem`, so that words unseen in training still match each other.
        is_content: Whether it is not in `STOP_WORDS`.
        is_number: Whether `stem` starts with a digit.
        is_negation: Whether it is in `NEGATIONS`.
    """

    stem: str
    code: int
    is_content: bool
    is_number: bool
    is_negation: bool


def split_words(text: str) -> list[str]:
    """Return the words in the first `MAX_CHARACTERS` of `text`, in lower case, with contractions expanded.

    >>> split_words("Why don't the 1,000 cats sleep? 猫不睡")
    ['why', 'do', 'not', 'the', '1000', 'cats', 'sleep', '猫', '不', '睡']
    """
    text = unicodedata.normalize("NFKC", text[:MAX_CHARACTERS]).casefold()
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return _WORD.findall(text)


@lru_cache(maxsize=1 << 16)
def analyze_word(word: str) -> Word:
    """Return the stem and the flags of `word`, a non-empty token from `split_words`."""
    # A stemmer is not thread-safe, and one without a cache is cheap to create.
    stem = _NUMBER_WORDS.get(word) or Stemmer.Stemmer("english", 0).stemWord(word)
    return Word(stem, crc32(stem.encode()), word not in STOP_WORDS, stem[0].isdigit(), word in NEGATIONS)
