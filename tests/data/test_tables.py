"""CSV files and workbooks, as people and spreadsheets save them."""

import csv
import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from etude import EtudeError
from etude.config.data import Data
from etude.data import load_problems, workbooks
from etude.jobs.inputs import read_inputs

TABLE = [["question", "answer", "marks"], ["Half of 8?", 4, 2], ["Twice 3?", 6, 1]]


def rows(source, split="train", **settings):
    return [problem.row for problem in load_problems(source, split, Data(**settings))]


def as_csv(table, delimiter=","):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(table)
    return "a.csv"


def as_workbook(table, formats=(), **other_sheets):
    book = openpyxl.Workbook()
    for name, lines in ({"Sheet": table} | other_sheets).items():
        sheet = book[name] if name in book else book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    book.save("a.xlsx")
    return "a.xlsx"


def rewritten(old, new):
    with zipfile.ZipFile("a.xlsx") as given, zipfile.ZipFile("b.xlsx", "w", zipfile.ZIP_DEFLATED) as result:
        for name in given.namelist():
            result.writestr(name, given.read(name).replace(old, new) if "sheet1" in name else given.read(name))
    return "b.xlsx"


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (2e-7, "General", "0.0000002"),
        (1.125, "0.0", "1.125"),
        (-1200.5, '#,##0.00" kg";[Red]-0', "-1200.50"),
        (25, "000", "025"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 1, 5), "d-mmm-yy", "2024-01-05"),
        (datetime.datetime(2024, 1, 5), "yyyy-mm-dd h:mm:ss", "2024-01-05"),
        (datetime.datetime(2024, 1, 5, 9, 30), "yyyy-mm-dd h:mm", "2024-01-05 09:30"),
        (datetime.time(9, 30), "h:mm", "09:30"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_cell_gives_what_it_would_in_a_csv_file(value, number_format, text):
    def table(cell):
        return [["Week 3"], [], ["", "Question", "Answer", "level"], [], ["", "?", cell, 2]]

    [row] = rows(as_workbook(table(value), {"C5": number_format}))
    assert [row] == rows(as_csv(table(text))) == [{"Question": "?", "Answer": text, "level": 2}]
    assert type(row["Answer"]) is str


@pytest.mark.parametrize("save", [as_csv, as_workbook])
@pytest.mark.parametrize(
    ("last", "count"),
    [
        ([["Total", 10, 3]], 2),
        ([[], ["GRAND TOTAL:", "", 3], ["Average", 5, 1.5]], 2),
        ([["Totals (2 rows)"]], 2),
        ([["", "Sum", 3]], 2),
        ([["Total marks", "", 3]], 2),
        ([["Subtotal", 10, 3], ["Twice 1?", 2, 1]], 3),
        ([["First Total", 10, 3], ["Twice 1?", 2, 1], ["Second week Total", 2, 1], ["Grand Total", 12, 4]], 3),
        ([["Find the total", 7, 1], ["Twice 1?", 2, 1]], 4),
        ([["2 questions", "Total", 3]], 2),
        ([["Total", 10, 3], [], ["Source: the ledger"], ["", "Checked in May"]], 2),
        ([["Name a number.", "", ""]], 3),
        ([["Total", 10, "checked by Ann"]], 2),
        ([["Total of 4 and 6?", 10, 3]], 3),
        ([["Total days in a week", 7, 1]], 3),
        ([["Total", "Gesamt", 1]], 3),
    ],
)
def test_totals_are_no_problems(save, last, count):
    assert len(rows(save(TABLE + last))) == count


def test_in_a_list_of_words_total_is_a_word():
    assert len(rows(as_csv([["prompt", "answer"], ["cat", 3], ["horse", 5], ["total", 5]]))) == 3
    assert len(rows(as_csv([["prompt", "answer"], ["cat", 3], ["horse", 5], ["Total", 8]]))) == 2


def test_a_merged_cell_belongs_to_each_of_its_rows():
    table = [["context", "question", "answer"], ["Two cats.", "Cats?", 2], [None, "Paws?", 8], [], [None, "Total", 10]]
    book = openpyxl.load_workbook(as_workbook([["Pets"], *table, [None, "Twice 1?", 2]]))
    for cells in ("A1:C1", "A3:A6"):
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    assert [row["context"] for row in rows("a.xlsx")] == ["Two cats.", "Two cats.", ""]


def test_a_formula_gives_its_saved_result():
    as_workbook([*TABLE, ["Twice 4?", "=2*4", 1], ["Total", "=SUM(B2:B4)"]])
    with pytest.raises(EtudeError, match=r"a.xlsx, row 4: the formula '=2\*4' in 'answer' has no saved result"):
        rows("a.xlsx")
    assert [row["answer"] for row in rows(rewritten(b"<f>2*4</f>", b"<f>2*4</f><v>8</v>"))] == ["4", "6", "8"]


def test_the_sheet_is_the_one_with_problems_or_the_one_named():
    assert len(rows(as_workbook([["Read me"]], Sums=TABLE))) == 2
    as_workbook([["Read me"]], Train=TABLE, Test=TABLE[:2])
    assert [len(rows("a.xlsx")), len(rows("a.xlsx", "eval")), len(rows("a.xlsx@test"))] == [2, 1, 1]
    with pytest.raises(EtudeError, match="no sheet 'tset'"):
        rows("a.xlsx@tset")
    with pytest.raises(EtudeError, match="several sheets: Sheet, More"):
        rows(as_workbook(TABLE, More=TABLE))


def test_a_damaged_or_endless_workbook_is_refused(monkeypatch):
    as_workbook(TABLE)
    assert len(rows(rewritten(b'ref="A1:C3"', b'ref="A1:A1"'))) == 2
    with pytest.raises(EtudeError, match=r"Cannot read b\.xlsx"):
        rows(rewritten(b"</sheetData>", b""))
    monkeypatch.setattr(workbooks, "SMALL_BYTES", 1 << 20)
    with pytest.raises(EtudeError, match="unpacks to 4 MiB"):
        rows(rewritten(b"</sheetData>", b" " * (4 << 20) + b"</sheetData>"))
    monkeypatch.setattr(workbooks, "MAX_SHEET_ROWS", 100)
    with pytest.raises(EtudeError, match="over the limit of 100 rows"):
        rows(rewritten(b'<row r="3"', b'<row r="999999999999"'))


def answers(cells, delimiter, **settings):
    table = [["question", "answer"], *(["?", cell] for cell in cells)]
    return [row["answer"] for row in rows(as_csv(table, delimiter), **settings)]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["2,5", "2,375", "1.200", "Oslo"], ["2.5", "2.375", "1200", "Oslo"]),
        (";", ["-1.234,5", "1\u00a0234,5", "7,5 %", "1,125 kg"], ["-1234.5", "1234.5", "7.5 %", "1.125 kg"]),
        (";", ["2.5", "2,375"], None),
        (";", ["1,3", "1,2,4"], None),
        (",", ["2,375", "12"], None),
        (",", ["1,3", "x + 1"], None),
        (",", ["2,50", "2,375"], ["2.50", "2.375"]),
        (",", ["4", "(3)", "2-"], ["4", "-3", "-2"]),
        (",", ["(1)", "(3)"], None),
    ],
)
def test_the_file_shows_its_decimal_mark(delimiter, cells, expected):
    assert answers(cells, delimiter) == (expected or cells)


@pytest.mark.parametrize(
    ("delimiter", "cells"), [(";", ["2,375", "4"]), (";", ["2.375"]), (";", ["2,375", "1,5", "1.5"]), (",", ["1,3"])]
)
def test_a_number_that_may_be_read_two_ways_is_refused(delimiter, cells):
    with pytest.raises(EtudeError, match=f"line 2: the '{cells[0]}' in 'answer' may be"):
        answers(cells, delimiter)
    assert answers(cells, delimiter, decimal=".") == cells


def test_other_columns_show_the_mark_and_become_numbers():
    table = [["question", "answer", "price", "code"], ["1,5?", "2,375", "1.200,5", "007"]]
    assert rows(as_csv(table, ";")) == [{"question": "1,5?", "answer": "2.375", "price": 1200.5, "code": "007"}]


def test_a_spreadsheets_error_is_no_answer():
    Path("a.csv").write_text("question,answer\nHalf of 8?,#REF!\n")
    with pytest.raises(EtudeError, match="line 2: the answer is #REF!"):
        read_inputs({"data.train": "a.csv"}).required("data.train")


@pytest.mark.parametrize("save", [as_csv, as_workbook])
@pytest.mark.parametrize("column", ["question", "context", "B", "completion"])
def test_a_spreadsheets_error_is_not_shown_to_the_model(save, column):
    row = {"question": "Which?", "context": "Pets.", "A": "cat", "B": "dog", "C": "owl", "D": "eel", "answer": "C"}
    row |= {"completion": "C", "note": "#N/A"}

    def read(row, **settings):
        inputs = read_inputs({"warm_start.data": save([list(row), list(row.values())])} | settings)
        return inputs.demonstrated[0]

    assert read(row)
    with pytest.raises(EtudeError, match=f" 2: '{column}' is #REF!, a spreadsheet's error"):
        read(row | {column: "#REF!"})
    assert read(row | {column: "#REF!"}, **{"data.placeholders": []})


def test_a_spreadsheets_error_is_no_prompt_unless_its_row_is_skipped():
    def read(*last, **settings):
        return read_inputs({"data.train": as_workbook([*TABLE, last])} | settings).required("data.train")

    with pytest.raises(EtudeError, match="row 4: 'question' is #REF!"):
        read("#REF!", 5, 1)
    assert len(read("#REF!", "#REF!", 1, **{"data.placeholders": ["auto", "#REF!"]})) == 2
    assert len(read("What does #REF! mean?", "A lost cell", 1)) == 3
