"""Whether the answer that a completion gives is the right one."""

import re
from fractions import Fraction
from typing import Any

from etude.rewards.extraction import (
    DIGITS,
    HEDGED,
    PROSE,
    SCALES,
    THOUSANDS_GAP,
    after_mark,
    final_answer,
    last_box,
    plain_signs,
)

MAX_ANSWER_CHARS = 1000
PLAIN_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<whole>\d+) (?=\d+/))?(?P<top>(?:{DIGITS})(?:[eE][-+]?\d{{1,3}})?)(?:/(?P<bottom>\d+))?"
    rf"\s*(?P<scale>{'|'.join(SCALES)})?"
)
CHOICE = re.compile(r"\(([A-E])\)|^([A-E])(?:[).:]|$)")
FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# A gold answer with more words than this is a worked solution.
MAX_GOLD_WORDS = 8


def is_right(completion: str, gold: str, question: str = "") -> bool:
    """May take for ever on a hostile answer: call it where it can be ended."""
    gold = plain_signs(last_box(gold) or after_mark(gold) or gold)
    if len(PROSE.findall(gold)) > MAX_GOLD_WORDS:
        gold = final_answer(gold, True, question) or gold
    gold = FRACTION.sub(r"\1/\2", gold) if FRACTION.fullmatch(gold.removeprefix("-")) else gold
    expected = _number(gold)
    given = final_answer(completion, expected is not None, question)
    if given is None or given is HEDGED or len(given) > MAX_ANSWER_CHARS:
        return False
    if _bare(given) == _bare(gold):
        return True
    if expected is not None and (number := _number(given)) is not None:
        # 'How many million?' may be answered with '18 million'.
        units = [1, *(size for word, size in SCALES.items() if len(word) > 1 and word in given and word in question)]
        return any(number == expected * unit for unit in units) or _rounds_to(given, expected)
    # After the last verb: 'So the winner is Evelyn.'
    given = re.split(r"\b(?:is|are|was)\b:? ", given)[-1]
    if (choice := CHOICE.fullmatch(_bare(gold))) and (chosen := CHOICE.findall(_bare(given))):
        return {"".join(found) for found in chosen} == {choice[1] or choice[2]}
    if expected is not None and re.search("[²³]", given):
        return False
    if _is_words(gold):
        return _bare(given).casefold() == _bare(gold).casefold()
    return _equivalent(given, gold)


def _bare(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r"\1", text)
    return " ".join(re.sub(r"\\[$!,; ]|\\left|\\right|[$€£]|\*\*(?!\d)|^\*\*", "", text).split()).rstrip(".")


def _is_words(gold: str) -> bool:
    return re.fullmatch(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*", _bare(gold)) is not None and "\\" not in _bare(gold)


def _number(text: str) -> Fraction | None:
    match = PLAIN_NUMBER.fullmatch(re.sub(r"\\?%$", "", THOUSANDS_GAP.sub(",", _bare(text))).strip())
    if match is None or len(match[0]) > MAX_ANSWER_CHARS or not int(match["bottom"] or 1):
        return None
    size = int(match["whole"] or 0) + Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)
    return (-size if match["sign"] == "-" else size) * SCALES.get(match["scale"], 1)


def _rounds_to(given: str, expected: Fraction) -> bool:
    """A decimal of six significant figures or more stands for a fraction that has no exact one."""
    match = re.fullmatch(r"-?(\d*)\.(\d+)", _bare(given))
    if match is None or len((match[1] + match[2]).lstrip("0")) < 6 or 10**50 % expected.denominator == 0:
        return False
    return abs(Fraction(match[0]) - expected) < Fraction(1, 10 ** len(match[2]))


def _equivalent(given: str, gold: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> list[Any]:
        latex = re.sub(r"\^(-?\d{2,})", r"^{\1}", re.sub(r"\\?\$", "", text))
        return list(parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], "no_fallback", parsing_timeout=None))

    expected, found = read(gold), read(given)
    if not verify(expected, found, timeout_seconds=None):
        return False
    # math-verify compares to a fixed number of decimals, so to it all tiny numbers are equal.
    values = [complex(side[0]) for side in (expected, found) if getattr(side[0], "is_number", False) is True]
    return len(values) < 2 or max(map(abs, values)) > 1e-3 or _same_tiny(expected[0], found[0])


def _same_tiny(expected: Any, found: Any) -> bool:
    expected, found = expected.doit().evalf(30), found.doit().evalf(30)
    return bool(abs(expected - found) <= abs(expected) / 10**6)
