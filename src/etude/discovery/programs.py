"""What can be told about a program without running it."""

import ast
import keyword
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from etude.tasks.snippets import code_of
from etude.utils.syntax import syntax_tree

OBSERVE, REWARD = "get_observation", "compute_reward"
OWN_REWARD = "own_reward"
MAX_OBSERVATION = 512
# In an exported file, this line marks the end of the program.
HELPERS_HEADING = "# ---- The rest applies it."
MAX_PROGRAM_CHARS = 64_000
# An exported interface must need nothing else. The sandbox, not this list, is what confines a program.
LIBRARIES = ("jax", "numpy", "math", "functools", "itertools", "typing", "collections", "dataclasses", "__future__")
# Fractions that differ by less than this share are taken to be the same.
SAME_NUMBER = 0.1
# A constant under this only guards a division or a root.
LEAST_TUNED = 1e-4


class Rejected(Exception):
    """A failure that is the candidate's own fault. It is recorded, and the search goes on."""


def parts_for(mode: str) -> tuple[str, ...]:
    """The functions that a proposer writes."""
    return {"observation": (OBSERVE,), "reward": (REWARD,), "sparse": ()}.get(mode, (OBSERVE, REWARD))


def source_in(reply: str, mode: str) -> str:
    return code_of(reply, parts_for(mode)).replace("\r\n", "\n").strip("\n") + "\n"


def accessor(field: str, root: str = "state") -> str:
    def step(part: str) -> str:
        return f".{part}" if part.isidentifier() and not keyword.iskeyword(part) else f"[{part!r}]"

    return root + "".join(map(step, field.split(".")))


def observation_of(expressions: Iterable[str]) -> str:
    """The source of an observation that has these values, side by side."""
    listed = "".join(f"        {expression},\n" for expression in expressions)
    return (
        f"def {OBSERVE}(state):\n    import jax.numpy as jnp\n\n    fields = [\n{listed}    ]\n"
        f"    return jnp.concatenate([jnp.ravel(own).astype(jnp.float32) for own in fields])[:{MAX_OBSERVATION}]\n"
    )


@dataclass(frozen=True)
class Outline:
    """A program's structure without names, comments or float constants, and those floats, for finding near copies."""

    shape: tuple[str, ...]
    fractions: tuple[float, ...]

    def resembles(self, other: "Outline") -> bool:
        pairs = zip(self.fractions, other.fractions, strict=False)
        return self.shape == other.shape and all(math.isclose(a, b, rel_tol=SAME_NUMBER) for a, b in pairs)


class Program:
    def __init__(self, source: str, mode: str) -> None:
        """Raises Rejected if the source is too long, does not parse, lacks a function, or imports what it may not."""
        self.source = source
        self.parts = parts_for(mode)
        """The functions of the source that are used."""
        if len(source) > MAX_PROGRAM_CHARS:
            raise Rejected(f"The program has {len(source):,} characters, and may have {MAX_PROGRAM_CHARS:,}.")
        try:
            self._tree: ast.Module = syntax_tree(source)
        except SyntaxError as error:
            raise Rejected(
                f"line {error.lineno}: {(error.text or '').strip():.200}\nSyntaxError: {error.msg}"
            ) from None
        except (ValueError, RecursionError, MemoryError):
            raise Rejected("The program cannot be parsed.") from None
        self._definitions: dict[str, list[ast.stmt]] = {}
        for statement in self._tree.body:
            for name in _defined_by(statement):
                self._definitions.setdefault(name, []).append(statement)
        if missing := [part for part in self.parts if part not in self._definitions]:
            raise Rejected(f"The program does not define {' or '.join(missing)} at its top level.")
        for node in ast.walk(self._tree):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module or "."] if isinstance(node, ast.ImportFrom) else []
            if others := [module for module in modules if module.partition(".")[0] not in LIBRARIES]:
                raise Rejected(f"The program imports {others[0]}. It may import only {', '.join(LIBRARIES[:-1])}.")

    def _needed_by(self, roots: Iterable[str]) -> list[ast.stmt]:
        """These functions and all that they use, in the order of first use."""
        names = [root for root in roots if root in self._definitions]
        statements: dict[ast.stmt, None] = {}
        for name in names:
            for statement in self._definitions[name]:
                statements[statement] = None
                used = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                names += [other for other in dict.fromkeys(used) if other in self._definitions and other not in names]
        return list(statements)

    @property
    def takes_own_reward(self) -> bool:
        """Whether its reward has a parameter for the task's own."""
        last = self._definitions[REWARD][-1] if REWARD in self.parts else None
        parameters = [*last.args.args, *last.args.kwonlyargs] if isinstance(last, ast.FunctionDef) else []
        return any(parameter.arg == OWN_REWARD for parameter in parameters)

    def constants(self) -> list[tuple[int, int, float]]:
        """The first byte, the end and the value of each fraction to tune: the reward's, or else the observation's."""
        nodes = [node for statement in self._needed_by(self.parts[-1:]) for node in ast.walk(statement)]
        fixed = {node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)}
        fixed |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}  # type: ignore[misc]
        starts = [0, 0, *accumulate(map(len, self.source.encode().splitlines(keepends=True)))]
        return [
            (starts[node.lineno] + node.col_offset, starts[node.lineno] + (node.end_col_offset or 0), node.value)
            for node in nodes
            if isinstance(node, ast.Constant) and isinstance(node.value, float) and node not in fixed
            if LEAST_TUNED <= node.value <= 1 / LEAST_TUNED
        ]

    def reward_nodes(self) -> int:
        roots = [REWARD] if REWARD in self.parts else []
        return sum(1 for statement in self._needed_by(roots) for _ in ast.walk(statement))

    def outline(self) -> Outline:
        nodes = [node for statement in self._needed_by(self.parts) for node in ast.walk(statement)]
        defined = {name for node in nodes for name in _defined_by(node)} | {
            n.arg for n in nodes if isinstance(n, ast.arg)
        }
        notes = [node for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
        ignored: set[ast.AST | None] = {*notes, *(note.value for note in notes)}
        ignored |= {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys if _is_text(key)}
        numbers: dict[str, int] = {}
        shape, fractions = [], []
        for node in (node for node in nodes if node not in ignored):
            label = getattr(node, "id", None) or getattr(node, "arg", None) or getattr(node, "attr", "")
            if isinstance(node, ast.Name | ast.arg) and label in defined:
                label = numbers.setdefault(label, len(numbers))
            elif isinstance(node, ast.Constant) and isinstance(node.value, float):
                fractions.append(node.value)
            elif isinstance(node, ast.Constant):
                label = hex(node.value) if isinstance(node.value, int) else repr(node.value)
            children = sum(child not in ignored for child in ast.iter_child_nodes(node))
            shape.append(f"{type(node).__name__} {label} {children}")
        return Outline(tuple(shape), tuple(fractions))


def _is_text(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _defined_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For | ast.If | ast.comprehension):
        return [
            child.id for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
        ]
    return []
