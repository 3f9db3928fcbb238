"""Finding the Python in a model's reply, and reading it without running it."""

import ast
import re
import textwrap
import warnings

# An opening fence may follow other text on its line. A closing one ends its line, or comes before a tag.
FENCED = re.compile(
    r"(?:^([ \t]*))?```[ \t]*(\w*)[^\n`]*\n(.*?)(?:```[ \t\r]*(?:$|(?=<))|\Z)", re.MULTILINE | re.DOTALL
)


def parse(source: str) -> ast.Module:
    """Raises ValueError, whatever is wrong with the source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        line = (getattr(error, "text", None) or source).strip()
        raise ValueError(f"{line!r:.60} is not Python ({getattr(error, 'msg', 'too deep')})") from None


def is_python(source: str) -> bool:
    """Stricter than parsing: a `return` outside a function is not."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "reply", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def defines(code: str, names: tuple[str, ...]) -> bool:
    return any(re.search(rf"(?m)^((def|class) +{name}\b|{name} *=)", code) for name in names)


def code_of(reply: str, names: tuple[str, ...] = ()) -> str:
    """The last block of Python that defines one of `names`, or else the first. Without `names`, the last."""
    reply = re.sub("</?answer>", "\n", reply.rpartition("</think>")[2])
    if "<think>" in reply:
        return ""  # It was cut off while thinking.
    blocks = [
        (language.lower().startswith("py"), re.sub(f"(?m)^{indent}", "", code))
        for indent, language, code in FENCED.findall(reply)
        if code.strip()
    ]
    # If the prompt opened a block, the reply begins inside it.
    bare = reply.partition("```")[0]
    if re.search(r"[(=]|\breturn\b", bare) and is_python(f"def _():\n{textwrap.indent(bare, ' ')}"):
        blocks.insert(0, (True, bare))
    if names and not any(defines(code, names) for _, code in blocks):
        blocks.reverse()  # A function's body comes before any example of its use.
    ranked = sorted(blocks, key=lambda block: (defines(block[1], names), block[0]))
    return ranked[-1][1] if ranked else bare
