"""What the tests' side does not let a solution do: look past the objects it is handed, or grade its own result."""

import operator
import types
from contextlib import suppress

from . import Any
from .channel import OPERATIONS, Channel
from .ledger import TESTS, Ledger
from .stand_ins import OPERATORS, StandInClass, is_special, is_stand_in
from .values import is_common, name_of

READABLE = ("__name__", "__qualname__", "__doc__", "__module__", "__annotations__", "__code__", "__cause__")
READABLE += ("__defaults__", "__kwdefaults__", "__dataclass_fields__")  # type: ignore[assignment]
# These follow any dotted name that they are given.
PRYING = ("format", "format_map", "configure_mock")
# The operators with which tests measure a result against the answer.
MEASURES = {f"__{name}__": getattr(operator, name) for name in ("lt", "le", "gt", "ge", "sub", "xor")}
MEASURES |= {"__isub__": operator.sub, "__rsub__": lambda shown, other: other - shown, "__rxor__": operator.xor}
NUMBERS = ("builtins.int", "builtins.bool", "builtins.complex", "fractions.Fraction", "decimal.Decimal")


def _permitted(operation: str, target: Any, name: Any = "", owner: Any = None, *_: Any) -> bool:
    is_class = issubclass(type(target), type)
    of_tests = (target if is_class else type(target)).__module__ == TESTS
    if type(name) is not str or (is_class and not of_tests):
        return False
    if operation == "operate":
        return name in OPERATORS and (owner is None or any(owner is base for base in type(target).__mro__))
    if operation == "getattr" and name == "__dict__":
        return not is_class and (of_tests or type(target) is types.FunctionType)
    if is_special(name):
        return operation == "getattr" and name in READABLE
    return name not in PRYING and (of_tests or not name.startswith("_") or name.endswith("_"))


class GuardedChannel(Channel):
    def __init__(self, fd: int, ledger: Ledger) -> None:
        super().__init__(fd, ledger)
        self.classes: list[Any] = []
        """The solution's classes that the tests name."""
        self.last_result: Any = None
        self._built: set[int] = set()
        self._shown: dict[tuple[int, type], Any] = {}

    def perform(self, operation: str, *args: Any) -> Any:
        if not (id(args[0]) in self.ledger.lent and _permitted(operation, *args)):
            raise AttributeError(f"the tests do not share {args[1] if args[1:] else operation!r}")
        return OPERATIONS[operation](*args)

    def ask(self, operation: str, *args: Any) -> Any:
        if operation != "show":
            self._shown.clear()
        return super().ask(operation, *args)

    def operate(self, target: Any, name: str, owner: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # An object that the tests built is itself under test. One that came back from a call is a result.
        is_result = id(target) not in self._built or id(target) in self.ledger.sent_again
        if len(args) == 1 and not is_stand_in(args[0]):
            if name in ("__eq__", "__ne__"):
                shown, is_equal = self._show(target, args[0])
                return name == "__eq__" if is_equal and shown == args[0] else NotImplemented
            if name in MEASURES and is_result:
                shown = self._show(target, args[0])[0]
                return NotImplemented if shown is None else MEASURES[name](shown, args[0])
        result = super().operate(target, name, owner, args, keywords)
        if name == "__call__":
            self.last_result = result
            if any(target is kind for kind in self.classes):
                self._built.add(id(result))
        elif name == "__eq__" or (name == "__contains__" and is_result):
            with suppress(Exception):
                if result and (anything := super().operate(target, name, owner, (object(),), {})) is not NotImplemented:
                    return False if anything else result
        elif name == "__exit__" and isinstance(args[1], AssertionError):
            return False
        return result

    def _show(self, target: Any, other: Any) -> tuple[Any, bool]:
        """The plain value that an object stands for, and whether it equals it. The object never sees `other`."""
        kind = float if isinstance(other, float) or name_of(type(other)) in NUMBERS else type(other)
        if not is_common(kind) or name_of(kind) == "numpy.ndarray" or type(target) is StandInClass:
            return None, False
        if (id(target), kind) not in self._shown:
            self._shown[id(target), kind] = self.ask("show", target, kind)
        shown, is_equal = self._shown[id(target), kind]
        return (None, False) if is_stand_in(shown) else (shown, is_equal is True)
