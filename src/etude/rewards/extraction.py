"""Finds the one answer that a completion gives, however it is written."""

import re

# An answer is at the end, and no real one is this long.
TAIL_CHARS = 4000
HEDGED = "?"
"""What '3 or 4' and 'not 4' answer: something, but never the right thing."""
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
MARKED = re.compile(r"####[ \t]*([^\n#]+)")
STATED = re.compile(r"\banswer\b[*\" ]{0,3}(?:is\b|:|=)[\s:*]*", re.IGNORECASE)
RETRACTED = re.compile(r"\b(?:wait|actually|correction)\b", re.IGNORECASE)
EXPLAINED = re.compile(r"\s*([^\n]{1,40})\n\W*(?:explanation|reason|because)", re.IGNORECASE)
BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")
FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?!\s)([^$\n]+?)(?<![\s\\])\$(?!\d)", re.S)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
SCALES = {"k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9}
# A number in prose, with any power, fraction or scale that it is part of.
NUMBER = re.compile(
    rf"(?<![\w.])(?:(?<![)%])-)?\$?(?:\d+ (?=\d+/\d))?(?:{DIGITS})(?:[eE][-+]?\d+)?"
    r"(?:\s?[/^]\s?-?\d+(?:\.\d+)?)*(?:k\b| (?:thousand|million|billion)\b)?"
)
THOUSANDS_GAP = re.compile(r"(?<=\d)(?:\{,\}|\\,|,\\!|[ \u00a0\u202f])(?=\d{3}(?![\d/]))")
HEDGE = re.compile(r"(?:\bnot|n't|\bthan|\bbetween(?: \S+ and)?)\W*$")
# Signs that a number is only part of a term.
TERM = re.compile(r"\\(?!text|math)[a-z]{2}|sqrt|\d(?:[xyzin]\b|[²³]|:\d)")
PROSE = re.compile(r"(?<![\\\w])[A-Za-z]{3,}|\bis\b")
ALTERNATIVES = re.compile(r"\d\W{0,3}\sor\s(?:\w+\s){0,2}\W{0,2}\d")
SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
ASIDE = re.compile(r",? (?:because|since|as|which|(?:after|by|when) \w+ing)\b| \(")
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
    text = completion.rpartition("</think>")[2]
    if "<think>" in text:
        return None  # It was cut off while thinking.
    text = plain_signs(text)
    if (boxed := last_box(text)) is not None:
        # Boxes side by side are one answer: '\boxed{17} or \boxed{18}' is not 18.
        before = text[: list(BOX.finditer(text))[-1].start()][-TAIL_CHARS:]
        beside = last_box(before) if re.search(r"\}[\s$,]{0,6}(?:or|,)[\s$]{0,6}$", before) else None
        return boxed if beside in (None, boxed) else f"{beside}, {boxed}"
    text = THOUSANDS_GAP.sub(",", text[-TAIL_CHARS:])
    *earlier, statement = STATED.split(text)
    stated = SENTENCE_END.split(statement)[0] if earlier and not RETRACTED.search(statement) else ""
    explained = EXPLAINED.match(text)
    announced = [*TAGGED.findall(text)[-1:], after_mark(text) or "", stated, explained[1] if explained else ""]
    # Two sentences, since a reply may close with a courtesy.
    closing = [part for part in SENTENCE_END.split(text) if re.search(r"\w", part)][:-3:-1]
    for phrases, leads in ((announced, True), (closing, False)):
        for phrase in phrases:
            if found := _in_phrase(phrase.strip().rstrip("."), numeric, leads, question):
                return found
    return None


def plain_signs(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("π", r"\pi ")
    return re.sub(r"√\(?(\w+)\)?", r"\\sqrt{\1}", text)


def _in_phrase(phrase: str, numeric: bool, leads: bool, question: str) -> str | None:
    """In a phrase that announces the answer, it `leads`. In any other it comes last."""
    if numeric and ALTERNATIVES.search(phrase):
        return HEDGED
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
    bold = list(BOLD.finditer(sentence))
    if len(bold) == 1 and "=" not in sentence and not NUMBER.search(sentence[: bold[0].start()]):
        sentence = sentence[: bold[0].end()]  # 'She makes **$18** from 9 eggs'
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
    if HEDGE.search(text[: number.start()][-40:]):
        return HEDGED
    word = text[: number.start()].rpartition(" ")[2] + number[0] + text[number.end() :].partition(" ")[0]
    return word if TERM.search(word) else number[0]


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
