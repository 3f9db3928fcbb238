"""Programming problems: their tests and gold solutions, from the layouts that public data sets use."""

import ast
import re
import textwrap
from dataclasses import dataclass

from etude.sandbox.exams import FunctionExam, StdioExam
from etude.tasks.assertions import shared_classes, steps_of, taken_from_solution, without_solution_imports
from etude.tasks.cases import SETUP_COLUMNS, SPLIT_COLUMNS, TEST_COLUMNS, exam_of, listed_tests
from etude.tasks.scopes import bound_names, free_names, is_builtin, module_import, usual_imports
from etude.tasks.snippets import code_of, defines, is_python, parse, preceded
from etude.types import Row
from etude.utils.rows import decoded

GOLD_COLUMNS = ("canonical_solution", "code", "solution", "solutions", "gold_standard_solution")
CODE_COLUMNS = (
    *TEST_COLUMNS,
    *SPLIT_COLUMNS,
    *GOLD_COLUMNS,
    *SETUP_COLUMNS,
    *("reward_model", "metadata", "fn_name", "entry_point", "starter_code", "prompt", "query"),
)
"""Every column that `program_of` or `code_prompt` reads."""


@dataclass(frozen=True)
class Program:
    exam: FunctionExam | StdioExam
    gold: str | None
    stub: str = ""
    """A signature and docstring, with whatever comes before them. A reply may continue it."""
    preamble: str = ""
    """Code that runs before the solution, such as the classes of the objects that tests pass in."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.exam.names if isinstance(self.exam, FunctionExam) else ()

    def sources(self, code: str) -> list[str]:
        sources = [self.preamble] if self.preamble else []
        if not self.stub:
            sources += [code]
        elif defines(code, self.names):
            sources += [_closed(self.stub), code]
        else:
            # A body may have lost its indentation, or that of its first line.
            wholes = [f"{self.stub}\n{body}" for body in (code, f"    {code.lstrip()}", textwrap.indent(code, "    "))]
            sources += [next(filter(is_python, wholes), wholes[0])]
        missing = set().union(*map(free_names, sources)) - set(self.names)
        return [preceded(sources[0], usual_imports(missing)), *sources[1:]]


def _closed(stub: str) -> str:
    return stub + ("\n    pass\n" if stub.rstrip().endswith(":") else "")


def program_of(row: Row) -> Program:
    """The programming problem in a row. Raises ValueError if the row has no tests that can be read."""
    gold = decoded(next((row[name] for name in GOLD_COLUMNS if row.get(name)), None))
    gold = gold[0] if isinstance(gold, list) and gold else gold
    gold = (code_of(gold) if gold.lstrip().startswith("```") else gold) if isinstance(gold, str) else None
    tests = listed_tests(row)
    if not all(isinstance(test, str) for test in tests):
        return Program(exam_of(tests, row), gold)
    parts = (decoded(row.get(name)) or "" for name in SETUP_COLUMNS)
    setup = [str(line) for part in parts for line in (part if isinstance(part, list) else [part])]
    return _function_program(row, "\n".join([*setup, *tests]), gold)


def _function_program(row: Row, tests: str, gold: str | None) -> Program:
    written, prompt = row.get("entry_point") or "", row.get("prompt")
    entry = str(written).removeprefix("Solution().")
    if written and not entry.isidentifier():
        raise ValueError(f"its entry_point {written!r:.60} is not a function's name")
    methods = (entry,) if written and entry != written else ()
    stub = prompt if entry and not methods and isinstance(prompt, str) and _is_stub(prompt, entry) else ""
    preamble = str(prompt) if entry and not stub and _is_preamble(prompt) else ""
    given = _closed(stub) + preamble

    tree = without_solution_imports(tests)
    used = free_names(ast.unparse(tree)) - bound_names(given)
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    modules = {name for name in used - called if module_import(name)}
    imported, reached, solution_modules = taken_from_solution(parse(tests))
    # A solution may replace a built-in only where the gold one does, or the tests ask for that.
    names = imported | (used & {node.name for node in _definitions(gold)}) | ({entry} if entry else set())
    if "import *" not in given:
        names |= {name for name in (used | reached) - modules if not is_builtin(name)}
    if entry and any(isinstance(node, ast.ImportFrom) and node.names[0].name == "*" for node in tree.body):
        names = imported | {entry}

    problem = " ".join(str(row.get(name)) for name in ("prompt", "question", "problem", "text", "starter_code"))
    classes = shared_classes(tree, f"{problem} {gold}")
    twins = {node.name for node in _definitions(given + "\n" + classes) if isinstance(node, ast.ClassDef)} - names
    given = preceded(given, "".join(map(module_import, sorted(modules - names))))
    steps = tuple(steps_of(tree, entry or None))
    exam = FunctionExam(
        tuple(sorted(names)), steps, given, methods, tuple(sorted(twins)), tuple(sorted(solution_modules))
    )
    if not (len(exam) and names):
        raise ValueError("its tests assert nothing about a solution")
    return Program(exam, gold, stub, f"{preamble}\n{classes}".strip())


def _is_stub(prompt: str, entry: str) -> bool:
    return any(node.name == entry for node in _definitions(_closed(prompt)))


def _is_preamble(prompt: object) -> bool:
    """Whether a `prompt` holds imports and helpers, as in LeetCodeDataset, where `query` holds the problem."""
    return isinstance(prompt, str) and bool(re.search(r"(?m)^(from|import|class|def) ", prompt)) and is_python(prompt)


def _definitions(source: str | None) -> list[ast.FunctionDef | ast.ClassDef]:
    try:
        return [node for node in parse(source or "").body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    except ValueError:
        return []


def code_prompt(row: Row, prompt: str) -> str:
    """The prompt, with what a solution must know of its tests: the code to start from, or the names to define."""
    if not any(row.get(name) for name in TEST_COLUMNS + SPLIT_COLUMNS):
        return prompt
    if prompt == row.get("prompt") and isinstance(row.get("query"), str) and _is_preamble(prompt):
        prompt = row["query"]
    if isinstance(starter := row.get("starter_code"), str) and starter.strip():
        shown = "".join(starter.split()) in "".join(prompt.split())
        return prompt if shown else f"{prompt}\n\nStart from this code:\n```python\n{starter.rstrip()}\n```"
    try:
        # Private tests are slow to unpack, and name nothing that the public ones do not.
        program = program_of({**row, "private_test_cases": None})
    except ValueError:
        return prompt
    named = all(re.search(rf"\b{name}\b", prompt) for name in program.names)
    return prompt if named or program.stub else _with_signatures(prompt, program)


def mbpp_prompt(row: Row) -> str | None:
    """The prompt for a row of MBPP, whose text names no function. It shows the signatures, and never the tests."""
    if not (isinstance(row.get("text"), str) and row.get("test_list")):
        return None
    try:
        return _with_signatures(row["text"], program_of(row))
    except ValueError:
        return str(row["text"])


def _with_signatures(prompt: str, program: Program) -> str:
    signatures = {name: f"{name}(...)" for name in program.names} | {
        node.name: f"def {node.name}({ast.unparse(node.args)})"
        if isinstance(node, ast.FunctionDef)
        else f"class {node.name}"
        for node in _definitions(program.gold)
        if node.name in program.names
    }
    return f"{prompt}\nUse Python, and define: {'; '.join(signatures.values())}"
