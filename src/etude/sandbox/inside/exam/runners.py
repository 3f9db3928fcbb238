"""Functions that an exam's steps call, to run a test as its framework would."""

import math
import os
import sys
from functools import cache

from . import Any
from .ledger import TESTS
from .stand_ins import is_stand_in


def run_call(function: Any, case: str) -> None:
    """Test one call. `case` is JSON: the arguments, and the results that are right."""
    import json

    args, right = json.loads(case)
    result = function(*map(_with_numbers_as_keys, args))
    assert any(_matches(result, expected) for expected in right)


def _with_numbers_as_keys(value: Any) -> Any:
    if isinstance(value, dict) and all(key.removeprefix("-").isdecimal() and str(int(key)) == key for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _matches(result: Any, expected: Any) -> bool:
    """Whether a result equals an expected JSON value, which has no tuples, only text keys, and rounded floats."""
    if type(result).__module__ == "numpy":
        result = result.tolist()
    if isinstance(expected, list):
        same_length = isinstance(result, list | tuple) and len(result) == len(expected)
        return same_length and all(_matches(*pair) for pair in zip(result, expected, strict=True))
    if isinstance(expected, dict) and isinstance(result, dict):
        result = {str(key) if type(key) in (int, float) else key: item for key, item in result.items()}
        return result.keys() == expected.keys() and all(_matches(result[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(result, int | float):
        return math.isclose(result, expected, abs_tol=1e-6)
    return bool(result == expected)


def run_unittest(case: Any, name: str) -> None:
    import unittest

    result = unittest.TestResult()
    unittest.TestSuite([case(name)]).run(result)
    for _, report in result.errors:
        raise RuntimeError(report.strip().splitlines()[-1])
    assert result.wasSuccessful()


def run_pytest(name: str) -> None:
    """Run one of pytest's test functions. It passes only if it does so with all its parameters."""
    for error in _pytest_errors().get(name, [RuntimeError(f"pytest did not run {name}")]):
        raise error


@cache
def _pytest_errors() -> dict[str, list[BaseException]]:
    import asyncio
    import inspect
    import pathlib
    import tempfile
    import unittest

    import pytest

    errors: dict[str, list[BaseException]] = {}
    waiting: dict[str, int] = {}

    def name_of(item: Any) -> str:
        return str(item.nodeid.partition("::")[2].partition("[")[0])

    class Plugin:
        @pytest.fixture
        def tmp_path(self) -> pathlib.Path:
            """A folder with a random name. pytest's would show the solution the test's parameters, in its name."""
            return pathlib.Path(tempfile.mkdtemp())

        @pytest.hookimpl(tryfirst=True)
        def pytest_pycollect_makeitem(self, obj: Any) -> list[Any] | None:
            return [] if is_stand_in(obj) or (isinstance(obj, type) and issubclass(obj, unittest.TestCase)) else None

        def pytest_itemcollected(self, item: Any) -> None:
            waiting[name_of(item)] = waiting.get(name_of(item), 0) + 1
            if inspect.iscoroutinefunction(test := item.obj):
                item.obj = lambda **fixtures: asyncio.run(test(**fixtures))

        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
            report = yield
            test_errors = errors.setdefault(name_of(item), [])
            if report.failed:
                error = call.excinfo and call.excinfo.value
                test_errors.append(error if isinstance(error, Exception) else AssertionError())
            waiting[name_of(item)] -= call.when == "teardown"
            return report

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    path = str(sys.modules[TESTS].__file__)
    options = ["-qs", "--tb=no", "--assert=plain", "--noconftest", "-pno:cacheprovider", "-c", os.devnull]
    pytest.main([*options, "--rootdir", os.path.dirname(path), path], [Plugin()])
    return {name: test_errors for name, test_errors in errors.items() if not waiting[name]}
