"""A user's source file as syntax trees, in which comments and layout leave no trace."""

import ast
import linecache
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from etude.utils.fingerprints import bytecode
from etude.utils.secrets import redacted
from etude.utils.syntax import syntax_tree

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# Calls whose results differ in every process, as the order of a set of texts does too.
UNREPEATABLE = re.compile(
    r"\b(time(_ns)?|monotonic|perf_counter|now|utcnow|today|strftime|uuid[14]|mk[ds]temp|\w*Temporary(File|Directory)"
    r"|getpid|gethostname|getsockname|token_hex|urandom|random\.\w+)\(|\b(list|tuple|enumerate)\((set\(|\{)"
)


class Source:
    def __init__(self, filename: str) -> None:
        """A file that cannot be read, as for code that was typed at a prompt, is empty."""
        linecache.checkcache(filename)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = syntax_tree("".join(linecache.getlines(filename)))
                flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
                self._codes = list(bytecode.nested(compile(tree, filename, "exec", flags, dont_inherit=True)))
        except (SyntaxError, ValueError):
            tree, self._codes = syntax_tree(""), []
        self._functions = [node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)]
        self.assignments: dict[str, list[Any]] = defaultdict(list)
        """The outlines of the statements that set each global."""
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        self.unrepeatable: set[tuple[str, str]] = set()
        """Each ("global", "local" or "attribute", name) that is set from the time, or by chance."""
        for scope, name, statement in _assignments(tree, "global"):
            if scope == "global":
                self.assignments[name].append(outline(statement.value, False, name))
                self._values[name].append(statement.value)
            read = {("global", node.id) for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
            if UNREPEATABLE.search(ast.unparse(statement.value)) or read & self.unrepeatable:
                self.unrepeatable.add((scope, name))

    def made_from(self, name: str) -> Iterator[bytecode.Read]:
        """The reads in the statements that set this global."""
        for value in self._values.get(name, ()):
            code = compile(ast.Expression(value), "", "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            yield from bytecode.reads(code)

    def function(self, code: CodeType) -> ast.AST | None:
        """The code's syntax tree, or None if the file has been edited since, or has two functions on that line."""
        nodes = [node for node in self._functions if _first_line(node) == code.co_firstlineno]
        compiled = (bytecode.listing(own) for own in self._codes if own.co_firstlineno == code.co_firstlineno)
        return nodes[0] if len(nodes) == 1 and bytecode.listing(code) in compiled else None


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]))


def _assignments(node: ast.AST, scope: str) -> Iterator[tuple[str, str, Any]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign | ast.AnnAssign) and child.value:
            targets = child.targets if isinstance(child, ast.Assign) else [child.target]
            for part in (part for target in targets for part in getattr(target, "elts", [target])):
                if isinstance(part, ast.Name):
                    yield scope, part.id, child
                elif isinstance(part, ast.Attribute):
                    yield "attribute", part.attr, child
        elif not isinstance(child, ast.expr):
            inner = "attribute" if isinstance(child, ast.ClassDef) else scope
            yield from _assignments(child, "local" if isinstance(child, FUNCTIONS) else inner)


def outline(node: Any, documented: bool, name: str = "") -> Any:
    """A tree as nested lists. Docstrings and annotations are left out unless `documented`, and secrets always.

    `name` is what the node is assigned to or passed as, which tells whether it is a secret.
    """
    if isinstance(node, list):
        return [outline(child, documented, name) for child in node if documented or not _is_docstring(child)]
    if isinstance(node, ast.Constant):
        return repr(redacted(node.value, name))
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [[outline(key, documented), outline(value, documented, _name_of(key))] for key, value in pairs]
    if isinstance(node, ast.Set):
        return ["Set", sorted(outline(node.elts, documented), key=repr)]
    if not isinstance(node, ast.AST):
        return node
    skipped = {"ctx", "type_comment"} | (set() if documented else {"annotation", "returns"})
    # Each version of Python adds fields, which older code leaves empty.
    fields = [(key, value) for key, value in ast.iter_fields(node) if key not in skipped and value not in (None, [])]
    return [type(node).__name__, *([key, outline(value, documented, _name_of(node))] for key, value in fields)]


def _name_of(node: Any) -> str:
    match node:
        case ast.keyword(arg=str(name)) | ast.Constant(value=str(name)) | ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) | ast.Subscript(slice=target):
            return _name_of(target)
    return ""


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
