"""Programming problems: their tests and gold solutions, from the layouts that public data sets use."""

import ast
import builtins
import json
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from etude.sandbox.exams import FunctionExam, StdioExam
from etude.types import Row

TEST_COLUMNS = ("test", "test_list", "tests", "test_cases", "input_output")
GOLD_COLUMNS = ("canonical_solution", "code", "solution", "solutions")
FENCED = re.compile(r"^([ \t]*)```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```[ \t\r]*$|\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Program:
    exam: FunctionExam | StdioExam
    gold: str | None
    stub: str = ""
    """A signature and docstring, with whatever comes before them. A reply may continue it."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.exam.names if isinstance(self.exam, FunctionExam) else ()

    def sources(self, code: str) -> list[str]:
        if not self.stub:
            return [code]
        return [_closed(self.stub), code] if _defines(code, self.names) else [self.stub + code]


def parse(source: str, mode: str = "exec") -> Any:
    """Raises ValueError, whatever is wrong with the source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, mode=mode)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{source.strip()!r:.60} is not Python: {error}") from None


def code_of(reply: str, names: tuple[str, ...] = ()) -> str:
    """The last fenced block of Python, or the last that defines one of `names`; without a fence, the whole reply."""
    reply = reply.rpartition("</think>")[2]
    blocks = [
        (language.lower().startswith("py"), re.sub(f"(?m)^{indent}", "", code))
        for indent, language, code in FENCED.findall(reply)
        if code.strip()
    ]
    ranked = sorted(blocks, key=lambda block: (_defines(block[1], names), block[0]))
    return ranked[-1][1] if ranked else reply.partition("```")[0]


def _defines(code: str, names: tuple[str, ...]) -> bool:
    return any(re.search(rf"(?m)^((def|class) +{name}\b|{name} *=)", code) for name in names)


def _closed(stub: str) -> str:
    return stub + ("\n    pass\n" if stub.rstrip().endswith(":") else "")


def program_of(row: Row) -> Program:
    """Raises ValueError if the row has no tests that can be read."""
    gold = _decoded(next((row[name] for name in GOLD_COLUMNS if row.get(name)), None))
    gold = gold[0] if isinstance(gold, list) and gold else gold
    gold = (code_of(gold) if gold.lstrip().startswith("```") else gold) if isinstance(gold, str) else None
    verl = row["reward_model"].get("ground_truth") if isinstance(row.get("reward_model"), Mapping) else None
    tests = _decoded(next((row[name] for name in TEST_COLUMNS if row.get(name)), verl))
    if isinstance(tests, Mapping) and tests.get("fn_name"):
        raise ValueError("its tests have a 'fn_name', which is not read. Write them as assert statements")
    if isinstance(tests, Mapping):
        inputs, outputs = tests.get("inputs", tests.get("input")), tests.get("outputs", tests.get("output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ValueError("its tests need lists of 'inputs' and 'outputs' of one length")
        tests = [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]
    tests = [tests] if isinstance(tests, str) else tests
    if not (tests and isinstance(tests, list)):
        raise ValueError(f"it has no tests in any of the columns {', '.join(TEST_COLUMNS)}")
    if all(isinstance(test, str) for test in tests):
        return _function_program(row, "\n".join([row.get("test_setup_code") or "", *tests]), gold)
    if not all(isinstance(test, Mapping) and None not in (test.get("input"), test.get("output")) for test in tests):
        raise ValueError("its tests must all be assert statements, or all have an 'input' and an 'output'")
    return Program(StdioExam(tuple((_as_lines(test["input"]), _as_lines(test["output"])) for test in tests)), gold)


def _decoded(value: Any) -> Any:
    """Tables keep nested values as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip()[:1] in "[{" else value
    except (ValueError, RecursionError):
        return value


def _as_lines(value: Any) -> str:
    return ("\n".join(map(str, value)) if isinstance(value, list) else str(value)).replace("\r\n", "\n")


def _function_program(row: Row, tests: str, gold: str | None) -> Program:
    tree, entry = parse(tests), row.get("entry_point")
    statements = tree.body
    prompt = row.get("prompt")
    stub = prompt if entry and isinstance(prompt, str) and _is_stub(prompt, entry) else ""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _bound(tree)
    if entry:
        if not (isinstance(entry, str) and entry.isidentifier()):
            raise ValueError(f"its entry_point {entry!r:.60} is not a function's name")
        names = {entry}
        statements = [inner for statement in statements for inner in _unfolded(statement, entry)]
    else:
        # A solution may replace a built-in only where the gold one does.
        own = {node.name for node in _definitions(gold)}
        names = {name for name in used if name in own or not (hasattr(builtins, name) or _is_module(name))}
    imports = "".join(f"import {name}\n" for name in sorted(used - names) if _is_module(name))
    exam = FunctionExam(
        tuple(sorted(names)), tuple((ast.unparse(s), _is_test(s)) for s in statements), imports + _closed(stub)
    )
    if not (len(exam) and names):
        raise ValueError("its tests assert nothing about a solution")
    return Program(exam, gold, stub)


def _is_stub(prompt: str, entry: str) -> bool:
    return any(node.name == entry for node in _definitions(_closed(prompt)))


def _is_module(name: str) -> bool:
    return name in sys.stdlib_module_names


def _definitions(source: str | None) -> list[ast.FunctionDef | ast.ClassDef]:
    try:
        return [node for node in parse(source or "").body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    except ValueError:
        return []


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
            names.add(node.name)
    return names


def _unfolded(statement: ast.stmt, entry: str) -> list[ast.stmt]:
    """HumanEval's `check(candidate)` as its statements, so that each assertion counts on its own."""
    if not (isinstance(statement, ast.FunctionDef) and statement.name == "check" and statement.args.args):
        return [statement]
    if any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(statement)):
        return [statement, *parse(f"check({entry})").body]
    return [statement, *parse(f"{statement.args.args[0].arg} = {entry}").body, *statement.body]


def _is_test(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func) != "print"
    return any(
        isinstance(node, ast.Raise) or (isinstance(node, ast.Assert) and ast.unparse(node.test) != "True")
        for node in ast.walk(statement)
    )


def mbpp_prompt(row: Row) -> str | None:
    """MBPP's text names no function. The usual remedy is to show the tests; this shows only signatures."""
    if not (isinstance(row.get("text"), str) and row.get("test_list")):
        return None
    try:
        program = program_of(row)
    except ValueError:
        return str(row["text"])
    signatures = {name: f"{name}(...)" for name in program.names} | {
        node.name: f"def {node.name}({ast.unparse(node.args)})"
        if isinstance(node, ast.FunctionDef)
        else f"class {node.name}"
        for node in _definitions(program.gold)
        if node.name in program.names
    }
    return f"{row['text']}\nUse Python, and define: {'; '.join(signatures.values())}"
