"""Finds where a completion gives its one answer. math-verify would take any number that is near the word 'answer'."""

import re
from unicodedata import normalize

# No real answer is this long.
TAIL_CHARS = 4000
HEDGED = "?"
"""The answer of a reply such as '3 or 4' or 'not 4'. It equals no gold answer."""
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# An answer after '####'. A Markdown heading is not one: it has words first, and more lines after it.
MARKED = re.compile(r"####(?![^\w\n]{0,9}(?:[A-Za-z]{2}|\d+\. \D).{0,200}\n\s*\S)([^\n#]+)")
STATED = re.compile(r"(?:\banswer\b[*\" ]{0,3}(?:is\b|:|=)|答案[是为]|答えは)[\s:*]*", re.IGNORECASE)
SENTENCE_END = re.compile(r"(?<=[.!?])(?<![ap]\.m\.)\s+|[\n。]+")
ASIDE = re.compile(
    r",? (?:because|since|as|which|or (?:about|approximately|roughly)|(?:after|by|when) \w+ing)\b| \((?=[\w$]+ )"
)
FORMULA = re.compile(r"\$\$[^$]+\$\$|\\\[[\s\S]{1,999}?\\\]|\\\(.{1,999}?\\\)|(?<![\\\d])\$(?:\\\$|[^$\n])+\$(?!\d)")
# A number, with all that it is a part of: a formula, a power, a fraction, a term, a time or a scale.
TERM = re.compile(
    rf"{FORMULA.pattern}|(?<![^\s=])[^\s=]*(?:\\[a-z]{{2}}|sqrt)\S*|(?<![A-Za-z\d.^])(?<!\^-)(?:(?<![)%])-)?\$?"
    r"(?:\d+ (?=\d+/\d))?\.?\d+(?:(?:[.,:]|[eE][-+]?|\s?[/^]\s?-?|\s?[x\xd7*]\s?(?=10\^))\d+)*"
    r"(?:[xyzink]\b| ?%| (?:thousand|million|billion|percent|[ckm]?[mg]|(?i:[ap]\.?m))\b)?"
)
HEDGE = re.compile(r"(?:\bnot|n't|\bthan|\bat (?:least|most)|\bbetween(?: \S+ and)?)\W*$")
# '3 or 4', and 'x = 3 and x = 4'.
ALTERNATIVES = re.compile(r"\d\W{0,3}\sor\s(?!about|approx|rough)(?:\w+\s){0,2}\W{0,2}\d|\b(\w) ?= ?\S+ and \W?\1 ?=")
WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"""
SPELLED = dict(zip(WORDS.split(), [*range(20), *range(20, 100, 10)], strict=True))
# Full-width forms, as in Chinese text, and signs that math-verify does not read.
SIGNS = {0xFEE0 + code: chr(code) for code in range(33, 127)} | {0x2212: "-", ord("π"): r"\pi ", ord("°"): r"^\circ"}
SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")


def final_answer(completion: str, numeric: bool, question: str = "") -> str | None:
    """The completion's answer: what is boxed, else tagged, else after '####', else stated, else said last."""
    text = plain_signs(completion.rpartition("</think>")[2].replace(r"\boxed{}", ""))
    if "<think>" in text:
        return None  # It was cut off while thinking.
    if (boxed := last_box(text)) is not None:
        *earlier, _ = BOX.split(text)
        beside = re.search(r"\}(?:\W|quad|text|and)*(?:\bor\b[^.]{0,20}|\band\W+\w\W*=\W*)?$", earlier[-1][-60:])
        return HEDGED if beside and last_box(r"\boxed".join(earlier)) not in (None, boxed) else boxed
    text = FORMULA.sub(lambda formula: " ".join(formula[0].split()), text)
    *earlier, statement = STATED.split(text)
    stands = earlier and not re.search(r"(?i)\b(?:wait|actually|correction)\b", statement)
    stated = SENTENCE_END.split(statement)[:1] if stands else []
    explained = re.findall(r"(?i)\A\s*(.{1,40})\n\W*(?:explanation|reason|because)", text)
    announced = [*TAGGED.findall(text)[-1:], *MARKED.findall(text)[-1:], *stated, *explained]
    courtesy = r"(?i)\W*(?:$|(?:i )?hope\b|let me know|feel free)|<\|"
    closing = [part for part in SENTENCE_END.split(text) if not re.match(courtesy, part)][:-3:-1]
    for place, phrase in enumerate(announced + closing):
        leads = place < len(announced)
        phrase = (phrase[:TAIL_CHARS] if leads else phrase[-TAIL_CHARS:]).strip().rstrip(".")
        if found := _number_in(phrase, leads, question) if numeric else phrase:
            return found
    return None


def plain_signs(text: str) -> str:
    text = re.sub(r"√\(?(\w+)\)?", r"\\sqrt{\1}", text.translate(SIGNS))
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{power[0].translate(SUPERSCRIPTS)}", text)
    text = re.sub(
        " ?([¼-¾⅐-⅞])", lambda part: f" {normalize('NFKC', part[1])}".replace("\N{FRACTION SLASH}", "/"), text
    )
    text = re.sub(r"\bnegative (?=\d)", "-", text)
    return re.sub(r"(?<=\d)(?:\{,\}|\\,|,\\! ?|[ \u00a0\u202f])(?=\d{3}(?![\d/]))", ",", text)


def _terms(text: str) -> list[re.Match[str]]:
    return [term for term in TERM.finditer(text) if re.search(r"\d", term[0])]


def _number_in(phrase: str, leads: bool, question: str) -> str | None:
    """The number that opens an announcement, or follows the last '=', or is singled out. Else the last one."""
    if ALTERNATIVES.search(phrase):
        return HEDGED
    if not (terms := _terms(clause := ASIDE.split(phrase)[0]) or _terms(clause := phrase)):
        words = re.findall(r"(\w+ty)[- ](\w+)|(\w+)", "" if re.search("hundred|thousand|illion", phrase) else phrase)
        spelled = [sum(known) for run in words if (known := [SPELLED[w] for w in map(str.lower, run) if w in SPELLED])]
        return str(spelled[0 if leads else -1]) if spelled else None
    outside, first = TERM.sub(lambda term: " " * len(term[0]), clause), terms[0]
    prose = re.search(r"(?<![\\\w{])(?<!\{ )[^\W\d]{3}|\bis\b|=|[^ -÷]", outside)
    if not prose and (len(terms) > 1 or "\\" in clause):
        return clause  # Bare mathematics, or a list, is compared whole.
    # In '18 eggs after 2 days', the 2 only repeats the question.
    asked, qualifier = TERM.findall(question), r"\b(?:after|in|for|over|across|per|every|from|on|with|among|of)"
    new = [t for t in terms if t[0] not in asked or not re.search(rf"{qualifier}( the| all)? $", clause[: t.start()])]
    opens = leads and not re.search(r"\w\w", outside[: first.start()])
    compared = re.match(r"\W* is (?:the )?(?:\w+est|\w+er|less|more|least|most)\b", clause[first.end() :])
    bold = clause.count("**") == 2 and clause.find("**") < first.start() < clause.rfind("**")
    link = re.match(r".*=|[^,]*\b(?:is|equals)\b" if opens else ".*=", outside)
    results = [term for term in terms if link and term.start() >= link.end()]
    term = results[0] if results else first if opens or compared or bold else (new or [first])[-1]
    return HEDGED if HEDGE.search(clause[: term.start()][-40:]) else term[0]


def last_box(text: str) -> str | None:
    *earlier, rest = BOX.split(text)
    if earlier and not rest.startswith("{"):
        return re.split(r"[$\s]", rest, maxsplit=1)[0] or None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest if earlier else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip()
    return None
