"""What a piece of mathematics may mean. math-verify parses it, once its units and odd notations are dealt with."""

import re
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse

from etude.rewards.extraction import BOX, FORMULA, TAIL_CHARS, plain_signs

# Units are taken off here, since math-verify would also take the h off 3h.
LATEX = LatexExtractionConfig(True, 0, LatexNormalizationConfig(malformed_operators=True, nits=True))
UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi))(?:_\{?\d+\}?|\s*\^\{?\\circ[^\d,)\]]{0,10}|[\s~\\,;]*\\(?:text|mbox)\s*\{[^{}\d]*\}(?:\D|\^\{?-?\d)*"
    r"|\s+\(?(?!(?:pi|sqrt|squared|cubed|hundred|dozen)\b)(?:[a-zA-Z]{3}[a-zA-Z ./]*|[mgsL]|in|ft|lb|oz|hr)\)?"
    r"|\s*(?:[ckm][mglL](?:\^\d|/\w+)?|(?i:[ap]\.?m\.?)))$"
)
# What ends an item of a list, a tuple or a set. A comma between thousands does not.
ITEM_END = re.compile(r"((?:\s*(?:\\right)?(?:[)\]]|\\\}))*\s*(?:(?<!\\)[,;](?!(?<=\d,)\d{3})|$))")
GROUPED = r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?"
# Notation that math-verify misreads, with an example of each.
REWRITES: dict[str, Any] = {
    r"\bnp\.": r"\\",  # np.arcsin(1)
    r"(?<=\d)\.(?=/|$)": "",  # -1./3
    r"(?<=\d)\s?x\s?(?=10\^)": r"\\times ",  # 3 x 10^8
    r"\^(-\d+|\d{2,})": r"^{\1}",  # 2^99
    r"^(-?)(\d+) (\d+/\d+)": r"\1(\2+\3)",  # 2 1/2
    rf"^(?=.*, )(?:(?:{GROUPED}|-?[\d.]+)(?:, |$))+$": lambda items: re.sub(r",(?=\d)", "", items[0]),  # 1,000, 2,000
    r"(\d*\.\d*)\\overline\{(\d+)\}": lambda decimal: f"({sympy.sympify(f'{decimal[1]}[{decimal[2]}]')})",
}
SCALES = {"k": 3, "thousand": 3, "million": 6, "billion": 9}
# The units that are sure to differ from each other, each with its other spellings.
MEASURES = """mm millimeter,cm centimeter,m meter,km kilometer,in inch inche,ft foot feet,yard,mile,mg milligram,g gram
kg kilogram,lb pound,oz ounce,ml milliliter,l liter,s sec second,min minute,h hr hour,day,week,month,year
dollar,cent,am,pm"""
UNITS = {word: words.split()[0] for words in re.split("[,\n]", MEASURES) for word in words.split()}


def units_agree(one: str, other: str) -> bool:
    """False for two different measures, powers of a measure, or bases. An unknown or missing unit agrees with any."""
    powers, words = zip(*((re.findall(r"\d+", unit), re.sub(r"\d", "", unit)) for unit in (one, other)), strict=True)
    measures = [UNITS.get(word) or UNITS.get(word.replace("re", "er").removesuffix("s")) for word in words]
    return all(not (first and second) or first == second for first, second in (powers, measures))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> list[Any]:
    """math-verify's reading of a text: the value, if it can be read, and then the LaTeX that it was read from."""
    if BOX.search(text) or not FORMULA.search(text):
        text = re.sub(r"(?<!\\)(?:\$|\\[][()])", "", text if BOX.search(text) else f"\\boxed{{{text}}}")
    return list(parse(text, [LATEX], parsing_timeout=None))


def latex_of(text: str) -> str:
    """The LaTeX of a text's answer: the boxes that belong together, else the closing formula, else the whole text."""
    first_box = BOX.search(text, max(0, text.rfind(r"\boxed") - TAIL_CHARS // 2))
    text = plain_signs(text[first_box.start() if first_box else 0 :][:TAIL_CHARS]).strip("* ")
    if len(BOX.findall(text)) > 1:
        # math-verify joins boxes with bare commas. That makes one number of 216 and 343, and three of 1,000 and 2.
        text = re.sub(rf"(?<=\\boxed\{{)\s*{GROUPED}\s*(?=\}})", lambda number: number[0].replace(",", ""), text)
        text = re.sub(r"(?<=\\boxed\{)\s*(?=\d{3})", "+", text)
    latex = next((part for part in _parsed(text) if isinstance(part, str)), text)
    for pattern, replacement in REWRITES.items():
        latex = re.sub(pattern, replacement, latex)
    return latex


def readings(text: str, question: str) -> list[tuple[Any, str]]:
    """Each value that the text may mean, with its unit."""
    latex = latex_of(text)
    # 2e-1 is a fifth, or twice e less one.
    forms = [re.sub(r"(?<=\d)[eE]([-+]?\d+)\b", r"\\times 10^{\1}", latex), re.sub(r"^(\d)e-", r"\1 e -", latex)]
    if scale := re.fullmatch(rf"(-?[\d.,]+)\s*(?:\\text\s*\{{\s*)?({'|'.join(SCALES)})\b[a-zA-Z }}]*", latex):
        # The question may have named the scale, as in 'How many million?', or a variable k.
        scaled, named = rf"{scale[1]} \times 10^{{{SCALES[scale[2]]}}}", re.search(rf"\b{scale[2]}s?\b", question)
        forms = [latex, latex if named else scaled] if scale[2] == "k" else [scaled, scale[1] if named else scaled]
    units = [split for form in forms if (split := _without_unit(form))]
    units += [(form, "") for form in forms if not units or re.search(r"\D [mgs]$", form)]
    return [(value, re.sub(r"\\\w+|[\W_]", "", unit).lower()) for form, unit in units for value in _parsed(form)[:1]]


def _without_unit(latex: str) -> tuple[str, str] | None:
    """The value and its unit, or None if it has no unit. A list has one if all its items with a unit agree."""
    parts = ITEM_END.split(latex)
    if len([item for item in parts[::2] if item]) > 1:
        units = {"".join(unit[0].split()).strip("\\,;~") for item in parts[::2] if (unit := UNIT.search(item))}
        if len({re.sub("[{}]", "", unit) for unit in units}) != 1:
            return None
        parts[::2] = [UNIT.sub("", item) for item in parts[::2]]
        return "".join(parts), units.pop()
    return (latex[: unit.start()], unit[0]) if (unit := UNIT.search(latex)) else None
