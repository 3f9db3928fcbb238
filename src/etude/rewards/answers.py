"""Finds the answer that a completion gives, and compares it with the right one."""

import re
from fractions import Fraction
from typing import Any

# An answer is at the end, and no real one is this long.
TAIL_CHARS = 4000
MAX_ANSWER_CHARS = 1000
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
MARKED = re.compile(r"####[ \t]*([^\n#]+)")
STATED = re.compile(r"\b(?:answer|result)\b[* ]{0,3}(?:is\b|:|=)[\s:*]*([^\n]+)", re.IGNORECASE)
LATEX = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)([^$\n]+?)(?<![\s\\])\$(?!\d)", re.DOTALL)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
PLAIN_NUMBER = re.compile(rf"(?P<top>[-+]?(?:{DIGITS})(?:[eE][-+]?\d{{1,3}})?)(?:/(?P<bottom>\d+))?")
# A number in prose, with any power or fraction that it is part of.
EXPRESSION = re.compile(rf"(?<![\w.])(?:(?<![)%])-)?\$?(?:{DIGITS})(?:[eE][-+]?\d+)?(?:\s?[/^]\s?-?\d+(?:\.\d+)?)*")
ALTERNATIVE = re.compile(r"\d\W{0,3}\s(?:or|and/or)\s(?:\w+\s){0,2}\W{0,2}\d")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
ASIDE = re.compile(r",? (?:because|since|as|which)\b| \(")
WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SPELLED = re.compile(rf"\b(?:({'|'.join(TENS)})(?:[- ]({'|'.join(WORDS[1:10])}))?|({'|'.join(WORDS)}))\b", re.I)


def is_right(completion: str, gold: str) -> bool:
    """May take for ever on a hostile answer: call it where it can be ended."""
    gold = _last_box(gold) or _after_mark(gold) or gold
    expected = _number(gold)
    if expected is None and len(gold.split()) > 12 and "." in gold:  # A worked solution, not an answer.
        gold = final_answer(gold, numeric=False) or gold
        expected = _number(gold)
    given = final_answer(completion, numeric=expected is not None)
    if given is None or len(given) > MAX_ANSWER_CHARS:
        return False
    if _bare(given) == _bare(gold) or (
        len(gold) > 1 and _bare(given).casefold() == _bare(gold).casefold() and gold.isalpha()
    ):
        return True
    if expected is not None and (number := _number(given)) is not None:
        return number == expected or _rounds_to(given, expected)
    if _is_words(gold):
        return re.search(rf"(?:^|\b(?:is|was|are)\W+){re.escape(_bare(gold))}\W*$", _bare(given), re.I) is not None
    return _equivalent(given, gold)


def final_answer(completion: str, numeric: bool) -> str | None:
    """What is boxed, else tagged, else after '####', else stated as the answer, else in the closing sentence."""
    text = completion.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    if (boxed := _last_box(text)) is not None:
        return boxed
    text = text[-TAIL_CHARS:]
    tagged, stated = TAGGED.findall(text), STATED.findall(text)
    for phrase in (tagged and tagged[-1], _after_mark(text), stated and SENTENCE_END.split(stated[-1])[0]):
        if phrase and (found := _in_phrase(phrase.strip(), numeric, leads=True)):
            return found
    # A reply may close with a courtesy, after the sentence that answers.
    for sentence in [part for part in SENTENCE_END.split(text) if re.search(r"\w", part)][:-3:-1]:
        if found := _in_phrase(sentence.strip(), numeric, leads=False):
            return found
    return None


def _in_phrase(phrase: str, numeric: bool, leads: bool) -> str | None:
    """After 'the answer is', the answer comes first; in any other sentence, last."""
    if ALTERNATIVE.search(phrase) and numeric:
        return phrase  # '3 or 4' is not 4.
    pick = 0 if leads else -1
    formulas = list(LATEX.finditer(phrase))
    if formulas and not (
        numeric and EXPRESSION.search(phrase[: formulas[0].start()] if leads else phrase[formulas[-1].end() :])
    ):
        return "".join(formulas[pick].groups(""))
    prose = re.search(r"(?<![\\\w])[A-Za-z]{3,}|\bis\b", phrase)
    if not numeric or (not prose and re.search(r"[\\!]|\d[a-df-z]\b", phrase)):
        return phrase.rstrip(".")
    clause = ASIDE.split(phrase)[0]
    result = (clause if EXPRESSION.search(clause) else phrase).rpartition("=")
    if numbers := EXPRESSION.findall(result[2]):
        if leads and not result[1] and not prose and len(numbers) > 1:
            return phrase.rstrip(".")  # A list or a sum, which must be judged whole.
        return str(numbers[0 if result[1] else pick])
    if spelled := SPELLED.findall(phrase.lower()):
        tens, unit, small = spelled[pick]
        return str(WORDS.index(small) if small else 20 + 10 * TENS.index(tens) + (WORDS.index(unit) if unit else 0))
    return None


def _after_mark(text: str) -> str | None:
    """What follows the last '####', unless that is a Markdown heading."""
    marks = list(MARKED.finditer(text))
    if not marks:
        return None
    heading = re.match(r"\W*[A-Za-z]{2}|\d+\. \D", marks[-1][1]) and text[marks[-1].end() :].strip()
    return None if heading else marks[-1][1].strip()


def _last_box(text: str) -> str | None:
    starts = [match.end() for match in BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    if not rest.startswith("{"):
        return re.split(r"[$\s]", rest, maxsplit=1)[0] or None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return None


def _bare(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r"\1", text)
    return " ".join(re.sub(r"\\[$!,; ]|\\left|\\right|[$€£]|\*\*(?!\d)|^\*\*", "", text).split()).rstrip(".")


def _is_words(gold: str) -> bool:
    return re.fullmatch(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*", _bare(gold)) is not None and "\\" not in _bare(gold)


def _number(text: str) -> Fraction | None:
    match = PLAIN_NUMBER.fullmatch(re.sub(r"\\?%$", "", _bare(text).replace("{,}", ",")).strip())
    if match is None or len(match[0]) > MAX_ANSWER_CHARS or not int(match["bottom"] or 1):
        return None
    return Fraction(match["top"].replace(",", "")) / int(match["bottom"] or 1)


def _rounds_to(given: str, expected: Fraction) -> bool:
    """A decimal of six significant figures or more stands for a fraction that has no exact one."""
    match = re.fullmatch(r"-?(\d*)\.(\d+)", _bare(given))
    if match is None or len((match[1] + match[2]).lstrip("0")) < 6 or 10**50 % expected.denominator == 0:
        return False
    return abs(Fraction(match[0]) - expected) * 10 ** len(match[2]) < 1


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
