"""Whether a model's answer is only data, for a scorer that would run it as Python."""

import ast
import re

from etude.utils.syntax import syntax_tree

MAX_CHARS, MAX_POWER = 2000, 1000
FORMULA = re.compile(r"[A-Za-z0-9\s+\-*/^().,]*", re.ASCII)
LONG_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]+")
FUNCTIONS = re.compile(r"a?(sin|cos|tan|cot|sec|csc)h?|arc(sin|cos|tan)|exp|log|ln|sqrt|cbrt|[Aa]bs|pi|erf|e\d+")


def is_literal(text: str) -> bool:
    """True also of what is not Python at all, since `eval` refuses that before it runs anything."""
    if (tree := _parsed(text)) is None:
        return True
    data = (ast.Constant, ast.List, ast.Tuple, ast.Load, ast.UnaryOp, ast.USub)
    # A word in capitals may be an answer. Another name could be the scorer's own variable for the right one.
    return all(isinstance(node, data) or (isinstance(node, ast.Name) and node.id.isupper()) for node in ast.walk(tree))


def is_formula(text: str) -> bool:
    """Arithmetic on numbers, letters and the usual functions, with no power that would take long to work out."""
    if (
        len(text) > MAX_CHARS
        or not FORMULA.fullmatch(text)
        or not all(map(FUNCTIONS.fullmatch, LONG_NAME.findall(text)))
    ):
        return False
    if (tree := _parsed(text)) is None:
        return False
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return all(isinstance(f, ast.Name) and len(f.id) > 1 for f in calls) and _power(tree) <= MAX_POWER


def _parsed(text: str) -> ast.expr | None:
    try:
        tree: ast.Expression = syntax_tree(text.strip(), "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tree.body


def _power(node: ast.AST) -> float:
    """A bound on the highest power that any part is raised to."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)):
        is_huge = isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value > 10.0**100
        return max(map(_power, ast.iter_child_nodes(node)), default=float("inf") if is_huge else 1)
    return _power(node.left) * max(1, _magnitude(node.right))


def _magnitude(node: ast.AST) -> float:
    """A bound on an exponent's size, with each letter taken as 2."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return min(max(node.value, 1 / (node.value or 1)), MAX_POWER + 1)
    if isinstance(node, ast.BinOp):
        left, right = _magnitude(node.left), _magnitude(node.right)
        if isinstance(node.op, ast.Pow):
            return min(float(left ** min(right, 10)), MAX_POWER + 1)
        return min(left + right if isinstance(node.op, ast.Add | ast.Sub) else left * right, MAX_POWER + 1)
    return max(map(_magnitude, ast.iter_child_nodes(node)), default=2)
