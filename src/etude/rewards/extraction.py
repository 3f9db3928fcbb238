"""Finds the one answer that a completion gives, however it is written."""

import re

# An answer is at the end, and no real one is this long.
TAIL_CHARS = 4000
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
MARKED = re.compile(r"####[ \t]*([^\n#]+)")
STATED = re.compile(r"\banswer\b[* ]{0,3}(?:is\b|:|=)[\s:*]*([^\n]+)", re.IGNORECASE)
FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)([^$\n]+?)(?<![\s\\])\$(?!\d)", re.S)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
# A number in prose, with any power or fraction that it is part of.
NUMBER = re.compile(rf"(?<![\w.])(?:(?<![)%])-)?\$?(?:{DIGITS})(?:[eE][-+]?\d+)?(?:\s?[/^]\s?-?\d+(?:\.\d+)?)*")
PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{3,}|\bis\b")
ALTERNATIVES = re.compile(r"\d\W{0,3}\sor\s(?:\w+\s){0,2}\W{0,2}\d")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
ASIDE = re.compile(r",? (?:because|since|as|which)\b| \(")
SUBJECT = re.compile(rf"\W*(?:\w+, )?({NUMBER.pattern})\W* is (?:the )?(?:\w+est|\w+er|less|more|least|most)\b")
QUALIFIER = re.compile(r"\b(?:after|in|for|over|within|across|per|every|from|on|with|among|of)(?: the| all)? $")
SMALL = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen",
)
TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SPELLED = re.compile(rf"\b(?:({'|'.join(TENS)})(?:[- ]({'|'.join(SMALL[1:10])}))?|({'|'.join(SMALL)}))\b")


def final_answer(completion: str, numeric: bool, question: str = "") -> str | None:
    """What is boxed, else tagged, else after '####', else stated as the answer, else in the closing sentence."""
    text = completion.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-")
    if (boxed := last_box(text)) is not None:
        return boxed
    text = text[-TAIL_CHARS:]
    stated = [SENTENCE_END.split(phrase)[0] for phrase in STATED.findall(text)[-1:]]
    announced = [*TAGGED.findall(text)[-1:], after_mark(text) or "", *stated]
    # Two sentences, since a reply may close with a courtesy.
    closing = [part for part in SENTENCE_END.split(text) if re.search(r"\w", part)][:-3:-1]
    for phrases, leads in ((announced, True), (closing, False)):
        for phrase in phrases:
            if found := _in_phrase(phrase.strip().rstrip("."), numeric, leads, question):
                return found
    return None


def _in_phrase(phrase: str, numeric: bool, leads: bool, question: str) -> str | None:
    """In a phrase that announces the answer, it `leads`. In any other it comes last."""
    if numeric and ALTERNATIVES.search(phrase):
        return phrase  # '3 or 4' is not 4.
    if formulas := list(FORMULA.finditer(phrase)):
        formula = formulas[0 if leads else -1]
        beyond = phrase[: formula.start()] if leads else phrase[formula.end() :]
        if not (numeric and NUMBER.search(beyond)):
            return "".join(formula.groups(""))
    if not numeric:
        return phrase
    if "=" not in phrase and not PROSE.search(phrase) and (len(NUMBER.findall(phrase)) > 1 or "\\" in phrase):
        return phrase  # Bare mathematics, or a list, is judged whole.
    return _in_sentence(phrase, leads, question) or _spelled(phrase, leads)


def _in_sentence(sentence: str, leads: bool, question: str) -> str | None:
    if subject := SUBJECT.match(sentence):  # '23 is the smallest of 59, 23, 81'
        return subject[1]
    clause = ASIDE.split(sentence)[0]
    _, equals, text = (clause if NUMBER.search(clause) else sentence).rpartition("=")
    numbers = list(NUMBER.finditer(text))
    if not numbers:
        return None
    given = set(NUMBER.findall(question))
    # In '18 eggs after 2 days', the 2 only repeats the question.
    while len(numbers) > 1 and numbers[-1][0] in given and QUALIFIER.search(text[: numbers[-1].start()][-20:]):
        numbers.pop()
    number = numbers[0 if leads or equals else -1]
    word = text[: number.start()].rpartition(" ")[2] + number[0] + text[number.end() :].partition(" ")[0]
    return word if re.search(r"\\(?!text|math)[a-z]{2}|sqrt|√|π", word) else number[0]


def _spelled(phrase: str, leads: bool) -> str | None:
    found = SPELLED.findall(phrase.lower())
    if not found or re.search("hundred|thousand|million", phrase):
        return None
    tens, unit, small = found[0 if leads else -1]
    return str(SMALL.index(small) if small else 20 + 10 * TENS.index(tens) + SMALL.index(unit or "zero"))


def after_mark(text: str) -> str | None:
    """What follows the last '####', unless that is a Markdown heading."""
    marks = list(MARKED.finditer(text))
    if not marks:
        return None
    heading = re.match(r"\W*[A-Za-z]{2}|\d+\. \D", marks[-1][1]) and text[marks[-1].end() :].strip()
    return None if heading else marks[-1][1].strip()


def last_box(text: str) -> str | None:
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
