"""A user's own code, named as 'file.py:name' or 'package.module:name'."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

from etude.errors import EtudeError, brief
from etude.utils.notebook import code_name

PACKAGE = str(Path(__file__).parents[1])


_JOBS_MODULES: ContextVar[dict[str, ModuleType]] = ContextVar("modules")


@contextmanager
def loading_once() -> Iterator[None]:
    """Within this, each file is run once, however many settings name it."""
    token = _JOBS_MODULES.set({})
    try:
        yield
    finally:
        _JOBS_MODULES.reset(token)


def is_reference(entry: str) -> bool:
    _, colon, name = entry.rpartition(":")
    return bool(colon) and name.isidentifier()


def reward_reference(entry: str) -> str:
    """A reward's 'file.py:name'. As in verl, a file alone means its `compute_score`."""
    return f"{entry}:compute_score" if entry.endswith(".py") else entry


def load(reference: str, what: str, modules: dict[str, ModuleType], kind: str = "function") -> Any:
    """The object that a reference names. `modules` holds the files already run, so that names share a file's state."""
    source, _, name = reference.rpartition(":")
    modules = _JOBS_MODULES.get(modules)
    if source not in modules:
        modules[source] = _import(source, what)
    module = modules[source]
    found = getattr(module, name, None)
    if not (callable(found) or (kind == "task" and found is not None)):
        homes = (module.__name__, "etude.discovery.tasks")
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") in homes]
        raise EtudeError(f"{source} has no {kind} '{name}'. It has: {', '.join(defined) or 'none'}.")
    return found


def _import(source: str, what: str) -> ModuleType:
    path = Path(source)
    if source.endswith(".py") and not path.is_file():
        raise EtudeError(f"There is no {what} file {source}.")
    # The file may import its neighbours.
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        if not source.endswith(".py"):
            return importlib.import_module(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec
        assert spec.loader
        module = importlib.util.module_from_spec(spec)
        # Dataclasses and pickle look a module up by name; but it must not hide a library's.
        if path.stem in sys.modules or path.stem in sys.stdlib_module_names:
            module.__name__ = spec.name = spec.loader.name = f"etude_{what}_{path.stem}"  # type: ignore[attr-defined]
        sys.modules[spec.name] = module
        # Not from cached bytecode, which misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), os.path.abspath(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise EtudeError(f"Cannot import the {what}s in {source}: {brief(error)}.") from error
    return module


def where(error: BaseException) -> str:
    """The last line that ran in the first file outside Etude, as ' (at FILE, line N)'."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(PACKAGE)]
    in_file = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" (at {code_name(in_file[-1].filename)}, line {in_file[-1].lineno})" if in_file else ""


def _failure(name: str, place: str | None, error: BaseException) -> EtudeError:
    return EtudeError(f"{name} failed{f' on {place}' if place else ''} with {brief(error)}{where(error)}.")


def guarded(name: str, place: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's code. What it raises becomes a message with their file and line."""
    try:
        return function(*arguments)
    except EtudeError:
        raise
    except (Exception, SystemExit) as error:
        raise _failure(name, place, error) from error


async def guarded_await(name: str, place: str | None, awaitable: Any) -> Any:
    try:
        return await awaitable
    except EtudeError:
        raise
    except (Exception, SystemExit) as error:
        raise _failure(name, place, error) from error


def not_async(result: Any, name: str) -> Any:
    if inspect.iscoroutine(result):
        result.close()
        raise EtudeError(f"{name} is async, and would never run. Make it a plain function.")
    return result


def construct(kind: Callable[..., Any], arguments: Mapping[str, Any], setting: str) -> Any:
    """Call a user's class or factory with the arguments from `setting`, and explain a failure."""
    name = f"{kind.__name__}.__init__" if inspect.isclass(kind) else getattr(kind, "__name__", "The factory")
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        place = place_of(kind, "__init__") if inspect.isclass(kind) else name
        raise EtudeError(f"Cannot make {place} from {setting}: {error}.") from None
    return guarded(name, None, lambda: kind(**arguments))


def class_of(found: Any) -> type:
    """The class of an instance or of a wrapper around one. A class gives itself."""
    while "__wrapped__" in getattr(found, "__dict__", {}):
        found = found.__wrapped__
    return found if inspect.isclass(found) else type(found)


def name_of(found: Any) -> str:
    return str(getattr(found, "__dict__", {}).get("__name__") or class_of(found).__name__)


def place_of(found: Any, method: str | None = None) -> str:
    """A class or its method, as 'Name.method (at FILE, line N)'."""
    kind = class_of(found)
    name = f"{kind.__name__}.{method}" if method else kind.__name__
    # A function knows its place even where there is no source to read, as in a notebook.
    members = [getattr(kind, method, None)] if method else vars(kind).values()
    code = next((member.__code__ for member in members if inspect.isfunction(member)), None)
    return f"{name} (at {code_name(code.co_filename)}, line {code.co_firstlineno})" if code else name


def overrides(found: Any, protocol: type, name: str) -> bool:
    default = getattr(protocol, name)
    return getattr(class_of(found), name, default) is not default


def methods_of(found: Any, protocol: type) -> list[str]:
    """The names of the protocol's own methods that the object overrides."""
    names = (name for name, member in vars(protocol).items() if inspect.isfunction(member))
    return [name for name in names if overrides(found, protocol, name)]


def method(found: Any, protocol: type, name: str) -> Any:
    """The object's method, or else the protocol's, bound to it."""
    return getattr(found, name, None) or MethodType(getattr(protocol, name), found)


def require(found: Any, protocol: type, name: str) -> None:
    if not overrides(found, protocol, name):
        raise EtudeError(f"{place_of(found)} needs a method '{name}', as etude.{protocol.__name__} describes.")
