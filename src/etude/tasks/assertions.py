"""Tests that are written in Python, as steps to run one by one."""

import ast
from collections.abc import Iterator

from etude.tasks.snippets import parse

Step = tuple[str, bool]
"""A statement, and whether it is a test."""

# Tests that import from these mean the code under test, which they are given anyway.
SOLUTION_MODULES = ("solution", "submission", "main")
RUNNERS = ("unittest", "pytest")


def without_solution_imports(tests: str) -> ast.Module:
    tree = parse(tests)
    tree.body = [own for own in tree.body if not (isinstance(own, ast.ImportFrom) and own.module in SOLUTION_MODULES)]
    return tree


def steps_of(tree: ast.Module, entry: str | None) -> list[Step]:
    """Raises ValueError if some assertion would never run, since a wrong solution could then pass."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    steps: list[Step] = []
    calls: list[str] = []
    for statement in _as_main(tree.body):
        steps.append((ast.unparse(statement), _is_test(statement)))
        if isinstance(statement, ast.ClassDef):
            calls += _method_calls(statement)
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name not in used:
            arguments = [argument.arg for argument in statement.args.args]
            if entry and statement.name == "check" and arguments:
                steps += _unfolded(statement, arguments[0], entry)
            elif statement.name.startswith("test") and isinstance(statement, ast.FunctionDef) and not arguments:
                calls.append(f"{statement.name}()")
            elif statement.name.startswith("test") or _asserts(statement):
                raise ValueError(f"nothing runs the assertions in '{statement.name}'. Call it, or write them plainly")
    return steps + [(call, True) for call in calls]


def _as_main(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """What runs when the file is a script, less any call of a test runner."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _as_main(statement.body)
        elif not (isinstance(statement, ast.Expr) and any(f"{n}.main(" in ast.unparse(statement) for n in RUNNERS)):
            yield statement


def _method_calls(suite: ast.ClassDef) -> list[str]:
    names = [own.name for own in suite.body if isinstance(own, ast.FunctionDef) and own.name.startswith("test")]
    if any("TestCase" in ast.unparse(base) for base in suite.bases):
        return [f"__import__('unittest').TestSuite([{suite.name}({name!r})]).debug()" for name in names]
    return [f"{suite.name}().{name}()" for name in names if suite.name.startswith("Test")]


def _unfolded(check: ast.FunctionDef | ast.AsyncFunctionDef, argument: str, entry: str) -> list[Step]:
    """HumanEval's `check(candidate)` as its statements, so that each assertion counts on its own."""
    if any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(check)):
        return [(f"check({entry})", True)]
    return [(f"{argument} = {entry}", False), *((ast.unparse(own), _is_test(own)) for own in check.body)]


def _asserts(statement: ast.stmt) -> bool:
    return any(
        isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and ast.unparse(node.test) != "True")
        for node in ast.walk(statement)
    )


def _is_test(statement: ast.stmt) -> bool:
    """A call counts, since what it calls may assert."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    calls = (node.value for node in ast.walk(statement) if isinstance(node, ast.Expr))
    return _asserts(statement) or any(isinstance(own, ast.Call) and ast.unparse(own.func) != "print" for own in calls)
