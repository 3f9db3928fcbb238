"""Values that remember something of how a file held them."""

from typing import Self


class TypedFloat(float):
    """A number that remembers how it was typed, for when it is an answer."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


class StoredNumber(str):
    """The text of a sheet's cell that is stored as a number. Its point is a decimal point in any country."""


class Merged(str):
    """The text of a merged cell, in a row below its first."""


class Uncomputed(str):
    """The text of a formula whose result the workbook does not hold."""
