"""Finding the Python in a model's reply, and reading it without running it."""

import ast
import re
import textwrap
import warnings

from etude.tasks.scopes import bound_names, free_names
from etude.utils.syntax import syntax_tree

# An opening fence may follow other text on its line. A closing one ends its line, comes before a tag, or has a line to
# itself before a remark. One that is indented further than the opening one is an example in a docstring.
FENCED = re.compile(
    r"(?:^([ \t]*)|())(`{3,9})[ \t]*(\w*)[^\n`]*\n(.*?)"
    r"(?:(?:^(?:\1|\2)?[ ]{0,3}|(?<=[^\s`])[ ]?)\3`*[ \t\r]*(?:$|(?=<))|^\3 (?=\w+ )|\Z)",
    re.MULTILINE | re.DOTALL,
)
DEFINITIONS = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Import,
    ast.ImportFrom,
    ast.Assign,
    ast.AnnAssign,
)
MAX_BLOCKS = 20


def parse(source: str) -> ast.Module:
    """The source's syntax tree. Raises ValueError, whatever is wrong with the source."""
    try:
        tree: ast.Module = syntax_tree(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        line = (getattr(error, "text", None) or source).strip()
        raise ValueError(f"{line!r:.60} is not Python ({getattr(error, 'msg', 'too deep')})") from None
    return tree


def is_python(source: str) -> bool:
    """Whether the source compiles. That is stricter than parsing, which takes a `return` outside a function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "reply", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def defines(code: str, names: tuple[str, ...]) -> bool:
    return any(re.search(rf"(?m)^((async +def|def|class) +{name}\b|{name} *=)", code) for name in names)


def defines_method(code: str, names: tuple[str, ...]) -> bool:
    return defines(code, ("Solution",)) and any(re.search(rf"\bdef +{name}\b", code) for name in names)


def preceded(code: str, statements: str) -> str:
    """The code with the statements before it, but after any `__future__` import."""
    start = max((found.end() for found in re.finditer(r"(?m)^from __future__ .*\n", code)), default=0)
    return code[:start] + statements + code[start:]


def code_of(reply: str, names: tuple[str, ...] = ()) -> str:
    """The last block of Python that defines one of `names`, or else the first. Without `names`, the last."""
    blocks, place = _blocks(reply, names)
    return blocks[place]


def code_with_helpers(reply: str, names: tuple[str, ...] = ()) -> str:
    """The block that `code_of` picks, with the definitions that it needs from the reply's other blocks."""
    blocks, place = _blocks(reply, names)
    code = blocks[place]
    if len(blocks) == 1 or not is_python(code):
        return code
    known, taken = bound_names(code), {}
    lacking = (free_names(code) | set(() if defines_method(code, names) else names)) - known
    nearest = sorted(range(len(blocks)), key=lambda other: (other > place, abs(other - place)))[1:MAX_BLOCKS]
    statements = {
        (other, line): (source, bound_names(source))
        for other in nearest
        if is_python(blocks[other])
        for line, statement in enumerate(parse(blocks[other]).body)
        if isinstance(statement, DEFINITIONS)
        for source in [ast.unparse(statement)]
    }
    while found := next((key for key, (_, bound) in statements.items() if bound & lacking), None):
        taken[found], bound = statements.pop(found)
        known |= bound
        lacking = (lacking | free_names(taken[found])) - known
    before, after = ("".join(f"{taken[key]}\n" for key in sorted(taken) if (key[0] > place) == late) for late in (0, 1))
    return preceded(code, before) + (after and f"\n{after}")


def _blocks(reply: str, names: tuple[str, ...]) -> tuple[list[str], int]:
    """The reply's blocks, and which of them is the program."""
    reply = re.sub("</?answer>", "\n", reply.rpartition("</think>")[2])
    if "<think>" in reply:
        return [""], 0  # It was cut off while thinking.
    blocks = [
        (language.lower().startswith("py"), re.sub(f"(?m)^{indent}", "", code))
        for indent, _, _, language, code in FENCED.findall(reply)
        if code.strip()
    ]
    # If the prompt opened a block, the reply begins inside it.
    bare = reply.partition("```")[0]
    if not blocks or (re.search(r"[(=]|\breturn\b", bare) and is_python(f"def _():\n{textwrap.indent(bare, ' ')}")):
        blocks.insert(0, (True, bare))
    defining = [defines(code, names) or defines_method(code, names) for _, code in blocks]
    # A function's body comes before any example of its use.
    order = -1 if names and not any(defining) else 1
    # An explanation may quote the signature after the program.
    whole = [
        defining[i] and sum(defining) > 1 and i >= len(blocks) - MAX_BLOCKS and _is_whole(code)
        for i, (_, code) in enumerate(blocks)
    ]
    place = max(range(len(blocks)), key=lambda i: (defining[i], whole[i], blocks[i][0], order * i))
    return [code for _, code in blocks], place


def _is_whole(code: str) -> bool:
    """Whether a block is Python, and not only signatures with `...` or `pass` for bodies."""
    return is_python(code) and not re.fullmatch(
        r"(?:\s*(?:(?:async )?def |class )[^\n]*:|\s*(?:\.\.\.|pass))*\s*", code
    )
