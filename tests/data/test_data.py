import json
import re
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest

from etude import EtudeError
from etude.config.data import Data
from etude.data import load_demonstrations, load_problems, text_files
from etude.tasks import TASKS

PAIRS = [("What, pray, is 5 × 5?", "025"), ('Say "when"\nplease', "2024-01-01"), ("Half of 3?", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\n"What, pray, is 5 × 5?",025\n"Say ""when""\nplease",2024-01-01\nHalf of 3?,1.50\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CHAT = [{"role": "user", "content": "Hi"}]


def read(source, **settings):
    return [(problem.prompt, problem.answer) for problem in load_problems(source, "train", Data(**settings))]


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps(ROWS)),
        ("a[1].JSONL", "\ufeff\n" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("a.jsonl", JSONL.replace('"1.50"', "1.50")),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n"),
        ("a.csv", "My problems\n\n" + CSV.replace("question,answer", " Question ,ANSWER")),
        ("a.csv", re.sub(",(?! )", ";", CSV)),
        ("a.csv", re.sub(",(?! )", "\t", CSV)),
        ("a.csv", "sep=;\r\nWeek 3;\r\n;\r\n" + re.sub(",(?! )", ";", CSV)),
        ("a.csv", "Sums, problem, March\nQuestion\n" + CSV),
        ("a.csv", re.sub(",(?! )", ", ", CSV)),
        ("a.tsv", re.sub(",(?! )", "\t", CSV)),
    ],
)
def test_files_give_the_text_that_was_typed(name, content):
    assert read(write(name, content)) == PAIRS


def test_datasets_in_every_form():
    data = datasets.Dataset.from_list(ROWS)
    data.to_parquet("a.parquet")
    data.save_to_disk("saved")
    Path("repo").mkdir()
    data.to_parquet("repo/train.parquet")
    data.select([0]).to_parquet("repo/test.parquet")
    for source in (
        ROWS,
        data,
        data.with_format("numpy"),
        datasets.DatasetDict(train=data),
        "a.parquet",
        "saved",
        "repo",
    ):
        assert read(source) == PAIRS
    assert read("repo:default@train[1:]") == PAIRS[1:]
    assert len(load_problems("repo", "eval", Data())) == 1


def test_arrow_adds_no_nulls_to_a_row():
    def row(name):
        call = {"type": "function", "function": {"name": "find", "arguments": {name: 1}}}
        return {"prompt": [*CHAT, {"role": "assistant", "content": "", "tool_calls": [call]}], "answer": {name: 1}}

    rows = [row("town"), row("road")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    dataset = datasets.Dataset.from_list(rows)
    for source in ("a.parquet", dataset, dataset.to_iterable_dataset()):
        problems = load_problems(source, "train", Data())
        assert [problem.row for problem in problems] == rows
        assert problems[0].answer == '{"town": 1}'
        assert problems[0].copy().row["answer"]["road"] is None


def test_a_null_that_was_written_stays():
    row = {"prompt": "p", "answer": {"town": None}}
    assert read(write("a.jsonl", json.dumps(row))) == read([row]) == [("p", '{"town": null}')]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "p"}, {}, ("p", None)),
        ({"prompt": CHAT, "solution": "4"}, {}, (CHAT, "4")),
        ({"problem": "p", "solution": "long", "answer": 0}, {}, ("p", "0")),
        ({"prompt": CHAT, "reward_model": {"ground_truth": "7"}}, {}, (CHAT, "7")),
        ({"question": "p", "answer": "So 3.\n#### -1,200"}, {}, ("p", "-1,200")),
        ({"question": "p", "answer": "#### 18"}, {}, ("p", "18")),
        ({"question": "p", "answer": "So.\n#### \\frac{1}{2}"}, {}, ("p", "\\frac{1}{2}")),
        *(
            ({"question": "p", "answer": heading}, {}, ("p", heading))
            for heading in ("#### Notes", "Text.\n#### 2. Setup", "##### 3", "Type #### first")
        ),
        ({"prompt": [{"from": "human", "value": "Hi"}]}, {}, (CHAT, None)),
        ({"messages": [{"from": "user", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, {}, (CHAT, "Yo")),
        ({"prompt": None, "problem": "p"}, {}, ("p", None)),
        ({"Instruction": "Double.", "Input": 0}, {}, ("Double.\n\n0", None)),
        ({"messages": [*CHAT, {"role": "assistant", "content": "Yo"}]}, {}, (CHAT, "Yo")),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None}]}, {}, (CHAT, None)),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, {}, (CHAT, "Yo")),
        ({"q": "p", "prompt": "no", "meta": {"gold": 2}}, {"prompt": "q", "answer": "meta.gold"}, ("p", "2")),
    ],
)
def test_layouts(row, settings, expected):
    assert read([row], **settings) == [expected]


def test_answers_that_are_numbers_in_some_rows_stay_as_typed():
    typed = ["7", "x + 1", "1.0", "1e3", "12345678901234567890"]
    cells = [own if own[0].isdigit() else f'"{own}"' for own in typed]
    jsonl = write("a.jsonl", "".join(f'{{"prompt": "p", "answer": {cell}}}\n' for cell in cells))
    table = write("a.csv", "prompt,answer\n" + "".join(f"p,{own}\n" for own in typed))
    assert read(jsonl) == read(table) == [("p", own) for own in typed]


def test_alpaca_keeps_its_input():
    assert read([{"instruction": "Add.", "input": "3, 4"}]) == [("Add.\n\n3, 4", None)]


@pytest.mark.parametrize("cell", [repr(CHAT), json.dumps(CHAT).replace('"', '""')])
def test_messages_in_a_table_are_messages(cell):
    assert read(write("a.csv", f'prompt,answer\n"{cell}",2\n')) == [(CHAT, "2")]


def test_other_csv_columns_of_plain_numbers_are_numbers():
    [first, second] = load_problems(write("a.csv", "prompt,answer,level,code\np,1,2,007\nq,2,,1\n"), "train", Data())
    assert first.row == {"prompt": "p", "answer": "1", "level": 2, "code": "007"}
    assert second.row["level"] is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "a.jsonl has no rows"),
        ("a.csv", "", "a.csv has no rows"),
        ("a.csv", "question,answer\n", "a.csv has no rows"),
        ("a.json", "[]", "a.json has no rows"),
        ("a.parquet", "", "Cannot read a.parquet"),
        ("a.jsonl", JSONL + '\n{"question": "cut', "a.jsonl, line 5, column 14 is not valid JSON"),
        ("a.jsonl", JSONL + '{"answer": 1}', "line 4 has no prompt"),
        ("a.jsonl", JSONL + '{"question": " "}', "line 4: the prompt in 'question' is empty"),
        ("a.jsonl", JSONL + "3", "line 4 is a int"),
        ("a.jsonl", '{"promt": "p"}', "data.prompt=NAME. Did you mean 'promt'?"),
        ("a.jsonl", '{"prompt": [{"content": "x"}]}', "message 1 needs a 'role'"),
        ("a.jsonl", '{"prompt": "p", "x": ' + "[" * 80 + "]" * 80 + "}", "nested more than 64"),
        ("a.jsonl", '{"x": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), "line 1 is not UTF-8"),
        ("a.csv", ("prompt\r\n" + "plain\r\n" * 9000 + "é").encode("cp1252"), "line 9002 is not UTF-8"),
        ("a.csv", CSV + "One, two?,3\n", "line 6 has 3 cells"),
        ("a.csv", CSV + '"open,3\nmore,4\n', "line 6 is not valid CSV"),
        ("a.csv", "prompt,answer,answer\np,1,2", "two columns named 'answer'"),
        ("a.json", '{"question": {"0": "a?"}}', "is one object, not rows"),
        ("a.json", '{"data": [{"prompt": "a?"}]}', "is one object, not rows"),
        ("a.xls", "", "Cannot tell the format"),
        ("a.xlsx", CSV, "Cannot read a.xlsx as an Excel workbook"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_files_name_the_cause_and_the_place(name, content, message):
    with pytest.raises(EtudeError, match=re.escape(message)):
        read(write(name, content))


def test_a_row_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARS", 100)
    with pytest.raises(EtudeError, match="line 4 is over the limit"):
        read(write("a.jsonl", JSONL + json.dumps({"prompt": "x" * 100})))


def test_missing_things_suggest_the_nearest():
    write("train.jsonl", JSONL)
    with pytest.raises(EtudeError, match=r"Did you mean 'train\.jsonl'"):
        read("trian.jsonl")
    with pytest.raises(EtudeError, match="Did you mean 'chains'"):
        read("chians")
    with pytest.raises(EtudeError, match="Did you mean 'answer'"):
        read("train.jsonl", answer="anser")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "completion": "So 3.\n#### 3"},
        {"question": "Hi", "answer": "So 3.\n#### 3"},
        {"problem": "Hi", "solution": "So 3.\n#### 3", "answer": "3"},
        {"prompt": CHAT, "completion": [{"role": "assistant", "content": "So 3.\n#### 3"}]},
        {"messages": [*CHAT, {"role": "assistant", "content": "So 3.\n#### 3"}]},
    ],
)
def test_demonstrations_keep_their_working(row):
    [(problem, reply)] = load_demonstrations([row], Data(prompt="only_in_the_training_data"), None)
    assert problem.prompt in ("Hi", CHAT)
    assert reply == "So 3.\n#### 3"


def test_the_real_files_load_as_they_are(shared):
    gsm8k = read(str(shared / "gsm8k_train.jsonl"))
    assert len(gsm8k) == 7473
    assert all(re.fullmatch(r"-?[\d,]+", answer) for _, answer in gsm8k)
    math, verl = read(str(shared / "math500.jsonl")), read(str(shared / "math500_verl.parquet"))
    assert len(math) == len(verl) == 500
    assert verl[0] == ([{"role": "user", "content": math[0][0]}], math[0][1])


def test_chains_are_right_and_held_out():
    held_out = TASKS["chains"].rows("eval")
    assert held_out == TASKS["chains-wide"].rows("eval")
    assert {row["level"] for row in held_out} == set(range(1, 11))
    for row in held_out:
        value = int(row["prompt"][0])
        steps = re.findall(r"[-+*]\d", row["prompt"])
        values = [value := eval(f"{value}{step}") % 10 for step in steps]
        working = "".join(f"{step}={result}" for step, result in zip(steps, values, strict=True))
        assert row["answer"] == f"{row['prompt'][0]}{working[:-1]}#{working[-1]}"
    wide = TASKS["chains-wide"].rows("train")
    assert {row["level"] for row in wide} == set(range(1, 25))
    seen = {row["prompt"] for row in wide + TASKS["chains"].rows("train") + TASKS["chains"].rows("demonstrations")}
    assert not seen & {row["prompt"] for row in held_out}


def test_smallest_is_held_out_in_every_order():
    train, held_out = ({frozenset(row["numbers"]) for row in TASKS["smallest"].rows(s)} for s in ("train", "eval"))
    assert len(held_out) >= 200
    assert not train & held_out
