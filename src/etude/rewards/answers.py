"""Whether a completion's answer is the right one. math-verify reads and compares it; numbers must also be exact."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import sympy
from math_verify import verify

from etude.rewards.extraction import ASIDE, BOX, FORMULA, HEDGE, HEDGED, MARKED, TAIL_CHARS, final_answer
from etude.rewards.notation import latex_of, readings, units_agree

CHOICE = re.compile(r"(?<![\w\\])([A-J])(?=[).:,/。]|$| (?:or|and|is)\b| [^a-z])(\W*(?:or|and|,|/)\W*[A-J]\b)?", re.A)
# A reply that opens with its choice, as 'B. Helium' does, means it, unless it goes on to conclude.
OPENING = re.compile(r"[\s*(]*([A-J](?=[).:]|\**[ ]*\n)|(?i:yes|no|true|false)(?=\**[.!\n]|\**, (?!or\b)))(?!\)? or\b)")
CONCLUSION = re.compile(
    r"\\boxed|<answer>|####|(?i:answer|therefore|thus|hence|wait|actually|correct (?:option|choice))[^.]{0,40}"
    r"\b(?:[A-J]|(?i:yes|no|true|false))\b|\b(?i:so),? [^.]{0,30}\b[A-J]\b|\b[A-J]\W* is (?:the )?(?:correct|right)"
)
MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
DATE = re.compile(
    rf"(?<!\d)(?:\d{{4}}([-/])[01]\d\1[0-3]\d|[0-3]?\d([/.])[0-3]?\d\2\d{{4}}"
    rf"|[0-3]?\d(?:st|nd|rd|th)? {MONTH},? \d{{4}}|{MONTH} [0-3]?\d(?:st|nd|rd|th)?,? \d{{4}})(?!\d)"
)
MAX_DIGITS = 3000
MAX_GOLD_WORDS = 8  # With more, it is a worked solution.


def is_right(completion: str, gold: str, question: str = "") -> bool:
    """Whether the completion gives the gold answer. A hostile one may take for ever, so call this in a worker."""
    if marked := re.search(r"(?<!#)####([^\n#]+)\Z", gold):
        gold = marked[1].strip()
    worked = MARKED.search(gold) or len(re.findall(r"(?<![\\\w])[A-Za-z]{3,}", gold)) > MAX_GOLD_WORDS
    if worked and not BOX.search(gold):
        gold = final_answer(gold, True, question) or gold
    reply = completion.rpartition("</think>")[2]
    if date := DATE.fullmatch(gold.strip()):  # As a sum or a fraction, it would equal other dates.
        said = final_answer(completion, False, question) or ""
        dates = {_date(found[0]) for found in DATE.finditer(_bare(said))}
        return dates == {_date(date[0])} and not re.search(r"\bnot\b", said)
    if re.fullmatch(r"\(?[A-J]\)?|(?i:yes|no|true|false)", _bare(gold)) and not CONCLUSION.search(reply):
        completion = opening[1] if (opening := OPENING.match(reply)) else completion
    expected, latex = readings(gold, question), latex_of(gold)
    plain = re.search(r"\d", latex) and not re.search(r"\\(?!frac|text|mbox|circ|times)[a-z]{2}|\di\b", latex)
    numeric = bool(plain) and any(getattr(value, "is_number", False) is True for value, _ in expected)
    if (given := final_answer(completion, numeric, question)) is None or len(given) > TAIL_CHARS:
        return False
    if _bare(gold) in (_bare(given), _bare(completion)):
        return True
    if given is HEDGED and numeric and (boxes := BOX.split(reply)[1:]):  # They may be one value in two forms.
        return all(is_right(rf"\boxed{box}", gold, question) for box in boxes)
    clause = ASIDE.split(given)[0]
    predicate = re.split(r"\b(?:is|are|was|be)\b:? ", clause)[-1]  # 'So the winner is Evelyn.'
    letter = re.fullmatch(r"\(?([A-J])\)?", _bare(latex))
    if letter and (chosen := CHOICE.search(_bare(predicate)) or CHOICE.search(_bare(clause))):
        denied = HEDGE.search(chosen.string[: chosen.start()]) or re.search(r"\b(?:incorrect|wrong)$", _bare(clause))
        return chosen[1] == letter[1] and not (chosen[2] or denied)
    if re.fullmatch(r"(?i)no|[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*", _bare(gold)):
        first_words = re.split(r"(?:[,;:]| -) (?!or\b)(?=\w+ \w)", clause)[0]  # 'No, it diverges.'
        return _bare(gold).casefold() in (_bare(predicate).casefold(), _bare(first_words).casefold())
    if numeric:
        times = {time for side in (given, latex) for time in re.findall(r"^0?(\d+:\d\d)\b", _bare(side))}
        refused = len(times) > 1 or re.search(r"\b(?:or|not)\b", given)  # As ratios, 4:30 would equal 2:15.
        answers = [] if refused else [re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", given)]
    elif BOX.search(reply):
        # A list may be given a box at a time, or with no space after its commas.
        answers = [given, reply, given.replace(",", ", ")] if ", " in latex else [given, reply]
    elif formula := FORMULA.search(predicate) or FORMULA.search(clause):
        answers = [] if HEDGE.search(formula.string[: formula.start()]) else [formula.string]
    else:
        answers = [predicate]
    found = [reading for answer in answers if answer is not HEDGED for reading in readings(answer, question)]
    return any(_equal(a, b) for a, unit in expected for b, other in found if units_agree(unit, other))


def _date(text: str) -> str | tuple[int, ...]:
    """The day that a date names. For 05/01/2024 only the numbers are returned, since either may be the month."""
    for layout in ("%Y %m %d", "%d %b %Y", "%b %d %Y"):
        with suppress(ValueError):
            return str(datetime.strptime(" ".join(re.findall(r"\d+|[A-Z][a-z]{2}", text)), layout))
    return tuple(map(int, re.findall(r"\d+", text)))


def _bare(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r"\1", text)
    return " ".join(re.sub(r"\\[$!,; ()\[\]]|[$€£]|\*\*(?!\d)|^\*\*", "", text).split()).rstrip(".")


def _equal(expected: Any, found: Any) -> bool:
    solved = [isinstance(side, sympy.Eq) and side.lhs.is_Symbol for side in (expected, found)]
    sides = [
        side.rhs if is_x and not all(solved) else side for side, is_x in zip((expected, found), solved, strict=True)
    ]
    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite is not False for side in sides):
        return _equal_wholes(expected, found)
    # math-verify rounds to six decimals, so to it all tiny numbers are equal.
    a, b = (side.xreplace({x: sympy.Rational(str(x)) for x in side.atoms(sympy.Float)}).doit() for side in sides)
    percents = [side.has(sympy.UnevaluatedExpr) for side in sides]
    # A percent sign may be left out, or added, but a gold of 0.25 is more likely a share than 0.25%.
    if a == b or (a * 100 ** percents[0] == b * 100 ** percents[1] and (percents[0] or abs(a) >= 1)):
        return True
    error, scale = abs((a - b).evalf(40)), 10 ** sympy.floor(sympy.log(abs(a.evalf(40)) or 1, 10).evalf())
    # Six significant figures stand for a value that has no short decimal.
    endless = [not (value / scale * 10**12).is_Integer for value in (a, b)]
    if (sides[1].has(sympy.Float) and endless[0]) or (sides[0].has(sympy.Float) and any(endless) and a):
        return bool(error < min(0.01, scale / 10**5))
    return not (a - b).is_Rational and bool(error <= scale / 10**30)


def _equal_wholes(expected: Any, found: Any) -> bool:
    """Whether two tuples, sets, matrices or formulas are equal. Their numbers are compared as lone numbers are."""
    if isinstance(expected, str) or isinstance(found, str):
        return bool(verify(expected, found, timeout_seconds=None))
    golds, givens = _numbers_in(expected), _numbers_in(found)
    # A decimal is exact, unless it stands for a number of the other side that has no short one.
    exact = {x: sympy.Rational(str(x)) for x in (*golds, *givens) if x.is_Float}
    for_gold = {x: y for x in golds if x.is_Float for y in givens if not y.is_Float and _equal(x, y)}
    for_given = {y: exact.get(x, x) for y in givens if y.is_Float for x in golds if _equal(x, y)}
    # math-verify takes for zero any difference below its precision.
    sizes = [abs(int(sympy.log(size, 10).evalf())) for x in (*golds, *givens) if (size := abs(x.evalf())).is_Float]
    digits = min(MAX_DIGITS, 30 + 2 * max(sizes, default=0))
    options = {"numeric_precision": digits, "allow_set_relation_comp": True, "timeout_seconds": None}
    tries = [(exact, exact), (exact | for_gold, exact | for_given)] if for_gold or for_given else [(exact, exact)]
    return any(verify(_replaced(expected, gold), _replaced(found, given), **options) for gold, given in tries)


def _numbers_in(whole: Any) -> list[Any]:
    """The finite numbers in an expression. A percentage is left out, since its own digits are a part too."""
    entries = list(whole) if isinstance(whole, sympy.MatrixBase) else [whole]
    parts = (part for entry in entries for part in sympy.preorder_traversal(entry))
    numbers = (part for part in parts if isinstance(part, sympy.Expr) and part.is_number and part.is_finite)
    return list(dict.fromkeys(number for number in numbers if not number.has(sympy.UnevaluatedExpr)))


def _replaced(whole: Any, decimals: dict[Any, Any]) -> Any:
    """The expression with its decimals replaced. Unlike `xreplace`, it keeps a list's order and every relation."""
    if isinstance(whole, sympy.MatrixBase):
        return whole.applyfunc(lambda entry: _replaced(entry, decimals))
    if whole.is_Float or not whole.has(sympy.Float):
        return decimals.get(whole, whole) if whole.is_Float else whole
    parts = [_replaced(part, decimals) for part in getattr(whole, "_unsorted_args", whole.args)]
    return whole.func(*parts, evaluate=False) if whole.is_Relational else whole.func(*parts)
