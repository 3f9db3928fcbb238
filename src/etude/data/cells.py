"""Values that remember how a file held them, and the errors that a spreadsheet leaves in its cells."""

import re
from typing import Self

from etude.config.data import Data
from etude.config.section import AUTO
from etude.errors import EtudeError
from etude.types import Problem

CELL_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!")
IN_TABLE = re.compile(r"(?i)\.(csv|tsv|xlsx), ")


class TypedFloat(float):
    """A number that remembers how it was typed, for when it is an answer."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


class ClassIndex(int):
    """The number that `datasets` stores for a picture's class, which remembers the class's name."""

    name: str


class StoredNumber(str):
    """The text of a sheet's cell that is stored as a number. Its point is a decimal point in any country."""


class Merged(str):
    """The text of a merged cell, in a row below its first."""


class Uncomputed(str):
    """The text of a formula whose result the workbook does not hold."""


def refuse_cell_errors(problem: Problem, text: str, settings: Data) -> None:
    """Refuse a table's row if `text`, which the model would read or imitate, takes in a cell that is an error."""
    if "#" in text and AUTO in settings.placeholders and IN_TABLE.search(problem.place):
        for name, cell in problem.row.items():
            if isinstance(cell, str) and cell.strip().casefold() in CELL_ERRORS and cell.strip() in text:
                raise EtudeError(
                    f"{problem.place}: '{name}' is {cell.strip()}, a spreadsheet's error. Mend the cell or remove the "
                    "row, or if that text is meant, set data.placeholders=[]."
                )
