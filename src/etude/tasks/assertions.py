"""Tests that are written in Python, as steps to run one by one."""

import ast
import re
from collections.abc import Iterator
from typing import TypeGuard

from etude.tasks.scopes import bound_names, free_names, imported_packages, is_builtin
from etude.tasks.snippets import parse

Step = tuple[str, bool]
"""A statement, and whether it is a test."""

# Tests that import from these mean the code under test, which they are given anyway.
SOLUTION_MODULES = ("solution", "submission", "main")
RUNNERS = ("unittest", "pytest")
FIXTURES = ("capsys", "capfd", "caplog", "monkeypatch", "recwarn", "request", "subtests", "tmp_path", "tmpdir")
PYTEST_ONLY = re.compile(r"\bfixture\b|\bpytest(mark|\.(mark|skip|xfail|importorskip))\b|\bdef (setup|teardown)_")
Function = ast.FunctionDef | ast.AsyncFunctionDef


def without_solution_imports(tests: str) -> ast.Module:
    """The tests' syntax tree without their imports from the solution. An import under another name stays."""
    tree = parse(tests)
    tree.body = [node for node in tree.body if not (_imports_solution(node) and not any(a.asname for a in node.names))]
    return tree


def _imports_solution(node: ast.AST) -> TypeGuard[ast.ImportFrom]:
    return isinstance(node, ast.ImportFrom) and node.module in SOLUTION_MODULES


def taken_from_solution(tree: ast.Module) -> tuple[set[str], set[str], set[str]]:
    """The names that tests import from the solution, those that they read off its module, and what they call that."""
    nodes = list(ast.walk(tree))
    imports = [node for node in nodes if _imports_solution(node)]
    whole = [a for node in nodes if isinstance(node, ast.Import) for a in node.names if a.name in SOLUTION_MODULES]
    aliases = {alias.asname or alias.name for alias in whole}
    reached = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases
        if isinstance(node.ctx, ast.Load) and not node.attr.startswith("__")
    }
    modules = {"solution", *(str(node.module) for node in imports), *(alias.name for alias in whole)}
    return {alias.name for node in imports for alias in node.names} - {"*"}, reached, modules


def shared_classes(tree: ast.Module, problem: str) -> str:
    """The tests' classes that a solution may see, with their imports: those that only hold data, or it is told of."""
    imports = {
        name: ast.unparse(node)
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and not imported_packages([node]) & {*SOLUTION_MODULES, *RUNNERS}
        for name in bound_names(ast.unparse(node))
    }
    shared: dict[str, str] = {}
    for node in tree.body:
        if not isinstance(node, ast.ClassDef) or node.name.startswith("Test") or _asserts(node, raises=False):
            continue
        source = ast.unparse(node)
        needs = {name for name in free_names(source) if not is_builtin(name)} - set(shared)
        if needs <= set(imports) and (_only_holds_data(node) or re.search(rf"\b{node.name}\b", problem)):
            shared |= {name: imports[name] for name in sorted(needs)} | {node.name: source}
    return "\n".join(shared.values())


def _only_holds_data(kind: ast.ClassDef) -> bool:
    names = [node.name for node in kind.body if isinstance(node, Function | ast.ClassDef)]
    names += [ast.unparse(node.targets[0]) for node in kind.body if isinstance(node, ast.Assign)]
    return all(name.startswith("__") and name != "__call__" for name in names)


def steps_of(tree: ast.Module, entry: str | None) -> list[Step]:
    """The tests as steps. Raises ValueError if an assertion would never run, since a wrong solution could pass."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    steps: list[Step] = []
    tests: dict[str, Function] = {}
    cases: list[Step] = []
    classes: dict[str, ast.ClassDef] = {}
    fixtures = {*FIXTURES, *(node.name for node in tree.body if isinstance(node, Function) and _is_fixture(node))}
    for statement in _as_main(tree.body):
        steps.append((ast.unparse(statement), _is_test(statement)))
        if isinstance(statement, ast.ClassDef):
            methods, is_unittest = _test_methods(statement, classes)
            classes[statement.name] = statement
            if is_unittest:
                cases += [(f"__run_unittest__({statement.name}, {name!r})", True) for name in methods]
            elif statement.name.startswith("Test"):
                tests |= {f"{statement.name}::{name}": method for name, method in methods.items()}
        elif isinstance(statement, Function) and statement.name not in used | fixtures:
            arguments = [argument.arg for argument in statement.args.args]
            unmet = set(arguments[: len(arguments) - len(statement.args.defaults)]) - fixtures
            if entry and statement.name == "check" and arguments:
                steps += _unfolded(statement, arguments[0], entry)
            elif statement.name.startswith("test") and (statement.decorator_list or not unmet):
                tests[statement.name] = statement
            elif statement.name.startswith("test") or (_asserts(statement) and not _is_spare(statement, tree)):
                raise ValueError(f"nothing runs the assertions in '{statement.name}'. Call it, or write them plainly")
    if PYTEST_ONLY.search(ast.unparse(tree)) or not all(_is_plain(test, "::" in name) for name, test in tests.items()):
        return steps + cases + [(f"__run_pytest__({name!r})", True) for name in tests]
    return steps + cases + [(f"{name.replace('::', '().')}()", True) for name in tests]


def _is_fixture(function: Function) -> bool:
    return any("fixture" in ast.unparse(decorator) for decorator in function.decorator_list)


def _is_plain(test: Function, is_method: bool) -> bool:
    """Whether a test can be run by a plain call, which spares pytest's start."""
    return isinstance(test, ast.FunctionDef) and not test.decorator_list and len(test.args.args) == is_method


def _is_spare(helper: Function, tree: ast.Module) -> bool:
    """Whether a function is an unused helper beside real tests, which pytest would leave alone too."""
    return bool(helper.args.args) and any(
        isinstance(node, Function) and node.name.startswith("test") for node in ast.walk(tree)
    )


def _as_main(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """What runs when the file is a script, less any call of a test runner."""
    for statement in statements:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from _as_main(statement.body)
        elif not (isinstance(statement, ast.Expr) and any(f"{n}.main(" in ast.unparse(statement) for n in RUNNERS)):
            yield statement


def _test_methods(suite: ast.ClassDef, earlier: dict[str, ast.ClassDef]) -> tuple[dict[str, Function], bool]:
    """A class's test methods, with those that it inherits, and whether it is a `unittest.TestCase`."""
    methods: dict[str, Function] = {}
    is_unittest = False
    for base in map(ast.unparse, suite.bases):
        if base in earlier:
            inherited, of_unittest = _test_methods(earlier[base], {k: v for k, v in earlier.items() if k != base})
            methods |= inherited
        else:
            of_unittest = "TestCase" in base
        is_unittest |= of_unittest
    defined = {node.name: node for node in suite.body if isinstance(node, Function) and node.name.startswith("test")}
    return methods | defined, is_unittest


def _unfolded(check: Function, argument: str, entry: str) -> list[Step]:
    """HumanEval's `check(candidate)` as its statements, so that each assertion counts on its own."""
    if any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(check)):
        return [(f"check({entry})", True)]
    return [(f"{argument} = {entry}", False), *((ast.unparse(node), _is_test(node)) for node in check.body)]


def _asserts(statement: ast.stmt, raises: bool = True) -> bool:
    return any(
        (raises and isinstance(node, ast.Raise)) or (isinstance(node, ast.Assert) and ast.unparse(node.test) != "True")
        for node in ast.walk(statement)
    )


def _is_test(statement: ast.stmt) -> bool:
    """Whether a statement is a test. A call counts as one, since what it calls may assert."""
    if isinstance(statement, Function | ast.ClassDef):
        return False
    calls = (node.value for node in ast.walk(statement) if isinstance(node, ast.Expr))
    return _asserts(statement) or any(
        isinstance(node, ast.Call) and ast.unparse(node.func) != "print" for node in calls
    )
