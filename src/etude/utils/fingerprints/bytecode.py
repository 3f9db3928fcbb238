"""What a function's bytecode says. Unlike its source, that is always there, and is what really runs."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

# These instructions differ with the layout, or with whether a notebook compiled a function apart from its imports.
PADDING = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN"}
LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"}
CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}


@dataclass(frozen=True)
class Read:
    """A name that a function reads, and what it then takes from it: `CONFIG["scale"].low` has two `steps`."""

    name: str
    steps: tuple[tuple[str, Any], ...]
    """Each step is ("attribute", name) or ("item", key)."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in PADDING]


def listing(code: CodeType) -> list[Any]:
    """The instructions, without line numbers, docstrings or offsets."""
    lines: list[Any] = [code.co_argcount, code.co_kwonlyargcount, code.co_varnames]
    instructions = _instructions(code)
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            argument = sum(other.offset < argument for other in instructions)
        elif isinstance(argument, CodeType):
            argument = listing(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif instruction.opname == "BUILD_SET" and argument and all(op in CONSTANTS for op, _ in lines[-argument:]):
            lines[-argument:] = sorted(lines[-argument:], key=repr)
        lines.append(("LOAD_ATTR" if instruction.opname in ATTRIBUTES else instruction.opname, argument))
    return lines


def reads(code: CodeType) -> list[Read]:
    """The code's reads of globals and of enclosing functions' variables."""
    found = []
    for inner in nested(code):
        instructions = _instructions(inner)
        for place, instruction in enumerate(instructions):
            is_local = "DEREF" in instruction.opname and instruction.argval not in code.co_freevars
            if instruction.opname in LOADS and not is_local:
                found.append(Read(instruction.argval, tuple(_steps(instructions, place + 1))))
    return list(dict.fromkeys(found))


def _steps(instructions: list[dis.Instruction], place: int) -> Iterator[tuple[str, Any]]:
    while place + 1 < len(instructions) and not instructions[place].is_jump_target:
        first, second = instructions[place : place + 2]
        if first.opname in ATTRIBUTES:
            yield "attribute", first.argval
            place += 1
        elif first.opname in CONSTANTS and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
            if not isinstance(first.argval, str | int):
                return
            yield "item", first.argval
            place += 2
        else:
            return


def imports(code: CodeType) -> Iterator[str]:
    """The modules that the function imports as it runs. A relative one begins with its dots."""
    for inner in nested(code):
        instructions = _instructions(inner)
        for place, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                yield "." * instructions[place - 2].argval + instruction.argval


def constants(code: CodeType) -> list[Any]:
    return [constant for inner in nested(code) for constant in inner.co_consts]


def names(code: CodeType) -> set[str]:
    """Every attribute that the function could take from a module, by name or with `getattr`."""
    used = (name for inner in nested(code) for name in inner.co_names)
    return {name for name in (*used, *constants(code)) if isinstance(name, str)}
