"""A row's tests, from the columns in which public data sets keep them."""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from etude.sandbox.exams import FunctionExam, StdioExam
from etude.types import Row
from etude.utils.rows import decoded, literal

TEST_COLUMNS = ("test", "test_list", "tests", "test_cases", "input_output", "verification_info")
SPLIT_COLUMNS = ("public_test_cases", "private_test_cases")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
TESTS_NAME = re.compile(r"(?<![a-z])(unit|py)?test|assert")
SURELY_TESTS = re.compile(r"(tests?|test_?(list|cases|inputs?|outputs?)|asserts|assertions)(_?\d+)?$")
ASSERTION = re.compile(r"(?m)^\s*(assert\b|self\.assert|def (test|check))")
DEFINED_TEST = re.compile(r"(?m)^(?:(?:async )?def|class) ((?i:\w*test)\w*)")
MAX_PACKED_BYTES = 1 << 29


def listed_tests(row: Row) -> list[Any]:
    """The tests in all of a row's columns, each as Python or as an input and an output. Raises ValueError if none."""
    given = {name: decoded(row[name]) for name in (*TEST_COLUMNS, *extra_test_columns(row)) if row.get(name)}
    if row.get("entry_point") and "test" in given:
        given.pop("input_output", None)  # In LeetCodeDataset it restates `test`, as text for people.
    given |= {name: _unpacked(row[name], name) for name in SPLIT_COLUMNS if row.get(name)}
    if isinstance(verl := row.get("reward_model"), Mapping) and not any(map(given.get, TEST_COLUMNS + SPLIT_COLUMNS)):
        given = {"reward_model": decoded(verl.get("ground_truth"))} | given
    columns = {name: tests for name, value in given.items() if value and (tests := _tests_in(value, name))}
    if not columns:
        raise ValueError(f"it has no tests in any of the columns {', '.join(TEST_COLUMNS + SPLIT_COLUMNS)}")
    if len(columns) == 1:
        return next(iter(columns.values()))
    in_python = [name for name, tests in columns.items() if all(isinstance(test, str) for test in tests)]
    if in_python and len(in_python) < len(columns):
        other = next(name for name in columns if name not in in_python)
        raise ValueError(
            f"its '{in_python[0]}' holds Python and its '{other}' inputs and outputs, and the two kinds of test cannot "
            "run together. Remove one"
        )
    return _joined(list(columns.values()), row) if in_python else [test for tests in columns.values() for test in tests]


def extra_test_columns(row: Row) -> list[str]:
    """Columns of other names than the usual ones that hold tests, such as `hidden_tests`."""
    named = (name for name in row if TESTS_NAME.search(str(name).lower()) and name not in TEST_COLUMNS + SPLIT_COLUMNS)
    return [name for name in named if name not in SETUP_COLUMNS and _holds_tests(decoded(row[name]), name.lower())]


def _holds_tests(value: Any, name: str) -> bool:
    if isinstance(value, str):
        return bool(ASSERTION.search(value))
    if isinstance(value, list) and value:
        return bool(SURELY_TESTS.search(name)) or _holds_tests(value[0], name)
    return isinstance(value, Mapping) and not value.keys().isdisjoint(("input", "inputs", "stdin", "test_cases"))


def _joined(columns: list[list[str]], row: Row) -> list[str]:
    """Several columns' Python as one module's. A test is renamed if it would replace an earlier one of its name."""
    joined: list[str] = []
    for number, tests in enumerate(columns, 1):
        earlier = set(joined)
        source = "\n".join(test for test in tests if test not in earlier)
        for name in set(DEFINED_TEST.findall(source)) & set(DEFINED_TEST.findall("\n".join(joined))):
            source = re.sub(rf"\b{name}\b", f"{name}_{number}", source)
        joined += tests if source == "\n".join(tests) else [source]
    # With an entry point each `check` is called where it stands, but only if the tests call none themselves.
    return [re.sub(r"(?m)^check\(\w+\)\s*$", "", test) for test in joined] if row.get("entry_point") else joined


def _tests_in(tests: Any, column: str) -> list[Any]:
    if isinstance(tests, Mapping) and "test_cases" in tests:
        if not str(language := tests.get("language") or "python").lower().startswith("py"):
            raise ValueError(f"its tests are for {language!r:.40}, and only Python is run")
        tests = decoded(tests["test_cases"])
    if isinstance(tests, Mapping):
        inputs = next((tests[key] for key in ("inputs", "input", "stdin") if key in tests), None)
        outputs = next((tests[key] for key in ("outputs", "output", "stdout") if key in tests), None)
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ValueError("its tests need lists of 'inputs' and 'outputs' of one length")
        name = tests.get("fn_name")
        tests = [{"input": one, "output": other, "fn_name": name} for one, other in zip(inputs, outputs, strict=True)]
    tests = [tests] if isinstance(tests, str) else tests
    if not isinstance(tests, list):
        return []
    if column not in TEST_COLUMNS and re.search("input|output", column.lower()):
        raise ValueError(f"its '{column}' is half of each test. Give 'tests' a list of inputs with their outputs")
    return tests


class _TextOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(name)


def _unpacked(value: Any, column: str) -> list[Any]:
    """A list of tests. LiveCodeBench's lite release pickles, compresses and encodes the JSON of its private ones."""
    if isinstance(value := decoded(value), str):
        with suppress(ValueError, EOFError, zlib.error, pickle.UnpicklingError):
            packed = zlib.decompressobj().decompress(base64.b64decode(value), MAX_PACKED_BYTES)
            value = decoded(_TextOnly(io.BytesIO(packed)).load())
    if not isinstance(value, list):
        raise ValueError(f"its '{column}' is not a list of tests, plain or packed as LiveCodeBench does")
    return value


def exam_of(tests: list[Any], row: Row) -> FunctionExam | StdioExam:
    """The exam for tests that each have an input and an output."""
    if not all(isinstance(test, Mapping) and test.get("input") is not None and "output" in test for test in tests):
        raise ValueError("its tests must all be assert statements, or all have an 'input' and an 'output'")
    metadata = decoded(row.get("metadata"))
    usual = row.get("fn_name") or (metadata.get("func_name") if isinstance(metadata, Mapping) else None)
    names = [test.get("fn_name") or usual or _starters_function(test, row) for test in tests]
    if not any(names):
        if any(test["output"] is None for test in tests):
            raise ValueError("its tests must all have an 'input' and an 'output'")
        return StdioExam(tuple((_as_lines(test["input"]), _as_lines(test["output"])) for test in tests))
    steps = []
    # APPS and the sets made from it wrap results in a list, and do not say where.
    may_be_wrapped = all(isinstance(test["output"], str) or _is_wrapped(test["output"]) for test in tests)
    for number, (name, test) in enumerate(zip(names, tests, strict=True), 1):
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f"the 'fn_name' of its test {number} is {name!r:.60}, which is not a function's name")
        try:
            steps.append((f"__run_call__({name}, {json.dumps(_call(test, may_be_wrapped))!r})", True))
        except (ValueError, TypeError, RecursionError):
            raise ValueError(
                f"its test {number} must give '{name}' a list of arguments, or one JSON value a line, and expect JSON"
            ) from None
    functions = tuple(sorted(set(map(str, names))))
    return FunctionExam(functions, tuple(steps), methods=functions)


def _starters_function(test: Mapping[str, Any], row: Row) -> str | None:
    if (test.get("testtype") or test.get("type")) not in ("functional", "function_call"):
        return None
    if not (found := re.findall(r"(?m)^\s*def (\w+)", str(row.get("starter_code")))):
        raise ValueError("its tests call a function, but no 'fn_name', 'metadata.func_name' or 'starter_code' names it")
    return str(found[-1])


def _is_wrapped(result: Any) -> bool:
    return isinstance(result, list) and len(result) == 1


def _call(test: Mapping[str, Any], may_be_wrapped: bool) -> tuple[list[Any], list[Any]]:
    """The arguments of a test's call, and the results that are right."""
    given, result = test["input"], test["output"]
    if isinstance(given, str):
        result = literal(result) if isinstance(result, str) else result
        if test.get("type") != "function_call":
            return [literal(line) for line in given.split("\n") if line.strip()], [result]  # LiveCodeBench's way.
        given = literal(given)
    if not isinstance(given, list | tuple):
        raise ValueError(given)
    return list(given), [result, *result] if may_be_wrapped and _is_wrapped(result) else [result]


def _as_lines(value: Any) -> str:
    return ("\n".join(map(str, value)) if isinstance(value, list) else str(value)).replace("\r\n", "\n")
